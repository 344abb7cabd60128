"""The sequences of kernels that make up each pass, with every argument but the addresses."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import Descriptor, Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.hopper import prelude, work
from attnloom.backends.gpu.hopper.backward import Resident, Streamed, backward
from attnloom.backends.gpu.hopper.forward import Results, forward
from attnloom.backends.gpu.hopper.query_gradient import LINE, Ranks, Rounding, Sums
from attnloom.backends.gpu.hopper.tiles import PART, BackwardTiles, ForwardTiles, depth, padded
from attnloom.backends.gpu.hopper.uniform import uniform_tiles
from attnloom.backends.gpu.hopper.visibility import Masking, Pool, fill_pool
from attnloom.backends.gpu.hopper.words import as_word
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.schedule import Schedule, Scheduler
from attnloom.backends.gpu.schedule_kernels import COUNTER
from attnloom.backends.gpu.variant import VariantCode, capture_inputs, variant_code
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem, Spec
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, SCORE, TRUE
from attnloom.schedule.plan import plan

_REGISTER_FILE = 512  # for one thread of each warpgroup
_POOL_SHARE = 4  # places for a row of the schedule and a head that shares it: a quarter of q's bytes at dim 128
_LEAST_POOL_SHARE = 8
_AT_LAUNCH = _REGISTER_FILE // 3 // 8 * 8  # two warpgroups compute, and the single warps make a third
_TAIL = 2  # items for each multiprocessor that go heaviest first; see `work.Queue`
_TOGETHER = 16  # heads in a deterministic backward pass, so that a share seldom has to wait for its turn


@dataclass(frozen=True)
class Constants:
    """The one compile-time argument of an attention kernel."""

    variant: VariantCode
    uniform_test: VariantCode | None  # its mask says whether a tile is uniform
    tiles: ForwardTiles | BackwardTiles
    is_pooled: bool  # otherwise the variant's mask gives a word; see `visibility`
    keys_are_rows: bool
    parts: int
    columns: int
    width: int  # of q and k in shared memory
    depth: int
    v_depth: int
    ordering: int
    spare_registers: int
    has_sinks: bool = False
    is_deterministic: bool = False
    measures: bool = False  # see `gradients`

    @property
    def statistics(self) -> int:
        return 2 if self.variant.is_bounded else 3

    @property
    def adders(self) -> int:
        return 2 if self.is_deterministic else 1

    @property
    def used_pieces(self) -> int:
        """Of a share of dQ. The others are all padding."""
        assert isinstance(self.tiles, BackwardTiles)
        return -(-self.tiles.pieces * self.depth // self.width)

    @property
    def cache_key(self) -> str:
        return self.variant.cache_key + (self.uniform_test.cache_key if self.uniform_test else "") + repr(self)


class Pass:
    """What the two passes have in common: the schedule, the mask's words and the queue of work."""

    def __init__(
        self, problem: Problem, chip: Chip, tiles: ForwardTiles | BackwardTiles, slots: tuple[int, ...] = ()
    ) -> None:
        by_keys = isinstance(tiles, BackwardTiles)
        self.problem, self.chip, self.by_keys = problem, chip, by_keys
        self.lengths = (problem.kv_len, problem.q_len) if by_keys else (problem.q_len, problem.kv_len)
        rows, columns = (tiles.keys, tiles.queries) if by_keys else (tiles.queries, tiles.keys)
        self.row_tiles, self.column_tiles = -(-self.lengths[0] // rows), -(-self.lengths[1] // columns)

        word = as_word(problem.variant.mask, Q_INDEX if by_keys else KV_INDEX)
        lowered = problem.variant if word is None else replace(problem.variant, mask=word)
        self.variant = variant_code(replace(problem, variant=lowered), chip, slots)
        uniform = uniform_tiles(problem.variant.score, tiles.queries, tiles.keys)
        uniform_test = (
            None if uniform is None else variant_code(replace(problem, variant=Lowered(uniform, SCORE, TRUE)), chip)
        )
        recipe = plan(problem.variant.mask, len(problem.captures))
        self.copies = recipe.copies(problem.batch, problem.heads)
        # Under plain intervals of the indices, the work mostly rises or falls along them, and needs no sort.
        ordering = work.SORTED if word is None or recipe.q_summaries or recipe.kv_summaries else work.HEAVIER_END
        if by_keys and problem.deterministic:
            ordering = work.ASCENDING
        self.scheduler = Scheduler(problem, chip, tiles.queries, tiles.keys, by_keys, ordering is work.SORTED)

        self.constants = Constants(
            self.variant,
            uniform_test,
            tiles,
            word is None,
            by_keys,
            rows // PART,
            columns,
            padded(problem.dim),
            depth(problem.dim),
            depth(problem.v_dim),
            ordering.value,
            3 * _AT_LAUNCH - 2 * tiles.registers,
        )
        self.options = {"num_warps": 4, "maxnreg": _AT_LAUNCH, "launch_pdl": True}

    def begin(self, program: Program) -> tuple[Schedule, Masking]:
        """Declare the captures as the next inputs, and build the schedule."""
        captures = capture_inputs(program, self.problem)
        schedule = self.scheduler.add_to(program, captures)
        form, (batch, heads) = self.constants, self.copies
        sharers = self.problem.batch * self.problem.heads // (batch * heads)
        share = min(self.column_tiles, max(_LEAST_POOL_SHARE, _POOL_SHARE * sharers * (128 // form.columns)))
        places = self.row_tiles * share * form.is_pooled
        words = program.scratch(batch * heads * places * form.parts * PART * 4, "int32") if places else schedule.rows
        pool = Pool(words, share * form.is_pooled, places * heads * (batch > 1), places * (heads > 1))
        uniform_operands = form.uniform_test.operands(self.problem, captures) if form.uniform_test else 0
        masking = Masking(self.variant.operands(self.problem, captures), uniform_operands, pool, *self.lengths)
        if form.is_pooled:
            count = batch * heads * self.row_tiles * form.parts
            grid = count, max(1, min(share, 8 * self.chip.multiprocessors // count))
            program.call(fill_pool, grid, masking, schedule, heads, form, launch_pdl=True)
        return schedule, masking

    def queue(self, counter: Pointer, schedule: Schedule) -> work.Queue:
        heads = self.problem.kv_heads if self.by_keys else self.problem.heads
        count = self.problem.batch * heads
        tail = min(count, -(-_TAIL * self.chip.multiprocessors // self.row_tiles))
        together = 1
        if self.by_keys and self.problem.deterministic:
            together = _TOGETHER
            tail = min(count, tail + (count - tail) % together if tail >= together else together + count % together)
        return work.Queue(counter, schedule, heads, count, self.row_tiles, together, tail)

    def grid(self, queue: work.Queue) -> tuple[int]:
        return (min(self.chip.multiprocessors, queue.all_heads * queue.tiles),)


def _descriptor(pointer: Pointer, spec: Spec, rows: int, width: int = 0) -> Descriptor:
    strides = (*(stride if size > 1 else 8 for size, stride in zip(spec.shape[:3], spec.strides, strict=False)), 1)
    block = 1, 1, rows, width or padded(spec.shape[3])
    return Descriptor(pointer, spec.shape, strides, block, gl.NVMMASharedLayout(128, 16, rank=4))


def _strides(spec: Spec, multiple: int = 8) -> tuple[Integer, ...]:
    return tuple(Integer(spec.strides[axis] * (spec.shape[axis] > 1), multiple=multiple) for axis in range(3))


def _output(program: Program, problem: Problem, spec: Spec) -> Pointer:
    return program.output(problem.layout.swap(spec.shape), spec.dtype)


def forward_launch(common: Pass) -> GpuLaunch:
    problem, tiles, program = common.problem, common.constants.tiles, Program(common.chip)
    assert isinstance(tiles, ForwardTiles)
    q, k, v = (
        _descriptor(program.input(problem.dtype), spec, rows)
        for spec, rows in ((problem.q, PART), (problem.k, tiles.keys), (problem.v, tiles.keys))
    )
    out, lse = _output(program, problem, problem.out), _output(program, problem, problem.lse)
    results = Results(
        out=_descriptor(out, problem.out, PART, min(padded(problem.v_dim), tiles.out_width)),
        lse=lse,
        lse_errors=_output(program, problem, problem.lse),
        lse_strides=problem.lse.strides,
        sinks=program.input("float32", aligned=False),
        keep_scale=_keep_scale(problem),
    )
    schedule, masking = common.begin(program)
    queue = common.queue(schedule.rows + COUNTER.value, schedule)
    constants = replace(common.constants, has_sinks=problem.has_sinks)
    program.call(
        forward, common.grid(queue), q, k, v, results, queue, masking, problem.group, constants, **common.options
    )
    return program.finish()


def _keep_scale(problem: Problem) -> float:
    return 1 / (1 - problem.dropout) if problem.dropout < 1 else 0.0


def backward_launch(common: Pass, given: Given) -> GpuLaunch:
    problem, tiles, program = common.problem, common.constants.tiles, Program(common.chip)
    assert isinstance(tiles, BackwardTiles)
    q, k, v, out = (program.input(problem.dtype) for _ in range(4))
    lse, lse_errors = (program.input("float32", aligned=False) for _ in range(2))
    do, dlse = program.input(problem.dtype), program.input("float32", aligned=False)
    dq_spec, dk_spec, dv_spec = (
        problem.result(spec.shape, problem.dtype) for spec in (problem.q, problem.k, problem.v)
    )
    dq, dk, dv = (_output(program, problem, spec) for spec in (dq_spec, dk_spec, dv_spec))
    q_tiles, kv_heads, width = common.column_tiles, problem.batch * problem.kv_heads, padded(problem.dim)
    count = problem.batch * problem.heads * q_tiles
    gradients = CaptureGradients(program, problem, given.slots, 2 * count * common.row_tiles)
    schedule, masking = common.begin(program)
    ranks = _ranks(program, common, schedule)

    constants = replace(common.constants, is_deterministic=problem.deterministic)
    rounds = [True, False] if problem.deterministic and common.variant.has_gradients else [False]
    per_round = count + 2 * kv_heads + 4
    counters = program.scratch(len(rounds) * per_round, "int32")
    statistics = program.scratch(count * constants.statistics * tiles.queries, "float32")
    partial_sums = program.scratch(count * tiles.queries * width, "float32")
    program.call(
        prelude.gather_statistics,
        (count,),
        *(prelude.Strided(pointer, _strides(spec)) for pointer, spec in ((out, problem.out), (do, given.dout))),
        *(prelude.Strided(pointer, _strides(problem.lse, 1)) for pointer in (lse, lse_errors, dlse)),
        *(statistics, counters, len(rounds) * per_round, problem.heads, problem.q_len, Integer(problem.v_dim, 32, 8)),
        *(tiles.queries, padded(problem.v_dim), constants.statistics, given.has_dlse),
        num_warps=8,
        launch_pdl=constants.is_pooled,
    )

    pairs = (k, problem.k), (v, problem.v), (dk, dk_spec), (dv, dv_spec)
    resident = Resident(*(_descriptor(pointer, spec, tiles.keys) for pointer, spec in pairs))
    streamed = Streamed(
        _descriptor(q, problem.q, tiles.queries),
        _descriptor(do, given.dout, tiles.queries),
        _floats(statistics, (count * constants.statistics * tiles.queries,), (tiles.queries,)),
        # In a fixed order, a short item that took one head at a time would wait for a long one to reach each head.
        interleaved=problem.group if problem.deterministic and common.copies[1] == 1 else 1,
    )
    piece = tiles.queries * width // tiles.pieces // LINE.value
    lines = _floats(partial_sums, (tiles.pieces * count * piece, LINE.value), (piece, LINE.value))
    for measures in rounds:
        queue = common.queue(counters + count + 2 * kv_heads, schedule)
        sums = Sums(
            lines, counters, counters + count, counters + count + kv_heads, q_tiles, problem.heads, problem.group
        )
        early = (kv_heads - queue.tail) * problem.group * q_tiles
        sizes = problem.q_len, Integer(problem.dim, 32, 8), common.row_tiles
        rounding = Rounding(partial_sums, dq, _strides(dq_spec), *sizes, queue.counter + 1, early, count)
        program.call(
            backward,
            common.grid(queue),
            *(resident, streamed, sums, ranks, rounding, queue, masking, gradients.targets, _keep_scale(problem)),
            replace(constants, measures=measures),
            **common.options,
        )
        counters += per_round
    gradients.finish()
    return program.finish()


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
