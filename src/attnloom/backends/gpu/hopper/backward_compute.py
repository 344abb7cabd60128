"""What the backward pass's two computing warpgroups do.

Up to dim 128, each owns 64 keys and does all five of their products. Wider gradients do not fit its registers, and
finer tiles have only 64 keys. Then they have roles: the first finds P and dS and owns dV, and the second takes dS to dK
and dQ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from attnloom.backends.gpu.hopper import columns
from attnloom.backends.gpu.hopper.backward_step import begin_step, differentiate
from attnloom.backends.gpu.hopper.items import tile_and_section
from attnloom.backends.gpu.hopper.query_gradient import NO_CHORE, round_due, slope_factor, stage, wait_for_staging
from attnloom.backends.gpu.hopper.registers import PART, accumulator, product, unpack
from attnloom.backends.gpu.hopper.rings import meet, publish, release, signal, slot, wait_empty, wait_full
from attnloom.backends.gpu.hopper.work import STOP, take_item


@gluon.jit
def compute(channels, masking, targets, keep_scale, sums, rounding, work, C: gl.constexpr, OWN: gl.constexpr):
    item, step, steps = 0, 0, 0
    while steps != STOP:
        chore, _, share, steps = take_item(channels.items, item)
        if C.has_chores:
            round_due(sums, rounding, work, masking.operands, chore, steps == STOP, C, OWN)
        if steps != STOP:
            tile, section = tile_and_section(share, C)
            if C.measures:
                _measure_item(channels, masking, targets, keep_scale, item, tile, step, step + steps, C, OWN)
            elif not C.tiles.has_roles:
                _own_part(channels, masking, targets, keep_scale, item, tile, step, step + steps, C, OWN)
            elif OWN == 0:
                _own_scores(channels, masking, targets, keep_scale, item, tile, section, step, step + steps, C)
            else:
                _own_slopes(channels, masking, item, section, step, step + steps, C)
        item, step = item + 1, step + steps
    if not (C.has_chores or C.measures):
        round_due(sums, rounding, work, masking.operands, gl.to_tensor(NO_CHORE), gl.to_tensor(True), C, OWN)


@gluon.jit
def _tile(ring, n, salt, SECTIONS: gl.constexpr, section=None):
    """One section, or all. The index seems to vary with `salt`: wgmma descriptors that are kept for later use spill."""
    first = columns.first_buffer(slot(ring, n) + (salt >> 30), 0 if section is None else section, SECTIONS)
    return columns.tile(ring.buffers, first, SECTIONS.whole if section is None else SECTIONS.width, SECTIONS.buffer)


@gluon.jit
def _start_scores(resident, item, streamed, step, SECTIONS: gl.constexpr, C: gl.constexpr, WHICH: gl.constexpr):
    """K.Q or V.dO for one part."""
    rows = columns.rows_of(_tile(resident, item, step + 2 * WHICH, SECTIONS), WHICH)
    return columns.inner_products(rows, _tile(streamed, step, step + WHICH if C.tiles.has_roles else 0, SECTIONS))


@gluon.jit
def _slopes(channels, step):
    return channels.ds.buffers.index(slot(channels.ds, step))


@gluon.jit
def _put_slopes(channels, step, ds, WHICH: gl.constexpr):
    _slopes(channels, step).slice(WHICH * PART, PART).store(
        unpack(ds, channels.ds.buffers.dtype, accumulator(channels.ds.buffers.shape[2]))
    )


@gluon.jit
def _start_dq(channels, item, section, step, C: gl.constexpr, PIECE: gl.constexpr):
    """A piece of dS.K, over all the item's keys. With too few queries for a wgmma's rows, it is transposed."""
    QK: gl.constexpr = C.tiles.qk
    index = columns.first_buffer(slot(channels.k, item) + ((step + 1) >> 30), section, QK)
    ds, k = _slopes(channels, step), columns.tile(channels.k.buffers, index, C.tiles.dq_width, C.tiles.dq_piece)[PIECE]
    return product(ds.permute((1, 0)), k) if C.tiles.queries == PART else product(k.permute((1, 0)), ds)


@gluon.jit
def _hand_over(staging, n, piece, buffer):
    wait_for_staging(staging, n, True)
    stage(staging, piece, True, buffer)
    publish(staging, n)


@gluon.jit
def _leave(ring, item, place, gradients, factor, FIRST_PART: gl.constexpr):
    """Put the gradients of some parts in the place of their K or V, for the planning warp to store."""
    for part in gl.static_range(len(gradients)):
        columns.put(columns.rows_of(place, FIRST_PART + part), gradients[part], factor)
    fence_async_shared()
    release(ring, item)


@gluon.jit
def _measure_item(
    channels, masking, targets, keep_scale, item, kv_tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    """Find only how large the captures' gradients are, for a later run that adds them in fixed point."""
    T: gl.constexpr = C.tiles
    QK: gl.constexpr = C.tiles.qk
    V: gl.constexpr = C.tiles.v
    OWN_PART: gl.constexpr = OWN % C.parts
    wait_full(channels.k, item)
    wait_full(channels.v, item)
    for step in range(first_step, stop_step):
        wait_full(channels.q, step)
        wait_full(channels.do, step)
        tile = begin_step(channels, masking, (kv_tile * C.parts + OWN_PART) * PART, step, OWN_PART, C)
        dots = _start_scores(channels.k, item, channels.q, step, QK, C, OWN_PART)
        dp = _start_scores(channels.v, item, channels.do, step, V, C, OWN_PART)
        differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, OWN_PART == OWN, C)
        release(channels.q, step)
        if T.has_roles:
            release(channels.do, step)
    release(channels.v, item)
    release(channels.k, item)


