"""Bounds on a boolean array that a mask reads for each pair, such as a table of blocks.

If each index depends on one side alone, a tile reads within a box of the array. Looking through that box takes a load
for 32 entries, and stops as soon as it finds both values.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from attnloom.backends.cpu.emitter import Emitter, flat_offset
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.vector import BOOL, I64, Value, Variable, any_lane, constant, minimum, when, where, while_
from attnloom.expr.bounds import extremes
from attnloom.expr.nodes import (
    KV_INDEX,
    Q_INDEX,
    Array,
    Axes,
    Node,
    Op,
    Scalar,
    Type,
    is_pairwise,
    make,
    side,
    substitute,
    walk,
)
from attnloom.schedule.plan import Plan, plan

_UNKNOWN = make(Op.LOAD, Type.FLOAT, (Q_INDEX, KV_INDEX), Array(-1, "float32")) < 0.0  # no bound decides this
_WIDTHS = (32, 4, 1)  # of a load, in entries


class Box(NamedTuple):
    """A read, and the leaves that stand for what its box holds. The kernel gives their values."""

    read: Node
    has_true: Node
    has_false: Node


@functools.lru_cache(maxsize=256)
def plan_with_boxes(mask: Node, array_count: int) -> tuple[Plan, tuple[Box, ...]]:
    reads = [node for node in walk(mask) if node.op is Op.LOAD and node.type is Type.BOOL and is_pairwise(node)]
    reads = [read for read in reads if not read.steps and not any(map(is_pairwise, read.args))]
    boxes = tuple(
        Box(read, *(make(Op.SCALAR, Type.BOOL, (), Scalar(-1 - 2 * number - leaf)) for leaf in (0, 1)))
        for number, read in enumerate(reads)
    )
    found = plan(substitute(mask, {box.read: box.has_true & (~box.has_false | _UNKNOWN) for box in boxes}), array_count)
    ends = [end for read in reads for index in read.args for end in extremes(index)]
    q_summaries, kv_summaries = (
        tuple(dict.fromkeys([*summaries, *(end for end in ends if side(end) is axis)]))
        for summaries, axis in ((found.q_summaries, Axes.Q), (found.kv_summaries, Axes.KV))
    )
    return dataclasses.replace(found, mask=mask, q_summaries=q_summaries, kv_summaries=kv_summaries), boxes


def look_through(box: Box, emitter: Emitter) -> dict[Node, Value]:
    """The values of its leaves. `emitter` knows the summaries."""
    array, indices = emitter.operands.array(box.read), box.read.args
    ends = [[emitter(end).to(I64) for end in (extremes(index) if side(index) else (index, index))] for index in indices]
    corner = array.pointer.offset(flat_offset([low for low, _ in ends], array.strides))
    *outer, before, last = (
        (high - low + 1, stride)
        for index, (low, high), stride in zip(indices, ends, array.strides, strict=True)
        if side(index)
    )
    swaps = last[1].differs(1)  # so that a transposed array is read along its lines too
    outer.append((where(swaps, last[0], before[0]), where(swaps, last[1], before[1])))
    count, stride = (where(swaps, *pair) for pair in zip(before, last, strict=True))
    has_true, has_false = Variable(constant(0, BOOL)), Variable(constant(0, BOOL))

    @contextmanager
    def steps(stop: Value, step: int = 1) -> Iterator[Value]:
        index = Variable(0)
        with while_(lambda: (index.value < stop) & ~(has_true.value & has_false.value)):
            yield index.value
            index.value += step

    def look(line: Pointer, width: int) -> None:
        with steps(count, width) as first:
            entries = line.load(minimum(first, count - width) * stride, width)
            has_true.value |= any_lane(entries.differs(0))
            has_false.value |= any_lane(entries.equals(0))

    with ExitStack() as loops:
        line = corner
        for size, step in outer:
            line = line.offset(loops.enter_context(steps(size)) * step)
        is_done = constant(0, BOOL)
        for width in _WIDTHS:
            fits = ~is_done & (count >= width) & (stride.equals(1) | (width == 1))
            with when(fits):
                look(line, width)
            is_done |= fits
    return {box.has_true: has_true.value, box.has_false: has_false.value}
