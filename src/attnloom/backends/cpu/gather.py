"""The keys that one panel sees, as a list: those that the mask's bounds find, and then those that a selection names.

Each part ascends and has no repeats. The time that it takes follows its length, and not that of the sequence.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from attnloom.backends.cpu.emitter import Emitter
from attnloom.backends.cpu.memory import Pointer, Scratch
from attnloom.backends.cpu.rows import Rows
from attnloom.backends.cpu.schedule import Schedule, Tile, counting, for_bounds, key_count, loaded, summarise_rows
from attnloom.backends.cpu.signature import LISTED, SEGMENT, TILE, Lists, Signature
from attnloom.backends.cpu.vector import (
    I32,
    I64,
    Index,
    Value,
    Variable,
    any_lane,
    ceil_quotient,
    iota,
    loop,
    maximum,
    minimum,
    trailing_zeros,
    when,
    where,
    while_,
)
from attnloom.expr.bounds import Bounds
from attnloom.expr.nodes import BATCH, FALSE, HEAD, KV_INDEX, Q_INDEX, TRUE, Axes, Node, Op, side, substitute, walk


@functools.lru_cache(maxsize=256)
def _may_see_key(mask: Node) -> tuple[Node, tuple[Node, ...]]:
    """Whether some query of a tile may see one key, and the summaries of the queries that this takes."""
    sometimes = Bounds(mask)[mask].high
    summaries = [node for node in walk(sometimes) if node.op in (Op.LOW, Op.HIGH)]
    of_key = {node: node.attr for node in summaries if side(node) is Axes.KV}
    return substitute(sometimes, of_key), tuple(node for node in summaries if node not in of_key)


class _Marks:
    """A set of numbers, as bits. A second level says which words hold any, so the rest are never cleared or read."""

    def __init__(self, words: Pointer, limit: Value) -> None:
        self._count = ceil_quotient(limit, 64 * 64)
        self._upper, self._words = words, words.offset(self._count)
        self._upper.fill(0, self._count, 0)

    @staticmethod
    def size(limit: int) -> int:
        return limit // 64 + limit // (64 * 64) + 2

    def _word(self, number: Value) -> Value:
        is_used = (self._upper.load(number >> 12) >> (number >> 6 & 63) & 1).differs(0)
        return where(is_used, self._words.load(number >> 6), 0)

    def add(self, number: Value) -> None:
        self._words.store(number >> 6, self._word(number) | 1 << (number & 63))
        self._upper.store(number >> 12, self._upper.load(number >> 12) | 1 << (number >> 6 & 63))

    def has(self, number: Value) -> Value:
        return (self._word(number) >> (number & 63) & 1).differs(0)

    @contextmanager
    def each(self) -> Iterator[Value]:
        with (
            loop(0, self._count) as upper,
            _set_bits(self._upper.load(upper), upper << 6) as word,
            _set_bits(self._words.load(word), word << 6) as number,
        ):
            yield number


@contextmanager
def _set_bits(word: Value, first: Value) -> Iterator[Value]:
    rest = Variable(word)
    with while_(lambda: rest.value.differs(0)):
        yield first + trailing_zeros(rest.value)
        rest.value &= rest.value - 1


class KeyList:
    """With `signature.lists`, the job has a `selection`, and the panel's rows share a list."""

    def __init__(
        self, signature: Signature, scratch: Scratch, emitter: Emitter, rows: Rows, schedule: Schedule, kv_len: Value
    ) -> None:
        self._signature, self._scratch, self._emitter, self._rows = signature, scratch, emitter, rows
        self._program, self._lanes, self._kv_len = emitter.operands.program, signature.target.lanes, kv_len
        self._keys = self._tokens = self._array("gathered keys")
        self._count = Variable(0)
        marks = None if signature.lists is None else self._mark(signature.lists)
        if signature.scheduled_mask is not FALSE:
            self._add_scheduled(schedule, marks)
        self._first_listed = self._count.value
        if signature.lists is not None and marks is not None:
            self._add_listed(signature.lists, marks)
        self.count = self._count.value
        with when(self.count > 0):
            self._keys.fill(self.count, self.count + TILE, self._keys.load(self.count - 1), self._lanes)
        if signature.places is not None:
            self._tokens = self._array("gathered tokens")
            with loop(0, self.count, self._lanes) as first:
                token = emitter.given({KV_INDEX: self._keys.load(first, self._lanes)})(signature.places.kv_token)
                self._tokens.store(first, maximum(token, 0))

    def _array(self, label: str) -> Pointer:
        signature, spare = self._signature, TILE + self._lanes
        return self._program.private(label, I32, lambda job: key_count(signature, job) + spare)

    def _mark(self, lists: Lists) -> _Marks:
        program, rows, integer = self._program, self._rows, self._program.integer
        self._block = integer(lambda job: min(job.selection.block, job.problem.kv_len))
        limit = ceil_quotient(self._kv_len, self._block)
        marks = _Marks(program.private("listed blocks", I64, lambda job: _Marks.size(job.problem.kv_len)), limit)
        slot, dtype = lists.array
        array = self._emitter.operands.capture(slot, dtype, 0).pointer
        row = rows.at(0, 0)[Q_INDEX].to(I64) // integer(lambda job: job.selection.q_block)
        row += where(program.flag(lambda job: job.selection.by_token), rows.first_token, 0)
        indices = (
            self._emitter(BATCH),
            rows.head(0) // integer(lambda job: job.selection.heads),
            minimum(row, integer(lambda job: job.selection.rows - 1)),
        )
        strides = [integer(lambda job, axis=axis: job.selection.strides[axis]) for axis in range(4)]  # type: ignore[misc]
        first = sum(map(Value.__mul__, strides, indices), integer(lambda job: job.selection.offset))
        with loop(0, integer(lambda job: job.selection.count)) as number:
            entry = array.load(first + number * strides[3])
            entry = entry.unsigned(I64) if dtype.startswith("uint") else entry.to(I64)
            with when((entry >= 0) & (entry < limit)):
                marks.add(entry)
        return marks

    def _tester(self, mask: Node) -> tuple[Emitter, Node]:
        """With KV_INDEX, the emitter's value of the node says whether a row may see that key."""
        lists, rows = self._signature.lists, self._rows
        if lists is not None and lists.is_uniform:
            return self._emitter.given(rows.at(0, 0) | {HEAD: rows.head(0)}), mask
        may_see, summaries = _may_see_key(for_bounds(self._signature, mask))
        values = self._scratch.array("summaries for gathering", I64, len(summaries))
        summarise_rows(values, summaries, self._emitter, rows, 0, rows.size)
        return self._emitter.given(loaded(values, summaries)), may_see

    def _append(self, keys: Value, is_kept: Value) -> None:
        with when(any_lane(is_kept)):
            self._count.value = self._keys.compress(self._count.value, keys, is_kept)

    def _add_scheduled(self, schedule: Schedule, marks: _Marks | None) -> None:
        emitter, may_see = self._tester(self._signature.scheduled_mask)
        with schedule.tiles() as number:
            tile = schedule.tile(number)
            with loop(0, tile.size, self._lanes) as key:
                keys = counting(tile.first + key, self._kv_len, self._lanes)
                exists = iota(self._lanes) < (tile.size - key).to(I32)
                self._append(keys, exists & emitter.given({KV_INDEX: keys})(may_see))
        if marks is not None:
            count, self._count.value = self._count.value, 0
            with loop(0, count) as place:
                self._keys.store(self._count.value, key := self._keys.load(place))
                self._count.value += (~marks.has((key // self._block.to(I32)).to(I64))).to(I64)

    def _add_listed(self, lists: Lists, marks: _Marks) -> None:
        lanes = self._lanes
        with marks.each() as block:
            first = block * self._block
            count = minimum(self._kv_len - first, self._block)
            with loop(0, count, lanes) as key:
                self._keys.store(self._count.value + key, iota(lanes) + (first + key).to(I32))
            self._count.value += count
        if lists.within is TRUE:
            return
        emitter, may_see = self._tester(lists.within)
        count, self._count.value = self._count.value, self._first_listed
        with loop(self._first_listed, count, lanes) as place:
            exists = iota(lanes) < (count - place).to(I32)
            keys = where(exists, self._keys.load(place, lanes), 0)
            self._append(keys, exists & emitter.given({KV_INDEX: keys})(may_see))

    @contextmanager
    def tiles(self) -> Iterator[Tile]:
        with loop(0, ceil_quotient(self.count, TILE)) as number, when(self._program.goes_on()):
            yield Tile(number, number * TILE, minimum(self.count - number * TILE, TILE), number // SEGMENT)

    def leaves(self, first: Value) -> dict[Node, Value]:
        """Of a register of keys from that place on. Past the end, the last is repeated."""
        is_listed = counting(first, self.count, self._lanes) >= self._first_listed.to(I32)
        return {KV_INDEX: self._keys.load(first, self._lanes), LISTED: is_listed}

    def token(self, place: Index) -> Value:
        """The key's row in the arrays."""
        return self._tokens.load(place).to(I64)
