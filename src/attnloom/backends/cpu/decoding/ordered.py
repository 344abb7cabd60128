"""The dot products of a few rows with a tile, rounded exactly as those of a block of rows are.

Those add a key's features one after another. So here a few keys are transposed, to give each of them a lane.
"""

from __future__ import annotations

from collections.abc import Callable

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import STREAMS
from attnloom.backends.cpu.decoding.pages import Heads, Pages
from attnloom.backends.cpu.memory import LINE, Matrix, Pointer, aligned, ceil_div
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.cpu.sweep import Patch, Sweep
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import (
    F32,
    I8,
    I32,
    I64,
    Index,
    Value,
    Variable,
    constant,
    fma,
    joined,
    loop,
    maximum,
    minimum,
    transposed,
)

_WORDS = LINE // 4  # in a line, and also in the sums that an AMX instruction makes apart
_CHAINS = 8  # independent sums that keep the multipliers busy


def in_chunks(dim: int, size: int, visit: Callable[[Index, int], None]) -> None:
    """Cover the features with `visit(first, count)`."""
    whole = dim // size * size
    if whole:
        with loop(0, whole, size) as first:
            visit(first, size)
    if dim > whole:
        visit(whole, dim - whole)


class OrderedDots:
    def __init__(self, sweep: Sweep, rows: int, pages: Pages, heads: Heads, queries: Matrix) -> None:
        """`queries` is `[row, feature]`, in float32 unless the unit multiplies words."""
        self._sweep, self._rows, self._pages, self._heads, self._queries = sweep, rows, pages, heads, queries
        signature, self._lanes = sweep.signature, sweep.signature.target.lanes
        self._unit, self._pair = signature.unit, 1 + pages.keys.is_paired
        self._parts = 2 if self._unit is Unit.AMX else 1
        self._vectors = next((count for count in (1, 2) if rows * self._parts * count >= _CHAINS * 3 // 4), 4)
        self._vectors = min(self._vectors, 32 // self._lanes)
        self.keys, self._words = self._vectors * self._lanes, ceil_div(signature.dim, self._pair)  # transposed at once
        self._columns = sweep.scratch.matrix("transposed keys", F32, aligned(self._words, self._lanes), self.keys)
        self._dots = sweep.products.buffer(sweep.scratch, "dot products", signature.block, TILE)
        self._lines = ceil_div(pages.values.dim, pages.values.line)  # of a value
        self._fetches = sweep.scratch.array("lines to fetch", I64, self.keys * self._lines)

    def clear(self) -> None:
        rows, block = self._sweep.rows.size, self._sweep.signature.block
        self._dots.pointer.fill(rows * self._dots.stride, block * self._dots.stride, 0, self._lanes)

    def find(self, patch: Patch, dots: Matrix) -> None:
        heads, start = self._heads, patch.start & -self.keys
        with loop(start, patch.stop, self.keys) as first, loop(0, heads.number) as head:
            self._transpose(first, heads.first + head)
            self._plan_fetches(patch, first, head)
            with loop(head * heads.rows, (head + 1) * heads.rows, self._rows) as row:
                self._multiply(self._dots.at(row, first), self._queries.at(row))
        with loop(start, patch.stop, self._lanes) as key:
            self._sweep.products.transpose(
                dots.at(key), self._dots.at(0, key), self._sweep.signature.block, self._lanes
            )

    def _transpose(self, first: Value, kv_head: Value) -> None:
        pool, lanes, size = self._pages.keys, self._lanes, self._lanes * self._pair
        with loop(0, self.keys, lanes) as column:
            keys = [first + column + line for line in range(lanes)]
            tokens = [(pool.of_head(kv_head).offset(pool.offsets.load(key)), pool.scale(kv_head, key)) for key in keys]

            def square(feature: Index, count: int) -> None:
                rows = [pool.load(*token, feature, count, size).view(F32) for token in tokens]
                for line, x in enumerate(transposed(rows)):
                    self._columns.at(feature >> self._pair - 1).store(line, column, x)

            in_chunks(pool.dim, size, square)

    def _plan_fetches(self, patch: Patch, first: Value, head: Value) -> None:
        """List the lines that one head's turn at some keys will fetch: its share of the patch's values, in streams."""
        pool, heads, turns = self._pages.values, self._heads, self.keys // STREAMS
        size, ranks = pool.tensor.pointer.kind.size, patch.size // STREAMS
        with loop(0, turns) as turn:
            piece = (head * turns + turn).to(I32)
            rank = maximum(first - patch.start, 0) // STREAMS + piece // heads.number.to(I32)
            keys = (patch.start + minimum(rank, ranks - 1) + ranks * stream for stream in range(STREAMS))
            offsets = joined([pool.offsets.load(key).splat(1) for key in keys])
            tokens = offsets * size + pool.of_head(heads.first + piece % heads.number.to(I32)).address
            for line in range(self._lines):
                self._fetches.store((turn * self._lines + line) * STREAMS, tokens + line * LINE)

    def _multiply(self, out: Matrix, queries: Matrix) -> None:
        lanes, pair = self._lanes, self._pair
        places = [(row, vector * lanes) for row in range(self._rows) for vector in range(self._vectors)]
        totals = [Variable(constant(0, F32, lanes)) for _ in places]

        def add(word: Value, parts: list[list[Variable]]) -> None:
            columns = [self._columns.load(word, vector * lanes, lanes) for vector in range(self._vectors)]
            is_whole = pair == 1 or self._unit is Unit.DOT
            halves = [columns] if is_whole else list(zip(*map(amx.halves, columns), strict=True))
            for half, (keys, sums) in enumerate(zip(halves, parts * 2, strict=False)):
                for (row, column), total in zip(places, sums, strict=True):
                    query = queries.load(row, word if is_whole else 2 * word + half).splat(lanes)
                    total.value = (amx.dot if self._unit is Unit.DOT else fma)(
                        query, keys[column // lanes], total.value
                    )

        def line(first: Index, count: int) -> None:
            parts = [totals]
            if self._unit is Unit.AMX:
                parts = [[Variable(constant(0, F32, lanes)) for _ in places] for _ in range(2)]
            steps = 2 - count % 2
            total = self.keys * self._lines
            fetched = ceil_div(total, self._words) * steps
            with loop(0, count, steps) as word:
                fetches = self._fetches.offset(minimum((first + word) * (fetched // steps), total - fetched))
                for number in range(fetched):
                    Pointer.at(fetches.load(number), I8).prefetch(0)
                for step in range(steps):
                    add(first + word + step, parts)
            if self._unit is Unit.AMX:
                for total, even, odd in zip(totals, *parts, strict=True):
                    total.value += even.value + odd.value

        in_chunks(self._words, _WORDS, line)
        for place, total in zip(places, totals, strict=True):
            out.store(*place, total.value)
