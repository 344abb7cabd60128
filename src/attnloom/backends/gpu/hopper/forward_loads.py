"""The warps of the forward pass that plan items and fill shared memory, and the channels that they fill."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnloom.backends.gpu import requests
from attnloom.backends.gpu.hopper import rows, strips
from attnloom.backends.gpu.hopper.dequantise import tile_scales
from attnloom.backends.gpu.hopper.registers import PART, uniform
from attnloom.backends.gpu.hopper.rings import Ring, post, read, slot, wait_empty
from attnloom.backends.gpu.hopper.strips import Span
from attnloom.backends.gpu.hopper.visibility import UNPOOLED, checked_if_uniform, first_place
from attnloom.backends.gpu.hopper.work import (
    STOP,
    Queue,
    ask_for_next,
    draw_one_each,
    kind_of,
    locate,
    next_run,
    post_item,
    take_item,
    wait_until_asked,
)
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, FULL_RUNS, PARTIAL_RUNS, schedule_row


class Keys(NamedTuple):
    k: Any
    v: Any
    tokens: Any
    scales: Any  # of k and of v, if they have 8 bits
    group: Any


class Channels(NamedTuple):
    items: Ring
    requests: Any  # a second message for each item of a paged call, with the fields below
    gate: Any
    q: Ring
    k: Ring
    v: Ring
    steps: Any  # a message for each step: its first key and its kind
    staged: Any  # k and v, if they have 8 bits
    offsets: Any  # if keys are copied row by row
    out: Any


_ROW, _FIRST_TOKEN, _Q_LENGTH, _KV_LENGTH = (gl.constexpr(field) for field in range(4))


@gluon.jit
def query_span(channels, masking, item, b, C: gl.constexpr):
    if C.is_paged:
        span = Span(b, read(channels.requests, item, _FIRST_TOKEN), read(channels.requests, item, _Q_LENGTH))
    else:
        span = Span(b, b, masking.row_length)
    return span


@gluon.jit
def key_count(channels, masking, item, C: gl.constexpr):
    return read(channels.requests, item, _KV_LENGTH) if C.is_paged else masking.column_length


@gluon.jit
def plan(channels, q, tokens, queue, masking, C: gl.constexpr):
    PARTS: gl.constexpr = C.tiles.parts
    if C.is_paged:
        tiles = uniform(gl.load(queue.schedule.rows + requests.ROWS_IN_USE))
        tail = gl.minimum(gl.cdiv(queue.tail, gl.maximum(tiles, 1) * queue.together) * queue.together, queue.heads)
        queue = Queue(queue.counter, queue.schedule, queue.heads, queue.all_heads, tiles, queue.together, tail)
    item, number = 0, gl.program_id(0)
    while number < queue.all_heads * queue.tiles:
        b, h, tile = locate(queue, number, 1, C.ordering)
        row = schedule_row(queue.schedule, b, h, tile)
        span = Span(b, b, masking.row_length)
        if C.is_paged:
            b = gl.load(row + requests.REQUEST)
            span = Span(b, gl.load(row + requests.FIRST_TOKEN), gl.load(row + requests.Q_LENGTH))
            post(channels.requests, item, (tile, span.first, span.length, gl.load(row + requests.KV_LENGTH)))
            tile = gl.load(row + requests.TILE)
        post_item(channels.items, item, b, h, tile, gl.maximum(gl.load(row + ALL_TILES), 1))
        wait_empty(channels.q, item)
        at = slot(channels.q, item)
        mbarrier.expect(channels.q.full.index(at), PARTS * PART * C.tiles.width * 2)
        for part in gl.static_range(PARTS):
            found = strips.locate(tokens, span, (tile * PARTS + part) * PART, PART, q.descriptor.block_shape[-2])
            strips.load(
                q, h, found, channels.q.full.index(at), channels.q.buffers, at * PARTS + part, PART, C.tiles.width
            )
        wait_until_asked(channels.gate, item)
        item, number = item + 1, gl.num_programs(0) + draw_one_each(queue)
    post_item(channels.items, item, 0, 0, 0, STOP)


@gluon.jit
def stream(channels, keys, schedule, masking, C: gl.constexpr):
    item, step, pool = 0, 0, masking.pool
    b, h, tile, steps = take_item(channels.items, item)
    while steps != STOP:
        number = read(channels.requests, item, _ROW) if C.is_paged else tile
        row, place = schedule_row(schedule, b, h, number), first_place(pool, b, h, number)
        span, kv_head = Span(b, b, key_count(channels, masking, item, C)), h // keys.group
        partial_runs, full_runs = gl.load(row + PARTIAL_RUNS), gl.load(row + FULL_RUNS)
        stop_place, stop_step = place + pool.share, step + steps
        while step < stop_step:
            # An item needs a step. If it has no run, it gets the first tile, all of which the mask hides.
            is_blank = partial_runs + full_runs == 0
            start, stop, is_partial = 0, 1, is_blank
            if not is_blank:
                start, stop, is_partial, partial_runs, full_runs = next_run(
                    row, schedule.capacity, partial_runs, full_runs
                )
            while stop > start:
                stop -= 1
                kind = gl.where(is_blank, UNPOOLED, kind_of(is_partial, place, stop_place))
                kind = checked_if_uniform(kind, masking, b, h, tile * C.tiles.queries, stop * C.tiles.keys, C)
                ask_for_next(channels.gate, steps, stop_step - step)
                _load_step(channels, keys, step, span, kv_head, stop * C.tiles.keys, kind, C)
                step, place = step + 1, place + is_partial.to(gl.int32)
        item += 1
        b, h, tile, steps = take_item(channels.items, item)


@gluon.jit
def _load_step(channels, keys, step, span, kv_head, first_key, kind, C: gl.constexpr):
    if C.strip:
        found = strips.locate(keys.tokens, span, first_key, C.tiles.keys, C.strip, C.page_size)
    else:
        place = first_key + gl.arange(0, C.tiles.keys, gl.BlockedLayout([1], [32], [1], [0]))
        page, at = strips.page_of(keys.tokens, span, place, C.page_size)
        found = page, at, place < span.length
    if C.tiles.dequantises:
        rings = channels.staged[0].ring, channels.staged[1].ring
        k_scales = tile_scales(keys.scales[0], keys.tokens, span, kv_head, first_key, C)
        v_scales = tile_scales(keys.scales[1], keys.tokens, span, kv_head, first_key, C)
    else:
        rings = channels.k, channels.v
    wait_empty(rings[0], step)
    post(channels.steps, step, (first_key, kind))
    if C.tiles.dequantises:
        channels.staged[0].scales.store(k_scales)
    _fill(channels, rings[0], step, keys.k, kv_head, found, C.tiles.width, C)
    wait_empty(rings[1], step)
    if C.tiles.dequantises:
        channels.staged[1].scales.store(v_scales)
    _fill(channels, rings[1], step, keys.v, kv_head, found, C.tiles.v_width, C)


@gluon.jit
def _fill(channels, ring, step, array, kv_head, found, WIDTH: gl.constexpr, C: gl.constexpr):
    full = ring.full.index(slot(ring, step))
    if C.strip:
        mbarrier.expect(full, C.tiles.keys * WIDTH * array.descriptor.dtype.primitive_bitwidth // 8)
        strips.load(array, kv_head, found, full, ring.buffers, slot(ring, step), C.tiles.keys, WIDTH)
    else:
        rows.load(array, kv_head, found, channels.offsets, full, ring.buffers, slot(ring, step), WIDTH)
