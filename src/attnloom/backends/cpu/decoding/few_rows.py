"""Requests with too few rows to fill a register, where the time goes to reading the cache.

A task takes several KV heads through each key, so that it reads a page from end to end.
"""

from __future__ import annotations

from attnloom.backends.cpu.decoding.job import (
    FIRST_CAPTURE,
    HEADS_IN_TASK,
    STREAMS,
    TASK_ROWS,
    DecodingJob,
    DecodingSignature,
)
from attnloom.backends.cpu.decoding.pages import Pages
from attnloom.backends.cpu.decoding.requests import Request, Work, ceil_quotient, padded_rows, tasks_of
from attnloom.backends.cpu.decoding.results import Arrays
from attnloom.backends.cpu.decoding.softmax import Softmax
from attnloom.backends.cpu.decoding.streams import Heads, Keys, Streams
from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.hooks import Rows, counting
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import Scratch
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.schedule import Schedule
from attnloom.backends.cpu.signature import BLOCK, TILE
from attnloom.backends.cpu.vector import (
    BOOL,
    I8,
    I32,
    I64,
    Value,
    Variable,
    constant,
    iota,
    leading_zeros,
    loop,
    minimum,
    round_up,
    trailing_zeros,
    when,
    where,
)
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Axes

_WORD = 32  # keys that the mask is evaluated on at once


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
        self.signature, self.request, self.scratch = signature, request, scratch
        self.group = program.integer(lambda job: job.problem.group)
        kv_heads = program.integer(lambda job: job.problem.kv_heads)
        parts = ceil_quotient(kv_heads, request.span)
        self.split, first = task // parts, task % parts * request.span
        self.rows = request.q_len * self.group  # of each KV head
        self.heads = Heads(first, minimum(kv_heads - first, request.span), padded_rows(signature, self.rows))
        self.rows_in_register = signature.core.target.lanes // STREAMS
        self.all_rows = round_up(self.heads.number * self.heads.rows, self.rows_in_register)
        self.emitter = Emitter(Operands(program, FIRST_CAPTURE), {}).given({BATCH: request.number})
        self.arrays, self.pages = Arrays(program, signature, request), Pages(program, signature, scratch, request)
        self.streams = Streams(signature, scratch, self.pages, self.heads, program.integer(lambda job: job.keys_ahead))
        self.softmax = Softmax(signature.core, scratch, self.emitter, self.streams)
        self.visible = scratch.matrix("visible keys", I32, TASK_ROWS, TILE // _WORD + 2)  # read 64 bits at a time

    def run(self) -> None:
        request, heads = self.request, self.heads.number * self.group
        self._begin()
        rows = Rows(request.q_len * heads, lambda row: {Q_INDEX: row})
        emitter = self.emitter.given({HEAD: self.heads.first * self.group, HEADS_IN_TASK: heads})
        schedule = Schedule(self.signature.folded, self.scratch, TASK_ROWS // BLOCK, emitter, rows, request.kv_len)
        first_tile, stop_tile = request.tiles_of(self.split, schedule)
        with schedule.tiles(first_tile, stop_tile) as tile:
            is_full = Variable(constant(1, BOOL))
            with loop(0, ceil_quotient(rows.size, BLOCK)) as block:
                is_full.value &= schedule.classify(block, tile)[1]
            self._tile(tile * TILE, minimum(stop_tile * TILE, request.kv_len) - tile * TILE, is_full.value)
        self._finish()

    def _query_and_head(self, row: Value) -> tuple[Value, Value]:
        """A row of padding repeats a real one."""
        kv_head = self.heads.first + minimum(row // self.heads.rows, self.heads.number - 1)
        real = minimum(row % self.heads.rows, self.rows - 1)
        return real // self.group, kv_head * self.group + real % self.group

    def _begin(self) -> None:
        with loop(0, self.all_rows) as row:
            q_idx, head = self._query_and_head(row)
            self.streams.set_query(row, self.arrays.query(q_idx, head))
            self.softmax.begin(row, q_idx, head, self.arrays.sink(head, self.split))

    def _tile(self, first: Value, remaining: Value, is_full: Value) -> None:
        """`remaining` counts the task's keys from `first` on."""
        size = minimum(remaining, TILE)
        start, stop = Variable(0), Variable(size)
        if self.signature.core.variant.has_mask:
            with when(~is_full):
                start.value, stop.value = self._scan(first, size)
        keys = Keys(start.value, stop.value)
        with when(keys.start < keys.stop):
            self.pages.locate(first, keys.start, where(keys.stop.equals(TILE), minimum(remaining, 2 * TILE), keys.stop))
            self.streams.find_dots(keys)
            if self.signature.core.variant.has_mask:
                with when(~is_full):
                    self._deal_bits(keys)
            with loop(0, self.all_rows, self.rows_in_register) as row:
                self.softmax.step(row, first, keys, is_full)
            self.streams.add_values(keys)

    def _scan(self, first: Value, size: Value) -> tuple[Value, Value]:
        """Evaluate the mask into bits, and return the range of keys that some row sees."""
        mask, start, stop = self.signature.core.variant.mask, Variable(TILE), Variable(0)
        rows, step = (self.all_rows, 1) if Axes.HEAD in mask.axes else (self.rows, self.group)
        with loop(0, size, _WORD) as key:
            keys, seen = counting(first + key, first + size, _WORD), Variable(0)
            with loop(0, rows, step) as row:
                leaves = {HEAD: self.softmax.head.load(row), Q_INDEX: self.softmax.q_idx.load(row), KV_INDEX: keys}
                bits = (self.emitter.given(leaves)(mask) & (iota(_WORD) < (size - key).to(I32))).view(I32)
                self.visible.store(self._mask_row(row), key // _WORD, bits)
                seen.value |= bits.unsigned(I64)
            with when(seen.value.differs(0)):
                start.value = minimum(start.value, key + trailing_zeros(seen.value))
                stop.value = key + 64 - leading_zeros(seen.value)
        return start.value, stop.value

    def _mask_row(self, row: Value) -> Value:
        """Heads that the mask does not tell apart share their bits."""
        return row if Axes.HEAD in self.signature.core.variant.mask.axes else self.softmax.q_idx.load(row).to(I64)

    def _deal_bits(self, keys: Keys) -> None:
        """Give each stream of each row the bits from its first key on."""
        with loop(0, self.all_rows) as row, loop(0, STREAMS) as stream:
            key, bits = keys.at(0, stream), self.visible.at(self._mask_row(row)).pointer.view(I8)
            self.softmax.visible.store(row, stream, bits.offset(key >> 3).view(I64).load() >> (key & 7))

    def _finish(self) -> None:
        core = self.signature.core
        with (
            loop(0, self.heads.number * self.heads.rows, self.heads.rows) as first,
            loop(first, first + self.rows) as row,
        ):
            q_idx, head = (x.load(row).to(I64) for x in (self.softmax.q_idx, self.softmax.head))
            totals = self.softmax.totals(row, self.arrays.sink(head, self.split))
            sums = self.streams.finished(row, totals.factor)
            for places in self.arrays.destinations(self.split):
                place = places(q_idx, head)
                Products(core).store(place.out, sums.load, core.v_dim)
                place.store_totals(totals.lse, totals.lse_error)
