"""Latent attention: 64 heads that share their keys, whose first 512 columns are also the values.

The output alone takes half of the registers, so four warpgroups divide the job. One gathers keys, from pages or lists.
One scores them and takes the softmax. The other two each hold half of the output's columns.

Keys stream from L2 as fast as it can go, so a load must always be in flight. Half of Q stays in registers, which leaves
room for five half tiles of keys. The columns past 512 have their own ring, where the weights then take their place.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnloom.backends.gpu.hopper.registers import (
    PART,
    accumulator,
    column_indices,
    opaque,
    pack,
    product,
    uniform,
    unpack,
    warp_exceeds,
)
from attnloom.backends.gpu.hopper.rings import Ring, barriers, instruction, release, signal, slot, wait_empty, wait_full
from attnloom.backends.gpu.operations import await_predecessor
from attnloom.backends.gpu.triton import cache, lists, merge, pieces, softmax

KEYS, HALF, TAIL = gl.constexpr(64), gl.constexpr(256), gl.constexpr(64)
_HALVES = gl.constexpr(5)
_TAILS = gl.constexpr(
    3
)  # whoever has room for a step's left half knows that the weights of three steps ago are used up
_SLACK = gl.constexpr(6.0)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_COPIED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_OUTPUT = gl.constexpr(
    accumulator(HALF // 2)
)  # ptxas takes no wider product in a kernel that starts with 128 registers
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared


class _Channels(NamedTuple):
    halves: Ring  # step `n` has uses `2 * n` and `2 * n + 1`
    tails: Ring  # full once it holds the weights
    decays: Any
    gains: Ring  # for each piece, what the output must be multiplied by


@gluon.jit
def attention_latent(
    q, kv, selected, sinks, results, partials, batch, table, operands, keep_scale, CONFIG: gl.constexpr
):
    """`table` is what `pieces.list_pieces` wrote. The other arguments are those of `attention_decode`."""
    DTYPE: gl.constexpr = q.address.dtype.element_ty
    weighed = barriers(_TAILS, 1)
    channels = _Channels(
        Ring(
            gl.allocate_shared_memory(DTYPE, [_HALVES, KEYS, HALF], _SWIZZLED),
            barriers(_HALVES, 128),
            barriers(_HALVES, 1),
        ),
        Ring(gl.allocate_shared_memory(DTYPE, [_TAILS, KEYS, TAIL], _SWIZZLED), weighed, weighed),
        gl.allocate_shared_memory(gl.float32, [_TAILS, PART], _PLAIN),
        Ring(gl.allocate_shared_memory(gl.float32, [2, PART], _PLAIN), barriers(2, 1), barriers(2, 2)),
    )
    await_predecessor(True)
    gl.warp_specialize(
        [
            (_score, (channels, q, selected, sinks, results, partials, batch, table, operands, keep_scale, CONFIG)),
            (_accumulate, (channels, results[0], partials, batch, table, CONFIG, 0)),
            (_accumulate, (channels, results[0], partials, batch, table, CONFIG, 1)),
            (_gather, (channels, kv, selected, batch, table, CONFIG)),
        ],
        [4, 4, 4],
        [160, 160, 40],
    )


@gluon.jit
def _field(table, number, FIELD: gl.constexpr):
    found = gl.load(table + number * pieces.FIELDS + FIELD)
    if (
        FIELD == pieces.STEPS
        or FIELD == pieces.ROWS
        or FIELD == pieces.LISTED
        or FIELD == pieces.NEXT
        or FIELD == pieces.SLOT
    ):
        found = uniform(found)
    return found


@gluon.jit
def _first_piece(batch):
    return gl.program_id(0) // batch.together


@gluon.jit
def _steps(table, number, batch):
    """None for a tile that has no rows."""
    return gl.where(
        gl.program_id(0) % batch.together * PART < _field(table, number, pieces.ROWS),
        _field(table, number, pieces.STEPS),
        0,
    )


@gluon.jit
def _rows(table, number, batch, LAYOUT: gl.constexpr):
    """Each row's place in its unit, its query and head, and whether it exists."""
    row = gl.program_id(0) % batch.together * PART + gl.arange(0, PART, gl.SliceLayout(1, LAYOUT))
    first_row, rows = _field(table, number, pieces.FIRST_ROW), _field(table, number, pieces.ROWS)
    q_idx, h = merge.locate_rows(batch, 0, first_row + row, gl.maximum(first_row + rows, 1))
    return row, q_idx, h, row < rows


@gluon.jit
def _addresses(array, table, number, q_idx, h, CONFIG: gl.constexpr):
    request, first_token = _field(table, number, pieces.REQUEST), _field(table, number, pieces.FIRST_TOKEN)
    return merge.row_addresses(array, request, first_token, q_idx, h, CONFIG)


@gluon.jit
def _columns(starts, FIRST: gl.constexpr, COUNT: gl.constexpr):
    return starts[:, None] + (FIRST + gl.arange(0, COUNT, gl.SliceLayout(0, starts.type.layout.parent)))[None, :]


