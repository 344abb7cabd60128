"""What a call's functions say, gathered under one numbering of their operands."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from attnloom.expr.nodes import (
    BATCH,
    HEAD,
    INT32,
    KV_INDEX,
    KV_POSITION,
    Q_INDEX,
    Q_POSITION,
    SCORE,
    TRUE,
    Node,
    Op,
    Scalar,
    Type,
    apply,
    make,
    rewrite,
    substitute,
)

# A front end adds its symbolic numbers.
NUMBER_TYPES: dict[type, Type] = {int: Type.INT, float: Type.FLOAT}


@functools.lru_cache(maxsize=1024)
def scalar_node(slot: int, type: Type) -> Node:
    return make(Op.SCALAR, type, (), Scalar(slot))


class Traced(NamedTuple):
    """An expression with the numbers and arrays that fill its slots."""

    root: Node
    scalars: tuple[Any, ...] = ()
    arrays: tuple[Any, ...] = ()


ALL_VISIBLE, UNCHANGED = Traced(TRUE), Traced(SCORE)


class Variant(NamedTuple):
    """The structure of one call, as its author wrote it. The slots of all parts index one pair of operand lists."""

    mask: Node
    score: Node
    keep: Node  # dropout's choice of the weights that stay
    q_offset: Node  # of BATCH at most
    kv_offset: Node

    def placed(self) -> Variant:
        """The same variant in terms of indices alone, free of the marks that tie an array to the call's shape.

        To run it on a part of the arrays, substitute each index leaf by its global value.
        """
        positions = {Q_POSITION: Q_INDEX + self.q_offset, KV_POSITION: KV_INDEX + self.kv_offset}
        roots = (substitute(root, positions) for root in self)
        return Variant(*(rewrite(root, lambda node: node.args[0] if node.op is Op.FIT else node) for root in roots))


@functools.lru_cache(maxsize=1024)
def renumber(root: Node, scalars: int, arrays: int) -> Node:
    """Make room for that many operands before the expression's own."""

    def shift(node: Node) -> Node:
        if node.op is Op.SIZE:
            return make(node.op, node.type, (), (node.attr[0] + arrays, node.attr[1]))
        if node.op in (Op.SCALAR, Op.READ):
            slot = node.attr.slot + (scalars if node.op is Op.SCALAR else arrays)
            return make(node.op, node.type, node.args, node.attr._replace(slot=slot))
        return node

    return rewrite(root, shift)


@functools.lru_cache(maxsize=1024)
def _joined(op: Op, first: Node, second: Node, scalars: int, arrays: int) -> Node:
    second = renumber(second, scalars, arrays)
    return substitute(second, {SCORE: first}) if op is Op.SCORE else apply(op, first, second)


def join(op: Op, first: Traced, second: Traced) -> Traced:
    """`op` on two expressions. With `Op.SCORE`, the second takes the first as its score."""
    root = _joined(op, first.root, second.root, len(first.scalars), len(first.arrays))
    return Traced(root, first.scalars + second.scalars, first.arrays + second.arrays)


def gather(*parts: Traced) -> tuple[Variant, tuple[Any, ...], tuple[Any, ...]]:
    """The variant with these parts, in the order of its fields, and its scalars and arrays."""
    places: list[tuple[Node, int, int]] = []
    scalars: tuple[Any, ...] = ()
    arrays: tuple[Any, ...] = ()
    for root, own_scalars, own_arrays in parts:
        places.append((root, len(scalars), len(arrays)))
        scalars += own_scalars
        arrays += own_arrays
    return _renumbered(*places), scalars, arrays


@functools.lru_cache(maxsize=1024)
def _renumbered(*places: tuple[Node, int, int]) -> Variant:
    return Variant._make(renumber(*place) for place in places)


KEEP_BITS = 24


@functools.lru_cache(maxsize=1024)
def keep_rule(seed: Node, threshold: Node) -> Node:
    """Dropout as an expression, so that every back end and every shard draws the same weights.

    Each query and each key is hashed with the seed to an odd 32-bit number, and a pair's draw is the low half of their
    product: one instruction. Multiplying by an odd number permutes the odd numbers, so the draws of a row, or of a
    column, are as independent as the hashes. Two rows correlate only if the ratio of their hashes is a fraction of
    small integers, which is about as rare as equal hashes. `threshold` is the rate times 2**KEEP_BITS, and below it.

    A stored call holds this expression, so it keeps its draws when the rule changes.
    """

    def scramble(node: Node) -> Node:
        return apply(Op.SCRAMBLE, node)

    stream = scramble(scramble(seed ^ 0x243F6A88) ^ (seed >> 32))
    query = scramble(scramble(scramble(stream ^ BATCH) ^ HEAD) ^ Q_POSITION)
    key = scramble(scramble(stream ^ 0x13198A2E) ^ KV_POSITION)
    least = apply(Op.MULTIPLY_ADD, threshold, 1 << 32 - KEEP_BITS, INT32[0])
    return least <= apply(Op.MULTIPLY_ADD, query | 1, key | 1, 0)
