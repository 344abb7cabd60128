"""The backward pass for listed keys that many rows share, as with DeepSeek's 128 heads of dim 576.

No multiprocessor has room for such a tile's Q, dO and dQ. So the first kernel writes each listed pair's weight and the
gradient of its product, which take `[tile, place in the list, row]`, and the others are plain products with those, a
few columns at a time. A launch takes a share of the tiles, so that the pairs need no more memory than q and out.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import lists, merge, work
from attnloom.backends.gpu.triton.backward import tile_gradients
from attnloom.backends.gpu.triton.gathered_backward import add_amounts, first_sum, row_starts, row_terms, term_places

DEPTH = tl.constexpr(64)  # of each step of a product
TERM_ROWS = tl.constexpr(8)


class Share(NamedTuple):
    first: int  # tile
    stop: int
    places: Integer  # that a tile has room for


@jit
def write_terms(results, cotangents, terms, batch, CONFIG: tl.constexpr):
    await_predecessor(CONFIG.overlaps)
    HEADS: tl.constexpr = CONFIG.team * CONFIG.teams
    row, q_len = tl.program_id(0).to(tl.int64) * TERM_ROWS + tl.arange(0, TERM_ROWS), batch.q_lengths.most
    is_row = row // HEADS < batch.tokens
    found = row_terms(results, cotangents, row // HEADS // q_len, row // HEADS % q_len, row % HEADS, is_row, CONFIG)[1]
    for i in tl.static_range(3):
        tl.store(terms[i] + row, found[i], is_row)


@jit
def _locate(selected, batch, division, number, CONFIG: tl.constexpr):
    """A tile's batch entry and KV head; its rows' queries and heads, and which exist; and its list, and its length."""
    program, team, tile = work.place(division, number, CONFIG)
    units = work.unit_count(batch.q_lengths.most, CONFIG)
    b, ends = program // units, work.unit_rows(program % units, batch.q_lengths.most, CONFIG)
    row = ends[0] + tile * CONFIG.tile_q + tl.arange(0, CONFIG.tile_q)
    q_idx, h = merge.locate_rows(team, row, ends[1], CONFIG)
    found, count = lists.find(selected, b, 0, team * CONFIG.team, ends[0] // CONFIG.team, b >= 0)
    entries = selected.entries + found * selected.room
    return b, team * CONFIG.team // CONFIG.group, q_idx, h, row < ends[1], entries, count


@jit
def _keys(entries, count, step, batch, CONFIG: tl.constexpr):
    return lists.keys(entries, count, step, tl.arange(0, CONFIG.tile_kv), batch.kv_lengths.most, CONFIG)


@jit
def _columns(starts, exists, first, COUNT: tl.constexpr, DIM: tl.constexpr):
    column = first + tl.arange(0, COUNT)[None, :]
    return starts[:, None] + column, exists[:, None] & (column < DIM)


@jit
def _load(starts, exists, first, COUNT: tl.constexpr, DIM: tl.constexpr):
    addresses, exists = _columns(starts, exists, first, COUNT, DIM)
    return tl.load(addresses, exists, 0.0)


@jit
def _pairs(array, share, number, step, CONFIG: tl.constexpr):
    place = (number - share.first) * share.places + step * CONFIG.tile_kv + tl.arange(0, CONFIG.tile_kv)
    return array + place[:, None] * CONFIG.tile_q + tl.arange(0, CONFIG.tile_q)[None, :]


@jit
def pair_gradients(
    q, kv, dout, selected, terms, weights, dscores, share, targets, batch, division, operands, keep_scale,
    CONFIG: tl.constexpr, BY_ROWS: tl.constexpr,
):  # fmt: skip
    """One program for each step of each tile. Products are keys by rows, unless there are rows enough for all warps."""
    await_predecessor(CONFIG.overlaps)
    V: tl.constexpr = CONFIG.listed
    steps = (share.places // CONFIG.tile_kv).to(tl.int32)
    number, step = share.first + tl.program_id(0) // steps, tl.program_id(0) % steps
    if number >= share.stop:
        return
    b, kv_head, q_idx, h, is_row, entries, count = _locate(selected, batch, division, number, CONFIG)
    if step * CONFIG.tile_kv >= count * CONFIG.block:
        return
    kv_idx, is_key = _keys(entries, count, step, batch, CONFIG)
    SHAPE: tl.constexpr = (CONFIG.tile_q, CONFIG.tile_kv) if BY_ROWS else (CONFIG.tile_kv, CONFIG.tile_q)
    dots, dweights, found = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32), ()
    if BY_ROWS:
        found = _terms(terms, term_places(batch, b, q_idx, h, CONFIG), BY_ROWS)
    for first in range(0, CONFIG.dim if CONFIG.dim > CONFIG.v_dim else CONFIG.v_dim, DEPTH):
        keys = _load(row_starts(kv.k, b, kv_idx, kv_head), is_key, first, DEPTH, CONFIG.dim)
        queries = _load(row_starts(q, b, q_idx, h), is_row, first, DEPTH, CONFIG.dim)
        douts = _load(row_starts(dout, b, q_idx, h), is_row, first, DEPTH, CONFIG.v_dim)
        values = keys
        if not CONFIG.v_is_k:
            values = _load(row_starts(kv.v, b, kv_idx, kv_head), is_key, first, DEPTH, CONFIG.v_dim)
        if BY_ROWS:
            dots, dweights = tl.dot(queries, tl.trans(keys), dots), tl.dot(douts, tl.trans(values), dweights)
        else:
            dots, dweights = tl.dot(keys, tl.trans(queries), dots), tl.dot(values, tl.trans(douts), dweights)
    if not BY_ROWS:
        found = _terms(terms, term_places(batch, b, q_idx, h, CONFIG), BY_ROWS)
    shared = V.shared(operands, b, _along(h, BY_ROWS))
    position = shared, V.queries(shared, _along(q_idx, BY_ROWS)), V.keys(shared, _along(kv_idx, not BY_ROWS))
    exists = _along(is_key, not BY_ROWS) & _along(is_row, BY_ROWS)
    kept, slopes = tile_gradients(dots, dweights, found, exists, position, targets, keep_scale, V, CONFIG, False)
    kept, slopes = kept.to(weights.dtype.element_ty), slopes.to(dscores.dtype.element_ty)
    if BY_ROWS:
        kept, slopes = tl.trans(kept), tl.trans(slopes)
    tl.store(_pairs(weights, share, number, step, CONFIG), kept)
    tl.store(_pairs(dscores, share, number, step, CONFIG), slopes)


@jit
def _along(x, IS_FIRST: tl.constexpr):
    return tl.expand_dims(x, 1 if IS_FIRST else 0)


@jit
def _terms(terms, places, BY_ROWS: tl.constexpr):
    found = ()
    for i in tl.static_range(3):
        found += (_along(tl.load(terms[i] + places), BY_ROWS),)
    return found


@jit
def _zeros(ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return tl.zeros([ROWS, COLUMNS], tl.float32)


@jit
def query_sums(k, selected, dscores, share, dq, batch, division, operands, CONFIG: tl.constexpr, COLUMNS: tl.constexpr):
    """One program for some columns of a tile's dQ. Those of a tile go together, as they read the same pairs."""
    await_predecessor(CONFIG.overlaps)
    CHUNKS: tl.constexpr = (CONFIG.dim + COLUMNS - 1) // COLUMNS
    number, first = share.first + tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS * COLUMNS
    if number >= share.stop:
        return
    b, kv_head, q_idx, h, is_row, entries, count = _locate(selected, batch, division, number, CONFIG)
    total = _zeros(CONFIG.tile_q, COLUMNS)
    for step in range(tl.cdiv(count * CONFIG.block, CONFIG.tile_kv)):
        kv_idx, is_key = _keys(entries, count, step, batch, CONFIG)
        keys = _load(row_starts(k, b, kv_idx, kv_head), is_key, first, COLUMNS, CONFIG.dim)
        total = tl.dot(tl.trans(tl.load(_pairs(dscores, share, number, step, CONFIG))), keys, total)
    total *= CONFIG.listed.factors(CONFIG.listed.shared(operands, b, b * 0))[1]
    addresses, exists = _columns(row_starts(dq, b, q_idx, h), is_row, first, COLUMNS, CONFIG.dim)
    tl.store(addresses, total.to(dq.address.dtype.element_ty), exists)


