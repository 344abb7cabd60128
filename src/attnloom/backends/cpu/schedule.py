"""The plan of `attnloom.schedule.plan`, run inside the kernel. No list of tiles is ever stored.

A first phase fills the span tables and a binary tree of key summaries. Each panel of queries then descends that tree,
skipping every subtree that the bounds prove empty, so its work follows the tiles that it visits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from attnloom.backends.cpu.emitter import Emitter, Operands, kind_of
from attnloom.backends.cpu.hooks import Rows, counting
from attnloom.backends.cpu.launch import Job, Program, Tensor
from attnloom.backends.cpu.memory import Pointer, Scratch, ceil_div
from attnloom.backends.cpu.module import current
from attnloom.backends.cpu.signature import BLOCK, TILE, Signature
from attnloom.backends.cpu.vector import (
    I32,
    I64,
    Index,
    Kind,
    Value,
    Variable,
    constant,
    fold,
    loop,
    maximum,
    minimum,
    trailing_zeros,
    when,
    where,
    while_,
)
from attnloom.expr.bounds import extremes
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Axes, Node, Op
from attnloom.schedule.plan import Plan, plan


def _combine(summary: Node) -> Callable[[Value, Value], Value]:
    return minimum if summary.op is Op.LOW else maximum


def _neutral(summary: Node) -> int:
    return summary.high if summary.op is Op.LOW else summary.low


def _summarise(
    out: Pointer,
    summaries: Sequence[Node],
    emitter: Emitter,
    tokens: int,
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


def _merge(out: Pointer, other: Pointer, summaries: Sequence[Node]) -> None:
    for column, node in enumerate(summaries):
        out.store(column, _combine(node)(out.load(column), other.load(column)))


def _loaded(entry: Pointer, summaries: Sequence[Node]) -> dict[Node, Value]:
    return {node: entry.load(column) for column, node in enumerate(summaries)}


def _tree_width(job: Job) -> int:
    """The number of tiles, rounded up to a power of two."""
    return 1 << (ceil_div(job.problem.kv_len, TILE) - 1).bit_length()


def _copy_axes(recipe: Plan) -> Axes:
    axes = [summary.axes for summary in recipe.kv_summaries] + [span.axes for span in recipe.spans]
    return functools.reduce(operator.or_, axes, Axes.NONE)


def _copies(recipe: Plan, job: Job) -> tuple[int, int]:
    axes = _copy_axes(recipe)
    return job.problem.batch if Axes.BATCH in axes else 1, job.problem.heads if Axes.HEAD in axes else 1


class _KeyIndex:
    """The tree and the span tables of one batch entry and head. Those whose keys look alike share them."""

    def __init__(self, recipe: Plan, operands: Operands, batch: Value, head: Value) -> None:
        program, axes, zero = operands.program, _copy_axes(recipe), constant(0, I64)
        heads = program.integer(lambda job: _copies(recipe, job)[1])
        copy = (batch if Axes.BATCH in axes else zero) * heads + (head if Axes.HEAD in axes else zero)

        def area(label: str, kind: Kind, count: Callable[[Job], int]) -> Pointer:
            everyone = program.shared(label, kind, lambda job: operator.mul(*_copies(recipe, job)) * count(job))
            return everyone.offset(copy * program.integer(count))

        def buckets(job: Job) -> int:
            return recipe.spans[0].shape(1, 1, job.problem.kv_len)[2]

        self._columns = len(recipe.kv_summaries)
        self._tree = area("key summaries", I64, lambda job: 2 * _tree_width(job) * len(recipe.kv_summaries))
        self.width = program.integer(_tree_width)
        for span in recipe.spans:
            table = area(f"span table {span.slot}", I32, lambda job: 2 * buckets(job))
            operands.arrays[span.slot] = Tensor(table, tuple(constant(stride, I64) for stride in (0, 0, 2, 1)))
            operands.sizes[span.slot, 2] = program.integer(buckets)

    def entry(self, tile: Value, width: Index) -> Pointer:
        """The summaries of `width` tiles from `tile` on. The tree lies in order: a parent between its children."""
        return self._tree.offset((2 * tile + width - 1) * self._columns)


def write_index_phase(program: Program[Any], signature: Signature, first_capture: int) -> None:
    """The phase that a `Schedule` needs before it, if the mask reads anything about the keys."""
    recipe = plan(signature.variant.mask, signature.capture_count)
    if not recipe.kv_summaries and not recipe.spans:
        return
    lanes, summaries = signature.target.lanes, recipe.kv_summaries
    with program.phase(lambda job: operator.mul(*_copies(recipe, job))) as worker, worker.tasks() as task:
        heads, kv_len = (
            program.integer(lambda job: _copies(recipe, job)[1]),
            program.integer(lambda job: job.problem.kv_len),
        )
        operands = Operands(program, first_capture)
        index = _KeyIndex(recipe, operands, task // heads, task % heads)
        emitter = Emitter(operands, {}).given({BATCH: task // heads, HEAD: task % heads})
        for span in recipe.spans:
            table = operands.arrays[span.slot].pointer
            table.fill(0, 2 * operands.sizes[span.slot, 2], 0, 4)
            with loop(0, kv_len) as key:
                inner = emitter.given({KV_INDEX: key})
                bucket = table.offset(inner(span.index[2]).to(I64) * 2)
                for column, value in enumerate(span.values):
                    bucket.store(column, maximum(bucket.load(column), inner(value)))
        tiles = (kv_len + (TILE - 1)) // TILE
        with loop(0, tiles) as tile:
            _summarise(
                index.entry(tile, 1),
                summaries,
                emitter,
                TILE,
                lambda key: {KV_INDEX: counting(tile * TILE + key, kv_len, lanes)},
            )
        half = Variable(1)
        with while_(lambda: half.value < index.width):
            with loop(0, tiles, 2 * half.value) as tile:
                parent, left = index.entry(tile, 2 * half.value), index.entry(tile, half.value)
                for column in range(len(summaries)):
                    parent.store(column, left.load(column))
                with when(tile + half.value < tiles):
                    _merge(parent, index.entry(tile + half.value, half.value), summaries)
            half.value *= 2


class Schedule:
    """The tiles that one panel must visit. All of its rows have one batch entry, and one head if the mask reads it."""

    def __init__(
        self, signature: Signature, scratch: Scratch, max_blocks: int, emitter: Emitter, rows: Rows, kv_len: Value
    ) -> None:
        self._recipe = recipe = plan(signature.variant.mask, signature.capture_count)
        self._emitter, self._kv_len = emitter, kv_len
        self._index = _KeyIndex(recipe, emitter.operands, emitter(BATCH).to(I64), emitter(HEAD).to(I64))
        self._summaries = summaries = (*extremes(Q_INDEX), *recipe.q_summaries)
        self._blocks = scratch.matrix("query summaries", I64, max_blocks, len(summaries))
        self._panel = scratch.array("panel summaries", I64, len(summaries))
        if not signature.variant.has_mask:
            return
        for column, node in enumerate(summaries):
            self._panel.store(column, _neutral(node))
        with loop(0, rows.size, BLOCK) as first:
            entry, lanes = self._blocks.at(first // BLOCK).pointer, signature.target.lanes
            _summarise(entry, summaries, emitter, BLOCK, lambda row: rows.at(first + row, lanes))
            _merge(self._panel, entry, summaries)

    def _bounds(self, queries: Pointer, tile: Value, width: Index, part: tuple[Value, Value] | None = None) -> Emitter:
        (first, last), (start, stop) = extremes(KV_INDEX), part or (tile * TILE, (tile + width) * TILE)
        keys = {first: start, last: minimum(stop, self._kv_len) - 1}
        keys |= _loaded(self._index.entry(tile, width), self._recipe.kv_summaries)
        return self._emitter.given(keys | _loaded(queries, self._summaries))

    def first_tile(self, stop: Value) -> Value:
        """The first that some row may see, or `stop`."""
        first = Variable(stop)
        with self._walk(0, lambda: first.value) as tile:
            first.value = tile
        return first.value

    def tiles(self, start: Index, stop: Value) -> AbstractContextManager[Value]:
        """Each tile in `start .. stop - 1`, in order, that some row may see."""
        return self._walk(start, lambda: stop)

    @contextmanager
    def _walk(self, start: Index, stop: Callable[[], Value]) -> Iterator[Value]:
        position = Variable(start)

        def widest() -> Value:
            """The largest subtree that starts at the position."""
            return 1 << trailing_zeros(position.value | self._index.width)

        width = Variable(widest())
        with while_(lambda: position.value < stop()):
            tile, tiles = position.value, width.value
            may_see = self._bounds(self._panel, tile, tiles)(self._recipe.sometimes)
            descends = may_see & (tiles > 1)
            position.value = where(descends, tile, tile + tiles)
            width.value = where(descends, tiles >> 1, widest())
            with when(may_see & ~descends):
                yield tile

    def may_see(self, tile: Value) -> Value:
        return self._bounds(self._panel, tile, 1)(self._recipe.sometimes)

    def classify(self, block: Value, tile: Value, part: tuple[Value, Value] | None = None) -> tuple[Value, Value]:
        """Whether the block may see a key of the tile, or of a range within it, and whether it surely sees them all."""
        bounds = self._bounds(self._blocks.at(block).pointer, tile, 1, part)
        return bounds(self._recipe.sometimes), bounds(self._recipe.always)
