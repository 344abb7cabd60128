"""The backward pass: one persistent program on each multiprocessor, and five products a step.

An item is 128 keys of one KV head (see `items`), of which each computing warpgroup owns 64, with their dK and dV in
its registers. Tiles of queries stream past. One warp plans items and loads their keys, one streams queries, and two see
to dQ.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from attnloom.backends.gpu.hopper import columns, strips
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
from attnloom.backends.gpu.hopper.prelude import STATISTICS
from attnloom.backends.gpu.hopper.query_gradient import (
    LINE,
    NO_CHORE,
    add_shares,
    draw_chore,
    if_ready,
    round_early,
    zero_ahead,
)
from attnloom.backends.gpu.hopper.registers import uniform
from attnloom.backends.gpu.hopper.rings import (
    Ring,
    barriers,
    clear,
    instruction,
    mailbox,
    post,
    read,
    reserve,
    signal,
    slot,
    specialize,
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
    tokens: Any  # see `strips`
    k: Any
    v: Any
    dk: Any  # a pair: that of a KV head's first part, and that of the others
    dv: Any


class Streamed(NamedTuple):
    q: Any
    do: Any
    statistics: Any  # see `prelude`


class _Channels(NamedTuple):
    items: Ring  # a message is a chore, a part, a tile of keys with its section, and the steps
    gate: Any
    k: Ring  # a slot of these two is released with the item's gradient in it
    v: Ring
    q: Ring
    do: Ring  # without roles, its barriers are those of `q`
    statistics: Any  # these go with the slots of `q`
    steps: Any  # a message for each step: its first query, its kind, its batch entry and its head
    shares: Ring  # and one for the warps that add dQ: its stream and its tile of queries. Signalled if deterministic
    ds: Ring
    staging: Ring


@gluon.jit
def backward(resident, streamed, sums, ranks, rounding, work, masking, targets, keep_scale, C: gl.constexpr):
    """`C` is a `BackwardConstants`."""
    T: gl.constexpr = C.tiles
    QK: gl.constexpr = C.tiles.qk
    V: gl.constexpr = C.tiles.v
    DTYPE: gl.constexpr = resident.k.descriptor.dtype
    PIECES: gl.constexpr = T.dq_pieces
    V_READERS: gl.constexpr = 1 if T.has_roles and not C.measures else 2  # of V and dO
    q = _ring(DTYPE, T.stages, T.queries, QK, 2)
    if T.has_roles:
        do = _ring(DTYPE, T.do_stages, T.queries, V, V_READERS)
    else:
        do = Ring(_buffers(DTYPE, T.stages, T.queries, V), q.full, q.empty)
    if C.dims[0] < QK.whole:  # no load reaches those columns
        clear(q.buffers)
    if C.dims[1] < V.whole:
        clear(do.buffers)
    ds = gl.allocate_shared_memory(DTYPE, [2, T.keys, T.queries], gl.NVMMASharedLayout(2 * T.queries, 16))
    staging = gl.allocate_shared_memory(
        gl.float32, [T.staged, sums.lines[0].block_shape[0], LINE], sums.lines[0].layout
    )
    channels = _Channels(
        Ring(mailbox(ITEM_SLOTS), barriers(ITEM_SLOTS, 1), barriers(ITEM_SLOTS, 3 + C.adders)),
        barriers(1, 1),
        _ring(DTYPE, T.k_slots, T.keys, QK, 2),
        _ring(DTYPE, T.v_slots, T.keys, V, V_READERS),
        q,
        do,
        gl.allocate_shared_memory(gl.float32, [T.stages * STATISTICS, T.queries], streamed.statistics.layout),
        mailbox(8),
        Ring(mailbox(8), barriers(8, 1) if C.is_deterministic else 0, 0),
        Ring(ds, barriers(2, 1), barriers(2, 1)) if T.has_roles else Ring(ds, barriers(2, 2), 0),
        Ring(staging, barriers(PIECES * C.adders, 1), barriers(PIECES * C.adders, 1)),
    )
    fence_async_shared()
    instruction("griddepcontrol.wait;")
    FEW: gl.constexpr = T.spare_registers
    specialize(
        (True, 4, 0, compute, (channels, masking, targets, keep_scale, sums, rounding, work, C, 0)),
        (True, 4, T.registers, compute, (channels, masking, targets, keep_scale, sums, rounding, work, C, 1)),
        (T.rounding_registers > 0, 4, T.rounding_registers, round_early, (sums, rounding, work, masking.operands, C)),
        (True, 1, FEW, _plan, (channels, resident, sums, rounding, work, C)),
        (True, 1, FEW, _stream, (channels, streamed, work, masking, sums.q_tiles, C)),
        (True, 1, FEW, add_shares, (channels.items, channels.shares, channels.staging, sums, ranks, work, C, 0)),
        (True, 1, FEW, _assist, (channels, sums, ranks, rounding, work, C)),
    )
    if C.measures:
        reserve(channels.ds.full)
        if T.has_roles:
            reserve(channels.ds.empty)
        reserve(channels.staging.full)
        reserve(channels.staging.empty)


@gluon.jit
def _buffers(DTYPE: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, SECTIONS: gl.constexpr):
    SHAPE: gl.constexpr = [SLOTS * SECTIONS.buffers, ROWS, SECTIONS.buffer]
    return gl.allocate_shared_memory(DTYPE, SHAPE, gl.NVMMASharedLayout(128, 16))


@gluon.jit
def _ring(DTYPE: gl.constexpr, SLOTS: gl.constexpr, ROWS: gl.constexpr, SECTIONS: gl.constexpr, READERS: gl.constexpr):
    return Ring(_buffers(DTYPE, SLOTS, ROWS, SECTIONS), barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def _assist(channels, sums, ranks, rounding, work, C: gl.constexpr):
    if C.is_deterministic:
        add_shares(channels.items, channels.shares, channels.staging, sums, ranks, work, C, 1)
    else:
        zero_ahead(sums, rounding, work, C)


@gluon.jit
def _locate(tokens, array, b, first, ROWS: gl.constexpr):
    return strips.locate(tokens, strips.Span(b, 0, 0), first, ROWS, array.descriptor.block_shape[-2])


@gluon.jit
def _load(ring, n, array, h, found, WIDTH: gl.constexpr, DIM: gl.constexpr, MORE_BYTES: gl.constexpr = 0):
    ROWS: gl.constexpr = ring.buffers.shape[1]
    full = ring.full.index(slot(ring, n))
    mbarrier.expect(full, 2 * ROWS * DIM + MORE_BYTES)
    strips.load(array, h, found, full, ring.buffers, slot(ring, n), ROWS, WIDTH, DIM)


@gluon.jit
def _plan(channels, resident, sums, rounding, work, C: gl.constexpr):
    QK: gl.constexpr = C.tiles.qk
    V: gl.constexpr = C.tiles.v
    streams, division = work.streams, division_of(work.streams)
    queue = queue_of(work, division, C)
    # Even the first item is drawn. Programs wait for each other's items, so one that is not running must hold none.
    item, number = 0, draw(queue.counter)
    held = draw_chore(sums, rounding, work, division, C) if C.has_chores else (gl.to_tensor(NO_CHORE),)
    while number < queue.all_heads * queue.tiles * C.tiles.sections:
        part, rank, is_tail = position(queue, number // C.tiles.sections)
        stream = streams_of(streams, division, part >> division.cut_bits)[0]
        tile = ranked_tile(queue, *batch_and_head(streams, stream), rank, is_tail, C.ordering)
        kv_head = stream // streams.members
        share = tile * C.tiles.sections + number % C.tiles.sections
        chore = if_ready(held, sums, work, division, C) if C.has_chores else held[0]
        post_item(channels.items, item, chore, part, share, count_steps(work, division, part, tile))
        h = kv_head % streams.kv_heads
        found = _locate(resident.tokens, resident.k, kv_head // streams.kv_heads, tile * C.tiles.keys, C.tiles.keys)
        # Their padding is loaded too, as zeros, since a gradient has been there.
        _retire(channels.k, resident.dk, resident.tokens, channels.items, item, streams, division, QK, C)
        _load(channels.k, item, resident.k, h, found, QK.padded, QK.padded)
        _retire(channels.v, resident.dv, resident.tokens, channels.items, item, streams, division, V, C)
        _load(channels.v, item, resident.v, h, found, V.padded, V.padded)
        if C.has_chores:  # noqa: SIM102
            if chore != NO_CHORE:
                held = draw_chore(sums, rounding, work, division, C)
        wait_until_asked(channels.gate, item)
        item, number = item + 1, draw(queue.counter)
    post_item(channels.items, item, held[0], 0, 0, STOP)
    for i in range(uniform(gl.to_tensor(2))):
        if i < C.tiles.v_slots:
            _retire(channels.v, resident.dv, resident.tokens, channels.items, item + i, streams, division, V, C)
        if i < C.tiles.k_slots:
            _retire(channels.k, resident.dk, resident.tokens, channels.items, item + i, streams, division, QK, C)


@gluon.jit
def _retire(ring, gradients, tokens, items, item, streams, division, SECTIONS: gl.constexpr, C: gl.constexpr):
    """Free an item's slot, by storing the gradient that an earlier item left there."""
    earlier = item - ring.full.shape[0]
    if earlier >= 0:
        part = read(items.buffers, earlier, 1)
        kv_head = (part >> division.cut_bits) // division.spans
        tile, section = tile_and_section(read(items.buffers, earlier, 2), C)
        own_part = part - ((kv_head * division.spans) << division.cut_bits)
        place = kv_head + gl.maximum(own_part - 1, 0) * (streams.count // streams.members)
        h = place % streams.kv_heads
        found = _locate(tokens, gradients[0], place // streams.kv_heads, tile * C.tiles.keys, C.tiles.keys)
        first = columns.first_buffer(slot(ring, item), section, SECTIONS)
        wait_empty(ring, item)
        for i in range(0, SECTIONS.width, SECTIONS.buffer):
            if own_part == 0:
                strips.store(gradients[0], h, found, section * SECTIONS.step + i, ring.buffers, first)
            else:
                strips.store(gradients[1], h, found, section * SECTIONS.step + i, ring.buffers, first)
            first += 1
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
    full, found = channels.q.full.index(at), (b, first_query)
    wait_empty(channels.q, step)
    post(channels.steps, step, (first_query, kind, b, h))
    post(channels.shares.buffers, step, (stream, q_tile))
    if C.is_deterministic:
        signal(channels.shares, step)
    DO_BYTES: gl.constexpr = 0 if C.tiles.has_roles else 2 * QUERIES * C.dims[1]
    _load(channels.q, step, streamed.q, h, found, C.tiles.qk.padded, C.dims[0], DO_BYTES + STATISTICS * QUERIES * 4)
    if not C.tiles.has_roles:
        strips.load(streamed.do, h, found, full, channels.do.buffers, at, QUERIES, C.tiles.v.padded, C.dims[1])
    for i in gl.static_range(STATISTICS):
        first = ((i * streams.count + stream) * q_tiles + q_tile) * QUERIES
        tma_load(streamed.statistics, [first], full, channels.statistics.index(at * STATISTICS + i))
    if C.tiles.has_roles:
        wait_empty(channels.do, step)
        _load(channels.do, step, streamed.do, h, found, C.tiles.v.padded, C.dims[1])
