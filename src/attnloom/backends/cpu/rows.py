"""The rows of a panel: the query and the head of each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from attnloom.backends.cpu.emitter import Emitter
from attnloom.backends.cpu.memory import Scratch, ceil_div
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.vector import BOOL, I32, I64, Index, Value, constant, loop, maximum, minimum, round_up
from attnloom.expr.nodes import HEAD, Q_INDEX, Node


class Rows:
    """Up to the end of its block, the last row is repeated."""

    def __init__(
        self,
        signature: Signature,
        scratch: Scratch,
        max_blocks: int,
        emitter: Emitter,
        size: Value,
        query_and_head: Callable[[Value], tuple[Value, Value]],
        first_token: Index = 0,
    ) -> None:
        """`first_token` is where a paged request's queries begin in q."""
        self._signature, self._lanes, self.size, self.first_token = signature, signature.target.lanes, size, first_token
        self._queries, self._heads, self._tokens = (
            scratch.array(f"{label} of rows", I32, max_blocks * signature.block)
            for label in ("queries", "heads", "tokens")
        )
        with loop(0, round_up(size, signature.block)) as row:
            for table, x in zip((self._queries, self._heads), query_and_head(minimum(row, size - 1)), strict=True):
                table.store(row, x)
        if signature.places is None:
            self._tokens = self._queries
            return
        with loop(0, round_up(size, signature.block), self._lanes) as row:
            self._tokens.store(row, emitter.given(self.at(row))(signature.places.q_token).splat(self._lanes))

    def at(self, first: Index, lanes: int | None = None) -> dict[Node, Value]:
        """The leaves that differ between rows, for a register of them."""
        tables = (
            {Q_INDEX: self._queries, HEAD: self._heads} if self._signature.mixes_heads else {Q_INDEX: self._queries}
        )
        return {leaf: table.load(first, self._lanes if lanes is None else lanes) for leaf, table in tables.items()}

    def head(self, row: Index, lanes: int = 0) -> Value:
        return self._heads.load(row, lanes)

    def token(self, row: Index) -> Value:
        """The row's query in the arrays. Padding has any."""
        token = self._tokens.load(row).to(I64)
        return token if self._signature.places is None else maximum(token, 0)

    def exists(self, row: Index) -> Value:
        return constant(1, BOOL) if self._signature.places is None else self._tokens.load(row) >= 0


class Shape(NamedTuple):
    """A panel is some consecutive heads of some consecutive queries, which all lie in one run."""

    heads: Value
    queries: Value
    run: Value  # the queries that share a list of keys, or else all

    def panels(self, q_len: Value) -> Value:
        return panel_count(q_len, self.queries, self.run)  # type: ignore[arg-type, return-value]

    def first_and_count(self, number: Value, q_len: Value) -> tuple[Value, Value]:
        """Of the queries of that panel."""
        in_run = (self.run + self.queries - 1) // self.queries
        start = number // in_run * self.run
        first = start + number % in_run * self.queries
        return first, minimum(minimum(start + self.run, q_len) - first, self.queries)

    def rows(self, signature: Signature, first: Value, first_head: Value) -> Callable[[Value], tuple[Value, Value]]:
        """From a row to its query and its head."""
        if not signature.mixes_heads:
            return lambda row: (first + row, first_head)
        heads = self.heads.to(I32)
        return lambda row: (first + row.to(I32) // heads, first_head + row.to(I32) % heads)


def panel_count(q_len: int, queries: int, run: int) -> int:
    """On the host, or on a kernel's values."""
    return q_len // run * ((run + queries - 1) // queries) + (q_len % run + queries - 1) // queries


def largest_divisor(count: int, most: int) -> int:
    return next(count // parts for parts in range(ceil_div(count, most), count + 1) if count % parts == 0)
