"""What array code outside the back ends needs to know of its framework."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from attnloom.arrays import AnyArray
from attnloom.frontends.base import Frontend


@contextlib.contextmanager
def exact_arithmetic(frontend: Frontend) -> Iterator[None]:
    """Integers have 64 bits, arrays broadcast as in NumPy, and a NaN on a hidden pair raises no warning."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(np.errstate(all="ignore"))
        if frontend.name == "jax":
            from attnloom.frontends.jax.arrays import enable_x64, numpy_rules

            stack.enter_context(enable_x64(True))
            stack.enter_context(numpy_rules())
        yield


def memory_of(frontend: Frontend, like: AnyArray) -> float:
    """The bytes that arrays beside `like` may take in all; infinite where that is unknown."""
    kind = frontend.device(like).kind
    if frontend.name == "jax":
        import jax

        limits = [(device.memory_stats() or {}).get("bytes_limit", math.inf) for device in jax.devices()]
        return _host_memory() if kind == "cpu" else float(sum(limits))
    if kind in ("cuda", "hip"):
        return float(frontend.xp.cuda.get_device_properties(like.device).total_memory)
    return _host_memory() if kind == "cpu" else math.inf


def _host_memory() -> float:
    """A container is killed at its own limit, whatever the machine has."""
    if not hasattr(os, "sysconf"):
        return math.inf
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), int(text) if text.isdigit() else math.inf)
