"""Shares a ragged batch evenly among programs, on the device, since the lengths are known only there.

A *team* is the query heads that read the same keys, and a request's rows are its queries times a team's heads. Rows are
cut into *units*, each of which takes a number of *steps* of keys. The units lie end to end on a line, and every program
takes an equal stretch of it, so a program's *pieces* are whole units and at most two parts of units. A part leaves its
softmax state in a slot, for `merge`. Each program finds its own stretch: a kernel for that would take 4 us.

A stretch is run once for each *lane*: for each team, and for each of the tiles that make up a unit. Lanes read the same
pages at the same time.
"""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.requests import read_lengths
from attnloom.backends.gpu.triton.reach import LANES, SEGMENT_KEYS, Lengths, key_steps

# The int32 fields of a unit's record, which tells `merge` what to do. The first record only counts the others.
REQUEST = tl.constexpr(0)
FIRST_TOKEN = tl.constexpr(1)
FIRST_ROW = tl.constexpr(2)
STOP_ROW = tl.constexpr(3)
PARTS = tl.constexpr(4)
FIRST_SLOT = tl.constexpr(5)
LATER_SLOTS = tl.constexpr(6)  # part i > 0 has this slot + i
FIELDS = tl.constexpr(8)

# A deterministic call cuts a request by its own length alone, and only if it is one unit, which bounds the slots.
FIXED_PART_KEYS = tl.constexpr(2048)
MOST_FIXED_PARTS = tl.constexpr(16)


class Batch(NamedTuple):
    requests: int
    tokens: int
    q_lengths: Lengths
    kv_lengths: Lengths
    most_queries: int  # a request with more is left to another kernel


class Division(NamedTuple):
    programs: int  # in each lane
    may_cut: int  # if 0, every program gets the same number of whole units, and there are no records
    least_steps: int  # in a program's stretch
    overhead: int  # of starting a piece, in steps
    records: Pointer
    most_records: int
    by_program: int  # whether each program has a record, for the last unit that it begins. Otherwise each unit has one
    fixed_slots: int  # for each request of a deterministic call


class Piece(NamedTuple):
    request: Any
    first_token: Any  # of the request, in q
    first_row: Any  # of the unit, in the request
    stop_row: Any
    length: Any  # the request's keys
    listed: Any  # steps below this take their keys from a list
    shift: Any  # and any later step has the keys of tile `step + shift`
    first_step: Any
    stop_step: Any
    slot: Any  # -1 for a whole unit, and -2 if there is nothing to do


@jit
def place(division, number, CONFIG: tl.constexpr):
    """A program's stretch, team and tile of a unit. Late queries usually see the most keys, so they go first."""
    outer, tile = number // CONFIG.together, number % CONFIG.together
    # With programs to spare, one team goes at a time, so that its keys stay in the cache.
    program, team = outer // CONFIG.teams, outer % CONFIG.teams
    if division.may_cut == 0:
        program, team = outer % division.programs, outer // division.programs
    return division.programs - 1 - program, team, tile


@jit
def _wanted_queries(batch, request):
    """Tokens that are left over form one more request, with no keys."""
    return tl.where(
        request == batch.requests, batch.tokens, read_lengths(batch.q_lengths, request, request < batch.requests)
    )


@jit
def _queries(batch, CONFIG: tl.constexpr):
    """Of every request, if the batch is not ragged. Knowing that it is 1 spares a step most of its divisions."""
    return tl.cast(1, tl.int32) if CONFIG.is_paged else batch.q_lengths.most


@jit
def unit_count(queries, CONFIG: tl.constexpr):
    """Those of a request. A unit's queries share a list."""
    ROWS: tl.constexpr = CONFIG.together * CONFIG.tile_q
    units = tl.cdiv(queries * CONFIG.team, ROWS)
    if CONFIG.q_block > 0:
        rest = tl.cdiv(queries % CONFIG.q_block * CONFIG.team, ROWS)
        units = queries // CONFIG.q_block * ((CONFIG.q_block * CONFIG.team + ROWS - 1) // ROWS) + rest
    return units


