"""Interval arithmetic on expressions: from a mask of pairs to two expressions of tiles.

The results are ordinary nodes whose leaves `LOW(x)` and `HIGH(x)` stand for the extremes of a one-sided `x` on a
tile, so each back end evaluates them with the emitter that it already has.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from attnloom.expr.loops import reduction, step
from attnloom.expr.nodes import (
    FALSE,
    TRUE,
    Axes,
    Node,
    Op,
    Type,
    apply,
    cast,
    const,
    equal,
    is_pairwise,
    make,
    maximum,
    minimum,
    narrow,
    rebuild,
    side,
    walk,
    where,
)

Reaches = tuple[tuple[Node, int], ...]


class Interval(NamedTuple):
    """For a condition, `low` says that it always holds and `high` that it may. Unknown floats are NaN."""

    low: Node
    high: Node


def extremes(node: Node) -> Interval:
    """The exact interval of a one-sided integer, which someone must find by visiting the tile's tokens."""
    return Interval(make(Op.LOW, Type.INT, (), node), make(Op.HIGH, Type.INT, (), node))


class Bounds:
    """The intervals of the nodes under a root.

    `may_equal(query_side, key_side)` may add knowledge about an equality whose intervals say little. `reaches` says
    of some integers how many consecutive values they take on a tile at most.
    """

    def __init__(
        self, root: Node, may_equal: Callable[[Node, Node], Node] = lambda query, key: TRUE, reaches: Reaches = ()
    ) -> None:
        self._may_equal, self._reaches = may_equal, dict(reaches)
        self._intervals: dict[Node, Interval] = {}
        self._monotone: set[Node] = set()  # one-sided, and bounded from the tile's first and last index alone
        self.unknown: list[Node] = []  # nodes with no rule, or with one that often gives up
        for node in walk(root):
            self._intervals[node] = self._bound(node)

    def __getitem__(self, node: Node) -> Interval:
        return self._intervals[node]

    def _bound(self, node: Node) -> Interval:
        if side(node) is Axes.NONE:
            return Interval(node, node)
        if node.op in (Op.Q_INDEX, Op.KV_INDEX):
            self._monotone.add(node)
            return extremes(node)
        if is_pairwise(node):
            return self._derived(node) or self._anything(node)
        varying = [arg for arg in node.args if side(arg) is not Axes.NONE]
        if len(varying) == 1 and varying[0] in self._monotone and _keeps_order(node) and (found := self._derived(node)):
            self._monotone.add(node)
            return found
        if node.type.is_float or node.steps:
            return self._derived(node) or self._anything(node)
        low, high = extremes(cast(node, Type.INT))
        return Interval(low > 0, high > 0) if node.type is Type.BOOL else Interval(low, high)

    def _anything(self, node: Node) -> Interval:
        self.unknown.append(node)
        return _whole_range(node)

    def _derived(self, node: Node) -> Interval | None:
        args = [self[arg] for arg in node.args]
        if node.op is Op.LOAD:
            return self._loaded(node, args)
        if node.op is Op.REDUCE:
            is_ordered = node.attr is not Op.ADD or (node.type is Type.INT and not node.wraps)
            return Interval(*(reduction(node.attr, end, node.args[1]) for end in args[0])) if is_ordered else None
        if node.type is Type.BOOL:
            found = _condition(node, args)
            if node.op is Op.EQ and node.args[0].type is Type.INT and not node.steps:
                by_side = {side(arg): arg for arg in node.args}
                if by_side.keys() == {Axes.Q, Axes.KV} and by_side[Axes.KV] not in self._monotone:
                    return Interval(found.low, found.high & self._may_equal(by_side[Axes.Q], by_side[Axes.KV]))
            return found
        number = _number(node, args)
        if number is None:
            return None
        if node.type.is_float:
            return _rounded(node, number)
        return _unless_overflow(node, args, number) if node.wraps else number

    def _loaded(self, node: Node, indices: list[Interval]) -> Interval | None:
        """Where each index takes few values, the entries that a tile reads can all be looked at."""
        varying = {arg: ends for arg, ends in zip(node.args, indices, strict=True) if ends.low is not ends.high}
        if node.type.is_float or len(varying) > 2:
            return None
        if not varying.keys() <= self._reaches.keys():
            self.unknown.append(node)
        choices, steps, is_small = dict[Node, tuple[Node, ...]](), list[Node](), TRUE
        for arg, (low, high) in varying.items():
            reach = self._reaches.get(arg, 2)
            is_small &= high <= low + (reach - 1)
            if reach > 2:
                steps.append(step(const(reach), (node, *steps)))
            choices[arg] = (minimum(low + steps[-1], high),) if reach > 2 else (low, high)[:reach]
        at = itertools.product(*(choices.get(arg, ends[:1]) for arg, ends in zip(node.args, indices, strict=True)))
        found = _hull(rebuild(node, index) for index in at)
        for counter in reversed(steps):
            combiners = (Op.AND, Op.OR) if node.type is Type.BOOL else (Op.MIN, Op.MAX)
            found = Interval(*map(reduction, combiners, found, (counter, counter)))
        return _choose(is_small, found, _whole_range(node))


_ORDERED = {Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.NOT, Op.ABS, Op.MIN, Op.MAX, Op.CLIP, Op.CAST, Op.LT, Op.LE, Op.EQ}


