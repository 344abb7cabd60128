"""The backward launch.

A panel owns its rows of dq. Its share of dk and dv joins float32 totals for its unit, which is a batch entry's KV head.
With enough units, a task is a whole unit. Otherwise a task is a panel, and the panels of a unit add to each tile in
turn. Either way the order of the sums is fixed, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.emitter import Operands
from attnloom.backends.cpu.gradients import GradientStep, Saved
from attnloom.backends.cpu.launch import Program, Tensor, Worker
from attnloom.backends.cpu.memory import LINE, Matrix, Pointer, ceil_div
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.panels import Cut, Panel
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.scatter import CaptureGradient, is_copied
from attnloom.backends.cpu.schedule import write_index_phase
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.softmax import Scales, write_rows
from attnloom.backends.cpu.sweep import Tile
from attnloom.backends.cpu.vector import (
    F32,
    I8,
    I64,
    Value,
    Variable,
    call_text,
    constant,
    loop,
    minimum,
    round_up,
    when,
    where,
    while_,
)
from attnloom.backends.protocol import Given, Shapes
from attnloom.call.problem import Problem, Spec
from attnloom.expr.derivative import read_slopes, score_slope

_OUT, _LSE, _LSE_ERROR, _OUT_COTANGENT, _LSE_COTANGENT, _FIRST_CAPTURE = range(3, 9)


def _max_blocks(signature: Signature) -> int:
    return signature.max_blocks((3 * signature.dim + 2 * signature.v_dim) * 2 // 3)


class BackwardJob(NamedTuple):
    problem: Problem
    given: Given
    cut: Cut
    workers: int
    splits_units: bool
    copies_by_unit: bool  # whether a capture's gradient has a copy for each unit, rather than for each worker

    @staticmethod
    def of(problem: Problem, signature: Signature, given: Given) -> BackwardJob:
        cut, units = Cut.of(problem, signature, _max_blocks(signature)), problem.batch * problem.kv_heads
        if problem.deterministic and given.slots:  # which thread runs a task must not matter
            by_unit = all(is_copied(problem, slot, units) for slot in given.slots)
            return BackwardJob(problem, given, cut, min(cut.workers, units) if by_unit else 1, False, by_unit)
        is_even = units % cut.workers == 0 and problem.batch == 1
        return BackwardJob(
            problem, given, cut, cut.workers, cut.workers > 1 and not is_even and units < 6 * cut.workers, False
        )

    @property
    def units(self) -> int:
        return self.problem.batch * self.problem.kv_heads

    @property
    def tasks_per_unit(self) -> int:
        return self.problem.group * self.cut.panels if self.splits_units else 1

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.kv_len, TILE)

    @property
    def copies(self) -> int:
        return self.units if self.copies_by_unit else self.workers

    def gradient(self, spec: Spec) -> Spec:
        return self.problem.result(spec.shape, spec.dtype)

    @property
    def outputs(self) -> Shapes:
        problem = self.problem
        own = [(problem.layout.swap(spec.shape), spec.dtype) for spec in (problem.q, problem.k, problem.v)]
        return own + [(problem.captures[slot].shape, "float32") for slot in self.given.slots]


class _KeyTotals:
    """The sums for dk and dv of one unit. A tile's memory is first touched when a panel sees it."""

    def __init__(self, program: Program[BackwardJob], signature: Signature, unit: Value, worker_id: Value) -> None:
        self._program, self._signature, self._unit = program, signature, unit
        self._products = products = Products(signature)
        self._width = width = products.width(signature.dim) + products.width(signature.v_dim)
        self.tiles = program.integer(lambda job: job.tiles)
        self._kv_len, self._is_shared = (
            program.integer(lambda job: job.problem.kv_len),
            program.flag(lambda job: job.splits_units),
        )

        def size(job: BackwardJob) -> int:
            """A tile of its own for each worker, and then the totals."""
            return (job.workers + (job.units if job.splits_units else job.workers) * job.tiles) * TILE * width

        # A key's row holds its dk and then its dv.
        self._rows = Matrix(program.shared("dk and dv", F32, size), width)
        owner = where(self._is_shared, unit, worker_id)
        self._own_row, self._first_row = (
            worker_id * TILE,
            (program.integer(lambda job: job.workers) + owner * self.tiles) * TILE,
        )
        self._sums = self._rows.at(self._first_row)
        self._is_begun = self.flags(program).offset(unit * self.tiles)

    @staticmethod
    def flags(program: Program[BackwardJob]) -> Pointer:
        return program.shared("begun tiles", I8, lambda job: job.units * job.tiles)

    def sums(self, tile: Tile) -> tuple[Matrix, Matrix]:
        """Where a panel adds to dk and to dv: in the totals, unless other threads share them."""
        rows = self._rows.at(where(self._is_shared, self._own_row, self._first_row + tile.first))
        return rows, rows.at(0, self._products.width(self._signature.dim))

    def open(self, tile: Tile) -> None:
        needs_zeros = Variable(self._is_shared)
        with when(~self._is_shared):
            needs_zeros.value = self._is_begun.load(tile.number).equals(0)
            self._is_begun.store(tile.number, 1)
        with when(needs_zeros.value):
            count = round_up(tile.size, self._products.granule) * self._width
            self.sums(tile)[0].pointer.fill(0, count, 0, self._products.lanes)

    def close(self, tile: Tile, wait: Callable[[], None]) -> None:
        with when(self._is_shared):
            wait()
            sums, part, lanes = self._sums.at(tile.first).pointer, self.sums(tile)[0].pointer, self._products.lanes
            is_begun = self._is_begun.load(tile.number).differs(0)
            with when(is_begun), loop(0, tile.size * self._width, lanes) as entry:
                sums.add(entry, part.load(entry, lanes))
            with when(~is_begun), loop(0, tile.size * self._width, lanes) as entry:
                sums.store(entry, part.load(entry, lanes))
            self._is_begun.store(tile.number, 1)

    def write(self, tile: Value) -> None:
        """Convert a finished tile into the outputs."""
        program, signature, products = self._program, self._signature, self._products
        scales, position = Scales.of(program, signature), _FIRST_CAPTURE + signature.capture_count
        dk = program.tensor("dk", position + 1, signature.dtype, 3, lambda job: job.gradient(job.problem.k))
        dv = program.tensor("dv", position + 2, signature.dtype, 3, lambda job: job.gradient(job.problem.v))
        kv_heads, is_begun = program.integer(lambda job: job.problem.kv_heads), self._is_begun.load(tile).differs(0)
        batch, kv_head = self._unit // kv_heads, self._unit % kv_heads

        def convert(out: Tensor, sums: Matrix, dim: int, factor: Value) -> None:
            with loop(tile * TILE, minimum((tile + 1) * TILE, self._kv_len)) as key:
                row = out.at(batch, kv_head, key)
                with when(is_begun):
                    products.store(row, lambda at, lanes: sums.load(key, at, lanes) * factor, dim)
                with when(~is_begun):
                    products.store(row, lambda at, lanes: constant(0, F32, lanes), dim)

        convert(dk, self._sums, signature.dim, scales.dot)
        convert(dv, self._sums.at(0, products.width(signature.dim)), signature.v_dim, scales.kept)


