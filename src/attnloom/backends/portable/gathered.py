"""Attention over lists of keys, which are gathered: work and memory follow the lists, not the number of keys."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnloom.arrays import AnyArray, Library
from attnloom.backends.portable.blockwise import Blockwise
from attnloom.backends.portable.lists import Lists
from attnloom.backends.portable.steps import Keys, Queries, SoftmaxState, Steps, Upstream
from attnloom.backends.protocol import ArrayKernels, Cotangents, Gradients, Result
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Layout, Problem
from attnloom.expr.derivative import read_slopes
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import FALSE
from attnloom.schedule.selection import Selection, with_mask

_ELEMENTS_AT_ONCE = 2**22  # of gathered keys, or of scores
_MOST_QUERIES = 128  # that take one gathered list together


class Gathered(Blockwise):
    """`tiled` makes the kernels for what the mask shows beside the lists. Other passes test the lists pair by pair."""

    def __init__(self, problem: Problem, selection: Selection, tiled: Callable[[Problem], ArrayKernels]) -> None:
        super().__init__(problem)
        self.selection = selection
        self._beside = None if selection.beside is FALSE else tiled(with_mask(problem, selection.beside))

    def forward(self, runtime: Library, inputs: Inputs) -> Result:
        walk, problem = _Walk(self.problem, self.selection, runtime, inputs), self.problem
        earlier = self._beside.forward(runtime, inputs) if self._beside else None

        def step(number: Any, results: Any) -> Any:
            steps, queries, keys, _ = walk.chunk(number)
            if earlier is None:
                state = steps.start(queries, inputs.sinks)
            else:
                out, lse, lse_error = (walk.rows(x, queries) for x in earlier)
                row_sum = runtime.xp.where(lse == -math.inf, 0.0, runtime.xp.exp(lse_error))
                state = SoftmaxState(lse, row_sum, out * row_sum[..., None])
            found = steps.finish(steps.forward(state, queries, keys))
            return [walk.added(total, queries, x) for total, x in zip(results, found, strict=True)]

        with np.errstate(all="ignore"):
            results = runtime.fold(0, walk.chunks, step, [walk.zeros(problem.v_dim), walk.zeros(), walk.zeros()])
        dtypes = problem.dtype, problem.compute_dtype, problem.compute_dtype
        return Result(*(walk.result(x[:, :, : problem.q_len], dtype) for x, dtype in zip(results, dtypes, strict=True)))

    def backward(
        self, runtime: Library, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        walk, problem = _Walk(self.problem, self.selection, runtime, inputs), self.problem
        reads = read_slopes(problem.variant.score, slots)

        def step(number: Any, totals: Any) -> Any:
            (d_q, d_k, d_v, d_captures), (steps, queries, keys, at) = totals, walk.chunk(number)
            out, lse, lse_error, d_out = (walk.rows(x, queries) for x in (*result, cotangents.out))
            d_lse = 0.0 if cotangents.lse is None else walk.rows(cotangents.lse, queries)
            upstream = Upstream(lse, lse_error, d_out, (out * d_out).sum(axis=-1) - d_lse)
            found, d_captures = steps.backward(upstream, queries, keys, reads), dict(d_captures)
            for read, (index, values) in zip(reads, found.reads, strict=True):
                slot, total = read.load.attr.slot, d_captures[read.load.attr.slot]
                d_captures[slot] = runtime.add_at(total, index, values) if index else total + values.sum()
            d_k, d_v = runtime.add_at(d_k, at, found.k), runtime.add_at(d_v, at, found.v)
            return walk.added(d_q, queries, found.q), d_k, d_v, d_captures

        def zeros(shape: tuple[int, ...]) -> AnyArray:
            return runtime.full(shape, 0.0, problem.compute_dtype, inputs.q)

        of_captures = {slot: zeros(problem.captures[slot].shape) for slot in slots}
        with np.errstate(all="ignore"):
            shapes = ((1, *x.shape[1:]) if problem.shares_kv else x.shape for x in (problem.k, problem.v))
            first = walk.zeros(problem.dim), *map(zeros, shapes), of_captures
            d_q, d_k, d_v, of_captures = runtime.fold(0, walk.chunks, step, first)
        vectors = [walk.result(x, problem.compute_dtype) for x in (d_q[:, :, : problem.q_len], d_k, d_v)]
        captures = [of_captures[slot] for slot in slots]
        if self._beside:
            more = self._beside.backward(runtime, inputs, result, cotangents, slots)
            vectors = [x + runtime.cast(y, problem.compute_dtype) for x, y in zip(vectors, more, strict=False)]
            captures = [x + y for x, y in zip(captures, more.captures, strict=True)]
        q, k, v = (runtime.cast(x, problem.dtype) for x in vectors)
        return Gradients(q, k, v, tuple(captures))


class _Walk:
    """One pass over a call's arrays, a chunk of runs at a time. Queries that see nothing fill the last chunk."""

    def __init__(self, problem: Problem, selection: Selection, runtime: Library, inputs: Inputs) -> None:
        self._problem, self._runtime, self._inputs = problem, runtime, inputs
        self._lists = Lists(
            problem, selection, Evaluator(problem.scalars, inputs.captures, runtime, inputs.q, problem.compute_dtype)
        )
        sizes = range(min(_MOST_QUERIES, problem.q_len), 0, -1)
        self._run = next(size for size in sizes if selection.q_block >= problem.q_len or selection.q_block % size == 0)
        per_key = max(self._lists.units * max(problem.dim, problem.v_dim), problem.heads * self._run)
        runs = -(-problem.q_len // self._run)
        self._runs = min(runs, max(1, _ELEMENTS_AT_ONCE // (problem.batch * self._lists.length * per_key)))
        self.chunks = -(-runs // self._runs)
        self._b, self._h = self._range(problem.batch * self._runs) // self._runs, self._range(problem.heads)

    def chunk(self, number: Any) -> tuple[Steps, Queries, Keys, tuple[AnyArray, ...]]:
        """With where the keys came from. The queries' index is `[run, query]`, and may pass the length."""
        problem, xp = self._problem, self._runtime.xp
        runs = number * self._runs + self._range(len(self._b)) % self._runs
        q_idx = runs[:, None] * self._run + self._range(self._run)
        kv_idx, exists = self._lists.keys(self._b, q_idx[:, 0], problem.kv_len)
        b = self._b[:, None, None] * (not problem.shares_kv)
        at = tuple(xp.broadcast_to(x, kv_idx.shape) for x in (b, self._lists.kv_heads, kv_idx))
        k, v = (self._read(x, at) for x in (self._inputs.k, self._inputs.v))
        steps, keys = self._lists.steps(self._b, q_idx, Keys(kv_idx, k, v, exists))
        queries = Queries(q_idx, self.rows(self._inputs.q, Queries(q_idx, None)))
        return steps, queries, keys._replace(exists=keys.exists & (q_idx < problem.q_len)[:, None, :, None]), at

    def rows(self, array: AnyArray, queries: Queries) -> AnyArray:
        """Those of an array that is laid out like q."""
        return self._read(array, self._at(self._runtime.xp.clip(queries.index, 0, self._problem.q_len - 1)))

    def zeros(self, *dim: int) -> AnyArray:
        shape = self._problem.batch, self._problem.heads, self.chunks * self._runs * self._run, *dim
        return self._runtime.full(shape, 0.0, self._problem.compute_dtype, self._inputs.q)

    def added(self, total: AnyArray, queries: Queries, rows: AnyArray) -> AnyArray:
        """`total` comes from `zeros`."""
        at = tuple(self._runtime.xp.broadcast_to(x, rows.shape[:3]) for x in self._at(queries.index))
        return self._runtime.add_at(total, at, rows)

    def result(self, array: AnyArray, dtype: str) -> AnyArray:
        return self._runtime.contiguous(self._swapped(self._runtime.cast(array, dtype)))

    def _at(self, q_idx: AnyArray) -> tuple[AnyArray, ...]:
        return self._b[:, None, None], self._h[None, :, None], q_idx[:, None, :]

    def _read(self, array: AnyArray, at: tuple[AnyArray, ...]) -> AnyArray:
        b, *rest = at
        found = self._runtime.take(self._swapped(array), (b if array.shape[0] > 1 else b * 0, *rest))
        return self._runtime.cast(found, self._problem.compute_dtype)

    def _swapped(self, array: AnyArray) -> AnyArray:
        return array if self._problem.layout is Layout.BHSD else array.swapaxes(1, 2)

    def _range(self, count: int) -> AnyArray:
        return self._runtime.arange(0, count, self._inputs.q)
