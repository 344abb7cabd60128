"""The two products of a few rows with a step of keys. Lanes run along the features, and keys are read in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import STEP, TASK_ROWS
from attnloom.backends.cpu.decoding.pages import Pool
from attnloom.backends.cpu.memory import Matrix, Pointer, Scratch, ceil_div
from attnloom.backends.cpu.module import current
from attnloom.backends.cpu.vector import F32, Index, Value, Variable, constant, fma, joined, loop, shuffle


class Stream(NamedTuple):
    """One KV head's keys or values in a step."""

    pool: Pool
    token: Callable[[Value], Pointer]  # from a key of the step
    later: Callable[[Value], Pointer]  # a token of the next run, to fetch meanwhile


def in_chunks(dim: int, size: int, visit: Callable[[Index, int], None]) -> None:
    """Cover the features with `visit(first, count)`."""
    whole = dim // size * size
    if whole:
        with loop(0, whole, size) as first:
            visit(first, size)
    if dim > whole:
        visit(whole, dim - whole)


def _folded_pairs(vectors: Sequence[Value], width: int) -> list[Value]:
    """Half as many vectors: neighbouring groups of `width` lanes are added, by the cheapest shuffles that there are."""
    lanes = vectors[0].lanes
    if width == 1:  # within each group of four lanes
        even = [four + side + lane for four in range(0, lanes, 4) for side in (0, lanes) for lane in (0, 2)]
    else:
        even = [first + lane for first in range(0, 2 * lanes, 2 * width) for lane in range(width)]
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [shuffle(a, b, even) + shuffle(a, b, [lane + width for lane in even]) for a, b in pairs]


class Dots:
    """`rows` queries against each key of a step."""

    def __init__(self, scratch: Scratch, rows: int, takes_pairs: bool) -> None:
        """With `takes_pairs`, queries and keys stay in bfloat16, and one instruction multiplies two of each."""
        self._rows, self._lanes, self.takes_pairs = rows, current().target.lanes, takes_pairs
        # For each row and each four keys, a register in which every fourth lane has a part of the same key's sum.
        self._parts = scratch.matrix("parts of dot products", F32, TASK_ROWS, STEP // 4 * self._lanes)

    def find(self, first_row: Value, queries: Matrix, keys: Stream, start: Value, stop: Value) -> None:
        at_once = 4 if 4 * self._rows <= current().target.registers * 5 // 8 else 2
        with loop(start, stop, 4) as first:
            passes = [self._sums(queries, keys, [first + i + j for j in range(at_once)]) for i in range(0, 4, at_once)]
            for row in range(self._rows):
                (parts,) = _folded_pairs([x for sums in passes for x in sums[row]], 1)
                self._parts.store(first_row + row, first * (self._lanes // 4), parts)

    def _sums(self, queries: Matrix, keys: Stream, indices: Sequence[Value]) -> list[list[Value]]:
        pool, lanes = keys.pool, self._lanes
        tokens, later = list(map(keys.token, indices)), list(map(keys.later, indices))
        sums = [[Variable(constant(0, F32, lanes)) for _ in indices] for _ in range(self._rows)]

        def add(first: Index, count: int) -> None:
            for token in later:
                pool.prefetch(token, first, count)
            for at in range(0, count, 2 * lanes):
                used = min(count - at, 2 * lanes)
                if self.takes_pairs:
                    features = [[token.load(first + at, used).padded(2 * lanes).view(F32)] for token in tokens]
                else:
                    features = [pool.registers(token, first + at, used, lanes) for token in tokens]
                for half, registers in enumerate(zip(*features, strict=True)):
                    for row, totals in enumerate(sums):
                        query = queries.load(row, (first + (at + half * lanes)) >> self.takes_pairs, lanes)
                        for key, total in zip(registers, totals, strict=True):
                            total.value = (amx.dot if self.takes_pairs else fma)(query, key, total.value)

        # A line at a time: LLVM gathers a pass's prefetches into one burst, which stalls the loads behind it.
        in_chunks(pool.dim, max(2 * lanes, pool.line), add)
        return [_folded_pairs([total.value for total in totals], 1) for totals in sums]

    def of(self, row: Value) -> Value:
        """A key in each lane."""
        vectors = [self._parts.load(row, four * self._lanes, self._lanes) for four in range(STEP // 4)]
        while len(vectors) * self._lanes > STEP:
            vectors = _folded_pairs(vectors, 4)
        return joined(vectors)


def add_values(sums: Matrix, weights: Matrix, rows: int, values: Stream, start: Value, stop: Value) -> None:
    """`sums[row] += weights[row, key] * values[key]`, for the step's keys `start .. stop - 1`."""
    target, pool = current().target, values.pool
    lanes, width = target.lanes, next(x for x in (8, 4, 2) if x * rows <= target.registers * 3 // 4)

    def add(first: Index, count: int) -> None:
        columns = [first + register * lanes for register in range(2 * ceil_div(count, 2 * lanes))]
        totals = [[Variable(sums.load(row, column, lanes)) for column in columns] for row in range(rows)]
        with loop(start, stop) as key:
            token, later = values.token(key), values.later(key)
            pool.prefetch(later, first, count)
            chunks = range(0, count, 2 * lanes)
            features = [
                x for at in chunks for x in pool.registers(token, first + at, min(count - at, 2 * lanes), lanes)
            ]
            for row in range(rows):
                weight = weights.load(row, key).splat(lanes)
                for x, total in zip(features, totals[row], strict=True):
                    total.value = fma(weight, x, total.value)
        for row in range(rows):
            for column, total in zip(columns, totals[row], strict=True):
                sums.store(row, column, total.value)

    in_chunks(pool.dim, width * lanes, add)
