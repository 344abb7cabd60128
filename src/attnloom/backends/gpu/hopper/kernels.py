"""Binds the forward and backward kernels to one problem."""

from __future__ import annotations

import functools

from attnloom.arrays import AnyArray
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.hopper import tiles
from attnloom.backends.gpu.hopper.programs import Given, Pass, backward_launch, forward_launch
from attnloom.backends.gpu.program import GpuLaunch
from attnloom.backends.gpu.schedule import Scheduler
from attnloom.backends.protocol import Cotangents, Gradients, Result, Runtime
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Problem


class HopperKernels:
    """A call is one launch, schedule included. With a memo, the schedule is a launch of its own, and is kept."""

    def __init__(self, problem: Problem, chip: Chip) -> None:
        self._problem, self._chip = problem, chip
        self._forward_pass = Pass(problem, chip, tiles.forward_tiles(problem))
        self.forward_launch = functools.cache(functools.partial(forward_launch, self._forward_pass))
        self._backward_launches: dict[Given, tuple[GpuLaunch, Scheduler]] = {}

    @property
    def tile(self) -> tuple[int, int]:
        shape = self._forward_pass.constants.tiles
        return shape.queries, shape.keys

    def source(self) -> str:
        return self._forward_pass.variant.source

    def forward(self, runtime: Runtime, inputs: Inputs) -> Result:
        q, k, v, sinks, captures, memo = inputs
        arrays = (q, k, v, *captures) if sinks is None else (q, k, v, sinks, *captures)
        if memo is not None:
            arrays += (self._forward_pass.scheduler.build(runtime, inputs),)
        out, lse, *rest = runtime.run(self.forward_launch(memo is not None), arrays)
        return Result(out, lse, () if self._forward_pass.variant.is_bounded else (rest[0],))

    def backward(
        self, runtime: Runtime, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        problem = self._problem
        out, do = self._addressable(runtime, result.out), self._addressable(runtime, cotangents.out)
        spec, dlse = runtime.describe(do).swapped(problem.layout), () if cotangents.lse is None else (cotangents.lse,)
        launch, scheduler = self.backward_launch(
            Given(spec, slots, bool(dlse), bool(result.kept), is_scheduled=inputs.memo is not None)
        )
        rows = () if inputs.memo is None else (scheduler.build(runtime, inputs),)
        arrays = inputs.q, inputs.k, inputs.v, out, do, result.lse, *result.kept, *dlse, *inputs.captures, *rows
        dq, dk, dv, *rest = runtime.run(launch, arrays)
        return Gradients(dq, dk, dv, tuple(rest[: len(slots)]))

    def backward_launch(self, given: Given) -> tuple[GpuLaunch, Scheduler]:
        if given not in self._backward_launches:
            compile_with = functools.partial(self._compile_backward, given)
            self._backward_launches[given] = first_fitting(tiles.backward_ladder(self._problem), compile_with)
        return self._backward_launches[given]

    def _compile_backward(self, given: Given, shape: tiles.BackwardTiles) -> tuple[GpuLaunch, Scheduler]:
        common = Pass(self._problem, self._chip, shape, given.slots)
        launch = backward_launch(common, given)
        launch.compile()
        return launch, common.scheduler

    def _addressable(self, runtime: Runtime, array: AnyArray) -> AnyArray:
        return array if tiles.is_addressable(runtime.describe(array)) else runtime.copy(runtime.contiguous(array))