@gluon.jit
def _listed_keys(table, number, selected, step, lane, CONFIG: gl.constexpr):
    entries = selected.entries + _field(table, number, pieces.LIST) * selected.room
    step += _field(table, number, pieces.FIRST_STEP)
    return lists.keys(
        entries, _field(table, number, pieces.ENTRIES), step, lane, _field(table, number, pieces.LENGTH), CONFIG
    )


@gluon.jit
def _first_key(table, number, step):
    """Of a step beyond the list."""
    is_late = step >= _field(table, number, pieces.LATE_STEP)
    return (
        step + gl.where(is_late, _field(table, number, pieces.LATE_SHIFT), _field(table, number, pieces.SHIFT))
    ) * KEYS


@gluon.jit
def _locate(kv, selected, table, number, step, CONFIG: gl.constexpr):
    """Where a step's keys start, and which exist. None does after the last step."""
    lane = gl.arange(0, KEYS, gl.SliceLayout(1, _COPIED))
    kv_idx = _first_key(table, number, step) + lane
    is_key = (kv_idx < _field(table, number, pieces.LENGTH)) & (step < _field(table, number, pieces.STEPS))
    if CONFIG.block > 0:  # noqa: SIM102
        if step < _field(table, number, pieces.LISTED):
            kv_idx, is_key = _listed_keys(table, number, selected, step, lane, CONFIG)
    page, place = cache.locate(kv.table, _field(table, number, pieces.REQUEST), kv_idx, is_key, CONFIG)
    return kv.k.address + (page * kv.k.batch_stride + place * kv.k.token_stride), is_key


@gluon.jit
def _gather(channels, kv, selected, batch, table, CONFIG: gl.constexpr):
    number, n, halves = _first_piece(batch), 0, channels.halves
    while number >= 0:
        starts, is_key = _locate(kv, selected, table, number, 0, CONFIG)
        for step in range(_steps(table, number, batch)):
            wait_empty(halves, 2 * n)
            _copy(halves.buffers.index(slot(halves, 2 * n)), _columns(starts, 0, HALF), is_key[:, None])
            if CONFIG.dim > 2 * HALF:
                _copy(
                    channels.tails.buffers.index(slot(channels.tails, n)),
                    _columns(starts, 2 * HALF, TAIL),
                    is_key[:, None],
                )
            async_copy.mbarrier_arrive(halves.full.index(slot(halves, 2 * n)), increment_count=False)
            # Slots come free in pairs, a right half and the next left one. So a right half has the least time,
            # and this is where there is time to look ahead.
            later = _locate(kv, selected, table, number, step + 1, CONFIG)
            wait_empty(halves, 2 * n + 1)
            _copy(halves.buffers.index(slot(halves, 2 * n + 1)), _columns(starts, HALF, HALF), is_key[:, None])
            async_copy.mbarrier_arrive(halves.full.index(slot(halves, 2 * n + 1)), increment_count=False)
            starts, is_key = later
            n += 1
        number = _field(table, number, pieces.NEXT)
    instruction("cp.async.wait_all;")


@gluon.jit
def _score(channels, q, selected, sinks, results, partials, batch, table, operands, keep_scale, CONFIG: gl.constexpr):
    DTYPE: gl.constexpr = q.address.dtype.element_ty
    LAYOUT: gl.constexpr = accumulator(KEYS)
    LISTED: gl.constexpr = CONFIG.listed
    RANGED: gl.constexpr = CONFIG.ranged
    right = gl.allocate_shared_memory(DTYPE, [1, PART, HALF], _SWIZZLED)
    tail = gl.allocate_shared_memory(DTYPE, [1, PART, TAIL], _SWIZZLED)
    number, n, done = _first_piece(batch), 0, 0
    while number >= 0:
        _, copied_q, copied_h, is_copied = _rows(table, number, batch, _COPIED)
        starts = _addresses(q, table, number, copied_q, copied_h, CONFIG)
        _copy(right.index(0), _columns(starts, HALF, HALF), is_copied[:, None])
        if CONFIG.dim > 2 * HALF:
            _copy(tail.index(0), _columns(starts, 2 * HALF, TAIL), is_copied[:, None])
        async_copy.commit_group()
        _, held_q, held_h, is_held = _rows(table, number, batch, _OUTPUT)
        left = gl.load(_columns(_addresses(q, table, number, held_q, held_h, CONFIG), 0, HALF), is_held[:, None], 0.0)
        queries = pack(left.to(gl.float32), DTYPE), right, tail
        async_copy.wait_group(0)
        fence_async_shared()
        instruction("bar.sync 11, 128;")

        row, q_idx, h, is_row = _rows(table, number, batch, LAYOUT)
        b, steps, listed = _field(table, number, pieces.REQUEST), _steps(table, number, batch), 0
        row_sum = gl.zeros([PART], gl.float32, gl.SliceLayout(1, LAYOUT))
        state = row_sum - float("inf"), row_sum
        if CONFIG.block > 0:
            side, listed = (
                softmax.row_side(operands[0], b, h, q_idx, LISTED),
                gl.minimum(_field(table, number, pieces.LISTED), steps),
            )
            for step in range(listed):
                kv_idx, is_key = _listed_keys(table, number, selected, step, column_indices(0, KEYS), CONFIG)
                state = _step(channels, queries, state, side, n + step, kv_idx, is_key, LISTED, CONFIG)
        if CONFIG.has_range:
            side, length = softmax.row_side(operands[1], b, h, q_idx, RANGED), _field(table, number, pieces.LENGTH)
            for step in range(listed, steps):
                kv_idx = column_indices(_first_key(table, number, step), KEYS)
                state = _step(channels, queries, state, side, n + step, kv_idx, kv_idx < length, RANGED, CONFIG)

        top, part = state[0] * side[2], _field(table, number, pieces.SLOT)
        gain, lse, lse_error = softmax.normalise(top, state[1], sinks, h, CONFIG)
        wait_empty(channels.gains, done)
        channels.gains.buffers.index(slot(channels.gains, done)).store(gl.where(part < 0, gain, 1.0) * keep_scale)
        signal(channels.gains, done)
        if part < 0:
            gl.store(_addresses(results[1], table, number, q_idx, h, CONFIG), lse, is_row)
            gl.store(_addresses(results[2], table, number, q_idx, h, CONFIG), lse_error, is_row)
        else:
            place = merge.slot_places(partials, batch, part, 0, row)
            gl.store(partials.tops + place, top, is_row)
            gl.store(partials.sums + place, state[1], is_row)
        number, n, done = _field(table, number, pieces.NEXT), n + steps, done + 1


