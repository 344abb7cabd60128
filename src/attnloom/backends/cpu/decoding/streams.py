"""The two products of a few rows with a tile. Lanes run along the features, and keys are read in place.

A patch's keys are cut into `STREAMS` parts, which are read side by side. A key's *rank* is its place within its stream.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import RANKS, STREAMS
from attnloom.backends.cpu.decoding.ordered import OrderedDots, in_chunks
from attnloom.backends.cpu.decoding.pages import Heads, Pages, Pool
from attnloom.backends.cpu.memory import LINE, Matrix, Pointer, aligned, flushing_denormals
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
    interleaved,
    joined,
    loop,
    minimum,
    shuffle,
    when,
    where,
)

_AMX_RANKS = amx.SIDE // STREAMS  # whose keys one instruction would add up


class _Pass(NamedTuple):
    """A few rows of one KV head, and one token from each stream."""

    row: Value
    tokens: list[Pointer]
    scales: list[Value]
    later: list[Pointer]  # the tokens to fetch meanwhile


class StreamProducts:
    """The sums are `[row, feature]`. With bfloat16 pages, two registers of them hold even features and then odd ones.

    For an invariant call, every sum is made in the order in which the products of a block of rows make it.
    """

    pair = 1

    def __init__(self, sweep: Sweep, rows: int, pages: Pages, heads: Heads, queries: Callable[[Value], Pointer]):
        """`rows` share each load of a key."""
        self._sweep, self._rows, self._pages, self._heads, self._query_at = sweep, rows, pages, heads, queries
        self._signature = signature = sweep.signature
        self._lanes, scratch, block = signature.target.lanes, sweep.scratch, signature.block
        self._ahead = sweep.program.integer(lambda job: job.keys_ahead)
        # Whether an instruction multiplies two bfloat16s: neighbouring features of a key, or one feature of two values.
        self._keys_in_pairs = signature.unit is Unit.DOT and pages.keys.is_paired
        self._values_in_pairs = signature.unit is Unit.DOT and pages.values.is_paired and not pages.values.scales_late
        self._queries = scratch.matrix(
            "queries", F32, block, aligned(signature.dim, 2 * self._lanes) >> self._keys_in_pairs
        )
        width = aligned(signature.v_dim, 2 * self._lanes)
        self.sums = scratch.stack("weighted values", F32, 1, block, width)
        # A long row would take a rounding error from every key, if they were added to its sums one by one.
        self._recent = scratch.stack("recent values", F32, 1 + (signature.unit is Unit.AMX), block, width)
        self._ordered = OrderedDots(sweep, rows, pages, heads, self._queries) if signature.is_invariant else None
        self._dots = scratch.matrix("dot products", F32, RANKS, block * STREAMS + LINE // 4)

    def begin(self, block: Value) -> None:
        lanes, size = self._lanes, self._sweep.rows.size
        with loop(0, size) as row:
            query = self._query_at(row)

            def copy(first: Index, used: int) -> None:
                x = query.load(first, used).padded(2 * lanes)
                if self._keys_in_pairs:
                    x = x.view(F32)
                elif self._pages.keys.is_paired and self._ordered is None:
                    x = shuffle(x, x, [*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
                self._queries.store(row, first >> self._keys_in_pairs, x)

            in_chunks(self._pages.keys.dim, 2 * lanes, copy)
        self._recent.first.pointer.fill(0, self._recent.size * (1 + (self._signature.unit is Unit.AMX)), 0, lanes)
        if self._ordered is not None:
            self._ordered.clear()
        else:
            with loop(0, RANKS) as rank:
                self._dots.at(rank).pointer.fill(size * STREAMS, self._signature.block * STREAMS, 0, STREAMS)

    @contextmanager
    def vectors(self, *factors: Value) -> Iterator[tuple[Value, Sequence[Value]]]:
        stored, width = (
            self._sweep.scratch.matrix("factors", F32, len(factors), self._signature.block),
            self.sums.first.stride,
        )
        for line, factor in enumerate(factors):
            stored.store(line, 0, factor)
        with loop(0, self._sweep.rows.size) as row:
            of_row = [stored.load(line, row).splat(self._lanes) for line in range(len(factors))]
            with loop(row * width, (row + 1) * width, self._lanes) as offset:
                yield offset, of_row

    def write(self, factor: Value, row_at: Callable[[Value], Pointer]) -> None:
        """Each row's sums times its factor, or zeros if there has been no patch."""
        sweep, sums, lanes, block = self._sweep, self.sums.first, self._lanes, constant(0, I64)
        with self.vectors(factor) as (offset, (of_row,)):
            sums.pointer.store(offset, where(sweep.has_started(block), sums.pointer.load(offset, lanes) * of_row, 0.0))
        with loop(0, sweep.rows.size) as row:
            if self._pages.values.is_paired:
                with loop(0, sums.stride, 2 * lanes) as first:
                    sums.store(
                        row, first, interleaved(sums.load(row, first, lanes), sums.load(row, first + lanes, lanes))
                    )
            sweep.products.store(row_at(row), sums.at(row).pointer.load, self._signature.v_dim)

    def _key(self, patch: Patch, rank: Value, stream: int) -> Value:
        """Each stream is a quarter of the patch, unless the order of the sums is fixed.

        AMX adds up the even keys and the odd keys of each 32 apart, so there a rank's keys are all even or all odd.
        """
        if self._signature.unit is Unit.AMX:
            return (
                patch.start + (rank & -_AMX_RANKS) * STREAMS + (rank >> 1 & 3) * 2 * STREAMS + (rank & 1) + 2 * stream
            )
        if self._signature.is_invariant:
            return patch.start + rank * STREAMS + stream
        return patch.start + rank + (patch.size // STREAMS) * stream

    def find_dots(self, patch: Patch, dots: Matrix) -> None:
        if self._ordered is not None:
            with self._as_the_unit_rounds():
                self._ordered.find(patch, dots)
            return
        at_once = STREAMS if STREAMS * self._rows <= self._signature.target.registers * 5 // 8 else 2
        together, lanes = self._lanes // STREAMS, self._lanes  # rows whose dot products fill a register
        with loop(0, patch.size // STREAMS) as rank, self._passes(self._pages.keys, patch, rank) as step:
            halves = [self._partial_dots(step, slice(first, first + at_once)) for first in range(0, STREAMS, at_once)]
            # For each row, a register in which every fourth lane has a part of the same key's sum.
            parts = [_folded([x for half in halves for x in half[row]], 1)[0] for row in range(self._rows)]
            for row in range(0, self._rows, together):
                group = parts[row : row + together]
                used = len(group) * STREAMS
                group += [group[-1]] * (together - len(group))
                while len(group) > 1:
                    group = _folded(group, STREAMS)
                found = group[0]
                if self._pages.keys.scales_late:
                    found *= joined([scale.splat(1) for scale in step.scales] * together)
                self._dots.store(rank, (step.row + row) * STREAMS, found[:used])
        with loop(0, patch.size // STREAMS) as rank, loop(0, self._signature.block, lanes) as lane:
            found = self._dots.load(rank, lane * STREAMS, STREAMS * lanes)
            for stream in range(STREAMS):
                dots.store(self._key(patch, rank, stream), lane, found[stream::STREAMS])

    def _partial_dots(self, step: _Pass, streams: slice) -> list[list[Value]]:
        """For each row and each two of those streams, a register of partial sums."""
        pool, lanes, in_pairs, tokens = self._pages.keys, self._lanes, self._keys_in_pairs, step.tokens[streams]
        sums = [[Variable(constant(0, F32, lanes)) for _ in tokens] for _ in range(self._rows)]

        def add(first: Index, count: int) -> None:
            loaded = [pool.load(token, step.scales[0], first, count, 2 * lanes) for token in tokens]
            features = [[x.view(F32)] if in_pairs else pool.registers(x) for x in loaded]
            for half, registers in enumerate(zip(*features, strict=True)):
                for row, totals in enumerate(sums):
                    query = self._queries.load(step.row + row, (first + half * lanes) >> in_pairs, lanes)
                    for key, total in zip(registers, totals, strict=True):
                        total.value = (amx.dot if in_pairs else fma)(query, key, total.value)

        self._each_chunk(pool, step.later[streams], add)
        return [_folded([total.value for total in totals], 1) for totals in sums]

    def add_values(self, patch: Patch, weights: Matrix) -> None:
        is_amx = self._signature.unit is Unit.AMX
        with self._as_the_unit_rounds(), loop(0, patch.size // STREAMS) as rank:
            lines = self._weights_of([weights.at(self._key(patch, rank, stream)).pointer for stream in range(STREAMS)])
            with self._passes(self._pages.values, patch, rank) as step:
                self._add_pass(step, lines, self._recent.of(rank & 1 if is_amx else 0))
            with when(
                (rank % _AMX_RANKS).equals(_AMX_RANKS - 1) if is_amx else (rank + 1).equals(patch.size // STREAMS)
            ):
                self._add_recent(1 + is_amx)

    def _as_the_unit_rounds(self) -> AbstractContextManager[None]:
        return flushing_denormals(of_operands=True) if self._signature.unit is Unit.AMX else nullcontext()

    def _weights_of(self, keys: list[Pointer]) -> list[Pointer]:
        """From each stream's weights of one rank to the words that multiply its values."""
        if not self._values_in_pairs and self._signature.unit is not Unit.AMX:
            return keys
        block, words = self._signature.block, self._sweep.products.words
        lines = [key.load(0, block) for key in keys]
        if self._values_in_pairs:
            lines = [words(lines[first : first + 2]) for first in range(0, STREAMS, 2)]
        else:
            lines = [(words([line, line]).view(I32) & -0x10000).view(F32) for line in lines]
        rounded = self._sweep.scratch.matrix("rounded weights", F32, len(lines), block)
        for number, line in enumerate(lines):
            rounded.store(number, 0, line)
        return [rounded.at(number).pointer for number in range(len(lines))]

    def _add_pass(self, step: _Pass, lines: list[Pointer], sums: Matrix) -> None:
        """A chunk's sums stay in registers. The weights would not fit beside them, so each is read where it is used."""
        pool, lanes, in_pairs = self._pages.values, self._lanes, self._values_in_pairs
        lines = [line.offset(step.row) for line in lines]
        if pool.scales_late:
            scaled = self._sweep.scratch.matrix("scaled weights", F32, STREAMS, self._rows)
            for stream, scale in enumerate(step.scales):
                scaled.store(stream, 0, lines[stream].load(0, self._rows) * scale)
                lines[stream] = scaled.at(stream).pointer

        def add(first: Index, used: int) -> None:
            places = [[sums.at(step.row + row, first + at).pointer for at in (0, lanes)] for row in range(self._rows)]
            totals = [[place.load(0, lanes) for place in of_row] for of_row in places]
            loaded = (pool.load(*token, first, used, 2 * lanes) for token in zip(step.tokens, step.scales, strict=True))
            features = map(_paired, loaded, loaded) if in_pairs else map(pool.registers, loaded)
            for line, registers in zip(lines, features, strict=True):
                for row, of_row in enumerate(totals):
                    weight = line.load(row, is_kept_apart=True).splat(lanes)
                    of_row[:] = map(amx.dot if in_pairs else fma, (weight, weight), registers, of_row[:])
            for place, total in zip(chain(*places), chain(*totals), strict=True):
                place.store(0, total)

        self._each_chunk(pool, step.later, add)

    def _add_recent(self, count: int) -> None:
        sums, parts, lanes = self.sums.first, [self._recent.of(part).pointer for part in range(count)], 2 * self._lanes
        with loop(0, self._sweep.rows.size * sums.stride, lanes) as offset:
            first, *others = (part.load(offset, lanes) for part in parts)
            sums.pointer.add(offset, sum(others, first))
            for part in parts:
                part.store(offset, constant(0, F32, lanes))

    @contextmanager
    def _passes(self, pool: Pool, patch: Patch, rank: Value) -> Iterator[_Pass]:
        """Each stream is fetched ahead: after a tile's keys come its values, and then the next tile's keys."""
        heads, ranks, keys = self._heads, patch.size // STREAMS, self._pages.keys
        then, skip = (self._pages.values, 0) if pool is keys else (keys, TILE)

        def in_bytes(source: Pool) -> tuple[Value, ...]:
            size = constant(source.tensor.pointer.kind.size, I64)
            return source.of_head(heads.first).address, source.tensor.strides[1] * size, size, source.offsets.address

        indices = [self._key(patch, rank, stream) for stream in range(STREAMS)]
        own = [pool.of_head(heads.first).offset(pool.offsets.load(key)) for key in indices]
        ahead = rank + (ranks if self._fetches_a_tile_ahead(pool) else minimum(self._ahead, ranks))
        goes_on = ahead < ranks
        base, head_stride, size, offsets = (
            where(goes_on, *x) for x in zip(in_bytes(pool), in_bytes(then), strict=True)
        )
        later_keys = (patch.start + where(goes_on, ahead, ahead - ranks) + ranks * stream for stream in range(STREAMS))
        others = [
            Pointer.at(base + Pointer.at(offsets, I64).load(key + where(goes_on, 0, skip)) * size, I8)
            for key in later_keys
        ]
        with loop(0, heads.number) as head:
            tokens = [token.offset(head * pool.tensor.strides[1]) for token in own]
            scales = [pool.scale(heads.first + head, key) for key in indices]
            later = [token.offset(head * head_stride).view(tokens[0].kind) for token in others]
            with loop(head * heads.rows, (head + 1) * heads.rows, self._rows) as row:
                yield _Pass(row, tokens, scales, later)

    def _fetches_a_tile_ahead(self, pool: Pool) -> bool:
        """Values are in the cache already if they are the keys, or if `OrderedDots` has fetched them."""
        return pool is self._pages.values and (self._signature.v_is_k or self._signature.is_invariant)

    def _each_chunk(self, pool: Pool, later: Sequence[Pointer], visit: Callable[[Index, int], None]) -> None:
        """Two registers of features at a time."""
        # Fetching into the first level is up to a third faster than into the second on Zen 5, and 6% on a Xeon.
        size, level = 2 * self._lanes, 2 if self._fetches_a_tile_ahead(pool) else 1

        def line(first: Index, count: int) -> None:
            for token in later:
                for feature in range(0, count, pool.line):
                    token.prefetch(first + feature, level)
            for at in range(0, count, size):
                visit(first + at, min(count - at, size))

        # A line at a time: LLVM gathers a pass's prefetches into one burst, which stalls the loads behind it.
        in_chunks(pool.dim, max(size, pool.line), line)


def _folded(vectors: Sequence[Value], width: int) -> list[Value]:
    """Half as many vectors: neighbouring groups of `width` lanes are added, by the cheapest shuffles that there are."""
    lanes = vectors[0].lanes
    if width == 1:  # within each group of four lanes
        even = [four + side + lane for four in range(0, lanes, 4) for side in (0, lanes) for lane in (0, 2)]
    else:
        even = [first + lane for first in range(0, 2 * lanes, 2 * width) for lane in range(width)]
    pairs = zip(vectors[::2], vectors[1::2], strict=True)
    return [shuffle(a, b, even) + shuffle(a, b, [lane + width for lane in even]) for a, b in pairs]


def _paired(a: Value, b: Value) -> Sequence[Value]:
    """Words that hold one feature of two tokens: a register of the even features, and one of the odd."""
    picks = ([lane + side for lane in range(odd, a.lanes, 2) for side in (0, a.lanes)] for odd in (0, 1))
    return [shuffle(a, b, lanes).view(F32) for lanes in picks]