@gluon.jit
def _own_part(
    channels, masking, targets, keep_scale, item, kv_tile, first_step, stop_step, C: gl.constexpr, OWN: gl.constexpr
):
    T: gl.constexpr = C.tiles
    QK: gl.constexpr = C.tiles.qk
    V: gl.constexpr = C.tiles.v
    first_key = (kv_tile * 2 + OWN) * PART
    dk, dv = columns.zeros(QK), columns.zeros(V)
    wait_full(channels.k, item)
    if T.holds_keys:
        wait_full(channels.v, item)
        held_k = columns.in_registers(columns.rows_of(_tile(channels.k, item, 0, QK), OWN))
        held_v = columns.in_registers(columns.rows_of(_tile(channels.v, item, 0, V), OWN))
    for step in range(first_step, stop_step):
        wait_full(channels.q, step)
        q, do = _tile(channels.q, step, 0, QK), _tile(channels.do, step, 0, V)
        tile = begin_step(channels, masking, first_key, step, OWN, C)
        if T.holds_keys:
            dots, dp = columns.inner_products(held_k, q), columns.inner_products(held_v, do)
        else:
            dots = _start_scores(channels.k, item, channels.q, step, QK, C, OWN)
            wait_full(channels.v, item, step == first_step)
            dp = _start_scores(channels.v, item, channels.do, step, V, C, OWN)
        weights, ds = differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, True, C)
        pending_dv = columns.add_products(dv, weights, do)
        # dQ needs both warpgroups' dS. It comes a step late, so that neither waits for the other. In an item's first
        # step it reads stale memory and is thrown away: a product inside a branch would be serialised.
        is_later = step > first_step
        wait_full(channels.ds, step - 1, is_later)
        pending_dq = _start_dq(channels, item, 0, step - 1, C, OWN)
        pending_dk = columns.add_products(dk, ds, q)
        # This slot is free: the other warpgroup published the step before only after it had read it.
        _put_slopes(channels, step, ds, OWN)
        wait_for_staging(channels.staging, 2 * step - 2 + OWN, is_later)
        stage(
            channels.staging, warpgroup_mma_wait(columns.count(QK.width, QK.buffer), deps=[pending_dq]), is_later, OWN
        )
        publish(channels.ds, step)
        signal(channels.staging, 2 * step - 2 + OWN, is_later)
        dk, dv = columns.settle(pending_dk), columns.settle(pending_dv)
        release(channels.q, step)
    wait_full(channels.v, item)
    _leave(channels.v, item, _tile(channels.v, item, 0, V), (dv,), keep_scale if C.variant.has_dropout else 1.0, OWN)
    has_steps = stop_step > first_step
    wait_full(channels.ds, stop_step - 1, has_steps)
    dq = warpgroup_mma_wait(0, deps=[_start_dq(channels, item, 0, stop_step - 1, C, OWN)])
    meet()  # the other warpgroup may still be reading K
    _leave(channels.k, item, _tile(channels.k, item, 0, QK), (dk,), slope_factor(masking.operands, C), OWN)
    if has_steps:  # last, which gives the piece before it time to leave
        _hand_over(channels.staging, 2 * stop_step - 2 + OWN, dq, OWN)


