"""The back end's side of the protocol."""

from __future__ import annotations

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.hopper.backward_program import backward_launch
from attnloom.backends.gpu.hopper.backward_tiles import BackwardTiles, backward_ladder, has_backward
from attnloom.backends.gpu.hopper.forward_program import forward_launch
from attnloom.backends.gpu.hopper.forward_tiles import forward_tiles
from attnloom.backends.gpu.hopper.programs import Pass
from attnloom.backends.gpu.program import GpuLaunch
from attnloom.backends.gpu.triton.attention import Attention
from attnloom.backends.protocol import Given, Varied
from attnloom.call.problem import Problem


class HopperKernels:
    def __init__(self, problem: Problem, chip: Chip) -> None:
        self._problem, self._chip = problem, chip

    @property
    def tile(self) -> tuple[int, int]:
        shape = forward_tiles(self._problem)
        return shape.queries, shape.keys

    def source(self) -> str:
        return self._forward_pass().variant.source

    def forward(self) -> GpuLaunch:
        return forward_launch(self._problem, self._chip, forward_tiles(self._problem)).load()

    def backward(self, given: Given) -> GpuLaunch:
        def load(shape: BackwardTiles) -> GpuLaunch:
            return backward_launch(self._problem, self._chip, shape, given).load()

        if not has_backward(self._problem):
            return Attention(self._problem, self._chip).backward(given)
        return first_fitting(backward_ladder(self._problem), load)

    def tangent(self, varied: Varied) -> GpuLaunch:
        return Attention(self._problem, self._chip).tangent(varied)

    def statistics(self) -> GpuLaunch:
        return Attention(self._problem, self._chip).statistics()

    def _forward_pass(self) -> Pass:
        return Pass(self._problem, self._chip, forward_tiles(self._problem))
