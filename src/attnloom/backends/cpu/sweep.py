"""What both passes do with a panel of queries: visit its key tiles, and for each the blocks that see some of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from attnloom.backends.cpu.emitter import Emitter
from attnloom.backends.cpu.hooks import Hooks, Rows
from attnloom.backends.cpu.lookahead import Lookahead
from attnloom.backends.cpu.memory import Matrix, Scratch
from attnloom.backends.cpu.products import Products, Source
from attnloom.backends.cpu.schedule import Schedule
from attnloom.backends.cpu.signature import BLOCK, TILE, Signature
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    Index,
    Value,
    Variable,
    any_lane,
    constant,
    leading_zeros,
    loop,
    maximum,
    minimum,
    round_up,
    trailing_zeros,
    when,
    where,
)
from attnloom.expr.nodes import Axes, Node

_CHUNK = 32  # keys of a partial tile that are bounded together before their pairs are tested


class Tile(NamedTuple):
    number: Value
    first: Value  # key
    size: Value  # keys; below TILE only at the end


class Patch(NamedTuple):
    """One block of rows against the keys `start .. stop - 1` of a tile. Both are multiples of the products' granule."""

    tile: Tile
    block: Value
    start: Value
    stop: Value
    is_partial: Value
    is_first: Value  # for this block

    @property
    def size(self) -> Value:
        return self.stop - self.start


