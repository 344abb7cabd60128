"""The sequences of kernels that make up each pass, with every argument but the addresses."""

from __future__ import annotations

from dataclasses import dataclass, replace

from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import Descriptor, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.hopper import work
from attnloom.backends.gpu.hopper.backward_tiles import BackwardTiles
from attnloom.backends.gpu.hopper.forward import Results, forward
from attnloom.backends.gpu.hopper.tiles import PART, ForwardTiles, depth, padded
from attnloom.backends.gpu.hopper.uniform import uniform_tiles
from attnloom.backends.gpu.hopper.visibility import Masking, Pool, fill_pool
from attnloom.backends.gpu.hopper.words import as_word
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.schedule import Schedule, Scheduler
from attnloom.backends.gpu.schedule_kernels import COUNTER
from attnloom.backends.gpu.variant import VariantCode, capture_inputs, variant_code
from attnloom.call.problem import Problem, Spec
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, SCORE, TRUE
from attnloom.schedule.plan import plan

_REGISTER_FILE = 512  # for one thread of each warpgroup
_POOL_SHARE = 4  # places for a row of the schedule and a head that shares it: a quarter of q's bytes at dim 128
_LEAST_POOL_SHARE = 8
_AT_LAUNCH = _REGISTER_FILE // 3 // 8 * 8  # two warpgroups compute, and the single warps make a third
TAIL = 2  # items for each multiprocessor that go heaviest first; see `work.Queue`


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
        count = self.problem.batch * self.problem.heads
        tail = min(count, -(-TAIL * self.chip.multiprocessors // self.row_tiles))
        return work.Queue(counter, schedule, self.problem.heads, count, self.row_tiles, 1, tail)

    def grid(self, queue: work.Queue) -> tuple[int]:
        return (min(self.chip.multiprocessors, queue.all_heads * queue.tiles),)


def _descriptor(pointer: Pointer, spec: Spec, rows: int, width: int = 0) -> Descriptor:
    strides = (*(stride if size > 1 else 8 for size, stride in zip(spec.shape[:3], spec.strides, strict=False)), 1)
    block = 1, 1, rows, width or padded(spec.shape[3])
    return Descriptor(pointer, spec.shape, strides, block, gl.NVMMASharedLayout(128, 16, rank=4))


def output(program: Program, problem: Problem, spec: Spec) -> Pointer:
    return program.output(problem.layout.swap(spec.shape), spec.dtype)


def forward_launch(common: Pass) -> GpuLaunch:
    problem, tiles, program = common.problem, common.constants.tiles, Program(common.chip)
    assert isinstance(tiles, ForwardTiles)
    q, k, v = (
        _descriptor(program.input(problem.dtype), spec, rows)
        for spec, rows in ((problem.q, PART), (problem.k, tiles.keys), (problem.v, tiles.keys))
    )
    out, lse = output(program, problem, problem.out), output(program, problem, problem.lse)
    results = Results(
        out=_descriptor(out, problem.out, PART, min(padded(problem.v_dim), tiles.out_width)),
        lse=lse,
        lse_errors=output(program, problem, problem.lse),
        lse_strides=problem.lse.strides,
        sinks=program.input("float32", aligned=False),
        keep_scale=keep_scale(problem),
    )
    schedule, masking = common.begin(program)
    queue = common.queue(schedule.rows + COUNTER.value, schedule)
    constants = replace(common.constants, has_sinks=problem.has_sinks)
    program.call(
        forward, common.grid(queue), q, k, v, results, queue, masking, problem.group, constants, **common.options
    )
    return program.finish()


def keep_scale(problem: Problem) -> float:
    return 1 / (1 - problem.dropout) if problem.dropout < 1 else 0.0