def _keeps_order(node: Node) -> bool:
    """Whether interval arithmetic loses next to nothing on this operation when one argument varies."""
    if node.op in (Op.FLOORDIV, Op.SHR):
        return side(node.args[1]) is Axes.NONE
    return node.op in _ORDERED or (node.type is Type.BOOL and node.op in (Op.AND, Op.OR))


def _whole_range(node: Node) -> Interval:
    if node.type is Type.INT:
        return Interval(const(node.low), const(node.high))
    return Interval(FALSE, TRUE) if node.type is Type.BOOL else Interval(*[const(float("nan"), node.type)] * 2)


def _hull(values: Iterable[Node]) -> Interval:
    values = list(dict.fromkeys(values))
    if values[0].type is Type.BOOL:
        return Interval(functools.reduce(Node.__and__, values), functools.reduce(Node.__or__, values))
    return Interval(functools.reduce(minimum, values), functools.reduce(maximum, values))


def _choose(condition: Node, a: Interval, b: Interval) -> Interval:
    return Interval(where(condition, a.low, b.low), where(condition, a.high, b.high))


def _selected(condition: Interval, a: Interval, b: Interval) -> Interval:
    either = Interval(_hull([a.low, b.low]).low, _hull([a.high, b.high]).high)
    return _choose(condition.low, a, _choose(condition.high, either, b))


def _condition(node: Node, args: list[Interval]) -> Interval:
    a, b = args[0], args[-1]
    match node.op:
        # "May hold" is written as "not surely false", so that a NaN bound leaves the answer open.
        case Op.LT:
            return Interval(a.high < b.low, ~(b.high <= a.low))
        case Op.LE:
            return Interval(a.high <= b.low, ~(b.high < a.low))
        case Op.EQ:
            return Interval(equal(a.low, b.high) & equal(a.high, b.low), ~(a.high < b.low) & ~(b.high < a.low))
        case Op.AND:
            return Interval(a.low & b.low, a.high & b.high)
        case Op.OR:
            return Interval(a.low | b.low, a.high | b.high)
        case Op.NOT:
            return Interval(~a.high, ~a.low)
        case Op.XOR:
            return Interval(a.low & ~b.high | b.low & ~a.high, a.high & ~b.low | b.high & ~a.low)
    return _selected(*args)


def _number(node: Node, args: list[Interval]) -> Interval | None:
    if not args:
        return None
    a, b = args[0], args[-1]
    is_fixed = side(node.args[-1]) is Axes.NONE
    match node.op:
        case Op.ADD | Op.MIN | Op.MAX | Op.CLIP | Op.SQRT | Op.FLOOR:
            return Interval(*(rebuild(node, ends) for ends in zip(*args, strict=True)))
        case Op.NARROW if node.type is Type.INT:
            return _choose(
                (a.low >= node.low) & (a.high <= node.high),
                Interval(*(narrow(x, node.attr) for x in a)),
                _whole_range(node),
            )
        case Op.NARROW:
            return Interval(narrow(a.low, node.attr), narrow(a.high, node.attr))
        case Op.CAST if node.type.is_float or not node.args[0].type.is_float:
            return Interval(cast(a.low, node.type), cast(a.high, node.type))
        case Op.SUB:
            return Interval(a.low - b.high, a.high - b.low)
        case Op.NEG | Op.NOT:
            return Interval(apply(node.op, a.high), apply(node.op, a.low))
        case Op.ABS:
            return _magnitude(a)
        case Op.MUL if node.args[0] is node.args[1]:
            low, high = _magnitude(a)
            return Interval(low * low, high * high)
        case Op.MUL | Op.SHR:
            return _hull(apply(node.op, x, y) for x in a for y in b)
        case Op.FLOORDIV | Op.DIV if is_fixed:
            return _hull(apply(node.op, x, b.low) for x in a)
        case Op.MOD if is_fixed:
            whole = Interval(minimum(b.low + 1, 0), maximum(b.low, 1) - 1)
            whole = Interval(where(b.low < 0, whole.low, 0), whole.high)
            in_one_period = equal(a.low // b.low, a.high // b.low)
            return _choose(in_one_period, Interval(a.low % b.low, a.high % b.low), whole)
        case Op.WHERE:
            return _selected(*args)
    return None


def _magnitude(a: Interval) -> Interval:
    return Interval(maximum(maximum(a.low, -a.high), 0), maximum(-a.low, a.high))


def _unless_overflow(node: Node, args: list[Interval], found: Interval) -> Interval:
    """An operation that may wrap keeps its interval only on tiles where the arguments are too small for that."""
    limit = 2**31 if node.op is Op.MUL else 2**62 - 1
    is_safe = functools.reduce(Node.__and__, ((low >= -limit) & (high <= limit) for low, high in args))
    return _choose(is_safe, found, _whole_range(node))


def _rounded(node: Node, found: Interval) -> Interval:
    """Allow for fused multiply-adds and approximate division, and forget an interval that holds an infinity.

    Arithmetic on an infinity can give NaN inside a tile while the ends stay numbers.
    """
    if node.op not in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT):
        return found
    reach = abs(found.low) + abs(found.high)
    slack = where(reach < float("inf"), reach * 2.0**-20, float("nan"))
    return Interval(found.low - slack, found.high + slack)
