"""Gradients to captured arrays.

A small array is summed in float64 copies that nobody shares, which are added up at the end. If those would take too
much memory, threads share one such copy and add with atomics. An array as large as q is summed in place, in float32.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

from attnloom.backends.cpu.emitter import Emitter, flat_offset
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import Matrix, aligned
from attnloom.backends.cpu.sweep import Patch, Sweep
from attnloom.backends.cpu.vector import F32, F64, I64, Value, Variable, any_lane, constant, fold, loop, when, where
from attnloom.call.problem import Problem, Spec
from attnloom.expr.derivative import ReadSlope
from attnloom.expr.nodes import SCORE, Axes, Node

_MAX_COPIED = 2**21  # entries in all the copies of one array
_MOST_TOTALS = 4096  # steps for which a read's shares are first summed over the keys


def is_copied(problem: Problem, slot: int, copies: int) -> bool:
    return math.prod(problem.captures[slot].shape) * copies <= _MAX_COPIED


def _copy_count(problem: Problem, slot: int, wanted: int) -> int:
    if is_copied(problem, slot, wanted):
        return wanted
    return 1 if math.prod(problem.captures[slot].shape) < math.prod(problem.q.shape) else 0


class CaptureGradient:
    """The gradient to one slot, as one phase sees it. The job says how many `copies` a small array has."""

    def __init__(self, program: Program[Any], slot: int, position: int, rank: int) -> None:
        def spec(job: Any) -> Spec:
            return Spec.contiguous(job.problem.captures[slot].shape, "float32")

        def copy_size(job: Any) -> int:
            return aligned(math.prod(spec(job).shape), 8)

        def count(job: Any) -> int:
            return _copy_count(job.problem, slot, job.copies)

        self._out = program.tensor(f"the gradient to captured array {slot}", position, "float32", rank, spec)
        self._size = program.integer(lambda job: math.prod(spec(job).shape))
        self._copy_size, self._copy_count = program.integer(copy_size), program.integer(count)
        self._copies = program.shared(f"copies of gradient {slot}", F64, lambda job: copy_size(job) * count(job))
        self._is_float64 = self._copy_count > 0
        self._is_alone = program.flag(lambda job: job.workers == 1 or is_copied(job.problem, slot, job.copies))

    def clear(self, part: Value, parts: Value) -> None:
        copied = self._copy_size * self._copy_count
        self._copies.fill(copied * part // parts, copied * (part + 1) // parts, 0)
        with when(~self._is_float64):
            self._out.pointer.fill(self._size * part // parts, self._size * (part + 1) // parts, 0)

    def gather(self, part: Value, parts: Value) -> None:
        """Add up the copies, in a fixed order."""
        with when(self._is_float64), loop(self._size * part // parts, self._size * (part + 1) // parts) as entry:
            total = Variable(constant(0, F64))
            with loop(0, self._copy_count) as copy:
                total.value += self._copies.load(copy * self._copy_size + entry)
            self._out.pointer.store(entry, total.value)

    def add(self, sweep: Sweep, patch: Patch, read: ReadSlope, shares: Matrix, scores: Matrix, copy: Value) -> None:
        """Add each pair's share to the entry that it read, after summing the pairs that are known to read the same."""
        lanes = sweep.signature.block
        offsets = sweep.scratch.array("gradient offsets", I64, lanes)
        amounts = sweep.scratch.array("gradient amounts", F32, lanes)
        own_copy = self._copies.offset(where(self._copy_count > 1, copy, 0) * self._copy_size)

        def add_lanes(offset: Value, amount: Value) -> None:
            offset = offset.splat(lanes)
            offsets.store(0, offset)
            amounts.store(0, amount)
            count = Variable(lanes)
            with when(~any_lane(offset.differs(offset[0]))):
                amounts.store(0, fold(amount))
                count.value = 1
            for sums, is_used in (own_copy, self._is_float64), (self._out.pointer, ~self._is_float64):
                with when(is_used & self._is_alone), loop(0, count.value) as lane:
                    sums.add(offsets.load(lane), amounts.load(lane).to(sums.kind))
                with when(is_used & ~self._is_alone), loop(0, count.value) as lane:
                    sums.atomic("fadd", offsets.load(lane), amounts.load(lane).to(sums.kind), "monotonic")

        inner_slope = [read.slope] if read.steps else []  # that of any other read is in its shares already
        at_key = sweep.hooks.at_block(patch.block, [*read.load.args, *inner_slope], patch.start, patch.stop)

        @contextlib.contextmanager
        def each_step(key: Value, roots: Sequence[Node]) -> Iterator[tuple[Emitter, Value]]:
            emitter, number = at_key(key).given({SCORE: scores.load(key, 0, lanes)}), constant(0, I64)
            with contextlib.ExitStack() as loops:
                for step in read.steps:
                    emitter = loops.enter_context(emitter.loop(step, roots))
                    number = number * (step.high + 1) + emitter(step)
                yield emitter, number

        def amount(emitter: Emitter, key: Value) -> Value:
            share = shares.load(key, 0, lanes)
            return where(share.equals(0.0), 0.0, share * emitter(read.slope)) if read.steps else share

        def offset(emitter: Emitter) -> Value:
            return flat_offset(list(map(emitter, read.load.args)), self._out.strides)

        if read.load.axes & (Axes.KV | Axes.SCORE) or read.count > _MOST_TOTALS:
            with loop(patch.start, patch.stop) as key, each_step(key, inner_slope) as (emitter, _):
                add_lanes(offset(emitter), amount(emitter, key))
        else:
            totals = sweep.scratch.array("gradient totals", F32, read.count * lanes)
            totals.fill(0, read.count * lanes, 0, lanes)
            with loop(patch.start, patch.stop) as key, each_step(key, inner_slope) as (emitter, number):
                totals.store(number * lanes, totals.load(number * lanes, lanes) + amount(emitter, key))
            with each_step(patch.start, ()) as (emitter, number):
                add_lanes(offset(emitter), totals.load(number * lanes, lanes))
