"""The schedule in scalar memory: a few words for each tile, built on the device from this call's arrays.

A row keeps its longest gaps and its longest runs of full tiles. A gap that it has no room for is visited under the
mask, and so is a full tile that it has no room for.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from attnloom.backends.tpu.tiling import FULL_RUNS, GAPS, ROW_WORDS
from attnloom.backends.traced_schedule import TracedSchedule

_TILES_AT_ONCE = 2**22


def build_rows(schedule: TracedSchedule, side: int) -> Array:
    """`[batch, head, tile, word]` for the tiles of one side, over the schedule's copies."""
    others = jnp.arange(schedule.counts[1 - side], dtype=jnp.int32)

    def row(tile: Array) -> Array:
        is_visited, is_full = schedule.classes(side, tile)
        stop = jnp.where(is_visited, others + 1, 0).max(-1, keepdims=True)
        gaps, full_runs = _longest_runs(~is_visited & (others < stop), GAPS), _longest_runs(is_full, FULL_RUNS)
        return jnp.concatenate([stop - gaps[1].sum(-1, keepdims=True), *gaps, *full_runs], -1, dtype=jnp.int32)

    together = max(1, _TILES_AT_ONCE // (len(others) * schedule.copies[0] * schedule.copies[1]))
    tiles = jnp.arange(schedule.counts[side], dtype=jnp.int32)
    rows = jax.vmap(row)(tiles) if together >= len(tiles) else jax.lax.map(row, tiles, batch_size=together)
    return jnp.moveaxis(rows, 0, 2)


def _longest_runs(flags: Array, count: int) -> tuple[Array, Array]:
    """The starts, ascending, and the lengths of that many runs of True along the last axis. Some may be empty."""
    flags = jnp.pad(flags, ((0, 0), (0, 0), (0, count)))
    places = jnp.arange(flags.shape[-1], dtype=jnp.int32)
    stops = jax.lax.cummin(jnp.where(flags, places[-1], places), axis=2, reverse=True)
    lengths, starts = jax.lax.top_k(jnp.where(flags & ~jnp.roll(flags, 1, -1), stops - places, 0), count)
    return jax.lax.sort_key_val(starts, lengths)


class Row(NamedTuple):
    """One row, as a kernel and its index maps read it."""

    words: Any  # all rows, flat, since scalar memory pads every further axis
    first: Array

    @staticmethod
    def at(words: Any, shape: tuple[int, ...], b: Array, h: Array, tile: Array) -> Row:
        copy = (b if shape[0] > 1 else 0) * shape[1] + (h if shape[1] > 1 else 0)
        return Row(words, (copy * shape[2] + tile) * ROW_WORDS)

    @property
    def steps(self) -> Array:
        return self.words[self.first]  # type: ignore[no-any-return]

    def tile(self, step: Array) -> Array:
        """A step past the last names the last tile again, so that nothing is fetched for it."""
        tile = jnp.maximum(jnp.minimum(step, self.steps - 1), 0)
        for start, length in self._runs(1, GAPS):
            tile += jnp.where(tile >= start, length, jnp.int32(0))
        return tile

    def is_full(self, tile: Array) -> Array:
        is_full: Array = jnp.bool_(False)
        for start, length in self._runs(1 + 2 * GAPS, FULL_RUNS):
            is_full |= (start <= tile) & (tile < start + length)
        return is_full

    def _runs(self, word: int, count: int) -> list[tuple[Array, Array]]:
        first = self.first + word
        return [(self.words[first + run], self.words[first + count + run]) for run in range(count)]
