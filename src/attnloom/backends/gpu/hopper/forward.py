"""The forward pass: one persistent program on each multiprocessor.

One warp plans items and loads their queries, another streams keys and values, and two warpgroups each own 64
queries. A step starts Q.K of one tile and P.V of the one before, then runs its softmax while the other warpgroup has
the tensor cores. The pipeline does not drain between items.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma_wait

from attnloom.backends.gpu.hopper import softmax
from attnloom.backends.gpu.hopper.registers import (
    PART,
    QUADS,
    accumulator,
    add_product,
    column_indices,
    inner_products,
    keep_packed,
    pack,
    per_row,
    row_indices,
    zeros,
)
from attnloom.backends.gpu.hopper.rings import (
    Ring,
    barriers,
    blocks,
    give_turn,
    instruction,
    mailbox,
    matrix,
    post,
    read,
    release,
    slot,
    start_load,
    tma_load,
    tma_store,
    wait_empty,
    wait_full,
    wait_turn,
)
from attnloom.backends.gpu.hopper.visibility import (
    FULL,
    UNPOOLED,
    checked_if_uniform,
    first_place,
    hide,
    pooled_words,
)
from attnloom.backends.gpu.hopper.work import (
    ITEM_SLOTS,
    STOP,
    ask_for_next,
    draw_one_each,
    kind_of,
    locate,
    next_run,
    post_item,
    take_item,
    wait_until_asked,
)
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, FULL_RUNS, PARTIAL_RUNS, schedule_row


class Results(NamedTuple):
    out: Any
    lse: Any
    lse_errors: Any  # what rounding took from lse, laid out like it
    lse_strides: Any
    sinks: Any
    keep_scale: Any


class _Channels(NamedTuple):
    items: Ring
    gate: Any
    q: Ring
    k: Ring
    v: Ring
    steps: Any  # a message for each step: its first key and its kind
    out: Any


@gluon.jit
def forward(q, k, v, results, queue, masking, group, C: gl.constexpr):
    """`C` is a `Constants`."""
    PARTS: gl.constexpr = C.tiles.parts
    STAGES: gl.constexpr = C.tiles.stages
    channels = _Channels(
        Ring(mailbox(ITEM_SLOTS), barriers(ITEM_SLOTS, 1), barriers(ITEM_SLOTS, PARTS + 1)),
        barriers(1, 1),
        Ring(blocks(q, C.tiles.q_slots * PARTS), barriers(C.tiles.q_slots, 1), barriers(C.tiles.q_slots, PARTS)),
        Ring(blocks(k, STAGES), barriers(STAGES, 1), barriers(STAGES, PARTS)),
        Ring(blocks(v, STAGES), barriers(STAGES, 1), barriers(STAGES, PARTS)),
        mailbox(8),
        blocks(results.out, PARTS),
    )
    fence_async_shared()
    instruction("griddepcontrol.wait;")
    FEW: gl.constexpr = C.spare_registers
    gl.warp_specialize(
        [
            (_compute, (channels, results, masking, C, 0)),
            (_compute, (channels, results, masking, C, 1)),
            (_plan, (channels, q, queue, C)),
            (_stream, (channels, k, v, queue.schedule, masking, group, C)),
        ],
        [4, 1, 1],
        [C.tiles.registers, FEW, FEW],
    )


@gluon.jit
def _plan(channels, q, queue, C: gl.constexpr):
    PARTS: gl.constexpr = C.tiles.parts
    item, number = 0, gl.program_id(0)
    while number < queue.all_heads * queue.tiles:
        b, h, tile = locate(queue, number, 1, C.ordering)
        steps = gl.load(schedule_row(queue.schedule, b, h, tile) + ALL_TILES)
        post_item(channels.items, item, b, h, tile, gl.maximum(steps, 1))
        wait_empty(channels.q, item)
        at = slot(channels.q, item)
        mbarrier.expect(channels.q.full.index(at), PARTS * q.block_type.nbytes)
        for part in gl.static_range(PARTS):
            buffer = channels.q.buffers.index(at * PARTS + part)
            tma_load(q, [b, h, (tile * PARTS + part) * PART, 0], channels.q.full.index(at), buffer)
        wait_until_asked(channels.gate, item)
        item, number = item + 1, gl.num_programs(0) + draw_one_each(queue)
    post_item(channels.items, item, 0, 0, 0, STOP)


@gluon.jit
def _stream(channels, k, v, schedule, masking, group, C: gl.constexpr):
    item, step, pool = 0, 0, masking.pool
    b, h, tile, steps = take_item(channels.items, item)
    while steps != STOP:
        row, place, kv_head = schedule_row(schedule, b, h, tile), first_place(pool, b, h, tile), h // group
        partial_runs, full_runs = gl.load(row + PARTIAL_RUNS), gl.load(row + FULL_RUNS)
        stop_place, stop_step = place + pool.share, step + steps
        if partial_runs + full_runs == 0:  # an item needs a step, and the mask hides all of this one
            ask_for_next(channels.gate, 1, 1)
            _load_step(channels, k, v, step, b, kv_head, 0, UNPOOLED)
            step += 1
        while step < stop_step:
            start, stop, is_partial, partial_runs, full_runs = next_run(row, schedule.capacity, partial_runs, full_runs)
            while stop > start:
                stop -= 1
                kind = kind_of(is_partial, place, stop_place)
                kind = checked_if_uniform(kind, masking, b, h, tile * C.tiles.queries, stop * C.tiles.keys, C)
                ask_for_next(channels.gate, steps, stop_step - step)
                _load_step(channels, k, v, step, b, kv_head, stop, kind)
                step, place = step + 1, place + is_partial.to(gl.int32)
        item += 1
        b, h, tile, steps = take_item(channels.items, item)


@gluon.jit
def _load_step(channels, k, v, step, b, kv_head, kv_tile, kind):
    first_key = kv_tile * k.block_shape[2]
    wait_empty(channels.k, step)
    post(channels.steps, step, (first_key, kind))
    start_load(channels.k, step, k, b, kv_head, first_key)
    wait_empty(channels.v, step)
    start_load(channels.v, step, v, b, kv_head, first_key)


@gluon.jit
def _compute(channels, results, masking, C: gl.constexpr, OWN: gl.constexpr):
    V: gl.constexpr = C.variant
    KEYS: gl.constexpr = C.tiles.keys
    DTYPE: gl.constexpr = channels.v.buffers.dtype
    acc, weights = zeros(channels.v.buffers.shape[4]), pack(zeros(KEYS), DTYPE)
    row_max, row_sum = softmax.lowest_max(KEYS), gl.zeros([PART, 4], gl.float32, QUADS)
    item, step, steps, b, h, first_query = 0, 0, 0, 0, 0, 0
    if C.tiles.takes_turns and OWN == 1:
        give_turn(0)
    while steps != STOP:
        # An item's first Q.K goes with the last P.V of the one before. Before the first item and after the last, one of
        # the two reads stale memory and is thrown away: a product inside a branch would be serialised.
        old_b, old_h, old_first_query, old_max, old_sum = b, h, first_query, row_max, row_sum
        b, h, tile, steps = take_item(channels.items, item)
        first_query = (tile * C.tiles.parts + OWN) * PART
        shared = V.shared(masking.operands, b, h)
        place = b, h, first_query, shared, V.queries(shared, row_indices(first_query, accumulator(KEYS)))
        factor = V.factors(shared)[0]
        wait_full(channels.q, item, steps != STOP)
        q = matrix(channels.q.buffers, slot(channels.q, item) * C.tiles.parts + OWN)
        pending, values, first_key = _step(
            channels, masking, place, q, weights, acc, step, steps != STOP, item > 0, C, OWN
        )
        acc = _settle(channels, pending, step, item > 0)
        row_max = softmax.raised_max(softmax.lowest_max(KEYS), values, factor, V)
        first_weights, row_sum = softmax.weigh(values, row_max, factor, V)
        weights = _drop(pack(first_weights, DTYPE), place, first_key, C)
        if item > 0:
            _store(channels, results, masking, acc, old_max, old_sum, old_b, old_h, old_first_query, C, OWN)
        acc = zeros(acc.shape[1])
        for later in range(step + 1, step + steps):
            pending, values, first_key = _step(channels, masking, place, q, weights, acc, later, True, True, C, OWN)
            acc, row_max, row_sum, weights = _absorb(channels, pending, later, row_max, row_sum, values, factor, C)
            weights = _drop(weights, place, first_key, C)
        release(channels.q, item, steps != STOP)
        item, step = item + 1, step + steps
    if C.tiles.takes_turns and OWN == 0:
        wait_turn(0)
    tma.store_wait(0)


@gluon.jit
def _step(channels, masking, place, q, weights, acc, step, has_k, has_v, C: gl.constexpr, OWN: gl.constexpr):
    """Start adding the weights of the step before to `acc`. Also gives this step's scores and first key."""
    V: gl.constexpr = C.variant
    b, h, first_query, shared, queries = place
    wait_full(channels.k, step, has_k)
    first_key = gl.where(has_k, read(channels.steps, step, 0), 0)
    kind = gl.where(has_k, read(channels.steps, step, 1), FULL)
    words = pooled_words(masking, b, h, kind, first_query, first_key, OWN, C)
    if C.tiles.takes_turns:
        wait_turn(OWN)
    dots = inner_products(q, matrix(channels.k.buffers, slot(channels.k, step)), C.depth)
    wait_full(channels.v, step - 1, has_v)
    pending = add_product(acc, weights, matrix(channels.v.buffers, slot(channels.v, step - 1)))
    if C.tiles.takes_turns:
        give_turn(1 - OWN)
    dots = warpgroup_mma_wait(1, deps=[dots])
    release(channels.k, step, has_k)
    if C.uniform_test is None:
        values = V.score(shared, queries, V.keys(shared, column_indices(first_key, C.tiles.keys)), dots)[0]
        if kind != FULL:
            values = hide(values, -float("inf"), words, masking, shared, first_query, first_key, C)
    elif kind == FULL:
        values = V.score(shared, V.queries(shared, first_query), V.keys(shared, first_key), dots)[0]
    else:
        values = V.score(shared, queries, V.keys(shared, column_indices(first_key, C.tiles.keys)), dots)[0]
        values = hide(values, -float("inf"), words, masking, shared, first_query, first_key, C)
    return pending, values, first_key


