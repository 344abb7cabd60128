"""The plan of `attnloom.schedule.plan`, run inside the kernel. No list of tiles is ever stored.

A first phase fills the span tables and a binary tree of key summaries. Each panel of queries then descends that tree,
skipping every subtree that the bounds prove empty, so its work follows the tiles that it visits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from attnloom.backends.cpu.boxes import Box, look_through, plan_with_boxes
from attnloom.backends.cpu.cuts import write_cuts
from attnloom.backends.cpu.emitter import Emitter, Operands, kind_of
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.memory import Pointer, Scratch, ceil_div
from attnloom.backends.cpu.module import current
from attnloom.backends.cpu.rows import Rows
from attnloom.backends.cpu.signature import CHUNK, SEGMENT, TILE, Signature
from attnloom.backends.cpu.vector import (
    I32,
    I64,
    Index,
    Kind,
    Value,
    Variable,
    ceil_quotient,
    constant,
    fold,
    iota,
    leading_zeros,
    loop,
    maximum,
    minimum,
    trailing_zeros,
    when,
    where,
    while_,
)
from attnloom.expr.bounds import extremes
from attnloom.expr.nodes import (
    BATCH,
    HEAD,
    KV_INDEX,
    Q_INDEX,
    SMALL,
    Array,
    Axes,
    Node,
    Op,
    Type,
    const,
    make,
    substitute,
)
from attnloom.schedule.cuts import Cuts, cuts_of
from attnloom.schedule.plan import Plan, Span

# Bounds take HEAD for the same throughout a tile. Where it is not, this stands for it, as a value of the query's side.
_ROW_HEAD = make(Op.CLIP, Type.INT, (make(Op.LOAD, Type.INT, (Q_INDEX,), Array(-1, "int32")), const(SMALL)))


class Tile(NamedTuple):
    number: Value
    first: Value  # key, or place in a list of gathered keys
    size: Value
    segment: Value  # the same only for the tiles of one


def counting(first: Value, stop: Value, lanes: int) -> Value:
    """`first, first + 1, ...`, held below `stop`."""
    return minimum(iota(lanes) + first.to(I32), stop.to(I32) - 1)


def key_count(signature: Signature, job: Any) -> int:
    """The keys of the job's problem, or their places."""
    return job.problem.kv_len if signature.places is None else job.cut.kv_len  # type: ignore[no-any-return]


def for_bounds(signature: Signature, mask: Node) -> Node:
    return substitute(mask, {HEAD: _ROW_HEAD}) if signature.mixes_heads else mask


def cuts_in(signature: Signature) -> Cuts | None:
    return cuts_of(signature.variant.mask) if signature.is_invariant and not signature.gathers else None


def _recipe_and_boxes(signature: Signature) -> tuple[Plan, tuple[Box, ...]]:
    return plan_with_boxes(for_bounds(signature, signature.scheduled_mask), signature.capture_count)


def _recipe(signature: Signature) -> Plan:
    return _recipe_and_boxes(signature)[0]


def _combine(summary: Node) -> Callable[[Value, Value], Value]:
    return minimum if summary.op is Op.LOW else maximum


def _neutral(summary: Node) -> int:
    return summary.high if summary.op is Op.LOW else summary.low


def _summarise(
    out: Pointer,
    summaries: Sequence[Node],
    emitter: Emitter,
    tokens: Index,
    leaves: Callable[[Value], Mapping[Node, Value]],
) -> None:
    """Store each summary over that many tokens. `leaves` describes a register of them, from its first."""
    lanes = current().target.lanes
    best = [Variable(constant(_neutral(node), kind_of(node), lanes)) for node in summaries]
    with loop(0, tokens, lanes) as token:
        inner = emitter.given(leaves(token))
        for node, so_far in zip(summaries, best, strict=True):
            so_far.value = _combine(node)(so_far.value, inner(node.attr))
    for column, (node, so_far) in enumerate(zip(summaries, best, strict=True)):
        out.store(column, fold(so_far.value, _combine(node)))


def summarise_rows(
    out: Pointer, summaries: Sequence[Node], emitter: Emitter, rows: Rows, first: Index, count: Index
) -> None:
    def leaves(row: Value) -> dict[Node, Value]:
        return {_ROW_HEAD if leaf is HEAD else leaf: x for leaf, x in rows.at(row + first).items()}

    _summarise(out, summaries, emitter, count, leaves)


def _merge(out: Pointer, other: Pointer, summaries: Sequence[Node]) -> None:
    for column, node in enumerate(summaries):
        out.store(column, _combine(node)(out.load(column), other.load(column)))


def loaded(entry: Pointer, summaries: Sequence[Node]) -> dict[Node, Value]:
    return {node: entry.load(column) for column, node in enumerate(summaries)}


def _copy_axes(signature: Signature) -> Axes:
    recipe, cuts = _recipe(signature), cuts_in(signature)
    parts: tuple[Node | Span, ...] = (
        *recipe.kv_summaries,
        *recipe.spans,
        *((*cuts.ids, cuts.is_shown) if cuts else ()),
    )
    return functools.reduce(operator.or_, (part.axes for part in parts), Axes.NONE)


