"""Which problems the kernels take, and what the tiles of both passes have in common."""

from __future__ import annotations

from attnloom.call.problem import Problem, Spec

PART = 64  # the rows of a wgmma, and so those that one warpgroup owns
MAX_DIM = 256
_VECTOR = 8  # the elements in 16 bytes, which is the tensor memory accelerator's unit


def padded(dim: int) -> int:
    """The width in shared memory, where the columns past the dim read as 0."""
    return max(64, 1 << (dim - 1).bit_length())


def depth(dim: int) -> int:
    """The columns that products take of that width: its last quarter is left out if it is all padding."""
    width = padded(dim)
    return width * 3 // 4 if 64 < dim <= width * 3 // 4 else width


def is_addressable(spec: Spec) -> bool:
    """Whether the tensor memory accelerator can read an array of 16-bit numbers."""
    steps = (stride for size, stride in zip(spec.shape[:3], spec.strides, strict=False) if size > 1)
    return spec.aligned and all(0 <= stride < 2**39 and stride % _VECTOR == 0 for stride in steps)


def unsupported(problem: Problem) -> str | None:
    """Why the kernels cannot take a problem, even on the right GPU; None if they can."""
    if problem.paging is not None:
        return "it does not read paged caches"
    if problem.invariant:
        return "it cannot promise invariant=True"
    if problem.dtype not in ("float16", "bfloat16"):
        return "it needs float16 or bfloat16"
    if any(dim > MAX_DIM or dim % _VECTOR for dim in (problem.dim, problem.v_dim)):
        return f"it needs head dims that are multiples of {_VECTOR}, up to {MAX_DIM}"
    if not all(map(is_addressable, (problem.q, problem.k, problem.v))):
        return "it needs q, k and v with addresses and strides that are multiples of 16 bytes, and none negative"
    rows = problem.batch * problem.heads * (max(problem.q_len, problem.kv_len) + 2 * PART)
    if rows >= 2**29:
        return "it needs fewer than 2**29 tokens over all batch entries and heads"
    return None
