"""The kernels of `statistics`. One sums along each query's row and the other down each key's column, so bits repeat."""

import triton.language as tl

from attnloom.backends.gpu.operations import LOG2E, jit
from attnloom.backends.gpu.triton import planes
from attnloom.backends.gpu.triton.blocks import token_addresses
from attnloom.backends.gpu.triton.forward import locate_queries
from attnloom.backends.gpu.triton.runs import run_count, run_ends, within

_LEAST_POWER = tl.constexpr(-200.0)  # of 2. Its weight is 0, as that of -inf is, but their product is not NaN


@jit
def start(CONFIG: tl.constexpr):
    """A row's maximum; and with powers measured from that, the sums of `2 ** power` and of `power * 2 ** power`."""
    zeros = tl.full([CONFIG.tile_q], 0.0, tl.float32)
    return zeros - float("inf"), zeros, zeros


@jit
def take_in(state, values, factor, IS_FINITE: tl.constexpr):
    """`factor` may vary by row."""
    old_max, row_sum, moment = state
    row_max, rate = tl.maximum(old_max, tl.max(values, 1)), factor * LOG2E + tl.zeros_like(row_sum)
    shift = tl.where(row_max == -float("inf"), 0.0, row_max)
    powers, drop = (values - shift[:, None]) * rate[:, None], tl.maximum((old_max - shift) * rate, _LEAST_POWER)
    weights, decay = tl.exp2(powers), tl.exp2(drop)
    if not IS_FINITE:
        powers = tl.maximum(powers, _LEAST_POWER)
    return (
        row_max,
        row_sum * decay + tl.sum(weights, 1),
        (moment + drop * row_sum) * decay + tl.sum(weights * powers, 1),
    )


@jit
def finish(state, factor, sinks, h, destinations, is_row, CONFIG: tl.constexpr):
    """Store max_score and entropy. With the results, a weight is `exp2((value - first) * factor * LOG2E - second)`."""
    row_max, row_sum, moment = state
    is_empty, top, log_total = row_sum == 0, row_max * factor, tl.log2(row_sum)
    if CONFIG.has_sinks:
        excess = tl.minimum((tl.load(sinks + h) - top) * LOG2E, -2 * _LEAST_POWER, tl.PropagateNan.ALL)
        peak = tl.maximum(excess, 0.0)
        log_total = peak + tl.log2(row_sum * tl.exp2(-peak) + tl.exp2(excess - peak))
    nats = (row_sum * log_total - moment) * tl.exp2(-log_total) / LOG2E
    tl.store(destinations[0], tl.where(row_sum == row_sum, top, row_sum), is_row)
    tl.store(destinations[1], tl.where(is_empty, 0.0, nats), is_row)
    return tl.where(is_empty, 0.0, row_max), tl.where(is_empty, 0.0, log_total)


@jit
def row_statistics(
    q, k, sinks, max_score, entropy, row_terms, schedule, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr
):
    """Leaves what `finish` returns in `row_terms`."""
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    b, h, tile = locate_queries(sizes, TILE_Q)
    kv_head, origin = h // sizes.group, tile * TILE_Q
    q_idx = origin + tl.arange(0, TILE_Q)
    is_query = q_idx < sizes.q_len
    queries = planes.load(q, b, h, origin, is_query, CONFIG.dim, CONFIG)
    shared = V.shared(operands, b, h)
    rows = V.queries(shared, q_idx[:, None])
    factor, _ = V.factors(shared)

    state = start(CONFIG)
    for is_full in tl.static_range(2):
        for run in range(run_count(schedule, b, h, tile, V, is_full)):
            begin, stop = run_ends(schedule, b, h, tile, run, sizes.kv_len, V, is_full, TILE_KV)
            for first in range(begin, stop, TILE_KV):
                kv_idx = first + tl.arange(0, TILE_KV)
                is_key = within(kv_idx, sizes.kv_len, is_full)
                keys = planes.load(k, b, kv_head, first, is_key, CONFIG.dim, CONFIG)
                cols = V.keys(shared, kv_idx[None, :])
                values = V.score(shared, rows, cols, planes.inner_products(queries, keys, CONFIG))[0]
                if not is_full:
                    values = tl.where(V.mask(shared, rows, cols) & is_key[None, :], values, -float("inf"))
                state = take_in(state, values, factor, is_full and V.is_bounded)

    places = token_addresses(max_score, b, h, origin, TILE_Q), token_addresses(entropy, b, h, origin, TILE_Q)
    row_max, log_total = finish(state, factor, sinks, h, places, is_query, CONFIG)
    place = (b * sizes.heads + h) * row_terms.room + q_idx
    tl.store(row_terms.arrays[0] + place, row_max, is_query)
    tl.store(row_terms.arrays[1] + place, log_total, is_query)


@jit
def column_sums(q, k, key_mass, row_terms, schedule, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr):
    """One program for each query head and tile of keys. Tiles are transposed here, keys by queries."""
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    tiles = tl.cdiv(sizes.kv_len, TILE_KV)
    outer, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    b, h, origin = outer // sizes.heads, outer % sizes.heads, tile * TILE_KV
    kv_idx = origin + tl.arange(0, TILE_KV)
    is_key = kv_idx < sizes.kv_len
    keys = planes.load(k, b, h // sizes.group, origin, is_key, CONFIG.dim, CONFIG)
    shared = V.shared(operands, b, h)
    cols = V.keys(shared, kv_idx[:, None])
    rate = V.factors(shared)[0] * LOG2E

    mass = tl.zeros([TILE_KV], tl.float32)
    for is_full in tl.static_range(2):
        for run in range(run_count(schedule, b, h, tile, V, is_full)):
            begin, stop = run_ends(schedule, b, h, tile, run, sizes.q_len, V, is_full, TILE_Q)
            for first in range(begin, stop, TILE_Q):
                q_idx = first + tl.arange(0, TILE_Q)
                is_query = within(q_idx, sizes.q_len, is_full)
                queries = planes.load(q, b, h, first, is_query, CONFIG.dim, CONFIG)
                row_max = tl.load(row_terms.arrays[0] + outer * row_terms.room + q_idx, is_query, 0.0)[None, :]
                log_total = tl.load(row_terms.arrays[1] + outer * row_terms.room + q_idx, is_query, 0.0)[None, :]
                rows = V.queries(shared, q_idx[None, :])
                values = V.score(shared, rows, cols, planes.inner_products(keys, queries, CONFIG, True))[0]
                weights = tl.exp2((values - row_max) * rate - log_total)
                if not is_full:
                    weights = tl.where(V.mask(shared, rows, cols) & is_query[None, :], weights, 0.0)
                mass += tl.sum(weights, 1)
    tl.store(token_addresses(key_mass, b, h, origin, TILE_KV), mass, is_key)
