"""What the backward pass's two computing warpgroups do.

Scores are transposed, keys on the rows, so that P and dS enter the products for dV and dK straight from registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from attnloom.backends.gpu.hopper.query_gradient import round_rest, slope_factor, stage, wait_for_staging
from attnloom.backends.gpu.hopper.registers import (
    PART,
    accumulator,
    add_product,
    column_indices,
    columns_of,
    inner_products,
    opaque,
    pack,
    product,
    row_indices,
    unpack,
    zeros,
)
from attnloom.backends.gpu.hopper.rings import (
    matrix,
    meet,
    publish,
    read,
    release,
    signal,
    slot,
    wait_full,
)
from attnloom.backends.gpu.hopper.visibility import FULL, hide, pooled_words
from attnloom.backends.gpu.hopper.work import (
    STOP,
    take_item,
)
from attnloom.backends.gpu.operations import LOG2E


@gluon.jit
def _resident(ring, item, step):
    """An item's K or V, at an index that seems to vary. Hoisted out of the loop, its wgmma descriptors would spill."""
    return matrix(ring.buffers, slot(ring, item) + (step >> 30))


@gluon.jit
def _streamed(channels, step):
    wait_full(channels.q, step)
    return matrix(channels.q.buffers, slot(channels.q, step)), matrix(channels.do, slot(channels.q, step))


@gluon.jit
def _statistic(channels, step, WHICH: gl.constexpr, C: gl.constexpr):
    values = channels.statistics.index(slot(channels.q, step) * C.statistics + WHICH)
    return values.load(gl.SliceLayout(0, accumulator(C.tiles.queries)))[None, :]


@gluon.jit
def _begin_step(channels, masking, first_key, step, part, C: gl.constexpr):
    """Read what a step needs before its products start: they keep shared memory so busy that a load waits for them."""
    first_query, kind = read(channels.steps, step, 0), read(channels.steps, step, 1)
    b, h = read(channels.steps, step, 2), read(channels.steps, step, 3)
    words = pooled_words(masking, b, h, kind, first_key, first_query, part, C)
    lse = _statistic(channels, step, 0, C)
    return first_key, first_query, C.variant.shared(masking.operands, b, h), kind, words, lse


@gluon.jit
def _start_dq(channels, item, step, OWN: gl.constexpr):
    """This warpgroup's half of the columns of dS.K, over all 128 keys."""
    k, ds = _resident(channels.k, item, step + 1), channels.ds.buffers.index(slot(channels.ds, step))
    return product(ds.permute((1, 0)), columns_of(k, OWN, 2))


@gluon.jit
def _sides(place, C: gl.constexpr, IS_FULL: gl.constexpr):
    """What the variant needs of a step's queries and keys. On a uniform tile, one of each stands for all."""
    V: gl.constexpr = C.variant
    kv_idx, q_idx, shared = place
    if C.uniform_test is None or not IS_FULL:
        q_idx, kv_idx = column_indices(q_idx, C.tiles.queries), row_indices(kv_idx, accumulator(C.tiles.queries))
    return V.queries(shared, q_idx), V.keys(shared, kv_idx)


@gluon.jit
def _weigh(channels, masking, place, words, lse, dots, step, C: gl.constexpr, IS_PARTIAL: gl.constexpr):
    """P, and P times the score's slope. Both are exactly 0 on a hidden pair, whatever the score gives there."""
    V: gl.constexpr = C.variant
    first_key, first_query, shared = place
    queries, keys = _sides(place, C, not IS_PARTIAL)
    values, slopes = V.score(shared, queries, keys, dots)
    if V.is_bounded:
        weights = gl.exp2(values * (V.factors(shared)[0] * LOG2E) - lse)
    else:
        weights = gl.exp2((values - lse) * LOG2E - _statistic(channels, step, 2, C))
    if IS_PARTIAL:
        weights = hide(weights, 0.0, words, masking, shared, first_key, first_query, C)
    sloped = weights
    if V.has_slope:
        sloped = weights * slopes
        if IS_PARTIAL or not V.is_bounded:
            sloped = gl.where(weights == 0, 0.0, sloped)
        if not (V.has_dropout or V.has_gradients):  # only the product reads P again, so this spares registers
            weights = pack(weights, channels.ds.buffers.dtype)
    return weights, sloped


