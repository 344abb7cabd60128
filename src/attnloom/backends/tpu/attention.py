"""The back end's side of the protocol: all that XLA does around the kernels."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from attnloom.arrays import Library
from attnloom.backends.portable.blockwise import Blockwise
from attnloom.backends.portable.steps import log_sum
from attnloom.backends.portable.traced import row_deltas
from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.backends.tpu.kernels import Tiles
from attnloom.backends.tpu.runs import build_rows
from attnloom.backends.tpu.sweep import Sweep, Tokens
from attnloom.backends.tpu.tiling import tile_for
from attnloom.backends.tpu.variant import stand_in, tile_variant
from attnloom.backends.traced_schedule import KEYS, QUERIES, TracedSchedule, padded, token_leaves, trimmed, with_ends
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Problem
from attnloom.expr.derivative import read_slopes
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import Node, Type, walk
from attnloom.expr.text import show


class TpuKernels:
    def __init__(self, problem: Problem) -> None:
        self.tile = tile_for(problem)
        self._problem = with_ends(problem, self.tile)
        plain = Blockwise(problem)  # these two passes have no kernel here
        self.tangent, self.statistics = plain.tangent, plain.statistics

    def source(self) -> str:
        variant = tile_variant(self._problem.variant)
        lines = [
            f"for each {noun}: {show(x)}"
            for noun, own in zip(("query", "key"), variant.tokens, strict=True)
            for x in own
        ]
        return "\n".join(
            lines + [f"{name} = {show(getattr(variant.pairs, name))}" for name in ("mask", "score", "keep")]
        )

    def forward(self, runtime: Library, inputs: Inputs) -> Result:
        return _Pass(self._problem, self.tile, runtime, inputs).forward()

    def backward(
        self, runtime: Library, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        return _Pass(self._problem, self.tile, runtime, inputs).backward(result, cotangents, slots)


class _Pass:
    def __init__(self, problem: Problem, tile: tuple[int, int], runtime: Library, inputs: Inputs) -> None:
        self.problem, self.tile, self.runtime, self.inputs = problem, tile, runtime, inputs
        self.dtype = jnp.bfloat16 if problem.dtype == "bfloat16" else jnp.float32  # a TPU has no float16 arithmetic
        self.variant = tile_variant(problem.variant)
        self.evaluate = Evaluator(problem.scalars, inputs.captures, runtime, inputs.q)
        self.schedule = TracedSchedule(problem, self.evaluate, tile)
        self.lengths = [count * size for count, size in zip(self.schedule.counts, tile, strict=True)]
        self.leaves = [token_leaves(side, problem.batch, problem.heads, self.lengths[side]) for side in (QUERIES, KEYS)]

    def forward(self) -> Result:
        problem, inputs = self.problem, self.inputs
        outputs = (
            self._output(QUERIES, problem.heads, problem.v_dim, self.dtype),
            self._output(QUERIES, problem.heads, 2),
        )
        sides = self._tokens(QUERIES, inputs.q), self._tokens(KEYS, inputs.k, inputs.v)
        kernel = self._tiles(QUERIES).forward
        out, totals = self._sweep(QUERIES).run(kernel, *sides, inputs.sinks, outputs, (1, 1, problem.v_dim))
        rows = out.astype(inputs.q.dtype), *log_sum(self.runtime, totals[..., 0], totals[..., 1])
        return Result(*(trimmed(x, problem.layout, problem.q_len) for x in rows))

    def backward(self, result: Result, cotangents: Cotangents, slots: tuple[int, ...]) -> Gradients:
        problem, inputs = self.problem, self.inputs
        rows = result.lse, result.lse_error, row_deltas(result, cotangents)
        saved = jnp.stack([padded(x, problem.layout, self.tile[QUERIES]) for x in rows], 2)
        sides = self._tokens(QUERIES, inputs.q, cotangents.out)._replace(saved=saved), self._tokens(KEYS, *inputs[1:3])
        gradients: list[Array] = []
        in_score = set(walk(self.variant.pairs.score))
        d_captures = {slot: jnp.zeros(problem.captures[slot].shape, jnp.float32) for slot in slots}
        for side, heads, dims, length in (
            (QUERIES, problem.heads, (problem.dim,), problem.q_len),
            (KEYS, problem.kv_heads, (problem.dim, problem.v_dim), problem.kv_len),
        ):
            learned = tuple(x for x in self.variant.tokens[side] if stand_in(x) in in_score and read_slopes(x, slots))
            of_vectors = [self._output(side, heads, dim, self.dtype) for dim in dims]
            if side == KEYS and problem.shares_kv:
                of_vectors = [jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for x in of_vectors]
            outputs = of_vectors, self._output(side, problem.heads, len(learned)) if learned else None
            kernel = dataclasses.replace(self._tiles(side), learned=learned).backward
            found, d_values = self._sweep(side).run(kernel, sides[side], sides[1 - side], None, outputs, dims)
            gradients += [trimmed(x, problem.layout, length).astype(inputs.q.dtype) for x in found]
            for column, node in enumerate(learned):
                self._pull_back(side, node, d_values[..., column], d_captures)
        return Gradients(gradients[0], gradients[1], gradients[2], tuple(d_captures.values()))

    def _pull_back(self, side: int, node: Node, gradient: Array, d_captures: dict[int, Array]) -> None:
        """From the gradient of a value of each token to those of the arrays that it reads."""
        for read in read_slopes(node, tuple(d_captures)):
            slope, *index = self.evaluate([read.slope, *read.load.args], self.leaves[side])
            # A token that is hidden from all may have any value, and its slope may be NaN.
            values, *index = jnp.broadcast_arrays(jnp.where(gradient == 0, 0.0, gradient * slope), *index)
            slot, total = read.load.attr.slot, d_captures[read.load.attr.slot]
            d_captures[slot] = self.runtime.add_at(total, tuple(index), values) if index else total + values.sum()

    def _sweep(self, side: int) -> Sweep:
        return Sweep(self.problem, self.tile, side, build_rows(self.schedule, side))

    def _tiles(self, side: int) -> Tiles:
        return Tiles(self.problem, self.variant, Evaluator(self.problem.scalars, (), self.runtime), side)

    def _output(self, side: int, heads: int, width: int, dtype: object = jnp.float32) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.problem.batch, heads, self.lengths[side], width), dtype)

    def _tokens(self, side: int, *vectors: Array) -> Tokens:
        arrays = tuple(padded(x.astype(self.dtype), self.problem.layout, self.tile[side]) for x in vectors)
        if not (nodes := self.variant.tokens[side]):
            return Tokens(arrays)
        words = [
            jax.lax.bitcast_convert_type(x, jnp.int32) if node.type is Type.FLOAT else x.astype(jnp.int32)
            for node, x in zip(nodes, self.evaluate(nodes, self.leaves[side]), strict=True)
        ]
        shape = jnp.broadcast_shapes((1, 1, self.lengths[side]), *(x.shape for x in words))
        return Tokens(arrays, jnp.stack([jnp.broadcast_to(x, shape) for x in words], 2))
