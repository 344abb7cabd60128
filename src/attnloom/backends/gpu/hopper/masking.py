"""The host's side of `visibility`: whether a mask gives words, and the pool for one that does not."""

from __future__ import annotations

import functools
import math

from attnloom.backends.gpu.hopper.words import as_word, with_divisors_shown
from attnloom.backends.gpu.pair_arrays import PairArray
from attnloom.call.problem import Problem
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, Array, Node, Op, Type, is_pairwise, make, side, substitute, walk
from attnloom.schedule.selection import with_mask

_SHARE = 4  # places of 128 columns for a row of the schedule and a head that shares it: a quarter of q at dim 128
_LEAST_SHARE = 8
_LEAST_SHARERS = 4  # on an H100, filling a place takes as long as finding its words from bit planes that many times
_STORED = make(Op.LOAD, Type.BOOL, (Q_INDEX, KV_INDEX), Array(-1, "bool"))  # a condition whose words are in a table


def word_of(problem: Problem, by_keys: bool, columns: int, pairs: PairArray | None) -> Node | None:
    """The mask as a word for tiles of that many columns, which are queries if the pass goes `by_keys`.

    It may read the words of an array of pairs from a table, in the slot after the captures.
    """
    is_aligned = not problem.invariant  # which may begin a tile where a document does
    column, slot = Q_INDEX if by_keys else KV_INDEX, len(problem.captures)
    if pairs is None or not pairs.is_fine(by_keys):
        return as_word(with_divisors_shown(problem, is_aligned), column, columns, is_aligned)
    rest = with_mask(problem, _without(problem.variant.mask, pairs.condition))
    return as_word(with_divisors_shown(rest, True), column, columns, True, (_STORED, pairs.word_at(slot, by_keys)))


@functools.lru_cache(maxsize=256)
def _without(mask: Node, condition: Node) -> Node:
    return substitute(mask, {condition: _STORED})


def reads_ahead(word: Node | None) -> bool:
    """Whether to find the word before a step's products start, so that they hide the time of its reads."""
    return word is not None and any(node.op is Op.LOAD and side(node) for node in walk(word))


def pair_reads(mask: Node) -> list[Node]:
    return [node for node in walk(mask) if node.op is Op.LOAD and is_pairwise(node)]


def pool_share(
    problem: Problem, copies: tuple[int, int], tile: tuple[int, int], counts: tuple[int, int], has_planes: bool
) -> int:
    """The places for each row of the schedule. `tile` and `counts` give the rows first, and then the columns.

    Memory stays in proportion to the inputs: to q, or to an array with an entry for each pair, at a bit an entry.
    """
    sharers = problem.batch * problem.heads // math.prod(copies)
    if has_planes and sharers < _LEAST_SHARERS:
        return 0
    entries = (math.prod(problem.captures[read.attr.slot].shape) for read in pair_reads(problem.variant.mask))
    of_arrays = (-(-count // (math.prod(copies) * counts[0] * math.prod(tile))) + 1 for count in entries)
    return min(counts[1], max(_LEAST_SHARE, _SHARE * sharers * (128 // tile[1]), *of_arrays))
