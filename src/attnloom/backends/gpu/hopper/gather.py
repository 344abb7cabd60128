"""The warpgroup that gathers keys, from pages or lists, and what the warpgroups that take them in have in common.

It alone walks the pieces of `work`. For each it posts a `Tile`, then a `Run` for the list if there are lists, then a
`Run` for each run of visible tiles of keys, and an empty one. A step fills two slots of one ring: with keys and values,
or with the left and right half of latent keys. Latent queries take a step of their own. Loads run on across pieces, so
the ring never drains.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from attnloom.backends.gpu.hopper import softmax
from attnloom.backends.gpu.hopper.registers import PART, QUADS, accumulator, column_indices, keep_packed, pack, uniform
from attnloom.backends.gpu.hopper.rings import Ring, barriers, instruction, release, signal, slot, wait_empty, wait_full
from attnloom.backends.gpu.operations import LOG2E
from attnloom.backends.gpu.triton import cache, lists, merge, work
from attnloom.backends.gpu.triton.decode import tile_extent
from attnloom.backends.gpu.triton.reach import LANES, next_run
from attnloom.backends.gpu.triton.softmax import normalise

KEYS = gl.constexpr(64)
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_MESSAGES, _FIELDS = gl.constexpr(4), gl.constexpr(8)
_WHOLE = gl.constexpr(gl.BlockedLayout([8], [32], [4], [0]))
_async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class Tile(NamedTuple):
    request: Any
    first_token: Any
    first_row: Any  # in the request
    rows: Any  # 0 after the last piece
    length: Any
    team: Any
    slot: Any
    slot_row: Any  # of its first row


class Run(NamedTuple):
    first: Any  # step of the list, or tile of keys
    stop: Any
    list: Any
    entries: Any


@gluon.jit
def mail(READERS: gl.constexpr):
    box = gl.allocate_shared_memory(gl.int32, [_MESSAGES, _FIELDS], PLAIN)
    return Ring(box, barriers(_MESSAGES, 1), barriers(_MESSAGES, READERS))


@gluon.jit
def _post(box, m, fields):
    lane = gl.arange(0, _FIELDS, _WHOLE)
    message = lane * 0
    for i in gl.static_range(len(fields)):
        message = gl.where(lane == i, fields[i], message)
    wait_empty(box, m)
    box.buffers.index(slot(box, m)).store(message)
    signal(box, m)
    return m + 1


@gluon.jit
def _take(box, m, COUNT: gl.constexpr):
    wait_full(box, m)
    message, fields = box.buffers.index(slot(box, m)).load(_WHOLE), ()
    for i in gl.static_range(COUNT):
        fields += (uniform(gl.sum(gl.where(gl.arange(0, _FIELDS, _WHOLE) == i, message, 0), 0)),)
    release(box, m)
    return fields


@gluon.jit
def take_tile(box, m):
    x = _take(box, m, 8)
    return Tile(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]), m + 1


@gluon.jit
def take_run(box, m):
    x = _take(box, m, 4)
    return Run(x[0], x[1], x[2], x[3]), m + 1


@gluon.jit
def rows_of(tile, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    """Each row's query and head, and whether it exists."""
    row = gl.arange(0, PART, gl.SliceLayout(1, LAYOUT))
    q_idx, h = merge.locate_rows(tile.team, tile.first_row + row, tile.first_row + tile.rows, CONFIG)
    return q_idx, h, row < tile.rows


