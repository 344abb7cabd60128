"""Kernels that run another problem's launch, between steps of their own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from attnloom.backends.gpu.program import GpuLaunch
from attnloom.backends.protocol import Given, Kernels, Varied
from attnloom.call.problem import Problem


class GpuKernels(Kernels, Protocol):
    def forward(self) -> GpuLaunch: ...

    def backward(self, given: Given) -> GpuLaunch: ...

    def tangent(self, varied: Varied) -> GpuLaunch: ...

    def statistics(self) -> GpuLaunch: ...


@dataclass(frozen=True)
class Wrapped:
    problem: Problem
    inner: GpuKernels  # of the other problem
    plain: GpuKernels  # of this one, for a pass that the other cannot serve

    @property
    def tile(self) -> tuple[int, int]:
        return self.inner.tile

    def source(self) -> str:
        return self.inner.source()

    def backward(self, given: Given) -> GpuLaunch:
        return self.plain.backward(given)

    def tangent(self, varied: Varied) -> GpuLaunch:
        return self.plain.tangent(varied)

    def statistics(self) -> GpuLaunch:
        return self.plain.statistics()
