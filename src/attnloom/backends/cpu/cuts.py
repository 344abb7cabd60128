"""Where the tiles of an invariant call begin.

A row's rounding depends on how its keys fall into tiles and segments. So that it does not depend on the row's place in
a pack, or on padding to the left, the count starts again at each document, and again at its first visible key.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnloom.backends.cpu.emitter import Emitter, kind_of
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.signature import SEGMENT, TILE
from attnloom.backends.cpu.vector import BOOL, Value, Variable, constant, loop, when, where
from attnloom.expr.nodes import KV_INDEX, TRUE, Axes, Node, Op, Type, side, walk


class Cuts(NamedTuple):
    ids: tuple[Node, ...]  # of a key. A query sees only keys with its own
    is_shown: Node  # of a key. No query sees the others


@functools.lru_cache(maxsize=256)
def cuts_of(mask: Node) -> Cuts | None:
    ids, is_shown = [], TRUE
    for node in _implied(mask):
        if side(node) is Axes.KV and Axes.HEAD not in node.axes:
            is_length = node.op in (Op.LT, Op.LE) and node.args[0] is KV_INDEX  # which hides nothing before a key
            is_shown = is_shown if is_length else is_shown & node
        elif node.op is Op.EQ and node.args[0].type is Type.INT and {*map(side, node.args)} == {Axes.Q, Axes.KV}:
            (key_id,) = (arg for arg in node.args if side(arg) is Axes.KV)
            if Axes.HEAD not in key_id.axes and any(x.op is Op.LOAD and Axes.KV in x.axes for x in walk(key_id)):
                ids.append(key_id)
    return Cuts(tuple(ids), is_shown) if ids or is_shown is not TRUE else None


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


def write_cuts(cuts: Cuts, emitter: Emitter, kv_len: Value, starts: Pointer, segments: Pointer) -> Value:
    """Store each tile's first key and its segment, then `kv_len` as one more start. Returns the number of tiles."""
    tiles, segment, age, has_begun = Variable(0), Variable(0), Variable(-1), Variable(constant(0, BOOL))
    last_ids = [Variable(constant(0, kind_of(node))) for node in cuts.ids]
    with loop(0, kv_len) as key:
        inner, is_new = emitter.given({KV_INDEX: key}), constant(0, BOOL)
        for node, last in zip(cuts.ids, last_ids, strict=True):
            is_new |= inner(node).differs(last.value)
            last.value = inner(node)
        had_begun, is_shown = has_begun.value & ~is_new, inner(cuts.is_shown)
        age.value, has_begun.value = where(is_new | is_shown & ~had_begun, 0, age.value + 1), had_begun | is_shown
        with when((age.value & TILE - 1).equals(0)):
            segment.value = where((age.value & SEGMENT * TILE - 1).equals(0), key, segment.value)
            starts.store(tiles.value, key)
            segments.store(tiles.value, segment.value)
            tiles.value += 1
    starts.store(tiles.value, kv_len)
    return tiles.value
