"""The `triton` back end: plain Triton kernels for any shape, on NVIDIA and AMD GPUs and in Triton's interpreter."""

from __future__ import annotations

from attnloom.backends.gpu.chips import chip_of, unavailable
from attnloom.backends.protocol import Kernels
from attnloom.call.problem import Problem
from attnloom.schedule.selection import Selection, selection

__all__ = ["gathered", "is_decoding", "is_gathering", "prepare", "refusal"]

_FEW_QUERIES = 16
_TILE = 64  # lists of blocks of this many queries and keys make a schedule of tiles, which is faster


def refusal(problem: Problem) -> str | None:
    if problem.dtype == "float64":
        return "it needs float16, bfloat16 or float32"
    if problem.invariant and problem.paging and any(problem.paging.v_scale.strides[:2]):
        return "it cannot promise invariant=True with a v_scale for each token"
    return unavailable(problem.device)


def is_decoding(problem: Problem) -> bool:
    """Whether memory sets the pace, so that the forward pass should split the keys and read them once for a group."""
    if problem.paging is not None:
        return True
    return not problem.for_backward and problem.q_len <= _FEW_QUERIES and problem.q_len < problem.kv_len


def gathered(problem: Problem) -> Selection | None:
    """The mask's lists, if the kernels should load the keys that they name."""
    found = selection(problem)
    if found is None or (not is_decoding(problem) and not problem.invariant and found.fills(_TILE, _TILE)):
        return None
    # A list that all queries share is given to each tile of them, so that no length shapes the code.
    return found if found.strides[2] or found.by_token else found._replace(q_block=_TILE)


def is_gathering(problem: Problem) -> bool:
    return is_decoding(problem) or gathered(problem) is not None


def prepare(problem: Problem) -> Kernels:
    # These import Triton, which a refusal must not need.
    from attnloom.backends.gpu.reordering import in_best_order
    from attnloom.backends.gpu.triton.attention import Attention
    from attnloom.backends.gpu.triton.gathering import Gathering

    if is_gathering(problem) or problem.invariant:
        return Gathering(problem, chip_of(problem.device))
    return in_best_order(problem, chip_of(problem.device), Attention)
