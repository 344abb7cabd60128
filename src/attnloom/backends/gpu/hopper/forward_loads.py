"""The warps of the forward pass that plan items and fill shared memory, and the channels that they fill."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnloom.backends.gpu import requests
from attnloom.backends.gpu.hopper import rows, splits, strips
from attnloom.backends.gpu.hopper.dequantise import tile_scales
from attnloom.backends.gpu.hopper.registers import PART, uniform
from attnloom.backends.gpu.hopper.rings import Ring, post, read, slot, wait_empty
from attnloom.backends.gpu.hopper.strips import Span
from attnloom.backends.gpu.hopper.visibility import FULL, UNEVEN, UNPOOLED, checked_if_uniform, first_place
from attnloom.backends.gpu.hopper.work import (
    SORTED,
    STOP,
    Queue,
    ask_for_next,
    draw,
    kind_of,
    locate,
    next_run,
    post_item,
    take_item,
    wait_until_asked,
)
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, FULL_RUNS, ORDER, PARTIAL_RUNS, schedule_row


class Keys(NamedTuple):
    arrays: Any  # k and v
    tokens: Any
    scales: Any  # of k and of v, if they have 8 bits
    group: Any


class Channels(NamedTuple):
    items: Ring
    requests: Any  # a second message for each item of a ragged schedule, with the fields below
    splits: Any  # and a third if items are split: see `split_of`, and then the steps of the earlier splits
    gate: Any
    q: Ring  # each part of an item has a slot
    k: Ring
    v: Ring
    steps: Any  # a message for each step: its first key, its kind and `IS_MIXED`. More fit than are in flight
    staged: Any  # k and v, if they have 8 bits
    offsets: Any  # of k and of v, if they are copied row by row
    out: Any


_ROW, _FIRST_TOKEN, _Q_END, _KV_END = (gl.constexpr(field) for field in range(4))
_SHORT = gl.constexpr(2)  # steps, which take no longer than drawing and planning an item
_LIGHT = gl.constexpr(8)  # a tile with this many times fewer steps than the heaviest can run its segments in turn


@gluon.jit
def query_span(channels, masking, item, b, C: gl.constexpr):
    if C.is_ragged:
        span = Span(b, read(channels.requests, item, _FIRST_TOKEN), read(channels.requests, item, _Q_END))
    else:
        span = Span(b, b * 0, masking.row_length)
    return span


@gluon.jit
def key_count(channels, masking, item, C: gl.constexpr):
    return read(channels.requests, item, _KV_END) if C.is_ragged else masking.column_length


@gluon.jit
def split_of(channels, item):
    """The first slot of the item's tile, which split of the tile it is, and how many that has."""
    return read(channels.splits, item, 0), read(channels.splits, item, 1), read(channels.splits, item, 2)


