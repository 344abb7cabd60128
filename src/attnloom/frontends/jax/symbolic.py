"""A batch of symbolic size, as `jax.export` has it. A launch's numbers are constants, so each entry takes a turn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.parallel import ByAxis, Parallel
from attnloom.errors import UnsupportedError
from attnloom.sharding.parts import Part, check_whole, followers, place


def has_symbolic_size(inputs: Inputs) -> bool:
    return any(jax.export.is_symbolic_dim(size) for x in jax.tree.leaves(inputs) for size in x.shape)


def entry_by_entry(call: Call, inputs: Inputs, parallel: Parallel, attend: Callable[[Call, Inputs], Result]) -> Result:
    batch = inputs.q.shape[0]

    def single(array: Array) -> Any:
        sizes = [1 if jax.export.is_symbolic_dim(size) and size == batch else size for size in array.shape]
        return jax.ShapeDtypeStruct(sizes, array.dtype)

    shapes = jax.tree.map(single, inputs)
    _refuse_symbolic(shapes)
    extent = check_whole(call, shapes, parallel)
    led = followers(call, [x.shape for x in shapes.captures], extent, parallel)
    led = [x for x in led if x.leader == 0 and inputs.captures[x.slot].shape[x.axis] == batch]

    def one(b: Array) -> Result:
        q, k, v = (jax.lax.dynamic_slice_in_dim(x, b, 1) if x.shape[0] == batch else x for x in inputs[:3])
        captures = list(inputs.captures)
        for slot, axis, _ in led:
            captures[slot] = jax.lax.dynamic_slice_in_dim(captures[slot], b, 1, axis)
        placed, arrays = place(call, captures, Part(b, followers=tuple(led), origins=ByAxis(b, None, None)))
        _refuse_symbolic(own := Inputs(q, k, v, inputs.sinks, arrays))
        return Result(*(x[0] for x in attend(placed, own)))

    return jax.lax.map(one, jnp.arange(batch, dtype=jnp.int32))  # type: ignore[no-any-return]


def _refuse_symbolic(inputs: Inputs) -> None:
    if has_symbolic_size(inputs):
        shapes = ", ".join(str(x.shape) for x in jax.tree.leaves(inputs))
        raise UnsupportedError(
            f"Only attention's batch may have a symbolic size, in arrays that are read at b alone, but the shapes are "
            f"{shapes}. Fix the others; pad to a fixed length, and hide the padding with masks.padding."
        )
