"""Which mesh axes split each axis of each of a call's arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

from jax.sharding import PartitionSpec

from attnloom.call.arguments import Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, MeshAxes
from attnloom.frontends.jax.primitives import Static
from attnloom.frontends.jax.sharding.device import OnDevice, show
from attnloom.sharding.parts import Survey, followers, refuse_to_gather, scale_axes
from attnloom.sharding.shard import by_axis as checked_axes


def names_in(spec: PartitionSpec, rank: int) -> tuple[MeshAxes, ...]:
    """The mesh axes for each of an array's axes."""
    entries = (*spec, *[None] * rank)[:rank]
    return tuple(() if entry is None else (entry,) if isinstance(entry, str) else tuple(entry) for entry in entries)


def spec_from(*names: MeshAxes) -> PartitionSpec:
    return PartitionSpec(*(some or None for some in names))


def by_axis(name: str, array: Any, static: Static, sizes: Mapping[str, int]) -> ByAxis[MeshAxes]:
    """Of q, k or v, or of anything else that has their shape and a named sharding."""
    *splits, of_features = names_in(array.sharding.spec, 4)
    of_features = tuple(axis for axis in of_features if sizes[axis] > 1)
    return checked_axes(name, (*splits, of_features), static.call.options.layout, show)


def shard_for(
    static: Static, survey: Survey, inputs: Inputs, sizes: Mapping[str, int], of_q: ByAxis[MeshAxes], keys: MeshAxes
) -> OnDevice:
    """For a call on whole arrays, given the mesh axes of q and those of the keys' tokens. The rest follow q."""
    layout = static.call.options.layout
    extent, kv_heads = Extent.of(layout, inputs.q.shape, inputs.k.shape), layout.swap(inputs.k.shape)[1]

    def divide(count: int, names: MeshAxes) -> bool:
        return count % math.prod(sizes[name] for name in names) == 0

    # Each device must hold the KV heads that its query heads read, so they are split only as far as that lines up.
    heads = of_q.heads if kv_heads == extent.heads or divide(extent.heads, of_q.heads) else ()
    while kv_heads != extent.heads and not divide(kv_heads, heads):
        heads = heads[:-1]
    found = followers(static.call, [x.shape for x in inputs.captures], extent, survey.parallel)
    return OnDevice(static, survey, extent, kv_heads, sizes, of_q, ByAxis(of_q.batch, heads, keys), tuple(found))


def rows_spec(shard: OnDevice) -> PartitionSpec:
    """Of q and of the results."""
    return spec_from(*shard.static.call.options.layout.swap(shard.q))


def statistics_specs(shard: OnDevice) -> list[PartitionSpec]:
    of_keys = spec_from(*shard.static.call.options.layout.swap(shard.q._replace(sequence=())))
    return [rows_spec(shard), rows_spec(shard), of_keys]


def input_specs(shard: OnDevice, inputs: Inputs) -> Inputs:
    layout = shard.static.call.options.layout
    k, v = (
        spec_from(*layout.swap(shard.kv if x.shape[0] == shard.extent.batch else shard.kv._replace(batch=())))
        for x in (inputs.k, inputs.v)
    )
    led = {(slot, axis): shard.q[leader] for slot, axis, leader in shard.followers}
    scales = scale_axes(shard.call, [x.shape for x in inputs.captures])
    led |= dict.fromkeys(scales.items(), shard.kv.heads)
    captures = (spec_from(*(led.get((slot, i), ()) for i in range(x.ndim))) for slot, x in enumerate(inputs.captures))
    return Inputs(rows_spec(shard), k, v, None if inputs.sinks is None else spec_from(shard.q.heads), tuple(captures))


def check_captures(shard: OnDevice, inputs: Inputs) -> None:
    """For arrays that have a named sharding."""
    for slot, (array, spec) in enumerate(zip(inputs.captures, input_specs(shard, inputs).captures, strict=True)):
        pairs = zip(names_in(array.sharding.spec, array.ndim), names_in(spec, array.ndim), strict=True)
        for axis, (given, wanted) in enumerate(pairs):
            if shard.count(given) > 1 and given != wanted:
                refuse_to_gather(shard.static.call, slot, array.shape, axis, show(given))


def used_axes(*splits: ByAxis[MeshAxes]) -> set[str]:
    return set(itertools.chain.from_iterable(itertools.chain(*splits)))
