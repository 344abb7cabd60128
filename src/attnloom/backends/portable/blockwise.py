"""Walks the tiles in Python, for libraries that run each operation at once."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from attnloom.arrays import AnyArray, Library
from attnloom.backends.portable.steps import Keys, Queries, Steps, Upstream
from attnloom.backends.protocol import Cotangents, Gradients, Result, Tangents
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Layout, Problem
from attnloom.expr.derivative import read_slopes, score_tangent
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.text import show
from attnloom.schedule.tiles import grids

if TYPE_CHECKING:
    from attnloom.backends.portable.traced import TracedWalk

_SCORES_AT_ONCE = 2**21  # enough to hide Python's share of a step, and few enough to stay near the cache


class Blockwise:
    """All batch entries and heads take each step together, so a tile is visited if any of them needs it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        side = next((x for x in (512, 256, 128) if problem.batch * problem.heads * x * x <= _SCORES_AT_ONCE), 64)
        self.tile = (side, side * max(1, side // problem.q_len))

    def source(self) -> str:
        variant = self.problem.variant
        return "\n".join(f"{name} = {show(getattr(variant, name))}" for name in ("mask", "score", "keep"))

    def forward(self, runtime: Library, inputs: Inputs) -> Result:
        if runtime.name == "jax":
            return self._traced(runtime, inputs).forward()
        walk = _Walk(self.problem, self.tile, runtime, inputs)
        results = []
        with np.errstate(all="ignore"):
            for queries, visits in walk.rows():
                state = walk.steps.start(queries, inputs.sinks)
                for kv_tile, is_partial in visits:
                    state = walk.steps.forward(state, queries, walk.keys(kv_tile), is_partial)
                results.append(walk.steps.finish(state))
        dtypes = self.problem.dtype, self.problem.compute_dtype, self.problem.compute_dtype
        return Result(*map(walk.joined, zip(*results, strict=True), dtypes))

    def backward(
        self, runtime: Library, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        if runtime.name == "jax":
            return self._traced(runtime, inputs).backward(result, cotangents, slots)
        problem, walk = self.problem, _Walk(self.problem, self.tile, runtime, inputs)
        reads = read_slopes(problem.variant.score, slots)
        d_q = []
        d_k, d_v = (
            walk.zero_tiles(1 if problem.shares_kv else problem.batch, problem.kv_heads, dim)
            for dim in (problem.dim, problem.v_dim)
        )
        d_captures = {slot: walk.zeros(problem.captures[slot].shape) for slot in slots}
        with np.errstate(all="ignore"):
            for q_tile, (queries, visits) in enumerate(walk.rows()):
                out, lse, lse_error, d_out = (walk.part(x, 0, q_tile) for x in (*result, cotangents.out))
                d_lse = 0.0 if cotangents.lse is None else walk.part(cotangents.lse, 0, q_tile)
                upstream = Upstream(lse, lse_error, d_out, (out * d_out).sum(axis=-1) - d_lse)
                d_q.append(walk.zeros(tuple(queries.q.shape)))
                for kv_tile, is_partial in visits:
                    step = walk.steps.backward(upstream, queries, walk.keys(kv_tile), reads, is_partial)
                    d_q[-1], d_k[kv_tile], d_v[kv_tile] = d_q[-1] + step.q, d_k[kv_tile] + step.k, d_v[kv_tile] + step.v
                    for read, (index, values) in zip(reads, step.reads, strict=True):
                        slot, total = read.load.attr.slot, d_captures[read.load.attr.slot]
                        d_captures[slot] = runtime.add_at(total, index, values) if index else total + values.sum()
        q, k, v = (walk.joined(tiles, problem.dtype) for tiles in (d_q, d_k, d_v))
        return Gradients(q, k, v, tuple(d_captures.values()))

    def tangent(
        self, runtime: Library, inputs: Inputs, result: Result, tangents: Tangents, slots: tuple[int, ...]
    ) -> Sequence[AnyArray]:
        problem, of_captures = self.problem, score_tangent(self.problem.variant.score, slots, len(inputs.captures))
        if runtime.name == "jax":
            return self._traced(runtime, inputs).tangent(result, tangents, of_captures)
        walk, outs, lses = _Walk(problem, self.tile, runtime, inputs), [], []
        for q_tile, (queries, visits) in enumerate(walk.rows()):
            rows = Result(*(walk.part(x, 0, q_tile) for x in result))
            _, lse, out = walk.steps.start(queries, None)
            for kv_tile, is_partial in visits:
                places = zip(tangents, (0, 1, 1), (q_tile, kv_tile, kv_tile), strict=False)
                parts = [None if x is None else walk.part(x, side, tile) for x, side, tile in places]
                step = walk.steps.tangent(rows, queries, walk.keys(kv_tile), parts, of_captures, is_partial)
                out, lse = out + step[0], lse + step[1]
            outs.append(out)
            lses.append(lse)
        return walk.joined(outs, problem.dtype), walk.joined(lses, problem.compute_dtype)

    def statistics(self, runtime: Library, inputs: Inputs) -> Sequence[AnyArray]:
        if runtime.name == "jax":
            return self._traced(runtime, inputs).statistics()
        walk, rows = _Walk(self.problem, self.tile, runtime, inputs), []
        masses = walk.zero_tiles(self.problem.batch, self.problem.heads)

        def add_mass(masses: list[AnyArray], kv_tile: int, more: AnyArray) -> list[AnyArray]:
            masses[kv_tile] += more
            return masses

        def over_keys(visits: list[tuple[int, bool]], step: Callable[..., Any], state: Any) -> Any:
            return functools.reduce(lambda x, visit: step(visit[0], walk.keys(visit[0]), x), visits, state)

        with np.errstate(all="ignore"):
            for queries, visits in walk.rows():
                sweep = functools.partial(over_keys, visits)
                rows.append(walk.steps.statistics(queries, inputs.sinks, sweep, add_mass, masses)[:2])
        return [walk.joined(tiles, "float32") for tiles in (*zip(*rows, strict=True), masses)]

    def _traced(self, runtime: Library, inputs: Inputs) -> TracedWalk:
        from attnloom.backends.portable.traced import TracedWalk

        return TracedWalk(self.problem, self.tile, runtime, inputs)


class _Walk:
    """One pass over a call's arrays."""

    def __init__(self, problem: Problem, tile: tuple[int, int], runtime: Library, inputs: Inputs) -> None:
        self.problem, self.tile, self.runtime, self.inputs = problem, tile, runtime, inputs
        self.steps = Steps(
            problem, Evaluator(problem.scalars, inputs.captures, runtime, inputs.q, problem.compute_dtype)
        )
        self.counts = (-(-problem.q_len // tile[0]), -(-problem.kv_len // tile[1]))

    def rows(self) -> Iterator[tuple[Queries, list[tuple[int, bool]]]]:
        """Each tile of queries, with the key tiles that it visits and whether each needs the mask."""
        for q_tile, visits in enumerate(self._visits()):
            yield Queries(self._index(0, q_tile), self.part(self.inputs.q, 0, q_tile)), visits

    def keys(self, kv_tile: int) -> Keys:
        return Keys(self._index(1, kv_tile), self.part(self.inputs.k, 1, kv_tile), self.part(self.inputs.v, 1, kv_tile))

    def part(self, array: AnyArray, side: int, tile: int) -> AnyArray:
        tokens = self._in_order(array)[:, :, tile * self.tile[side] : (tile + 1) * self.tile[side]]
        return self.runtime.cast(tokens, self.problem.compute_dtype)

    def zeros(self, shape: tuple[int, ...]) -> AnyArray:
        return self.runtime.full(shape, 0.0, self.problem.compute_dtype, self.inputs.q)

    def zero_tiles(self, batch: int, heads: int, *dim: int) -> list[AnyArray]:
        lengths = (len(self._range(1, tile)) for tile in range(self.counts[1]))
        return [self.zeros((batch, heads, length, *dim)) for length in lengths]

    def joined(self, tiles: Sequence[AnyArray], dtype: str) -> AnyArray:
        token_axis = 2 if self.problem.layout is Layout.BHSD else 1
        whole = self.runtime.xp.concatenate([self._in_order(self.runtime.cast(x, dtype)) for x in tiles], token_axis)
        return self.runtime.contiguous(whole)

    def _in_order(self, array: AnyArray) -> AnyArray:
        return array if self.problem.layout is Layout.BHSD else array.swapaxes(1, 2)

    def _range(self, side: int, tile: int) -> range:
        return range((self.problem.q_len, self.problem.kv_len)[side])[tile * self.tile[side] :][: self.tile[side]]

    def _index(self, side: int, tile: int) -> AnyArray:
        tokens = self._range(side, tile)
        return self.runtime.arange(tokens.start, tokens.stop, self.inputs.q)

    def _visits(self) -> list[list[tuple[int, bool]]]:
        if self.counts == (1, 1) or not self.runtime.can_inspect(self.inputs.captures):
            return [[(kv_tile, True) for kv_tile in range(self.counts[1])]] * self.counts[0]
        full_in: Counter[tuple[int, int]] = Counter()
        schedules = [grid.visited() for grid in grids(self.problem, self.inputs.captures, self.tile)]
        for tiles in schedules:
            for q_tile, kv_tile, is_full in zip(*(x.tolist() for x in tiles), strict=True):
                full_in[q_tile, kv_tile] += is_full
        visits: list[list[tuple[int, bool]]] = [[] for _ in range(self.counts[0])]
        for (q_tile, kv_tile), count in sorted(full_in.items()):
            visits[q_tile].append((kv_tile, count < len(schedules)))
        return visits
