"""The backward pass for listed keys. Its first kernel walks the keys as the forward pass did, and gathers dQ.

Blocks of keys get dK and dV from a second kernel, which walks the inverted lists. Single keys are too few for a product
of their own: the first kernel adds to their gradients with atomics, in fixed point if the call is deterministic.
"""

import triton.language as tl

from attnloom.backends.gpu.operations import await_predecessor, fixed_point_shift, jit, power_of_two
from attnloom.backends.gpu.triton import blocks, inverse, lists, merge, softmax, work
from attnloom.backends.gpu.triton.backward import tile_gradients
from attnloom.backends.gpu.triton.decode import tile_extent
from attnloom.backends.gpu.triton.inverse import QUERY_GRAIN
from attnloom.backends.gpu.triton.reach import next_run

ROUNDED_KEYS = tl.constexpr(16)
_GRAINS = tl.constexpr(256)  # that are searched at once


@jit
def gathered_queries(
    q, kv, selected, results, cotangents, dq, row_terms, sums, targets, batch, division, reach, operands, keep_scale,
    CONFIG: tl.constexpr, ADDS_KEYS: tl.constexpr,
):  # fmt: skip
    """`row_terms` are three arrays of `[batch, query, head]`; see `backward.RowTerms`. `sums` are dK's and dV's."""
    await_predecessor(CONFIG.overlaps)
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    program, team, tile = work.place(batch, division)
    cursor, stretch = work.begin(batch, division, reach, program, CONFIG)
    piece = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)[0]
    if piece.first_row + tile * CONFIG.tile_q >= piece.stop_row:
        return
    b, row = piece.request, piece.first_row + tile * CONFIG.tile_q + tl.arange(0, CONFIG.tile_q)
    q_idx, h = merge.locate_rows(batch, team, row, piece.stop_row)
    is_row = row < piece.stop_row
    queries = blocks.load(_rows(q, b, q_idx, h), is_row, CONFIG.dim)
    douts = blocks.load(_rows(cotangents[0], b, q_idx, h), is_row, CONFIG.v_dim)
    outs = blocks.load(_rows(results[0], b, q_idx, h), is_row, CONFIG.v_dim)
    delta = tl.full([CONFIG.tile_q], 0.0, tl.float32)
    if len(cotangents) == 2:
        delta -= tl.load(_rows(cotangents[1], b, q_idx, h), is_row, 0.0)
    for i in tl.static_range(len(outs)):
        delta += tl.sum(outs[i].to(tl.float32) * douts[i].to(tl.float32), 1)
    lse = tl.load(_rows(results[1], b, q_idx, h), is_row, -float("inf"))
    is_empty = lse == -float("inf")
    terms = tl.where(is_empty, 0.0, delta), tl.where(is_empty, float("inf"), lse)
    terms += (tl.load(_rows(results[2], b, q_idx, h), is_row, 0.0),)
    if not ADDS_KEYS:
        for i in tl.static_range(3):
            tl.store(row_terms[i] + _term_places(batch, b, q_idx, h), terms[i], is_row)

    kv_head, kv_heads = team * batch.team // batch.group, batch.teams * batch.team // batch.group
    origin = (b * kv_heads + kv_head).to(tl.int64) * piece.length
    held = queries, douts, (terms[0][:, None], terms[1][:, None], terms[2][:, None]), is_row[:, None]
    fixed = held, kv, b, kv_head, sums, origin, targets, keep_scale
    heads, ends = tile_extent(batch, piece, team, tile, CONFIG)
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
            run_start, start = next_run(reach, b, heads, ends, start, stop, piece.length, CONFIG)
            for first in range(run_start * TILE_KV, start * TILE_KV, TILE_KV):
                near = first + tl.arange(0, TILE_KV)
                total = _query_step(total, fixed, beside, near, near < piece.length, RANGED, CONFIG, ADDS_KEYS)
    blocks.store(_rows(dq, b, q_idx, h), is_row, total, LISTED.factors(side[0])[1], CONFIG.dim)


@jit
def _rows(array, b, token, h):
    return array.address + b * array.batch_stride + (h * array.head_stride + token.to(tl.int64) * array.token_stride)


@jit
def _term_places(batch, b, q_idx, h):
    return (b.to(tl.int64) * batch.q_lengths.most + q_idx) * (batch.teams * batch.team) + h


