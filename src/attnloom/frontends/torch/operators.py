"""Attention as torch operators, for compilers, export, transforms, dispatch modes and tensor subclasses.

Exported models name `attnloom::attention` and its arguments, so that schema may only gain arguments with defaults.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from attnloom.arrays import dtype_name
from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import check_arrays
from attnloom.call.problem import Spec
from attnloom.expr.nodes import Array, Op, Type, make, substitute, walk
from attnloom.frontends.base import Forward
from attnloom.frontends.torch import derivatives, internals
from attnloom.frontends.torch.stored import Stored, read
from attnloom.frontends.torch.tensors import Tensors, autocast, is_small, needs_gradient

_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor[] captures, SymInt[] integers, str call"
_RUNTIME = Tensors()
_LIBRARY = torch.library.Library("attnloom", "DEF")


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    # Not `torch.library.custom_op`, whose first call imports Dynamo and whose forward-mode derivative is silently 0.
    torch.library.define(f"attnloom::{name}", schema, lib=_LIBRARY, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(f"attnloom::{name}", "default", kernel, lib=_LIBRARY)
    operator = getattr(torch.ops.attnloom, name).default
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    torch.library.register_vmap(operator, functools.partial(_one_by_one, operator), lib=_LIBRARY)
    return operator


def _one_by_one(operator: Any, info: Any, axes: Any, *args: Any) -> tuple[Any, Any]:
    """The rule for vmap. Folding the mapped axis into the batch would change what `b` means."""

    def pick(arg: Any, axis: Any, index: int) -> Any:
        if isinstance(axis, list | tuple):
            return [pick(*pair, index) for pair in zip(arg, axis, strict=True)]
        return arg if axis is None else arg.select(axis, index) if info.batch_size else arg.sum(axis, dtype=arg.dtype)

    results = [operator(*pick(args, axes, index)) for index in range(max(info.batch_size, 1))]
    if isinstance(results[0], Tensor):
        return torch.stack(results)[: info.batch_size], 0
    stacked = [torch.stack(column)[: info.batch_size] for column in zip(*results, strict=True)]
    return type(results[0])(stacked), type(results[0])([0] * len(stacked))


def _split(args: Sequence[Any]) -> tuple[Stored, Inputs]:
    q, k, v, sinks, captures, integers, text = args
    return Stored(integers, text), Inputs(q, k, v, sinks, tuple(captures or ()))  # AOTInductor's empty list is None


def _joined(stored: Stored, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The operators' arguments, from q, k, v, the sinks and the captures in a row."""
    return *arrays[:4], list(arrays[4:]), stored.integers, stored.text


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    stored, inputs = _split(args)
    call, inputs = stored.call(inputs.captures), _RUNTIME.gather(inputs)
    result = _RUNTIME.forward(_RUNTIME.prepare(call, inputs), inputs).result
    return result.out, result.lse


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor]:
    """Symbolic sizes are checked when the graph runs: here that would tie it to them, and some are not known yet."""
    stored, (q, k, v, _, captures, _) = _split(args)
    options = read(stored.text, len(stored.integers), len(captures)).options
    specs = [Spec(tuple(x.shape), (), dtype_name(x.dtype)) for x in (q, k, v)]
    is_static = all(type(size) is int for spec in specs for size in spec.shape)
    if options.paging is None and (is_static or any(len(spec.shape) != 4 for spec in specs)):
        check_arrays((specs[0], specs[1], specs[2]), None, options.layout)
    rows = q.shape[:3]
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=torch.promote_types(q.dtype, torch.float32))


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *args: Any
) -> list[Tensor]:
    stored, inputs = _split(args)
    call = stored.call(inputs.captures)
    found = _RUNTIME.gradients(call, inputs, Forward(Result(out, lse)), Cotangents(d_out, d_lse), wanted)
    return [x.contiguous() for x in found]


def _fake_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *args: Any
) -> list[Tensor]:
    q, k, v, sinks, captures, *_ = args
    others = (x for x, is_wanted in zip((sinks, *captures), wanted, strict=True) if is_wanted)
    return [x.new_empty(x.shape) for x in (q, k, v, *others)]


