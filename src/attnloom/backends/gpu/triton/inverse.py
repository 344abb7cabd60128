"""Inverts the lists, so that each block of keys knows the queries that chose it, and cuts that into parts of even size.

A *bucket* is a block of one KV head. A *reader* is a list as one team of that head reads it. A counting sort
keeps the readers' order, so sums over them have the same bits on every run: a program ranks one *batch of readers* at a
time, and the counts of the earlier batches come before.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton.reach import may_see

QUERY_GRAIN = tl.constexpr(16)  # the queries that see a block beside the lists are found this many at a time
BUCKETS = tl.constexpr(16)  # that one program counts
LANES = tl.constexpr(128)
_SCANNED = tl.constexpr(1024)


class Inverse(NamedTuple):
    """The arrays are int32. A sheet is one KV head of one batch entry."""

    readers: Pointer  # [sheet, reader * room]: those of each bucket, end to end
    ranks: Pointer  # [sheet, reader, room]: among the batch's readers of that bucket
    before: Pointer  # [sheet, batch of readers, block]: how many readers the batch has, and then the earlier ones
    counts: Pointer  # [bucket]
    starts: Pointer  # [bucket], among the sheet's readers
    first_parts: Pointer  # [bucket + 1]; at first, how many queries each bucket has
    sheets: int
    blocks: int
    batches: int
    reader_count: int  # of a sheet
    spare_parts: int  # beyond one for each bucket
    bands: int


@jit
def _list_of(lists, sheet, reader, CONFIG: tl.constexpr):
    kv_heads = CONFIG.teams * CONFIG.team // CONFIG.group
    h = sheet % kv_heads * CONFIG.group + reader // lists.rows * CONFIG.team
    return (sheet // kv_heads * lists.groups + h // lists.heads) * lists.rows + reader % lists.rows


@jit
def rank_readers(inverse, lists, CONFIG: tl.constexpr, FILLS: tl.constexpr):
    """One program for each batch of readers. It runs again with `FILLS`, once the buckets have their places."""
    await_predecessor(CONFIG.overlaps)
    sheet, each = tl.program_id(0) // inverse.batches, tl.cdiv(inverse.reader_count, inverse.batches)
    before, lane = inverse.before + tl.program_id(0).to(tl.int64) * inverse.blocks, tl.arange(0, LANES)
    origin, first_reader = sheet.to(tl.int64) * inverse.reader_count, tl.program_id(0) % inverse.batches * each
    if not FILLS:
        for first in range(0, inverse.blocks, LANES):
            tl.store(before + first + lane, 0, first + lane < inverse.blocks)
    for reader in range(first_reader, tl.minimum(first_reader + each, inverse.reader_count)):
        number = _list_of(lists, sheet, reader, CONFIG)
        count, ranks = tl.load(lists.counts + number), inverse.ranks + (origin + reader) * lists.room
        if not FILLS:
            tl.debug_barrier()
        for first in range(0, count, LANES):
            exists = first + lane < count
            block = tl.load(lists.entries + number * lists.room + first + lane, exists, 0)
            if FILLS:
                at = tl.load(inverse.starts + sheet * inverse.blocks + block) + tl.load(before + block)
                at += tl.load(ranks + first + lane, exists, 0)
                tl.store(inverse.readers + origin * lists.room + at, reader, exists)
            else:
                tl.store(ranks + first + lane, tl.atomic_add(before + block, 1, exists, sem="relaxed"), exists)


@jit
def may_be_seen(reach, batch, sheet, block, grain, CONFIG: tl.constexpr):
    """Whether a grain of queries may see a block beside the lists."""
    kv_heads, q_len = CONFIG.teams * CONFIG.team // CONFIG.group, batch.q_lengths.most
    heads = sheet % kv_heads * CONFIG.group, (sheet % kv_heads + 1) * CONFIG.group - 1
    queries = tl.minimum(grain * QUERY_GRAIN, q_len - 1), tl.minimum((grain + 1) * QUERY_GRAIN, q_len) - 1
    first, last = block * CONFIG.block + grain * 0, tl.minimum((block + 1) * CONFIG.block, batch.kv_lengths.most) - 1
    return may_see(reach, sheet // kv_heads, heads, queries, first, last, CONFIG) & (grain * QUERY_GRAIN < q_len)


@jit
def count_readers(inverse, batch, reach, CONFIG: tl.constexpr):
    await_predecessor(CONFIG.overlaps)
    programs = tl.cdiv(inverse.blocks, BUCKETS)
    sheet, block = tl.program_id(0) // programs, tl.program_id(0) % programs * BUCKETS + tl.arange(0, BUCKETS)
    count, exists, lane = tl.zeros([BUCKETS], tl.int32), block < inverse.blocks, tl.arange(0, LANES)[:, None]
    for first in range(0, inverse.batches, LANES):
        cells = inverse.before + (sheet * inverse.batches + first + lane).to(tl.int64) * inverse.blocks + block[None, :]
        is_cell = exists[None, :] & (first + lane < inverse.batches)
        own = tl.load(cells, is_cell, 0)
        tl.store(cells, count[None, :] + tl.cumsum(own, 0) - own, is_cell)
        count += tl.sum(own, 0)
    queries = count * CONFIG.q_block // (CONFIG.group // CONFIG.team)
    if CONFIG.has_range:
        for first in range(0, tl.cdiv(batch.q_lengths.most, QUERY_GRAIN), LANES):
            is_seen = may_be_seen(
                reach, batch, sheet, tl.minimum(block, inverse.blocks - 1)[None, :], first + lane, CONFIG
            )
            queries += tl.sum(is_seen.to(tl.int32), 0) * QUERY_GRAIN
    tl.store(inverse.counts + sheet * inverse.blocks + block, count, exists)
    tl.store(inverse.first_parts + sheet * inverse.blocks + block, queries, exists)


@jit
def place_buckets(inverse, least_queries, OVERLAPS: tl.constexpr):
    """Program `s` finds where the buckets of sheet `s` start, and one more program cuts all the buckets into parts."""
    await_predecessor(OVERLAPS)
    lane, buckets, used = tl.arange(0, _SCANNED), inverse.sheets * inverse.blocks, 0
    if tl.program_id(0) < inverse.sheets:
        for first in range(0, inverse.blocks, _SCANNED):
            bucket, exists = tl.program_id(0) * inverse.blocks + first + lane, first + lane < inverse.blocks
            count = tl.load(inverse.counts + bucket, exists, 0)
            tl.store(inverse.starts + bucket, used + tl.cumsum(count, 0) - count, exists)
            used += tl.sum(count, 0)
    else:
        total = tl.cast(0, tl.int64)
        for first in range(0, buckets, _SCANNED):
            total += tl.sum(tl.load(inverse.first_parts + first + lane, first + lane < buckets, 0).to(tl.int64), 0)
        size = tl.maximum(tl.cdiv(total, inverse.spare_parts), least_queries)
        for first in range(0, buckets, _SCANNED):
            queries = tl.load(inverse.first_parts + first + lane, first + lane < buckets, 0)
            parts = tl.where(first + lane < buckets, (queries // size).to(tl.int32) + 1, 0)
            tl.store(inverse.first_parts + first + lane, used + tl.cumsum(parts, 0) - parts, first + lane < buckets)
            used += tl.sum(parts, 0)
        tl.store(inverse.first_parts + buckets, used)


@jit
def locate_part(inverse, number):
    """A part's bucket, its place among that bucket's parts, their count, and its first and stop among the readers.

    Past the last part, the place is no less than the count.
    """
    low, high = 0, inverse.sheets * inverse.blocks
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(inverse.first_parts + middle) <= number
        low, high = tl.where(is_later, middle, low), tl.where(is_later, high, middle)
    first, count = tl.load(inverse.first_parts + low), tl.load(inverse.counts + low)
    part, parts = number - first, tl.load(inverse.first_parts + low + 1) - first
    each = tl.cdiv(count, parts)
    return low, part, parts, part * each, tl.minimum((part + 1) * each, count)


@jit
def locate_band(inverse, number):
    """Another way to cut buckets: by *bands* of batches, whose rows then stay in the cache while each block visits."""
    block, band = number % inverse.blocks, number // inverse.blocks % inverse.bands
    sheet = number // inverse.blocks // inverse.bands
    return sheet, block, band, _before(inverse, sheet, block, band), _before(inverse, sheet, block, band + 1)


@jit
def _before(inverse, sheet, block, band):
    batch, count = band * inverse.batches // inverse.bands, tl.load(inverse.counts + sheet * inverse.blocks + block)
    cell = inverse.before + (sheet * inverse.batches + batch).to(tl.int64) * inverse.blocks + block
    return tl.load(cell, batch < inverse.batches, count)


@jit
def readers_of(inverse, lists, sheet, block):
    start = tl.load(inverse.starts + sheet * inverse.blocks + block)
    return inverse.readers + sheet.to(tl.int64) * inverse.reader_count * lists.room + start


@jit
def read_readers(source, row, count, CONFIG: tl.constexpr):
    reader = row * 0
    if source.dtype.is_ptr():
        reader = tl.load(source + row.to(tl.uint32) // (CONFIG.team * CONFIG.q_block), row < count, 0)
    return reader


@jit
def locate_rows(where, reader, row, CONFIG: tl.constexpr):
    """The query and head of some of a block's `count` rows, and which exist.

    `source` is the address of their first reader, or for rows that see the block beside the lists, their first query.
    """
    lists, batch, source, kv_head, count = where
    if source.dtype.is_ptr():
        member = row.to(tl.uint32) % (CONFIG.team * CONFIG.q_block)
        h = (member % CONFIG.team).to(tl.int32)
        if CONFIG.group > CONFIG.team:
            h, reader = h + reader // lists.rows * CONFIG.team, reader % lists.rows
        q_idx = reader * CONFIG.q_block + (member // CONFIG.team).to(tl.int32)
    else:
        q_idx, h = source + row // CONFIG.group, row % CONFIG.group
    return q_idx, kv_head * CONFIG.group + h, (row < count) & (q_idx < batch.q_lengths.most)


@jit
def _find(reach, batch, sheet, block, start, lanes, IS_SEEN: tl.constexpr, CONFIG: tl.constexpr):
    stop = tl.cdiv(batch.q_lengths.most, QUERY_GRAIN)
    found = stop
    while start < found:
        is_seen = may_be_seen(reach, batch, sheet, block, start + lanes, CONFIG)
        found = tl.min(tl.where(is_seen if IS_SEEN else ~is_seen, tl.minimum(start + lanes, stop), stop), 0)
        start += LANES
    return found


@jit
def next_run(reach, batch, sheet, block, start, part, parts, lanes, CONFIG: tl.constexpr):
    """A part's share of the next queries that may see a block beside the lists, as a first and a count; and the grain
    after that run."""
    start = _find(reach, batch, sheet, block, start, lanes, True, CONFIG)
    stop = _find(reach, batch, sheet, block, start, lanes, False, CONFIG)
    share = tl.cdiv(stop - start, parts) * QUERY_GRAIN
    first = start * QUERY_GRAIN + part * share
    return first, tl.minimum(tl.minimum(stop * QUERY_GRAIN, batch.q_lengths.most) - first, share), stop
