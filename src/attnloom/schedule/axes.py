"""Finds the grid that a mask lays its tokens on, from the divisors of its `//` and `%`.

The tokens start as one axis. A remainder cuts an axis in two, `axis = outer * divisor + inner`, so they form a tree.
The integers that a mask derives from an index are then mostly sums of coordinates, with no division left in them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from attnloom.expr.nodes import KV_INDEX, Q_INDEX, SMALL, Axes, Node, Op, Type, walk
from attnloom.schedule.known import Known

LEAVES = {Axes.Q: Q_INDEX, Axes.KV: KV_INDEX}


class Axis(NamedTuple):
    stride: int  # in tokens
    extent: int  # 0 for an outermost axis, whose coordinate may be any integer


TOKENS = Axis(1, 0)


class Sum(NamedTuple):
    """`sum(factor * coordinate) + rest`, for a token of one side."""

    factors: dict[Axis, int]
    rest: int

    def times(self, number: int) -> Sum:
        return Sum({axis: factor * number for axis, factor in self.factors.items() if number}, self.rest * number)

    def plus(self, other: Sum) -> Sum:
        factors = {
            axis: self.factors.get(axis, 0) + other.factors.get(axis, 0) for axis in self.factors | other.factors
        }
        return Sum({axis: factor for axis, factor in factors.items() if factor}, self.rest + other.rest)


def divisions(mask: Node) -> list[Node]:
    """The remainders of one side's integers, and the quotients that are multiplied back and subtracted."""
    found = []
    for node in walk(mask):
        if node.axes in LEAVES and node.type is Type.INT and not node.steps:
            if node.op in (Op.MOD, Op.AND):
                found.append(node)
            elif node.op is Op.SUB:
                products = (part for part in walk(node.args[1]) if part.op is Op.MUL)
                found += [arg for product in products for arg in product.args if arg.op is Op.FLOORDIV]
    return [node for node in found if not any(part.op is Op.LOAD for part in walk(node))]


class Tree:
    """The axes of a mask. A token's coordinate on `TOKENS` is its index plus the `shift` of its side."""

    def __init__(self, mask: Node, known: Known) -> None:
        self._known, self._cuts = known, dict[Axis, int]()
        self._sums: dict[Node, Sum | None] = {}
        self.shift = {Axes.Q: 0, Axes.KV: 0}
        wanted = divisions(mask)
        for node in reversed(list(walk(*wanted))):  # the first division of each index says where its grid begins
            if node.op in (Op.FLOORDIV, Op.MOD, Op.AND, Op.SHR) and node.axes in LEAVES:
                factors, rest = known.terms(node.args[0])
                if factors == {LEAVES[node.axes]: 1} and abs(rest) <= SMALL:
                    self.shift[node.axes] = rest
        self._may_cut = True
        for node in wanted:
            self.sum_of(node)
        self._may_cut = False

    def parts(self, axis: Axis) -> tuple[Axis, Axis] | None:
        """The outer and inner halves of an axis that is cut. The last run of the inner one may be short."""
        if axis not in self._cuts:
            return None
        period = self._cuts[axis]
        return Axis(axis.stride * period, -(-axis.extent // period)), Axis(axis.stride, period)

    def below(self, axis: Axis = TOKENS) -> Iterator[Axis]:
        """The axis and all that it is cut into, from outer to inner."""
        yield axis
        for part in self.parts(axis) or ():
            yield from self.below(part)

    @property
    def leaves(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.below() if axis not in self._cuts)

    def sum_of(self, root: Node) -> Sum | None:
        """None unless the node is an integer of one side that is a sum of its coordinates."""
        for node in () if root in self._sums else walk(root):
            if node not in self._sums:
                found = self._derived(node) if node.type is Type.INT and not node.wraps else None
                self._sums[node] = found and self._merged(found)
        return self._sums[root]

    def _derived(self, node: Node) -> Sum | None:
        if node.axes is Axes.NONE:
            return None if (value := self._known.value(node)) is None else Sum({}, value)
        if node.axes not in LEAVES:
            return None
        if node is LEAVES[node.axes]:
            return Sum({TOKENS: 1}, -self.shift[node.axes])
        args = [found for arg in node.args if (found := self._sums[arg]) is not None]
        if not args or len(args) < len(node.args):
            return None
        a, b = args[0], args[-1]
        match node.op:
            case Op.ADD | Op.SUB:
                return a.plus(b.times(1 if node.op is Op.ADD else -1))
            case Op.NEG:
                return a.times(-1)
            case Op.MUL if not (a.factors and b.factors):
                return b.times(a.rest) if b.factors else a.times(b.rest)
            case Op.FLOORDIV | Op.MOD if not b.factors and b.rest > 0:
                return self._divided(a, b.rest)[node.op is Op.MOD]
            case Op.SHR if not b.factors:
                return self._divided(a, 1 << b.rest)[0]
            case Op.AND if not b.factors and b.rest > 0 and not b.rest & b.rest + 1:
                return self._divided(a, b.rest + 1)[1]
        return None

    def _divided(self, total: Sum, divisor: int) -> tuple[Sum, Sum] | tuple[None, None]:
        """The quotient and the remainder."""
        while True:
            whole = {axis: factor // divisor for axis, factor in total.factors.items() if factor % divisor == 0}
            left = {axis: factor for axis, factor in total.factors.items() if axis not in whole}
            reaches = [factor * (axis.extent - 1) for axis, factor in left.items()]
            low, high = (total.rest + sum(end(reach, 0) for reach in reaches) for end in (min, max))
            if all(axis.extent for axis in left) and low // divisor == high // divisor:
                return Sum(whole, low // divisor), Sum(left, total.rest - low // divisor * divisor)
            axis = max(left, key=lambda axis: (not axis.extent, abs(left[axis]) * axis.extent))
            if axis not in self._cuts:
                period, misfit = divmod(divisor, abs(left[axis]))
                if not self._may_cut or misfit or 0 < axis.extent <= period or axis.stride * period > SMALL:
                    return None, None
                self._cuts[axis] = period
            total = self._opened(total, axis)

    def _opened(self, total: Sum, axis: Axis) -> Sum:
        """The same sum, with the parts of that axis in its place."""
        factor, (outer, inner) = total.factors[axis], self.parts(axis) or (axis, axis)
        return total.plus(Sum({axis: -factor, outer: factor * inner.extent, inner: factor}, 0))

    def _merged(self, total: Sum) -> Sum:
        """With no axis beside a part of itself, so that `index - index // width * width` is one coordinate."""
        for axis in total.factors:
            if sum(part in total.factors for part in self.below(axis)) > 1:
                return self._merged(self._opened(total, axis))
        return total
