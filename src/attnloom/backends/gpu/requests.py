"""The schedule of a paged call. Its rows are the tiles of all the requests, end to end, as only the device knows them.

Requests with few queries get no row: the decoding kernels take those.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, COUNTER, EXTRA, classify_row, schedule_row
from attnloom.call.problem import Problem

# What a row holds beside its runs.
ROWS_IN_USE = tl.constexpr(EXTRA.value)
REQUEST = tl.constexpr(EXTRA.value + 1)
FIRST_QUERY = tl.constexpr(EXTRA.value + 2)  # within the request
FIRST_TOKEN = tl.constexpr(EXTRA.value + 3)  # of the request, in q
Q_END = tl.constexpr(EXTRA.value + 4)  # the request's lengths, or the ends of a document in it
KV_END = tl.constexpr(EXTRA.value + 5)
FIRST_KEY = tl.constexpr(EXTRA.value + 6)  # from which the tiles count; this and the next are for `documents`
IS_MIXED = tl.constexpr(EXTRA.value + 7)

_BLOCK = tl.constexpr(256)


class Lengths(NamedTuple):
    address: Any  # 0 if every request has the most
    stride: Any
    most: Any


class Requests(NamedTuple):
    count: Any
    q: Lengths
    kv: Lengths
    few: Any  # the most queries of a request that gets no row
    rows: Any


class Ragged(NamedTuple):
    few: int
    rows: int  # enough for any lengths

    @staticmethod
    def of(problem: Problem, tile: int, few: int) -> "Ragged":
        return Ragged(few, problem.q_len // tile + min(problem.batch, problem.q_len // (few + 1)))

    def requests(self, problem: Problem, captures: Sequence[Pointer]) -> Requests:
        slots = (problem.paging.q_lengths, problem.paging.kv_lengths) if problem.paging else (None, None)
        q, kv = (
            Lengths(0, 0, most) if slot is None else Lengths(captures[slot], problem.captures[slot].strides[0], most)
            for slot, most in zip(slots, (problem.q_len, problem.kv_len), strict=True)
        )
        return Requests(problem.batch, q, kv, self.few, self.rows)


@jit
def read_lengths(lengths, request, is_request):
    found = tl.where(is_request, lengths.most, 0)
    if lengths.address.dtype.is_ptr():
        stored = tl.load(lengths.address + request.to(tl.int64) * lengths.stride, is_request, 0)
        found = tl.minimum(tl.maximum(stored, 0), lengths.most).to(tl.int32)
    return found


@jit
def store_record(row, record):
    for i in tl.static_range(len(record)):
        tl.store(row + EXTRA + i, record[i])


@jit
def classify_requests(
    operands, schedule, summaries, requests, head_copies,
    PLAN: tl.constexpr, TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, KINDS: tl.constexpr, SCAN_ROWS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_predecessor(OVERLAPS)
    h, number = tl.program_id(0) // requests.rows, tl.program_id(0) % requests.rows
    in_use, used = 0, tl.cast(0, tl.int64)
    b, tile, first_token, q_length = 0, 0, 0, 0
    for base in range(0, requests.count, _BLOCK):
        request = base + tl.arange(0, _BLOCK)
        wanted = read_lengths(requests.q, request, request < requests.count).to(tl.int64)
        ends = used + tl.cumsum(wanted, 0)
        starts = tl.minimum(ends - wanted, requests.q.most).to(tl.int32)
        lengths = tl.minimum(ends, requests.q.most).to(tl.int32) - starts
        counts = tl.where(lengths > requests.few, tl.cdiv(lengths, TILE_Q), 0)
        within = number - (in_use + tl.cumsum(counts, 0) - counts)
        is_own = (within >= 0) & (within < counts)
        b += tl.sum(tl.where(is_own, request, 0), 0)
        tile += tl.sum(tl.where(is_own, within, 0), 0)
        first_token += tl.sum(tl.where(is_own, starts, 0), 0)
        q_length += tl.sum(tl.where(is_own, lengths, 0), 0)
        in_use, used = in_use + tl.sum(counts, 0), tl.max(ends, 0)
    row, kv_length = schedule_row(schedule, 0, h, number), read_lengths(requests.kv, b, True)
    store_record(row, (in_use, b, tile * TILE_Q, first_token, q_length, kv_length))
    if number < in_use:
        classify_row(
            operands, row, schedule.capacity, summaries, b, h, head_copies, tile, q_length, kv_length, requests.kv.most,
            PLAN, TILE_Q, TILE_KV, False, KINDS, SCAN_ROWS,
        )  # fmt: skip
    else:
        tl.store(row + ALL_TILES, 0)
        tl.store(row + COUNTER, 0)
