"""The whole backward pass in one kernel, where one tile holds all of a head's pairs, as in the windows of an image.

A step then finishes all three gradients, and finds `delta` from its own weights, so the arrays cross memory once and
`out` not at all. A program runs along the batch, and sums the gradient of a learned bias in its registers.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.operations import LOG2E, in_log2, jit
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import batch_sums, blocks
from attnloom.backends.gpu.triton.blocks import input_view, output_view, token_addresses
from attnloom.backends.gpu.triton.tiling import configure
from attnloom.backends.gpu.variant import capture_inputs, variant_code
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem
from attnloom.expr.nodes import Axes, Node

_TILE = tl.constexpr(64)
_WIDEST = 64
_PROGRAMS = 2  # that a multiprocessor has registers for


class _Sizes(NamedTuple):
    batch: Any
    chunks: Any  # of the batch, each with programs of its own
    heads: int
    q_len: Any
    kv_len: Any
    keep_scale: float


def is_one_tile(problem: Problem, chip: Chip, slots: tuple[int, ...]) -> bool:
    if problem.group > 1 or problem.shares_kv or max(problem.dim, problem.v_dim) > _WIDEST:
        return False
    is_short = problem.kv_len <= _TILE.value and problem.q_len <= _TILE.value
    return is_short and (not slots or batch_sums.are_summed(problem, chip, slots))


def one_tile_launch(problem: Problem, chip: Chip, given: Given, bias: Node | None) -> GpuLaunch:
    """`bias` is a read of the score's that is worth keeping in registers, if the batch shares it."""
    program, is_kept = Program(chip), bias is not None and Axes.BATCH not in bias.axes
    code = variant_code(problem, chip, given.slots, given=bias if is_kept else None)
    q, k, v, _ = (input_view(program, spec) for spec in (problem.q, problem.k, problem.v, problem.out))
    lse, error, dout, dlse = (input_view(program, x) for x in (problem.lse, problem.lse, given.dout, problem.lse))
    operands = code.operands(problem, capture_inputs(program, problem))
    specs = (problem.result(spec.shape, problem.dtype) for spec in (problem.q, problem.k, problem.v))
    outputs = tuple(output_view(program, problem, spec) for spec in specs)
    chunks = max(1, min(problem.batch, _PROGRAMS * chip.multiprocessors // problem.heads))
    gradients = CaptureGradients(program, problem, given.slots, chunks * problem.heads)
    sizes = _Sizes(problem.batch, chunks, problem.heads, problem.q_len, problem.kv_len, 1 / (1 - problem.dropout))
    arguments = (q, k, v, dout), (lse, error, dlse)[: 2 + given.has_dlse], outputs, gradients.targets, operands, sizes
    for measures in (True, False) if problem.deterministic and code.has_gradients else (False,):
        config = configure(problem, chip, _TILE.value, _TILE.value, measures=measures)
        program.call(backward_one_tile, (chunks * problem.heads,), *arguments, code, config, num_warps=4, num_stages=1)
    gradients.finish()
    return program.finish()


@jit
def backward_one_tile(arrays, of_lse, outputs, targets, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr):
    """`arrays` are q, k, v and dO, and `of_lse` is lse, its rounding error and perhaps its cotangent."""
    chunk, h = tl.program_id(0) // sizes.heads, tl.program_id(0) % sizes.heads
    shared, total, bias = V.shared(operands, chunk, h), tl.zeros([_TILE, _TILE], tl.float32), 0
    rows, cols = V.queries(shared, tl.arange(0, _TILE)[:, None]), V.keys(shared, tl.arange(0, _TILE)[None, :])
    if V.is_given:
        bias = V.given(shared, rows, cols)
        cols += (bias,)
    for b in tl.range(chunk, sizes.batch, sizes.chunks, num_stages=3):
        total += _step(arrays, of_lse, outputs, b, h, bias, operands, sizes, V, CONFIG)
    if V.has_gradients:
        V.scatter(targets, shared, rows, cols, total, total, total != 0, CONFIG.measures)


@jit
def _step(arrays, of_lse, outputs, b, h, bias, operands, sizes, V: tl.constexpr, CONFIG: tl.constexpr):
    """Store one batch entry's gradients, and give that of its scores."""
    index = tl.arange(0, _TILE)
    is_query, is_key = index < sizes.q_len, index < sizes.kv_len
    keys = blocks.load(token_addresses(arrays[1], b, h, 0, _TILE), is_key, CONFIG.dim)
    values = blocks.load(token_addresses(arrays[2], b, h, 0, _TILE), is_key, CONFIG.v_dim)
    queries = blocks.load(token_addresses(arrays[0], b, h, 0, _TILE), is_query, CONFIG.dim)
    douts = blocks.load(token_addresses(arrays[3], b, h, 0, _TILE), is_query, CONFIG.v_dim)
    lse = tl.load(token_addresses(of_lse[0], b, h, 0, _TILE), is_query, 0.0)[:, None]
    error = tl.load(token_addresses(of_lse[1], b, h, 0, _TILE), is_query, 0.0)[:, None]
    shared = V.shared(operands, b, h)
    rows, cols = V.queries(shared, index[:, None]), V.keys(shared, index[None, :])
    if V.is_given:
        cols += (bias,)
    factor, slope_factor = V.factors(shared)

    scores, slope = V.score(shared, rows, cols, blocks.inner_products(queries, keys, CONFIG))
    is_visible = V.mask(shared, rows, cols) & (is_query[:, None] & (lse != -float("inf"))) & is_key[None, :]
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
        dlse = tl.load(token_addresses(of_lse[2], b, h, 0, _TILE), is_query, 0.0)[:, None]
        delta -= tl.where(lse == -float("inf"), 0.0, dlse)
    dscores = weights * (dweights - delta)
    ddots = dscores
    if V.has_slope:
        ddots = tl.where(weights == 0, 0.0, dscores * slope)
    ddots, kept = ddots.to(keys[0].dtype), kept.to(keys[0].dtype)

    dq = blocks.add_weighted(blocks.zeros(_TILE, CONFIG.dim), ddots, keys, CONFIG)
    dk = blocks.add_weighted(blocks.zeros(_TILE, CONFIG.dim), tl.trans(ddots), queries, CONFIG)
    dv = blocks.add_weighted(blocks.zeros(_TILE, CONFIG.v_dim), tl.trans(kept), douts, CONFIG)
    blocks.store(token_addresses(outputs[0], b, h, 0, _TILE), is_query, dq, slope_factor, CONFIG.dim)
    blocks.store(token_addresses(outputs[1], b, h, 0, _TILE), is_key, dk, slope_factor, CONFIG.dim)
    blocks.store(token_addresses(outputs[2], b, h, 0, _TILE), is_key, dv, sizes.keep_scale, CONFIG.v_dim)
    return dscores