@gluon.jit
def _own_scores(channels, masking, targets, keep_scale, item, kv_tile, section, first_step, stop_step, C: gl.constexpr):
    QK: gl.constexpr = C.tiles.qk
    V: gl.constexpr = C.tiles.v
    dv = ()
    for _ in gl.static_range(gl.constexpr(C.parts)):
        dv += (columns.zeros(V),)
    wait_full(channels.k, item)
    wait_full(channels.v, item)
    for step in range(first_step, stop_step):
        wait_full(channels.q, step)
        sums = ()
        for part in gl.static_range(gl.constexpr(C.parts)):
            tile = begin_step(channels, masking, (kv_tile * C.parts + part) * PART, step, part, C)
            dots = _start_scores(channels.k, item, channels.q, step, QK, C, part)
            if part == 0:
                wait_full(channels.do, step)
            dp = _start_scores(channels.v, item, channels.do, step, V, C, part)
            weights, ds = differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, section == 0, C)
            pending = columns.add_products(dv[part], weights, _tile(channels.do, step, step + part, V, section))
            if part == 0:
                wait_empty(channels.ds, step)
            _put_slopes(channels, step, ds, part)
            if part == C.parts - 1:
                publish(channels.ds, step)
                release(channels.q, step)
            sums += (columns.settle(pending),)
        dv = sums
        release(channels.do, step)
    release(channels.k, item)
    _leave(
        channels.v,
        item,
        _tile(channels.v, item, 0, V, section),
        dv,
        keep_scale if C.variant.has_dropout else 1.0,
        0,
    )


@gluon.jit
def _own_slopes(channels, masking, item, section, first_step, stop_step, C: gl.constexpr):
    T: gl.constexpr = C.tiles
    QK: gl.constexpr = C.tiles.qk
    dk = ()
    for _ in gl.static_range(gl.constexpr(C.parts)):
        dk += (columns.zeros(QK),)
    wait_full(channels.k, item)
    for step in range(first_step, stop_step):
        wait_full(channels.q, step)
        wait_full(channels.ds, step)
        pending, sums = (), ()
        for part in gl.static_range(gl.constexpr(C.parts)):
            ds = _slopes(channels, step).slice(part * PART, PART)
            pending += (columns.add_products(dk[part], ds, _tile(channels.q, step, step, QK, section), False),)
        for part in gl.static_range(gl.constexpr(C.parts)):
            sums += (columns.settle(pending[part]),)
        dk = sums
        release(channels.q, step)
        for piece in gl.static_range(gl.constexpr(T.dq_pieces)):
            n = gl.constexpr(T.dq_pieces) * step + piece
            dq = warpgroup_mma_wait(0, deps=[_start_dq(channels, item, section, step, C, piece)])
            if piece == gl.constexpr(T.dq_pieces) - 1:
                release(channels.ds, step)
            _hand_over(channels.staging, n, dq if T.queries == PART else dq.permute((1, 0)), n & (T.staged - 1))
    _leave(channels.k, item, _tile(channels.k, item, 0, QK, section), dk, slope_factor(masking.operands, C), 0)
