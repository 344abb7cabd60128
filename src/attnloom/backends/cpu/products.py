"""Matrix products, and the layouts that their operands need.

Operands are matrices of 32-bit words. A word is one float32, or for the bfloat16 units two neighbours along the axis
that the product sums over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.lookahead import Meanwhile
from attnloom.backends.cpu.memory import LINE, Matrix, Pointer, Scratch, aligned, ceil_div
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import (
    BF16,
    F32,
    I32,
    Index,
    Value,
    Variable,
    constant,
    fma,
    interleaved,
    loop,
    minimum,
    shuffle,
    transposed,
    when,
    where,
    while_,
)

Row: TypeAlias = Callable[[Index, int], Value]  # (first feature, lanes) -> a token's features, of any float kind
Source: TypeAlias = Callable[[Value], Row]  # from a token's number within the tile or block

_UNROLLED = 48  # multiply-adds in a turn of the inner loop. Not unrolling costs 6% on Zen 3, and 4% on a Xeon


def strided(first: Pointer, stride: Value) -> Source:
    return lambda token: first.offset(token * stride).load


class Products:
    def __init__(self, signature: Signature) -> None:
        self.target, self.unit = signature.target, signature.unit
        self.lanes = self.target.lanes
        self.pair = 1 if self.unit is Unit.FMA else 2  # numbers in a word
        self.element = F32 if self.unit is Unit.FMA else BF16
        self.pairs_rows = self.unit is Unit.FMA and self.target.prefers_row_pairs
        self.granule = amx.SIDE if self.unit is Unit.AMX else 4  # a run of keys starts and stops at a multiple of this

    def width(self, dim: int) -> int:
        """The features that a buffer holds for each token: `dim`, then zeros up to a whole register of words."""
        return aligned(dim, self.lanes * self.pair)

    def stride(self, words: int) -> int:
        """An odd number of cache lines, so that walking down a column meets every set of the cache."""
        return (ceil_div(4 * words, LINE) | 1) * LINE // 4

    def buffer(self, scratch: Scratch, label: str, rows: int, words: int) -> Matrix:
        return scratch.matrix(label, F32, rows, self.stride(words))

    def each_chunk(self, dim: int, visit: Callable[[Index, int, int], None]) -> None:
        """Cover a token's features with `visit(first, count, lanes)`, where `lanes - count` are padding."""
        chunk = 4 * self.lanes
        whole = dim // chunk * chunk
        if whole > 2 * chunk:
            with loop(0, whole, chunk) as feature:
                visit(feature, chunk, chunk)
        else:
            for first in range(0, whole, chunk):
                visit(first, chunk, chunk)
        for first in range(whole, dim, step := self.lanes * self.pair):
            visit(first, min(step, dim - first), step)

    def load(self, buffer: Matrix, source: Source, dim: int, count: Value, padded_count: Index) -> None:
        """Fill `[token, feature words]`, with zeros for the tokens past `count`."""
        elements = buffer.view(self.element)
        with loop(0, count) as token:
            row = source(token)
            self.each_chunk(dim, lambda at, used, lanes: elements.store(token, at, row(at, used).padded(lanes)))
        with loop(count, padded_count) as token:
            buffer.at(token).pointer.fill(0, self.width(dim) // self.pair, 0, self.lanes)

    def load_row_pairs(self, out: Matrix, source: Source, dim: int, count: Value, padded_count: Value) -> None:
        """`load` and `pair_tokens` in one pass, except that the tokens past `count` repeat the last."""
        with loop(0, padded_count, 2) as token:
            rows = [source(minimum(token + half, count - 1)) for half in (0, 1)]

            def copy(at: Index, used: int, lanes: int) -> None:
                out.store(token >> 1, 2 * at, interleaved(*(row(at, used).padded(lanes).to(F32) for row in rows)))

            self.each_chunk(dim, copy)

    def store(self, destination: Pointer, row: Row, dim: int) -> None:
        """Write one token's features, converted. `row` is read in whole registers."""
        self.each_chunk(dim, lambda at, used, lanes: destination.store(at, row(at, lanes).to(destination.kind)[:used]))

    def transpose(self, out: Matrix, matrix: Matrix, rows: Index, columns: int) -> None:
        """Both counts are rounded up to whole registers."""
        with loop(0, rows, self.lanes) as row, loop(0, columns, self.lanes) as column:
            source, destination = matrix.at(row, column), out.at(column, row)
            for line, x in enumerate(transposed([source.load(line, 0, self.lanes) for line in range(self.lanes)])):
                destination.store(line, 0, x)

    def pair_tokens(self, out: Matrix, buffer: Matrix, count: Index, dim: int) -> None:
        """Interleave each two tokens: `[token, feature]` becomes `[token / 2, feature, 2]`."""
        elements, pairs, lanes = buffer.view(self.element), out.view(self.element), self.lanes * self.pair
        with loop(0, count, 2) as token, loop(0, self.width(dim), lanes) as feature:
            first, second = (elements.load(token + side, feature, lanes) for side in (0, 1))
            pairs.store(token >> 1, 2 * feature, interleaved(first, second))

    def words(self, rows: Sequence[Value]) -> Value:
        """`pair` vectors of floats as one vector of words. Ties round away from zero, which saves four operations."""
        if self.pair == 1:
            return rows[0]
        low, high = (row.view(I32) + 0x8000 for row in rows)
        return (low.shift_in_zeros(16) | (high & -0x10000)).view(F32)

    def multiply(
        self,
        out: Matrix,
        left: Matrix,
        right: Matrix,
        shape: tuple[Index, int, Index],
        *,
        adds: bool,
        meanwhile: Meanwhile = lambda rows: None,
    ) -> None:
        """`out (+)= left @ right`, for `shape = (rows, columns, depth)` in numbers, not words.

        A size known only at run time is a positive multiple of `granule`. Others may be rounded up as far as `width`.
        A `left` of 64-bit entries holds two rows in one.
        """
        rows, columns, depth = shape
        depth = ceil_div(depth, self.pair) if isinstance(depth, int) else depth >> (self.pair - 1)
        if self.unit is Unit.AMX:
            amx.multiply(out, left, right, (rows, columns, depth), adds, meanwhile)
            return
        rows_in_entry = left.pointer.kind.size // 4
        if isinstance(rows, int):
            rows = aligned(rows, rows_in_entry)

        def band(column: Index, vectors: int) -> None:
            row = Variable(0)
            height = min(12, self.target.registers * 3 // 4 // vectors)

            def advance(count: int) -> None:
                at = row.value
                factors = left.at(at >> (rows_in_entry - 1))
                self._block(out.at(at, column), factors, right.at(0, column), (count, vectors, depth), adds)
                row.value = at + count

            def advance_until(stop: Index, count: int) -> None:
                with while_(lambda: row.value + count <= stop):
                    meanwhile(count)
                    advance(count)

            # A block of few rows waits on the latency of its sums, so the rest is shared out or goes in one block.
            if isinstance(rows, int):
                rest = rows % height
                is_shared = rows > height and 0 < 2 * rest < height and (height + rest) % (2 * rows_in_entry) == 0
                advance_until(rows - rest - height * is_shared, height)
                if rest:
                    advance_until(rows, (height + rest) // 2 if is_shared else rest)
                return
            if height % self.granule:
                advance_until(rows - where((rows % height).equals(2), 2 * self.granule, 0), height)
                advance_until(rows, self.granule)
                return
            advance_until(rows, height)
            for count in range(height - self.granule, 0, -self.granule):
                with when(row.value + count <= rows):
                    advance(count)

        total = ceil_div(columns, self.lanes)
        widths = (4, 3, 5, 2) if self.target.registers >= 32 else (2, 3)
        vectors = next((width for width in widths if total % width == 0), widths[0])
        whole = total // vectors * vectors
        if whole:
            with loop(0, whole * self.lanes, vectors * self.lanes) as column:
                band(column, vectors)
        if total > whole:
            band(whole * self.lanes, total - whole)

    def _block(self, out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, Index], adds: bool) -> None:
        """A block of sums that stays in registers.

        With paired rows, a register holds two rows of its even columns, or of its odd ones, until the end.
        """
        (rows, vectors, depth), lanes, rows_in_entry = shape, self.lanes, left.pointer.kind.size // 4
        places = [
            (row + half, vector * lanes)
            for row in range(0, rows, rows_in_entry)
            for vector in range(vectors)
            for half in range(rows_in_entry)
        ]
        # Adding last keeps the products from waiting for `out`, but costs Intel's ports as much as a product does.
        # A sum over keys can afford that, and would otherwise take a rounding error from every key of a long row.
        adds_first = adds and rows_in_entry == 2 and isinstance(depth, int)
        starts = [out.load(*place, lanes) if adds_first else constant(0, F32, lanes) for place in places]
        if adds and not adds_first:
            for place in places:
                if place[1] * 4 % LINE == 0:
                    out.at(*place).pointer.prefetch(0, level=1)
        sums = [Variable(start) for start in (_exchanged(starts) if rows_in_entry == 2 else starts)]
        multiply_add = fma if self.unit is Unit.FMA else amx.dot

        def add(step: Value) -> None:
            factors, line = left.at(0, step), right.at(step).pointer
            if rows_in_entry == 2:
                columns = [line.load_doubled(vector * lanes, lanes, odd) for vector in range(vectors) for odd in (0, 1)]
            else:
                columns = [line.load(vector * lanes, lanes) for vector in range(vectors)]
            for row in range(rows // rows_in_entry):
                factor = factors.load(row).splat(lanes // rows_in_entry).view(F32)
                for column, total in zip(columns, sums[row * len(columns) :], strict=False):
                    total.value = multiply_add(factor, column, total.value)

        unrolling = _UNROLLED // max(len(sums), 12) if len(sums) >= 8 else 1  # smaller blocks are not worth the code
        steps = math.gcd(depth if isinstance(depth, int) else self.granule // self.pair, unrolling)
        with loop(0, depth, steps) as first:
            for step in range(steps):
                add(first + step)
        results = [total.value for total in sums]
        for place, result in zip(places, _exchanged(results) if rows_in_entry == 2 else results, strict=True):
            out.store(*place, result + out.load(*place, lanes) if adds and not adds_first else result)


def _exchanged(vectors: Sequence[Value]) -> list[Value]:
    """Each two vectors `a0 a1 ..., b0 b1 ...` as `a0 b0 ..., a1 b1 ...`. This is its own inverse."""
    return [
        shuffle(a, b, [lane & ~1 | odd | (lane & 1) * a.lanes for lane in range(a.lanes)])
        for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        for odd in (0, 1)
    ]
