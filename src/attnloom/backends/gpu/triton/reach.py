"""Which tiles of keys a request's queries may see, so that the others are never read.

Bounds on the indices settle that for a mask such as a window. They know nothing of an array with an entry for each key,
such as document ids or left padding: there a kernel first marks the tiles that hold a visible key.
"""

from typing import NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Integer, Leaf, Pointer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.requests import read_lengths

SEGMENT_KEYS = tl.constexpr(1024)  # see `invariant`
SECTIONS = tl.constexpr(8)  # of a request's keys, which are marked side by side
MOST_MARKED_ROWS = tl.constexpr(256)  # a request whose mask has more is not worth the test, and has every tile marked

LANES = tl.constexpr(128)  # the requests that are measured at once, or the tiles that are searched
_MARKED_KEYS = tl.constexpr(4096)  # at once


class Lengths(NamedTuple):
    address: Pointer | int  # 0 if every request has `most`
    stride: int
    most: int


class Marks(NamedTuple):
    tiles: Pointer | int  # int8 [request, tile]; 0 if there are no marks
    stride: Integer
    ends: Pointer | int  # int32 [request, section, 2]: the first marked tile, and one past the last


class Reach(NamedTuple):
    operands: tuple[Leaf, ...]  # of `CONFIG.reach`
    marks: Marks
    entries: int  # in a list


@jit
def may_see(reach, b, heads, queries, kv_first, kv_last, CONFIG: tl.constexpr):
    """Whether any pair of three ranges may be visible, each given by its first and last. False is a proof."""
    found = kv_first < 0
    for member in range(heads[1] - heads[0] + 1 if CONFIG.is_per_head else 1):
        h = heads[0] + member
        found |= CONFIG.reach.may_see(
            reach.operands, b, tl.cast(h, tl.int32), queries[0], queries[1], kv_first, kv_last
        )
    return found


@jit
def _may_see_tiles(reach, b, heads, queries, start, stop, length, CONFIG: tl.constexpr):
    """A third part of `queries` is the key from which their tiles count."""
    last, origin = tl.maximum(length - 1, 0), queries[2] if len(queries) == 3 else 0
    kv_first = tl.minimum(origin + start * CONFIG.tile_kv, last)
    kv_last = tl.minimum(origin + stop * CONFIG.tile_kv - 1, last)
    return may_see(reach, b, heads, queries, tl.maximum(kv_first, 0), tl.maximum(kv_last, 0), CONFIG)


@jit
def _greatest(x):
    if len(x.shape) == 1:
        x = tl.max(x, 0)
    return x


