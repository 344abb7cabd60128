"""The `triton` back end: plain Triton kernels for any shape, on NVIDIA and AMD GPUs and in Triton's interpreter."""

from __future__ import annotations

from attnloom.backends.gpu.chips import chip_of, unavailable
from attnloom.backends.protocol import Kernels
from attnloom.call.problem import Problem

__all__ = ["is_decoding", "prepare", "refusal"]

_FEW_QUERIES = 16


def refusal(problem: Problem) -> str | None:
    if problem.dtype == "float64":
        return "it needs float16, bfloat16 or float32"
    if problem.invariant:
        return "it cannot promise invariant=True"
    return unavailable(problem.device)


def is_decoding(problem: Problem) -> bool:
    """Whether memory sets the pace, so that the forward pass should split the keys and read them once for a group."""
    if problem.paging is not None:
        return True
    return not problem.for_backward and problem.q_len <= _FEW_QUERIES and problem.q_len < problem.kv_len


def prepare(problem: Problem) -> Kernels:
    # These import Triton, which a refusal must not need.
    from attnloom.backends.gpu.reordering import in_best_order
    from attnloom.backends.gpu.triton.attention import Attention

    return in_best_order(problem, chip_of(problem.device), Attention)
