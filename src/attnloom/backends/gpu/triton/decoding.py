"""The sequence of kernels that gather keys: for a paged problem, one with few queries, or one whose keys are listed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnloom.backends.gpu.arguments import Integer, Pointer, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import Code, strides_of
from attnloom.backends.gpu.plan_code import reach_code
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.triton import gathered, lists, work
from attnloom.backends.gpu.triton.blocks import View, view, widths
from attnloom.backends.gpu.triton.cache import Scales, Table
from attnloom.backends.gpu.triton.decode import Cache, attention_decode
from attnloom.backends.gpu.triton.lists import Lists
from attnloom.backends.gpu.triton.merge import MANY_PARTS, MergeConfig, Partials, merge_parts, merged_rows
from attnloom.backends.gpu.triton.reach import MOST_MARKED_ROWS, SECTIONS, Lengths, Marks, Reach, mark_tiles
from attnloom.backends.gpu.triton.tiling import Config, Tiling, configure, decoding_ladder
from attnloom.backends.gpu.triton.work import Batch, Division
from attnloom.backends.gpu.variant import VariantCode, capture_inputs, variant_code
from attnloom.call.problem import Problem, Scale, Spec
from attnloom.call.symbols import computed
from attnloom.expr.nodes import FALSE, TRUE, Axes, Node, Op, walk
from attnloom.schedule.selection import Selection

_PROGRAMS_PER_MULTIPROCESSOR = 2  # that the registers allow. A second wave of parts costs 10 us on an H200
_MERGERS_PER_MULTIPROCESSOR = 4
_LEAST_PART_KEYS = 128
_WAVES = 4  # with this many units for each program that the chip runs at once, the hardware balances them better
_CLEANED_ENTRIES = 512  # at least, by one program


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class DecodeConfig(Config):
    listed: VariantCode  # for keys from a list
    ranged: VariantCode  # for the others
    reach: Code  # bounds the mask of `ranged`
    block: int  # the keys in an entry of a list; 0 if there are no lists
    has_range: bool
    has_mask: bool  # on the range
    is_paged: bool  # then the requests' tokens lie end to end
    is_deterministic: bool
    overlaps: bool  # see `await_predecessor`
    page_size: int
    converts_float8: bool  # in hardware
    pairs_values: bool  # see `cache.read`
    v_is_k: bool

    @property
    def cache_key(self) -> str:
        return self.listed.cache_key + self.ranged.cache_key + self.reach.cache_key + repr(self)


class Arrays(NamedTuple):
    q: Pointer
    k: Pointer
    v: Pointer
    sinks: Pointer
    captures: Sequence[Pointer]
    results: Sequence[Pointer]  # out, lse, and the rounding error of lse

    @staticmethod
    def declared(program: Program, problem: Problem) -> Arrays:
        """As the inputs and outputs of a forward pass."""
        q, k, v = (program.input(spec.dtype) for spec in (problem.q, problem.k, problem.v))
        sinks, specs = program.input("float32", aligned=False), (problem.out, problem.lse, problem.lse)
        results = [program.output(problem.layout.swap(spec.shape), spec.dtype) for spec in specs]
        return Arrays(q, k, v, sinks, capture_inputs(program, problem), results)


def tilings(problem: Problem, chip: Chip, most_queries: int | None = None) -> tuple[Tiling, ...]:
    """The tile's height follows a typical request. A deterministic call's must not depend on the other requests."""
    queries, chosen = -(-_tokens(problem) // problem.batch), gathered(problem)
    if problem.paging and (problem.deterministic or (most_queries is not None and queries > most_queries)):
        queries = 1
    return decoding_ladder(problem, chip, min(queries, chosen.q_block if chosen else queries) * team_size(problem))


def team_size(problem: Problem) -> int:
    chosen = gathered(problem)
    return math.gcd(problem.group, chosen.heads) if chosen else problem.group


def add_decoding(
    program: Program, problem: Problem, arrays: Arrays, tiling: Tiling, most_queries: int | None = None
) -> None:
    """A request with more than `most_queries` is left alone, and the rows of q that belong to none are written."""
    job = Job(program, problem, arrays, tiling, most_queries)
    division, partials = job.divide(_PROGRAMS_PER_MULTIPROCESSOR)
    program.call(
        attention_decode,
        (division.programs * job.batch.teams * job.batch.together,),
        *(*job.arrays, partials, job.batch, division, job.reach, *job.variant),
        **job.options,
    )
    job.merge(division, partials)


def least(*numbers: int) -> int:
    """Unlike `min`, this does not make a new binding whenever another number is the least."""
    return computed(min, *numbers)  # type: ignore[no-any-return]


def _tokens(problem: Problem) -> int:
    return problem.q.shape[0] * problem.q.shape[2]


class Job:
    """What comes before and after a kernel that gathers keys, and the arguments that all such kernels take."""

    def __init__(
        self,
        program: Program,
        problem: Problem,
        arrays: Arrays,
        tiling: Tiling,
        most_queries: int | None = None,
        slots: tuple[int, ...] = (),
    ) -> None:
        """The captures in `slots` get gradients."""
        self._program, self._problem, self._captures, self._chosen = (
            program,
            problem,
            arrays.captures,
            gathered(problem),
        )
        self._ranged = self._chosen.beside if self._chosen else problem.variant.mask
        kv = _cache(problem, arrays)
        self.config = config = self._configure(tiling, kv, slots)
        self.batch = self._batch(problem.q_len if most_queries is None else most_queries)
        self.reach = self._reach()
        self.selected = self._clean(self._chosen) if self._chosen else Lists(0, 0, Integer(0), 1, 1, 1, 1, 0)
        self._outputs = arrays.sinks, tuple(map(view, arrays.results, (problem.out, problem.lse, problem.lse)))
        self.arrays = view(arrays.q, problem.q), kv, self.selected, *self._outputs
        operands = config.listed.operands(problem, arrays.captures), config.ranged.operands(problem, arrays.captures)
        self.variant = operands, 1 / (1 - problem.dropout), config
        # A key's address may come from a table, and its index from a list. Each of those loads takes stages too.
        loads = 1 + bool(config.page_size) + bool(config.block % config.tile_kv)
        stages = loads * (tiling.stages - 1) + 1
        self.options = {"launch_pdl": config.overlaps, "num_warps": tiling.warps, "num_stages": stages}

    def divide(self, residents: int) -> tuple[Division, Partials]:
        """Room for any lengths. A multiprocessor runs `residents` programs at once; with none, no unit is cut."""
        program, problem, batch, config = self._program, self._problem, self.batch, self.config
        unit_rows, block_rows = batch.together * config.tile_q, least(batch.q_block, batch.most_queries) * batch.team
        units = batch.requests * -(-batch.most_queries // batch.q_block) * -(-block_rows // unit_rows)
        # That counts the rows which belong to no request, too.
        self.most_units = batch.requests + 1 + batch.tokens // batch.q_block + batch.tokens * batch.team // unit_rows
        if isinstance(batch.q_lengths.address, Pointer):
            units = least(units, self.most_units)
        keys = problem.kv_len * config.has_range + self.reach.entries * config.block
        steps, overhead = keys // config.tile_kv + 2, 1
        least_steps = max(1, _LEAST_PART_KEYS // config.tile_kv)
        at_once = max(1, residents * program.chip.multiprocessors // (batch.teams * batch.together))
        fixed_slots = least(-(-steps * config.tile_kv // work.FIXED_PART_KEYS.value), work.MOST_FIXED_PARTS.value)
        if problem.deterministic:
            may_cut = fixed_slots > 1 and (config.is_paged or units == batch.requests)
            programs, slots = units + batch.requests * (fixed_slots - 1), batch.requests * fixed_slots
        else:
            may_cut = keys > _LEAST_PART_KEYS and (units <= 2 * batch.requests or units <= _WAVES * at_once)
            programs = least(at_once, units * -(-steps // least_steps))
            slots = 2 * programs
        # Positions on the line have 32 bits.
        may_cut = may_cut and residents > 0 and self.most_units * (steps + overhead) < 2**30
        if not may_cut:
            programs, slots, units = units, 0, 0
        records, rows = program.scratch((1 + units) * work.FIELDS.value, "int32"), least(unit_rows, block_rows)
        tops, sums, totals = (program.scratch(slots * batch.teams * rows * n, "float32") for n in (1, 1, config.v_dim))
        division = Division(programs, int(may_cut), least_steps, overhead, records, units, slots, fixed_slots)
        return division, Partials(tops, sums, totals, rows)

    def merge(self, division: Division, partials: Partials) -> None:
        config, program = self.config, self._program
        shares = -(-self.batch.teams * partials.rows // merged_rows(config.v_dim, MANY_PARTS.value))
        if division.may_cut:
            shares = least(
                shares, -(-_MERGERS_PER_MULTIPROCESSOR * program.chip.multiprocessors // division.most_records)
            )
            constants = MergeConfig(config.v_dim, config.has_sinks, config.is_paged, config.overlaps)
            arguments = partials, division.records, self.batch, *self._outputs, constants
            program.call(merge_parts, (division.most_records, shares), *arguments, launch_pdl=config.overlaps)

    def _code(self, mask: Node, slots: tuple[int, ...] = ()) -> VariantCode:
        problem = dataclasses.replace(self._problem, variant=dataclasses.replace(self._problem.variant, mask=mask))
        return variant_code(problem, self._program.chip, slots)

    def _configure(self, tiling: Tiling, kv: Cache, slots: tuple[int, ...]) -> DecodeConfig:
        problem, chip, chosen = self._problem, self._program.chip, self._chosen
        common = configure(problem, chip, tiling.resident, tiling.streamed, has_sinks=problem.has_sinks)
        v_is_k = problem.v_is_k and widths(problem.dim)[: len(widths(problem.v_dim))] == widths(problem.v_dim)
        has_narrow_values = itemsize(problem.v.dtype) == 1 and kv.v.address.aligned and not v_is_k
        return DecodeConfig(
            **{field.name: getattr(common, field.name) for field in dataclasses.fields(common)},
            listed=self._code(chosen.within & ~chosen.beside if chosen else self._ranged, slots),
            ranged=self._code(self._ranged, slots),
            reach=reach_code(self._ranged),
            block=int(chosen.block) if chosen else 0,
            has_range=not chosen or self._ranged is not FALSE,
            has_mask=self._ranged is not TRUE,
            is_paged=problem.paging is not None,
            is_deterministic=problem.deterministic,
            overlaps=chip.overlaps_launches,
            page_size=problem.k.shape[2] if isinstance(kv.table.address, Pointer) else 0,
            converts_float8=chip.is_nvidia(89),
            pairs_values=has_narrow_values and problem.v_dim in (32, 64, 128, 256, 512),
            v_is_k=v_is_k,
        )

    def _batch(self, most_queries: int) -> Batch:
        problem, paging, team = self._problem, self._problem.paging, team_size(self._problem)

        def lengths(slot: int | None, most: int) -> Lengths:
            if slot is None:
                return Lengths(0, 0, most)
            return Lengths(self._captures[slot], problem.captures[slot].strides[0], most)

        return Batch(
            requests=problem.batch,
            tokens=_tokens(problem),
            q_lengths=lengths(paging.q_lengths if paging else None, problem.q_len),
            kv_lengths=lengths(paging.kv_lengths if paging else None, problem.kv_len),
            most_queries=least(most_queries, problem.q_len),
            q_block=self._chosen.q_block if self._chosen else problem.q_len,
            team=team,
            teams=problem.heads // team,
            group=problem.group,
            together=-(-team // self.config.tile_q),
        )

    def _reach(self) -> Reach:
        program, problem, batch, config = self._program, self._problem, self.batch, self.config
        operands, entries = config.reach.operands(problem, self._captures), self._chosen.count if self._chosen else 0
        reach = Reach(operands, int(Axes.HEAD in self._ranged.axes), problem.heads, Marks(0, Integer(0), 0), entries)
        reads_keys = any(node.op is Op.LOAD and Axes.KV in node.axes for node in walk(self._ranged))
        if not reads_keys or (not problem.paging and problem.q_len > MOST_MARKED_ROWS.value):
            return reach
        tiles, sections = -(-problem.kv_len // config.tile_kv), batch.requests * SECTIONS.value
        marked, ends = program.scratch(batch.requests * tiles, "int8"), program.scratch(2 * sections, "int32")
        reach = reach._replace(marks=Marks(marked, Integer(tiles), ends))
        program.call(
            mark_tiles,
            (sections,),
            *(reach, batch.q_lengths, batch.kv_lengths, batch.most_queries),
            *(config.ranged.operands(problem, self._captures), config.ranged, config),
            launch_pdl=config.overlaps,
            num_warps=8,
        )
        return reach

    def _clean(self, chosen: Selection) -> Lists:
        program, problem, groups = self._program, self._problem, -(-self._problem.heads // chosen.heads)
        rows = chosen.rows if chosen.by_token else -(-problem.q_len // chosen.q_block)
        if problem.paging and chosen.strides[2]:
            rows = least(rows, chosen.rows)
        count, room = (1 if chosen.by_token else problem.batch) * groups * rows, -(-chosen.count // 4) * 4
        entries, sections, counts = (program.scratch(count * size, "int32") for size in (room, room, 1))
        cleaned = Lists(
            entries, counts, Integer(room, 64, 4), groups, rows, chosen.heads, chosen.q_block, int(chosen.by_token)
        )
        given = lists.Given(
            dataclasses.replace(self._captures[chosen.slot], aligned=False) + chosen.offset,
            tuple(map(Integer, chosen.strides)),
            *(chosen.count, count, -(-problem.kv_len // chosen.block), problem.q_len, problem.kv_len, problem.heads),
        )
        bits = 4
        while 2**bits < lists.MOST_SORTED and 2**bits < chosen.count:
            bits += 1
        together = max(1, _CLEANED_ENTRIES >> bits)
        # A paged call's row may be a token's, or the last for queries beyond it, and then says nothing of positions.
        within = None if problem.paging or chosen.within is TRUE else reach_code(chosen.within)
        program.call(
            lists.clean_lists,
            (-(-count // together),),
            *(
                given,
                cleaned,
                sections,
                within.operands(problem, self._captures) if within else 0,
                chosen.block,
                within,
            ),
            *(Axes.HEAD in chosen.within.axes, together, bits, self.config.overlaps),
            launch_pdl=self.config.overlaps,
        )
        return cleaned


def _cache(problem: Problem, arrays: Arrays) -> Cache:
    paging, table = problem.paging, _table(problem, arrays.captures)
    k, v = (_pool(*pair, isinstance(table.address, Pointer)) for pair in ((arrays.k, problem.k), (arrays.v, problem.v)))
    scales = (paging.k_scale, paging.v_scale) if paging else (Scale(), Scale())
    return Cache(k, v, table, *(_scales(scale, arrays.captures) for scale in scales))


def _pool(pointer: Pointer, spec: Spec, has_table: bool) -> View:
    """Float8 is read as bytes, since Triton has the type on some chips only."""
    stored = spec._replace(dtype="uint8") if spec.dtype == "float8_e4m3fn" else spec
    return view(dataclasses.replace(pointer, dtype=stored.dtype), stored, spec.shape[2] if has_table else 1)


def _table(problem: Problem, captures: Sequence[Pointer]) -> Table:
    if problem.paging is None or problem.paging.table is None:
        return Table(0, Integer(0), Integer(0), 0)
    request_stride, page_stride = strides_of(problem.captures[problem.paging.table])
    return Table(captures[problem.paging.table], request_stride, page_stride, problem.k.shape[0])


def _scales(scale: Scale, captures: Sequence[Pointer]) -> Scales:
    address = 0 if scale.slot is None else captures[scale.slot]
    by_head, by_token = (0, address) if any(scale.strides[:2]) else (address, 0)
    return Scales(float(scale.factor), by_head, by_token, *map(Integer, scale.strides))
