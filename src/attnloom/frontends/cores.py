"""How many threads and how much memory this process may use, where no framework has a setting of its own."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path


def usable_cores() -> int:
    """The least of the affinity mask, the cgroup's quota and OMP_NUM_THREADS."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return min(cores, cgroup_quota() or cores, (int(asked) if asked.isdecimal() else 0) or cores)


def usable_memory() -> float:
    """In bytes. A container is killed at its own limit, whatever the machine has."""
    limits = [_read(Path("/sys/fs/cgroup", name)) for name in ("memory.max", "memory/memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min([physical, *map(int, filter(str.isdecimal, limits))])


@functools.cache
def cgroup_quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """In cores, rounded up: the tightest limit on this process's group or one above it, in cgroup v2 or v1."""
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in _read(membership).splitlines() if line.count(":") > 1]
    limits = []
    for group in {Path(), *groups, *(parent for own in groups for parent in own.parents)}:
        old = [_read(root / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        for words in _read(root / group / "cpu.max").split(), old:
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                limits.append(math.ceil(int(words[0]) / int(words[1])))
    return min(limits, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
