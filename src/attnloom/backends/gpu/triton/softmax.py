"""The online softmax that training and decoding share. Its state is `(row_max, row_sum, weighted values)`.

`row_max` is in the units of the variant's `value`, and stays -inf until a row sees a key.
"""

import triton.language as tl

from attnloom.backends.gpu.operations import LOG2E, jit
from attnloom.backends.gpu.triton import blocks


@jit
def start(CONFIG: tl.constexpr):
    row_sum = tl.full([CONFIG.tile_q], 0.0, tl.float32)
    return row_sum - float("inf"), row_sum, blocks.zeros(CONFIG.tile_q, CONFIG.v_dim)


@jit
def _column(x):
    if len(x.shape) == 1:
        x = x[:, None]
    return x


@jit
def row_side(operands, b, h, q_idx, V: tl.constexpr):
    """For rows that each have a head of their own: the variant's `shared`, `rows` and `factor`."""
    shared = V.shared(operands, b, h[:, None])
    return shared, V.queries(shared, q_idx[:, None]), V.factors(V.shared(operands, b, h))[0]


@jit
def _multiply_add(x, factor, term):
    return tl.fma(x, tl.broadcast(factor, x)[0], tl.broadcast(term, x)[0])


@jit
def _row_sums(x, CONFIG: tl.constexpr):
    """The order of `tl.sum` follows the layout that the compiler picks, but a sum of two has only one."""
    if CONFIG.is_invariant:
        for _ in tl.static_range(8):
            if x.shape[1] > 2:
                x = tl.sum(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), 1)
    return tl.sum(x, 1)


@jit
def weigh(state, values, factor, CONFIG: tl.constexpr):
    """The weights of a tile's keys, and the state with all but their values taken in. `factor` may vary by row."""
    old_max, row_sum, total = state
    row_max = tl.maximum(old_max, tl.max(values, 1))
    shift = tl.where(row_max == -float("inf"), 0.0, row_max)
    rate = factor * LOG2E
    if CONFIG.folds_max:
        weights = tl.exp2(_multiply_add(values, _column(rate), -(shift * rate)[:, None]))
    else:  # a finite score times log2(e) may overflow, and would then hide its key
        weights = tl.exp2((values - shift[:, None]) * _column(rate))
    decay = tl.exp2((old_max - shift) * rate)
    return weights, (row_max, row_sum * decay + _row_sums(weights, CONFIG), blocks.scaled(total, decay[:, None]))


@jit
def normalise(top, row_sum, sinks, h, CONFIG: tl.constexpr):
    """What turns a row's weighted values into its output, its lse, and what rounding took from that.

    `top` is the score that has weight 1. Beside float32's lowest score, rounding takes the whole sum.
    """
    sink = tl.load(sinks + h) if CONFIG.has_sinks else -float("inf")
    shift = tl.maximum(top, sink)
    shift = tl.where(shift == -float("inf"), 0.0, shift)
    share = tl.exp2((top - shift) * LOG2E)
    total = row_sum * share + tl.exp2((sink - shift) * LOG2E)
    lse, is_empty = shift + tl.log(total), total == 0
    return tl.where(is_empty, 0.0, share / total), lse, tl.where(is_empty, 0.0, shift - lse + tl.log(total))


@jit
def rounded_off(row_max, factor, CONFIG: tl.constexpr):
    """What `row_max * factor` lacks of the score that has weight 1. At scores of 1e6 that is a few percent."""
    row_max, rate = tl.where(row_max == -float("inf"), 0.0, row_max), factor * LOG2E
    lost = tl.fma(row_max, factor, -(row_max * factor))
    if CONFIG.folds_max:
        lost -= tl.fma(row_max, rate, -(row_max * rate)) * (1.0 / LOG2E)
    return lost


@jit
def final_weights(values, factor, lse, lse_error):
    """For the passes that follow the forward one. Nothing large is rounded before lse is subtracted."""
    return tl.exp2(tl.fma(values, factor, -lse) * LOG2E - lse_error * LOG2E)


@jit
def finish(state, gain, sinks, h, destinations, is_row, CONFIG: tl.constexpr, lost=0.0):
    """Store the output, times `gain`, the lse and its error. The state's first part is `normalise`'s `top`."""
    normaliser, lse, lse_error = normalise(state[0], state[1], sinks, h, CONFIG)
    blocks.store(destinations[0], is_row, state[2], (gain * normaliser)[:, None], CONFIG.v_dim)
    tl.store(destinations[1], lse, is_row)
    tl.store(destinations[2], lse_error + lost, is_row)
