"""A device's backward pass, for the places where JAX cannot derive it: a partitioning rule, and torch_xla."""

from __future__ import annotations

from typing import Any

import jax
from jax import Array, lax

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Inputs
from attnloom.frontends.jax.arrays import numpy_rules
from attnloom.frontends.jax.sharding import specs
from attnloom.frontends.jax.sharding.device import OnDevice
from attnloom.frontends.jax.sharding.ring import Ring


@numpy_rules()
def backward(
    shard: OnDevice,
    inputs: Inputs,
    result: Result,
    cotangents: Cotangents,
    *,
    slots: tuple[int, ...],
    of_inputs: Inputs,
) -> list[Array]:
    """The transpose of `attend`: the gradients to what `differentiated` lists, each summed over its replicas.

    `of_inputs` holds the inputs' partition specs.
    """

    def arranged(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        own = Inputs(q, shard.own_heads(k, shard.axes.heads), shard.own_heads(v, shard.axes.heads), None, ())
        return (shard.traded(own) if shard.trades_heads else own)[:3]

    def summed(gradient: Array, spec: Any) -> Any:
        shared = specs.used_axes(shard.q, shard.kv).difference(*specs.names_in(spec, gradient.ndim))
        return lax.psum(gradient, tuple(sorted(shared))) if shared else gradient

    (q, k, v), transpose = jax.vjp(arranged, *inputs[:3])
    part, own = shard.part(), Inputs(q, k, v, None, inputs.captures)
    if shard.trades_heads:
        part, heads = shard.traded_part(inputs.q), shard.head_shares(inputs.q)
        result, cotangents = jax.tree.map(
            lambda x: shard.all_tokens(x, heads, shard.extent.q_len), (result, cotangents)
        )
    if shard.q.sequence and shard.kv.sequence and not shard.trades_heads:
        found = Ring.of(shard).backward(own, result, cotangents, slots)
    else:
        found = shard.backward(*shard.placed(own, part), result, cotangents, slots)
    return list(map(summed, (*transpose(found[:3]), *found.captures), differentiated(of_inputs, slots)))


def differentiated(inputs: Inputs, slots: tuple[int, ...]) -> list[Any]:
    return [*inputs[:3], *(inputs.captures[slot] for slot in slots)]
