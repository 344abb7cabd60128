"""The forward tile step: an online softmax for each block of a panel.

Everything is held transposed, with a row in each lane, so the softmax needs no reduction across lanes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from attnloom.backends.cpu.elementary import exp2_weight, log2
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import Matrix, Pointer, Stack
from attnloom.backends.cpu.products import Source
from attnloom.backends.cpu.signature import BLOCK, TILE, Signature
from attnloom.backends.cpu.sweep import Patch, Sweep, TileBuffer
from attnloom.backends.cpu.vector import (
    F32,
    Value,
    Variable,
    any_lane,
    constant,
    fma,
    joined,
    loop,
    maximum,
    parted,
    when,
    where,
)
from attnloom.expr.nodes import LOG2E, SCORE

# `row_max` is raised only when a weight would pass 2 ** this. After the first tile, the sums are then rarely rescaled.
HEADROOM = 6.0


class Scales(NamedTuple):
    """A logit is the score function's result, or with no such function the bare dot product.

    The row's maximum is subtracted before any of these multiplies it, so that no finite score overflows.
    """

    dot: Value  # from a dot product to the score function's argument
    natural: Value  # from a logit to a score
    inverse: Value  # and back
    binary: Value  # from a logit to a power of 2
    kept: Value  # what dropout multiplies the kept weights by

    @staticmethod
    def of(program: Program[Any], signature: Signature) -> Scales:
        has_score = signature.variant.has_score

        def natural(job: Any) -> float:
            return 1.0 if has_score else job.problem.scale

        return Scales(
            program.real(lambda job: job.problem.scale),
            program.real(natural),
            program.real(lambda job: 1 / natural(job)),
            program.real(lambda job: natural(job) * LOG2E),
            program.real(lambda job: 1 / (1 - job.problem.dropout) if job.problem.dropout < 1 else 0.0),
        )

    def residual(self, lse: Value, lse_error: Value) -> Value:
        """A weight is `exp2((logit - lse * inverse) * binary - residual)`."""
        return (lse_error - fma(lse * self.inverse, self.natural, -lse)) * LOG2E


class RowTotals(NamedTuple):
    lse: Value
    lse_error: Value
    factor: Value  # from the accumulated values to the output


def row_totals(scales: Scales, row_max: Value, row_sum: Value, sinks: Value) -> RowTotals:
    is_empty, log_sum = row_sum.equals(0.0), log2(row_sum)
    lse = fma(log_sum, math.log(2), where(row_max.equals(sinks * scales.inverse), sinks, row_max * scales.natural))
    lse_error = fma(log_sum, math.log(2), fma(row_max, scales.natural, -lse))
    return RowTotals(lse, where(is_empty, 0.0, lse_error), where(is_empty, 0.0, scales.kept / row_sum))


def write_rows(
    sweep: Sweep, block: Value, sums: Matrix, factor: Value, dim: int, row_at: Callable[[Value], Pointer]
) -> None:
    """Write `sums[feature, row] * factor` to each row of the block: zeros, if the block has seen nothing."""
    products, count, started = sweep.products, sweep.rows_in(block), sweep.has_started(block)
    rows = products.buffer(sweep.scratch, "finished rows", BLOCK, products.width(dim))
    factors = sweep.scratch.array("row factors", F32, BLOCK)
    factors.store(0, factor.splat(BLOCK))
    with when(started):
        products.transpose(rows, sums, dim, BLOCK)
        with loop(0, count) as row:
            scale = factors.load(row)
            products.store(row_at(block * BLOCK + row), lambda at, lanes: rows.load(row, at, lanes) * scale, dim)
    with when(~started), loop(0, count) as row:
        products.store(row_at(block * BLOCK + row), lambda at, lanes: constant(0, F32, lanes), dim)


def block_stack(sweep: Sweep, label: str, rows: int) -> Stack:
    """A matrix of `[rows, BLOCK]` words for each block."""
    return sweep.scratch.stack(label, F32, sweep.max_blocks, rows, BLOCK)


class QueryBlocks:
    """A panel's queries, or rows like them, as the right operand of a product with a tile of keys."""

    def __init__(self, sweep: Sweep, source: Source) -> None:
        self._sweep, self._source, products = sweep, source, sweep.products
        self._words = products.width(sweep.signature.dim) // products.pair
        self._rows = products.buffer(sweep.scratch, "query rows", BLOCK, self._words)
        self.of = block_stack(sweep, "queries", self._words).of

    def load(self, block: Value) -> None:
        products, dim, count = self._sweep.products, self._sweep.signature.dim, self._sweep.rows_in(block)
        products.load(self._rows, lambda row: self._source(block * BLOCK + row), dim, count, BLOCK)
        products.transpose(self.of(block), self._rows, BLOCK, self._words)


def apply_score(sweep: Sweep, patch: Patch, logits: Matrix, scales: Scales) -> None:
    """Turn a patch's dot products into logits."""
    variant = sweep.signature.variant
    if variant.has_score:
        at_key = sweep.hooks.at_block(patch.block, [variant.score], patch.start, patch.stop)
        with loop(patch.start, patch.stop) as key:
            emitter = at_key(key).given({SCORE: logits.load(key, 0, BLOCK) * scales.dot})
            logits.store(key, 0, emitter(variant.score).splat(BLOCK))


