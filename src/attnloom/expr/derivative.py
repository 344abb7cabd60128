"""Symbolic derivatives of a score, towards the dot product and towards each array that it reads."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from attnloom.expr.loops import reduction, unrolled
from attnloom.expr.nodes import LOG2E, SCORE, Node, Op, Type, apply, cast, const, equal, make, walk, where

_ZERO, _ONE = const(0.0), const(1.0)


class ReadSlope(NamedTuple):
    """One place where a score reads a float array: each pair adds `slope` times its gradient at `load.args`."""

    load: Node
    slope: Node


def score_slope(score: Node) -> Node:
    """d score / d SCORE. Like every slope, it may be NaN on a hidden pair: select those away, do not multiply."""
    return derivative(score, SCORE)


@functools.cache
def read_slopes(score: Node, slots: tuple[int, ...]) -> tuple[ReadSlope, ...]:
    """The reads through which gradients reach the arrays in `slots`."""
    score = unrolled(score)
    loads = [node for node in walk(score) if node.op is Op.LOAD and node.type is Type.FLOAT and node.attr.slot in slots]
    slopes = (ReadSlope(load, derivative(score, load)) for load in loads)
    return tuple(read for read in slopes if read.slope is not _ZERO)


def score_tangent(score: Node, slots: tuple[int, ...], array_count: int) -> Node:
    """What the tangents of the arrays in `slots` add to a score's. They are the last of the arrays, in that order."""
    total = _ZERO
    for load, slope in read_slopes(score, slots):
        slot = array_count - len(slots) + slots.index(load.attr.slot)
        total += slope * make(Op.LOAD, load.type, load.args, load.attr._replace(slot=slot))
    return total


@functools.cache
def derivative(root: Node, towards: Node) -> Node:
    """Forward mode, so that the branch of a `where` that is not taken never contributes, even if it is NaN."""
    slopes: dict[Node, Node] = {towards: _ONE}
    for node in walk(root):
        if node not in slopes and node.type is Type.FLOAT and node.op is not Op.LOAD:
            inner = [slopes.get(arg, _ZERO) for arg in node.args]
            if any(slope is not _ZERO for slope in inner):
                slopes[node] = _chain(node, inner)
    return slopes.get(root, _ZERO)


def _times(slope: Node, factor: Node) -> Node:
    return _ZERO if slope is _ZERO else slope * factor


def _chain(y: Node, slopes: list[Node]) -> Node:
    a, b, da, db = y.args[0], y.args[-1], slopes[0], slopes[-1]
    match y.op:
        case Op.ADD:
            return da + db
        case Op.SUB:
            return da - db
        case Op.NEG:
            return -da
        case Op.MUL:
            return _times(da, b) + _times(db, a)
        case Op.DIV:
            return (da - _times(db, y)) / b
        case Op.WHERE:
            return where(a, slopes[1], db)
        case Op.ABS:
            return where(a > 0, da, where(a < 0, -da, _ZERO))
        case Op.MIN | Op.MAX:  # a tie shares the gradient, as in torch and JAX
            of_less, of_more = (da, db) if y.op is Op.MIN else (db, da)
            return where(a < b, of_less, where(b < a, of_more, (da + db) * 0.5))
        case Op.EXP2:
            return da * math.log(2) * y
        case Op.LOG2:
            return da * LOG2E / a
        case Op.SQRT:
            return da * 0.5 / y
        case Op.TANH:
            return da * (1 - y * y)
        case Op.ERF:
            return da * (2 / math.sqrt(math.pi)) * apply(Op.EXP2, a * a * -LOG2E)
        case Op.SIN:
            return da * apply(Op.COS, a)
        case Op.COS:
            return -da * apply(Op.SIN, a)
        case Op.REDUCE if y.attr is Op.ADD:
            return reduction(Op.ADD, da, b)
        case Op.REDUCE:  # ties share the gradient
            ties = reduction(Op.ADD, cast(equal(a, y), Type.FLOAT), b)
            return reduction(Op.ADD, where(equal(a, y), da, _ZERO), b) / ties
        case Op.FLOOR:
            return _ZERO
    raise AssertionError(f"{y.op} has no derivative")
