"""The online softmax of the forward pass.

Weights are relative to `row_max`, which is the greatest score that a row had when it was last raised. It is raised only
when a weight grows large, so most steps neither look for a maximum nor rescale the accumulator.

With a bounded score (see `VariantCode`), `row_max` is in units of log2, and one multiply-add precedes the exponential.
Any other score may be near float32's limit: there `row_max` is in the score's units, and is subtracted first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper.registers import PART, QUADS, accumulator, per_row, thread_sums, warp_exceeds
from attnloom.backends.gpu.operations import LOG2E

# No finite score is below this, and unlike -inf it can be subtracted from a hidden pair's -inf.
_LOWEST = gl.constexpr(-3.4028234663852886e38)
# Limits on one thread's sum of a step's weights in a row. Under a low one, sharp logits rebase in every few steps.
_FLOAT16_LIMIT = gl.constexpr(65504.0)  # the greatest float16. Scaling weights down for more room would lose small ones
_BFLOAT16_LIMIT = gl.constexpr(2.0**24)
_FUSED = gl.constexpr("{ .reg .f32 t; neg.f32 t, $3; fma.rn.f32 $0, $1, $2, t; }")


@gluon.jit
def lowest_max(COLUMNS: gl.constexpr):
    return gl.full([PART], _LOWEST, gl.float32, gl.SliceLayout(1, accumulator(COLUMNS)))


@gluon.jit
def lowest_like(row_max):
    return gl.full_like(row_max, _LOWEST)


@gluon.jit
def raised_max(row_max, values, factor, V: gl.constexpr):
    greatest = gl.max(values, 1)
    if V.is_bounded:
        greatest *= factor * LOG2E
    return gl.maximum(row_max, greatest)


@gluon.jit
def weigh(values, row_max, factor, V: gl.constexpr, IS_INVARIANT: gl.constexpr):
    """The weights, and each thread's sums of them."""
    if V.is_bounded and IS_INVARIANT:  # where the compiler fuses nothing. `gl.fma` makes ptxas serialise the products
        terms = values, gl.full_like(values, factor * LOG2E), gl.broadcast(row_max[:, None], values)[0]
        weights = gl.exp2(gl.inline_asm_elementwise(_FUSED, "=f,f,f,f", terms, gl.float32, True, 1))
    elif V.is_bounded:
        weights = gl.exp2(values * (factor * LOG2E) - row_max[:, None])
    else:
        weights = gl.exp2((values - row_max[:, None]) * LOG2E)
    return weights, thread_sums(weights)


@gluon.constexpr_function
def _limit(dtype):
    return _BFLOAT16_LIMIT if dtype.is_bf16() else _FLOAT16_LIMIT


@gluon.jit
def is_stale(sums, DTYPE: gl.constexpr):
    """Whether this warp must `rebase` before it uses the weights that have these sums."""
    return warp_exceeds(sums, _limit(DTYPE))


@gluon.jit
def decay(row_max, new_max, V: gl.constexpr):
    return gl.exp2((row_max - new_max) * (1.0 if V.is_bounded else LOG2E))


@gluon.jit
def rebase(
    acc, row_max, row_sum, values, factor, sums, DTYPE: gl.constexpr, V: gl.constexpr, IS_INVARIANT: gl.constexpr
):
    """Raise the maximum to cover `values`. No product may be in flight, or ptxas would serialise them all."""
    new_max = raised_max(row_max, values, factor, V)
    if IS_INVARIANT:  # a row's bits must not depend on the rows that share its warp
        is_over = gl.max(gl.where(sums <= _limit(DTYPE), 0, 1), 1)
        new_max = gl.where(gl.convert_layout(is_over, row_max.type.layout, assert_trivial=True) != 0, new_max, row_max)
    share = decay(row_max, new_max, V)
    return acc * per_row(share, acc), new_max, row_sum * per_row(share, row_sum)


@gluon.jit
def finish(row_max, row_sum, sinks, h, V: gl.constexpr, HAS_SINKS: gl.constexpr):
    """The factor that normalises the accumulator, lse, and what rounding took from lse."""
    total = gl.sum(row_sum, 1)
    top = gl.convert_layout(row_max, gl.SliceLayout(1, QUADS), assert_trivial=True)
    share, lost = 1.0, 0.0
    if V.is_bounded:
        in_log2, top = top, top * (1.0 / LOG2E)
        lost = gl.fma(top, gl.full_like(top, -LOG2E), in_log2) * (1.0 / LOG2E)
    if HAS_SINKS:
        sink = gl.load(sinks + h)
        share = gl.exp2(gl.minimum(top - sink, 0.0) * LOG2E)
        top, lost = gl.maximum(top, sink), gl.where(top < sink, 0.0, lost)
        total = total * share + gl.exp2((sink - top) * LOG2E)
    log_total = gl.log2(total) * (1.0 / LOG2E)
    lse = top + log_total
    return gl.where(total == 0, 0.0, share / total), lse, (top - lse) + log_total + lost
