"""The kernels that turn a mask's arrays into tables of tiles, before the schedule is made."""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.schedule.plan import TileClass

_EMPTY, _PARTIAL, _FULL = (tl.constexpr(int(kind)) for kind in TileClass)
_ENTRIES = tl.constexpr(128)

# How an array of pairs is read: in lines along the columns of a tile or along its rows, or an entry at a time.
ALONG_COLUMNS, ALONG_ROWS, GATHERED = (tl.constexpr(way) for way in range(3))


class Axis(NamedTuple):
    """The rows or the columns. A token's entry is `(token + shift) // block`; lines have their shift applied."""

    length: Any
    stride: Any
    shift: Any
    block: Any
    extent: Any
    class_stride: Any


@jit
def mark_listed(lists, strides, count, table, shape):
    """Set the blocks that one list names in a table of `[batch, group, row, block]`. `shape` leaves out the batch."""
    program = tl.program_id(0)
    lists += program // shape[1] // shape[0] * strides[0] + program // shape[1] % shape[0] * strides[1]
    lists += program % shape[1] * strides[2]
    for first in range(0, count, _ENTRIES):
        place = first + tl.arange(0, _ENTRIES)
        entry = tl.load(lists + place * strides[3], place < count, 0).to(tl.int64)
        is_block = (place < count) & (entry >= 0) & (entry < shape[2])
        tl.store(table + program.to(tl.int64) * shape[2] + entry, 1, is_block)


