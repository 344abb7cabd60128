"""A whole launch as one native function of a block of 64-bit words, which it only reads:

    word 0          the address of a runner (see `threads`), or 0 to stay on the calling thread
    words 1 .. n    the addresses of the inputs, then of the outputs; the last is the workspace
    the rest        constants: the address of a flag that stops the launch, or 0; then sizes, strides and scalars

A kernel is written against a job, which is any value that describes one call. Wherever it needs a number, it gives a
function from the job to that number, and binding the kernel to a job evaluates those functions.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, NamedTuple, Protocol, TypeVar

from attnloom.backends.cpu import interrupts, jit, threads
from attnloom.backends.cpu.memory import FAULT, LINE, Pointer, Scratch, aligned, flushing_denormals
from attnloom.backends.cpu.module import Module, at_entry, current, function, statement
from attnloom.backends.cpu.vector import (
    F32,
    I8,
    I32,
    I64,
    KINDS,
    Kind,
    Value,
    Variable,
    call_text,
    round_up,
    when,
    where,
    while_,
)
from attnloom.backends.protocol import Context, Shapes
from attnloom.call.problem import Problem, Spec
from attnloom.call.symbols import computed, float32_bits

ENTRY = "attnloom_launch"
_WORKER_COUNTER, _TASK_COUNTER = 0, LINE // 8
_HUGE_PAGE, _MADV_HUGEPAGE = 2**21, 14
_LONG = 2**29  # multiply-adds, were all pairs visible. Less ends in about 15 ms, and is not made interruptible


class Job(Protocol):
    @property
    def problem(self) -> Problem: ...

    @property
    def workers(self) -> int:
        """How many threads get scratch memory and work."""


J = TypeVar("J", bound=Job)


class Tensor(NamedTuple):
    pointer: Pointer
    strides: tuple[Value, ...]

    def at(self, *indices: Value) -> Pointer:
        """The address at these indices of the leading axes."""
        pointer = self.pointer
        for index, stride in zip(indices, self.strides, strict=False):
            pointer = pointer.offset(stride * index)
        return pointer


class Worker(NamedTuple):
    """One thread in one phase."""

    id: Value  # below the job's `workers`, and no other thread's
    scratch: Scratch
    counter: Pointer
    task_count: Value
    goes_on: Callable[[], Value]

    def claim(self) -> Value:
        """The next task that nobody has; at least `task_count` when none is left."""
        return where(self.goes_on(), self.counter.atomic("add", 0, 1), self.task_count)

    @contextmanager
    def tasks(self, claim: Callable[[], Value] | None = None) -> Iterator[Value]:
        task, next_task = Variable(0), claim or self.claim

        def has_task() -> Value:
            task.value = next_task()
            return task.value < self.task_count

        with while_(has_task):
            yield task.value


class Program(Generic[J]):
    """A launch being written. Its values belong to the phase in which they were asked for."""

    def __init__(self, module: Module, array_count: int) -> None:
        """`array_count` counts the inputs and outputs, but not the workspace."""
        self.module, self.array_count = module, array_count
        self._constants: list[Callable[[J], int]] = [lambda job: 0]
        self._areas: dict[str, Callable[[J], int]] = {}  # the parts of the workspace, with their bytes
        self._phases: list[Callable[[J], int]] = []
        self._scratch_size = 0

    def _word(self, position: int) -> Value:
        with at_entry():
            return Pointer("%words", I64).load(position)

    def integer(self, of_job: Callable[[J], int]) -> Value:
        self._constants.append(of_job)
        return self._word(self.array_count + 1 + len(self._constants))

    def flag(self, of_job: Callable[[J], bool]) -> Value:
        return self.integer(of_job).differs(0)

    def real(self, of_job: Callable[[J], float]) -> Value:
        with at_entry():
            return self.integer(lambda job: computed(float32_bits, of_job(job))).to(I32).view(F32)

    def tensor(self, label: str, position: int, dtype: str, rank: int, spec: Callable[[J], Spec]) -> Tensor:
        """The input or output at that position, with the strides of its first `rank` axes."""

        def stride(axis: int) -> Value:
            return self.integer(lambda job: spec(job).strides[axis])

        with at_entry():
            pointer = Pointer.at(self._word(1 + position), KINDS[dtype])
            if self.module.checks_bounds:
                start = self.integer(lambda job: _reach(spec(job), min))
                pointer = pointer.within(label, self.integer(lambda job: _reach(spec(job), max) + 1), start)
        return Tensor(pointer, tuple(map(stride, range(rank))))

    def shared(self, label: str, kind: Kind, count: Callable[[J], int]) -> Pointer:
        """A part of the workspace that all threads and phases know by its label. It starts uninitialised."""
        self._areas.setdefault(label, lambda job: aligned(count(job) * kind.size, LINE))
        earlier = list(self._areas.values())[: list(self._areas).index(label)]
        with at_entry():
            start = round_up(self._word(1 + self.array_count), LINE)
            pointer = Pointer.at(start + self.integer(lambda job: sum(size(job) for size in earlier)), kind)
            return pointer.within(label, self.integer(count)) if self.module.checks_bounds else pointer

    def private(self, label: str, kind: Kind, count: Callable[[J], int]) -> Pointer:
        """This thread's own part of the workspace. Unlike its scratch memory, it has a size that the job decides."""

        def padded(job: J) -> int:
            return aligned(count(job), LINE)

        everyone = self.shared(label, kind, lambda job: job.workers * padded(job))
        return everyone.offset(self._worker_id * self.integer(padded)).within(label, self.integer(count))

    def goes_on(self) -> Value:
        """False once the launch is interrupted. Its results are then thrown away, and no later phase has a task."""
        position = self.array_count + 2
        with at_entry():
            word = self._word(position)
            flag = Pointer.at(where(word.equals(0), Pointer("%words", I64).offset(position).address, word), I64)
        return flag.atomic_load(0).equals(0)

    def _counters(self) -> Pointer:
        return self.shared("counters", I64, lambda job: 2 * _TASK_COUNTER)

    @contextmanager
    def phase(self, task_count: Callable[[J], int]) -> Iterator[Worker]:
        """Code that each thread runs, once all have finished the phase before. With no tasks, it is skipped."""
        with function(f"phase{len(self._phases)}"):
            self._phases.append(task_count)
            counters = self._counters()
            worker_id = counters.atomic("add", _WORKER_COUNTER, 1)
            with when(worker_id < self.integer(lambda job: job.workers)):
                everyone = self.shared("scratch", I8, lambda job: job.workers * self._scratch_size)
                scratch = Scratch(everyone.offset(worker_id * self.integer(lambda job: self._scratch_size)))
                self._worker_id = worker_id
                with flushing_denormals():
                    yield Worker(
                        worker_id, scratch, counters.offset(_TASK_COUNTER), self.integer(task_count), self.goes_on
                    )
                self._scratch_size = max(self._scratch_size, scratch.size)

    def finish(self, large_outputs: Mapping[int, Callable[[J], Spec]] | None = None) -> None:
        """Write the entry point, which runs the phases in order. `large_outputs` gives shapes by position."""
        with function(ENTRY):
            for position, spec in (large_outputs or {}).items():
                _ask_for_huge_pages(self._word(1 + position), self.integer(functools.partial(_bytes, spec)))
            counters, runner = self._counters(), self._word(0)
            _ask_for_huge_pages(counters.address, self.integer(lambda job: self.workspace(job)[0][0] - LINE))
            # OpenMP ends the threads that a smaller team leaves out, so ask for all and let the spare ones return.
            team = self.integer(lambda job: job.problem.device.threads).to(I32)
            has_help = runner.differs(0) & self.flag(lambda job: job.workers > 1)
            for number, task_count in enumerate(self._phases):
                tasks = self.integer(task_count)
                counters.store(_WORKER_COUNTER, 0)
                counters.store(_TASK_COUNTER, 0)
                is_shared = has_help & (tasks > 1)
                with when(is_shared):
                    statement(f"call void {Pointer.at(runner, I8).name}(ptr @phase{number}, ptr %words, {team}, i32 0)")
                with when(~is_shared & (tasks > 0)):
                    statement(f"call void @phase{number}(ptr %words)")

    def constants(self, job: J) -> list[int]:
        return [of_job(job) for of_job in self._constants]

    def workspace(self, job: J) -> tuple[tuple[int, ...], str]:
        return (LINE + sum(size(job) for size in self._areas.values()),), "uint8"


