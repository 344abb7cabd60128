"""Which problems the Hopper kernels that gather keys take."""

from __future__ import annotations

from attnloom.backends.gpu.hopper.tiles import is_addressable
from attnloom.call.problem import Problem, Scale


def _is_plain(problem: Problem) -> bool:
    """Whether the keys and values are 16-bit numbers with no scales, in aligned rows."""
    paging, specs = problem.paging, (problem.q, problem.k, problem.v)
    return (
        problem.dtype in ("float16", "bfloat16")
        and all(spec.dtype == problem.dtype and is_addressable(spec) and spec.shape[3] % 8 == 0 for spec in specs)
        and (paging is None or paging.k_scale == paging.v_scale == Scale())
    )


def is_latent(problem: Problem) -> bool:
    return problem.v_is_k and problem.v_dim == 512 and _is_plain(problem)


def is_narrow(problem: Problem) -> bool:
    return max(problem.dim, problem.v_dim) <= 128 and _is_plain(problem)
