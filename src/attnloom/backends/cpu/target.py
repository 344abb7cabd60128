"""The instruction sets that kernels are generated for, and the choice among them."""

from __future__ import annotations

import ctypes
import enum
import functools
import os
import sys
from typing import NamedTuple

import llvmlite.binding as llvm


class Unit(enum.Enum):
    """What multiplies matrices. The last two take bfloat16 alone, two numbers to a 32-bit word."""

    FMA = "fma"
    DOT = "vdpbf16ps"
    AMX = "amx"


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    features: str
    lanes: int  # floats in a register
    registers: int
    unit: Unit = Unit.FMA  # for bfloat16
    # Whether to broadcast two rows of a product at once, for 10 loads to 24 multiply-adds rather than 14.
    # On Ice Lake the inner loop then reaches 98% of the peak rather than 90%.
    prefers_row_pairs: bool = False

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.has("neon")


_AVX2 = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_BF16 = (*_AVX512, "avx512bf16")
_AMX = (*_BF16, "amx-tile", "amx-bf16")
# The features that each x86 target needs, its lanes, its registers and its unit.
_X86 = {
    "amx": (_AMX, 16, 32, Unit.AMX),
    "avx512bf16": (_BF16, 16, 32, Unit.DOT),
    "avx512": (_AVX512, 16, 32, Unit.FMA),
    "avx2": (_AVX2, 8, 16, Unit.FMA),
}
NEON = Target("neon", "aarch64-unknown-linux-gnu", "generic", "+neon", 4, 32)


def _is_amd() -> bool:
    return str(llvm.get_host_cpu_name()).startswith("znver")


def x86(name: str) -> Target:
    """An x86 target, whether or not this machine can run it."""
    features, lanes, registers, unit = _X86[name]
    flags = ",".join(f"+{feature}" for feature in features)
    cpu = "x86-64-v4" if lanes == 16 else "x86-64-v3"
    return Target(name, llvm.get_process_triple(), cpu, flags, lanes, registers, unit, lanes == 16 and not _is_amd())


def _grants_tiles() -> bool:
    """Ask Linux for the AMX register state, without which the first tile instruction kills the process."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    arguments = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


@functools.cache
def available() -> dict[str, Target]:
    """The targets that this machine runs, fastest first."""
    triple = llvm.get_process_triple()
    generic = Target("generic", triple, "generic", "", 4, 16)
    if triple.startswith(("aarch64", "arm64")):
        return {"neon": NEON._replace(triple=triple)}
    if not generic.is_x86:
        return {"generic": generic}
    present = llvm.get_host_cpu_features()
    names = [name for name, (features, *_) in _X86.items() if all(present.get(feature) for feature in features)]
    if "amx" in names and not _grants_tiles():
        names.remove("amx")
    if not _is_amd():  # Sapphire Rapids runs vdpbf16ps at half the rate of float32 multiply-adds
        names.sort(key=lambda name: name == "avx512bf16")
    return {name: x86(name) for name in names} | {"generic": generic._replace(cpu="x86-64")}


def chosen() -> Target:
    """The fastest target, or the one that ATTNLOOM_CPU_TARGET names."""
    targets = available()
    name = os.environ.get("ATTNLOOM_CPU_TARGET") or next(iter(targets))
    if name not in targets:
        raise ValueError(f"ATTNLOOM_CPU_TARGET is {name!r}, but this machine runs only {', '.join(targets)}.")
    return targets[name]