@gluon.jit
def plan(channels, q, tokens, queue, masking, partials, C: gl.constexpr):
    if C.is_ragged:
        tiles = uniform(gl.load(queue.schedule.rows + requests.ROWS_IN_USE))
        tail = gl.minimum(gl.cdiv(queue.tail, gl.maximum(tiles, 1) * queue.together) * queue.together, queue.heads)
        queue = Queue(queue.counter, queue.schedule, queue.heads, queue.all_heads, tiles, queue.together, tail)
    most, divided = _most_splits(queue, partials, C) if C.splits else (1, 0)
    item, waits, number, total = 0, 0, gl.program_id(0), queue.all_heads * queue.tiles + divided * (most - 1)
    while number < total:
        whole, own, room = number // most, number % most, most
        if C.is_invariant and C.splits:  # the late segments, which are the long ones, of every tile go first
            is_divided = number < divided * most
            own, room = gl.where(is_divided, number // gl.maximum(divided, 1), 0), gl.where(is_divided, most, 1)
            whole = number - divided * gl.where(is_divided, own, most - 1)
        b, h, tile = locate(queue, whole, 1, C.ordering)
        h *= C.tiles.heads * C.tiles.group
        row = schedule_row(queue.schedule, b, h, tile)
        if C.splits:
            if C.is_invariant:
                all_steps = splits.segment_steps(row, queue.schedule.capacity, C.tiles.keys)
            else:
                all_steps = splits.even_steps(row, most)
            count = splits.count_of(all_steps)
            is_in_turn = count > room  # then the tile's first number stands for all its splits
            first_slot = gl.where(is_in_turn, gl.program_id(0), gl.num_programs(0) + whole * most)
            stop = gl.where(is_in_turn, gl.where(own == 0, count, 0), gl.minimum(own + 1, count))
            for split in range(uniform(own), uniform(stop)):
                skipped, steps = splits.share_of(all_steps, split)
                post(channels.splits, item, (first_slot, split, count, skipped))
                _begin(channels, q, tokens, masking, row, item, b, h, tile, steps, C)
                item, waits = item + 1, _wait_unless_short(channels, steps, waits)
        else:
            steps = gl.maximum(gl.load(row + ALL_TILES), 1)
            _begin(channels, q, tokens, masking, row, item, b, h, tile, steps, C)
            item, waits = item + 1, _wait_unless_short(channels, steps, waits)
        # There is one draw for each number. The last leaves 0 for the next kernel, which spares a memset.
        drawn = draw(queue.counter)
        gl.store(queue.counter, 0, drawn == total - 1)
        number = gl.num_programs(0) + drawn
    post_item(channels.items, item, 0, 0, 0, STOP)


@gluon.jit
def _ranked_row(queue, rank, C: gl.constexpr):
    row = schedule_row(queue.schedule, 0, 0, rank)
    if C.ordering == SORTED:
        row = schedule_row(queue.schedule, 0, 0, gl.load(row + ORDER))
    return row


@gluon.jit
def _most_splits(queue, partials, C: gl.constexpr):
    """That run side by side, and how many of the queue's first items have them.

    The two ends of the first head's order stand for the heaviest and the lightest tile.
    """
    items = queue.all_heads * queue.tiles
    ends = _ranked_row(queue, 0, C), _ranked_row(queue, gl.maximum(queue.tiles - 1, 0), C)
    first_steps, last_steps = gl.load(ends[0] + ALL_TILES), gl.load(ends[1] + ALL_TILES)
    if C.is_invariant:
        most = 1
        if C.ordering == SORTED:  # noqa: SIM102
            if uniform(queue.all_heads - queue.tail) == 0:
                items = queue.all_heads * _heavy_tiles(queue, first_steps)
        if uniform(((items > 0) & (items <= splits.WAVES * gl.num_programs(0))).to(gl.int32)) != 0:
            heaviest = gl.where(first_steps > last_steps, ends[0], ends[1])
            most = splits.count_of(splits.segment_steps(heaviest, queue.schedule.capacity, C.tiles.keys))
        most = uniform(gl.where(items * most <= partials.slots, most, 1))
    else:
        heaviest, lightest = gl.maximum(first_steps, last_steps), gl.minimum(first_steps, last_steps)
        most = splits.best_count(items, heaviest, lightest, partials.slots)
    return most, items


@gluon.jit
def _heavy_tiles(queue, most_steps):
    """Of a sorted queue. One long request must not make each of many short ones draw a number for every segment."""
    is_tile = splits.lanes() < queue.tiles
    tiles = gl.load(schedule_row(queue.schedule, 0, 0, splits.lanes()) + ORDER, is_tile, 0)
    steps = gl.load(schedule_row(queue.schedule, 0, 0, tiles) + ALL_TILES, is_tile, 0)
    count = splits.count_of(gl.where(_LIGHT * steps > most_steps, steps, 0))
    return gl.where(count == splits.MOST, queue.tiles, count)


@gluon.jit
def _begin(channels, q, tokens, masking, row, item, b, h, tile, steps, C: gl.constexpr):
    """Post an item and load its queries."""
    T: gl.constexpr = C.tiles
    PARTS: gl.constexpr = T.parts
    span, first_query = Span(b, b * 0, masking.row_length), tile * T.queries
    if C.is_ragged:
        b = gl.load(row + requests.REQUEST)
        span = Span(b, gl.load(row + requests.FIRST_TOKEN), gl.load(row + requests.Q_END))
        post(channels.requests, item, (tile, span.first, span.length, gl.load(row + requests.KV_END)))
        first_query = gl.load(row + requests.FIRST_QUERY)
    post_item(channels.items, item, b, h, first_query, steps)
    for part in gl.static_range(PARTS):
        first = first_query + part // T.heads * PART
        found = strips.locate(tokens, span, first, PART, q.descriptor.block_shape[-2])
        at = slot(channels.q, item * PARTS + part)
        full = channels.q.full.index(at)
        wait_empty(channels.q, item * PARTS + part)
        mbarrier.expect(full, PART * C.dims[0] * 2)
        strips.load(q, h + part % T.heads, found, full, channels.q.buffers, at, PART, T.width, C.dims[0])


@gluon.jit
def _wait_unless_short(channels, steps, waits):
    """Returns when the next item is wanted, with the number of waits so far."""
    is_long = uniform(steps) > _SHORT
    if is_long:
        wait_until_asked(channels.gate, waits)
    return waits + is_long.to(gl.int32)


@gluon.jit
def stream(channels, keys, schedule, masking, C: gl.constexpr, OWN: gl.constexpr):
    """Of two streams, the first has the keys and the second the values."""
    item, step, pool = 0, 0, masking.pool
    b, h, first_query, steps = take_item(channels.items, item)
    while steps != STOP:
        number = read(channels.requests, item, _ROW) if C.is_ragged else first_query // C.tiles.queries
        row, place = schedule_row(schedule, b, h, number), first_place(pool, b, h, number)
        span, kv_head = Span(b, b * 0, key_count(channels, masking, item, C)), h // keys.group
        partial_runs, full_runs = gl.load(row + PARTIAL_RUNS), gl.load(row + FULL_RUNS)
        stop_place, stop_step = place + pool.share, step + steps
        to_skip = read(channels.splits, item, 3) if C.splits else 0
        origin, is_mixed = 0, 0
        if C.cuts is not None:
            origin, is_mixed = gl.load(row + requests.FIRST_KEY), gl.load(row + requests.IS_MIXED)
        while step < stop_step:
            # An item needs a step. If it has no run, it gets the first tile, all of which the mask hides.
            is_blank = partial_runs + full_runs == 0
            start, stop, is_partial = 0, 1, is_blank
            if not is_blank:
                start, stop, is_partial, partial_runs, full_runs = next_run(
                    row, schedule.capacity, partial_runs, full_runs
                )
            if C.splits:
                skipped = gl.minimum(to_skip, stop - start)
                stop, place, to_skip = stop - skipped, place + gl.where(is_partial, skipped, 0), to_skip - skipped
                start = gl.maximum(start, stop - (stop_step - step))
            while stop > start:
                stop -= 1
                first_key = origin + stop * C.tiles.keys
                found = _locate_keys(keys.tokens, span, first_key, C)
                if OWN == 0:
                    kind = gl.where(is_blank, UNPOOLED, kind_of(is_partial, place, stop_place))
                    kind = checked_if_uniform(kind, masking, b, h, first_query, first_key, C)
                    kind = gl.where((kind == FULL) & (is_mixed != 0), UNEVEN, kind)
                    ask_for_next(channels.gate, steps, gl.where(steps > _SHORT, stop_step - step, 0))
                    post(channels.steps, step, (first_key, kind) if C.cuts is None else (first_key, kind, is_mixed))
                    _fill(channels, channels.k, keys, step, span, kv_head, first_key, found, C.tiles.width, C, 0)
                if C.streams - 1 == OWN:
                    _fill(channels, channels.v, keys, step, span, kv_head, first_key, found, C.tiles.v_width, C, 1)
                step, place = step + 1, place + is_partial.to(gl.int32)
        item += 1
        b, h, first_query, steps = take_item(channels.items, item)


@gluon.jit
def _locate_keys(tokens, span, first_key, C: gl.constexpr):
    if C.strip:
        found = strips.locate(tokens, span, first_key, C.tiles.keys, C.strip, C.page_size)
    else:
        place = first_key + gl.arange(0, C.tiles.keys, gl.BlockedLayout([1], [32], [1], [0]))
        page, at = strips.page_of(tokens, span, place, C.page_size)
        found = page, at, place < span.length
    return found


@gluon.jit
def _fill(
    channels, ring, keys, step, span, kv_head, first_key, found,
    WIDTH: gl.constexpr, C: gl.constexpr, WHICH: gl.constexpr,
):  # fmt: skip
    array = keys.arrays[WHICH]
    if C.tiles.dequantises:
        ring = channels.staged[WHICH].ring
    if C.has_scales:
        scales = tile_scales(keys.scales[WHICH], keys.tokens, span, kv_head, first_key, C)
    wait_empty(ring, step)
    if C.has_scales:
        channels.staged[WHICH].scales.store(scales)
    full = ring.full.index(slot(ring, step))
    if C.strip:
        mbarrier.expect(full, C.tiles.keys * C.dims[WHICH] * ring.buffers.dtype.primitive_bitwidth // 8)
        strips.load(array, kv_head, found, full, ring.buffers, slot(ring, step), C.tiles.keys, WIDTH, C.dims[WHICH])
    else:
        rows.load(array, kv_head, found, channels.offsets[WHICH], full, ring.buffers, slot(ring, step), WIDTH)
