"""The kernels that make up the forward pass, with every argument but the addresses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import ALIGNMENT, Descriptor, Integer, Pointer, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import strides_of
from attnloom.backends.gpu.hopper import splits, strips
from attnloom.backends.gpu.hopper.dequantise import Scales
from attnloom.backends.gpu.hopper.forward import Results, forward
from attnloom.backends.gpu.hopper.forward_loads import Keys
from attnloom.backends.gpu.hopper.forward_tiles import LEAST_STRIP, ForwardTiles
from attnloom.backends.gpu.hopper.programs import TAIL, Constants, Pass, keep_scale
from attnloom.backends.gpu.hopper.rows import Rows
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.hopper.work import Queue
from attnloom.backends.gpu.order import tables
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.requests import Ragged
from attnloom.backends.gpu.schedule import Schedule
from attnloom.backends.gpu.schedule_kernels import COUNTER
from attnloom.backends.gpu.triton.decoding import Arrays
from attnloom.call.problem import Problem, Scale, Spec
from attnloom.call.symbols import computed
from attnloom.schedule.order import Ordering

_STORED = {"float8_e4m3fn": "uint8"}
_SPLIT_WAVES = 4  # of items, for which there is room for partial results: 37 MB at dim 128
_MOST_SPLIT_WAVES = 2  # of whole items. With more, there is no room for two splits each
_LEAST_SPLIT_STEPS = 16


@dataclass(frozen=True, kw_only=True)
class ForwardConstants(Constants):
    tiles: ForwardTiles
    is_paged: bool
    splits: bool
    strip: int  # the rows in one copy of keys; 0 if they go one by one
    page_size: int  # 0 without a page table
    streams: int  # warps that load keys and values. Two are 3-35% faster with small strips or steps


def forward_launch(problem: Problem, chip: Chip, tiles: ForwardTiles, ordered: Ordering | None = None) -> GpuLaunch:
    program = Program(chip)
    add_forward(program, problem, Arrays.declared(program, problem), tiles, ordered)
    return program.finish()


def add_forward(
    program: Program,
    problem: Problem,
    arrays: Arrays,
    tiles: ForwardTiles,
    ordered: Ordering | None = None,
    few: int = 0,
) -> None:
    """Of a paged call, requests with at most `few` queries are left alone, and so are rows that belong to none."""
    (q, k, v, sinks, captures, (out, lse, lse_errors)), chip, paging = arrays, program.chip, problem.paging
    k, v = (replace(x, dtype=_STORED.get(x.dtype, x.dtype)) for x in (k, v))
    queries, keys = _sides(program, problem, tiles, captures, ordered)
    ragged = Ragged.of(problem, tiles.queries, few) if paging else None
    common = Pass(ordered.problem if ordered else problem, chip, tiles, ragged=ragged)
    schedule, masking = common.begin(program, captures)
    queue = _queue(problem, chip, tiles, schedule, common.scheduler.shape[2])
    programs, items = tiles.programs * chip.multiprocessors, queue.all_heads * queue.tiles
    partials = _partials(program, problem, tiles, programs, items, common.column_tiles)

    scales = (paging.k_scale, paging.v_scale) if paging and tiles.dequantises else ()
    results = Results(
        out=_array(out, problem.out, queries, tiles.out_width),
        tokens=queries.tokens,
        lse=lse,
        lse_errors=lse_errors,
        lse_strides=problem.lse.strides,
        sinks=sinks,
        keep_scale=keep_scale(problem),
        partials=partials or 0,
    )
    shared = {field.name: getattr(common.constants, field.name) for field in fields(Constants)}
    constants = ForwardConstants(
        **shared | {"has_sinks": problem.has_sinks},
        is_paged=bool(paging),
        strip=keys.strip,
        page_size=_page_size(problem),
        splits=bool(partials),
        streams=2 if keys.strip < 128 or tiles.dequantises else 1,
    )
    program.call(
        forward,
        (programs if partials else computed(min, programs, items),),
        _array(q, problem.q, queries, tiles.width),
        Keys(
            tuple(
                _array(pointer, spec, keys, width) if keys.strip else _rows(pointer, spec)
                for pointer, spec, width in ((k, problem.k, tiles.width), (v, problem.v, tiles.v_width))
            ),
            keys.tokens,
            tuple(_scales(scale, captures) for scale in scales) or 0,
            problem.group,
        ),
        *(results, queue, masking, constants),
        num_warps=4,
        maxnreg=tiles.registers_at_launch,
        launch_pdl=True,
    )


class _Side(NamedTuple):
    """Where the tokens of the queries, or of the keys, lie; see `strips`."""

    tokens: tuple[Any, ...]
    strip: int  # 0 if rows are copied one by one
    step: int | None  # None for plain tiles


def _sides(
    program: Program, problem: Problem, tiles: ForwardTiles, captures: Sequence[Pointer], ordered: Ordering | None
) -> Sequence[_Side]:
    if ordered:
        return [
            _Side(
                strips.Listed(table.strips, table.tokens, ordered.step, ordered.strip),
                min(ordered.strip, rows),
                ordered.step,
            )
            for table, rows in zip(tables(program, ordered), (PART, tiles.keys), strict=True)
        ]
    if problem.paging:
        strip = math.gcd(_page_size(problem), tiles.keys)
        return _Side(strips.Packed(), PART, 1), _Side(_pages(problem, captures), strip * (strip >= LEAST_STRIP), 1)
    return _Side(strips.Plain(), PART, None), _Side(strips.Plain(), tiles.keys, None)


def _page_size(problem: Problem) -> int:
    return problem.k.shape[2] if problem.paging and problem.paging.table is not None else 0


def _partials(
    program: Program, problem: Problem, tiles: ForwardTiles, programs: int, items: int, steps: int
) -> splits.Partials | None:
    """Room for splitting items, if that may pay. How a request is split would depend on the others."""
    if tiles.halves > 1 or tiles.parts == 1 or (problem.paging and problem.deterministic):
        return None
    if not problem.paging and (items > _MOST_SPLIT_WAVES * programs or steps < _LEAST_SPLIT_STEPS):
        return None
    slots = computed(min, _SPLIT_WAVES * programs, items * (steps // splits.LEAST_STEPS.value + 1))
    states = program.scratch(slots * tiles.parts * PART * (tiles.v_width + 8), "float32")
    return splits.Partials(states, program.scratch(slots * tiles.parts, "int32", zeroed=True), slots)


def _queue(problem: Problem, chip: Chip, tiles: ForwardTiles, schedule: Schedule, rows: int) -> Queue:
    counter, heads, items = (
        schedule.rows + COUNTER.value,
        problem.heads // tiles.heads,
        TAIL * tiles.programs * chip.multiprocessors,
    )
    if problem.paging:  # the kernel counts the rows, and takes `tail` as a number of items
        return Queue(counter, schedule, heads, heads, rows, problem.group // tiles.heads, items)
    return Queue(
        counter,
        schedule,
        heads,
        problem.batch * heads,
        rows,
        problem.group // tiles.heads,
        min(problem.batch * heads, -(-items // rows)),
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


def _array(pointer: Pointer, spec: Spec, side: _Side, width: int) -> strips.Array:
    _, rows, step = side
    size = itemsize(pointer.dtype)
    columns, unit = min(width & -width, 128 // size), ALIGNMENT // size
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
