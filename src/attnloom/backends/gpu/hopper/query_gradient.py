"""How the backward pass sums dQ, which gets a share from every tile of keys.

The shares are added in float32 by bulk copies. A spare warp zeroes the sums ahead of the work, and rounds each unit's
once it is finished, so dQ needs no kernel before the main one and none after. In deterministic mode each share waits
for its turn, which `Ranks` gives, and the first is stored instead of added.

The sums lie as `[stream, token // 64, dim // 8, token % 64, dim % 8]`. In that order a warp writes its part of
an accumulator to shared memory without a bank conflict.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnloom.backends.gpu.hopper.division import batch_and_head
from attnloom.backends.gpu.hopper.items import division_of, queue_of, streams_of, unit_of
from attnloom.backends.gpu.hopper.registers import PART, opaque, uniform
from attnloom.backends.gpu.hopper.rings import (
    instruction,
    read,
    release,
    tma_add,
    tma_store,
    wait_empty,
    wait_full,
)
from attnloom.backends.gpu.hopper.work import STOP, draw, take_item

LINE = gl.constexpr(256)  # bulk copies see the sums as lines of this many
_EARLY, _LATE, _ZEROED = (gl.constexpr(i) for i in range(3))


class Sums(NamedTuple):
    lines: Any  # a descriptor, whose block is one warpgroup's piece of a share
    added: Any  # if deterministic, the shares that each tile of queries has so far
    zeroed: Any  # if not, the tiles of queries that are ready, for each unit
    finished: Any  # for each unit, the items whose shares are all in place
    q_tiles: Any


class Ranks(NamedTuple):
    """For a deterministic sum: how many tiles of keys before this one visit a tile of queries."""

    table: Any  # [copy, tile of keys, tile of queries]
    batch_stride: Any
    head_stride: Any


class Rounding(NamedTuple):
    sums: Any
    dq: Any
    strides: Any
    q_len: Any
    dim: Any
    counters: Any  # of the tiles drawn to be rounded, early and late, and to be zeroed


@gluon.jit
def slope_factor(operands, C: gl.constexpr):
    """What dQ and dK still have to be multiplied by. It is the same for every batch entry and head."""
    return C.variant.factors(C.variant.shared(operands, gl.to_tensor(0), gl.to_tensor(0)))[1]


@gluon.jit
def wait_for_staging(staging, n, condition):
    """Until piece n of dQ may be staged. The warpgroups take turns, each with one buffer, whatever the ring's size."""
    wait_empty(staging, n + (staging.full.shape[0] - 2), condition)


