"""Where a task's rows come from and go to, and the merge of a request's splits."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from attnloom.backends.cpu.decoding.job import FIRST_CAPTURE, MAX_SPLITS, SINKS, DecodingJob, DecodingSignature
from attnloom.backends.cpu.decoding.requests import Planner, Request, Work, tasks_of
from attnloom.backends.cpu.elementary import exp2_weight
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.softmax import Scales, row_totals
from attnloom.backends.cpu.vector import F32, I64, Index, Value, Variable, constant, fma, loop, maximum, when, where
from attnloom.call.problem import Spec


class Place(NamedTuple):
    """Of one row's results."""

    out: Pointer
    lse: Pointer
    lse_error: Pointer

    def store_totals(self, lse: Value, lse_error: Value) -> None:
        self.lse.store(0, lse)
        self.lse_error.store(0, lse_error)


Places: TypeAlias = Callable[[Value, Value], Place]  # from a query's index and a head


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

    def sink(self, head: Value, split: Index = 0) -> Value:
        """The logit of each head, or -inf. Only the first split counts it."""
        program = self._program
        sinks = program.tensor("sinks", SINKS, "float32", 0, lambda job: Spec((job.problem.heads,), (1,), "float32"))
        logit = Variable(constant(-math.inf, F32, head.lanes))
        with when(program.flag(lambda job: job.problem.has_sinks) & constant(split, I64).equals(0)):
            logit.value = sinks.pointer.gather(head)
        return logit.value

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

    def destinations(self, split: Value) -> Iterator[Places]:
        """The body of a loop over these runs for just one of them: the outputs, unless the request is split."""
        with when(self._request.splits.equals(1)):
            yield self.final
        with when(self._request.splits > 1):
            yield lambda q_idx, head: self.partial(split, q_idx, head)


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
            Products(signature.core).store(place.out, lambda at, lanes: filler.splat(lanes), signature.core.v_dim)
            place.store_totals(arrays.sink(head) + filler, filler)


def write_merge_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    with (
        tasks_of(program, Work.MERGE, lambda job: job.partial_tokens > 0) as (scratch, request, head),
        loop(0, request.q_len) as q_idx,
    ):
        arrays, scales = Arrays(program, signature, request), Scales.of(program, signature.core)
        weights = scratch.array("weights of splits", F32, MAX_SPLITS)
        row_max, row_sum = Variable(-math.inf), Variable(0.0)
        with loop(0, request.splits) as split:
            row_max.value = maximum(arrays.partial(split, q_idx, head).lse.load() * scales.inverse, row_max.value)
        shift = where(row_max.value.equals(-math.inf), 0.0, row_max.value)
        with loop(0, request.splits) as split:
            part = arrays.partial(split, q_idx, head)
            lse = part.lse.load()
            residual = where(lse.equals(-math.inf), 0.0, scales.residual(lse, part.lse_error.load()))
            power = fma(lse * scales.inverse - shift, scales.binary, residual)
            weights.store(split, weight := exp2_weight(power))
            row_sum.value += weight
        totals = row_totals(scales, row_max.value, row_sum.value, arrays.sink(head))

        def features(first: Index, lanes: int) -> Value:
            total = Variable(constant(0, F32, lanes))
            with loop(0, request.splits) as split:
                part = arrays.partial(split, q_idx, head).out.load(first, lanes)
                total.value = fma(part, weights.load(split), total.value)
            return total.value * totals.factor

        place = arrays.final(q_idx, head)
        Products(signature.core).store(place.out, features, signature.core.v_dim)
        place.store_totals(totals.lse, totals.lse_error)
