"""Copies a tile row by row, for pages that are too small or too odd to be strips. It is the work of one warp."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from attnloom.backends.gpu.hopper.rings import reinterpret

_TOGETHER = gl.constexpr(16)  # rows, whose addresses fit the warp's registers
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Rows(NamedTuple):
    address: Any
    page_stride: Any
    head_stride: Any
    slot_stride: Any
    dim: Any


@gluon.jit
def offsets_buffer(ROWS: gl.constexpr):
    return gl.allocate_shared_memory(gl.int64, [ROWS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def load(array, h, located, offsets, barrier, buffers, index, WIDTH: gl.constexpr):
    """Fill the `index`-th tile of some buffers, and arrive at the barrier when it has landed.

    `located` has each row's page and slot, and whether it exists. They reach the lanes that copy through `offsets`.
    """
    VECTOR: gl.constexpr = 128 // buffers.dtype.primitive_bitwidth
    CHUNK: gl.constexpr = min(buffers.shape[2], 8 * VECTOR)
    GROUPS: gl.constexpr = offsets.shape[0] // _TOGETHER
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 * VECTOR // CHUNK, CHUNK // VECTOR], [1, 1], [1, 0])
    SHAPE: gl.constexpr = [buffers.numel // (_TOGETHER * CHUNK), _TOGETHER, CHUNK]
    page, at, exists = located
    offsets.store(gl.where(exists, page * array.page_stride + at * array.slot_stride, -1))
    grouped = reinterpret(offsets, gl.int64, [GROUPS, _TOGETHER], offsets.layout)
    boxes = reinterpret(buffers, buffers.dtype, SHAPE, buffers.layout)
    columns = gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))[None, :]
    head = array.address + h * array.head_stride
    for group in range(GROUPS):
        starts = gl.multiple_of(grouped.index(group).load(gl.SliceLayout(1, LAYOUT)), 16)[:, None]
        for chunk in gl.static_range(WIDTH // CHUNK):
            box = boxes.index(index * (WIDTH // CHUNK * GROUPS) + chunk * GROUPS + group)
            is_wanted = (starts >= 0) & (chunk * CHUNK + columns < array.dim)
            _copy(box, head + starts + (chunk * CHUNK + columns), is_wanted)
    async_copy.mbarrier_arrive(barrier)
    mbarrier.arrive(barrier)
