"""The backward launch.

A panel owns its rows of dq. Its share of dk and dv joins float32 totals for its unit: a KV head of one batch entry, or
of all those that share it. With enough units, a task is a whole unit; `totals` says what happens otherwise. Either way
the order of the sums is fixed, so every run gives the same bits.
"""

from __future__ import annotations

from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.arrangement import Arrangement
from attnloom.backends.cpu.emitter import Operands
from attnloom.backends.cpu.gradients import GradientStep, Saved
from attnloom.backends.cpu.launch import Program, Tensor, Worker
from attnloom.backends.cpu.memory import ceil_div
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.panels import Cut, Panel
from attnloom.backends.cpu.scatter import CaptureGradient, is_copied
from attnloom.backends.cpu.schedule import write_index_phase
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.softmax import write_rows
from attnloom.backends.cpu.totals import KeyTotals, Turns, tile_count
from attnloom.backends.cpu.vector import Value, Variable, loop, when, where
from attnloom.backends.protocol import Given, Shapes
from attnloom.call.problem import Problem, Spec
from attnloom.expr.derivative import looped_slopes, score_slope
from attnloom.schedule.selection import Selection

_OUT, _LSE, _LSE_ERROR, _OUT_COTANGENT, _LSE_COTANGENT, _FIRST_CAPTURE = range(3, 9)


