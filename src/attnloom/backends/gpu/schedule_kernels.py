"""The kernels that class tiles, and the layout of their result.

Each tile of the side that stays in place has a row of int32s, which lists the other side's tiles as runs. The row
starts with the counts below. From `RUNS` on come `capacity` pairs (start, stop) for partial runs, and then
as many for full runs.
"""

import triton
import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor, run_beside
from attnloom.schedule.plan import TileClass

PARTIAL_TILES = tl.constexpr(0)
ALL_TILES = tl.constexpr(1)
PARTIAL_RUNS = tl.constexpr(2)
FULL_RUNS = tl.constexpr(3)
ORDER = tl.constexpr(4)  # in row i of an ordered schedule, the tile with the i-th most work
COUNTER = tl.constexpr(5)  # 0, for a persistent kernel to draw its work from, and to leave as it was
EXTRA = tl.constexpr(8)  # from here to the runs, a paged call says whose the row is
RUNS = tl.constexpr(16)

ORDER_WINDOW = tl.constexpr(1024)  # tiles are sorted among this many neighbours, which keeps the work linear
ORDER_BLOCK = tl.constexpr(8)

CHUNK = tl.constexpr(128)  # tiles that are classed at once
COARSE_TILES = tl.constexpr(512)  # beyond this many, whole chunks are bounded first, and empty ones are skipped

_EMPTY, _PARTIAL, _FULL = (tl.constexpr(int(kind)) for kind in TileClass)
_NONE = tl.constexpr(2**31 - 1)
_ONE_RUN = tl.constexpr(2**15)  # one sum counts partial runs in its low bits, and full ones in units of this
_SAMPLES = tl.constexpr(16)


@jit
def schedule_row(schedule, b, h, tile):
    return schedule.rows + (b * schedule.batch_stride + h * schedule.head_stride + tile * schedule.row_length)


@triton.constexpr_function
def _whole_block(size):
    return 1 << (size - 1).bit_length()


@jit
def _locate(tiles, head_copies):
    copy = tl.program_id(0) // tiles
    return copy // head_copies, copy % head_copies, tl.program_id(0) % tiles


@jit
def _ends(tile, length, TILE: tl.constexpr):
    return tile * TILE, tl.minimum(tile * TILE + TILE, length) - 1


@jit
def _tokens(first, last, TILE: tl.constexpr):
    """Past the tile's end the last token repeats, which changes no extreme."""
    return tl.minimum(first + tl.arange(0, _whole_block(TILE)), last)


@jit
def _summary(operands, b, h, tile, length, PLAN: tl.constexpr, TILE: tl.constexpr, OF_KEYS: tl.constexpr):
    first, last = _ends(tile, length, TILE)
    if OF_KEYS:
        summary = PLAN.summarise_keys(operands, b, h, first, last, _tokens(first, last, TILE))
    else:
        summary = PLAN.summarise_queries(operands, b, h, first, last, _tokens(first, last, TILE))
    return summary


@jit
def _ordered(bits, IS_LOW: tl.constexpr):
    """Between a summary's bits and an unsigned number that grows as the summary widens, from 0. Its own inverse."""
    return bits ^ (2**63 - 1 if IS_LOW else 2**63)


