"""The lists of `masks.selected`. A kernel sorts each, and drops what is repeated, out of range or surely hidden."""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor

_SIEVED = tl.constexpr(1024)  # entries or words at once
_DROPPED = tl.constexpr(2**29)  # above any block, and two of it have a sum


class Lists(NamedTuple):
    entries: Pointer | int  # int32 [batch, group, row, room]; 0 if there are no lists
    counts: Pointer | int  # [batch, group, row]
    owners: Pointer | int  # of each entry, if a list unites several of the caller's: a bit for each that has it
    room: Integer
    groups: int
    rows: int
    heads: int  # that share a list
    q_block: int
    by_token: int  # whether there is no batch axis, and a list's row is its query's row in q


class Given(NamedTuple):
    """The caller's lists, which may hold anything."""

    address: Pointer
    strides: tuple[Integer, ...]
    count: int  # of entries in a list
    lists: int
    block: int
    blocks: int  # of keys
    q_len: int
    kv_len: int
    all_heads: int


@jit
def find(lists, b, first_token, h, q_idx, has_keys):
    """The number of a query's list, and how many entries it has."""
    row = tl.minimum(tl.where(lists.by_token != 0, first_token + q_idx, q_idx // lists.q_block), lists.rows - 1)
    number = (tl.where(lists.by_token != 0, 0, b) * lists.groups + h // lists.heads) * lists.rows + row
    return number, tl.load(lists.counts + number, has_keys, 0)


@jit
def from_block(entries, count, block):
    """A list without its entries before `block`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        is_before = tl.load(entries + middle) < block
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return entries + low, count - low


@jit
def keys(entries, count, step, lane, length, CONFIG: tl.constexpr):
    """The keys of a list's step, at the places `lane` of the tile, and which of them exist."""
    BLOCK: tl.constexpr = CONFIG.block
    TILE: tl.constexpr = CONFIG.tile_kv
    if BLOCK % TILE == 0:
        kv_idx = tl.load(entries + step // (BLOCK // TILE)) * BLOCK + step % (BLOCK // TILE) * TILE + lane
        is_key = kv_idx < length
    else:
        at = step * TILE + lane
        is_key = at < count * BLOCK
        kv_idx = tl.load(entries + at // BLOCK, is_key, 0) * BLOCK + at % BLOCK
        if BLOCK > 1 or CONFIG.is_paged:
            is_key &= kv_idx < length
    return kv_idx, is_key


@jit
def is_owner(lists, number, step, q_idx, CONFIG: tl.constexpr):
    """Whether a query's own list has the block of a step of a united list."""
    owners = tl.load(lists.owners + number * lists.room + step // (CONFIG.block // CONFIG.tile_kv))
    return (owners >> q_idx.to(tl.uint32) // (CONFIG.q_block // CONFIG.united) % CONFIG.united) & 1 != 0


@jit
def _sorted(x, BITS: tl.constexpr):
    """A bitonic sort of each row. Triton's own takes minutes in its interpreter."""
    place = tl.arange(0, 1 << BITS)[None, :]
    for stage in tl.static_range(1, BITS + 1):
        for bit in tl.static_range(stage - 1, -1, -1):
            pairs = tl.reshape(x, [x.numel >> (bit + 1), 2, 1 << bit])
            other = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, x.shape)
            x = tl.where((place >> bit ^ place >> stage) & 1 == 0, tl.minimum(x, other), tl.maximum(x, other))
    return x


@jit
def _read(given, lists, operands, number, place, WITHIN: tl.constexpr, IS_PER_HEAD: tl.constexpr, UNITED: tl.constexpr):
    """Some entries of lists, and which of them to keep. `WITHIN` bounds the mask on listed keys, and may be None."""
    b, group, row = number // lists.rows // lists.groups, number // lists.rows % lists.groups, number % lists.rows
    q_block, row, exists = lists.q_block // UNITED, row * UNITED, place // UNITED < given.count
    if UNITED > 1:
        row, place = row + place % UNITED, place // UNITED
        exists &= row * q_block < given.q_len
    source = given.address + (b * given.strides[0] + group * given.strides[1] + row * given.strides[2])
    entry = tl.load(source + place * given.strides[3], exists, 0).to(tl.int64)
    is_kept = exists & (entry >= 0) & (entry < given.blocks)
    entry = tl.where(is_kept, entry, 0).to(tl.int32)
    if WITHIN is not None:
        q_first, kv_first = tl.minimum(row * q_block, given.q_len - 1), entry * given.block
        q_last = tl.minimum(q_first + q_block, given.q_len) - 1
        kv_last, is_seen = tl.minimum(kv_first + given.block, given.kv_len) - 1, entry < 0
        for member in range(lists.heads if IS_PER_HEAD else 1):
            h = tl.minimum(group * lists.heads + member, given.all_heads - 1)
            is_seen |= WITHIN.may_see(operands, b, h, q_first, q_last, kv_first, kv_last)
        is_kept &= is_seen
    return entry, is_kept


@jit
def sort_lists(
    given, lists, operands, WITHIN: tl.constexpr, IS_PER_HEAD: tl.constexpr, OVERLAPS: tl.constexpr,
    LISTS: tl.constexpr, BITS: tl.constexpr, UNITED: tl.constexpr,
):  # fmt: skip
    await_predecessor(OVERLAPS)
    number, place = tl.program_id(0) * LISTS + tl.arange(0, LISTS)[:, None], tl.arange(0, 1 << BITS)[None, :]
    exists, number = number < given.lists, tl.minimum(number, given.lists - 1)
    entry, is_kept = _read(given, lists, operands, number, place, WITHIN, IS_PER_HEAD, UNITED)
    tagged = _sorted(tl.where(is_kept, entry * UNITED + place % UNITED, _DROPPED), BITS)
    entry, is_kept, origin = tagged // UNITED, exists & (tagged < _DROPPED), number * lists.room
    entries = lists.entries + origin
    tl.store(entries + place, entry, is_kept)
    if UNITED > 1:
        tl.store(lists.owners + origin + place, 0, is_kept)
    tl.debug_barrier()
    kept = (is_kept & (entry != tl.load(entries + place - 1, is_kept & (place > 0), -1))).to(tl.int32)
    tl.debug_barrier()
    rank = tl.cumsum(kept, 1) - 1
    tl.store(entries + rank, entry, kept != 0)
    if UNITED > 1:
        tl.atomic_or(lists.owners + origin + rank, 1 << tagged % UNITED, is_kept, sem="relaxed", scope="cta")
    tl.store(lists.counts + number, tl.sum(kept, 1, keep_dims=True), exists)


@jit
def _ones(x):
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24


@jit
def sieve_lists(
    given, lists, operands, WITHIN: tl.constexpr, IS_PER_HEAD: tl.constexpr, OVERLAPS: tl.constexpr, bitmaps
):
    """The same for long lists: a program sets a bit for each entry, in a bitmap of its own, and reads the bits off."""
    await_predecessor(OVERLAPS)
    words, lane = tl.cdiv(given.blocks, 32), tl.arange(0, _SIEVED)
    bitmap = bitmaps + tl.program_id(0).to(tl.int64) * words
    for offset in range(0, given.lists - tl.program_id(0), tl.num_programs(0)):
        number, count = tl.program_id(0) + offset, 0
        for first in range(0, words, _SIEVED):
            tl.store(bitmap + first + lane, 0, first + lane < words)
        tl.debug_barrier()
        for first in range(0, given.count, _SIEVED):
            entry, is_kept = _read(given, lists, operands, number, first + lane, WITHIN, IS_PER_HEAD, 1)
            tl.atomic_or(bitmap + (entry >> 5), 1 << (entry & 31), is_kept, sem="relaxed", scope="cta")
        tl.debug_barrier()
        for first in range(0, words, _SIEVED):
            word = tl.load(bitmap + first + lane, first + lane < words, 0, volatile=True)
            ones = _ones(word)
            places = lists.entries + number * lists.room + count + tl.cumsum(ones, 0) - ones
            for nth in range(tl.max(ones, 0)):
                lowest = word & -word
                bit = (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127
                tl.store(places + nth, (first + lane) * 32 + bit, ones > nth)
                word ^= lowest
            count += tl.sum(ones, 0)
        tl.store(lists.counts + number, count)
        tl.debug_barrier()
