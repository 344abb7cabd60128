"""Tiles of tokens by dim. Triton's tensors are powers of two wide, so a tile is a tuple of one or two pieces.

A dim of 576 is 512 + 64, and 96 is 64 + 32. What a piece holds beyond the dim reads as zero.
"""

import dataclasses
from typing import NamedTuple

import triton
import triton.language as tl

from attnloom.backends.gpu.arguments import ALIGNMENT, Integer, Pointer, itemsize
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem, Spec

_NARROWEST = 16  # that `tl.dot` takes
_MOST_TOKENS = 256  # in a tile


class View(NamedTuple):
    """An array of `[batch, head, token, ...]` as a kernel takes it."""

    address: Pointer
    batch_stride: Integer
    head_stride: Integer
    token_stride: Integer


def has_aligned_rows(spec: Spec) -> bool:
    """Rows are either all aligned or not known to be, so that no length changes the compiled code."""
    steps = (*_strides(spec), *spec.shape[3:])
    return spec.aligned and len(spec.shape) == 4 and all(n * itemsize(spec.dtype) % ALIGNMENT == 0 for n in steps)


def view(pointer: Pointer, spec: Spec, reach: int = _MOST_TOKENS) -> View:
    """The token stride is wide enough to be multiplied by any 32-bit number up to `reach`."""
    is_aligned, (batch, head, token) = has_aligned_rows(spec), _strides(spec)
    multiple = ALIGNMENT // itemsize(spec.dtype) if is_aligned else 1
    return View(
        dataclasses.replace(pointer, aligned=is_aligned),
        Integer(batch, 64, multiple),
        Integer(head, 64, multiple),
        Integer(token, 32 if abs(token) * reach < 2**30 else 64, multiple),
    )


def _strides(spec: Spec) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(spec.shape[:3], spec.strides, strict=False)]


def input_view(program: Program, spec: Spec) -> View:
    return view(program.input(spec.dtype), spec)


def output_view(program: Program, problem: Problem, spec: Spec) -> View:
    return view(program.output(problem.layout.swap(spec.shape), spec.dtype), spec)


def result_views(program: Program, problem: Problem) -> tuple[View, ...]:
    return tuple(output_view(program, problem, spec) for spec in (problem.out, problem.lse, problem.lse))


@triton.constexpr_function
def widths(dim):
    whole = max(_NARROWEST, 1 << (dim - 1).bit_length())
    second = max(_NARROWEST, 1 << (dim - whole // 2 - 1).bit_length())
    return (whole // 2, second) if second < whole // 2 else (whole,)


@triton.constexpr_function
def pieces(dim):
    return len(widths(dim))


@triton.constexpr_function
def width(dim, piece):
    return widths(dim)[piece]


@jit
def token_addresses(array, b, h, first, COUNT: tl.constexpr):
    """Where `COUNT` tokens start. Only the step to the first needs 64 bits."""
    offset = b * array.batch_stride + h * array.head_stride + tl.cast(first, tl.int64) * array.token_stride
    return array.address + offset + tl.arange(0, COUNT) * array.token_stride


@jit
def piece_at(starts, is_valid, DIM: tl.constexpr, PIECE: tl.constexpr):
    first: tl.constexpr = PIECE * width(DIM, 0)
    columns = first + tl.arange(0, width(DIM, PIECE))[None, :]
    mask = is_valid[:, None]
    if first + width(DIM, PIECE) > DIM:
        mask = mask & (columns < DIM)
    return starts[:, None] + columns, mask


@jit
def load(starts, is_valid, DIM: tl.constexpr):
    tile = ()
    for piece in tl.static_range(pieces(DIM)):
        addresses, mask = piece_at(starts, is_valid, DIM, piece)
        tile += (tl.load(addresses, mask, 0.0),)
    return tile


@jit
def store(starts, is_valid, tile, factor, DIM: tl.constexpr):
    """Store `tile * factor`."""
    for piece in tl.static_range(pieces(DIM)):
        addresses, mask = piece_at(starts, is_valid, DIM, piece)
        tl.store(addresses, (tile[piece] * factor).to(starts.dtype.element_ty), mask)


@jit
def zeros(COUNT: tl.constexpr, DIM: tl.constexpr):
    tile = ()
    for piece in tl.static_range(pieces(DIM)):
        tile += (tl.zeros([COUNT, width(DIM, piece)], tl.float32),)
    return tile


@jit
def scaled(tile, factor):
    result = ()
    for piece in tl.static_range(len(tile)):
        result += (tile[piece] * factor,)
    return result


@jit
def inner_products(a, b, CONFIG: tl.constexpr):
    """`a @ b.T`, in float32."""
    total = tl.zeros([a[0].shape[0], b[0].shape[0]], tl.float32)
    for piece in tl.static_range(len(a)):
        total = tl.dot(a[piece], tl.trans(b[piece]), total, input_precision=CONFIG.precision)
    return total


@jit
def add_weighted(total, weights, tile, CONFIG: tl.constexpr):
    """`total + weights @ tile`, with the weights rounded to the tile's dtype."""
    weights = weights.to(tile[0].dtype)
    result = ()
    for piece in tl.static_range(len(total)):
        result += (tl.dot(weights, tile[piece], total[piece], input_precision=CONFIG.precision),)
    return result
