"""Differentiation: the forward primitive's tangent is a linear primitive, whose transpose is the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
from jax import Array
from jax.interpreters import ad

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.pages import NO_GRADIENT
from attnloom.errors import UnsupportedError
from attnloom.expr.derivative import read_slopes
from attnloom.expr.lowering import lower, wide_slots
from attnloom.frontends.jax.primitives import (
    BACKWARD,
    FORWARD,
    TANGENT,
    Static,
    Tangents,
    backward,
    bind,
    sinks_gradient,
)


def register() -> None:
    ad.primitive_jvps[FORWARD] = _differentiate
    ad.primitive_transposes[TANGENT] = _transpose
    ad.primitive_jvps[BACKWARD] = ad.primitive_jvps[TANGENT] = _refuse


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
    inputs, result, tangents = tree.unflatten(operands)
    d_out, d_lse = given
    cotangents = Cotangents(ad.instantiate_zeros(d_out), None if type(d_lse) is ad.Zero else d_lse)
    found = backward(static, inputs, result, cotangents, slots)
    d_sinks = None if tangents.sinks is None else sinks_gradient(static, inputs, result, cotangents)
    gradients = (found.q, found.k, found.v, d_sinks, *found.captures)
    pairs = zip((*tangents[:4], *tangents.captures), gradients, strict=True)
    wanted = [gradient if ad.is_undefined_primal(x) else None for x, gradient in pairs if x is not None]
    return [None] * (len(operands) - len(wanted)) + wanted


def _refuse(*args: Any, **parameters: Any) -> NoReturn:
    raise UnsupportedError(
        "attnloom has no second derivatives. Where they are needed, write that attention out in jax.numpy."
    )
