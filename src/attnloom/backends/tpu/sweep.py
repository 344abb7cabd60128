"""The grid that all three kernels share: a tile of one side stays in place while the other side's stream past it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from attnloom.backends.tpu.runs import Row
from attnloom.backends.traced_schedule import KEYS
from attnloom.call.problem import Problem

_enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


class Tokens(NamedTuple):
    """One side's arrays, or their blocks. A batch or head axis may be shorter than the call's."""

    vectors: tuple[Any, ...]  # [batch, head, token, dim]
    # Each [batch, head, value, token], or None. A kernel gets the resident side's with the last two axes swapped, so
    # that the values of either side broadcast against a tile as they lie.
    values: Any = None  # the variant's, as int32 bit patterns
    saved: Any = None  # float32; of queries only


class Visit(NamedTuple):
    """Where a kernel is in the grid."""

    head: Array
    is_first: Array  # of this head's steps
    is_last: Array
    starts_tile: Array  # see `_entry_and_head`
    ends_tile: Array
    is_due: Array  # False for the steps that only a longer row needs
    is_full: Array


@dataclasses.dataclass(frozen=True)
class Sweep:
    problem: Problem
    tile: tuple[int, int]
    side: int  # the one that stays
    rows: Array

    @property
    def _heads_together(self) -> int:
        return self.problem.group if self.side == KEYS else 1

    @property
    def _entries_together(self) -> int:
        return self.problem.batch if self.side == KEYS and self.problem.shares_kv else 1

    def _entry_and_head(self, b: Array, outer: Array, inner: Array) -> tuple[Array, Array]:
        """A tile of keys stays in place for all the batch entries and query heads that share it."""
        if self._entries_together > 1:
            b, inner = (divide(inner, jnp.int32(self._heads_together)) for divide in (jax.lax.div, jax.lax.rem))
        return b, outer * self._heads_together + inner

    def run(
        self, kernel: Callable[..., None], own: Tokens, other: Tokens, sinks: Array | None, outputs: Any, scratch: Any
    ) -> Any:
        """Call `kernel(visit, own, other, sinks, outputs, scratch)` on references.

        Outputs are `[batch, head, token, width]` for the resident side. `scratch` holds widths.
        """
        problem, size = self.problem, self.tile[self.side]
        own = Tokens(own.vectors, *(None if x is None else x.swapaxes(2, 3) for x in own[1:]))
        of_other = functools.partial(self._block, is_resident=False)
        specs = (
            jax.tree.map(self._block, own),
            Tokens(
                jax.tree.map(of_other, other.vectors), *jax.tree.map(functools.partial(of_other, axis=3), other[1:])
            ),
            None if sinks is None else pl.BlockSpec(memory_space=pltpu.SMEM),
        )
        # Flat lists, since Pallas reads None as a default and not as an absent operand.
        arrays, in_tree = jax.tree.flatten((own, other, sinks))
        results, out_tree = jax.tree.flatten(outputs)
        widths, scratch_tree = jax.tree.flatten(scratch)

        def body(words: Any, *references: Any) -> None:
            rest = iter(references)
            given, written, kept = (
                jax.tree.unflatten(tree, [next(rest) for _ in leaves])
                for tree, leaves in ((in_tree, arrays), (out_tree, results), (scratch_tree, widths))
            )
            kernel(self._visit(words), *given, written, kept)

        with _enable_x64(False):
            longest = jnp.maximum(self.rows[..., 0].max(), 1)
            entries, heads = self._entries_together, self._heads_together
            grid = pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=(problem.batch // entries, problem.heads // heads, self.rows.shape[2], entries * heads, longest),
                in_specs=jax.tree.leaves(specs),
                out_specs=[self._block(x) for x in results],
                scratch_shapes=[pltpu.VMEM((size, width), jnp.float32) for width in widths],
            )
            parameters = pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2)
            call = pl.pallas_call(body, results, grid_spec=grid, compiler_params=parameters, name="attnloom")
            return jax.tree.unflatten(out_tree, call(self.rows.ravel(), *arrays))

    def _block(self, array: Any, is_resident: bool = True, axis: int = 2) -> Any:
        """`axis` is that of the tokens."""
        batch, heads = array.shape[:2]
        size, heads_each = self.tile[self.side if is_resident else 1 - self.side], self.problem.heads // heads

        def place(b: Array, outer: Array, tile: Array, inner: Array, step: Array, words: Any) -> tuple[Any, ...]:
            (b, head), zero = self._entry_and_head(b, outer, inner), jnp.int32(0)
            if not is_resident:
                tile = Row.at(words, self.rows.shape, b, head, tile).tile(step)
            within = (tile, zero) if axis == 2 else (zero, tile)
            return b if batch > 1 else zero, jax.lax.div(head, jnp.int32(heads_each)), *within

        return pl.BlockSpec((None, None, *((size, array.shape[3]) if axis == 2 else (array.shape[2], size))), place)

    def _visit(self, words: Any) -> Visit:
        b, outer, tile, inner, step = map(pl.program_id, range(5))
        b, head = self._entry_and_head(b, outer, inner)
        row = Row.at(words, self.rows.shape, b, head, tile)
        is_first, is_last = step == 0, step == pl.num_programs(4) - 1
        ends = is_first & (inner == 0), is_last & (inner == self._entries_together * self._heads_together - 1)
        return Visit(head, is_first, is_last, *ends, step < row.steps, row.is_full(row.tile(step)))
