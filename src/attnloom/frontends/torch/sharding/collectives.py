"""The collectives that sharded attention uses, with their gradients, and the pieces that they send."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def agree(description: str, groups: Sequence[ProcessGroup], device: torch.device) -> None:
    """Raise on every rank unless all describe the call alike. Transfers of sizes that differ would hang or abort."""
    digest = int.from_bytes(hashlib.sha256(description.encode()).digest()[:7])
    extremes = torch.tensor([digest, -digest], device=device)
    for group in groups:
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
    if not extremes.sum().item():
        return
    by_rank = {dist.get_rank(): description}
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, by_rank, group)
        by_rank = {rank: text for some in gathered for rank, text in some.items()}
    first_with = {text: rank for rank, text in sorted(by_rank.items(), reverse=True)}
    lines = [f"\n  rank {rank}: {by_rank[rank]}" for rank in sorted(first_with.values())[:4]]
    raise ValueError(
        "The ranks disagree about a sharded call. If shards differ in size, give DTensor.from_local the global "
        f"shape and stride.{''.join(lines)}"
    )


def gather_flags(flags: np.ndarray, group: ProcessGroup, device: torch.device) -> np.ndarray:
    """`[rank, ...]`: each rank's boolean array."""
    own = torch.from_numpy(np.packbits(flags)).to(device)
    everyone = own.new_empty(group.size(), len(own))
    dist.all_gather(list(everyone), own, group)
    return np.unpackbits(everyone.numpy(force=True), 1, flags.size).view(bool).reshape(group.size(), *flags.shape)


def from_first_rank(array: Tensor, groups: Sequence[ProcessGroup]) -> Tensor:
    array = array.clone()
    for group in groups:
        dist.broadcast(array, group=group, group_src=0)
    return array


def all_to_all(pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: ProcessGroup) -> list[Tensor]:
    """Send each rank its piece, and receive from each a piece of the given shape. Differentiable."""
    sent, received = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
    flat = _AllToAll.apply(torch.cat([piece.reshape(-1) for piece in pieces]), sent, received, group)  # type: ignore[no-untyped-call]
    return [piece.view(*shape) for piece, shape in zip(flat.split(received), shapes, strict=True)]


def fetch_heads(
    array: Tensor, axis: int, owned: Sequence[range], wanted: Sequence[range], group: ProcessGroup
) -> Tensor:
    """The heads that this rank wants, given what each rank owns and wants."""

    def common(owned: range, wanted: range) -> range:
        """The wanted heads among the owned ones, counted from the first of those."""
        return range(len(owned))[max(wanted.start - owned.start, 0) : max(wanted.stop - owned.start, 0)]

    rank, ranks = group.rank(), range(group.size())
    pieces = [cut(array, axis, common(owned[rank], wanted[other])) for other in ranks]
    shapes = [resized(array, {axis: len(common(owned[other], wanted[rank]))}) for other in ranks]
    return torch.cat(all_to_all(pieces, shapes, group), axis)


def total(array: Tensor, groups: Sequence[ProcessGroup]) -> Tensor:
    """The sum over the ranks, of which each then holds a replica."""
    return _Sum.apply(array, groups, ())  # type: ignore[no-any-return,no-untyped-call]


def maximum(array: Tensor, group: ProcessGroup) -> Tensor:
    array = array.clone()
    dist.all_reduce(array, dist.ReduceOp.MAX, group)
    return array


def with_summed_gradient(array: Tensor, groups: Sequence[ProcessGroup]) -> Tensor:
    """A replica that each rank puts to its own use."""
    return _Sum.apply(array, (), groups) if groups and array.requires_grad else array  # type: ignore[no-untyped-call]


def cut(array: Tensor, axis: int, run: range) -> Tensor:
    return array if len(run) == array.shape[axis] else array.narrow(axis, run.start, len(run))


def select(array: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """For indices that rise by steps of 0 or 1. A view unless some repeat."""
    span = span_of(indices)
    if len(span) == len(indices):
        return cut(array, axis, span)
    return array.index_select(axis, torch.tensor(indices, device=array.device))


def span_of(indices: Sequence[int]) -> range:
    return range(indices[0], indices[-1] + 1) if indices else range(0)


def resized(array: Tensor, sizes: dict[int, int]) -> tuple[int, ...]:
    """The array's shape with other sizes along some axes."""
    return tuple(sizes.get(axis, size) for axis, size in enumerate(array.shape))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(d_result, *ctx.way_back), None, None, None  # type: ignore[no-untyped-call]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, array: Tensor, now: Sequence[ProcessGroup], backward: Sequence[ProcessGroup]) -> Tensor:
        ctx.way_back = backward, now
        array = array.clone(memory_format=torch.contiguous_format) if now else array.view_as(array)
        for group in now:
            dist.all_reduce(array, group=group)
        return array

    @staticmethod
    def backward(ctx: Any, d_array: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(d_array, *ctx.way_back), None, None  # type: ignore[no-untyped-call]
