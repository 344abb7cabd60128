"""The backward pass for listed keys. Its first kernel walks the keys as the forward pass did, and gathers dQ.

Blocks of keys get dK and dV from a second kernel, which walks the inverted lists. Single keys are too few for a product
of their own: the first kernel adds to their gradients with atomics, in fixed point if the call is deterministic.
"""

import triton.language as tl

from attnloom.backends.gpu.operations import fixed_point_shift, jit, power_of_two
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import blocks, inverse, lists, merge, softmax, work
from attnloom.backends.gpu.triton.backward import tile_gradients
from attnloom.backends.gpu.triton.decode import tile_extent
from attnloom.backends.gpu.triton.reach import LANES, next_run

ROUNDED_KEYS = tl.constexpr(16)


@jit
def gathered_queries(
    q, kv, selected, results, cotangents, dq, kept_terms, sums, targets, batch, division, reach, operands, keep_scale,
    CONFIG: tl.constexpr, ADDS_KEYS: tl.constexpr,
):  # fmt: skip
    """`kept_terms` are three arrays of `[batch, query, head]`. `sums` are dK's and dV's."""
    await_predecessor(CONFIG.overlaps)
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    program, team, tile = work.place(division, tl.program_id(0), CONFIG)
    cursor, stretch = work.begin(batch, division, reach, program, tl.arange(0, LANES), CONFIG)
    piece = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)[0]
    if piece.first_row + tile * CONFIG.tile_q >= piece.stop_row:
        return
    b, row = piece.request, piece.first_row + tile * CONFIG.tile_q + tl.arange(0, CONFIG.tile_q)
    q_idx, h = merge.locate_rows(team, row, piece.stop_row, CONFIG)
    is_row = row < piece.stop_row
    queries = blocks.load(row_starts(q, b, q_idx, h), is_row, CONFIG.dim)
    douts, terms = row_terms(results, cotangents, b, q_idx, h, is_row, CONFIG)
    if not ADDS_KEYS:
        for i in tl.static_range(3):
            tl.store(kept_terms[i] + term_places(batch, b, q_idx, h, CONFIG), terms[i], is_row)

    kv_head = team * CONFIG.team // CONFIG.group
    origin = first_sum(batch, b, kv_head, CONFIG)
    held = queries, douts, (terms[0][:, None], terms[1][:, None], terms[2][:, None]), is_row[:, None]
    fixed = held, kv, b, kv_head, sums, origin, targets, keep_scale
    heads, ends = tile_extent(piece, team, tile, CONFIG)
    total = blocks.zeros(CONFIG.tile_q, CONFIG.dim)
    side = softmax.row_side(operands[0], b, h, q_idx, LISTED)
    number, count = lists.find(selected, b, 0, heads[0], ends[0], piece.length > 0)
    entries = selected.entries + number * selected.room
    for step in range(tl.cdiv(count * CONFIG.block, TILE_KV)):
        kv_idx, is_key = lists.keys(entries, count, step, tl.arange(0, TILE_KV), piece.length, CONFIG)
        total = _query_step(total, fixed, side, kv_idx, is_key, LISTED, CONFIG, ADDS_KEYS)
    if CONFIG.has_range:
        beside = softmax.row_side(operands[1], b, h, q_idx, RANGED)
        start, stop = piece.listed + piece.shift, piece.stop_step + piece.shift
        while start < stop:
            run_start, start = next_run(reach, b, heads, ends, start, stop, piece.length, tl.arange(0, LANES), CONFIG)
            for first in range(run_start * TILE_KV, start * TILE_KV, TILE_KV):
                near = first + tl.arange(0, TILE_KV)
                total = _query_step(total, fixed, beside, near, near < piece.length, RANGED, CONFIG, ADDS_KEYS)
    blocks.store(row_starts(dq, b, q_idx, h), is_row, total, LISTED.factors(side[0])[1], CONFIG.dim)


@jit
def row_starts(array, b, token, h):
    return array.address + b * array.batch_stride + (h * array.head_stride + token.to(tl.int64) * array.token_stride)


@jit
def row_terms(results, cotangents, b, q_idx, h, is_row, CONFIG: tl.constexpr):
    """Some rows of dO, and their terms; see `backward.RowTerms`."""
    douts = blocks.load(row_starts(cotangents[0], b, q_idx, h), is_row, CONFIG.v_dim)
    outs = blocks.load(row_starts(results[0], b, q_idx, h), is_row, CONFIG.v_dim)
    delta = tl.full(is_row.shape, 0.0, tl.float32)
    if len(cotangents) == 2:
        delta -= tl.load(row_starts(cotangents[1], b, q_idx, h), is_row, 0.0)
    for i in tl.static_range(len(outs)):
        delta += tl.sum(outs[i].to(tl.float32) * douts[i].to(tl.float32), 1)
    lse = tl.load(row_starts(results[1], b, q_idx, h), is_row, -float("inf"))
    is_empty = lse == -float("inf")
    terms = tl.where(is_empty, 0.0, delta), tl.where(is_empty, float("inf"), lse)
    terms += (tl.load(row_starts(results[2], b, q_idx, h), is_row, 0.0),)
    return douts, terms


