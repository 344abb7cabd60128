"""An eager call's numbers travel in arrays. JAX would otherwise compile and keep a program for each new one."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from attnloom.arrays import dtype_name
from attnloom.call.arguments import Call, Inputs
from attnloom.expr.lowering import wide_slots
from attnloom.expr.nodes import SCORE, SMALL, Array, Node, Op, Type, const, make, maximum, minimum, substitute, walk
from attnloom.expr.variant import Variant, scalar_node
from attnloom.frontends.jax.arrays import is_traced


def is_eager_on_one_device(inputs: Inputs) -> bool:
    """Under `jit` a number costs nothing. On a mesh it says which keys must travel."""
    if is_traced(jnp.zeros(())):
        return False
    arrays = [x for x in jax.tree.leaves(inputs[:5]) if isinstance(x, jax.Array)]
    return all(jax.typeof(x).sharding.mesh.size <= 1 and (is_traced(x) or len(x.devices()) == 1) for x in arrays)


def in_arrays(call: Call, inputs: Inputs) -> tuple[Call, Inputs]:
    """For a call that has been checked, as its offsets no longer can be."""
    variant, scalars, options = call
    if options.scale is not None and not options.invariant:
        variant = _scaled(variant, len(scalars))
        scalars, options = (*scalars, options.scale), options._replace(scale=1.0)
    zeros = frozenset(x.attr.slot for x in variant[3:] if x.op is Op.SCALAR and not scalars[x.attr.slot])
    float_dtype = "float64" if dtype_name(inputs.q.dtype) == "float64" else "float32"
    variant, moved = _reading(variant, len(inputs.captures), wide_slots(scalars), zeros, float_dtype)
    with np.errstate(over="ignore"):
        arrays = [np.array([scalars[slot] for slot in slots]).astype(dtype) for dtype, slots in moved.items()]
    left = _slots(*variant)
    call = Call(variant, tuple(x if slot in left else 0 for slot, x in enumerate(scalars)), options)
    return call, inputs._replace(captures=(*inputs.captures, *arrays))


@functools.lru_cache(maxsize=256)
def _scaled(variant: Variant, slot: int) -> Variant:
    return variant._replace(score=substitute(variant.score, {SCORE: SCORE * scalar_node(slot, Type.FLOAT)}))


@functools.lru_cache(maxsize=256)
def _slots(*roots: Node) -> frozenset[int]:
    return frozenset(node.attr.slot for node in walk(*roots) if node.op is Op.SCALAR)


@functools.lru_cache(maxsize=256)
def _reading(
    variant: Variant, first_slot: int, wide: frozenset[int], zeros: frozenset[int], float_dtype: str
) -> tuple[Variant, dict[str, list[int]]]:
    """The variant with reads for its numbers, and the scalars that fill the array of each dtype.

    A mask that divides keeps its numbers and its offsets of 0: a grid's token order and a list's blocks follow them.
    """
    nodes = list(walk(*variant))
    fixed = _slots(*(node for node in nodes if node.op in (Op.FIT, Op.GIVEN)))
    if any(node.op in (Op.FLOORDIV, Op.MOD) for node in walk(variant.mask)):
        fixed |= _slots(variant.mask) | zeros
    moved: dict[str, list[int]] = {}
    reads: dict[Node, Any] = {}
    for node in nodes:
        if node.op is Op.SCALAR and node.attr.slot not in fixed:
            is_narrow = node.type is Type.INT and node.attr.slot not in wide
            dtype = "int32" if is_narrow else {Type.INT: "int64", Type.FLOAT: float_dtype}.get(node.type, "float64")
            slots = moved.setdefault(dtype, [])
            read = make(Op.READ, node.type, (const(len(slots)),), Array(first_slot + [*moved].index(dtype), dtype))
            slots.append(node.attr.slot)
            reads[node] = minimum(maximum(read, -SMALL), SMALL) if is_narrow else read
    return Variant(*(substitute(root, reads) for root in variant)), moved
