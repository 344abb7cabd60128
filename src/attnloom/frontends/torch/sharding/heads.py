"""Exchanges of whole heads."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from attnloom.backends.protocol import Result
from attnloom.frontends.torch.sharding.collectives import all_to_all
from attnloom.frontends.torch.sharding.local import Local, cut, resized, select
from attnloom.schedule.splits import Split, kv_heads_for, shard


def fetch_heads(
    array: Tensor, axis: int, owned: Sequence[range], wanted: Sequence[range], group: ProcessGroup
) -> Tensor:
    """The heads that this rank wants, given what each rank owns and wants."""
    rank, ranks = group.rank(), range(group.size())
    pieces = [cut(array, axis, _common(owned[rank], wanted[other])) for other in ranks]
    shapes = [resized(array, {axis: len(_common(owned[other], wanted[rank]))}) for other in ranks]
    return torch.cat(all_to_all(pieces, shapes, group), axis)


def _common(owned: range, wanted: range) -> range:
    """The wanted heads among the owned ones, counted from the first of those."""
    return range(len(owned))[max(wanted.start - owned.start, 0) : max(wanted.stop - owned.start, 0)]


def attend_by_heads(local: Local, group: ProcessGroup) -> Result:
    """Trade some tokens of all the heads for all the tokens of some, attend, and trade back."""
    (_, head_axis, token_axis), (q, k, v, sinks, *_) = local.axes, local.inputs
    rank, ranks = group.rank(), range(group.size())
    heads = [shard(range(q.shape[head_axis]), len(ranks), other) for other in ranks]
    sharing = q.shape[head_axis] // k.shape[head_axis] if q.shape[head_axis] else 1  # a rank may have no heads
    kv_heads = [kv_heads_for(some, sharing) for some in heads]
    queries, keys = (Split(length, len(ranks)) for length in local.extent[2:])

    def all_tokens(array: Tensor, wanted: Sequence[Sequence[int]], split: Split) -> Tensor:
        shapes = [resized(array, {head_axis: len(wanted[rank]), token_axis: len(split.shard(x))}) for x in ranks]
        return torch.cat(all_to_all([select(array, head_axis, some) for some in wanted], shapes, group), token_axis)

    def all_heads(array: Tensor) -> Tensor:
        shapes = [resized(array, {head_axis: len(some), token_axis: q.shape[token_axis]}) for some in heads]
        pieces = [cut(array, token_axis, queries.shard(other)) for other in ranks]
        return torch.cat(all_to_all(pieces, shapes, group), head_axis)

    inputs = local.inputs._replace(
        q=all_tokens(q, heads, queries),
        k=all_tokens(k, kv_heads, keys),
        v=all_tokens(v, kv_heads, keys),
        sinks=None if sinks is None else cut(sinks, 0, heads[rank]),
    )
    order = local.parallel.order
    part = local.part._replace(heads=(local.part.heads or 0) + heads[rank].start, queries=order, keys=order)
    return Result(*map(all_heads, local._replace(inputs=inputs, part=part).attend()))
