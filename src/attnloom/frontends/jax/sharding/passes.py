"""A device's forward and backward pass, with whatever exchange its sharding calls for."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Inputs
from attnloom.frontends.jax.arrays import ARRAYS, numpy_rules
from attnloom.frontends.jax.sharding import specs
from attnloom.frontends.jax.sharding.ring import Ring
from attnloom.frontends.jax.sharding.shard import Shard
from attnloom.sharding.merging import Across, merged
from attnloom.sharding.parts import Part


@numpy_rules()
def forward(shard: Shard, inputs: Inputs) -> Result:
    """Differentiable. The sinks are those of the device's heads."""
    inputs = inputs._replace(k=shard.own_heads(inputs.k), v=shard.own_heads(inputs.v))
    if not shard.kv.sequence:
        return shard.forward(inputs, shard.part())
    if not shard.q.sequence:
        return _attend_and_sum(shard, inputs)
    if shard.survey.parallel.exchange == "blocks":
        return Ring.of(shard).attend(inputs)
    return _all_heads(shard, shard.forward(*_by_heads(shard, inputs)))  # type: ignore[no-any-return]


@numpy_rules()
def backward(
    shard: Shard, inputs: Inputs, result: Result, cotangents: Cotangents, *, slots: tuple[int, ...], of_inputs: Inputs
) -> list[Array]:
    """The transpose of `forward`, given its result: the gradients to what `differentiated` lists, summed over the
    devices that share each. `of_inputs` holds the inputs' partition specs."""
    trades_heads = shard.q.sequence and shard.kv.sequence and shard.survey.parallel.exchange == "heads"

    def arranged(q: Array, k: Array, v: Array) -> tuple[Array, ...]:
        own = Inputs(q, shard.own_heads(k), shard.own_heads(v), None, ())
        return (_by_heads(shard, own)[0] if trades_heads else own)[:3]

    def summed(gradient: Array, spec: Any) -> Any:
        shared = specs.used_axes(shard.q, shard.kv).difference(*specs.names_in(spec, gradient.ndim))
        return lax.psum(gradient, tuple(sorted(shared))) if shared else gradient

    (q, k, v), transpose = jax.vjp(arranged, *inputs[:3])
    inputs = Inputs(q, k, v, None, inputs.captures)
    if trades_heads:
        result, cotangents = _all_tokens(shard, (result, cotangents))
        found = shard.backward(inputs, _part_by_heads(shard), result, cotangents, slots)
    elif shard.q.sequence and shard.kv.sequence:
        found = Ring.of(shard).backward(inputs, result, cotangents, slots)
    else:
        found = shard.backward(inputs, shard.part(), result, cotangents, slots)
    return list(map(summed, (*transpose(found[:3]), *found.captures), differentiated(of_inputs, slots)))


def differentiated(inputs: Inputs, slots: tuple[int, ...]) -> list[Any]:
    return [*inputs[:3], *(inputs.captures[slot] for slot in slots)]


def _attend_and_sum(shard: Shard, inputs: Inputs) -> Result:
    """Every device has all the queries and some of the keys, as in decoding. The results travel, and the keys stay."""
    names = shard.kv.sequence
    sinks = None if inputs.sinks is None else jnp.where(lax.axis_index(names) == 0, inputs.sinks, -jnp.inf)
    own = shard.forward(inputs._replace(sinks=sinks), shard.part())
    result = merged(ARRAYS, [own], Across(lambda x: lax.pmax(x, names), lambda x: lax.psum(x, names)))
    return result._replace(out=result.out.astype(own.out.dtype))


def _by_heads(shard: Shard, inputs: Inputs) -> tuple[Inputs, Part]:
    """Trade some tokens of all the device's heads for all the tokens of some."""
    names, axis = shard.q.sequence, shard.axes.heads
    ranks, heads = shard.count(names), inputs.q.shape[axis]
    if heads % ranks:
        raise ValueError(
            f'exchange="heads" shares a device\'s {heads} heads among the {ranks} devices of mesh axis '
            f'{specs.show(names)}, and they do not divide. Use exchange="blocks".'
        )
    k, v = (jnp.repeat(x, ranks // math.gcd(ranks, x.shape[axis]), axis) for x in (inputs.k, inputs.v))
    sinks = None if inputs.sinks is None else inputs.sinks.reshape(ranks, -1)[lax.axis_index(names)]
    q, k, v = _all_tokens(shard, (inputs.q, k, v))
    return Inputs(q, k, v, sinks, inputs.captures), _part_by_heads(shard)


def _part_by_heads(shard: Shard) -> Part:
    heads = shard.first(shard.q.heads + shard.q.sequence, shard.extent.heads)
    return shard.part()._replace(heads=heads, queries=None, keys=None)


def _all_tokens(shard: Shard, tree: Any) -> Any:
    return lax.all_to_all(tree, shard.q.sequence, shard.axes.heads, shard.axes.sequence, tiled=True)


def _all_heads(shard: Shard, tree: Any) -> Any:
    return lax.all_to_all(tree, shard.q.sequence, shard.axes.sequence, shard.axes.heads, tiled=True)
