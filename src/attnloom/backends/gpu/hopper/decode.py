"""Decoding, and listed keys, at dims up to 128: one warpgroup gathers keys and values, and one takes them in.

Memory sets the pace, so a tile has a wgmma's 64 rows however few exist. Two programs share a multiprocessor.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnloom.backends.gpu.hopper import gather, softmax
from attnloom.backends.gpu.hopper.gather import KEYS, SWIZZLED
from attnloom.backends.gpu.hopper.registers import PART, accumulator, add_product, pack, per_row, product, unpack, zeros
from attnloom.backends.gpu.hopper.rings import Ring, barriers, release, slot, wait_full
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import lists
from attnloom.backends.gpu.triton.softmax import row_side

_RING_COLUMNS = gl.constexpr(768)  # 96 KiB


@gluon.jit
def attention_gathered(
    q, kv, selected, sinks, results, partials, batch, division, reach, operands, keep_scale, CONFIG: gl.constexpr
):
    """The arguments are those of `attention_decode`."""
    DTYPE: gl.constexpr = q.address.dtype.element_ty
    WIDTH: gl.constexpr = 64 if CONFIG.dim <= 64 and CONFIG.v_dim <= 64 else 128
    SLOTS: gl.constexpr = _RING_COLUMNS // WIDTH
    box = gather.mail(1)
    halves = Ring(
        gl.allocate_shared_memory(DTYPE, [SLOTS, KEYS, WIDTH], SWIZZLED), barriers(SLOTS, 128), barriers(SLOTS, 1)
    )
    queries = Ring(gl.allocate_shared_memory(DTYPE, [1, PART, WIDTH], SWIZZLED), barriers(1, 128), barriers(1, 1))
    await_predecessor(True)
    gl.warp_specialize(
        [
            (_compute, (box, halves, queries, selected, sinks, results, partials, operands, keep_scale, CONFIG)),
            (gather.gather, (box, halves, queries, q, kv, selected, batch, division, reach, CONFIG, False)),
        ],
        [4],
        [72],
    )


@gluon.jit
def _compute(box, halves, queries, selected, sinks, results, partials, operands, keep_scale, CONFIG: gl.constexpr):
    WIDTH: gl.constexpr = halves.buffers.shape[2]
    LISTED: gl.constexpr = CONFIG.listed
    RANGED: gl.constexpr = CONFIG.ranged
    n, tiles = 0, 0
    tile, m = gather.take_tile(box, n)
    while tile.rows > 0:
        q_idx, h, _ = gather.rows_of(tile, accumulator(KEYS), CONFIG)
        wait_full(queries, tiles)
        held = pack(queries.buffers.index(0).load(accumulator(WIDTH)).to(gl.float32), halves.buffers.dtype)
        release(queries, tiles)
        fixed = halves, held, selected, tile, q_idx[:, None]
        row_max, row_sum = gather.start_softmax()
        state = row_max, row_sum, zeros(WIDTH)
        if CONFIG.block > 0:
            side = row_side(operands[0], tile.request, h, q_idx, LISTED)
            run, m = gather.take_run(box, m)
            for step in range(run.first, run.stop):
                state, n = _step(fixed, state, side, run, step, n, True, LISTED, CONFIG), n + 1
        if CONFIG.has_range:
            side = row_side(operands[1], tile.request, h, q_idx, RANGED)
            run, m = gather.take_run(box, m)
            while run.stop > 0:
                for step in range(run.first, run.stop):
                    state, n = _step(fixed, state, side, run, step, n, False, RANGED, CONFIG), n + 1
                run, m = gather.take_run(box, m)
        gain = gather.finish(state, tile, sinks, results, partials, LISTED, CONFIG) * keep_scale
        gather.store(state[2] * per_row(gain, state[2]), tile, results[0], partials, 0, CONFIG)
        tile, m = gather.take_tile(box, m)
        tiles += 1


@gluon.jit
def _step(fixed, state, side, run, step, n, IS_LISTED: gl.constexpr, V: gl.constexpr, CONFIG: gl.constexpr):
    halves, held, selected, tile, q_idx = fixed
    row_max, row_sum, acc = state
    shared, rows, factor = side
    DTYPE: gl.constexpr = halves.buffers.dtype
    kv_idx, is_key = gather.step_keys(selected, tile, run, step, IS_LISTED, CONFIG)
    if IS_LISTED and CONFIG.united > 1:
        is_key &= lists.is_owner(selected, run.list, step, q_idx, CONFIG)
    wait_full(halves, 2 * n)
    queries = unpack(held, DTYPE, gl.DotOperandLayout(0, accumulator(KEYS), 2))
    dots = product(queries, halves.buffers.index(slot(halves, 2 * n)).permute((1, 0)))
    cols = V.keys(shared, kv_idx)
    dots = warpgroup_mma_wait(0, deps=[dots])
    release(halves, 2 * n)
    values = gl.where(V.mask(shared, rows, cols) & is_key, V.score(shared, rows, cols, dots)[0], -float("inf"))
    weights, sums = gather.weigh(values, row_max, factor, DTYPE, V)
    if softmax.is_stale(sums, DTYPE):
        acc, row_max, row_sum = softmax.rebase(acc, row_max, row_sum, values, factor, sums, DTYPE, V, False)
        weights, sums = gather.weigh(values, row_max, factor, DTYPE, V)
    wait_full(halves, 2 * n + 1)
    pending = add_product(acc, gather.drop(weights, side, kv_idx, V), halves.buffers.index(slot(halves, 2 * n + 1)))
    acc = warpgroup_mma_wait(0, deps=[pending])
    release(halves, 2 * n + 1)
    return row_max, row_sum + sums, acc
