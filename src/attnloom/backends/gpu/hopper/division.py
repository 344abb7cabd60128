"""How the backward pass divides the queries that read one tile of keys among several items.

A stream is one query head of one batch entry, and the streams that share a KV head are its members. An item that took
them all would often be too long: too few items would fill the chip unevenly, and those at work would be so far apart in
Q, dO and the sums of dQ that none found another's reads in L2. So an item takes a span of the members, and of their
tiles of queries only one in every `cuts`. Each such part leaves a dK and a dV of its own, which `sum_parts` adds up.

That costs memory traffic, which short items never repay. Their length depends on the mask, so the device decides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnloom.backends.gpu.operations import await_predecessor
from attnloom.backends.gpu.schedule_kernels import ALL_TILES

_SAMPLES = tl.constexpr(256)  # rows of the schedule
_CANDIDATES = tl.constexpr(256)
# Costs are in steps, and were measured on an H100.
_ITEM = tl.constexpr(1.5)
_SUM_LAUNCH, _SUM_ITEM = tl.constexpr(2.0), tl.constexpr(0.01)
_EXPOSED_TILE = tl.constexpr(1.5)  # of dQ, that is zeroed before the first wave can add, and rounded after the last
# The time grows with each byte past this that an item streams.
_IN_L2, _MISS_RATE = tl.constexpr(8e6), tl.constexpr(1 / 55e6)


class Streams(NamedTuple):
    """They count heads within batch entries; or the reverse if the batch shares K and V, to keep members adjacent."""

    count: Any
    inner: Any  # the size of the axis that is counted first
    is_batch_inner: Any
    members: Any
    kv_heads: Any
    division: Any  # in memory: the span, and the log2 of `cuts`


class Workload(NamedTuple):
    schedule_rows: Any
    kv_tiles: Any
    q_tiles: Any
    tail: Any  # see `items.Work`
    step_bytes: Any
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
    cost = _cost(streams, workload, span, cut_bits, parts, tl.sum(steps) / _SAMPLES, tl.max(steps))
    is_best = candidate == tl.argmin(tl.where(parts <= workload.most_parts, cost, float("inf")), 0)
    tl.store(streams.division, tl.max(tl.where(is_best, span, 0)))
    tl.store(streams.division + 1, tl.max(tl.where(is_best, cut_bits, 0)))


@triton.jit
def _cost(streams, workload, span, cut_bits, parts, mean_steps, most_steps):
    tiles, cuts = (streams.count // streams.members * workload.kv_tiles).to(tl.float32), (1 << cut_bits).to(tl.float32)
    longest = span * tl.ceil(most_steps / cuts) + _ITEM
    time = tl.maximum(tiles * (streams.members * mean_steps + parts * _ITEM) / workload.multiprocessors, longest)
    # Unequal items go longest first and end together, but equal ones go in waves.
    is_equal = (mean_steps > 0.8 * most_steps) & (streams.members % span == 0)
    waves = tl.ceil(tiles * parts / workload.multiprocessors)
    time = tl.maximum(time, tl.where(is_equal, waves * (span * mean_steps / cuts + _ITEM), 0.0))
    misses = tl.clamp((span * mean_steps / cuts * workload.step_bytes - _IN_L2) * _MISS_RATE, 0.0, 0.5)
    exposed = tl.minimum(workload.tail / cuts * span, streams.count) * workload.q_tiles / workload.multiprocessors
    summing = tl.where(parts > 1, _SUM_LAUNCH + tiles * parts * _SUM_ITEM, 0.0)
    return time * (1 + misses) + exposed * _EXPOSED_TILE + summing


@triton.jit
def sum_parts(totals, others, sizes, streams, BLOCK: tl.constexpr):
    """Add to the first part's dK and dV the others', which are laid out alike. Each argument is a pair."""
    await_predecessor(True)
    parts = tl.cdiv(streams.members, tl.load(streams.division)) << tl.load(streams.division + 1)
    is_k = tl.program_id(1) == 0
    total, other = tl.where(is_k, totals[0], totals[1]), tl.where(is_k, others[0], others[1])
    size = tl.where(is_k, sizes[0], sizes[1])
    if parts > 1:
        for first in range(tl.program_id(0).to(tl.int64) * BLOCK, size, tl.num_programs(0) * BLOCK):
            at = first + tl.arange(0, BLOCK)
            values = tl.load(total + at, at < size).to(tl.float32)
            for part in tl.range(parts - 1, loop_unroll_factor=4):
                values += tl.load(other + part * size + at, at < size).to(tl.float32)
            tl.store(total + at, values, at < size)
