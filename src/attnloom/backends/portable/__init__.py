"""Attention in the framework's own array operations, a tile at a time: any device, any dtype, linear memory."""

from attnloom.backends.portable.blockwise import Blockwise
from attnloom.backends.protocol import Kernels
from attnloom.call.problem import Problem

__all__ = ["prepare", "refusal"]


def refusal(problem: Problem) -> str | None:
    return None


def prepare(problem: Problem) -> Kernels:
    return Blockwise(problem)
