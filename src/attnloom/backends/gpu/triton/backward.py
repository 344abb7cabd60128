"""The backward kernels. One gathers dQ and the other dK and dV, so that no sum needs atomics and bits repeat."""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.triton import blocks, planes, softmax
from attnloom.backends.gpu.triton.blocks import View, token_addresses
from attnloom.backends.gpu.triton.forward import locate_queries
from attnloom.backends.gpu.triton.runs import run_count, run_ends, within


class RowTerms(NamedTuple):
    """What the first kernel leaves for the second, as float32 arrays of `[batch, head, room]`.

    They are `delta`, which the softmax takes from the gradient of each of a row's weights; the lse, with +inf for an
    empty row so that all its weights are 0; and the lse's rounding error.
    """

    arrays: tuple[Pointer, ...]
    room: Integer


class KeyGradients(NamedTuple):
    """A KV head's members are shared among `parts` programs for each tile; see `gpu.parts`. Pairs are for dK and dV."""

    firsts: tuple[View, ...]
    others: tuple[Pointer, ...]
    sizes: tuple[Integer, ...]
    members: int
    parts: int


@jit
def tile_gradients(
    dots, dweights, terms, exists, position, targets, keep_scale,
    V: tl.constexpr, CONFIG: tl.constexpr, IS_FULL: tl.constexpr,
):  # fmt: skip
    """The weights that dropout kept and the gradient of `dots`, short of the call's two uniform factors."""
    shared, rows, cols = position
    delta, lse = terms[0], terms[1]
    factor, _ = V.factors(shared)
    scores, slope = V.score(shared, rows, cols, dots)
    if not IS_FULL:
        scores = tl.where(V.mask(shared, rows, cols) & exists, scores, -float("inf"))
    weights = softmax.final_weights(scores, factor, lse, terms[2])
    kept = weights
    if V.has_dropout:
        keep = V.keep(shared, rows, cols)
        kept, dweights = tl.where(keep, weights, 0.0), tl.where(keep, dweights * keep_scale, 0.0)
    dscores = weights * (dweights - delta)
    is_visible = scores != -float("inf")
    if CONFIG.scatters:
        V.scatter(targets, shared, rows, cols, dots, dscores, is_visible & exists, CONFIG.measures)
    if V.has_slope:
        dscores *= slope
        if not (IS_FULL and V.is_bounded):
            dscores = tl.where(is_visible, dscores, 0.0)
    return kept, dscores


@jit
def backward_queries(
    q,
    k,
    v,
    dout,
    results,
    cotangents,
    dq,
    schedule,
    row_terms,
    targets,
    operands,
    sizes,
    V: tl.constexpr,
    CONFIG: tl.constexpr,
):
    """`results` are those of `softmax.finish`, and `cotangents` are the output's and perhaps the lse's."""
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    b, h, tile = locate_queries(sizes, TILE_Q)
    kv_head, origin = h // sizes.group, tile * TILE_Q
    q_idx = origin + tl.arange(0, TILE_Q)
    is_query = q_idx < sizes.q_len
    queries = planes.load(q, b, h, origin, is_query, CONFIG.dim, CONFIG)
    whole = blocks.load(token_addresses(cotangents[0], b, h, origin, TILE_Q), is_query, CONFIG.v_dim)
    douts = (whole,) if CONFIG.planes == 1 else planes.load(dout, b, h, origin, is_query, CONFIG.v_dim, CONFIG)
    outs = blocks.load(token_addresses(results[0], b, h, origin, TILE_Q), is_query, CONFIG.v_dim)

    delta = tl.zeros([TILE_Q], tl.float32)
    if len(cotangents) == 2:
        delta -= tl.load(token_addresses(cotangents[1], b, h, origin, TILE_Q), is_query, 0.0)
    for piece in tl.static_range(len(outs)):
        delta += tl.sum(outs[piece].to(tl.float32) * whole[piece].to(tl.float32), 1)
    row_lse = tl.load(token_addresses(results[1], b, h, origin, TILE_Q), is_query, -float("inf"))
    is_empty = row_lse == -float("inf")
    terms = tl.where(is_empty, 0.0, delta)[:, None], tl.where(is_empty, float("inf"), row_lse)[:, None]
    terms += (tl.load(token_addresses(results[2], b, h, origin, TILE_Q), ~is_empty, 0.0)[:, None],)
    for i in tl.static_range(len(terms)):
        tl.store(
            row_terms.arrays[i] + (b * sizes.heads + h) * row_terms.room + q_idx[:, None], terms[i], is_query[:, None]
        )

    shared = V.shared(operands, b, h)
    rows = V.queries(shared, q_idx[:, None])
    total = blocks.zeros(TILE_Q, CONFIG.dim)
    for is_full in tl.static_range(2):
        for run in range(run_count(schedule, b, h, tile, V, is_full)):
            start, stop = run_ends(schedule, b, h, tile, run, sizes.kv_len, V, is_full, TILE_KV)
            for first in range(start, stop, TILE_KV):
                kv_idx = first + tl.arange(0, TILE_KV)
                is_key = within(kv_idx, sizes.kv_len, is_full)
                keys = planes.load(k, b, kv_head, first, is_key, CONFIG.dim, CONFIG)
                values = planes.load(v, b, kv_head, first, is_key, CONFIG.v_dim, CONFIG)
                exists = is_key[None, :]
                if CONFIG.scatters:
                    exists = exists & is_query[:, None]
                dscores = tile_gradients(
                    planes.inner_products(queries, keys, CONFIG), planes.inner_products(douts, values, CONFIG),
                    terms, exists, (shared, rows, V.keys(shared, kv_idx[None, :])),
                    targets, sizes.keep_scale, V, CONFIG, is_full,
                )[1]  # fmt: skip
                total = planes.add_weighted(total, dscores, keys, CONFIG)
    blocks.store(token_addresses(dq, b, h, origin, TILE_Q), is_query, total, V.factors(shared)[1], CONFIG.dim)