@gluon.jit
def row_starts(array, tile, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    q_idx, h, is_row = rows_of(tile, LAYOUT, CONFIG)
    return merge.row_addresses(array, tile.request, tile.first_token, q_idx, h, CONFIG), is_row


@gluon.jit
def columns(starts, exists, FIRST: gl.constexpr, COUNT: gl.constexpr, DIM: gl.constexpr):
    """The addresses of some columns of rows, and which of them exist."""
    column, exists = (
        (FIRST + gl.arange(0, COUNT, gl.SliceLayout(0, starts.type.layout.parent)))[None, :],
        exists[:, None],
    )
    if FIRST + COUNT > DIM:
        exists = exists & (column < DIM)
    return starts[:, None] + column, exists


@gluon.jit
def copy(buffer, starts, exists, FIRST: gl.constexpr, DIM: gl.constexpr):
    """What does not exist reads as 0."""
    addresses, exists = columns(starts, exists, FIRST, buffer.shape[1], DIM)
    _async_load(buffer, addresses, exists)


@gluon.jit
def fill(ring, n, starts, exists, FIRST: gl.constexpr, DIM: gl.constexpr):
    """Every thread arrives at the slot's barrier, once all of its copies so far have landed."""
    copy(ring.buffers.index(slot(ring, n)), starts, exists, FIRST, DIM)
    async_copy.mbarrier_arrive(ring.full.index(slot(ring, n)), increment_count=False)


@gluon.jit
def gather(box, halves, more, q, kv, selected, batch, division, reach, CONFIG: gl.constexpr, IS_LATENT: gl.constexpr):
    """`more` is the ring of latent keys' last columns, or else that of the queries."""
    lanes, m, n, tiles = gl.arange(0, LANES, gl.BlockedLayout([1], [32], [4], [0])), 0, 0, 0
    for number in range(gl.program_id(0), division.programs * CONFIG.teams * CONFIG.together, gl.num_programs(0)):
        program, team, part = work.place(division, number, CONFIG)
        cursor, stretch = work.begin(batch, division, reach, program, lanes, CONFIG)
        while uniform(stretch[0] - cursor[0]) > 0:
            piece, cursor = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)
            first_row, b = piece.first_row + part * PART, gl.minimum(piece.request, batch.requests - 1)
            rows = uniform(gl.where(piece.slot > -2, gl.minimum(piece.stop_row - first_row, PART), 0))
            if rows > 0:
                tile = Tile(b, piece.first_token, first_row, rows, piece.length, team, piece.slot, part * PART)
                m = _post(box, m, tile)
                starts, is_row = row_starts(q, tile, COPIED, CONFIG)
                if IS_LATENT:
                    _fill_left(halves, more, n, starts, is_row, CONFIG, True)
                    wait_empty(halves, 2 * n + 1)
                    fill(halves, 2 * n + 1, starts, is_row, halves.buffers.shape[2], CONFIG.dim)
                    n += 1
                else:
                    wait_empty(more, tiles)
                    fill(more, tiles, starts, is_row, 0, CONFIG.dim)
                    tiles += 1
                heads, queries = tile_extent(piece, team, part, CONFIG)
                source = halves, more, kv, selected, tile, heads[0] // CONFIG.group
                if CONFIG.block > 0:
                    found, count = lists.find(selected, b, piece.first_token, heads[0], queries[0], piece.length > 0)
                    stop = gl.minimum(piece.stop_step, gl.cdiv(count * CONFIG.block, KEYS))
                    run = Run(piece.first_step, stop, found, count)
                    m = _post(box, m, run)
                    n = _stream(source, run, n, True, CONFIG, IS_LATENT)
                if CONFIG.has_range:
                    start = gl.maximum(piece.first_step, piece.listed) + piece.shift
                    stop = piece.stop_step + piece.shift
                    while uniform(stop - start) > 0:
                        first, start = next_run(reach, b, heads, queries, start, stop, piece.length, lanes, CONFIG)
                        if uniform(start - first) > 0:
                            m = _post(box, m, (first, start))
                            n = _stream(source, Run(first, start, b, b), n, False, CONFIG, IS_LATENT)
                    m = _post(box, m, (b * 0,))
    _post(box, m, (m * 0,))
    instruction("cp.async.wait_all;")


@gluon.jit
def _fill_left(halves, tails, n, starts, exists, CONFIG: gl.constexpr, IS_LATENT: gl.constexpr):
    """A step's first slot. The last columns of latent rows go with it."""
    WIDTH: gl.constexpr = halves.buffers.shape[2]
    wait_empty(halves, 2 * n)
    if IS_LATENT and CONFIG.dim > 2 * WIDTH:
        copy(tails.buffers.index(slot(tails, n)), starts, exists, 2 * WIDTH, CONFIG.dim)
    fill(halves, 2 * n, starts, exists, 0, CONFIG.dim)


@gluon.jit
def keys_of(selected, tile, run, step, lane, IS_LISTED: gl.constexpr, CONFIG: gl.constexpr):
    if IS_LISTED:
        entries = selected.entries + run.list * selected.room
        kv_idx, is_key = lists.keys(entries, run.entries, step, lane, tile.length, CONFIG)
    else:
        kv_idx = step * KEYS + lane
        is_key = kv_idx < tile.length
    return kv_idx, is_key


@gluon.jit
def _locate(source, run, step, IS_LISTED: gl.constexpr, CONFIG: gl.constexpr):
    kv, selected, tile, lane = source[2], source[3], source[4], gl.arange(0, KEYS, gl.SliceLayout(1, COPIED))
    step = gl.maximum(gl.minimum(step, run.stop - 1), 0)
    kv_idx, is_key = keys_of(selected, tile, run, step, lane, IS_LISTED, CONFIG)
    page, place = cache.locate(kv.table, tile.request, kv_idx, is_key, CONFIG)
    return page, place, is_key


