"""Rows that a task will soon need, fetched into the cache a few at a time while it multiplies.

Under a sparse mask each row is used only briefly, and waiting for memory would take a fifth of the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from attnloom.backends.cpu.memory import LINE, Pointer, ceil_div
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.vector import I8, Index, Value, Variable, loop, minimum, when

Meanwhile: TypeAlias = Callable[[int], None]  # runs before that many rows of a product

COPY_AHEAD = 8  # tokens


def fetching(row: Callable[[Index, int], Value], later: Pointer, level: int) -> Callable[[Index, int], Value]:
    """Reads a token's features, and meanwhile fetches the same of a later one into that level of the cache."""

    def features(first: Index, count: int) -> Value:
        for feature in range(0, count, LINE // later.kind.size):
            later.prefetch(first + feature, level)
        return row(first, count)

    return features


class Stream:
    def __init__(self, dim: int, row_at: Callable[[Value], Pointer]) -> None:
        self._dim, self._row_at = dim, row_at
        self._next, self._stop = Variable(0), Variable(0)

    def aim(self, start: Index, stop: Index) -> None:
        self._next.value, self._stop.value = start, stop

    def fetch(self, rows: int) -> None:
        with when(self._next.value < self._stop.value):
            stop = minimum(self._next.value + rows, self._stop.value)
            with loop(self._next.value, stop) as number:
                row = self._row_at(number)
                for offset in range(0, self._dim * row.kind.size, LINE):
                    row.view(I8).prefetch(offset)
            self._next.value = stop


class Lookahead:
    """The streams of a panel. They are added before its tile step is written."""

    def __init__(self, signature: Signature) -> None:
        self._block = signature.block
        self._patches_per_tile = 1 if signature.gathers else 6  # a tile is fetched over this many patches
        self.tiles: list[Stream] = []  # of keys and values
        self.blocks: list[Stream] = []  # of the panel's own rows, a block for each patch

    def among_keys(self, rows: int) -> None:
        """For a product with a row for each key."""
        for stream in self.tiles:
            stream.fetch(ceil_div(rows, self._patches_per_tile))

    def among_features(self, dim: int) -> Meanwhile:
        """For a product with `dim` rows."""

        def fetch(rows: int) -> None:
            for stream in self.blocks:
                stream.fetch(ceil_div(self._block * min(rows, dim), dim))

        return fetch
