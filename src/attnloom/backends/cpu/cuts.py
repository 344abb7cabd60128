"""Where the tiles of an invariant call begin.

A row's rounding depends on how its keys fall into tiles and segments. So that it does not depend on the row's place in
a pack, or on padding to the left, the count starts again at each document, and again at its first visible key.
"""

from __future__ import annotations

from attnloom.backends.cpu.emitter import Emitter, kind_of
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.signature import SEGMENT, TILE
from attnloom.backends.cpu.vector import BOOL, Value, Variable, constant, loop, when, where
from attnloom.expr.nodes import KV_INDEX
from attnloom.schedule.cuts import Cuts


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
