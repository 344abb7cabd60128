"""From a variant as written to the expressions that back ends compile."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from attnloom.errors import TraceError
from attnloom.expr.nodes import (
    KV_INDEX,
    KV_POSITION,
    MAX_NODES,
    Q_INDEX,
    Q_POSITION,
    SCORE,
    SMALL,
    TRUE,
    Node,
    Op,
    Scalar,
    make,
    rewrite,
    size,
    walk,
    where,
)
from attnloom.expr.precision import resolved
from attnloom.expr.simplify import separate
from attnloom.expr.variant import Variant


@dataclass(frozen=True, slots=True)
class Lowered:
    """Everything that a kernel needs to know of a variant, and so the variant's share of a compile key.

    A slot that no node mentions is unused: kernels may skip it.
    """

    mask: Node  # TRUE if all is visible
    score: Node  # SCORE if unchanged
    keep: Node  # TRUE without dropout

    @property
    def has_mask(self) -> bool:
        return self.mask is not TRUE

    @property
    def has_score(self) -> bool:
        return self.score is not SCORE

    @property
    def has_dropout(self) -> bool:
        return self.keep is not TRUE


def wide_slots(scalars: Sequence[int | float]) -> frozenset[int]:
    return frozenset(slot for slot, value in enumerate(scalars) if isinstance(value, int) and abs(value) > SMALL)


@functools.lru_cache(maxsize=1024)
def lower(variant: Variant, wide: frozenset[int]) -> Lowered:
    """Resolve positions, make every read safe, and narrow the integer scalars that are not in `wide`."""
    variant = variant._replace(mask=resolved(variant.mask), score=resolved(variant.score))
    if sum(1 for _ in walk(*variant)) > MAX_NODES:
        raise TraceError(
            f"the mask and score have more than {MAX_NODES} operations between them. "
            "Put what a long Python loop computes into an array, and index that."
        )
    positions: dict[Node, Node] = {}
    checked: set[Node] = set()  # positions that the call has compared with each axis that they index

    def rule(node: Node) -> Node:
        match node.op:
            case Op.SCALAR:
                return make(Op.SCALAR, node.type, (), Scalar(node.attr.slot, node.attr.slot in wide))
            case Op.FIT | Op.GIVEN:
                return node.args[0]
            case Op.READ:
                indices = (safe(index, size(node.attr.slot, axis)) for axis, index in enumerate(node.args))
                return make(Op.LOAD, node.type, tuple(indices), node.attr)
        return positions.get(node, node)

    def safe(index: Node, length: Node) -> Node:
        if index.op is Op.STEP and index.args[0] is length:
            return index
        wrapped = index if index in checked else where(index < 0, index + length, index)
        return make(Op.CLIP, index.type, (wrapped, length))

    for position, index, offset in (Q_POSITION, Q_INDEX, variant.q_offset), (KV_POSITION, KV_INDEX, variant.kv_offset):
        positions[position] = index + rewrite(offset, rule)
        if offset.op is Op.SCALAR:
            checked.add(positions[position])
    return Lowered(*(separate(rewrite(root, rule)) for root in (variant.mask, variant.score, variant.keep)))
