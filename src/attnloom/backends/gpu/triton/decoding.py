"""The sequence of kernels that gather keys: for a paged problem, one with few queries, or one whose keys are listed."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnloom.backends.gpu.arguments import Integer, Pointer, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.documents import cuts_code
from attnloom.backends.gpu.emitter import Code, strides_of
from attnloom.backends.gpu.plan_code import reach_code
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.triton import gathered, invariant, lists, work
from attnloom.backends.gpu.triton.blocks import View, view, widths
from attnloom.backends.gpu.triton.cache import Scales, Table
from attnloom.backends.gpu.triton.decode import Cache, attention_decode
from attnloom.backends.gpu.triton.lists import Lists
from attnloom.backends.gpu.triton.merge import COLUMNS, MergeConfig, Partials, merge_parts
from attnloom.backends.gpu.triton.reach import (
    MOST_MARKED_ROWS,
    SECTIONS,
    SEGMENT_KEYS,
    Lengths,
    Marks,
    Reach,
    mark_tiles,
)
from attnloom.backends.gpu.triton.tiling import Config, Tiling, configure, decoding_ladder
from attnloom.backends.gpu.triton.work import Batch, Division
from attnloom.backends.gpu.variant import VariantCode, capture_inputs, variant_code
from attnloom.call.problem import Problem, Scale, Spec
from attnloom.call.symbols import computed
from attnloom.expr.bounds import Bounds, extremes
from attnloom.expr.nodes import FALSE, KV_INDEX, TRUE, Axes, Node, Op, walk
from attnloom.schedule.cuts import cuts_of
from attnloom.schedule.selection import Selection

_PROGRAMS_PER_MULTIPROCESSOR = 2  # that the registers allow. A second wave of parts costs 10 us on an H200
_MERGERS_PER_MULTIPROCESSOR = 16  # warps
_SMALL_STEP_KEYS = 2**16
_LEAST_PART_KEYS = 128
_MOST_TOGETHER, _MOST_LANES = 4, 16  # more tiles go together only if the teams are few
_MOST_SEGMENT_FLOATS = 2**26
_FOUND_QUERIES = 256  # whose documents one program finds
_WAVES = 4  # with this many units for each program that the chip runs at once, the hardware balances them better
_SORTED_ENTRIES = 512  # at least, by one program
# Sorting 4,096 lists of 2,048 entries takes an H100 0.9 ms. A sieve's time follows the keys too, but a bit for each.
FEW_ENTRIES, _MOST_SORTED = 256, 2048
_SIEVES_PER_MULTIPROCESSOR = 12


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class DecodeConfig(Config):
    listed: VariantCode  # for keys from a list
    ranged: VariantCode  # for the others
    reach: Code  # bounds the mask of `ranged`
    team: int  # heads; see `work`
    teams: int
    group: int
    together: int  # the tiles in a unit
    q_block: int  # the queries that share a list; 0 if there are no lists
    united: int  # how many of the caller's lists make one
    block: int  # the keys in an entry of a list; 0 if there are no lists
    has_range: bool
    has_mask: bool  # whether any of the range is worth skipping
    is_per_head: bool  # whether the range's mask depends on the head
    shows_prefix: bool  # whether its bounds can only hide all the keys from some key on
    is_paged: bool  # then the requests' tokens lie end to end
    is_deterministic: bool
    overlaps: bool  # see `await_predecessor`
    page_size: int
    converts_float8: bool  # in hardware
    pairs_values: bool  # see `cache.read`
    v_is_k: bool
    shares_sums: bool = False  # whether the whole batch adds to one dK and dV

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
    if problem.paging and (
        (problem.deterministic and not problem.invariant) or (most_queries is not None and queries > most_queries)
    ):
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
    kernel = invariant.attention_invariant if problem.invariant else attention_decode
    operands, keep_scale, config = job.variant
    program.call(
        kernel,
        (division.programs * config.teams * config.together,),
        *(*job.arrays, partials, job.batch, division, job.reach, operands),
        *(job.documents() if problem.invariant else keep_scale, config),
        **job.options,
    )
    job.merge(division, partials)


def least(*numbers: int) -> int:
    """Unlike `min`, this does not make a new binding whenever another number is the least."""
    return computed(min, *numbers)  # type: ignore[no-any-return]


def _reads_keys(mask: Node) -> bool:
    return any(node.op is Op.LOAD and Axes.KV in node.axes for node in walk(mask))


def _together(problem: Problem, team: int, tile: int) -> int:
    """The tiles that read the same keys at the same time. A few guesses for each request go together."""
    is_free = not problem.deterministic and gathered(problem) is None and _tokens(problem) % problem.batch == 0
    queries = _tokens(problem) // problem.batch if is_free else 1
    of_guesses = -(-team * queries // tile)
    most = max(_MOST_TOGETHER, _MOST_LANES * team // problem.heads)
    return int(of_guesses) if 1 < of_guesses <= most else -(-team // tile)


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
        united: int = 1,
    ) -> None:
        """The captures in `slots` get gradients. The lists of `united` neighbours become one; see `lists.is_owner`."""
        self._program, self._problem, self._captures, self._united = program, problem, arrays.captures, united
        chosen = gathered(problem)
        self._chosen = chosen and chosen._replace(q_block=chosen.q_block * united, count=chosen.count * united)
        self._ranged = self._chosen.beside if self._chosen else problem.variant.mask
        kv = _cache(problem, arrays)
        self.config = config = self._configure(tiling, kv, slots)
        self.batch = self._batch(problem.q_len if most_queries is None else most_queries)
        self.reach = self._reach()
        self.selected = self._clean(self._chosen) if self._chosen else Lists(0, 0, 0, Integer(0), 1, 1, 1, 1, 0)
        self._outputs = arrays.sinks, tuple(map(view, arrays.results, (problem.out, problem.lse, problem.lse)))
        self.arrays = view(arrays.q, problem.q), kv, self.selected, *self._outputs
        operands = config.listed.operands(problem, arrays.captures), config.ranged.operands(problem, arrays.captures)
        self.variant = operands, 1 / (1 - problem.dropout), config
        # A key's address may come from a table, and its index from a list. Each of those loads takes stages too.
        loads = 1 + bool(config.page_size) + bool(config.block % config.tile_kv)
        stages = loads * (tiling.stages - 1) + 1
        self.options = {"launch_pdl": config.overlaps, "num_warps": tiling.warps, "num_stages": stages}
        self.options["enable_fp_fusion"] = not problem.invariant  # another route's kernel might fuse other pairs

    def divide(self, residents: int, least_keys: int = _LEAST_PART_KEYS) -> tuple[Division, Partials]:
        """Room for any lengths. A multiprocessor runs `residents` programs at once; with none, no unit is cut."""
        program, problem, batch, config = self._program, self._problem, self.batch, self.config
        q_block = config.q_block or problem.q_len
        unit_rows, block_rows = config.together * config.tile_q, least(q_block, batch.most_queries) * config.team
        units = batch.requests * -(-batch.most_queries // q_block) * -(-block_rows // unit_rows)
        # That counts the rows which belong to no request, too.
        most_units = batch.requests + 1 + batch.tokens // q_block + batch.tokens * config.team // unit_rows
        if isinstance(batch.q_lengths.address, Pointer):
            units = least(units, most_units)
        keys = problem.kv_len * config.has_range + self.reach.entries * config.block
        steps, overhead = keys // config.tile_kv + 2, 1
        least_steps = max(1, least_keys // config.tile_kv)
        at_once = max(1, residents * program.chip.multiprocessors // (config.teams * config.together))
        fixed_slots = least(-(-steps * config.tile_kv // work.FIXED_PART_KEYS.value), work.MOST_FIXED_PARTS.value)
        rows = least(unit_rows, block_rows)
        # Whether a request is likely to be one unit. Those beside chunks mostly have one query.
        has_few = units <= 2 * batch.requests + 2 or batch.most_queries < problem.q_len
        if problem.invariant:  # then cutting changes no bit, and can wait for the parts to fit some room
            fixed_slots = keys // SEGMENT_KEYS.value + 3
            slots = batch.requests * fixed_slots
            is_small = slots * config.teams * rows * config.v_dim <= _MOST_SEGMENT_FLOATS
            may_cut = keys > SEGMENT_KEYS.value and is_small and has_few
            programs = least(slots, _WAVES * at_once)
        elif problem.deterministic:
            may_cut = fixed_slots > 1 and (config.is_paged or units == batch.requests)
            programs, slots = units + batch.requests * (fixed_slots - 1), batch.requests * fixed_slots
        else:
            may_cut = keys > least_keys and (has_few or units <= _WAVES * at_once)
            programs = least(at_once, units * -(-steps // least_steps))
            slots = 2 * programs
        # Positions on the line have 32 bits.
        may_cut = may_cut and residents > 0 and most_units * (steps + overhead) < 2**30
        if not may_cut:
            programs, slots, units = units, 0, 0
        # Mergers are spread over the records, so there should be few beside those of units that are cut.
        by_program = may_cut and not problem.deterministic and programs < batch.requests
        count = programs if by_program else units
        records = program.scratch((1 + count) * work.FIELDS.value, "int32")
        tops, sums, totals = (program.scratch(slots * config.teams * rows * n, "float32") for n in (1, 1, config.v_dim))
        division = Division(programs, int(may_cut), least_steps, overhead, records, count, int(by_program), fixed_slots)
        return division, Partials(tops, sums, totals, rows)

    def merge(self, division: Division, partials: Partials) -> None:
        if not division.may_cut:
            return
        config, program, requests = self.config, self._program, self.batch.requests
        # Programs of one warp run 1 us faster, but after a kernel that fills the chip they take 2-4 us longer to start.
        # The two add a row's parts in different orders, so a deterministic request must always get the same.
        warps = 4 if not config.is_deterministic and requests * self._problem.kv_len > _SMALL_STEP_KEYS else 1
        # There are records for any lengths, and most stay unused.
        likely = least(computed(max, requests, division.most_records // 3), division.most_records)
        jobs = config.teams * partials.rows * -(-config.v_dim // COLUMNS.value)
        mergers = _MERGERS_PER_MULTIPROCESSOR // warps * program.chip.multiprocessors
        fields = (field.name for field in dataclasses.fields(MergeConfig) if field.name != "warps")
        constants = MergeConfig(**{name: getattr(config, name) for name in fields}, warps=warps)
        program.call(
            merge_parts,
            (division.most_records, least(-(-jobs // warps), -(-mergers // likely))),
            *(partials, division.records, *self._outputs, constants),
            **{**self.options, "num_warps": warps, "num_stages": 1},
        )

    def documents(self) -> Pointer | int:
        """What `invariant.find_documents` writes, or 0 if the mask has no documents."""
        program, batch, cuts = self._program, self.batch, cuts_of(self._problem.variant.mask)
        if cuts is None:
            return 0
        found, code = program.scratch(2 * batch.tokens, "int32"), cuts_code(cuts)
        config = dataclasses.replace(self.config, tile_q=_FOUND_QUERIES, team=1, teams=1, together=1, q_block=0)
        division = Division(batch.requests + batch.tokens // _FOUND_QUERIES, 0, 1, 1, found, 0, 0, 0)
        arguments = found, batch, division, self.reach, code.operands(self._problem, self._captures), code, config
        program.call(invariant.find_documents, (division.programs,), *arguments, launch_pdl=config.overlaps)
        return found

    def _code(self, mask: Node, slots: tuple[int, ...] = ()) -> VariantCode:
        problem = dataclasses.replace(self._problem, variant=dataclasses.replace(self._problem.variant, mask=mask))
        return variant_code(problem, self._program.chip, slots)

    def _configure(self, tiling: Tiling, kv: Cache, slots: tuple[int, ...]) -> DecodeConfig:
        problem, chip, chosen = self._problem, self._program.chip, self._chosen
        common = configure(
            problem, chip, tiling.resident, tiling.streamed, has_sinks=problem.has_sinks, is_invariant=problem.invariant
        )
        v_is_k = problem.v_is_k and widths(problem.dim)[: len(widths(problem.v_dim))] == widths(problem.v_dim)
        team, bound = team_size(problem), Bounds(self._ranged)[self._ranged].high
        shows_prefix = extremes(KV_INDEX).high not in walk(bound) and not _reads_keys(self._ranged)
        is_last = problem.paging is not None and problem.paging.q_lengths is None  # so a causal mask hides nothing
        has_narrow_values = itemsize(problem.v.dtype) == 1 and kv.v.address.aligned and not v_is_k
        return DecodeConfig(
            **{field.name: getattr(common, field.name) for field in dataclasses.fields(common)},
            listed=self._code(chosen.within & ~chosen.beside if chosen else self._ranged, slots),
            ranged=self._code(self._ranged, slots),
            reach=reach_code(self._ranged),
            team=team,
            teams=problem.heads // team,
            group=problem.group,
            together=_together(problem, team, common.tile_q),
            q_block=int(chosen.q_block) if chosen else 0,
            united=self._united,
            block=int(chosen.block) if chosen else 0,
            has_range=not chosen or self._ranged is not FALSE,
            has_mask=self._ranged is not TRUE and not (is_last and shows_prefix),
            is_per_head=Axes.HEAD in self._ranged.axes,
            shows_prefix=shows_prefix,
            is_paged=problem.paging is not None,
            is_deterministic=problem.deterministic,
            overlaps=chip.overlaps_launches,
            page_size=problem.k.shape[2] if isinstance(kv.table.address, Pointer) else 0,
            converts_float8=chip.is_nvidia(89),
            pairs_values=has_narrow_values and not problem.invariant and problem.v_dim in (32, 64, 128, 256, 512),
            v_is_k=v_is_k,
        )

    def _batch(self, most_queries: int) -> Batch:
        problem, paging = self._problem, self._problem.paging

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
        )

    def _reach(self) -> Reach:
        program, problem, batch, config = self._program, self._problem, self.batch, self.config
        operands, entries = config.reach.operands(problem, self._captures), self._chosen.count if self._chosen else 0
        reach = Reach(operands, Marks(0, Integer(0), 0), entries)
        if (
            problem.invariant
            or not _reads_keys(self._ranged)
            or (not problem.paging and problem.q_len > MOST_MARKED_ROWS.value)
        ):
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
        entries, counts = (program.scratch(count * size, "int32") for size in (room, 1))
        owners = program.scratch(count * room, "int32") if self._united > 1 else 0
        shape = Integer(room, 64, 4), groups, rows, chosen.heads, chosen.q_block, int(chosen.by_token)
        cleaned = Lists(entries, counts, owners, *shape)
        given = lists.Given(
            dataclasses.replace(self._captures[chosen.slot], aligned=False) + chosen.offset,
            tuple(map(Integer, chosen.strides)),
            *(chosen.count // self._united, count, chosen.block, -(-problem.kv_len // chosen.block)),
            *(problem.q_len, problem.kv_len, problem.heads),
        )
        # A paged call's row may be a token's, or the last for queries beyond it, and then says nothing of positions.
        is_pruned = not problem.paging and not problem.invariant and chosen.within is not TRUE
        within, overlaps = reach_code(chosen.within) if is_pruned else None, self.config.overlaps
        operands = within.operands(problem, self._captures) if within else 0
        arguments = given, cleaned, operands, within, Axes.HEAD in chosen.within.axes, overlaps
        if chosen.count > _MOST_SORTED or (chosen.count > FEW_ENTRIES and given.blocks < FEW_ENTRIES * chosen.count):
            programs = least(count, _SIEVES_PER_MULTIPROCESSOR * program.chip.multiprocessors)
            bitmaps = program.scratch(programs * -(-given.blocks // 32), "int32")
            program.call(lists.sieve_lists, (programs,), *arguments, bitmaps, launch_pdl=overlaps, num_stages=1)
        else:
            bits = next(bits for bits in itertools.count(4) if 2**bits >= chosen.count)
            together = max(1, _SORTED_ENTRIES >> bits)
            shape_of_sort = together, bits, self._united
            program.call(lists.sort_lists, (-(-count // together),), *arguments, *shape_of_sort, launch_pdl=overlaps)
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
