"""Chooses tiles. A kernel's shared memory is known only once it is compiled, so the choices come as a ladder."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from attnloom.backends.gpu.arguments import itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.triton.blocks import has_aligned_rows, widths
from attnloom.backends.gpu.variant import variant_code
from attnloom.call.problem import Problem, Spec

_SMALLEST = 16
_WGMMA_ROWS = 64  # shorter tiles use the older matrix instruction


class Pass(enum.Enum):
    FORWARD = enum.auto()
    QUERIES = enum.auto()
    KEYS = enum.auto()
    TANGENT = enum.auto()
    STATISTICS = enum.auto()


class Tiling(NamedTuple):
    resident: int  # tokens that a program keeps
    streamed: int  # tokens that it takes in at each step
    warps: int
    stages: int
    planes: int = 1  # of each operand; see `planes`

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True, slots=True)
class Config:
    """What a kernel knows at compile time, beside the variant."""

    tile_q: int
    tile_kv: int
    dim: int
    v_dim: int
    precision: str  # of float32 products
    folds_max: bool  # whether subtracting the maximum may share the exponential's multiply-add
    planes: int = 1
    has_sinks: bool = False
    is_invariant: bool = False
    scatters: bool = False  # whether this kernel visits the gradients of captures, and whether only to measure them
    measures: bool = False


# By the wider of the two dims. Registers set these: a program holds its float32 sums, and two tiles of scores.
_HALF = {
    Pass.FORWARD: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(128, 32, 8, 2)},
    Pass.QUERIES: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 64, 8, 3), 256: Tiling(64, 32, 4, 2)},
    Pass.KEYS: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(32, 32, 8, 2)},
    Pass.TANGENT: {64: Tiling(64, 64, 4, 3), 128: Tiling(128, 32, 8, 4), 256: Tiling(64, 32, 4, 2)},
    Pass.STATISTICS: {128: Tiling(64, 64, 4, 3), 256: Tiling(64, 32, 4, 2)},
}
_HALF_WIDE = Tiling(16, 16, 8, 1)
_PLANES = {
    Pass.FORWARD: {64: Tiling(128, 64, 8, 2, 3), 128: Tiling(128, 32, 8, 2, 3), 256: Tiling(32, 16, 4, 2, 3)},
    Pass.QUERIES: {64: Tiling(128, 64, 8, 2, 3), 128: Tiling(64, 32, 4, 2, 3), 256: Tiling(32, 16, 4, 2, 3)},
    Pass.KEYS: {64: Tiling(128, 32, 8, 2, 3), 128: Tiling(64, 32, 4, 2, 3), 256: Tiling(32, 16, 8, 2, 3)},
    Pass.TANGENT: {64: Tiling(64, 32, 4, 2, 3), 128: Tiling(64, 16, 4, 2, 3)},
    Pass.STATISTICS: {128: Tiling(64, 64, 4, 2, 3), 256: Tiling(32, 16, 4, 2, 3)},
}
_PLANES_WIDE = Tiling(16, 16, 8, 1, 3)
# Exact float32 products use no matrix unit, and their code grows with the tile.
_SINGLE, _SINGLE_WIDE = Tiling(32, 32, 4, 2), Tiling(16, 16, 8, 1)


def configure(problem: Problem, chip: Chip, tile_q: int, tile_kv: int, planes: int = 1, **switches: bool) -> Config:
    is_single = problem.dtype == "float32"
    precision = "tf32" if is_single and problem.allow_tf32 and chip.is_nvidia() else "ieee"
    folds_max = variant_code(problem, chip).is_bounded and not is_single
    return Config(tile_q, tile_kv, problem.dim, problem.v_dim, precision, folds_max, planes, **switches)


def power_of_two_from(number: int) -> int:
    return 1 << (number - 1).bit_length()


def padded(dim: int) -> int:
    return sum(widths(dim))


def ladder(kind: Pass, problem: Problem, chip: Chip, streamed: Sequence[Spec]) -> tuple[Tiling, ...]:
    """Tilings that may fit the chip, best first. `streamed` are the arrays that the kernel's loop reads."""
    widest = max(padded(problem.dim), padded(problem.v_dim))
    if chip.kind == "interpreter":
        return (Tiling(64, 64, 4, 1),)
    if _has_planes(problem, chip):
        best = next((tiling for limit, tiling in _PLANES[kind].items() if widest <= limit), _PLANES_WIDE)
    elif problem.dtype == "float32":
        best = _SINGLE if widest <= 128 else _SINGLE_WIDE
    else:
        best = next((tiling for limit, tiling in _HALF[kind].items() if widest <= limit), _HALF_WIDE)
    resident = (problem.q,) if kind in (Pass.FORWARD, Pass.STATISTICS) else (problem.q, problem.out)
    steps = _descent(best, chip, resident, streamed)
    # Forward mode holds the most arrays, so its planes may not fit where those of the other passes do.
    return (*steps, _SINGLE_WIDE) if kind is Pass.TANGENT and best.planes > 1 else steps


