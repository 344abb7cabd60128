"""The forward kernel: one program for each tile of queries."""

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.triton import planes, softmax
from attnloom.backends.gpu.triton.blocks import token_addresses
from attnloom.backends.gpu.triton.runs import run_count, run_ends, within

_LAST_QUERIES = tl.constexpr(2**15)  # about twice what an H100 works on at once


@jit
def locate_queries(sizes, TILE: tl.constexpr):
    """This program's batch entry, head and tile. Late queries usually see the most keys, so they go first.

    Heads go one by one, so that their keys stay in L2. The last few go side by side, or a long tile would end alone.
    """
    tiles = tl.cdiv(sizes.q_len, TILE)
    heads = tl.num_programs(0) // tiles
    last = tl.minimum(heads, tl.cdiv(_LAST_QUERIES, sizes.q_len))
    late = tl.program_id(0) - (heads - last) * tiles
    outer = tl.where(late < 0, tl.program_id(0) // tiles, heads - last + late % last)
    rank = tl.where(late < 0, tl.program_id(0) % tiles, late // last)
    return outer // sizes.heads, outer % sizes.heads, tiles - 1 - rank


@jit
def attention_forward(q, k, v, sinks, results, schedule, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr):
    TILE_Q: tl.constexpr = CONFIG.tile_q
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    b, h, tile = locate_queries(sizes, TILE_Q)
    kv_head = h // sizes.group
    q_idx = tile * TILE_Q + tl.arange(0, TILE_Q)
    is_query = q_idx < sizes.q_len
    queries = planes.load(q, b, h, tile * TILE_Q, is_query, CONFIG.dim, CONFIG)
    shared = V.shared(operands, b, h)
    rows = V.queries(shared, q_idx[:, None])
    factor, _ = V.factors(shared)

    state = softmax.start(CONFIG)
    for is_full in tl.static_range(2):
        for run in range(run_count(schedule, b, h, tile, V, is_full)):
            start, stop = run_ends(schedule, b, h, tile, run, sizes.kv_len, V, is_full, TILE_KV)
            for first in range(start, stop, TILE_KV):
                kv_idx = first + tl.arange(0, TILE_KV)
                is_key = within(kv_idx, sizes.kv_len, is_full)
                keys = planes.load(k, b, kv_head, first, is_key, CONFIG.dim, CONFIG)
                cols = V.keys(shared, kv_idx[None, :])
                scores = V.score(shared, rows, cols, planes.inner_products(queries, keys, CONFIG))[0]
                if not is_full:
                    scores = tl.where(V.mask(shared, rows, cols) & is_key[None, :], scores, -float("inf"))
                weights, state = softmax.weigh(state, scores, factor, CONFIG)
                if V.has_dropout:
                    weights = tl.where(V.keep(shared, rows, cols), weights, 0.0)
                values = planes.load(v, b, kv_head, first, is_key, CONFIG.v_dim, CONFIG)
                state = state[0], state[1], planes.add_weighted(state[2], weights, values, CONFIG)

    destinations = ()
    for i in tl.static_range(len(results)):
        destinations += (token_addresses(results[i], b, h, tile * TILE_Q, TILE_Q),)
    lost = softmax.rounded_off(state[0], factor, CONFIG)
    state = state[0] * factor, state[1], state[2]
    softmax.finish(state, sizes.keep_scale, sinks, h, destinations, is_query, CONFIG, lost)
