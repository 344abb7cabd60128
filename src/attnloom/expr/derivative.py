"""Symbolic derivatives of a score, towards the dot product and towards each array that it reads."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from attnloom.expr.loops import at_step, reduction, step_at
from attnloom.expr.nodes import (
    FALSE,
    LOG2E,
    SCORE,
    TRUE,
    Node,
    Op,
    Type,
    apply,
    cast,
    const,
    equal,
    make,
    walk,
    where,
)


class ReadSlope(NamedTuple):
    """One place where a score reads a float array: each pair adds `slope` times its gradient at `load.args`.

    A read inside loops does so at every value of its `steps`, whose extents are constants.
    """

    load: Node
    slope: Node

    @property
    def steps(self) -> list[Node]:
        return sorted(self.load.steps, key=lambda counter: counter.attr)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(counter.high + 1 for counter in self.steps)


def score_slope(score: Node) -> Node:
    """d score / d SCORE. Like every slope, it may be NaN on a hidden pair: select those away, do not multiply."""
    return derivative(score, SCORE)


@functools.lru_cache(maxsize=1024)
def looped_slopes(score: Node, slots: tuple[int, ...]) -> tuple[ReadSlope, ...]:
    """The reads through which gradients reach the arrays in `slots`."""
    loads = [node for node in walk(score) if node.op is Op.LOAD and node.type.is_float and node.attr.slot in slots]
    found = ((load, derivative(score, load)) for load in loads)
    return tuple(
        ReadSlope(
            functools.reduce(lambda x, own: at_step(x, own, _pinned(own)), load.steps, load), cast(slope, Type.FLOAT)
        )
        for load, slope in found
        if not _is_zero(slope)
    )


@functools.lru_cache(maxsize=256)
def read_slopes(score: Node, slots: tuple[int, ...]) -> tuple[ReadSlope, ...]:
    """`looped_slopes` with a read of its own for each value of the steps."""
    reads = []
    for read in looped_slopes(score, slots):
        for numbers in itertools.product(*(range(counter.high + 1) for counter in read.steps)):
            load, slope = read
            for counter, number in zip(read.steps, numbers, strict=True):
                load, slope = at_step(load, counter, const(number)), at_step(slope, counter, const(number))
            reads.append(ReadSlope(load, slope))
    return tuple(reads)


def score_tangent(score: Node, slots: tuple[int, ...], array_count: int) -> Node:
    """What the tangents of the arrays in `slots` add to a score's. They are the last of the arrays, in that order."""
    total = const(0.0)
    for read in looped_slopes(score, slots):
        load = read.load
        slot = array_count - len(slots) + slots.index(load.attr.slot)
        term = read.slope * make(Op.LOAD, Type.FLOAT, load.args, load.attr._replace(slot=slot))
        total += functools.reduce(functools.partial(reduction, Op.ADD), read.steps, term)
    return total


class _Slope(NamedTuple):
    """Where `flows` does not hold, a branch was not taken, and the slope is 0 whatever `value` is.

    So the flat part of a relu stops the infinite slope of a square root after it, as in reverse mode.
    """

    value: Node
    flows: Node = TRUE

    @property
    def whole(self) -> Node:
        return where(self.flows, self.value, 0.0)


@functools.lru_cache(maxsize=4096)
def derivative(root: Node, towards: Node) -> Node:
    """Forward mode, so that the branch of a `where` that is not taken never contributes, even if it is NaN.

    If `towards` has steps, the derivative is that to its value at just one of each, for which `_pinned` stands.
    """
    # A node has a slope for each set of those steps whose loops lie between it and `towards`.
    slopes: dict[Node, dict[frozenset[Node], _Slope]] = {towards: {frozenset(): _Slope(const(1.0, towards.type))}}
    for node in walk(root):
        if node in slopes or not node.type.is_float or node.op is Op.LOAD:
            continue
        found = slopes[node] = dict[frozenset[Node], _Slope]()
        for pinned in dict.fromkeys(key for arg in node.args for key in slopes.get(arg, ())):
            inner = [slopes.get(arg, {}).get(pinned) or _none(node) for arg in node.args]
            if node.op is Op.REDUCE and (counter := node.args[1]) in towards.steps - pinned:
                parts = (at_step(x, counter, _pinned(counter)) for x in _share(node, inner[0]))
                key, slope = pinned | {counter}, _Slope(*parts)
            else:
                key, slope = pinned, _chain(node, inner)
            if slope.flows is not FALSE:
                found[key] = _sum(found[key], slope) if key in found else slope
    return slopes.get(root, {}).get(towards.steps, _none(root)).whole


