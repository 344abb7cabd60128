"""Divides a ragged batch into items of similar size, on the device, since the lengths are known only there.

A request's rows are its queries times the heads of a GQA group, so that a group reads its keys once. Rows are cut into
tiles. Each tile has a range of keys outside which it sees nothing, and a long range is split. An item is one split of
one tile, for every KV head. The items of split tiles come first: they are the largest, and each has a slot of the same
number for its partial result.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import await_predecessor, jit

# The int32 fields of a tile's record.
REQUEST = tl.constexpr(0)
FIRST_TOKEN = tl.constexpr(1)  # of the request, in q
FIRST_ROW = tl.constexpr(2)  # of the tile, in the request
ROWS = tl.constexpr(3)  # of the request
START = tl.constexpr(4)
STOP = tl.constexpr(5)
FIRST_ITEM = tl.constexpr(6)
SPLITS = tl.constexpr(7)
FIELDS = tl.constexpr(8)

# A deterministic call splits by a request's own length alone, and only requests of one tile, which bounds the slots.
FIXED_SPLIT_KEYS = tl.constexpr(2048)
MOST_FIXED_SPLITS = tl.constexpr(16)
LEAST_SPLIT_KEYS = tl.constexpr(256)

_BLOCK = tl.constexpr(128)


class Work(NamedTuple):
    records: Pointer  # [tile, field]
    items: Pointer  # each item's tile, or -1
    arrivals: Pointer  # [slot, kv_head]: at a tile's first slot, how many of its splits have finished
    item_count: int
    arrival_count: int
    share: int  # how many items the chip runs at once


class Lengths(NamedTuple):
    address: Pointer | int  # 0 if every request has `most`
    stride: int
    most: int


@jit
def _lengths(source, request, is_request):
    lengths = tl.where(is_request, source.most, 0)
    if source.address.dtype.is_ptr():
        stored = tl.load(source.address + request.to(tl.int64) * source.stride, is_request, 0)
        lengths = tl.minimum(tl.maximum(stored, 0), source.most).to(tl.int32)
    return lengths


@jit
def may_see(operands, b, first_head, heads, q_first, q_last, kv_first, kv_last, REACH: tl.constexpr):
    found = tl.full(kv_first.shape, False, tl.int1)
    for offset in range(heads):
        found |= REACH.may_see(operands, b, first_head + offset, q_first, q_last, kv_first, kv_last)
    return found


@jit
def divide_work(
    work, q_lengths, kv_lengths, operands, requests, tokens, group, head_copies,
    REACH: tl.constexpr, TILE_Q: tl.constexpr, IS_DETERMINISTIC: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """One program, whose stages pass their results through memory."""
    await_predecessor(OVERLAPS)
    tiles = _cut_rows(work, q_lengths, requests, tokens, group, TILE_Q)
    for base in range(0, work.arrival_count, _BLOCK):
        tl.store(work.arrivals + base + tl.arange(0, _BLOCK), 0, base + tl.arange(0, _BLOCK) < work.arrival_count)
    tl.debug_barrier()
    total = tl.cast(0, tl.int64)
    for base in range(0, tiles, _BLOCK):
        record, is_tile = _records(work, base, tiles)
        request, first_row = tl.load(record + REQUEST), tl.load(record + FIRST_ROW)
        last_row = tl.minimum(first_row + TILE_Q, tl.load(record + ROWS)) - 1
        length = _lengths(kv_lengths, request, is_tile & (request < requests))
        start, stop = _reach(operands, request, head_copies, first_row // group, last_row // group, length, REACH)
        tl.store(record + START, start, is_tile)
        tl.store(record + STOP, stop, is_tile)
        total += tl.sum((stop - start).to(tl.int64), 0)
    tl.debug_barrier()
    items = 0
    for takes_whole in tl.static_range(2):
        for base in range(0, tiles, _BLOCK):
            record, is_tile = _records(work, base, tiles)
            keys = tl.load(record + STOP) - tl.load(record + START)
            if IS_DETERMINISTIC:
                splits = tl.minimum(tl.cdiv(keys, FIXED_SPLIT_KEYS), MOST_FIXED_SPLITS)
                splits = tl.where(tl.load(record + ROWS) <= TILE_Q, splits, 1)
            else:
                # Rounded down, so that all the splits run at once. Half the programs are enough to fill the memory bus.
                fair = (keys.to(tl.int64) * work.share // tl.maximum(total, 1)).to(tl.int32)
                splits = tl.minimum(fair, keys // LEAST_SPLIT_KEYS)
            splits = tl.where(is_tile & ((splits <= 1) if takes_whole else (splits > 1)), tl.maximum(splits, 1), 0)
            first_item = items + tl.cumsum(splits, 0) - splits
            tl.store(record + FIRST_ITEM, first_item, splits > 0)
            tl.store(record + SPLITS, splits, splits > 0)
            for split in range(tl.max(splits, 0)):
                tl.store(work.items + first_item + split, base + tl.arange(0, _BLOCK), splits > split)
            items += tl.sum(splits, 0)
    for base in range(items, work.item_count, _BLOCK):
        tl.store(work.items + base + tl.arange(0, _BLOCK), -1, base + tl.arange(0, _BLOCK) < work.item_count)


@jit
def _records(work, base, tiles):
    tile = base + tl.arange(0, _BLOCK)
    return work.records + tl.minimum(tile, tiles - 1) * FIELDS, tile < tiles


@jit
def _cut_rows(work, q_lengths, requests, tokens, group, TILE_Q: tl.constexpr):
    """Start each tile's record, and count them. Tokens that are left over form one more request, with no keys."""
    tiles, used = 0, tl.cast(0, tl.int64)
    for base in range(0, requests + 1, _BLOCK):
        request = base + tl.arange(0, _BLOCK)
        wanted = tl.where(request == requests, tokens, _lengths(q_lengths, request, request < requests)).to(tl.int64)
        ends = used + tl.cumsum(wanted, 0)
        first_token = tl.minimum(ends - wanted, tokens).to(tl.int32)
        rows = (tl.minimum(ends, tokens).to(tl.int32) - first_token) * group
        counts = tl.cdiv(rows, TILE_Q)
        first_tile = tiles + tl.cumsum(counts, 0) - counts
        for tile in range(tl.max(counts, 0)):
            record, is_tile = work.records + (first_tile + tile) * FIELDS, counts > tile
            tl.store(record + REQUEST, request, is_tile)
            tl.store(record + FIRST_TOKEN, first_token, is_tile)
            tl.store(record + FIRST_ROW, tile * TILE_Q, is_tile)
            tl.store(record + ROWS, rows, is_tile)
        tiles, used = tiles + tl.sum(counts, 0), tl.max(ends, 0)
    return tiles


@jit
def _reach(operands, b, heads, q_first, q_last, length, REACH: tl.constexpr):
    """Cut from both ends of the keys whatever the bounds prove hidden, in steps that halve."""
    start, stop = tl.zeros_like(length), length
    last = tl.maximum(length - 1, 0)
    is_tight = may_see(operands, b, 0, heads, q_first, q_last, start, start, REACH)
    is_tight &= may_see(operands, b, 0, heads, q_first, q_last, last, last, REACH)
    span = tl.where(is_tight, 0, length)
    widest = tl.max(span, 0)
    while widest > 0:
        step = (span + 1) // 2
        front, back = tl.minimum(start + step, length), tl.maximum(stop - step, 0)
        start = tl.where(may_see(operands, b, 0, heads, q_first, q_last, start, front - 1, REACH), start, front)
        stop = tl.where(may_see(operands, b, 0, heads, q_first, q_last, back, stop - 1, REACH), stop, back)
        span, widest = span - step, widest // 2
    return start, tl.maximum(start, stop)