@jit
def key_steps(reach, b, queries, length, CONFIG: tl.constexpr):
    """For one request or many: the steps that a list may take, and the range of the tiles that are seen beside it."""
    start = length * 0
    listed, stop = start, tl.cdiv(length, CONFIG.tile_kv) * CONFIG.has_range
    if CONFIG.block > 0:
        listed = tl.cdiv(tl.minimum(reach.entries, tl.cdiv(length, CONFIG.block)) * CONFIG.block, CONFIG.tile_kv)
    if CONFIG.is_invariant:
        listed = tl.cdiv(listed, SEGMENT_KEYS // CONFIG.tile_kv) * (SEGMENT_KEYS // CONFIG.tile_kv)
    elif reach.marks.ends.dtype.is_ptr():
        tiles, start, stop = stop, stop, start
        for section in tl.static_range(SECTIONS):
            ends = reach.marks.ends + (b * SECTIONS + section) * 2
            start, stop = tl.minimum(start, tl.load(ends)), tl.maximum(stop, tl.load(ends + 1))
        stop = tl.minimum(stop, tiles)
    elif CONFIG.has_mask and CONFIG.has_range and not (CONFIG.is_paged and CONFIG.shows_prefix):
        # Cut from both ends whatever the bounds prove hidden, in steps that halve.
        tiles, heads, ends = stop, (0, CONFIG.team * CONFIG.teams - 1), (start, tl.maximum(queries - 1, 0))
        is_tight = _may_see_tiles(reach, b, heads, ends, start, start + 1, length, CONFIG)
        is_tight &= _may_see_tiles(reach, b, heads, ends, stop - 1, stop, length, CONFIG)
        span = tl.where(is_tight, 0, tiles)
        widest = _greatest(span)
        while widest > 0:
            step = (span + 1) // 2
            front, back = tl.minimum(start + step, tiles), tl.maximum(stop - step, 0)
            start = tl.where(_may_see_tiles(reach, b, heads, ends, start, front, length, CONFIG), start, front)
            stop = tl.where(_may_see_tiles(reach, b, heads, ends, back, stop, length, CONFIG), stop, back)
            span, widest = span - step, widest // 2
    return listed, start, tl.maximum(start, stop)


@jit
def _find(reach, b, heads, queries, start, stop, length, lanes, IS_SEEN: tl.constexpr, CONFIG: tl.constexpr):
    found = stop
    while start < found:
        tile = start + lanes
        is_seen = _may_see_tiles(reach, b, heads, queries, tile, tile + 1, length, CONFIG)
        if reach.marks.tiles.dtype.is_ptr():
            is_seen &= tl.load(reach.marks.tiles + b * reach.marks.stride + tile, tile < stop, 0) != 0
        found = tl.min(tl.where(is_seen if IS_SEEN else ~is_seen, tl.minimum(tile, stop), stop), 0)
        start += LANES
    return found


@jit
def next_run(reach, b, heads, queries, start, stop, length, lanes, CONFIG: tl.constexpr):
    """The first run of tiles between `start` and `stop` that those heads and queries may see; else `stop` twice."""
    if CONFIG.has_mask:
        if not CONFIG.shows_prefix:
            start = _find(reach, b, heads, queries, start, stop, length, lanes, True, CONFIG)
        end = _find(reach, b, heads, queries, start, stop, length, lanes, False, CONFIG)
        start, stop = tl.where(end > start, start, stop), tl.where(end > start, end, stop)
    return start, stop


@jit
def mark_tiles(reach, q_lengths, kv_lengths, most_queries, operands, V: tl.constexpr, CONFIG: tl.constexpr):
    """One program for each section of each request."""
    await_predecessor(CONFIG.overlaps)
    TILES: tl.constexpr = _MARKED_KEYS // CONFIG.tile_kv
    b, section = tl.program_id(0) // SECTIONS, tl.program_id(0) % SECTIONS
    queries, length = read_lengths(q_lengths, b, b >= 0), read_lengths(kv_lengths, b, b >= 0)
    heads = CONFIG.team * CONFIG.teams if CONFIG.is_per_head else 1
    is_tested = queries <= tl.minimum(MOST_MARKED_ROWS // heads, most_queries)
    tiles = tl.cdiv(length, CONFIG.tile_kv)
    share = tl.cdiv(tiles, SECTIONS)
    start, stop, end = tiles, 0, tl.minimum((section + 1) * share, tiles)
    for first in range(section * share, end, TILES):
        tile = first + tl.arange(0, TILES)
        kv_idx = tile[:, None] * CONFIG.tile_kv + tl.arange(0, CONFIG.tile_kv)[None, :]
        is_visible = (kv_idx >= 0) & ~is_tested
        for h in range(tl.where(is_tested, heads, 0)):
            shared = V.shared(operands, b, tl.cast(h, tl.int32))
            cols = V.keys(shared, kv_idx)
            for q_idx in range(queries):
                is_visible |= V.mask(shared, V.queries(shared, tl.cast(q_idx, tl.int32)), cols)
        is_marked = (tl.max((is_visible & (kv_idx < length)).to(tl.int32), 1) != 0) & (tile < end)
        tl.store(reach.marks.tiles + b * reach.marks.stride + tile, is_marked.to(tl.int8), tile < end)
        start = tl.minimum(start, tl.min(tl.where(is_marked, tile, tiles), 0))
        stop = tl.maximum(stop, tl.max(tl.where(is_marked, tile + 1, 0), 0))
    tl.store(reach.marks.ends + tl.program_id(0) * 2, start)
    tl.store(reach.marks.ends + tl.program_id(0) * 2 + 1, stop)
