"""The decoding kernel: one program for each item of `work` and each KV head.

A split leaves its softmax state in its slot. Whichever split of a tile finishes last merges them all, in their order.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import LOG2E, await_predecessor, jit
from attnloom.backends.gpu.triton import blocks, cache, softmax
from attnloom.backends.gpu.triton import work as field
from attnloom.backends.gpu.triton.work import may_see

_SEGMENTS = tl.constexpr(64)  # an item's keys are bounded in this many parts, so that gaps in a mask are skipped


class Partials(NamedTuple):
    """Each is float32 and starts `[slot, kv_head, row]`."""

    tops: Pointer
    sums: Pointer
    totals: Pointer


class Heads(NamedTuple):
    kv_heads: int
    group: int
    mask_copies: int  # how many heads of a group have a mask of their own


@jit
def _rows(record, kv_head, heads, COUNT: tl.constexpr):
    """The query and head of a tile's first rows, and which of those rows exist."""
    row, rows = tl.load(record + field.FIRST_ROW) + tl.arange(0, COUNT), tl.load(record + field.ROWS)
    clamped = tl.minimum(row, rows - 1)
    return clamped // heads.group, kv_head * heads.group + clamped % heads.group, row < rows


@jit
def _addresses(array, record, q_idx, h, CONFIG: tl.constexpr):
    if CONFIG.is_ragged:
        origin = tl.load(record + field.FIRST_TOKEN).to(tl.int64) * array.token_stride
    else:
        origin = tl.load(record + field.REQUEST) * array.batch_stride
    return array.address + origin + (h * array.head_stride + q_idx.to(tl.int64) * array.token_stride)


