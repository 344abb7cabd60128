"""8-bit pages land in shared memory as they are, and one more warpgroup scales them into tiles of 16 bits.

Scales that are plain numbers are left to the softmax's scale and to the output's.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper.rings import (
    Ring,
    barriers,
    publish,
    reinterpret,
    release,
    slot,
    wait_empty,
    wait_full,
)
from attnloom.backends.gpu.hopper.strips import page_of
from attnloom.backends.gpu.hopper.work import STOP, take_item

_EIGHTS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))  # eight threads write a row of 128 bytes


class Scales(NamedTuple):
    factor: Any
    address: Any  # 0 if the factor is all
    page_stride: Any
    slot_stride: Any
    head_stride: Any


class Staged(NamedTuple):
    """One tile, in pieces of columns, and its tokens' scales."""

    ring: Ring
    scales: Any


@gluon.jit
def stage(DTYPE: gl.constexpr, KEYS: gl.constexpr, WIDTH: gl.constexpr):
    CHUNK: gl.constexpr = min(WIDTH & -WIDTH, 128)
    chunks = gl.allocate_shared_memory(DTYPE, [WIDTH // CHUNK, KEYS, CHUNK], gl.NVMMASharedLayout(CHUNK, 8))
    scales = gl.allocate_shared_memory(gl.float32, [KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Staged(Ring(chunks, barriers(1, 1), barriers(1, 1)), scales)


@gluon.jit
def tile_scales(scales, tokens, span, kv_head, first_key, C: gl.constexpr):
    place = first_key + gl.arange(0, C.tiles.keys, gl.BlockedLayout([1], [32], [1], [0]))
    found = gl.where(place < span.length, scales.factor, 0.0)
    if scales.address.dtype.is_ptr():
        page, at = page_of(tokens, span, place, C.page_size)
        offsets = kv_head * scales.head_stride + page * scales.page_stride + at * scales.slot_stride
        found *= gl.load(scales.address + offsets, place < span.length, 0.0).to(gl.float32)
    return found


@gluon.jit
def dequantise(channels, C: gl.constexpr):
    item, step = 0, 0
    steps = take_item(channels.items, item)[3]
    while steps != STOP:
        for each in range(step, step + steps):
            _convert(channels.staged[0], channels.k, each, C)
            _convert(channels.staged[1], channels.v, each, C)
        item, step = item + 1, step + steps
        steps = take_item(channels.items, item)[3]


@gluon.jit
def _convert(staged, ring, step, C: gl.constexpr):
    source = staged.ring.buffers
    COLUMNS: gl.constexpr = min(source.shape[2], 64)
    CHUNKS: gl.constexpr = source.shape[0] * source.shape[2] // COLUMNS
    SHAPE: gl.constexpr = [CHUNKS * ring.full.shape[0], source.shape[1], COLUMNS]
    chunks = reinterpret(ring.buffers, ring.buffers.dtype, SHAPE, ring.buffers.layout)
    wait_full(staged.ring, step)
    scales = staged.scales.load(gl.SliceLayout(1, _EIGHTS))[:, None] if C.has_scales else 1.0
    wait_empty(ring, step)
    for chunk in gl.static_range(CHUNKS):
        stored = _columns(source, chunk * COLUMNS, COLUMNS).load(_EIGHTS)
        if chunk == CHUNKS - 1:
            release(staged.ring, step)
        chunks.index(slot(ring, step) * CHUNKS + chunk).store((_as_float(stored) * scales).to(chunks.dtype))
    publish(ring, step)


@gluon.jit
def _columns(pieces, FIRST: gl.constexpr, COUNT: gl.constexpr):
    return pieces.index(FIRST // pieces.shape[2]).slice(FIRST % pieces.shape[2], COUNT, dim=1)


@gluon.jit
def _as_float(stored):
    """Float8 comes as unsigned bytes."""
    if stored.dtype == gl.uint8:
        found = stored.to(gl.float8e4nv, bitcast=True).to(gl.float16).to(gl.float32)
    else:  # a byte in the mantissa of 2**23, as the conversion instruction is four times as slow
        code: gl.constexpr = """{ .reg .b32 t; xor.b32 t, $4, 0x80808080;
            prmt.b32 $0, t, 0x4B000000, 0x7650; prmt.b32 $1, t, 0x4B000000, 0x7651;
            prmt.b32 $2, t, 0x4B000000, 0x7652; prmt.b32 $3, t, 0x4B000000, 0x7653; }"""
        bits = gl.inline_asm_elementwise(code, "=r,=r,=r,=r,r", [stored], gl.int32, True, 4)
        found = bits.to(gl.float32, bitcast=True) - (2.0**23 + 128)
    return found
