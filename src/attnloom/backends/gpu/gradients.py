"""The gradients of captured arrays, which every tile adds to.

Floats added in any order give different bits on each run, and integers do not. So a deterministic backward pass first
measures the largest total of a tile (`scatter` with `MEASURE`, in an earlier kernel), and then adds in fixed point.
"""

import math
from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.emitter import strides_of
from attnloom.backends.gpu.operations import fixed_point_shift, jit, power_of_two
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem, Spec
from attnloom.expr.derivative import looped_slopes

_BLOCK = 1024


class GradientSums(NamedTuple):
    sums: Pointer  # the gradient itself, float64 sums, or int64 sums in fixed point
    peak: Pointer  # in fixed point, the bits of the largest total of magnitudes on a tile
    count_bits: int  # enough to count the totals that were measured
    strides: tuple[Integer, ...]


class CaptureGradients:
    """Declares a program's next outputs, one for each slot. `measured_tiles` is at least the calls with `MEASURE`."""

    def __init__(self, program: Program, problem: Problem, slots: tuple[int, ...], measured_tiles: int) -> None:
        self._program = program
        self._conversions: list[tuple[GradientSums, Pointer, int]] = []
        count_bits = (
            measured_tiles * sum(read.count for read in looped_slopes(problem.variant.score, slots))
        ).bit_length()
        targets = []
        for slot in slots:
            shape = problem.captures[slot].shape
            size, strides = math.prod(shape), strides_of(Spec.contiguous(shape, "float32")) or (Integer(0, 32),)
            gradient = program.output(shape, "float32")
            if problem.deterministic:
                sums, peak = program.scratch(size, "int64", zeroed=True), program.scratch(1, "int32", zeroed=True)
                targets.append(GradientSums(sums, peak, count_bits, strides))
                self._conversions.append((targets[-1], gradient, size))
            elif problem.dtype == "float32" and size < math.prod(problem.q.shape):
                # Each entry of a small array gets so many shares that their rounding would show.
                targets.append(
                    GradientSums(program.scratch(size, "float64", zeroed=True), gradient, count_bits, strides)
                )
                self._conversions.append((targets[-1], gradient, size))
            else:
                program.clear(gradient, 4 * size)
                targets.append(GradientSums(gradient, gradient, count_bits, strides))
        self.targets: tuple[GradientSums | int, ...] = tuple(targets) or (0,)  # Triton takes no empty tuple

    def finish(self) -> None:
        """Call this after the kernels that scatter."""
        for target, gradient, size in self._conversions:
            arguments = target.sums, target.peak, target.count_bits, gradient, Integer(size), _BLOCK
            self._program.call(_to_float, (-(-size // _BLOCK),), *arguments)


@jit
def _to_float(sums, peak, count_bits, gradient, size, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(sums + at, at < size).to(tl.float32)
    if sums.dtype.element_ty == tl.int64:
        largest = tl.load(peak)
        values *= tl.where(largest < 0x7F800000, power_of_two(-fixed_point_shift(largest, count_bits)), float("nan"))
    tl.store(gradient + at, values, at < size)
