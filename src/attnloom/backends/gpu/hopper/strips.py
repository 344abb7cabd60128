"""Copies tiles between arrays and shared memory, wherever their tokens lie.

A tile is made of strips. A strip is a power of two of rows, equally far apart in the array, of which the first `count`
exist. It may be a whole tile of a plain array, a page of a cache, or a line of a box on a grid. Loads give zeros for
the other rows and stores leave them alone, so that unused slots may hold NaN, and neighbours are safe.

For that, a descriptor has the axes `[wrap, outer, shift, row, dim]`. A copy starts `count` rows before the end of the
long `row`, and `wrap` steps back by all of it, as addresses wrap at 2**64. `shift`, in steps of 16 bytes, finds head
and token. The descriptor's address must be the array's: the hardware reads there for rows that are out of bounds.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper.registers import uniform
from attnloom.backends.gpu.hopper.rings import reinterpret, tma_load, tma_store

FAR = gl.constexpr(2**30)  # the size of `row`, and the index along `wrap`
_UNROLLED = gl.constexpr(4)  # strips; more would spill the loading warp's registers


class Array(NamedTuple):
    descriptor: Any
    tail: Any  # for the last chunk of columns, if that is narrower than the others
    head_stride: Any  # in steps of `shift`
    token_stride: Any


class Plain(NamedTuple):
    """Each batch entry has its tokens in order. Descriptors are just `[batch, head, token, dim]`."""

    plain: int = 0


class Listed(NamedTuple):
    """Tokens in an order that the schedule chose."""

    strips: Any  # [strip, 2]: the first token and the count
    tokens: Any  # for each place, or -1
    step: Any  # in tokens, between a strip's rows
    size: Any  # of the listed strips. One that is larger than a tile is copied in parts


class Packed(NamedTuple):
    """Requests or documents lie end to end."""

    outer_step: Any  # from one `b` to the next: 0 for requests
    unlike_plain: float = 0.0  # Triton tells tuples apart by their types alone, and would reuse one's code for both


class Grouped(NamedTuple):
    """The rows are some heads of one query. The array is seen as `[batch or token, head, row, dim]`."""

    rows: Any
    batch_step: Any  # 0 for requests, which are found by their token


class Paged(NamedTuple):
    table: Any  # 0 if request r owns page r
    request_stride: Any
    page_stride: Any
    pages: Any  # in the pool


class Span(NamedTuple):
    """One batch entry's, or one request's, share of an array."""

    b: Any
    first: Any  # token, among `Packed` requests
    length: Any


@gluon.constexpr_function
def is_a(tokens_type, field):
    return field in tokens_type.fields


@gluon.jit
def page_of(tokens, span, place, PAGE_SIZE: gl.constexpr):
    """A key's page and slot. Whatever the table holds, the page is in the pool."""
    if tokens.table.dtype.is_ptr():
        column, at = place.to(gl.uint32) // PAGE_SIZE, place.to(gl.uint32) % PAGE_SIZE
        entry = tokens.table + span.b * tokens.request_stride + column.to(gl.int32) * tokens.page_stride
        page = gl.minimum(gl.maximum(gl.load(entry, place < span.length, 0), 0), tokens.pages - 1)
        found = page.to(gl.int32), at.to(gl.int32)
    else:
        found = span.b, place
    return found


