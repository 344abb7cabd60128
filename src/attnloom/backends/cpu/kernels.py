"""The back end's side of the protocol."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from attnloom.backends.cpu import jit, target
from attnloom.backends.cpu.backward import BackwardJob, Request, write_backward
from attnloom.backends.cpu.decoding.job import DecodingJob, DecodingSignature, is_decoding
from attnloom.backends.cpu.decoding.program import write_decoding
from attnloom.backends.cpu.forward import ForwardJob, write_forward
from attnloom.backends.cpu.launch import Kernel, NativeLaunch, Program
from attnloom.backends.cpu.signature import BLOCK, TILE, Signature
from attnloom.backends.protocol import Cotangents, Gradients, Result, Runtime
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Problem

_kernels: dict[tuple[Hashable, ...], Kernel[Any]] = {}


def kernel(write: Callable[..., Program[Any]], *key: Hashable) -> Kernel[Any]:
    """The kernel that `write(*key)` writes, built once however many threads ask."""
    if (write, *key) not in _kernels:
        with jit.LOCK:
            if (write, *key) not in _kernels:
                _kernels[write, *key] = Kernel(write(*key))
    return _kernels[write, *key]


def compilations() -> int:
    """How many kernels this process has compiled or read from the disk cache."""
    return len(_kernels)


def refusal(problem: Problem) -> str | None:
    if problem.device.kind != "cpu":
        return "it needs arrays on the CPU"
    if problem.dtype == "float64":
        return "it needs float32, bfloat16 or float16"
    dtypes = (spec.dtype for spec in (problem.q, *problem.captures))
    if "float16" in dtypes and not target.chosen().converts_float16:
        return "this processor has no float16 instructions"
    return None


class CpuKernels:
    tile = (BLOCK, TILE)

    def __init__(self, problem: Problem) -> None:
        self._problem, self._signature = problem, Signature.of(problem)
        self._forward: NativeLaunch | None = None
        self._backward: dict[Request, NativeLaunch] = {}

    def forward(self, runtime: Runtime, inputs: Inputs) -> Result:
        if self._forward is None:
            self._forward = self._forward_launch()
        q, k, v, sinks, captures, _ = inputs
        out, lse, residual, _ = runtime.run(self._forward, (q, k, v, q if sinks is None else sinks, *captures))
        return Result(out, lse, (residual,))

    def _forward_launch(self) -> NativeLaunch:
        if is_decoding(self._problem):
            decoding = DecodingJob(self._problem)
            return NativeLaunch(kernel(write_decoding, DecodingSignature.of(self._problem)), decoding, decoding.outputs)
        job = ForwardJob.of(self._problem, self._signature)
        return NativeLaunch(kernel(write_forward, self._signature), job, job.outputs)

    def backward(
        self, runtime: Runtime, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        out, cotangent = (
            runtime.describe(array).swapped(self._problem.layout) for array in (result.out, cotangents.out)
        )
        request = Request(slots, out, cotangent, bool(result.kept), cotangents.lse is not None)
        if request not in self._backward:
            job = BackwardJob.of(self._problem, self._signature, request)
            self._backward[request] = NativeLaunch(kernel(write_backward, self._signature, slots), job, job.outputs)
        residual = result.kept[0] if result.kept else result.lse
        lse_cotangent = result.lse if cotangents.lse is None else cotangents.lse
        arrays = (*inputs[:3], result.out, result.lse, residual, cotangents.out, lse_cotangent, *inputs.captures)
        dq, dk, dv, *captures, _ = runtime.run(self._backward[request], arrays)
        return Gradients(dq, dk, dv, tuple(captures))

    def source(self) -> str:
        if is_decoding(self._problem):
            return str(write_decoding(DecodingSignature.of(self._problem)).module)
        return str(write_forward(self._signature).module)


def prepare(problem: Problem) -> CpuKernels:
    return CpuKernels(problem)
