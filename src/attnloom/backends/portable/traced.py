"""Walks the tiles in JAX's own loops, so that the program's size does not grow with the length."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from attnloom.arrays import Library
from attnloom.backends.portable.steps import Keys, Queries, SoftmaxState, Steps, Upstream
from attnloom.backends.protocol import Cotangents, Gradients, Result, Tangents
from attnloom.backends.traced_schedule import KEYS, QUERIES, TracedSchedule, padded, trimmed, with_ends
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Problem
from attnloom.expr.derivative import read_slopes
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Node

if TYPE_CHECKING:
    from attnloom.backends.portable.paged import PagedWalk

T = TypeVar("T")


def row_deltas(result: Result, cotangents: Cotangents) -> Array:
    """What each row's gradient to a weight is measured from."""
    delta: Array = (result.out.astype(result.lse.dtype) * cotangents.out.astype(result.lse.dtype)).sum(-1)
    return delta if cotangents.lse is None else delta - cotangents.lse


def walk_pages(walk: PagedWalk) -> SoftmaxState:
    size = walk.tile[1]
    count = (walk.kv_lengths.max() + (size - 1)) // size

    def step(tile: Array, state: SoftmaxState) -> Any:
        return jax.lax.cond(walk.sees(tile * size), walk.step, lambda first, same: same, tile * size, state)

    return jax.lax.fori_loop(jnp.zeros_like(count), count, step, walk.start())  # type: ignore[no-any-return]


