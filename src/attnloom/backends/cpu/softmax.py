"""The forward tile step: an online softmax for each block of a panel.

Logits and weights are held transposed, with a row in each lane, so the softmax needs no reduction across lanes. Every
forward kernel takes this step, decoding included, which is what lets them agree to the bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, Protocol

from attnloom.backends.cpu.elementary import exp2_weight, log2
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import Matrix, Pointer, Stack
from attnloom.backends.cpu.products import Source
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.sweep import Patch, Sweep, TileBuffer
from attnloom.backends.cpu.vector import (
    F32,
    I8,
    I64,
    Index,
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
    factor: Value  # from the weighted values to the output


class RowState(NamedTuple):
    """The softmax of some of a row's keys."""

    row_max: Value
    row_sum: Value

    @staticmethod
    def empty(lanes: int) -> RowState:
        return RowState(constant(-math.inf, F32, lanes), constant(0, F32, lanes))

    @property
    def shift(self) -> Value:
        """A row that has seen nothing must not get inf - inf."""
        return where(self.row_max.equals(-math.inf), 0.0, self.row_max)

    def merged(self, later: RowState, scales: Scales) -> tuple[RowState, Value, Value]:
        """The state of both, and what each one's weighted values are multiplied by. An empty one changes no bit."""
        both = self._replace(row_max=maximum(self.row_max, later.row_max))
        first, second = (exp2_weight((part.row_max - both.shift) * scales.binary) for part in (self, later))
        return both._replace(row_sum=merged_sums(self.row_sum, later.row_sum, first, second)), first, second

    def totals(self, scales: Scales, sinks: Value) -> RowTotals:
        """A sink is one more key, with no value; it is -inf if there is none."""
        logits = (sinks * scales.inverse).splat(self.row_max.lanes)
        (row_max, row_sum), of_keys, _ = self.merged(RowState(logits, constant(1, F32, logits.lanes)), scales)
        is_empty, log_sum = row_sum.equals(0.0), log2(row_sum)
        is_sink = row_max.equals(logits)
        lse = fma(log_sum, math.log(2), where(is_sink, sinks, row_max * scales.natural))
        lse_error = fma(log_sum, math.log(2), fma(row_max, scales.natural, -lse))
        return RowTotals(lse, where(is_empty, 0.0, lse_error), where(is_empty, 0.0, scales.kept * of_keys / row_sum))


def merged_sums(earlier: Value, later: Value, first: Value, second: Value) -> Value:
    return fma(later, second, earlier * first)


def write_rows(
    sweep: Sweep, block: Value, sums: Matrix, factor: Value, dim: int, row_at: Callable[[Value], Pointer]
) -> None:
    """Write `sums[feature, row] * factor` to each row of the block: zeros, if the block has seen nothing."""
    products, lanes, started = sweep.products, sweep.signature.block, sweep.has_started(block)
    rows = products.buffer(sweep.scratch, "finished rows", lanes, products.width(dim))
    factors = sweep.scratch.array("row factors", F32, lanes)
    factors.store(0, factor.splat(lanes))
    with when(started):
        products.transpose(rows, sums, dim, lanes)
        with sweep.each_row(block) as (lane, row):
            scale = factors.load(lane)
            products.store(row_at(row), lambda at, count: rows.load(lane, at, count) * scale, dim)
    with when(~started), sweep.each_row(block) as (_, row):
        products.store(row_at(row), lambda at, count: constant(0, F32, count), dim)


def write_lanes(sweep: Sweep, block: Value, *results: tuple[Value, Callable[[Value], Pointer]]) -> None:
    """Write each vector's lanes to the addresses of the block's rows."""
    lanes = sweep.scratch.matrix("results of rows", F32, len(results), sweep.signature.block)
    for line, (x, _) in enumerate(results):
        lanes.store(line, 0, x)
    with sweep.each_row(block) as (lane, row):
        for line, (_, row_at) in enumerate(results):
            row_at(row).store(0, lanes.load(line, lane))


def block_stack(sweep: Sweep, label: str, rows: int) -> Stack:
    """A matrix of `[rows, block]` words for each block."""
    return sweep.scratch.stack(label, F32, sweep.max_blocks, rows, sweep.signature.block)


class QueryBlocks:
    """A panel's queries, or rows like them, as the right operand of a product with a tile of keys."""

    def __init__(self, sweep: Sweep, source: Source) -> None:
        self._sweep, self._source, products = sweep, source, sweep.products
        self._words = products.width(sweep.signature.dim) // products.pair
        self._rows = products.buffer(sweep.scratch, "query rows", sweep.signature.block, self._words)
        self.of = block_stack(sweep, "queries", self._words).of

    def load(self, block: Value) -> None:
        products, dim, lanes = self._sweep.products, self._sweep.signature.dim, self._sweep.signature.block
        products.load(self._rows, lambda row: self._source(block * lanes + row), dim, self._sweep.rows_in(block), lanes)
        products.transpose(self.of(block), self._rows, lanes, self._words)


