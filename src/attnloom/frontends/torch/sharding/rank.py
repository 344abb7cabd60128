"""One rank's share of a call, in plain tensors, and its collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, Parallel
from attnloom.frontends.torch.sharding import blocks, collectives
from attnloom.frontends.torch.sharding.collectives import all_to_all, cut, resized, select
from attnloom.frontends.torch.tensors import Tensors
from attnloom.schedule.splits import Split
from attnloom.sharding.merging import Across
from attnloom.sharding.parts import Part
from attnloom.sharding.shard import Shard


@dataclass(frozen=True)
class Rank(Shard):
    library: Tensors
    call: Call
    extent: Extent
    parallel: Parallel
    q: ByAxis[tuple[int, ...]]
    kv: ByAxis[tuple[int, ...]]
    place: Part
    groups: Sequence[ProcessGroup]  # the one that shares the keys' tokens, if they are split

    def part(self) -> Part:
        return self.place

    def forward(self, call: Call, inputs: Inputs) -> Result:
        return self.library.attend(call, inputs)

    def backward(
        self, call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        return self.library.backward(call, self.library.gather(inputs), result, cotangents, slots)

    @property
    def ranks(self) -> int:
        return self.groups[0].size()

    @property
    def across(self) -> Across:
        return Across(lambda x: collectives.maximum(x, *self.groups), lambda x: collectives.total(x, self.groups))

    def own(self, shares: Sequence[range]) -> tuple[int, int]:
        share = shares[self.groups[0].rank()]
        return share.start, len(share)

    def traded_part(self, q: Tensor) -> Part:
        return super().traded_part(q)._replace(queries=self.parallel.order, keys=self.parallel.order)

    def all_tokens(self, array: Tensor, heads: Sequence[Sequence[int]], length: int) -> Tensor:
        (_, head_axis, token_axis), count = self.axes, len(heads[self.groups[0].rank()])
        lengths = [len(Split(length, self.ranks).shard(rank)) for rank in range(self.ranks)]
        shapes = [resized(array, {head_axis: count, token_axis: tokens}) for tokens in lengths]
        pieces = [select(array, head_axis, some) for some in heads]
        return torch.cat(all_to_all(pieces, shapes, *self.groups), token_axis)

    def all_heads(self, array: Tensor, heads: Sequence[range], length: int) -> Tensor:
        (_, head_axis, token_axis), queries = self.axes, Split(self.extent.q_len, self.ranks)
        shapes = [resized(array, {head_axis: len(some), token_axis: length}) for some in heads]
        pieces = [cut(array, token_axis, queries.shard(rank)) for rank in range(self.ranks)]
        return torch.cat(all_to_all(pieces, shapes, *self.groups), head_axis)

    def by_blocks(self, inputs: Inputs) -> Result:
        return blocks.attend(self, self.library, inputs, *self.groups)
