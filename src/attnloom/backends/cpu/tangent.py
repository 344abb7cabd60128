"""The launch of forward mode. Inputs: q, k, v, out, lse, lse_error, the tangents of q, k and v, captures.

With weights `w` and scores whose tangent is `t`, the lse's tangent is `sum(w * t)`, and the output's is
`(w * t) @ v + w @ v_tangent - sum(w * t) * out`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from attnloom.backends.cpu.amx import halves
from attnloom.backends.cpu.elementary import exp2_weight
from attnloom.backends.cpu.forward import ForwardJob, each_panel
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.products import Source
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.softmax import QueryBlocks, Scales, block_stack
from attnloom.backends.cpu.sweep import Patch, Sweep, TileBuffer
from attnloom.backends.cpu.vector import F32, Index, Value, Variable, constant, fma, loop, when, where
from attnloom.backends.protocol import Varied
from attnloom.expr.derivative import read_slopes, score_slope, score_tangent
from attnloom.expr.nodes import SCORE, Node

_OUT, _LSE, _LSE_ERROR, _Q_TANGENT, _K_TANGENT, _V_TANGENT, _FIRST_CAPTURE = range(3, 10)
# The last is lse's tangent again, from terms rounded as the product takes them, so that a lone key's cancels exactly.
_PIVOT, _RESIDUAL, _LSE_TANGENT, _AS_MULTIPLIED = range(4)


class Terms(NamedTuple):
    """Which tangents a kernel takes."""

    q: bool
    k: bool
    v: bool
    slots: tuple[int, ...]

    @staticmethod
    def of(varied: Varied) -> Terms:
        return Terms(varied.q is not None, varied.k is not None, varied.v is not None, varied.slots)

    @property
    def scores(self) -> bool:
        return self.q or self.k or bool(self.slots)


def max_blocks(signature: Signature) -> int:
    return signature.max_blocks(2 * signature.dim + signature.v_dim)


def write_tangent(signature: Signature, terms: Terms) -> Program[ForwardJob]:
    dtype, dim, v_dim, score = signature.dtype, signature.dim, signature.v_dim, signature.variant.score
    of_captures, position = (
        score_tangent(score, terms.slots, signature.capture_count),
        _FIRST_CAPTURE + signature.capture_count,
    )
    if not read_slopes(score, terms.slots):  # only the mask reads them
        terms = terms._replace(slots=())
    with writing(signature.module()) as module:
        program: Program[ForwardJob] = Program(module, position + 2)

        def tangent(name: str, place: int) -> Tensor:
            return program.tensor(f"the tangent of {name}", place, dtype, 3, lambda job: getattr(job.varied, name))

        def per_row(label: str, place: int) -> Callable[[Value], Pointer]:
            return panel.row_of(program.tensor(label, place, "float32", 3, lambda job: job.problem.lse))

        def like_out(label: str, place: int) -> Callable[[Value], Pointer]:
            return panel.row_of(program.tensor(label, place, dtype, 3, lambda job: job.problem.out), v_dim)

        roots = score_slope(score), of_captures
        with each_panel(program, signature, _FIRST_CAPTURE, max_blocks(signature), roots) as (panel, _):
            sweep, sources = panel.sweep, [panel.queries]
            if terms.q:
                sources.append(panel.source(tangent("q", _Q_TANGENT), dim))
            step = _Step(sweep, terms, of_captures, sources, per_row("lse", _LSE), per_row("lse_error", _LSE_ERROR))
            out, out_tangent = like_out("out", _OUT), like_out("the tangent of out", position)
            loads = [(step.keys, panel.keys), (step.values, panel.values)][: 1 + terms.scores]
            if terms.k:
                loads.append((step.key_tangents, panel.tiles_of(tangent("k", _K_TANGENT), dim)))
            if terms.v:
                loads.append((step.value_tangents, panel.tiles_of(tangent("v", _V_TANGENT), v_dim)))
            with sweep.tiles() as tile, sweep.patches(tile, lambda: panel.load_each(tile, loads)) as patch:
                step.step(patch)
            with loop(0, sweep.block_count) as block:
                step.finish(block, out, out_tangent, per_row("the tangent of lse", position + 1))
        program.finish({position: lambda job: job.problem.out})
    return program


class _Step:
    """Everything is held transposed, with a row in each lane, as in the forward pass."""

    def __init__(
        self,
        sweep: Sweep,
        terms: Terms,
        of_captures: Node,
        sources: list[Source],
        lse: Callable[[Value], Pointer],
        lse_error: Callable[[Value], Pointer],
    ) -> None:
        """`of_captures` is their part of a score's tangent. `sources` read q, and its tangent if there is one."""
        signature, products, scratch = sweep.signature, sweep.products, sweep.scratch
        self._sweep, self._terms, self._of_captures, self._lse, self._lse_error = (
            sweep,
            terms,
            of_captures,
            lse,
            lse_error,
        )
        self._scales, self._lanes = Scales.of(sweep.program, signature), signature.block
        self.keys, self.key_tangents = (
            TileBuffer(products, scratch, label, signature.dim, is_summed=False) for label in ("keys", "their tangents")
        )
        self.values, self.value_tangents = (
            TileBuffer(products, scratch, label, signature.v_dim, is_summed=True)
            for label in ("values", "their tangents")
        )
        self._queries = [QueryBlocks(sweep, source) for source in sources]
        self._sums = block_stack(sweep, "sums", products.width(signature.v_dim))
        self._row_values = block_stack(sweep, "row values", 4)
        self._logits, self._tangents = (
            scratch.matrix(label, F32, TILE, self._lanes) for label in ("logits", "tangents")
        )

    def step(self, patch: Patch) -> None:
        sweep, terms, signature, products = self._sweep, self._terms, self._sweep.signature, self._sweep.products
        block, start = patch.block, patch.start
        with when(patch.is_first):
            self._begin(block)
        queries, q_tangents, shape = (
            self._queries[0].of(block),
            self._queries[-1].of(block),
            (patch.size, self._lanes, signature.dim),
        )
        keys, tangents = self.keys.by_feature(start), self._tangents.at(start)
        products.multiply(
            self._logits.at(start), keys, queries, shape, adds=False, meanwhile=sweep.lookahead.among_keys
        )
        if terms.q:
            products.multiply(tangents, keys, q_tangents, shape, adds=False)
        if terms.k:
            products.multiply(tangents, self.key_tangents.by_feature(start), queries, shape, adds=terms.q)
        if signature.variant.has_score:
            self._score(patch)
        sweep.hide(self._logits, patch)
        self._weigh(patch)
        pairs = [(self.values, self._tangents)] * terms.scores + [(self.value_tangents, self._logits)] * terms.v
        for buffer, weights in pairs:
            products.multiply(
                self._sums.of(block),
                buffer.by_token(start),
                weights.at(start >> (products.pair - 1)),
                (signature.v_dim, self._lanes, patch.size),
                adds=True,
                meanwhile=sweep.lookahead.among_features(signature.v_dim * len(pairs)),
            )

    def _begin(self, block: Value) -> None:
        for queries in self._queries:
            queries.load(block)
        self._sums.of(block).pointer.fill(0, self._sums.size, 0, self._lanes)
        row_values = self._row_values.of(block)
        # A pivot of inf gives weights of 0: to the lanes past the last row, and to rows that see nothing.
        for line, neutral in ((_PIVOT, math.inf), (_RESIDUAL, 0.0), (_LSE_TANGENT, 0.0), (_AS_MULTIPLIED, 0.0)):
            row_values.store(line, 0, constant(neutral, F32, self._lanes))
        with self._sweep.each_row(block) as (lane, row):
            lse = self._lse(row).load()
            with when(lse.differs(-math.inf)):
                row_values.store(_PIVOT, lane, lse * self._scales.inverse)
                row_values.store(_RESIDUAL, lane, self._scales.residual(lse, self._lse_error(row).load()))

    def _score(self, patch: Patch) -> None:
        """Turn dot products into logits, and their tangents likewise."""
        score, terms = self._sweep.signature.variant.score, self._terms
        slope = score_slope(score)
        at_key = self._sweep.hooks.at_block(patch.block, [score, slope, self._of_captures], patch.start, patch.stop)
        with loop(patch.start, patch.stop) as key:
            emitter = at_key(key).given({SCORE: self._logits.load(key, 0, self._lanes) * self._scales.dot})
            self._logits.store(key, 0, emitter(score).splat(self._lanes))
            tangent = emitter(self._of_captures).splat(self._lanes)
            if terms.q or terms.k:
                tangent = fma(self._tangents.load(key, 0, self._lanes), emitter(slope) * self._scales.dot, tangent)
            self._tangents.store(key, 0, tangent)

    def _weigh(self, patch: Patch) -> None:
        """In place: logits become weights, and tangents their products with those, both as rows of words."""
        signature, products, terms = self._sweep.signature, self._sweep.products, self._terms
        row_values = self._row_values.of(patch.block)
        pivot, residual = (row_values.load(line, 0, self._lanes) for line in (_PIVOT, _RESIDUAL))
        at_key = self._sweep.hooks.at_block(patch.block, [signature.variant.keep], patch.start, patch.stop)
        total, rounded = (Variable(constant(0, F32, self._lanes)) for _ in range(2))
        with loop(patch.start, patch.stop, products.pair) as first:
            weights, shares, undropped = [], [], []
            for key in (first + line for line in range(products.pair)):
                logit, keeps = self._logits.load(key, 0, self._lanes), at_key(key)(signature.variant.keep)
                weight = exp2_weight(fma(logit - pivot, self._scales.binary, -residual), signature.exp2_degree)
                weights.append(where(keeps, weight, 0.0))
                if terms.scores:  # a hidden pair's tangent may be NaN
                    tangent = self._tangents.load(key, 0, self._lanes) * self._scales.natural
                    share = where(logit.equals(-math.inf), 0.0, weight * tangent)
                    total.value += share
                    shares.append(where(keeps, share, 0.0))
                    undropped.append(share)
            if terms.scores:
                word = products.words(undropped)
                rounded.value += word if products.pair == 1 else Value.__add__(*halves(word))
            for out, rows in [(self._logits, weights)] * terms.v + [(self._tangents, shares)] * terms.scores:
                out.store(first >> (products.pair - 1), 0, products.words(rows))
        row_values.at(_LSE_TANGENT).pointer.add(0, total.value)
        row_values.at(_AS_MULTIPLIED).pointer.add(0, rounded.value)

    def finish(
        self,
        block: Value,
        out: Callable[[Value], Pointer],
        out_tangent: Callable[[Value], Pointer],
        lse_tangent: Callable[[Value], Pointer],
    ) -> None:
        sweep, products, v_dim = self._sweep, self._sweep.products, self._sweep.signature.v_dim
        sums = products.buffer(sweep.scratch, "finished rows", self._lanes, products.width(v_dim))
        has_started = sweep.has_started(block)
        with when(has_started):
            products.transpose(sums, self._sums.of(block), v_dim, self._lanes)
        with sweep.each_row(block) as (lane, row):
            with when(has_started):
                total, rounded = (self._row_values.of(block).load(x, lane) for x in (_LSE_TANGENT, _AS_MULTIPLIED))
                source, destination = out(row), out_tangent(row)

                def write(at: Index, used: int, lanes: int) -> None:
                    taken = source.load(at, used).padded(lanes).to(F32) * rounded
                    tangent = fma(sums.load(lane, at, lanes), self._scales.kept, -taken)
                    destination.store(at, tangent.to(destination.kind)[:used])

                products.each_chunk(v_dim, write)
                lse_tangent(row).store(0, total)
            with when(~has_started):
                products.store(out_tangent(row), lambda at, lanes: constant(0, F32, lanes), v_dim)
                lse_tangent(row).store(0, 0.0)