def _max_blocks(signature: Signature) -> int:
    return signature.max_blocks((3 * signature.dim + 2 * signature.v_dim) * 2 // 3)


class BackwardJob(NamedTuple):
    problem: Problem
    given: Given
    cut: Cut
    selection: Selection | None
    workers: int
    tasks_per_unit: int = 1
    copies_by_unit: bool = False  # whether a capture's gradient has a copy for each unit, rather than for each worker

    @staticmethod
    def of(arrangement: Arrangement, given: Given) -> BackwardJob:
        problem, signature = arrangement[:2]
        cut = Cut.arranged(arrangement, _max_blocks(signature))
        job = BackwardJob(problem, given, cut, arrangement.selection, cut.workers)
        units, workers = job.units, cut.workers
        if problem.deterministic and given.slots:  # which thread runs a task must not matter
            by_unit = all(is_copied(problem, slot, units) for slot in given.slots)
            return job._replace(workers=min(workers, units) if by_unit else 1, copies_by_unit=by_unit)
        if workers == 1 or units >= 6 * workers or (units % workers == 0 and units == problem.kv_heads):
            return job
        parts = ceil_div(workers if workers % units == 0 else 2 * workers, units)
        return job._replace(tasks_per_unit=min(parts, job.panels) if signature.gathers else job.panels)

    @property
    def entries(self) -> int:
        """Of the batch, in a unit."""
        return self.problem.batch if self.problem.shares_kv else 1

    @property
    def units(self) -> int:
        return self.problem.kv_heads * (1 if self.problem.shares_kv else self.problem.batch)

    @property
    def panels(self) -> int:
        """Of a unit."""
        return self.entries * (self.problem.group // self.cut.heads) * self.cut.panels

    @property
    def copies(self) -> int:
        return self.units if self.copies_by_unit else self.workers

    @property
    def gradients(self) -> tuple[Spec, ...]:
        problem = self.problem
        shared = ((1, *spec.shape[1:]) if problem.shares_kv else spec.shape for spec in (problem.k, problem.v))
        return tuple(problem.result(shape, problem.dtype) for shape in (problem.q.shape, *shared))

    @property
    def outputs(self) -> Shapes:
        problem = self.problem
        own = [(problem.layout.swap(spec.shape), spec.dtype) for spec in self.gradients]
        return own + [(problem.captures[slot].shape, "float32") for slot in self.given.slots]


def write_backward(signature: Signature, slots: tuple[int, ...]) -> Program[BackwardJob]:
    with writing(signature.module()) as module:
        first_output = _FIRST_CAPTURE + signature.capture_count
        program: Program[BackwardJob] = Program(module, first_output + 3 + len(slots))
        write_index_phase(program, signature, _FIRST_CAPTURE)

        with program.phase(lambda job: job.workers if slots else 1) as worker, worker.tasks() as part:
            with when(part.equals(0)):
                KeyTotals.clear(program, signature)
                Turns.clear(program)
            for gradient in _capture_gradients(program, signature, slots).values():
                gradient.clear(part, worker.task_count)

        with program.phase(lambda job: job.units * job.tasks_per_unit) as worker, amx.tiles_for(signature.unit):
            turns = Turns(program, worker)
            with worker.tasks(turns.claim) as task:
                _write_task(program, signature, slots, worker, turns, task)

        with (
            program.phase(lambda job: job.units * tile_count(job) if job.tasks_per_unit > 1 else 0) as worker,
            worker.tasks() as task,
        ):
            tiles = program.integer(tile_count)
            KeyTotals(program, signature, task // tiles, worker.id).write(task % tiles, first_output + 1)

        if slots:
            with program.phase(lambda job: job.workers) as worker, worker.tasks() as part:
                for gradient in _capture_gradients(program, signature, slots).values():
                    gradient.gather(part, worker.task_count)
        program.finish({first_output + n: lambda job, n=n: job.gradients[n] for n in range(3)})
    return program


def _capture_gradients(
    program: Program[BackwardJob], signature: Signature, slots: tuple[int, ...]
) -> dict[int, CaptureGradient]:
    ranks = {read.load.attr.slot: len(read.load.args) for read in looped_slopes(signature.variant.score, slots)}
    first = _FIRST_CAPTURE + signature.capture_count + 3
    return {
        slot: CaptureGradient(program, slot, first + number, ranks.get(slot, 0)) for number, slot in enumerate(slots)
    }


def _write_task(
    program: Program[BackwardJob],
    signature: Signature,
    slots: tuple[int, ...],
    worker: Worker,
    turns: Turns,
    task: Value,
) -> None:
    integer, position = program.integer, _FIRST_CAPTURE + signature.capture_count
    tasks_per_unit, panels = integer(lambda job: job.tasks_per_unit), integer(lambda job: job.panels)
    kv_heads, group = integer(lambda job: job.problem.kv_heads), integer(lambda job: job.problem.group)
    entries, heads = integer(lambda job: job.entries), integer(lambda job: job.cut.heads)
    unit, part = task // tasks_per_unit, task % tasks_per_unit
    totals, captures = (
        KeyTotals(program, signature, unit, worker.id, part),
        _capture_gradients(program, signature, slots),
    )
    copy = where(program.flag(lambda job: job.copies_by_unit), unit, worker.id)
    reads = looped_slopes(signature.variant.score, slots)
    roots = [score_slope(signature.variant.score), *(node for read in reads for node in (read.slope, *read.load.args))]

    with (
        loop(panels * part // tasks_per_unit, panels * (part + 1) // tasks_per_unit) as number,
        when(program.goes_on()),
    ):
        head, rest = number * heads % group, number * heads // group
        place = unit // kv_heads + rest % entries, unit % kv_heads * group + head, rest // entries
        panel = Panel(
            Operands(program, _FIRST_CAPTURE), signature, worker.scratch, _max_blocks(signature), place, roots
        )
        sweep = panel.sweep
        step = GradientStep(sweep, _saved(program, signature, panel), reads)
        dq = panel.row_of(program.tensor("dq", position, signature.dtype, 3, lambda job: job.gradients[0]))
        with sweep.tiles() as tile:
            if not signature.gathers:
                turns.reach(task, tile.number)

            def load() -> None:
                panel.load(tile, step.keys, step.values)
                totals.open(tile)

            with sweep.patches(tile, load) as patch:
                step.step(patch, *totals.sums(tile))
                for read, shares in step.shares.items():
                    captures[read.load.attr.slot].add(sweep, patch, read, shares, step.scores, copy)
            with when(sweep.was_seen):
                if signature.gathers:
                    totals.scatter(tile, sweep.token)
                else:
                    totals.close(tile, lambda: turns.wait(task, tile.number))
        with loop(0, sweep.block_count) as block:
            write_rows(sweep, block, step.dq.of(block), step.scales.dot, signature.dim, dq)
    with when(tasks_per_unit.equals(1) & program.goes_on()), loop(0, integer(tile_count)) as number:
        totals.write(number, position + 1)


def _saved(program: Program[BackwardJob], signature: Signature, panel: Panel) -> Saved:
    dtype, v_dim = signature.dtype, signature.v_dim

    def per_row(label: str, position: int) -> Tensor:
        return program.tensor(label, position, "float32", 3, lambda job: job.problem.lse)

    def optional(tensor: Tensor, is_given: Value, row: Value) -> Value:
        value = Variable(0.0)
        with when(is_given):
            value.value = panel.row_of(tensor)(row).load()
        return value.value

    lse = panel.row_of(per_row("lse", _LSE))
    lse_error = panel.row_of(per_row("lse_error", _LSE_ERROR))
    lse_cotangent = (
        per_row("the cotangent of lse", _LSE_COTANGENT),
        program.flag(lambda job: job.given.has_dlse),
    )
    return Saved(
        panel.queries,
        panel.source(program.tensor("out", _OUT, dtype, 3, lambda job: job.problem.out), v_dim),
        panel.source(program.tensor("the cotangent", _OUT_COTANGENT, dtype, 3, lambda job: job.given.dout), v_dim),
        lambda row: (lse(row).load(), lse_error(row).load(), optional(*lse_cotangent, row)),
    )