@jit
def attention_decode(
    q, k, v, table, k_scales, v_scales, sinks, results, work, partials, operands, reach_operands, heads, keep_scale,
    V: tl.constexpr, REACH: tl.constexpr, CONFIG: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_predecessor(OVERLAPS)
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    item, kv_head = tl.program_id(0) // heads.kv_heads, tl.program_id(0) % heads.kv_heads
    tile = tl.load(work.items + item)
    if tile < 0:
        return
    record = work.records + tile * field.FIELDS
    b, first_item = tl.load(record + field.REQUEST), tl.load(record + field.FIRST_ITEM)
    start, stop, splits = tl.load(record + field.START), tl.load(record + field.STOP), tl.load(record + field.SPLITS)
    keys_each = tl.cdiv(stop - start, splits * TILE_KV) * TILE_KV
    start += (item - first_item) * keys_each
    stop = tl.minimum(stop, start + keys_each)

    q_idx, h, is_row = _rows(record, kv_head, heads, TILE_Q)
    queries, unit = cache.match_keys(blocks.load(_addresses(q, record, q_idx, h, CONFIG), is_row, CONFIG.dim), k)
    unit *= cache.head_scale(k_scales, kv_head)
    shared = V.shared(operands, b, h[:, None])
    rows = V.queries(shared, q_idx[:, None])
    factor, _ = V.factors(V.shared(operands, b, h))

    span = tl.cdiv(keys_each, _SEGMENTS * TILE_KV) * TILE_KV
    edges = tl.minimum(start + tl.arange(0, _SEGMENTS) * span, stop)
    is_seen = (edges < stop) & may_see(
        reach_operands, b, kv_head * heads.group, heads.mask_copies, tl.min(q_idx, 0), tl.max(q_idx, 0),
        edges, tl.minimum(edges + span, stop) - 1, REACH,
    )  # fmt: skip
    state = softmax.start(CONFIG)
    if CONFIG.pairs_values:
        half = blocks.zeros(TILE_Q, CONFIG.v_dim // 2)[0]
        state = state[0], state[1], (half, half)
    v_unit = 1e-30  # the largest scale so far. Weights are relative to it, lest a small one underflow float16
    run_start = tl.min(tl.where(is_seen, edges, stop), 0)
    while run_start < stop:
        run_stop = tl.min(tl.where((edges > run_start) & ~is_seen, edges, stop), 0)
        for first in range(run_start, run_stop, TILE_KV):
            kv_idx = first + tl.arange(0, TILE_KV)
            is_key = kv_idx < stop
            page, slot = cache.locate(table, b, kv_idx, is_key, CONFIG)
            keys = cache.read(k, kv_head, page, slot, is_key, q, CONFIG.dim, False, CONFIG)
            dots = blocks.inner_products(queries, keys, CONFIG) * unit[:, None]
            if k_scales.by_token.dtype.is_ptr():
                dots *= cache.token_scales(k_scales, kv_head, page, slot, is_key)[None, :]
            cols = V.keys(shared, kv_idx[None, :])
            is_visible = V.mask(shared, rows, cols) & is_key[None, :]
            scores = tl.where(is_visible, V.score(shared, rows, cols, dots)[0], -float("inf"))
            weights, state = softmax.weigh(state, scores, factor, CONFIG)
            total = state[2]
            if V.has_dropout:
                weights = tl.where(V.keep(shared, rows, cols), weights, 0.0)
            if v_scales.by_token.dtype.is_ptr():
                scales = cache.token_scales(v_scales, kv_head, page, slot, is_key)
                largest = tl.maximum(v_unit, tl.max(tl.abs(scales), 0))
                weights, total = weights * (scales / largest)[None, :], blocks.scaled(total, v_unit / largest)
                v_unit = largest
            values = cache.read(v, kv_head, page, slot, is_key, q, CONFIG.v_dim, CONFIG.pairs_values, CONFIG)
            state = state[0], state[1], blocks.add_weighted(total, weights, values, CONFIG)
        run_start = tl.min(tl.where((edges > run_stop) & is_seen, edges, stop), 0)

    if CONFIG.pairs_values:
        state = state[0], state[1], (tl.interleave(state[2][0], state[2][1]),)
    gain = cache.head_scale(v_scales, kv_head) * keep_scale
    if v_scales.by_token.dtype.is_ptr():
        gain *= v_unit
    state = state[0] * factor, state[1], blocks.scaled(state[2], gain)
    if splits == 1:
        _write(state, record, kv_head, heads, sinks, results, CONFIG)
    else:
        place = _places(item, kv_head, heads, tl.arange(0, TILE_Q), CONFIG)
        is_kept = tl.arange(0, TILE_Q) < CONFIG.slot_rows
        tl.store(partials.tops + place, state[0], is_kept)
        tl.store(partials.sums + place, state[1], is_kept)
        blocks.store(partials.totals + place * CONFIG.v_dim, is_kept, state[2], 1.0, CONFIG.v_dim)
        tl.debug_barrier()  # every thread's stores come before the one thread's release
        arrived = tl.atomic_add(work.arrivals + first_item * heads.kv_heads + kv_head, 1, sem="acq_rel", scope="gpu")
        if arrived == splits - 1:
            merged = _merge(partials, first_item, splits, kv_head, heads, CONFIG)
            _write(merged, record, kv_head, heads, sinks, results, CONFIG)


@jit
def _places(slot, kv_head, heads, row, CONFIG: tl.constexpr):
    return (slot * heads.kv_heads + kv_head).to(tl.int64) * CONFIG.slot_rows + row


@jit
def _merge(partials, first_slot, splits, kv_head, heads, CONFIG: tl.constexpr):
    """The maximum and the sum stay apart, as their sum in an lse would lose the sum beside a huge score."""
    ROWS: tl.constexpr = CONFIG.slot_rows
    SLOTS: tl.constexpr = CONFIG.merged_slots
    row_sum, total = tl.zeros([ROWS], tl.float32), blocks.zeros(ROWS, CONFIG.v_dim)
    top = row_sum - float("inf")
    lane = tl.arange(0, SLOTS * ROWS)
    for base in tl.range(0, splits, SLOTS, num_stages=1):
        split = base + lane // ROWS
        place, exists = _places(first_slot + split, kv_head, heads, lane % ROWS, CONFIG), split < splits
        tops = tl.reshape(tl.load(partials.tops + place, exists, -float("inf")), [SLOTS, ROWS])
        sums = tl.reshape(tl.load(partials.sums + place, exists, 0.0), [SLOTS, ROWS])
        totals = blocks.load(partials.totals + place * CONFIG.v_dim, exists, CONFIG.v_dim)
        highest = tl.maximum(top, tl.max(tops, 0))
        shift = tl.where(highest == -float("inf"), 0.0, highest)
        shares, decay = tl.exp2((tops - shift[None, :]) * LOG2E), tl.exp2((top - shift) * LOG2E)
        summed = ()
        for piece in tl.static_range(len(total)):
            parts = tl.reshape(totals[piece], [SLOTS, ROWS, total[piece].shape[1]]) * shares[:, :, None]
            summed += (total[piece] * decay[:, None] + tl.sum(parts, 0),)
        top, row_sum, total = highest, row_sum * decay + tl.sum(sums * shares, 0), summed
    return top, row_sum, total


@jit
def _write(state, record, kv_head, heads, sinks, results, CONFIG: tl.constexpr):
    q_idx, h, is_row = _rows(record, kv_head, heads, state[0].shape[0])
    destinations = ()
    for i in tl.static_range(len(results)):
        destinations += (_addresses(results[i], record, q_idx, h, CONFIG),)
    softmax.finish(state, 1.0, sinks, h, destinations, is_row, CONFIG)