def apply_score(sweep: Sweep, patch: Patch, logits: Matrix, scales: Scales) -> None:
    """Turn a patch's dot products into logits."""
    variant, lanes = sweep.signature.variant, sweep.signature.block
    if variant.has_score:
        at_key = sweep.hooks.at_block(patch.block, [variant.score], patch.start, patch.stop)
        with loop(patch.start, patch.stop) as key:
            emitter = at_key(key).given({SCORE: logits.load(key, 0, lanes) * scales.dot})
            logits.store(key, 0, emitter(variant.score).splat(lanes))


class StepProducts(Protocol):
    """The two products of the step, and the weighted values of each block, in a layout of their choice."""

    pair: int  # keys whose weights share a word
    sums: Stack

    def begin(self, block: Value) -> None:
        """Load the queries."""

    def find_dots(self, patch: Patch, dots: Matrix) -> None:
        """Fill `dots[key, row]`."""

    def add_values(self, patch: Patch, weights: Matrix) -> None: ...

    def vectors(self, *factors: Value) -> AbstractContextManager[tuple[Value, Sequence[Value]]]:
        """A loop over a block's sums. From factors with a lane for each row, it gives an offset and those for it."""


class BlockProducts:
    """For many rows of one KV head. The sums are `[feature, row]`, and `keys` and `values` must hold the tile."""

    def __init__(self, sweep: Sweep, queries: Source) -> None:
        self._sweep, self._signature, self._products = (
            sweep,
            (signature := sweep.signature),
            (products := sweep.products),
        )
        is_shared, scratch = signature.v_is_k, sweep.scratch
        self.keys = self.values = TileBuffer(
            products, scratch, "keys", signature.dim, is_summed=is_shared, is_dotted=True
        )
        if not is_shared:
            self.values = TileBuffer(products, scratch, "values", signature.v_dim, is_summed=True)
        self._queries, self.pair = QueryBlocks(sweep, queries), products.pair
        self.sums = block_stack(sweep, "weighted values", products.width(signature.v_dim))

    def begin(self, block: Value) -> None:
        self._queries.load(block)

    def find_dots(self, patch: Patch, dots: Matrix) -> None:
        operands = dots.at(patch.start), self.keys.by_feature(patch.start), self._queries.of(patch.block)
        shape = patch.size, self._signature.block, self._signature.dim
        self._products.multiply(*operands, shape, adds=False, meanwhile=self._sweep.lookahead.among_keys)

    def add_values(self, patch: Patch, weights: Matrix) -> None:
        operands = (
            self.sums.of(patch.block),
            self.values.by_token(patch.start),
            weights.at(patch.start >> self.pair - 1),
        )
        shape = self._signature.v_dim, self._signature.block, patch.size
        self._products.multiply(*operands, shape, adds=True, meanwhile=self._sweep.lookahead.among_features(shape[0]))

    @contextmanager
    def vectors(self, *factors: Value) -> Iterator[tuple[Value, Sequence[Value]]]:
        with loop(0, self._signature.v_dim * self._signature.block, self._signature.block) as offset:
            yield offset, factors


class _States:
    """A `RowState` and the weighted values, for each block."""

    def __init__(self, sweep: Sweep, sums: Stack) -> None:
        self._rows, self._lanes, self.sums = block_stack(sweep, "row_max and row_sum", 2), sweep.signature.block, sums

    def load(self, block: Index) -> RowState:
        return RowState(*(self._rows.of(block).load(line, 0, self._lanes) for line in (0, 1)))

    def store(self, block: Index, state: RowState) -> None:
        for line, x in enumerate(state):
            self._rows.of(block).store(line, 0, x)

    def clear(self, block: Index) -> None:
        self.store(block, RowState.empty(self._lanes))
        self.sums.of(block).pointer.fill(0, self.sums.size, 0, self._lanes)