@jit
def unit_rows(unit, queries, CONFIG: tl.constexpr):
    """A unit's first row, and the one after its last."""
    ROWS: tl.constexpr = CONFIG.together * CONFIG.tile_q
    first, stop = unit * ROWS, queries * CONFIG.team
    if CONFIG.q_block > 0:
        BLOCK_ROWS: tl.constexpr = CONFIG.q_block * CONFIG.team
        OF_BLOCK: tl.constexpr = (BLOCK_ROWS + ROWS - 1) // ROWS
        first = unit // OF_BLOCK * BLOCK_ROWS + unit % OF_BLOCK * ROWS
        stop = tl.minimum(stop, (unit // OF_BLOCK + 1) * BLOCK_ROWS)
    return first, tl.minimum(stop, first + ROWS)


@jit
def _measure(batch, reach, request, queries, CONFIG: tl.constexpr):
    """For one request or many: the units, the keys, the steps from a list, and the tiles of keys outside any list."""
    length = read_lengths(batch.kv_lengths, request, request < batch.requests)
    units = unit_count(queries, CONFIG)
    if batch.q_lengths.address.dtype.is_ptr():
        units = tl.where((queries <= batch.most_queries) | (request == batch.requests), units, 0)
    listed, start, stop = key_steps(reach, tl.minimum(request, batch.requests - 1), queries, length, CONFIG)
    return units, length, listed, start, stop


@jit
def _survey(batch, reach, base, used, lanes, CONFIG: tl.constexpr):
    """The queries, units and steps of the requests from `base` on, after which `used` tokens come."""
    request = base + lanes
    if batch.q_lengths.address.dtype.is_ptr():
        wanted = _wanted_queries(batch, request).to(tl.int64)
        ends = used + tl.cumsum(wanted, 0)
        queries = (tl.minimum(ends, batch.tokens) - tl.minimum(ends - wanted, batch.tokens)).to(tl.int32)
    else:
        queries = tl.where(request < batch.requests, _queries(batch, CONFIG), 0)
    units, _, listed, start, stop = _measure(batch, reach, request, queries, CONFIG)
    return queries, units, listed + stop - start


@jit
def begin(batch, division, reach, program, lanes, CONFIG: tl.constexpr):
    """A program's cursor, and its stretch: the end, the length, and every unit's length on the line, or 0 for its own.

    A cursor is a position on the line, a request, and the positions, tokens and units that come before that request.
    `lanes` counts to `LANES`.
    """
    IS_RAGGED: tl.constexpr = batch.q_lengths.address.dtype.is_ptr()
    requests, of_request = batch.requests + IS_RAGGED, unit_count(_queries(batch, CONFIG), CONFIG)
    count, total, longest = 0 if IS_RAGGED else batch.requests * of_request, 0, 1
    if (division.may_cut != 0) | IS_RAGGED:
        seen = 0
        for base in range(0, requests, LANES):
            queries, units, steps = _survey(batch, reach, base, seen, lanes, CONFIG)
            total += tl.sum(units * (steps + division.overhead), 0)
            longest = tl.maximum(longest, tl.max(tl.where(units > 0, steps, 0), 0))
            if IS_RAGGED:
                count, seen = count + tl.sum(units, 0), seen + tl.sum(queries, 0)
    each, padded = _stretch(division, count, total, longest, CONFIG)
    position = program * each
    end = tl.minimum(position + each, tl.where(padded > 0, count * padded, total))
    if division.by_program != 0:
        tl.store(division.records + (1 + program) * FIELDS + PARTS, 0)
    if (division.may_cut != 0) & (program == 0):
        tl.store(division.records, tl.where(division.by_program != 0, division.programs, count))

    request, origin, used, ordinal = 0, 0, 0, 0
    if (padded > 0) & (not IS_RAGGED):
        request = position // (padded * of_request)
        origin = request * of_request * padded
    else:
        base = 0
        while (request == base) & (position < end):
            queries, units, steps = _survey(batch, reach, base, used, lanes, CONFIG)
            costs = units * tl.where(padded > 0, padded, steps + division.overhead)
            is_before = origin + tl.cumsum(costs, 0) <= position
            request += tl.sum(is_before.to(tl.int32), 0)
            origin += tl.sum(tl.where(is_before, costs, 0), 0)
            if IS_RAGGED:
                used += tl.sum(tl.where(is_before, queries, 0), 0)
                ordinal += tl.sum(tl.where(is_before, units, 0), 0)
            base += LANES
    if not IS_RAGGED:
        used, ordinal = request * _queries(batch, CONFIG), request * of_request
    return (position, request, origin, used, ordinal), (end, each, padded)


@jit
def _stretch(division, count, total, longest, CONFIG: tl.constexpr):
    """Units of much the same length are padded to the longest, so that no stretch ends just inside one."""
    each, padded = tl.maximum(tl.cdiv(total, division.programs), division.least_steps), 0
    rounds = tl.maximum(tl.cdiv(count, division.programs), 1)
    if not CONFIG.is_deterministic:
        parts = tl.maximum(division.programs // tl.maximum(count, 1), 1)
        part = tl.maximum(tl.cdiv(longest, parts), division.least_steps)
        if rounds * (part + division.overhead) <= each + each // 16 + 2 * division.overhead:
            each, padded = rounds * part, tl.cdiv(longest, part) * part
    return tl.where(division.may_cut != 0, each, rounds), tl.where(division.may_cut != 0, padded, 1)


@jit
def advance(batch, division, reach, program, cursor, stretch, CONFIG: tl.constexpr):
    """The piece at a cursor that is short of the stretch's end, and the next cursor."""
    position, request, origin, used, ordinal = cursor
    end, each, padded = stretch
    queries = _queries(batch, CONFIG)
    if batch.q_lengths.address.dtype.is_ptr():
        queries = tl.minimum(_wanted_queries(batch, request), batch.tokens - used)
    units, length, listed, start, stop = _measure(batch, reach, request, queries, CONFIG)
    steps = listed + stop - start
    cost = tl.where(padded > 0, padded, steps + division.overhead)
    unit = 0
    if units > 1:
        unit = (position - origin) // cost
    first_step = position - origin - unit * cost
    unit_origin, first_slot = position - first_step, division.programs + program
    if CONFIG.is_deterministic:
        # A part goes to the program in whose stretch it starts.
        size = tl.maximum(tl.cdiv(steps, MOST_FIXED_PARTS), FIXED_PART_KEYS // CONFIG.tile_kv)
        if CONFIG.is_invariant:
            size = SEGMENT_KEYS // CONFIG.tile_kv
        size = tl.where((units == 1) & (division.may_cut != 0), size, cost)
        part, parts = tl.cdiv(first_step, size), tl.where(size == cost, 1, tl.cdiv(steps, size))
        first_step, upto = part * size, tl.minimum((part + 1) * size, cost)
        first_slot = request * division.fixed_slots
        slot, later_slots = first_slot + part, first_slot
    else:
        upto = tl.minimum(cost, end - unit_origin)
        parts = tl.where(division.may_cut != 0, (unit_origin + steps - 1) // each - unit_origin // each + 1, 1)
        slot, later_slots = tl.where(first_step == 0, first_slot, program), program
    has_work = (units > 0) & ((first_step == 0) | (first_step < tl.minimum(steps, cost)))
    has_work &= unit_origin + first_step < end

    first_row, stop_row = unit_rows(unit, queries, CONFIG)
    number = tl.where(division.by_program != 0, program, ordinal + unit)
    if has_work & (first_step == 0) & (number < division.most_records):
        record = division.records + (1 + number) * FIELDS
        fields = request, used, first_row, stop_row, parts, first_slot, later_slots
        for field in tl.static_range(len(fields)):
            tl.store(record + field, fields[field])
    stop_step = tl.where(upto == cost, steps, tl.minimum(upto, steps))
    slot = tl.where(has_work, tl.where(parts > 1, slot, -1), -2)
    piece = Piece(request, used, first_row, stop_row, length, listed, start - listed, first_step, stop_step, slot)

    position = tl.where(units > 0, unit_origin + upto, position)
    if position == origin + units * cost:
        request, origin, used, ordinal = request + 1, position, used + queries, ordinal + units
    return piece, (position, request, origin, used, ordinal)
