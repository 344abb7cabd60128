"""Words for a mask that compares any integer of the column with one of the row, such as two ids.

The columns' integers are stored as bit planes, so one instruction compares a bit of 32 of them. That takes memory in
proportion to the length, where a pool of words takes it for each pair.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.emitter import Code, Module
from attnloom.backends.gpu.hopper.bit_plane_kernels import RECORD, Planes, slice_values
from attnloom.backends.gpu.hopper.words import Sliced, sliced_word, with_divisors_shown
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Node

_MOST_COMPARISONS = 4


class PlaneCode(Code):
    """`values` gives the columns' integers, `bounds` the rows', and `word` joins the results of comparing them."""

    def __init__(self, word: Node, comparisons: tuple[Sliced, ...], row: Node, column: Node) -> None:
        self.count, outer, module = len(comparisons), {BATCH: "b", HEAD: "h"}, Module()
        self.by_batch, self.by_head = (any(leaf.axes in x.value.axes for x in comparisons) for leaf in outer)
        body = module.function("values", "operands, b, h, columns", outer | {column: "columns"})
        body.returns(*(body.value(x.value) for x in comparisons))
        body = module.function("bounds", "operands, b, h, rows", outer | {row: "rows"})
        bounds = (f"{body.value(x.bound)}.to(tl.int{max(x.bound.bits, x.value.bits)})" for x in comparisons)
        body.returns(*(f"tl.broadcast({bound}, rows)[0]" for bound in bounds))
        known = outer | {row: "rows", column: "columns"}
        for number, comparison in enumerate(comparisons):
            known |= {comparison.below: f"compared[{number}][0]", comparison.equal: f"compared[{number}][1]"}
        body = module.function("word", "operands, b, h, rows, columns, compared", known)
        body.line(f"return {body.value(word)}")
        super().__init__(module)

    def add_to(
        self,
        program: Program,
        problem: Problem,
        captures: Sequence[Pointer],
        length: int,
        columns: int,
        is_beside: bool = False,
    ) -> Planes:
        """Make slicing the columns' integers a program's next step. That needs nothing of the schedule."""
        batch, heads = problem.batch if self.by_batch else 1, problem.heads if self.by_head else 1
        tiles, overlaps = -(-length // columns), program.chip.overlaps_launches
        records = program.scratch(batch * heads * tiles * self.count * RECORD.value, "int32")
        planes = Planes(self.operands(problem, captures), records, heads * tiles * self.by_batch, tiles * self.by_head)
        arguments = planes, tiles, heads, length, self, columns, overlaps
        program.call(slice_values, (batch * heads * tiles,), *arguments, num_warps=1, launch_pdl=overlaps and is_beside)
        return planes


def plane_code(problem: Problem, by_keys: bool, columns: int) -> PlaneCode | None:
    """None if the mask has other conditions on pairs, or if the tiles do not lie at multiples of their size."""
    if problem.paging is not None or problem.invariant:
        return None
    return _plane_code(with_divisors_shown(problem, True), by_keys, columns)


@functools.lru_cache(maxsize=256)
def _plane_code(mask: Node, by_keys: bool, columns: int) -> PlaneCode | None:
    row, column = (KV_INDEX, Q_INDEX) if by_keys else (Q_INDEX, KV_INDEX)
    word, comparisons = sliced_word(mask, column, columns)
    return PlaneCode(word, comparisons, row, column) if word and len(comparisons) <= _MOST_COMPARISONS else None
