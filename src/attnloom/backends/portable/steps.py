"""The tile step of each pass, in any array library's own operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from attnloom.arrays import AnyArray, Library
from attnloom.backends.protocol import Result
from attnloom.call.problem import Problem
from attnloom.expr.derivative import ReadSlope, score_slope
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, Node


class Queries(NamedTuple):
    """A tile of queries. Arrays are `[batch, head, token, ...]` in the compute dtype, here and below."""

    index: AnyArray
    q: AnyArray


class Keys(NamedTuple):
    index: AnyArray
    k: AnyArray
    v: AnyArray
    exists: AnyArray | None = None  # False for keys that only fill the tile; it broadcasts against the scores


# Folds `step(kv_tile, keys, state)` over the key tiles that some queries visit.
OverKeys: TypeAlias = Callable[[Callable[[Any, Keys, Any], Any], Any], Any]
AddMass: TypeAlias = Callable[[Any, Any, AnyArray], Any]  # (masses, kv_tile, more) -> masses


class SoftmaxState(NamedTuple):
    row_max: AnyArray
    row_sum: AnyArray
    acc: AnyArray


class Upstream(NamedTuple):
    """What the backward step needs to know of a tile of queries."""

    lse: AnyArray
    lse_error: AnyArray
    d_out: AnyArray
    delta: AnyArray  # sum(out * d_out) - d_lse


class TileGradients(NamedTuple):
    q: AnyArray
    k: AnyArray
    v: AnyArray
    reads: list[tuple[tuple[AnyArray, ...], AnyArray]]  # for each read of a capture: where to add, and what


def log_sum(library: Library, row_max: AnyArray, row_sum: AnyArray) -> tuple[AnyArray, AnyArray]:
    """lse, and what rounding took from it."""
    lse = row_max + (rest := library.xp.log(row_sum))
    return lse, library.detach(library.xp.where(lse == -math.inf, 0.0, row_max - lse + rest))


@dataclass(frozen=True, slots=True)
class Steps:
    problem: Problem
    evaluate: Evaluator

    @property
    def library(self) -> Library:
        return self.evaluate.library

    def start(self, queries: Queries, sinks: AnyArray | None) -> SoftmaxState:
        """A sink is a key with no value that has been seen already."""
        rows, dtype, like = tuple(queries.q.shape[:3]), self.problem.compute_dtype, queries.q
        zeros = self.library.full(rows, 0.0, dtype, like)
        acc = self.library.full((*rows, self.problem.v_dim), 0.0, dtype, like)
        if sinks is None:
            return SoftmaxState(zeros - math.inf, zeros, acc)
        row_max = zeros + self.library.detach(sinks)[:, None]
        return SoftmaxState(row_max, self.library.xp.exp(sinks[:, None] - self._shift(row_max)), acc)

    def forward(self, state: SoftmaxState, queries: Queries, keys: Keys, is_partial: bool = True) -> SoftmaxState:
        xp = self.library.xp
        known = self._leaves(queries, keys)
        scores = self._scores(known, keys, is_partial)
        row_max = xp.maximum(state.row_max, self.library.detach(xp.amax(scores, axis=-1)))
        shift = self._shift(row_max)
        weights, decay = xp.exp(scores - shift[..., None]), xp.exp(state.row_max - shift)
        acc = decay[..., None] * state.acc + self._times(self._dropped(weights, known), keys.v)
        return SoftmaxState(row_max, decay * state.row_sum + weights.sum(axis=-1), acc)

    def finish(self, state: SoftmaxState) -> Result:
        row_sum = self.library.xp.where(state.row_sum == 0, 1.0, state.row_sum)
        return Result(state.acc / row_sum[..., None], *log_sum(self.library, state.row_max, row_sum))

    def backward(
        self, upstream: Upstream, queries: Queries, keys: Keys, reads: tuple[ReadSlope, ...], is_partial: bool = True
    ) -> TileGradients:
        xp = self.library.xp
        known = self._leaves(queries, keys)
        scores = self._scores(known, keys, is_partial)
        weights = xp.exp(scores - self._shift(upstream.lse)[..., None] - upstream.lse_error[..., None])
        d_weights = self._dropped(self._times(upstream.d_out, keys.v.swapaxes(-1, -2)), known)
        d_scores = weights * (d_weights - upstream.delta[..., None])
        roots = [score_slope(self.problem.variant.score), *(read.slope for read in reads)]
        d_dots, *d_reads = (xp.where(scores == -math.inf, 0.0, d_scores * x) for x in self.evaluate(roots, known))
        d_dots = d_dots * self.problem.scale
        return TileGradients(
            q=self._times(d_dots, keys.k),
            k=self._over_queries(d_dots, queries.q),
            v=self._over_queries(self._dropped(weights, known), upstream.d_out),
            reads=[
                self._gathered(self.evaluate(read.load.args, known), x) for read, x in zip(reads, d_reads, strict=True)
            ],
        )

    def tangent(
        self,
        result: Result,
        queries: Queries,
        keys: Keys,
        tangents: Sequence[AnyArray | None],
        of_captures: Node,
        is_partial: bool = True,
    ) -> tuple[AnyArray, AnyArray]:
        """The tile's share of the tangents of out and lse, from those of its q, k and v and the captures' part."""
        xp, known = self.library.xp, self._leaves(queries, keys)
        scores = self._scores(known, keys, is_partial)
        weights = xp.exp(scores - self._shift(result.lse)[..., None] - result.lse_error[..., None])
        slope, tangent = self.evaluate([score_slope(self.problem.variant.score), of_captures], known)
        for q, k in (tangents[0], keys.k), (queries.q, tangents[1]):
            if q is not None and k is not None:
                tangent = tangent + self._times(q, k.swapaxes(-1, -2)) * (slope * self.problem.scale)
        shares = weights * xp.where(scores == -math.inf, 0.0, tangent)
        lse = shares.sum(axis=-1)
        out = self._times(self._dropped(shares, known), keys.v) - lse[..., None] * result.out
        return out if tangents[2] is None else out + self._times(self._dropped(weights, known), tangents[2]), lse

    def statistics(
        self, queries: Queries, sinks: AnyArray | None, over_keys: OverKeys, add_mass: AddMass, masses: Any
    ) -> tuple[AnyArray, AnyArray, Any]:
        """The largest score and the entropy of these queries, and `masses` with their weights added."""
        xp = self.library.xp

        def scores_of(keys: Keys) -> AnyArray:
            return self._scores(self._leaves(queries, keys), keys, True)

        def count(kv_tile: Any, keys: Keys, state: Any) -> Any:
            row_max = xp.maximum(state[0], xp.amax(scores := scores_of(keys), axis=-1))
            shift = self._shift(row_max)
            return row_max, state[1] * xp.exp(state[0] - shift) + xp.exp(scores - shift[..., None]).sum(axis=-1)

        def weigh(kv_tile: Any, keys: Keys, state: Any) -> Any:
            weights = xp.exp(logs := scores_of(keys) - shift[..., None] - log_total[..., None])
            entropy = state[0] - (weights * xp.where(weights == 0, 0.0, logs)).sum(axis=-1)
            return entropy, add_mass(state[1], kv_tile, weights.sum(axis=-2))

        lowest, zeros, _ = self.start(queries, None)
        row_max, row_sum = over_keys(count, (lowest, zeros))
        sink = lowest if sinks is None else zeros + sinks[:, None]
        shift = self._shift(xp.maximum(row_max, sink))
        total = row_sum * xp.exp(row_max - shift) + xp.exp(sink - shift)
        log_total = xp.log(xp.where(total == 0, 1.0, total))
        return row_max, *over_keys(weigh, (zeros, masses))

    def _shift(self, row_max: AnyArray) -> AnyArray:
        """A row that has seen no key still has a maximum of -inf; subtracting that gives NaN."""
        return self.library.xp.where(row_max == -math.inf, 0.0, row_max)

    def _grouped(self, x: AnyArray) -> AnyArray:
        """The rows of all the query heads that share a KV head, end to end."""
        return x.reshape(x.shape[0], self.problem.kv_heads, self.problem.group * x.shape[2], x.shape[3])

    def _times(self, of_queries: AnyArray, of_keys: AnyArray) -> AnyArray:
        product = self.library.matmul(self._grouped(of_queries), of_keys)
        return product.reshape(*of_queries.shape[:3], of_keys.shape[3])

    def _over_queries(self, of_pairs: AnyArray, of_queries: AnyArray) -> AnyArray:
        product = self.library.matmul(self._grouped(of_pairs).swapaxes(-1, -2), self._grouped(of_queries))
        return product.sum(axis=0, keepdims=True) if self.problem.shares_kv else product

    def _leaves(self, queries: Queries, keys: Keys) -> dict[Node, AnyArray]:
        batch, heads = (self.library.arange(0, count, queries.q) for count in queries.q.shape[:2])
        return {
            SCORE: self._times(queries.q, keys.k.swapaxes(-1, -2)) * self.problem.scale,
            BATCH: batch[:, None, None, None],
            HEAD: heads[None, :, None, None],
            Q_INDEX: queries.index[None, None, :, None],
            KV_INDEX: keys.index[None, None, None, :],
        }

    def _scores(self, known: dict[Node, AnyArray], keys: Keys, is_partial: bool) -> AnyArray:
        xp, variant = self.library.xp, self.problem.variant
        scores = xp.broadcast_to(self.evaluate([variant.score], known)[0], known[SCORE].shape)
        if is_partial and variant.has_mask:
            scores = xp.where(self.evaluate([variant.mask], known)[0], scores, -math.inf)
        return scores if keys.exists is None else xp.where(keys.exists, scores, -math.inf)

    def _dropped(self, weights: AnyArray, known: dict[Node, AnyArray]) -> AnyArray:
        if not self.problem.variant.has_dropout:
            return weights
        keep = self.evaluate([self.problem.variant.keep], known)[0]
        return self.library.xp.where(keep, weights / (1 - self.problem.dropout), 0.0)

    def _gathered(self, index: list[AnyArray], values: AnyArray) -> tuple[tuple[AnyArray, ...], AnyArray]:
        """Sum along the axes that the index does not vary with, and give both one shape."""
        for axis in range(4):
            if all(x.ndim == 0 or x.shape[axis] == 1 for x in index):
                values = values.sum(axis=axis, keepdims=True)
        return tuple(self.library.xp.broadcast_to(x, values.shape) for x in index), values
