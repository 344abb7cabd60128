"""How fine a mask's pattern is, for a back end that has tiles of several sizes."""

from __future__ import annotations

import functools
import math

from attnloom.call.problem import Problem
from attnloom.expr.bounds import Reaches
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, Node, Op, Type, invariants, is_pairwise, side, walk
from attnloom.expr.simplify import conjuncts
from attnloom.schedule.known import Known, as_written

COARSEST, FINEST = 128, 64
# On an H100 a fine tile takes 1.4 times as long for each pair. One that meets more blocks is too seldom empty for that.
_MOST_MET = 4
_MOST_REACH = 16  # beyond this, testing a tile's pairs is as quick as looking up its blocks
_DISTANCES = {Q_INDEX: 1, KV_INDEX: -1}, {Q_INDEX: -1, KV_INDEX: 1}  # as `Known.terms` gives them


def grain(problem: Problem) -> int:
    """The side of the tiles that follow the blocks which a mask reads from arrays: 128 or 64.

    It is 128 if finer tiles would skip little more, because the blocks are either that large or too small.
    """
    known = Known.of(problem)
    for indices in _block_indices(problem.variant.mask):
        parts = [known.quotient(index) for index in indices]
        sizes = [part.divisor for part in parts if part and part.leaf in (Q_INDEX, KV_INDEX)]
        if len(sizes) == len(parts) and any(size < 2 * COARSEST and size != COARSEST for size in sizes):
            spans = (FINEST + size - next(n for n in (64, 32, 16, 8, 4, 2, 1) if size % n == 0) for size in sizes)
            if math.prod(spans) <= _MOST_MET * math.prod(sizes):  # a side meets span / size blocks, on average
                return FINEST
    return COARSEST


def band_width(problem: Problem) -> int:
    """The most keys that a query sees, as far as a mask's plain limits on `q_idx - kv_idx` show it."""
    known, limits = Known.of(problem), {}
    for node in conjuncts(problem.variant.mask):
        if node.op in (Op.LT, Op.LE) and node.args[0].type is Type.INT:
            factors, rest = known.terms(node.args[0] - node.args[1])
            most = -rest - (node.op is Op.LT)
            if factors in _DISTANCES:
                limits[factors[Q_INDEX]] = most
            elif [(term.op, factor) for term, factor in factors.items()] == [(Op.ABS, 1)]:
                (term,) = factors
                if known.terms(term.args[0])[0] in _DISTANCES:
                    return 2 * most + 1
    return sum(limits.values()) + 1 if len(limits) == 2 else problem.kv_len


def reaches(problem: Problem, tile_q: int, tile_kv: int, is_aligned: bool = True) -> Reaches:
    """For the indices of reads by blocks, the most blocks that a tile meets, as a power of two or one more."""
    known, found = Known.of(problem), {}
    for index in _read_indices(problem.variant.mask):
        part = known.quotient(as_written(index))
        if part is None or part.leaf not in (Q_INDEX, KV_INDEX):
            continue
        tile, count = tile_q if part.leaf is Q_INDEX else tile_kv, 1
        while count <= _MOST_REACH and part.divisor * count < tile:
            count *= 2
        if count <= _MOST_REACH:
            piece = -(-tile // count)
            found[index] = count + (
                not is_aligned or part.divisor % piece != 0 or part.shift % piece != 0 or tile % count != 0
            )
    return tuple(found.items())


@functools.lru_cache(maxsize=256)
def _read_indices(mask: Node) -> tuple[Node, ...]:
    reads = (node for node in walk(mask) if node.op is Op.LOAD and (is_pairwise(node) or node.steps))
    return tuple(dict.fromkeys(index for read in reads for index in read.args if side(index)))


@functools.lru_cache(maxsize=256)
def _block_indices(mask: Node) -> tuple[tuple[Node, ...], ...]:
    """For each read or list that depends on both sides, the values of one side that it is looked up by."""
    reads = (node for node in walk(mask) if node.op in (Op.LOAD, Op.REDUCE) and is_pairwise(node) and not node.steps)
    return tuple(tuple(as_written(x) for x in invariants(read) if side(x)) for read in reads)
