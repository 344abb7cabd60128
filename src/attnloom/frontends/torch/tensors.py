"""torch tensors as the core sees them: array operations, specs, devices and launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnloom.arrays import NUMPY, AnyArray, dtype_name
from attnloom.backends.protocol import Context, Cotangents, Launch, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.problem import Device, Spec
from attnloom.frontends.base import Forward, Frontend, Prepared, Settings
from attnloom.frontends.torch.allocation import Allocation, allocate
from attnloom.frontends.torch.internals import (
    dispatch_modes,
    example_size,
    has_storage,
    is_forward_mode,
    is_jit_tracing,
    is_transforming,
)

_GPU_KIND = "hip" if torch.version.hip else "cuda"
_WITH_OPENMP = Context(openmp=torch.backends.openmp.is_available())
_on_stream = functools.lru_cache(maxsize=64)(Context)
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter})
_ALWAYS_COPIED = 2**20  # elements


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
        return torch.ops.aten.index(array, list(index)) if index else array

    def add_at(self, target: Tensor, index: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return target.index_put_(index, values, accumulate=True)

    def detach(self, array: Tensor) -> Tensor:
        return array.detach()

    def copy(self, array: Tensor) -> Tensor:
        return array.clone()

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
        if array.requires_grad or not is_direct([array]):
            return array.to(like.device)
        return torch.full((), array.item(), dtype=array.dtype, device=like.device)  # a CUDA graph can record this

    def gather(self, inputs: Inputs) -> Inputs:
        device = inputs.q.device
        if inputs.k.device != device or inputs.v.device != device:
            name, other = ("k", inputs.k.device) if inputs.k.device != device else ("v", inputs.v.device)
            raise ValueError(f"q is on {device} but {name} is on {other}. Move them to one device.")
        return super().gather(inputs)

    def readable(self, array: Tensor) -> Tensor:
        array = _resolved(array, "q, k or v")
        return array if not array.ndim or array.stride(-1) == 1 else array.contiguous()

    def describe(self, array: Tensor) -> Spec:
        return _spec(array.shape, array.stride(), array.dtype, array.data_ptr() % 16 == 0)

    def device(self, array: Tensor) -> Device:
        if array.is_cpu:
            return Device("cpu", 0, torch.get_num_threads())
        return Device(_GPU_KIND if array.is_cuda else array.device.type, array.device.index or 0)

    def settings(self, like: Tensor) -> Settings:
        allow_tf32 = may_use_tf32(like) and torch.backends.cuda.matmul.fp32_precision == "tf32"
        return Settings(torch.are_deterministic_algorithms_enabled(), allow_tf32)

    def context(self, like: Tensor) -> Context | None:
        return None if like.is_cuda and torch.cuda.is_current_stream_capturing() else _context(like)

    def run(self, launch: Launch, inputs: Sequence[Tensor]) -> list[Tensor]:
        like = inputs[0]
        outputs = allocate(_allocations(launch), like)  # type: ignore[arg-type]
        launch([*map(Tensor.data_ptr, (*inputs, *outputs))], _context(like))
        return outputs

    def gradients(
        self,
        call: Call,
        inputs: Inputs,
        forward: Forward,
        cotangents: Cotangents,
        wanted: Sequence[bool],
        prepared: Prepared | None = None,
    ) -> list[Tensor]:
        """To q, k, v, and those of the sinks and the captures that are `wanted`. `prepared` must fit the inputs."""
        # Checkpointing, offloading and compilers hand back tensors of their own, whose strides may differ.
        ready, (out, lse, kept) = inputs if prepared else self.gather(inputs), forward.result
        forward = forward._replace(result=Result(out.contiguous(), lse.contiguous(), kept))
        prepared = prepared or self.prepare(call, ready)
        slots = tuple([slot for slot, is_wanted in enumerate(wanted[1:]) if is_wanted])
        d_q, d_k, d_v, d_captures = self.backward(prepared, ready, forward, cotangents, slots)
        others = [x.to(inputs.captures[slot].device) for x, slot in zip(d_captures, slots, strict=True)]
        if wanted[0]:
            d_sinks = self.sinks_gradient(prepared.problem, ready.sinks, forward.result, cotangents)
            others.insert(0, d_sinks.to(inputs.sinks))
        return [d_q, d_k, d_v, *others]


def has_values(arrays: Sequence[Tensor]) -> bool:
    """Whether these are ordinary tensors with memory, and nothing records or wraps the operations on them."""
    for array in arrays:
        if type(array) not in _PLAIN_TYPES or not has_storage(array) or array.is_meta:
            return False
    return not (dispatch_modes() or is_transforming() or is_jit_tracing())


def is_direct(arrays: Sequence[Tensor]) -> bool:
    """Whether kernels may simply be handed these tensors' addresses."""
    return has_values(arrays) and not is_forward_mode()


def may_use_tf32(like: Tensor) -> bool:
    """Whether a call depends on torch's setting for that, which is slow to read."""
    return like.dtype is torch.float32 and like.is_cuda


def needs_gradient(arrays: Sequence[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for array in arrays:
            if array is not None and array.requires_grad:
                return True
    return False


def is_small(capture: Tensor, q: Tensor) -> bool:
    """Whether a capture is copied for the backward pass, so that its buffer may be refilled before then.

    An array larger than q, such as a dense bias, is not: autograd raises if it has changed.
    """
    count = example_size(capture.numel())
    return count <= _ALWAYS_COPIED or count <= example_size(q.numel())


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As torch's own attention does. Captures keep their precision."""
    kind = q.device.type
    if not torch.amp.is_autocast_available(kind) or not torch.is_autocast_enabled(kind):
        return q, k, v
    dtype = torch.get_autocast_dtype(kind)
    q, k, v = (x.to(dtype) if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x for x in (q, k, v))
    return q, k, v


@functools.lru_cache(maxsize=4096)
def _spec(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, is_aligned: bool) -> Spec:
    return Spec(tuple(shape), strides, dtype_name(dtype), is_aligned)


@functools.lru_cache(maxsize=1024)
def _allocations(launch: Any) -> list[Allocation]:
    specs = [Spec.contiguous(tuple(map(int, shape)), dtype) for shape, dtype in launch.outputs]
    return [(spec.shape, spec.strides, getattr(torch, spec.dtype)) for spec in specs]


def _context(like: Tensor) -> Context:
    # The public `current_stream().cuda_stream` costs several microseconds more. Inductor's own code uses this call.
    return _on_stream(torch._C._cuda_getCurrentRawStream(like.get_device())) if like.is_cuda else _WITH_OPENMP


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