def _copies(axes: Axes, job: Any) -> tuple[int, int]:
    return job.problem.batch if Axes.BATCH in axes else 1, job.problem.heads if Axes.HEAD in axes else 1


class _KeyIndex:
    """The tiles, tree and span tables of one batch entry and head. Those whose keys look alike share them."""

    def __init__(self, signature: Signature, emitter: Emitter) -> None:
        recipe, operands, axes = _recipe(signature), emitter.operands, _copy_axes(signature)
        program, self.cuts, self._columns = operands.program, cuts_in(signature), len(recipe.kv_summaries)
        batch, head = (emitter(leaf).to(I64) if leaf.axes in axes else constant(0, I64) for leaf in (BATCH, HEAD))
        copy = batch * program.integer(lambda job: _copies(axes, job)[1]) + head

        def area(label: str, kind: Kind, count: Callable[[Any], int]) -> Pointer:
            everyone = program.shared(label, kind, lambda job: operator.mul(*_copies(axes, job)) * count(job))
            return everyone.offset(copy * program.integer(count))

        def buckets(job: Any) -> int:
            return recipe.spans[0].shape(1, 1, key_count(signature, job))[2]

        def most_tiles(job: Any) -> int:
            keys = key_count(signature, job)
            return keys if self.cuts and self.cuts.ids else ceil_div(keys, TILE) + bool(self.cuts)

        self._tree = area("key summaries", I64, lambda job: (2 << most_tiles(job).bit_length()) * self._columns)
        self._chunks = area("summaries of chunks", I64, lambda job: most_tiles(job) * (TILE // CHUNK) * self._columns)
        self.has_tables = bool(recipe.kv_summaries or recipe.spans or self.cuts)
        if self.has_tables:
            self.count = area("tile counts", I64, lambda job: 1)
        if self.cuts:
            self.starts, self.segments = (
                area(f"tile {label}", I32, lambda job: most_tiles(job) + 1) for label in ("starts", "segments")
            )
        for span in recipe.spans:
            table = area(f"span table {span.slot}", I32, lambda job: 2 * buckets(job))
            operands.arrays[span.slot] = Tensor(table, tuple(constant(stride, I64) for stride in (0, 0, 2, 1)))
            operands.sizes[span.slot, 2] = program.integer(buckets)

    def entry(self, tile: Value, width: Index) -> Pointer:
        """The summaries of `width` tiles from `tile` on. The tree lies in order: a parent between its children."""
        return self._tree.offset((2 * tile + width - 1) * self._columns)

    def chunk(self, tile: Value, first: Value) -> Pointer:
        """The summaries of the chunk from that key of the tile on."""
        return self._chunks.offset((tile * TILE + first) // CHUNK * self._columns)

    def start(self, tile: Value, kv_len: Value) -> Value:
        """A tile's first key; `kv_len` for those past the end."""
        return minimum(self.starts.load(minimum(tile, self.count.load())) if self.cuts else tile * TILE, kv_len)


def _tree_width(tiles: Value) -> Value:
    return 1 << 64 - leading_zeros(maximum(tiles, 1) - 1)


def write_index_phase(
    program: Program[Any], signature: Signature, first_capture: int, length: Callable[[Value], Value] | None = None
) -> None:
    """The phase that a `Schedule` needs before it, if the mask reads anything about the keys.

    `length` gives a batch entry's keys, if it may have fewer than the problem.
    """
    recipe, axes = _recipe(signature), _copy_axes(signature)
    if not (recipe.kv_summaries or recipe.spans or cuts_in(signature)):
        return
    lanes, summaries = signature.target.lanes, recipe.kv_summaries
    with program.phase(lambda job: operator.mul(*_copies(axes, job))) as worker, worker.tasks() as task:
        heads, operands = program.integer(lambda job: _copies(axes, job)[1]), Operands(program, first_capture)
        kv_len = program.integer(functools.partial(key_count, signature))
        if length is not None and Axes.BATCH in axes:
            kv_len = length(task // heads)
        emitter = Emitter(operands, {}).given({BATCH: task // heads, HEAD: task % heads})
        index = _KeyIndex(signature, emitter)
        for span in recipe.spans:
            table = operands.arrays[span.slot].pointer
            table.fill(0, 2 * operands.sizes[span.slot, 2], 0, 4)
            with loop(0, kv_len) as key:
                inner = emitter.given({KV_INDEX: key})
                bucket = table.offset(inner(span.index[2]).to(I64) * 2)
                for column, value in enumerate(span.values):
                    bucket.store(column, maximum(bucket.load(column), inner(value)))
        tiles = ceil_quotient(kv_len, TILE)
        if index.cuts:
            tiles = write_cuts(index.cuts, emitter, kv_len, index.starts, index.segments)
        index.count.store(0, tiles)
        with loop(0, tiles) as tile:
            start, stop = (index.start(tile + later, kv_len) for later in (0, 1))
            entry = index.entry(tile, 1)
            for column, node in enumerate(summaries):
                entry.store(column, _neutral(node))
            with loop(start, stop, CHUNK) as first:
                chunk = index.chunk(tile, first - start)
                _summarise(chunk, summaries, emitter, CHUNK, lambda key: {KV_INDEX: counting(first + key, stop, lanes)})
                _merge(entry, chunk, summaries)
        half = Variable(1)
        with while_(lambda: half.value < tiles):
            with loop(0, tiles, 2 * half.value) as tile:
                parent, left = index.entry(tile, 2 * half.value), index.entry(tile, half.value)
                for column in range(len(summaries)):
                    parent.store(column, left.load(column))
                with when(tile + half.value < tiles):
                    _merge(parent, index.entry(tile + half.value, half.value), summaries)
            half.value *= 2


class Schedule:
    """The tiles of consecutive keys that one panel must visit."""

    def __init__(
        self, signature: Signature, scratch: Scratch, max_blocks: int, emitter: Emitter, rows: Rows, kv_len: Value
    ) -> None:
        self._recipe, self._boxes = recipe, _ = _recipe_and_boxes(signature)
        self._emitter, self._kv_len, self._index = emitter, kv_len, (index := _KeyIndex(signature, emitter))
        self.tile_count = ceil_quotient(kv_len, TILE)
        self._width = _tree_width(index.count.load() if index.has_tables else self.tile_count)
        if index.cuts:  # requests that share an index may end before it does
            count = Variable(index.count.load())
            with while_(lambda: (count.value > 0) & (index.starts.load(maximum(count.value - 1, 0)) >= kv_len)):
                count.value -= 1
            self.tile_count = count.value
        self._summaries = summaries = (*extremes(Q_INDEX), *recipe.q_summaries)
        self._blocks = scratch.matrix("query summaries", I64, max_blocks, len(summaries))
        self._panel = scratch.array("panel summaries", I64, len(summaries))
        if recipe.mask.op is Op.CONST:
            return
        for column, node in enumerate(summaries):
            self._panel.store(column, _neutral(node))
        with loop(0, rows.size, signature.block) as first:
            entry = self._blocks.at(first // signature.block).pointer
            summarise_rows(entry, summaries, emitter, rows, first, signature.block)
            _merge(self._panel, entry, summaries)

    def tile(self, number: Value) -> Tile:
        index = self._index
        start, stop = (index.start(number + later, self._kv_len) for later in (0, 1))
        return Tile(
            number,
            start,
            stop - start,
            index.segments.load(minimum(number, self.tile_count)).to(I64) if index.cuts else number // SEGMENT,
        )

    def _bounds(self, queries: Pointer, keys: Pointer, start: Value, stop: Value) -> Emitter:
        """From the summaries of some queries, and of the keys `start .. stop - 1`."""
        known = dict(zip(extremes(KV_INDEX), (start, stop - 1), strict=True))
        emitter = self._emitter.given(
            known | loaded(keys, self._recipe.kv_summaries) | loaded(queries, self._summaries)
        )
        for box in self._boxes:
            emitter = emitter.given(look_through(box, emitter))
        return emitter

    def _may_see(self, tile: Value, width: Index) -> Value:
        start, stop = (self._index.start(first, self._kv_len) for first in (tile, tile + width))
        return self._bounds(self._panel, self._index.entry(tile, width), start, stop)(self._recipe.sometimes)

    def first_tile(self) -> Value:
        """The first that some row may see, or `tile_count`."""
        first = Variable(self.tile_count)
        with self._walk(0, lambda: first.value) as tile:
            first.value = tile
        return first.value

    def tiles(self, start: Index = 0, stop: Value | None = None) -> AbstractContextManager[Value]:
        """The number of each tile that some row may see, in order: of all, or of those in `start .. stop - 1`."""
        return self._walk(start, lambda: self.tile_count if stop is None else minimum(stop, self.tile_count))

    @contextmanager
    def _walk(self, start: Index, stop: Callable[[], Value]) -> Iterator[Value]:
        position = Variable(start)

        def widest() -> Value:
            """The largest subtree that starts at the position."""
            return 1 << trailing_zeros(position.value | self._width)

        width = Variable(widest())
        with while_(lambda: (position.value < stop()) & self._emitter.operands.program.goes_on()):
            tile, tiles = position.value, width.value
            may_see = self._may_see(tile, tiles)
            descends = may_see & (tiles > 1)
            position.value = where(descends, tile, tile + tiles)
            width.value = where(descends, tiles >> 1, widest())
            with when(may_see & ~descends):
                yield tile

    def may_see(self, tile: Value) -> Value:
        return self._may_see(tile, 1)

    def classify(self, block: Value, tile: Tile, chunk: Value | None = None) -> tuple[Value, Value]:
        """Whether the block may see a key of the tile, or of the chunk from that key on, and whether it sees all."""
        keys, start, stop = self._index.entry(tile.number, 1), tile.first, tile.first + tile.size
        if chunk is not None:
            keys, start, stop = (
                self._index.chunk(tile.number, chunk),
                start + chunk,
                minimum(start + chunk + CHUNK, stop),
            )
        bounds = self._bounds(self._blocks.at(block).pointer, keys, start, stop)
        return bounds(self._recipe.sometimes), bounds(self._recipe.always)
