"""The parts of a mask that cut a row into documents, or hide its padding. An invariant call counts tiles from those."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from attnloom.expr.nodes import KV_INDEX, TRUE, Axes, Node, Op, Type, rewrite, side, walk


class Cuts(NamedTuple):
    q_ids: tuple[Node, ...]
    ids: tuple[Node, ...]  # of a key. A query sees only keys with its own
    is_shown: Node  # of a key. No query sees the others
    holds: Node  # of a pair: its ids are equal, and its key is shown
    rest: Node  # the mask, where that holds


@functools.lru_cache(maxsize=256)
def cuts_of(mask: Node) -> Cuts | None:
    shown, equalities = [], []
    for node in (node for node in _implied(mask) if Axes.HEAD not in node.axes):
        if side(node) is Axes.KV:
            is_length = node.op in (Op.LT, Op.LE) and node.args[0] is KV_INDEX  # which hides nothing before a key
            shown += [] if is_length else [node]
        elif node.op is Op.EQ and node.args[0].type is Type.INT and {*map(side, node.args)} == {Axes.Q, Axes.KV}:
            is_read = any(x.op is Op.LOAD and Axes.KV in x.axes for x in walk(node))
            equalities += [node] if is_read else []
    if not shown and not equalities:
        return None
    q_ids, ids = (tuple(x for node in equalities for x in node.args if side(x) is own) for own in (Axes.Q, Axes.KV))
    is_shown, conditions = functools.reduce(operator.and_, shown, TRUE), {*shown, *equalities}
    holds = functools.reduce(operator.and_, equalities, is_shown)
    return Cuts(q_ids, ids, is_shown, holds, rewrite(mask, lambda node: TRUE if node in conditions else node))


def _implied(mask: Node) -> list[Node]:
    """Conditions that hold for every visible pair."""
    found: dict[Node, list[Node]] = {}
    for node in (node for node in walk(mask) if node.type is Type.BOOL):
        if node.op is Op.AND:
            found[node] = list(dict.fromkeys(found[node.args[0]] + found[node.args[1]]))
        elif node.op is Op.OR:
            found[node] = [node, *(x for x in found[node.args[0]] if x in found[node.args[1]])]
        else:
            found[node] = [node]
    return found[mask]
