"""Where a task's rows come from and go to, and the merge of a request's splits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from attnloom.backends.cpu.decoding.job import DecodingJob, DecodingSignature
from attnloom.backends.cpu.decoding.requests import Planner, Request, Work, tasks_of
from attnloom.backends.cpu.forward import FIRST_CAPTURE, sink_of
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.softmax import RowState, Scales, Softmax, merged_sums, write_lanes
from attnloom.backends.cpu.sweep import Sweep
from attnloom.backends.cpu.vector import F32, I64, Value, Variable, constant, loop, when, where
from attnloom.call.problem import Spec


class Place(NamedTuple):
    """Of one row's results: out, lse and lse_error; or for a split its weighted values, row_max and row_sum."""

    values: Pointer
    first: Pointer
    second: Pointer


RowWriter: TypeAlias = Callable[[Value, Callable[[Value], Pointer]], None]  # takes the rows' factors and addresses


class Arrays:
    """Those with an entry for each query and head of a request."""

    def __init__(self, program: Program[DecodingJob], signature: DecodingSignature, request: Request) -> None:
        self._program, self._request = program, request
        self._batch = constant(0, I64) if signature.is_paged else request.number
        position, dtype = FIRST_CAPTURE + signature.core.capture_count, signature.core.dtype
        self._q = program.tensor("q", 0, dtype, 3, lambda job: job.problem.q)
        self._results = (
            program.tensor("out", position, dtype, 3, lambda job: job.problem.out),
            program.tensor("lse", position + 1, "float32", 3, lambda job: job.problem.lse),
            program.tensor("lse_error", position + 2, "float32", 3, lambda job: job.problem.lse),
        )

    def _row(self, tensor: Tensor, q_idx: Value, head: Value) -> Pointer:
        return tensor.at(self._batch, head, self._request.first_token + q_idx)

    def query(self, q_idx: Value, head: Value) -> Pointer:
        return self._row(self._q, q_idx, head)

    def final(self, q_idx: Value, head: Value) -> Place:
        return Place(*(self._row(tensor, q_idx, head) for tensor in self._results))

    def partial(self, split: Value, q_idx: Value, head: Value) -> Place:
        program, request = self._program, self._request

        def rows(job: DecodingJob) -> int:
            return job.partial_tokens * job.problem.heads

        outs = program.shared("partial outputs", F32, lambda job: rows(job) * job.partial_width)
        totals = program.shared("partial totals", F32, lambda job: rows(job) * 2)
        token = request.first_partial + split * request.q_len + q_idx
        row = token * program.integer(lambda job: job.problem.heads) + head
        out = outs.offset(row * program.integer(lambda job: job.partial_width))
        return Place(out, totals.offset(2 * row), totals.offset(2 * row + 1))

    def write(self, sweep: Sweep, softmax: Softmax, block: Value, split: Value, write_values: RowWriter) -> None:
        """A finished block: to the outputs, unless the request is split."""
        rows, lanes, state = sweep.rows, sweep.signature.block, softmax.finish(block)

        def write(places: Callable[[Value, Value], Place], first: Value, second: Value) -> Callable[[Value], Pointer]:
            def place(row: Value) -> Place:
                return places(rows.token(row), rows.head(row))

            write_lanes(sweep, block, (first, lambda row: place(row).first), (second, lambda row: place(row).second))
            return lambda row: place(row).values

        with when(self._request.splits.equals(1)):
            totals = state.totals(softmax.scales, sink_of(self._program, rows.head(block * lanes, lanes)))
            write_values(totals.factor, write(self.final, totals.lse, totals.lse_error))
        with when(self._request.splits > 1):
            row_at = write(lambda q_idx, head: self.partial(split, q_idx, head), *state)
            with when(sweep.has_started(block)):
                write_values(constant(1, F32, lanes), row_at)


def write_plan_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    """Plan, and fill the rows that belong to no request. Where nobody can raise, a bad call gives NaN throughout."""
    with program.phase(lambda job: 1):
        planner, zero = Planner(program, signature), constant(0, I64)
        if not signature.is_paged:
            return
        position = FIRST_CAPTURE + signature.core.capture_count + 3
        program.tensor("status", position, "int32", 0, lambda job: Spec((), (), "int32")).pointer.store(
            0, planner.is_bad
        )
        arrays = Arrays(program, signature, Request(*[zero] * len(Request._fields)))
        filler = where(planner.is_bad, math.nan, 0.0)
        with (
            loop(where(planner.is_bad, 0, planner.tokens), program.integer(lambda job: job.tokens)) as token,
            loop(0, program.integer(lambda job: job.problem.heads)) as head,
        ):
            place = arrays.final(token, head)
            Products(signature.core).store(place.values, lambda at, lanes: filler.splat(lanes), signature.core.v_dim)
            place.first.store(0, sink_of(program, head) + filler)
            place.second.store(0, filler)


def write_merge_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    """In order, and with the arithmetic by which one task merges the segments of an invariant call."""
    products, v_dim = Products(signature.core), signature.core.v_dim
    with (
        tasks_of(program, Work.MERGE, lambda job: job.partial_tokens > 0) as (scratch, request, head),
        loop(0, request.q_len) as q_idx,
    ):
        arrays, scales, lanes = Arrays(program, signature, request), Scales.of(program, signature.core), products.lanes
        sums = scratch.array("merged values", F32, products.width(v_dim))
        sums.fill(0, products.width(v_dim), 0, lanes)
        row_max, row_sum = map(Variable, RowState.empty(lanes))
        with loop(0, request.splits) as split:
            part = arrays.partial(split, q_idx, head)
            with when(part.second.load().differs(0.0)):
                later = RowState(part.first.load().splat(lanes), part.second.load().splat(lanes))
                (row_max.value, row_sum.value), *factors = RowState(row_max.value, row_sum.value).merged(later, scales)
                with loop(0, v_dim, lanes) as first:
                    sums.store(first, merged_sums(sums.load(first, lanes), part.values.load(first, lanes), *factors))
        totals = RowState(row_max.value, row_sum.value).totals(scales, sink_of(program, head))
        place, factor = arrays.final(q_idx, head), totals.factor[0]
        products.store(place.values, lambda first, count: sums.load(first, count) * factor, v_dim)
        place.first.store(0, totals.lse[0])
        place.second.store(0, totals.lse_error[0])
