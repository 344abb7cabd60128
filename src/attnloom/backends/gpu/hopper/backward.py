"""The backward pass: one persistent program on each multiprocessor, and five products a step.

An item is 128 keys of one KV head (see `items`), of which each computing warpgroup owns 64, with their dK and dV in
its registers. Tiles of queries stream past. One warp plans items and loads their keys, one streams queries, and two see
to dQ.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from attnloom.backends.gpu.hopper import columns
from attnloom.backends.gpu.hopper.backward_compute import compute
from attnloom.backends.gpu.hopper.division import batch_and_head
from attnloom.backends.gpu.hopper.items import (
    count_steps,
    division_of,
    is_in_cut,
    queue_of,
    streams_of,
    tile_and_section,
)
from attnloom.backends.gpu.hopper.query_gradient import (
    LINE,
    add_shares,
    round_early,
    zero_ahead,
)
from attnloom.backends.gpu.hopper.rings import (
    Ring,
    barriers,
    blocks,
    instruction,
    mailbox,
    post,
    read,
    reserve,
    slot,
    tma_load,
    wait_empty,
)
from attnloom.backends.gpu.hopper.visibility import (
    FULL,
    UNPOOLED,
    checked_if_uniform,
    first_place,
)
from attnloom.backends.gpu.hopper.work import (
    ITEM_SLOTS,
    STOP,
    ask_for_next,
    draw,
    kind_of,
    next_run,
    position,
    post_item,
    ranked_tile,
    take_item,
    wait_until_asked,
)
from attnloom.backends.gpu.schedule_kernels import FULL_RUNS, PARTIAL_RUNS, schedule_row


class Resident(NamedTuple):
    k: Any
    v: Any
    dk: Any  # a pair: that of a KV head's first part, and that of the others
    dv: Any


class Streamed(NamedTuple):
    q: Any
    do: Any
    statistics: Any  # see `prelude`


class _Channels(NamedTuple):
    items: Ring
    gate: Any
    k: Ring  # a slot of these two is released with the item's gradient in it
    v: Ring
    q: Ring
    do: Ring  # without roles, its barriers are those of `q`
    statistics: Any  # these go with the slots of `q`
    steps: Any  # a message for each step: its first query, its kind, its batch entry and its head
    shares: Any  # and one for the warps that add dQ: its stream and its tile of queries
    ds: Ring
    staging: Ring


@gluon.jit
def backward(resident, streamed, sums, ranks, rounding, work, masking, targets, keep_scale, C: gl.constexpr):
    """`C` is a `Constants`."""
    T: gl.constexpr = C.tiles
    PIECES: gl.constexpr = T.dq_pieces
    V_READERS: gl.constexpr = 1 if T.has_roles and not C.measures else 2  # of V and dO
    q = _ring(streamed.q, T.stages, T.sections * T.qk, 2)
    if T.has_roles:
        do = _ring(streamed.do, T.do_stages, T.sections * T.v, V_READERS)
    else:
        do = Ring(blocks(streamed.do, T.stages), q.full, q.empty)
    ds = gl.allocate_shared_memory(resident.k.dtype, [2, T.keys, T.queries], gl.NVMMASharedLayout(2 * T.queries, 16))
    staging = gl.allocate_shared_memory(
        gl.float32, [T.staged, sums.lines[0].block_shape[0], LINE], sums.lines[0].layout
    )
    channels = _Channels(
        Ring(mailbox(ITEM_SLOTS), barriers(ITEM_SLOTS, 1), barriers(ITEM_SLOTS, 3 + C.adders)),
        barriers(1, 1),
        _ring(resident.k, T.k_slots, T.sections * T.qk, 2),
        _ring(resident.v, T.v_slots, T.sections * T.v, V_READERS),
        q,
        do,
        gl.allocate_shared_memory(gl.float32, [T.stages * C.statistics, T.queries], streamed.statistics.layout),
        mailbox(8),
        mailbox(8),
        Ring(ds, barriers(2, 1), barriers(2, 1)) if T.has_roles else Ring(ds, barriers(2, 2), 0),
        Ring(staging, barriers(PIECES * C.adders, 1), barriers(PIECES * C.adders, 1)),
    )
    fence_async_shared()
    instruction("griddepcontrol.wait;")
    FEW: gl.constexpr = T.spare_registers
    if T.rounding_registers:
        gl.warp_specialize(
            [
                (compute, (channels, masking, targets, keep_scale, sums, rounding, work, C, 0)),
                (compute, (channels, masking, targets, keep_scale, sums, rounding, work, C, 1)),
                (round_early, (sums, rounding, work, masking.operands, C)),
                (_plan, (channels, resident, work, C)),
                (_stream, (channels, streamed, work, masking, sums.q_tiles, C)),
                (add_shares, (channels.items, channels.shares, channels.staging, sums, ranks, work, C, 0)),
                (_assist, (channels, sums, ranks, rounding, work, masking.operands, C)),
            ],
            [4, 4, 1, 1, 1, 1],
            [T.registers, T.rounding_registers, FEW, FEW, FEW, FEW],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (channels, masking, targets, keep_scale, sums, rounding, work, C, 0)),
                (compute, (channels, masking, targets, keep_scale, sums, rounding, work, C, 1)),
                (_plan, (channels, resident, work, C)),
                (_stream, (channels, streamed, work, masking, sums.q_tiles, C)),
                (add_shares, (channels.items, channels.shares, channels.staging, sums, ranks, work, C, 0)),
                (_assist, (channels, sums, ranks, rounding, work, masking.operands, C)),
            ],
            [4, 1, 1, 1, 1],
            [T.registers, FEW, FEW, FEW, FEW],
        )
    if C.measures:
        reserve(channels.ds.full)
        if T.has_roles:
            reserve(channels.ds.empty)
        reserve(channels.staging.full)
        reserve(channels.staging.empty)


@gluon.jit
def _ring(array, SLOTS: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr):
    buffers = blocks(array, SLOTS * columns.buffer_count(WIDTH, array.block_shape[3]))
    return Ring(buffers, barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def _assist(channels, sums, ranks, rounding, work, operands, C: gl.constexpr):
    if C.is_deterministic:
        add_shares(channels.items, channels.shares, channels.staging, sums, ranks, work, C, 1)
    else:
        zero_ahead(sums, rounding, work, C)
        if not C.tiles.rounding_registers:
            round_early(sums, rounding, work, operands, C)


@gluon.jit
def _start_load(ring, n, array, b, h, first, WIDTH: gl.constexpr):
    full = ring.full.index(slot(ring, n))
    mbarrier.expect(full, columns.size(ring.buffers.shape, WIDTH))
    columns.load(array, b, h, first, full, ring.buffers, slot(ring, n), WIDTH)


@gluon.jit
def _plan(channels, resident, work, C: gl.constexpr):
    streams, division = work.streams, division_of(work.streams)
    queue = queue_of(work, division, C)
    # Even the first item is drawn. Programs wait for each other's items, so one that is not running must hold none.
    item, number = 0, draw(queue.counter)
    while number < queue.all_heads * queue.tiles * C.tiles.sections:
        part, rank, is_tail = position(queue, number // C.tiles.sections)
        stream = streams_of(streams, division, part >> division.cut_bits)[0]
        tile = ranked_tile(queue, *batch_and_head(streams, stream), rank, is_tail, C.ordering)
        kv_head = stream // streams.members
        share = tile * C.tiles.sections + number % C.tiles.sections
        post_item(channels.items, item, kv_head, part, share, count_steps(work, division, part, tile))
        b, h = kv_head // streams.kv_heads, kv_head % streams.kv_heads
        _retire(channels.k, resident.dk, channels.items, item, streams, division, C.tiles.qk, C)
        _start_load(channels.k, item, resident.k, b, h, tile * C.tiles.keys, C.tiles.sections * C.tiles.qk)
        _retire(channels.v, resident.dv, channels.items, item, streams, division, C.tiles.v, C)
        _start_load(channels.v, item, resident.v, b, h, tile * C.tiles.keys, C.tiles.sections * C.tiles.v)
        wait_until_asked(channels.gate, item)
        item, number = item + 1, draw(queue.counter)
    post_item(channels.items, item, 0, 0, 0, STOP)
    for i in gl.static_range(2):
        if i < C.tiles.v_slots:
            _retire(channels.v, resident.dv, channels.items, item + i, streams, division, C.tiles.v, C)
        if i < C.tiles.k_slots:
            _retire(channels.k, resident.dk, channels.items, item + i, streams, division, C.tiles.qk, C)


@gluon.jit
def _retire(ring, gradients, items, item, streams, division, WIDTH: gl.constexpr, C: gl.constexpr):
    """Free an item's slot, by storing the gradient that an earlier item left there."""
    earlier = item - ring.full.shape[0]
    if earlier >= 0:
        kv_head = read(items.buffers, earlier, 0)
        tile, section = tile_and_section(read(items.buffers, earlier, 2), C)
        own_part = read(items.buffers, earlier, 1) - ((kv_head * division.spans) << division.cut_bits)
        place = kv_head + gl.maximum(own_part - 1, 0) * (streams.count // streams.members)
        b, h = place // streams.kv_heads, place % streams.kv_heads
        at = slot(ring, item) * C.tiles.sections + section
        wait_empty(ring, item)
        if own_part == 0:
            columns.store(gradients[0], b, h, tile * C.tiles.keys, section * WIDTH, ring.buffers, at, WIDTH)
        else:
            columns.store(gradients[1], b, h, tile * C.tiles.keys, section * WIDTH, ring.buffers, at, WIDTH)
        tma.store_wait(0)


@gluon.jit
def _stream(channels, streamed, work, masking, q_tiles, C: gl.constexpr):
    item, step, division = 0, 0, division_of(work.streams)
    _, part, share, steps = take_item(channels.items, item)
    while steps != STOP:
        if steps == 0:
            ask_for_next(channels.gate, 1, 1)
        tile = tile_and_section(share, C)[0]
        first_stream, stop_stream = streams_of(work.streams, division, part >> division.cut_bits)
        together, stop_step = 1, step + steps
        if C.is_deterministic:  # a short item that took one stream at a time would wait for a long one to reach each
            together = gl.where(work.is_alike != 0, stop_stream - first_stream, 1)
        full_kind = gl.where((tile + 1) * C.tiles.keys > masking.row_length, UNPOOLED, FULL)
        while step < stop_step:
            b, h = batch_and_head(work.streams, first_stream)
            row, place = schedule_row(work.schedule, b, h, tile), first_place(masking.pool, b, h, tile)
            partial_runs, full_runs = gl.load(row + PARTIAL_RUNS), gl.load(row + FULL_RUNS)
            stop_place = place + masking.pool.share
            while partial_runs + full_runs > 0:
                start, stop, is_partial, partial_runs, full_runs = next_run(
                    row, work.schedule.capacity, partial_runs, full_runs
                )
                while stop > start:
                    stop -= 1
                    kind = gl.where(is_partial, kind_of(is_partial, place, stop_place), full_kind)
                    count = gl.where(is_in_cut(stop, part, division.cut_bits), together, 0)
                    for stream in range(first_stream, first_stream + count):
                        ask_for_next(channels.gate, steps, stop_step - step)
                        _load_step(
                            channels, streamed, work.streams, masking, step, stream, stop, tile, kind, q_tiles, C
                        )
                        step += 1
                    place += is_partial.to(gl.int32)
            first_stream += together
        item += 1
        _, part, share, steps = take_item(channels.items, item)


@gluon.jit
def _load_step(channels, streamed, streams, masking, step, stream, q_tile, kv_tile, kind, q_tiles, C: gl.constexpr):
    QUERIES: gl.constexpr = C.tiles.queries
    at, first_query = slot(channels.q, step), q_tile * QUERIES
    b, h = batch_and_head(streams, stream)
    kind = checked_if_uniform(kind, masking, b, h, first_query, kv_tile * C.tiles.keys, C)
    full = channels.q.full.index(at)
    wait_empty(channels.q, step)
    post(channels.steps, step, (first_query, kind, b, h))
    post(channels.shares, step, (stream, q_tile))
    QK: gl.constexpr = C.tiles.sections * C.tiles.qk
    DO_BYTES: gl.constexpr = 0 if C.tiles.has_roles else columns.size(channels.do.buffers.shape, C.tiles.v)
    mbarrier.expect(full, columns.size(channels.q.buffers.shape, QK) + DO_BYTES + C.statistics * QUERIES * 4)
    columns.load(streamed.q, b, h, first_query, full, channels.q.buffers, at, QK)
    if not C.tiles.has_roles:
        columns.load(streamed.do, b, h, first_query, full, channels.do.buffers, at, C.tiles.v)
    for i in gl.static_range(gl.constexpr(C.statistics)):
        first = ((i * streams.count + stream) * q_tiles + q_tile) * QUERIES
        tma_load(streamed.statistics, [first], full, channels.statistics.index(at * C.statistics + i))
    if C.tiles.has_roles:
        wait_empty(channels.do, step)
        _start_load(channels.do, step, streamed.do, b, h, first_query, C.tiles.sections * C.tiles.v)