@gluon.jit
def stage(staging, piece, condition, OWN: gl.constexpr):
    if condition:
        lines = piece.reshape([PART, piece.shape[1] // 8, 8]).permute((1, 0, 2))
        staging.buffers.index(OWN).store(lines.reshape([staging.buffers.shape[1], LINE]))


@gluon.jit
def add_shares(items, messages, staging, sums, ranks, work, C: gl.constexpr, ADDER: gl.constexpr):
    """A share that has a fixed turn takes longer than a step to land and be announced, so then two warps alternate."""
    PIECES: gl.constexpr = C.tiles.pieces
    item, first_step, division = 0, 0, division_of(work.streams)
    _, part, kv_tile, steps = take_item(items, item)
    while steps != STOP:
        unit = part >> division.cut_bits
        if C.measures:
            steps = 0
        if not C.is_deterministic:
            first_stream, stop_stream = streams_of(work.streams, division, unit)
            _wait_for(sums.zeroed + unit, (stop_stream - first_stream) * sums.q_tiles, 100)
            instruction("fence.acq_rel.gpu; fence.proxy.async.global;")
        for step in range(first_step + (first_step + ADDER) % C.adders, first_step + steps, C.adders):
            wait_full(staging, PIECES * step)
            stream, q_tile = read(messages, step, 0), read(messages, step, 1)
            tile, rank = stream * sums.q_tiles + q_tile, 1
            if C.is_deterministic:
                b, h = batch_and_head(work.streams, stream)
                copy = ranks.table + (b * ranks.batch_stride + h * ranks.head_stride)
                rank = uniform(gl.load(copy + (kv_tile.to(gl.int64) * sums.q_tiles + q_tile)))
                _wait_for(sums.added + tile, rank, 20)
            for piece in gl.static_range(PIECES):
                n = PIECES * step + piece
                wait_full(staging, n)
                line = (PIECES * tile + piece) * sums.lines.block_shape[0]
                if piece < C.used_pieces:
                    if rank == 0:
                        tma_store(sums.lines, [line, 0], staging.buffers.index(piece % 2))
                    else:
                        tma_add(sums.lines, [line, 0], staging.buffers.index(piece % 2))
                    tma.store_wait(0)
                release(staging, n)
            if C.is_deterministic:
                _announce(sums.added + tile)
        _announce(sums.finished + unit)
        item, first_step = item + 1, first_step + steps
        _, part, kv_tile, steps = take_item(items, item)


@gluon.jit
def _announce(counter):
    """Count one more once this warp's writes have reached L2. `store_wait` waits only until bulk copies have left."""
    instruction("cp.async.bulk.wait_group 0; fence.proxy.async.global; bar.warp.sync -1;")
    gl.atomic_add(counter, 1, sem="release")


@gluon.jit
def _peek(counter):
    return uniform(gl.load(counter, volatile=True))


@gluon.jit
def _wait_for(counter, least, PAUSE: gl.constexpr):
    """Whatever is then read or added must bypass L1, since this does not invalidate it."""
    while _peek(counter) < least:
        instruction(gl.constexpr(f"nanosleep.u32 {PAUSE};"))


@gluon.jit
def _early_tiles(sums, work, division, C: gl.constexpr):
    """Those of the units that finish while there is other work."""
    queue = queue_of(work, division, C)
    return streams_of(work.streams, division, (queue.all_heads - queue.tail) >> division.cut_bits)[0] * sums.q_tiles


@gluon.jit
def zero_and_round(sums, rounding, work, operands, C: gl.constexpr):
    """The spare warp's chores. It is slow, so it stops when the items run out, and leaves the rest to `round_rest`."""
    SIZE: gl.constexpr = C.tiles.queries * C.width
    tile, division = draw(rounding.counters + _ZEROED), division_of(work.streams)
    while tile < work.streams.count * sums.q_tiles:
        for start in range(0, SIZE, 1024):
            offsets = start + gl.arange(0, 1024, gl.BlockedLayout([4], [32], [1], [0]))
            gl.store(rounding.sums + tile.to(gl.int64) * SIZE + offsets, 0.0)
        _announce(sums.zeroed + unit_of(work.streams, division, tile // sums.q_tiles))
        tile = draw(rounding.counters + _ZEROED)
    early, items = _early_tiles(sums, work, division, C), queue_of(work, division, C).all_heads * work.kv_tiles
    tile = draw(rounding.counters + _EARLY)
    while tile < early:
        _round(sums, rounding, work, division, operands, tile, C, 4, 64)
        tile = early
        if _peek(work.counter) < items:
            tile = draw(rounding.counters + _EARLY)


@gluon.jit
def round_rest(sums, rounding, work, operands, C: gl.constexpr):
    division = division_of(work.streams)
    early = _early_tiles(sums, work, division, C)
    for counter in range(_EARLY, _LATE + 1):
        first = gl.where(counter == _LATE, early, 0)
        stop = gl.where(counter == _LATE, work.streams.count * sums.q_tiles, early)
        tile = first + draw(rounding.counters + counter)
        while tile < stop:
            _round(sums, rounding, work, division, operands, tile, C, PART, C.width)
            tile = first + draw(rounding.counters + counter)


@gluon.jit
def _round(sums, rounding, work, division, operands, tile, C: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Write one tile of dQ once its unit is finished, in blocks that the registers hold."""
    WIDTH: gl.constexpr = C.width
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    stream, first_query = tile // sums.q_tiles, tile % sums.q_tiles * C.tiles.queries
    items = work.kv_tiles << division.cut_bits
    _wait_for(sums.finished + unit_of(work.streams, division, stream), items * C.adders, 500)
    has_sum = _peek(sums.added + tile) != 0 if C.is_deterministic else True
    scale = slope_factor(operands, C)
    source = rounding.sums + tile.to(gl.int64) * (C.tiles.queries * WIDTH)
    b, h = batch_and_head(work.streams, stream)
    target = rounding.dq + (b * rounding.strides[0] + h * rounding.strides[1])
    for block in range(opaque(gl.to_tensor(C.tiles.queries // ROWS * (WIDTH // COLUMNS)))):
        rows = opaque(block // (WIDTH // COLUMNS) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
        columns = block % (WIDTH // COLUMNS) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        lines = source + ((rows >> 6) * (PART * WIDTH) + (rows & (PART - 1)) * 8)
        values = gl.load(lines + (columns // 8 * (PART * 8) + columns % 8), has_sum, 0.0, cache_modifier=".cg")
        is_inside = (first_query + rows < rounding.q_len) & (columns < rounding.dim)
        addresses = target + (first_query + rows) * rounding.strides[2] + columns
        gl.store(addresses, (values * scale).to(rounding.dq.dtype.element_ty), is_inside)