@gluon.jit
def _differentiate(
    channels, masking, targets, keep_scale, tile, dots, dp, step, C: gl.constexpr, SCATTERS: gl.constexpr
):
    """From the two products in flight, the packed P that dropout keeps and the packed gradient of the dots."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    first_key, first_query, shared, kind, words, lse = tile
    place = first_key, first_query, shared
    dots = warpgroup_mma_wait(1 if C.v_depth == channels.do.shape[4] else 2, deps=[dots])
    # The branch also keeps ptxas from hoisting the wait for dP over the exponentials, which should overlap with it.
    if kind == FULL:
        weights, sloped = _weigh(channels, masking, place, words, lse, dots, step, C, False)
    else:
        weights, sloped = _weigh(channels, masking, place, words, lse, dots, step, C, True)
    delta = _statistic(channels, step, 1, C)
    dp = warpgroup_mma_wait(0, deps=[dp])
    if V.has_dropout:
        kept = V.keep(shared, *_sides(place, C, False))
        dp = gl.where(kept, dp * keep_scale, 0.0)
    if V.has_gradients and SCATTERS:
        dscore = weights * (dp - delta)
        if C.uniform_test is not None and kind == FULL:
            V.scatter(targets, shared, *_sides(place, C, True), dots, dscore, weights != 0, C.measures)
        else:  # with indices of its own, or the score's offsets would stay in registers until here
            sides = _sides((opaque(first_key), opaque(first_query), shared), C, False)
            V.scatter(targets, shared, *sides, dots, dscore, weights != 0, C.measures)
    ds = pack(sloped * (dp - delta), DTYPE)
    if V.has_dropout:
        weights = gl.where(kept, weights, 0.0)
    if weights.dtype.is_floating():
        weights = pack(weights, DTYPE)
    return weights, ds


@gluon.jit
def compute(channels, masking, targets, keep_scale, sums, rounding, work, C: gl.constexpr, OWN: gl.constexpr):
    item, step = 0, 0
    _, _, tile, steps = take_item(channels.items, item)
    while steps != STOP:
        if C.measures:
            _measure_item(channels, masking, targets, keep_scale, item, tile, step, step + steps, C, OWN)
        elif C.parts == 2:
            _compute_item(channels, masking, targets, keep_scale, item, tile, step, step + steps, C, OWN)
        else:
            _compute_wide_item(channels, masking, targets, keep_scale, item, tile, step, step + steps, C, OWN)
        item, step = item + 1, step + steps
        _, _, tile, steps = take_item(channels.items, item)
    if not C.measures:
        round_rest(sums, rounding, work, masking.operands, C)


@gluon.jit
def _measure_item(
    channels, masking, targets, keep_scale, item, kv_tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    """Find only how large the captures' gradients are, for a later run that adds them in fixed point."""
    OWN_PART: gl.constexpr = OWN % C.parts
    wait_full(channels.k, item)
    wait_full(channels.v, item)
    for step in range(first_step, stop_step):
        q, do = _streamed(channels, step)
        tile = _begin_step(channels, masking, (kv_tile * C.parts + OWN_PART) * PART, step, OWN_PART, C)
        dots = inner_products(_resident(channels.k, item, step).slice(OWN_PART * PART, PART), q, C.depth)
        dp = inner_products(_resident(channels.v, item, step).slice(OWN_PART * PART, PART), do, C.v_depth)
        _differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, C, OWN_PART == OWN)
        release(channels.q, step)
    release(channels.v, item)
    release(channels.k, item)


@gluon.jit
def _compute_item(
    channels, masking, targets, keep_scale, item, kv_tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    SCORES: gl.constexpr = accumulator(C.tiles.queries)
    first_key = (kv_tile * 2 + OWN) * PART
    dk, dv = zeros(channels.k.buffers.shape[4]), zeros(channels.v.buffers.shape[4])
    wait_full(channels.k, item)
    if C.tiles.holds_keys:
        wait_full(channels.v, item)
        held_k = _resident(channels.k, item, first_step).slice(OWN * PART, PART).load(gl.DotOperandLayout(0, SCORES, 2))
        held_v = _resident(channels.v, item, first_step).slice(OWN * PART, PART).load(gl.DotOperandLayout(0, SCORES, 2))
    for step in range(first_step, stop_step):
        q, do = _streamed(channels, step)
        tile = _begin_step(channels, masking, first_key, step, OWN, C)
        if C.tiles.holds_keys:
            dots, dp = inner_products(held_k, q, C.depth), inner_products(held_v, do, C.v_depth)
        else:
            dots = inner_products(_resident(channels.k, item, step).slice(OWN * PART, PART), q, C.depth)
            wait_full(channels.v, item, step == first_step)
            dp = inner_products(_resident(channels.v, item, step).slice(OWN * PART, PART), do, C.v_depth)
        weights, ds = _differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, C, True)
        pending_dv = add_product(dv, weights, do)
        # dQ needs both warpgroups' dS. It comes a step late, so that neither waits for the other. In an item's first
        # step it reads stale memory and is thrown away: a product inside a branch would be serialised.
        is_later = step > first_step
        wait_full(channels.ds, step - 1, is_later)
        pending_dq = _start_dq(channels, item, step - 1, OWN)
        pending_dk = add_product(dk, ds, q)
        # This slot is free: the other warpgroup published the step before only after it had read it.
        channels.ds.buffers.index(slot(channels.ds, step)).slice(OWN * PART, PART).store(unpack(ds, DTYPE, SCORES))
        wait_for_staging(channels.staging, 2 * step - 2 + OWN, is_later)
        stage(channels.staging, warpgroup_mma_wait(1, deps=[pending_dq]), is_later, OWN)
        publish(channels.ds, step)
        signal(channels.staging, 2 * step - 2 + OWN, is_later)
        dk, dv = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv])
        release(channels.q, step)
    wait_full(channels.v, item)
    _leave(channels.v, item, dv * keep_scale if V.has_dropout else dv, OWN)
    has_steps = stop_step > first_step
    wait_full(channels.ds, stop_step - 1, has_steps)
    pending_dq = _start_dq(channels, item, stop_step - 1, OWN)
    dk *= slope_factor(masking.operands, C)
    dq = warpgroup_mma_wait(0, deps=[pending_dq])
    meet()  # the other warpgroup may still be reading K
    _leave(channels.k, item, dk, OWN)
    if has_steps:  # last, which gives the piece before it time to leave
        _hand_over(channels.staging, 2 * stop_step - 2 + OWN, dq, OWN)


