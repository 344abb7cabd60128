"""What kernels need to know about a GPU, whether or not it is present."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from typing import NamedTuple

from attnloom.backends.gpu import driver
from attnloom.backends.protocol import KernelError
from attnloom.call.problem import Device

_KIB = 1024


class Chip(NamedTuple):
    kind: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # a compute capability such as 90, or a name such as "gfx942"
    warp_size: int
    shared_memory: int  # the bytes that one program may use
    multiprocessors: int
    number: int = 0
    is_present: bool = False  # otherwise its kernels are only compiled, or interpreted

    @property
    def name(self) -> str:
        return f"sm_{self.arch}" if self.kind == "cuda" else str(self.arch)

    @property
    def overlaps_launches(self) -> bool:
        return self.is_nvidia(90)

    def is_nvidia(self, since: int = 0) -> bool:
        return self.kind == "cuda" and int(self.arch) >= since


INTERPRETER = Chip("interpreter", "interpreter", 32, 227 * _KIB, 4)

# Targets to compile for when no such GPU is present.
KNOWN = {
    chip.name: chip
    for chip in (
        Chip("cuda", 80, 32, 163 * _KIB, 108),
        Chip("cuda", 89, 32, 99 * _KIB, 128),
        Chip("cuda", 90, 32, 227 * _KIB, 132),
        Chip("cuda", 100, 32, 227 * _KIB, 148),
        Chip("hip", "gfx90a", 64, 64 * _KIB, 104),
        Chip("hip", "gfx942", 64, 64 * _KIB, 304),
        Chip("hip", "gfx1030", 32, 64 * _KIB, 40),
        Chip("hip", "gfx1100", 32, 64 * _KIB, 48),
        Chip("hip", "gfx1201", 32, 64 * _KIB, 32),
    )
}


@functools.lru_cache(maxsize=64)
def chip_of(device: Device) -> Chip:
    """The chip behind a device for which `unavailable` gives None."""
    if device.kind == "cpu":
        return INTERPRETER
    return Chip(device.kind, *driver.load(device.kind).describe(device.number), device.number, True)


def unavailable(device: Device) -> str | None:
    """Why no Triton kernel can run on a device; None if one can."""
    if device.kind == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        return "it needs a GPU, or TRITON_INTERPRET=1 for arrays on the CPU"
    return _obstacle(device)


@functools.lru_cache(maxsize=64)
def _obstacle(device: Device) -> str | None:
    if device.kind not in ("cuda", "hip", "cpu"):
        return "it needs an NVIDIA or AMD GPU"
    if sys.platform == "win32" and device.kind != "cpu":
        return "it needs Linux, as it does not know the GPU's driver on Windows"
    if importlib.util.find_spec("triton") is None:
        return "it needs the triton package"
    import triton

    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < (3, 6):
        return f"it needs Triton 3.6 or later, and this is {triton.__version__}"
    if device.kind == "cpu":
        return None
    if not isinstance(triton.language.sum, triton.JITFunction):
        return "Triton was imported with TRITON_INTERPRET=1, and then cannot compile"
    try:
        chip = chip_of(device)
    except KernelError as error:
        return str(error)
    if chip.kind == "cuda" and not chip.is_nvidia(80):
        return f"Triton needs sm_80 or later, and this GPU is {chip.name}"
    return None
