"""Attention as JAX primitives. A back end is chosen when one is lowered, since only then is the platform known.

Operands travel as the leaves of a pytree, whose structure is the parameter `tree`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax._src.config import _check_vma
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from attnloom.arrays import AnyArray
from attnloom.backends.protocol import Cotangents, Gradients, Result, Tangents
from attnloom.call.arguments import Call, Inputs
from attnloom.frontends.jax.arrays import Placed, device_for, enable_x64, numpy_rules
from attnloom.frontends.jax.interpreter import Interpreter, tpu_interpreter


def on_portable(call: Call) -> Call:
    return call.with_options(backend="portable", invariant=False)


class Static(NamedTuple):
    """All that shapes a call beside its arrays' types."""

    call: Call
    allow_tf32: bool
    interpreter: Interpreter | None = None
    partitioner: Any = None  # a `sharding.automatic.Partitioner`, where the compiler may spread the call over devices
    digits: str = ""  # the scalars', since 0.0 and -0.0 compare equal

    @staticmethod
    def now(call: Call, allow_tf32: bool) -> Static:
        interpreter = tpu_interpreter() if call.options.backend == "tpu" else None
        return Static(call, allow_tf32, interpreter, digits=repr(call.scalars))

    def for_backward(self) -> Static:
        return self._replace(call=self.call.with_options(for_backward=True))

    def runtime(self, platform: str) -> Placed:
        return Placed(device_for("tpu" if self.interpreter else platform), self.allow_tf32)


def forward(static: Static, inputs: Inputs) -> Result:
    return Result(*bind(FORWARD, static, (inputs,)))


def backward(
    static: Static, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
) -> Gradients:
    q, k, v, *captures = bind(BACKWARD, static, (inputs, result, cotangents), slots)
    return Gradients(q, k, v, tuple(captures))


def bind(primitive: Primitive, static: Static, operands: tuple[Any, ...], slots: Hashable = ()) -> list[Array]:
    leaves, tree = jax.tree.flatten(operands)
    return list(primitive.bind(*equally_varying(leaves), static=static, tree=tree, slots=slots))


def sinks_gradient(static: Static, inputs: Inputs, result: Result, cotangents: Cotangents) -> AnyArray:
    with numpy_rules():
        return static.runtime("cpu").sinks_gradient(static.call.options.layout, inputs.sinks, result, cotangents)


def varying_axes(array: Array) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def equally_varying(arrays: Sequence[Array]) -> list[Array]:
    """Inside `shard_map`, mark all as varying over the same mesh axes. The mark's transpose sums a gradient."""
    each = list(map(varying_axes, arrays))
    union = frozenset().union(*each)
    lax: Any = jax.lax  # JAX 0.7, which torch_xla pins, has only the older function
    vary = functools.partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary
    return [x if axes == union else vary(x, tuple(union - axes)) for x, axes in zip(arrays, each, strict=True)]


def _run_forward(runtime: Placed, call: Call, slots: tuple[int, ...], inputs: Inputs) -> Sequence[Array]:
    return runtime.forward(call, inputs)


def _run_backward(
    runtime: Placed, call: Call, slots: tuple[int, ...], inputs: Inputs, result: Result, cotangents: Cotangents
) -> Sequence[Array]:
    found = runtime.backward(call, inputs, result, cotangents, slots)
    return found.q, found.k, found.v, *found.captures


def _run_tangent(
    runtime: Placed, call: Call, slots: tuple[int, ...], inputs: Inputs, result: Result, tangents: Tangents
) -> Sequence[Array]:
    return runtime.tangent(call, inputs, result, tangents, slots)


def _run_statistics(runtime: Placed, call: Call, slots: tuple[int, ...], inputs: Inputs) -> Sequence[Array]:
    return runtime.statistics(call, inputs)


def _forward_types(call: Call, slots: tuple[int, ...], inputs: Inputs) -> Sequence[Any]:
    q = inputs.q
    rows = PartitionSpec(*tuple(q.sharding.spec)[:3])
    out = q.update(shape=(*q.shape[:3], inputs.v.shape[3]), sharding=q.sharding.update(spec=rows))
    lse = out.update(
        shape=q.shape[:3], dtype=jnp.promote_types(q.dtype, "float32"), sharding=q.sharding.update(spec=rows)
    )
    return out, lse, lse


