"""A boolean array with an entry for each pair is read once, at the speed of memory, before the schedule is made.

That leaves the class of each tile, so that none is scanned, and if asked the entries as bits; see `hopper.words`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnloom.backends.gpu.arguments import ALIGNMENT, Integer, Pointer
from attnloom.backends.gpu.emitter import Captured
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.table_kernels import class_pairs
from attnloom.call.problem import Problem, Spec
from attnloom.expr.bounds import Reaches
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, Array, Axes, Node, Op, Type, const, make, side, size, walk
from attnloom.schedule.known import Known, as_written


class PairArray(NamedTuple):
    """Its tables have the array's own leading axes, as two, and then those of the tiles."""

    read: Node
    outer: tuple[Node, ...]  # the indices of those two axes
    spec: Spec  # of the part that the call reads, with four axes
    offset: int
    tile: tuple[int, int]

    @property
    def counts(self) -> tuple[int, int]:
        return -(-self.spec.shape[2] // self.tile[0]), -(-self.spec.shape[3] // self.tile[1])

    def classes_at(self, slot: int) -> tuple[Node, Reaches]:
        """The class of a pair's tile, read from the table in that slot."""
        tiles = (leaf >> count.bit_length() - 1 for leaf, count in zip((Q_INDEX, KV_INDEX), self.tile, strict=True))
        node = _load(Array(slot, "int8"), self.outer, *tiles)
        return node, tuple((index, 1) for index in node.args[2:])

    def word_at(self, slot: int, by_keys: bool) -> Node:
        """The word of a row and a thread's first column, read from the table in that slot."""
        row, column = (KV_INDEX, Q_INDEX) if by_keys else (Q_INDEX, KV_INDEX)
        tile = column >> self.tile[not by_keys].bit_length() - 1
        return _load(Array(slot, "int32"), self.outer, tile, row, column >> 1 & 3)

    def words(self, program: Program, by_keys: bool) -> Captured:
        rows, columns = self.counts[::-1] if by_keys else self.counts
        return _table(program, (*self.spec.shape[:2], columns, rows * self.tile[by_keys], 4), "int32")

    def classes(self, program: Program, captures: Sequence[Pointer], words: Pointer | None, by_keys: bool) -> Captured:
        """Make filling the tables a program's next step."""
        spec, classes = self.spec, _table(program, (*self.spec.shape[:2], *self.counts), "int8")
        numbers = self.offset, spec.shape[3], *spec.strides[:3]
        multiple = ALIGNMENT if spec.aligned and all(number % ALIGNMENT == 0 for number in numbers) else 1
        array = dataclasses.replace(captures[self.read.attr.slot] + self.offset, aligned=multiple > 1)
        strides = tuple(Integer(stride, 64, multiple) for stride in spec.strides[:3])
        sizes = spec.shape[1], spec.shape[2], Integer(spec.shape[3], 32, multiple)
        grid, tables = (math.prod(classes.spec.shape),), (classes.pointer, words or classes.pointer)
        constants, warps = (*self.tile, words is not None, by_keys), 1 if words and by_keys and multiple > 1 else 4
        program.call(class_pairs, grid, array, strides, *sizes, *tables, *constants, num_warps=warps)
        return classes


def pair_array(problem: Problem, tile_q: int, tile_kv: int) -> PairArray | None:
    """The first that the mask reads at each query's row, with the keys side by side."""
    if problem.paging is not None or problem.invariant or any(n < 16 or n & n - 1 for n in (tile_q, tile_kv)):
        return None
    known, lengths = Known.of(problem), (problem.q_len, problem.kv_len)
    for read in _reads(problem.variant.mask):
        spec, offset = problem.captures[read.attr.slot], 0
        sides = zip(read.args[-2:], (Q_INDEX, KV_INDEX), lengths, spec.shape[-2:], spec.strides[-2:], strict=True)
        for index, leaf, length, extent, stride in sides:
            factors, first = known.terms(as_written(index))
            if factors != {leaf: 1} or not 0 <= first <= extent - length or (leaf is KV_INDEX and stride != 1):
                break
            offset += first * stride
        else:
            axes = [*[(const(0), 1, 0)] * 2, *zip(read.args[:-2], spec.shape, spec.strides, strict=False)][-2:]
            outer, shape, strides = zip(
                *((at, count if stride else 1, stride) for at, count, stride in axes), strict=True
            )
            part = Spec((*shape, *lengths), (*strides, *spec.strides[-2:]), "bool", spec.aligned)
            return PairArray(read, outer, part, offset, (tile_q, tile_kv))
    return None


@functools.lru_cache(maxsize=256)
def _reads(mask: Node) -> list[Node]:
    reads = (node for node in walk(mask) if node.op is Op.LOAD and node.type is Type.BOOL and not node.steps)
    return [
        x
        for x in reads
        if len(x.args) <= 4 and [*map(side, x.args)] == [*[Axes.NONE] * (len(x.args) - 2), Axes.Q, Axes.KV]
    ]


def _load(table: Array, outer: Sequence[Node], *inner: Node) -> Node:
    indices = (make(Op.CLIP, Type.INT, (x, size(table.slot, axis))) for axis, x in enumerate((*outer, *inner)))
    return make(Op.LOAD, Type.INT, tuple(indices), table)


def _table(program: Program, shape: tuple[int, ...], dtype: str) -> Captured:
    return Captured(program.scratch(math.prod(shape), dtype), Spec.contiguous(shape, dtype))
