"""Lists that name whole tiles become a table of blocks, a byte each, which the tile kernels read as any other.

A row of the schedule then takes one read for a block where it would search a list, and so does a column, for which
the backward pass would have to search every list.
"""

from __future__ import annotations

import dataclasses
import math

from attnloom.backends.gpu.arguments import Integer, itemsize
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.table_kernels import mark_listed
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.backends.gpu.wrapped import Wrapped
from attnloom.backends.protocol import Given, Varied
from attnloom.call.problem import Problem, Spec
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SMALL, Array, Op, Scalar, Type, const, make, size
from attnloom.schedule.selection import selection, with_mask

SMALLEST = 64  # the side of the finest tile


def on_table(problem: Problem) -> Problem | None:
    """The problem with that table as one more capture; None if it has no such lists, or the table would outgrow q."""
    lists = selection(problem)
    if lists is None or problem.paging is not None or not lists.fills(SMALLEST, SMALLEST):
        return None
    batch, groups = problem.batch if lists.strides[0] else 1, -(-problem.heads // lists.heads)
    shape = batch, groups, -(-problem.q_len // lists.q_block), -(-problem.kv_len // lists.block)
    if math.prod(shape) > 4 * math.prod(problem.q.shape) * itemsize(problem.dtype):
        return None
    slot, first = len(problem.captures), len(problem.scalars)
    heads, q_block, block = (make(Op.SCALAR, Type.INT, (), Scalar(first + i, wide=False)) for i in range(3))
    indices = (
        BATCH if lists.strides[0] else None,
        HEAD // heads if groups > 1 else None,
        Q_INDEX // q_block,
        KV_INDEX // block,
    )
    at = tuple(
        const(0) if x is None else make(Op.CLIP, Type.INT, (x, size(slot, axis))) for axis, x in enumerate(indices)
    )
    return dataclasses.replace(
        with_mask(problem, make(Op.LOAD, Type.BOOL, at, Array(slot, "bool")) & lists.within | lists.beside),
        scalars=(*problem.scalars, lists.heads, min(lists.q_block, SMALL), min(lists.block, SMALL)),
        captures=(*problem.captures, Spec.contiguous(shape, "bool")),
        is_frozen=False,  # a kept schedule is made from the call's own captures
    )


@dataclasses.dataclass(frozen=True)
class Tabled(Wrapped):
    table: Spec

    def forward(self) -> GpuLaunch:
        return self._after_table(self.inner.forward(), 4, 3)

    def backward(self, given: Given) -> GpuLaunch:
        return self._after_table(self.inner.backward(given), 8, 3 + len(given.slots))

    def tangent(self, varied: Varied) -> GpuLaunch:
        """The captures' tangents must be the last captures, where the other problem has its table."""
        return self.plain.tangent(varied) if varied.slots else self._after_table(self.inner.tangent(varied), 9, 2)

    def statistics(self) -> GpuLaunch:
        return self._after_table(self.inner.statistics(), 4, 3)

    def _after_table(self, launch: GpuLaunch, arrays: int, results: int) -> GpuLaunch:
        """The launch takes that many arrays before the captures, and gives that many results."""
        program, lists, shape = Program(launch.chip), selection(self.problem), self.table.shape
        assert lists is not None
        inputs = [program.input("uint8") for _ in range(arrays)]
        captures, table = capture_inputs(program, self.problem), program.scratch(math.prod(shape), "bool", zeroed=True)
        source = captures[lists.slot] + lists.offset, tuple(map(Integer, lists.strides)), lists.count
        program.call(mark_listed, (math.prod(shape[:3]),), *source, table, shape[1:], num_warps=1)
        outputs = [program.output(*output) for output in launch.outputs[:results]]
        program.include(launch, [*inputs, *captures, table], outputs)
        return program.finish().load()
