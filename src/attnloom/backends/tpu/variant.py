"""Splits a variant into what XLA computes for each token, and what the kernel computes for each pair.

Mosaic has neither gathers nor 64-bit integers. So every part of an expression that depends on one side is worked out
before the kernel, and reaches it as 32 bits for each token.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from attnloom.expr.loops import unrolled
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import (
    COMPARISONS,
    Axes,
    Node,
    Op,
    Type,
    apply,
    cast,
    equal,
    invariants,
    is_pairwise,
    make,
    narrow,
    rewrite,
    side,
    substitute,
    walk,
    where,
)

_NOT_LOWERED = (Op.ERF,)
_MOST_UNROLLED = 256


def stand_in(node: Node) -> Node:
    """A leaf with the node's type, range and side: its least value on a single token."""
    return make(Op.LOW, node.type, (), node)


@dataclass(frozen=True, slots=True)
class TileVariant:
    pairs: Lowered  # in terms of the score, numbers and the stand-ins of `tokens`
    tokens: tuple[tuple[Node, ...], tuple[Node, ...]]  # the values of each query, and of each key

    def obstacle(self) -> str | None:
        for node in walk(self.pairs.mask, self.pairs.score, self.pairs.keep):
            if node.op is Op.REDUCE:
                return "a function loops over an array for each pair"
            if node.op is Op.LOAD:
                return "a function reads an array at an index that depends on both the query and the key"
            if node.working_bits > 32:
                return "a function needs 64-bit integers for each pair, which a TPU does not have"
            if node.type is Type.DOUBLE:
                return "a function needs float64 for each pair, which a TPU does not have"
            if node.op in _NOT_LOWERED:
                return f"a function takes {node.op.value} for each pair, which Mosaic does not lower"
        return None


@functools.lru_cache(maxsize=256)
def tile_variant(variant: Lowered) -> TileVariant:
    roots = [rewrite(unrolled(root, _is_short), _narrowed) for root in (variant.mask, variant.score, variant.keep)]
    outside = [node for node in invariants(*roots) if node.op not in (Op.CONST, Op.SCALAR)]
    replacements = {node: stand_in(node) for node in outside}
    of_keys = tuple(node for node in outside if side(node) is Axes.KV)
    of_queries = tuple(node for node in outside if side(node) is not Axes.KV)
    return TileVariant(Lowered(*(substitute(root, replacements) for root in roots)), (of_queries, of_keys))


def _is_short(loop: Node) -> bool:
    return is_pairwise(loop) and loop.args[1].high < _MOST_UNROLLED


def _narrowed(node: Node) -> Node:
    """The wide operations that ordinary variants meet, as with int64 ids or an array of offsets, on halves."""
    if is_pairwise(node) and node.op is Op.CAST and (node.type, node.args[0].type) == (Type.FLOAT, Type.DOUBLE):
        return _as_single(node.args[0]) or node
    if not is_pairwise(node) or node.working_bits == 32:
        return node
    if node.op in COMPARISONS and not any(map(is_pairwise, node.args)):
        (a_high, a_low), (b_high, b_low) = ((x >> 32, (x & 0xFFFFFFFF) - 2**31) for x in node.args)
        of_low = equal(a_high, b_high) & apply(node.op, a_low, b_low)
        return of_low if node.op is Op.EQ else (a_high < b_high) | of_low
    if node.op is Op.CAST and node.type is Type.FLOAT:
        return _as_float(node.args[0]) or node
    return node


def _as_single(node: Node) -> Node | None:
    """A DOUBLE as a float. The terms of a sum are each three floats, so that they cancel before anything is lost."""
    if not is_pairwise(node) or (node.op is Op.CAST and node.args[0].bits == 32):
        return cast(node, Type.FLOAT)
    if node.op in (Op.ABS, Op.NEG, Op.MUL, Op.DIV):
        args = [x for x in map(_as_single, node.args) if x is not None]
        return apply(node.op, *args) if len(args) == len(node.args) else None
    if node.op not in (Op.ADD, Op.SUB) or any(map(is_pairwise, node.args)):
        return None
    return functools.reduce(
        Node.__add__, (apply(node.op, *parts) for parts in zip(*map(_thirds, node.args), strict=True))
    )


def _thirds(rest: Node) -> Iterator[Node]:
    for _ in range(3):
        yield (part := narrow(cast(rest, Type.FLOAT), "float32"))  # XLA would drop a bare pair of casts
        rest = where(abs(part) < math.inf, rest - cast(part, Type.DOUBLE), 0)


def _as_float(node: Node) -> Node | None:
    """A wide integer as a float. Both parts of a sum are exact in float32, so the result is rounded once."""
    if node.wraps:
        return None
    if node.op in (Op.ABS, Op.NEG):
        inner = _as_float(node.args[0])
        return inner and apply(node.op, inner)
    if node.op not in (Op.ADD, Op.SUB) or any(is_pairwise(x) or max(-x.low, x.high) >= 2**45 for x in node.args):
        return None
    high, low = (apply(node.op, *parts) for parts in zip(*((x >> 22, x & 2**22 - 1) for x in node.args), strict=True))
    return cast(high, Type.FLOAT) * 2.0**22 + cast(low, Type.FLOAT)
