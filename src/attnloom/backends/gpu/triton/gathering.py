"""The back end's side of the protocol, for a problem whose keys are gathered."""

from __future__ import annotations

from typing import Any

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import gathered
from attnloom.backends.gpu.triton.attention import Attention
from attnloom.backends.gpu.triton.decoding import Arrays, add_decoding, tilings
from attnloom.backends.gpu.triton.listed_backward import backward_routes
from attnloom.backends.gpu.triton.tiling import Tiling
from attnloom.backends.gpu.variant import variant_code
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem


class Gathering:
    def __init__(self, problem: Problem, chip: Chip) -> None:
        self._problem, self._chip, self._tiled = problem, chip, Attention(problem, chip)

    def __getattr__(self, name: str) -> Any:
        """Any other pass visits tiles of pairs."""
        return getattr(self._tiled, name)

    @property
    def tile(self) -> tuple[int, int]:
        return tilings(self._problem, self._chip)[0][:2]

    def source(self) -> str:
        return variant_code(self._problem, self._chip).source

    def forward(self) -> GpuLaunch:
        def load(tiling: Tiling) -> GpuLaunch:
            program = Program(self._chip)
            add_decoding(program, self._problem, Arrays.declared(program, self._problem), tiling)
            return program.finish().load()

        return first_fitting(tilings(self._problem, self._chip), load)

    def backward(self, given: Given) -> GpuLaunch:
        problem, chosen = self._problem, gathered(self._problem)
        if chosen is None:
            return self._tiled.backward(given)
        return first_fitting(backward_routes(problem, self._chip, given, chosen), lambda route: route())
