"""The lists of `masks.selected`. A kernel sorts each, and drops what is repeated, out of range or surely hidden."""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.operations import await_predecessor, jit

MOST_SORTED = 2048  # entries at once. A longer list is sorted in sections
_DROPPED = tl.constexpr(2**29)  # above any block, and two of it have a sum


class Lists(NamedTuple):
    entries: Pointer | int  # int32 [batch, group, row, room]; 0 if there are no lists
    counts: Pointer | int  # [batch, group, row]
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
def clean_lists(
    given, lists, sections, operands, block,
    WITHIN: tl.constexpr, IS_PER_HEAD: tl.constexpr, LISTS: tl.constexpr, BITS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`sections` has the shape of the entries. `WITHIN` bounds the mask on listed keys, and may be None."""
    await_predecessor(OVERLAPS)
    number = tl.minimum(tl.program_id(0) * LISTS + tl.arange(0, LISTS), given.lists - 1)[:, None]
    b, group, row = number // lists.rows // lists.groups, number // lists.rows % lists.groups, number % lists.rows
    source = given.address + (b * given.strides[0] + group * given.strides[1] + row * given.strides[2])
    sections += number * lists.room
    count = tl.zeros([LISTS, 1], tl.int32)
    for first in range(0, given.count, 1 << BITS):
        place = first + tl.arange(0, 1 << BITS)[None, :]
        entry = tl.load(source + place * given.strides[3], place < given.count, 0).to(tl.int64)
        is_kept = (place < given.count) & (entry >= 0) & (entry < given.blocks)
        entry = tl.where(is_kept, entry, 0).to(tl.int32)
        if WITHIN is not None:
            q_first, kv_first = row * lists.q_block, entry * block
            q_last, kv_last = (
                tl.minimum(q_first + lists.q_block, given.q_len),
                tl.minimum(kv_first + block, given.kv_len),
            )
            is_seen = entry < 0
            for member in range(lists.heads if IS_PER_HEAD else 1):
                h = tl.minimum(group * lists.heads + member, given.all_heads - 1)
                is_seen |= WITHIN.may_see(operands, b, h, q_first, q_last - 1, kv_first, kv_last - 1)
            is_kept &= is_seen
        entry = _sorted(tl.where(is_kept, entry, _DROPPED), BITS)
        tl.store(sections + place, entry, place < given.count)
        tl.debug_barrier()
        is_kept = (entry < given.blocks) & (
            entry != tl.load(sections + place - 1, (place > first) & (place < given.count), -1)
        )
        for earlier in range(0, first, 1 << BITS):
            at = tl.zeros_like(entry) + earlier
            for bit in range(BITS):
                step = (1 << BITS - 1) >> bit
                at = tl.where(tl.load(sections + at + step) <= entry, at + step, at)
            is_kept &= tl.load(sections + at) != entry
        kept = is_kept.to(tl.int32)
        tl.store(lists.entries + number * lists.room + count + tl.cumsum(kept, 1) - 1, entry, is_kept)
        count += tl.sum(kept, 1, keep_dims=True)
    tl.store(lists.counts + number, count)