@jit
def backward_keys(
    q, k, v, dout, gradients, schedule, row_terms, targets, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr
):
    """Tiles are transposed here, keys by queries."""
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    tiles, kv_heads = tl.cdiv(sizes.kv_len, TILE_KV), sizes.heads // sizes.group
    outer, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    outer, part = outer // gradients.parts, outer % gradients.parts
    kv_b, kv_head, origin = outer // kv_heads, outer % kv_heads, tile * TILE_KV
    kv_idx = origin + tl.arange(0, TILE_KV)
    is_key = kv_idx < sizes.kv_len
    keys = planes.load(k, kv_b, kv_head, origin, is_key, CONFIG.dim, CONFIG)
    values = planes.load(v, kv_b, kv_head, origin, is_key, CONFIG.v_dim, CONFIG)

    dkeys, dvalues = blocks.zeros(TILE_KV, CONFIG.dim), blocks.zeros(TILE_KV, CONFIG.v_dim)
    for member in range(part, gradients.members, gradients.parts):
        b, h = kv_b + member // sizes.group, kv_head * sizes.group + member % sizes.group
        shared = V.shared(operands, b, h)
        cols = V.keys(shared, kv_idx[:, None])
        for is_full in tl.static_range(2):
            for run in range(run_count(schedule, b, h, tile, V, is_full)):
                start, stop = run_ends(schedule, b, h, tile, run, sizes.q_len, V, is_full, TILE_Q)
                for first in range(start, stop, TILE_Q):
                    q_idx = first + tl.arange(0, TILE_Q)
                    is_query = within(q_idx, sizes.q_len, is_full)
                    queries = planes.load(q, b, h, first, is_query, CONFIG.dim, CONFIG)
                    douts = planes.load(dout, b, h, first, is_query, CONFIG.v_dim, CONFIG)
                    terms = ()
                    for i in tl.static_range(len(row_terms.arrays)):
                        of_head = row_terms.arrays[i] + (b * sizes.heads + h) * row_terms.room
                        terms += (tl.load(of_head + q_idx, is_query, 0.0)[None, :],)
                    exists = is_query[None, :]
                    if CONFIG.scatters:
                        exists = exists & is_key[:, None]
                    weights, dscores = tile_gradients(
                        planes.inner_products(keys, queries, CONFIG, True),
                        planes.inner_products(values, douts, CONFIG, True),
                        terms, exists, (shared, V.queries(shared, q_idx[None, :]), cols),
                        targets, sizes.keep_scale, V, CONFIG, is_full,
                    )  # fmt: skip
                    dvalues = planes.add_weighted(dvalues, weights, douts, CONFIG)
                    dkeys = planes.add_weighted(dkeys, dscores, queries, CONFIG)

    factors = V.factors(V.shared(operands, kv_b, kv_head * sizes.group))[1], sizes.keep_scale
    for i in tl.static_range(2):
        own = gradients.firsts[i]
        if part > 0:
            own = View(gradients.others[i] + (part - 1) * gradients.sizes[i], own[1], own[2], own[3])
        starts = token_addresses(own, kv_b, kv_head, origin, TILE_KV)
        blocks.store(starts, is_key, dvalues if i else dkeys, factors[i], CONFIG.v_dim if i else CONFIG.dim)
