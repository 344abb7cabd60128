"""From DTensors to a rank's share of the call, and back.

DTensor's own sharding rules cannot do this: they hand an operator local indices, and gather a sharded sequence.
"""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate

from attnloom.arrays import AnyArray
from attnloom.backends.protocol import Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, Parallel, refuse_names
from attnloom.call.problem import Spec
from attnloom.frontends.torch.sharding import collectives
from attnloom.frontends.torch.sharding.collectives import cut, fetch_heads, select, span_of
from attnloom.frontends.torch.sharding.placements import Arrangement, axis_names, sharded_dims
from attnloom.frontends.torch.sharding.rank import Rank
from attnloom.frontends.torch.tensors import Tensors
from attnloom.schedule.splits import kv_heads_for
from attnloom.sharding.parts import (
    Follower,
    Part,
    check_whole,
    followers,
    read_slots,
    refuse_to_gather,
    scale_axes,
    tokens,
)

_CAPTURE = "An array that a mask, score, offset or seed reads"


def attend(frontend: Tensors, call: Call, inputs: Inputs, parallel: Parallel) -> Result:
    """For a call with a DTensor among its arrays. The results have q's placements."""
    if not isinstance(inputs.q, DTensor):
        raise TypeError(
            "q is a plain tensor, but k, v, sinks or an array that a function reads is a DTensor. "
            "Wrap q with DTensor.from_local, or pass that array's full_tensor()."
        )
    refuse_names(parallel, "DTensors say themselves how they are sharded. Leave the names out.")
    if isinstance(parallel.order, Tensor):  # it was given while a compiler or a dispatch mode hid its values
        parallel = dataclasses.replace(parallel, order=frontend.to_numpy(parallel.order))
    arrangement, extent = _checked(call, inputs, parallel)
    rank, own = _localize(frontend, call, inputs, parallel, arrangement, extent)
    results = rank.attend(own)
    rows = tuple(inputs.q.shape[:3])
    return Result(*(_like_q(x, (*rows, *x.shape[3:]), inputs.q) for x in results))


def _like_q(shard: Tensor, shape: tuple[int, ...], q: DTensor) -> Tensor:
    placements = [Replicate() if x.is_partial() or x.is_shard(3) else x for x in q.placements]  # on a dim of size 1
    return _from_shard(shard, shape, q.device_mesh, placements)


def _from_shard(shard: Tensor, shape: tuple[int, ...], mesh: DeviceMesh, placements: Sequence[Placement]) -> Tensor:
    strides = Spec.contiguous(shape, "").strides
    return DTensor.from_local(shard.contiguous(), mesh, placements, shape=torch.Size(shape), stride=strides)


class _ToShard(torch.autograd.Function):
    """`to_local` gives an uneven gradient the strides of an even one, and torch 2.11 then gathers it for a leaf."""

    @staticmethod
    def forward(ctx: Any, array: DTensor) -> Tensor:
        placements = [Replicate() if x.is_partial() else x for x in array.placements]
        ctx.whole = tuple(array.shape), array.device_mesh, placements
        return array.to_local().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _from_shard(gradient, *ctx.whole)


def _checked(call: Call, inputs: Inputs, parallel: Parallel) -> tuple[Arrangement, Extent]:
    """If the ranks are going to communicate, they first compare notes, so that all of them raise or none does."""
    q, k, v, sinks, captures, _ = inputs
    named = [("q", q), ("k", k), ("v", v), ("sinks", sinks), *((_CAPTURE, x) for x in captures)]
    failure = None
    try:
        extent = check_whole(call, inputs, parallel)
        arrangement = Arrangement.of(q, k, v, call)
        for name, array in named:
            if isinstance(array, DTensor):
                arrangement.check_local(name, array)
    except (ValueError, TypeError, IndexError) as error:
        failure = error
    if _may_communicate(call, inputs):
        arrays = ", ".join(f"{name.replace(_CAPTURE, 'capture')} {_describe(x)}" for name, x in named if x is not None)
        order = "" if parallel.order is None else f", order {zlib.crc32(parallel.order):08x}"
        text = f'{arrays}, exchange "{parallel.exchange}"{order}' + (f"; it fails: {failure}" if failure else "")
        collectives.agree(text, q.device_mesh.get_all_groups(), q.device)
    if failure:
        raise failure
    return arrangement, extent


def _describe(array: AnyArray) -> str:
    text = f"{tuple(array.shape)} {str(array.dtype).removeprefix('torch.')}"
    text += f" {list(array.placements)}" if isinstance(array, DTensor) else ""
    return text + " with gradient" * _is_learned(array)


def _is_learned(array: AnyArray) -> bool:
    return isinstance(array, Tensor) and array.requires_grad and torch.is_grad_enabled()


def _may_communicate(call: Call, inputs: Inputs) -> bool:
    """False for the common case of q, k and v split alike by batch and heads, which then never waits for a rank."""
    q, k, v, sinks, captures, _ = inputs
    if not all(isinstance(x, DTensor) and x.ndim == 4 and x.placements == q.placements for x in (q, k, v)):
        return True
    _, head_axis, token_axis = call.options.layout.swap((0, 1, 2))
    head_shards = math.prod(q.device_mesh.size(dim) for dim, x in enumerate(q.placements) if x.is_shard(head_axis))
    return (
        any(x.is_shard(token_axis) for x in q.placements)
        or (k.shape[head_axis] % head_shards != 0 and k.shape[head_axis] != q.shape[head_axis])
        or any(_is_learned(x) or isinstance(x, DTensor) for x in (sinks, *captures))
        or bool(_seed_slots(call))
    )


