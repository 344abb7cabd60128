"""The back end's side of the protocol."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Hashable
from typing import Any

from attnloom.backends.cpu import jit, statistics, tangent, target
from attnloom.backends.cpu.arrangement import Arrangement
from attnloom.backends.cpu.backward import BackwardJob, write_backward
from attnloom.backends.cpu.decoding.job import DecodingJob, is_decoding
from attnloom.backends.cpu.decoding.program import write_decoding
from attnloom.backends.cpu.forward import ForwardJob, write_forward
from attnloom.backends.cpu.launch import Kernel, NativeLaunch, Program
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.protocol import Given, Varied
from attnloom.call.problem import Problem
from attnloom.expr.nodes import SMALL
from attnloom.schedule.order import Ordering


@functools.lru_cache(maxsize=2048)
def _built(write: Callable[..., Program[Any]], *key: Hashable) -> Kernel[Any]:
    return Kernel(write(*key))


def kernel(write: Callable[..., Program[Any]], *key: Hashable) -> Kernel[Any]:
    """The kernel that `write(*key)` writes, built once however many threads ask."""
    with jit.LOCK:
        return _built(write, *key)


def compilations() -> int:
    """How many kernels this process has compiled or read from the disk cache."""
    return _built.cache_info().misses


def refusal(problem: Problem) -> str | None:
    if problem.device.kind != "cpu":
        return "it needs arrays on the CPU"
    if sys.platform == "win32" and not os.environ.get("ATTNLOOM_CPU_TARGET"):
        return "it is untested on Windows, where a fault would end the process; set ATTNLOOM_CPU_TARGET to try it"
    if problem.dtype == "float64":
        return "it needs float32, bfloat16 or float16"
    dtypes = (spec.dtype for spec in (problem.q, *problem.captures))
    if "float16" in dtypes and not target.chosen().converts_float16:
        return "this processor has no float16 instructions"
    if "float8_e4m3fn" in (problem.k.dtype, problem.v.dtype) and not target.chosen().converts_float16:
        return "this processor has no float16 instructions, which float8 is read with"
    if problem.paging is not None and problem.q_len * problem.group > SMALL:
        return f"it needs at most {SMALL} pairs of a query and a head for each KV head"
    return None


class CpuKernels:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @property
    def tile(self) -> tuple[int, int]:
        """Gathered keys are skipped one by one, or by the blocks that lists name."""
        _, signature, *_, run, lists, order = Arrangement.of(self._problem).for_forward
        if lists is not None:
            return min(run, signature.block), lists.block
        return signature.block, 1 if order else TILE

    @property
    def ordering(self) -> Ordering | None:
        return Arrangement.of(self._problem).ordering

    def _forward(self) -> tuple[Callable[[Any], Program[Any]], Hashable, ForwardJob | DecodingJob]:
        arrangement = Arrangement.of(self._problem)
        if is_decoding(arrangement):
            job = DecodingJob.of(arrangement)
            return write_decoding, job.signature, job
        arrangement = arrangement.for_forward
        return write_forward, arrangement.signature, ForwardJob.of(arrangement)

    def forward(self) -> NativeLaunch:
        write, signature, job = self._forward()
        return NativeLaunch(kernel(write, signature), job, job.outputs, reports_status=self._problem.paging is not None)

    def backward(self, given: Given) -> NativeLaunch:
        arrangement = self._ordinary()
        job = BackwardJob.of(arrangement, given)
        return NativeLaunch(kernel(write_backward, arrangement.signature, given.slots), job, job.outputs)

    def tangent(self, varied: Varied) -> NativeLaunch:
        arrangement = self._ordinary()
        job = ForwardJob.of(arrangement, tangent.max_blocks)._replace(varied=varied)
        return NativeLaunch(
            kernel(tangent.write_tangent, arrangement.signature, tangent.Terms.of(varied)), job, job.outputs[:2]
        )

    def statistics(self) -> NativeLaunch:
        arrangement, problem = self._ordinary(), self._problem
        job = ForwardJob.of(arrangement, statistics.max_blocks)
        outputs = [*job.outputs[1:], (problem.layout.swap(problem.key_mass.shape), "float32")]
        return NativeLaunch(kernel(statistics.write_statistics, arrangement.signature), job, outputs)

    def _ordinary(self) -> Arrangement:
        """Only the forward pass need be more than deterministic, so the others take the same kernels as any call."""
        return Arrangement.of(dataclasses.replace(self._problem, invariant=False, v_is_k=False))

    def source(self) -> str:
        write, signature, _ = self._forward()
        return str(write(signature).module)


def prepare(problem: Problem) -> CpuKernels:
    return CpuKernels(problem)
