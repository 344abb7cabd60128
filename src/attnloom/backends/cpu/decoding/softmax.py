"""The online softmax of a few rows, between their two products. A lane is one row's part of one stream."""

from __future__ import annotations

import math

from attnloom.backends.cpu.decoding.job import STREAMS, TASK_ROWS
from attnloom.backends.cpu.decoding.streams import Keys, Streams
from attnloom.backends.cpu.elementary import exp2_weight
from attnloom.backends.cpu.emitter import Emitter
from attnloom.backends.cpu.memory import Scratch
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.softmax import HEADROOM, RowTotals, Scales, row_totals
from attnloom.backends.cpu.vector import (
    F32,
    I32,
    Value,
    Variable,
    any_lane,
    fold,
    iota,
    loop,
    maximum,
    minimum,
    shuffle,
    when,
    where,
)
from attnloom.expr.nodes import HEAD, KV_INDEX, Q_INDEX, SCORE, Axes, walk


class Softmax:
    def __init__(self, signature: Signature, scratch: Scratch, emitter: Emitter, streams: Streams) -> None:
        """`emitter` knows BATCH."""
        self._signature, self._emitter, self._streams = signature, emitter, streams
        self._scales, self._lanes = Scales.of(emitter.operands.program, signature), signature.target.lanes
        self.q_idx, self.head, self.visible = (
            scratch.matrix(label, I32, TASK_ROWS, STREAMS) for label in ("q_idx", "heads", "visible ranks")
        )
        self._row_max, self._row_sum = (scratch.matrix(x, F32, TASK_ROWS, STREAMS) for x in ("row_max", "row_sum"))

    def begin(self, row: Value, q_idx: Value, head: Value, sink: Value) -> None:
        logit = sink * self._scales.inverse
        for matrix, x in (self.q_idx, q_idx), (self.head, head), (self._row_max, logit):
            matrix.store(row, 0, x.splat(STREAMS))
        self._row_sum.store(row, 0, logit.differs(-math.inf).to(F32).splat(1).padded(STREAMS))
        self._streams.sums.at(row).pointer.fill(0, self._streams.sums.stride, 0, self._lanes)

    def step(self, row: Value, tile: Value, keys: Keys, is_full: Value) -> None:
        """From dot products to weights, for a register of rows. Unless `is_full`, `visible` has a bit for each rank."""
        streams, lanes, first = self._streams, self._lanes, row * STREAMS
        self._raise_maximum(row, self._find_logits(row, tile, keys, is_full))
        row_max, total = self._row_max.load(row, 0, lanes), Variable(self._row_sum.load(row, 0, lanes))
        shift = where(row_max.equals(-math.inf), 0.0, row_max)  # a row that has seen nothing must not get inf - inf
        with loop(0, keys.ranks) as rank:
            power = (streams.dots.load(rank, first, lanes) - shift) * self._scales.binary
            weights = exp2_weight(power, self._signature.exp2_degree)
            total.value += weights
            streams.weights.store(rank, first, weights)
        self._row_sum.store(row, 0, total.value)

    def _find_logits(self, row: Value, tile: Value, keys: Keys, is_full: Value) -> Value:
        """In place. Returns each lane's highest. A NaN may be lost there; it reaches `row_sum` by its own weight."""
        variant, dots, lanes = self._signature.variant, self._streams.dots, self._lanes
        emitter = self._emitter.given({HEAD: self.head.load(row, 0, lanes), Q_INDEX: self.q_idx.load(row, 0, lanes)})
        of_rows = (x for x in walk(variant.score) if not (x.axes & (Axes.KV | Axes.SCORE) or x.steps))
        emitter = emitter.given({x: emitter(x) for x in of_rows})
        start, stop, ranks, tile = (x.to(I32) for x in (*keys, keys.ranks, tile))
        firsts = (iota(lanes) & STREAMS - 1) * ranks + start
        bits = where(is_full, -1, self.visible.load(row, 0, lanes)) if variant.has_mask else None
        highest = Variable(self._row_max.load(row, 0, lanes))
        with loop(0, keys.ranks) as rank:
            logits, key = dots.load(rank, row * STREAMS, lanes), firsts + rank.to(I32)
            if variant.has_score:
                leaves = {KV_INDEX: minimum(key, stop - 1) + tile, SCORE: logits * self._scales.dot}
                logits = emitter.given(leaves)(variant.score)
            is_visible = key < stop if bits is None else (key < stop) & (bits & 1 << rank.to(I32)).differs(0)
            logits = where(is_visible, logits, -math.inf)
            highest.value = maximum(logits, highest.value)
            dots.store(rank, row * STREAMS, logits)
        return highest.value

    def _raise_maximum(self, row: Value, highest: Value) -> None:
        """Only for the rows that need it, so that a row's result does not depend on the others in its register."""
        lanes, binary, sums = self._lanes, self._scales.binary, self._streams.sums
        for distance in 1, 2:  # a row's streams add to the same sums, so they share one maximum
            highest = maximum(highest, shuffle(highest, highest, [lane ^ distance for lane in range(lanes)]))
        old = self._row_max.load(row, 0, lanes)
        rises = (highest - old) * binary > HEADROOM
        with when(any_lane(rises)):
            decay = where(rises, exp2_weight((old - highest) * binary), 1.0)
            self._row_max.store(row, 0, where(rises, highest, old))
            self._row_sum.store(row, 0, self._row_sum.load(row, 0, lanes) * decay)
            with loop(0, sums.stride, lanes) as column:
                for other in range(lanes // STREAMS):
                    sums.store(row + other, column, sums.load(row + other, column, lanes) * decay[other * STREAMS])

    def totals(self, row: Value, sink: Value) -> RowTotals:
        return row_totals(self._scales, self._row_max.load(row), fold(self._row_sum.load(row, 0, STREAMS)), sink)