def _has_planes(problem: Problem, chip: Chip) -> bool:
    """The backward pass's smallest tiles must fit, with a tenth to spare. Both passes choose alike, to round alike."""
    least = 2 * _SMALLEST * (padded(problem.dim) + padded(problem.v_dim)) * 3 * itemsize("bfloat16")
    is_exact = problem.dtype == "float32" and not problem.allow_tf32
    return is_exact and chip.is_nvidia() and 1.1 * least <= chip.shared_memory


def decoding_ladder(problem: Problem, chip: Chip, rows: int) -> tuple[Tiling, ...]:
    """`rows` is how many a request is likely to have."""
    widest, streamed = max(padded(problem.dim), padded(problem.v_dim)), (problem.k, problem.v)
    tallest = 64 if widest <= 256 and problem.dtype != "float32" else _SMALLEST
    resident = min(max(power_of_two_from(rows), _SMALLEST), tallest)
    if chip.kind == "interpreter":
        return (Tiling(resident, 128, 4, 1),)
    if problem.dtype == "float32":
        best = (_SINGLE if widest <= 128 else _SINGLE_WIDE)._replace(resident=resident)
    else:
        # Measured on an H200 at dim 128: a step should take in 32 KiB, whatever the pages' dtype.
        is_narrow = resident == _SMALLEST and all(itemsize(spec.dtype) == 1 for spec in streamed)
        best = Tiling(resident, (64 if widest <= 128 else 32) * (1 + is_narrow), 4 if widest <= 256 else 8, 3)
    if problem.invariant:  # then the keys in a tile follow from the dims and the dtype alone
        keys = 64 if widest <= 128 and problem.dtype != "float32" else 32 if widest <= 128 else _SMALLEST
        steps = _descent(best._replace(streamed=keys), chip, (problem.q,), streamed)
        return tuple(dict.fromkeys(step._replace(streamed=keys) for step in steps))
    return _descent(best, chip, (problem.q,), streamed)


def key_ladder(problem: Problem, chip: Chip, dout: Spec, block: int) -> tuple[Tiling, ...]:
    """For the gradients of a listed block of keys."""
    widest = max(padded(problem.dim), padded(problem.v_dim))
    best = _SINGLE_WIDE if problem.dtype == "float32" or widest > 256 else Tiling(64 if widest <= 128 else 32, 32, 4, 3)
    best = best._replace(resident=min(best.resident, max(_SMALLEST, power_of_two_from(block))))
    return _descent(best, chip, (problem.k, problem.v), (problem.q, dout))


def _descent(best: Tiling, chip: Chip, resident: Sequence[Spec], streamed: Sequence[Spec]) -> tuple[Tiling, ...]:
    """`best` and ever smaller tilings, but for those that surely do not fit."""
    if chip.kind == "hip":
        best = best._replace(warps=min(best.warps, 256 // chip.warp_size), stages=1)
    # Operands that pass through registers take turns in one buffer, which `confuses_assembler` if wgmma reads them.
    if (
        chip.is_nvidia(90)
        and best.planes == 1
        and not all(has_aligned_rows(spec) and itemsize(spec.dtype) == 2 for spec in streamed)
    ):
        best = best._replace(resident=32, warps=4) if best.resident >= _WGMMA_ROWS else best
    resident_bytes, streamed_bytes = (
        sum(padded(spec.shape[3]) * (itemsize(spec.dtype) if best.planes == 1 else 2 * best.planes) for spec in specs)
        for specs in (resident, streamed)
    )

    def may_fit(tiling: Tiling) -> bool:
        buffers = max(tiling.stages - 1, 1)
        return tiling.resident * resident_bytes + buffers * tiling.streamed * streamed_bytes <= chip.shared_memory

    steps = list(_shrinking(best))
    return tuple(filter(may_fit, steps)) or (steps[-1],)


def _shrinking(tiling: Tiling) -> Iterator[Tiling]:
    while True:
        yield tiling
        if tiling.stages > 2:
            tiling = tiling._replace(stages=2)
        elif tiling.streamed > 32:
            tiling = tiling._replace(streamed=tiling.streamed // 2)
        elif tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        elif tiling.resident > _SMALLEST:
            tiling = tiling._replace(resident=tiling.resident // 2, warps=4)
        elif tiling.streamed > _SMALLEST:
            tiling = tiling._replace(streamed=_SMALLEST)
        else:
            return
