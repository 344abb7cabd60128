"""Where a unit's rows lie, and the kernel that merges the softmax states of a unit's parts, in their order."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.operations import LOG2E, jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.triton import softmax, work

_FEW_PARTS, _MANY_PARTS = tl.constexpr(4), tl.constexpr(16)  # that are read at once
COLUMNS = tl.constexpr(128)  # that a warp merges at once from many parts


@dataclass(frozen=True, slots=True)
class MergeConfig:
    team: int
    teams: int
    v_dim: int
    has_sinks: bool
    is_paged: bool
    is_invariant: bool
    overlaps: bool
    warps: int


class Partials(NamedTuple):
    """Each array is float32 and starts `[slot, team, row of the unit]`."""

    tops: Pointer
    sums: Pointer
    totals: Pointer
    rows: int


@triton.constexpr_function
def _width(dim, most):
    return min(most, 1 << (dim - 1).bit_length())


@jit
def locate_rows(team, row, stop_row, CONFIG: tl.constexpr):
    """The query and head of each row of a request. Those that do not exist are copies of the last."""
    row = tl.minimum(row, stop_row - 1)
    return row // CONFIG.team, team * CONFIG.team + row % CONFIG.team


@jit
def row_addresses(array, request, first_token, q_idx, h, CONFIG: tl.constexpr):
    origin = first_token.to(tl.int64) * array.token_stride if CONFIG.is_paged else request * array.batch_stride
    return array.address + origin + (h * array.head_stride + q_idx.to(tl.int64) * array.token_stride)


@jit
def slot_places(partials, slot, team, row, CONFIG: tl.constexpr):
    return (slot * CONFIG.teams + team).to(tl.int64) * partials.rows + row


@jit
def merge_parts(partials, records, sinks, results, CONFIG: tl.constexpr):
    """The grid's first axis counts records, and the programs along the second share a unit's rows.

    A warp takes a row at a time. This runs once, from a cold instruction cache, so its time follows its length.
    """
    await_predecessor(CONFIG.overlaps)
    record = records + (1 + tl.program_id(0)) * work.FIELDS
    fields = ()
    for field in tl.static_range(work.LATER_SLOTS + 1):
        fields += (tl.load(record + field),)
    if (tl.program_id(0) < tl.load(records)) & (fields[work.PARTS] > 1):
        if CONFIG.is_invariant:
            _merge(partials, fields, sinks, results, 1, CONFIG.warps, CONFIG)
        elif fields[work.PARTS] <= _FEW_PARTS:
            OF_ROW: tl.constexpr = _width(CONFIG.v_dim, 4 * COLUMNS) // _width(CONFIG.v_dim, COLUMNS)
            _merge(partials, fields, sinks, results, _FEW_PARTS, CONFIG.warps * OF_ROW, CONFIG)
        else:
            _merge(partials, fields, sinks, results, _MANY_PARTS, CONFIG.warps, CONFIG)


@jit
def _merge(partials, fields, sinks, results, PARTS: tl.constexpr, JOBS: tl.constexpr, CONFIG: tl.constexpr):
    """A job is some columns of a row, and tensors are `[job, part, column]`.

    The maximum and the sum stay apart, as their sum in an lse would lose the sum beside a huge score.
    """
    WIDTH: tl.constexpr = _width(CONFIG.v_dim, COLUMNS)
    CHUNKS: tl.constexpr = (CONFIG.v_dim + WIDTH - 1) // WIDTH
    AXIS: tl.constexpr = 1 if JOBS > 1 else None  # a lone job's maximum and sum are scalars, which takes less code
    request, first_token, first_row, stop_row, parts, first_slot, later_slots = fields
    rows = stop_row - first_row
    jobs = CONFIG.teams * rows * CHUNKS
    for first_job in range(tl.program_id(1) * JOBS, jobs, tl.num_programs(1) * JOBS):
        job = tl.minimum(first_job + tl.arange(0, JOBS), jobs - 1)[:, None, None]
        at, column = job // CHUNKS, job % CHUNKS * WIDTH + tl.arange(0, WIDTH)[None, None, :]
        team, row = at // rows, at % rows
        row_sum = tl.sum(tl.zeros([JOBS, 1, 1], tl.float32), AXIS, keep_dims=JOBS > 1)
        top, total = row_sum - float("inf"), tl.zeros([JOBS, 1, WIDTH], tl.float32)
        for first in tl.range(0, parts, PARTS, num_stages=1, loop_unroll_factor=8 if PARTS == 1 else 1):
            part = first + tl.arange(0, PARTS)[None, :, None]
            place = slot_places(partials, tl.where(part == 0, first_slot, later_slots + part), team, row, CONFIG)
            tops = tl.load(partials.tops + place, part < parts, -float("inf"))
            sums = tl.load(partials.sums + place, part < parts, 0.0)
            exists = (part < parts) & (column < CONFIG.v_dim)
            totals = tl.load(partials.totals + place * CONFIG.v_dim + column, exists, 0.0)
            highest = tl.maximum(top, tl.max(tops, AXIS, keep_dims=JOBS > 1))
            shift = tl.where(highest == -float("inf"), 0.0, highest)
            shares, decay = tl.exp2((tops - shift) * LOG2E), tl.exp2((top - shift) * LOG2E)
            top, row_sum = highest, row_sum * decay + tl.sum(sums * shares, AXIS, keep_dims=JOBS > 1)
            total = total * decay + tl.sum(totals * shares, 1, keep_dims=True)
        q_idx, h = locate_rows(team, first_row + row, stop_row, CONFIG)
        gain, lse, lse_error = softmax.normalise(top, row_sum, sinks, h, CONFIG)
        out = row_addresses(results[0], request, first_token, q_idx, h, CONFIG)
        tl.store(out + column, (total * gain).to(out.dtype.element_ty), column < CONFIG.v_dim)
        tl.store(row_addresses(results[1], request, first_token, q_idx, h, CONFIG), lse)
        tl.store(row_addresses(results[2], request, first_token, q_idx, h, CONFIG), lse_error)
