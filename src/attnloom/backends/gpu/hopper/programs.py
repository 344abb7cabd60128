"""What the programs of the two passes have in common."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.documents import DocumentScheduler
from attnloom.backends.gpu.hopper import work
from attnloom.backends.gpu.hopper.backward_tiles import BackwardTiles
from attnloom.backends.gpu.hopper.bias import add_copy
from attnloom.backends.gpu.hopper.bit_planes import PlaneCode, plane_code
from attnloom.backends.gpu.hopper.forward_tiles import ForwardTiles
from attnloom.backends.gpu.hopper.masking import pair_reads, pool_share, reads_ahead, word_of
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.hopper.uniform import uniform_tiles
from attnloom.backends.gpu.hopper.visibility import Masking, Pool, fill_pool
from attnloom.backends.gpu.pair_arrays import pair_array
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.requests import Ragged
from attnloom.backends.gpu.schedule import Schedule, Scheduler, add_order
from attnloom.backends.gpu.variant import VariantCode, capture_inputs, variant_code
from attnloom.call.problem import Problem
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import SCORE, TRUE, Node
from attnloom.schedule.plan import plan

TAIL = 2  # items for each multiprocessor that go heaviest first; see `work.Queue`
_FILLERS = 12  # programs of `fill_pool` for each multiprocessor


@dataclass(frozen=True)
class Constants:
    """The one compile-time argument of an attention kernel."""

    variant: VariantCode
    uniform_test: VariantCode | None  # its mask says whether a tile is uniform
    tiles: ForwardTiles | BackwardTiles
    is_pooled: bool  # otherwise the variant's mask gives a word; see `visibility`
    reads_ahead: bool
    plane_code: PlaneCode | None
    keys_are_rows: bool
    parts: int
    columns: int
    ordering: int
    has_sinks: bool = False
    is_deterministic: bool = False
    measures: bool = False  # see `gradients`

    @property
    def adders(self) -> int:
        return 2 if self.is_deterministic else 1

    @property
    def cache_key(self) -> str:
        return "".join(x.cache_key for x in (self.variant, self.uniform_test, self.plane_code) if x) + repr(self)


class Pass:
    """What the two passes have in common: the schedule, the mask's words and the queue of work."""

    def __init__(
        self,
        problem: Problem,
        chip: Chip,
        tiles: ForwardTiles | BackwardTiles,
        slots: tuple[int, ...] = (),
        ragged: Ragged | DocumentScheduler | None = None,
        bias: Node | None = None,
    ) -> None:
        by_keys = isinstance(tiles, BackwardTiles)
        self.problem, self.chip, self.by_keys = problem, chip, by_keys
        self.lengths = (problem.kv_len, problem.q_len) if by_keys else (problem.q_len, problem.kv_len)
        rows, columns = (tiles.keys, tiles.queries) if by_keys else (tiles.queries, tiles.keys)
        self.row_tiles, self.column_tiles = -(-self.lengths[0] // rows), -(-self.lengths[1] // columns)

        pairs = pair_array(problem, tiles.queries, tiles.keys)
        word = word_of(problem, by_keys, columns, pairs)
        self._pairs = pairs if word is not None and pairs and pairs.is_fine(by_keys) else None
        lowered = problem.variant if word is None else replace(problem.variant, mask=word)
        self.variant = variant_code(replace(problem, variant=lowered), chip, slots, given=bias)
        uniform = uniform_tiles(problem.variant.score, tiles.queries, tiles.keys) if bias is None else None
        uniform_test = (
            None if uniform is None else variant_code(replace(problem, variant=Lowered(uniform, SCORE, TRUE)), chip)
        )
        recipe = plan(problem.variant.mask, len(problem.captures))
        self.copies = recipe.copies(problem.batch, problem.heads)
        # Under plain intervals of the indices, the work mostly rises or falls along them, and needs no sort.
        ordering = (
            work.SORTED
            if ragged or word is None or recipe.q_summaries or recipe.kv_summaries or recipe.scans
            else work.HEAVIER_END
        )
        if by_keys and problem.deterministic:
            ordering = work.ASCENDING
        self.scheduler: Scheduler | DocumentScheduler
        if isinstance(ragged, DocumentScheduler):
            self.scheduler, ordering = ragged, work.SORTED if ragged.is_ordered else work.HEAVIER_END
        else:
            is_sorted = ordering is work.SORTED
            self.scheduler = Scheduler(problem, chip, tiles.queries, tiles.keys, by_keys, is_sorted, ragged)
        self._bias, self._has_pool = bias, word is None and not ragged

        self.constants = Constants(
            self.variant,
            uniform_test,
            tiles,
            word is None,
            reads_ahead(word),
            plane_code(problem, by_keys, columns) if self._has_pool else None,
            by_keys,
            rows // PART,
            columns,
            ordering.value,
        )

    def begin(self, program: Program, captures: Sequence[Pointer] | None = None) -> tuple[Schedule, Masking]:
        """Declare the captures as the next inputs unless they are given, and build the schedule."""
        captures = capture_inputs(program, self.problem) if captures is None else captures
        code, columns = self.constants.plane_code, self.constants.columns
        tile = self.constants.parts * PART, columns
        copied = 0 if self._bias is None else add_copy(program, self.problem, captures, self._bias, tile, self.by_keys)
        stored = [self._pairs.words(program, self.by_keys)] if self._pairs else []
        form, (batch, heads) = self.constants, self.copies
        counts = self.row_tiles, self.column_tiles
        share = pool_share(self.problem, self.copies, tile, counts, bool(code)) if self._has_pool else 0
        places = self.row_tiles * share
        uniform_operands = form.uniform_test.operands(self.problem, captures) if form.uniform_test else 0
        operands = self.variant.operands(self.problem, captures, *stored)
        schedule = self.scheduler.add_to(program, captures, *(table.pointer for table in stored))
        is_new = not schedule.is_kept
        planes = code.add_to(program, self.problem, captures, self.lengths[1], columns, is_new) if code else 0
        words = program.scratch(batch * heads * places * form.parts * PART * 4, "int32") if places else schedule.rows
        pool = Pool(words, share, places * heads * (batch > 1), places * (heads > 1), planes)
        masking = Masking(operands, uniform_operands, pool, *self.lengths, copied)
        if places:
            count = batch * heads * self.row_tiles * form.parts
            grid = count, max(1, min(share, _FILLERS * self.chip.multiprocessors // count))
            reads_pairs = bool(pair_reads(self.problem.variant.mask))
            program.call(fill_pool, grid, masking, schedule, heads, form, reads_pairs, launch_pdl=True)
        if form.ordering == work.SORTED.value and is_new:
            add_order(program, schedule, self.scheduler.shape, is_beside=bool(places))
        return schedule, masking


def keep_scale(problem: Problem) -> float:
    return 1 / (1 - problem.dropout) if problem.dropout < 1 else 0.0
