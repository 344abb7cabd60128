"""One device's share of a call and its collectives, in the body of a `shard_map` or of a partitioning rule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, MeshAxes, Parallel
from attnloom.call.stock import with_heads
from attnloom.expr.nodes import TRUE
from attnloom.frontends.jax import primitives
from attnloom.frontends.jax.arrays import ARRAYS, numpy_rules
from attnloom.frontends.jax.primitives import Static
from attnloom.frontends.jax.sharding.ring import Ring
from attnloom.schedule.splits import Split
from attnloom.sharding.merging import Across
from attnloom.sharding.parts import Follower, Part, Survey, check_whole, mask_alone, place, scale_axes
from attnloom.sharding.shard import Shard, check_splits


class Staged(NamedTuple):
    """A call as it was made."""

    static: Static
    parallel: Parallel  # with its order only if that is known while tracing
    order: Array | None

    def with_order(self) -> Parallel:
        return self.parallel if self.order is None else dataclasses.replace(self.parallel, order=self.order)

    def checked(self, inputs: Inputs, whole: Inputs) -> tuple[Static, Survey, Inputs]:
        """Check the call against its whole arrays' shapes. Its order then becomes a capture like any other."""
        call = with_heads(self.static.call, whole.q)
        batch, heads, q_len, kv_len = check_whole(call, whole, self.with_order())
        known = call
        if self.order is not None:
            if self.parallel.order is None:  # any token may be anywhere
                known = call._replace(variant=call.variant._replace(mask=TRUE))
            call, captures = place(call, inputs.captures, Part(queries=self.order, keys=self.order))
            inputs = inputs._replace(captures=captures)
        outline = mask_alone(known, reads_arrays=False)
        survey = Survey(outline, Part(), batch, heads, Split(q_len, 1), Split(kv_len, 1), self.parallel)
        return self.static._replace(call=call), survey, inputs


@dataclasses.dataclass(frozen=True)
class OnDevice(Shard):
    static: Static  # of the whole call
    survey: Survey
    extent: Extent
    kv_heads: int
    sizes: Mapping[str, int]  # of the mesh axes
    q: ByAxis[MeshAxes]
    kv: ByAxis[MeshAxes]  # as q's or none, except that the heads' may be the first few of q's, and the sequence's alone
    followers: tuple[Follower, ...]

    library = ARRAYS

    @property
    def call(self) -> Call:  # type: ignore[override]
        return self.static.call

    @property
    def parallel(self) -> Parallel:  # type: ignore[override]
        return self.survey.parallel

    def count(self, names: MeshAxes) -> int:
        return math.prod(self.sizes[name] for name in names)

    def first(self, names: MeshAxes, size: int) -> Any:
        """Where this device's share of an axis starts; None if the axis is whole."""
        return lax.axis_index(names) * -(-size // self.count(names)) if names else None

    def part(self) -> Part:
        origins = ByAxis(*map(self.first, self.q, self.extent))
        return Part(*origins, self.first(self.kv.sequence, self.extent.kv_len), self.followers, origins)

    @numpy_rules()
    def attend(self, inputs: Inputs) -> Result:
        """Here k, v and their scales have all the KV heads that the device holds."""
        check_splits(self.call, self.q, self.kv, show)
        scales = scale_axes(self.call, [x.shape for x in inputs.captures])
        captures = (self.own_heads(x, -1) if slot in scales else x for slot, x in enumerate(inputs.captures))
        k, v = (self.own_heads(x, self.axes.heads) for x in (inputs.k, inputs.v))
        return super().attend(inputs._replace(k=k, v=v, captures=tuple(captures)))

    def forward(self, call: Call, inputs: Inputs) -> Result:
        return primitives.forward(self.static._replace(call=call, partitioner=None), inputs)

    def backward(
        self, call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        return primitives.backward(self.static._replace(call=call, partitioner=None), inputs, result, cotangents, slots)

    @property
    def ranks(self) -> int:
        return self.count(self.kv.sequence)

    @property
    def across(self) -> Across:
        return Across(lambda x: lax.pmax(x, self.kv.sequence), lambda x: lax.psum(x, self.kv.sequence))

    def own(self, shares: Sequence[range]) -> tuple[Array, int]:
        if len(shares[0]) != len(shares[-1]):
            raise ValueError(
                f'exchange="heads" shares a device\'s {shares[-1].stop} heads among the {len(shares)} devices of mesh '
                f'axis {show(self.kv.sequence)}, and they do not divide. Use exchange="blocks".'
            )
        return lax.axis_index(self.kv.sequence) * len(shares[0]), len(shares[0])

    def all_tokens(self, array: Array, heads: Sequence[Sequence[int]], length: int) -> Any:
        if sum(map(len, heads)) > array.shape[self.axes.heads]:  # several devices read each
            array = jnp.take(array, np.concatenate(heads), self.axes.heads, mode="clip")
        return lax.all_to_all(array, self.kv.sequence, self.axes.heads, self.axes.sequence, tiled=True)

    def all_heads(self, array: Array, heads: Sequence[range], length: int) -> Any:
        return lax.all_to_all(array, self.kv.sequence, self.axes.sequence, self.axes.heads, tiled=True)

    def by_blocks(self, inputs: Inputs) -> Result:
        return Ring.of(self).attend(inputs)

    def own_heads(self, array: Array, axis: int) -> Array:
        """Of k or v, the heads that this device's query heads read; see `schedule.splits.kv_heads_for`."""
        if self.kv.heads == self.q.heads or self.kv_heads <= 1:
            return array
        group, heads = self.extent.heads // self.kv_heads, -(-self.extent.heads // self.count(self.q.heads))
        read = (self.first(self.q.heads, self.extent.heads) + jnp.arange(0, heads, math.gcd(group, heads))) // group
        first = self.first(self.kv.heads, self.kv_heads) if self.kv.heads else 0
        return jnp.take(array, read - first, axis, mode="clip")


def show(names: MeshAxes) -> str:
    return " and ".join(map(repr, names))
