"""The recipe for classing tiles. It is made of expressions, and each back end runs it where its data lives.

1. Fill the span tables, if any: one pass over the keys.
2. Find each summary on each tile: one pass over the queries and one over the keys. `LOW` and `HIGH` of the bare
   `Q_INDEX` and `KV_INDEX` are not listed: they are the tile's first and last token, short of the length.
3. A pair of tiles is empty unless `sometimes`, and full if `always`. Both are proofs. The summaries of adjacent tiles
   combine by min and max, and the same two expressions then class the larger tile: go from coarse to fine.
4. If `scans`, the bounds may be loose, and testing an undecided tile pair by pair is worth its cost. It is not
   where `is_settled`, which holds at the edges of documents.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from dataclasses import dataclass

from attnloom.expr.bounds import Bounds, Reaches, extremes
from attnloom.expr.nodes import (
    BATCH,
    FALSE,
    HEAD,
    KV_INDEX,
    Q_INDEX,
    SMALL,
    TRUE,
    Array,
    Axes,
    Node,
    Op,
    Type,
    apply,
    const,
    make,
    minimum,
    side,
    size,
    substitute,
    walk,
)

# Ids that share a bucket get the span of both, so each id takes the intersection of its spans in several tables. With
# hashes for ids and 24 tokens to each, one in 25 collides in one table, and one in 15,000 in three.
_TABLES = 3
_ENDS = (Op.LOW, Op.HIGH)
_SCATTERING = (Op.LOAD, Op.MOD)  # after these, a tile's values may be few and far between its extremes


class TileClass(enum.IntEnum):
    EMPTY = 0
    PARTIAL = 1
    FULL = 2


@dataclass(frozen=True, slots=True)
class Span:
    """A table of the first and last key that holds each id, which keeps `id[q] == id[kv]` tight for ids in any order.

    It is one more array for the expressions to read, int32 and all zeros at first. Each key raises the entry at
    `(*index, column)` to at least `values[column]`. Ids that share a bucket only get a wider span.
    """

    slot: int
    axes: Axes  # whether there is a table per batch entry, and per head
    index: tuple[Node, Node, Node]
    values: tuple[Node, Node] = (SMALL - KV_INDEX, KV_INDEX + 1)

    def shape(self, batch: int, heads: int, kv_len: int) -> tuple[int, int, int, int]:
        buckets = 1 << (kv_len + 1).bit_length()
        return batch if Axes.BATCH in self.axes else 1, heads if Axes.HEAD in self.axes else 1, buckets, 2


@dataclass(frozen=True, slots=True)
class Plan:
    mask: Node
    spans: tuple[Span, ...]
    q_summaries: tuple[Node, ...]  # LOW and HIGH nodes
    kv_summaries: tuple[Node, ...]
    sometimes: Node
    always: Node
    scans: bool
    is_settled: Node

    def copies(self, batch: int, heads: int) -> tuple[int, int]:
        """How many batch entries and heads have a schedule of their own."""
        return batch if Axes.BATCH in self.mask.axes else 1, heads if Axes.HEAD in self.mask.axes else 1


def _bucket(value: Node, slot: int, table: int) -> Node:
    """In the first table, ids that differ in their low bits alone never collide."""
    last = size(slot, 2) - 1
    mixed = value ^ 0x3C6EF372 * table if table else value & ~last
    hashed = apply(Op.SCRAMBLE, apply(Op.SCRAMBLE, mixed >> 32) ^ mixed)
    return (hashed if table else hashed ^ value) & last


def _extremes_meet(query_id: Node, key_id: Node) -> Node:
    """Some token has each extreme, so this proves that a pair of the two tiles has equal ids."""
    pairs = itertools.product(extremes(query_id), extremes(key_id))
    return functools.reduce(operator.or_, (apply(Op.EQ, *pair) for pair in pairs))


@functools.lru_cache(maxsize=1024)
def plan(mask: Node, array_count: int, reaches: Reaches = (), classed: tuple[Node, Node] | None = None) -> Plan:
    """The plan for a lowered mask. Span tables take the slots after the call's `array_count` arrays.

    `classed` is a condition of the mask, and a read of the `TileClass` that it has on a pair's tile.
    """
    spans: dict[tuple[Node, int], Span] = {}
    equalities: list[tuple[Node, ...]] = []  # the two ids, and the ends of the query's span

    def may_equal(query_id: Node, key_id: Node) -> Node:
        outer = [leaf if leaf.axes in key_id.axes else const(0) for leaf in (BATCH, HEAD)]
        ends = []
        for table in range(_TABLES):
            slot = spans[key_id, table].slot if (key_id, table) in spans else array_count + len(spans)
            spans[key_id, table] = Span(slot, key_id.axes, (outer[0], outer[1], _bucket(key_id, slot, table)))
            at = *outer, _bucket(query_id, slot, table)
            ends.append([make(Op.LOAD, Type.INT, (*at, const(column)), Array(slot, "int32")) for column in (0, 1)])
        from_end, stop = (extremes(functools.reduce(minimum, column)) for column in zip(*ends, strict=True))
        equalities.append((query_id, key_id, from_end.high.attr, stop.high.attr))
        keys = extremes(KV_INDEX)
        return (SMALL - keys.high <= from_end.high) & (keys.low < stop.high)

    # On a tile where that condition is partial, it takes the values of both cases.
    cases = (
        [substitute(mask, {classed[0]: classed[1] > int(least)}) for least in (TileClass.EMPTY, TileClass.PARTIAL)]
        if classed
        else [mask] * 2
    )
    both, either = cases[0] & cases[1], cases[0] | cases[1]
    bounds = Bounds(both | either, may_equal, reaches)
    always, sometimes = bounds[both].low, bounds[either].high
    leaves = [node for node in walk(sometimes, always) if node.op in _ENDS]
    summaries = [node for node in leaves if node.attr not in (Q_INDEX, KV_INDEX)]
    integers = {x.attr for x in summaries if x.attr.high - x.attr.low > 1}  # a flag has nothing between its extremes
    scattered = {x for x in integers if any(node.op in _SCATTERING for node in walk(x))}
    meet = functools.reduce(operator.and_, (_extremes_meet(*nodes[:2]) for nodes in equalities), TRUE)
    is_only_ids = not bounds.unknown and not scattered.difference(*equalities)
    is_summarised = all(node in summaries for node in walk(meet) if node.op in _ENDS)
    return Plan(
        mask=mask,
        spans=tuple(spans.values()),
        q_summaries=tuple(node for node in summaries if side(node) is Axes.Q),
        kv_summaries=tuple(node for node in summaries if side(node) is Axes.KV),
        sometimes=sometimes,
        always=always,
        scans=bool(bounds.unknown or scattered),
        is_settled=meet if is_only_ids and is_summarised else FALSE,
    )
