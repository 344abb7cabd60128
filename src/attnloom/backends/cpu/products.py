"""Matrix products, and the layouts that their operands need.

Operands are matrices of 32-bit words. A word is one float32, or for the bfloat16 units two neighbours along the axis
that the product sums over.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from attnloom.backends.cpu import amx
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
    transposed,
    when,
    while_,
)

Row: TypeAlias = Callable[[Index, int], Value]  # (first feature, lanes) -> a token's features, of any float kind
Source: TypeAlias = Callable[[Value], Row]  # from a token's number within the tile or block


def strided(first: Pointer, stride: Value) -> Source:
    return lambda token: first.offset(token * stride).load


class Products:
    def __init__(self, signature: Signature) -> None:
        self.target, self.unit = signature.target, signature.unit
        self.lanes = self.target.lanes
        self.pair = 1 if self.unit is Unit.FMA else 2  # numbers in a word
        self.element = F32 if self.unit is Unit.FMA else BF16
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
        """From `[token, feature words]` to `[token words, feature]`. With one number to a word, they are the same."""
        elements, lanes = buffer.view(BF16), 2 * self.lanes
        with loop(0, count, 2) as token, loop(0, self.width(dim), lanes) as feature:
            first, second = (elements.load(token + side, feature, lanes) for side in (0, 1))
            out.store(token >> 1, feature, interleaved(first, second).view(F32))

    def words(self, rows: Sequence[Value]) -> Value:
        """`pair` vectors of floats as one vector of words. Ties round away from zero, which saves four operations."""
        if self.pair == 1:
            return rows[0]
        low, high = (row.view(I32) + 0x8000 for row in rows)
        return (low.shift_in_zeros(16) | (high & -0x10000)).view(F32)

    def multiply(
        self, out: Matrix, left: Matrix, right: Matrix, shape: tuple[Index, int, Index], *, adds: bool
    ) -> None:
        """`out (+)= left @ right`, for `shape = (rows, columns, depth)` in numbers, not words.

        A size known only at run time is a positive multiple of `granule`. Others may be rounded up as far as `width`.
        """
        rows, columns, depth = shape
        depth = ceil_div(depth, self.pair) if isinstance(depth, int) else depth >> (self.pair - 1)
        if self.unit is Unit.AMX:
            amx.multiply(out, left, right, (rows, columns, depth), adds=adds)
            return

        def band(column: Index, vectors: int) -> None:
            row = Variable(0)
            height = min(12, self.target.registers * 3 // 4 // vectors)

            def advance(count: int) -> None:
                at = row.value
                self._block(out.at(at, column), left.at(at), right.at(0, column), (count, vectors, depth), adds)
                row.value = at + count

            with while_(lambda: row.value + height <= rows):
                advance(height)
            if isinstance(rows, int):
                if rows % height:
                    advance(rows % height)
            elif (step := math.gcd(height, self.granule)) < height:
                # The rest goes in one block where it can: a block of few rows waits on the latency of its sums.
                for count in (2 * step, step):
                    with when(row.value + count <= rows):
                        advance(count)

        total = ceil_div(columns, self.lanes)
        widths = (4, 3, 2) if self.target.registers >= 32 else (2, 3)
        vectors = next((width for width in widths if total % width == 0), widths[1])
        whole = total // vectors * vectors
        if whole:
            with loop(0, whole * self.lanes, vectors * self.lanes) as column:
                band(column, vectors)
        if total > whole:
            band(whole * self.lanes, total - whole)

    def _block(self, out: Matrix, left: Matrix, right: Matrix, shape: tuple[int, int, Index], adds: bool) -> None:
        """A block of sums that stays in registers."""
        (rows, vectors, depth), lanes = shape, self.lanes
        places = [(row, vector * lanes) for row in range(rows) for vector in range(vectors)]
        sums = [Variable(out.load(*place, lanes) if adds else constant(0, F32, lanes)) for place in places]
        multiply_add = fma if self.unit is Unit.FMA else amx.dot
        with loop(0, depth) as step:
            factors, line = left.at(0, step), right.at(step)
            columns = [line.load(0, vector * lanes, lanes) for vector in range(vectors)]
            for row in range(rows):
                factor = factors.load(row).splat(lanes)
                for column, total in zip(columns, sums[row * vectors :], strict=False):
                    total.value = multiply_add(factor, column, total.value)
        for place, total in zip(places, sums, strict=True):
            out.store(*place, total.value)
