"""Writes down the pieces of `work` for a persistent kernel whose warps have no registers to find them. It has one team.

Program `p` of that kernel starts with record `p`, and follows each record's `NEXT`.
"""

import triton.language as tl

from attnloom.backends.gpu.operations import await_predecessor, jit
from attnloom.backends.gpu.triton import lists, work
from attnloom.backends.gpu.triton.reach import next_run

# The int32 fields of a record.
REQUEST, FIRST_TOKEN, FIRST_ROW, ROWS, LENGTH, SLOT, STEPS = map(tl.constexpr, range(7))
# The first `LISTED` steps are those from `FIRST_STEP` on of a list. A later step has the tile `step + SHIFT`, or from
# `LATE_STEP` on `step + LATE_SHIFT`: one gap is skipped, as between attention sinks and a window.
LISTED, LIST, ENTRIES, FIRST_STEP, SHIFT, LATE_STEP, LATE_SHIFT = map(tl.constexpr, range(7, 14))
NEXT, FIELDS = tl.constexpr(14), tl.constexpr(16)


@jit
def list_pieces(table, selected, batch, division, reach, runners, CONFIG: tl.constexpr):
    """One program for each stretch. There are `runners` persistent programs in a lane, which take stretches in turn."""
    await_predecessor(CONFIG.overlaps)
    program, record = division.programs - 1 - tl.program_id(0), table + tl.program_id(0) * FIELDS
    for field in tl.static_range(NEXT):
        tl.store(record + field, 0)
    cursor, stretch = work.begin(batch, division, reach, program, CONFIG)
    count = 0
    while cursor[0] < stretch[0]:
        piece, cursor = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)
        if piece.slot > -2:
            if count > 0:
                tl.store(record + NEXT, division.programs + piece.number)
                record = table + (division.programs + piece.number) * FIELDS
            fields = _fields(piece, selected, batch, reach, CONFIG)
            for field in tl.static_range(NEXT):
                tl.store(record + field, fields[field])
            count += 1
    following = tl.program_id(0) + runners
    tl.store(record + NEXT, tl.where(following < division.programs, following, -1))


@jit
def _fields(piece, selected, batch, reach, CONFIG: tl.constexpr):
    b, heads = tl.minimum(piece.request, batch.requests - 1), (0, batch.team - 1)
    queries = piece.first_row // batch.team, (piece.stop_row - 1) // batch.team
    listed, number, entries = 0, 0, 0
    if CONFIG.block > 0:
        number, entries = lists.find(selected, b, piece.first_token, 0, queries[0], piece.length > 0)
        listed = tl.minimum(piece.stop_step, tl.cdiv(entries * CONFIG.block, CONFIG.tile_kv)) - piece.first_step
        listed = tl.maximum(listed, 0)
    start, stop = tl.maximum(piece.first_step, piece.listed) + piece.shift, piece.stop_step + piece.shift
    stop = tl.maximum(start, stop)
    early_start, early_stop = next_run(reach, b, heads, queries, start, stop, piece.length, CONFIG)
    late_start, late_stop, start = stop, early_stop, early_stop
    while start < stop:
        run_start, start = next_run(reach, b, heads, queries, start, stop, piece.length, CONFIG)
        late_start, late_stop = tl.minimum(late_start, run_start), tl.where(run_start < stop, start, late_stop)
    late_step = listed + early_stop - early_start
    steps = late_step + tl.maximum(late_stop - late_start, 0)
    return (
        b, piece.first_token, piece.first_row, piece.stop_row - piece.first_row, piece.length, piece.slot, steps,
        listed, number, entries, piece.first_step, early_start - listed, late_step, late_start - late_step,
    )  # fmt: skip
