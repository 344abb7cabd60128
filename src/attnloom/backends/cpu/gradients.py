"""The backward tile step: a patch's share of the gradients to its queries, its keys, its values and the captures."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnloom.backends.cpu.elementary import exp2_weight
from attnloom.backends.cpu.memory import Matrix
from attnloom.backends.cpu.products import Source
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.cpu.softmax import Scales, block_stack
from attnloom.backends.cpu.sweep import Patch, Sweep, TileBuffer
from attnloom.backends.cpu.vector import F32, Index, Value, Variable, constant, fma, fold, loop, when, where
from attnloom.expr.derivative import ReadSlope, score_slope
from attnloom.expr.nodes import SCORE, Axes, Op, const

_PIVOT, _RESIDUAL, _DELTA = range(3)


class Saved(NamedTuple):
    """What the step reads about a row of the panel."""

    queries: Source
    out: Source
    out_cotangent: Source
    scalars: Callable[[Value], tuple[Value, Value, Value]]  # lse, its error and its cotangent


class _RowOperand:
    """The queries or the output's cotangent, for each block, in the two layouts that products read."""

    def __init__(self, sweep: Sweep, label: str, dim: int) -> None:
        self._sweep, self._dim, products = sweep, dim, sweep.products
        self._block, width = sweep.signature.block, products.width(dim)
        self.by_feature = block_stack(sweep, label, width // products.pair)
        self.by_token = sweep.scratch.stack(
            label, F32, sweep.max_blocks, self._block // products.pair, products.stride(width)
        )
        self._rows = products.buffer(sweep.scratch, label, self._block, width // 2) if products.pair == 2 else None

    def load(self, block: Value, source: Source, pivots: Matrix) -> None:
        products, rows = self._sweep.products, self._rows or self.by_token.of(block)
        products.load(
            rows, lambda row: source(block * self._block + row), self._dim, self._sweep.rows_in(block), self._block
        )
        # A row that sees nothing, such as padding, may hold anything. A weight of 0 would not stop a NaN.
        with loop(0, self._sweep.rows_in(block)) as row, when(pivots.load(0, row).equals(math.inf)):
            rows.at(row).pointer.fill(0, products.width(self._dim) // products.pair, 0, products.lanes)
        products.transpose(self.by_feature.of(block), rows, self._block, products.width(self._dim) // products.pair)
        if self._rows:
            products.pair_tokens(self.by_token.of(block), rows, self._block, self._dim)


class GradientStep:
    """Gradients to q and k still lack the factor `scales.dot`, and those to v `scales.kept`."""

    def __init__(self, sweep: Sweep, saved: Saved, reads: Sequence[ReadSlope]) -> None:
        self._sweep, self._saved = sweep, saved
        signature, products, scratch = sweep.signature, sweep.products, sweep.scratch
        self.scales, self._block = Scales.of(sweep.program, signature), signature.block
        self._slope = score_slope(signature.variant.score)
        self.keys = TileBuffer(products, scratch, "keys", signature.dim, is_summed=True, is_dotted=True)
        self.values = TileBuffer(products, scratch, "values", signature.v_dim, is_summed=False)
        self._queries = _RowOperand(sweep, "queries", signature.dim)
        self._cotangents = _RowOperand(sweep, "cotangents", signature.v_dim)
        self._row_values = block_stack(sweep, "row values", 3)
        self.dq = block_stack(sweep, "dq", products.width(signature.dim))

        def per_pair(label: str, rows: int = TILE, words: int = signature.block) -> Matrix:
            return scratch.matrix(label, F32, rows, words)

        self._logits, self._dweights, self._slopes = map(per_pair, ("logits", "dweights", "slopes"))
        # After a step, each pair's share of the gradient to the entry that it read.
        self.shares = {read: per_pair("shares") for read in reads}
        self.scores = per_pair("scores")  # before the score function; kept only if such a read's index depends on them
        self._weights, self._ddots, self._ddots_by_key = self._logits, self._dweights, self._dweights
        if products.pair == 2:
            self._weights, self._ddots = (per_pair(label, words=self._block // 2) for label in ("weights", "ddots"))
            self._ddots_by_key = per_pair("ddots by key", rows=TILE // 2)

    def step(self, patch: Patch, dk: Matrix, dv: Matrix) -> None:
        """Take in a patch of the tile that `keys` and `values` hold, and add to that tile's `[key, feature]` sums.

        If it is the only patch of a gathered tile, it sets them.
        """
        signature, products, lookahead = self._sweep.signature, self._sweep.products, self._sweep.lookahead
        block, start, size, dim, v_dim = patch.block, patch.start, patch.size, signature.dim, signature.v_dim
        with when(patch.is_first):
            self._begin(block)
        keys, queries = self.keys.by_feature(start), self._queries.by_feature.of(block)
        products.multiply(
            self._logits.at(start), keys, queries, (size, self._block, dim), adds=False, meanwhile=lookahead.among_keys
        )
        values, cotangents = self.values.by_feature(start), self._cotangents.by_feature.of(block)
        products.multiply(self._dweights.at(start), values, cotangents, (size, self._block, v_dim), adds=False)
        if signature.variant.has_score:
            self._score(patch)
        self._sweep.hide(self._logits, patch)
        self._differentiate(patch)
        for out, left, rows, columns in (
            (dv, self._weights, self._cotangents, v_dim),
            (dk, self._ddots, self._queries, dim),
        ):
            operands = out.at(start), left.at(start), rows.by_token.of(block)
            products.multiply(*operands, (size, columns, self._block), adds=not signature.has_one_block)
        ddots = self._ddots_by_key.at(start >> (products.pair - 1))
        products.multiply(
            self.dq.of(block),
            self.keys.by_token(start),
            ddots,
            (dim, self._block, size),
            adds=True,
            meanwhile=lookahead.among_features(dim),
        )

    def _begin(self, block: Value) -> None:
        products, saved, row_values = self._sweep.products, self._saved, self._row_values.of(block)
        self.dq.of(block).pointer.fill(0, self.dq.size, 0, self._block)
        # A pivot of inf gives weights of 0: to the lanes past the last row, and to rows that see nothing.
        for line, neutral in ((_PIVOT, math.inf), (_RESIDUAL, 0.0), (_DELTA, 0.0)):
            row_values.store(line, 0, constant(neutral, F32, self._block))
        with self._sweep.each_row(block) as (lane, row):
            lse, lse_error, lse_cotangent = saved.scalars(row)
            with when(lse.differs(-math.inf)):
                out, cotangent = saved.out(row), saved.out_cotangent(row)
                total = Variable(constant(0, F32, products.lanes))

                def add(at: Index, used: int, lanes: int) -> None:
                    a, b = (part(at, used).padded(lanes).to(F32) for part in (out, cotangent))
                    for first in range(0, lanes, products.lanes):
                        register = slice(first, first + products.lanes)
                        total.value = fma(a[register], b[register], total.value)

                products.each_chunk(self._sweep.signature.v_dim, add)
                row_values.store(_PIVOT, lane, lse * self.scales.inverse)
                row_values.store(_RESIDUAL, lane, self.scales.residual(lse, lse_error))
                row_values.store(_DELTA, lane, fold(total.value) - lse_cotangent)
        self._queries.load(block, saved.queries, row_values.at(_PIVOT))
        self._cotangents.load(block, saved.out_cotangent, row_values.at(_PIVOT))

    def _score(self, patch: Patch) -> None:
        """Turn dot products into logits, and keep the slopes that come with them."""
        score = self._sweep.signature.variant.score
        slopes = [(self._slope, self._slopes)] * (self._slope.op is not Op.CONST)
        # The slope of a read inside a loop is found as it is scattered.
        slopes += [(const(1.0) if read.steps else read.slope, shares) for read, shares in self.shares.items()]
        slopes += [(SCORE, self.scores)] * any(Axes.SCORE in read.load.axes or read.steps for read in self.shares)
        at_key = self._sweep.hooks.at_block(
            patch.block, [score, *(node for node, _ in slopes)], patch.start, patch.stop
        )
        is_unused = self._row_values.of(patch.block).load(_PIVOT, 0, self._block).equals(math.inf)
        with loop(patch.start, patch.stop) as key:
            emitter = at_key(key).given({SCORE: self._logits.load(key, 0, self._block) * self.scales.dot})
            self._logits.store(key, 0, where(is_unused, -math.inf, emitter(score)))
            for node, out in slopes:
                out.store(key, 0, emitter(node).splat(self._block))

    def _differentiate(self, patch: Patch) -> None:
        signature, products, scales = self._sweep.signature, self._sweep.products, self.scales
        pivot, residual, delta = (self._row_values.of(patch.block).load(line, 0, self._block) for line in range(3))
        at_key = self._sweep.hooks.at_block(patch.block, [signature.variant.keep], patch.start, patch.stop)
        with loop(patch.start, patch.stop, products.pair) as first:
            ddots = []
            for key in (first + line for line in range(products.pair)):
                logit, dweight = self._logits.load(key, 0, self._block), self._dweights.load(key, 0, self._block)
                weight = kept = exp2_weight(fma(logit - pivot, scales.binary, -residual), signature.exp2_degree)
                if signature.variant.has_dropout:
                    keeps = at_key(key)(signature.variant.keep)
                    kept, dweight = where(keeps, weight, 0.0), where(keeps, dweight * scales.kept, 0.0)
                ddot = dscore = weight * (dweight - delta)
                if signature.variant.has_score:
                    is_hidden = logit.equals(-math.inf)  # where a slope may be NaN
                    for shares in self.shares.values():
                        shares.store(key, 0, where(is_hidden, 0.0, dscore * shares.load(key, 0, self._block)))
                    slope = self._slope.attr if self._slope.op is Op.CONST else self._slopes.load(key, 0, self._block)
                    ddot = where(is_hidden, 0.0, dscore * slope)
                self._weights.view(products.element).store(key, 0, kept)
                self._ddots.view(products.element).store(key, 0, ddot)
                ddots.append(ddot)
            if products.pair == 2:
                self._ddots_by_key.store(first >> 1, 0, products.words(ddots))