class TileBuffer:
    """The keys or values of one tile, copied into the layouts that products read.

    The copy gives every source the same short strides, and each block of the panel shares its cost.
    """

    def __init__(
        self, products: Products, scratch: Scratch, label: str, dim: int, *, is_summed: bool, is_dotted: bool = False
    ) -> None:
        """A product may sum over the tokens (`is_summed`), or over the features; `is_dotted` asks for both."""
        self._products, self._dim, self._is_summed = products, dim, is_summed
        width = products.width(dim)
        self.rows = self._pairs = products.buffer(scratch, label, TILE, width // products.pair)
        self._is_paired = (is_dotted or not is_summed) if products.pairs_rows else is_summed and products.pair == 2
        if self._is_paired:
            self._pairs = products.buffer(scratch, label, TILE // 2, 2 * width // products.pair)
        self._by_token = (self.rows.view(F64) if products.pairs_rows else self._pairs).flipped()
        if is_summed and products.unit is Unit.AMX:  # tiles cannot be read down their columns
            self._by_token = products.buffer(scratch, label, width, TILE // 2)

    def load(self, source: Source, count: Value) -> None:
        products = self._products
        padded = round_up(count, products.granule)
        if products.pairs_rows and not self._is_summed:
            products.load_row_pairs(self._pairs, source, self._dim, count, padded)
            return
        products.load(self.rows, source, self._dim, count, padded)
        if self._is_paired:
            products.pair_tokens(self._pairs, self.rows, padded, self._dim)
        if self._is_summed and products.unit is Unit.AMX:
            products.transpose(self._by_token, self._pairs, padded >> 1, products.width(self._dim))

    def by_feature(self, start: Value) -> Matrix:
        """The left operand `[token, feature]`, from that token on."""
        return self._pairs.view(F64).at(start >> 1) if self._products.pairs_rows else self.rows.at(start)

    def by_token(self, start: Value) -> Matrix:
        """The left operand `[feature, token]`, from that token on."""
        return self._by_token.at(0, start >> (self._products.pair - 1))


class Sweep:
    def __init__(
        self,
        signature: Signature,
        scratch: Scratch,
        max_blocks: int,
        emitter: Emitter,
        rows: Rows,
        kv_len: Value,
        extra_roots: Sequence[Node] = (),
        row_axes: Axes = Axes.Q,
    ) -> None:
        """`emitter` knows BATCH and HEAD. `extra_roots` will be evaluated on pairs, besides the variant."""
        self.signature, self.scratch, self.max_blocks, self.rows = signature, scratch, max_blocks, rows
        self.products, self.program = Products(signature), emitter.operands.program
        self.block_count = (rows.size + (BLOCK - 1)) // BLOCK
        self._kv_len, variant = kv_len, signature.variant
        self.schedule = Schedule(signature, scratch, max_blocks, emitter, rows, kv_len)
        self.hooks = Hooks(scratch, (variant.mask, variant.score, variant.keep, *extra_roots), max_blocks, row_axes)
        self.hooks.begin_panel(emitter, rows)
        self._visible = scratch.array("visible rows", I32, TILE)  # for each key, a bit for each row
        self.lookahead = Lookahead()
        self._started = scratch.array("started blocks", I8, max_blocks)
        self._started.fill(0, self.block_count, 0)

    def rows_in(self, block: Value) -> Value:
        return minimum(self.rows.size - block * BLOCK, BLOCK)

    def has_started(self, block: Value) -> Value:
        return self._started.load(block).differs(0)

    @contextmanager
    def tiles(self, start: Index = 0, stop: Value | None = None) -> Iterator[Tile]:
        """The tiles that the bounds cannot rule out, in order: all of them, or those numbered `start .. stop - 1`."""
        stop = (self._kv_len + (TILE - 1)) // TILE if stop is None else stop
        with self.schedule.tiles(start, stop) as number:
            tile = Tile(number, number * TILE, minimum(self._kv_len - number * TILE, TILE))
            self.hooks.begin_tile(tile.first, tile.size)
            self._is_loaded = Variable(constant(0, BOOL))
            yield tile

    @property
    def was_seen(self) -> Value:
        """Whether the current tile has had a patch."""
        return self._is_loaded.value

    @contextmanager
    def patches(self, tile: Tile, load: Callable[[], None]) -> Iterator[Patch]:
        """The blocks that see a key of the tile, each narrowed to the keys that it sees. `load` precedes the first."""
        with loop(0, self.block_count) as block:
            sometimes, always = self.schedule.classify(block, tile.number)
            start, stop = Variable(0), Variable(where(always, tile.size, 0))
            if self.signature.variant.has_mask:
                with when(sometimes & ~always):
                    start.value, stop.value = self._scan(block, tile)
            with when(start.value < stop.value):
                with when(~self.was_seen):
                    load()
                    self._is_loaded.value = 1
                is_first, granule = ~self.has_started(block), self.products.granule
                self._started.store(block, 1)
                yield Patch(tile, block, start.value & -granule, round_up(stop.value, granule), ~always, is_first)

    def _scan(self, block: Value, tile: Tile) -> tuple[Value, Value]:
        """Evaluate the mask into bits, and return the range of keys that some row sees."""
        mask = self.signature.variant.mask
        at_key = self.hooks.at_block(block, [mask], 0, tile.size)
        start, stop = Variable(TILE), Variable(0)
        with loop(0, tile.size, _CHUNK) as first:
            last = minimum(first + _CHUNK, tile.size)
            sometimes, always = self.schedule.classify(block, tile.number, (tile.first + first, tile.first + last))
            self._visible.store(first, where(always, constant(-1, I32), 0).splat(_CHUNK))
            with when(sometimes & ~always), loop(first, last) as key:
                self._visible.store(key, at_key(key)(mask).splat(BLOCK).view(I32))
            seen = self._visible.load(first, _CHUNK).differs(0).view(I32).unsigned(I64) & (1 << last - first) - 1
            start.value = where(seen.differs(0), minimum(start.value, first + trailing_zeros(seen)), start.value)
            stop.value = where(seen.differs(0), first + 64 - leading_zeros(seen), stop.value)
        return start.value, stop.value

    def hide(self, scores: Matrix, patch: Patch) -> None:
        """Put -inf wherever the mask or the end of the keys hides a pair, whatever was there."""
        last = minimum(patch.stop, patch.tile.size)
        if self.signature.variant.has_mask:
            with (
                when(patch.is_partial),
                loop(patch.start & -_CHUNK, last, _CHUNK) as first,
                when(any_lane(self._visible.load(first, _CHUNK).differs(-1))),
                loop(maximum(first, patch.start), minimum(first + _CHUNK, last)) as key,
            ):
                is_visible = self._visible.load(key).view(BOOL)
                scores.store(key, 0, where(is_visible, scores.load(key, 0, BLOCK), -math.inf))
        with loop(last, patch.stop) as key:
            scores.store(key, 0, constant(-math.inf, F32, BLOCK))
