"""torch tensors as the core sees them: array operations, measurements and launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnloom.arrays import NUMPY, AnyArray, dtype_name
from attnloom.backends.prepared import Bound, Forms, Sizes
from attnloom.backends.protocol import Context
from attnloom.call.arguments import Inputs, Setting
from attnloom.call.problem import Device
from attnloom.frontends.base import Frontend
from attnloom.frontends.torch.internals import (
    dispatch_modes,
    empty_on_cpu,
    empty_on_current_gpu,
    has_storage,
    is_deterministic,
    is_forward_mode,
    is_jit_tracing,
    is_transforming,
)

_GPU_KIND = "hip" if torch.version.hip else "cuda"
_WITH_OPENMP = Context(openmp=torch.backends.openmp.is_available())
_on_stream = functools.lru_cache(maxsize=64)(Context)
PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})


class Tensors(Frontend):
    name = "torch"
    xp = torch

    @staticmethod
    def dtype(name: str) -> Any:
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
        return torch.ops.aten.index(array, list(index)) if index else array

    def add_at(self, target: Tensor, index: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return target.index_put_(index, values, accumulate=True)

    def add_product(self, target: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return target.addcmul_(a, b)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def copy(self, array: Tensor) -> Tensor:
        return _resolved(array, "An array that a mask reads").clone()

    def contiguous(self, array: Tensor) -> Tensor:
        return array.contiguous()

    def can_inspect(self, arrays: Sequence[Tensor]) -> bool:
        is_recorded = any(x.is_cuda and torch.cuda.is_current_stream_capturing() for x in arrays)
        return not arrays or (has_values(arrays) and not is_recorded)

    def to_numpy(self, array: Tensor) -> np.ndarray:
        if array.dtype is torch.bfloat16:
            return np.asarray(array.detach().view(torch.int16).numpy(force=True).view(NUMPY.dtype("bfloat16")))
        return array.numpy(force=True)

    def adopt(self, array: AnyArray, like: Tensor, role: str) -> Tensor:
        if not isinstance(array, Tensor):
            return _from_numpy(super().adopt(array, like, role)).to(like.device, non_blocking=True)
        if array.device == like.device:
            return _resolved(array, role)
        if not (array.is_cpu and array.ndim == 0):
            raise ValueError(f"{role} is on {array.device}, but q is on {like.device}. Move it with .to(q.device).")
        if _resolved(array, role).requires_grad or not is_direct([array]):
            return array.to(like.device)
        return torch.full((), array.item(), dtype=array.dtype, device=like.device)  # a CUDA graph can record this

    def gather(self, inputs: Inputs) -> Inputs:
        q, k, v = inputs[:3]
        if not (device := q.device) == k.device == v.device:
            name, other = ("k", k.device) if k.device != device else ("v", v.device)
            raise ValueError(f"q is on {device} but {name} is on {other}. Move them to one device.")
        return super().gather(inputs)

    def readable(self, array: Tensor) -> Tensor:
        array = _resolved(array, "q, k or v")
        return array if not array.ndim or array.stride()[-1] == 1 else array.contiguous()

    def aligned(self, array: Tensor) -> Tensor:
        *steps, last = (array := array.resolve_neg()).stride()
        if not array.data_ptr() % 16 and (array.is_contiguous() or (last == 1 and not math.gcd(*steps) % 8)):
            return array
        return array.clone(memory_format=torch.contiguous_format)

    def measure(self, arrays: Sequence[Tensor]) -> tuple[Forms, Sizes, bool]:
        forms: Forms = ()
        sizes: Sizes = ()
        for array in arrays:
            forms += ((array.dtype, array.ndim, not array.data_ptr() & 15),)
            sizes += ((array.shape, array.stride()),)
        return forms, sizes, arrays[1].data_ptr() == arrays[2].data_ptr()

    def setting(self, like: Tensor) -> Setting:
        allow_tf32 = (
            like.dtype is torch.float32 and like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
        )
        return _setting(like.device, torch.get_num_threads(), is_deterministic(), allow_tf32)

    def context(self, like: Tensor) -> Context | None:
        if not like.is_cuda:
            return _WITH_OPENMP
        is_recording = torch._C._cuda_isCurrentStreamCapturing()
        return None if is_recording else _on_stream(torch._C._cuda_getCurrentRawStream(like.get_device()))

    def run(self, bound: Bound, inputs: Sequence[Tensor]) -> list[Tensor]:
        (launch, constants, allocations, _), like = bound, inputs[0]
        if like.is_cpu:
            context, outputs = _WITH_OPENMP, [*starmap(empty_on_cpu, allocations)]
        else:
            # The public `current_stream().cuda_stream` costs several microseconds more. Inductor's code uses this call.
            context = _on_stream(torch._C._cuda_getCurrentRawStream(number := like.get_device()))
            if number == torch._C._cuda_getDevice():
                outputs = [*starmap(empty_on_current_gpu, allocations)]
            else:
                outputs = [like.new_empty(shape, dtype=dtype) for shape, _, dtype in allocations]
        if 0 in (addresses := [*map(Tensor.data_ptr, (*inputs, *outputs))]):
            for array in inputs:
                _resolved(array, "A saved output, a gradient or a tangent")
        launch(constants, addresses, context)
        return outputs


@functools.lru_cache(maxsize=256)
def _setting(device: torch.device, threads: int, deterministic: bool, allow_tf32: bool) -> Setting:
    kind = _GPU_KIND if device.type == "cuda" else device.type
    return Setting(Device(kind, device.index or 0, threads if kind == "cpu" else 1), deterministic, allow_tf32)


def has_values(arrays: Sequence[Tensor | None]) -> bool:
    """Whether these are ordinary tensors with memory, and nothing records or wraps the operations on them."""
    for array in arrays:
        if array is not None and (type(array) not in PLAIN_TYPES or not has_storage(array) or array.is_meta):
            return False
    return not (dispatch_modes() or is_transforming() or is_jit_tracing())


def is_ready(inputs: Inputs) -> bool:
    """Whether `gather` would change nothing and `is_direct` holds, as is usual. It takes a third of their time."""
    q, k, v, sinks, captures, _ = inputs
    try:
        device = q.device
        for x in (q, k, v, *captures) if sinks is None else (q, k, v, sinks, *captures):
            if type(x) not in PLAIN_TYPES or x.device != device or x.is_neg() or not x.untyped_storage().nbytes():
                return False
        if not (q.stride()[3] == k.stride()[3] == v.stride()[3] == 1 and (q.is_cuda or q.is_cpu)):
            return False
    except (RuntimeError, IndexError):  # a tensor with no storage or strides of its own, or of a wrong rank
        return False
    if sinks is not None and not (
        sinks.dtype is torch.float32 and q.dtype is not torch.float64 and sinks.is_contiguous()
    ):
        return False
    return not (dispatch_modes() or is_transforming() or is_jit_tracing() or is_forward_mode())


def is_direct(arrays: Sequence[Tensor | None]) -> bool:
    """Whether kernels may simply be handed these tensors' addresses."""
    return has_values(arrays) and not is_forward_mode()