@jit
def survey(
    operands, summaries, length, head_copies,
    PLAN: tl.constexpr, TILE: tl.constexpr, OF_KEYS: tl.constexpr, KINDS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Store the summaries of each tile, and merge them into its chunk's. A pass over the keys also fills the spans."""
    await_predecessor(OVERLAPS)
    tiles = tl.cdiv(length, TILE)
    b, h, tile = _locate(tiles, head_copies)
    summary = _summary(operands, b, h, tile, length, PLAN, TILE, OF_KEYS)
    if OF_KEYS:
        PLAN.mark_spans(operands, b, h, _tokens(summary[0], summary[1], TILE), length)
    for i in tl.static_range(tl.constexpr(KINDS.count)):
        line = (b * head_copies + h).to(tl.int64) * KINDS.count + i
        tl.store(summaries.of_tiles + line * tiles + tile, summary[2 + i])
        if tiles > COARSE_TILES:
            width = _ordered(summary[2 + i].to(tl.int64).to(tl.uint64, bitcast=True), KINDS.lows >> i & 1)
            tl.atomic_max(summaries.of_chunks + line * tl.cdiv(tiles, CHUNK) + tile // CHUNK, width, sem="relaxed")


@jit
def _next_chunk(
    operands, b, h, own, summaries, line, chunk, other_length,
    PLAN: tl.constexpr, OTHER_TILE: tl.constexpr, BY_KEYS: tl.constexpr, KINDS: tl.constexpr,
):  # fmt: skip
    """The first from `chunk` on that is not proved empty, or the number of chunks."""
    chunks = tl.cdiv(other_length, OTHER_TILE * CHUNK)
    found = chunks
    while (chunk < chunks) & (found == chunks):
        other = tl.minimum(chunk + tl.arange(0, CHUNK), chunks - 1)
        theirs = _ends(other, other_length, OTHER_TILE * CHUNK)
        for i in tl.static_range(tl.constexpr(KINDS.count)):
            width = tl.load(summaries.of_chunks + (line + i) * chunks + other)
            theirs += (_ordered(width, KINDS.lows >> i & 1).to(tl.int64, bitcast=True),)
        queries, keys = _in_order(own, theirs, BY_KEYS)
        found = tl.min(tl.where(PLAN.bounds(operands, b, h, queries, keys)[0], other, chunks), 0)
        chunk += CHUNK
    return found


@jit
def classify(
    operands, schedule, summaries, length, other_length, head_copies,
    PLAN: tl.constexpr, TILE: tl.constexpr, OTHER_TILE: tl.constexpr, BY_KEYS: tl.constexpr, KINDS: tl.constexpr,
    SCAN_ROWS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_predecessor(OVERLAPS)
    b, h, tile = _locate(tl.cdiv(length, TILE), head_copies)
    classify_row(
        operands, schedule_row(schedule, b, h, tile), schedule.capacity, summaries, b, h, head_copies, tile, length,
        other_length, other_length, PLAN, TILE, OTHER_TILE, BY_KEYS, KINDS, SCAN_ROWS,
    )  # fmt: skip


@jit
def classify_row(
    operands, row, capacity, summaries, b, h, head_copies, tile, length, other_length, surveyed_length,
    PLAN: tl.constexpr, TILE: tl.constexpr, OTHER_TILE: tl.constexpr, BY_KEYS: tl.constexpr, KINDS: tl.constexpr,
    SCAN_ROWS: tl.constexpr,
):  # fmt: skip
    """Write one row. `summaries` are those of the other side, up to a length that may pass this entry's own."""
    own = _summary(operands, b, h, tile, length, PLAN, TILE, BY_KEYS)
    others, line = tl.cdiv(other_length, OTHER_TILE), (b * head_copies + h).to(tl.int64) * KINDS.count
    surveyed = tl.cdiv(surveyed_length, OTHER_TILE)
    kind, partial_runs, full_runs = _EMPTY, 0, 0  # the class of the latest tile, and the runs that have begun
    nothing = tl.zeros([CHUNK], tl.int32)
    partial_tiles, all_tiles, kept_runs, surplus_start, surplus_stop = (
        nothing,
        nothing,
        nothing,
        nothing + others,
        nothing,
    )
    chunk = 0
    while (chunk * CHUNK < others) | (kind != _EMPTY):  # an empty tile past the end closes the last run
        if (others > COARSE_TILES) & (kind == _EMPTY):
            chunk = _next_chunk(
                operands, b, h, own, summaries, line, chunk, surveyed_length, PLAN, OTHER_TILE, BY_KEYS, KINDS
            )
        lane = tl.arange(0, CHUNK)
        place = chunk * CHUNK + lane
        other = tl.minimum(place, others - 1)
        theirs = _ends(other, other_length, OTHER_TILE)
        for i in tl.static_range(tl.constexpr(KINDS.count)):
            theirs += (tl.load(summaries.of_tiles + (line + i) * surveyed + other),)
        queries, keys = _in_order(own, theirs, BY_KEYS)
        sometimes, always = PLAN.bounds(operands, b, h, queries, keys)
        classes = tl.where((place < others) & sometimes, tl.where(always, _FULL, _PARTIAL), _EMPTY)
        if SCAN_ROWS > 0:  # noqa: SIM102
            if tl.max(tl.where(PLAN.is_settled(operands, b, h, queries, keys), _EMPTY, classes) & _PARTIAL, 0) != 0:
                classes = _refine(
                    operands, b, h, classes, place, own, theirs, other_length,
                    PLAN, TILE, OTHER_TILE, BY_KEYS, SCAN_ROWS,
                )  # fmt: skip
        classes = tl.where(place < other_length // OTHER_TILE, classes, tl.minimum(classes, _PARTIAL))
        before = tl.where(lane == 0, kind, tl.gather(classes, tl.maximum(lane - 1, 0), 0))
        begins = tl.where(classes != before, tl.where(classes == _FULL, _ONE_RUN, classes), 0)
        begun = tl.cumsum(begins, 0)
        partial_run, full_run = partial_runs + begun % _ONE_RUN, full_runs + begun // _ONE_RUN
        # From the first run that has no room, all are surplus. One partial run is left for them.
        is_kept = (partial_run < capacity) & (full_run <= capacity)
        was_kept = (partial_run - begins % _ONE_RUN < capacity) & (full_run - begins // _ONE_RUN <= capacity)
        runs = row + RUNS - 2 + 2 * partial_run, row + RUNS - 2 + 2 * (capacity + full_run)
        tl.store(tl.where(classes == _FULL, runs[1], runs[0]), place, (begins != 0) & is_kept)
        tl.store(
            tl.where(before == _FULL, runs[1], runs[0]) + 1, place, (classes != before) & (before != _EMPTY) & was_kept
        )
        kept_runs += tl.where(is_kept, begins, 0)
        partial_tiles += (is_kept & (classes == _PARTIAL)).to(tl.int32)
        all_tiles += (is_kept & (classes != _EMPTY)).to(tl.int32)
        is_surplus = ~is_kept & (classes != _EMPTY)
        surplus_start = tl.where(is_surplus, tl.minimum(surplus_start, place), surplus_start)
        surplus_stop = tl.where(is_surplus, place + 1, surplus_stop)
        last = tl.sum(tl.where(lane == CHUNK - 1, begun * 4 + classes, 0), 0)
        kind, partial_runs, full_runs = last % 4, partial_runs + last // 4 % _ONE_RUN, full_runs + last // 4 // _ONE_RUN
        chunk += 1
    surplus = 0
    if (partial_runs >= capacity) | (full_runs > capacity):
        start, stop, kept = tl.min(surplus_start, 0), tl.max(surplus_stop, 0), tl.sum(kept_runs, 0)
        surplus, partial_runs, full_runs = stop - start, kept % _ONE_RUN + 1, kept // _ONE_RUN
        tl.store(row + RUNS + 2 * partial_runs - 2, start)
        tl.store(row + RUNS + 2 * partial_runs - 1, stop)
    tl.store(row + PARTIAL_TILES, tl.sum(partial_tiles, 0) + surplus)
    tl.store(row + ALL_TILES, tl.sum(all_tiles, 0) + surplus)
    tl.store(row + PARTIAL_RUNS, partial_runs)
    tl.store(row + FULL_RUNS, full_runs)
    tl.store(row + COUNTER, 0)


@jit
def _in_order(own, theirs, BY_KEYS: tl.constexpr):
    """The queries' value, then the keys'."""
    if BY_KEYS:  # noqa: SIM108
        pair = theirs, own
    else:
        pair = own, theirs
    return pair


@jit
def _refine(
    operands, b, h, classes, place, own, theirs, other_length,
    PLAN: tl.constexpr, TILE: tl.constexpr, OTHER_TILE: tl.constexpr, BY_KEYS: tl.constexpr, SCAN_ROWS: tl.constexpr,
):  # fmt: skip
    """Class the undecided tiles exactly. Most that are truly partial show it at a few pairs, and need no scan."""
    sample, ends = tl.arange(0, _SAMPLES)[:, None], (theirs[0][None, :], theirs[1][None, :])
    q_idx, kv_idx = _in_order(_sampled(own, sample, 0), _sampled(ends, sample, 1), BY_KEYS)
    seen = tl.sum(tl.zeros([_SAMPLES, CHUNK], tl.int32) + PLAN.visible(operands, b, h, q_idx, kv_idx).to(tl.int32), 0)
    pending = tl.where((classes == _PARTIAL) & (seen % _SAMPLES == 0), place, _NONE)
    other = tl.min(pending, 0)
    while other != _NONE:
        if BY_KEYS:
            exact = _scan(operands, b, h, _ends(other, other_length, OTHER_TILE), own, PLAN, SCAN_ROWS, TILE)
        else:
            exact = _scan(operands, b, h, own, _ends(other, other_length, OTHER_TILE), PLAN, SCAN_ROWS, OTHER_TILE)
        classes = tl.where(place == other, exact, classes)
        other = tl.min(tl.where(place > other, pending, _NONE), 0)
    return classes


@jit
def _sampled(ends, sample, SIDE: tl.constexpr):
    """A token of a tile. The first four samples are its corners."""
    inside = ends[0] + ((ends[1] - ends[0]) * (sample * (157 if SIDE else 97) & 255) >> 8)
    return tl.where(sample < 4, tl.where(sample >> SIDE & 1 == 1, ends[1], ends[0]), inside)


@jit
def _scan(operands, b, h, queries, keys, PLAN: tl.constexpr, ROWS: tl.constexpr, TILE_KV: tl.constexpr):
    kv_idx = _tokens(keys[0], keys[1], TILE_KV)[None, :]
    found = tl.zeros([ROWS, _whole_block(TILE_KV)], tl.int32)  # 1 for a visible pair, 2 for a hidden one
    for first in range(queries[0], queries[1] + 1, ROWS):
        q_idx = _tokens(first, queries[1], ROWS)[:, None]
        found |= tl.where(PLAN.visible(operands, b, h, q_idx, kv_idx), 1, 2)
    low, high = tl.min(tl.min(found, 0), 0), tl.max(tl.max(found, 0), 0)
    return tl.where(high == 1, _FULL, tl.where((low == 2) & (high == 2), _EMPTY, _PARTIAL))


@jit
def order(schedule, tiles, head_copies, is_beside, OVERLAPS: tl.constexpr):
    """Sort tiles by falling work: each one counts those that go before it."""
    if is_beside == 0:
        await_predecessor(OVERLAPS)
    run_beside(OVERLAPS)
    b, h, block = _locate(tl.cdiv(tiles, ORDER_BLOCK), head_copies)
    tile = block * ORDER_BLOCK + tl.arange(0, ORDER_BLOCK)
    first = block * ORDER_BLOCK // ORDER_WINDOW * ORDER_WINDOW
    rival = first + tl.arange(0, ORDER_WINDOW)[None, :]
    work = tl.load(schedule_row(schedule, b, h, tile) + ALL_TILES, tile < tiles, 0)[:, None]
    rival_work = tl.load(schedule_row(schedule, b, h, rival) + ALL_TILES, rival < tiles, -1)
    is_before = (rival_work > work) | ((rival_work == work) & (rival < tile[:, None]))
    tl.store(schedule_row(schedule, b, h, first + tl.sum(is_before.to(tl.int32), 1)) + ORDER, tile, tile < tiles)
    await_predecessor(OVERLAPS)
