"""The forward launch. Inputs: q, k, v, sinks (any array if there are none), captures. Outputs: out, lse, lse_error."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.arrangement import Arrangement
from attnloom.backends.cpu.emitter import Operands
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import ceil_div
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.panels import Cut, Panel
from attnloom.backends.cpu.schedule import write_index_phase
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.softmax import BlockProducts, Softmax, write_lanes, write_rows
from attnloom.backends.cpu.vector import F32, Value, Variable, constant, loop, minimum, when
from attnloom.backends.protocol import Shapes, Varied
from attnloom.call.problem import Problem, Spec
from attnloom.expr.nodes import Node
from attnloom.schedule.selection import Selection

SINKS, FIRST_CAPTURE = 3, 4
_MOST_PANELS_IN_TASK = 32  # of one block each. Neighbours gather many of the same keys, so they share a thread


def max_blocks(signature: Signature) -> int:
    return signature.max_blocks(signature.dim + signature.v_dim)


class ForwardJob(NamedTuple):
    """Also of the other passes in which a panel keeps to itself: tangents and statistics."""

    problem: Problem
    cut: Cut
    selection: Selection | None
    panels_in_task: int
    varied: Varied | None = None

    @staticmethod
    def of(arrangement: Arrangement, max_blocks: Callable[[Signature], int] = max_blocks) -> ForwardJob:
        problem, signature, cut = *arrangement[:2], Cut.arranged(arrangement, max_blocks(arrangement.signature))
        job = ForwardJob(problem, cut, arrangement.selection, 1)
        most = max(1, min(_MOST_PANELS_IN_TASK, job.panels // (8 * cut.workers)))
        return job._replace(panels_in_task=most) if signature.has_one_block else job

    @property
    def workers(self) -> int:
        return self.cut.workers

    @property
    def panels(self) -> int:
        return self.problem.batch * (self.problem.heads // self.cut.heads) * self.cut.panels

    @property
    def outputs(self) -> Shapes:
        problem = self.problem
        return [(problem.layout.swap(spec.shape), spec.dtype) for spec in (problem.out, problem.lse, problem.lse)]


@contextmanager
def each_panel(
    program: Program[ForwardJob], signature: Signature, first_capture: int, blocks: int, roots: Sequence[Node] = ()
) -> Iterator[tuple[Panel, Value]]:
    """The phases that visit every panel. Each comes with its first head, counted through the batch."""
    write_index_phase(program, signature, first_capture)
    with (
        program.phase(lambda job: ceil_div(job.panels, job.panels_in_task)) as worker,
        amx.tiles_for(signature.unit),
        worker.tasks() as task,
    ):
        in_task, panels = program.integer(lambda job: job.panels_in_task), program.integer(lambda job: job.cut.panels)
        with loop(task * in_task, minimum((task + 1) * in_task, program.integer(lambda job: job.panels))) as number:
            head = number // panels * program.integer(lambda job: job.cut.heads)
            heads = program.integer(lambda job: job.problem.heads)
            place = head // heads, head % heads, number % panels
            yield Panel(Operands(program, first_capture), signature, worker.scratch, blocks, place, roots), head


def write_forward(signature: Signature) -> Program[ForwardJob]:
    position = FIRST_CAPTURE + signature.capture_count
    with writing(signature.module()) as module:
        program: Program[ForwardJob] = Program(module, position + 3)
        with each_panel(program, signature, FIRST_CAPTURE, max_blocks(signature)) as (panel, _):
            _write_panel(panel)
        program.finish({position: lambda job: job.problem.out})
    return program


def _write_panel(panel: Panel) -> None:
    sweep, program, signature = panel.sweep, panel.sweep.program, panel.sweep.signature
    products, position = BlockProducts(sweep, panel.queries), FIRST_CAPTURE + signature.capture_count
    softmax = Softmax(sweep, products)
    out = panel.row_of(
        program.tensor("out", position, signature.dtype, 3, lambda job: job.problem.out), signature.v_dim
    )
    with sweep.tiles() as tile, sweep.patches(tile, lambda: panel.load(tile, products.keys, products.values)) as patch:
        softmax.step(patch)
    lse = panel.row_of(program.tensor("lse", position + 1, "float32", 3, lambda job: job.problem.lse))
    lse_error = panel.row_of(program.tensor("lse_error", position + 2, "float32", 3, lambda job: job.problem.lse))
    with loop(0, sweep.block_count) as block:
        heads = sweep.rows.head(block * signature.block, signature.block) if signature.mixes_heads else panel.head
        totals = softmax.finish(block).totals(softmax.scales, sink_of(program, heads))
        write_rows(sweep, block, products.sums.of(block), totals.factor, signature.v_dim, out)
        write_lanes(sweep, block, (totals.lse, lse), (totals.lse_error, lse_error))


def sink_of(program: Program[Any], head: Value) -> Value:
    """The logit of each head, or -inf."""
    sinks = program.tensor("sinks", SINKS, "float32", 0, lambda job: Spec.contiguous((job.problem.heads,), "float32"))
    logit = Variable(constant(-math.inf, F32, head.lanes))
    with when(program.flag(lambda job: job.problem.has_sinks)):
        logit.value = sinks.pointer.gather(head)
    return logit.value
