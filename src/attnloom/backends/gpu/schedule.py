"""Builds the list of tiles to visit on the device, with static shapes and no wait on the host."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from attnloom.backends.gpu import schedule_kernels as kernels
from attnloom.backends.gpu.arguments import Integer, Pointer, Region
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import Captured
from attnloom.backends.gpu.pair_arrays import pair_array
from attnloom.backends.gpu.plan_code import plan_code
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.requests import Ragged, classify_requests
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.call.problem import Problem, Spec
from attnloom.expr.nodes import FALSE, Node, Op
from attnloom.schedule.grain import reaches
from attnloom.schedule.plan import Plan, plan

# The runs of each class that a row holds, which keeps memory linear. Any more become one partial run.
MAX_RUNS = 256
_SCATTERED = 16  # blocks and grids leave many gaps, so their rows may be up to this much longer, or as large as q
_SCAN_ROWS = 8  # of a tile, that a warp tests at once


class Schedule(NamedTuple):
    """A schedule as a kernel takes it; `schedule_kernels` gives the layout of a row."""

    rows: Pointer
    batch_stride: Integer
    head_stride: Integer
    row_length: Integer
    capacity: int

    @property
    def is_kept(self) -> bool:
        return self.rows.region is Region.SCHEDULE


class _Summaries(NamedTuple):
    """Each is `[copy, summary, ...]`. Those of chunks start as zeros."""

    of_tiles: Pointer
    of_chunks: Pointer


@dataclass(frozen=True, slots=True)
class Kinds:
    """A side's summaries: how many, and a bit for each that is a minimum."""

    count: int = 0
    lows: int = 0

    @staticmethod
    def of(summaries: Sequence[Node]) -> Kinds:
        return Kinds(len(summaries), sum((node.op is Op.LOW) << i for i, node in enumerate(summaries)))


class _Side(NamedTuple):
    is_keys: bool
    length: int
    tile: int
    kinds: Kinds

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)


