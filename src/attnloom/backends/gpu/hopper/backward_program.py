"""The sequence of kernels in the backward pass, with every argument but the addresses."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import Descriptor, Integer, Pointer
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.hopper import prelude
from attnloom.backends.gpu.hopper.backward import Resident, Streamed, backward
from attnloom.backends.gpu.hopper.backward_tiles import BackwardTiles
from attnloom.backends.gpu.hopper.division import Streams, Workload, sum_parts
from attnloom.backends.gpu.hopper.items import Work
from attnloom.backends.gpu.hopper.programs import TAIL, Pass, keep_scale, output
from attnloom.backends.gpu.hopper.query_gradient import LINE, Ranks, Rounding, Sums
from attnloom.backends.gpu.hopper.tiles import padded
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.schedule import Schedule
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem, Spec

_WAVES = 4  # of items, which fill the chip evenly enough
_SUM_BLOCK = 1024


def backward_launch(common: Pass, given: Given) -> GpuLaunch:
    problem, tiles, program = common.problem, common.constants.tiles, Program(common.chip)
    assert isinstance(tiles, BackwardTiles)
    q, k, v, out = (program.input(problem.dtype) for _ in range(4))
    lse, lse_errors = (program.input("float32", aligned=False) for _ in range(2))
    do, dlse = program.input(problem.dtype), program.input("float32", aligned=False)
    dq_spec = problem.result(problem.q.shape, problem.dtype)
    dq = output(program, problem, dq_spec)
    streams = _streams(program, problem)
    workload = _workload(common, streams)
    dk, dv = (_Parts(program, problem, spec, workload.most_parts) for spec in (problem.k, problem.v))
    count, width = streams.count * common.column_tiles, padded(problem.dim)
    gradients = CaptureGradients(program, problem, given.slots, 2 * count * common.row_tiles)
    schedule, masking = common.begin(program)
    ranks = _ranks(program, common, schedule)

    constants = replace(common.constants, is_deterministic=problem.deterministic)
    rounds = [True, False] if problem.deterministic and common.variant.has_gradients else [False]
    per_round = count + 2 * streams.count + 4
    counters = program.scratch(len(rounds) * per_round, "int32")
    statistics = program.scratch(count * constants.statistics * tiles.queries, "float32")
    partial_sums = program.scratch(count * tiles.queries * width, "float32")
    program.call(
        prelude.gather_statistics,
        (count,),
        *(prelude.Strided(pointer, _strides(spec)) for pointer, spec in ((out, problem.out), (do, given.dout))),
        *(prelude.Strided(pointer, _strides(problem.lse, 1)) for pointer in (lse, lse_errors, dlse)),
        *(statistics, counters, len(rounds) * per_round, streams, schedule, workload),
        *(problem.q_len, Integer(problem.v_dim, 32, 8)),
        *(tiles.queries, padded(problem.v_dim), constants.statistics, given.has_dlse),
        num_warps=8,
        launch_pdl=constants.is_pooled,
    )

    resident = Resident(
        *(_descriptor(pointer, spec, tiles.keys) for pointer, spec in ((k, problem.k), (v, problem.v))),
        *(parts.descriptors(tiles.keys) for parts in (dk, dv)),
    )
    streamed = Streamed(
        _descriptor(q, problem.q, tiles.queries),
        _descriptor(do, given.dout, tiles.queries),
        _floats(statistics, (count * constants.statistics * tiles.queries,), (tiles.queries,)),
    )
    piece = tiles.queries * width // tiles.pieces // LINE.value
    lines = _floats(partial_sums, (tiles.pieces * count * piece, LINE.value), (piece, LINE.value))
    is_alike = common.copies[1] == 1 and (not problem.shares_kv or common.copies[0] == 1)
    most_items = streams.count // streams.members * workload.most_parts * common.row_tiles
    for measures in rounds:
        own = counters + count + 2 * streams.count
        work = Work(own, schedule, streams, common.row_tiles, workload.tail, int(is_alike))
        sums = Sums(lines, counters, counters + count, counters + count + streams.count, common.column_tiles)
        rounding = Rounding(partial_sums, dq, _strides(dq_spec), problem.q_len, Integer(problem.dim, 32, 8), own + 1)
        program.call(
            backward,
            (min(common.chip.multiprocessors, most_items),),
            *(resident, streamed, sums, ranks, rounding, work, masking, gradients.targets, keep_scale(problem)),
            replace(constants, measures=measures),
            **common.options,
        )
        counters += per_round
    if workload.most_parts > 1:
        grid = min(8 * common.chip.multiprocessors, -(-max(dk.size, dv.size) // _SUM_BLOCK)), 2
        arguments = (dk.first, dv.first), (dk.others, dv.others), (Integer(dk.size, 64, 8), Integer(dv.size, 64, 8))
        program.call(sum_parts, grid, *arguments, streams, _SUM_BLOCK, num_warps=4, launch_pdl=True)
    gradients.finish()
    return program.finish()


class _Parts:
    """The gradient of K or V as the program's next output, which the first part writes, and room for the others'."""

    def __init__(self, program: Program, problem: Problem, of: Spec, most: int) -> None:
        self._spec = problem.result((1 if problem.shares_kv else problem.batch, *of.shape[1:]), problem.dtype)
        self._count, self.size = max(most - 1, 1), math.prod(self._spec.shape)
        self.first = output(program, problem, self._spec)
        self.others = program.scratch((most - 1) * self.size, problem.dtype) if most > 1 else self.first

    def descriptors(self, rows: int) -> tuple[Descriptor, Descriptor]:
        stacked = self._spec._replace(shape=(self._count * self._spec.shape[0], *self._spec.shape[1:]))
        return _descriptor(self.first, self._spec, rows), _descriptor(self.others, stacked, rows)


def _streams(program: Program, problem: Problem) -> Streams:
    inner, sharers = (problem.batch, problem.batch) if problem.shares_kv else (problem.heads, 1)
    count, division = problem.batch * problem.heads, program.scratch(2, "int32")
    return Streams(count, inner, int(problem.shares_kv), problem.group * sharers, problem.kv_heads, division)


def _workload(common: Pass, streams: Streams) -> Workload:
    """The parts take at most twice the memory of q, unless the chip cannot be filled with so few."""
    problem, chip, members = common.problem, common.chip, streams.members
    to_fill = _WAVES * chip.multiprocessors // (streams.count // members * common.row_tiles)
    affordable = min(members, members * problem.q_len // problem.kv_len)
    return Workload(
        schedule_rows=math.prod(common.copies) * common.row_tiles,
        kv_tiles=common.row_tiles,
        q_tiles=common.column_tiles,
        tail=-(-TAIL * chip.multiprocessors // common.row_tiles),
        step_bytes=common.constants.columns * (6 * problem.dim + 2 * problem.v_dim),
        multiprocessors=chip.multiprocessors,
        most_parts=max(1, affordable, min(to_fill, members * common.column_tiles // 2)),
    )


def _descriptor(pointer: Pointer, spec: Spec, rows: int) -> Descriptor:
    strides = (*(stride if size > 1 else 8 for size, stride in zip(spec.shape[:3], spec.strides, strict=False)), 1)
    block = 1, 1, rows, padded(spec.shape[3])
    return Descriptor(pointer, spec.shape, strides, block, gl.NVMMASharedLayout(128, 16, rank=4))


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
    program.call(prelude.rank_tiles, grid, schedule, table, heads, common.row_tiles, common.column_tiles)
    return Ranks(table, Integer(heads * size * (batch > 1)), Integer(size * (heads > 1)))
