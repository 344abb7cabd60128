"""Reads keys and values from pages, which may hold 8-bit numbers and have scales.

Products with 8-bit pages are taken in float16, which holds every such number exactly. Converting to bfloat16 takes
three times the instructions, and would leave the kernel short of memory speed.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.operations import jit, power_of_two
from attnloom.backends.gpu.triton import blocks

# Two of a register's four bytes as float16, in two instructions where the compiler finds five.
_EVEN_E4M3, _ODD_E4M3 = (
    tl.constexpr(
        f"{{ .reg .b32 t; .reg .b16 a, b; prmt.b32 t, $1, 0, {pick}; mov.b32 {{a, b}}, t; cvt.rn.f16x2.e4m3x2 $0, a; }}"
    )
    for pick in ("0x20", "0x31")
)


class Table(NamedTuple):
    address: Pointer | int  # 0 if request r owns page r
    request_stride: Integer
    page_stride: Integer
    pages: int  # in the pool


class Scales(NamedTuple):
    """At most one of the two addresses is not 0."""

    factor: float
    by_head: Pointer | int
    by_token: Pointer | int
    page_stride: Integer
    slot_stride: Integer
    head_stride: Integer


@jit
def locate(table, request, kv_idx, is_key, CONFIG: tl.constexpr):
    """Each key's page and slot. Whatever the table holds, the page is in the pool."""
    if table.address.dtype.is_ptr():
        index = kv_idx.to(tl.uint32)
        column, slot = (index // CONFIG.page_size).to(tl.int32), (index % CONFIG.page_size).to(tl.int32)
        page = tl.load(table.address + request * table.request_stride + column * table.page_stride, is_key, 0)
        page = tl.minimum(tl.maximum(page, 0), table.pages - 1).to(tl.int32)
    else:
        page, slot = request, kv_idx.to(tl.int64)
    return page, slot


@jit
def addresses(pool, kv_head, page, slot):
    return pool.address + kv_head * pool.head_stride + (page * pool.batch_stride + slot * pool.token_stride)


@jit
def read(pool, kv_head, page, slot, is_key, q, DIM: tl.constexpr, IN_PAIRS: tl.constexpr, CONFIG: tl.constexpr):
    """A tile as it is stored, short of its scales, in the dtype of its products.

    `IN_PAIRS` gives 8-bit features as two pieces, the even and the odd. Shared memory is transposed 16 bits at a time,
    and would otherwise be read byte by byte.
    """
    starts = addresses(pool, kv_head, page, slot)
    if IN_PAIRS:
        pairs = blocks.load(tl.multiple_of(starts.to(tl.pointer_type(tl.int16)), 16), is_key, DIM // 2)[0]
        if CONFIG.converts_float8 and starts.dtype.element_ty == tl.uint8:
            stored = (
                tl.inline_asm_elementwise(_EVEN_E4M3, "=r,r", [pairs], tl.float16, True, 2),
                tl.inline_asm_elementwise(_ODD_E4M3, "=r,r", [pairs], tl.float16, True, 2),
            )
        else:
            stored = pairs.to(starts.dtype.element_ty), (pairs >> 8).to(starts.dtype.element_ty)
    else:
        stored = blocks.load(starts, is_key, DIM)
    tile = ()
    for piece in tl.static_range(len(stored)):
        x = stored[piece]
        if x.dtype == tl.uint8:
            x = _from_e4m3(x, CONFIG)
        if q.address.dtype.element_ty == tl.float32:
            x = x.to(tl.float32)
        elif x.dtype == tl.int8:
            x = x.to(tl.float16)
        tile += (x,)
    return tile


@jit
def _from_e4m3(bits, CONFIG: tl.constexpr):
    if CONFIG.converts_float8:
        number = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = bits.to(tl.uint16)
        magnitude = tl.where((wide & 0x7F) == 0x7F, 0x7E00, (wide & 0x7F) << 7)
        number = (magnitude | ((wide & 0x80) << 8)).to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return number


@jit
def match_keys(queries, k):
    """Queries in the dtype that `read` gives the keys, and what each row's products must be multiplied by."""
    unit = tl.full([queries[0].shape[0]], 1.0, tl.float32)
    if queries[0].dtype == tl.bfloat16 and k.address.dtype.element_ty != tl.bfloat16:
        # A power of two brings each row's largest entry to the top of float16's range.
        peak = tl.zeros_like(unit)
        for piece in tl.static_range(len(queries)):
            peak = tl.maximum(peak, tl.max(tl.abs(queries[piece].to(tl.float32)), 1))
        shift = tl.minimum(141 - (peak.to(tl.int32, bitcast=True) >> 23), 126)
        unit, narrow = power_of_two(-shift), ()
        for piece in tl.static_range(len(queries)):
            narrow += ((queries[piece].to(tl.float32) * power_of_two(shift)[:, None]).to(tl.float16),)
        queries = narrow
    return queries, unit


@jit
def head_scale(scales, kv_head):
    scale = scales.factor
    if scales.by_head.dtype.is_ptr():
        scale *= tl.load(scales.by_head + kv_head * scales.head_stride).to(tl.float32)
    return scale


@jit
def token_scales(scales, kv_head, page, slot, is_key):
    offsets = kv_head * scales.head_stride + page * scales.page_stride + slot * scales.slot_stride
    return tl.load(scales.by_token + offsets, is_key, 0.0).to(tl.float32)
