"""The kernel whose rows are the heads of a team, and which gathers its keys: from pages, from lists, or from both."""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import await_predecessor, jit
from attnloom.backends.gpu.triton import blocks, cache, lists, merge, softmax, work
from attnloom.backends.gpu.triton.blocks import View
from attnloom.backends.gpu.triton.cache import Scales, Table
from attnloom.backends.gpu.triton.reach import next_run


class Cache(NamedTuple):
    k: View
    v: View
    table: Table
    k_scales: Scales
    v_scales: Scales


@jit
def attention_decode(
    q, kv, selected, sinks, results, partials, batch, division, reach, operands, keep_scale, CONFIG: tl.constexpr
):
    """`operands` are those of `CONFIG.listed` and of `CONFIG.ranged`."""
    await_predecessor(CONFIG.overlaps)
    program, team, tile = work.place(batch, division)
    cursor, stretch = work.begin(batch, division, reach, program, CONFIG)
    while cursor[0] < stretch[0]:
        piece, cursor = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)
        if (piece.slot > -2) & (piece.first_row + tile * CONFIG.tile_q < piece.stop_row):
            row = tile * CONFIG.tile_q + tl.arange(0, CONFIG.tile_q)
            q_idx, h = merge.locate_rows(batch, team, piece.first_row + row, piece.stop_row)
            is_row = piece.first_row + row < piece.stop_row
            starts = merge.row_addresses(q, piece.request, piece.first_token, q_idx, h, CONFIG)
            queries = blocks.load(starts, is_row, CONFIG.dim)
            state = _attend(queries, q, kv, selected, batch, reach, operands, piece, team, tile, q_idx, h, CONFIG)
            state = state[0], state[1], blocks.scaled(state[2], state[3] * keep_scale)
            if piece.slot < 0:
                merge.write(state, results, sinks, piece.request, piece.first_token, q_idx, h, is_row, CONFIG)
            else:
                place = merge.slot_places(partials, batch, piece.slot, team, row)
                tl.store(partials.tops + place, state[0], is_row)
                tl.store(partials.sums + place, state[1], is_row)
                blocks.store(partials.totals + place * CONFIG.v_dim, is_row, state[2], 1.0, CONFIG.v_dim)


@jit
def tile_extent(batch, piece, team, tile, CONFIG: tl.constexpr):
    """The first and last head, and the first and last query, of a unit's tile."""
    first_row = piece.first_row + tile * CONFIG.tile_q
    last_row = tl.minimum(first_row + CONFIG.tile_q, piece.stop_row) - 1
    return (team * batch.team, (team + 1) * batch.team - 1), (first_row // batch.team, last_row // batch.team)


@jit
def _attend(queries, q, kv, selected, batch, reach, operands, piece, team, tile, q_idx, h, CONFIG: tl.constexpr):
    """The softmax state after a piece, with its maximum as a score, and what the weighted values are short of."""
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    b, kv_head = tl.minimum(piece.request, batch.requests - 1), team * batch.team // batch.group
    heads, ends = tile_extent(batch, piece, team, tile, CONFIG)
    queries, unit = cache.match_keys(queries, kv.k)
    fixed = queries, unit * cache.head_scale(kv.k_scales, kv_head), q, kv, b, kv_head
    state = softmax.start(CONFIG)
    if CONFIG.pairs_values:
        half = blocks.zeros(CONFIG.tile_q, CONFIG.v_dim // 2)[0]
        state = state[0], state[1], (half, half)
    # The last part is the largest scale so far. Weights are relative to it, lest a small one underflow float16.
    state = state[0], state[1], state[2], tl.cast(1e-30, tl.float32)

    if CONFIG.block > 0:
        side = softmax.row_side(operands[0], b, h, q_idx, LISTED)
        number, count = lists.find(selected, b, piece.first_token, team * batch.team, ends[0], piece.length > 0)
        for step in range(piece.first_step, tl.minimum(piece.stop_step, tl.cdiv(count * CONFIG.block, TILE_KV))):
            kv_idx, is_key = lists.keys(
                selected.entries + number * selected.room, count, step, tl.arange(0, TILE_KV), piece.length, CONFIG
            )
            state = _absorb(state, fixed, side, kv_idx, is_key, LISTED, CONFIG)
    if CONFIG.has_range:
        side = softmax.row_side(operands[1], b, h, q_idx, RANGED)
        start, stop = tl.maximum(piece.first_step, piece.listed) + piece.shift, piece.stop_step + piece.shift
        while start < stop:
            run_start, start = next_run(reach, b, heads, ends, start, stop, piece.length, CONFIG)
            for first in range(run_start * TILE_KV, start * TILE_KV, TILE_KV):
                kv_idx = first + tl.arange(0, TILE_KV)
                state = _absorb(state, fixed, side, kv_idx, kv_idx < piece.length, RANGED, CONFIG)

    row_max, row_sum, total, v_unit = state
    if CONFIG.pairs_values:
        total = (tl.interleave(total[0], total[1]),)
    gain = cache.head_scale(kv.v_scales, kv_head)
    if kv.v_scales.by_token.dtype.is_ptr():
        gain *= v_unit
    return row_max * side[2], row_sum, total, gain


@jit
def _absorb(state, fixed, side, kv_idx, is_key, V: tl.constexpr, CONFIG: tl.constexpr):
    queries, unit, q, kv, b, kv_head = fixed
    shared, rows, factor = side
    page, slot = cache.locate(kv.table, b, kv_idx, is_key, CONFIG)
    keys = cache.read(kv.k, kv_head, page, slot, is_key, q, CONFIG.dim, False, CONFIG)
    dots = blocks.inner_products(queries, keys, CONFIG) * unit[:, None]
    if kv.k_scales.by_token.dtype.is_ptr():
        dots *= cache.token_scales(kv.k_scales, kv_head, page, slot, is_key)[None, :]
    cols = V.keys(shared, kv_idx[None, :])
    is_visible = V.mask(shared, rows, cols) & is_key[None, :]
    scores = tl.where(is_visible, V.score(shared, rows, cols, dots)[0], -float("inf"))
    weights, weighed = softmax.weigh((state[0], state[1], state[2]), scores, factor, CONFIG)
    total, v_unit = weighed[2], state[3]
    if V.has_dropout:
        weights = tl.where(V.keep(shared, rows, cols), weights, 0.0)
    if kv.v_scales.by_token.dtype.is_ptr():
        scales = cache.token_scales(kv.v_scales, kv_head, page, slot, is_key)
        largest = tl.maximum(v_unit, tl.max(tl.abs(scales), 0))
        weights, total = weights * (scales / largest)[None, :], blocks.scaled(total, v_unit / largest)
        v_unit = largest
    if CONFIG.v_is_k:
        values = keys
    else:
        values = cache.read(kv.v, kv_head, page, slot, is_key, q, CONFIG.v_dim, CONFIG.pairs_values, CONFIG)
    return weighed[0], weighed[1], blocks.add_weighted(total, weights, values, CONFIG), v_unit
