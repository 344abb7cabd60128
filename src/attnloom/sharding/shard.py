"""One rank's share of a call, and the exchange that its sharding calls for. A front end supplies the collectives."""

from __future__ import annotations

import abc
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from attnloom.arrays import AnyArray, Library
from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, Parallel
from attnloom.call.problem import Layout
from attnloom.errors import UnsupportedError
from attnloom.schedule.splits import kv_heads_for, shard
from attnloom.sharding.lists import with_own_lists
from attnloom.sharding.merging import Across, merged_across, merged_totals
from attnloom.sharding.parts import Part, place

MeshAxes = TypeVar("MeshAxes", bound=tuple[Any, ...])  # their names or numbers, from major to minor


def by_axis(name: str, splits: Sequence[MeshAxes], layout: Layout, show: Callable[[MeshAxes], str]) -> ByAxis[MeshAxes]:
    """From the mesh axes that split each axis of q, k or v."""
    *found, of_features = layout.swap(tuple(splits))
    if of_features:
        raise ValueError(
            f"{name} has its head dim (axis 3) sharded over mesh axis {show(of_features)}, but a dot product needs "
            "all of it. Shard the batch, the heads or the sequence."
        )
    return ByAxis(*found)


def check_splits(call: Call, of_q: ByAxis[MeshAxes], of_kv: ByAxis[MeshAxes], show: Callable[[MeshAxes], str]) -> None:
    """Raise if the call cannot keep its promises with q, k and v split like this."""
    if call.options.paging is not None and (others := of_q.batch + of_q.sequence + of_kv.batch + of_kv.sequence):
        raise ValueError(
            f"paged_attention runs on shards of the heads, but its tokens, pages or slots are sharded over mesh axis "
            f"{show(others)}. Replicate them there, or call it on each rank's own requests."  # type: ignore[arg-type]
        )
    if call.options.invariant and (tokens := of_q.sequence or of_kv.sequence):
        raise UnsupportedError(
            f"invariant=True cannot be had with the sequence sharded over mesh axis {show(tokens)}, which cuts a "
            "query's sums in other places. Shard the batch or the heads."
        )


class Block(NamedTuple):
    """Keys and values on a visit from another rank."""

    k: AnyArray
    v: AnyArray
    part: Part  # where they lie in the whole, and the queries that see them
    rows: range | None = None  # of this rank's queries, if not all see them


