"""The operands of a training kernel's products. A tile of them is a tuple of planes, each a tile of `blocks`.

Most have one plane. But float32 reaches the tensor cores as three of bfloat16, whose sum it is exactly, and of the nine
products of two such tiles the six largest give float32's accuracy. A first kernel writes each array's planes, so that
the main ones stream them as they do any 16-bit array.
"""

import triton
import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.triton import blocks
from attnloom.backends.gpu.triton.blocks import View, token_addresses, view
from attnloom.call.problem import Spec

_TOKENS = 32  # that a program splits


@triton.constexpr_function
def _plane_width(dim):
    return -(-dim // 8) * 8


def operand(program: Program, array: View, spec: Spec, planes: int) -> View:
    """The array itself, or else its planes side by side in each token's row, which the program's next step writes."""
    if planes == 1:
        return array
    _, heads, length, dim = spec.shape
    batch = spec.shape[0] if spec.strides[0] else 1
    own = Spec.contiguous((batch, heads, length, planes * _plane_width(dim)), "bfloat16")
    target = view(program.scratch(batch * own.strides[0], own.dtype), own)
    program.call(_write_planes, (batch * heads * -(-length // _TOKENS),), array, target, heads, length, dim, _TOKENS)
    return target


@jit
def _write_planes(source, target, heads, length, DIM: tl.constexpr, TOKENS: tl.constexpr):
    tiles = tl.cdiv(length, TOKENS)
    outer, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TOKENS
    is_token = first + tl.arange(0, TOKENS) < length
    tile = blocks.load(token_addresses(source, outer // heads, outer % heads, first, TOKENS), is_token, DIM)
    starts, planes = token_addresses(target, outer // heads, outer % heads, first, TOKENS), ((), (), ())
    for piece in tl.static_range(len(tile)):
        high, middle, low = _split(tile[piece])
        planes = planes[0] + (high,), planes[1] + (middle,), planes[2] + (low,)
    for plane in tl.static_range(3):
        blocks.store(starts + plane * _plane_width(DIM), is_token, planes[plane], 1.0, DIM)


@jit
def _split(x):
    """The first is cut and not rounded, which could make the largest floats infinite."""
    high = (x.to(tl.int32, bitcast=True) & -0x10000).to(tl.float32, bitcast=True)
    middle = (x - high).to(tl.bfloat16)
    return high.to(tl.bfloat16), middle, (x - high - middle.to(tl.float32)).to(tl.bfloat16)


@jit
def load(array, b, h, first, is_valid, DIM: tl.constexpr, CONFIG: tl.constexpr):
    starts, tile = token_addresses(array, b, h, first, is_valid.shape[0]), ()
    for plane in tl.static_range(tl.constexpr(CONFIG.planes)):
        tile += (blocks.load(starts + plane * _plane_width(DIM), is_valid, DIM),)
    return tile


@triton.constexpr_function
def _plane(term, side):
    """The products go from the smallest to the largest, since the tensor cores cut each sum off without rounding."""
    return ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))[term][side]


@jit
def inner_products(a, b, CONFIG: tl.constexpr, IS_TRANSPOSED: tl.constexpr = False):
    """`a @ b.T`. A transposed tile takes its terms in the same order, and so has the same bits."""
    if len(a) == 1:
        total = blocks.inner_products(a[0], b[0], CONFIG)
    else:
        total = tl.zeros([a[0][0].shape[0], b[0][0].shape[0]], tl.float32)
        for term in tl.static_range(6):
            left, right = a[_plane(term, IS_TRANSPOSED)], b[_plane(term, not IS_TRANSPOSED)]
            for piece in tl.static_range(len(left)):
                total = tl.dot(left[piece], tl.trans(right[piece]), total)
    return total


@jit
def add_weighted(total, weights, tile, CONFIG: tl.constexpr):
    """`total + weights @ tile`. A step's terms are summed apart, or what is cut off would grow with the length."""
    if len(tile) == 1:
        result = blocks.add_weighted(total, weights, tile[0], CONFIG)
    else:
        result, planes = (), _split(weights)
        for piece in tl.static_range(len(total)):
            step = tl.zeros_like(total[piece])
            for term in tl.static_range(6):
                step = tl.dot(planes[_plane(term, 0)], tile[_plane(term, 1)][piece], step)
            result += (total[piece] + step,)
    return result