def _pinned(counter: Node) -> Node:
    """A step that no loop of the score has."""
    return step_at(counter.args[0], -1 - counter.attr)


def _is_zero(node: Node) -> bool:
    return node.op is Op.CONST and node.attr == 0


def _none(like: Node) -> _Slope:
    return _Slope(const(0.0, like.type), FALSE)


def _sum(a: _Slope, b: _Slope) -> _Slope:
    if FALSE in (a.flows, b.flows):
        return b if a.flows is FALSE else a
    return _Slope(a.value + b.value, a.flows) if a.flows is b.flows else _Slope(a.whole + b.whole, a.flows | b.flows)


def _times(slope: _Slope, factor: Node | float) -> _Slope:
    return slope if slope.flows is FALSE else slope._replace(value=slope.value * factor)


def _negated(slope: _Slope) -> _Slope:
    return slope._replace(value=-slope.value)


def _either(condition: Node, a: _Slope, b: _Slope) -> _Slope:
    if b.flows is FALSE:
        return _Slope(a.value, condition & a.flows)
    if a.flows is FALSE:
        return _Slope(b.value, ~condition & b.flows)
    return _Slope(where(condition, a.value, b.value), where(condition, a.flows, b.flows))


def _share(total: Node, slope: _Slope) -> _Slope:
    """What one step adds to the slope of a reduction. Steps that tie for an extreme share it."""
    if total.attr is Op.ADD:
        return slope
    body, counter = total.args
    is_extreme = equal(body, total)
    return _Slope(slope.value / reduction(Op.ADD, cast(is_extreme, total.type), counter), is_extreme & slope.flows)


def _chain(y: Node, slopes: list[_Slope]) -> _Slope:
    a, b, da, db = y.args[0], y.args[-1], slopes[0], slopes[-1]
    match y.op:
        case Op.ADD:
            return _sum(da, db)
        case Op.SUB:
            return _sum(da, _negated(db))
        case Op.NEG:
            return _negated(da)
        case Op.MUL:
            return _sum(_times(da, b), _times(db, a))
        case Op.DIV:
            top = _sum(da, _negated(_times(db, y)))
            return top._replace(value=top.value / b)
        case Op.WHERE:
            return _either(a, slopes[1], db)
        case Op.ABS:
            return _either(a > 0, da, _either(a < 0, _negated(da), _none(y)))
        case Op.MIN | Op.MAX:  # a tie shares the gradient, as in torch and JAX
            of_less, of_more = (da, db) if y.op is Op.MIN else (db, da)
            return _either(a < b, of_less, _either(b < a, of_more, _times(_sum(da, db), 0.5)))
        case Op.REDUCE:
            share = _share(y, da)
            return _Slope(reduction(Op.ADD, share.whole, b), reduction(Op.OR, share.flows, b))
        case Op.CAST:
            return da._replace(value=cast(da.value, y.type))
        case Op.NARROW | Op.ESTIMATE:
            return da
        case Op.SURROGATE:
            return db
        case Op.EXP2:
            return _times(_times(da, math.log(2)), y)
        case Op.LOG2:
            return da._replace(value=da.value * LOG2E / a)
        case Op.SQRT:
            return da._replace(value=da.value * 0.5 / y)
        case Op.TANH:
            return _times(da, 1 - y * y)
        case Op.ERF:
            return _times(_times(da, 2 / math.sqrt(math.pi)), apply(Op.EXP2, a * a * -LOG2E))
        case Op.SIN:
            return _times(da, apply(Op.COS, a))
        case Op.COS:
            return _times(_negated(da), apply(Op.SIN, a))
        case Op.FLOOR:
            return _none(y)
    raise AssertionError(f"{y.op} has no derivative")
