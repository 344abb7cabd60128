"""Runners: native functions that call `task(data)` on several threads and return when all have finished.

They have the signature of OpenMP's `GOMP_parallel(task, data, threads, flags)`. A runner may use fewer threads than
asked, since kernels take their work from a counter.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

from attnloom.backends.cpu import jit
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import Module, declare, function, statement, writing
from attnloom.backends.cpu.target import available
from attnloom.backends.cpu.vector import (
    BOOL,
    I32,
    I64,
    Value,
    Variable,
    call,
    call_text,
    constant,
    loop,
    minimum,
    when,
    while_,
)

MAX_THREADS = 1024
_SPINS = 4000  # tries before an idle worker sleeps: some tens of microseconds, which spans the phases of a launch
# The words of the pool's state. Each worker then has two: the locks that wake it and that say it has finished.
_BUSY, _WORKERS, _TASK, _DATA, _LOCKS = range(5)
# CPython's locks serve as semaphores: they exist on every platform, and need no GIL.
_ACQUIRE, _RELEASE = "PyThread_acquire_lock", "PyThread_release_lock"


def runner(threads: int, openmp: bool = False) -> int:
    """The address of a runner with that many threads ready. It is valid until the process forks."""
    if openmp and not _has_forked and (address := _openmp()):
        return address
    pool = _pool()
    if pool.workers < threads - 1:
        pool.grow(min(threads, MAX_THREADS) - 1)
    return pool.address


@functools.cache
def _openmp() -> int:
    """The runtime that the framework has loaded. Its idle workers spin, so a second pool would gain nothing."""
    if sys.platform != "linux":
        return 0
    try:
        # A process that forked before this module was imported has a flag of the kernel's to show for it.
        flags = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6])
        if flags & 0x40:
            return 0
        mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
        paths = [path for path in mapped if Path(path).name.startswith(("libgomp", "libiomp", "libomp"))]
        path = min(paths, key=lambda path: "torch" not in path)
        return jit.address_of(ctypes.CDLL(path, os.RTLD_NOLOAD).GOMP_parallel)
    except (OSError, ValueError, AttributeError):
        return 0


def _acquire(lock: Value, *, wait: bool) -> Value:
    return call(_ACQUIRE, constant(0, I32), Pointer.at(lock, I64).argument, constant(wait, I32)).differs(0)


def _release(lock: Value) -> None:
    call_text(_RELEASE, "void", Pointer.at(lock, I64).argument)


def _spin_then_sleep(lock: Value) -> None:
    tries = Variable(0)
    with while_(lambda: tries.value < _SPINS):
        tries.value = (tries.value + 1) | (_acquire(lock, wait=False).to(I64) << 32)
    with when(tries.value.equals(_SPINS)):
        _acquire(lock, wait=True)


def _run_task(state: Pointer) -> None:
    task, data = (Pointer.at(state.load(word), I64) for word in (_TASK, _DATA))
    statement(f"call void {task.name}({data.argument})")


@functools.cache
def _pool_code() -> list[int]:
    with writing(Module(list(available().values())[-1])) as module:
        declare(f"@state = global [{_LOCKS + 2 * MAX_THREADS} x i64] zeroinitializer")
        state = Pointer("@state", I64)
        with function("work", "ptr %locks"), while_(lambda: constant(1, BOOL)):
            locks = Pointer("%locks", I64)
            _spin_then_sleep(locks.load(0))
            _run_task(state)
            _release(locks.load(1))
        with function("run", "i64 %task, i64 %data, i32 %threads, i32 %flags"):
            _acquire(state.load(_BUSY), wait=True)
            state.store(_TASK, Value("%task", I64))
            state.store(_DATA, Value("%data", I64))
            stop = _LOCKS + 2 * minimum(Value("%threads", I32) - 1, state.atomic_load(_WORKERS))
            with loop(_LOCKS, stop, 2) as word:
                _release(state.load(word))
            _run_task(state)
            # A worker that has not woken yet has nothing left to do: take its wake-up back.
            with loop(_LOCKS, stop, 2) as word, when(~_acquire(state.load(word), wait=False)):
                _spin_then_sleep(state.load(word + 1))
            _release(state.load(_BUSY))
    imports = {name: jit.address_of(getattr(ctypes.pythonapi, name)) for name in (_ACQUIRE, _RELEASE)}
    return jit.load(module, ("state", "work", "run"), imports)


def _python_api(name: str, *arguments: int) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * len(arguments))
    return int(signature((name, ctypes.pythonapi))(*arguments))


class _Pool:
    """Threads that live in native code and never touch the interpreter. One launch has them at a time."""

    def __init__(self) -> None:
        state, self._work, self.address = _pool_code()
        self._state = (ctypes.c_int64 * (_LOCKS + 2 * MAX_THREADS)).from_address(state)
        self.reset()

    def reset(self) -> None:
        self._state[_BUSY] = _python_api("PyThread_allocate_lock")
        self._state[_WORKERS] = self.workers = 0

    def grow(self, workers: int) -> None:
        with jit.LOCK:
            while self.workers < workers:
                first = _LOCKS + 2 * self.workers
                for word in (first, first + 1):
                    self._state[word] = _python_api("PyThread_allocate_lock")
                    _python_api(_ACQUIRE, self._state[word], 0)
                locks = ctypes.addressof(self._state) + 8 * first
                if _python_api("PyThread_start_new_thread", self._work, locks) == -1:
                    return  # the system has no more threads to give
                self._state[_WORKERS] = self.workers = self.workers + 1


_pools: list[_Pool] = []
_has_forked = False


def _pool() -> _Pool:
    if not _pools:
        with jit.LOCK:
            _pools[:] = _pools or [_Pool()]
    return _pools[0]


def _after_fork() -> None:
    """No worker survives a fork, and OpenMP would wait for its own for ever."""
    global _has_forked
    _has_forked = True
    for pool in _pools:
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
