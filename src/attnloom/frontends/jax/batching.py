"""`vmap`: the mapped axis joins the batch, so that it is still one kernel."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from attnloom.backends.protocol import Tangents
from attnloom.call.arguments import Call
from attnloom.expr.nodes import BATCH, Node, Op, Type, const, make, rewrite
from attnloom.expr.variant import Variant, scalar_node
from attnloom.frontends.jax.arrays import ARRAYS
from attnloom.frontends.jax.derivatives import DERIVATIVE
from attnloom.frontends.jax.primitives import BACKWARD, DEFINITIONS, TANGENT, Static, bind
from attnloom.sharding.lists import with_own_lists


def register() -> None:
    for primitive in DEFINITIONS:
        batching.primitive_batchers[primitive] = functools.partial(_mapped, primitive)


def _mapped(
    primitive: Primitive, arrays: Sequence[Array], axes: Sequence[int | None], **parameters: Any
) -> tuple[Sequence[Array], Sequence[int]]:
    leading = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    is_mapped = [axis is not None for axis in axes]
    first, *_, last = 2 * parameters["tree"].unflatten(is_mapped)
    # Sinks and pools of pages have no batch axis to join.
    has_sinks = primitive is not DERIVATIVE and (first.sinks or (primitive is TANGENT and last.sinks))
    if primitive is DERIVATIVE or has_sinks or parameters["static"].call.options.paging is not None:
        results = _in_turn(primitive, leading, is_mapped, parameters)
    else:
        results = _folded(primitive, leading, is_mapped, **parameters)
    return results, [0] * len(results)


def _in_turn(primitive: Primitive, arrays: list[Array], is_mapped: list[bool], parameters: Any) -> Sequence[Array]:
    def once(parts: dict[int, Array]) -> Any:
        return primitive.bind(*(parts.get(place, x) for place, x in enumerate(arrays)), **parameters)

    return jax.lax.map(once, {place: x for place, x in enumerate(arrays) if is_mapped[place]})  # type: ignore[no-any-return]


def _folded(
    primitive: Primitive, arrays: list[Array], is_mapped: list[bool], static: Static, tree: Any, slots: tuple[int, ...]
) -> Sequence[Array]:
    count = arrays[is_mapped.index(True)].shape[0]
    shapes = [x.shape[mapped:] for x, mapped in zip(arrays, is_mapped, strict=True)]
    inputs, *others = tree.unflatten(range(len(arrays)))  # the place of each operand
    batch = shapes[inputs.q][0]

    def with_batch(place: int) -> Array:
        shape = shapes[place]
        if primitive is not BACKWARD and place in inputs[1:3] and not is_mapped[place] and shape[0] == 1:
            return arrays[place]  # keys or values that all share
        whole = arrays[place] if is_mapped[place] else arrays[place][None]
        return jnp.broadcast_to(whole, (count, batch, *shape[1:])).reshape(count * batch, *shape[1:])

    def stack(place: int) -> Array:
        return jnp.broadcast_to(arrays[place], (count, *shapes[place]))

    def folded(operand: Any) -> Any:
        if not isinstance(operand, Tangents):
            return jax.tree.map(with_batch, operand)
        sinks = None if operand.sinks is None else arrays[operand.sinks]
        q, k, v = folded(operand[:3])
        return Tangents(q, k, v, sinks, tuple(map(stack, operand.captures)))

    # Each mapped call has a gradient of its own, also to an array that they share.
    stacked = tuple(slot for slot, place in enumerate(inputs.captures) if is_mapped[place] or slot in slots)
    captures = tuple(stack(x) if slot in stacked else arrays[x] for slot, x in enumerate(inputs.captures))
    q, k, v = map(with_batch, inputs[:3])
    joined = inputs._replace(q=q, k=k, v=v, sinks=None if inputs.sinks is None else arrays[inputs.sinks])
    call, joined = with_own_lists(ARRAYS, _over_all(static.call, batch, stacked), joined._replace(captures=captures))
    results = bind(primitive, static._replace(call=call), (joined, *map(folded, others)), slots)
    results[:3] = (x.reshape(count, batch, *x.shape[1:]) for x in results[:3])
    if primitive is BACKWARD:
        for side, place in ((1, inputs.k), (2, inputs.v)):
            if shapes[place][0] != batch:
                results[side] = results[side].sum(1, keepdims=True)
    return results


def _over_all(call: Call, batch: int, stacked: tuple[int, ...]) -> Call:
    """The call on all the mapped batches end to end. The captures in `stacked` gain the mapped axis in front."""
    size = scalar_node(len(call.scalars), Type.INT)
    outer, inner = (BATCH, const(0)) if batch == 1 else (BATCH // size, BATCH % size)

    def rule(node: Node) -> Node:
        if node.op is Op.READ and node.attr.slot in stacked:
            return make(Op.READ, node.type, (outer, *node.args), node.attr)
        if node.op is Op.SIZE and node.attr[0] in stacked:
            return make(Op.SIZE, node.type, (), (node.attr[0], node.attr[1] + 1))
        return inner if node is BATCH else node

    variant = Variant(*(rewrite(root, rule) for root in call.variant))
    return call._replace(variant=variant, scalars=(*call.scalars, batch))
