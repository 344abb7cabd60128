"""Paged attention in the framework's own array operations. No shape depends on the lengths or the table."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnloom.arrays import AnyArray, Library
from attnloom.backends.portable.blockwise import Blockwise
from attnloom.backends.portable.lists import Lists
from attnloom.backends.portable.steps import Keys, Queries, SoftmaxState, Steps
from attnloom.backends.protocol import Result
from attnloom.call.arguments import Inputs
from attnloom.call.pages import check_values
from attnloom.call.problem import Problem, Scale
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, FALSE, HEAD, KV_INDEX, Q_INDEX, SCORE, Node
from attnloom.schedule.selection import Selection, selection, with_mask

_QUERIES_AT_ONCE, _KEYS_AT_ONCE = 32, 256


class PagedBlockwise(Blockwise):
    """Each request's queries are cut into tiles, and the tiles of all requests form the batch of every step."""

    def __init__(self, problem: Problem) -> None:
        self._lists = selection(problem)
        self.problem = with_mask(problem, self._lists.beside) if self._lists else problem
        is_uniform = problem.paged.q_lengths is None and not problem.deterministic
        self.tile = (1 if is_uniform or self._lists else _QUERIES_AT_ONCE, _KEYS_AT_ONCE)

    def forward(self, runtime: Library, inputs: Inputs) -> Result:
        is_on_host = runtime.name != "jax" and check_values(self.problem, runtime, inputs.captures)
        with np.errstate(all="ignore"):
            walk = PagedWalk(self.problem, self.tile, runtime, inputs)
            state = walk.start() if self.problem.variant.mask is FALSE else self._over_tiles(walk, is_on_host)
            return walk.finish(walk.over_lists(self._lists, state) if self._lists else state)

    def _over_tiles(self, walk: PagedWalk, is_on_host: bool) -> SoftmaxState:
        if walk.runtime.name == "jax":
            from attnloom.backends.portable.traced import walk_pages

            return walk_pages(walk)
        state, longest = walk.start(), int(walk.kv_lengths.max()) if is_on_host else self.problem.kv_len
        for first in range(0, longest, self.tile[1]):
            if not is_on_host or walk.sees(first):
                state = walk.step(first, state)
        return state


@dataclass(frozen=True, slots=True)
class _RaggedSteps(Steps):
    """Batch entry `i` is a tile of request `requests[i]`, and the queries' index is `[tile, token]`."""

    requests: AnyArray

    def indices(self, queries: Queries, kv_idx: AnyArray) -> dict[Node, AnyArray]:
        return {
            BATCH: self.requests[:, None, None, None],
            HEAD: self.library.arange(0, self.problem.heads, queries.q)[None, :, None, None],
            Q_INDEX: queries.index[:, None, :, None],
            KV_INDEX: kv_idx[None, None, None, :],
        }

    def _leaves(self, queries: Queries, keys: Keys) -> dict[Node, AnyArray]:
        scores = self._times(queries.q, keys.k.swapaxes(-1, -2)) * self.problem.scale
        return {SCORE: scores, **self.indices(queries, keys.index)}


