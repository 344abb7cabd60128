"""Finds the tiles on which a score treats every pair alike, such as those past the reach of a relative bias.

There the kernels evaluate what depends on the indices once, instead of gathering from a table for each pair.
"""

from __future__ import annotations

import functools
import operator

from attnloom.expr.bounds import Bounds, extremes
from attnloom.expr.nodes import (
    FALSE,
    KV_INDEX,
    Q_INDEX,
    TRUE,
    Axes,
    Node,
    Op,
    Type,
    equal,
    side,
    substitute,
    walk,
)

# What can make an integer that varies with the indices stand still. A read's own clamp, `CLIP`, seldom does.
_LEVELLING = frozenset({Op.MIN, Op.MAX, Op.FLOORDIV, Op.SHR})


@functools.lru_cache(maxsize=256)
def uniform_tiles(score: Node, tile_q: int, tile_kv: int) -> Node | None:
    """A proof that a tile is uniform, in terms of its first query and key; None if it is not worth asking."""
    if not any(node.op is Op.LOAD and Axes.Q | Axes.KV in node.axes for node in walk(score)):
        return None
    ends: dict[Node, Node] = {}
    for index, size in (Q_INDEX, tile_q), (KV_INDEX, tile_kv):
        ends |= dict(zip(extremes(index), (index, index + (size - 1)), strict=True))
    uniform: dict[Node, Node] = {}
    for node in walk(score):
        if node in (Q_INDEX, KV_INDEX):
            uniform[node] = FALSE
            continue
        uniform[node] = functools.reduce(operator.and_, (uniform[arg] for arg in node.args), TRUE)
        if node.op in _LEVELLING and node.type is Type.INT and side(node) is not Axes.NONE and not node.steps:
            is_level = substitute(equal(*Bounds(node)[node]), ends)
            if not any(part.op in (Op.LOW, Op.HIGH) for part in walk(is_level)):
                uniform[node] |= is_level
    return None if uniform[score] is FALSE else uniform[score]
