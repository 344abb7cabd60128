"""How a problem is cut into tasks, and the arrays that both passes read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.hooks import Rows
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Pointer, Scratch, ceil_div
from attnloom.backends.cpu.products import Source, strided
from attnloom.backends.cpu.signature import BLOCK, Signature
from attnloom.backends.cpu.sweep import Sweep, Tile
from attnloom.backends.cpu.vector import I32, Value, minimum
from attnloom.expr.nodes import BATCH, HEAD, Q_INDEX, Node
from attnloom.problem import Problem

_WORK_PER_THREAD = 2**20  # multiply-adds: about 15 microseconds, several times the cost of waking a thread
_TASKS_PER_THREAD = 4  # panels differ in cost, and the threads should finish together


class Cut(NamedTuple):
    seats: int
    panel_rows: int
    panels: int  # for each batch entry and head

    @staticmethod
    def of(problem: Problem, max_blocks: int) -> Cut:
        blocks, heads = ceil_div(problem.q_len, BLOCK), problem.batch * problem.heads
        work = heads * blocks * BLOCK * problem.kv_len * (problem.dim + problem.v_dim)
        seats = max(1, min(problem.device.threads, work // _WORK_PER_THREAD, heads * blocks))
        wanted = ceil_div(_TASKS_PER_THREAD * seats, heads) if seats > 1 else 1
        panel_blocks = ceil_div(blocks, max(wanted, ceil_div(blocks, max_blocks)))
        return Cut(seats, panel_blocks * BLOCK, ceil_div(blocks, panel_blocks))


class Panel:
    """Consecutive queries of one head. The job has a `cut`, and the launch's first inputs are q, k and v."""

    def __init__(self, program: Program[Any], dtype: str, batch: Value, head: Value, rank: Value) -> None:
        """Panels are ranked from the last, which under a causal mask is the longest and should start first."""
        self._program, self.batch, self.head = program, batch, head
        panel_rows = program.integer(lambda job: job.cut.panel_rows)
        self._first = (program.integer(lambda job: job.cut.panels) - 1 - rank) * panel_rows
        size = minimum(program.integer(lambda job: job.problem.q_len) - self._first, panel_rows)
        self.rows = Rows(size, lambda row: {Q_INDEX: row + self._first.to(I32)})
        self._kv_head = head // program.integer(lambda job: job.problem.group)
        self.queries = self.source(program.tensor("q", 0, dtype, 3, lambda job: job.problem.q))
        self._k = program.tensor("k", 1, dtype, 3, lambda job: job.problem.k)
        self._v = program.tensor("v", 2, dtype, 3, lambda job: job.problem.v)

    def row_of(self, tensor: Tensor) -> Callable[[Value], Pointer]:
        """From a row of the panel to its address in an array of `[batch, head, query, ...]`."""
        first = tensor.at(self.batch, self.head, self._first)
        return lambda row: first.offset(row * tensor.strides[2])

    def source(self, tensor: Tensor) -> Source:
        return strided(tensor.at(self.batch, self.head, self._first), tensor.strides[2])

    def keys(self, tile: Tile) -> Source:
        return strided(self._k.at(self.batch, self._kv_head, tile.first), self._k.strides[2])

    def values(self, tile: Tile) -> Source:
        return strided(self._v.at(self.batch, self._kv_head, tile.first), self._v.strides[2])

    def sweep(
        self,
        signature: Signature,
        scratch: Scratch,
        max_blocks: int,
        first_capture: int,
        extra_roots: Sequence[Node] = (),
    ) -> Sweep:
        emitter = Emitter(Operands(self._program, first_capture), {}).given({BATCH: self.batch, HEAD: self.head})
        kv_len = self._program.integer(lambda job: job.problem.kv_len)
        return Sweep(signature, scratch, max_blocks, emitter, self.rows, kv_len, extra_roots)