class Softmax:
    def __init__(self, sweep: Sweep, queries: Source, sinks: Callable[[Value], Value]) -> None:
        """`queries` reads a row of the panel. `sinks` gives a block's sink logits, or -inf."""
        self._sweep, self._sinks = sweep, sinks
        signature, products, scratch = sweep.signature, sweep.products, sweep.scratch
        self._scales = Scales.of(sweep.program, signature)
        self.keys = TileBuffer(products, scratch, "keys", signature.dim, is_summed=False)
        self.values = TileBuffer(products, scratch, "values", signature.v_dim, is_summed=True)
        self._queries = QueryBlocks(sweep, queries)
        self.sums = block_stack(sweep, "weighted values", products.width(signature.v_dim))
        self._row_max, self._row_sum = (
            scratch.matrix(label, F32, sweep.max_blocks, BLOCK) for label in ("row_max", "row_sum")
        )
        self._logits = scratch.matrix("logits", F32, TILE, BLOCK)
        with loop(0, sweep.block_count) as block:  # a sink is a key with no value that has been seen already
            first = sinks(block).splat(BLOCK) * self._scales.inverse
            self._row_max.store(block, 0, first)
            self._row_sum.store(block, 0, first.differs(-math.inf).to(F32))

    def step(self, patch: Patch) -> None:
        """Take in a patch of the tile that `keys` and `values` hold."""
        sweep, signature, products = self._sweep, self._sweep.signature, self._sweep.products
        with when(patch.is_first):
            self._begin(patch.block)
        keys, queries = self.keys.by_feature(patch.start), self._queries.of(patch.block)
        products.multiply(
            self._logits.at(patch.start),
            keys,
            queries,
            (patch.size, BLOCK, signature.dim),
            adds=False,
            meanwhile=sweep.lookahead.among_keys,
        )
        apply_score(sweep, patch, self._logits, self._scales)
        sweep.hide(self._logits, patch)
        self._raise_maximum(patch)
        self._exponentiate(patch)
        values, weights = self.values.by_token(patch.start), self._logits.at(patch.start >> (products.pair - 1))
        products.multiply(
            self.sums.of(patch.block),
            values,
            weights,
            (signature.v_dim, BLOCK, patch.size),
            adds=True,
            meanwhile=sweep.lookahead.among_features(signature.v_dim),
        )

    def _begin(self, block: Value) -> None:
        self._queries.load(block)
        self.sums.of(block).pointer.fill(0, self.sums.size, 0, BLOCK)

    def _raise_maximum(self, patch: Patch) -> None:
        """A NaN may be lost here. It reaches `row_sum` by its own weight."""
        old, binary = self._row_max.load(patch.block, 0, BLOCK), self._scales.binary
        highest = Variable(old)
        with loop(patch.start, patch.stop, 4) as key:
            a, b, c, d = (self._logits.load(key + line, 0, BLOCK) for line in range(4))
            highest.value = maximum(maximum(maximum(a, b), maximum(c, d)), highest.value)
        # Only the rows that need it are raised, so that a row's result does not depend on the others in its block.
        rises = (highest.value - old) * binary > HEADROOM
        with when(any_lane(rises)):
            decay = where(rises, exp2_weight((old - highest.value) * binary), 1.0)
            self._row_max.store(patch.block, 0, where(rises, highest.value, old))
            self._row_sum.store(patch.block, 0, self._row_sum.load(patch.block, 0, BLOCK) * decay)
            sums = self.sums.of(patch.block)
            with when(~patch.is_first), loop(0, self._sweep.signature.v_dim) as feature:
                sums.store(feature, 0, sums.load(feature, 0, BLOCK) * decay)

    def _exponentiate(self, patch: Patch) -> None:
        """In place: the weights become rows of words, which never overtake the logits still to be read."""
        signature, products = self._sweep.signature, self._sweep.products
        row_max = self._row_max.load(patch.block, 0, BLOCK)
        shift = where(row_max.equals(-math.inf), 0.0, row_max)  # a row that has seen nothing must not get inf - inf
        at_key = self._sweep.hooks.at_block(patch.block, [signature.variant.keep], patch.start, patch.stop)
        total = Variable(constant(0, F32, BLOCK))
        # A quarter of the registers at once hide each other's latency, and do not spill.
        keys = max(products.pair, products.target.registers // 4 * products.lanes // BLOCK)
        with loop(patch.start, patch.stop, keys) as first:
            powers = (self._logits.load(first, 0, keys * BLOCK) - joined([shift] * keys)) * self._scales.binary
            weights = parted(exp2_weight(powers, signature.exp2_degree), BLOCK)
            total.value += sum(weights[1:], weights[0])
            kept = [where(at_key(first + line)(signature.variant.keep), x, 0.0) for line, x in enumerate(weights)]
            for line in range(0, keys, products.pair):
                words = products.words(kept[line : line + products.pair])
                self._logits.store((first + line) >> (products.pair - 1), 0, words)
        self._row_sum.at(patch.block).pointer.add(0, total.value)

    def totals(self, block: Value) -> RowTotals:
        row_max, row_sum = self._row_max.load(block, 0, BLOCK), self._row_sum.load(block, 0, BLOCK)
        return row_totals(self._scales, row_max, row_sum, self._sinks(block))
