"""One device's share of a call: its passes, as the body of a `shard_map` or of a partitioning rule."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.call.arguments import Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, MeshAxes, Parallel
from attnloom.call.stock import with_heads
from attnloom.expr.nodes import TRUE
from attnloom.frontends.jax import primitives
from attnloom.frontends.jax.primitives import Static
from attnloom.schedule.splits import Split
from attnloom.sharding.parts import Follower, Part, Survey, check_whole, mask_alone, place


class Request(NamedTuple):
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


class Shard(NamedTuple):
    static: Static  # of the whole call
    survey: Survey
    extent: Extent
    kv_heads: int
    sizes: Mapping[str, int]  # of the mesh axes
    q: ByAxis[MeshAxes]
    kv: ByAxis[MeshAxes]  # as q's or none, except that the heads' may be the first few of q's, and the sequence's alone
    followers: tuple[Follower, ...]

    @property
    def axes(self) -> ByAxis[int]:
        """Where each axis is in q, k, v and the results."""
        return ByAxis(*self.static.call.options.layout.swap((0, 1, 2)))

    def count(self, names: MeshAxes) -> int:
        return math.prod(self.sizes[name] for name in names)

    def first(self, names: MeshAxes, size: int) -> Any:
        """Where this device's share of an axis starts; None if the axis is whole."""
        return lax.axis_index(names) * -(-size // self.count(names)) if names else None

    def part(self) -> Part:
        origins = ByAxis(*map(self.first, self.q, self.extent))
        return Part(*origins, self.first(self.kv.sequence, self.extent.kv_len), self.followers, origins)

    def forward(self, inputs: Inputs, part: Part) -> Result:
        """On the arrays at hand alone, like `backward`."""
        return primitives.forward(*self.placed(inputs, part))

    def backward(
        self, inputs: Inputs, part: Part, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        return primitives.backward(*self.placed(inputs, part), result, cotangents, slots)

    def placed(self, inputs: Inputs, part: Part) -> tuple[Static, Inputs]:
        call, captures = place(self.static.call, inputs.captures, part)
        return self.static._replace(call=call, partitioner=None), inputs._replace(captures=captures)

    def own_heads(self, array: Array) -> Array:
        """Of k or v, the heads that this device's query heads read; see `schedule.splits.kv_heads_for`."""
        if self.kv.heads == self.q.heads or self.kv_heads <= 1:
            return array
        group, heads = self.extent.heads // self.kv_heads, -(-self.extent.heads // self.count(self.q.heads))
        read = (self.first(self.q.heads, self.extent.heads) + jnp.arange(0, heads, math.gcd(group, heads))) // group
        first = self.first(self.kv.heads, self.kv_heads) if self.kv.heads else 0
        return jnp.take(array, read - first, self.axes.heads, mode="clip")