class PagedWalk:
    """One pass over a call's arrays. Every index is clamped, since an accelerator cannot raise."""

    def __init__(self, problem: Problem, tile: tuple[int, int], runtime: Library, inputs: Inputs) -> None:
        self.problem, self.tile, self.runtime, self.inputs = problem, tile, runtime, inputs
        xp, paging, tokens = runtime.xp, problem.paged, problem.q.shape[2]
        if paging.q_lengths is None:
            q_lengths, tile_count = xp.ones_like(self._range(paging.requests)), paging.requests
        else:
            q_lengths = xp.clip(inputs.captures[paging.q_lengths], 0, tokens)
            tile_count = min(tokens, tokens // tile[0] + paging.requests)
        tiles_each = (q_lengths + (tile[0] - 1)) // tile[0]
        starts, first_tiles = (xp.cumsum(x, 0) - x for x in (q_lengths, tiles_each))

        def owner(firsts: AnyArray, items: AnyArray) -> AnyArray:
            return xp.searchsorted(firsts, items, side="right") - 1

        self.requests = requests = owner(first_tiles, self._range(tile_count))
        q_idx = ((self._range(tile_count) - first_tiles[requests]) * tile[0])[:, None] + self._range(tile[0])
        self.is_query = q_idx < q_lengths[requests][:, None]
        kv_lengths = xp.clip(inputs.captures[paging.kv_lengths], 0, paging.capacity)[requests]
        self.kv_lengths = xp.where(self.is_query[:, 0], kv_lengths, 0)
        q = runtime.take(inputs.q[0], (xp.clip(starts[requests][:, None] + q_idx, 0, tokens - 1),))
        self.queries = Queries(q_idx, runtime.cast(q, problem.compute_dtype).swapaxes(1, 2))
        evaluate = Evaluator(problem.scalars, inputs.captures, runtime, inputs.q, problem.compute_dtype)
        self.steps = _RaggedSteps(problem, evaluate, requests)

        of_token = owner(starts, self._range(tokens))
        within = self._range(tokens) - starts[of_token]
        self.has_request = within < q_lengths[of_token]
        self.places = (xp.clip(first_tiles[of_token] + within // tile[0], 0, tile_count - 1), within % tile[0])

    def start(self) -> SoftmaxState:
        return self.steps.start(self.queries, self.inputs.sinks)

    def sees(self, first: int | AnyArray) -> AnyArray:
        """Whether any query sees a key of the tile that starts there."""
        kv_idx = first + self._range(self.tile[1])
        (visible,) = self.steps.evaluate([self.problem.variant.mask], self.steps.indices(self.queries, kv_idx))
        exists = self.is_query[:, None, :, None] & (kv_idx < self.kv_lengths[:, None, None, None])
        return (visible & exists).any()

    def step(self, first: int | AnyArray, state: SoftmaxState) -> SoftmaxState:
        """Attend to the tile of keys that starts at index `first`."""
        kv_idx = first + self._range(self.tile[1])
        exists = (kv_idx < self.kv_lengths[:, None])[:, None]
        k, v = self._loaded(self._range(self.problem.kv_heads)[:, None], kv_idx, exists)
        return self.steps.forward(state, self.queries, Keys(kv_idx, k, v, exists[:, None]))

    def over_lists(self, selection: Selection, state: SoftmaxState) -> SoftmaxState:
        """Attend to the listed keys. Each tile has one query."""
        lists, q_idx = Lists(self.problem, selection, self.steps.evaluate), self.queries.index
        listed, counts = lists.keys(self.requests, q_idx[:, 0], self.kv_lengths[:, None, None, None])
        size = min(self.tile[1], lists.length)

        def step(number: Any, state: SoftmaxState) -> SoftmaxState:
            places = number * size + self._range(size)
            kv_idx, exists = (x[..., places % lists.length] for x in (listed, counts))
            exists = exists & (places < lists.length)
            keys = Keys(kv_idx, *self._loaded(lists.kv_heads, kv_idx, exists), exists)
            steps, keys = lists.steps(self.requests, q_idx, keys)
            return steps.forward(state, self.queries, keys)

        return self.runtime.fold(0, -(-lists.length // size), step, state)  # type: ignore[no-any-return]

    def _loaded(self, kv_head: AnyArray, kv_idx: AnyArray, exists: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Keys and values, or zeros where none exists. The arguments broadcast to `[tile, head, key]`."""
        runtime, paging = self.runtime, self.problem.paged
        xp, (pages, _, page_size, _) = runtime.xp, self.problem.k.shape
        read, page = xp.where(exists, kv_idx, 0), self.requests[:, None, None]
        if paging.table is not None:
            page = xp.clip(runtime.take(self.inputs.captures[paging.table], (page, read // page_size)), 0, pages - 1)

        def load(pool: AnyArray, scale: Scale) -> AnyArray:
            at = page, read % page_size, kv_head
            stored = runtime.cast(runtime.take(pool, at), self.problem.compute_dtype)
            if scale.slot is not None:
                scales = runtime.take(xp.broadcast_to(self.inputs.captures[scale.slot], pool.shape[:3]), at)
                stored = stored * runtime.cast(scales, self.problem.compute_dtype)[..., None]
            elif scale.factor != 1:
                stored = stored * scale.factor
            return xp.where(exists[..., None], stored, 0.0)

        return load(self.inputs.k, paging.k_scale), load(self.inputs.v, paging.v_scale)

    def finish(self, state: SoftmaxState) -> Result:
        runtime, sinks = self.runtime, self.inputs.sinks
        out, lse, error = (runtime.take(x.swapaxes(1, 2), self.places) for x in self.steps.finish(state))
        out = runtime.cast(runtime.xp.where(self.has_request[:, None, None], out, 0.0), self.problem.dtype)
        lse = runtime.xp.where(self.has_request[:, None], lse, -math.inf if sinks is None else sinks)
        error = runtime.xp.where(self.has_request[:, None], error, 0.0)
        return Result(*(runtime.contiguous(x[None]) for x in (out, lse, error)))

    def _range(self, count: int) -> AnyArray:
        return self.runtime.arange(0, count, self.inputs.q)
