"""The sequence of kernels in the backward pass, with every argument but the addresses."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import Descriptor, Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.hopper import bias, prelude, strips
from attnloom.backends.gpu.hopper.backward import Resident, Streamed, backward
from attnloom.backends.gpu.hopper.backward_tiles import BackwardTiles
from attnloom.backends.gpu.hopper.division import Streams, Workload
from attnloom.backends.gpu.hopper.forward_arrays import Side, ordered_sides
from attnloom.backends.gpu.hopper.items import Work
from attnloom.backends.gpu.hopper.programs import TAIL, Constants, Pass, keep_scale
from attnloom.backends.gpu.hopper.query_gradient import LINE, Ranks, Rounding, Sums
from attnloom.backends.gpu.hopper.tiles import padded
from attnloom.backends.gpu.parts import Parts, add_up, members_of
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.schedule import Schedule
from attnloom.backends.gpu.triton import batch_sums
from attnloom.backends.gpu.triton.blocks import View, view
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem, Spec
from attnloom.schedule.grain import band_width
from attnloom.schedule.order import Ordering

_SHORT = 1024  # queries
_WAVES = 4  # of items, which fill the chip evenly enough
_REGISTER_FILE = 512  # for one thread of each warpgroup
_CHUNK = 64  # the columns that one swizzle spans


@dataclass(frozen=True, kw_only=True)
class BackwardConstants(Constants):
    dims: tuple[int, int]

    @property
    def has_chores(self) -> bool:
        """See `query_gradient`."""
        assert isinstance(self.tiles, BackwardTiles)
        return not (self.tiles.rounding_registers or self.measures)


def backward_launch(
    problem: Problem, chip: Chip, tiles: BackwardTiles, given: Given, ordered: Ordering | None = None
) -> GpuLaunch:
    """With an order, K, V and the gradients stay where they are, and everything else is on its places."""
    placed = ordered.problem if ordered else problem
    slots = () if not ordered and batch_sums.are_summed(problem, chip, given.slots) else given.slots
    common = Pass(placed, chip, tiles, slots, bias=None if slots else bias.shared_read(placed))
    program = Program(chip)
    q, k, v, out = (program.input(problem.dtype) for _ in range(4))
    lse, lse_errors = (program.input("float32", aligned=False) for _ in range(2))
    do, dlse = program.input(problem.dtype), program.input("float32", aligned=False)
    dq_spec = problem.result(problem.q.shape, problem.dtype)
    dq = program.output(problem.layout.swap(dq_spec.shape), problem.dtype)
    streams = _streams(program, problem)
    workload = _workload(common, streams, tiles.sections)
    dk, dv = (Parts(program, problem, spec, workload.most_parts) for spec in (problem.k, problem.v))
    count, width = streams.count * common.column_tiles, tiles.sums_width
    gradients = CaptureGradients(program, placed, slots, 2 * count * workload.items)
    captures = capture_inputs(program, problem)
    plain, keys = (Side(strips.Plain(), rows, None) for rows in (tiles.queries, tiles.keys))
    queries, copies, sources = plain, None, [(q, problem.q), (do, given.dout)]
    if ordered:
        queries, keys = ordered_sides(program, ordered, (tiles.queries, tiles.keys))
        specs = (Spec.contiguous(spec.shape, spec.dtype) for spec in (placed.q, placed.out))
        sources = [(program.scratch(math.prod(spec.shape), spec.dtype), spec) for spec in specs]
        given_q, dim = prelude.Strided(q, _strides(problem.q)), Integer(problem.dim, 32, 8)
        copies = prelude.Copies(queries.tokens[1], given_q, sources[0][0], sources[1][0], problem.heads, dim)
    schedule, masking = common.begin(program, captures)
    ranks = _ranks(program, common, schedule)

    shared = replace(common.constants, is_deterministic=problem.deterministic)
    constants = BackwardConstants(**vars(shared), dims=(problem.dim, problem.v_dim))
    rounds = [True, False] if problem.deterministic and common.variant.has_gradients else [False]
    added = count * tiles.sections
    per_round = added + 2 * streams.count + 4
    counters = program.scratch(len(rounds) * per_round, "int32")
    statistics = program.scratch(count * prelude.STATISTICS.value * tiles.queries, "float32")
    partial_sums = program.scratch(count * tiles.queries * width, "float32")
    program.call(
        prelude.gather_statistics,
        (count,),
        *(prelude.Strided(pointer, _strides(spec)) for pointer, spec in ((out, problem.out), (do, given.dout))),
        *(prelude.Strided(pointer, _strides(problem.lse, 1)) for pointer in (lse, lse_errors, dlse)),
        *(statistics, counters, len(rounds) * per_round, streams, schedule, workload),
        *(copies or 0, placed.q_len, Integer(problem.v_dim, 32, 8)),
        *(tiles.queries, padded(problem.v_dim), common.variant.is_bounded, given.has_dlse),
        padded(problem.dim) if ordered else 0,
        num_warps=8,
        launch_pdl=not schedule.is_kept,
    )

    resident = Resident(
        keys.tokens,
        *(keys.stored(pointer, spec, _CHUNK) for pointer, spec in ((k, problem.k), (v, problem.v))),
        *((keys.stored(x.first, x.spec, _CHUNK), keys.stored(x.others, x.stacked, _CHUNK)) for x in (dk, dv)),
    )
    streamed = Streamed(
        plain.loaded(*sources[0], _CHUNK),
        plain.loaded(*sources[1], _CHUNK),
        _floats(statistics, (count * prelude.STATISTICS.value * tiles.queries,), (tiles.queries,)),
    )
    shape = count * (tiles.queries * width // LINE.value), LINE.value
    pieces = tiles.dq_piece, min(tiles.dq_piece, tiles.dq_width - tiles.dq_piece)
    lines = tuple(_floats(partial_sums, shape, (tiles.queries * x // LINE.value, LINE.value)) for x in pieces)
    warpgroups = 4 if tiles.rounding_registers else 3
    options = {"num_warps": 4, "maxnreg": _REGISTER_FILE // warpgroups // 8 * 8, "launch_pdl": True}
    most_items = streams.count // streams.members * workload.most_parts * workload.items
    for measures in rounds:
        own = counters + added + 2 * streams.count
        work = Work(own, schedule, streams, common.row_tiles, workload.tail, workload.is_alike)
        sums = Sums(lines, counters, counters + added, counters + added + streams.count, common.column_tiles)
        rounding = Rounding(
            partial_sums, dq, _strides(dq_spec), queries.tokens, problem.q_len, Integer(problem.dim, 32, 8), own + 1
        )
        program.call(
            backward,
            (min(common.chip.multiprocessors, most_items),),
            *(resident, streamed, sums, ranks, rounding, work, masking, gradients.targets, keep_scale(problem)),
            replace(constants, measures=measures),
            **options,
        )
        counters += per_round
    if workload.most_parts > 1:
        add_up(program, dk, dv, streams.division + 2)
    gradients.finish()
    if slots != given.slots:
        room = common.column_tiles * tiles.queries
        steps = (room, problem.batch * room) if problem.shares_kv else (problem.heads * room, room)
        strides = *(Integer(step, 64, tiles.queries) for step in steps), Integer(1, 32)
        lses, deltas, errors = (View(statistics + i * count * tiles.queries, *strides) for i in range(3))
        arrays = [*map(view, (q, k, v, do), (problem.q, problem.k, problem.v, given.dout))]
        batch_sums.add_to(program, problem, given.slots, arrays, batch_sums.Terms(deltas, lses, errors, 1.0), captures)
    return program.finish()


def _streams(program: Program, problem: Problem) -> Streams:
    inner = problem.batch if problem.shares_kv else problem.heads
    count, division = problem.batch * problem.heads, program.scratch(4, "int32")
    return Streams(count, inner, int(problem.shares_kv), members_of(problem), problem.kv_heads, division)


def _workload(common: Pass, streams: Streams, sections: int) -> Workload:
    """The parts take at most twice the memory of q, unless the chip cannot be filled with so few."""
    problem, chip, members = common.problem, common.chip, streams.members
    items = common.row_tiles * sections
    all_items = streams.count // members * items
    to_fill = _WAVES * chip.multiprocessors // all_items
    affordable = min(max(members, _WAVES * to_fill), members * problem.q_len // problem.kv_len)
    return Workload(
        schedule_rows=math.prod(common.copies) * common.row_tiles,
        items=items,
        q_tiles=common.column_tiles,
        tail=-(-_tail_items(problem, chip, all_items) // items),
        step_bytes=common.constants.columns * (6 * problem.dim + 2 * problem.v_dim),
        takes_turns=int(problem.deterministic),
        is_band=int(problem.deterministic and band_width(problem) < problem.kv_len),
        is_alike=int(common.copies[1] == 1 and (not problem.shares_kv or common.copies[0] == 1)),
        multiprocessors=chip.multiprocessors,
        most_parts=max(1, affordable, min(to_fill, members * common.column_tiles // 2)),
    )


def _tail_items(problem: Problem, chip: Chip, all_items: int) -> int:
    """The tail's sums of dQ miss L2 and are rounded last. That pays only where items are few, or long and unequal."""
    has_mask, wave = problem.variant.has_mask, chip.multiprocessors
    if problem.deterministic or all_items < wave or (has_mask and problem.q_len > _SHORT):
        return TAIL * wave
    return wave if has_mask else -(-wave // 8)


def _strides(spec: Spec, multiple: int = 8) -> tuple[Integer, ...]:
    return tuple(Integer(spec.strides[axis] * (spec.shape[axis] > 1), multiple=multiple) for axis in range(3))


def _floats(pointer: Pointer, shape: tuple[int, ...], block: tuple[int, ...]) -> Descriptor:
    layout: Any = gl.NVMMASharedLayout(0, 32, rank=len(shape))
    return Descriptor(pointer, shape, Spec.contiguous(shape, "float32").strides, block, layout)


def _ranks(program: Program, common: Pass, schedule: Schedule) -> Ranks:
    if not common.problem.deterministic:
        return Ranks(0, 0, 0)
    (batch, heads), size = common.copies, common.row_tiles * common.column_tiles
    table = program.scratch(batch * heads * size, "int32")
    grid = (batch * heads * -(-common.column_tiles // prelude.RANK_BLOCK.value),)
    program.call(
        prelude.rank_tiles, grid, schedule, table, heads, common.row_tiles, common.column_tiles, launch_pdl=True
    )
    return Ranks(table, Integer(heads * size * (batch > 1)), Integer(size * (heads > 1)))