@gluon.jit
def _step(channels, queries, state, side, n, kv_idx, is_key, V: gl.constexpr, CONFIG: gl.constexpr):
    halves, tail = channels.halves, channels.tails.buffers.index(slot(channels.tails, n))
    shared, rows, factor = side
    left = unpack(queries[0], tail.dtype, gl.DotOperandLayout(0, accumulator(KEYS), 2))
    wait_full(halves, 2 * n)
    dots = product(left, halves.buffers.index(slot(halves, 2 * n)).permute((1, 0)))
    if CONFIG.dim > 2 * HALF:
        dots = warpgroup_mma(queries[2].index(opaque(n * 0)), tail.permute((1, 0)), dots, is_async=True)
    wait_full(halves, 2 * n + 1)
    dots = warpgroup_mma(
        queries[1].index(opaque(n * 0)),
        halves.buffers.index(slot(halves, 2 * n + 1)).permute((1, 0)),
        dots,
        is_async=True,
    )
    cols = V.keys(shared, kv_idx)
    dots = warpgroup_mma_wait(0, deps=[dots])
    scores = gl.where(V.mask(shared, rows, cols) & is_key, V.score(shared, rows, cols, dots)[0], -float("inf"))
    weights, row_max, decay = softmax.raise_max(state[0], scores, factor, CONFIG, _SLACK)
    kept = weights
    if V.has_dropout:
        kept = gl.where(V.keep(shared, rows, cols), weights, 0.0)
    instruction("bar.sync 11, 128;")  # every warp has read the tail
    tail.store(kept.to(tail.dtype))
    channels.decays.index(slot(channels.tails, n)).store(decay)
    fence_async_shared()
    signal(channels.tails, n)
    return row_max, state[1] * decay + gl.sum(weights, 1)


@gluon.jit
def _accumulate(channels, out, partials, batch, table, CONFIG: gl.constexpr, OWN: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, _OUTPUT)
    number, n, done, halves, tails = _first_piece(batch), 0, 0, channels.halves, channels.tails
    while number >= 0:
        acc = gl.zeros([PART, HALF], gl.float32, _OUTPUT)
        for _ in range(_steps(table, number, batch)):
            wait_full(tails, n)
            decay = channels.decays.index(slot(tails, n)).load(ROWS)
            if warp_exceeds(-decay, -1.0):
                acc *= decay[:, None]
            values = halves.buffers.index(slot(halves, 2 * n + OWN))
            acc = warpgroup_mma_wait(
                0, deps=[warpgroup_mma(tails.buffers.index(slot(tails, n)), values, acc, is_async=True)]
            )
            release(halves, 2 * n + OWN)
            n += 1
        wait_full(channels.gains, done)
        acc *= channels.gains.buffers.index(slot(channels.gains, done)).load(ROWS)[:, None]
        release(channels.gains, done)
        row, q_idx, h, is_row = _rows(table, number, batch, _OUTPUT)
        part = _field(table, number, pieces.SLOT)
        if part < 0:
            starts = _addresses(out, table, number, q_idx, h, CONFIG)
            gl.store(_columns(starts, OWN * HALF, HALF), acc.to(starts.dtype.element_ty), is_row[:, None])
        else:
            totals = partials.totals + merge.slot_places(partials, batch, part, 0, row) * (2 * HALF)
            gl.store(_columns(totals, OWN * HALF, HALF), acc, is_row[:, None])
        number, done = _field(table, number, pieces.NEXT), done + 1
