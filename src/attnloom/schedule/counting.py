"""Counts the pairs that a mask shows, on the host."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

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
        found += np.count_nonzero(visible & is_query[:, :, None] & is_key[:, None])
    return int((heights * widths)[tiles.full].sum()) + found * len(partial) // max(len(tested), 1)
