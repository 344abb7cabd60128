"""Uninitialised tensors, quickly: `torch.empty` would be a quarter of a small call's time."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import starmap
from typing import TypeAlias

import torch
from torch import Tensor

Allocation: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides and dtype

# Inductor's own code calls these two. They skip the dispatcher, and the second takes the current device.
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
_on_cpu, _on_cuda = (getattr(_guards, f"_empty_strided_{kind}", None) for kind in ("cpu", "cuda"))


def allocate(allocations: Iterable[Allocation], like: Tensor) -> list[Tensor]:
    if like.is_cpu and _on_cpu:
        return [*starmap(_on_cpu, allocations)]
    if like.is_cuda and _on_cuda and like.get_device() == torch._C._cuda_getDevice():
        return [*starmap(_on_cuda, allocations)]
    return [like.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in allocations]
