"""How the backward pass divides the queries that read one tile of keys among several items.

A stream is one query head of one batch entry, and the streams that share a KV head are its members. An item that took
them all would often be too long: too few items would fill the chip unevenly, and those at work would be so far apart in
Q, dO and the sums of dQ that none found another's reads in L2. So an item takes a span of the members, and of their
tiles of queries only one in every `cuts`. Each such part leaves a dK and a dV of its own, for `gpu.parts` to add.

That costs memory traffic, which short items never repay. Their length depends on the mask, so the device decides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnloom.backends.gpu.schedule_kernels import ALL_TILES

_SAMPLES = tl.constexpr(256)  # rows of the schedule
_CANDIDATES = tl.constexpr(256)
# Costs are in steps, and were measured on an H100.
_ITEM = tl.constexpr(1.5)
_SUM_LAUNCH, _SUM_ITEM = tl.constexpr(2.0), tl.constexpr(0.01)
_EXPOSED_TILE = tl.constexpr(1.5)  # of dQ, that is zeroed before the first wave can add, and rounded after the last
# The time grows with each byte past this that an item streams, or past half of it if equal items take turns at dQ.
_IN_L2, _MISS_RATE = tl.constexpr(8e6), tl.constexpr(1 / 55e6)
# Unequal items drift apart along a span. If a step has this many bytes, each doubling of it costs a step for each tile.
_DRIFT_BYTES = tl.constexpr(1.1e5)
_STAGGER, _LONG_STAGGER = tl.constexpr(2.0**16), tl.constexpr(2.0**19)  # see `_together`


class Streams(NamedTuple):
    """They count heads within batch entries; or the reverse if the batch shares K and V, to keep members adjacent."""

    count: Any
    inner: Any  # the size of the axis that is counted first
    is_batch_inner: Any
    members: Any
    kv_heads: Any
    division: Any  # in memory: the span, the log2 of `cuts`, the parts of a KV head, and `_together`


class Workload(NamedTuple):
    schedule_rows: Any
    items: Any  # of one part
    q_tiles: Any
    tail: Any  # see `items.Work`
    step_bytes: Any
    takes_turns: Any
    is_band: Any  # if it takes turns, whether the mask limits the distance from a query to its keys
    is_alike: Any  # see `items.Work`
    multiprocessors: Any
    most_parts: Any  # that there is room for


@triton.jit
def batch_and_head(streams, stream):
    outer, inner = stream // streams.inner, stream % streams.inner
    return tl.where(streams.is_batch_inner != 0, inner, outer), tl.where(streams.is_batch_inner != 0, outer, inner)


@triton.jit
def divide(streams, schedule, workload):
    """Store the division with the least estimated time. Candidates have ever shorter spans, and then ever more cuts."""
    sample = tl.arange(0, _SAMPLES).to(tl.int64) * workload.schedule_rows // _SAMPLES
    steps = tl.load(schedule.rows + sample * schedule.row_length + ALL_TILES).to(tl.float32)
    candidate = tl.arange(0, _CANDIDATES)
    is_cut = candidate >= _CANDIDATES - 8
    span = tl.where(is_cut, 1, tl.cdiv(streams.members, candidate + 1))
    cut_bits = tl.where(is_cut, candidate - (_CANDIDATES - 8), 0)
    parts = tl.cdiv(streams.members, span).to(tl.int64) << cut_bits
    mean_steps, most_steps = tl.sum(steps) / _SAMPLES, tl.max(steps)
    is_even = mean_steps > 0.8 * most_steps
    cost = _cost(streams, workload, span, cut_bits, parts, mean_steps, most_steps, is_even)
    together = _together(workload, span, mean_steps / (1 << cut_bits), is_even)
    is_best = candidate == tl.argmin(tl.where(parts <= workload.most_parts, cost, float("inf")), 0)
    tl.store(streams.division, tl.max(tl.where(is_best, span, 0)))
    tl.store(streams.division + 1, tl.max(tl.where(is_best, cut_bits, 0)))
    tl.store(streams.division + 2, tl.max(tl.where(is_best, parts, 0)).to(tl.int32))
    tl.store(streams.division + 3, tl.max(tl.where(is_best, together, 0)))


@triton.jit
def _together(workload, span, steps, is_even):
    """The parts whose items alternate in the queue of a deterministic pass: a power of two, which tends to divide all.

    An item adds to dQ after the tile of keys before it, so other streams' items must come between the two. Short items
    need more of those, but too many miss L2. Along a band, neighbours begin at different queries and need fewer.
    """
    step_bytes = workload.step_bytes.to(tl.float32)
    for_long, for_short = tl.minimum(_LONG_STAGGER / step_bytes, 8.0), _STAGGER / tl.sqrt(step_bytes) / (steps + 0.5)
    wanted = tl.where(is_even & (workload.is_band != 0), for_long / 2, tl.maximum(for_long, for_short))
    return 1 << tl.clamp(tl.log2(wanted / tl.where(workload.is_alike != 0, span, 1)) + 0.5, 0.0, 6.0).to(tl.int32)


@triton.jit
def _cost(streams, workload, span, cut_bits, parts, mean_steps, most_steps, is_even):
    tiles, cuts = (streams.count // streams.members * workload.items).to(tl.float32), (1 << cut_bits).to(tl.float32)
    longest = span * tl.ceil(most_steps / cuts) + _ITEM
    time = tl.maximum(tiles * (streams.members * mean_steps + parts * _ITEM) / workload.multiprocessors, longest)
    # Unequal items go longest first and end together, but equal ones go in waves. A short last span is not sorted, so
    # it leaves the end ragged.
    is_equal = is_even & (streams.members % span == 0)
    waves = tl.ceil(tiles * parts / workload.multiprocessors)
    time = tl.maximum(time, tl.where(is_equal, waves * (span * mean_steps / cuts + _ITEM), 0.0))
    time += tl.where(is_even & ~is_equal, longest / 2, 0.0)
    cached = tl.where(is_even & (workload.takes_turns != 0), _IN_L2 / 2, _IN_L2)
    misses = tl.clamp((span * mean_steps / cuts * workload.step_bytes - cached) * _MISS_RATE, 0.0, 0.5)
    exposed = tl.minimum(workload.tail / cuts * span, streams.count) * workload.q_tiles / workload.multiprocessors
    summing = tl.where(parts > 1, _SUM_LAUNCH + tiles * parts * _SUM_ITEM, 0.0)
    heaviness = workload.step_bytes / _DRIFT_BYTES
    drift = tl.log2(span.to(tl.float32)) * heaviness * heaviness * streams.count * workload.q_tiles
    drift = tl.where(is_even | (workload.takes_turns != 0), 0.0, drift / workload.multiprocessors)
    return time * (1 + misses) + drift + exposed * _EXPOSED_TILE + summing