class _Turns:
    """Each worker shows its task and the tile that it has reached, and a task waits for the earlier ones of its unit.

    Tasks are claimed in order, so the earliest one running never waits.
    """

    _CLAIMING, IDLE = -1, 2**63 - 1

    def __init__(self, program: Program[BackwardJob], worker: Worker) -> None:
        self._worker, self._workers = worker, program.integer(lambda job: job.workers)
        self._board, self._tasks_per_unit = self.board(program), program.integer(lambda job: job.tasks_per_unit)

    @staticmethod
    def board(program: Program[BackwardJob]) -> Matrix:
        return Matrix(program.shared("turns", I64, lambda job: job.workers * LINE // 8), LINE // 8)

    def _show(self, word: Value | int) -> None:
        self._board.at(self._worker.id).pointer.atomic("xchg", 0, word)

    def claim(self) -> Value:
        self._show(self._CLAIMING)  # until it shows its task, it may hold an earlier one than anybody
        task = self._worker.claim()
        self._show(where(task < self._worker.task_count, task << 32, self.IDLE))
        return task

    def reach(self, task: Value, tile: Value) -> None:
        self._show(task << 32 | tile)

    def wait(self, task: Value, tile: Value) -> None:
        first_task = task - task % self._tasks_per_unit
        with when(task > first_task), loop(0, self._workers) as worker_id:

            def is_behind() -> Value:
                word = self._board.at(worker_id).pointer.atomic_load(0)
                is_earlier = (word >> 32 >= first_task) & (word >> 32 < task)
                return word.equals(self._CLAIMING) | is_earlier & (word & 0xFFFFFFFF <= tile)

            with while_(is_behind):
                call_text("attnloom_yield", "void")


def write_backward(signature: Signature, slots: tuple[int, ...]) -> Program[BackwardJob]:
    with writing(signature.module()) as module:
        first_output = _FIRST_CAPTURE + signature.capture_count
        program: Program[BackwardJob] = Program(module, first_output + 3 + len(slots))
        write_index_phase(program, signature, _FIRST_CAPTURE)

        with program.phase(lambda job: job.workers if slots else 1) as worker, worker.tasks() as part:
            with when(part.equals(0)):
                _KeyTotals.flags(program).fill(0, program.integer(lambda job: job.units * job.tiles), 0)
                with loop(0, program.integer(lambda job: job.workers)) as worker_id:
                    _Turns.board(program).store(worker_id, 0, _Turns.IDLE)
            for gradient in _capture_gradients(program, signature, slots).values():
                gradient.clear(part, worker.task_count)

        with program.phase(lambda job: job.units * job.tasks_per_unit) as worker, amx.tiles_for(signature.unit):
            turns = _Turns(program, worker)
            with worker.tasks(turns.claim) as task:
                _write_task(program, signature, slots, worker, turns, task)

        with program.phase(lambda job: job.units * job.tiles * job.splits_units) as worker, worker.tasks() as task:
            tiles = program.integer(lambda job: job.tiles)
            _KeyTotals(program, signature, task // tiles, worker.id).write(task % tiles)

        if slots:
            with program.phase(lambda job: job.workers) as worker, worker.tasks() as part:
                for gradient in _capture_gradients(program, signature, slots).values():
                    gradient.gather(part, worker.task_count)
        program.finish(
            {
                first_output: lambda job: job.problem.q,
                first_output + 1: lambda job: job.problem.k,
                first_output + 2: lambda job: job.problem.v,
            }
        )
    return program


def _capture_gradients(
    program: Program[BackwardJob], signature: Signature, slots: tuple[int, ...]
) -> dict[int, CaptureGradient]:
    ranks = {read.load.attr.slot: len(read.load.args) for read in read_slopes(signature.variant.score, slots)}
    first = _FIRST_CAPTURE + signature.capture_count + 3
    return {
        slot: CaptureGradient(program, slot, first + number, ranks.get(slot, 0)) for number, slot in enumerate(slots)
    }


def _write_task(
    program: Program[BackwardJob],
    signature: Signature,
    slots: tuple[int, ...],
    worker: Worker,
    turns: _Turns,
    task: Value,
) -> None:
    tasks_per_unit, group = (
        program.integer(lambda job: job.tasks_per_unit),
        program.integer(lambda job: job.problem.group),
    )
    panels_per_task = program.integer(lambda job: job.problem.group * job.cut.panels // job.tasks_per_unit)
    kv_heads = program.integer(lambda job: job.problem.kv_heads)
    unit, first_panel = task // tasks_per_unit, task % tasks_per_unit * panels_per_task
    batch, kv_head = unit // kv_heads, unit % kv_heads
    totals, captures = _KeyTotals(program, signature, unit, worker.id), _capture_gradients(program, signature, slots)
    copy = where(program.flag(lambda job: job.copies_by_unit), unit, worker.id)
    reads = read_slopes(signature.variant.score, slots)
    roots = [score_slope(signature.variant.score), *(node for read in reads for node in (read.slope, *read.load.args))]

    with loop(first_panel, first_panel + panels_per_task) as number:
        place = batch, kv_head * group + number % group, number // group
        panel = Panel(
            Operands(program, _FIRST_CAPTURE), signature, worker.scratch, _max_blocks(signature), place, roots
        )
        sweep, position = panel.sweep, _FIRST_CAPTURE + signature.capture_count
        step = GradientStep(sweep, _saved(program, signature, panel), reads)
        dq = panel.row_of(program.tensor("dq", position, signature.dtype, 3, lambda job: job.gradient(job.problem.q)))
        with sweep.tiles() as tile:
            turns.reach(task, tile.number)

            def load() -> None:
                panel.load(tile, step.keys, step.values)
                totals.open(tile)

            with sweep.patches(tile, load) as patch:
                step.step(patch, *totals.sums(tile))
                for read, shares in step.shares.items():
                    captures[read.load.attr.slot].add(sweep, patch, read, shares, step.scores, copy)
            with when(sweep.was_seen):
                totals.close(tile, lambda: turns.wait(task, tile.number))
        with loop(0, sweep.block_count) as block:
            write_rows(sweep, block, step.dq.of(block), step.scales.dot, signature.dim, dq)
    with when(program.flag(lambda job: not job.splits_units)), loop(0, totals.tiles) as number:
        totals.write(number)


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