def _seed_slots(call: Call) -> set[int]:
    return read_slots(call.variant.keep)


def _localize(
    frontend: Tensors, call: Call, inputs: Inputs, parallel: Parallel, arrangement: Arrangement, extent: Extent
) -> tuple[Rank, Inputs]:
    axes, of_q, of_kv = arrangement.axes, arrangement.q, arrangement.kv
    batch, heads, queries = (arrangement.owned(dims, size) for dims, size in zip(of_q, extent, strict=False))
    keys = arrangement.owned(of_kv.sequence, extent.kv_len)
    q, k, v = (_shard_of(x, arrangement) for x in inputs[:3])
    if not of_kv.batch and call.options.paging is None:
        k, v = (cut(x, 0, batch) if x.shape[0] == extent.batch else x for x in (k, v))
    k, v = (_own_heads(x, axes.heads, inputs.k.shape[axes.heads], extent.heads, arrangement) for x in (k, v))

    allowed = followers(call, [tuple(x.shape) for x in inputs.captures], extent, parallel)
    kept: list[Follower] = []
    captures = []
    scales = scale_axes(call, [tuple(x.shape) for x in inputs.captures])
    for slot, array in enumerate(inputs.captures):
        if slot in scales:
            is_split = isinstance(array, DTensor) and sharded_dims(_CAPTURE, array, arrangement.mesh)[-1] == of_kv.heads
            array = _shard_of(_gathered(array, [scales[slot]] if is_split else []), arrangement)
            if of_kv.heads and not is_split:
                array = cut(array, -1, arrangement.owned(of_kv.heads, array.shape[-1]))
            captures.append(_own_heads(array, -1, inputs.k.shape[axes.heads], extent.heads, arrangement))
            continue
        dims = sharded_dims(_CAPTURE, array, arrangement.mesh) if isinstance(array, DTensor) else []
        own = [x for x in allowed if x.slot == slot and dims and dims[x.axis] and dims[x.axis] == of_q[x.leader]]
        for axis, split_by in enumerate(dims):
            if split_by and axis not in [x.axis for x in own]:
                refuse_to_gather(call, slot, tuple(array.shape), axis, axis_names(arrangement.mesh, split_by))
        array = _shard_of(_gathered(array, [x.axis for x in own]), arrangement)
        if slot in _seed_slots(call):  # each rank's generator draws another
            array = collectives.from_first_rank(array, arrangement.mesh.get_all_groups())
        captures.append(array)
        kept += own

    sinks = inputs.sinks
    if sinks is not None:
        is_split = isinstance(sinks, DTensor) and sharded_dims("sinks", sinks, arrangement.mesh) == [of_q.heads]
        sinks = _shard_of(_gathered(sinks, [0] if is_split else []), arrangement)
        sinks = sinks if is_split else cut(sinks, 0, heads)

    order = parallel.order
    part = Part(
        batch.start if of_q.batch else None,
        heads.start if of_q.heads else None,
        tokens([queries], order) if of_q.sequence else order,
        tokens([keys], order) if of_kv.sequence else order,
        tuple(kept),
        ByAxis(batch.start, heads.start, queries.start),
    )
    rank = Rank(frontend, call, extent, parallel, of_q, of_kv, part, arrangement.groups(of_kv.sequence))
    return rank, Inputs(q, k, v, sinks, tuple(captures), inputs.memo)


def _gathered(array: AnyArray, kept_axes: Sequence[int]) -> AnyArray:
    if not isinstance(array, DTensor):
        return array
    placements = tuple(x if any(map(x.is_shard, kept_axes)) else Replicate() for x in array.placements)
    return array if placements == array.placements else array.redistribute(placements=placements)


def _shard_of(array: AnyArray, arrangement: Arrangement) -> AnyArray:
    """This rank's data. Where ranks share it but do different work, each has only a part of the gradient."""
    if not isinstance(array, Tensor):
        return array
    shared = arrangement.active
    if isinstance(array, DTensor):
        shared = tuple(dim for dim in shared if array.placements[dim].is_replicate())
        array = _ToShard.apply(array)  # type: ignore[no-untyped-call]
    return collectives.with_summed_gradient(array, arrangement.groups(shared))


def _own_heads(array: Tensor, axis: int, kv_heads: int, heads: int, arrangement: Arrangement) -> Tensor:
    """Of k, v or their scales, the heads that this rank's query heads read."""
    dims = arrangement.q.heads
    if not dims or not kv_heads:
        return array
    group = heads // kv_heads
    wanted, first = kv_heads_for(arrangement.owned(dims, heads), group), 0
    if arrangement.kv.heads:
        owned = arrangement.shares(dims, kv_heads)
        read = [span_of(kv_heads_for(some, group)) for some in arrangement.shares(dims, heads)]
        first = arrangement.owned(dims, kv_heads).start
        if any(some and not {some[0], some[-1]} <= set(has) for some, has in zip(read, owned, strict=True)):
            if len(dims) > 1:
                raise ValueError(
                    f"The {kv_heads} heads of k and v do not divide among the mesh axes "
                    f"{axis_names(arrangement.mesh, dims)}. Replicate k and v over those."
                )
            array, first = fetch_heads(array, axis, owned, read, *arrangement.groups(dims)), span_of(wanted).start
    return select(array, axis, [head - first for head in wanted])
