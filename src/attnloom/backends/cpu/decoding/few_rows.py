"""Requests with too few rows to fill a register, where the time goes to reading the cache.

A task takes several KV heads through each run of a few keys, so that it reads a page from end to end.
"""

from __future__ import annotations

import math

from attnloom.backends.cpu.decoding.job import (
    FIRST_CAPTURE,
    HEADS_IN_TASK,
    STEP,
    TASK_ROWS,
    DecodingJob,
    DecodingSignature,
)
from attnloom.backends.cpu.decoding.pages import Pages, Pool
from attnloom.backends.cpu.decoding.requests import Request, Work, ceil_quotient, padded_rows, tasks_of
from attnloom.backends.cpu.decoding.results import Arrays
from attnloom.backends.cpu.decoding.streams import Dots, Stream, add_values, in_chunks
from attnloom.backends.cpu.elementary import exp2_weight
from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.hooks import Rows, counting
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import Pointer, Scratch, aligned
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.schedule import Schedule
from attnloom.backends.cpu.signature import BLOCK, TILE
from attnloom.backends.cpu.softmax import HEADROOM, Scales, row_totals
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    Index,
    Value,
    Variable,
    any_lane,
    call,
    constant,
    fold,
    interleaved,
    iota,
    loop,
    maximum,
    minimum,
    shuffle,
    trailing_zeros,
    when,
    where,
)
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, Axes


def write_few_rows_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    with tasks_of(program, Work.FEW_ROWS) as (scratch, request, number):
        _Task(program, signature, scratch, request, number).run()


