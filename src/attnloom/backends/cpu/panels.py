"""How a problem is cut into tasks, and the arrays that both passes read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.hooks import Rows
from attnloom.backends.cpu.launch import Tensor
from attnloom.backends.cpu.lookahead import Stream
from attnloom.backends.cpu.memory import Pointer, Scratch, ceil_div
from attnloom.backends.cpu.products import Source, strided
from attnloom.backends.cpu.signature import BLOCK, TILE, Signature
from attnloom.backends.cpu.sweep import Sweep, Tile, TileBuffer
from attnloom.backends.cpu.vector import I32, Value, Variable, maximum, minimum, when, where
from attnloom.call.problem import Problem
from attnloom.expr.nodes import BATCH, HEAD, Q_INDEX, Node

_WORK_PER_THREAD = 2**20  # multiply-adds: about 15 microseconds, several times the cost of waking a thread


class Cut(NamedTuple):
    workers: int
    panel_rows: int
    panels: int  # for each batch entry and head

    @staticmethod
    def of(problem: Problem, signature: Signature, max_blocks: int) -> Cut:
        blocks, heads = ceil_div(problem.q_len, BLOCK), problem.batch * problem.heads
        work = heads * blocks * BLOCK * problem.kv_len * (problem.dim + problem.v_dim)
        workers = max(1, min(problem.device.threads, work // _WORK_PER_THREAD, heads * blocks))
        wanted = ceil_div(signature.tasks_per_thread * workers, heads) if workers > 1 else 1
        panel_blocks = ceil_div(blocks, max(wanted, ceil_div(blocks, max_blocks)))
        return Cut(workers, panel_blocks * BLOCK, ceil_div(blocks, panel_blocks))


class Tiled(NamedTuple):
    """An array of `[batch, kv_head, key, ...]` that is loaded a tile at a time, and fetched a tile ahead."""

    tensor: Tensor
    stream: Stream


class Panel:
    """Consecutive queries of one head. The job has a `cut`, and the launch's first inputs are q, k and v."""

    def __init__(
        self,
        operands: Operands,
        signature: Signature,
        scratch: Scratch,
        max_blocks: int,
        place: tuple[Value, Value, Value],
        extra_roots: Sequence[Node] = (),
    ) -> None:
        """`place` is the batch entry, the head and a rank. Rank 0 is the last panel, the longest if causal."""
        program, (self._batch, self.head, rank) = operands.program, place
        self._panel_rows = program.integer(lambda job: job.cut.panel_rows)
        self._first = (program.integer(lambda job: job.cut.panels) - 1 - rank) * self._panel_rows
        size = minimum(program.integer(lambda job: job.problem.q_len) - self._first, self._panel_rows)
        rows = Rows(size, lambda row: {Q_INDEX: row + self._first.to(I32)})
        emitter = Emitter(operands, {}).given({BATCH: self._batch, HEAD: self.head})
        self._kv_len = program.integer(lambda job: job.problem.kv_len)
        group = program.integer(lambda job: job.problem.group)
        self._kv_head, self._next_kv_head = self.head // group, (self.head + 1) // group
        self.sweep = Sweep(signature, scratch, max_blocks, emitter, rows, self._kv_len, extra_roots)
        q = program.tensor("q", 0, signature.dtype, 3, lambda job: job.problem.q)
        self.keys = self.tiles_of(program.tensor("k", 1, signature.dtype, 3, lambda job: job.problem.k), signature.dim)
        v = program.tensor("v", 2, signature.dtype, 3, lambda job: job.problem.v)
        self.values = self.tiles_of(v, signature.v_dim)
        self.queries = self.source(q, signature.dim)
        self._first_key = Variable(self._kv_len)

    def row_of(self, tensor: Tensor, streamed_dim: int = 0, first_streamed: int = 0) -> Callable[[Value], Pointer]:
        """From a row to its address in an array of `[batch, head, query, ...]`, which with a dim is fetched ahead."""
        first, stride = tensor.at(self._batch, self.head, self._first), tensor.strides[2]
        if streamed_dim:
            stream = Stream(first.kind.size * streamed_dim)
            stream.aim(first.offset(stride * first_streamed), stride, self.sweep.rows.size - first_streamed)
            self.sweep.lookahead.blocks.append(stream)
        return lambda row: first.offset(row * stride)

    def source(self, tensor: Tensor, dim: int) -> Source:
        row_at = self.row_of(tensor, dim, first_streamed=BLOCK)  # the first block is needed at once
        return lambda row: row_at(row).load

    def tiles_of(self, tensor: Tensor, dim: int) -> Tiled:
        self.sweep.lookahead.tiles.append(stream := Stream(tensor.pointer.kind.size * dim))
        return Tiled(tensor, stream)

    def load(self, tile: Tile, keys: TileBuffer, values: TileBuffer) -> None:
        self.load_each(tile, [(keys, self.keys), (values, self.values)])

    def load_each(self, tile: Tile, loads: Sequence[tuple[TileBuffer, Tiled]]) -> None:
        """Load a tile, and guess the one that this thread will load next."""
        self._first_key.value = minimum(self._first_key.value, tile.first)
        goes_on = Variable(tile.first + TILE < self._kv_len)
        with when(goes_on.value):
            goes_on.value = self.sweep.schedule.may_see(tile.number + 1)
        next_head = where(goes_on.value | (self._first > 0), self._kv_head, self._next_kv_head)
        next_key = where(goes_on.value, tile.first + TILE, maximum(self._first_key.value - self._panel_rows, 0))
        for buffer, (tensor, stream) in loads:
            buffer.load(strided(tensor.at(self._batch, self._kv_head, tile.first), tensor.strides[2]), tile.size)
            stream.aim(tensor.at(self._batch, next_head, next_key), tensor.strides[2], TILE)
