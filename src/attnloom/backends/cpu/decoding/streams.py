"""The two products of a few rows with a tile. Lanes run along the features, and keys are read in place.

A tile's keys are cut into `STREAMS` equal parts, which are read side by side, each from end to end. A key's *rank* is
its place within its stream. Dot products and weights lie as `[rank, row, stream]`, so that each rank touches few lines.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import RANKS, STREAMS, TASK_ROWS, DecodingSignature
from attnloom.backends.cpu.decoding.pages import Pages, Pool
from attnloom.backends.cpu.decoding.requests import ceil_quotient
from attnloom.backends.cpu.memory import LINE, Pointer, Scratch, aligned
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import (
    BF16,
    F32,
    I8,
    I64,
    Index,
    Value,
    Variable,
    constant,
    fma,
    interleaved,
    joined,
    loop,
    shuffle,
    where,
)


class Heads(NamedTuple):
    """The KV heads of a task."""

    first: Value
    number: Value
    rows: Value  # for each, in whole passes of `rows_at_once`


class Keys(NamedTuple):
    """The keys `start .. stop - 1` of a tile. The last streams may run past `stop`, where weights must be 0."""

    start: Value
    stop: Value

    @property
    def ranks(self) -> Value:
        return ceil_quotient(self.stop - self.start, STREAMS)

    def at(self, rank: Index, stream: Index) -> Value:
        return self.start + rank + self.ranks * stream


class _Pass(NamedTuple):
    """A few rows of one KV head, and one token from each stream."""

    row: Value
    rank: Value
    tokens: list[Pointer]
    scales: list[Value]
    later: list[Pointer]  # the tokens to fetch meanwhile


class Streams:
    """A task's queries and sums. With bfloat16 pages, two registers of them hold even features and then odd ones."""

    def __init__(
        self, signature: DecodingSignature, scratch: Scratch, pages: Pages, heads: Heads, ahead: Value
    ) -> None:
        """Each stream is fetched `ahead` keys before it is read."""
        core, self._signature, self._pages, self._heads, self._ahead = signature.core, signature, pages, heads, ahead
        self._rows, self._lanes = signature.rows_at_once, core.target.lanes
        # Whether an instruction multiplies two bfloat16s: neighbouring features of a key, or one feature of two values.
        self._keys_in_pairs = core.unit is Unit.DOT and pages.keys.is_paired
        self._values_in_pairs = core.unit is Unit.DOT and pages.values.is_paired and not signature.v.is_scaled
        query_words = aligned(core.dim, 2 * self._lanes) >> self._keys_in_pairs
        self._queries = scratch.matrix("queries", F32, TASK_ROWS, query_words)
        self.sums = scratch.matrix("weighted values", F32, TASK_ROWS, aligned(core.v_dim, 2 * self._lanes))
        self.dots = self.weights = scratch.matrix("dot products", F32, RANKS, TASK_ROWS * STREAMS + LINE // 4)
        if self._values_in_pairs:
            self.weights = scratch.matrix("weights", BF16, RANKS, TASK_ROWS * STREAMS + LINE // 2)

    def set_query(self, row: Value, query: Pointer) -> None:
        lanes = self._lanes

        def copy(first: Index, used: int) -> None:
            x = query.load(first, used).padded(2 * lanes)
            if self._keys_in_pairs:
                x = x.view(F32)
            elif self._pages.keys.is_paired:
                x = shuffle(x, x, [*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
            self._queries.store(row, first >> self._keys_in_pairs, x)

        _in_chunks(self._pages.keys.dim, 2 * lanes, copy)

    def finished(self, row: Value, factor: Value) -> Pointer:
        """The row's sums times the factor, with the features in order."""
        sums, lanes = self.sums.at(row).pointer, self._lanes
        with loop(0, self.sums.stride, 2 * lanes) as first:
            x = sums.load(first, 2 * lanes) * factor
            sums.store(first, interleaved(x[:lanes], x[lanes:]) if self._pages.values.is_paired else x)
        return sums

    def find_dots(self, keys: Keys) -> None:
        at_once = STREAMS if STREAMS * self._rows <= self._signature.core.target.registers * 5 // 8 else 2
        together = self._lanes // STREAMS  # rows whose dot products fill a register
        with self._passes(self._pages.keys, keys) as step:
            halves = [self._dots(step, slice(first, first + at_once)) for first in range(0, STREAMS, at_once)]
            # For each row, a register in which every fourth lane has a part of the same key's sum.
            parts = [_folded([x for half in halves for x in half[row]], 1)[0] for row in range(self._rows)]
            for row in range(0, self._rows, together):
                group = parts[row : row + together]
                used = len(group) * STREAMS
                group += [group[-1]] * (together - len(group))
                while len(group) > 1:
                    group = _folded(group, STREAMS)
                dots = group[0]
                if self._signature.k.is_scaled:
                    dots *= joined([scale.splat(1) for scale in step.scales] * together)
                self.dots.store(step.rank, (step.row + row) * STREAMS, dots[:used])

    def _dots(self, step: _Pass, streams: slice) -> list[list[Value]]:
        """For each row and each two of those streams, a register of partial sums."""
        pool, lanes, in_pairs, tokens = self._pages.keys, self._lanes, self._keys_in_pairs, step.tokens[streams]
        sums = [[Variable(constant(0, F32, lanes)) for _ in tokens] for _ in range(self._rows)]

        def add(first: Index, count: int) -> None:
            if in_pairs:
                features = [[token.load(first, count).padded(2 * lanes).view(F32)] for token in tokens]
            else:
                features = [pool.registers(token, first, count, lanes) for token in tokens]
            for half, registers in enumerate(zip(*features, strict=True)):
                for row, totals in enumerate(sums):
                    query = self._queries.load(step.row + row, (first + half * lanes) >> in_pairs, lanes)
                    for key, total in zip(registers, totals, strict=True):
                        total.value = (amx.dot if in_pairs else fma)(query, key, total.value)

        self._each_chunk(pool, step.later[streams], add)
        return [_folded([total.value for total in totals], 1) for totals in sums]

    def add_values(self, keys: Keys) -> None:
        pool, lanes, in_pairs = self._pages.values, self._lanes, self._values_in_pairs
        with self._passes(pool, keys) as step:
            words, count = self.weights.at(step.rank, step.row * STREAMS).pointer.view(F32), STREAMS >> in_pairs
            weights = [words.load(word).splat(lanes) for word in range(self._rows * count)]
            if self._signature.v.is_scaled:
                weights = [weight * scale for weight, scale in zip(weights, step.scales * self._rows, strict=True)]

            def add(first: Index, used: int) -> None:
                if in_pairs:
                    stored = [token.load(first, used).padded(2 * lanes) for token in step.tokens]
                    features = [_paired(a, b) for a, b in zip(stored[::2], stored[1::2], strict=True)]
                else:
                    features = [pool.registers(token, first, used, lanes) for token in step.tokens]
                for half, registers in enumerate(zip(*features, strict=True)):
                    for row in range(self._rows):
                        place = self.sums.at(step.row + row, first + half * lanes).pointer
                        total = place.load(0, lanes)
                        for x, weight in zip(registers, weights[row * count :], strict=False):
                            total = (amx.dot if in_pairs else fma)(weight, x, total)
                        place.store(0, total)

            self._each_chunk(pool, step.later, add)

    @contextmanager
    def _passes(self, pool: Pool, keys: Keys) -> Iterator[_Pass]:
        """What is fetched after a tile's keys is its values, and after those the keys of the next tile."""
        heads, ranks = self._heads, keys.ranks
        then, skip = (self._pages.values, 0) if pool is self._pages.keys else (self._pages.keys, TILE)

        def in_bytes(source: Pool) -> tuple[Value, ...]:
            size = constant(source.tensor.pointer.kind.size, I64)
            return source.of_head(heads.first).address, source.tensor.strides[1] * size, size

        with loop(0, ranks) as rank:
            indices = [keys.at(rank, stream) for stream in range(STREAMS)]
            own = [pool.of_head(heads.first).offset(pool.offsets.load(key)) for key in indices]
            goes_on = rank + self._ahead < ranks
            base, head_stride, size = (where(goes_on, *x) for x in zip(in_bytes(pool), in_bytes(then), strict=True))
            places = pool.offsets.offset(self._ahead), then.offsets.offset(self._ahead - ranks + skip)
            offsets = Pointer.at(where(goes_on, *(place.address for place in places)), I64)
            others = [Pointer.at(base + offsets.load(key) * size, I8) for key in indices]
            with loop(0, heads.number) as head:
                tokens = [token.offset(head * pool.tensor.strides[1]) for token in own]
                scales = [pool.scale(heads.first + head, key) for key in indices]
                later = [token.offset(head * head_stride).view(tokens[0].kind) for token in others]
                with loop(head * heads.rows, (head + 1) * heads.rows, self._rows) as row:
                    yield _Pass(row, rank, tokens, scales, later)

    def _each_chunk(self, pool: Pool, later: Sequence[Pointer], visit: Callable[[Index, int], None]) -> None:
        """Two registers of features at a time."""
        size = 2 * self._lanes

        def line(first: Index, count: int) -> None:
            for token in later:
                pool.prefetch(token, first, count)
            for at in range(0, count, size):
                visit(first + at, min(count - at, size))

        # A line at a time: LLVM gathers a pass's prefetches into one burst, which stalls the loads behind it.
        _in_chunks(pool.dim, max(size, pool.line), line)


def _in_chunks(dim: int, size: int, visit: Callable[[Index, int], None]) -> None:
    """Cover the features with `visit(first, count)`."""
    whole = dim // size * size
    if whole:
        with loop(0, whole, size) as first:
            visit(first, size)
    if dim > whole:
        visit(whole, dim - whole)


def _folded(vectors: Sequence[Value], width: int) -> list[Value]:
    """Half as many vectors: neighbouring groups of `width` lanes are added, by the cheapest shuffles that there are."""
    lanes = vectors[0].lanes
    if width == 1:  # within each group of four lanes
        even = [four + side + lane for four in range(0, lanes, 4) for side in (0, lanes) for lane in (0, 2)]
    else:
        even = [first + lane for first in range(0, 2 * lanes, 2 * width) for lane in range(width)]
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [shuffle(a, b, even) + shuffle(a, b, [lane + width for lane in even]) for a, b in pairs]


def _paired(a: Value, b: Value) -> list[Value]:
    """Words that hold one feature of two tokens: a register of the even features, and one of the odd."""
    picks = ([lane + side for lane in range(odd, a.lanes, 2) for side in (0, a.lanes)] for odd in (0, 1))
    return [shuffle(a, b, lanes).view(F32) for lanes in picks]