def needs_gradient(arrays: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and array.requires_grad:
                return True
    return False


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As torch's own attention does. Captures keep their precision."""
    kind = q.device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return q, k, v
    dtype = torch.get_autocast_dtype(kind)
    q, k, v = (x.to(dtype) if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x for x in (q, k, v))
    return q, k, v


def _resolved(array: Tensor, role: str) -> Tensor:
    """A tensor whose memory holds its values."""
    if array.layout is not torch.strided or array.is_nested:
        raise TypeError(
            f"{role} must be an ordinary dense tensor, but is {'nested' if array.is_nested else array.layout}."
        )
    if type(array) in PLAIN_TYPES and has_storage(array) and not array.untyped_storage().nbytes() and array.numel():
        raise ValueError(
            f"{role} has shape {tuple(array.shape)}, but its memory has been freed, as FSDP does to a parameter "
            "between uses. Build the mask or score inside `forward`, from the tensors as they are then."
        )
    return array.resolve_neg() if array.is_neg() else array


def _from_numpy(array: np.ndarray) -> Tensor:
    """A transform wraps the result, and `autograd.attend` could then not tell that NumPy may write to it."""
    is_shareable = array.flags.writeable and array.flags.aligned and min(array.strides, default=0) >= 0
    if not is_shareable or is_transforming():
        array = array.copy()
    if dtype_name(array.dtype) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
