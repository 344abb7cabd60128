"""The kernel of forward mode: one program for each tile of queries, given the forward pass's result.

With weights `w` and scores whose tangent is `t`, the lse's tangent is `sum(w * t)`, and the output's is
`(w * t) @ v + w @ v_tangent - sum(w * t) * out`.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.triton import blocks, planes, softmax
from attnloom.backends.gpu.triton.blocks import token_addresses
from attnloom.backends.gpu.triton.forward import locate_queries
from attnloom.backends.gpu.triton.runs import run_count, run_ends, within
from attnloom.backends.protocol import Varied


class HasTangent(NamedTuple):
    q: bool
    k: bool
    v: bool
    scores: bool

    @staticmethod
    def of(varied: Varied) -> "HasTangent":
        return HasTangent(*map(bool, (*varied[:3], varied.q or varied.k or varied.slots)))


@jit
def attention_tangent(
    q, k, v, results, tangents, destinations, schedule, operands, sizes,
    V: tl.constexpr, CONFIG: tl.constexpr, HAS: tl.constexpr,
):  # fmt: skip
    """`results` are out, lse and its error. `tangents` are of q, k and v, and `destinations` for out and lse."""
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    b, h, tile = locate_queries(sizes, TILE_Q)
    kv_head, origin = h // sizes.group, tile * TILE_Q
    q_idx = origin + tl.arange(0, TILE_Q)
    is_query = q_idx < sizes.q_len
    queries = planes.load(q, b, h, origin, is_query, CONFIG.dim, CONFIG)
    q_tangents = planes.load(tangents[0], b, h, origin, is_query, CONFIG.dim, CONFIG) if HAS.q else queries
    lse, lse_error = (
        token_addresses(results[1], b, h, origin, TILE_Q),
        token_addresses(results[2], b, h, origin, TILE_Q),
    )
    held = queries, q_tangents, row_terms(lse, lse_error, is_query)
    shared = V.shared(operands, b, h)
    rows = V.queries(shared, q_idx[:, None])

    sums = start(CONFIG)
    for is_full in tl.static_range(2):
        for run in range(run_count(schedule, b, h, tile, V, is_full)):
            begin, stop = run_ends(schedule, b, h, tile, run, sizes.kv_len, V, is_full, TILE_KV)
            for first in range(begin, stop, TILE_KV):
                kv_idx = first + tl.arange(0, TILE_KV)
                is_key = within(kv_idx, sizes.kv_len, is_full)
                keys = planes.load(k, b, kv_head, first, is_key, CONFIG.dim, CONFIG)
                tiles = (
                    keys,
                    planes.load(v, b, kv_head, first, is_key, CONFIG.v_dim, CONFIG) if HAS.scores else keys,
                    planes.load(tangents[1], b, kv_head, first, is_key, CONFIG.dim, CONFIG) if HAS.k else keys,
                    planes.load(tangents[2], b, kv_head, first, is_key, CONFIG.v_dim, CONFIG) if HAS.v else keys,
                )
                sums = step(sums, held, tiles, shared, rows, kv_idx, is_key, V, CONFIG, HAS, is_full)
    places = (
        token_addresses(destinations[0], b, h, origin, TILE_Q),
        token_addresses(destinations[1], b, h, origin, TILE_Q),
    )
    finish(sums, token_addresses(results[0], b, h, origin, TILE_Q), places, is_query, sizes.keep_scale, CONFIG)


@jit
def row_terms(lse, lse_error, is_row):
    """From their addresses. An empty row gets an lse of +inf, so that all its weights are 0."""
    lse = tl.load(lse, is_row, -float("inf"))
    is_empty = lse == -float("inf")
    return tl.where(is_empty, float("inf"), lse)[:, None], tl.load(lse_error, ~is_empty, 0.0)[:, None]


@jit
def start(CONFIG: tl.constexpr):
    """The last is lse's tangent again, from terms rounded as the product takes them, so that a lone key's cancels."""
    nothing = tl.full([CONFIG.tile_q], 0.0, tl.float32)
    return blocks.zeros(CONFIG.tile_q, CONFIG.v_dim), nothing, nothing


@jit
def step(
    sums, held, tiles, shared, rows, kv_idx, is_key,
    V: tl.constexpr, CONFIG: tl.constexpr, HAS: tl.constexpr, IS_FULL: tl.constexpr,
):  # fmt: skip
    """Take in a tile of keys. The queries and keys stand in for tangents that the call lacks."""
    total, lse_tangent, as_multiplied = sums
    queries, q_tangents, terms = held
    keys, values, k_tangents, v_tangents = tiles
    dots = planes.inner_products(queries, keys, CONFIG)
    if HAS.q and HAS.k:
        dot_tangents = planes.inner_products(_beside(q_tangents, queries), _beside(keys, k_tangents), CONFIG)
    elif HAS.q or HAS.k:
        dot_tangents = planes.inner_products(q_tangents, k_tangents, CONFIG)

    cols = V.keys(shared, kv_idx[None, :])
    factor, slope_factor = V.factors(shared)
    scores, slope = V.score(shared, rows, cols, dots)
    if not IS_FULL:
        scores = tl.where(V.mask(shared, rows, cols) & is_key[None, :], scores, -float("inf"))
    weights = softmax.final_weights(scores, factor, terms[0], terms[1])
    keep = V.keep(shared, rows, cols)
    if HAS.v:
        total = planes.add_weighted(total, _dropped(weights, keep, V), v_tangents, CONFIG)
    if HAS.scores:
        score_tangents = V.score_tangent(shared, rows, cols, dots)
        if HAS.q or HAS.k:
            score_tangents += dot_tangents * (slope * slope_factor)
        shares = weights * score_tangents
        if not (IS_FULL and V.is_bounded):  # a hidden pair's slope may be NaN
            shares = tl.where(scores != -float("inf"), shares, 0.0)
        lse_tangent += tl.sum(shares, 1)
        as_multiplied += tl.sum(shares.to(values[0][0].dtype).to(tl.float32) if CONFIG.planes == 1 else shares, 1)
        total = planes.add_weighted(total, _dropped(shares, keep, V), values, CONFIG)
    return total, lse_tangent, as_multiplied


@jit
def finish(sums, out, destinations, is_row, keep_scale, CONFIG: tl.constexpr):
    """`out` and the two `destinations` are the addresses of the rows."""
    total, lse_tangent, as_multiplied = sums
    outs, finished = blocks.load(out, is_row, CONFIG.v_dim), ()
    for piece in tl.static_range(len(total)):
        finished += (total[piece] * keep_scale - as_multiplied[:, None] * outs[piece].to(tl.float32),)
    blocks.store(destinations[0], is_row, finished, 1.0, CONFIG.v_dim)
    tl.store(destinations[1], lse_tangent, is_row)


@jit
def _dropped(weights, keep, V: tl.constexpr):
    if V.has_dropout:
        weights = tl.where(keep, weights, 0.0)
    return weights


@jit
def _beside(left, right):
    """Two tiles as one of twice the dim, so that one product sums both."""
    tile = ()
    for plane in tl.static_range(len(left)):
        tile += (left[plane] + right[plane],)
    return tile
