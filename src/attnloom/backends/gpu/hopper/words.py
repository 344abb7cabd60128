"""Masks that are made of intervals, rewritten to give the visibility of 32 pairs at once.

Of one row of a tile, a thread holds the columns `first + 8 * (i // 2) + i % 2`. Bit `i` of its word says whether that
pair is visible. The columns below a bound are a word's low bits, so a comparison takes a few instructions a row.
"""

from __future__ import annotations

import functools

from attnloom.expr.nodes import SMALL, Node, Op, Type, apply, const, maximum, minimum, side, walk, where
from attnloom.expr.simplify import separate

_ZERO, _ALL = const(0), const(-1)
_SPAN = 128  # the columns that a word's 32 bits are spread over


@functools.cache
def as_word(mask: Node, column: Node) -> Node | None:
    """The word, with the index leaf `column` standing for `first`; None if the mask has to be tested pair by pair."""
    root = separate(mask, side(column))
    words: dict[Node, Node | None] = {}
    for node in walk(root):
        if node.type is not Type.BOOL:
            continue
        if column.axes not in node.axes:
            words[node] = where(node, _ALL, _ZERO)
        elif node.op in (Op.AND, Op.OR, Op.XOR, Op.NOT):
            args = [word for arg in node.args if (word := words[arg]) is not None]
            words[node] = apply(node.op, *args) if len(args) == len(node.args) else None
        elif node.op in (Op.LT, Op.LE, Op.EQ) and node.args[0].type is Type.INT:
            words[node] = _compared(node, column)
        else:
            words[node] = None
    return words[root]


def _compared(node: Node, column: Node) -> Node | None:
    is_left = column.axes in node.args[0].axes
    moving, bound = node.args if is_left else node.args[::-1]
    if bound.bits > moving.bits:  # no comparison changes, and the sums below stay narrow
        bound = minimum(maximum(bound, moving.low - 1), moving.high + 1)
    while moving is not column:  # move the terms beside the column over to the bound
        if moving.op not in (Op.ADD, Op.SUB) or moving.wraps:
            return None
        inner, term = moving.args
        if moving.op is Op.ADD and column.axes in term.axes:
            inner, term = term, inner
        moving, bound = inner, bound - term if moving.op is Op.ADD else bound + term
        if bound.wraps:
            return None
    if column.axes in bound.axes:
        return None
    bound = minimum(maximum(bound, -1), 2 * SMALL) if bound.bits > 32 or (bound - column + 1).bits > 32 else bound
    below, up_to = _low_bits(bound - column), _low_bits(bound - column + 1)
    if node.op is Op.EQ:
        return up_to ^ below
    if is_left:
        return below if node.op is Op.LT else up_to
    return ~up_to if node.op is Op.LT else ~below


def _low_bits(distance: Node) -> Node:
    """The bits of the columns that are less than `distance` past the first."""
    distance = minimum(maximum(distance, 0), _SPAN)
    return apply(Op.SHL, const(1), (distance >> 3) * 2 + minimum(distance & 7, 2)) - 1
