"""The float32 totals of dk and dv, in a backward launch.

Where a unit has several tasks, each of them is a panel, and they add to each tile of the totals in turn. Gathered keys
follow no common order of tiles, so there each task is a run of panels with totals of its own, which are added up last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from attnloom.backends.cpu.launch import Program, Worker
from attnloom.backends.cpu.memory import LINE, Matrix, Pointer, ceil_div
from attnloom.backends.cpu.products import Products
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.softmax import Scales
from attnloom.backends.cpu.sweep import Tile
from attnloom.backends.cpu.vector import (
    F32,
    I8,
    I64,
    Index,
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

_SCATTER_AHEAD = 6  # keys


def tile_count(job: Any) -> int:
    return ceil_div(job.problem.kv_len, TILE)


def _parts(signature: Signature, job: Any) -> int:
    """How many totals a unit has."""
    return job.tasks_per_unit if signature.gathers else 1


def _flags(program: Program[Any], signature: Signature) -> Pointer:
    return program.shared("begun tiles", I8, lambda job: job.units * _parts(signature, job) * tile_count(job))


class KeyTotals:
    """Those of one unit. A key's row holds its dk and then its dv. A tile's memory is first touched when it is seen."""

    def __init__(self, program: Program[Any], signature: Signature, unit: Value, worker_id: Value, part: Index = 0):
        self._program, self._signature, self._unit = program, signature, unit
        self._products = products = Products(signature)
        self._width = width = products.width(signature.dim) + products.width(signature.v_dim)
        self._tiles, self._kv_len = program.integer(tile_count), program.integer(lambda job: job.problem.kv_len)
        self._parts, is_split = program.integer(lambda job: _parts(signature, job)), program.flag(_is_split)
        self._is_staged = is_split | signature.gathers  # whether a tile's sums are first made apart from the totals

        def size(job: Any) -> Any:
            """A tile of its own for each worker, and then the totals."""
            owners = job.units * _parts(signature, job) if _is_split(job) else job.workers
            return (job.workers + owners * tile_count(job)) * TILE * width

        self._rows = Matrix(program.shared("dk and dv", F32, size), width)
        number = unit * self._parts + (part if signature.gathers else 0)
        self._own_row = worker_id * TILE
        self._first_row = (
            program.integer(lambda job: job.workers) + where(is_split, number, worker_id) * self._tiles
        ) * TILE
        self._sums, self._is_begun = (
            self._rows.at(self._first_row),
            _flags(program, signature).offset(number * self._tiles),
        )

    @staticmethod
    def clear(program: Program[Any], signature: Signature) -> None:
        count = program.integer(lambda job: job.units * _parts(signature, job) * tile_count(job))
        _flags(program, signature).fill(0, count, 0)

    def sums(self, tile: Tile) -> tuple[Matrix, Matrix]:
        """Where a panel adds to dk and to dv."""
        rows = self._rows.at(where(self._is_staged, self._own_row, self._first_row + tile.first))
        return rows, rows.at(0, self._products.width(self._signature.dim))

    def open(self, tile: Tile) -> None:
        if self._signature.has_one_block:  # its step sets the sums
            return
        needs_zeros = Variable(self._is_staged)
        with when(~self._is_staged):
            needs_zeros.value = self._is_begun.load(tile.number).equals(0)
            self._is_begun.store(tile.number, 1)
        with when(needs_zeros.value):
            count = round_up(tile.size, self._products.granule) * self._width
            self.sums(tile)[0].pointer.fill(0, count, 0, self._products.lanes)

    def close(self, tile: Tile, wait: Callable[[], None]) -> None:
        with when(self._is_staged):
            wait()
            self._add_tile(tile.number, self.sums(tile)[0].pointer, tile.size)

    def _add_tile(self, number: Value, part: Pointer, keys: Value) -> None:
        sums, lanes = self._sums.at(number * TILE).pointer, self._products.lanes
        is_begun = self._is_begun.load(number).differs(0)
        with when(is_begun), loop(0, keys * self._width, lanes) as entry:
            sums.add(entry, part.load(entry, lanes))
        with when(~is_begun), loop(0, keys * self._width, lanes) as entry:
            sums.store(entry, part.load(entry, lanes))
        self._is_begun.store(number, 1)

    def scatter(self, tile: Tile, token: Callable[[Value], Value]) -> None:
        """Instead of `close`, for gathered keys."""
        part, width = self.sums(tile)[0], self._width
        with loop(0, tile.size) as key:
            row, later = (token(tile.first + minimum(key + ahead, tile.size - 1)) for ahead in (0, _SCATTER_AHEAD))
            with when(self._is_begun.load(row // TILE).equals(0)):
                self._sums.at(row & -TILE).pointer.fill(0, TILE * width, 0, self._products.lanes)
                self._is_begun.store(row // TILE, 1)

            def add(first: Index, count: int, _: int) -> None:
                for line in range(0, count, LINE // 4):
                    self._sums.at(later, first).pointer.prefetch(line, level=1)
                self._sums.at(row).pointer.add(first, part.load(key, first, count))

            self._products.each_chunk(width, add)

    def write(self, tile: Value, position: int) -> None:
        """Convert a finished tile into dk and dv, which are the arrays at that position and the next."""
        program, signature, products = self._program, self._signature, self._products
        stop = minimum((tile + 1) * TILE, self._kv_len)
        if signature.gathers:
            with loop(1, self._parts) as part, when(self._is_begun.load(part * self._tiles + tile).differs(0)):
                self._add_tile(tile, self._sums.at((part * self._tiles + tile) * TILE).pointer, stop - tile * TILE)
        scales, kv_heads = Scales.of(program, signature), program.integer(lambda job: job.problem.kv_heads)
        is_begun = self._is_begun.load(tile).differs(0)

        def convert(side: int, sums: Matrix, dim: int, factor: Value) -> None:
            out = program.tensor(
                ("dk", "dv")[side], position + side, signature.dtype, 3, lambda job: job.gradients[1 + side]
            )
            with loop(tile * TILE, stop) as key:
                row = out.at(self._unit // kv_heads, self._unit % kv_heads, key)
                with when(is_begun):
                    products.store(row, lambda at, lanes: sums.load(key, at, lanes) * factor, dim)
                with when(~is_begun):
                    products.store(row, lambda at, lanes: constant(0, F32, lanes), dim)

        convert(0, self._sums, signature.dim, scales.dot)
        convert(1, self._sums.at(0, products.width(signature.dim)), signature.v_dim, scales.kept)


def _is_split(job: Any) -> bool:
    return job.tasks_per_unit > 1  # type: ignore[no-any-return]


class Turns:
    """Each worker shows its task and the tile that it has reached, and a task waits for the earlier ones of its unit.

    Tasks are claimed in order, so the earliest one running never waits.
    """

    _CLAIMING, _IDLE = -1, 2**63 - 1

    def __init__(self, program: Program[Any], worker: Worker) -> None:
        self._worker, self._workers = worker, program.integer(lambda job: job.workers)
        self._board, self._tasks_per_unit = self._board_of(program), program.integer(lambda job: job.tasks_per_unit)

    @staticmethod
    def _board_of(program: Program[Any]) -> Matrix:
        return Matrix(program.shared("turns", I64, lambda job: job.workers * LINE // 8), LINE // 8)

    @staticmethod
    def clear(program: Program[Any]) -> None:
        with loop(0, program.integer(lambda job: job.workers)) as worker_id:
            Turns._board_of(program).store(worker_id, 0, Turns._IDLE)

    def _show(self, word: Value | int) -> None:
        self._board.at(self._worker.id).pointer.atomic("xchg", 0, word)

    def claim(self) -> Value:
        self._show(self._CLAIMING)  # until it shows its task, it may hold an earlier one than anybody
        task = self._worker.claim()
        self._show(where(task < self._worker.task_count, task << 32, self._IDLE))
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
