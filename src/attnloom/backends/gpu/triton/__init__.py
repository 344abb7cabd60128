"""The `triton` back end: plain Triton kernels for any shape, on NVIDIA and AMD GPUs and in Triton's interpreter."""

from __future__ import annotations

from attnloom.backends.gpu.chips import chip_of, unavailable
from attnloom.backends.protocol import Kernels
from attnloom.problem import Problem

__all__ = ["prepare", "refusal"]


def refusal(problem: Problem) -> str | None:
    if problem.dtype == "float64":
        return "it needs float16, bfloat16 or float32"
    return unavailable(problem.device)


def prepare(problem: Problem) -> Kernels:
    from attnloom.backends.gpu.triton.attention import Attention  # imports Triton, which a refusal must not need

    return Attention(problem, chip_of(problem.device))
