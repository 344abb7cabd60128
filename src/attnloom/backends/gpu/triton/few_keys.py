"""The whole backward pass in one kernel, where one tile holds all of a head's keys: windows of an image, or a prompt.

A step then finishes its tile of dQ, and finds `delta` from its own weights, so the arrays cross memory once and `out`
not at all. If one tile holds all the queries too, a program runs along the batch, and sums the gradient of a learned
bias in its registers.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.operations import LOG2E, in_log2, jit
from attnloom.backends.gpu.parts import Parts, add_up, members_of
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import batch_sums, blocks
from attnloom.backends.gpu.triton.backward import KeyGradients, store_key_gradients
from attnloom.backends.gpu.triton.blocks import input_view, output_view, token_addresses
from attnloom.backends.gpu.triton.tiling import Tiling, configure
from attnloom.backends.gpu.variant import capture_inputs, variant_code
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem
from attnloom.expr.nodes import Axes, Node

_TILE = 64
_WIDEST = 128
_PROGRAMS = 2  # that a multiprocessor has registers for


class _Sizes(NamedTuple):
    batch: Any
    chunks: Any  # of the batch, each with programs of its own
    heads: int
    group: int
    q_len: Any
    kv_len: Any
    keep_scale: float


def has_few_keys(problem: Problem, chip: Chip, slots: tuple[int, ...] = ()) -> bool:
    if problem.kv_len > 2 * _TILE or max(problem.dim, problem.v_dim) > _WIDEST:
        return False
    return not slots or (_is_one_step(problem) and batch_sums.are_summed(problem, chip, slots))


def _is_one_step(problem: Problem) -> bool:
    return problem.group == 1 and not problem.shares_kv and problem.q_len <= _TILE and problem.kv_len <= _TILE


def few_keys_tiling(problem: Problem) -> Tiling:
    keys = _TILE if problem.kv_len <= _TILE else 2 * _TILE
    is_large = keys * max(problem.dim, problem.v_dim) > _TILE * _TILE
    return Tiling(keys, _TILE, 8 if is_large else 4, 3 if max(problem.dim, problem.v_dim) <= _TILE else 2)


def few_keys_launch(problem: Problem, chip: Chip, tiling: Tiling, given: Given, bias: Node | None) -> GpuLaunch:
    """`bias` is a read of the score's that is worth keeping in registers along the batch."""
    program, is_one_step = Program(chip), _is_one_step(problem)
    is_kept = is_one_step and bias is not None and Axes.BATCH not in bias.axes
    code = variant_code(problem, chip, given.slots, given=bias if is_kept else None)
    q, k, v, _ = (input_view(program, spec) for spec in (problem.q, problem.k, problem.v, problem.out))
    lse, error, dout, dlse = (input_view(program, x) for x in (problem.lse, problem.lse, given.dout, problem.lse))
    operands = code.operands(problem, capture_inputs(program, problem))
    dq = output_view(program, problem, problem.result(problem.q.shape, problem.dtype))
    members, room = members_of(problem), _PROGRAMS * chip.multiprocessors
    kv_heads = problem.batch * problem.heads // members
    steps = members * -(-problem.q_len // tiling.streamed)
    parts = 1 if is_one_step else max(1, min(steps // 4, room // kv_heads))
    dk, dv = (Parts(program, problem, spec, parts) for spec in (problem.k, problem.v))
    chunks = max(1, min(problem.batch, room // problem.heads))
    gradients = CaptureGradients(program, problem, given.slots, chunks * problem.heads)
    lengths = problem.q_len, problem.kv_len
    sizes = _Sizes(problem.batch, chunks, problem.heads, problem.group, *lengths, 1 / (1 - problem.dropout))
    of_queries = q, dout, dq, (lse, error, dlse)[: 2 + given.has_dlse]
    arguments = of_queries, k, v, KeyGradients.of(dk, dv, members, parts), gradients.targets, operands, sizes, code
    kernel, count = (along_batch, chunks * problem.heads) if is_one_step else (along_queries, kv_heads * parts)
    for measures in (True, False) if problem.deterministic and code.has_gradients else (False,):
        config = configure(problem, chip, tiling.streamed, tiling.resident, measures=measures)
        program.call(kernel, (count,), *arguments, config, tiling.stages, num_warps=tiling.warps, num_stages=1)
    if parts > 1:
        add_up(program, dk, dv, parts)
    gradients.finish()
    return program.finish()


@jit
def _resident(k, v, b, h, sizes, CONFIG: tl.constexpr):
    is_key = tl.arange(0, CONFIG.tile_kv) < sizes.kv_len
    keys = blocks.load(token_addresses(k, b, h, 0, CONFIG.tile_kv), is_key, CONFIG.dim)
    return keys, blocks.load(token_addresses(v, b, h, 0, CONFIG.tile_kv), is_key, CONFIG.v_dim), is_key


@jit
def _step(of_queries, resident, sums, place, bias, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr):
    """Store a tile of dQ. Gives the sums of dK and dV with its share, and the gradient of its scores."""
    TILE_Q: tl.constexpr = CONFIG.tile_q
    q, dout, dq, of_lse = of_queries
    keys, values, is_key = resident
    b, h, first = place
    q_idx = first + tl.arange(0, TILE_Q)
    is_query = q_idx < sizes.q_len
    queries = blocks.load(token_addresses(q, b, h, first, TILE_Q), is_query, CONFIG.dim)
    douts = blocks.load(token_addresses(dout, b, h, first, TILE_Q), is_query, CONFIG.v_dim)
    lse = tl.load(token_addresses(of_lse[0], b, h, first, TILE_Q), is_query, 0.0)[:, None]
    shared = V.shared(operands, b, h)
    rows, cols = V.queries(shared, q_idx[:, None]), V.keys(shared, tl.arange(0, CONFIG.tile_kv)[None, :])
    if V.is_given:
        cols += (bias,)
    factor, slope_factor = V.factors(shared)

    scores, slope = V.score(shared, rows, cols, blocks.inner_products(queries, keys, CONFIG))
    is_visible = V.mask(shared, rows, cols) & (is_query[:, None] & (lse != -float("inf"))) & is_key[None, :]
    error = tl.load(token_addresses(of_lse[1], b, h, first, TILE_Q), is_query, 0.0)[:, None]
    if CONFIG.folds_max:  # with the very products of the Hopper forward pass
        high, low = in_log2(lse, error)
        weights = tl.exp2(tl.fma(scores, factor * LOG2E, -high) - low)
    else:
        weights = tl.exp2((scores * factor - lse - error) * LOG2E)
    weights = tl.where(is_visible, weights, 0.0)
    kept, dweights = weights, blocks.inner_products(douts, values, CONFIG)
    if V.has_dropout:
        keep = V.keep(shared, rows, cols)
        kept, dweights = tl.where(keep, weights, 0.0), tl.where(keep, dweights * sizes.keep_scale, 0.0)
    delta = tl.sum(weights * dweights, 1, keep_dims=True)
    if len(of_lse) == 3:
        dlse = tl.load(token_addresses(of_lse[2], b, h, first, TILE_Q), is_query, 0.0)[:, None]
        delta -= tl.where(lse == -float("inf"), 0.0, dlse)
    dscores = weights * (dweights - delta)
    ddots = dscores
    if V.has_slope:
        ddots = tl.where(weights == 0, 0.0, dscores * slope)
    ddots, kept = ddots.to(keys[0].dtype), kept.to(keys[0].dtype)

    dqueries = blocks.add_weighted(blocks.zeros(TILE_Q, CONFIG.dim), ddots, keys, CONFIG)
    dkeys = blocks.add_weighted(sums[0], tl.trans(ddots), queries, CONFIG)
    dvalues = blocks.add_weighted(sums[1], tl.trans(kept), douts, CONFIG)
    blocks.store(token_addresses(dq, b, h, first, TILE_Q), is_query, dqueries, slope_factor, CONFIG.dim)
    return (dkeys, dvalues), dscores


@jit
def _zeros(CONFIG: tl.constexpr):
    return blocks.zeros(CONFIG.tile_kv, CONFIG.dim), blocks.zeros(CONFIG.tile_kv, CONFIG.v_dim)


@jit
def along_queries(
    of_queries, k, v, gradients, targets, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr, STAGES: tl.constexpr
):
    """A program keeps the keys of one KV head, and takes its part of the tiles of queries that read them."""
    outer, part = tl.program_id(0) // gradients.parts, tl.program_id(0) % gradients.parts
    kv_heads, tiles = sizes.heads // sizes.group, tl.cdiv(sizes.q_len, CONFIG.tile_q)
    kv_b, kv_head = outer // kv_heads, outer % kv_heads
    resident, sums = _resident(k, v, kv_b, kv_head, sizes, CONFIG), _zeros(CONFIG)
    for step in tl.range(part, gradients.members * tiles, gradients.parts, num_stages=STAGES):
        member, first = step // tiles, step % tiles * CONFIG.tile_q
        b, h = kv_b + member // sizes.group, kv_head * sizes.group + member % sizes.group
        sums = _step(of_queries, resident, sums, (b, h, first), 0, operands, sizes, V, CONFIG)[0]
    factors = V.factors(V.shared(operands, kv_b, kv_head * sizes.group))[1], sizes.keep_scale
    store_key_gradients(gradients, part, (kv_b, kv_head, 0), resident[2], sums, factors, CONFIG)


@jit
def along_batch(
    of_queries, k, v, gradients, targets, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr, STAGES: tl.constexpr
):
    """A program takes one head of a chunk of the batch, and each entry is one step."""
    TILE: tl.constexpr = CONFIG.tile_q
    chunk, h = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    shared, total = V.shared(operands, chunk, h), tl.zeros([TILE, TILE], tl.float32)
    rows, cols = V.queries(shared, tl.arange(0, TILE)[:, None]), V.keys(shared, tl.arange(0, TILE)[None, :])
    factors, bias = (V.factors(shared)[1], sizes.keep_scale), 0
    if V.is_given:
        bias = V.given(shared, rows, cols)
        cols += (bias,)
    for b in tl.range(chunk, sizes.batch, sizes.chunks, num_stages=STAGES):
        resident = _resident(k, v, b, h, sizes, CONFIG)
        sums, dscores = _step(of_queries, resident, _zeros(CONFIG), (b, h, 0), bias, operands, sizes, V, CONFIG)
        store_key_gradients(gradients, 0, (b, h, 0), resident[2], sums, factors, CONFIG)
        total += dscores
    if V.has_gradients:
        V.scatter(targets, shared, rows, cols, total, total, total != 0, CONFIG.measures)
