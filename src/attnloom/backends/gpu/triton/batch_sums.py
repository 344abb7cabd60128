"""The gradients of captures that the whole batch reads alike, such as a learned bias.

The backward kernels would add to them once for each pair and batch entry, and atomics on so few addresses take longer
than all the rest. This kernel finds the scores' gradients again, sums a tile's over the batch, and then adds them once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.operations import LOG2E, jit
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.schedule import Scheduler
from attnloom.backends.gpu.schedule_kernels import FULL_RUNS, PARTIAL_RUNS, RUNS, schedule_row
from attnloom.backends.gpu.triton import planes
from attnloom.backends.gpu.triton.blocks import View, token_addresses
from attnloom.backends.gpu.triton.tiling import configure
from attnloom.backends.gpu.variant import variant_code
from attnloom.call.problem import Problem
from attnloom.expr.derivative import read_slopes
from attnloom.expr.nodes import Axes

_WIDEST = 128  # past this dim the two extra products cost more than the atomics
_UNSCHEDULED = 2048  # keys, up to which every tile is visited if the mask differs between batch entries
_LEAST_BATCH = 2
_PROGRAMS = 4  # for each multiprocessor


class Terms(NamedTuple):
    """Of each query; see `backward.RowTerms`."""

    delta: View
    lse: View
    error: View
    error_unit: float  # what turns it into units of log2


class _Sizes(NamedTuple):
    batch: Any
    chunks: Any  # of the batch, each with programs of its own. Each costs an atomic for every pair, so lanes come first
    lanes: Any  # programs that take turns along a row of tiles
    heads: int
    group: int
    q_len: Any
    kv_len: Any
    keep_scale: float


def are_summed(problem: Problem, chip: Chip, slots: tuple[int, ...]) -> bool:
    """Whether this kernel takes the gradients of `slots` off the others."""
    reads = read_slopes(problem.variant.score, slots)
    if not reads or any((load.axes | slope.axes) & (Axes.BATCH | Axes.SCORE) for load, slope in reads):
        return False
    if (
        max(problem.dim, problem.v_dim) > _WIDEST
        or variant_code(problem, chip).is_bounded
        or problem.batch < _LEAST_BATCH
    ):
        return False
    return Axes.BATCH not in problem.variant.mask.axes or problem.kv_len <= _UNSCHEDULED


def add_to(
    program: Program,
    problem: Problem,
    slots: tuple[int, ...],
    arrays: Sequence[View],
    terms: Terms,
    captures: Sequence[Pointer],
    plane_count: int = 1,
) -> None:
    """Declare the gradients as the program's next outputs, and find them. `arrays` are q, k, v and dO."""
    chip, code = program.chip, variant_code(problem, program.chip, slots)
    # Unaligned rows pass through registers, which `confuses_assembler` if the tile is tall enough for wgmma.
    is_plain = problem.dtype != "float32" and all(array.address.aligned for array in arrays)
    tile = 64 if is_plain or chip.kind == "interpreter" else 32
    is_scheduled = problem.variant.has_mask and Axes.BATCH not in problem.variant.mask.axes
    schedule = Scheduler(problem, chip, tile, tile).add_to(program, captures) if is_scheduled else 0
    rows = problem.heads * -(-problem.q_len // tile)
    lanes = min(-(-problem.kv_len // tile), -(-2 * _PROGRAMS * chip.multiprocessors // rows))
    chunks = max(1, min(problem.batch // 4, _PROGRAMS * chip.multiprocessors // (rows * lanes)))
    gradients = CaptureGradients(program, problem, slots, chunks * rows * -(-problem.kv_len // tile))
    lengths = problem.q_len, problem.kv_len
    sizes = _Sizes(problem.batch, chunks, lanes, problem.heads, problem.group, *lengths, 1 / (1 - problem.dropout))
    arguments = *arrays, terms, schedule, gradients.targets, code.operands(problem, captures), sizes, code
    for measures in (True, False) if problem.deterministic else (False,):
        config = configure(problem, chip, tile, tile, plane_count, scatters=True, measures=measures)
        stages = 3 if is_plain and chip.is_nvidia(90) else 1
        grid = (chunks * rows * lanes,)
        program.call(batch_sums, grid, *arguments, config, is_scheduled, stages, num_warps=4, num_stages=1)
    gradients.finish()


@jit
def batch_sums(
    q, k, v, dout, terms, schedule, targets, operands, sizes,
    V: tl.constexpr, CONFIG: tl.constexpr, IS_SCHEDULED: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    TILE: tl.constexpr = CONFIG.tile_q
    tiles = tl.cdiv(sizes.q_len, TILE)
    number, lane = tl.program_id(0) // sizes.lanes, tl.program_id(0) % sizes.lanes
    outer, tile = number // tiles, tiles - 1 - number % tiles
    chunk, h, origin = outer // sizes.heads, outer % sizes.heads, tile * TILE
    q_idx = origin + tl.arange(0, TILE)
    is_query, runs = q_idx < sizes.q_len, 1
    if IS_SCHEDULED:
        row = schedule_row(schedule, 0, h, tile)
        partial_runs = tl.load(row + PARTIAL_RUNS)
        runs = partial_runs + tl.load(row + FULL_RUNS)
    for run in range(runs):
        start, stop = 0, tl.cdiv(sizes.kv_len, TILE)
        if IS_SCHEDULED:
            entry = row + RUNS + 2 * tl.where(run < partial_runs, run, schedule.capacity + run - partial_runs)
            start, stop = tl.load(entry), tl.load(entry + 1)
        start += (lane + sizes.lanes - start % sizes.lanes) % sizes.lanes
        for first in range(start * TILE, stop * TILE, sizes.lanes * TILE):
            kv_idx = first + tl.arange(0, TILE)
            is_key, total = kv_idx < sizes.kv_len, tl.zeros([TILE, TILE], tl.float32)
            for b in tl.range(chunk, sizes.batch, sizes.chunks, num_stages=STAGES):  # so the terms are prefetched too
                queries = planes.load(q, b, h, origin, is_query, CONFIG.dim, CONFIG)
                keys = planes.load(k, b, h // sizes.group, first, is_key, CONFIG.dim, CONFIG)
                douts = planes.load(dout, b, h, origin, is_query, CONFIG.v_dim, CONFIG)
                values = planes.load(v, b, h // sizes.group, first, is_key, CONFIG.v_dim, CONFIG)
                delta = tl.load(token_addresses(terms.delta, b, h, origin, TILE), is_query, 0.0)[:, None]
                lse = tl.load(token_addresses(terms.lse, b, h, origin, TILE), is_query, 0.0)[:, None]
                error = tl.load(token_addresses(terms.error, b, h, origin, TILE), is_query, 0.0)[:, None]
                shared = V.shared(operands, b, h)
                rows, cols = V.queries(shared, q_idx[:, None]), V.keys(shared, kv_idx[None, :])
                scores = V.score(shared, rows, cols, planes.inner_products(queries, keys, CONFIG))[0]
                weights = tl.exp2((scores - lse) * LOG2E - error * terms.error_unit)
                dweights = planes.inner_products(douts, values, CONFIG)
                if V.has_dropout:
                    dweights = tl.where(V.keep(shared, rows, cols), dweights * sizes.keep_scale, 0.0)
                total += tl.where(V.mask(shared, rows, cols), weights * (dweights - delta), 0.0)
            own = V.shared(operands, chunk, h)
            is_visible = is_query[:, None] & is_key[None, :] & (total != 0)
            sides = V.queries(own, q_idx[:, None]), V.keys(own, kv_idx[None, :])
            V.scatter(targets, own, sides[0], sides[1], total, total, is_visible, CONFIG.measures)
