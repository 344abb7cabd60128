"""dK and dV in parts, for a backward pass in which several programs share the queries that read one tile of keys.

The first part is written to the gradient itself and the others beside it, and a last kernel adds them in a fixed order.
"""

import math

import triton.language as tl

from attnloom.backends.gpu.arguments import ALIGNMENT, Integer, Pointer, itemsize
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem, Spec

_BLOCK = 1024
_PROGRAMS = 8  # for each multiprocessor


def members_of(problem: Problem) -> int:
    """The query heads, of all batch entries, that read one KV head."""
    return problem.group * (problem.batch if problem.shares_kv else 1)


class Parts:
    """Declares the gradient of K or V as a program's next output, with room for `most` parts."""

    def __init__(self, program: Program, problem: Problem, of: Spec, most: int) -> None:
        self.spec = problem.result((1 if problem.shares_kv else problem.batch, *of.shape[1:]), problem.dtype)
        vector, size = ALIGNMENT // itemsize(problem.dtype), math.prod(self.spec.shape)
        self.size = Integer(size, 64, 1 if of.shape[3] % vector else vector)
        self.first = program.output(problem.layout.swap(self.spec.shape), problem.dtype)
        self.others = program.scratch((most - 1) * size, problem.dtype) if most > 1 else self.first
        self.stacked = self.spec._replace(shape=(max(most - 1, 1) * self.spec.shape[0], *self.spec.shape[1:]))


def add_up(program: Program, dk: Parts, dv: Parts, count: int | Pointer) -> None:
    """The count of parts may be in memory, for a pass that chooses it on the device."""
    chip = program.chip
    grid = min(_PROGRAMS * chip.multiprocessors, -(-max(dk.size.value, dv.size.value) // _BLOCK)), 2
    arguments = (dk.first, dv.first), (dk.others, dv.others), (dk.size, dv.size), count
    program.call(sum_parts, grid, *arguments, _BLOCK, chip.overlaps_launches, launch_pdl=chip.overlaps_launches)


@jit
def sum_parts(totals, others, sizes, count, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr):
    await_predecessor(OVERLAPS)
    parts = tl.load(count) if count.dtype.is_ptr() else count
    if parts > 1:
        if tl.program_id(1) == 0:
            _sum(totals[0], others[0], sizes[0], parts, BLOCK)
        else:
            _sum(totals[1], others[1], sizes[1], parts, BLOCK)


@jit
def _sum(total, others, size, parts, BLOCK: tl.constexpr):
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, size, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK)
        values = tl.load(total + at, at < size).to(tl.float32)
        for part in tl.range(parts - 1, loop_unroll_factor=4):
            values += tl.load(others + part * size + at, at < size).to(tl.float32)
        tl.store(total + at, values.to(total.dtype.element_ty), at < size)