@jit
def key_sums(
    rows, selected, pairs, share, target, batch, division,
    CONFIG: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr,
):  # fmt: skip
    """Add a tile's share to some columns of dK or dV. The grid's second axis cuts the lists into sections.

    Lists are sorted, so while all tiles take the same section, they add to few enough keys for L2.
    """
    await_predecessor(CONFIG.overlaps)
    CHUNKS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    number, first = share.first + tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS * COLUMNS
    if number >= share.stop:
        return
    b, kv_head, q_idx, h, is_row, entries, count = _locate(selected, batch, division, number, CONFIG)
    held = _load(row_starts(rows, b, q_idx, h), is_row, first, COLUMNS, DIM)
    origin = first_sum(batch, b, kv_head, CONFIG)
    steps, section, sections = tl.cdiv(count * CONFIG.block, CONFIG.tile_kv), tl.program_id(1), tl.num_programs(1)
    for step in range(steps * section // sections, steps * (section + 1) // sections):
        kv_idx, is_key = _keys(entries, count, step, batch, CONFIG)
        addresses, exists = _columns(target.sums + (origin + kv_idx) * DIM, is_key, first, COLUMNS, DIM)
        amounts = tl.dot(tl.load(_pairs(pairs, share, number, step, CONFIG)), held)
        add_amounts(target, addresses, amounts, exists, CONFIG)
