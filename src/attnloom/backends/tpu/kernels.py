"""The forward and backward tile steps. The resident side lies along a tile's rows, whichever side that is."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from attnloom.backends.tpu.sweep import Tokens, Visit
from attnloom.backends.tpu.variant import TileVariant, stand_in
from attnloom.backends.traced_schedule import KEYS, QUERIES
from attnloom.call.problem import Problem
from attnloom.expr.derivative import derivative, score_slope
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import SCORE, Node, Type


@dataclasses.dataclass(frozen=True)
class Tiles:
    problem: Problem
    variant: TileVariant
    evaluate: Evaluator
    side: int
    learned: tuple[Node, ...] = ()  # the resident side's values that need a gradient

    def forward(self, visit: Visit, queries: Tokens, keys: Tokens, sinks: Any, outputs: Any, scratch: Any) -> None:
        (out, totals), (row_max, row_sum, acc) = outputs, scratch

        @pl.when(visit.is_first)
        def _start() -> None:
            # A sink is a key with no value that has been seen already.
            row_max[...] = jnp.full(row_max.shape, -math.inf if sinks is None else sinks[visit.head], jnp.float32)
            row_sum[...] = jnp.exp(row_max[...] - _shift(row_max[...]))
            acc[...] = jnp.zeros_like(acc)

        def step(is_partial: bool) -> None:
            known = self._leaves(queries, keys)
            scores = self._scores(known, is_partial)
            new_max = jnp.maximum(row_max[...], scores.max(axis=1, keepdims=True))
            weights, decay = jnp.exp(scores - _shift(new_max)), jnp.exp(row_max[...] - _shift(new_max))
            row_max[...], row_sum[...] = new_max, decay * row_sum[...] + weights.sum(axis=1, keepdims=True)
            acc[...] = decay * acc[...] + self._product(self._dropped(weights, known), keys.vectors[1][...])

        self._when_due(visit, step)

        @pl.when(visit.is_last)
        def _finish() -> None:
            out[...] = (acc[...] / jnp.where(row_sum[...] == 0, 1.0, row_sum[...])).astype(out.dtype)
            totals[...] = _columns([row_max[...], row_sum[...]])

    def backward(self, visit: Visit, own: Tokens, other: Tokens, sinks: None, outputs: Any, sums: Any) -> None:
        """One side's vectors are q and d_out, and the other's are k and v. The gradients are dq, or dk and dv."""
        gradients, d_values = outputs
        score = self.variant.pairs.score

        @pl.when(visit.starts_tile)
        def _start() -> None:
            for total in sums:
                total[...] = jnp.zeros_like(total)

        if self.learned:

            @pl.when(visit.is_first)
            def _start_head() -> None:
                d_values[...] = jnp.zeros_like(d_values)

        def step(is_partial: bool) -> None:
            known = self._leaves(own, other)
            scores = self._scores(known, is_partial)
            saved = (own if self.side == QUERIES else other).saved
            lse, residual, delta = (self._value(saved, QUERIES, number) for number in range(3))
            weights = jnp.exp(scores - _shift(lse) - residual)
            d_weights = self._dropped(self._product(own.vectors[1][...], other.vectors[1][...], axis=1), known)
            d_scores = weights * (d_weights - delta)
            slopes = [score_slope(score), *(derivative(score, stand_in(node)) for node in self.learned)]
            d_dots, *d_learned = (
                jnp.where(scores == -math.inf, 0.0, d_scores * slope) for slope in self.evaluate(slopes, known)
            )
            sums[0][...] += self._product(d_dots, other.vectors[0][...]) * self.problem.scale
            if self.side == KEYS:
                sums[1][...] += self._product(self._dropped(weights, known), other.vectors[1][...])
            if self.learned:
                d_values[...] += _columns([x.sum(axis=1, keepdims=True) for x in d_learned])

        self._when_due(visit, step)

        @pl.when(visit.ends_tile)
        def _finish() -> None:
            for gradient, total in zip(gradients, sums, strict=True):
                gradient[...] = total[...].astype(gradient.dtype)

    def _when_due(self, visit: Visit, step: Callable[[bool], None]) -> None:
        if not self.variant.pairs.has_mask:
            return step(False)
        pl.when(visit.is_due & visit.is_full)(functools.partial(step, False))
        pl.when(visit.is_due & ~visit.is_full)(functools.partial(step, True))

    def _product(self, a: Array, b: Array, axis: int = 0) -> Array:
        """Summed along `b`'s `axis`, in `b`'s dtype with a float32 result."""
        is_exact = b.dtype == jnp.float32 and not self.problem.allow_tf32
        precision = jax.lax.Precision.HIGHEST if is_exact else jax.lax.Precision.DEFAULT
        return jax.lax.dot_general(a.astype(b.dtype), b, (((1,), (axis,)), ((), ())), precision, jnp.float32)

    def _value(self, table: Any, side: int, number: int) -> Array:
        return table[:, number : number + 1] if side == self.side else table[number : number + 1, :]  # type: ignore[no-any-return]

    def _leaves(self, own: Tokens, other: Tokens) -> dict[Node, Array]:
        dots = self._product(own.vectors[0][...], other.vectors[0][...], axis=1)
        known = {SCORE: dots * self.problem.scale}
        for side, tokens in ((self.side, own), (1 - self.side, other)):
            for number, node in enumerate(self.variant.tokens[side]):
                # Mosaic broadcasts 32-bit vectors in any direction, but not masks.
                bits = jnp.broadcast_to(self._value(tokens.values, side, number), dots.shape)
                value = jax.lax.bitcast_convert_type(bits, jnp.float32) if node.type is Type.FLOAT else bits
                known[stand_in(node)] = value != 0 if node.type is Type.BOOL else value
        return known

    def _scores(self, known: dict[Node, Array], is_partial: bool) -> Array:
        scores = jnp.broadcast_to(self.evaluate([self.variant.pairs.score], known)[0], known[SCORE].shape)
        return (
            jnp.where(self.evaluate([self.variant.pairs.mask], known)[0], scores, -math.inf) if is_partial else scores
        )

    def _dropped(self, weights: Array, known: dict[Node, Array]) -> Array:
        if not self.variant.pairs.has_dropout:
            return weights
        return jnp.where(self.evaluate([self.variant.pairs.keep], known)[0], weights / (1 - self.problem.dropout), 0.0)


def _shift(row_max: Array) -> Array:
    """A row that has seen no key still has a maximum of -inf; subtracting that gives NaN."""
    return jnp.where(row_max == -math.inf, 0.0, row_max)


def _columns(columns: Sequence[Array]) -> Array:
    """Side by side. Selecting needs no shuffle across lanes, as concatenating would."""
    shape = (len(columns[0]), len(columns))
    lane, joined = jax.lax.broadcasted_iota(jnp.int32, shape, 1), jnp.broadcast_to(columns[0], shape)
    for number, column in enumerate(columns[1:], 1):
        joined = jnp.where(lane == number, column, joined)
    return joined
