"""Runs a plan on the host with NumPy: for `portable`, and for whoever wants to look at a schedule."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnloom.arrays import AnyArray, library_of
from attnloom.call.problem import Problem
from attnloom.expr.bounds import Bounds, Reaches, extremes
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Node, Op, walk
from attnloom.schedule.grain import reaches
from attnloom.schedule.plan import Plan, plan

_FANOUT = 8  # tiles along each side of the next coarser tile
_PAIRS_AT_ONCE = 2**21
# Limits on the time that `regions` takes where bounds say little, to under a second each.
_MOST_UNDECIDED_TILES = 2**22
_MOST_SCANNED_PAIRS = 2**26


class Tiles(NamedTuple):
    """The tiles that one batch entry and head visit, in row-major order."""

    q: np.ndarray
    kv: np.ndarray
    full: np.ndarray


@dataclasses.dataclass(frozen=True)
class Grid:
    """A lowered mask with its operands, over the tokens of one batch entry and head."""

    mask: Node
    evaluator: Evaluator
    lengths: tuple[int, int]
    tile: tuple[int, int]
    b: int = 0
    h: int = 0
    reaches: Reaches = ()

    @property
    def plan(self) -> Plan:
        return plan(self.mask, len(self.evaluator.arrays), self.reaches)

    @property
    def counts(self) -> tuple[int, int]:
        """The tiles along each side."""
        return -(-self.lengths[0] // self.tile[0]), -(-self.lengths[1] // self.tile[1])

    def visited(self, scan: bool = True) -> Tiles:
        """The tiles that the plan does not prove empty. Without `scan`, its bounds alone decide."""
        tiles = self._bounded(self.plan)
        return self.scanned(tiles) if scan and self.plan.scans else tiles

    def regions(self) -> np.ndarray:
        """Disjoint rectangles over the visited tiles: rows of query starts, query stops, key starts and key stops.

        A coarse tile that is full stays in one piece, so the cost follows the mask's outline and not its area.
        """
        found = []
        for span, tiles in self._levels(self.plan, opens_full=False):
            is_last = span == 1 or (~tiles.full).sum() * _FANOUT**2 > _MOST_UNDECIDED_TILES
            if span == 1 and Bounds(self.mask).unknown and self.scan_cost(tiles) <= _MOST_SCANNED_PAIRS:
                tiles = self.scanned(tiles)
            q, kv = (x[tiles.full | is_last] * span for x in (tiles.q, tiles.kv))
            found.append([q, np.minimum(q + span, self.counts[0]), kv, np.minimum(kv + span, self.counts[1])])
            if is_last:
                break
        return np.concatenate(found, axis=1)

    def scan_cost(self, tiles: Tiles) -> int:
        """The pairs that `scanned` would test."""
        return int((~tiles.full).sum()) * self.tile[0] * self.tile[1]

    def scanned(self, tiles: Tiles) -> Tiles:
        """The same tiles classed exactly, by testing each pair of those that are undecided."""
        needed, full = tiles.full.copy(), tiles.full.copy()
        undecided = np.flatnonzero(~full)
        step = max(1, _PAIRS_AT_ONCE // (self.tile[0] * self.tile[1]))
        for start in range(0, len(undecided), step):
            some = undecided[start : start + step]
            q_idx, kv_idx = self.tokens(0, tiles.q[some]), self.tokens(1, tiles.kv[some])
            visible = self.visible(q_idx[:, :, None], kv_idx[:, None, :])
            needed[some], full[some] = visible.any((1, 2)), visible.all((1, 2))
        return Tiles(tiles.q[needed], tiles.kv[needed], full[needed])

    def visible(self, q_idx: np.ndarray, kv_idx: np.ndarray) -> np.ndarray:
        value = self._values(self.evaluator, [self.mask], {Q_INDEX: q_idx, KV_INDEX: kv_idx})[0]
        return np.broadcast_to(value, np.broadcast_shapes(q_idx.shape, kv_idx.shape))

    def tokens(self, side: int, tiles: np.ndarray) -> np.ndarray:
        """`[tile, token]`; a short tile repeats its last token."""
        size = self.tile[side]
        tokens: np.ndarray = np.minimum(tiles[:, None] * size + np.arange(size), self.lengths[side] - 1)
        return tokens

    def _values(self, evaluator: Evaluator, roots: Sequence[Node], known: dict[Node, Any]) -> list[np.ndarray]:
        return evaluator(roots, {BATCH: np.int32(self.b), HEAD: np.int32(self.h), **known})

    def _with_spans(self, recipe: Plan) -> Evaluator:
        evaluator, keys = self.evaluator, {KV_INDEX: np.arange(self.lengths[1])}
        for span in recipe.spans:
            own = np.zeros(span.shape(1, 1, self.lengths[1]), np.int32)
            table = np.broadcast_to(own, span.shape(self.b + 1, self.h + 1, self.lengths[1]))
            evaluator = dataclasses.replace(evaluator, arrays=[*evaluator.arrays, table])
            buckets, *columns = self._values(evaluator, [span.index[2], *span.values], keys)
            for column, values in enumerate(columns):
                np.maximum.at(own[0, 0, :, column], buckets, values)
        return evaluator

    def _summaries(
        self, evaluator: Evaluator, side: int, summaries: Sequence[Node], depth: int
    ) -> list[dict[Node, Any]]:
        """For each level from fine to coarse, each summary's value on each tile."""
        leaf = (Q_INDEX, KV_INDEX)[side]
        nodes = [*extremes(leaf), *summaries]
        values = self._values(evaluator, [node.attr for node in nodes], {leaf: np.arange(self.lengths[side])})
        level, levels = dict(zip(nodes, values, strict=True)), []
        for step in (self.tile[side], *[_FANOUT] * depth):
            level = {
                node: (np.minimum if node.op is Op.LOW else np.maximum).reduceat(x, np.arange(0, len(x), step))
                for node, x in level.items()
            }
            levels.append(level)
        return levels

    def _bounded(self, recipe: Plan) -> Tiles:
        *_, (_, (q, kv, full)) = self._levels(recipe, opens_full=True)
        order = np.lexsort((kv, q))
        return Tiles(q[order], kv[order], full[order])

    def _levels(self, recipe: Plan, opens_full: bool) -> Iterator[tuple[int, Tiles]]:
        """From coarse to fine: the fine tiles along a side of this level's tiles, and those that are not empty."""
        counts = self.counts
        depth = next(level for level in itertools.count() if max(counts) <= _FANOUT ** (level + 1))
        evaluator = self._with_spans(recipe)
        of_q = self._summaries(evaluator, 0, recipe.q_summaries, depth)
        of_kv = self._summaries(evaluator, 1, recipe.kv_summaries, depth)
        q = kv = np.zeros(1, np.int64)
        rows, columns = np.divmod(np.arange(_FANOUT**2), _FANOUT)
        for level in range(depth, -1, -1):
            q, kv = (q[:, None] * _FANOUT + rows).ravel(), (kv[:, None] * _FANOUT + columns).ravel()
            exists = (q * _FANOUT**level < counts[0]) & (kv * _FANOUT**level < counts[1])
            q, kv = q[exists], kv[exists]
            known = {node: x[q] for node, x in of_q[level].items()} | {node: x[kv] for node, x in of_kv[level].items()}
            classes = self._values(evaluator, [recipe.sometimes, recipe.always], known)
            sometimes, always = (np.broadcast_to(x, q.shape) for x in classes)
            q, kv, full = q[sometimes], kv[sometimes], always[sometimes]
            yield _FANOUT**level, Tiles(q, kv, full)
            if not opens_full:
                q, kv = q[~full], kv[~full]


def grids(problem: Problem, captures: Sequence[AnyArray], tile: tuple[int, int]) -> Iterator[Grid]:
    operands = Evaluator(problem.scalars, captures, float_dtype=problem.compute_dtype)
    extent = problem.batch, problem.heads, problem.q_len, problem.kv_len
    limits = reaches(problem, *tile)
    return (dataclasses.replace(x, reaches=limits) for x in grids_over(problem.variant.mask, operands, extent, tile))


def grids_over(
    mask: Node, operands: Evaluator, extent: tuple[int, int, int, int], tile: tuple[int, int]
) -> Iterator[Grid]:
    """One grid for each batch entry and head that has a schedule of its own. Copies the mask's arrays to the host."""
    read = {node.attr.slot for node in walk(mask) if node.op is Op.LOAD}
    arrays = [library_of(x).to_numpy(x) if slot in read else x for slot, x in enumerate(operands.arrays)]
    evaluator = dataclasses.replace(operands, arrays=arrays)
    for b, h in np.ndindex(plan(mask, len(arrays)).copies(*extent[:2])):
        yield Grid(mask, evaluator, extent[2:], tile, b, h)
