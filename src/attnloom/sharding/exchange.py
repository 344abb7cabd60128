"""Which blocks of keys and values travel between which ranks, and when."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from attnloom.schedule.splits import Split
from attnloom.schedule.tiles import Grid

# A compiler may start all the direct transfers at once, and each has kernel calls of its own in the program.
_MOST_DIRECT_SHARDS = 2
_MOST_SHIFTS = 4


class Round(NamedTuple):
    """One rank's share of a round: whom it sends to and whom it receives from, if anyone."""

    receiver: int | None
    sender: int | None


class Shift(NamedTuple):
    """A transfer of one shape for all ranks: each receiver gets these tokens of the shard that is that far back."""

    distance: int
    runs: tuple[range, ...]
    receivers: tuple[int, ...]


def seen_blocks(grids: Iterable[Grid], shape: tuple[int, int], together: int = 1) -> np.ndarray:
    """`[row, key block]`: whether any grid visits the block. Each row stands for `together` blocks of queries."""
    corners = np.zeros((shape[0] + 1, shape[1] + 1), np.int32)
    for grid in grids:
        q_start, q_stop, kv_start, kv_stop = grid.regions()
        for rows, row_sign in (q_start // together, 1), (-(-q_stop // together), -1):
            for columns, sign in (kv_start, row_sign), (kv_stop, -row_sign):
                np.add.at(corners, (rows, columns), np.int32(sign))
    return corners.cumsum(0, out=corners).cumsum(1, out=corners)[:-1, :-1] > 0


def shifts(needs: np.ndarray, split: Split) -> tuple[tuple[Shift, ...], int]:
    """An exchange with static shapes for `[receiver, owner, block]`: a few direct shifts, or else a ring's hops."""
    found, everyone = [], np.arange(split.ranks)
    for distance in range(1, split.ranks):
        wanted = needs[everyone, everyone - distance]
        if wanted.any():
            receivers = everyone[wanted.any(1)].tolist()
            found.append(Shift(distance, tuple(split.runs(0, np.asarray(wanted.any(0)))), tuple(receivers)))
    moved = sum(len(run) for shift in found for run in shift.runs)
    if len(found) <= _MOST_SHIFTS and moved <= _MOST_DIRECT_SHARDS * split.size:
        return tuple(found), 0
    return (), found[-1].distance


def rounds(fetches: np.ndarray, rank: int) -> list[Round]:
    """A rank's rounds, given `[receiver, sender]`: whether the one needs anything of the other.

    In a round each rank sends to one rank at most and receives from one at most, which bounds its memory. All ranks
    find the same rounds, so transfers that are posted round by round cannot wait on each other in a circle.
    """
    receivers, senders = (table[rank].tolist() for table in _pairings(fetches.tobytes(), len(fetches)))
    return [Round(*(None if peer < 0 else peer for peer in peers)) for peers in zip(receivers, senders, strict=True)]


@functools.lru_cache(maxsize=16)
def _pairings(packed: bytes, ranks: int) -> tuple[np.ndarray, np.ndarray]:
    """`[rank, round]` receivers and senders. Taking the pairs by distance makes a full exchange a ring's rounds."""
    fetches = np.frombuffer(packed, bool).reshape(ranks, ranks)
    receiver_of, sender_of = np.full((2, ranks, ranks), -1, np.int16)
    everyone, count = np.arange(ranks), 0
    for distance in range(1, ranks):
        receivers = everyone[fetches[everyone, everyone - distance]]
        senders = (receivers - distance) % ranks
        is_free = (receiver_of[senders, : count + 1] < 0) & (sender_of[receivers, : count + 1] < 0)
        earliest = is_free.argmax(1)
        receiver_of[senders, earliest], sender_of[receivers, earliest] = receivers, senders
        count = max(count, earliest.max(initial=-1) + 1)
    return receiver_of[:, :count], sender_of[:, :count]
