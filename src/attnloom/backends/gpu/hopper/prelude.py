"""The plain Triton kernels that run before the backward pass."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from attnloom.backends.gpu.hopper.division import batch_and_head, divide
from attnloom.backends.gpu.operations import LOG2E, in_log2
from attnloom.backends.gpu.overlapping import await_predecessor, run_beside
from attnloom.backends.gpu.schedule_kernels import FULL_RUNS, PARTIAL_RUNS, RUNS, schedule_row

RANK_BLOCK = tl.constexpr(8)
_RANK_CHUNK = tl.constexpr(128)
STATISTICS = tl.constexpr(3)
_LARGE = tl.constexpr(1024.0)  # below this, rounding lse changes a weight by less than a tenth of float16's last digit


class Strided(NamedTuple):
    pointer: Any
    strides: Any  # of the batch, the head and the token


class Copies(NamedTuple):
    """Of q and dO in a token order, as contiguous `[batch, head, place, dim]`."""

    tokens: Any  # for each place, or -1
    q: Strided
    q_copy: Any
    do_copy: Any
    heads: Any
    dim: Any


@triton.jit
def _rows(array, b, h, q_idx):
    return array.pointer + (b * array.strides[0] + h * array.strides[1]) + q_idx * array.strides[2]


@triton.jit
def gather_statistics(
    out, do, lse, lse_error, dlse, statistics, counters, counter_count, streams, schedule, workload,
    order, q_len, dim,
    QUERIES: tl.constexpr, WIDTH: tl.constexpr, IS_BOUNDED: tl.constexpr, HAS_DLSE: tl.constexpr,
    QK_WIDTH: tl.constexpr,
):  # fmt: skip
    """Write three arrays of `[stream, query]`, zero the main kernel's counters, and divide its work.

    The first is lse, in the units of `softmax`; it is +inf for an empty row, whose weights are then 0. The second is
    delta, what the softmax takes from each weight's gradient. The third is what rounding took from the first, in units
    of log2. Under a bias such as -1e9, that is the whole of the row's normaliser. With a bounded score it matters only
    to tiles with large logits: it is 0 on all others, and has its lowest bit set on those.

    `order` is `Copies` to make, if `QK_WIDTH` is not 0.
    """
    run_beside(True)
    tiles, program = tl.cdiv(q_len, QUERIES), tl.program_id(0)
    b, h = batch_and_head(streams, program // tiles)
    q_idx, columns = program % tiles * QUERIES + tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    if QK_WIDTH > 0:  # `q_len` then counts the places of an order, which are whole tiles
        q_idx = tl.load(order.tokens + q_idx)
        is_query = q_idx >= 0
        copied_row = (b * order.heads + h).to(tl.int64) * q_len + program % tiles * QUERIES + tl.arange(0, QUERIES)
        wide = tl.arange(0, QK_WIDTH)[None, :]
        queries = tl.load(_rows(order.q, b, h, q_idx)[:, None] + wide, is_query[:, None] & (wide < order.dim), 0.0)
        tl.store(order.q_copy + copied_row[:, None] * order.dim + wide, queries, wide < order.dim)
    else:
        is_query = q_idx < q_len
    is_inside = is_query[:, None] & (columns < dim)
    outs = tl.load(_rows(out, b, h, q_idx)[:, None] + columns, is_inside, 0.0).to(tl.float32)
    douts = tl.load(_rows(do, b, h, q_idx)[:, None] + columns, is_inside, 0.0)
    if QK_WIDTH > 0:
        tl.store(order.do_copy + copied_row[:, None] * dim + columns, douts, columns < dim)
    delta = tl.sum(outs * douts.to(tl.float32), 1)
    if HAS_DLSE:
        delta -= tl.load(_rows(dlse, b, h, q_idx), is_query, 0.0)
    log_sum = tl.load(_rows(lse, b, h, q_idx), is_query, -float("inf"))
    is_empty = log_sum == -float("inf")
    vectors, size = statistics + program * QUERIES + tl.arange(0, QUERIES), tl.num_programs(0) * QUERIES
    error = tl.load(_rows(lse_error, b, h, q_idx), ~is_empty, 0.0)
    log_sum = tl.where(is_empty, 0.0, log_sum)
    if IS_BOUNDED:
        log_sum, error = in_log2(log_sum, error)
        marked = (error.to(tl.int32, bitcast=True) | 1).to(tl.float32, bitcast=True)
        error = tl.where(tl.max(tl.abs(log_sum)) > _LARGE, marked, 0.0)
    else:
        error *= LOG2E
    tl.store(vectors, tl.where(is_empty, float("inf"), log_sum))
    tl.store(vectors + size, tl.where(is_empty, 0.0, delta))
    tl.store(vectors + 2 * size, error)
    for counter in range(program, counter_count, tl.num_programs(0)):
        tl.store(counters + counter, 0)
    if program == 0:  # only this needs the schedule
        await_predecessor(True)
        divide(streams, schedule, workload)


@triton.jit
def rank_tiles(schedule, table, head_copies, kv_tiles, q_tiles):
    """Fill the table of `Ranks` from a schedule by keys."""
    await_predecessor(True)
    blocks = tl.cdiv(q_tiles, RANK_BLOCK)
    copy = tl.program_id(0) // blocks
    q_tile = (tl.program_id(0) % blocks * RANK_BLOCK + tl.arange(0, RANK_BLOCK))[None, :]
    before = tl.zeros([1, RANK_BLOCK], tl.int32)
    for first in range(0, kv_tiles, _RANK_CHUNK):
        kv_tile = first + tl.arange(0, _RANK_CHUNK)[:, None]
        row = schedule_row(schedule, copy // head_copies, copy % head_copies, kv_tile)
        visits = _visits(row + RUNS, tl.load(row + PARTIAL_RUNS, kv_tile < kv_tiles, 0), q_tile)
        visits += _visits(row + RUNS + 2 * schedule.capacity, tl.load(row + FULL_RUNS, kv_tile < kv_tiles, 0), q_tile)
        addresses = table + (copy.to(tl.int64) * kv_tiles + kv_tile) * q_tiles + q_tile
        tl.store(addresses, before + tl.cumsum(visits, 0) - visits, (kv_tile < kv_tiles) & (q_tile < q_tiles))
        before += tl.sum(visits, 0, keep_dims=True)


@triton.jit
def _visits(runs, counts, q_tile):
    found = tl.zeros([_RANK_CHUNK, RANK_BLOCK], tl.int32)
    for run in range(tl.max(counts)):
        start, stop = tl.load(runs + 2 * run, run < counts, 0), tl.load(runs + 2 * run + 1, run < counts, 0)
        found += ((start <= q_tile) & (q_tile < stop)).to(tl.int32)
    return found