attention = _define("attention", f"({_ARGUMENTS}) -> (Tensor out, Tensor lse)", _forward, _fake_forward)
attention_backward = _define(
    "attention_backward",
    f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
# A copy that compilers cannot see through, and so cannot drop or put off until the backward pass.
_snapshot = _define("snapshot", "(Tensor capture) -> Tensor", torch.clone, torch.empty_like)


def attend(call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
    if internals.is_forward_mode():
        return derivatives.forward(call, inputs)
    if any(isinstance(x, torch.SymFloat) for x in call.scalars):
        call, inputs = _with_floats_in_arrays(call, inputs)
    stored, arrays = Stored.of(call), (*inputs[:4], *inputs.captures)
    # torch.func can differentiate a Function, but not one that an operator applies.
    is_transformed = internals.is_taking_gradient()
    out, lse = _differentiable(stored, arrays) if is_transformed else attention(*_joined(stored, arrays))
    return out, lse


def _with_floats_in_arrays(call: Call, inputs: Inputs) -> tuple[Call, Inputs]:
    """A score's float that is computed from a length would fix that length, once it was written into the text.

    A mask's stays a number: its bounds, and so the order of its tiles, must be those of the eager call.
    """
    score, scalars, captures = call.variant.score, list(call.scalars), list(inputs.captures)
    dtype, reads = torch.promote_types(inputs.q.dtype, torch.float32), {}
    for node in walk(score):
        if node.op is Op.SCALAR and isinstance(number := scalars[node.attr.slot], torch.SymFloat):
            reads[node] = make(Op.READ, Type.FLOAT, (), Array(len(captures), dtype_name(dtype)))
            captures.append(torch.scalar_tensor(cast(float, number), dtype=dtype, device=inputs.q.device))
            scalars[node.attr.slot] = 0.0
    variant = call.variant._replace(score=substitute(score, reads))
    return Call(variant, tuple(scalars), call.options), inputs._replace(captures=tuple(captures))


def _with_autograd(*args: Any) -> Any:
    stored, inputs = _split(args)
    arrays = (*inputs[:4], *inputs.captures)
    if internals.is_forward_mode() or internals.is_taking_gradient():
        return derivatives.forward(stored.call(inputs.captures), inputs)
    return _differentiable(stored, arrays) if needs_gradient(arrays) else _Attend.forward(stored, *arrays)


def _with_autocast(*args: Any) -> Any:
    stored, (q, k, v, sinks, captures, _) = _split(args)
    arrays = *autocast(q, k, v), sinks, *captures
    with torch.autocast(q.device.type, enabled=False):
        return attention(*_joined(stored, arrays))


for _key, _kernel in ("Autograd", _with_autograd), ("AutocastCPU", _with_autocast), ("AutocastCUDA", _with_autocast):
    _LIBRARY.impl("attention", _kernel, _key)


def _differentiable(stored: Stored, arrays: Sequence[Any]) -> Any:
    captures = (_Snapshot.apply(x) if is_small(x, arrays[0]) else x for x in arrays[4:])  # type: ignore[no-untyped-call]
    return _Attend.apply(stored, *arrays[:4], *captures)  # type: ignore[no-untyped-call]


class _Snapshot(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(capture: Tensor) -> Any:
        return _snapshot(capture)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class _Attend(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(stored: Stored, *arrays: Any) -> Any:
        with internals.below_autograd():
            return attention(*_joined(stored, arrays))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.stored = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        cotangents = Cotangents(torch.zeros_like(saved[0]) if d_out is None else d_out, d_lse)
        return None, *in_places(differentiate(ctx.stored, wanted, cotangents, saved), wanted)


def differentiate(stored: Stored, wanted: Sequence[bool], cotangents: Cotangents, saved: Sequence[Any]) -> Any:
    """The backward pass, itself differentiable. `saved` is out, lse, q, k, v, the sinks and the captures."""
    if any(map(internals.is_batched_cotangent, cotangents)):
        return _each_cotangent(functools.partial(differentiate, stored, wanted, saved=saved), cotangents)
    if internals.is_forward_mode():
        return _plain_backward(stored, wanted, *cotangents, *saved)
    flags = sum(is_wanted << place for place, is_wanted in enumerate(wanted))  # one value, for torch.func's sake
    return _Backward.apply(stored, flags, *cotangents, *saved)  # type: ignore[no-untyped-call]


def _each_cotangent(pull_back: Callable[[Cotangents], Sequence[Tensor]], cotangents: Cotangents) -> list[Tensor]:
    found = {
        name: internals.unbatch(x) for name, x in cotangents._asdict().items() if internals.is_batched_cotangent(x)
    }
    stacks, rebatch = [stack for stack, _ in found.values()], next(iter(found.values()))[1]
    results = [pull_back(cotangents._replace(**dict(zip(found, x, strict=True)))) for x in zip(*stacks, strict=True)]
    return [rebatch(torch.stack(column)) for column in zip(*results, strict=True)]


def in_places(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradients to q, k, v and the wanted arrays, with None for each of the others."""
    others = iter(gradients[3:])
    return [*gradients[:3], *(next(others) if is_wanted else None for is_wanted in wanted)]


def _plain_backward(stored: Stored, wanted: Sequence[bool], *arrays: Any) -> list[Tensor]:
    d_out, d_lse, out, lse, q, k, v, sinks, *captures = arrays
    inputs = Inputs(q, k, v, sinks, tuple(captures))
    return derivatives.backward(stored.call(captures), inputs, Result(out, lse), Cotangents(d_out, d_lse), wanted)


def _wanted(flags: int, arrays: Sequence[Any]) -> list[bool]:
    return [bool(flags >> place & 1) for place in range(len(arrays) - 7)]


class _Backward(torch.autograd.Function):
    """Its arrays are d_out, d_lse, out, lse, q, k, v, the sinks and the captures."""

    generate_vmap_rule = True

    @staticmethod
    def forward(stored: Stored, flags: int, *arrays: Any) -> Any:
        return tuple(attention_backward(*arrays[:4], _wanted(flags, arrays), *_joined(stored, arrays[4:])))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.stored, ctx.flags = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        arrays = ctx.saved_tensors

        def gradients(varied: dict[int, Tensor]) -> list[Tensor]:
            chosen = (varied.get(place, x) for place, x in enumerate(arrays))
            return _plain_backward(ctx.stored, _wanted(ctx.flags, arrays), *chosen)

        varied = {place: x for place, x in enumerate(arrays) if ctx.needs_input_grad[place + 2]}
        (found,) = torch.func.vjp(gradients, varied)[1](list(cotangents))
        return None, None, *map(found.get, range(len(arrays)))
