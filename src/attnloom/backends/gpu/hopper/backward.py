"""The backward pass: one persistent program on each multiprocessor, and five products a step.

An item is 128 keys of one KV head, of which each computing warpgroup owns 64, with their dK and dV in its registers.
Tiles of queries stream past. Scores are transposed, keys on the rows, so that P and dS enter products from registers.
Four single warps plan items, stream queries, add up dQ and round it; see `query_gradient` for the last two.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from attnloom.backends.gpu.hopper.query_gradient import add_shares, round_sums, stage
from attnloom.backends.gpu.hopper.registers import (
    PART,
    accumulator,
    add_product,
    column_indices,
    pack,
    product,
    row_indices,
    unpack,
    zeros,
)
from attnloom.backends.gpu.hopper.rings import (
    Ring,
    barriers,
    blocks,
    instruction,
    mailbox,
    matrix,
    post,
    publish,
    read,
    release,
    slot,
    start_load,
    tma_load,
    tma_store,
    wait_empty,
    wait_full,
)
from attnloom.backends.gpu.hopper.visibility import FULL, UNPOOLED, first_place, hide, pooled_words
from attnloom.backends.gpu.hopper.work import (
    ITEM_SLOTS,
    STOP,
    ask_for_next,
    draw,
    kind_of,
    locate,
    next_run,
    post_item,
    take_item,
    wait_until_asked,
)
from attnloom.backends.gpu.operations import LOG2E
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, FULL_RUNS, PARTIAL_RUNS, schedule_row


class Resident(NamedTuple):
    k: Any
    v: Any
    dk: Any
    dv: Any


class Streamed(NamedTuple):
    q: Any
    do: Any
    statistics: Any  # see `prelude`
    interleaved: Any  # how many query heads take each tile in turn: 1, or the whole group


class _Channels(NamedTuple):
    items: Ring
    gate: Any
    k: Ring  # a slot of these two is released with the item's gradient in it
    v: Ring
    q: Ring
    do: Any  # this and the statistics go with the slots of `q`
    statistics: Any
    steps: Any  # a letter for each step: its first query, its kind and its head
    ds: Ring
    staging: Ring


@gluon.jit
def backward(resident, streamed, sums, ranks, rounding, queue, masking, targets, keep_scale, C: gl.constexpr):
    """`C` is a `Constants`."""
    STAGES: gl.constexpr = C.tiles.stages
    QUERIES: gl.constexpr = C.tiles.queries
    KEYS: gl.constexpr = C.tiles.keys
    ds = gl.allocate_shared_memory(resident.k.dtype, [2, KEYS, QUERIES], gl.NVMMASharedLayout(128, 16))
    staging = gl.allocate_shared_memory(gl.float32, [2, sums.lines.block_shape[0], 256], sums.lines.layout)
    channels = _Channels(
        Ring(mailbox(ITEM_SLOTS), barriers(ITEM_SLOTS, 1), barriers(ITEM_SLOTS, 4)),
        barriers(1, 1),
        Ring(blocks(resident.k, C.tiles.k_slots), barriers(C.tiles.k_slots, 1), barriers(C.tiles.k_slots, 2)),
        Ring(blocks(resident.v, C.tiles.v_slots), barriers(C.tiles.v_slots, 1), barriers(C.tiles.v_slots, 2)),
        Ring(blocks(streamed.q, STAGES), barriers(STAGES, 1), barriers(STAGES, 2)),
        blocks(streamed.do, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES * C.statistics, QUERIES], streamed.statistics.layout),
        mailbox(8),
        Ring(ds, barriers(2, C.parts), barriers(2, 2)),
        Ring(staging, barriers(2, 1), barriers(2, 1)),
    )
    fence_async_shared()
    instruction("griddepcontrol.wait;")
    FEW: gl.constexpr = C.spare_registers
    gl.warp_specialize(
        [
            (_compute, (channels, masking, targets, keep_scale, sums, rounding, C, 0)),
            (_compute, (channels, masking, targets, keep_scale, sums, rounding, C, 1)),
            (_plan, (channels, resident, queue, sums.group, C)),
            (_stream, (channels, streamed, queue.schedule, masking, sums, C)),
            (add_shares, (channels.items, channels.steps, channels.staging, sums, ranks, C)),
            (round_sums, (sums, rounding, masking.operands, C, False)),
        ],
        [4, 1, 1, 1, 1],
        [C.tiles.registers, FEW, FEW, FEW, FEW],
    )
    

@gluon.jit
def _plan(channels, resident, queue, group, C: gl.constexpr):
    # Even the first item is drawn. Programs wait for each other's items, so one that is not running must hold none.
    item, number = 0, draw(queue)
    while number < queue.all_heads * queue.tiles:
        b, kv_head, tile = locate(queue, number, group, C.ordering)
        steps = 0
        for h in range(kv_head * group, kv_head * group + group):
            steps += gl.load(schedule_row(queue.schedule, b, h, tile) + ALL_TILES)
        post_item(channels.items, item, b, kv_head, tile, steps)
        _retire(channels.k, resident.dk, channels.items, item)
        start_load(channels.k, item, resident.k, b, kv_head, tile * C.tiles.keys)
        _retire(channels.v, resident.dv, channels.items, item)
        start_load(channels.v, item, resident.v, b, kv_head, tile * C.tiles.keys)
        wait_until_asked(channels.gate, item)
        item, number = item + 1, draw(queue)
    post_item(channels.items, item, 0, 0, 0, STOP)
    for i in gl.static_range(2):
        if i < C.tiles.v_slots:
            _retire(channels.v, resident.dv, channels.items, item + i)
        if i < C.tiles.k_slots:
            _retire(channels.k, resident.dk, channels.items, item + i)


@gluon.jit
def _retire(ring, gradient, items, item):
    """Free an item's slot, by storing the gradient that an earlier item left there."""
    wait_empty(ring, item)
    earlier = item - ring.full.shape[0]
    if earlier >= 0:
        b, kv_head = read(items.buffers, earlier, 0), read(items.buffers, earlier, 1)
        first_key = read(items.buffers, earlier, 2) * gradient.block_shape[2]
        tma_store(gradient, [b, kv_head, first_key, 0], ring.buffers.index(slot(ring, item)))
        tma.store_wait(0)


