"""The most multiply-adds that a core can do: independent sums in registers, and nothing else."""

import ctypes
import functools

import llvmlite.binding as llvm
import torch

from attnloom.backends.cpu import amx, jit, threads
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import Module, function, writing
from attnloom.backends.cpu.target import Unit, chosen
from attnloom.backends.cpu.vector import F32, I64, Variable, call_text, fma, loop

STEPS, CHAINS = 500_000, 12  # enough chains to hide the latency


def machine(thread_count):
    return f"{llvm.get_host_cpu_name()}, target {chosen().name}, {thread_count} thread(s), torch {torch.__version__}"


def _tile_sums(data):
    with amx.tiles_for(Unit.AMX):
        for tile in range(8):
            call_text("llvm.x86.tileloadd64", "void", f"i8 {tile}", data.argument, "i64 64")
        with loop(0, STEPS // 8):
            for tile in range(4):
                call_text("llvm.x86.tdpbf16ps", "void", f"i8 {tile}", f"i8 {4 + tile // 2}", f"i8 {6 + tile % 2}")
    return STEPS // 8 * 4 * 2 * 16 * 16 * 32


def _vector_sums(data, lanes, unit):
    x, sums = data.load(0, lanes), [Variable(data.load(lanes * chain, lanes)) for chain in range(CHAINS)]
    with loop(0, STEPS):
        for total in sums:
            total.value = (fma if unit is Unit.FMA else amx.dot)(x, x, total.value)
    for chain, total in enumerate(sums):
        data.store(256 + lanes * chain, total.value)
    return STEPS * CHAINS * lanes * (2 if unit is Unit.FMA else 4)


@functools.cache
def peak_kernel(target, unit, thread_count):
    """A callable that keeps that many of torch's threads busy, and its floating-point operations."""
    with writing(Module(target)) as module, function("peak"):
        data = Pointer("%words", I64).view(F32)
        operations = _tile_sums(data) if unit is Unit.AMX else _vector_sums(data, target.lanes, unit)
    (address,) = jit.load(module, ["peak"])
    data = (ctypes.c_float * 512)(*[1 + number / 7 for number in range(256)])  # zeros would draw less power
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    run = signature(threads.runner(thread_count, openmp=True))
    return lambda: run(address, data, thread_count, 0), operations * thread_count
