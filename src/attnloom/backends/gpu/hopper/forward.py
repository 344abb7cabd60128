"""The forward pass: persistent programs, whose warps each have a role.

One warp plans items and loads their queries, and another streams keys and values; see `forward_loads`. Each warpgroup
owns 64 queries. A step starts Q.K of one tile and P.V of the one before, then runs its softmax while another warpgroup
has the tensor cores. The pipeline does not drain between items.

Values that are too wide for one warpgroup's registers are halved, and a follower multiplies the second half by the
weights that its leader passes on.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from attnloom.backends.gpu.hopper import bias, columns, rows, softmax, splits
from attnloom.backends.gpu.hopper.dequantise import dequantise, stage
from attnloom.backends.gpu.hopper.forward_loads import Channels, key_count, plan, query_span, split_of, stream
from attnloom.backends.gpu.hopper.forward_results import finish, finish_rows, heads_of_rows, store_out
from attnloom.backends.gpu.hopper.registers import (
    PART,
    QUADS,
    accumulator,
    column_indices,
    keep_packed,
    opaque,
    pack,
    per_row,
    product,
    row_indices,
    thread_sums,
    uniform,
    unpack,
    warp_exceeds,
    zeros,
)
from attnloom.backends.gpu.hopper.rings import (
    Ring,
    barriers,
    clear,
    give_turn,
    instruction,
    mailbox,
    read,
    release,
    signal,
    slot,
    specialize,
    wait_empty,
    wait_full,
    wait_turn,
)
from attnloom.backends.gpu.hopper.visibility import FULL, Masking, hide, pooled_words, with_read_words
from attnloom.backends.gpu.hopper.work import ITEM_SLOTS, STOP, take_item

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class _Passed(NamedTuple):
    """From a leader to its follower."""

    weights: Ring
    decays: Any  # of the accumulator, before those weights join it
    normalisers: Ring


@gluon.jit
def forward(q, keys, results, queue, masking, C: gl.constexpr):
    """`C` is a `ForwardConstants`."""
    T: gl.constexpr = C.tiles
    PIECES: gl.constexpr = T.width // T.piece
    staged, offsets, passed = 0, 0, 0
    if T.dequantises:
        STORED: gl.constexpr = keys.arrays[0].descriptor.dtype if C.strip else keys.arrays[0].address.dtype.element_ty
        staged = stage(STORED, T.keys, T.width), stage(STORED, T.keys, T.v_width)
    if not C.strip:
        offsets = rows.offsets_buffer(T.keys), rows.offsets_buffer(T.keys)
    channels = Channels(
        Ring(
            mailbox(ITEM_SLOTS), barriers(ITEM_SLOTS, 1), barriers(ITEM_SLOTS, T.warpgroups + C.streams + T.dequantises)
        ),
        mailbox(2 * ITEM_SLOTS),
        mailbox(2 * ITEM_SLOTS),
        barriers(1, 1),
        _ring(_tiles(q.descriptor.dtype, T.q_slots * T.parts * PIECES, PART, T.piece), T.q_slots * T.parts, 1),
        _ring(_tiles(q.descriptor.dtype, T.stages * PIECES, T.keys, T.piece), T.stages, T.parts),
        _ring(_tiles(q.descriptor.dtype, T.stages * T.halves, T.keys, T.v_width // T.halves), T.stages, T.warpgroups),
        mailbox(8),
        staged,
        offsets,
        _tiles(q.descriptor.dtype, T.warpgroups, PART, T.out_width),
    )
    if T.halves == 2:
        passed = _Passed(
            _ring(_tiles(q.descriptor.dtype, 1, PART, T.keys), 1, 1),
            gl.allocate_shared_memory(gl.float32, [PART], _UNSWIZZLED),
            _ring(gl.allocate_shared_memory(gl.float32, [PART], _UNSWIZZLED), 1, 1),
        )
    if C.dims[0] < T.dim:  # products take a few columns that no load fills
        clear(channels.q.buffers)
        clear(channels.k.buffers)
    fence_async_shared()
    instruction("griddepcontrol.wait;")
    FEW: gl.constexpr = T.spare_registers
    specialize(
        (True, 4, T.registers, _compute, (channels, passed, results, masking, C, 0)),
        (T.warpgroups == 2, 4, T.registers, _second, (channels, passed, results, masking, C)),
        (T.dequantises, 4, T.dequantising_registers, dequantise, (channels, C)),
        (True, 1, FEW, plan, (channels, q, results.tokens, queue, masking, results.partials, C)),
        (True, 1, FEW, stream, (channels, keys, queue.schedule, masking, C, 0)),
        (C.streams == 2, 1, FEW, stream, (channels, keys, queue.schedule, masking, C, 1)),
    )


@gluon.jit
def _tiles(DTYPE: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], gl.NVMMASharedLayout(min(128, 2 * WIDTH), 16))


@gluon.jit
def _ring(buffers, SLOTS: gl.constexpr, READERS: gl.constexpr):
    return Ring(buffers, barriers(SLOTS, 1), barriers(SLOTS, READERS))


@gluon.jit
def _second(channels, passed, results, masking, C: gl.constexpr):
    if C.tiles.halves == 2:
        _follow(channels, passed, results, masking, C)
    else:
        _compute(channels, passed, results, masking, C, 1)


@gluon.jit
def _compute(channels, passed, results, masking, C: gl.constexpr, OWN: gl.constexpr):
    V: gl.constexpr = C.variant
    KEYS: gl.constexpr = C.tiles.keys
    DTYPE: gl.constexpr = channels.v.buffers.dtype
    acc, weights = zeros(channels.v.buffers.shape[2]), pack(zeros(KEYS), DTYPE)
    row_max, row_sum = softmax.lowest_max(KEYS), gl.zeros([PART, 4], gl.float32, QUADS)
    decay = gl.full_like(row_max, 1.0)  # of the accumulator, before `weights` join it; only a follower needs it
    item, step, steps, b, h, first_query, had_many = 0, 0, 0, 0, 0, 0, False
    if C.tiles.takes_turns and OWN == 1:
        give_turn(0)
    while steps != STOP:
        # An item's first Q.K goes with the last P.V of the one before. Before the first item and after the last, one of
        # the two reads stale memory and is thrown away: a product inside a branch would be serialised.
        old, old_max, old_sum = (item - 1, b, h, first_query), row_max, row_sum
        b, h, first_query, steps = take_item(channels.items, item)
        h, first_query = h + OWN % C.tiles.heads, first_query + OWN // C.tiles.heads * PART
        shared = V.shared(masking.operands, b, h)
        if C.tiles.group == 1:
            by_row, q_idx = shared, row_indices(first_query, accumulator(KEYS))
        else:
            by_row, q_idx = V.shared(masking.operands, b, heads_of_rows(h, accumulator(KEYS), C)[:, None]), first_query
        place = b, h, first_query, shared, by_row, V.queries(by_row, q_idx), results.cut_operands
        factor = V.factors(shared)[0]
        own_masking = Masking(
            masking.operands,
            masking.uniform_operands,
            masking.pool,
            masking.row_length,
            key_count(channels, masking, item, C),
            masking.bias,
        )
        part = item * C.tiles.parts + OWN
        wait_full(channels.q, part, steps != STOP)
        q = _queries(channels.q.buffers, slot(channels.q, part), C)
        if C.tiles.holds_queries:
            release(channels.q, part, steps != STOP)
        has = steps != STOP, item > 0, had_many
        pending, started = _start(channels, passed, own_masking, place, q, weights, decay, acc, None, step, has, C, OWN)
        if not C.splits:  # all that needs no product is done while they run
            normaliser = finish_rows(channels, results, masking, old_max, old_sum, old, C)
        values, first_key, ahead = _score(channels, passed, own_masking, place, started, step, has, C)
        if C.tiles.awaits_queries:
            release(channels.q, part, steps == 1)
        row_max = softmax.raised_max(softmax.lowest_max(KEYS), values, factor, V)
        first_weights, row_sum = softmax.weigh(values, row_max, factor, V, C.is_invariant)
        # These two keep the exponentials ahead of the wait for P.V; see `_absorb`.
        row_sum = opaque(row_sum.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
        wait_full(channels.v, step - 1, item > 0)
        acc = _settle(channels, pending, step, item > 0)
        weights = _drop(pack(first_weights, DTYPE), place, first_key, C)
        if item > 0:
            is_whole = True
            if C.splits:
                first_slot, split, count = split_of(channels, item - 1)
                if uniform(count) > 1:
                    is_whole, acc, old_max, old_sum = splits.merge(
                        results.partials, first_slot, split, count, acc, old_max, old_sum, C, OWN
                    )
            if is_whole:
                if C.splits:
                    normaliser = finish_rows(channels, results, masking, old_max, old_sum, old, C)
                finish(channels, passed, results, masking, acc, normaliser, old, C, OWN)
        decay = gl.full_like(row_max, 1.0)
        for later in range(step + 1, step + steps):
            both = True, True, later > step + 1
            adding, begun = _start(
                channels, passed, own_masking, place, q, weights, decay, acc, ahead, later, both, C, OWN
            )
            values, first_key, ahead = _score(channels, passed, own_masking, place, begun, later, both, C)
            if C.tiles.awaits_queries:
                release(channels.q, part, later == step + steps - 1)
            earlier_max = row_max
            acc, row_max, row_sum, weights = _absorb(channels, adding, later, row_max, row_sum, values, factor, C)
            weights = _drop(weights, place, first_key, C)
            decay = softmax.decay(earlier_max, row_max, V)
        if not C.tiles.holds_queries and not C.tiles.awaits_queries:
            release(channels.q, part, steps != STOP)
        item, step, had_many = item + 1, step + steps, steps > 1
    if C.tiles.takes_turns and OWN == 0:
        wait_turn(0)
    tma.store_wait(0)


@gluon.jit
def _segments(buffers, index, C: gl.constexpr):
    """The columns of a tile of q or k that are not all padding, in powers of two."""
    found = ()
    for i in gl.static_range(len(C.tiles.segments)):
        found += (_segment(buffers, index, C.tiles.segments[i][0], C.tiles.segments[i][1], C),)
    return found


@gluon.jit
def _segment(buffers, index, START: gl.constexpr, DEPTH: gl.constexpr, C: gl.constexpr):
    piece = buffers.index(index * (C.tiles.width // C.tiles.piece) + START // C.tiles.piece)
    return piece.slice(START % C.tiles.piece, DEPTH, dim=1) if C.tiles.piece > DEPTH else piece


@gluon.jit
def _queries(buffers, index, C: gl.constexpr):
    segments = _segments(buffers, index, C)
    if C.tiles.holds_queries:
        held = ()
        for i in gl.static_range(len(segments)):
            held += (segments[i].load(gl.DotOperandLayout(0, accumulator(C.tiles.keys), 2)),)
        segments = held
    return segments


@gluon.jit
def _start(
    channels, passed, masking, place, q, weights, decay, acc, ahead, step, has, C: gl.constexpr, OWN: gl.constexpr
):
    """Start this step's Q.K, and adding the weights of the step before to `acc`.

    `has` says whether there are keys, whether there are weights, and whether `acc` holds a sum: it is never zeroed.
    `ahead` is a guess at a step's first key, with its tile of the bias. L2 takes longer than Q.K to give one.
    """
    V: gl.constexpr = C.variant
    b, h, first_query, cut_operands = place[0], place[1], place[2], place[6]
    has_k, has_v, has_sum = has
    if C.tiles.halves == 2:
        _pass_on(passed, step - 1, weights, decay, has_v)
    wait_full(channels.k, step, has_k)
    first_key = gl.where(has_k, read(channels.steps, step, 0), 0)
    kind = gl.where(has_k, read(channels.steps, step, 1), FULL)
    words = pooled_words(masking, b, h, kind, first_query, first_key, OWN // C.tiles.heads, C)
    if C.cuts is not None:  # noqa: SIM102
        if has_k & (read(channels.steps, step, 2) != 0):
            words &= _own_keys(cut_operands, b, first_query, first_key, C)
    if not V.is_given:
        copied = 0
    elif ahead is None or ahead[0] != first_key:
        copied = bias.load(masking.bias, b, h, first_query, first_key, C.tiles.keys)
    else:
        copied = ahead[1]
    _fence_rows(C)
    if C.tiles.takes_turns:
        wait_turn(OWN)
    k = _segments(channels.k.buffers, slot(channels.k, step), C)
    dots = product(q[0], k[0].permute((1, 0)))
    for i in gl.static_range(1, len(k)):
        dots = warpgroup_mma(q[i], k[i].permute((1, 0)), dots, is_async=True)
    wait_full(channels.v, step - 1, has_v)
    _fence_rows(C)
    v = columns.tile(channels.v.buffers, slot(channels.v, step - 1) * C.tiles.halves, C.tiles.v_used, C.tiles.v_used)
    pending = columns.add_products(columns.without_padding(acc, C.tiles.v_used), weights, v, True, has_sum)
    if C.tiles.takes_turns:
        give_turn(1 - OWN)
    words = with_read_words(words, masking, b, h, kind, first_query, first_key, C)
    return pending, (dots, first_key, kind, words, copied)


@gluon.jit
def _score(channels, passed, masking, place, started, step, has, C: gl.constexpr):
    """A step's scores and first key, and a guess at the next step's."""
    V: gl.constexpr = C.variant
    b, h, first_query, shared, by_row, queries, _ = place
    dots, first_key, kind, words, copied = started
    has_k, has_v = has[0], has[1]
    dots = warpgroup_mma_wait(columns.count(C.tiles.v_used, C.tiles.v_used), deps=[dots])
    if C.tiles.halves == 2:  # only now, so that the follower's product runs during the softmax
        signal(passed.weights, step - 1, has_v)
    release(channels.k, step, has_k)
    if C.uniform_test is None:
        keys = V.keys(by_row, column_indices(first_key, C.tiles.keys))
        if V.is_given:
            keys += (bias.unpacked(masking.bias, copied, C.tiles.keys),)
        values = V.score(by_row, queries, keys, dots)[0]
        if kind != FULL:
            values = hide(values, -float("inf"), words, masking, shared, first_query, first_key, C)
    elif kind == FULL:
        values = V.score(shared, V.queries(shared, first_query), V.keys(shared, first_key), dots)[0]
    else:
        values = V.score(shared, queries, V.keys(shared, column_indices(first_key, C.tiles.keys)), dots)[0]
        values = hide(values, -float("inf"), words, masking, shared, first_query, first_key, C)
    following = (gl.maximum(first_key - C.tiles.keys, 0),)
    if V.is_given:
        following += (bias.load(masking.bias, b, h, first_query, following[0], C.tiles.keys),)
    return values, first_key, following


@gluon.jit
def _own_keys(operands, b, first_query, first_key, C: gl.constexpr):
    """As words, for a document among whose keys lie others."""
    CUTS: gl.constexpr = C.cuts
    bits = gl.zeros([PART, 8], gl.int32, accumulator(8)) + (1 + (column_indices(0, 8) & 1))
    words = gl.zeros([PART, 4], gl.int32, QUADS)
    for start in range(0, C.tiles.keys, 8):
        is_own = CUTS.holds(operands, b, first_query, column_indices(opaque(first_key + start), 8))
        words |= thread_sums(gl.where(is_own, bits, 0)) << (start >> 2)
    return words


@gluon.jit
def _fence_rows(C: gl.constexpr):
    """Products see shared memory through the same proxy as strips do, but rows come through the other."""
    if not C.strip and not C.tiles.dequantises:
        fence_async_shared()


@gluon.jit
def _settle(channels, pending, step, has_v):
    acc = columns.with_padding(columns.settle(pending))
    release(channels.v, step - 1, has_v)
    return acc


@gluon.jit
def _absorb(channels, pending, step, row_max, row_sum, values, factor, C: gl.constexpr):
    """Take a step's scores into the softmax. Gives its new state, and their packed weights."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.v.buffers.dtype
    if C.tiles.overlaps:
        weights, sums = softmax.weigh(values, row_max, factor, V, C.is_invariant)
        is_stale = softmax.is_stale(sums, DTYPE)
        wait_full(channels.v, step - 1)  # returns at once, but ptxas cannot hoist the wait for P.V across it
        acc = _settle(channels, pending, step, True)
        packed = pack(weights, DTYPE)
    else:
        acc = _settle(channels, pending, step, True)
        weights, sums = softmax.weigh(values, row_max, factor, V, C.is_invariant)
        packed = pack(weights, DTYPE)
        is_stale = softmax.is_stale(sums, DTYPE)
    if is_stale:
        acc, row_max, row_sum = softmax.rebase(acc, row_max, row_sum, values, factor, sums, DTYPE, V, C.is_invariant)
        weights, sums = softmax.weigh(values, row_max, factor, V, C.is_invariant)
        packed = pack(weights, DTYPE)
    return acc, row_max, row_sum + sums, packed


