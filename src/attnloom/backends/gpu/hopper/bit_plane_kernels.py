"""Compares a row's value with those of 32 columns at once, a bit at a time; see `bit_planes`."""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor, run_beside

# A tile has a record for each comparison. Each plane is a word for each of the four threads of a row.
RECORD = tl.constexpr(8 + 64 * 4)  # int32s: the least and greatest value in 64 bits, the number of planes, the planes
_COUNT, _PLANES = tl.constexpr(4), tl.constexpr(8)
_TOGETHER = tl.constexpr(4)  # planes whose loads are in flight at once


class Planes(NamedTuple):
    operands: Any
    records: Any
    batch_stride: Any  # in tiles
    head_stride: Any


@jit
def records_of(planes, b, h, tile, CODE: tl.constexpr):
    return planes.records + (b * planes.batch_stride + h * planes.head_stride + tile).to(tl.int64) * (
        CODE.count * RECORD
    )


@jit
def slice_values(planes, tiles, head_copies, length, CODE: tl.constexpr, COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr):
    """Write one tile's records. Values count from the tile's least, so ids that lie close take few planes."""
    run_beside(OVERLAPS)
    tile, copy = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    b, h = copy // head_copies, copy % head_copies
    quads, bits = tl.arange(0, 4), tl.arange(0, COLUMNS // 4)[None, :]
    columns = tl.minimum(tile * COLUMNS + bits // 2 * 8 + bits % 2 + 2 * quads[:, None], length - 1)
    found = CODE.values(planes.operands, b, h, columns)
    for i in tl.static_range(len(found)):
        record, values = records_of(planes, b, h, tile, CODE) + i * RECORD, found[i].to(tl.int64)
        least, greatest = tl.min(tl.min(values, 1), 0), tl.max(tl.max(values, 1), 0)
        values, reach, count = values - least, (greatest - least).to(tl.uint64, bitcast=True), 0
        while (reach != 0) | (count == 0):
            for plane in tl.static_range(_TOGETHER):
                word = tl.sum((values >> plane & 1).to(tl.int32) << bits, 1)
                tl.store(record + _PLANES + 4 * (count + plane) + quads, word)
            values, reach, count = values >> _TOGETHER, reach >> _TOGETHER, count + _TOGETHER
        ends = record.to(tl.pointer_type(tl.int64))
        tl.store(ends, least)
        tl.store(ends + 1, greatest)
        tl.store(record + _COUNT, count)
    if tl.program_id(0) == 0:
        await_predecessor(OVERLAPS)


@jit
def compared(record, quads, bound):
    """The words of the columns whose value is below each row's bound, and of those where it equals it."""
    ends = record.to(tl.pointer_type(tl.int64))
    least, greatest, count = tl.load(ends).to(bound.dtype), tl.load(ends + 1).to(bound.dtype), tl.load(record + _COUNT)
    rest = bound - least
    below = (rest.to(tl.int32) + quads) * 0
    # The first planes are always there, so that their loads need not wait for the count.
    below, equal = _take_planes(record + _PLANES + quads, rest, below, ~below)
    for first in range(_TOGETHER, count, _TOGETHER):
        rest >>= _TOGETHER
        below, equal = _take_planes(record + _PLANES + 4 * first + quads, rest, below, equal)
    is_inside = (least <= bound) & (bound <= greatest)
    return tl.where(is_inside, below, tl.where(bound > greatest, -1, 0)), tl.where(is_inside, equal, 0)


@jit
def _take_planes(planes, rest, below, equal):
    """From the lowest bit up: a higher bit that differs decides."""
    for plane in tl.static_range(_TOGETHER):
        word, own = tl.load(planes + 4 * plane), rest.to(tl.int32) << 31 - plane >> 31
        below, equal = ~word & own | ~(word ^ own) & below, equal & ~(word ^ own)
    return below, equal