def _backward_types(call: Call, slots: tuple[int, ...], inputs: Inputs, *rest: Any) -> Sequence[Any]:
    return inputs.q, inputs.k, inputs.v, *(inputs.captures[slot] for slot in slots)


def _tangent_types(
    call: Call, slots: tuple[int, ...], inputs: Inputs, result: Result, tangents: Tangents
) -> Sequence[Any]:
    return result.out, result.lse


def _statistics_types(call: Call, slots: tuple[int, ...], inputs: Inputs) -> Sequence[Any]:
    axis, rows = call.options.layout.swap((0, 1, 2))[2], _forward_types(call, (), inputs)[1].update(dtype=jnp.float32)
    return rows, rows, rows.update(shape=(*rows.shape[:axis], inputs.k.shape[axis], *rows.shape[axis + 1 :]))


def _plain(kinds: Sequence[Any]) -> list[Any]:
    """Without the marks of `shard_map`, which the loops inside a back end would have to carry."""
    return [jax.core.ShapedArray(kind.shape, kind.dtype) for kind in kinds]


class Definition(NamedTuple):
    types: Callable[..., Sequence[Any]]  # of the results, from the call, `slots` and the operands' types
    run: Callable[..., Sequence[Array]]  # from a runtime, the call, `slots` and the operands


DEFINITIONS: dict[Primitive, Definition] = {}


def define(name: str, types: Callable[..., Sequence[Any]], run: Callable[..., Sequence[Array]]) -> Primitive:
    primitive = Primitive(f"attnloom_{name}")
    DEFINITIONS[primitive] = Definition(types, run)
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames=("static", "tree", "slots"))

    def evaluate(*arrays: Array, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(*arrays, **parameters)

    def abstract(*kinds: Any, static: Static, tree: Any, slots: tuple[int, ...]) -> Any:
        with numpy_rules():
            results = [kind.update(weak_type=False) for kind in types(static.call, slots, *tree.unflatten(kinds))]
        return results, static.interpreter.effects if static.interpreter else frozenset()

    def lower(platform: str | None, context: Any, *values: Any, static: Static, tree: Any, slots: Any) -> Any:
        runtime = static.runtime(platform or context.module_context.platforms[0])
        partitioned = static.partitioner and static.partitioner(primitive, context, static, tree, slots)
        rule = mlir.lower_fun(partitioned or (lambda *x: run(runtime, static.call, slots, *tree.unflatten(x))))
        inner = context.replace(avals_in=_plain(context.avals_in), avals_out=_plain(context.avals_out))
        inner.dim_var_values = [*map(_widened, context.dim_var_values)]
        interpreted = static.interpreter.mode() if static.interpreter else contextlib.nullcontext()
        # Integers in expressions have 64 bits. Lowering is the one place where JAX allows that to a part of a program.
        with enable_x64(True), numpy_rules(), jax.disable_jit(False), _check_vma(False), interpreted:
            results = rule(inner, *values)
        if partitioned:
            static.partitioner.name(results[0].owner, primitive, context, static, tree, slots, runtime.setting(None))
        context.set_tokens_out(inner.tokens_out)
        return results

    primitive.def_impl(evaluate)
    primitive.def_effectful_abstract_eval(abstract)
    for platform in (None, "cpu", "cuda", "rocm", "tpu"):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)
    return primitive


def _widened(size: Any) -> Any:
    """An export's symbolic size, as functions that are lowered with 64-bit integers take it."""
    return stablehlo.convert(ir.RankedTensorType.get([], ir.IntegerType.get_signless(64)), size)


FORWARD = define("forward", _forward_types, _run_forward)  # (inputs,)
BACKWARD = define("backward", _backward_types, _run_backward)  # (inputs, result, cotangents)
TANGENT = define("tangent", _tangent_types, _run_tangent)  # (inputs, result, tangents); linear in the last
STATISTICS = define("statistics", _statistics_types, _run_statistics)  # (inputs,)
