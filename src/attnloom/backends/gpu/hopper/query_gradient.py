"""How the backward pass sums dQ, which gets a share from every tile of keys.

The shares are added in float32 by bulk copies. A tile's first share is stored instead, so nothing has to be zeroed, and
a spare warp rounds each head's sums once it is finished. So dQ needs no pass before the main kernel and none after.

The sums lie as `[batch, head, token // 64, dim // 8, token % 64, dim % 8]`. In that order a warp writes its part of
an accumulator to shared memory without a bank conflict.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from attnloom.backends.gpu.hopper.registers import PART
from attnloom.backends.gpu.hopper.rings import (
    instruction,
    publish,
    read,
    release,
    slot,
    tma_add,
    tma_store,
    wait_empty,
    wait_full,
)
from attnloom.backends.gpu.hopper.work import STOP, take_item

LINE = gl.constexpr(256)  # bulk copies see the sums as lines of this many
_STORED = gl.constexpr(1 << 30)


class Sums(NamedTuple):
    lines: Any  # a descriptor, whose block is one warpgroup's piece of a share
    # For each tile of queries, 0 until it has a share. Then, if deterministic, the shares added so far; if not, those
    # that have begun, plus `_STORED` once the first is in place.
    states: Any
    finished: Any  # for each KV head, the tiles of keys whose shares are all in place
    q_tiles: Any
    heads: Any
    group: Any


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
    kv_tiles: Any
    counters: Any  # of the tiles drawn before `early`, and of those after
    early: Any  # the tiles of heads that finish while there is other work
    count: Any


@gluon.jit
def stage(staging, n, piece, OWN: gl.constexpr):
    """Hand the n-th piece of dQ to the adding warp. The warpgroups take turns, so each has a slot of its own."""
    lines = piece.reshape([PART, piece.shape[1] // 8, 8]).permute((1, 0, 2)).reshape([staging.buffers.shape[1], LINE])
    wait_empty(staging, n)
    staging.buffers.index(OWN).store(lines)
    publish(staging, n)


@gluon.jit
def add_shares(items, letters, staging, sums, ranks, C: gl.constexpr):
    PIECES: gl.constexpr = C.tiles.pieces
    item, step = 0, 0
    b, kv_head, kv_tile, steps = take_item(items, item)
    while steps != STOP:
        for _ in range(steps):
            wait_full(staging, PIECES * step)
            q_tile, h = read(letters, step, 0) // C.tiles.queries, read(letters, step, 2)
            tile = (b * sums.heads + h) * sums.q_tiles + q_tile
            if C.is_deterministic:
                copy = ranks.table + (b * ranks.batch_stride + h * ranks.head_stride)
                rank = gl.load(copy + (kv_tile.to(gl.int64) * sums.q_tiles + q_tile))
                _wait_for(sums.states + tile, rank)
            elif C.tiles.claims:
                rank = gl.atomic_add(sums.states + tile, 1, sem="relaxed")
                if (rank > 0) & (rank < _STORED):
                    _wait_for(sums.states + tile, _STORED)
            else:
                rank = 1
            for piece in gl.static_range(PIECES):
                n = PIECES * step + piece
                wait_full(staging, n)
                line = (PIECES * tile + piece) * sums.lines.block_shape[0]
                if rank == 0:
                    tma_store(sums.lines, [line, 0], staging.buffers.index(slot(staging, n)))
                else:
                    tma_add(sums.lines, [line, 0], staging.buffers.index(slot(staging, n)))
                tma.store_wait(0)
                release(staging, n)
            if C.is_deterministic:
                _announce(sums.states + tile, 1)
            elif rank == 0:
                _announce(sums.states + tile, _STORED)
            step += 1
        _announce(sums.finished + (b * (sums.heads // sums.group) + kv_head), 1)
        item += 1
        b, kv_head, kv_tile, steps = take_item(items, item)


@gluon.jit
def _announce(counter, amount):
    """Add to a counter once this warp's bulk copies have reached L2. `store_wait` waits only until they have left."""
    instruction("cp.async.bulk.wait_group 0; fence.proxy.async.global; bar.warp.sync -1;")
    gl.atomic_add(counter, amount, sem="release")


@gluon.jit
def _wait_for(counter, least, PAUSE: gl.constexpr = 20):
    """Whatever is then read or added must bypass L1, since this does not invalidate it."""
    while gl.load(counter, volatile=True) < least:
        instruction(gl.constexpr(f"nanosleep.u32 {PAUSE};"))


@gluon.jit
def round_sums(sums, rounding, operands, C: gl.constexpr, LATE: gl.constexpr):
    """Write dQ for the early tiles or the late ones. Any warps may share in this, a tile at a time."""
    V: gl.constexpr = C.variant
    WIDTH: gl.constexpr = sums.lines.block_shape[0] * LINE * C.tiles.pieces // C.tiles.queries
    ROWS: gl.constexpr = PART if gl.num_warps() > 1 else 4
    COLUMNS: gl.constexpr = WIDTH if gl.num_warps() > 1 else C.spare_loads * 32  # what the registers hold
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 8], [gl.num_warps(), 1], [1, 0])
    scale = V.factors(V.shared(operands, 0, 0))[1]
    first, stop = (rounding.early, rounding.count) if LATE else (0, rounding.early)
    tile = first + gl.atomic_add(rounding.counters + LATE, 1, sem="relaxed")
    while tile < stop:
        head, first_query = tile // sums.q_tiles, tile % sums.q_tiles * C.tiles.queries
        _wait_for(sums.finished + head // sums.group, rounding.kv_tiles, 200)
        has_sum = gl.load(sums.states + tile, volatile=True) != 0
        source = rounding.sums + tile.to(gl.int64) * (C.tiles.queries * WIDTH)
        target = rounding.dq + (head // sums.heads * rounding.strides[0] + head % sums.heads * rounding.strides[1])
        for block in range(C.tiles.queries // ROWS * (WIDTH // COLUMNS)):
            rows = block // (WIDTH // COLUMNS) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
            columns = block % (WIDTH // COLUMNS) * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
            lines = source + (rows // PART * (PART * WIDTH) + rows % PART * 8)
            values = gl.load(lines + (columns // 8 * (PART * 8) + columns % 8), has_sum, 0.0, cache_modifier=".cg")
            is_inside = (first_query + rows < rounding.q_len) & (columns < rounding.dim)
            addresses = target + (first_query + rows) * rounding.strides[2] + columns
            gl.store(addresses, (values * scale).to(rounding.dq.dtype.element_ty), is_inside)
        tile = first + gl.atomic_add(rounding.counters + LATE, 1, sem="relaxed")
