"""Builds the list of tiles to visit on the device, with static shapes and no wait on the host."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnloom.arrays import AnyArray
from attnloom.backends.gpu import schedule_kernels as kernels
from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import Captured
from attnloom.backends.gpu.plan_code import plan_code
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.backends.protocol import Inputs, Runtime
from attnloom.problem import Problem, Spec
from attnloom.schedule.plan import plan

# The runs of each class that a row holds, which keeps memory linear. Any more become one partial run.
MAX_RUNS = 256


class Schedule(NamedTuple):
    """A schedule as a kernel takes it; `schedule_kernels` gives the layout of a row."""

    rows: Pointer
    batch_stride: Integer
    head_stride: Integer
    row_length: Integer
    capacity: int


class _Side(NamedTuple):
    is_keys: bool
    length: int
    tile: int
    summary_count: int

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)


class Scheduler:
    """For each query tile, the key tiles to visit; with `by_keys`, the reverse.

    A short last tile in a list is never full, so a kernel tests indices against the length on partial tiles alone.
    """

    def __init__(
        self, problem: Problem, chip: Chip, tile_q: int, tile_kv: int, by_keys: bool = False, ordered: bool = False
    ) -> None:
        recipe = plan(problem.variant.mask, len(problem.captures))
        queries = _Side(False, problem.q_len, tile_q, len(recipe.q_summaries))
        keys = _Side(True, problem.kv_len, tile_kv, len(recipe.kv_summaries))
        own, other = (keys, queries) if by_keys else (queries, keys)
        batch_copies, head_copies = recipe.copies(problem.batch, problem.heads)
        copies = batch_copies * head_copies
        self._capacity = min(other.tiles // 2 + 2, MAX_RUNS)
        self.shape = batch_copies, head_copies, own.tiles, kernels.RUNS.value + 4 * self._capacity

        program, code = Program(chip), plan_code(recipe)
        program.input(problem.dtype)  # q, which tells the front end where to allocate
        captures, tables = capture_inputs(program, problem), []
        for span in recipe.spans:
            spec = Spec.contiguous(span.shape(problem.batch, problem.heads, problem.kv_len), "int32")
            tables.append(Captured(program.scratch(math.prod(spec.shape), "int32", zeroed=True), spec))
        operands = code.operands(problem, captures, *tables)
        schedule = self.argument(program.output(self.shape, "int32"))
        summaries = program.scratch(copies * other.summary_count * other.tiles, "int64") if other.summary_count else 0

        for side in keys, queries:  # in this order, as the queries' summaries read the spans
            count = side.summary_count if side is other else 0
            if count or (side is keys and recipe.spans):
                constants = code, side.tile, side.is_keys, count
                grid = (copies * side.tiles,)
                program.call(kernels.survey, grid, operands, summaries, side.length, head_copies, *constants)
        program.call(
            kernels.classify,
            (copies * own.tiles,),
            *(operands, schedule, summaries, own.length, other.length, head_copies),
            *(code, own.tile, other.tile, by_keys, other.summary_count, recipe.scans),
            num_warps=8 if recipe.scans else 1,
            num_stages=1,
        )
        if ordered:
            grid = (copies * -(-own.tiles // kernels.ORDER_BLOCK.value),)
            program.call(kernels.order, grid, schedule, own.tiles, head_copies)
        self.launch = program.finish()
        # The first operand is the scale, which no mask reads.
        self._key = Scheduler, code, operands[1:], queries, keys, by_keys, ordered, self.shape, chip

    def argument(self, rows: Pointer) -> Schedule:
        _, _, tiles, row_length = self.shape
        batch_stride = self.shape[1] * tiles * row_length * (self.shape[0] > 1)
        head_stride = tiles * row_length * (self.shape[1] > 1)
        return Schedule(rows, Integer(batch_stride), Integer(head_stride), Integer(row_length), self._capacity)

    def build(self, runtime: Runtime, inputs: Inputs) -> AnyArray:
        context = None if inputs.memo is None else runtime.context(inputs.q)
        if inputs.memo is None or context is None:
            return runtime.run(self.launch, (inputs.q, *inputs.captures))[0]
        key = self._key, context.stream  # nothing orders one stream after another
        if (rows := inputs.memo.get(key)) is None:
            rows = inputs.memo[key] = runtime.run(self.launch, (inputs.q, *inputs.captures))[0]
        return rows
