"""Rows that a task will soon need, fetched into the cache a few at a time while it multiplies.

Under a sparse mask each row is used only briefly, and waiting for memory would take a fifth of the time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from attnloom.backends.cpu.memory import LINE, Pointer, ceil_div
from attnloom.backends.cpu.signature import BLOCK
from attnloom.backends.cpu.vector import I8, Index, Value, Variable, loop, when

Meanwhile: TypeAlias = Callable[[int], None]  # runs before that many rows of a product


class Stream:
    def __init__(self, row_bytes: int) -> None:
        self._row_bytes = row_bytes
        self._address, self._stride, self._rows = Variable(0), Variable(0), Variable(0)

    def aim(self, first: Pointer, stride: Value, rows: Index) -> None:
        """The rows need not exist."""
        self._address.value, self._stride.value, self._rows.value = first.address, stride * first.kind.size, rows

    def fetch(self, rows: int) -> None:
        with when(self._rows.value > 0):
            with loop(0, rows):
                row = Pointer.at(self._address.value, I8)
                for offset in range(0, self._row_bytes, LINE):
                    row.prefetch(offset)
                self._address.value += self._stride.value
            self._rows.value -= rows


class Lookahead:
    """The streams of a panel. They are added before its tile step is written."""

    _PATCHES_PER_TILE = 6  # a tile is fetched over this many patches

    def __init__(self) -> None:
        self.tiles: list[Stream] = []  # of keys and values
        self.blocks: list[Stream] = []  # of the panel's own rows, a block for each patch

    def among_keys(self, rows: int) -> None:
        """For a product with a row for each key."""
        for stream in self.tiles:
            stream.fetch(ceil_div(rows, self._PATCHES_PER_TILE))

    def among_features(self, dim: int) -> Meanwhile:
        """For a product with `dim` rows."""

        def fetch(rows: int) -> None:
            for stream in self.blocks:
                stream.fetch(ceil_div(BLOCK * min(rows, dim), dim))

        return fetch
