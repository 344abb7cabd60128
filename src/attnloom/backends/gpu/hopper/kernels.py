"""The back end's side of the protocol."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import Signature, first_fitting
from attnloom.backends.gpu.hopper.backward_program import backward_launch
from attnloom.backends.gpu.hopper.backward_tiles import backward_ladder, has_backward
from attnloom.backends.gpu.hopper.bias import shared_read
from attnloom.backends.gpu.hopper.forward_program import forward_launch
from attnloom.backends.gpu.hopper.forward_tiles import forward_tiles
from attnloom.backends.gpu.hopper.programs import Pass
from attnloom.backends.gpu.program import GpuLaunch
from attnloom.backends.gpu.triton.attention import Attention
from attnloom.backends.gpu.triton.one_tile import is_one_tile, one_tile_launch
from attnloom.backends.protocol import Given, Varied
from attnloom.call.problem import Problem
from attnloom.call.symbols import example
from attnloom.schedule.order import Ordering


def backward_choices(
    problem: Problem, chip: Chip, given: Given, ordered: Ordering | None = None
) -> list[Callable[[], GpuLaunch]]:
    """Best first."""
    placed = ordered.problem if ordered else problem
    if not has_backward(placed):
        return []
    choices = [partial(backward_launch, problem, chip, tiles, given, ordered) for tiles in backward_ladder(placed)]
    if is_one_tile(problem, chip, given.slots):
        return [
            partial(one_tile_launch, problem, chip, given, shared_read(problem)),
            *choices,
        ]
    return [*choices]


def likely_backward(problem: Problem, chip: Chip, ordered: Ordering | None = None) -> list[Signature]:
    """These compile beside the forward pass's kernels. Nothing says yet whether a capture will want a gradient."""
    if not problem.for_backward:
        return []
    problem = example(problem)
    choices = backward_choices(problem, chip, Given(problem.out), example(ordered))
    return choices[0]().signatures if choices else []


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
        problem, chip = self._problem, self._chip
        return forward_launch(problem, chip, forward_tiles(problem)).load(likely_backward(problem, chip))

    def backward(self, given: Given) -> GpuLaunch:
        choices = backward_choices(self._problem, self._chip, given)
        if not choices:
            return Attention(self._problem, self._chip).backward(given)
        return first_fitting(choices, lambda build: build().load())

    def tangent(self, varied: Varied) -> GpuLaunch:
        return Attention(self._problem, self._chip).tangent(varied)

    def statistics(self) -> GpuLaunch:
        return Attention(self._problem, self._chip).statistics()

    def _forward_pass(self) -> Pass:
        return Pass(self._problem, self._chip, forward_tiles(self._problem))
