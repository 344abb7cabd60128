"""What every pass does with a panel of queries: visit its key tiles, and for each the blocks that see some of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from attnloom.backends.cpu.emitter import Emitter
from attnloom.backends.cpu.gather import KeyList
from attnloom.backends.cpu.hooks import Hooks
from attnloom.backends.cpu.lookahead import Lookahead
from attnloom.backends.cpu.memory import Matrix, Scratch
from attnloom.backends.cpu.products import Products, Source
from attnloom.backends.cpu.rows import Rows
from attnloom.backends.cpu.schedule import Schedule, Tile, counting
from attnloom.backends.cpu.signature import CHUNK, TILE, Signature
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import (
    BOOL,
    F32,
    F64,
    I8,
    I32,
    I64,
    INTEGERS,
    Index,
    Value,
    Variable,
    any_lane,
    ceil_quotient,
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
from attnloom.expr.nodes import KV_INDEX, Node

__all__ = ["Patch", "Sweep", "Tile", "TileBuffer"]

_LEAST_GAP = 12  # hidden keys that are worth ending a patch for


class Patch(NamedTuple):
    """One block of rows against the keys `start .. stop - 1` of a tile. Both are multiples of the products' granule."""

    tile: Tile
    block: Value
    start: Value
    stop: Value
    seen: tuple[Value, Value]  # `start` and `stop` before they were rounded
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
    ) -> None:
        """`emitter` knows BATCH, and HEAD unless rows mix heads. `extra_roots` will be evaluated on pairs too."""
        self.signature, self.scratch, self.max_blocks, self.rows = signature, scratch, max_blocks, rows
        self.products, self.program = Products(signature), emitter.operands.program
        self.block_count, variant = ceil_quotient(rows.size, signature.block), signature.variant
        self.schedule = Schedule(signature, scratch, max_blocks, emitter, rows, kv_len)
        self.gathered = KeyList(signature, scratch, emitter, rows, self.schedule, kv_len) if signature.gathers else None
        self.hooks = Hooks(signature, scratch, (variant.mask, variant.score, variant.keep, *extra_roots), max_blocks)
        self.hooks.begin_panel(emitter, rows)
        self._visible = scratch.array("visible rows", INTEGERS[signature.block], TILE)  # a bit for each, for each key
        self._runs = scratch.matrix("runs of keys", I64, TILE // CHUNK, 2)  # the start and the stop of each patch
        self.lookahead = Lookahead(signature)
        self._started = scratch.array("started blocks", I8, max_blocks)
        self._started.fill(0, self.block_count, 0)

    def rows_in(self, block: Value) -> Value:
        return minimum(self.rows.size - block * self.signature.block, self.signature.block)

    @contextmanager
    def each_row(self, block: Value) -> Iterator[tuple[Value, Value]]:
        """The lane and the row of each query in the block, without the padding of a token order."""
        with loop(0, self.rows_in(block)) as lane, when(self.rows.exists(row := block * self.signature.block + lane)):
            yield lane, row

    def has_started(self, block: Value) -> Value:
        return self._started.load(block).differs(0)

    def token(self, place: Value) -> Value:
        """The row in K and V of a tile's key, whose place is counted as `tile.first` is."""
        return place if self.gathered is None else self.gathered.token(place)

    @contextmanager
    def tiles(self, start: Index = 0, stop: Value | None = None) -> Iterator[Tile]:
        """The tiles that the bounds cannot rule out, in order. Unless gathered, those from `start` to `stop - 1`."""
        gathered, lanes = self.gathered, self.signature.target.lanes
        if gathered is not None:
            with gathered.tiles() as tile:
                self.hooks.begin_tile(lambda key: gathered.leaves(tile.first + key))
                self._is_loaded = Variable(constant(0, BOOL))
                yield tile
            return
        with self.schedule.tiles(start, stop) as number:
            tile = self.schedule.tile(number)
            self.hooks.begin_tile(lambda key: {KV_INDEX: counting(tile.first + key, tile.first + tile.size, lanes)})
            self._is_loaded = Variable(constant(0, BOOL))
            yield tile

    @property
    def was_seen(self) -> Value:
        """Whether the current tile has had a patch."""
        return self._is_loaded.value

    @contextmanager
    def patches(self, tile: Tile, load: Callable[[], None]) -> Iterator[Patch]:
        """For each block, the runs of the tile's keys that it sees. `load` precedes the first."""
        with loop(0, self.block_count) as block:
            sometimes, always = self._classify(block, tile)
            runs = Variable(always.to(I64))
            self._runs.store(0, 0, 0)
            self._runs.store(0, 1, tile.size)
            if self.signature.variant.has_mask:
                with when(sometimes & ~always):
                    runs.value = self._scan(block, tile)
            with loop(0, runs.value) as run:
                with when(~self.was_seen):
                    load()
                    self._is_loaded.value = 1
                is_first, granule = ~self.has_started(block), self.products.granule
                self._started.store(block, 1)
                start, stop = (self._runs.load(run, end) for end in (0, 1))
                yield Patch(tile, block, start & -granule, round_up(stop, granule), (start, stop), ~always, is_first)

    def _classify(self, block: Value, tile: Tile, chunk: Value | None = None) -> tuple[Value, Value]:
        if self.gathered is None:
            return self.schedule.classify(block, tile, chunk)
        return constant(1, BOOL), constant(not self.signature.variant.has_mask, BOOL)

    def _scan(self, block: Value, tile: Tile) -> Value:
        """Evaluate the mask into bits, and store the runs of keys that some row sees. Returns their number."""
        signature, word = self.signature, self._visible.kind
        runs, stop = Variable(0), Variable(-TILE)
        with loop(0, tile.size, CHUNK) as first:
            last = minimum(first + CHUNK, tile.size)
            sometimes, always = self._classify(block, tile, first)
            self._visible.store(first, where(always, constant(-1, word), 0).splat(CHUNK))
            with when(sometimes & ~always):
                at_key = self.hooks.at_block(block, [signature.variant.mask], first, last)
                with loop(first, last) as key:
                    self._visible.store(key, at_key(key)(signature.variant.mask).splat(signature.block).view(word))
            seen = self._visible.load(first, CHUNK).differs(0).view(I32).unsigned(I64) & (1 << last - first) - 1
            with when(seen.differs(0)):
                start = first + trailing_zeros(seen)
                # Where a tile is cut would show in a row's rounding, and it depends on the block's other rows.
                with when(start - stop.value >= (TILE if signature.is_invariant else _LEAST_GAP)):
                    self._runs.store(runs.value, 0, start)
                    runs.value += 1
                stop.value = first + 64 - leading_zeros(seen)
                self._runs.store(runs.value - 1, 1, stop.value)
        if signature.gathers and signature.has_one_block:  # these keys were chosen for this very block
            self._runs.store(0, 0, 0)
            self._runs.store(0, 1, tile.size)
            return minimum(runs.value, 1)
        return runs.value

    def hide(self, scores: Matrix, patch: Patch) -> None:
        """Put -inf wherever the mask or the end of the keys hides a pair, whatever was there."""
        last, lanes = minimum(patch.stop, patch.tile.size), self.signature.block
        if self.signature.variant.has_mask:
            with (
                when(patch.is_partial),
                loop(patch.start & -CHUNK, last, CHUNK) as first,
                when(any_lane(self._visible.load(first, CHUNK).differs(-1))),
                loop(maximum(first, patch.start), minimum(first + CHUNK, last)) as key,
            ):
                # LLVM would otherwise make this a masked store, which takes dozens of cycles on Zen 3.
                is_visible, line = self._visible.load(key).view(BOOL), scores.at(key).pointer
                line.store(0, where(is_visible, line.load(0, lanes, is_kept_apart=True), -math.inf))
        with loop(last, patch.stop) as key:
            scores.store(key, 0, constant(-math.inf, F32, lanes))
