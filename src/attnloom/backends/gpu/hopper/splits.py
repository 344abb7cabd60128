"""With too few tiles of queries to fill the chip, each one's steps are split among several items.

Every split leaves its softmax state in memory. Whichever finishes last merges them all, in their order.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper import softmax
from attnloom.backends.gpu.hopper.registers import PART, QUADS, per_row, uniform
from attnloom.backends.gpu.hopper.rings import thread_barrier

MOST = gl.constexpr(32)
LEAST_STEPS = gl.constexpr(4)  # of a split
_OVERHEAD = gl.constexpr(2.0)  # of an item, in steps
_MERGING = gl.constexpr(0.75)  # of one split, in steps


class Partials(NamedTuple):
    states: Any  # [slot, part]: the accumulator, then the maxima and the sums, each in the order of the registers
    arrivals: Any  # [slot, part], at first 0: at a tile's first slot, how many of its splits have finished
    slots: Any


@gluon.jit
def best_count(items, heaviest, lightest, slots):
    """The splits for each tile that finish soonest, by a model in which the tiles' steps are spread evenly."""
    count = 1 + gl.arange(0, MOST, gl.BlockedLayout([1], [32], [1], [0]))
    waves = gl.cdiv(items * count, gl.num_programs(0))
    # Where the tiles differ, light items fill the last wave.
    load = gl.where(heaviest > 2 * lightest, (items * count).to(gl.float32) / gl.num_programs(0), waves.to(gl.float32))
    share = 1.0 / count
    steps = gl.maximum(load * ((heaviest + lightest) * 0.5 * share + _OVERHEAD), heaviest * share + _OVERHEAD)
    cost = (steps + gl.where(count > 1, _MERGING * (count + load), 0.0)).to(gl.int32)
    is_possible = (count == 1) | ((items <= slots // count) & (count * LEAST_STEPS <= heaviest))
    best = gl.min(gl.where(is_possible, cost, 2**31 - 1), 0)
    return uniform(gl.min(gl.where(is_possible & (cost == best), count, MOST), 0))


@gluon.jit
def _places(partials, slot, acc, OWN: gl.constexpr):
    """Of the accumulator, the maxima and the sums. A warp's access to each register is contiguous."""
    WIDTH: gl.constexpr = acc.shape[1]
    start = partials.states + (slot * 2 + OWN).to(gl.int64) * (PART * (WIDTH + 8))
    rows = gl.arange(0, PART, gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))[None, :]
    quads = (
        gl.arange(0, PART, gl.SliceLayout(1, QUADS))[:, None] * 4 + gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :]
    )
    totals = gl.max_contiguous(gl.multiple_of(rows * 8 + (columns // 8 * (PART * 8) + columns % 8), [1, 2]), [1, 2])
    return start + totals, start + PART * WIDTH + quads, start + PART * (WIDTH + 4) + quads


@gluon.jit
def merge(partials, first_slot, split, count, acc, row_max, row_sum, V: gl.constexpr, OWN: gl.constexpr):
    """Gives whether this split was the last, and if so the state of the whole tile."""
    totals, maxima, sums = _places(partials, first_slot + split, acc, OWN)
    gl.store(totals, acc)
    gl.store(maxima, gl.broadcast(per_row(row_max, row_sum), row_sum)[0])
    gl.store(sums, row_sum)
    thread_barrier()  # every thread's stores come before the one thread's release
    is_last = uniform(gl.atomic_add(partials.arrivals + first_slot * 2 + OWN, 1, sem="acq_rel")) == count - 1
    if is_last:
        acc, row_sum, row_max = gl.zeros_like(acc), gl.zeros_like(row_sum), softmax.lowest_like(row_max)
        for each in range(first_slot, first_slot + count):
            totals, maxima, sums = _places(partials, each, acc, OWN)
            top = gl.max(gl.load(maxima, cache_modifier=".cg"), 1)
            their_sum, their_acc = gl.load(sums, cache_modifier=".cg"), gl.load(totals, cache_modifier=".cg")
            top = gl.convert_layout(top, row_max.type.layout, assert_trivial=True)
            new_max = gl.maximum(row_max, top)
            ours, theirs = softmax.decay(row_max, new_max, V), softmax.decay(top, new_max, V)
            acc = acc * per_row(ours, acc) + their_acc * per_row(theirs, acc)
            row_sum = row_sum * per_row(ours, row_sum) + their_sum * per_row(theirs, row_sum)
            row_max = new_max
    return is_last, acc, row_max, row_sum
