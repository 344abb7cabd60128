"""A variant's expressions inside a tile step, where each lane is a row and the keys come one at a time.

What depends on the row alone or on the key alone is computed once per token, into tables.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

from attnloom.backends.cpu.emitter import Emitter, decoded, flat_offset, kind_of
from attnloom.backends.cpu.memory import Pointer, Scratch
from attnloom.backends.cpu.rows import Rows
from attnloom.backends.cpu.signature import TILE, Signature
from attnloom.backends.cpu.vector import (
    BOOL,
    I32,
    I64,
    Index,
    Kind,
    Value,
    Variable,
    any_lane,
    iota,
    loop,
    minimum,
    round_up,
    transposed,
    when,
    while_,
)
from attnloom.expr.nodes import Axes, Node, Op, Type, walk

_MOST_TABLED_STEPS = 256


def _stored_kind(node: Node) -> Kind:
    return I32 if node.type is Type.BOOL else kind_of(node)


def _read(table: Pointer, node: Node, index: Index, lanes: int = 0) -> Value:
    stored = table.load(index, lanes)
    return stored.differs(0) if node.type is Type.BOOL else stored


class Hooks:
    def __init__(self, signature: Signature, scratch: Scratch, roots: Sequence[Node], max_blocks: int) -> None:
        self._row_axes = row_axes = Axes.Q | Axes.HEAD if signature.mixes_heads else Axes.Q
        self._block, self._lanes = signature.block, signature.target.lanes
        pairwise = [node for node in walk(*roots) if self.is_pairwise(node)]
        edge = (*(arg for node in pairwise for arg in node.args), *roots)
        hoisted = [node for node in dict.fromkeys(edge) if not self.is_pairwise(node)]

        def tables(nodes: list[Node], axes: Axes, count: int) -> dict[Node, Pointer]:
            return {node: scratch.array("a table", _stored_kind(node), count) for node in nodes if node.axes & axes}

        self._uniform = [node for node in hoisted if not node.axes & (row_axes | Axes.KV)]
        self._row_tables = tables(hoisted, row_axes, max_blocks * self._block)
        self._key_tables = tables(hoisted, Axes.KV, TILE)
        # Such as `spot[q, step]` in a dot product, which would otherwise be gathered anew for each key.
        looped = (arg for node in pairwise if node.axes & (Axes.KV | Axes.SCORE) for arg in node.args)
        of_rows = [x for x in looped if len(x.steps) == 1 and not x.axes & (Axes.KV | Axes.SCORE)]
        self._step_tables = {
            node: (step, tables([node], row_axes, (step.high + 1) * max_blocks * self._block)[node])
            for node in dict.fromkeys(of_rows)
            for step in node.steps
            if node.axes & row_axes and step.high < _MOST_TABLED_STEPS
        }
        # Reads such as bias[h, q, kv], whose address is a row's part plus a key's part, are fetched a tile at a time.
        reads = [node for node in pairwise if node.op is Op.LOAD and not any(map(self.is_pairwise, node.args))]
        self._staged = tables([node for node in reads if kind_of(node) is not I64], Axes.KV, TILE * self._block)
        self._row_offsets, self._last_line = (scratch.array(x, I64, self._block) for x in ("row offsets", "last line"))

    def is_pairwise(self, node: Node) -> bool:
        """Or inside a loop, where a value cannot be tabled either."""
        return (
            Axes.SCORE in node.axes or (Axes.KV in node.axes and bool(node.axes & self._row_axes)) or bool(node.steps)
        )

    def begin_panel(self, emitter: Emitter, rows: Rows) -> None:
        """`emitter` knows BATCH, and HEAD unless the rows give it."""
        self._emitter = emitter.given({node: emitter(node) for node in self._uniform})
        self._fill(self._row_tables, round_up(rows.size, self._block), rows.at)
        for node, (step, table) in self._step_tables.items():
            with loop(0, round_up(rows.size, self._block), self._lanes) as row:
                emitter = self._emitter.given(rows.at(row))
                with emitter.loop(step, [node]) as inner:
                    first = (row // self._block * (step.high + 1) + inner(step)) * self._block
                    table.store(first + row % self._block, inner(node).splat(self._lanes))

    def begin_tile(self, leaves: Callable[[Value], Mapping[Node, Value]]) -> None:
        """`leaves` describes a register of the tile's keys, from its first."""
        self._fill(self._key_tables, TILE, leaves)

    def _fill(self, tables: dict[Node, Pointer], stop: Index, leaves: Callable[[Value], Mapping[Node, Value]]) -> None:
        if tables:
            with loop(0, stop, self._lanes) as token:
                emitter = self._emitter.given(leaves(token))
                for node, table in tables.items():
                    table.store(token, emitter(node).splat(self._lanes))

    def at_block(self, block: Value, roots: Sequence[Node], start: Index, stop: Value) -> Callable[[Value], Emitter]:
        """Get ready to evaluate `roots` on some keys of the tile; the result gives the emitter for each of them."""
        needed = set(walk(*roots))
        rows = {node: _read(table, node, block * self._block, self._block) for node, table in self._row_tables.items()}

        def at_step(node: Node, number: Value) -> Value:
            step, table = self._step_tables[node]
            return _read(table, node, (block * (step.high + 1) + number) * self._block, self._block)

        emitter = self._emitter.given(
            rows, {x: functools.partial(at_step, x) for x in self._step_tables if x in needed}
        )
        staged = {node: table for node, table in self._staged.items() if node in needed}
        for load, table in staged.items():
            self._stage(load, table, emitter, start, stop)

        def at_key(key: Value) -> Emitter:
            keys = {node: _read(table, node, key) for node, table in self._key_tables.items() if node in needed}
            return emitter.given(
                keys | {node: _read(table, node, key * self._block, self._block) for node, table in staged.items()}
            )

        return at_key

    def _stage(self, load: Node, table: Pointer, emitter: Emitter, start: Index, stop: Value) -> None:
        """Fill `table[key, row]`: by loading rows and transposing where keys are neighbours, else by gathering."""
        array, lanes = emitter.operands.array(load), self._lanes

        def offset(of_keys: bool, value: Callable[[Node], Value]) -> Value:
            axes = [axis for axis, index in enumerate(load.args) if (Axes.KV in index.axes) is of_keys]
            return flat_offset([value(load.args[axis]) for axis in axes], [array.strides[axis] for axis in axes])

        def converted(stored: Value) -> Value:
            value = decoded(stored, load)
            return stored.unsigned(I32) if value.kind is BOOL else value

        self._row_offsets.store(0, offset(False, emitter).splat(self._block))
        # The keys of a block read the same entries, which are gathered once.
        key, last_place, last_line = Variable(start), Variable(-(2**63)), self._last_line.view(table.kind)
        with while_(lambda: key.value < stop):
            first = minimum(key.value, TILE - lanes)
            offsets = offset(True, lambda index: self._key_tables[index].load(first, lanes))
            entries, is_scattered = (
                array.pointer.offset(offsets[0]),
                any_lane(offsets.differs(iota(lanes) + offsets[0])),
            )
            with when(~is_scattered), loop(0, self._block, lanes) as row:
                lines = [converted(entries.load(self._row_offsets.load(row + line), lanes)) for line in range(lanes)]
                for line, x in enumerate(transposed(lines)):
                    table.store((first + line) * self._block + row, x)
            with when(is_scattered), loop(first, first + lanes) as one:
                place = offset(True, lambda index: self._key_tables[index].load(one))
                with when(place.differs(last_place.value)), loop(0, self._block, lanes) as row:
                    last_line.store(
                        row, converted(array.pointer.offset(place).gather(self._row_offsets.load(row, lanes)))
                    )
                last_place.value = place
                table.store(one * self._block, last_line.load(0, self._block))
            key.value = first + lanes