class TracedWalk:
    """One pass. All batch entries and heads take each step together, so a tile is visited if any needs it."""

    def __init__(self, problem: Problem, tile: tuple[int, int], runtime: Library, inputs: Inputs) -> None:
        self.lengths = problem.q_len, problem.kv_len
        self.tile = min(tile[0], problem.q_len), min(tile[1], problem.kv_len)
        self.problem, self.runtime, self.sinks = with_ends(problem, self.tile), runtime, inputs.sinks
        evaluate = Evaluator(self.problem.scalars, inputs.captures, runtime, inputs.q, problem.compute_dtype)
        self.steps, self.schedule = Steps(self.problem, evaluate), TracedSchedule(self.problem, evaluate, self.tile)
        self.q, self.k, self.v = self._cut(inputs.q, QUERIES), self._cut(inputs.k, KEYS), self._cut(inputs.v, KEYS)

    def forward(self) -> Result:
        def row(tile: Array) -> tuple[Array, Array, Array]:
            queries = self._queries(tile)
            state = self.steps.start(queries, self.sinks)
            state = self._over_keys(tile, lambda _, keys, state: self.steps.forward(state, queries, keys), state)
            out, lse, lse_error = self.steps.finish(state)
            return out.astype(self.q.dtype), lse, lse_error

        rows = jax.lax.map(row, jnp.arange(len(self.q), dtype=jnp.int32))
        return Result(*(self._joined(x, QUERIES) for x in rows))

    def backward(self, result: Result, cotangents: Cotangents, slots: tuple[int, ...]) -> Gradients:
        problem, dtype = self.problem, self.problem.compute_dtype
        reads = read_slopes(problem.variant.score, slots)
        rows = result.lse, result.lse_error, cotangents.out, row_deltas(result, cotangents)
        saved = [self._cut(x, QUERIES) for x in rows]

        def row(totals: Any, tile: Array) -> tuple[Any, Array]:
            queries = self._queries(tile)
            lse, lse_error, d_out, delta = (x[tile] for x in saved)
            upstream = Upstream(lse, lse_error, d_out.astype(dtype), delta)

            def add(kv_tile: Array, keys: Keys, sums: Any) -> Any:
                d_q, (d_k, d_v, d_captures) = sums
                step, d_captures = self.steps.backward(upstream, queries, keys, reads), dict(d_captures)
                for read, (index, values) in zip(reads, step.reads, strict=True):
                    slot, total = read.load.attr.slot, d_captures[read.load.attr.slot]
                    d_captures[slot] = self.runtime.add_at(total, index, values) if index else total + values.sum()
                return d_q + step.q, (_added(d_k, kv_tile, step.k), _added(d_v, kv_tile, step.v), d_captures)

            d_q, totals = self._over_keys(tile, add, (jnp.zeros_like(queries.q), totals))
            return totals, d_q.astype(self.q.dtype)

        batch = 1 if problem.shares_kv else problem.batch
        d_k, d_v = (jnp.zeros((len(x), batch, *x.shape[2:]), dtype) for x in (self.k, self.v))
        totals = d_k, d_v, {slot: jnp.zeros(problem.captures[slot].shape, dtype) for slot in slots}
        (d_k, d_v, d_captures), d_q = jax.lax.scan(row, totals, jnp.arange(len(self.q), dtype=jnp.int32))
        d_k, d_v = (self._joined(x.astype(self.q.dtype), KEYS) for x in (d_k, d_v))
        return Gradients(self._joined(d_q, QUERIES), d_k, d_v, tuple(d_captures[slot] for slot in slots))

    def tangent(self, result: Result, tangents: Tangents, of_captures: Node) -> tuple[Array, Array]:
        dtype, saved = self.problem.compute_dtype, [self._cut(x, QUERIES) for x in result]
        cut = [
            None if x is None else self._cut(x, side)
            for x, side in zip(tangents[:3], (QUERIES, KEYS, KEYS), strict=True)
        ]

        def row(tile: Array) -> tuple[Array, Array]:
            queries, rows = self._queries(tile), Result(*(x[tile].astype(dtype) for x in saved))

            def add(kv_tile: Array, keys: Keys, sums: Any) -> Any:
                places = zip(cut, (tile, kv_tile, kv_tile), strict=True)
                parts = [None if x is None else x[place].astype(dtype) for x, place in places]
                return tuple(map(jnp.add, sums, self.steps.tangent(rows, queries, keys, parts, of_captures)))

            out, lse = self._over_keys(tile, add, tuple(map(jnp.zeros_like, rows[:2])))
            return out.astype(self.q.dtype), lse

        out, lse = jax.lax.map(row, jnp.arange(len(self.q), dtype=jnp.int32))
        return self._joined(out, QUERIES), self._joined(lse, QUERIES)

    def statistics(self) -> list[Array]:
        def row(masses: Array, tile: Array) -> tuple[Array, Any]:
            over_keys = functools.partial(self._over_keys, tile)
            *rows, masses = self.steps.statistics(self._queries(tile), self.sinks, over_keys, _added, masses)
            return masses, rows

        masses = jnp.zeros((len(self.k), *self.q.shape[1:3], self.tile[KEYS]), self.problem.compute_dtype)
        masses, rows = jax.lax.scan(row, masses, jnp.arange(len(self.q), dtype=jnp.int32))
        found = *(self._joined(x, QUERIES) for x in rows), self._joined(masses, KEYS)
        return [x.astype(jnp.float32) for x in found]

    def _over_keys(self, q_tile: Array, step: Callable[[Array, Keys, T], T], carry: T) -> T:
        """Take a step for each tile of keys that this tile of queries visits."""
        is_visited = self.schedule.classes(QUERIES, q_tile)[0].any((0, 1))
        visits = jnp.nonzero(is_visited, size=len(is_visited))[0].astype(jnp.int32)

        def visit(kv_tile: Array, carry: T) -> T:
            k, v = (x[kv_tile].astype(self.problem.compute_dtype) for x in (self.k, self.v))
            return step(kv_tile, Keys(self._index(KEYS, kv_tile), k, v), carry)

        def body(number: Array, carry: T) -> Any:
            kv_tile = visits[number]
            if not self.schedule.plan.scans:
                return visit(kv_tile, carry)
            return jax.lax.cond(self._has_pair(q_tile, kv_tile), visit, lambda _, same: same, kv_tile, carry)

        def guarded(number: Array, carry: T) -> Any:
            return jax.lax.cond(number < is_visited.sum(), body, lambda _, same: same, number, carry)

        if self.runtime.is_differentiated:  # reverse mode needs a fixed count of steps, and must not keep their scores
            return jax.lax.fori_loop(0, len(visits), jax.checkpoint(guarded), carry)  # type: ignore[no-any-return]
        return jax.lax.fori_loop(0, is_visited.sum(), body, carry)  # type: ignore[no-any-return]

    def _has_pair(self, q_tile: Array, kv_tile: Array) -> Array:
        b, h = (jnp.arange(count) for count in self.schedule.copies)
        axes = jnp.ix_(b, h, self._index(QUERIES, q_tile), self._index(KEYS, kv_tile))
        known = dict(zip((BATCH, HEAD, Q_INDEX, KV_INDEX), axes, strict=True))
        return jnp.any(self.steps.evaluate([self.problem.variant.mask], known)[0])

    def _queries(self, tile: Array) -> Queries:
        return Queries(self._index(QUERIES, tile), self.q[tile].astype(self.problem.compute_dtype))

    def _index(self, side: int, tile: Array) -> Array:
        return tile * self.tile[side] + jnp.arange(self.tile[side], dtype=jnp.int32)

    def _cut(self, array: Array, side: int) -> Array:
        """As `[tile, batch, head, token, ...]`."""
        whole = padded(array, self.problem.layout, self.tile[side])
        return jnp.moveaxis(whole.reshape(*whole.shape[:2], -1, self.tile[side], *whole.shape[3:]), 2, 0)

    def _joined(self, tiles: Array, side: int) -> Array:
        whole = jnp.moveaxis(tiles, 0, 2).reshape(*tiles.shape[1:3], -1, *tiles.shape[4:])
        return trimmed(whole, self.problem.layout, self.lengths[side])


def _added(tiles: Array, tile: Array, values: Array) -> Array:
    """XLA does this in place, and faster than a scatter."""
    updated: Array = jax.lax.dynamic_update_index_in_dim(tiles, tiles[tile] + values, tile, 0)
    return updated
