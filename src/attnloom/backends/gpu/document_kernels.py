"""The kernels that build the schedule of `documents`."""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.requests import read_lengths, store_record
from attnloom.backends.gpu.schedule_kernels import ALL_TILES, COUNTER, classify_row, schedule_row

_REQUESTS = tl.constexpr(512)  # that are read at once, and so on
_QUERIES = tl.constexpr(128)
CUT_QUERIES = tl.constexpr(512)
_IDS = tl.constexpr(4096)


class Found(NamedTuple):
    count: Any  # at first 0
    rows: Any  # for each, in no order: the request, its first token, its queries, and the row's first query
    room: Any


@jit
def differs(operands, b, q_idx, other, CUTS: tl.constexpr):
    ours, theirs = CUTS.ids(operands, b, q_idx), CUTS.ids(operands, b, other)
    found = q_idx < 0
    for i in tl.static_range(len(ours)):
        found |= ours[i] != theirs[i]
    return found


@jit
def _greater(a, b):
    return tl.maximum(a, b)


@jit
def _starts_among(operands, b, q_idx, CUTS: tl.constexpr):
    """The queries that begin a document, and 0 for the others."""
    return tl.where(differs(operands, b, q_idx, tl.maximum(q_idx - 1, 0), CUTS), q_idx, 0)


@jit
def _start_before(operands, b, end, CUTS: tl.constexpr):
    """The first query of the last document that begins before `end`."""
    start, end = 0, tl.cast(end, tl.int32)
    while (end > 0) & (start == 0):
        end -= _IDS
        start = tl.max(_starts_among(operands, b, tl.maximum(end + tl.arange(0, _IDS), 0), CUTS), 0)
    return start


@jit
def cut_queries(
    operands,
    requests,
    tokens,
    found,
    CUTS: tl.constexpr,
    TILE: tl.constexpr,
    IS_PAGED: tl.constexpr,
    ONLY_SINGLES: tl.constexpr,
    OVERLAPS: tl.constexpr,
):
    """The grid's first axis counts requests. In a paged call, the tokens that are left over make one more."""
    await_predecessor(OVERLAPS)
    b, first_token = tl.program_id(0), 0
    length = read_lengths(requests.q, b, b < requests.count)
    if IS_PAGED:
        before = tl.cast(0, tl.int64)
        for base in range(0, b, _REQUESTS):
            earlier = base + tl.arange(0, _REQUESTS)
            before += tl.sum(read_lengths(requests.q, earlier, earlier < b).to(tl.int64), 0)
        first_token = tl.minimum(before, tokens).to(tl.int32)
        length = tl.minimum(tl.where(b < requests.count, length, tokens), tokens - first_token)
        is_request = b < requests.count
        is_wanted = is_request & (length == 1) if ONLY_SINGLES else ~is_request | (length > requests.few)
        length = tl.where(is_wanted, length, 0)
    BLOCK: tl.constexpr = _QUERIES if CUTS is None else CUT_QUERIES
    STEP: tl.constexpr = TILE if CUTS is None else 1
    for base in range(tl.program_id(1) * BLOCK * STEP, length, tl.num_programs(1) * BLOCK * STEP):
        q_idx = base + tl.arange(0, BLOCK) * STEP
        begins = q_idx < length
        if CUTS is not None:
            own = tl.minimum(b, requests.count - 1)
            starts = _starts_among(operands, own, tl.minimum(q_idx, length - 1), CUTS)
            starts = tl.maximum(starts, _start_before(operands, own, base, CUTS))
            begins &= (q_idx - tl.associative_scan(starts, 0, _greater)) % TILE == 0
        counts = begins.to(tl.int32)
        row = tl.atomic_add(found.count, tl.sum(counts, 0), sem="relaxed") + tl.cumsum(counts, 0) - 1
        fields = b, first_token, length, q_idx
        for i in tl.static_range(4):
            tl.store(found.rows + 4 * row.to(tl.int64) + i, fields[i], begins)


@jit
def keys_of(operands, b, q_idx, length, CUTS: tl.constexpr):
    """The first key of a query's document, the one after its last, and whether others lie between."""
    nothing = tl.zeros([_IDS], tl.int32)
    firsts, ends, counts = nothing + length, nothing, nothing
    for base in range(0, length, _IDS):
        kv_idx = base + tl.arange(0, _IDS)
        is_own = (kv_idx < length) & CUTS.holds(operands, b, q_idx, tl.minimum(kv_idx, length - 1))
        firsts, ends = tl.where(is_own, tl.minimum(firsts, kv_idx), firsts), tl.where(is_own, kv_idx + 1, ends)
        counts += is_own.to(tl.int32)
    end = tl.max(ends, 0)
    first = tl.minimum(tl.min(firsts, 0), end)
    return first, end, (tl.sum(counts, 0) < end - first).to(tl.int32)


@jit
def classify_documents(
    operands, cut_operands, schedule, requests, found,
    PLAN: tl.constexpr, CUTS: tl.constexpr, TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, KINDS: tl.constexpr,
    IS_ORDERED: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    await_predecessor(OVERLAPS)
    h, in_use = tl.program_id(1), tl.load(found.count)
    for number in range(tl.program_id(0), found.room if IS_ORDERED else tl.maximum(in_use, 1), tl.num_programs(0)):
        row, fields = schedule_row(schedule, 0, h, number), found.rows + 4 * tl.cast(number, tl.int64)
        if number < in_use:
            request, first_token = tl.load(fields), tl.load(fields + 1)
            q_end, first_query = tl.load(fields + 2), tl.load(fields + 3)
            b, q_end = tl.minimum(request, requests.count - 1), tl.minimum(q_end, first_query + TILE_Q)
            first_key, kv_end, is_mixed = 0, read_lengths(requests.kv, b, request == b), 0
            if CUTS is not None:
                q_idx = tl.minimum(first_query + tl.arange(0, TILE_Q), q_end - 1)
                q_end = tl.min(tl.where(differs(cut_operands, b, q_idx, first_query, CUTS), q_idx, q_end), 0)
                first_key, kv_end, is_mixed = keys_of(cut_operands, b, first_query, kv_end, CUTS)
            store_record(row, (in_use, b, first_query, first_token, q_end, kv_end, first_key, is_mixed))
            classify_row(
                (operands, first_query, first_key), row, schedule.capacity, 0, b, h, 1, 0, q_end - first_query,
                kv_end - first_key, kv_end - first_key, PLAN, TILE_Q, TILE_KV, False, KINDS, False,
            )  # fmt: skip
        else:
            store_record(row, (in_use,))  # the first row is read even if none is in use
            tl.store(row + ALL_TILES, 0)
            tl.store(row + COUNTER, 0)
