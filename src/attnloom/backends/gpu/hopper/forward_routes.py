"""The passes of calls whose tokens do not lie in the order of its tiles."""

from __future__ import annotations

import dataclasses

from attnloom.backends.gpu.chips import Chip, chip_of
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.hopper.forward_program import add_forward, forward_launch
from attnloom.backends.gpu.hopper.forward_tiles import LEAST_STRIP, forward_tiles, has_q_lengths
from attnloom.backends.gpu.hopper.gathering import add_gathering, gathering_tilings
from attnloom.backends.gpu.hopper.kernels import HopperKernels, backward_choices, likely_backward
from attnloom.backends.gpu.hopper.tiles import has_strips, unsupported_arrays
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.reordering import VOLUME
from attnloom.backends.gpu.triton import gathered
from attnloom.backends.gpu.triton.decoding import Arrays
from attnloom.backends.gpu.triton.tiling import Tiling
from attnloom.backends.gpu.wrapped import GpuKernels, Wrapped
from attnloom.backends.protocol import Given, KernelError
from attnloom.call.problem import Problem
from attnloom.errors import UnsupportedError
from attnloom.schedule.order import Ordering, ordering

_FEW_QUERIES = 16  # up to here, a request's group of heads fits a tile or two of the decoding kernel
_MOST_GUESSES = 512


def has_chunks(problem: Problem) -> bool:
    """Whether some request of a paged call may have too many queries for the decoding kernel.

    A small step with the same few tokens for each request is taken for guesses, and spared the launches for chunks.
    Should it hold a chunk after all, the decoding kernel takes that too, more slowly and with other bits.
    """
    if problem.paging is None or problem.q_len <= _FEW_QUERIES or gathered(problem) is not None:
        return False
    is_small = problem.q_len <= _MOST_GUESSES and problem.q_len <= _FEW_QUERIES * problem.batch
    return problem.deterministic or not (is_small and problem.q_len % problem.batch == 0)


class Chunks(HopperKernels):
    """Only the device knows which requests are chunks, so both kinds of kernel run, and each takes its own."""

    def forward(self) -> GpuLaunch:
        problem = self._problem

        def load(tiling: Tiling) -> GpuLaunch:
            program = Program(self._chip)
            arrays = Arrays.declared(program, problem)
            add_gathering(program, problem, arrays, tiling, _FEW_QUERIES)
            add_forward(program, problem, arrays, forward_tiles(problem), few=_FEW_QUERIES)
            return program.finish().load()

        return first_fitting(gathering_tilings(problem, self._chip, _FEW_QUERIES), load)


class Invariant(Wrapped):
    """Every route takes the one forward kernel. Gradients need only be deterministic.

    Among requests of many lengths, those with one query get a launch of their own, whose rows are a group's heads.
    """

    def forward(self) -> GpuLaunch:
        fix = 'backend="triton" in every call whose bits must agree.'
        if reason := unsupported_arrays(self.problem):
            raise UnsupportedError(
                f'invariant=True runs on "hopper" with these dims and this dtype, and {reason}. '
                f"Pass contiguous copies, or {fix}"
            )
        try:
            return self._launch()
        except KernelError as error:  # the next back end must not take over
            raise UnsupportedError(f'invariant=True runs on "hopper" here, and {error}. Pass {fix}') from error

    def _launch(self) -> GpuLaunch:
        problem, for_singles = self.problem, forward_tiles(self.problem, for_singles=True)
        if not has_q_lengths(problem) or for_singles.group == 1:
            return self.inner.forward()
        program = Program(chip_of(problem.device))
        arrays = Arrays.declared(program, problem)
        add_forward(program, problem, arrays, for_singles)
        add_forward(program, problem, arrays, forward_tiles(problem), few=1)
        return program.finish().load()


def following_order(problem: Problem, chip: Chip, kernels: GpuKernels) -> GpuKernels:
    """`kernels`, but with training passes whose loads and stores follow the best token order, if there is one."""
    ordered = ordering(problem, VOLUME, LEAST_STRIP)
    if ordered is None or not ordered.has_strips or not has_strips(problem, ordered.step):
        return kernels
    return _InOrder(problem, HopperKernels(ordered.problem, chip), kernels, chip, ordered)


@dataclasses.dataclass(frozen=True)
class _InOrder(Wrapped):
    chip: Chip
    ordering: Ordering

    def forward(self) -> GpuLaunch:
        launch = forward_launch(self.problem, self.chip, forward_tiles(self.ordering.problem), self.ordering)
        return launch.load(likely_backward(self.problem, self.chip, self.ordering))

    def backward(self, given: Given) -> GpuLaunch:
        choices = backward_choices(self.problem, self.chip, given, self.ordering)
        if not choices:
            return self.plain.backward(given)
        return first_fitting(choices, lambda build: build().load())
