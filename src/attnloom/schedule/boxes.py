"""Chooses the shape of the boxes that a grid is cut into, by counting the tiles that a few of them would visit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from attnloom.expr.bounds import Bounds
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, Axes, Node, Op, walk
from attnloom.schedule.axes import LEAVES, Axis, Tree

Box = tuple[int, ...]  # a power of two for each of the tree's leaves

# Spread by powers of the plastic number, so that no grid's period lines them up.
_SAMPLES = (0.5 + np.arange(12) * 0.7548776662466927) % 1
_PARTIAL_COST, _ROW_COST = 1.15, 0.5  # in full tiles
_SHORT_STRIP, _SHORT_STRIP_COST = 8, 1.02
_LEAST_GAIN = 1.25  # loads that follow an order are a little slower, and some passes copy instead


class Cover(NamedTuple):
    """The boxes that cover one side's tokens."""

    first: int  # the outermost coordinate of the first box
    counts: tuple[int, ...]  # along each leaf

    @staticmethod
    def of(leaves: Sequence[Axis], box: Box, shift: int, length: int) -> Cover:
        first, last = (place // leaves[0].stride // box[0] for place in (shift, shift + length - 1))
        inner = (-(-axis.extent // side) for axis, side in zip(leaves[1:], box[1:], strict=True))
        return Cover(first * box[0], (last - first + 1, *inner))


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
    """The cost of a forward pass, in full tiles."""

    def __init__(self, mask: Node, scalars: Sequence[int | float], tree: Tree, lengths: dict[Axes, int]) -> None:
        self._tree, self._lengths, self._evaluate = tree, lengths, Evaluator(scalars, ())
        self._classes = Bounds(mask)[mask]
        self._summaries = [node for node in walk(*self._classes) if node.op in (Op.LOW, Op.HIGH)]
        self._sampled = (_SAMPLES * lengths[Axes.Q]).astype(np.int64)

    def in_given_order(self, volume: int) -> float:
        rows, columns = (-(-length // volume) for length in self._lengths.values())
        firsts = self._sampled // volume, np.arange(columns)
        return rows * self._per_row(*(first * volume + np.arange(volume)[:, None] for first in firsts))

    def in_boxes(self, box: Box) -> float:
        tree = self._tree
        queries, keys = (Cover.of(tree.leaves, box, tree.shift[side], self._lengths[side]) for side in LEAVES)
        coordinates, own = self._sampled + tree.shift[Axes.Q], []
        for axis, side in zip(tree.leaves, box, strict=True):
            own.append(coordinates // axis.stride // side * side)
            coordinates = coordinates % axis.stride
        others = list(np.indices(keys.counts).reshape(len(box), -1) * np.array(box)[:, None])
        others[0] += keys.first
        cost = self._per_row(self._corners(Axes.Q, own, box), self._corners(Axes.KV, others, box))
        return (
            cost * float(np.prod(queries.counts)) * (_SHORT_STRIP_COST if box[strip_axis(box)] <= _SHORT_STRIP else 1)
        )

    def _corners(self, side: Axes, origins: list[np.ndarray], box: Box) -> np.ndarray:
        """The first and last token of each box. What a mask compares nearly always has its extremes there."""
        corners = np.zeros((2, len(origins[0])), np.int64) - self._tree.shift[side]
        for axis, origin, size in zip(self._tree.leaves, origins, box, strict=True):
            ends = np.stack([origin, origin + (size - 1)])
            corners += (np.minimum(ends, axis.extent - 1) if axis.extent else ends) * axis.stride
        return corners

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


def best_box(
    mask: Node, scalars: Sequence[int | float], tree: Tree, lengths: dict[Axes, int], volume: int, strip: int
) -> tuple[Box, float] | None:
    """A box of `volume` tokens, with `strip` or more along its innermost side; None if no box is worth it.

    With it come the tiles that it spares a tile of queries, on average.
    """
    estimate, leaves = _Estimate(mask, scalars, tree, lengths), tree.leaves
    cost = functools.cache(estimate.in_boxes)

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
    while (better := min(neighbours(box), key=cost)) != box:
        box = better
    given = estimate.in_given_order(volume)
    return (box, (given - cost(box)) * volume / lengths[Axes.Q]) if cost(box) * _LEAST_GAIN < given else None
