"""A tile's steps may be split among several items, whose softmax states are merged in their order.

With too few tiles to fill the chip, the splits run side by side. Each leaves its state in memory, and whichever
finishes last merges them all. An invariant call always splits at the same keys, into segments. With enough tiles, one
program runs a tile's segments in turn and merges as it goes, which gives the same bits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper import softmax
from attnloom.backends.gpu.hopper.registers import PART, QUADS, per_row, uniform
from attnloom.backends.gpu.hopper.rings import thread_barrier
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, FULL_RUNS, PARTIAL_RUNS, RUNS

MOST = gl.constexpr(64)  # two for each lane
LEAST_STEPS = gl.constexpr(4)  # of a split
SEGMENT = gl.constexpr(2048)  # the keys in each of the first 16. Later ones double after every 8, to leave few to merge
WAVES = gl.constexpr(4)  # of whole items, beyond which segments run in turn
_OVERHEAD = gl.constexpr(2.0)  # of an item, in steps
_MERGING = gl.constexpr(0.75)  # of one split, in steps


class Partials(NamedTuple):
    """Each program has a slot for what it runs in turn, and then come `slots` for the splits that run side by side."""

    states: Any  # [slot, part]: the accumulator, then the maxima and the sums, each in the order of the registers
    arrivals: Any  # [slot, part], at first 0: at a tile's first slot, how many of its splits have finished
    slots: Any


@gluon.jit
def lanes():
    return gl.arange(0, MOST, gl.BlockedLayout([1], [32], [1], [0]))


@gluon.jit
def best_count(items, heaviest, lightest, slots):
    """The splits for each tile that finish soonest, by a model in which the tiles' steps are spread evenly."""
    count = 1 + lanes()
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
def even_steps(row, most):
    """The steps of each split of a row, in the order in which they are walked. Unused lanes have none."""
    steps = gl.maximum(gl.load(row + ALL_TILES), 1)
    count = gl.minimum(gl.maximum(steps // LEAST_STEPS, 1), most)
    return gl.where(lanes() < count, (steps + lanes()) // count, 0)


@gluon.jit
def segment_steps(row, capacity, KEYS: gl.constexpr):
    """The same for segments, which are walked last to first."""
    segment = MOST - 1 - lanes()
    first, end = _first_tile(segment, KEYS), gl.where(segment == MOST - 1, 2**31 - 1, _first_tile(segment + 1, KEYS))
    partial_runs, steps = gl.load(row + PARTIAL_RUNS), gl.zeros_like(segment)
    for run in range(uniform(partial_runs + gl.load(row + FULL_RUNS))):
        ends = row + RUNS + 2 * gl.where(run < partial_runs, run, run - partial_runs + capacity)
        steps += gl.maximum(gl.minimum(gl.load(ends + 1), end) - gl.maximum(gl.load(ends), first), 0)
    return gl.where((gl.load(row + ALL_TILES) == 0) & (segment == 0), 1, steps)


@gluon.jit
def _first_tile(segment, KEYS: gl.constexpr):
    return SEGMENT // KEYS * gl.where(segment < 8, segment, (8 + (segment & 7)) << gl.maximum((segment >> 3) - 1, 0))


@gluon.jit
def count_of(steps):
    return uniform(gl.sum((steps > 0).to(gl.int32), 0))


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def share_of(steps, split):
    """The steps before a split, and its own. Lanes without steps are not counted."""
    rank = gl.associative_scan((steps > 0).to(gl.int32), 0, _add) - 1
    return gl.sum(gl.where(rank < split, steps, 0), 0), gl.sum(gl.where(rank == split, steps, 0), 0)


@gluon.jit
def _places(partials, slot, acc, C: gl.constexpr, OWN: gl.constexpr):
    """Of the accumulator, the maxima and the sums. A warp's access to each register is contiguous."""
    WIDTH: gl.constexpr = acc.shape[1]
    ROWS: gl.constexpr = C.tiles.used_rows
    start = partials.states + (slot * C.tiles.parts + OWN).to(gl.int64) * (ROWS * (WIDTH + 8))
    rows = gl.arange(0, PART, gl.SliceLayout(1, acc.type.layout))[:, None]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, acc.type.layout))[None, :]
    quad_rows = gl.arange(0, PART, gl.SliceLayout(1, QUADS))[:, None]
    quads = quad_rows * 4 + gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :]
    totals = gl.max_contiguous(gl.multiple_of(rows * 8 + (columns // 8 * (ROWS * 8) + columns % 8), [1, 2]), [1, 2])
    addresses = start + totals, start + ROWS * WIDTH + quads, start + ROWS * (WIDTH + 4) + quads
    return addresses, rows < ROWS, quad_rows < ROWS


@gluon.jit
def _leave(partials, slot, acc, row_max, row_sum, C: gl.constexpr, OWN: gl.constexpr):
    addresses, is_row, is_quad = _places(partials, slot, acc, C, OWN)
    gl.store(addresses[0], acc, is_row)
    gl.store(addresses[1], gl.broadcast(per_row(row_max, row_sum), row_sum)[0], is_quad)
    gl.store(addresses[2], row_sum, is_quad)


@gluon.jit
def merge(partials, first_slot, split, count, acc, row_max, row_sum, C: gl.constexpr, OWN: gl.constexpr):
    """Gives whether this split was the last, and if so the state of the whole tile."""
    V: gl.constexpr = C.variant
    is_in_turn = uniform(first_slot) < gl.num_programs(0)
    if C.is_invariant and is_in_turn:  # Triton 3.6 crashes on a store in a branch that is false only once compiled
        is_last, others = uniform(count - split) == 1, uniform(gl.minimum(split, 1))
    else:
        _leave(partials, first_slot + split, acc, row_max, row_sum, C, OWN)
        thread_barrier()  # every thread's stores come before the one thread's release
        arrived = gl.atomic_add(partials.arrivals + first_slot * C.tiles.parts + OWN, 1, sem="acq_rel")
        is_last = uniform(arrived + 1 - count) == 0
        others = uniform(gl.where(is_last, count, 0))
        acc, row_sum, row_max = gl.zeros_like(acc), gl.zeros_like(row_sum), softmax.lowest_like(row_max)
    for each in range(others):
        addresses, is_row, is_quad = _places(partials, first_slot + each, acc, C, OWN)
        top = gl.load(addresses[1], is_quad, cache_modifier=".cg")
        their_sum = gl.load(addresses[2], is_quad, cache_modifier=".cg")
        their_acc = gl.load(addresses[0], is_row, cache_modifier=".cg")
        top = gl.convert_layout(gl.max(top, 1), row_max.type.layout, assert_trivial=True)
        new_max = gl.maximum(row_max, top)
        ours, theirs = softmax.decay(row_max, new_max, V), softmax.decay(top, new_max, V)
        acc = acc * per_row(ours, acc) + their_acc * per_row(theirs, acc)
        row_sum = row_sum * per_row(ours, row_sum) + their_sum * per_row(theirs, row_sum)
        row_max = new_max
    if C.is_invariant and is_in_turn & ~is_last:
        _leave(partials, first_slot, acc, row_max, row_sum, C, OWN)
    return is_last, acc, row_max, row_sum
