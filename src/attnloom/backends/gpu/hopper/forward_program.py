"""The kernels that make up the forward pass, with every argument but the addresses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.documents import DocumentScheduler, cuts_code
from attnloom.backends.gpu.emitter import Code
from attnloom.backends.gpu.hopper import bias, splits
from attnloom.backends.gpu.hopper.dequantise import Scales
from attnloom.backends.gpu.hopper.forward import forward
from attnloom.backends.gpu.hopper.forward_arrays import by_groups, key_side, ordered_sides, query_side
from attnloom.backends.gpu.hopper.forward_loads import Keys
from attnloom.backends.gpu.hopper.forward_results import Results
from attnloom.backends.gpu.hopper.forward_tiles import ForwardTiles
from attnloom.backends.gpu.hopper.programs import TAIL, Constants, Pass, keep_scale
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.hopper.work import Queue
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.requests import Ragged
from attnloom.backends.gpu.schedule import Schedule
from attnloom.backends.gpu.schedule_kernels import COUNTER
from attnloom.backends.gpu.triton.decoding import Arrays
from attnloom.call.problem import Problem, Scale
from attnloom.call.symbols import computed
from attnloom.expr.nodes import Q_INDEX, const, substitute
from attnloom.schedule.cuts import Cuts, cuts_of
from attnloom.schedule.order import Ordering

_SPLIT_ROWS = 512  # for each program, that have room for partial results: 37 MB at dim 128
_MOST_SPLIT_WAVES = 2  # of whole items. With more, there is no room for two splits each
_LEAST_SPLIT_STEPS = 16


@dataclass(frozen=True, kw_only=True)
class ForwardConstants(Constants):
    tiles: ForwardTiles
    dims: tuple[int, int]
    is_ragged: bool  # whether the schedule's rows say whose they are; see `requests`
    is_invariant: bool
    cuts: Code | None  # see `documents`
    splits: bool
    has_scales: bool  # that `dequantise` applies
    strip: int  # the rows in one copy of keys; 0 if they go one by one
    page_size: int  # 0 without a page table
    streams: int  # warps that load keys and values. Two are 3-35% faster with small strips or steps

    @property
    def cache_key(self) -> str:
        return super().cache_key + (self.cuts.cache_key if self.cuts else "")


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
    (q, k, v, sinks, captures, (out, lse, lse_errors)), paging = arrays, problem.paging
    scales, gain = (paging.k_scale, paging.v_scale) if paging and tiles.dequantises else (), keep_scale(problem)
    if scales and not problem.invariant and all(map(_is_plain_number, scales)):  # 14% faster than scaling each tile
        problem, gain, scales = replace(problem, scale=problem.scale * scales[0].factor), gain * scales[1].factor, ()
    common, cuts = _scheduled(ordered.problem if ordered else problem, program.chip, tiles, few)
    is_ragged, cut_code = bool(paging or cuts), cuts_code(cuts) if cuts else None
    if ordered:
        queries, keys = ordered_sides(program, ordered, (PART, tiles.keys))
    else:
        queries, keys = query_side(problem, tiles, is_ragged), key_side(problem, tiles, captures)
    schedule, masking = common.begin(program, captures)
    programs = tiles.programs * program.chip.multiprocessors
    queue = _queue(problem, tiles, schedule, common.scheduler.shape[2], programs, is_ragged)
    items = queue.all_heads * queue.tiles
    partials = _partials(program, problem, tiles, programs, items, common.column_tiles)

    q_spec, out_spec, lse_spec = (by_groups(problem, x, tiles.group) for x in (problem.q, problem.out, problem.lse))
    pools = keys.loaded(k, problem.k, tiles.width), keys.loaded(v, problem.v, tiles.v_width)
    results = Results(
        out=queries.stored(out, out_spec, tiles.out_width),
        tokens=queries.tokens,
        lse=lse,
        lse_errors=lse_errors,
        lse_strides=lse_spec.strides,
        sinks=sinks,
        keep_scale=gain,
        cut_operands=cut_code.operands(problem, captures) if cut_code else 0,
        partials=partials or 0,
    )
    shared = replace(common.constants, has_sinks=problem.has_sinks)
    if tiles.group > 1:
        shared = replace(shared, uniform_test=None)
    constants = ForwardConstants(
        **{field.name: getattr(shared, field.name) for field in fields(Constants)},
        dims=(problem.dim, problem.v_dim),
        is_ragged=is_ragged,
        is_invariant=problem.invariant,
        cuts=cut_code,
        splits=bool(partials),
        has_scales=bool(scales),
        strip=keys.strip,
        page_size=problem.k.shape[2] if paging and paging.table is not None else 0,
        streams=2 if keys.strip < 128 or tiles.dequantises else 1,
    )
    program.call(
        forward,
        (programs if partials else computed(min, programs, items),),
        queries.loaded(q, q_spec, tiles.width),
        Keys(pools, keys.tokens, tuple(_scales(scale, captures) for scale in scales) or 0, problem.group),
        *(results, queue, masking, constants),
        num_warps=4,
        maxnreg=tiles.registers_at_launch,
        launch_pdl=True,
        enable_fp_fusion=not problem.invariant,  # the compiler might fuse other pairs in another route's kernel
    )


def _scheduled(problem: Problem, chip: Chip, tiles: ForwardTiles, few: int) -> tuple[Pass, Cuts | None]:
    """Also gives what the schedule has taken out of the mask."""
    ragged: Ragged | DocumentScheduler | None = None
    mask, cuts = problem.variant.mask, None
    if problem.invariant and (problem.paging or cuts_of(mask)):
        ragged = DocumentScheduler(problem, tiles.queries, tiles.keys, few, only_singles=tiles.group > 1)
        mask, cuts = ragged.mask, ragged.cuts
    elif problem.paging:
        ragged = Ragged.of(problem, tiles.queries, few)
    if tiles.group > 1:  # every row is the first query
        mask = substitute(mask, {Q_INDEX: const(0)})
    read = None if ragged or tiles.group > 1 else bias.shared_read(problem)
    problem = replace(problem, variant=replace(problem.variant, mask=mask))
    return Pass(problem, chip, tiles, ragged=ragged, bias=read), cuts


def _partials(
    program: Program, problem: Problem, tiles: ForwardTiles, programs: int, items: int, steps: int
) -> splits.Partials | None:
    """Room for splitting items, if that may pay. Only segments split a request whatever the others are."""
    rows = tiles.parts * tiles.used_rows
    if tiles.halves > 1 or (problem.invariant and problem.kv_len <= splits.SEGMENT.value):
        return None
    if not problem.invariant:
        is_few = problem.paging or (items <= _MOST_SPLIT_WAVES * programs and steps >= _LEAST_SPLIT_STEPS)
        if tiles.parts == 1 or not is_few or (problem.paging and problem.deterministic):
            return None
    least = splits.SEGMENT.value // tiles.keys if problem.invariant else splits.LEAST_STEPS.value
    slots = computed(min, _SPLIT_ROWS // rows * programs, items * (steps // least + 1))
    states = program.scratch((programs + slots) * rows * (tiles.v_width + 8), "float32")
    return splits.Partials(states, program.scratch((programs + slots) * tiles.parts, "int32", zeroed=True), slots)


def _queue(
    problem: Problem, tiles: ForwardTiles, schedule: Schedule, rows: int, programs: int, is_ragged: bool
) -> Queue:
    """A group's heads go together, so that what one of them loads is still in L2 for the others."""
    heads, together = (count // (tiles.heads * tiles.group) for count in (problem.heads, problem.group))
    counter, count = schedule.rows + COUNTER.value, problem.batch * heads
    if is_ragged:  # the kernel counts the rows, and takes `tail` as a number of items
        tail = TAIL * programs if tiles.group == 1 else heads * rows  # single queries share no keys
        return Queue(counter, schedule, heads, heads, rows, together, tail)
    return Queue(counter, schedule, heads, count, rows, together, computed(min, count, -(-TAIL * programs // rows)))


def _is_plain_number(scale: Scale) -> bool:
    """One that leaves the kernel's own scale positive and in float32's range."""
    return scale.slot is None and 1e-10 < scale.factor < 1e10


def _scales(scale: Scale, captures: Sequence[Pointer]) -> Scales:
    return Scales(scale.factor * 1.0, 0 if scale.slot is None else captures[scale.slot], *map(Integer, scale.strides))
