"""The backward pass of listed blocks at dims up to 128, in one kernel that holds a block and walks its readers.

It adds to dQ with atomics, which moves less than gathering every block again for the few rows of a list. Two programs
share a multiprocessor, so that one's products hide the other's loads and exponentials.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from attnloom.backends.gpu.hopper import gather
from attnloom.backends.gpu.hopper.gather import COPIED, KEYS, SWIZZLED
from attnloom.backends.gpu.hopper.registers import (
    ONE_EACH,
    PART,
    accumulator,
    column_indices,
    opaque,
    product,
    uniform,
    zeros,
)
from attnloom.backends.gpu.hopper.rings import thread_barrier
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import inverse
from attnloom.backends.gpu.triton.backward import tile_gradients
from attnloom.backends.gpu.triton.gathered_backward import first_sum, row_starts, term_places

_SCORES = gl.constexpr(accumulator(KEYS.value))


@gluon.jit
def block_gradients(
    q, kv, dout, selected, inverted, terms, sums, batch, reach, operands, keep_scale, CONFIG: gl.constexpr
):
    """One program for each tile of each block in each band. `sums` are dK's, dV's and dQ's."""
    DTYPE: gl.constexpr = q.address.dtype.element_ty
    WIDTH: gl.constexpr = 64 if CONFIG.dim <= 64 and CONFIG.v_dim <= 64 else 128
    TILES: gl.constexpr = CONFIG.block // KEYS
    KV_HEADS: gl.constexpr = CONFIG.teams * CONFIG.team // CONFIG.group
    LISTED: gl.constexpr = CONFIG.listed
    RANGED: gl.constexpr = CONFIG.ranged
    await_predecessor(True)
    sheet, block, band, first_reader, stop_reader = inverse.locate_band(inverted, gl.program_id(0) // TILES)
    if (first_reader == stop_reader) & (not CONFIG.has_range):
        return
    buffers = (
        gl.allocate_shared_memory(DTYPE, [2, KEYS, WIDTH], SWIZZLED),  # K and V
        gl.allocate_shared_memory(DTYPE, [2, PART, WIDTH], SWIZZLED),  # two steps of Q
        gl.allocate_shared_memory(DTYPE, [2, PART, WIDTH], SWIZZLED),  # and of dO
        gl.allocate_shared_memory(DTYPE, [2, PART, KEYS], SWIZZLED),  # the gradients of products, and the weights
    )
    b, kv_head, length = sheet // KV_HEADS, sheet % KV_HEADS, batch.kv_lengths.most
    first_key = block * CONFIG.block + gl.program_id(0) % TILES * KEYS
    kv_idx = first_key + gl.arange(0, KEYS, gl.SliceLayout(1, COPIED))
    gather.copy(buffers[0].index(0), row_starts(kv.k, b, kv_idx, kv_head), kv_idx < length, 0, CONFIG.dim)
    gather.copy(buffers[0].index(1), row_starts(kv.v, b, kv_idx, kv_head), kv_idx < length, 0, CONFIG.v_dim)

    fixed = buffers, q, dout, terms, sums[2], batch, selected, b, kv_head, first_key, keep_scale
    readers = inverse.readers_of(inverted, selected, sheet, block) + first_reader
    rows = (stop_reader - first_reader) * CONFIG.team * CONFIG.q_block
    totals = _walk((zeros(WIDTH), zeros(WIDTH)), fixed, operands[0], readers, rows, LISTED, CONFIG)
    if CONFIG.has_range:
        start, lanes = 0, gl.arange(0, inverse.LANES, ONE_EACH)
        while start * inverse.QUERY_GRAIN < batch.q_lengths.most:
            first, count, start = inverse.next_run(
                reach, batch, sheet, block, start, band, inverted.bands, lanes, CONFIG
            )
            totals = _walk(totals, fixed, operands[1], first, count * CONFIG.group, RANGED, CONFIG)
    own = first_key + gl.arange(0, KEYS, gl.SliceLayout(1, accumulator(WIDTH)))
    _add(sums[0], first_sum(batch, b, kv_head, CONFIG) + own, own < length, totals[0], CONFIG.dim)
    _add(sums[1], first_sum(batch, b, kv_head, CONFIG) + own, own < length, totals[1], CONFIG.v_dim)


@gluon.constexpr_function
def _reductions(count, dim):
    """PTX for a thread's `count` amounts, followed by as many of their rows' addresses, which are 0 for no row."""
    lines = ["{ .reg .pred is_row;"]
    for row in (0, 2):
        start = f"${2 * count + row}"
        lines.append(f"setp.ne.u64 is_row, {start}, 0;")
        for group in range(dim // 16):
            amounts = ", ".join(f"${count + 8 * group + row + i}" for i in (0, 1, 4, 5))
            lines.append(f"@is_row red.relaxed.gpu.global.add.v4.f32 [{start} + {64 * group}], {{{amounts}}};")
    return " ".join([*lines, "}"])


@gluon.constexpr_function
def _constraints(count):
    return ",".join(["=r"] * count + ["f"] * count + ["l"] * count)


@gluon.jit
def _add(sums, place, exists, amounts, DIM: gl.constexpr):
    """A thread's four columns of every 16 lie together in the sums, to take one atomic; see `round_sums`."""
    COUNT: gl.constexpr = amounts.shape[1] // 2
    column = gl.arange(0, amounts.shape[1], gl.SliceLayout(0, amounts.type.layout))[None, :]
    starts = gl.where(exists[:, None], ((sums + place * DIM)[:, None] + (column & 6) * 2).to(gl.int64), 0)
    gl.inline_asm_elementwise(_reductions(COUNT, DIM), _constraints(COUNT), [amounts, starts], gl.int32, False, COUNT)


@gluon.jit
def _row(first, LAYOUT: gl.constexpr):
    return first + gl.arange(0, PART, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def _readers(source, first, count, CONFIG: gl.constexpr):
    """Of a step's rows, as they are copied and as they are scored."""
    copied, scored = _row(first, COPIED), _row(first, _SCORES)
    return inverse.read_readers(source, copied, count, CONFIG), inverse.read_readers(source, scored, count, CONFIG)


@gluon.jit
def _fetch(fixed, source, readers, first, count, CONFIG: gl.constexpr):
    """Start to copy a step's rows. The result is their readers and their terms."""
    buffers, q, dout, kept_terms, _, batch, selected, b, kv_head, _, _ = fixed
    where, at = (selected, batch, source, kv_head, count), first // PART & 1
    q_idx, h, is_row = inverse.locate_rows(where, readers[0], _row(first, COPIED), CONFIG)
    gather.copy(buffers[1].index(at), row_starts(q, b, q_idx, h), is_row, 0, CONFIG.dim)
    gather.copy(buffers[2].index(at), row_starts(dout, b, q_idx, h), is_row, 0, CONFIG.v_dim)
    async_copy.commit_group()
    q_idx, h, is_row = inverse.locate_rows(where, readers[1], _row(first, _SCORES), CONFIG)
    found = (readers[1],)
    for i in gl.static_range(3):
        found += (gl.load(kept_terms[i] + term_places(batch, b, q_idx, h, CONFIG), is_row, 0.0),)
    return found


@gluon.jit
def _walk(totals, fixed, operands, source, count, V: gl.constexpr, CONFIG: gl.constexpr):
    """Take in `count` rows. See `inverse.locate_rows` for `source`."""
    buffers, _, _, _, dq, batch, selected, b, kv_head, first_key, keep_scale = fixed
    dk, dv = totals
    count = uniform(count)
    thread_barrier()
    later = _fetch(fixed, source, _readers(source, 0, count, CONFIG), count * 0, count, CONFIG)
    readers = _readers(source, PART, count, CONFIG)
    for first in range(0, count, PART):
        async_copy.wait_group(0)
        thread_barrier()
        # Without `zero`, the descriptors of the buffers that stay would be kept in registers, and spill.
        at, zero = first // PART & 1, uniform(first * 0)
        keys, values, queries, douts = (
            buffers[0].index(zero),
            buffers[0].index(zero + 1),
            buffers[1].index(at),
            buffers[2].index(at),
        )
        dots, dweights = product(queries, keys.permute((1, 0))), product(douts, values.permute((1, 0)))
        now, later = later, _fetch(fixed, source, readers, first + PART, count, CONFIG)
        readers = _readers(source, first + 2 * PART, count, CONFIG)
        where = selected, batch, source, kv_head, count
        q_idx, h, is_row = inverse.locate_rows(where, now[0], _row(first, _SCORES), CONFIG)
        shared, kv_idx = V.shared(operands, b, h[:, None]), column_indices(opaque(first_key), KEYS)
        position = shared, V.queries(shared, q_idx[:, None]), V.keys(shared, kv_idx)
        exists = is_row[:, None] & (kv_idx < batch.kv_lengths.most)
        terms = now[1][:, None], now[2][:, None], now[3][:, None]
        dots, dweights = warpgroup_mma_wait(0, deps=[dots, dweights])
        weights, dscores = tile_gradients(dots, dweights, terms, exists, position, 0, keep_scale, V, CONFIG, False)
        slopes, kept = buffers[3].index(zero), buffers[3].index(zero + 1)
        kept.store(weights.to(kept.dtype))
        slopes.store(dscores.to(slopes.dtype))
        fence_async_shared()
        thread_barrier()
        share = product(slopes, keys)
        dk = warpgroup_mma(slopes.permute((1, 0)), queries, dk, is_async=True)
        dv = warpgroup_mma(kept.permute((1, 0)), douts, dv, is_async=True)
        ROWS: gl.constexpr = gl.SliceLayout(1, accumulator(keys.shape[1]))
        place = gl.convert_layout(term_places(batch, b, q_idx, h, CONFIG), ROWS, assert_trivial=True)
        is_share = gl.convert_layout(is_row, ROWS, assert_trivial=True)
        _add(dq, place, is_share, warpgroup_mma_wait(2, deps=[share]), CONFIG.dim)
        dk, dv = warpgroup_mma_wait(0, deps=[dk, dv])
    async_copy.wait_group(0)
    return dk, dv