@jit
def _query_step(total, fixed, side, kv_idx, is_key, V: tl.constexpr, CONFIG: tl.constexpr, ADDS_KEYS: tl.constexpr):
    held, kv, b, kv_head, sums, origin, targets, keep_scale = fixed
    queries, douts, terms, is_row = held
    keys = blocks.load(_rows(kv.k, b, kv_idx, kv_head), is_key, CONFIG.dim)
    values = keys if CONFIG.v_is_k else blocks.load(_rows(kv.v, b, kv_idx, kv_head), is_key, CONFIG.v_dim)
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
        amounts = tl.dot(weights, rows[piece], input_precision=CONFIG.precision)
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
    q, kv, dout, selected, inverted, row_terms, sums, batch, reach, operands, keep_scale,
    CONFIG: tl.constexpr, GROUP: tl.constexpr, TEAM: tl.constexpr, Q_BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each part of `inverse` and each tile of its block. Tiles are keys by rows here."""
    await_predecessor(CONFIG.overlaps)
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILES: tl.constexpr = (CONFIG.block + CONFIG.tile_kv - 1) // CONFIG.tile_kv
    ROWS: tl.constexpr = TEAM * Q_BLOCK  # of a reader
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    number, in_block = (
        tl.program_id(0) // TILES,
        tl.program_id(0) % TILES * CONFIG.tile_kv + tl.arange(0, CONFIG.tile_kv),
    )
    bucket, part, parts = inverse.locate_part(inverted, number)
    if part >= parts:
        return
    sheet, block, kv_heads = bucket // inverted.blocks, bucket % inverted.blocks, batch.teams * TEAM // batch.group
    b, kv_head, q_len = sheet // kv_heads, sheet % kv_heads, batch.q_lengths.most
    kv_idx = block * CONFIG.block + in_block
    is_key = (in_block < CONFIG.block) & (kv_idx < batch.kv_lengths.most)
    keys = blocks.load(_rows(kv.k, b, kv_idx, kv_head), is_key, CONFIG.dim)
    values = blocks.load(_rows(kv.v, b, kv_idx, kv_head), is_key, CONFIG.v_dim)
    fixed = keys, values, kv_idx[:, None], q, dout, row_terms, batch, b, keep_scale
    totals = blocks.zeros(CONFIG.tile_kv, CONFIG.dim), blocks.zeros(CONFIG.tile_kv, CONFIG.v_dim)

    count = tl.load(inverted.counts + bucket)
    each = tl.cdiv(count, parts)
    rows = (tl.minimum((part + 1) * each, count) - part * each) * ROWS
    readers = inverted.readers + sheet.to(tl.int64) * inverted.reader_count * selected.room
    readers += tl.load(inverted.starts + bucket) + part * each
    for first in range(0, rows, TILE_Q):
        at = (first + tl.arange(0, TILE_Q)).to(tl.uint32)
        reader, member = tl.load(readers + at // ROWS, at < rows, 0), (at % ROWS).to(tl.int32)
        team = 0
        if GROUP > TEAM:
            team, reader = reader // selected.rows, reader % selected.rows
        q_idx, h = reader * Q_BLOCK + member // TEAM, kv_head * batch.group + team * TEAM + member % TEAM
        totals = _key_step(totals, fixed, operands[0], q_idx, h, (at < rows) & (q_idx < q_len), LISTED, CONFIG)
    if CONFIG.has_range:
        start, stop = 0, tl.cdiv(q_len, QUERY_GRAIN)
        while start < stop:
            run_start = _find(reach, batch, sheet, block, start, stop, True, CONFIG)
            start = _find(reach, batch, sheet, block, run_start, stop, False, CONFIG)
            first_query = run_start * QUERY_GRAIN
            share = tl.cdiv(start - run_start, parts) * QUERY_GRAIN
            queries = tl.minimum(tl.minimum(start * QUERY_GRAIN, q_len) - first_query - part * share, share)
            for first in range(0, queries * GROUP, TILE_Q):
                row = first + tl.arange(0, TILE_Q)
                near, head = first_query + part * share + row // GROUP, kv_head * GROUP + row % GROUP
                totals = _key_step(totals, fixed, operands[1], near, head, row < queries * GROUP, RANGED, CONFIG)

    place = number.to(tl.int64) * CONFIG.block + in_block
    blocks.store(sums[0] + place * CONFIG.dim, in_block < CONFIG.block, totals[0], 1.0, CONFIG.dim)
    blocks.store(sums[1] + place * CONFIG.v_dim, in_block < CONFIG.block, totals[1], 1.0, CONFIG.v_dim)


@jit
def _find(reach, batch, sheet, block, start, stop, IS_SEEN: tl.constexpr, CONFIG: tl.constexpr):
    found = stop
    while start < found:
        grain = start + tl.arange(0, _GRAINS)
        is_seen = inverse.may_be_seen(reach, batch, sheet, block, grain, CONFIG)
        found = tl.min(tl.where(is_seen if IS_SEEN else ~is_seen, tl.minimum(grain, stop), stop), 0)
        start += _GRAINS
    return found


@jit
def _key_step(totals, fixed, operands, q_idx, h, is_row, V: tl.constexpr, CONFIG: tl.constexpr):
    keys, values, kv_idx, q, dout, row_terms, batch, b, keep_scale = fixed
    queries = blocks.load(_rows(q, b, q_idx, h), is_row, CONFIG.dim)
    douts = blocks.load(_rows(dout, b, q_idx, h), is_row, CONFIG.v_dim)
    terms = ()
    for i in tl.static_range(3):
        terms += (tl.load(row_terms[i] + _term_places(batch, b, q_idx, h), is_row, 0.0)[None, :],)
    shared = V.shared(operands, b, h[None, :])
    weights, dscores = tile_gradients(
        blocks.inner_products(keys, queries, CONFIG), blocks.inner_products(values, douts, CONFIG),
        terms, is_row[None, :], (shared, V.queries(shared, q_idx[None, :]), V.keys(shared, kv_idx)),
        0, keep_scale, V, CONFIG, False,
    )  # fmt: skip
    return blocks.add_weighted(totals[0], dscores, queries, CONFIG), blocks.add_weighted(
        totals[1], weights, douts, CONFIG
    )


@jit
def round_sums(
    sums,
    first_parts,
    gradient,
    kv_heads,
    kv_len,
    operands,
    DIM: tl.constexpr,
    IS_DK: tl.constexpr,
    CONFIG: tl.constexpr,
):
    """Write dK or dV, from the sums of each block's parts, or from those of atomics if `first_parts` is 0."""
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
    blocks.store(_rows(gradient, b, kv_idx, sheet % kv_heads), is_key, total, factor, DIM)
