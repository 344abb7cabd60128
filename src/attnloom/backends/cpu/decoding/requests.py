"""The lengths are data, so a first phase checks them and cuts each request into tasks for the later phases."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from attnloom.backends.cpu.decoding.job import (
    FIRST_CAPTURE,
    MAX_SPLITS,
    TASK_ROWS,
    DecodingJob,
    DecodingSignature,
    few_rows,
)
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Matrix, Scratch
from attnloom.backends.cpu.schedule import Schedule
from attnloom.backends.cpu.signature import BLOCK, TILE
from attnloom.backends.cpu.vector import (
    BOOL,
    I64,
    Index,
    Value,
    Variable,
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
    span: Value  # of a task: its KV heads if there are few rows, else its rows

    def tiles_of(self, split: Value, schedule: Schedule) -> tuple[Value, Value]:
        """A split's first tile and the one after its last. The splits divide what a window leaves, not all the keys."""
        first, stop = Variable(0), ceil_quotient(self.kv_len, TILE)
        with when(self.splits > 1):
            first.value = schedule.first_tile(stop)
        start, count = first.value, stop - first.value
        return start + count * split // self.splits, start + count * (split + 1) // self.splits


def ceil_quotient(count: Value, size: Index) -> Value:
    return (count + size - 1) // size


def captured(program: Program[DecodingJob], label: str, array: Array, rank: int) -> Tensor:
    slot, dtype = array
    return program.tensor(label, FIRST_CAPTURE + slot, dtype, rank, lambda job: job.problem.captures[slot])


def padded_rows(signature: DecodingSignature, rows: Value) -> Value:
    return ceil_quotient(rows, signature.rows_at_once) * signature.rows_at_once


def max_blocks(signature: DecodingSignature) -> int:
    return signature.core.max_blocks(signature.core.dim + signature.core.v_dim)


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
            splits, span, tasks = self._cut(kv_len, q_len, keys.value)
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

    def _cut(self, kv_len: Value, q_len: Value, all_keys: Value) -> tuple[Value, Value, list[Value]]:
        """The splits, the span and the tasks of each kind. If deterministic, other requests change no split."""
        signature, integer = self._signature, self._program.integer
        is_deterministic = self._program.flag(lambda job: job.problem.deterministic)
        share = ceil_quotient(where(is_deterministic, kv_len, all_keys), integer(lambda job: job.shares))
        least_share = integer(lambda job: job.least_share)
        splits = ceil_quotient(kv_len, maximum(share, least_share))
        splits = maximum(minimum(splits, constant(MAX_SPLITS, I64) // maximum(q_len, 1)), 1)
        kv_heads = integer(lambda job: job.problem.kv_heads)
        rows = maximum(q_len, 1) * integer(lambda job: job.problem.group)

        wanted_panels = integer(lambda job: job.panels)
        blocks = minimum(ceil_quotient(ceil_quotient(rows, BLOCK), wanted_panels), max_blocks(signature))
        span = where(splits > 1, max_blocks(signature), blocks) * BLOCK
        tasks = [constant(0, I64), splits * kv_heads * ceil_quotient(rows, span)]
        if signature.rows_at_once:
            heads = minimum(
                integer(lambda job: job.heads_together), constant(TASK_ROWS, I64) // padded_rows(signature, rows)
            )
            # With too few keys to go round, the threads take different heads.
            fair = kv_heads * ceil_quotient(all_keys, least_share) // integer(lambda job: job.workers)
            heads = maximum(where(is_deterministic, heads, minimum(heads, fair)), 1)
            has_few = rows <= few_rows(signature.core)
            span = where(has_few, heads, span)
            tasks = [where(has_few, splits * ceil_quotient(kv_heads, heads), 0), where(has_few, 0, tasks[1])]
        return splits, span, [*tasks, where(splits > 1, integer(lambda job: job.problem.heads), 0)]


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
