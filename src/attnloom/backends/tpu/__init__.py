"""Pallas kernels for TPUs. They have been interpreted and lowered, and never run on the hardware."""

from attnloom.backends.portable.gathered import Gathered
from attnloom.backends.protocol import Kernels
from attnloom.backends.tpu import tiling
from attnloom.backends.tpu.variant import tile_variant
from attnloom.call.problem import Problem
from attnloom.schedule.selection import selection, with_mask

__all__ = ["prepare", "refusal"]


def refusal(problem: Problem) -> str | None:
    if problem.paging is not None:
        return "it does not read paged caches"
    if problem.device.kind != "tpu":
        return "it needs JAX arrays on a TPU, or jax.experimental.pallas.tpu.force_tpu_interpret_mode()"
    if problem.invariant:
        return "it cannot promise invariant=True"
    if problem.dtype == "float64":
        return "it needs float32, bfloat16 or float16"
    if lists := selection(problem):
        problem = with_mask(problem, lists.beside)
    return tile_variant(problem.variant).obstacle() or tiling.obstacle(problem)


def prepare(problem: Problem) -> Kernels:
    from attnloom.backends.tpu.attention import TpuKernels

    # Mosaic has no gathers, so XLA's take the listed keys.
    return Gathered(problem, lists, TpuKernels) if (lists := selection(problem)) else TpuKernels(problem)
