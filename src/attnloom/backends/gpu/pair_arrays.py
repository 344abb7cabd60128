"""An array with an entry for each pair, or for each small block, is read once before the schedule is made.

That leaves the class of each tile, so that none is scanned, and if asked the entries as bits; see `hopper.words`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnloom.backends.gpu.arguments import ALIGNMENT, Integer, Pointer, itemsize
from attnloom.backends.gpu.emitter import Captured, Code, Module, dtype_of
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.table_kernels import ALONG_COLUMNS, ALONG_ROWS, GATHERED, Axis, class_pairs
from attnloom.call.problem import Problem, Spec
from attnloom.expr.bounds import Reaches
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, Array, Axes, Node, Op, Type, const, make, side, size, walk
from attnloom.schedule.known import Known, as_written

_COARSE = 32  # blocks of this many tokens are few enough to look up where they are needed


class _Side(NamedTuple):
    """The token at `leaf` reads at the index `entry`, which is `(leaf + shift) // block`."""

    leaf: Node
    entry: Node
    shift: int
    block: int
    extent: int
    stride: int
    length: int
    tile: int

    @property
    def tiles(self) -> int:
        return -(-self.length // self.tile)

    @property
    def tile_number(self) -> Node:
        return self.leaf >> self.tile.bit_length() - 1


class PairArray(NamedTuple):
    """Its tables have the array's own leading axes, as two, and then those of the tiles."""

    condition: Node  # of the entry alone
    read: Node
    outer: tuple[Node, ...]  # the indices of those two axes
    spec: Spec  # of those two axes
    sides: tuple[_Side, ...]  # the queries and the keys

    @property
    def _is_in_lines(self) -> bool:
        """Whether the tokens of one side lie side by side, so that a load takes several."""
        return all(x.block == 1 for x in self.sides) and any(x.stride == 1 for x in self.sides)

    def is_fine(self, by_keys: bool) -> bool:
        """Whether a row of a tile meets enough entries to be worth a table of words."""
        return self.sides[not by_keys].block < _COARSE

    def classes_at(self, slot: int) -> tuple[Node, Reaches]:
        """The class of a pair's tile, read from the table in that slot."""
        node = _load(Array(slot, "int8"), self.outer, *(x.tile_number for x in self.sides))
        return node, tuple((index, 1) for index in node.args[2:])

    def word_at(self, slot: int, by_keys: bool) -> Node:
        """The word of a row and a thread's first column, read from the table in that slot."""
        rows, columns = self.sides[::-1] if by_keys else self.sides
        row = rows.leaf if self._is_in_lines else rows.entry
        if not self._is_in_lines and rows.shift == 0:  # spare the kernel a division
            row = next((rows.leaf >> bits for bits in range(8) if rows.block == 1 << bits), row)
        return _load(Array(slot, "int32"), self.outer, columns.tile_number, row, columns.leaf >> 1 & 3)

    def words(self, program: Program, by_keys: bool) -> Captured:
        """The rows of a block share their words."""
        rows, columns = self.sides[::-1] if by_keys else self.sides
        count = rows.tiles * rows.tile if self._is_in_lines else rows.extent
        return _table(program, (*self.spec.shape, columns.tiles, count, 4), "int32")

    def classes(
        self, program: Program, problem: Problem, captures: Sequence[Pointer], words: Pointer | None, by_keys: bool
    ) -> Captured:
        """Make filling the tables a program's next step."""
        (queries, keys), spec, array = self.sides, self.spec, captures[self.read.attr.slot]
        classes = _table(program, (*spec.shape, queries.tiles, keys.tiles), "int8")
        if words is None:  # either side may then be the rows
            by_keys = keys.stride != 1 if self._is_in_lines else keys.block > queries.block
        rows, columns = (keys, queries) if by_keys else (queries, keys)
        way, multiple, warps = GATHERED, 1, 1
        if self._is_in_lines:
            way, line, other = (ALONG_COLUMNS, columns, rows) if columns.stride == 1 else (ALONG_ROWS, rows, columns)
            offset, unit = line.shift + other.shift * other.stride, ALIGNMENT // itemsize(spec.dtype)
            if spec.aligned and all(x % unit == 0 for x in (offset, line.length, other.stride, *spec.strides)):
                multiple = unit
            array = dataclasses.replace(array + offset, aligned=multiple > 1)
            warps = 1 if way is ALONG_ROWS and multiple == ALIGNMENT else 4

        def axis(x: _Side) -> Axis:
            is_line = way is not GATHERED and x is line
            length, stride = Integer(x.length, 32, multiple if is_line else 1), 0 if is_line else x.stride
            return Axis(
                length, Integer(stride, 64, multiple), x.shift, x.block, x.extent, 1 if x is keys else keys.tiles
            )

        lanes = 4 if way is GATHERED and columns.stride < rows.stride and columns.tile >= 32 else 1
        run = 1 if columns.block % 2 or columns.shift % 2 else 2
        code, strides = _test(self.condition, self.read), tuple(Integer(x, 64, multiple) for x in spec.strides)
        program.call(
            *(class_pairs, (math.prod(classes.spec.shape),), code.operands(problem, captures), array, strides),
            *(spec.shape[1], axis(rows), axis(columns), classes.pointer, words or classes.pointer),
            *(code, rows.tile, columns.tile, words is not None, way.value),
            *(lanes, run),
            num_warps=warps,
        )
        return classes


