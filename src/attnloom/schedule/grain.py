"""How fine a mask's pattern is, for a back end that has tiles of several sizes."""

from __future__ import annotations

import functools

from attnloom.call.problem import Problem
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, Node, Op, invariants, is_pairwise, side, walk
from attnloom.schedule.known import Known, as_written

COARSEST, FINEST = 128, 16


def grain(problem: Problem) -> int:
    """The side of the tiles that follow the blocks which a mask reads from arrays: 128, 64, 32 or 16.

    It is 128 if finer tiles would skip little more, because the blocks are either that large or smaller than any tile.
    """
    known, found = Known.of(problem), COARSEST
    for indices in _block_indices(problem.variant.mask):
        parts = [known.quotient(index) for index in indices]
        sizes = [part.divisor for part in parts if part and part.leaf in (Q_INDEX, KV_INDEX)]
        if len(sizes) == len(parts) and all(size >= FINEST for size in sizes):
            found = min(found, *map(_tile_for, sizes))
    return found


def _tile_for(block: int) -> int:
    if block >= 2 * COARSEST:
        return COARSEST
    if block > COARSEST:
        return COARSEST // 2
    return next(side for side in (128, 64, 32, 16) if side <= block)


@functools.lru_cache(maxsize=256)
def _block_indices(mask: Node) -> tuple[tuple[Node, ...], ...]:
    """For each read or list that depends on both sides, the values of one side that it is looked up by."""
    reads = (node for node in walk(mask) if node.op in (Op.LOAD, Op.REDUCE) and is_pairwise(node) and not node.steps)
    return tuple(tuple(as_written(x) for x in invariants(read) if side(x)) for read in reads)
