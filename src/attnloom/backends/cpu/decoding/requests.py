"""The lengths are data, so a first phase checks them and cuts each request into tasks for the later phases."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from attnloom.backends.cpu.decoding.job import MAX_SPLITS, DecodingJob, DecodingSignature, few_rows, heads_together
from attnloom.backends.cpu.forward import FIRST_CAPTURE, max_blocks
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Matrix, Scratch
from attnloom.backends.cpu.rows import Shape
from attnloom.backends.cpu.signature import SEGMENT
from attnloom.backends.cpu.sweep import Sweep
from attnloom.backends.cpu.vector import (
    BOOL,
    I64,
    Value,
    Variable,
    ceil_quotient,
    constant,
    loop,
    maximum,
    minimum,
    when,
    where,
    while_,
)
from attnloom.expr.nodes import Array


class Work(enum.IntEnum):
    FEW_ROWS = 0
    MANY_ROWS = 1
    MERGE = 2


class Request(NamedTuple):
    number: Value
    kv_len: Value
    q_len: Value
    first_token: Value  # in q; 0 if q has an axis for the batch
    splits: Value
    first_partial: Value  # token, among the partial results
    span: Value  # of a task: its KV heads if there are few rows, else its queries

    def tiles_of(self, split: Value, sweep: Sweep) -> tuple[Value, Value]:
        """A split's first tile and the one after its last. The splits divide what the mask leaves, not all the keys."""
        first, stop = Variable(0), Variable(sweep.schedule.tile_count)
        with when(self.splits > 1):
            if sweep.signature.is_invariant:
                first.value, stop.value = split * SEGMENT, (split + 1) * SEGMENT
            else:
                start = sweep.schedule.first_tile()
                first.value, stop.value = (start + (stop.value - start) * (split + n) // self.splits for n in (0, 1))
        return first.value, stop.value


def panel_shape(program: Program[DecodingJob], span: Value) -> Shape:
    return Shape(program.integer(lambda job: job.panel_heads), span, program.integer(lambda job: job.run))


def captured(program: Program[DecodingJob], label: str, array: Array, rank: int) -> Tensor:
    slot, dtype = array
    return program.tensor(label, FIRST_CAPTURE + slot, dtype, rank, lambda job: job.problem.captures[slot])


def padded_rows(signature: DecodingSignature, rows: Value) -> Value:
    return ceil_quotient(rows, signature.rows_at_once) * signature.rows_at_once


def _records(program: Program[DecodingJob]) -> Matrix:
    """For each request, and one past the last: the number of its first task of each kind, then its `Request`."""
    width = len(Work) + len(Request._fields)
    return Matrix(program.shared("requests", I64, lambda job: (job.problem.batch + 1) * width), width)


class Planner:
    """Reads and checks the lengths. If any of them, or a used table entry, is wrong, `is_bad` and there is no task."""

    def __init__(self, program: Program[DecodingJob], signature: DecodingSignature) -> None:
        self._program, self._signature, self._records = program, signature, _records(program)
        self._is_bad, tokens, keys = Variable(constant(0, BOOL)), Variable(0), Variable(0)
        batch = program.integer(lambda job: job.problem.batch)
        # Each length is read once, so not even a write from another thread can get past the check.
        with loop(0, batch) as number:
            kv_len, q_len = self._lengths(number, tokens.value)
            self._records.store(number, 0, kv_len)
            self._records.store(number, 1, q_len)
            tokens.value += q_len
            keys.value += kv_len
        self.is_bad, self.tokens = self._is_bad.value, tokens.value
        first_tasks, first_token, first_partial = [Variable(0) for _ in Work], Variable(0), Variable(0)
        with loop(0, batch) as number:
            kv_len, q_len = self._records.load(number, 0), where(self.is_bad, 0, self._records.load(number, 1))
            room = program.integer(lambda job: job.partial_tokens) - first_partial.value
            splits = self._splits(kv_len, q_len, keys.value, room)
            span, tasks = self._cut(splits, q_len, keys.value)
            request = Request(number, kv_len, q_len, first_token.value, splits, first_partial.value, span)
            for column, x in enumerate((*(first.value for first in first_tasks), *request)):
                self._records.store(number, column, x)
            for first, count in zip(first_tasks, tasks, strict=True):
                first.value += where(q_len > 0, count, 0)
            first_partial.value += where(splits > 1, splits * q_len, 0)
            if signature.is_paged:
                first_token.value += q_len
        for work, total in zip(Work, first_tasks, strict=True):
            self._records.store(batch, work, total.value)

    def _checked(self, x: Value, most: Value) -> Value:
        is_bad = (x < 0) | (x > most)
        self._is_bad.value |= is_bad
        return where(is_bad, 0, x.to(I64))

    def _lengths(self, number: Value, tokens_before: Value) -> tuple[Value, Value]:
        program, signature, integer = self._program, self._signature, self._program.integer
        q_len = integer(lambda job: job.problem.q_len)
        if signature.kv_lengths is None:
            return integer(lambda job: job.problem.kv_len), q_len
        kv_len = captured(program, "kv_lengths", signature.kv_lengths, 1).at(number).load()
        kv_len = self._checked(kv_len, integer(lambda job: job.problem.paged.kv_limit))
        if signature.q_lengths is not None:
            most = minimum(q_len - tokens_before, integer(lambda job: job.problem.paged.q_limit))
            q_len = self._checked(captured(program, "q_lengths", signature.q_lengths, 1).at(number).load(), most)
        if signature.table is not None:
            table = captured(program, "page_table", signature.table, 2)
            with loop(0, ceil_quotient(kv_len, integer(lambda job: job.problem.k.shape[2]))) as column:
                self._checked(table.at(number, column).load(), integer(lambda job: job.problem.k.shape[0] - 1))
        return kv_len, q_len

    def _splits(self, kv_len: Value, q_len: Value, all_keys: Value, room: Value) -> Value:
        """`room` is what is left for partial results, in tokens."""
        integer, is_reproducible = self._program.integer, self._program.flag(lambda job: job.is_reproducible)
        share = ceil_quotient(where(is_reproducible, kv_len, all_keys), integer(lambda job: job.shares))
        least_share = integer(lambda job: job.least_share)
        splits = ceil_quotient(kv_len, maximum(share, least_share))
        splits = maximum(minimum(splits, constant(MAX_SPLITS, I64) // maximum(q_len, 1)), 1)
        if not self._signature.core.is_invariant:
            return splits
        segments = ceil_quotient(kv_len, least_share)
        return where((splits > 1) & (segments * q_len <= room), segments, 1)

    def _cut(self, splits: Value, q_len: Value, all_keys: Value) -> tuple[Value, list[Value]]:
        """The span, and the tasks of each kind."""
        signature, core, integer = self._signature, self._signature.core, self._program.integer
        heads, panel_heads = integer(lambda job: job.problem.heads), integer(lambda job: job.panel_heads)
        blocks = ceil_quotient(maximum(q_len, 1) * panel_heads, core.block * integer(lambda job: job.panels))
        blocks = where(splits > 1, max_blocks(core), minimum(blocks, max_blocks(core)))
        span = maximum(blocks, ceil_quotient(panel_heads, core.block)) * core.block // panel_heads
        tasks = [constant(0, I64), splits * (heads // panel_heads) * panel_shape(self._program, span).panels(q_len)]
        if signature.rows_at_once:
            kv_heads = integer(lambda job: job.problem.kv_heads)
            rows = maximum(q_len, 1) * integer(lambda job: job.problem.group)
            most = constant(signature.few_rows_block, I64) // padded_rows(signature, rows)
            most = minimum(most, integer(lambda job: heads_together(job.problem)))
            # With too few parts to go round, the threads take different heads.
            parts = ceil_quotient(all_keys, integer(lambda job: job.least_share))
            parts = parts if signature.may_split else integer(lambda job: job.problem.batch)
            fair = kv_heads * parts // integer(lambda job: job.workers)
            most = where(self._program.flag(lambda job: job.is_reproducible), most, minimum(most, fair))
            groups, has_few = ceil_quotient(kv_heads, maximum(most, 1)), rows <= few_rows(core)
            span = where(has_few, ceil_quotient(kv_heads, groups), span)
            tasks = [where(has_few, splits * ceil_quotient(kv_heads, span), 0), where(has_few, 0, tasks[1])]
        return span, [*tasks, where(splits > 1, heads, 0)]


def key_length(program: Program[DecodingJob], number: Value) -> Value:
    """Of a request, once planned."""
    return _records(program).load(number, len(Work) + Request._fields.index("kv_len"))


@contextmanager
def tasks_of(
    program: Program[DecodingJob], work: Work, may_occur: Callable[[DecodingJob], bool] = lambda job: True
) -> Iterator[tuple[Scratch, Request, Value]]:
    """A phase that runs once for each task of that kind, with its request and its number within the request."""
    with program.phase(lambda job: job.workers if may_occur(job) else 0) as worker:
        records, number = _records(program), Variable(0)
        total = records.load(program.integer(lambda job: job.problem.batch), work)
        with worker._replace(task_count=total).tasks() as task:
            with while_(lambda: records.load(number.value + 1, work) <= task):
                number.value += 1
            request = Request(*(records.load(number.value, len(Work) + i) for i in range(len(Request._fields))))
            yield worker.scratch, request, task - records.load(number.value, work)
