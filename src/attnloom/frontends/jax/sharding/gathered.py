"""The passes that have no ring, on a device that holds all the keys of its batch entries and heads."""

from __future__ import annotations

from jax import Array, lax

from attnloom.backends.protocol import Result, Tangents
from attnloom.call.arguments import Inputs
from attnloom.frontends.jax.arrays import numpy_rules
from attnloom.frontends.jax.primitives import STATISTICS, TANGENT, Static, bind
from attnloom.frontends.jax.sharding.device import OnDevice


@numpy_rules()
def tangent(
    shard: OnDevice, inputs: Inputs, result: Result, tangents: Tangents, *, slots: tuple[int, ...]
) -> list[Array]:
    k, v = (None if x is None else shard.own_heads(x, shard.axes.heads) for x in tangents[1:3])
    static, inputs = _with_own_heads(shard, inputs)
    return bind(TANGENT, static, (inputs, result, tangents._replace(k=k, v=v)), slots)


@numpy_rules()
def statistics(shard: OnDevice, inputs: Inputs) -> list[Array]:
    static, inputs = _with_own_heads(shard, inputs)
    *of_rows, key_mass = bind(STATISTICS, static, (inputs,))
    return [*of_rows, lax.psum(key_mass, shard.q.sequence)]


def _with_own_heads(shard: OnDevice, inputs: Inputs) -> tuple[Static, Inputs]:
    k, v = (shard.own_heads(x, shard.axes.heads) for x in inputs[1:3])
    call, inputs = shard.placed(inputs._replace(k=k, v=v), shard.part())
    return shard.static._replace(call=call, partitioner=None), inputs
