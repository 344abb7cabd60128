"""From a step's products Q.K and dO.V to its weights and the gradient of its scores.

Scores are transposed, keys on the rows, so that P and dS enter the products for dV and dK straight from registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from attnloom.backends.gpu.hopper import bias, columns
from attnloom.backends.gpu.hopper.prelude import STATISTICS
from attnloom.backends.gpu.hopper.registers import (
    ONE_EACH,
    accumulator,
    as_columns,
    column_indices,
    opaque,
    pack,
    row_indices,
)
from attnloom.backends.gpu.hopper.rings import cell, read, reinterpret, slot
from attnloom.backends.gpu.hopper.visibility import FULL, UNEVEN, hide, pooled_words, with_read_words
from attnloom.backends.gpu.operations import LOG2E


@gluon.jit
def _statistic(channels, step, WHICH: gl.constexpr, C: gl.constexpr):
    values = channels.statistics.index(slot(channels.q, step) * STATISTICS + WHICH)
    return values.load(gl.SliceLayout(0, accumulator(C.tiles.queries)))[None, :]


@gluon.jit
def _is_large(channels, step):
    """Whether the step's logits are, so that it needs the third statistic."""
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    cells = reinterpret(channels.statistics, gl.int32, [channels.statistics.numel, 1], LAYOUT)
    first = (slot(channels.q, step) * STATISTICS + 2) * channels.statistics.shape[1]
    return cell(cells.index(first)) != 0


@gluon.jit
def begin_step(channels, masking, first_key, step, part, C: gl.constexpr):
    """Read what a step needs before its products start: they keep shared memory so busy that a load waits for them."""
    first_query, kind = read(channels.steps, step, 0), read(channels.steps, step, 1)
    is_large = _is_large(channels, step) if C.variant.is_bounded else False
    b, h = read(channels.steps, step, 2), read(channels.steps, step, 3)
    words = pooled_words(masking, b, h, kind, first_key, first_query, part, C)
    words = with_read_words(words, masking, b, h, kind, first_key, first_query, C)
    kind = gl.where((kind == FULL) & is_large, UNEVEN, kind)
    lse = _statistic(channels, step, 0, C)
    copied = bias.load(masking.bias, b, h, first_key, first_query, C.tiles.queries) if C.variant.is_given else 0
    return first_key, first_query, C.variant.shared(masking.operands, b, h), kind, words, (lse, copied)


@gluon.jit
def _sides(place, C: gl.constexpr, IS_FULL: gl.constexpr):
    """What the variant needs of a step's queries and keys. On a uniform tile, one of each stands for all."""
    V: gl.constexpr = C.variant
    kv_idx, q_idx, shared = place
    if C.uniform_test is None or not IS_FULL:
        q_idx, kv_idx = column_indices(q_idx, C.tiles.queries), row_indices(kv_idx, accumulator(C.tiles.queries))
    return V.queries(shared, q_idx), V.keys(shared, kv_idx)


@gluon.jit
def _weigh(channels, masking, place, words, loaded, dots, step, C: gl.constexpr, IS_PARTIAL: gl.constexpr):
    """P, and P times the score's slope. Both are exactly 0 on a hidden pair, whatever the score gives there."""
    V: gl.constexpr = C.variant
    first_key, first_query, shared = place
    queries, keys = _sides(place, C, not IS_PARTIAL)
    lse, copied = loaded
    if V.is_given:
        keys += (bias.unpacked(masking.bias, copied, C.tiles.queries),)
    values, slopes = V.score(shared, queries, keys, dots)
    if V.is_bounded:
        exponents = values * (V.factors(shared)[0] * LOG2E) - lse
        if IS_PARTIAL:
            exponents -= _statistic(channels, step, 2, C)
        weights = gl.exp2(exponents)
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
def differentiate(channels, masking, targets, keep_scale, tile, dots, dp, step, scatters, C: gl.constexpr):
    """From the two products in flight, the packed P that dropout keeps and the packed gradient of the dots."""
    V: gl.constexpr = C.variant
    DTYPE: gl.constexpr = channels.ds.buffers.dtype
    first_key, first_query, shared, kind, words, loaded = tile
    place = first_key, first_query, shared
    dots = warpgroup_mma_wait(columns.count(C.tiles.v.whole, C.tiles.v.buffer), deps=[dots])
    # The branch also keeps ptxas from hoisting the wait for dP over the exponentials, which should overlap with it.
    if kind == FULL:
        weights, sloped = _weigh(channels, masking, place, words, loaded, dots, step, C, False)
    else:
        weights, sloped = _weigh(channels, masking, place, words, loaded, dots, step, C, True)
    delta = _statistic(channels, step, 1, C)
    dp = warpgroup_mma_wait(0, deps=[dp])
    if V.has_dropout:
        # Each query is hashed by one thread, and not by all the 32 that have its column.
        queries = V.queries(shared, first_query + gl.arange(0, C.tiles.queries, ONE_EACH))
        kept = V.keep(shared, as_columns(queries), _sides(place, C, False)[1])
        excess = gl.where(kept, dp * keep_scale - delta, -delta)
    else:
        excess = dp - delta
    if V.has_gradients and scatters:
        dscore = weights * excess
        if C.uniform_test is not None and kind == FULL:
            V.scatter(targets, shared, *_sides(place, C, True), dots, dscore, weights != 0, C.measures)
        else:  # with indices of its own, or the score's offsets would stay in registers until here
            sides = _sides((opaque(first_key), opaque(first_query), shared), C, False)
            V.scatter(targets, shared, *sides, dots, dscore, weights != 0, C.measures)
    ds = pack(sloped * excess, DTYPE)
    if V.has_dropout:
        weights = gl.where(kept, weights, 0.0)
    if weights.dtype.is_floating():
        weights = pack(weights, DTYPE)
    return weights, ds