class Softmax:
    def __init__(self, sweep: Sweep, products: StepProducts) -> None:
        self._sweep, self._products, self._lanes = sweep, products, sweep.signature.block
        self.scales, scratch = Scales.of(sweep.program, sweep.signature), sweep.scratch
        self._logits = scratch.matrix("logits", F32, TILE, self._lanes)
        self._states = _States(sweep, products.sums)
        if sweep.signature.is_invariant:  # the states are then of one segment, and these of all the segments before it
            self._earlier = _States(sweep, block_stack(sweep, "earlier segments", products.sums.size // self._lanes))
            self._segments = scratch.array("segments", I64, sweep.max_blocks)
            self._has_earlier = scratch.array("blocks with earlier segments", I8, sweep.max_blocks)
            self._has_earlier.fill(0, sweep.block_count, 0)

    def step(self, patch: Patch) -> None:
        is_fresh = patch.is_first
        with when(patch.is_first):
            self._products.begin(patch.block)
        if self._sweep.signature.is_invariant:
            is_fresh |= self._turn_segment(patch)
        with when(is_fresh):
            self._states.clear(patch.block)
        self._products.find_dots(patch, self._logits)
        apply_score(self._sweep, patch, self._logits, self.scales)
        self._sweep.hide(self._logits, patch)
        self._raise_maximum(patch, is_fresh)
        self._exponentiate(patch)
        self._products.add_values(patch, self._logits)

    def _turn_segment(self, patch: Patch) -> Value:
        block = patch.block
        turns = ~patch.is_first & self._segments.load(block).differs(patch.tile.segment)
        with when(turns):
            with when(self._has_earlier.load(block).equals(0)):
                self._earlier.clear(block)
                self._has_earlier.store(block, 1)
            self._merge(block, self._earlier)
        self._segments.store(block, patch.tile.segment)
        return turns

    def _merge(self, block: Value, out: _States) -> None:
        state, *factors = self._earlier.load(block).merged(self._states.load(block), self.scales)
        out.store(block, state)
        earlier, later, sums = (states.sums.of(block).pointer for states in (self._earlier, self._states, out))
        with self._products.vectors(*factors) as (offset, (first, second)):
            parts = (part.load(offset, first.lanes) for part in (earlier, later))
            sums.store(offset, merged_sums(next(parts), next(parts), first, second))

    def _raise_maximum(self, patch: Patch, is_fresh: Value) -> None:
        """A NaN may be lost here. It reaches `row_sum` by its own weight."""
        (old, row_sum), binary = self._states.load(patch.block), self.scales.binary
        highest = Variable(old)
        with loop(patch.start, patch.stop, 4) as key:
            a, b, c, d = (self._logits.load(key + line, 0, self._lanes) for line in range(4))
            highest.value = maximum(maximum(maximum(a, b), maximum(c, d)), highest.value)
        # Only the rows that need it are raised, so that a row's result does not depend on the others in its block.
        rises = (highest.value - old) * binary > HEADROOM
        with when(any_lane(rises)):
            decay = where(rises, exp2_weight((old - highest.value) * binary), 1.0)
            self._states.store(patch.block, RowState(where(rises, highest.value, old), row_sum * decay))
            sums = self._states.sums.of(patch.block).pointer
            with when(~is_fresh), self._products.vectors(decay) as (offset, (factor,)):
                sums.store(offset, sums.load(offset, factor.lanes) * factor)

    def _exponentiate(self, patch: Patch) -> None:
        """In place: the weights become rows of words, which never overtake the logits still to be read."""
        signature, lanes, pair = self._sweep.signature, self._lanes, self._products.pair
        state = self._states.load(patch.block)
        at_key = self._sweep.hooks.at_block(patch.block, [signature.variant.keep], patch.start, patch.stop)
        shift, total = state.shift, Variable(constant(0, F32, lanes))
        # So many registers at once hide each other's latency, and do not spill.
        registers = 8 if signature.target.registers >= 32 else 2
        keys = min(4, max(pair, registers * signature.target.lanes // lanes))
        with loop(patch.start, patch.stop, keys) as first:
            powers = (self._logits.load(first, 0, keys * lanes) - joined([shift] * keys)) * self.scales.binary
            weights = parted(exp2_weight(powers, signature.exp2_degree), lanes)
            total.value = sum(weights, total.value)
            kept = [where(at_key(first + line)(signature.variant.keep), x, 0.0) for line, x in enumerate(weights)]
            for line in range(0, keys, pair):
                words = kept[line] if pair == 1 else self._sweep.products.words(kept[line : line + pair])
                self._logits.store((first + line) >> (pair - 1), 0, words)
        self._states.store(patch.block, state._replace(row_sum=state.row_sum + total.value))

    def finish(self, block: Value) -> RowState:
        """The block's state after its last step. If it has had one, the products' sums belong to that state."""
        with when(~self._sweep.has_started(block)):
            self._states.store(block, RowState.empty(self._lanes))
        if self._sweep.signature.is_invariant:
            with when(self._has_earlier.load(block).differs(0)):
                self._merge(block, self._states)
        return self._states.load(block)
