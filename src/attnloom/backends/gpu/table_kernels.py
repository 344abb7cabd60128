"""The kernels that turn a mask's arrays into tables of tiles, before the schedule is made."""

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.schedule.plan import TileClass

_EMPTY, _PARTIAL, _FULL = (tl.constexpr(int(kind)) for kind in TileClass)
_ENTRIES = tl.constexpr(128)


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
    array, strides, inner, q_len, kv_len, classes, words,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, HAS_WORDS: tl.constexpr, BY_KEYS: tl.constexpr,
):  # fmt: skip
    """One tile of a boolean array of `[outer, inner, query, key]`; see `pair_arrays`."""
    program, q_tiles, kv_tiles = tl.program_id(0), tl.cdiv(q_len, TILE_Q), tl.cdiv(kv_len, TILE_KV)
    copy, q_tile, kv_tile = program // kv_tiles // q_tiles, program // kv_tiles % q_tiles, program % kv_tiles
    array += copy // inner * strides[0] + copy % inner * strides[1] + q_tile * TILE_Q * strides[2] + kv_tile * TILE_KV
    height, width = q_len - q_tile * TILE_Q, kv_len - kv_tile * TILE_KV
    if HAS_WORDS and BY_KEYS:
        count = _pack_columns(
            array, strides[2], height, width, words + program.to(tl.int64) * (4 * TILE_KV), TILE_Q, TILE_KV
        )
    else:
        words += ((copy * kv_tiles + kv_tile) * q_tiles + q_tile).to(tl.int64) * (4 * TILE_Q)
        count = _pack_rows(array, strides[2], height, width, words, TILE_Q, TILE_KV, HAS_WORDS)
    area = tl.minimum(height, TILE_Q) * tl.minimum(width, TILE_KV)
    tl.store(classes + program, tl.where(count == area, _FULL, tl.where(count == 0, _EMPTY, _PARTIAL)))


@jit
def _flags(array, stride, height, width, rows, columns):
    return tl.minimum(tl.load(array + rows * stride + columns, (rows < height) & (columns < width), 0).to(tl.int32), 1)


# These gather bits in each thread, a load at a time, since sums across threads would take longer than the loads.
@jit
def _pack_rows(array, stride, height, width, words, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STORES: tl.constexpr):
    PIECE: tl.constexpr = 32 if COLUMNS > 32 else COLUMNS
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, PIECE)[None, :]
    bits, count = tl.zeros([ROWS, PIECE], tl.int32), tl.zeros([ROWS, PIECE], tl.int32)
    for piece in tl.static_range(COLUMNS // PIECE):
        flags = _flags(array, stride, height, width, rows, piece * PIECE + columns)
        bits, count = bits + (flags << piece * 8 % 32), count + flags
    if STORES:
        bits = tl.reshape(bits << (columns >> 3 << 1 | columns & 1), [ROWS, PIECE // 8, 4, 2])
        tl.store(words + 4 * rows + tl.arange(0, 4)[None, :], tl.sum(tl.sum(bits, 3), 1))
    return tl.sum(tl.sum(count, 1), 0)


@jit
def _pack_columns(array, stride, height, width, words, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    quads, columns = tl.arange(0, 4)[:, None], tl.arange(0, COLUMNS)[None, :]
    bits, count = tl.zeros([4, COLUMNS], tl.int32), tl.zeros([4, COLUMNS], tl.int32)
    for bit in tl.static_range(ROWS // 4):
        flags = _flags(array, stride, height, width, bit // 2 * 8 + bit % 2 + 2 * quads, columns)
        bits, count = bits + (flags << bit), count + flags
    tl.store(words + 4 * columns + quads, bits)
    return tl.sum(tl.sum(count, 1), 0)
