"""Attention on JAX arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attnloom.arrays import AnyArray, dtype_name
from attnloom.backends.protocol import Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.pages import check_values
from attnloom.call.parallel import DEFAULT, Parallel
from attnloom.expr import nodes
from attnloom.expr.nodes import Node, Op, Type, apply, bitcast, cast, const, make, rewrite, walk
from attnloom.expr.precision import resolved
from attnloom.expr.variant import Traced, Variant
from attnloom.frontends.jax import numbers, sharding, symbolic
from attnloom.frontends.jax.arrays import Arrays, allows_tf32, is_traced
from attnloom.frontends.jax.primitives import Static
from attnloom.sharding.parts import check_whole


class JaxFrontend(Arrays):
    def seed(self, seed: Any, like: Array) -> Traced | None:
        """Even an int travels as an array, so that an eager call with a new one compiles nothing."""
        if type(seed) is int:
            words: AnyArray = _words(np.array(seed % 2**64, np.uint64))
        elif isinstance(seed, Array) and _is_key(seed):
            words = jax.random.bits(seed, (2,), jnp.uint32)
        else:
            return None
        return Traced(_read_words(0, ()), (), (words,))

    def attend(self, call: Call, inputs: Inputs) -> Result:
        return self.attend_parallel(call, inputs, DEFAULT)

    def attend_parallel(self, call: Call, inputs: Inputs, parallel: Parallel) -> Result:
        static, inputs = self.staging(call, inputs, parallel)
        order = parallel.order
        if is_traced(order):
            parallel = dataclasses.replace(parallel, order=None)
        return self._staged(static, parallel, inputs, order)  # type: ignore[no-any-return]

    def summarise(self, call: Call, inputs: Inputs) -> Sequence[Array]:
        return self._summarised(*self.staging(call, inputs))  # type: ignore[no-any-return]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def _summarised(self, static: Static, inputs: Inputs) -> Sequence[Array]:
        return sharding.statistics(sharding.Staged(static, DEFAULT, None), jax.lax.stop_gradient(self.gather(inputs)))

    def staging(self, call: Call, inputs: Inputs, parallel: Parallel = DEFAULT) -> tuple[Static, Inputs]:
        for array in (inputs.sinks, *inputs.captures):
            if not (array is None or isinstance(array, np.ndarray)):
                self.adopt(array, inputs.q, "sinks, or an array that a mask, score, offset or seed reads,")
        if call.options.paging is not None:
            check_values(self.problem(call, inputs), self, inputs.captures)
        if parallel is DEFAULT and numbers.is_eager_on_one_device(inputs):
            if call.options.paging is None:
                check_whole(call, inputs, parallel)
            call, inputs = numbers.in_arrays(call, inputs)
        call, captures = _narrowed(call, inputs.captures)
        return Static.now(call, allows_tf32(inputs.q)), inputs._replace(captures=captures, memo=None)

    @functools.partial(jax.jit, static_argnums=(0, 1, 2))
    def _staged(self, static: Static, parallel: Parallel, inputs: Inputs, order: Array | None) -> Result:
        def attend(call: Call, inputs: Inputs) -> Result:
            return sharding.forward(sharding.Staged(static._replace(call=call), parallel, order), inputs)

        if symbolic.has_symbolic_size(inputs):
            return symbolic.entry_by_entry(static.call, self.gather(inputs), parallel, attend)
        return attend(static.call, self.gather(inputs))


def _is_key(seed: Array) -> bool:
    if not jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return bool(seed.dtype == jnp.uint32 and seed.shape in ((2,), (4,)))  # as from jax.random.PRNGKey
    if seed.ndim:
        raise ValueError(f"seed must be a single key, but is an array of keys of shape {seed.shape}. Pass one of them.")
    return True


def _words(array: np.ndarray) -> np.ndarray:
    """Each 64-bit integer as its low and its high half, along a new last axis."""
    return np.stack([array, array >> array.dtype.type(32)], -1).astype(np.uint32)


def _read_words(slot: int, index: tuple[Node, ...]) -> Node:
    low, high = (make(Op.READ, Type.INT, (*index, const(half)), nodes.Array(slot, "uint32")) for half in (0, 1))
    return apply(Op.SHL, high, 32) | low


def _narrowed(call: Call, captures: tuple[Any, ...]) -> tuple[Call, tuple[Any, ...]]:
    """NumPy captures in dtypes that JAX keeps. Without `jax_enable_x64` it would cut 64-bit numbers short."""
    arrays, dtypes = list(captures), {}
    paging = call.options.paging
    of_cache = () if paging is None else (paging.kv_lengths, paging.q_lengths, paging.table)
    for slot, array in enumerate(captures):
        if isinstance(array, np.ndarray) and (kept := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
            arrays[slot] = array.astype(kept)
            is_exact = slot in _read_as_doubles(call.variant) or (kept == np.int32 and slot not in of_cache)
            is_cut = is_exact and not np.array_equal(arrays[slot], array)
            dtypes[slot] = None if is_cut else dtype_name(kept)
            if is_cut:
                arrays[slot] = _words(array.view(np.int64))
        elif isinstance(array, np.ndarray):
            arrays[slot] = array.copy()  # JAX may share a NumPy array's memory, and reads it some time later
    if dtypes:
        call = call._replace(variant=_retyped(call.variant, tuple(dtypes.items())))
    return call, tuple(arrays)


@functools.lru_cache(maxsize=256)
def _read_as_doubles(variant: Variant) -> frozenset[int]:
    reads = (node for node in walk(*map(resolved, variant)) if node.op is Op.READ)
    return frozenset(node.attr.slot for node in reads if node.type is Type.DOUBLE)


@functools.lru_cache(maxsize=256)
def _retyped(variant: Variant, dtypes: tuple[tuple[int, str | None], ...]) -> Variant:
    """A dtype of None marks an array that has been split into words."""
    by_slot = dict(dtypes)

    def rule(node: Node) -> Node:
        if node.op is not Op.READ or node.attr.slot not in by_slot:
            return node
        if dtype := by_slot[node.attr.slot]:
            type = Type.FLOAT if node.type.is_float else node.type
            return cast(make(Op.READ, type, node.args, node.attr._replace(dtype=dtype)), node.type)
        words = _read_words(node.attr.slot, node.args)
        return cast(bitcast(words), node.type) if node.type.is_float else words

    return Variant(*(rewrite(root, rule) for root in variant))
