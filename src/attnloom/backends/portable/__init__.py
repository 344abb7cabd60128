"""Attention in the framework's own array operations, a tile at a time: any device, any dtype, linear memory."""

from attnloom.backends.portable.blockwise import Blockwise
from attnloom.backends.portable.gathered import Gathered
from attnloom.backends.portable.paged import PagedBlockwise
from attnloom.backends.protocol import Kernels
from attnloom.call.problem import Problem
from attnloom.schedule.selection import selection

__all__ = ["prepare", "refusal"]


def refusal(problem: Problem) -> str | None:
    return "it cannot promise invariant=True" if problem.invariant else None


def prepare(problem: Problem) -> Kernels:
    if problem.paging is not None:
        return PagedBlockwise(problem)
    return Gathered(problem, lists, Blockwise) if (lists := selection(problem)) else Blockwise(problem)
