"""Binds the decoding kernels to a paged problem, or to a plain one with few queries."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from attnloom.backends.gpu.arguments import Integer, Pointer, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import strides_of
from attnloom.backends.gpu.plan_code import reach_code
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import work as division
from attnloom.backends.gpu.triton.blocks import View, input_view, result_views, view
from attnloom.backends.gpu.triton.cache import Scales, Table
from attnloom.backends.gpu.triton.decode import Heads, Partials, attention_decode
from attnloom.backends.gpu.triton.tiling import Config, Tiling, configure, padded, power_of_two_from
from attnloom.backends.gpu.triton.work import Lengths, Work, divide_work
from attnloom.backends.gpu.variant import capture_inputs, variant_code
from attnloom.call.problem import Problem, Scale, Spec
from attnloom.expr.nodes import Axes

_PROGRAMS_PER_MULTIPROCESSOR = 2  # that the registers allow. A second wave of splits costs 10 us on an H200
_MERGED_FLOATS = 8192  # at each step of a merge: 64 registers a thread


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class DecodeConfig(Config):
    is_ragged: bool  # whether the requests' tokens lie end to end
    page_size: int
    converts_float8: bool  # in hardware
    pairs_values: bool  # see `cache.read`
    slot_rows: int  # that a split's partial result has room for
    merged_slots: int


class _Room(NamedTuple):
    """Limits that hold for any lengths."""

    tiles: int
    items: int
    slots: int
    share: int


def _tokens(problem: Problem) -> int:
    return problem.q.shape[0] * problem.q.shape[2]


def typical_rows(problem: Problem) -> int:
    """What the tile's height follows. A deterministic call's must not depend on the other requests."""
    if problem.paging and problem.deterministic:
        return problem.group
    return -(-_tokens(problem) // problem.batch) * problem.group


def compile_decoding(problem: Problem, chip: Chip, tiling: Tiling) -> GpuLaunch:
    program, paging = Program(chip), problem.paging
    q = input_view(program, problem.q)
    has_table = paging is not None and paging.table is not None
    k, v = (_pool(program, spec, has_table) for spec in (problem.k, problem.v))
    sinks = program.input("float32", aligned=False)
    captures = capture_inputs(program, problem)
    results = result_views(program, problem)
    code, reach = variant_code(problem, chip), reach_code(problem.variant.mask)
    reach_operands = reach.operands(problem, captures)

    slot_rows = tiling.resident
    if paging is None or (paging.q_lengths is None and not problem.deterministic):
        slot_rows = min(slot_rows, power_of_two_from(typical_rows(problem)))
    common = configure(problem, chip, tiling.resident, tiling.streamed, has_sinks=problem.has_sinks)
    config = DecodeConfig(
        **{field.name: getattr(common, field.name) for field in dataclasses.fields(common)},
        is_ragged=paging is not None,
        page_size=problem.k.shape[2] if has_table else 0,
        converts_float8=chip.is_nvidia(89),
        pairs_values=itemsize(problem.v.dtype) == 1 and v.address.aligned and problem.v_dim in (32, 64, 128, 256, 512),
        slot_rows=slot_rows,
        merged_slots=max(1, _MERGED_FLOATS // power_of_two_from(padded(problem.v_dim)) // slot_rows),
    )
    room = _room(problem, chip, config.tile_q)
    arrival_count = room.slots * problem.kv_heads
    records, items = program.scratch(room.tiles * division.FIELDS.value, "int32"), program.scratch(room.items, "int32")
    work = Work(records, items, program.scratch(arrival_count, "int32"), room.items, arrival_count, room.share)
    partials = Partials(*(program.scratch(arrival_count * slot_rows * n, "float32") for n in (1, 1, problem.v_dim)))

    def lengths(slot: int | None, most: int) -> Lengths:
        return Lengths(0, 0, most) if slot is None else Lengths(captures[slot], problem.captures[slot].strides[0], most)

    is_per_head = Axes.HEAD in problem.variant.mask.axes
    program.call(
        divide_work,
        (1,),
        work,
        lengths(paging.q_lengths if paging else None, problem.q_len),
        lengths(paging.kv_lengths if paging else None, problem.kv_len),
        *(reach_operands, problem.batch, _tokens(problem), problem.group, problem.heads if is_per_head else 1),
        *(reach, config.tile_q, problem.deterministic, chip.overlaps_launches),
        num_stages=1,
        launch_pdl=chip.overlaps_launches,
    )
    scales = (paging.k_scale, paging.v_scale) if paging else (Scale(), Scale())
    program.call(
        attention_decode,
        (room.items * problem.kv_heads,),
        *(q, k, v, _table(problem, captures), *(_scales(scale, captures) for scale in scales), sinks, results),
        *(work, partials, code.operands(problem, captures), reach_operands),
        Heads(problem.kv_heads, problem.group, problem.group if is_per_head else 1),
        *(1 / (1 - problem.dropout), code, reach, config, chip.overlaps_launches),
        launch_pdl=chip.overlaps_launches,
        num_warps=tiling.warps,
        num_stages=2 * tiling.stages - 1 if has_table else tiling.stages,  # reading the table takes half the stages
    )
    return program.finish().load()


def _room(problem: Problem, chip: Chip, tile_q: int) -> _Room:
    if problem.paging is None or problem.paging.q_lengths is None:
        tiles = problem.batch * -(-problem.q_len * problem.group // tile_q)
        requests = problem.batch
    else:
        requests = min(problem.batch, _tokens(problem))
        tiles = _tokens(problem) * problem.group // tile_q + requests + 1
    share = max(1, _PROGRAMS_PER_MULTIPROCESSOR * chip.multiprocessors // problem.kv_heads)
    if problem.deterministic:
        most_splits = min(-(-problem.kv_len // division.FIXED_SPLIT_KEYS.value), division.MOST_FIXED_SPLITS.value)
        more_items, slots = requests * (most_splits - 1), requests * most_splits
    else:
        most_splits = max(1, problem.kv_len // division.LEAST_SPLIT_KEYS.value)
        more_items, slots = min(share, tiles * (most_splits - 1)), min(share, tiles * most_splits)
    return _Room(tiles, tiles + more_items, slots if most_splits > 1 else 1, share)


def _pool(program: Program, spec: Spec, has_table: bool) -> View:
    """Float8 is read as bytes, since Triton has the type on some chips only."""
    stored = spec._replace(dtype="uint8") if spec.dtype == "float8_e4m3fn" else spec
    return view(program.input(stored.dtype), stored, spec.shape[2] if has_table else 1)


def _table(problem: Problem, captures: list[Pointer]) -> Table:
    if problem.paging is None or problem.paging.table is None:
        return Table(0, Integer(0), Integer(0), 0)
    request_stride, page_stride = strides_of(problem.captures[problem.paging.table])
    return Table(captures[problem.paging.table], request_stride, page_stride, problem.k.shape[0])


def _scales(scale: Scale, captures: list[Pointer]) -> Scales:
    address = 0 if scale.slot is None else captures[scale.slot]
    by_head, by_token = (0, address) if any(scale.strides[:2]) else (address, 0)
    return Scales(float(scale.factor), by_head, by_token, *map(Integer, scale.strides))
