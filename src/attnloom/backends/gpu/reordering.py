"""A token order for kernels whose loads do not follow it: the rows are copied into that order, and the results back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

from attnloom.backends.gpu.arguments import ALIGNMENT, Integer, Pointer, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.listed_blocks import Tabled, on_table
from attnloom.backends.gpu.order import tables
from attnloom.backends.gpu.order_kernels import Rows, Table, move_rows
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.backends.gpu.wrapped import GpuKernels, Wrapped
from attnloom.backends.protocol import Given, Varied
from attnloom.call.problem import Problem, Spec
from attnloom.schedule.order import Ordering, ordering

VOLUME = 128  # the tokens in a box: the longest side of any tile
_COPIES_COST = 6  # in tiles: copying 128 tokens of q, k, v and out takes an H100 as long as that many steps
_ELEMENTS = 4096  # that one program copies


def is_worth_copies(ordered: Ordering) -> bool:
    return ordered.order.saving > _COPIES_COST


def in_best_order(problem: Problem, chip: Chip, kernels: Callable[[Problem, Chip], GpuKernels]) -> GpuKernels:
    if tabled := on_table(problem):
        return Tabled(problem, kernels(tabled, chip), kernels(problem, chip), tabled.captures[-1])
    ordered = ordering(problem, VOLUME)
    if ordered is None or not is_worth_copies(ordered):
        return kernels(problem, chip)
    return Reordered(problem, kernels(ordered.problem, chip), kernels(problem, chip), ordered)


@dataclasses.dataclass(frozen=True)
class Reordered(Wrapped):
    ordering: Ordering

    def forward(self) -> GpuLaunch:
        problem, launch = self.problem, self.inner.forward()
        copier = _Copier(problem, self.ordering, launch)
        inputs = [*copier.qkv(), copier.program.input("float32", aligned=False)]
        return copier.finish(inputs, [copier.queries] * 3, 0)

    def backward(self, given: Given) -> GpuLaunch:
        problem = self.problem
        launch = self.inner.backward(given._replace(dout=self.ordering.problem.out))
        copier = _Copier(problem, self.ordering, launch)
        specs = problem.out, problem.lse, problem.lse, given.dout, *[problem.lse] * given.has_dlse
        inputs = [*copier.qkv(), *(copier.copied(spec, copier.queries) for spec in specs)]
        if not given.has_dlse:
            inputs.append(copier.program.input("float32", aligned=False))
        return copier.finish(inputs, [copier.queries, copier.keys, copier.keys], len(given.slots))

    def tangent(self, varied: Varied) -> GpuLaunch:
        problem, ordered = self.problem, self.ordering.problem
        sides = zip(varied[:3], (ordered.q, ordered.k, ordered.v), strict=True)
        q, k, v = (spec and like for spec, like in sides)
        copier = _Copier(problem, self.ordering, self.inner.tangent(Varied(q, k, v, varied.slots)))
        inputs = [*copier.qkv(), *(copier.copied(x, copier.queries) for x in (problem.out, problem.lse, problem.lse))]
        for spec, side in zip(varied[:3], (copier.queries, copier.keys, copier.keys), strict=True):
            whole = spec and spec._replace(
                shape=(1 if side is copier.keys and problem.shares_kv else problem.batch, *spec.shape[1:])
            )
            inputs.append(copier.copied(whole, side) if whole else copier.program.input(problem.dtype))
        return copier.finish(inputs, [copier.queries] * 2, 0)

    def statistics(self) -> GpuLaunch:
        copier = _Copier(self.problem, self.ordering, self.inner.statistics())
        inputs = [*copier.qkv(), copier.program.input("float32", aligned=False)]
        return copier.finish(inputs, [copier.queries, copier.queries, copier.keys], 0)


@dataclasses.dataclass(frozen=True)
class _Side:
    table: Table
    length: int
    places: int


class _Copier:
    def __init__(self, problem: Problem, ordered: Ordering, launch: GpuLaunch) -> None:
        self._problem, self._launch, self.program = problem, launch, Program(launch.chip)
        sides = zip(tables(self.program, ordered), (problem.q_len, problem.kv_len), ordered.order.places, strict=True)
        self.queries, self.keys = (_Side(*side) for side in sides)

    def qkv(self) -> list[Pointer]:
        problem = self._problem
        k, v = (x._replace(shape=(1, *x.shape[1:])) if problem.shares_kv else x for x in (problem.k, problem.v))
        return [self.copied(problem.q, self.queries), self.copied(k, self.keys), self.copied(v, self.keys)]

    def copied(self, spec: Spec, side: _Side) -> Pointer:
        """Declare the next input, and copy it into the order."""
        copy = self._problem.result((*spec.shape[:2], side.places, *spec.shape[3:]), spec.dtype)
        target = self.program.scratch(math.prod(copy.shape), spec.dtype)
        self._move(self.program.input(spec.dtype), spec, target, copy, side, is_result=False)
        return target

    def finish(self, inputs: list[Pointer], sides: list[_Side], others: int) -> GpuLaunch:
        """The launch's first outputs have rows of these sides, and that many others follow them."""
        problem, program, outputs = self._problem, self.program, self._launch.outputs
        copies = [problem.result(problem.layout.swap(shape), dtype) for shape, dtype in outputs[: len(sides)]]
        specs = [
            problem.result((*x.shape[:2], side.length, *x.shape[3:]), x.dtype)
            for x, side in zip(copies, sides, strict=True)
        ]
        results = [program.output(problem.layout.swap(spec.shape), spec.dtype) for spec in specs]
        sources = [program.scratch(math.prod(copy.shape), copy.dtype) for copy in copies]
        rest = [program.output(*output) for output in outputs[len(sides) : len(sides) + others]]
        program.include(self._launch, [*inputs, *capture_inputs(program, problem)], [*sources, *rest])
        for move in zip(results, specs, sources, copies, sides, strict=True):
            self._move(*move, is_result=True)
        return program.finish().load()

    def _move(self, given: Pointer, spec: Spec, copy: Pointer, copy_spec: Spec, side: _Side, is_result: bool) -> None:
        (batch, heads), columns = spec.shape[:2], int(math.prod(spec.shape[3:]))
        width, unit = min(1 << (columns - 1).bit_length(), 256), ALIGNMENT // itemsize(spec.dtype)
        strides = [
            [step * (size > 1) for size, step in zip(x.shape[:3], x.strides, strict=False)] for x in (spec, copy_spec)
        ]
        is_aligned = spec.aligned and all(number % unit == 0 for number in (columns, *strides[0]))
        multiple, rows = unit if is_aligned else 1, min(_ELEMENTS // width, 512)
        arrays = (
            Rows(dataclasses.replace(pointer, aligned=is_aligned), tuple(Integer(step, 64, multiple) for step in steps))
            for pointer, steps in zip((given, copy), strides, strict=True)
        )
        grid = batch * heads * -(-side.places // rows), -(-columns // width)
        sizes = side.places, heads, Integer(columns, 32, multiple)
        self.program.call(move_rows, grid, *arrays, side.table.tokens, *sizes, rows, width, is_result)