class Shard(abc.ABC):
    """Its inputs are this rank's arrays, with the KV heads that its query heads read, and their sinks."""

    library: Library
    call: Call  # the whole call
    extent: Extent  # the whole call's
    parallel: Parallel
    q: ByAxis[Any]  # the mesh axes that split it
    kv: ByAxis[Any]

    @abc.abstractmethod
    def part(self) -> Part: ...

    @abc.abstractmethod
    def forward(self, call: Call, inputs: Inputs) -> Result:
        """On the arrays at hand alone, like `backward`. It is differentiable."""

    @abc.abstractmethod
    def backward(
        self, call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients: ...

    # These span the ranks that share the keys' tokens.

    @property
    @abc.abstractmethod
    def ranks(self) -> int: ...

    @property
    @abc.abstractmethod
    def across(self) -> Across: ...

    @abc.abstractmethod
    def own(self, shares: Sequence[range]) -> tuple[Any, int]:
        """Where this rank's share starts, which may be traced, and its length."""

    @abc.abstractmethod
    def all_tokens(self, array: AnyArray, heads: Sequence[Sequence[int]], length: int) -> AnyArray:
        """Give each rank this one's tokens of its heads, and get the whole length of this one's."""

    @abc.abstractmethod
    def all_heads(self, array: AnyArray, heads: Sequence[range], length: int) -> AnyArray:
        """The way back."""

    @abc.abstractmethod
    def by_blocks(self, inputs: Inputs) -> Result:
        """Bring the keys and values that the queries see, through `visit` and `visit_backward`."""

    @property
    def axes(self) -> ByAxis[int]:
        """Where each axis is in q, k, v and the results."""
        return ByAxis(*self.call.options.layout.swap((0, 1, 2)))

    @property
    def trades_heads(self) -> bool:
        return bool(self.q.sequence and self.kv.sequence and self.parallel.exchange == "heads")

    def attend(self, inputs: Inputs) -> Result:
        """Differentiable."""
        if not self.kv.sequence:
            return self.forward(*self.placed(inputs, self.part()))
        if not self.q.sequence:
            return self._attend_and_sum(inputs)
        if not self.trades_heads:
            return self.by_blocks(inputs)
        heads, tokens = self.head_shares(inputs.q), inputs.q.shape[self.axes.sequence]
        result = self.forward(*self.placed(self.traded(inputs), self.traded_part(inputs.q)))
        return Result(*(self.all_heads(x, heads, tokens) for x in result))

    def placed(self, inputs: Inputs, part: Part) -> tuple[Call, Inputs]:
        call, captures = place(self.call, inputs.captures, part)
        # A traced first head is a multiple of the rank's heads, unless they were cut once more to be traded.
        multiple = 1 if self.trades_heads and self.q.heads else inputs.q.shape[self.axes.heads]
        return with_own_lists(self.library, call, inputs._replace(captures=captures, memo=None), multiple)

    def head_shares(self, q: AnyArray) -> list[range]:
        return [shard(range(q.shape[self.axes.heads]), self.ranks, rank) for rank in range(self.ranks)]

    def traded(self, inputs: Inputs) -> Inputs:
        """Some tokens of all this rank's heads, traded for all the tokens of some."""
        (q, k, v, sinks, captures, _), heads = inputs, self.head_shares(inputs.q)
        group = q.shape[self.axes.heads] // k.shape[self.axes.heads] if heads[0] else 1  # a rank may have no heads
        kv_heads, (first, count) = [kv_heads_for(some, group) for some in heads], self.own(heads)
        if sinks is not None:
            sinks = self.library.take(sinks, (first + self.library.arange(0, count, q),))
        k, v = (self.all_tokens(x, kv_heads, self.extent.kv_len) for x in (k, v))
        return Inputs(self.all_tokens(q, heads, self.extent.q_len), k, v, sinks, captures)

    def traded_part(self, q: AnyArray) -> Part:
        part, first = self.part(), self.own(self.head_shares(q))[0]
        return part._replace(heads=first if part.heads is None else part.heads + first, queries=None, keys=None)

    def visit(self, inputs: Inputs, state: Result, block: Block) -> Result:
        """Take a block into the result so far, whose output has the dtype of lse. It may be changed in place."""
        found = self.forward(*self._visiting(inputs, block))
        out, lse, lse_error = (self._rows(x, block) for x in state)
        (kept, added), lse, lse_error = merged_totals(self.library, [(lse, lse_error), found[1:]])
        out *= kept[..., None]
        rows = self.library.add_product(out, found.out, added[..., None]), lse, lse_error
        return Result(*(self._with_rows(whole, block, new) for whole, new in zip(state, rows, strict=True)))

    def visit_backward(
        self,
        inputs: Inputs,
        result: Result,
        cotangents: Cotangents,
        slots: tuple[int, ...],
        totals: Gradients,
        block: Block,
    ) -> tuple[Gradients, tuple[AnyArray, AnyArray]]:
        """Add a block's share to the totals of q and the captures, perhaps in place. Also gives its own gradients.

        With the lse of all the keys, that share is exact.
        """
        result = Result(*(self._rows(x, block) for x in result))
        cotangents = Cotangents(*(None if x is None else self._rows(x, block) for x in cotangents))
        found = self.backward(*self._visiting(inputs, block), result, cotangents, slots)
        d_q, *d_captures = map(
            operator.iadd, (self._rows(totals.q, block), *totals.captures), (found.q, *found.captures)
        )
        return totals._replace(q=self._with_rows(totals.q, block, d_q), captures=tuple(d_captures)), found[1:3]

    def _attend_and_sum(self, inputs: Inputs) -> Result:
        """Every rank has all the queries and some of the keys, as in decoding. The results travel; the keys stay."""
        library, sinks = self.library, inputs.sinks
        if sinks is not None:  # they count once; this keeps each rank in the sum of their gradients
            rank = self.own([range(rank, rank + 1) for rank in range(self.ranks)])[0]
            sinks = library.xp.where(library.arange(0, 1, sinks) == rank, sinks, -math.inf)
        return merged_across(
            library, self.forward(*self.placed(inputs._replace(sinks=sinks), self.part())), self.across
        )

    def _visiting(self, inputs: Inputs, block: Block) -> tuple[Call, Inputs]:
        return self.placed(Inputs(self._rows(inputs.q, block), block.k, block.v, None, inputs.captures), block.part)

    def _rows(self, array: AnyArray, block: Block) -> AnyArray:
        return array if block.rows is None else array[self._index(block.rows)]

    def _with_rows(self, array: AnyArray, block: Block, new: AnyArray) -> AnyArray:
        if block.rows is None:
            return new
        array[self._index(block.rows)] = new
        return array

    def _index(self, rows: range) -> tuple[slice, ...]:
        return *[slice(None)] * self.axes.sequence, slice(rows.start, rows.stop)
