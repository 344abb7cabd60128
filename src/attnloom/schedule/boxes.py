"""Chooses the shape of the boxes that a grid is cut into, by counting the tiles that a few of them would visit."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnloom.expr.bounds import Bounds
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SMALL, Axes, Node, Op, walk
from attnloom.schedule.axes import LEAVES, TOKENS, Tree

Box = tuple[int, ...]  # a power of two for each of the tree's leaves

# Spread by powers of the plastic number, so that no grid's period lines them up.
_SAMPLES = (0.5 + np.arange(96) * 0.7548776662466927) % 1
_MOST_TILES = 2**16  # in the rows that are sampled
_PARTIAL_COST, _ROW_COST = 1.15, 0.5  # in full tiles
_SHORT_STRIP, _SHORT_STRIP_COST = 8, 1.02
_STAGGER_COST = 1.04  # a partial tile takes more instructions
_STAGGERED_FROM = 64  # a back end with smaller boxes skips single keys
_LONGEST_WINDOW = 512  # along an axis, on each side; beyond it a stagger gains nothing
_LEAST_GAIN = 1.25  # loads that follow an order are a little slower, and some passes copy instead


class Boxes(NamedTuple):
    """The keys' boxes begin `stagger` before the queries', so that a window may begin where a box does.

    A window of 9 on boxes of 8 then meets two along each axis, and not three. The first box along an axis is short.
    """

    box: Box
    stagger: tuple[int, ...]

    def of(self, side: Axes) -> Boxes:
        return self if side is Axes.KV else Boxes(self.box, (0,) * len(self.box))

    def cover(self, tree: Tree, side: Axes, length: int) -> tuple[int, tuple[int, ...]]:
        """The outermost coordinate of one side's first box, and its boxes along each leaf."""
        (box, stagger), (outer, *inner), shift = self.of(side), tree.leaves, tree.shift[side]
        first, last = ((place // outer.stride + stagger[0]) // box[0] for place in (shift, shift + length - 1))
        counts = (
            -(-(axis.extent + more) // size) for axis, size, more in zip(inner, box[1:], stagger[1:], strict=True)
        )
        return first * box[0] - stagger[0], (last - first + 1, *counts)


def strip_axis(box: Box) -> int:
    """The leaf along which consecutive places run."""
    return max(number for number, side in enumerate(box) if side > 1)


def without_arrays(mask: Node) -> Node | None:
    """The conditions that the host can evaluate, as if the others changed nothing."""
    kept: dict[Node, Node | None] = {}
    for node in walk(mask):
        args = [found for arg in node.args if (found := kept[arg]) is not None]
        if node.op in (Op.AND, Op.OR) and node.type is mask.type and args:
            kept[node] = functools.reduce(Node.__and__ if node.op is Op.AND else Node.__or__, args)
        else:
            is_kept = node.op not in (Op.LOAD, Op.SIZE) and tuple(args) == node.args
            kept[node] = node if is_kept else None
    return kept[mask]


class _Estimate:
    """The cost of a pass, in full tiles. Each box of either side also costs something by itself."""

    def __init__(
        self, mask: Node, scalars: Sequence[int | float], tree: Tree, lengths: dict[Axes, int], volume: int
    ) -> None:
        self._tree, self._lengths, self._evaluate = tree, lengths, Evaluator(scalars, ())
        self._mask, self._classes = mask, Bounds(mask)[mask]
        self._summaries = [node for node in walk(*self._classes) if node.op in (Op.LOW, Op.HIGH)]
        self._sampled = (_SAMPLES[: max(12, _MOST_TILES * volume // lengths[Axes.KV])] * lengths[Axes.Q]).astype(
            np.int64
        )

    def in_given_order(self, volume: int) -> float:
        rows, columns = (-(-length // volume) for length in self._lengths.values())
        firsts = self._sampled // volume, np.arange(columns)
        return (
            rows * self._per_row(*(first * volume + np.arange(volume)[:, None] for first in firsts))
            + _ROW_COST * columns
        )

    def in_boxes(self, boxes: Boxes) -> float:
        tree, box = self._tree, boxes.box
        rows, columns = (math.prod(boxes.cover(tree, side, self._lengths[side])[1]) for side in LEAVES)
        own = [x // size * size for x, size in zip(self._coordinates(self._sampled), box, strict=True)]
        queries, volume = self._corners(Axes.Q, own, box), math.prod(box)
        if volume < _STAGGERED_FROM:
            keys = self._per_row(queries, np.arange(self._lengths[Axes.KV])[None]) - _ROW_COST
            return (keys / volume + _ROW_COST) * rows + _ROW_COST * columns
        cost, used = self._per_row(queries, self._occupied(Axes.KV, boxes)), len(self._occupied(Axes.Q, boxes)[0])
        cost *= _SHORT_STRIP_COST if box[strip_axis(box)] <= _SHORT_STRIP else 1
        cost *= _STAGGER_COST if any(boxes.stagger) else 1
        return cost * used + _ROW_COST * (rows - used + columns)

    def windows(self) -> list[tuple[int, int]]:
        """Along each leaf, how many keys a query in the middle of the grid sees before and after its own place."""
        tree, found = self._tree, []
        outermost = (self._lengths[Axes.Q] // 2 + tree.shift[Axes.Q]) // tree.leaves[0].stride
        middle = [outermost, *(axis.extent // 2 for axis in tree.leaves[1:])]
        place = sum(x * axis.stride for x, axis in zip(middle, tree.leaves, strict=True))
        steps = np.arange(1, _LONGEST_WINDOW) * np.array([[-1], [1]])
        for x, axis in zip(middle, tree.leaves, strict=True):
            known = dict.fromkeys((BATCH, HEAD), np.int32(0)) | {Q_INDEX: np.int32(place - tree.shift[Axes.Q])}
            keys = np.clip(place + steps * axis.stride - tree.shift[Axes.KV], 0, SMALL)
            is_inside = (keys < self._lengths[Axes.KV]) & (
                (x + steps >= 0) & (x + steps < axis.extent) | (not axis.extent)
            )
            before, after = np.cumprod(self._evaluate([self._mask], known | {KV_INDEX: keys})[0] & is_inside, 1).sum(1)
            found.append((int(before), int(after)))
        return found

    def _coordinates(self, queries: np.ndarray) -> list[np.ndarray]:
        rest, found = queries + self._tree.shift[Axes.Q], []
        for axis in self._tree.leaves:
            coordinate, rest = np.divmod(rest, axis.stride)
            found.append(coordinate)
        return found

    def _occupied(self, side: Axes, boxes: Boxes) -> np.ndarray:
        """The corners of the boxes that hold tokens. Text before a video lies in a frame of its own, which has few."""
        (box, stagger), (first, counts) = boxes.of(side), boxes.cover(self._tree, side, self._lengths[side])
        origins = np.indices(counts).reshape(len(box), -1).T * box + (first, *(-x for x in stagger[1:]))
        corners = self._corners(side, list(origins.T), box)
        return corners[:, (corners[1] >= 0) & (corners[0] < self._lengths[side])]

    def _corners(self, side: Axes, origins: list[np.ndarray], box: Box) -> np.ndarray:
        """The first and last token of each box. What a mask compares nearly always has its extremes there."""
        tree, shift = self._tree, self._tree.shift[side]
        found, last = {}, shift + self._lengths[side] - 1
        for axis, origin, size in zip(tree.leaves, origins, box, strict=True):
            limits = (0, axis.extent - 1) if axis.extent else (shift // axis.stride, last // axis.stride)
            found[axis] = np.clip([origin, origin + (size - 1)], *limits)
        for axis in reversed(list(tree.below())):
            if parts := tree.parts(axis):
                outer, inner = parts
                found[axis] = found[outer] * inner.extent + found[inner]
                if axis.extent:  # which a dilation need not divide. Past it lie the next line's tokens
                    found[axis] -= inner.extent * (found[axis] >= axis.extent)
        return np.asarray(found[TOKENS] - shift)

    def _per_row(self, *tokens: np.ndarray) -> float:
        """Each side's tokens are `[token, tile]`."""
        known: dict[Node, np.ndarray] = dict.fromkeys((BATCH, HEAD), np.zeros((), np.int32))
        for (side, leaf), indices in zip(LEAVES.items(), tokens, strict=True):
            summaries = [node for node in self._summaries if side in node.axes]
            inside = np.clip(indices, 0, self._lengths[side] - 1)
            values = self._evaluate([node.attr for node in summaries], known | {leaf: inside})
            for node, value in zip(summaries, values, strict=True):
                extreme = value.min(0) if node.op is Op.LOW else value.max(0)
                known[node] = extreme[:, None] if side is Axes.Q else extreme
        shape = tokens[0].shape[1], tokens[1].shape[1]
        full, visited = (np.broadcast_to(x, shape).sum(1) for x in self._evaluate(self._classes, known))
        return float(np.mean(full + (visited - full) * _PARTIAL_COST)) + _ROW_COST


def best_boxes(
    mask: Node, scalars: Sequence[int | float], tree: Tree, lengths: dict[Axes, int], volume: int, strip: int
) -> tuple[Boxes, float] | None:
    """A box of `volume` tokens, with `strip` or more along its innermost side; None if no box is worth it.

    With it come the tiles that it spares a tile of queries, on average.
    """
    estimate, leaves = _Estimate(mask, scalars, tree, lengths, volume), tree.leaves
    windows = estimate.windows() if volume >= _STAGGERED_FROM else [(0, 0)] * len(leaves)

    @functools.cache
    def rated(box: Box) -> tuple[float, Boxes]:
        stagger = [
            before % size if -(-(before + after) // size) < -(-before // size) - (-after // size) else 0
            for size, (before, after) in zip(box, windows, strict=True)
        ]
        stagger[0] *= strip_axis(box) > 0  # strips have their tokens first
        choices = dict.fromkeys(Boxes(box, tuple(x)) for x in ([0] * len(box), stagger))
        return min((estimate.in_boxes(boxes), boxes) for boxes in choices)

    def neighbours(box: Box) -> list[Box]:
        found = [box]
        for giver, taker in itertools.permutations(range(len(box)), 2):
            for factor in {2, 4, strip, box[giver]}:
                moved = list(box)
                moved[giver], moved[taker] = box[giver] // factor, box[taker] * factor
                if moved[giver] and (taker == 0 or moved[taker] < 2 * leaves[taker].extent):
                    found.append(tuple(moved))
        return [box for box in found if box[strip_axis(box)] >= strip]

    box = (volume, *[1] * (len(leaves) - 1))
    while (better := min(neighbours(box), key=rated)) != box:
        box = better
    (cost, boxes), given = rated(box), estimate.in_given_order(volume)
    return (boxes, (given - cost) * volume / lengths[Axes.Q]) if cost * _LEAST_GAIN < given else None