def pair_array(problem: Problem, tile_q: int, tile_kv: int) -> PairArray | None:
    """The first such array that the mask reads, if no index leaves it."""
    if problem.paging is not None or problem.invariant or any(n < 16 or n & n - 1 for n in (tile_q, tile_kv)):
        return None
    known, tokens = Known.of(problem), {Q_INDEX: (problem.q_len, tile_q), KV_INDEX: (problem.kv_len, tile_kv)}
    for read, condition in _reads(problem.variant.mask):
        spec, outer, sides = problem.captures[read.attr.slot], [(const(0), 1, 0)] * 2, {}
        for index, extent, stride in zip(read.args, spec.shape, spec.strides, strict=True):
            if not side(index):
                outer.append((index, extent if stride else 1, stride))
            elif (part := known.quotient(as_written(index))) and part.leaf in tokens:
                length, tile = tokens[part.leaf]
                if part.shift >= 0 and length + part.shift <= min(extent * part.divisor, 2**30) > part.divisor:
                    sides[part.leaf] = _Side(part.leaf, index, *part[1:], extent, stride, length, tile)
        if len(sides) == 2 and any(x.block < _COARSE for x in sides.values()):
            indices, shape, strides = zip(*outer[-2:], strict=True)
            leading = Spec(shape, strides, spec.dtype, spec.aligned)
            return PairArray(condition, read, indices, leading, (sides[Q_INDEX], sides[KV_INDEX]))
    return None


@functools.lru_cache(maxsize=256)
def _reads(mask: Node) -> list[tuple[Node, Node]]:
    """Each read with an index for either side, and the most of the mask that its entry decides."""
    found = []
    for read in (node for node in walk(mask) if node.op is Op.LOAD and not node.steps and len(node.args) <= 4):
        if sorted(side(x).value for x in read.args if side(x)) != sorted((Axes.Q.value, Axes.KV.value)):
            continue
        decided = {read: None}
        for node in walk(mask) if read.type is not Type.BOOL else ():
            if node.axes and node.args and not node.steps and all(x in decided or not x.axes for x in node.args):
                decided[node] = None
        found += [(read, node) for node in decided if node.type is Type.BOOL][-1:]
    return found


@functools.lru_cache(maxsize=256)
def _test(condition: Node, read: Node) -> Code:
    module = Module()
    entries = "(entries != 0)" if read.type is Type.BOOL else f"entries.to({dtype_of(read)})"
    body = module.function("holds", "operands, entries", {read: entries})
    body.line(f"return {body.value(condition)}.to(tl.int32)")
    return Code(module)


def _load(table: Array, outer: Sequence[Node], *inner: Node) -> Node:
    indices = (make(Op.CLIP, Type.INT, (x, size(table.slot, axis))) for axis, x in enumerate((*outer, *inner)))
    return make(Op.LOAD, Type.INT, tuple(indices), table)


def _table(program: Program, shape: tuple[int, ...], dtype: str) -> Captured:
    return Captured(program.scratch(math.prod(shape), dtype), Spec.contiguous(shape, dtype))
