"""Deals chunks of a sequence to ranks so that each gets the same work."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from attnloom.schedule.splits import Split
from attnloom.schedule.tiles import Grid

# The busiest rank's work over the mean at which to stop. Smaller chunks would do better, but each cut in the sequence
# makes a rank fetch the keys before it.
_EVEN_ENOUGH = 1.03
_SWAPS_PER_RANK = 4


def tiles_per_row(grids: Iterable[Grid], rows: int) -> np.ndarray:
    """How many tiles each tile of queries visits, in all the grids together."""
    steps = np.zeros(rows + 1, np.int64)
    for grid in grids:
        q_start, q_stop, kv_start, kv_stop = grid.regions()
        np.add.at(steps, q_start, kv_stop - kv_start)
        np.add.at(steps, q_stop, kv_start - kv_stop)
    return steps.cumsum()[:-1]


def balanced_order(work: np.ndarray, split: Split) -> np.ndarray:
    """The token for each place, given the work of each `[mask, token]`. It cuts the sequence as little as it can."""
    totals = work.sum(1, keepdims=True)
    before = np.pad(work.cumsum(1), ((0, 0), (1, 0))) * split.ranks / np.maximum(totals, 1)  # 1 is a rank's fair share
    shards = [split.shard(rank) for rank in range(split.ranks)]
    edges = [shard.start for shard in shards] + [split.length]
    best, order = np.diff(before[:, edges]).max(), np.arange(split.length, dtype=np.int32)
    blocks = split.size // split.block
    while best > _EVEN_ENOUGH and (blocks := blocks // 2):
        # Whole chunks trade places. What is left at a shard's end stays, so every shard keeps its length.
        chunk = blocks * split.block
        places = [np.arange(shard.start, shard.stop - chunk + 1, chunk) for shard in shards]
        starts, room = np.concatenate(places), np.array([len(x) for x in places])
        left_over = before[:, edges[1:]] - before[:, edges[:-1] + room * chunk]
        owners, busiest = _deal(before[:, starts + chunk] - before[:, starts], left_over, room)
        if busiest < best:
            best, order = busiest, np.arange(split.length, dtype=np.int32)
            order[starts[:, None] + np.arange(chunk)] = starts[owners.argsort(kind="stable"), None] + np.arange(chunk)
    return order


def _deal(costs: np.ndarray, loads: np.ndarray, room: np.ndarray) -> tuple[np.ndarray, float]:
    """An owner for each of the `[mask, chunk]` costs, and the largest `[mask, rank]` load that results.

    Each turn gives the heaviest chunks that are left to the idlest ranks. For a causal mask that is the usual zigzag.
    """
    owners, loads = np.empty(costs.shape[1], np.int64), loads.copy()
    waiting = np.argsort(-costs.sum(0), kind="stable")
    for turn in range(room.max()):
        takers = np.flatnonzero(room > turn)
        takers = takers[np.argsort(loads[:, takers].sum(0), kind="stable")]
        chunks, waiting = np.split(waiting, [len(takers)])
        owners[chunks] = takers
        loads[:, takers] += costs[:, chunks]
    for _ in range(_SWAPS_PER_RANK * len(room)):
        if loads.max() <= _EVEN_ENOUGH or not _relieve_busiest(costs, loads, owners):
            break
    return owners, loads.max()


def _relieve_busiest(costs: np.ndarray, loads: np.ndarray, owners: np.ndarray) -> bool:
    """Make the swap that leaves the busiest rank and its partner least busy, if there is one that helps."""
    rank = loads.max(0).argmax()
    own = np.flatnonzero(owners == rank)
    if not len(own):
        return False
    relief = costs[:, own, None] - costs[:, None, :]  # [mask, own chunk, other chunk]
    after = np.maximum(loads[:, rank, None, None] - relief, loads[:, None, owners] + relief).max(0)
    given, taken = np.unravel_index(after.argmin(), after.shape)
    if after[given, taken] >= loads.max():
        return False
    partner = owners[taken]
    loads[:, rank] -= relief[:, given, taken]
    loads[:, partner] += relief[:, given, taken]
    owners[own[given]], owners[taken] = partner, rank
    return True
