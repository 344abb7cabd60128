"""Where a unit's rows lie, and the kernel that merges the softmax states of a unit's parts, in their order."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import LOG2E, await_predecessor, jit
from attnloom.backends.gpu.triton import blocks, softmax, work

_FLOATS = 8192  # that a merge reads at once: 64 registers a thread
_FEW_PARTS, MANY_PARTS = tl.constexpr(2), tl.constexpr(16)


@dataclass(frozen=True, slots=True)
class MergeConfig:
    v_dim: int
    has_sinks: bool
    is_paged: bool
    overlaps: bool


class Partials(NamedTuple):
    """Each array is float32 and starts `[slot, team, row of the unit]`."""

    tops: Pointer
    sums: Pointer
    totals: Pointer
    rows: int


@triton.constexpr_function
def merged_rows(v_dim, parts):
    return max(1, min(32, _FLOATS // parts >> (v_dim - 1).bit_length()))


@jit
def locate_rows(batch, team, row, stop_row):
    """The query and head of each row of a request. Those that do not exist are copies of the last."""
    row = tl.minimum(row, stop_row - 1)
    return row // batch.team, team * batch.team + row % batch.team


@jit
def row_addresses(array, request, first_token, q_idx, h, CONFIG: tl.constexpr):
    origin = first_token.to(tl.int64) * array.token_stride if CONFIG.is_paged else request * array.batch_stride
    return array.address + origin + (h * array.head_stride + q_idx.to(tl.int64) * array.token_stride)


@jit
def slot_places(partials, batch, slot, team, row):
    return (slot * batch.teams + team).to(tl.int64) * partials.rows + row


@jit
def write(state, results, sinks, request, first_token, q_idx, h, is_row, CONFIG: tl.constexpr):
    destinations = ()
    for i in tl.static_range(len(results)):
        destinations += (row_addresses(results[i], request, first_token, q_idx, h, CONFIG),)
    softmax.finish(state, 1.0, sinks, h, destinations, is_row, CONFIG)


@jit
def merge_parts(partials, records, batch, sinks, results, CONFIG: tl.constexpr):
    """The grid's first axis counts units, and the programs along the second share a unit's rows."""
    await_predecessor(CONFIG.overlaps)
    record = records + (1 + tl.program_id(0)) * work.FIELDS
    fields = ()
    for field in tl.static_range(work.LATER_SLOTS + 1):
        fields += (tl.load(record + field),)
    if (tl.program_id(0) < tl.load(records)) & (fields[work.PARTS] > 1):
        if fields[work.PARTS] <= 2 * _FEW_PARTS:
            _merge(partials, fields, batch, sinks, results, _FEW_PARTS, CONFIG)
        else:
            _merge(partials, fields, batch, sinks, results, MANY_PARTS, CONFIG)


@jit
def _merge(partials, fields, batch, sinks, results, PARTS: tl.constexpr, CONFIG: tl.constexpr):
    """The maximum and the sum stay apart, as their sum in an lse would lose the sum beside a huge score."""
    ROWS: tl.constexpr = merged_rows(CONFIG.v_dim, PARTS)
    request, first_token, first_row, stop_row, parts, first_slot, later_slots = fields
    rows = stop_row - first_row
    # The rows of all the teams are counted through, since a team may have few.
    for first in range(tl.program_id(1) * ROWS, batch.teams * rows, tl.num_programs(1) * ROWS):
        row_sum, total = tl.zeros([ROWS], tl.float32), blocks.zeros(ROWS, CONFIG.v_dim)
        top = row_sum - float("inf")
        lane = tl.arange(0, PARTS * ROWS)
        at = first + lane % ROWS
        for base in tl.range(0, parts, PARTS, num_stages=1):
            part = base + lane // ROWS
            slot, exists = (
                tl.where(part == 0, first_slot, later_slots + part),
                (part < parts) & (at < batch.teams * rows),
            )
            place = slot_places(partials, batch, slot, at // rows, at % rows)
            tops = tl.reshape(tl.load(partials.tops + place, exists, -float("inf")), [PARTS, ROWS])
            sums = tl.reshape(tl.load(partials.sums + place, exists, 0.0), [PARTS, ROWS])
            totals = blocks.load(partials.totals + place * CONFIG.v_dim, exists, CONFIG.v_dim)
            highest = tl.maximum(top, tl.max(tops, 0))
            shift = tl.where(highest == -float("inf"), 0.0, highest)
            shares, decay = tl.exp2((tops - shift[None, :]) * LOG2E), tl.exp2((top - shift) * LOG2E)
            summed = ()
            for piece in tl.static_range(len(total)):
                weighted = tl.reshape(totals[piece], [PARTS, ROWS, total[piece].shape[1]]) * shares[:, :, None]
                summed += (total[piece] * decay[:, None] + tl.sum(weighted, 0),)
            top, row_sum, total = highest, row_sum * decay + tl.sum(sums * shares, 0), summed
        row = first + tl.arange(0, ROWS)
        q_idx, h = locate_rows(batch, tl.minimum(row // rows, batch.teams - 1), first_row + row % rows, stop_row)
        write((top, row_sum, total), results, sinks, request, first_token, q_idx, h, row < batch.teams * rows, CONFIG)
