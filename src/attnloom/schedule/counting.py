"""Counts the pairs that a mask shows, on the host."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from attnloom.expr.nodes import BATCH, HEAD, Q_INDEX
from attnloom.schedule.selection import Selection
from attnloom.schedule.tiles import Grid, Tiles

_MOST_TESTED = 2**26  # pairs, for a whole call
_AT_ONCE = 2**21


class PairCounts(NamedTuple):
    """Summed over batch entries and heads."""

    visible: int
    computed: int


def visible_in_tiles(grid: Grid, tiles: Tiles, grid_count: int) -> int:
    """Exact if the partial tiles of that many such grids are few; else from a sample of them."""
    heights, widths = (
        np.minimum(size, length - index * size)
        for index, size, length in zip(tiles, grid.tile, grid.lengths, strict=False)
    )
    partial, area = np.flatnonzero(~tiles.full), math.prod(grid.tile)
    tested = np.random.default_rng(0).permutation(partial)[: max(1, _MOST_TESTED // (area * grid_count))]
    found = 0
    for some in np.array_split(tested, -(-len(tested) * area // _AT_ONCE)) if len(tested) else ():
        is_query, is_key = (
            np.arange(size) < n[some, None] for size, n in zip(grid.tile, (heights, widths), strict=True)
        )
        visible = grid.visible(grid.tokens(0, tiles.q[some])[:, :, None], grid.tokens(1, tiles.kv[some])[:, None])
        found += int(np.count_nonzero(visible & is_query[:, :, None] & is_key[:, None]))
    return int((heights * widths)[tiles.full].sum()) + found * len(partial) // max(len(tested), 1)


def listed_pairs(grid: Grid, lists: Selection, grid_count: int) -> PairCounts:
    """Those of the listed keys, but for what the mask shows beside them. From a sample of the queries, if need be."""
    (q_len, kv_len), (step,) = grid.lengths, lists.entry.steps
    block = min(lists.block, kv_len)
    most = max(1, _MOST_TESTED // (8 * grid_count * lists.count * block))
    rows = np.random.default_rng(0).permutation(q_len)[:most, None]
    known = {BATCH: np.int32(grid.b), HEAD: np.int32(grid.h), Q_INDEX: rows, step: np.arange(lists.count)}
    entries = np.sort(np.broadcast_to(grid.evaluator([lists.entry], known)[0], (len(rows), lists.count)))
    row, place = np.nonzero((entries > np.pad(entries, ((0, 0), (1, 0)), constant_values=-1)[:, :-1]) & (entries >= 0))
    is_block = entries[row, place] < -(-kv_len // lists.block)
    q_idx, kv_idx = rows[row[is_block]], entries[row, place][is_block, None] * block + np.arange(block)
    visible = dataclasses.replace(grid, mask=lists.within & ~lists.beside).visible(q_idx, kv_idx) & (kv_idx < kv_len)
    return PairCounts(*(count * q_len // len(rows) for count in (int(np.count_nonzero(visible)), kv_idx.size)))
