"""Which problems the kernels take, and what the tiles of both passes have in common."""

from __future__ import annotations

from attnloom.backends.gpu.arguments import ALIGNMENT, itemsize
from attnloom.call.problem import Problem, Scale, Spec

PART = 64  # the rows of a wgmma, and so those that one warpgroup owns
MAX_V_DIM = 512  # two accumulators of 128 registers


def padded(dim: int) -> int:
    """The width in shared memory, where the columns past the dim read as 0."""
    return max(64, 1 << (dim - 1).bit_length())


def is_addressable(spec: Spec) -> bool:
    """Whether the tensor memory accelerator, whose unit is 16 bytes, can read an array."""
    steps = (stride for size, stride in zip(spec.shape[:3], spec.strides, strict=False) if size > 1)
    unit = ALIGNMENT // itemsize(spec.dtype)
    return spec.aligned and all(0 <= stride < 2**39 and stride % unit == 0 for stride in (*steps, spec.shape[3]))


def has_strips(problem: Problem, step: int = 1) -> bool:
    """Whether an index of 32 bits reaches every strip of a batch entry or a page; see `strips`."""
    return all(
        spec.shape[1] * spec.strides[1] + (spec.shape[2] + 2 * PART * step) * spec.strides[2] < 2**33
        for spec in (problem.q, problem.k, problem.v, problem.out)
    )


def unsupported(problem: Problem) -> str | None:
    """Why the kernels cannot take a problem, even on the right GPU; None if they can."""
    return unsupported_kind(problem) or unsupported_arrays(problem)


def unsupported_kind(problem: Problem) -> str | None:
    """By the dtypes and the dims alone."""
    if problem.dtype not in ("float16", "bfloat16"):
        return "it needs float16 or bfloat16"
    if problem.dim % 8 or problem.v_dim % 8 or problem.v_dim > MAX_V_DIM:
        return f"it needs head dims that are multiples of 8, and that of v at most {MAX_V_DIM}"
    if problem.k.dtype != problem.v.dtype:
        return "it needs pages of keys and of values with one dtype"
    widest = 128 if problem.invariant else 256  # beyond 128, a tile of 8-bit keys is shorter than others
    if problem.k.dtype != problem.dtype and (
        max(problem.dim, problem.v_dim) > widest or (problem.dim | problem.v_dim) % 16
    ):
        return f"it needs head dims that are multiples of 16, up to {widest}, with 8-bit pages"
    return None


def unsupported_arrays(problem: Problem) -> str | None:
    paging = problem.paging
    if not all(map(is_addressable, (problem.q, problem.k, problem.v))):
        return "it needs q, k and v with addresses, rows and strides that are multiples of 16 bytes, and none negative"
    if paging and problem.k.dtype == problem.dtype and not paging.k_scale == paging.v_scale == Scale():
        return "it takes scales only with 8-bit pages"
    tokens = problem.q.shape[2] if problem.paging else problem.batch * (max(problem.q_len, problem.kv_len) + 2 * PART)
    if problem.heads * tokens >= 2**29:
        return "it needs fewer than 2**29 tokens over all batch entries and heads"
    if (problem.paging or problem.invariant) and not has_strips(problem):
        return "it needs each batch entry or page, with all its heads, to span fewer than 2**33 elements"
    return None
