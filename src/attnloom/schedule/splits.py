"""How an axis is cut among ranks, and a rank's tokens into the blocks that travel."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

TILE = 128  # what the kernels skip at a time, near enough: finer blocks would save traffic but no work
_MOST_BLOCKS = 64  # in one shard
_FEWEST_BLOCKS = 8


def shard(whole: range, ranks: int, rank: int) -> range:
    """As DTensor and XLA cut an axis: equal shards, rounded up, so that the last ones may be short or empty."""
    size = -(-len(whole) // ranks)
    return range(*(whole.start + min(edge * size, len(whole)) for edge in (rank, rank + 1)))


class Split(NamedTuple):
    """A sequence among ranks."""

    length: int
    ranks: int

    @property
    def size(self) -> int:
        """The tokens in a full shard."""
        return -(-self.length // self.ranks)

    @property
    def block(self) -> int:
        """The tokens in a block: a power of two. A shard's last block may be short."""
        smallest = min(TILE, 1 << (max(self.size // _FEWEST_BLOCKS, 1).bit_length() - 1))
        return max(smallest, 1 << (max(self.size - 1, 0) // _MOST_BLOCKS).bit_length())

    @property
    def blocks(self) -> int:
        """The blocks in a full shard."""
        return -(-self.size // self.block)

    def shard(self, rank: int) -> range:
        return shard(range(self.length), self.ranks, rank)

    def block_lengths(self) -> np.ndarray:
        """`[rank, block]`; 0 beyond a shard's end."""
        lengths = np.clip(self.length - np.arange(self.ranks) * self.size, 0, self.size)
        return np.asarray(lengths[:, None] - np.arange(self.blocks) * self.block).clip(0, self.block)

    def aligned(self, ranks: range) -> np.ndarray:
        """The tokens of these ranks end to end, each shard filled to whole blocks by repeating its last token."""
        within = np.minimum(np.arange(self.blocks * self.block, dtype=np.int32), self.size - 1)
        starts = np.array(ranks, np.int32) * self.size
        tokens: np.ndarray = np.minimum(starts[:, None] + within, self.length - 1).ravel()
        return tokens

    def runs(self, rank: int, wanted: np.ndarray) -> list[range]:
        """The tokens of a shard's wanted blocks, counted within the shard."""
        edges = np.flatnonzero(np.diff(wanted, prepend=False, append=False)) * self.block
        runs = (range(len(self.shard(rank)))[start:stop] for start, stop in edges.reshape(-1, 2))
        return [run for run in runs if run]


def kv_heads_for(heads: range, group: int) -> list[int]:
    """The KV heads to give a call on these query heads.

    A call's query heads must share its KV heads evenly. Where they start or end inside a group, some KV heads are
    listed more than once.
    """
    return [head // group for head in heads[:: math.gcd(group, heads.start, len(heads))]]