@gluon.jit
def locate(tokens, span, first, ROWS: gl.constexpr, STRIP: gl.constexpr, PAGE_SIZE: gl.constexpr = 0):
    """The outer index, end and count of the strips from place `first` on. If there are several, lane i has the i-th."""
    place = first
    if ROWS > STRIP:
        place += gl.minimum(_lanes(), ROWS // STRIP - 1) * STRIP
    if is_a(tokens.type, "plain"):
        found = span.b, place, ROWS
    elif is_a(tokens.type, "strips"):
        entry = tokens.strips + (place // tokens.size if ROWS == STRIP else place // STRIP) * 2
        before = place % tokens.size if ROWS == STRIP else 0
        count = gl.minimum(gl.maximum(gl.load(entry + 1) - before, 0), STRIP)
        found = span.b, gl.load(entry) + (before + count) * tokens.step, count
    elif is_a(tokens.type, "rows"):
        found = span.b * tokens.batch_step + span.first, tokens.rows, tokens.rows
    else:
        count = gl.minimum(gl.maximum(span.length - place, 0), STRIP)
        if is_a(tokens.type, "outer_step"):
            outer, token = span.b * tokens.outer_step, span.first + place
        else:
            outer, token = page_of(tokens, span, place, PAGE_SIZE)
        found = outer, token + count, count
    return found


@gluon.jit
def token_at(tokens, span, place):
    """The outer index and token of a tensor of places on the side of the queries, and which of them exist."""
    if is_a(tokens.type, "strips"):
        token = gl.load(tokens.tokens + place)
        found = span.b, token, token >= 0
    elif is_a(tokens.type, "outer_step"):
        found = span.b * tokens.outer_step, span.first + place, place < span.length
    elif is_a(tokens.type, "rows"):
        found = span.b * tokens.batch_step + span.first, place, place < tokens.rows
    else:
        found = span.b, place, place < span.length
    return found


@gluon.jit
def load(array, h, strips, barrier, buffers, index, ROWS: gl.constexpr, WIDTH: gl.constexpr, DIM: gl.constexpr):
    """Fill the `index`-th tile of `ROWS` by `WIDTH` in some buffers. The barrier must expect its bytes.

    Columns past `DIM` keep what they held. A box that overhung them by half a sector would take twice as long.
    """
    COUNT: gl.constexpr = ROWS // array.descriptor.block_shape[-2]
    CHUNK: gl.constexpr = array.descriptor.block_shape[-1]
    boxes = _boxes(array, buffers)
    for base in range(0, uniform(gl.to_tensor(COUNT)) if COUNT > _UNROLLED else 1, _UNROLLED):
        for i in gl.static_range(min(COUNT, _UNROLLED)):
            at = _coordinates(array, h, strips, base + i)
            for column in gl.static_range(0, DIM, CHUNK):
                box = boxes.index(index * (WIDTH // CHUNK * COUNT) + base + (column // CHUNK * COUNT + i))
                if column > 0 and column + CHUNK > DIM:
                    tma_load(array.tail, _with(at, column), barrier, box)
                else:
                    tma_load(array.descriptor, _with(at, column), barrier, box)


@gluon.jit
def store(array, h, strips, first_column, buffers, index):
    COUNT: gl.constexpr = buffers.shape[1] // array.descriptor.block_shape[-2]
    CHUNKS: gl.constexpr = buffers.shape[2] // array.descriptor.block_shape[-1]
    boxes = _boxes(array, buffers)
    for i in gl.static_range(COUNT):
        at = _coordinates(array, h, strips, i)
        for chunk in gl.static_range(CHUNKS):
            box = boxes.index(index * (CHUNKS * COUNT) + (chunk * COUNT + i))
            tma_store(array.descriptor, _with(at, first_column + chunk * array.descriptor.block_shape[-1]), box)


@gluon.constexpr_function
def _box_shape(numel, block_shape):
    return [numel // (block_shape[-2] * block_shape[-1]), *block_shape]


@gluon.jit
def _boxes(array, buffers):
    """A swizzled tile is stored in chunks of at most 64 columns, one after the other, and each of those row by row."""
    return reinterpret(
        buffers,
        array.descriptor.dtype,
        _box_shape(buffers.numel, array.descriptor.block_shape),
        array.descriptor.layout,
    )


@gluon.jit
def _coordinates(array, h, strips, which):
    if len(array.descriptor.block_shape) == 4:
        found = strips[0], h, strips[1]
    else:
        shifts = h * array.head_stride + strips[1] * array.token_stride
        found = FAR, _of_lane(strips[0], which), _of_lane(shifts, which), _of_lane(FAR - strips[2], which)
    return found


@gluon.jit
def _with(coordinates, column):
    coordinates += (column,)
    return coordinates


@gluon.jit
def _lanes():
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _of_lane(values, which):
    """One instruction, whose result is in a uniform register, where a copy wants it."""
    if len(values.shape) > 0:
        values = gl.sum(gl.where(_lanes() == which, values, 0), 0)
    return values
