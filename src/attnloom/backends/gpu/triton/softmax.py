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
def weigh(state, values, factor, CONFIG: tl.constexpr):
    """The weights of a tile's keys, and the state with all but their values taken in. `factor` may vary by row."""
    old_max, row_sum, total = state
    row_max = tl.maximum(old_max, tl.max(values, 1))
    shift = tl.where(row_max == -float("inf"), 0.0, row_max)
    rate = factor * LOG2E
    if CONFIG.folds_max:
        weights = tl.exp2(values * _column(rate) - (shift * rate)[:, None])
    else:  # a finite score times log2(e) may overflow, and would then hide its key
        weights = tl.exp2((values - shift[:, None]) * _column(rate))
    decay = tl.exp2((old_max - shift) * rate)
    return weights, (row_max, row_sum * decay + tl.sum(weights, 1), blocks.scaled(total, decay[:, None]))


@jit
def finish(state, gain, sinks, h, destinations, is_row, CONFIG: tl.constexpr):
    """Store the output, times `gain`, and the lse. Here the state's first part is the score that has weight 1.

    The third destination takes what rounding took from the lse: beside float32's lowest score, that is the whole sum.
    """
    top, row_sum, values = state
    sink = tl.load(sinks + h) if CONFIG.has_sinks else -float("inf")
    shift = tl.maximum(top, sink)
    shift = tl.where(shift == -float("inf"), 0.0, shift)
    share = tl.exp2((top - shift) * LOG2E)
    total = row_sum * share + tl.exp2((sink - shift) * LOG2E)
    lse, is_empty = shift + tl.log(total), total == 0
    blocks.store(destinations[0], is_row, values, tl.where(is_empty, 0.0, gain * share / total)[:, None], CONFIG.v_dim)
    tl.store(destinations[1], lse, is_row)
    tl.store(destinations[2], tl.where(is_empty, 0.0, shift - lse + tl.log(total)), is_row)
