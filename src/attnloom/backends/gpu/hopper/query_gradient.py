"""How the backward pass sums dQ, which gets a share from every tile of keys.

The shares are added in float32 by bulk copies. A spare warp zeroes the sums just ahead of the work, and each unit's are
rounded soon after it is finished. So dQ needs no kernel before the main one and none after, and with short rows the
sums never leave L2. Narrow dims leave registers for a warpgroup that only rounds. Otherwise the computing ones do it as
a chore between items, while they wait for their keys.

In deterministic mode each share waits for its turn, which `Ranks` gives, and the first is stored instead of added.

The sums lie as `[stream, tile, dim // 8, query, dim % 8]`. In that order a warp writes its part of an
accumulator to shared memory without a bank conflict.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnloom.backends.gpu.hopper import strips
from attnloom.backends.gpu.hopper.division import batch_and_head
from attnloom.backends.gpu.hopper.items import division_of, queue_of, streams_of, tile_and_section, unit_of
from attnloom.backends.gpu.hopper.registers import opaque, uniform
from attnloom.backends.gpu.hopper.rings import (
    instruction,
    read,
    reinterpret,
    release,
    tma_add,
    tma_store,
    wait_empty,
    wait_full,
)
from attnloom.backends.gpu.hopper.work import STOP, draw, take_item

LINE = gl.constexpr(256)  # bulk copies see the sums as lines of this many
_LEAD = gl.constexpr(4)  # zeroing starts one item early for this many of a unit's tiles
NO_CHORE = gl.constexpr(2**30)
_CHORE, _EARLY, _LATE, _ZEROED = (gl.constexpr(i) for i in range(-1, 3))  # all but the first are counters


class Sums(NamedTuple):
    lines: Any  # two descriptors, whose blocks are the even and the odd pieces of a share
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
    tokens: Any  # see `strips`
    q_len: Any
    dim: Any
    counters: Any  # of the tiles drawn to be rounded, early and late, and to be zeroed


@gluon.jit
def slope_factor(operands, C: gl.constexpr):
    """What dQ and dK still have to be multiplied by. It is the same for every batch entry and head."""
    return C.variant.factors(C.variant.shared(operands, gl.to_tensor(0), gl.to_tensor(0)))[1]


@gluon.jit
def wait_for_staging(staging, n, condition):
    """Until piece n of dQ may be staged. The ring may have more barriers than buffers, for two adding warps."""
    wait_empty(staging, n + (staging.full.shape[0] - staging.buffers.shape[0]), condition)


@gluon.jit
def _buffer(staging, index, LINES: gl.constexpr):
    buffers = staging.buffers
    RATIO: gl.constexpr = buffers.shape[1] // LINES
    if RATIO == 1:
        buffer = buffers.index(index)
    else:
        buffer = reinterpret(buffers, gl.float32, [buffers.shape[0] * RATIO, LINES, LINE], buffers.layout).index(
            index * RATIO
        )
    return buffer


@gluon.jit
def stage(staging, piece, condition, index):
    if condition:
        lines = piece.reshape([piece.shape[0], piece.shape[1] // 8, 8]).permute((1, 0, 2))
        LINES: gl.constexpr = piece.shape[0] * piece.shape[1] // LINE
        _buffer(staging, index, LINES).store(lines.reshape([LINES, LINE]))


@gluon.jit
def add_shares(items, messages, staging, sums, ranks, work, C: gl.constexpr, ADDER: gl.constexpr):
    """A share that has a fixed turn takes longer than a step to land and be announced, so then two warps alternate."""
    PIECES: gl.constexpr = C.tiles.dq_pieces
    item, first_step, division = 0, 0, division_of(work.streams)
    _, part, share, steps = take_item(items, item)
    while steps != STOP:
        unit = part >> division.cut_bits
        kv_tile, section = tile_and_section(share, C)
        if C.measures:
            steps = 0
        if not C.is_deterministic:
            first_stream, stop_stream = streams_of(work.streams, division, unit)
            _wait_for(sums.zeroed + unit, (stop_stream - first_stream) * sums.q_tiles, 100)
            instruction("fence.acq_rel.gpu; fence.proxy.async.global;")
        for step in range(first_step + (first_step + ADDER) % C.adders, first_step + steps, C.adders):
            if C.is_deterministic:  # the wait for its turn begins while the share is being found
                wait_full(messages, step)
            else:
                wait_full(staging, PIECES * step)
            stream, q_tile = read(messages.buffers, step, 0), read(messages.buffers, step, 1)
            tile, rank = (stream * sums.q_tiles + q_tile) * C.tiles.sections + section, 1
            if C.is_deterministic:
                b, h = batch_and_head(work.streams, stream)
                copy = ranks.table + (b * ranks.batch_stride + h * ranks.head_stride)
                rank = uniform(gl.load(copy + (kv_tile.to(gl.int64) * sums.q_tiles + q_tile)))
                _wait_for(sums.added + tile, rank, 20)
            for piece in gl.static_range(PIECES):
                n = PIECES * step + piece
                wait_full(staging, n)
                line = (tile * (C.tiles.dq_width // 8) + piece * C.tiles.dq_piece // 8) * (C.tiles.queries * 8 // LINE)
                buffer = _buffer(staging, n & (C.tiles.staged - 1), sums.lines[piece % 2].block_shape[0])
                if rank == 0:
                    tma_store(sums.lines[piece % 2], [line, 0], buffer)
                else:
                    tma_add(sums.lines[piece % 2], [line, 0], buffer)
                tma.store_wait(0)
                release(staging, n)
            if C.is_deterministic:
                _announce(sums.added + tile)
        _announce(sums.finished + unit)
        item, first_step = item + 1, first_step + steps
        _, part, share, steps = take_item(items, item)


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
def zero_ahead(sums, rounding, work, C: gl.constexpr):
    """Just before they are needed, so that the zeros are still in L2."""
    SIZE: gl.constexpr = C.tiles.queries * C.tiles.sums_width
    tile, division, drawn = draw(rounding.counters + _ZEROED), division_of(work.streams), 0
    queue = queue_of(work, division, C)
    body = queue.all_heads - queue.tail
    while tile < work.streams.count * sums.q_tiles:
        unit = unit_of(work.streams, division, tile // sums.q_tiles)
        due = gl.minimum(unit << division.cut_bits, body) * work.kv_tiles * C.tiles.sections
        while drawn < due - division.span * sums.q_tiles // _LEAD:
            instruction("nanosleep.u32 100;")
            drawn = _peek(work.counter)
        for start in range(0, SIZE, 1024):
            offsets = start + gl.arange(0, 1024, gl.BlockedLayout([4], [32], [1], [0]))
            gl.store(rounding.sums + tile.to(gl.int64) * SIZE + offsets, 0.0)
        tile = draw(rounding.counters + _ZEROED)
        _announce(sums.zeroed + unit)


@gluon.jit
def round_early(sums, rounding, work, operands, C: gl.constexpr):
    division = division_of(work.streams)
    early = 0 if C.measures else _early_tiles(sums, work, division, C)
    tile = draw(rounding.counters + _EARLY)
    while tile < early:
        _wait_for_sum(sums, work, division, tile, C)
        _round(sums, rounding, work, operands, tile, C, min(C.tiles.dq_block, 64))
        tile = draw(rounding.counters + _EARLY)


@gluon.jit
def _items(work, division, C: gl.constexpr):
    """Of a unit."""
    return work.kv_tiles * C.tiles.sections << division.cut_bits


@gluon.jit
def _chore_tiles(sums, work, division, C: gl.constexpr):
    """Enough to keep up with the items, and as many for each warpgroup."""
    return 2 * gl.cdiv(division.span * sums.q_tiles, 2 * _items(work, division, C))


@gluon.jit
def _chore_stop(sums, work, division, first, C: gl.constexpr):
    return gl.minimum(first + _chore_tiles(sums, work, division, C), _early_tiles(sums, work, division, C))


@gluon.jit
def draw_chore(sums, rounding, work, division, C: gl.constexpr):
    """Its first tile, its first unit, and the unit after its last."""
    first = uniform(gl.atomic_add(rounding.counters + _EARLY, _chore_tiles(sums, work, division, C), sem="relaxed"))
    stop, streams = _chore_stop(sums, work, division, first, C), work.streams
    stop_unit = gl.where(first < stop, unit_of(streams, division, (stop - 1) // sums.q_tiles) + 1, 0)
    return gl.where(first < stop, first, NO_CHORE), unit_of(streams, division, first // sums.q_tiles), stop_unit


@gluon.jit
def if_ready(chore, sums, work, division, C: gl.constexpr):
    """Its first tile, or `NO_CHORE`. A chore that had to wait might wait for the very item that follows it."""
    first = chore[0]
    for unit in range(uniform(chore[1]), uniform(chore[2])):
        first = gl.where(_peek(sums.finished + unit) < _items(work, division, C) * C.adders, NO_CHORE, first)
    return first


@gluon.jit
def _wait_for_sum(sums, work, division, tile, C: gl.constexpr):
    unit = unit_of(work.streams, division, tile // sums.q_tiles)
    _wait_for(sums.finished + unit, _items(work, division, C) * C.adders, 500)


@gluon.jit
def round_due(sums, rounding, work, operands, chore, is_last, C: gl.constexpr, OWN: gl.constexpr):
    """A warpgroup's half of a chore, and after the last item all that is left. Only then may a sum be unfinished.

    It is one loop, since each copy of `_round` adds a tenth to the time that the kernel takes to compile.
    """
    if (uniform(chore) != NO_CHORE) | is_last:
        division = division_of(work.streams)
        early, tile = _early_tiles(sums, work, division, C), uniform(chore + OWN - 2)
        for source in range(_CHORE if C.has_chores else _EARLY, gl.where(is_last, _LATE, _CHORE) + 1):
            stop = gl.where(source == _LATE, work.streams.count * sums.q_tiles, early)
            stop = gl.where(source == _CHORE, _chore_stop(sums, work, division, chore, C), stop)
            tile = _next_tile(rounding, source, tile, early, C)
            while tile < stop:
                if is_last:
                    _wait_for_sum(sums, work, division, tile, C)
                _round(sums, rounding, work, operands, tile, C, C.tiles.dq_block)
                tile = _next_tile(rounding, source, tile, early, C)


@gluon.jit
def _next_tile(rounding, source, tile, early, C: gl.constexpr):
    if C.has_chores and source == _CHORE:
        tile += 2
    else:
        tile = gl.where(source == _LATE, early, 0) + draw(rounding.counters + source)
    return tile


@gluon.jit
def _round(sums, rounding, work, operands, tile, C: gl.constexpr, COLUMNS: gl.constexpr):
    """Write one tile of dQ, in blocks that the registers hold."""
    WIDTH: gl.constexpr = C.tiles.sums_width
    BLOCKS: gl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    stream, first_query = tile // sums.q_tiles, tile % sums.q_tiles * C.tiles.queries
    has_sum = _peek(sums.added + tile * C.tiles.sections) != 0 if C.is_deterministic else True
    scale = slope_factor(operands, C)
    source = rounding.sums + tile.to(gl.int64) * (C.tiles.queries * WIDTH)
    b, h = batch_and_head(work.streams, stream)
    target = rounding.dq + (b * rounding.strides[0] + h * rounding.strides[1])
    for block in range(opaque(gl.to_tensor(BLOCKS))):
        rows = opaque(gl.arange(0, C.tiles.queries, gl.SliceLayout(1, LAYOUT)))[:, None]
        dims = block * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        lines = source + rows * 8
        values = gl.load(
            lines + (dims // 8 * (C.tiles.queries * 8) + dims % 8), has_sum & (dims < WIDTH), 0.0, cache_modifier=".cg"
        )
        is_own, own = dims < WIDTH, dims
        if C.tiles.sections == 2:  # where they overlap, the second counts
            SECTIONS: gl.constexpr = C.tiles.qk
            is_own &= (dims < SECTIONS.step) | (dims >= SECTIONS.width)
            own = dims - (dims // SECTIONS.width) * (SECTIONS.width - SECTIONS.step)
        _, token, exists = strips.token_at(rounding.tokens, strips.Span(b, 0, rounding.q_len), first_query + rows)
        is_inside, addresses = exists & is_own & (own < rounding.dim), target + token * rounding.strides[2] + own
        gl.store(addresses, (values * scale).to(rounding.dq.dtype.element_ty), is_inside)
        _discard(lines + dims // 8 * (C.tiles.queries * 8), (rows % 4 == 0) & (dims % 8 == 0) & (dims < WIDTH))


@gluon.jit
def _discard(addresses, is_first):
    """Drop lines of 128 bytes from L2 unwritten. One instruction of this warp has read all of each."""
    code: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $8, 0; @p discard.global.L2 [$4], 128; }"
    wide, flags = addresses.to(gl.int64), is_first.to(gl.int32)
    gl.inline_asm_elementwise(code, "=r,=r,=r,=r,l,l,l,l,r,r,r,r", [wide, flags], gl.int32, False, 4)