@gluon.jit
def _drop(weights, place, first_key, C: gl.constexpr):
    V: gl.constexpr = C.variant
    if V.has_dropout:
        # Each key is hashed by one thread, and not by all the 32 that have its column.
        shared, queries = place[4], place[5]
        hashed = V.keys(shared, first_key + gl.arange(0, C.tiles.keys, gl.BlockedLayout([1], [32], [4], [0])))
        keys = ()
        for i in gl.static_range(len(hashed)):
            keys += (gl.convert_layout(hashed[i], gl.SliceLayout(0, accumulator(C.tiles.keys)))[None, :],)
        weights = keep_packed(weights, V.keep(shared, queries, keys))
    return weights


@gluon.jit
def _pass_on(passed, step, weights, decay, is_real):
    buffer = passed.weights.buffers.index(0)
    wait_empty(passed.weights, step, is_real)
    buffer.store(unpack(weights, buffer.dtype, accumulator(buffer.shape[1])))
    passed.decays.store(decay)
    fence_async_shared()


@gluon.jit
def _follow(channels, passed, results, masking, C: gl.constexpr):
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator(channels.v.buffers.shape[2]))
    item, step, quads = 0, 0, gl.zeros([PART, 4], gl.float32, QUADS)
    b, h, first_query, steps = take_item(channels.items, item)
    while steps != STOP:
        acc = zeros(channels.v.buffers.shape[2])
        for each in range(step, step + steps):
            wait_full(passed.weights, each)
            decay = passed.decays.load(ROWS)
            if warp_exceeds(gl.broadcast(per_row(-decay, quads), quads)[0], -1.0):
                acc *= decay[:, None]
            wait_full(channels.v, each)
            _fence_rows(C)
            values = channels.v.buffers.index(slot(channels.v, each) * 2 + 1)
            acc = warpgroup_mma_wait(
                0, deps=[warpgroup_mma(passed.weights.buffers.index(0), values, acc, is_async=True)]
            )
            release(passed.weights, each)
            release(channels.v, each)
        span = query_span(channels, masking, item, b, C)
        wait_full(passed.normalisers, item)
        acc *= passed.normalisers.buffers.load(ROWS)[:, None]
        release(passed.normalisers, item)
        store_out(channels, results, acc, span, h, first_query, acc.shape[1], 1)
        item, step = item + 1, step + steps
        b, h, first_query, steps = take_item(channels.items, item)
    tma.store_wait(0)
