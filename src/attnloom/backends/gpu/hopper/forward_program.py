"""The kernels that make up the forward pass, with every argument but the addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import ALIGNMENT, Descriptor, Integer, Pointer, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import strides_of
from attnloom.backends.gpu.hopper import strips
from attnloom.backends.gpu.hopper.dequantise import Scales
from attnloom.backends.gpu.hopper.forward import Results, forward
from attnloom.backends.gpu.hopper.forward_loads import Keys
from attnloom.backends.gpu.hopper.forward_tiles import ForwardTiles
from attnloom.backends.gpu.hopper.programs import TAIL, Constants, Pass, keep_scale, output
from attnloom.backends.gpu.hopper.rows import Rows
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.hopper.work import Queue
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.requests import Ragged
from attnloom.backends.gpu.schedule import Schedule
from attnloom.backends.gpu.schedule_kernels import COUNTER
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.call.problem import Problem, Scale, Spec

FEW = 0


@dataclass(frozen=True, kw_only=True)
class ForwardConstants(Constants):
    is_paged: bool
    strip: int  # the rows in one copy of keys; 0 if they go one by one
    page_size: int  # 0 without a page table


def forward_launch(problem: Problem, chip: Chip, tiles: ForwardTiles) -> GpuLaunch:
    program, paging = Program(chip), problem.paging
    q, k, v = (
        program.input("uint8" if spec.dtype == "float8_e4m3fn" else spec.dtype)
        for spec in (problem.q, problem.k, problem.v)
    )
    sinks, captures = program.input("float32", aligned=False), capture_inputs(program, problem)
    out, lse, lse_errors = (output(program, problem, spec) for spec in (problem.out, problem.lse, problem.lse))
    common = Pass(problem, chip, tiles, ragged=Ragged.of(problem, tiles.queries, FEW) if paging else None)
    schedule, masking = common.begin(program, captures)
    queue = _queue(problem, chip, tiles, schedule, common.scheduler.shape[2])

    page_size = problem.k.shape[2] if paging and paging.table is not None else 0
    step = 1 if paging else None
    strip = math.gcd(page_size, tiles.keys)
    strip *= strip >= 8
    keys = Keys(
        _array(k, problem.k, strip, tiles.width, step) if strip else _rows(k, problem.k),
        _array(v, problem.v, strip, tiles.v_width, step) if strip else _rows(v, problem.v),
        _pages(problem, captures) if paging else strips.Plain(),
        tuple(_scales(scale, captures) for scale in (paging.k_scale, paging.v_scale))
        if paging and tiles.dequantises
        else 0,
        problem.group,
    )
    results = Results(
        out=_array(out, problem.out, PART, tiles.out_width, step),
        tokens=strips.Packed() if paging else strips.Plain(),
        lse=lse,
        lse_errors=lse_errors,
        lse_strides=problem.lse.strides,
        sinks=sinks,
        keep_scale=keep_scale(problem),
    )
    shared = {field.name: getattr(common.constants, field.name) for field in fields(Constants)}
    constants = ForwardConstants(
        **shared | {"has_sinks": problem.has_sinks}, is_paged=bool(paging), strip=strip, page_size=page_size
    )
    program.call(
        forward,
        (min(tiles.programs * chip.multiprocessors, queue.all_heads * queue.tiles),),
        *(_array(q, problem.q, PART, tiles.width, step), keys, results, queue, masking, constants),
        num_warps=4,
        maxnreg=tiles.registers_at_launch,
        launch_pdl=True,
    )
    return program.finish()


def _queue(problem: Problem, chip: Chip, tiles: ForwardTiles, schedule: Schedule, rows: int) -> Queue:
    counter, heads, items = schedule.rows + COUNTER.value, problem.heads, TAIL * tiles.programs * chip.multiprocessors
    if problem.paging:  # the kernel counts the rows, and takes `tail` as a number of items
        return Queue(counter, schedule, heads, heads, rows, problem.group, items)
    return Queue(
        counter, schedule, heads, problem.batch * heads, rows, 1, min(problem.batch * heads, -(-items // rows))
    )


def _pages(problem: Problem, captures: Sequence[Pointer]) -> strips.Paged:
    slot = problem.paged.table
    if slot is None:
        return strips.Paged(0, 0, 0, 0)
    request_stride, page_stride = strides_of(problem.captures[slot])
    return strips.Paged(captures[slot], request_stride, page_stride, problem.k.shape[0])


def _rows(pointer: Pointer, spec: Spec) -> Rows:
    vector = 16 // itemsize(pointer.dtype)
    strides = (
        Integer(stride * (size > 1), 64, vector) for size, stride in zip(spec.shape[:3], spec.strides, strict=False)
    )
    return Rows(pointer, *strides, Integer(spec.shape[3], 32, vector))


def _scales(scale: Scale, captures: Sequence[Pointer]) -> Scales:
    return Scales(scale.factor * 1.0, 0 if scale.slot is None else captures[scale.slot], *map(Integer, scale.strides))


def _array(pointer: Pointer, spec: Spec, rows: int, width: int, step: int | None) -> strips.Array:
    """For strips of `rows` that are `step` tokens apart, or with no step for plain tiles."""
    columns, size = min(width, 64), itemsize(pointer.dtype)
    unit = ALIGNMENT // size
    outer, head, token = (spec.strides[axis] if spec.shape[axis] > 1 else unit for axis in range(3))
    layout = gl.NVMMASharedLayout(size * columns, 8 * size, rank=4 if step is None else 5)
    if step is None:
        return strips.Array(
            Descriptor(pointer, spec.shape, (outer, head, token, 1), (1, 1, rows, columns), layout), 0, 0
        )
    far = strips.FAR.value
    shape = far + 1, spec.shape[0], 2**31 - 1, far, spec.shape[3]
    strides = 2**64 // far - step * token, outer, unit, step * token, 1
    return strips.Array(
        Descriptor(pointer, shape, strides, (1, 1, 1, rows, columns), layout), head // unit, token // unit
    )
