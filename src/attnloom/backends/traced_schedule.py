"""Runs a plan in JAX, with static shapes and no wait on the host. For `portable` and `tpu`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from attnloom.call.problem import Layout, Problem
from attnloom.expr.bounds import extremes
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Node, Op, Scalar, Type, make
from attnloom.schedule.plan import plan

QUERIES, KEYS = 0, 1
TOKEN = (Q_INDEX, KV_INDEX)


def with_ends(problem: Problem, tile: tuple[int, int]) -> Problem:
    """The problem with a mask that also hides the tokens that fill a short last tile."""
    mask, scalars = problem.variant.mask, problem.scalars
    for leaf, length, size in zip(TOKEN, (problem.q_len, problem.kv_len), tile, strict=True):
        if length % size:
            mask &= leaf < make(Op.SCALAR, Type.INT, (), Scalar(len(scalars), wide=False))
            scalars += (length,)
    return dataclasses.replace(problem, variant=dataclasses.replace(problem.variant, mask=mask), scalars=scalars)


def padded(array: Array, layout: Layout, size: int) -> Array:
    """As `[batch, head, token, ...]`, with zeros up to a multiple of `size` tokens."""
    array = array if layout is Layout.BHSD else array.swapaxes(1, 2)
    return jnp.pad(array, [(0, -array.shape[2] % size if axis == 2 else 0) for axis in range(array.ndim)])


def trimmed(array: Array, layout: Layout, length: int) -> Array:
    """The inverse of `padded`."""
    array = array[:, :, :length]
    return array if layout is Layout.BHSD else array.swapaxes(1, 2)


def token_leaves(side: int, batch: int, heads: int, length: int) -> dict[Node, Array]:
    """The leaves of one side, which broadcast to `[batch, head, token]`."""
    indices = jnp.indices((batch, heads, length), jnp.int32, sparse=True)
    return dict(zip((BATCH, HEAD, TOKEN[side]), indices, strict=True))


class TracedSchedule:
    """Holds a few numbers for each tile of either side, and classes one row or column of tiles at a time."""

    def __init__(self, problem: Problem, evaluate: Evaluator, tile: tuple[int, int]) -> None:
        """`problem` comes from `with_ends`."""
        self.plan = plan(problem.variant.mask, len(evaluate.arrays))
        self.copies = self.plan.copies(problem.batch, problem.heads)
        self.counts = (-(-problem.q_len // tile[0]), -(-problem.kv_len // tile[1]))
        self._leaves = [token_leaves(side, *self.copies, self.counts[side] * tile[side]) for side in (QUERIES, KEYS)]
        self._evaluate = self._with_spans(evaluate, problem)
        self._summaries = [
            self._summarised(QUERIES, self.plan.q_summaries),
            self._summarised(KEYS, self.plan.kv_summaries),
        ]

    def classes(self, side: int, tile: Array) -> tuple[Array, Array]:
        """Which tiles of the other side this one visits, and which are full, as `[batch, head, tile]` of `copies`."""
        own = {node: x[:, :, tile, None] for node, x in self._summaries[side].items()}
        known = self._leaves[side] | own | self._summaries[1 - side]
        sometimes, always = self._evaluate([self.plan.sometimes, self.plan.always], known)
        shape = (*self.copies, self.counts[1 - side])
        return jnp.broadcast_to(sometimes, shape), jnp.broadcast_to(sometimes & always, shape)

    def _with_spans(self, evaluate: Evaluator, problem: Problem) -> Evaluator:
        for span in self.plan.spans:
            table = jnp.zeros(span.shape(problem.batch, problem.heads, problem.kv_len), jnp.int32)
            earlier = evaluate.arrays
            sized = dataclasses.replace(evaluate, arrays=[*earlier, table])
            *index, first, last = jnp.broadcast_arrays(*sized([*span.index, *span.values], self._leaves[KEYS]))
            table = table.at[tuple(index)].max(jnp.stack([first, last], -1), mode="promise_in_bounds")
            evaluate = dataclasses.replace(evaluate, arrays=[*earlier, table])
        return evaluate

    def _summarised(self, side: int, summaries: Sequence[Node]) -> dict[Node, Array]:
        nodes = [*extremes(TOKEN[side]), *summaries]
        values = self._evaluate([node.attr for node in nodes], self._leaves[side])
        by_tile = (x.reshape(*x.shape[:2], self.counts[side], -1) for x in values)
        return {node: x.min(-1) if node.op is Op.LOW else x.max(-1) for node, x in zip(nodes, by_tile, strict=True)}