@jit
def first_sum(batch, b, kv_head, CONFIG: tl.constexpr):
    """The row of a head's first key, in the sums that atomics add to."""
    sheet = kv_head if CONFIG.shares_sums else b * (CONFIG.teams * CONFIG.team // CONFIG.group) + kv_head
    return sheet.to(tl.int64) * batch.kv_lengths.most


@jit
def term_places(batch, b, q_idx, h, CONFIG: tl.constexpr):
    return (b.to(tl.int64) * batch.q_lengths.most + q_idx) * (CONFIG.teams * CONFIG.team) + h


@jit
def _query_step(total, fixed, side, kv_idx, is_key, V: tl.constexpr, CONFIG: tl.constexpr, ADDS_KEYS: tl.constexpr):
    held, kv, b, kv_head, sums, origin, targets, keep_scale = fixed
    queries, douts, terms, is_row = held
    keys = blocks.load(row_starts(kv.k, b, kv_idx, kv_head), is_key, CONFIG.dim)
    values = keys if CONFIG.v_is_k else blocks.load(row_starts(kv.v, b, kv_idx, kv_head), is_key, CONFIG.v_dim)
    weights, dscores = tile_gradients(
        blocks.inner_products(queries, keys, CONFIG), blocks.inner_products(douts, values, CONFIG),
        terms, is_row & is_key[None, :], (side[0], side[1], V.keys(side[0], kv_idx[None, :])),
        targets, keep_scale, V, CONFIG, False,
    )  # fmt: skip
    if ADDS_KEYS:
        _add_keys(sums[0], origin + kv_idx, is_key, dscores, queries, CONFIG.dim, CONFIG)
        _add_keys(sums[1], origin + kv_idx, is_key, weights, douts, CONFIG.v_dim, CONFIG)
    return blocks.add_weighted(total, dscores, keys, CONFIG)


@jit
def _add_keys(target, place, is_key, weights, rows, DIM: tl.constexpr, CONFIG: tl.constexpr):
    weights = tl.trans(weights.to(rows[0].dtype))
    for piece in tl.static_range(len(rows)):
        addresses, exists = blocks.piece_at(target.sums + place * DIM, is_key, DIM, piece)
        add_amounts(target, addresses, tl.dot(weights, rows[piece], input_precision=CONFIG.precision), exists, CONFIG)


@jit
def add_amounts(target, addresses, amounts, exists, CONFIG: tl.constexpr):
    if CONFIG.measures:
        peak = tl.max(tl.max(amounts.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1), 0)
        tl.atomic_max(target.peak, peak, sem="relaxed")
    else:
        if CONFIG.is_deterministic:
            unit = power_of_two(fixed_point_shift(tl.load(target.peak), target.count_bits))
            amounts = tl.floor(amounts * unit + 0.5).to(tl.int64)
        tl.atomic_add(addresses, amounts, exists, sem="relaxed")


@jit
def gathered_keys(
    q, kv, dout, selected, inverted, terms, sums, batch, reach, operands, keep_scale, CONFIG: tl.constexpr
):
    """One program for each part of `inverse` and each tile of its block. Tiles are keys by rows here."""
    await_predecessor(CONFIG.overlaps)
    TILES: tl.constexpr = (CONFIG.block + CONFIG.tile_kv - 1) // CONFIG.tile_kv
    KV_HEADS: tl.constexpr = CONFIG.teams * CONFIG.team // CONFIG.group
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    number = tl.program_id(0) // TILES
    in_block = tl.program_id(0) % TILES * CONFIG.tile_kv + tl.arange(0, CONFIG.tile_kv)
    bucket, part, parts, first_reader, stop_reader = inverse.locate_part(inverted, number)
    if part >= parts:
        return
    sheet, block = bucket // inverted.blocks, bucket % inverted.blocks
    b, kv_head, kv_idx = sheet // KV_HEADS, sheet % KV_HEADS, block * CONFIG.block + in_block
    is_key = (in_block < CONFIG.block) & (kv_idx < batch.kv_lengths.most)
    keys = blocks.load(row_starts(kv.k, b, kv_idx, kv_head), is_key, CONFIG.dim)
    values = blocks.load(row_starts(kv.v, b, kv_idx, kv_head), is_key, CONFIG.v_dim)
    fixed = keys, values, kv_idx[:, None], q, dout, terms, batch, selected, b, kv_head, keep_scale
    totals = blocks.zeros(CONFIG.tile_kv, CONFIG.dim), blocks.zeros(CONFIG.tile_kv, CONFIG.v_dim)

    readers = inverse.readers_of(inverted, selected, sheet, block) + first_reader
    rows = (stop_reader - first_reader) * CONFIG.team * CONFIG.q_block
    totals = _walk_rows(totals, fixed, operands[0], readers, rows, LISTED, CONFIG)
    if CONFIG.has_range:
        start, lanes = 0, tl.arange(0, inverse.LANES)
        while start * inverse.QUERY_GRAIN < batch.q_lengths.most:
            first, count, start = inverse.next_run(reach, batch, sheet, block, start, part, parts, lanes, CONFIG)
            totals = _walk_rows(totals, fixed, operands[1], first, count * CONFIG.group, RANGED, CONFIG)

    place = number.to(tl.int64) * CONFIG.block + in_block
    blocks.store(sums[0] + place * CONFIG.dim, in_block < CONFIG.block, totals[0], 1.0, CONFIG.dim)
    blocks.store(sums[1] + place * CONFIG.v_dim, in_block < CONFIG.block, totals[1], 1.0, CONFIG.v_dim)


@jit
def _walk_rows(totals, fixed, operands, source, count, V: tl.constexpr, CONFIG: tl.constexpr):
    keys, values, kv_idx, q, dout, kept_terms, batch, selected, b, kv_head, keep_scale = fixed
    dk, dv = totals
    for first in range(0, count, CONFIG.tile_q):
        row = first + tl.arange(0, CONFIG.tile_q)
        reader = inverse.read_readers(source, row, count, CONFIG)
        q_idx, h, is_row = inverse.locate_rows((selected, batch, source, kv_head, count), reader, row, CONFIG)
        queries = blocks.load(row_starts(q, b, q_idx, h), is_row, CONFIG.dim)
        douts = blocks.load(row_starts(dout, b, q_idx, h), is_row, CONFIG.v_dim)
        terms = ()
        for i in tl.static_range(3):
            terms += (tl.load(kept_terms[i] + term_places(batch, b, q_idx, h, CONFIG), is_row, 0.0)[None, :],)
        shared = V.shared(operands, b, h[None, :])
        weights, dscores = tile_gradients(
            blocks.inner_products(keys, queries, CONFIG), blocks.inner_products(values, douts, CONFIG),
            terms, is_row[None, :], (shared, V.queries(shared, q_idx[None, :]), V.keys(shared, kv_idx)),
            0, keep_scale, V, CONFIG, False,
        )  # fmt: skip
        dk, dv = blocks.add_weighted(dk, dscores, queries, CONFIG), blocks.add_weighted(dv, weights, douts, CONFIG)
    return dk, dv


@jit
def round_sums(
    sums, first_parts, gradient, kv_heads, kv_len, operands,
    DIM: tl.constexpr, IS_DK: tl.constexpr, BY_THREAD: tl.constexpr, CONFIG: tl.constexpr,
):  # fmt: skip
    """Write dK or dV, from the sums of each block's parts, or from those of atomics if `first_parts` is 0.

    With `BY_THREAD`, every 16 columns are in the order 0, 1, 8, 9, 2, 3, 10, 11 and so on, as in wgmma's threads.
    """
    await_predecessor(CONFIG.overlaps)
    tiles = tl.cdiv(kv_len, ROUNDED_KEYS)
    sheet, kv_idx = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROUNDED_KEYS + tl.arange(0, ROUNDED_KEYS)
    b, is_key = sheet // kv_heads, kv_idx < kv_len
    factor = CONFIG.listed.factors(CONFIG.listed.shared(operands[0], b, b * 0))[1] if IS_DK else operands[1]
    if first_parts.dtype.is_ptr():
        bucket = sheet * tl.cdiv(kv_len, CONFIG.block) + kv_idx // CONFIG.block
        first, stop = tl.load(first_parts + bucket, is_key, 0), tl.load(first_parts + bucket + 1, is_key, 0)
        total = blocks.zeros(ROUNDED_KEYS, DIM)
        for part in range(tl.max(stop - first, 0)):
            place = (first + part).to(tl.int64) * CONFIG.block + kv_idx % CONFIG.block
            found, summed = blocks.load(sums.sums + place * DIM, first + part < stop, DIM), ()
            for piece in tl.static_range(len(total)):
                summed += (total[piece] + found[piece],)
            total = summed
    else:
        total = blocks.load(sums.sums + (sheet.to(tl.int64) * kv_len + kv_idx) * DIM, is_key, DIM)
        if sums.sums.dtype.element_ty == tl.int64:
            peak = tl.load(sums.peak)
            factor *= tl.where(peak < 0x7F800000, power_of_two(-fixed_point_shift(peak, sums.count_bits)), float("nan"))
    if BY_THREAD:
        shuffled, total = total, ()
        for piece in tl.static_range(len(shuffled)):
            pairs = tl.reshape(shuffled[piece], [shuffled[piece].numel // 16, 4, 2, 2])
            total += (tl.reshape(tl.permute(pairs, (0, 2, 1, 3)), shuffled[piece].shape),)
    blocks.store(row_starts(gradient, b, kv_idx, sheet % kv_heads), is_key, total, factor, DIM)
