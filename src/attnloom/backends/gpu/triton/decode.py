"""The kernel whose rows are the heads of a team, and which gathers its keys: from pages, from lists, or from both."""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import blocks, cache, lists, merge, softmax, work
from attnloom.backends.gpu.triton.blocks import View
from attnloom.backends.gpu.triton.cache import Scales, Table
from attnloom.backends.gpu.triton.reach import LANES, next_run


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
    program, team, tile = work.place(division, tl.program_id(0), CONFIG)
    cursor, stretch = work.begin(batch, division, reach, program, tl.arange(0, LANES), CONFIG)
    while cursor[0] < stretch[0]:
        piece, cursor = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)
        if (piece.slot > -2) & (piece.first_row + tile * CONFIG.tile_q < piece.stop_row):
            rows, fixed = begin_tile(q, kv, batch, piece, team, tile, CONFIG)
            extent = tile_extent(piece, team, tile, CONFIG)
            state = _attend(fixed, selected, reach, operands, piece, rows, extent, keep_scale, CONFIG)
            end_tile(state, rows, piece, team, sinks, results, partials, CONFIG)


@jit
def begin_tile(q, kv, batch, piece, team, tile, CONFIG: tl.constexpr):
    """Each row's place in its unit, its query and head, and whether it exists; and what every step needs."""
    row = tile * CONFIG.tile_q + tl.arange(0, CONFIG.tile_q)
    q_idx, h = merge.locate_rows(team, piece.first_row + row, piece.stop_row, CONFIG)
    is_row, kv_head = piece.first_row + row < piece.stop_row, team * CONFIG.team // CONFIG.group
    starts = merge.row_addresses(q, piece.request, piece.first_token, q_idx, h, CONFIG)
    queries, unit = cache.match_keys(blocks.load(starts, is_row, CONFIG.dim), kv.k)
    unit *= cache.head_scale(kv.k_scales, kv_head)
    return (row, q_idx, h, is_row), (queries, unit, q, kv, tl.minimum(piece.request, batch.requests - 1), kv_head)


@jit
def end_tile(state, rows, piece, team, sinks, results, partials, CONFIG: tl.constexpr):
    row, q_idx, h, is_row = rows
    if piece.slot < 0:
        destinations = ()
        for i in tl.static_range(len(results)):
            destinations += (merge.row_addresses(results[i], piece.request, piece.first_token, q_idx, h, CONFIG),)
        softmax.finish(state, 1.0, sinks, h, destinations, is_row, CONFIG)
    else:
        place = merge.slot_places(partials, piece.slot, team, row, CONFIG)
        tl.store(partials.tops + place, state[0], is_row)
        tl.store(partials.sums + place, state[1], is_row)
        blocks.store(partials.totals + place * CONFIG.v_dim, is_row, state[2], 1.0, CONFIG.v_dim)


@jit
def tile_extent(piece, team, tile, CONFIG: tl.constexpr):
    """The first and last head, and the first and last query, of a unit's tile."""
    first_row = piece.first_row + tile * CONFIG.tile_q
    last_row = tl.minimum(first_row + CONFIG.tile_q, piece.stop_row) - 1
    return (team * CONFIG.team, (team + 1) * CONFIG.team - 1), (first_row // CONFIG.team, last_row // CONFIG.team)


@jit
def _attend(fixed, selected, reach, operands, piece, rows, extent, keep_scale, CONFIG: tl.constexpr):
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    b, heads, ends, state = fixed[4], extent[0], extent[1], start_state(CONFIG)
    if CONFIG.block > 0:
        side = softmax.row_side(operands[0], b, rows[2], rows[1], LISTED)
        number, count = lists.find(selected, b, piece.first_token, heads[0], ends[0], piece.length > 0)
        entries = selected.entries + number * selected.room
        for step in range(piece.first_step, tl.minimum(piece.stop_step, tl.cdiv(count * CONFIG.block, TILE_KV))):
            kv_idx, is_key = lists.keys(entries, count, step, tl.arange(0, TILE_KV), piece.length, CONFIG)
            state = absorb(state, fixed, side, kv_idx, is_key, True, LISTED, CONFIG)
    if CONFIG.has_range:
        side = softmax.row_side(operands[1], b, rows[2], rows[1], RANGED)
        start, stop = tl.maximum(piece.first_step, piece.listed) + piece.shift, piece.stop_step + piece.shift
        while start < stop:
            run_start, start = next_run(reach, b, heads, ends, start, stop, piece.length, tl.arange(0, LANES), CONFIG)
            for first in range(run_start * TILE_KV, start * TILE_KV, TILE_KV):
                kv_idx = first + tl.arange(0, TILE_KV)
                state = absorb(state, fixed, side, kv_idx, kv_idx < piece.length, True, RANGED, CONFIG)
    return end_state(state, fixed, side, keep_scale, CONFIG)


@jit
def start_state(CONFIG: tl.constexpr):
    """The softmax's, and the largest scale so far. Weights are relative to it, lest a small one underflow float16."""
    row_max, row_sum, total = softmax.start(CONFIG)
    if CONFIG.pairs_values:
        half = blocks.zeros(CONFIG.tile_q, CONFIG.v_dim // 2)[0]
        total = half, half
    return row_max, row_sum, total, tl.cast(1e-30, tl.float32)


@jit
def end_state(state, fixed, side, gain, CONFIG: tl.constexpr):
    """With the maximum as a score, and the values at their true scale."""
    row_max, row_sum, total, v_unit = state
    if CONFIG.pairs_values:
        total = (tl.interleave(total[0], total[1]),)
    gain *= cache.head_scale(fixed[3].v_scales, fixed[5])
    if fixed[3].v_scales.by_token.dtype.is_ptr():
        gain *= v_unit
    return row_max * side[2], row_sum, blocks.scaled(total, gain)


@jit
def absorb(state, fixed, side, kv_idx, is_key, is_row, V: tl.constexpr, CONFIG: tl.constexpr):
    queries, unit, q, kv, b, kv_head = fixed
    shared, rows, factor = side
    page, slot = cache.locate(kv.table, b, kv_idx, is_key, CONFIG)
    keys = cache.read(kv.k, kv_head, page, slot, is_key, q, CONFIG.dim, False, CONFIG)
    dots = blocks.inner_products(queries, keys, CONFIG) * unit[:, None]
    if kv.k_scales.by_token.dtype.is_ptr():
        dots *= cache.token_scales(kv.k_scales, kv_head, page, slot, is_key)[None, :]
    cols = V.keys(shared, kv_idx[None, :])
    is_visible = V.mask(shared, rows, cols) & is_key[None, :] & is_row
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
