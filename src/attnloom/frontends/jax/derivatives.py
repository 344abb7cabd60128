"""Differentiation: the forward primitive's tangent is a linear primitive, whose transpose is the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from attnloom.backends.protocol import Cotangents, Result, Tangents
from attnloom.call.arguments import Call
from attnloom.call.pages import NO_GRADIENT
from attnloom.errors import UnsupportedError
from attnloom.expr.derivative import read_slopes
from attnloom.expr.lowering import lower, wide_slots
from attnloom.frontends.jax.arrays import Placed
from attnloom.frontends.jax.primitives import (
    BACKWARD,
    DEFINITIONS,
    FORWARD,
    TANGENT,
    Static,
    backward,
    bind,
    define,
    on_portable,
    sinks_gradient,
)


def register() -> None:
    ad.primitive_jvps[FORWARD] = _differentiate
    ad.primitive_transposes[TANGENT] = _transpose
    ad.primitive_transposes[DERIVATIVE] = _transpose_derivative
    for primitive in (BACKWARD, TANGENT, DERIVATIVE):
        ad.primitive_jvps[primitive] = functools.partial(_differentiate_again, primitive)


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Any], *, static: Static, tree: Any, slots: tuple[int, ...]
) -> tuple[Sequence[Array], Sequence[Any]]:
    call = static.call
    if call.options.paging is not None:
        raise UnsupportedError(NO_GRADIENT)
    static = static.for_backward()
    out, lse, lse_error = FORWARD.bind(*primals, static=static, tree=tree, slots=slots)
    (given,) = tree.unflatten([None if type(x) is ad.Zero else x for x in tangents])
    # An array that only the mask reads has no gradient, and a kernel need not be compiled to say so.
    varied = tuple(slot for slot, tangent in enumerate(given.captures) if tangent is not None)
    reads = read_slopes(lower(call.variant, wide_slots(call.scalars)).score, varied)
    slots = tuple(sorted({read.load.attr.slot for read in reads}))
    linear = Tangents(given.q, given.k, given.v, given.sinks, tuple(given.captures[slot] for slot in slots))
    results: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in (out, lse, lse_error)]
    if jax.tree.leaves(linear):
        results[:2] = bind(TANGENT, static, (*tree.unflatten(primals), Result(out, lse, lse_error), linear), slots)
    return (out, lse, lse_error), results


def _transpose(given: Sequence[Any], *operands: Any, static: Static, tree: Any, slots: tuple[int, ...]) -> list[Any]:
    if all(type(x) is ad.Zero for x in given):
        return [None] * len(operands)
    inputs, result, tangents = tree.unflatten(operands)
    d_out, d_lse = given
    cotangents = Cotangents(ad.instantiate_zeros(d_out), None if type(d_lse) is ad.Zero else d_lse)
    found = backward(static, inputs, result, cotangents, slots)
    d_sinks = None if tangents.sinks is None else sinks_gradient(static, inputs, result, cotangents)
    gradients = (found.q, found.k, found.v, d_sinks, *found.captures)
    pairs = zip((*tangents[:4], *tangents.captures), gradients, strict=True)
    wanted = [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs if x is not None]
    return [None] * (len(operands) - len(wanted)) + wanted


class _Derivative(NamedTuple):
    """Of a primitive with these parameters, towards its operands in `places`. It takes the place of `slots`."""

    primitive: Primitive
    tree: Any
    slots: Any
    places: tuple[int, ...]
    is_transposed: bool = False


def _derivative_types(call: Call, of: _Derivative, primals: Sequence[Any], vectors: Sequence[Any]) -> Sequence[Any]:
    if of.is_transposed:
        return [primals[place] for place in of.places]
    return DEFINITIONS[of.primitive].types(call, of.slots, *of.tree.unflatten(primals))


def _run_derivative(
    runtime: Placed, call: Call, of: _Derivative, primals: Sequence[Array], vectors: Sequence[Array]
) -> Any:
    """No kernel has a derivative of its own, so JAX differentiates the loops of `portable`."""
    if call.options.backend not in (None, "portable"):
        raise UnsupportedError(
            f'backend="{call.options.backend}" has only first derivatives. '
            'Pass backend=None or backend="portable" for higher ones.'
        )
    setting = runtime.setting(primals[0])
    runtime = Placed(setting.device, setting.allow_tf32, is_differentiated=True)

    def function(varied: Sequence[Array]) -> list[Array]:
        operands = dict(enumerate(primals)) | dict(zip(of.places, varied, strict=True))
        run = DEFINITIONS[of.primitive].run
        return list(run(runtime, on_portable(call), of.slots, *of.tree.unflatten(operands.values())))

    point = [primals[place] for place in of.places]
    if of.is_transposed:
        return jax.vjp(function, point)[1](list(vectors))[0]
    return jax.jvp(function, (point,), (list(vectors),))[1]


# (primals, vectors), and linear in the vectors. Being one equation, it costs nothing where a loss stops the tangent.
DERIVATIVE = define("derivative", _derivative_types, _run_derivative)


def _differentiate_again(
    primitive: Primitive, primals: Sequence[Array], tangents: Sequence[Any], *, static: Static, tree: Any, slots: Any
) -> tuple[Sequence[Array], Sequence[Array]]:
    results = primitive.bind(*primals, static=static, tree=tree, slots=slots)
    places = tuple(place for place, x in enumerate(tangents) if type(x) is not ad.Zero)
    operands = list(primals), [tangents[place] for place in places]
    plain = static._replace(interpreter=None, partitioner=None)
    return results, bind(DERIVATIVE, plain, operands, _Derivative(primitive, tree, slots, places))


def _transpose_derivative(given: Sequence[Any], *operands: Any, static: Static, tree: Any, slots: Any) -> list[Any]:
    if all(type(x) is ad.Zero for x in given):
        return [None] * len(operands)
    places = tuple(place for place, x in enumerate(operands) if ad.is_undefined_primal(x))
    point = [ad.instantiate_zeros(ad.Zero(x.aval)) if place in places else x for place, x in enumerate(operands)]
    transposed = _Derivative(DERIVATIVE, tree, slots, places, is_transposed=True)
    found = bind(DERIVATIVE, static, (point, [*map(ad.instantiate_zeros, given)]), transposed)
    return [*map(dict(zip(places, found, strict=True)).get, range(len(operands)))]
