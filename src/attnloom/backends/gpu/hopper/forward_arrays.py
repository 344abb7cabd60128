"""How the forward kernel reaches the tokens of its arrays: the host's side of `strips` and `rows`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import ALIGNMENT, Descriptor, Integer, Pointer, itemsize
from attnloom.backends.gpu.emitter import strides_of
from attnloom.backends.gpu.hopper import strips
from attnloom.backends.gpu.hopper.forward_tiles import ForwardTiles, page_strip
from attnloom.backends.gpu.hopper.rows import Rows
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.order import tables
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem, Spec
from attnloom.schedule.order import Ordering

_STORED = {"float8_e4m3fn": "uint8"}


class Side(NamedTuple):
    """Where the tokens of the queries, or of the keys, lie."""

    tokens: tuple[Any, ...]
    strip: int  # 0 if rows are copied one by one
    step: int | None  # between a strip's rows; None for plain tiles

    def loaded(self, pointer: Pointer, spec: Spec, width: int) -> strips.Array | Rows:
        pointer, dim = replace(pointer, dtype=_STORED.get(pointer.dtype, pointer.dtype)), spec.shape[3]
        if not self.strip:
            unit = ALIGNMENT // itemsize(pointer.dtype)
            page, head, slot = (Integer(spec.strides[axis] * (spec.shape[axis] > 1), 64, unit) for axis in range(3))
            return Rows(pointer, page, head, slot, Integer(dim, 32, unit))
        array = self.stored(pointer, spec, width)
        chunk = array.descriptor.block_shape[-1]
        narrow = replace(array.descriptor, columns=dim % chunk)
        return array._replace(descriptor=narrow) if dim < chunk else array._replace(tail=narrow if dim % chunk else 0)

    def stored(self, pointer: Pointer, spec: Spec, width: int) -> strips.Array:
        size, far = itemsize(pointer.dtype), strips.FAR.value
        box, unit = (self.strip, min(width & -width, 128 // size)), ALIGNMENT // size
        outer, head, token = (spec.strides[axis] if spec.shape[axis] > 1 else unit for axis in range(3))
        layout = gl.NVMMASharedLayout(size * box[1], 8 * size, rank=4 if self.step is None else 5)
        if self.step is None:
            return strips.Array(Descriptor(pointer, spec.shape, (outer, head, token, 1), (1, 1, *box), layout), 0, 0, 0)
        shape = far + 1, spec.shape[0], 2**31 - 1, far, spec.shape[3]
        strides = 2**64 // far - self.step * token, outer, unit, self.step * token, 1
        return strips.Array(
            Descriptor(pointer, shape, strides, (1, 1, 1, *box), layout), 0, head // unit, token // unit
        )


def ordered_sides(program: Program, ordered: Ordering, tile: tuple[int, int]) -> Sequence[Side]:
    """`tile` is the queries and the keys that are copied together."""
    return [
        Side(strips.Listed(x.strips, x.tokens, ordered.step, ordered.strip), min(ordered.strip, rows), ordered.step)
        for x, rows in zip(tables(program, ordered), tile, strict=True)
    ]


def query_side(problem: Problem, tiles: ForwardTiles, is_ragged: bool) -> Side:
    if tiles.group > 1:
        return Side(strips.Grouped(tiles.group, int(problem.paging is None)), PART, 1)
    return Side(strips.Packed(int(problem.paging is None)), PART, 1) if is_ragged else Side(strips.Plain(), PART, None)


def key_side(problem: Problem, tiles: ForwardTiles, captures: Sequence[Pointer]) -> Side:
    if problem.paging is None:
        return Side(strips.Plain(), tiles.keys, None)
    if (slot := problem.paging.table) is None:
        return Side(strips.Paged(0, 0, 0, 0), tiles.keys, 1)
    request_stride, page_stride = strides_of(problem.captures[slot])
    pages, strip = strips.Paged(captures[slot], request_stride, page_stride, problem.k.shape[0]), page_strip(problem)
    return Side(pages, strip and math.gcd(strip, tiles.keys), 1)


def by_groups(problem: Problem, spec: Spec, group: int) -> Spec:
    """An array of the queries' side as `strips.Grouped` sees it, if rows are that many heads."""
    if group == 1:
        return spec
    outer, head = 2 if problem.paging else 0, spec.strides[1]
    shape, strides = (spec.shape[outer], spec.shape[1], group), (spec.strides[outer], head, head)
    return spec._replace(shape=shape + spec.shape[3:], strides=strides + spec.strides[3:])
