"""How a persistent kernel shares out its work, and walks a row of the schedule.

An item is one tile of one head. A planning warp draws items from a counter and posts them to the program's other warps.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from attnloom.backends.gpu.hopper.registers import uniform
from attnloom.backends.gpu.hopper.rings import post, read, release, signal, wait_empty, wait_full
from attnloom.backends.gpu.hopper.visibility import FULL, UNPOOLED
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, ORDER, RUNS, schedule_row

ITEM_SLOTS = gl.constexpr(4)
STOP = gl.constexpr(-1)  # in place of an item's steps

# How a head's tiles are ordered.
ASCENDING = gl.constexpr(0)
HEAVIER_END = gl.constexpr(1)
SORTED = gl.constexpr(2)

_LOOKAHEAD = gl.constexpr(2)  # the steps left to load when the next item is drawn, which hides the latency of that


class Queue(NamedTuple):
    """Heads go a few at a time, so that what they stream stays in L2.

    The last `tail` heads go together and heaviest tile first, so that all the multiprocessors finish at once.
    """

    counter: Any
    schedule: Any
    heads: Any  # of one batch entry
    all_heads: Any
    tiles: Any
    together: Any
    tail: Any


@gluon.jit
def draw(counter):
    return uniform(gl.atomic_add(counter, 1, sem="relaxed"))


@gluon.jit
def locate(queue, number, query_heads, ORDERING: gl.constexpr):
    """An item's batch entry, head and tile. Each of the queue's heads stands for `query_heads` of the schedule's."""
    head, rank, is_tail = position(queue, number)
    b, h = head // queue.heads, head % queue.heads
    return b, h, ranked_tile(queue, b, h * query_heads, rank, is_tail, ORDERING)


@gluon.jit
def position(queue, number):
    """An item's head among all, how many of that head's items came before it, and whether it is of the tail."""
    body = queue.all_heads - queue.tail
    is_tail = number >= body * queue.tiles
    first = gl.where(is_tail, body, number // (queue.together * queue.tiles) * queue.together)
    count = gl.where(is_tail, queue.tail, gl.minimum(queue.together, body - first))
    rest = number - first * queue.tiles
    return first + rest % count, rest // count, is_tail


@gluon.jit
def ranked_tile(queue, b, h, rank, is_tail, ORDERING: gl.constexpr):
    tile = rank
    if ORDERING == SORTED:
        if is_tail:
            tile = gl.load(schedule_row(queue.schedule, b, h, rank) + ORDER)
    elif ORDERING == HEAVIER_END:
        first_steps = gl.load(schedule_row(queue.schedule, b, h, 0) + ALL_TILES)
        last_steps = gl.load(schedule_row(queue.schedule, b, h, queue.tiles - 1) + ALL_TILES)
        tile = gl.where(last_steps > first_steps, queue.tiles - 1 - rank, rank)
    return tile


@gluon.jit
def post_item(items, item, b, h, tile, steps):
    wait_empty(items, item)
    post(items.buffers, item, (b, h, tile, steps))
    signal(items, item)


@gluon.jit
def take_item(items, item):
    wait_full(items, item)
    b, h = read(items.buffers, item, 0), read(items.buffers, item, 1)
    tile, steps = read(items.buffers, item, 2), read(items.buffers, item, 3)
    release(items, item)
    return b, h, tile, uniform(steps)


@gluon.jit
def ask_for_next(gate, steps, steps_left):
    """Call this before each step's loads, or once if there are none. Drawing any earlier would unbalance the end."""
    mbarrier.arrive(gate.index(0), pred=steps_left == gl.minimum(steps, _LOOKAHEAD))


@gluon.jit
def wait_until_asked(gate, item):
    mbarrier.wait(gate.index(0), item & 1)


@gluon.jit
def next_run(row, capacity, partial_runs, full_runs):
    """The last of the runs that are left, whether it is partial, and the runs then left.

    Tiles go last to first. That starts a causal row at the diagonal, where most scores have their maximum.
    """
    partial, full = row + RUNS + 2 * (partial_runs - 1), row + RUNS + 2 * (capacity + full_runs - 1)
    partial_stop, full_stop = gl.load(partial + 1, partial_runs > 0, 0), gl.load(full + 1, full_runs > 0, 0)
    is_partial = partial_stop > full_stop
    start, taken = gl.load(gl.where(is_partial, partial, full)), is_partial.to(gl.int32)
    return start, gl.maximum(partial_stop, full_stop), is_partial, partial_runs - taken, full_runs - 1 + taken


@gluon.jit
def kind_of(is_partial, place, stop_place):
    return gl.where(is_partial, gl.where(place < stop_place, place, UNPOOLED), FULL)
