"""The forward pass of `invariant=True`: one kernel for training, chunks and decoding, and one order of arithmetic.

A row's keys are counted from the first of its document, in tiles, and in segments of `SEGMENT_KEYS`. Each segment's
softmax starts afresh, and segments are folded together in order. A program does that itself, or leaves its one segment
for `merge` to do the same. A tile or a segment that a row does not see changes none of its bits, so rows can share.
"""

import triton.language as tl

from attnloom.backends.gpu.document_kernels import differs, keys_of
from attnloom.backends.gpu.operations import LOG2E, jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import decode, lists, softmax, work
from attnloom.backends.gpu.triton.reach import LANES, SEGMENT_KEYS, next_run

_NO_ORIGIN = tl.constexpr(2**30)


@jit
def find_documents(documents, batch, division, reach, operands, CUTS: tl.constexpr, CONFIG: tl.constexpr):
    """Write `[token, 2]`: the first key of each query's document, and the one after its last. A row is a query here."""
    await_predecessor(CONFIG.overlaps)
    cursor, stretch = work.begin(batch, division, reach, tl.program_id(0), tl.arange(0, LANES), CONFIG)
    while cursor[0] < stretch[0]:
        piece, cursor = work.advance(batch, division, reach, tl.program_id(0), cursor, stretch, CONFIG)
        b, q_idx = tl.minimum(piece.request, batch.requests - 1), piece.first_row + tl.arange(0, CONFIG.tile_q)
        is_pending, lead = q_idx < piece.stop_row, tl.where(piece.slot > -2, piece.first_row, piece.stop_row)
        while lead < piece.stop_row:
            first, end, _ = keys_of(operands, b, lead, piece.length, CUTS)
            is_own = is_pending & ~differs(operands, b, tl.minimum(q_idx, piece.stop_row - 1), lead, CUTS)
            tl.store(documents + 2 * (piece.first_token + q_idx), first, is_own)
            tl.store(documents + 2 * (piece.first_token + q_idx) + 1, end, is_own)
            is_pending &= ~is_own
            lead = tl.min(tl.where(is_pending, q_idx, piece.stop_row), 0)


@jit
def attention_invariant(
    q, kv, selected, sinks, results, partials, batch, division, reach, operands, documents, CONFIG: tl.constexpr
):
    """`documents` is 0 if each request is one. The other arguments are those of `attention_decode`."""
    await_predecessor(CONFIG.overlaps)
    program, team, tile = work.place(division, tl.program_id(0), CONFIG)
    cursor, stretch = work.begin(batch, division, reach, program, tl.arange(0, LANES), CONFIG)
    while cursor[0] < stretch[0]:
        piece, cursor = work.advance(batch, division, reach, program, cursor, stretch, CONFIG)
        if (piece.slot > -2) & (piece.first_row + tile * CONFIG.tile_q < piece.stop_row):
            rows, fixed = decode.begin_tile(q, kv, batch, piece, team, tile, CONFIG)
            common = fixed, selected, reach, operands, piece, rows, decode.tile_extent(piece, team, tile, CONFIG)
            state = softmax.start(CONFIG)
            if documents.dtype.is_ptr():
                firsts = tl.load(documents + 2 * (piece.first_token + rows[1]))
                ends = tl.load(documents + 2 * (piece.first_token + rows[1]) + 1)
                origin = tl.min(firsts, 0)
                while origin < _NO_ORIGIN:
                    end = tl.max(tl.where(firsts == origin, ends, 0), 0)
                    state = _attend(state, common, origin, end, (firsts == origin)[:, None], CONFIG)
                    origin = tl.min(tl.where(firsts > origin, firsts, _NO_ORIGIN), 0)
            else:
                state = _attend(state, common, piece.length * 0, piece.length, True, CONFIG)
            decode.end_tile(state, rows, piece, team, sinks, results, partials, CONFIG)


@jit
def _attend(state, common, origin, end, is_own, CONFIG: tl.constexpr):
    """Fold in a piece's segments, for the rows whose document has the keys from `origin` to `end`."""
    TILE_KV: tl.constexpr = CONFIG.tile_kv
    STEPS: tl.constexpr = SEGMENT_KEYS // TILE_KV
    LISTED: tl.constexpr = CONFIG.listed
    RANGED: tl.constexpr = CONFIG.ranged
    fixed, selected, reach, operands, piece, rows, extent = common
    b, heads, queries, lanes = fixed[4], extent[0], (extent[1][0], extent[1][1], origin), tl.arange(0, LANES)
    if CONFIG.block > 0:
        side = softmax.row_side(operands[0], b, rows[2], rows[1], LISTED)
        number, count = lists.find(selected, b, piece.first_token, heads[0], queries[0], piece.length > 0)
        entries, count = lists.from_block(selected.entries + number * selected.room, count, origin // CONFIG.block)
        steps = tl.minimum(piece.stop_step, tl.cdiv(count * CONFIG.block, TILE_KV))
        for first_step in range(piece.first_step, steps, STEPS):
            own = decode.start_state(CONFIG)
            for step in range(first_step, tl.minimum(first_step + STEPS, steps)):
                kv_idx, is_key = lists.keys(entries, count, step, tl.arange(0, TILE_KV), piece.length, CONFIG)
                own = decode.absorb(own, fixed, side, kv_idx, is_key, is_own, LISTED, CONFIG)
            state = _folded(state, decode.end_state(own, fixed, side, 1.0, CONFIG))
    if CONFIG.has_range:
        side = softmax.row_side(operands[1], b, rows[2], rows[1], RANGED)
        start = tl.maximum(piece.first_step, piece.listed) - piece.listed
        stop = tl.minimum(piece.stop_step - piece.listed, tl.cdiv(end - origin, TILE_KV))
        start, run_stop = next_run(reach, b, heads, queries, start, stop, end, lanes, CONFIG)
        while start < run_stop:
            own, segment_stop = decode.start_state(CONFIG), (start // STEPS + 1) * STEPS
            while start < tl.minimum(run_stop, segment_stop):
                for first in range(
                    origin + start * TILE_KV, origin + tl.minimum(run_stop, segment_stop) * TILE_KV, TILE_KV
                ):
                    near = first + tl.arange(0, TILE_KV)
                    own = decode.absorb(own, fixed, side, near, near < end, is_own, RANGED, CONFIG)
                start = tl.minimum(run_stop, segment_stop)
                if start == run_stop:
                    start, run_stop = next_run(reach, b, heads, queries, start, stop, end, lanes, CONFIG)
            state = _folded(state, decode.end_state(own, fixed, side, 1.0, CONFIG))
    return state


@jit
def _folded(state, later):
    """As `merge` does it."""
    top = tl.maximum(state[0], later[0])
    shift = tl.where(top == -float("inf"), 0.0, top)
    decay, share, total = tl.exp2((state[0] - shift) * LOG2E), tl.exp2((later[0] - shift) * LOG2E), ()
    for piece in tl.static_range(len(state[2])):
        total += (state[2][piece] * decay[:, None] + later[2][piece] * share[:, None],)
    return top, state[1] * decay + later[1] * share, total
