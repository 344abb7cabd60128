"""Rewrites that move integer work from each pair to each token."""

from __future__ import annotations

from typing import NamedTuple

from attnloom.expr.nodes import (
    COMPARISONS,
    Axes,
    Node,
    Op,
    Type,
    apply,
    cast,
    const,
    is_pairwise,
    rewrite,
    side,
    walk,
    where,
)


def separate(root: Node, bare: Axes = Axes.KV) -> Node:
    """Split sums across the two sides: `q - kv < w` becomes `q - w < kv`, one comparison a pair.

    What varies with neither side joins the side that is not `bare`. Division and remainder of such a sum become one
    division per token and a carry, so a divisor need not be compiled in.
    """

    def compare(op: Op, a: Node, b: Node) -> Node | None:
        if (terms := _split(a - b, bare)) is None:
            return None
        if terms.bare_added is _ZERO:
            left, right = terms.rest_added - terms.rest_taken, terms.bare_taken
        else:
            left, right = terms.bare_added - terms.bare_taken, terms.rest_taken - terms.rest_added
        # Equality survives wrapping; order does not.
        return apply(op, left, right) if op is Op.EQ or not ((a - b).wraps or left.wraps or right.wraps) else None

    def rule(node: Node) -> Node:
        if not is_pairwise(node) or len(node.args) != 2 or node.args[0].type is not Type.INT:
            return node
        a, b = node.args
        if node.op in (Op.LT, Op.LE) and a.op is Op.ABS and not a.wraps and not is_pairwise(b):
            above, below = compare(node.op, a.args[0], b), compare(node.op, -a.args[0], b)
            return above & below if above and below else node
        if node.op in COMPARISONS:
            return compare(node.op, a, b) or node
        if node.op in (Op.FLOORDIV, Op.MOD) and a.op is Op.ABS and not a.wraps and _split(a.args[0], bare):
            of_positive, of_negative = (rule(apply(node.op, x, b)) for x in (a.args[0], -a.args[0]))
            return where(rule(a.args[0] >= 0), of_positive, of_negative) if side(b) is Axes.NONE else node
        if node.op in (Op.FLOORDIV, Op.MOD) and side(b) is Axes.NONE and (terms := _split(a, bare)):
            x, y = terms.rest_added - terms.rest_taken, terms.bare_taken - terms.bare_added  # a = x - y
            if not (a.wraps or x.wraps or y.wraps):
                gap = x % b - y % b
                borrows = (gap < 0) & (b > 0) | (gap > 0) & (b < 0)
                return where(borrows, gap + b, gap) if node.op is Op.MOD else x // b - y // b - cast(borrows, Type.INT)
        return node

    return rewrite(root, rule)


_ZERO = const(0)
_MAX_TERMS = 64  # a sum that shares its parts has exponentially many terms


class _Terms(NamedTuple):
    bare_added: Node
    bare_taken: Node
    rest_added: Node
    rest_taken: Node


def _split(total: Node, bare: Axes) -> _Terms | None:
    """The terms of a sum, added up by side and by sign; None if one of them has both sides."""
    sums = [_ZERO] * 4
    stack = [(total, False)]
    for _ in range(_MAX_TERMS):
        if not stack:
            return _Terms(*sums)
        node, is_taken = stack.pop()
        opens = is_pairwise(node) or (side(node) is bare and not node.wraps)
        if opens and node.op in (Op.ADD, Op.SUB):
            stack += [(node.args[1], is_taken != (node.op is Op.SUB)), (node.args[0], is_taken)]
        elif opens and node.op is Op.NEG:
            stack.append((node.args[0], not is_taken))
        elif is_pairwise(node):
            return None
        else:
            sums[2 * (side(node) is not bare) + is_taken] += node
    return None


def conjuncts(root: Node) -> list[Node]:
    """The conditions that must all hold for a boolean node to hold."""
    wanted = {root}
    found = []
    for node in reversed(list(walk(root))):
        if node in wanted:
            if node.op is Op.AND:
                wanted.update(node.args)
            else:
                found.append(node)
    return found[::-1]
