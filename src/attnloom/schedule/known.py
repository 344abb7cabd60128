"""What the host knows of a mask's integers: those made of a call's numbers and its arrays' sizes alone."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnloom.call.problem import Problem, Spec
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Axes, Node, Op, Type, walk

_OPERATIONS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.MIN: min,
    Op.MAX: max,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.WHERE: lambda condition, a, b: a if condition else b,
}
_MAX_TERMS = 64  # a sum that shares its parts has exponentially many


class Quotient(NamedTuple):
    """`(leaf + shift) // divisor`, with a positive divisor."""

    leaf: Node
    shift: int
    divisor: int


class Known(NamedTuple):
    """It only does arithmetic on the numbers and compares them, so they may be symbolic."""

    scalars: Sequence[int | float]
    captures: Sequence[Spec] = ()

    @staticmethod
    def of(problem: Problem) -> Known:
        return Known(problem.scalars, problem.captures)

    def value(self, root: Node) -> int | None:
        if root.axes is not Axes.NONE:
            return None
        values: dict[Node, Any] = {}
        for node in walk(root):
            if node.type not in (Type.INT, Type.BOOL) or node.wraps:
                return None
            if node.op is Op.CONST:
                values[node] = node.attr
            elif node.op is Op.SCALAR:
                values[node] = self.scalars[node.attr.slot]
            elif node.op is Op.SIZE and node.attr[0] < len(self.captures):
                values[node] = self.captures[node.attr[0]].shape[node.attr[1]]
            elif node.op in _OPERATIONS:
                values[node] = _OPERATIONS[node.op](*(values[arg] for arg in node.args))
            else:
                return None
        return values[root]  # type: ignore[no-any-return]

    def terms(self, total: Node) -> tuple[dict[Node, int], int]:
        """A sum as the factor of each of its unknown terms, and what the known ones add up to."""
        factors: dict[Node, int] = {}
        rest, stack = 0, [(total, 1)]
        for _ in range(_MAX_TERMS):
            if not stack:
                return {node: factor for node, factor in factors.items() if factor}, rest
            node, sign = stack.pop()
            if (value := self.value(node)) is not None:
                rest += sign * value
            elif node.op in (Op.ADD, Op.SUB):
                stack += [(node.args[0], sign), (node.args[1], sign if node.op is Op.ADD else -sign)]
            elif node.op is Op.NEG:
                stack.append((node.args[0], -sign))
            else:
                factors[node] = factors.get(node, 0) + sign
        return {total: 1}, 0

    def quotient(self, node: Node) -> Quotient | None:
        """The node as a quotient of `b`, `h` or an index, which may be the leaf itself."""
        factors, shift = self.terms(node)
        if list(factors.values()) != [1]:
            return None
        (term,) = factors
        if term in (BATCH, HEAD, Q_INDEX, KV_INDEX):
            return Quotient(term, shift, 1)
        if term.op is not Op.FLOORDIV or (divisor := self.value(term.args[1])) is None or divisor < 1:
            return None
        inner = self.quotient(term.args[0])
        return inner and Quotient(inner.leaf, inner.shift + shift * divisor * inner.divisor, divisor * inner.divisor)


def as_written(index: Node) -> Node:
    """An index without the wrapping and clamping that lowering gave it."""
    if index.op is not Op.CLIP:
        return index
    inner, length = index.args
    return inner.args[2] if inner.op is Op.WHERE and inner.args[1].args == (inner.args[2], length) else inner