@gluon.jit
def _hand_over(staging, n, piece, OWN: gl.constexpr):
    wait_for_staging(staging, n, True)
    stage(staging, piece, True, OWN)
    publish(staging, n)


@gluon.jit
def _compute_wide_item(
    channels, masking, targets, keep_scale, item, kv_tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    """Past dim 128, the gradients of 64 keys fill both warpgroups' registers. So each finds all of P and dS."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    PIECES: gl.constexpr = C.tiles.pieces
    first_key = kv_tile * PART
    # The second warpgroup has the first half of dK. Where padding is left out, it has the fewer pieces of dQ.
    SHARES: gl.constexpr = 4 if OWN == 0 and C.depth < C.width else 2
    SHARE: gl.constexpr = (1 - OWN) * SHARES // 2
    dk, dv = zeros(C.width // SHARES), zeros(channels.v.buffers.shape[4] // 2)
    wait_full(channels.k, item)
    wait_full(channels.v, item)
    for step in range(first_step, stop_step):
        q, do = _streamed(channels, step)
        tile = _begin_step(channels, masking, first_key, step, 0, C)
        k = _resident(channels.k, item, step)
        dots, dp = inner_products(k, q, C.depth), inner_products(_resident(channels.v, item, step), do, C.v_depth)
        weights, ds = _differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, C, OWN == 0)
        pending_dv = add_product(dv, weights, columns_of(do, OWN, 2))
        own_ds = channels.ds.buffers.index(OWN + (step >> 30))
        own_ds.store(unpack(ds, DTYPE, accumulator(PART)))
        publish(channels.ds, 2 * step + OWN)
        wait_full(channels.ds, 2 * step + OWN)
        pending_dq = product(own_ds.permute((1, 0)), columns_of(k, OWN, PIECES))
        pending_dk = add_product(dk, ds, columns_of(q, SHARE, SHARES))
        _hand_over(channels.staging, PIECES * step + OWN, warpgroup_mma_wait(1, deps=[pending_dq]), OWN)
        dk, dv = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv])
        release(channels.q, step)
        for piece in gl.static_range(OWN + 2, PIECES, 2):
            if piece < C.used_pieces:
                pending_dq = product(own_ds.permute((1, 0)), columns_of(k, piece, PIECES))
                _hand_over(channels.staging, PIECES * step + piece, warpgroup_mma_wait(0, deps=[pending_dq]), OWN)
            else:
                wait_for_staging(channels.staging, PIECES * step + piece, True)
                signal(channels.staging, PIECES * step + piece)
    meet()  # the other warpgroup may still be reading K and V
    _leave(channels.v, item, dv * keep_scale if V.has_dropout else dv, OWN)
    _leave(channels.k, item, dk * slope_factor(masking.operands, C), SHARE)


@gluon.jit
def _leave(ring, item, gradient, WHICH: gl.constexpr):
    """Put this warpgroup's share of a gradient in the place of its K or V, for the planning warp to store."""
    whole = matrix(ring.buffers, slot(ring, item))
    if whole.shape[0] == PART:
        share = columns_of(whole, WHICH, whole.shape[1] // gradient.shape[1])
    else:
        share = whole.slice(WHICH * PART, PART)
    share.store(gradient.to(ring.buffers.dtype))
    fence_async_shared()
    release(ring, item)
