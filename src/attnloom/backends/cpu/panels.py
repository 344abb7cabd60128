"""How a problem is cut into tasks, and the arrays that every pass reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnloom.backends.cpu.arrangement import Arrangement
from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.launch import Tensor
from attnloom.backends.cpu.lookahead import COPY_AHEAD, Stream, fetching
from attnloom.backends.cpu.memory import Pointer, Scratch, ceil_div
from attnloom.backends.cpu.products import Source
from attnloom.backends.cpu.rows import Rows, Shape, largest_divisor, panel_count
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.sweep import Sweep, Tile, TileBuffer
from attnloom.backends.cpu.vector import Value, Variable, maximum, minimum, when, where
from attnloom.call.problem import Problem
from attnloom.expr.nodes import BATCH, HEAD, Node

_WORK_PER_THREAD = 2**20  # multiply-adds: about 15 microseconds, several times the cost of waking a thread


class Cut(NamedTuple):
    workers: int
    heads: int  # of a panel, like the next
    queries: int
    run: int
    panels: int  # for each batch entry and each `heads` heads
    q_len: int  # in places, like the next
    kv_len: int

    @staticmethod
    def of(problem: Problem, signature: Signature, max_blocks: int) -> Cut:
        return Cut.arranged(Arrangement.plain(problem, signature), max_blocks)

    @staticmethod
    def arranged(arrangement: Arrangement, max_blocks: int) -> Cut:
        problem, signature, q_len, kv_len, heads, run, *_ = arrangement
        heads = largest_divisor(heads, max_blocks * signature.block)
        blocks, runs = ceil_div(run * heads, signature.block), ceil_div(q_len, run)
        strips = problem.batch * (problem.heads // heads) * runs
        work = strips * blocks * signature.block * arrangement.keys_seen * (problem.dim + problem.v_dim)
        workers = max(1, min(problem.device.threads, work // _WORK_PER_THREAD, strips * blocks))
        wanted = ceil_div(signature.tasks_per_thread * workers, strips) if workers > 1 else 1
        queries = max(1, ceil_div(blocks, max(wanted, ceil_div(blocks, max_blocks))) * signature.block // heads)
        return Cut(workers, heads, queries, run, panel_count(q_len, queries, run), q_len, kv_len)


class Tiled(NamedTuple):
    """An array of `[batch, kv_head, key, ...]` that is loaded a tile at a time, and fetched a tile ahead."""

    tensor: Tensor
    stream: Stream


class Panel:
    """Consecutive queries of one head, or of a few. The job has a `cut`, and the first inputs are q, k and v."""

    def __init__(
        self,
        operands: Operands,
        signature: Signature,
        scratch: Scratch,
        max_blocks: int,
        place: tuple[Value, Value, Value],
        extra_roots: Sequence[Node] = (),
    ) -> None:
        """`place` is the batch entry, the first head and a rank. Rank 0 is the last panel, the longest if causal."""
        program, (self._batch, self.head, rank) = operands.program, place
        integer, self._signature = program.integer, signature
        self._shape = shape = Shape(
            integer(lambda job: job.cut.heads), integer(lambda job: job.cut.queries), integer(lambda job: job.cut.run)
        )
        number = integer(lambda job: job.cut.panels) - 1 - rank
        self._first, queries = shape.first_and_count(number, integer(lambda job: job.cut.q_len))
        emitter = Emitter(operands, {}).given(
            {BATCH: self._batch} | ({} if signature.mixes_heads else {HEAD: self.head})
        )
        rows = Rows(
            signature,
            scratch,
            max_blocks,
            emitter,
            queries * shape.heads,
            shape.rows(signature, self._first, self.head),
        )
        self._kv_len, group = integer(lambda job: job.cut.kv_len), integer(lambda job: job.problem.group)
        self._kv_head, self._next_kv_head = self.head // group, (self.head + 1) // group
        self._first_key, self._fetched_head = Variable(self._kv_len), Variable(self._kv_head)
        self.sweep = Sweep(signature, scratch, max_blocks, emitter, rows, self._kv_len, extra_roots)
        q = program.tensor("q", 0, signature.dtype, 3, lambda job: job.problem.q)
        self.keys = self.tiles_of(program.tensor("k", 1, signature.dtype, 3, lambda job: job.problem.k), signature.dim)
        v = program.tensor("v", 2, signature.dtype, 3, lambda job: job.problem.v)
        self.values = self.tiles_of(v, signature.v_dim)
        self.queries = self.source(q, signature.dim)

    def row_of(self, tensor: Tensor, streamed_dim: int = 0, first_streamed: int = 0) -> Callable[[Value], Pointer]:
        """From a row to its address in an array of `[batch, head, query, ...]`, which with a dim is fetched ahead."""
        rows, entry = self.sweep.rows, tensor.at(self._batch)

        def row_at(row: Value) -> Pointer:
            head = rows.head(row) if self._signature.mixes_heads else self.head
            return entry.offset(tensor.strides[1] * head).offset(tensor.strides[2] * rows.token(row))

        if streamed_dim:
            self.sweep.lookahead.blocks.append(stream := Stream(streamed_dim, row_at))
            stream.aim(first_streamed, rows.size)
        return row_at

    def source(self, tensor: Tensor, dim: int) -> Source:
        row_at = self.row_of(tensor, dim, first_streamed=self._signature.block)  # the first block is needed at once
        return lambda row: row_at(row).load

    def tiles_of(self, tensor: Tensor, dim: int) -> Tiled:
        stream = Stream(dim, lambda place: tensor.at(self._batch, self._fetched_head.value, self.sweep.token(place)))
        self.sweep.lookahead.tiles.append(stream)
        return Tiled(tensor, stream)

    def load(self, tile: Tile, keys: TileBuffer, values: TileBuffer) -> None:
        self.load_each(tile, [(keys, self.keys), (values, self.values)][: 1 if values is keys else 2])

    def load_each(self, tile: Tile, loads: Sequence[tuple[TileBuffer, Tiled]]) -> None:
        start, stop = self._guess_next(tile)
        for buffer, (tensor, stream) in loads:
            buffer.load(self._tile_source(tensor, tile), tile.size)
            stream.aim(start, stop)

    def _tile_source(self, tensor: Tensor, tile: Tile) -> Source:
        head = tensor.at(self._batch, self._kv_head)

        def at(key: Value) -> Pointer:
            return head.offset(self.sweep.token(tile.first + key) * tensor.strides[2])

        if not self._signature.gathers:
            return lambda key: at(key).load
        return lambda key: fetching(at(key).load, at(minimum(key + COPY_AHEAD, tile.size - 1)), level=1)

    def _guess_next(self, tile: Tile) -> tuple[Value, Value]:
        """The keys that this thread will load after the tile. They need not exist, unless gathered."""
        start = tile.first + tile.size
        if self.sweep.gathered is not None:
            return start, minimum(start + TILE, self.sweep.gathered.count)
        self._first_key.value = minimum(self._first_key.value, tile.first)
        goes_on = Variable(start < self._kv_len)
        with when(goes_on.value):
            goes_on.value = self.sweep.schedule.may_see(tile.number + 1)
        self._fetched_head.value = where(goes_on.value | (self._first > 0), self._kv_head, self._next_kv_head)
        start = where(goes_on.value, start, maximum(self._first_key.value - self._shape.queries, 0))
        return start, start + TILE
