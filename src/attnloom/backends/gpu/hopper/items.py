"""The backward pass's items, once the device has chosen a `division`.

A unit is one span of one KV head's members. An item is a tile of keys and a part, which is a unit and one of its cuts.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper.division import batch_and_head
from attnloom.backends.gpu.hopper.registers import uniform
from attnloom.backends.gpu.hopper.work import Queue, next_run
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, FULL_RUNS, PARTIAL_RUNS, schedule_row


class Work(NamedTuple):
    counter: Any
    schedule: Any
    streams: Any
    kv_tiles: Any
    tail: Any  # the parts in the queue's tail, unless the pass is deterministic
    is_alike: Any  # whether all of a KV head's members have the same row of the schedule


class Division(NamedTuple):
    span: Any
    spans: Any  # of a KV head
    cut_bits: Any


@gluon.jit
def division_of(streams):
    span = uniform(gl.load(streams.division))
    return Division(span, (streams.members + span - 1) // span, uniform(gl.load(streams.division + 1)))


@gluon.jit
def queue_of(work, division, C: gl.constexpr):
    """Its heads are parts."""
    count = (work.streams.count // work.streams.members * division.spans) << division.cut_bits
    tail, together = gl.minimum(work.tail, count), gl.to_tensor(1)
    if C.is_deterministic:
        together = uniform(gl.load(work.streams.division + 3))
        tail = gl.minimum(together + count % together, count)
    return Queue(work.counter, work.schedule, count, count, work.kv_tiles, together, tail)


@gluon.jit
def streams_of(streams, division, unit):
    """The first, and the one after the last."""
    kv_head = unit // division.spans
    first = kv_head * streams.members + unit % division.spans * division.span
    return first, gl.minimum(first + division.span, (kv_head + 1) * streams.members)


@gluon.jit
def unit_of(streams, division, stream):
    return stream // streams.members * division.spans + stream % streams.members // division.span


@gluon.jit
def count_steps(work, division, part, tile):
    stream, stop = streams_of(work.streams, division, part >> division.cut_bits)
    alike, steps = gl.where(work.is_alike != 0, stop - stream, 1), 0
    while stream < stop:
        row = schedule_row(work.schedule, *batch_and_head(work.streams, stream), tile)
        if division.cut_bits == 0:
            steps += alike * gl.load(row + ALL_TILES)
        else:
            partial_runs, full_runs = gl.load(row + PARTIAL_RUNS), gl.load(row + FULL_RUNS)
            while partial_runs + full_runs > 0:
                first, end, _, partial_runs, full_runs = next_run(row, work.schedule.capacity, partial_runs, full_runs)
                steps += alike * (((part - first) >> division.cut_bits) - ((part - end) >> division.cut_bits))
        stream += alike
    return steps


@gluon.jit
def is_in_cut(q_tile, part, cut_bits):
    return (q_tile - part) & ((1 << cut_bits) - 1) == 0


@gluon.jit
def tile_and_section(share, C: gl.constexpr):
    """An item's tile of keys and its section of the columns, which it posts as one number."""
    return share // C.tiles.sections, share % C.tiles.sections