@gluon.jit
def _stream(channels, streamed, schedule, masking, sums, C: gl.constexpr):
    item, step = 0, 0
    b, kv_head, tile, steps = take_item(channels.items, item)
    while steps != STOP:
        if steps == 0:
            ask_for_next(channels.gate, 1, 1)
        h, stop_step = kv_head * sums.group, step + steps
        full_kind = gl.where((tile + 1) * C.tiles.keys > masking.row_length, UNPOOLED, FULL)
        while step < stop_step:
            row, place = schedule_row(schedule, b, h, tile), first_place(masking.pool, b, h, tile)
            partial_runs, full_runs = gl.load(row + PARTIAL_RUNS), gl.load(row + FULL_RUNS)
            stop_place = place + masking.pool.share
            while partial_runs + full_runs > 0:
                start, stop, is_partial, partial_runs, full_runs = next_run(row, schedule.capacity, partial_runs, full_runs)
                while stop > start:
                    stop -= 1
                    kind = gl.where(is_partial, kind_of(is_partial, place, stop_place), full_kind)
                    for head in range(h, h + streamed.interleaved):
                        ask_for_next(channels.gate, steps, stop_step - step)
                        _load_step(channels, streamed, step, b, head, stop, kind, sums, C)
                        step += 1
                    place += is_partial.to(gl.int32)
            h += streamed.interleaved
        item += 1
        b, kv_head, tile, steps = take_item(channels.items, item)