class _Task:
    """Its rows lie KV head by KV head, each head's padded to whole passes of `rows_at_once`."""

    def __init__(
        self,
        program: Program[DecodingJob],
        signature: DecodingSignature,
        scratch: Scratch,
        request: Request,
        task: Value,
    ) -> None:
        self.signature, self.request, self.scratch, core = signature, request, scratch, signature.core
        self.group, self.lanes = program.integer(lambda job: job.problem.group), core.target.lanes
        kv_heads = program.integer(lambda job: job.problem.kv_heads)
        parts = ceil_quotient(kv_heads, request.span)
        self.split, self.first_kv_head = task // parts, task % parts * request.span
        self.kv_heads = minimum(kv_heads - self.first_kv_head, request.span)
        self.rows = request.q_len * self.group
        self.stride = padded_rows(signature, self.rows)
        self.emitter = Emitter(Operands(program, FIRST_CAPTURE), {}).given({BATCH: request.number})
        self.scales, self.arrays = Scales.of(program, core), Arrays(program, signature, request)
        self.pages = Pages(program, signature, scratch, request)
        takes_pairs = core.unit is Unit.DOT and self.pages.keys.is_paired
        self.dots = Dots(scratch, signature.rows_at_once, takes_pairs)
        self.queries = scratch.matrix("queries", F32, TASK_ROWS, aligned(core.dim, 2 * self.lanes) >> takes_pairs)
        self.sums = scratch.matrix("weighted values", F32, TASK_ROWS, aligned(core.v_dim, 2 * self.lanes))
        self.row_max = scratch.array("row_max", F32, TASK_ROWS)
        self.row_sum = scratch.matrix("row_sum", F32, TASK_ROWS, STEP)  # for each key of a step, until the end
        self.weights = scratch.matrix("weights", F32, TASK_ROWS, STEP)
        self.q_idx, self.head = (scratch.array(label, I64, TASK_ROWS) for label in ("queries of rows", "heads of rows"))
        self.visible = scratch.matrix("visible keys", I32, TASK_ROWS, TILE // STEP)
        self.run_keys = program.integer(lambda job: job.keys_in_run)

    def run(self) -> None:
        request, heads = self.request, self.kv_heads * self.group
        self._begin()
        rows = Rows(request.q_len * heads, lambda row: {Q_INDEX: row})
        emitter = self.emitter.given({HEAD: self.first_kv_head * self.group, HEADS_IN_TASK: heads})
        schedule = Schedule(self.signature.folded, self.scratch, TASK_ROWS // BLOCK, emitter, rows, request.kv_len)
        first_tile, stop_tile = request.tiles_of(self.split, schedule)
        with schedule.tiles(first_tile, stop_tile) as tile:
            is_full = Variable(constant(1, BOOL))
            with loop(0, ceil_quotient(rows.size, BLOCK)) as block:
                is_full.value &= schedule.classify(block, tile)[1]
            self._tile(tile * TILE, minimum(stop_tile * TILE, request.kv_len) - tile * TILE, is_full.value)
        self._finish()

    def _begin(self) -> None:
        dim, lanes, count = self.signature.core.dim, self.lanes, self.kv_heads * self.stride
        for matrix in self.sums, self.row_sum, self.weights:
            matrix.pointer.fill(0, count * matrix.stride, 0, lanes)
        with loop(0, self.kv_heads) as kv_head, loop(0, self.stride) as within:
            row, real = kv_head * self.stride + within, minimum(within, self.rows - 1)
            q_idx, head = real // self.group, (self.first_kv_head + kv_head) * self.group + real % self.group
            self.q_idx.store(row, q_idx)
            self.head.store(row, head)
            query = self.arrays.query(q_idx, head)

            def copy(first: Index, used: int) -> None:
                x = query.load(first, used).padded(2 * lanes)
                if self.dots.takes_pairs:
                    x = x.view(F32)
                elif self.pages.keys.is_paired:
                    x = shuffle(x, x, [*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
                self.queries.store(row, first >> self.dots.takes_pairs, x)

            in_chunks(dim, 2 * lanes, copy)
            logit = self.arrays.sink(head, self.split) * self.scales.inverse
            self.row_max.store(row, logit)
            self.row_sum.store(row, 0, logit.differs(-math.inf).to(F32))

    def _tile(self, first: Value, remaining: Value, is_full: Value) -> None:
        """`remaining` counts the task's keys from `first` on."""
        size = minimum(remaining, TILE)
        start, stop = Variable(0), Variable(size)
        if self.signature.core.variant.has_mask:
            with when(~is_full):
                start.value, stop.value = self._scan(first, size)
        with when(start.value < stop.value):
            located = where(stop.value.equals(TILE), minimum(remaining, TILE + STEP), stop.value)
            self.pages.locate(first, start.value, located)
            with loop(start.value & -STEP, stop.value, STEP) as key:
                self._step(first, key, start.value, stop.value, is_full)

    def _scan(self, first: Value, size: Value) -> tuple[Value, Value]:
        """Evaluate the mask into bits, and return the range of keys that some row sees."""
        mask, start, stop = self.signature.core.variant.mask, Variable(TILE), Variable(0)
        with loop(0, size, STEP) as key:
            keys, seen = counting(first + key, first + size, STEP), Variable(constant(0, I32))
            rows, step = (self.kv_heads * self.stride, 1) if Axes.HEAD in mask.axes else (self.rows, self.group)
            with loop(0, rows, step) as row:
                leaves = {HEAD: self.head.load(row), Q_INDEX: self.q_idx.load(row), KV_INDEX: keys}
                bits = (self.emitter.given(leaves)(mask) & (iota(STEP) < (size - key).to(I32))).view(I32)
                self.visible.store(self._mask_row(row), key // STEP, bits)
                seen.value |= bits
            with when(seen.value.differs(0)):
                start.value = minimum(start.value, key + trailing_zeros(seen.value))
                stop.value = key + STEP - call("llvm.ctlz.i32", seen.value, seen.value, "i1 0")
        return start.value, stop.value

    def _mask_row(self, row: Value) -> Value:
        """Heads that the mask does not tell apart share their bits."""
        return row if Axes.HEAD in self.signature.core.variant.mask.axes else self.q_idx.load(row)

    def _stream(self, pool: Pool, kv_head: Value, step: Value, run: Value) -> Stream:
        """Of the run that begins `run` keys into a step. It fetches the run that comes next."""
        (keys, values), head = (self.pages.keys, self.pages.values), self.first_kv_head + kv_head
        then, shift = (values, self.run_keys - STEP) if pool is keys else (keys, self.run_keys)
        is_last = run + self.run_keys >= STEP
        later = Pointer.at(where(is_last, *(x.of_head(head).address for x in (then, pool))), I8)
        places = then.offsets.offset(step + shift), pool.offsets.offset(step + self.run_keys)
        later_offsets = Pointer.at(where(is_last, *(x.address for x in places)), I64)
        size = where(is_last, *(constant(x.tensor.pointer.kind.size, I64) for x in (then, pool)))
        own, offsets = pool.of_head(head), pool.offsets.offset(step)
        return Stream(
            pool,
            lambda key: own.offset(offsets.load(key)),
            lambda key: later.offset(later_offsets.load(key) * size).view(own.kind),
        )

    def _step(self, tile: Value, key: Value, start: Value, stop: Value, is_full: Value) -> None:
        """The step that begins at `key`. Like `start` and `stop`, that counts from the tile's first key."""
        at_once, pages, variant = self.signature.rows_at_once, self.pages, self.signature.core.variant
        with loop(0, STEP, self.run_keys) as run, loop(0, self.kv_heads) as kv_head:
            stream = self._stream(pages.keys, kv_head, key, run)
            with loop(kv_head * self.stride, (kv_head + 1) * self.stride, at_once) as row:
                self.dots.find(row, self.queries.at(row), stream, run, run + self.run_keys)
        keys = self.emitter.given({KV_INDEX: counting(tile + key, tile + stop, STEP)})
        exists = (iota(STEP) < (stop - key).to(I32)).view(I32)
        with loop(0, self.kv_heads) as kv_head:
            k_scale, v_scale = (x.scale(self.first_kv_head + kv_head, key, STEP) for x in (pages.keys, pages.values))
            with loop(kv_head * self.stride, kv_head * self.stride + self.rows) as row:
                logits, bits = self.dots.of(row), exists
                if self.signature.k.is_scaled:
                    logits *= k_scale
                if variant.has_score:
                    leaves = {HEAD: self.head.load(row), Q_INDEX: self.q_idx.load(row), SCORE: logits * self.scales.dot}
                    logits = keys.given(leaves)(variant.score)
                if variant.has_mask:
                    bits = where(is_full, exists, self.visible.load(self._mask_row(row), key // STEP))
                weights = self._weigh(row, where(bits.view(BOOL), logits, -math.inf))
                self.weights.store(row, 0, weights * v_scale if self.signature.v.is_scaled else weights)
        with loop(0, STEP, self.run_keys) as run, loop(0, self.kv_heads) as kv_head:
            stream = self._stream(pages.values, kv_head, key, run)
            used = maximum(start - key, run), minimum(stop - key, run + self.run_keys)
            with loop(kv_head * self.stride, (kv_head + 1) * self.stride, at_once) as row:
                add_values(self.sums.at(row), self.weights.at(row), at_once, stream, *used)

    def _weigh(self, row: Value, logits: Value) -> Value:
        """One step of a row's online softmax. A NaN may miss `row_max`; it reaches `row_sum` by its own weight."""
        binary, old = self.scales.binary, self.row_max.load(row)
        with when(any_lane((logits - old) * binary > HEADROOM)):
            highest = fold(maximum(logits, -math.inf), maximum)
            decay = exp2_weight(((old - highest) * binary).splat(self.lanes))
            self.row_max.store(row, highest)
            for matrix in self.sums, self.row_sum:
                with loop(0, matrix.stride, self.lanes) as column:
                    matrix.store(row, column, matrix.load(row, column, self.lanes) * decay)
        row_max = self.row_max.load(row)
        weights = exp2_weight((logits - where(row_max.equals(-math.inf), 0.0, row_max)) * binary)
        self.row_sum.at(row).pointer.add(0, weights)
        return weights

    def _finish(self) -> None:
        core, lanes = self.signature.core, self.lanes
        with loop(0, self.kv_heads) as kv_head, loop(kv_head * self.stride, kv_head * self.stride + self.rows) as row:
            head, sums = self.head.load(row), self.sums.at(row).pointer
            row_sum, sink = fold(self.row_sum.load(row, 0, STEP)), self.arrays.sink(head, self.split)
            totals = row_totals(self.scales, self.row_max.load(row), row_sum, sink)
            with loop(0, self.sums.stride, 2 * lanes) as first:
                x = sums.load(first, 2 * lanes) * totals.factor
                sums.store(first, interleaved(x[:lanes], x[lanes:]) if self.pages.values.is_paired else x)
            for places in self.arrays.destinations(self.split):
                place = places(self.q_idx.load(row), head)
                Products(core).store(place.out, sums.load, core.v_dim)
                place.store_totals(totals.lse, totals.residual)