@gluon.jit
def _stream(source, run, n, IS_LISTED: gl.constexpr, CONFIG: gl.constexpr, IS_LATENT: gl.constexpr):
    halves, more, kv, kv_head = source[0], source[1], source[2], source[5]
    WIDTH: gl.constexpr = halves.buffers.shape[2]
    first, stop = uniform(run.first), uniform(run.stop)
    if first < stop:
        page, place, is_key = _locate(source, run, first, IS_LISTED, CONFIG)
        for step in range(first, stop):
            starts = cache.addresses(kv.k, kv_head, page, place)
            _fill_left(halves, more, n, starts, is_key, CONFIG, IS_LATENT)
            later = _locate(source, run, step + 1, IS_LISTED, CONFIG)
            wait_empty(halves, 2 * n + 1)
            if IS_LATENT:
                fill(halves, 2 * n + 1, starts, is_key, WIDTH, CONFIG.dim)
            else:
                fill(halves, 2 * n + 1, cache.addresses(kv.v, kv_head, page, place), is_key, 0, CONFIG.v_dim)
            page, place, is_key = later
            n += 1
    return n


@gluon.jit
def step_keys(selected, tile, run, step, IS_LISTED: gl.constexpr, CONFIG: gl.constexpr):
    """As a row of a tile of scores."""
    return keys_of(selected, tile, run, step, column_indices(0, KEYS), IS_LISTED, CONFIG)


@gluon.jit
def start_softmax():
    return softmax.lowest_max(KEYS), gl.zeros([PART, 4], gl.float32, QUADS)


@gluon.jit
def weigh(values, row_max, factor, DTYPE: gl.constexpr, V: gl.constexpr):
    """The packed weights, and each thread's sums of them. `factor` may vary by row."""
    if len(factor.shape) == 1:
        factor = factor[:, None]
    weights, sums = softmax.weigh(values, row_max, factor, V, False)
    return pack(weights, DTYPE), sums


@gluon.jit
def drop(weights, side, kv_idx, V: gl.constexpr):
    if V.has_dropout:
        weights = keep_packed(weights, V.keep(side[0], side[1], V.keys(side[0], kv_idx)))
    return weights


@gluon.jit
def finish(state, tile, sinks, results, partials, V: gl.constexpr, CONFIG: gl.constexpr):
    """Store a tile's lse, or its state if it is a part. The result is what its weighted values are short of."""
    top = state[0] * (1.0 / LOG2E) if V.is_bounded else state[0]
    row_sum = gl.convert_layout(gl.sum(state[1], 1), top.type.layout, assert_trivial=True)
    q_idx, h, is_row = rows_of(tile, accumulator(KEYS), CONFIG)
    gain = gl.full_like(top, 1.0)
    if tile.slot < 0:
        gain, lse, lse_error = normalise(top, row_sum, sinks, h, CONFIG)
        gl.store(merge.row_addresses(results[1], tile.request, tile.first_token, q_idx, h, CONFIG), lse, is_row)
        gl.store(merge.row_addresses(results[2], tile.request, tile.first_token, q_idx, h, CONFIG), lse_error, is_row)
    else:
        place = _places(tile, partials, accumulator(KEYS), CONFIG)
        gl.store(partials.tops + place, top, is_row)
        gl.store(partials.sums + place, row_sum, is_row)
    return gain


@gluon.jit
def _places(tile, partials, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    row = tile.slot_row + gl.arange(0, PART, gl.SliceLayout(1, LAYOUT))
    return merge.slot_places(partials, tile.slot, tile.team, row, CONFIG)


@gluon.constexpr_function
def _whole_sectors(width):
    """An accumulator's layout once neighbouring threads have traded columns, so that each has four in a row."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << bit] for bit in range(4, width.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, width])


@gluon.jit
def store(acc, tile, out, partials, FIRST: gl.constexpr, CONFIG: gl.constexpr):
    """Some columns of a tile's output, or of its slot. Stores of half a sector would cost a latent tile 5 us."""
    LAYOUT: gl.constexpr = acc.type.layout
    if tile.slot < 0:
        starts, is_row = row_starts(out, tile, _whole_sectors(acc.shape[1]), CONFIG)
        addresses, exists = columns(starts, is_row, FIRST, acc.shape[1], CONFIG.v_dim)
        gl.store(addresses, gl.convert_layout(acc.to(starts.dtype.element_ty), addresses.type.layout), exists)
    else:
        totals = partials.totals + _places(tile, partials, LAYOUT, CONFIG) * CONFIG.v_dim
        cells, is_cell = columns(totals, rows_of(tile, LAYOUT, CONFIG)[2], FIRST, acc.shape[1], CONFIG.v_dim)
        gl.store(cells, acc, is_cell)