def add_order(program: Program, schedule: Schedule, shape: tuple[int, ...], is_beside: bool = False) -> None:
    """Sort the rows next. That may run beside a step which has waited for them."""
    (batch, heads, rows, _), overlaps = shape, program.chip.overlaps_launches
    grid = (batch * heads * -(-rows // kernels.ORDER_BLOCK.value),)
    program.call(kernels.order, grid, schedule, rows, heads, int(is_beside), overlaps, launch_pdl=overlaps)


def _classing_warps(recipe: Plan) -> int:
    """Documents seldom need a scan, and with 4 warps twice as many rows are classed at once."""
    if not recipe.scans:
        return 1
    return 8 if recipe.is_settled is FALSE else 4


class Scheduler:
    """For each query tile, the key tiles to visit; with `by_keys`, the reverse.

    A short last tile in a list is never full, so a kernel tests indices against the length on partial tiles alone.
    """

    def __init__(
        self,
        problem: Problem,
        chip: Chip,
        tile_q: int,
        tile_kv: int,
        by_keys: bool = False,
        ordered: bool = False,
        ragged: Ragged | None = None,
    ) -> None:
        self._problem, self._chip, self._ordered = replace(problem, scale=1.0), chip, ordered  # layers differ in that
        self._ragged = ragged
        self.pairs = pair_array(problem, tile_q, tile_kv)
        mask, slot, limits = problem.variant.mask, len(problem.captures), reaches(problem, tile_q, tile_kv)
        if self.pairs:
            classes, more = self.pairs.classes_at(slot)
            self._plan = plan(mask, slot + 1, limits + more, (self.pairs.condition, classes))
        else:
            self._plan = plan(mask, slot, limits)
        self._queries = _Side(False, problem.q_len, tile_q, Kinds.of(self._plan.q_summaries))
        self._keys = _Side(True, problem.kv_len, tile_kv, Kinds.of(self._plan.kv_summaries))
        self._own, self._other = (self._keys, self._queries) if by_keys else (self._queries, self._keys)
        self._copies, most = self._plan.copies(problem.batch, problem.heads), MAX_RUNS
        if limits or self.pairs or (self._plan.kv_summaries and not self._plan.spans):
            sharers = problem.batch * problem.heads // math.prod(self._copies)
            most = min(max(most, sharers * self._own.tile * problem.dim // 8), _SCATTERED * most)
        self._capacity = min(self._other.tiles // 2 + 2, most)
        rows = (1, self._copies[1], ragged.rows) if ragged else (*self._copies, self._own.tiles)
        self.shape = *rows, kernels.RUNS.value + 4 * self._capacity

    def add_to(self, program: Program, captures: Sequence[Pointer], words: Pointer | None = None) -> Schedule:
        """Make building the schedule a program's next steps, unless it is a frozen mask's, which is kept.

        Only a kept one comes sorted; see `add_order`. `words` is a table from `pairs.words`, to be filled on the way.
        """
        if not self._ragged and self._problem.is_frozen and words is None:
            return self.argument(program.kept(self.launch))
        return self._build(program, captures, program.scratch(math.prod(self.shape), "int32"), words)

    def _build(
        self, program: Program, captures: Sequence[Pointer], rows: Pointer, words: Pointer | None = None
    ) -> Schedule:
        problem, own, other, overlaps = self._problem, self._own, self._other, self._chip.overlaps_launches
        code, head_copies, copies = plan_code(self._plan), self._copies[1], self._copies[0] * self._copies[1]
        tables = [self.pairs.classes(program, problem, captures, words, own.is_keys)] if self.pairs else []
        for span in self._plan.spans:
            spec = Spec.contiguous(span.shape(problem.batch, problem.heads, problem.kv_len), "int32")
            tables.append(Captured(program.scratch(math.prod(spec.shape), "int32", zeroed=True), spec))
        operands = code.operands(problem, captures, *tables)
        schedule = self.argument(rows)
        lines, is_coarse = copies * other.kinds.count, other.tiles > kernels.COARSE_TILES.value
        summaries = lines and _Summaries(
            program.scratch(lines * other.tiles, "int64"),
            program.scratch(lines * -(-other.tiles // kernels.CHUNK.value) * is_coarse, "uint64", zeroed=True),
        )

        def call(kernel: Any, programs: int, *args: Any, warps: int = 4) -> None:
            program.call(kernel, (programs,), *args, overlaps, num_warps=warps, num_stages=1, launch_pdl=overlaps)

        for side in self._keys, self._queries:  # in this order, as the queries' summaries read the spans
            kinds = side.kinds if side is other else Kinds()
            if kinds.count or (side.is_keys and self._plan.spans):
                constants = code, side.tile, side.is_keys, kinds
                call(kernels.survey, copies * side.tiles, operands, summaries, side.length, head_copies, *constants)
        lists, count, warps = self.shape[0] * self.shape[1], self.shape[2], _classing_warps(self._plan)
        scan_rows = _SCAN_ROWS * warps * self._plan.scans
        if self._ragged:
            call(
                *(classify_requests, lists * count, operands, schedule, summaries),
                *(self._ragged.requests(problem, captures), head_copies),
                *(code, own.tile, other.tile, other.kinds, scan_rows),
                warps=warps,
            )
        else:
            call(
                *(kernels.classify, lists * count, operands, schedule, summaries, own.length, other.length),
                *(head_copies, code, own.tile, other.tile, own.is_keys, other.kinds, scan_rows),
                warps=warps,
            )
        return schedule

    @functools.cached_property
    def launch(self) -> GpuLaunch:
        """From q, which only tells the front end where to allocate, and the captures, to the rows."""
        program = Program(self._chip)
        program.input(self._problem.dtype)
        captures, rows = capture_inputs(program, self._problem), program.output(self.shape, "int32")
        schedule = self._build(program, captures, rows)
        if self._ordered:
            add_order(program, schedule, self.shape)
        return program.finish()

    def argument(self, rows: Pointer) -> Schedule:
        _, _, tiles, row_length = self.shape
        batch_stride = self.shape[1] * tiles * row_length * (self.shape[0] > 1)
        head_stride = tiles * row_length * (self.shape[1] > 1)
        return Schedule(rows, Integer(batch_stride), Integer(head_stride), Integer(row_length), self._capacity)
