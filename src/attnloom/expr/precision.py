"""Chooses, for each float function, between its quick form and one that is rounded correctly.

An error in the last place is harmless in a score, but not in `(10.0 ** n).long()` or `log2(distance) < 3`, where it
changes the result by a whole step. So tracing keeps both forms in an ESTIMATE, and what uses the value decides.
"""

from __future__ import annotations

import enum

from attnloom.expr.nodes import COMPARISONS, Axes, Node, Op, Type, cast, is_pairwise, make, rebuild, side, walk


class _Need(enum.IntEnum):
    """Where the precise form is wanted."""

    NOWHERE = 0
    PER_TOKEN = 1  # where it costs little
    EVERYWHERE = 2


def resolved(root: Node) -> Node:
    """The root with no ESTIMATE, and with float64 values that are only rounded read as floats in the first place."""
    order, is_mask = list(walk(root)), root.type is Type.BOOL
    needs, chosen = {root: _Need.NOWHERE}, {}
    for node in reversed(order):
        if (need := needs.get(node)) is None:
            continue
        if node.op is Op.ESTIMATE:
            chosen[node] = node.args[need > is_pairwise(node)]
        elif node.op is Op.SURROGATE and is_mask:
            chosen[node] = node.args[0]
        need = max(need if node.type.is_float else _Need.NOWHERE, _own_need(node, is_mask))
        for arg in (chosen[node],) if node in chosen else node.args:
            needs[arg] = max(need, needs.get(arg, need))
    done: dict[Node, Node] = {}
    for node in order:
        if node in chosen:
            done[node] = done[chosen[node]]
        elif node in needs:
            new = rebuild(node, tuple(done[arg] for arg in node.args))
            done[node] = _rounded(new.args[0]) if new.op is Op.CAST and new.type is Type.FLOAT else new
    return done[root]


def _own_need(node: Node, is_mask: bool) -> _Need:
    if node.op in (Op.FLOOR, Op.BITCAST) or (node.op is Op.CAST and node.type is Type.INT):
        return _Need.EVERYWHERE
    if node.op in COMPARISONS:  # in a score, most choose between branches that meet, as in relu
        return _Need.EVERYWHERE if is_mask else _Need.PER_TOKEN
    return _Need.PER_TOKEN if node.op in (Op.SIN, Op.COS) else _Need.NOWHERE  # a position multiplies the error


def _rounded(node: Node) -> Node:
    """A value as a FLOAT. NumPy's arrays are float64 unless told otherwise, so the usual uses must cost nothing."""
    if node.type is not Type.DOUBLE:
        return cast(node, Type.FLOAT)
    if node.op is Op.READ:
        return make(Op.READ, Type.FLOAT, node.args, node.attr)
    if node.op is Op.NEG:
        return -_rounded(node.args[0])
    if node.op is Op.MUL:  # a slope times a distance: nothing can cancel
        slope, count = node.args if side(node.args[0]) is Axes.NONE else node.args[::-1]
        is_count = count.op is Op.CAST and count.args[0].type is Type.INT
        if is_count and side(slope) is Axes.NONE and is_pairwise(count):
            return _rounded(slope) * _rounded(count)
    return cast(node, Type.FLOAT)
