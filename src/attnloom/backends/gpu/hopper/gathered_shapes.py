"""Which problems the Hopper kernels that gather keys take."""

from __future__ import annotations

from attnloom.backends.gpu.hopper.tiles import is_addressable
from attnloom.backends.gpu.triton import gathered
from attnloom.call.problem import Problem, Scale


def is_latent(problem: Problem) -> bool:
    """Whether all the heads share 16-bit keys, and any lists, and the values are the keys' first 512 columns."""
    chosen, paging = gathered(problem), problem.paging
    return (
        problem.v_is_k
        and (problem.dim, problem.v_dim, problem.kv_heads) in ((512, 512, 1), (576, 512, 1))
        and problem.dtype == problem.k.dtype
        and problem.dtype in ("float16", "bfloat16")
        and is_addressable(problem.q)
        and is_addressable(problem.k)
        and (chosen is None or chosen.heads == problem.heads)
        and (paging is None or paging.k_scale == paging.v_scale == Scale())
        and not problem.invariant
    )