@gluon.jit
def _load_step(channels, streamed, step, b, h, q_tile, kind, sums, C: gl.constexpr):
    QUERIES: gl.constexpr = C.tiles.queries
    at, first_query = slot(channels.q, step), q_tile * QUERIES
    full = channels.q.full.index(at)
    wait_empty(channels.q, step)
    post(channels.steps, step, (first_query, kind, h))
    mbarrier.expect(full, streamed.q.block_type.nbytes + streamed.do.block_type.nbytes + C.statistics * QUERIES * 4)
    tma_load(streamed.q, [b, h, first_query, 0], full, channels.q.buffers.index(at))
    tma_load(streamed.do, [b, h, first_query, 0], full, channels.do.index(at))
    first = ((b * sums.heads + h) * sums.q_tiles + q_tile) * C.statistics
    for i in gl.static_range(gl.constexpr(C.statistics)):
        tma_load(streamed.statistics, [(first + i) * QUERIES], full, channels.statistics.index(at * C.statistics + i))


@gluon.jit
def _resident(ring, item, step):
    """An item's K or V, at an index that seems to vary. Hoisted out of the loop, its wgmma descriptors would spill."""
    return matrix(ring.buffers, slot(ring, item) + (step >> 30))


@gluon.jit
def _statistic(channels, step, WHICH: gl.constexpr, C: gl.constexpr):
    values = channels.statistics.index(slot(channels.q, step) * C.statistics + WHICH)
    return values.load(gl.SliceLayout(0, accumulator(C.tiles.queries)))[None, :]


@gluon.jit
def _start_dq(channels, item, step, OWN: gl.constexpr):
    """This warpgroup's half of dS.K over all 128 keys: half the columns for 64 queries, or half of 128 queries."""
    k, ds = _resident(channels.k, item, step + 1), channels.ds.buffers.index(slot(channels.ds, step))
    if ds.shape[1] == PART:
        pending = product(ds.permute((1, 0)), _columns(k, OWN, 2))
    else:
        pending = product(_columns(ds, OWN, 2).permute((1, 0)), k)
    return pending


@gluon.jit
def _weigh(channels, masking, place, words, dots, step, C: gl.constexpr, IS_PARTIAL: gl.constexpr):
    """P, and P times the score's slope. Both are exactly 0 on a hidden pair, whatever the score gives there."""
    V: gl.constexpr = C.variant
    first_key, first_query, shared, queries, keys = place
    values, slopes = V.score(shared, queries, keys, dots)
    lse = _statistic(channels, step, 0, C)
    if V.is_tame:
        weights = gl.exp2(values * (V.factors(shared)[0] * LOG2E) - lse)
    else:
        weights = gl.exp2((values - lse) * LOG2E - _statistic(channels, step, 2, C))
    if IS_PARTIAL:
        weights = hide(weights, 0.0, words, masking, shared, first_key, first_query, C)
    sloped = weights
    if V.has_slope:
        sloped = weights * slopes
        if IS_PARTIAL or not V.is_tame:
            sloped = gl.where(weights == 0, 0.0, sloped)
        if not (V.has_dropout or V.has_gradients):  # only the product reads P again, so this spares registers
            weights = pack(weights, channels.ds.buffers.dtype)
    return weights, sloped


