"""torch tensors as the core sees them: array operations, specs, devices and launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnloom.arrays import NUMPY, AnyArray, dtype_name
from attnloom.backends.protocol import Context, Launch
from attnloom.frontends.base import Frontend, Settings
from attnloom.problem import Device, Spec

_GPU_KIND = "hip" if torch.version.hip else "cuda"
_WITH_OPENMP = Context(openmp=torch.backends.openmp.is_available())  # type: ignore[no-untyped-call]


class Tensors(Frontend):
    name = "torch"
    xp = torch

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def cast(self, array: Tensor, dtype: str) -> Tensor:
        return array.to(getattr(torch, dtype))

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: Tensor) -> Tensor:
        if dtype == "float32" and abs(value) > torch.finfo(torch.float32).max:
            value *= float("inf")  # torch refuses to round it
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=like.device)

    def arange(self, start: int, stop: int, like: Tensor) -> Tensor:
        return torch.arange(start, stop, device=like.device)

    def erf(self, array: Tensor) -> Tensor:
        return torch.erf(array)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not torch.amp.is_autocast_available(a.device.type):
            return a @ b
        with torch.autocast(a.device.type, enabled=False):
            return a @ b

    def take(self, array: Tensor, index: tuple[Tensor, ...]) -> Tensor:
        # Not `array[index]`, which waits for the device to read an index that has no axes.
        return torch.ops.aten.index(array, list(index)) if index else array  # type: ignore[no-any-return]

    def add_at(self, target: Tensor, index: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return target.index_put_(index, values, accumulate=True)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def can_inspect(self, arrays: Sequence[Tensor]) -> bool:
        return not any(x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()) for x in arrays)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        if array.dtype is torch.bfloat16:
            return array.detach().view(torch.int16).numpy(force=True).view(NUMPY.dtype("bfloat16"))
        return array.numpy(force=True)

    def adopt(self, array: AnyArray, like: Tensor, role: str) -> Tensor:
        if not isinstance(array, Tensor):
            return _from_numpy(super().adopt(array, like, role)).to(like.device, non_blocking=True)
        if array.device == like.device:
            return _resolved(array, role)
        if not (array.is_cpu and array.ndim == 0):
            raise ValueError(f"{role} is on {array.device}, but q is on {like.device}. Move it with .to(q.device).")
        if array.requires_grad:
            return array.to(like.device)
        return torch.full((), array.item(), dtype=array.dtype, device=like.device)  # a CUDA graph can record this

    def readable(self, array: Tensor) -> Tensor:
        array = _resolved(array, "q, k or v")
        return array if not array.ndim or array.stride(-1) == 1 else array.contiguous()

    def describe(self, array: Tensor) -> Spec:
        return Spec(tuple(array.shape), array.stride(), dtype_name(array.dtype), array.data_ptr() % 16 == 0)

    def device(self, array: Tensor) -> Device:
        if array.is_cpu:
            return Device("cpu", 0, torch.get_num_threads())
        return Device(_GPU_KIND if array.is_cuda else array.device.type, array.device.index or 0)

    def settings(self, like: Tensor) -> Settings:
        allow_tf32 = (
            like.dtype is torch.float32 and like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        return Settings(torch.are_deterministic_algorithms_enabled(), allow_tf32)

    def context(self, like: Tensor) -> Context | None:
        return None if like.is_cuda and torch.cuda.is_current_stream_capturing() else _context(like)

    def run(self, launch: Launch, inputs: Sequence[Tensor]) -> list[Tensor]:
        like = inputs[0]
        device = like.device
        outputs = [torch.empty(shape, dtype=getattr(torch, dtype), device=device) for shape, dtype in launch.outputs]
        launch([x.data_ptr() for x in (*inputs, *outputs)], _context(like))
        return outputs


def _context(like: Tensor) -> Context:
    # The public `current_stream().cuda_stream` costs several microseconds more. Inductor's own code uses this call.
    return Context(torch._C._cuda_getCurrentRawStream(like.get_device())) if like.is_cuda else _WITH_OPENMP


def _resolved(array: Tensor, role: str) -> Tensor:
    """A tensor whose memory holds its values."""
    if array.layout is not torch.strided or array.is_nested:
        raise TypeError(
            f"{role} must be an ordinary dense tensor, but is {'nested' if array.is_nested else array.layout}."
        )
    return array.resolve_neg() if array.is_neg() else array


def _from_numpy(array: np.ndarray) -> Tensor:
    if not array.flags.writeable or not array.flags.aligned or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