@jit
def class_pairs(
    operands, array, strides, inner, rows, columns, classes, words,
    CODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, HAS_WORDS: tl.constexpr, WAY: tl.constexpr,
    LANES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """One tile of an array of `[outer, inner, ...]`; see `pair_arrays`. Neighbouring programs follow its lines."""
    program, row_tiles, column_tiles = tl.program_id(0), tl.cdiv(rows.length, ROWS), tl.cdiv(columns.length, COLUMNS)
    if WAY == ALONG_ROWS:
        row_tile, column_tile = program % row_tiles, program // row_tiles % column_tiles
    else:
        row_tile, column_tile = program // column_tiles % row_tiles, program % column_tiles
    copy, row, column = program // column_tiles // row_tiles, row_tile * ROWS, column_tile * COLUMNS
    array += copy // inner * strides[0] + copy % inner * strides[1]
    height, width = rows.length - row, columns.length - column
    strip = (copy * column_tiles + column_tile).to(tl.int64) * 4
    if WAY == GATHERED:
        words += strip * rows.extent
        kind = _pack_gathered(
            operands, array, rows, columns, row, column, words, CODE, ROWS, COLUMNS, HAS_WORDS, LANES, RUN
        )
    else:
        words += strip * (row_tiles * ROWS) + 4 * row
        if WAY == ALONG_ROWS:
            lines = operands, array + column * columns.stride + row, columns.stride, width, height
            count = _pack_along_rows(lines, words, CODE, ROWS, COLUMNS)
        else:
            lines = operands, array + row * rows.stride + column, rows.stride, height, width
            count = _pack_along_columns(lines, words, CODE, ROWS, COLUMNS, HAS_WORDS)
        area = tl.minimum(height, ROWS) * tl.minimum(width, COLUMNS)
        count -= (ROWS * COLUMNS - area) * CODE.holds(operands, tl.full([], 0, array.dtype.element_ty))
        kind = tl.where(count == area, _FULL, tl.where(count == 0, _EMPTY, _PARTIAL))
    place = copy * row_tiles * column_tiles + row_tile * rows.class_stride + column_tile * columns.class_stride
    tl.store(classes + place, kind)


@jit
def _flags(lines, numbers, places, CODE: tl.constexpr):
    """Past the lengths, those of a zero."""
    operands, array, stride, count, length = lines
    return CODE.holds(operands, tl.load(array + numbers * stride + places, (numbers < count) & (places < length), 0))


# These gather bits in each thread, a load at a time, since sums across threads would take longer than the loads.
@jit
def _pack_along_columns(
    lines, words, CODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STORES: tl.constexpr
):
    PIECE: tl.constexpr = 32 if COLUMNS > 32 else COLUMNS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PIECE)[None, :]
    bits, count = tl.zeros([ROWS, PIECE], tl.int32), tl.zeros([ROWS, PIECE], tl.int32)
    for piece in tl.static_range(COLUMNS // PIECE):
        flags = _flags(lines, rows, piece * PIECE + columns, CODE)
        bits, count = bits + (flags << piece * 8 % 32), count + flags
    if STORES:
        bits = tl.reshape(bits << (columns >> 3 << 1 | columns & 1), [ROWS, PIECE // 8, 4, 2])
        tl.store(words + 4 * rows + tl.arange(0, 4)[None, :], tl.sum(tl.sum(bits, 3), 1))
    return tl.sum(tl.sum(count, 1), 0)


@jit
def _pack_along_rows(lines, words, CODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    quads, rows = tl.arange(0, 4)[:, None], tl.arange(0, ROWS)[None, :]
    bits, count = tl.zeros([4, ROWS], tl.int32), tl.zeros([4, ROWS], tl.int32)
    for first in range(0, COLUMNS // 4, 4):
        for bit in tl.static_range(4):
            flags = _flags(lines, 4 * first + bit // 2 * 8 + bit % 2 + 2 * quads, rows, CODE)
            bits, count = bits + (flags << first + bit), count + flags
    tl.store(words + 4 * rows + quads, bits)
    return tl.sum(tl.sum(count, 1), 0)


@jit
def _pack_gathered(
    operands, array, rows, columns, row, column, words,
    CODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STORES: tl.constexpr,
    LANES: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """The words of each of the array's rows that the tile meets. Past the lengths, the last token repeats.

    Each `RUN` columns share an entry. `LANES` share a word, so that a warp's load meets fewer rows.
    """
    first = (row + rows.shift) // rows.block
    last = (tl.minimum(row + ROWS, rows.length) - 1 + rows.shift) // rows.block
    array += (column + columns.shift) // columns.block * columns.stride
    # Within a tile, a longer block is as good as the end of one of a tile's length. A product then does for a division.
    block = tl.minimum(columns.block, COLUMNS)
    start = tl.maximum((column + columns.shift) % columns.block - (columns.block - block), 0)
    inverse, last_place = tl.cdiv(2**16, block), tl.minimum(columns.length - column, COLUMNS) - 1
    ALL: tl.constexpr = -1 if COLUMNS == 128 else 2 ** (COLUMNS // 4) - 1
    lanes, places = tl.arange(0, 32), tl.arange(0, 32 // LANES)
    first_bit, seen = lanes % LANES * (COLUMNS // 4 // LANES), places * 0  # 1 for a visible pair, 2 for a hidden one
    first_place = 4 * first_bit + lanes // LANES % 4 * 2
    for some in range(first, last + 1, 8):
        found = ()
        for group in tl.static_range(0, 8, 8 // LANES):
            line, bits = array + tl.minimum(some + group + lanes // (4 * LANES), last) * rows.stride, lanes * 0
            for bit in tl.static_range(0, COLUMNS // 4 // LANES, RUN):
                entry = (start + tl.minimum(first_place + bit // 2 * 8 + bit % 2, last_place)) * inverse >> 16
                bits += CODE.holds(operands, tl.load(line + entry * columns.stride)) << bit
            found += (tl.sum(tl.reshape(bits * (2**RUN - 1) << first_bit, [32 // LANES, LANES]), 1),)
        for group in tl.static_range(LANES):
            own = tl.minimum(some + group * (8 // LANES) + places // 4, last)
            if STORES:
                tl.store(words + 4 * own + places % 4, found[group])
            seen |= tl.where(found[group] != 0, 1, 0) | tl.where(found[group] != ALL, 2, 0)
    return tl.where(tl.max(seen, 0) == 1, _FULL, tl.where(tl.max(seen & 1, 0) == 0, _EMPTY, _PARTIAL))
