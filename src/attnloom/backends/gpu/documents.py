"""The schedule of an invariant call that is paged, packed or padded. Its rows are those of `requests`.

Each document's tiles of queries begin at its first query, and its tiles of keys at its first key. Within a document the
conditions that cut it out are known to hold, unless other keys lie among its own, so only the rest of the mask counts.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from attnloom.backends.gpu import document_kernels as kernels
from attnloom.backends.gpu import schedule_kernels
from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.emitter import Code, Module
from attnloom.backends.gpu.plan_code import unsummarised
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.requests import Ragged
from attnloom.backends.gpu.schedule import MAX_RUNS, Kinds, Schedule
from attnloom.call.problem import Problem
from attnloom.call.symbols import computed
from attnloom.expr.bounds import Bounds, extremes
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Axes, Node
from attnloom.schedule.cuts import Cuts, cuts_of

_RUNS_WITH_IDS = 4  # every token may be a document, and so a row
_PROGRAMS, _PROGRAMS_WITH_CUTS = 16, 4  # for each multiprocessor, at most


@functools.lru_cache(maxsize=256)
def cuts_code(cuts: Cuts) -> Code:
    module = Module()
    body = module.function("holds", "operands, b, q_idx, kv_idx", {BATCH: "b", Q_INDEX: "q_idx", KV_INDEX: "kv_idx"})
    body.line(f"return {body.value(cuts.holds)}")
    body = module.function("ids", "operands, b, q_idx", {BATCH: "b", Q_INDEX: "q_idx"})
    body.returns("q_idx * 0", *map(body.value, cuts.q_ids))
    return Code(module)


@functools.lru_cache(maxsize=256)
def _plan_code(mask: Node) -> Code:
    """What `classify_row` needs of a plan, on indices that count from a row's first query and its first key."""
    module, leaves = Module(), {BATCH: "b", HEAD: "h"}
    module.function("summarise_queries", "operands, b, h, first, last, tokens", {}).returns("first", "last")
    for name, index, origin in ("queries", Q_INDEX, "given[1]"), ("keys", KV_INDEX, "given[2]"):
        leaves |= {end: f"({name}[{place}] + {origin})" for place, end in enumerate(extremes(index))}
    body = module.function("bounds", "given, b, h, queries, keys", leaves)
    body.line("operands = given[0]")
    body.returns(*(body.value(unsummarised(end)) for end in reversed(Bounds(mask)[mask])))
    return Code(module)


class DocumentScheduler:
    """Requests with at most `few` queries get no row. With `only_singles`, none do but those with one query."""

    def __init__(self, problem: Problem, tile_q: int, tile_kv: int, few: int = 0, only_singles: bool = False) -> None:
        self._problem, self._tile, self._few, self._only_singles = problem, (tile_q, tile_kv), few, only_singles
        self.cuts = cuts_of(problem.variant.mask)
        self.mask = self.cuts.rest if self.cuts else problem.variant.mask
        has_ids, tokens = bool(self.cuts and self.cuts.q_ids), problem.q.shape[0] * problem.q.shape[2]
        self.is_ordered = not has_ids
        self._capacity = _RUNS_WITH_IDS if has_ids else computed(min, problem.kv_len // tile_kv // 2 + 3, MAX_RUNS)
        rows = tokens if has_ids else tokens // tile_q + problem.batch + 1
        head_copies = problem.heads if Axes.HEAD in self.mask.axes else 1
        self.shape = 1, head_copies, rows, schedule_kernels.RUNS.value + 4 * self._capacity

    def add_to(self, program: Program, captures: Sequence[Pointer], output: Pointer | None = None) -> Schedule:
        problem, (_, head_copies, rows, row_length) = self._problem, self.shape
        strides = Integer(0), Integer(rows * row_length * (head_copies > 1)), Integer(row_length)
        schedule = Schedule(
            output or program.scratch(head_copies * rows * row_length, "int32"), *strides, self._capacity
        )
        found = kernels.Found(program.scratch(1, "int32", zeroed=True), program.scratch(4 * rows, "int32"), rows)
        cuts, plan = cuts_code(self.cuts) if self.cuts else None, _plan_code(self.mask)
        requests, is_paged = Ragged(self._few, rows).requests(problem, captures), problem.paging is not None
        cut_operands, overlaps = cuts.operands(problem, captures) if cuts else 0, program.chip.overlaps_launches

        def call(kernel: Any, grid: tuple[int, ...], *args: Any, warps: int = 4) -> None:
            program.call(kernel, grid, *args, overlaps, num_warps=warps, num_stages=1, launch_pdl=overlaps)

        programs = (_PROGRAMS_WITH_CUTS if cuts else _PROGRAMS) * program.chip.multiprocessors
        blocks = computed(min, -(-problem.q_len // kernels.CUT_QUERIES.value), -(-programs // problem.batch))
        call(
            *(kernels.cut_queries, (problem.batch + is_paged, 1 if self.is_ordered else blocks)),
            *(cut_operands, requests, problem.q.shape[2], found),
            *(None if self.is_ordered else cuts, self._tile[0], is_paged, self._only_singles),
            warps=4 if self.is_ordered else 16,
        )
        call(
            *(kernels.classify_documents, (computed(min, rows, programs), head_copies)),
            *(plan.operands(problem, captures), cut_operands, schedule, requests, found),
            *(plan, cuts, *self._tile, Kinds(), self.is_ordered),
            warps=8 if cuts else 1,
        )
        return schedule
