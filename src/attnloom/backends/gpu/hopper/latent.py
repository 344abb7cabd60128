"""Latent attention: 64 heads that share their keys, whose first 512 columns are also the values.

The output alone takes half of the registers, so four warpgroups divide the job. One gathers keys. One scores them and
takes the softmax. The other two each hold half of the output's columns. The left one multiplies as soon as it has
weights, since the next load is waiting for its slot. The right one holds back until the next step's softmax, which
would leave the tensor cores idle.

Keys stream from L2 as fast as it can go, so a load must always be in flight. Half of Q stays in registers, which leaves
room for five half tiles of keys. The columns past 512 have their own ring, where the weights then take their place.
Each piece's Q comes through the same rings, so that it loads while the piece before is being finished.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnloom.backends.gpu.hopper import gather, softmax
from attnloom.backends.gpu.hopper.gather import COPIED, KEYS, PLAIN, SWIZZLED
from attnloom.backends.gpu.hopper.registers import (
    PART,
    accumulator,
    opaque,
    pack,
    per_row,
    product,
    thread_sums,
    unpack,
    warp_exceeds,
    zeros,
)
from attnloom.backends.gpu.hopper.rings import Ring, barriers, instruction, release, signal, slot, wait_empty, wait_full
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton.softmax import row_side

HALF, TAIL = gl.constexpr(256), gl.constexpr(64)
_HALVES = gl.constexpr(5)
_TAILS = gl.constexpr(3)  # once there is room for a step's left half, the weights of three steps ago are used up
_OUTPUT = gl.constexpr(accumulator(HALF // 2))  # ptxas takes no wider product in a kernel of 128 registers


class _Channels(NamedTuple):
    box: Ring
    halves: Ring
    tails: tuple[Ring, Ring]  # the same buffers, full once the left or the right warpgroup may take their weights
    decays: Any
    gains: Ring  # for each piece, what the output must be multiplied by


@gluon.jit
def attention_latent(
    q, kv, selected, sinks, results, partials, batch, division, reach, operands, keep_scale, CONFIG: gl.constexpr
):
    """The arguments are those of `attention_decode`."""
    DTYPE: gl.constexpr = q.address.dtype.element_ty
    halves = gl.allocate_shared_memory(DTYPE, [_HALVES, KEYS, HALF], SWIZZLED)
    tails, left, right = (
        gl.allocate_shared_memory(DTYPE, [_TAILS, KEYS, TAIL], SWIZZLED),
        barriers(_TAILS, 1),
        barriers(_TAILS, 1),
    )
    channels = _Channels(
        gather.mail(3),
        Ring(halves, barriers(_HALVES, 128), barriers(_HALVES, 1)),
        (Ring(tails, left, left), Ring(tails, right, right)),
        gl.allocate_shared_memory(gl.float32, [_TAILS, PART], PLAIN),
        Ring(gl.allocate_shared_memory(gl.float32, [2, PART], PLAIN), barriers(2, 1), barriers(2, 2)),
    )
    await_predecessor(True)
    gl.warp_specialize(
        [
            (_score, (channels, selected, sinks, results, partials, operands, keep_scale, CONFIG)),
            (_accumulate, (channels, results[0], partials, CONFIG, 0)),
            (_accumulate, (channels, results[0], partials, CONFIG, 1)),
            (
                gather.gather,
                (
                    channels.box,
                    channels.halves,
                    channels.tails[0],
                    q,
                    kv,
                    selected,
                    batch,
                    division,
                    reach,
                    CONFIG,
                    True,
                ),
            ),
        ],
        [4, 4, 4],
        [160, 160, 40],
    )


@gluon.jit
def _score(channels, selected, sinks, results, partials, operands, keep_scale, CONFIG: gl.constexpr):
    DTYPE: gl.constexpr = channels.halves.buffers.dtype
    LISTED: gl.constexpr = CONFIG.listed
    RANGED: gl.constexpr = CONFIG.ranged
    right = gl.allocate_shared_memory(DTYPE, [1, PART, HALF], SWIZZLED)
    tail = gl.allocate_shared_memory(DTYPE, [1, PART, TAIL], SWIZZLED)
    n, tiles = 0, 0
    tile, m = gather.take_tile(channels.box, n)
    while tile.rows > 0:
        left, n = _take_queries(channels, right, tail, n, CONFIG), n + 1
        fixed = channels, left, right, tail, selected, tile, n
        q_idx, h, _ = gather.rows_of(tile, accumulator(KEYS), CONFIG)
        row_max, row_sum = gather.start_softmax()
        state = row_max, row_sum, pack(zeros(KEYS), DTYPE), row_max
        if CONFIG.block > 0:
            side = row_side(operands[0], tile.request, h, q_idx, LISTED)
            run, m = gather.take_run(channels.box, m)
            for step in range(run.first, run.stop):
                state, n = _step(fixed, state, side, run, step, n, True, LISTED, CONFIG), n + 1
        if CONFIG.has_range:
            side = row_side(operands[1], tile.request, h, q_idx, RANGED)
            run, m = gather.take_run(channels.box, m)
            while run.stop > 0:
                for step in range(run.first, run.stop):
                    state, n = _step(fixed, state, side, run, step, n, False, RANGED, CONFIG), n + 1
                run, m = gather.take_run(channels.box, m)
        if n > fixed[6]:
            _publish(channels, state, n - 1)
            signal(channels.tails[1], n - 1)
        gain = gather.finish(state, tile, sinks, results, partials, LISTED, CONFIG)
        wait_empty(channels.gains, tiles)
        channels.gains.buffers.index(slot(channels.gains, tiles)).store(gain * keep_scale)
        signal(channels.gains, tiles)
        tile, m = gather.take_tile(channels.box, m)
        tiles += 1


@gluon.jit
def _take_queries(channels, right, tail, n, CONFIG: gl.constexpr):
    """They come as a step of their own, which the other warpgroups skip. Gives the left half."""
    halves, tails = channels.halves, channels.tails[0]
    wait_full(halves, 2 * n)
    left = pack(halves.buffers.index(slot(halves, 2 * n)).load(_OUTPUT).to(gl.float32), tail.dtype)
    if CONFIG.dim > 2 * HALF:
        tail.index(0).store(tails.buffers.index(slot(tails, n)).load(COPIED))
    release(halves, 2 * n)
    wait_full(halves, 2 * n + 1)
    for first in gl.static_range(0, HALF, HALF // 2):
        columns = halves.buffers.index(slot(halves, 2 * n + 1)).slice(first, HALF // 2, dim=1)
        right.index(0).slice(first, HALF // 2, dim=1).store(columns.load(COPIED))
    fence_async_shared()
    instruction("bar.sync 11, 128;")
    release(halves, 2 * n + 1)
    signal(tails, n)
    signal(channels.tails[1], n)
    return left


@gluon.jit
def _step(fixed, state, side, run, step, n, IS_LISTED: gl.constexpr, V: gl.constexpr, CONFIG: gl.constexpr):
    channels, left, right, q_tail, selected, tile, first_n = fixed
    row_max, row_sum = state[0], state[1]
    shared, rows, factor = side
    halves, tail = channels.halves, channels.tails[0].buffers.index(slot(channels.tails[0], n))
    DTYPE: gl.constexpr = tail.dtype
    wait_full(halves, 2 * n)
    held = unpack(left, DTYPE, gl.DotOperandLayout(0, accumulator(KEYS), 2))
    dots = product(held, halves.buffers.index(slot(halves, 2 * n)).permute((1, 0)))
    # Without `opaque`, the descriptors of Q would be kept in registers, and spill.
    if CONFIG.dim > 2 * HALF:
        dots = warpgroup_mma(q_tail.index(opaque(n * 0)), tail.permute((1, 0)), dots, is_async=True)
    if n > first_n:
        _publish(channels, state, n - 1)
    kv_idx, is_key = gather.step_keys(selected, tile, run, step, IS_LISTED, CONFIG)
    is_hidden = ~(V.mask(shared, rows, V.keys(shared, kv_idx)) & is_key)
    is_partial = warp_exceeds(thread_sums(gl.where(is_hidden, 1.0, zeros(KEYS))), 0.0)
    wait_full(halves, 2 * n + 1)
    keys = halves.buffers.index(slot(halves, 2 * n + 1)).permute((1, 0))
    dots = warpgroup_mma_wait(0, deps=[warpgroup_mma(right.index(opaque(n * 0)), keys, dots, is_async=True)])
    signal(channels.tails[1], n - 1, n > first_n)

    values = V.score(shared, rows, V.keys(shared, kv_idx), dots)[0]
    if is_partial:
        again, exists = gather.step_keys(selected, tile, run, opaque(step), IS_LISTED, CONFIG)
        values = gl.where(V.mask(shared, rows, V.keys(shared, again)) & exists, values, -float("inf"))
    weights, sums = gather.weigh(values, row_max, factor, DTYPE, V)
    decay = gl.full_like(row_max, 1.0)
    if softmax.is_stale(sums, DTYPE):
        new_max = softmax.raised_max(row_max, values, factor, V)
        decay, row_max = softmax.decay(row_max, new_max, V), new_max
        row_sum *= per_row(decay, row_sum)
        weights, sums = gather.weigh(values, row_max, factor, DTYPE, V)
    return row_max, row_sum + sums, gather.drop(weights, side, kv_idx, V), decay


@gluon.jit
def _publish(channels, state, n):
    """Hand on a step's weights. That takes as long as the next step's first product, and so goes with it."""
    tails, at = channels.tails[0], slot(channels.tails[0], n)
    DTYPE: gl.constexpr = tails.buffers.dtype
    tails.buffers.index(at).store(unpack(state[2], DTYPE, accumulator(KEYS)))
    channels.decays.index(at).store(state[3])
    fence_async_shared()
    signal(tails, n)


@gluon.jit
def _accumulate(channels, out, partials, CONFIG: gl.constexpr, OWN: gl.constexpr):
    n, tiles = 0, 0
    tile, m = gather.take_tile(channels.box, n)
    while tile.rows > 0:
        acc, n = gl.zeros([PART, HALF], gl.float32, _OUTPUT), n + 1
        if CONFIG.block > 0:
            run, m = gather.take_run(channels.box, m)
            acc, n = _add_run(channels, acc, run, n, OWN)
        if CONFIG.has_range:
            run, m = gather.take_run(channels.box, m)
            while run.stop > 0:
                acc, n = _add_run(channels, acc, run, n, OWN)
                run, m = gather.take_run(channels.box, m)
        wait_full(channels.gains, tiles)
        acc *= channels.gains.buffers.index(slot(channels.gains, tiles)).load(gl.SliceLayout(1, _OUTPUT))[:, None]
        release(channels.gains, tiles)
        gather.store(acc, tile, out, partials, OWN * HALF, CONFIG)
        tile, m = gather.take_tile(channels.box, m)
        tiles += 1


@gluon.jit
def _add_run(channels, acc, run, n, OWN: gl.constexpr):
    halves, tails = channels.halves, channels.tails[OWN]
    for _ in range(run.first, run.stop):
        wait_full(tails, n)
        decay = channels.decays.index(slot(tails, n)).load(gl.SliceLayout(1, _OUTPUT))
        if warp_exceeds(-decay, -1.0):
            acc *= decay[:, None]
        weights, values = tails.buffers.index(slot(tails, n)), halves.buffers.index(slot(halves, 2 * n + OWN))
        acc = warpgroup_mma_wait(0, deps=[warpgroup_mma(weights, values, acc, is_async=True)])
        release(halves, 2 * n + OWN)
        n += 1
    return acc, n