@gluon.jit
def _settle(channels, pending, step, has_v):
    acc = warpgroup_mma_wait(0, deps=[pending])
    release(channels.v, step - 1, has_v)
    return acc


@gluon.jit
def _absorb(channels, pending, step, row_max, row_sum, values, factor, C: gl.constexpr):
    """Take a step's scores into the softmax. Gives its new state, and their packed weights."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.v.buffers.dtype
    if C.tiles.overlaps:
        weights, sums = softmax.weigh(values, row_max, factor, V)
        is_stale = softmax.is_stale(sums)
        wait_full(channels.v, step - 1)  # returns at once, but ptxas cannot hoist the wait for P.V across it
        acc = _settle(channels, pending, step, True)
        packed = pack(weights, DTYPE)
    else:
        acc = _settle(channels, pending, step, True)
        weights, sums = softmax.weigh(values, row_max, factor, V)
        packed = pack(weights, DTYPE)
        is_stale = softmax.is_stale(sums)
    if is_stale:
        acc, row_max, row_sum = softmax.rebase(acc, row_max, row_sum, values, factor, V)
        weights, sums = softmax.weigh(values, row_max, factor, V)
        packed = pack(weights, DTYPE)
    return acc, row_max, row_sum + sums, packed


@gluon.jit
def _drop(weights, place, first_key, C: gl.constexpr):
    V: gl.constexpr = C.variant
    if V.has_dropout:
        shared, queries = place[3], place[4]
        weights = keep_packed(weights, V.keep(shared, queries, V.keys(shared, column_indices(first_key, C.tiles.keys))))
    return weights


@gluon.jit
def _store(channels, results, masking, acc, row_max, row_sum, b, h, first_query, C: gl.constexpr, OWN: gl.constexpr):
    V: gl.constexpr = C.variant
    normaliser, lse, lse_error = softmax.finish(row_max, row_sum, results.sinks, h, V, C.has_sinks)
    out = (acc * per_row(normaliser * results.keep_scale, acc)).to(results.out.dtype)
    WIDTH: gl.constexpr = results.out.block_shape[3]
    if out.shape[1] > WIDTH:  # noqa: SIM108
        pieces = gl.split(out.reshape([PART, 2, WIDTH]).permute((0, 2, 1)))
    else:
        pieces = (out,)
    for i in gl.static_range(len(pieces)):
        tma.store_wait(0)
        matrix(channels.out, OWN).store(pieces[i])
        fence_async_shared()
        tma_store(results.out, [b, h, first_query, i * WIDTH], channels.out.index(OWN))
    q_idx = first_query + gl.arange(0, PART, lse.type.layout)
    offsets = b * results.lse_strides[0] + h * results.lse_strides[1] + q_idx * results.lse_strides[2]
    gl.store(results.lse + offsets, lse, q_idx < masking.row_length)
    gl.store(results.lse_errors + offsets, lse_error, q_idx < masking.row_length)