def _bytes(spec: Callable[[J], Spec], job: J) -> int:
    return math.prod(spec(job).shape) * KINDS[spec(job).dtype].size


def _ask_for_huge_pages(address: Value, size: Value) -> None:
    """As NumPy does for its arrays. Faulting fresh memory in 4 KiB at a time takes a tenth of a sparse call."""
    if "linux" in current().target.triple:
        start, stop = round_up(address, _HUGE_PAGE), (address + size) & -_HUGE_PAGE
        with when(size >= 2 * _HUGE_PAGE):
            call_text("madvise", "i32", Pointer.at(start, I8).argument, str(stop - start), f"i32 {_MADV_HUGEPAGE}")


def _reach(spec: Spec, extreme: Callable[[int, int], int]) -> int:
    return sum(extreme(0, (size - 1) * stride) for size, stride in zip(spec.shape, spec.strides, strict=True))


class Kernel(Generic[J]):
    """A finished program, loaded into this process."""

    def __init__(self, program: Program[J]) -> None:
        self.program = program
        self.entry, *self._fault = jit.load(program.module, [ENTRY] + [FAULT] * program.module.checks_bounds)
        call = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.entry)  # releases the GIL
        self._call = call
        self.run: Callable[[bytes], None] = self._run_checked if self._fault else call

    def _run_checked(self, words: bytes) -> None:
        self._call(words)
        fault = ctypes.c_int64.from_address(*self._fault)
        region, fault.value = fault.value, 0
        if region:
            label = self.program.module.regions[region - 1]
            raise AssertionError(f"a CPU kernel reached outside {label}. This is a bug in attnloom.")


class NativeLaunch:
    """A kernel bound to a job. Native callers pass `entry` a block of a runner, the addresses and the constants."""

    schedules = ()

    def __init__(self, kernel: Kernel[J], job: J, outputs: Shapes, reports_status: bool = False) -> None:
        self.identity, self.entry, self.reports_status = kernel, kernel.entry, reports_status
        self.constants = kernel.program.constants(job)
        self.outputs = (*outputs, kernel.program.workspace(job))
        self.threads = job.problem.device.threads if job.workers > 1 else 1
        self._pack = struct.Struct(f"{kernel.program.array_count + 2}Q").pack
        self._run, problem = kernel.run, job.problem
        rows = problem.q.shape[0] * problem.q.shape[2] * problem.heads
        self._may_be_long = rows * problem.kv_len * max(problem.dim + problem.v_dim, 128) > _LONG

    def __call__(self, constants: bytes, addresses: Sequence[int], context: Context) -> None:
        runner = threads.runner(self.threads, context.openmp) if self.threads > 1 else 0
        first = self._pack(runner, *addresses)
        if self._may_be_long:
            interrupts.run_interruptibly(lambda flag: self._run(first + struct.pack("Q", flag) + constants[8:]))
        else:
            self._run(first + constants)