@gluon.jit
def _differentiate(channels, masking, targets, keep_scale, b, first_key, words, dots, dp, step, C: gl.constexpr, SCATTERS: gl.constexpr):
    """From the two products in flight, the packed P that dropout keeps and the packed gradient of the dots."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    first_query, kind, h = read(channels.steps, step, 0), read(channels.steps, step, 1), read(channels.steps, step, 2)
    shared = V.shared(masking.operands, b, h)
    queries = V.queries(shared, column_indices(first_query, C.tiles.queries))
    keys = V.keys(shared, row_indices(first_key, accumulator(C.tiles.queries)))
    place = first_key, first_query, shared, queries, keys
    dots = warpgroup_mma_wait(1, deps=[dots])
    # The branch also keeps ptxas from hoisting the wait for dP over the exponentials, which should overlap with it.
    if kind == FULL:
        weights, sloped = _weigh(channels, masking, place, words, dots, step, C, False)
    else:
        weights, sloped = _weigh(channels, masking, place, words, dots, step, C, True)
    delta = _statistic(channels, step, 1, C)
    dp = warpgroup_mma_wait(0, deps=[dp])
    if V.has_dropout:
        kept = V.keep(shared, queries, keys)
        dp = gl.where(kept, dp * keep_scale, 0.0)
    if V.has_gradients and SCATTERS:
        V.scatter(targets, shared, queries, keys, dots, weights * (dp - delta), ~(weights == 0), C.measures)
    ds = pack(sloped * (dp - delta), DTYPE)
    if V.has_dropout:
        weights = gl.where(kept, weights, 0.0)
    if weights.dtype.is_floating():
        weights = pack(weights, DTYPE)
    return weights, ds


@gluon.jit
def _compute(channels, masking, targets, keep_scale, sums, rounding, C: gl.constexpr, OWN: gl.constexpr):
    item, step = 0, 0
    b, _, tile, steps = take_item(channels.items, item)
    while steps != STOP:
        if C.parts == 2:
            _compute_item(channels, masking, targets, keep_scale, item, b, tile, step, step + steps, C, OWN)
        else:
            _compute_wide_item(channels, masking, targets, keep_scale, item, b, tile, step, step + steps, C, OWN)
        item, step = item + 1, step + steps
        b, _, tile, steps = take_item(channels.items, item)
    round_sums(sums, rounding, masking.operands, C, False)
    round_sums(sums, rounding, masking.operands, C, True)


@gluon.jit
def _compute_item(
    channels, masking, targets, keep_scale, item, b, tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    SCORES: gl.constexpr = accumulator(C.tiles.queries)
    first_key = (tile * 2 + OWN) * PART
    dk, dv = zeros(channels.k.buffers.shape[4]), zeros(channels.v.buffers.shape[4])
    wait_full(channels.k, item)
    if C.tiles.holds_keys:
        wait_full(channels.v, item)
        held_k = _resident(channels.k, item, first_step).slice(OWN * PART, PART).load(gl.DotOperandLayout(0, SCORES, 2))
        held_v = _resident(channels.v, item, first_step).slice(OWN * PART, PART).load(gl.DotOperandLayout(0, SCORES, 2))
    for step in range(first_step, stop_step):
        q, do = matrix(channels.q.buffers, slot(channels.q, step)), matrix(channels.do, slot(channels.q, step))
        wait_full(channels.q, step)
        first_query, kind, h = read(channels.steps, step, 0), read(channels.steps, step, 1), read(channels.steps, step, 2)
        words = pooled_words(masking, b, h, kind, first_key, first_query, OWN, C)
        if C.tiles.holds_keys:
            dots, dp = product(held_k, q.permute((1, 0))), product(held_v, do.permute((1, 0)))
        else:
            dots = product(_resident(channels.k, item, step).slice(OWN * PART, PART), q.permute((1, 0)))
            wait_full(channels.v, item)
            dp = product(_resident(channels.v, item, step).slice(OWN * PART, PART), do.permute((1, 0)))
        weights, ds = _differentiate(channels, masking, targets, keep_scale, b, first_key, words, dots, dp, step, C, True)
        pending_dv = add_product(dv, weights, do)
        wait_empty(channels.ds, step)
        channels.ds.buffers.index(slot(channels.ds, step)).slice(OWN * PART, PART).store(unpack(ds, DTYPE, SCORES))
        publish(channels.ds, step)
        # dQ needs both warpgroups' dS. It comes a step late, so that neither waits for the other. In an item's first
        # step it reads stale memory and is thrown away: a product inside a branch would be serialised.
        wait_full(channels.ds, step - 1, step > first_step)
        pending_dq = _start_dq(channels, item, step - 1, OWN)
        pending_dk = add_product(dk, ds, q)
        dq = warpgroup_mma_wait(1, deps=[pending_dq])
        if step > first_step:
            release(channels.ds, step - 1)
            stage(channels.staging, 2 * step - 2 + OWN, dq, OWN)
        dk, dv = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv])
        release(channels.q, step)
    wait_full(channels.v, item)
    _leave(channels.v, item, dv * keep_scale if V.has_dropout else dv, OWN)
    if stop_step > first_step:
        last = stop_step - 1
        wait_full(channels.ds, last)
        dq = warpgroup_mma_wait(0, deps=[_start_dq(channels, item, last, OWN)])
        release(channels.ds, last)
        stage(channels.staging, 2 * last + OWN, dq, OWN)
        wait_empty(channels.ds, last + 2)  # until the other warpgroup has also read K
    _leave(channels.k, item, dk * V.factors(V.shared(masking.operands, 0, 0))[1], OWN)


@gluon.jit
def _compute_wide_item(
    channels, masking, targets, keep_scale, item, b, tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    """Past dim 128, the gradients of 64 keys fill both warpgroups' registers. So each finds all of P and dS."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    PIECES: gl.constexpr = C.tiles.pieces
    dk, dv = zeros(channels.k.buffers.shape[4] // 2), zeros(channels.v.buffers.shape[4] // 2)
    wait_full(channels.k, item)
    wait_full(channels.v, item)
    for step in range(first_step, stop_step):
        q, do = matrix(channels.q.buffers, slot(channels.q, step)), matrix(channels.do, slot(channels.q, step))
        wait_full(channels.q, step)
        first_query, kind, h = read(channels.steps, step, 0), read(channels.steps, step, 1), read(channels.steps, step, 2)
        words = pooled_words(masking, b, h, kind, tile * PART, first_query, 0, C)
        k = _resident(channels.k, item, step)
        dots, dp = product(k, q.permute((1, 0))), product(_resident(channels.v, item, step), do.permute((1, 0)))
        weights, ds = _differentiate(channels, masking, targets, keep_scale, b, tile * PART, words, dots, dp, step, C, OWN == 0)
        pending_dv = add_product(dv, weights, _columns(do, OWN, 2))
        own_ds = channels.ds.buffers.index(OWN + (step >> 30))
        own_ds.store(unpack(ds, DTYPE, accumulator(PART)))
        publish(channels.ds, 2 * step + OWN)
        wait_full(channels.ds, 2 * step + OWN)
        pending_dq = product(own_ds.permute((1, 0)), _columns(k, OWN, PIECES))
        pending_dk = add_product(dk, ds, _columns(q, OWN, 2))
        stage(channels.staging, PIECES * step + OWN, warpgroup_mma_wait(1, deps=[pending_dq]), OWN)
        dk, dv = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv])
        release(channels.q, step)
        for piece in gl.static_range(OWN + 2, PIECES, 2):
            dq = warpgroup_mma_wait(0, deps=[product(own_ds.permute((1, 0)), _columns(k, piece, PIECES))])
            stage(channels.staging, PIECES * step + piece, dq, OWN)
    instruction("bar.sync 12, 256;")  # until the other warpgroup has also read K and V
    _leave(channels.v, item, dv * keep_scale if V.has_dropout else dv, OWN)
    _leave(channels.k, item, dk * V.factors(V.shared(masking.operands, 0, 0))[1], OWN)


@gluon.jit
def _columns(tile, WHICH: gl.constexpr, COUNT: gl.constexpr):
    return tile.slice(WHICH * (tile.shape[1] // COUNT), tile.shape[1] // COUNT, dim=1)


@gluon.jit
def _leave(ring, item, gradient, OWN: gl.constexpr):
    """Put this warpgroup's half of a gradient in the place of its K or V, for `_retire`."""
    whole = matrix(ring.buffers, slot(ring, item))
    half = _columns(whole, OWN, 2) if whole.shape[0] == PART else whole.slice(OWN * PART, PART)
    half.store(gradient.to(ring.buffers.dtype))
    fence_async_shared()
    release(ring, item)
