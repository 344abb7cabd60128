"""Attention as torch operators, for compilers, export, transforms, dispatch modes and tensor subclasses.

Exported models name these operators and their arguments, so a schema may only gain arguments with defaults.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from attnloom.arrays import dtype_name
from attnloom.backends.protocol import Cotangents, Result, Tangents
from attnloom.call.arguments import Call, Inputs, Options
from attnloom.call.checks import check_arrays
from attnloom.call.problem import Spec
from attnloom.call.stored import Stored, read
from attnloom.expr.nodes import Array, Op, make, substitute, walk
from attnloom.frontends.imports import import_after
from attnloom.frontends.torch import autograd, derivatives, internals
from attnloom.frontends.torch.tensors import Tensors, autocast, has_values, is_direct, is_ready, needs_gradient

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


def _joined(stored: Stored, inputs: Inputs) -> tuple[Any, ...]:
    return *inputs[:4], list(inputs.captures), stored.integers, stored.text


def _forward(*args: Any) -> tuple[Tensor, ...]:
    stored, inputs = _split(args)
    return (*_RUNTIME.forward(stored.call(inputs.captures), _RUNTIME.gather(inputs)),)


def _fake_forward(*args: Any) -> tuple[Tensor, ...]:
    """Symbolic sizes are checked when the graph runs: here that would tie it to them, and some are not known yet."""
    stored, (q, k, v, _, captures, _) = _split(args)
    options = read(stored.text, len(stored.integers), len(captures)).options
    specs = [Spec(tuple(x.shape), (), dtype_name(x.dtype)) for x in (q, k, v)]
    is_static = all(type(size) is int for spec in specs for size in spec.shape)
    if options.paging is None and (is_static or any(len(spec.shape) != 4 for spec in specs)):
        check_arrays(specs, None, options.layout)
    rows, wide = q.shape[:3], torch.promote_types(q.dtype, torch.float32)
    return q.new_empty((*rows, v.shape[-1])), q.new_empty(rows, dtype=wide), q.new_empty(rows, dtype=wide)


def _backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, lse_error: Tensor, wanted: list[bool], *args: Any
) -> list[Tensor]:
    stored, inputs = _split(args)
    call, result = stored.call(inputs.captures), Result(out, lse, lse_error)
    found = _RUNTIME.gradients(call, _RUNTIME.gather(inputs), result, Cotangents(d_out, d_lse), wanted)
    # A stored call's arrays may be of any dtype, and on the CPU, where `gather` had to convert them.
    return [x.to(like).contiguous() for x, like in zip(found, _differentiated(inputs, wanted), strict=True)]


def _fake_backward(*args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _differentiated(_split(args[6:])[1], args[5])]


def _differentiated(inputs: Inputs, wanted: Sequence[bool]) -> list[Tensor]:
    others: tuple[Any, ...] = inputs.sinks, *inputs.captures
    return [*inputs[:3], *itertools.compress(others, wanted)]


def _tangent(out: Tensor, lse: Tensor, lse_error: Tensor, tangents: Sequence[Tensor | None], *args: Any) -> Any:
    stored, inputs = _split(args)
    call, result = stored.call(inputs.captures), Result(out, lse, lse_error)
    return tuple(x.contiguous() for x in _RUNTIME.tangent(call, _RUNTIME.gather(inputs), result, *_by_slot(tangents)))


def _fake_tangent(out: Tensor, lse: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    return out.new_empty(out.shape), lse.new_empty(lse.shape)


def _by_slot(tangents: Sequence[Tensor | None]) -> tuple[Tangents, tuple[int, ...]]:
    """From those of q, k, v, the sinks and all the captures in a row."""
    q, k, v, sinks, *captures = tangents
    slots = tuple([slot for slot, x in enumerate(captures) if x is not None])
    return Tangents(q, k, v, sinks, tuple([captures[slot] for slot in slots])), slots


def _statistics(*args: Any) -> tuple[Tensor, ...]:
    stored, inputs = _split(args)
    return (*_RUNTIME.statistics(stored.call(inputs.captures), _RUNTIME.gather(inputs)),)


def _fake_statistics(*args: Any) -> tuple[Tensor, ...]:
    (stored, (q, k, _, _, captures, _)), rows = _split(args), _fake_forward(*args)[1].shape
    swap = read(stored.text, len(stored.integers), len(captures)).options.layout.swap
    keys = swap((*swap(tuple(rows))[:2], swap(tuple(k.shape))[2]))
    return tuple(q.new_empty(shape, dtype=torch.float32) for shape in (rows, rows, keys))


_RESULT, _COTANGENTS = "Tensor out, Tensor lse, Tensor lse_error", "Tensor d_out, Tensor? d_lse"
attention = _define("attention_v2", f"({_ARGUMENTS}) -> ({_RESULT})", _forward, _fake_forward)
attention_backward = _define(
    "attention_v2_backward",
    f"({_COTANGENTS}, {_RESULT}, bool[] wanted, {_ARGUMENTS}) -> Tensor[]",
    _backward,
    _fake_backward,
)
attention_tangent = _define(
    "attention_tangent", f"({_RESULT}, Tensor?[] tangents, {_ARGUMENTS}) -> (Tensor, Tensor)", _tangent, _fake_tangent
)
statistics = _define("statistics", f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _statistics, _fake_statistics)
_define("snapshot", "(Tensor capture) -> Tensor", torch.clone, torch.empty_like)


def _first_backward(
    d_out: Tensor, d_lse: Tensor | None, out: Tensor, lse: Tensor, wanted: list[bool], *args: Any
) -> Any:
    """It is not given lse's error, so it runs the forward pass again."""
    stored, inputs = _split(args)
    call = stored.call(inputs.captures).with_options(for_backward=True)
    return attention_backward(d_out, d_lse, *attention(*_joined(Stored.of(call), inputs)), wanted, *args)


# The operators of format version 1.
_LIBRARY.define(f"attention({_ARGUMENTS}) -> (Tensor out, Tensor lse)")
_LIBRARY.impl("attention", lambda *args: attention(*args)[:2], "CompositeImplicitAutograd")
_LIBRARY.define(f"attention_backward({_COTANGENTS}, Tensor out, Tensor lse, bool[] wanted, {_ARGUMENTS}) -> Tensor[]")
_LIBRARY.impl("attention_backward", _first_backward, "CompositeImplicitAutograd")


def attend(call: Call, inputs: Inputs) -> Result:
    """For a call that something records or wraps."""
    if internals.forward_levels() > 1:  # torch takes the tangent of a Function's tangent to be 0
        return derivatives.forward(call, inputs)
    if any(isinstance(x, torch.SymFloat) for x in call.scalars):
        call, inputs = _with_floats_in_arrays(call, inputs)
    # torch.func can differentiate a Function, but not one that an operator applies.
    if internals.is_forward_mode() or internals.is_taking_gradient():
        return autograd.attend(OneDevice(call), inputs._replace(memo=None))
    return Result(*attention(*_joined(Stored.of(call), inputs)))


def summarise(call: Call, inputs: Inputs) -> Sequence[Tensor]:
    """Likewise. The inputs are detached."""
    if any(isinstance(x, torch.SymFloat) for x in call.scalars):
        call, inputs = _with_floats_in_arrays(call, inputs)
    return statistics(*_joined(Stored.of(call), inputs))  # type: ignore[no-any-return]


def _with_floats_in_arrays(call: Call, inputs: Inputs) -> tuple[Call, Inputs]:
    """A score's float that is computed from a length would fix that length, once it was written into the text.

    A mask's stays a number: its bounds, and so the order of its tiles, must be those of the eager call.
    """
    score, scalars, captures = call.variant.score, list(call.scalars), list(inputs.captures)
    dtype, reads = torch.promote_types(inputs.q.dtype, torch.float32), {}
    for node in walk(score):
        if node.op is Op.SCALAR and isinstance(number := scalars[node.attr.slot], torch.SymFloat):
            reads[node] = make(Op.READ, node.type, (), Array(len(captures), dtype_name(dtype)))
            captures.append(torch.scalar_tensor(cast(float, number), dtype=dtype, device=inputs.q.device))
            scalars[node.attr.slot] = 0.0
    variant = call.variant._replace(score=substitute(score, reads))
    return Call(variant, tuple(scalars), call.options), inputs._replace(captures=tuple(captures))


def _with_autograd(*args: Any) -> Any:
    stored, inputs = _split(args)
    if internals.forward_levels() or internals.is_taking_gradient():
        return (*derivatives.forward(stored.call(inputs.captures), inputs),)
    if internals.is_forward_mode() or needs_gradient((*inputs[:4], *inputs.captures)):
        return (*autograd.attend(OneDevice(stored.call(inputs.captures)), inputs),)
    with internals.below_autograd():
        return attention(*_joined(stored, inputs))


def _with_autocast(*args: Any) -> Any:
    with_dtype = autocast(*args[:3])
    with torch.autocast(args[0].device.type, enabled=False):
        return attention(*_joined(*_split((*with_dtype, *args[3:]))))


for _key, _kernel in ("Autograd", _with_autograd), ("AutocastCPU", _with_autocast), ("AutocastCUDA", _with_autocast):
    _LIBRARY.impl("attention_v2", _kernel, _key)


@functools.lru_cache(maxsize=256)
def _for_backward(options: Options) -> Options:
    return options._replace(for_backward=options.paging is None)


@dataclass(slots=True)
class OneDevice:
    """The `Passes` of a plain call: straight to the kernels if nothing is watching, and else through the operators."""

    call: Call
    memo: dict[Any, Any] | None = None

    def __post_init__(self) -> None:
        self.call = Call(self.call.variant, self.call.scalars, _for_backward(self.call.options))

    def forward(self, inputs: Inputs) -> Result:
        if is_ready(inputs := Inputs(*inputs[:5], self.memo)):
            return _RUNTIME.forward(self.call, inputs)
        if has_values((*inputs[:4], *inputs.captures)):
            return _RUNTIME.forward(self.call, _RUNTIME.gather(inputs))
        with internals.below_autograd():
            return Result(*attention(*_joined(Stored.of(self.call), inputs)))

    def backward(
        self, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Itself differentiable."""
        arrays = *cotangents, *result, *inputs[:4], *inputs.captures
        if any(map(internals.is_batched_cotangent, cotangents)):
            return _each_vector(lambda x: self.backward(inputs, result, Cotangents(*x), wanted), cotangents)
        if not torch.is_grad_enabled() and is_direct(arrays) and not any(map(internals.is_symbolic_zero, cotangents)):
            inputs = inputs if is_ready(inputs := Inputs(*inputs[:5], self.memo)) else _RUNTIME.gather(inputs)
            return _RUNTIME.gradients(self.call, inputs, result, cotangents, wanted)
        if internals.is_forward_mode():
            return derivatives.backward(self.call, inputs, result, cotangents, wanted)
        flags = sum(is_wanted << place for place, is_wanted in enumerate(wanted))  # one value, for torch.func's sake
        return _Backward.apply(self, flags, *arrays)  # type: ignore[no-any-return,no-untyped-call]

    def tangent(self, inputs: Inputs, result: Result, tangents: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Of out and lse, from those of q, k, v, the sinks and the captures. Itself differentiable, in reverse."""
        arrays = *result, *inputs[:4], *inputs.captures, *tangents
        if any(map(internals.is_batched_cotangent, tangents)):  # from a vectorised `autograd.functional.jacobian`
            return _each_vector(functools.partial(self.tangent, inputs, result), tangents)
        if internals.is_transforming():
            return _Tangent.apply(self, *arrays)  # type: ignore[no-any-return,no-untyped-call]
        return (internals.unbound_apply(_Tangent) if needs_gradient(arrays) else _Tangent.forward)(self, *arrays)  # type: ignore[no-any-return]


def _each_vector(linear: Callable[[list[Any]], Sequence[Tensor]], vectors: Sequence[Any]) -> list[Tensor]:
    """Apply a pass to each of a batch of cotangents or tangents."""
    found = {place: internals.unbatch(x) for place, x in enumerate(vectors) if internals.is_batched_cotangent(x)}
    stacks, rebatch = [stack for stack, _ in found.values()], next(iter(found.values()))[1]
    entries = (dict(enumerate(vectors)) | dict(zip(found, x, strict=True)) for x in zip(*stacks, strict=True))
    results = [linear([*entry.values()]) for entry in entries]
    return [rebatch(torch.stack(column)) for column in zip(*results, strict=True)]


def _unflattened(flags: int, arrays: Sequence[Any]) -> tuple[Inputs, Result, Cotangents, list[bool]]:
    d_out, d_lse, out, lse, lse_error, q, k, v, sinks, *captures = arrays
    wanted = [bool(flags >> place & 1) for place in range(1 + len(captures))]
    return Inputs(q, k, v, sinks, tuple(captures)), Result(out, lse, lse_error), Cotangents(d_out, d_lse), wanted


class _Backward(torch.autograd.Function):
    """The backward operator, for second derivatives. Its arrays are the cotangents, the result and the inputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(passes: OneDevice, flags: int, *arrays: Any) -> Any:
        inputs, result, cotangents, wanted = _unflattened(flags, arrays)
        return tuple(attention_backward(*cotangents, *result, wanted, *_joined(Stored.of(passes.call), inputs)))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.passes, ctx.flags = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        def gradients(*arrays: Any) -> list[Tensor]:
            return derivatives.backward(ctx.passes.call, *_unflattened(ctx.flags, arrays))

        return None, None, *derivatives.pulled_back(gradients, ctx.saved_tensors, ctx.needs_input_grad[2:], cotangents)


def _with_tangents(arrays: Sequence[Any]) -> tuple[Inputs, Result, Sequence[Any]]:
    out, lse, lse_error, *rest = arrays
    q, k, v, sinks, *captures = rest[: len(rest) // 2]
    return Inputs(q, k, v, sinks, tuple(captures)), Result(out, lse, lse_error), rest[len(rest) // 2 :]


class _Tangent(torch.autograd.Function):
    """The tangent pass. Its arrays are the result, the inputs and their tangents."""

    generate_vmap_rule = True

    @staticmethod
    def forward(passes: OneDevice, *arrays: Any) -> Any:
        inputs, result, tangents = _with_tangents(arrays)
        if has_values(arrays):
            return _RUNTIME.tangent(
                passes.call, _RUNTIME.gather(Inputs(*inputs[:5], passes.memo)), result, *_by_slot(tangents)
            )
        return attention_tangent(*result, tangents, *_joined(Stored.of(passes.call), inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.passes = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        def tangent(*arrays: Any) -> Sequence[Tensor]:
            inputs, result, tangents = _with_tangents(arrays)
            return derivatives.tangent(ctx.passes.call, inputs, result, *_by_slot(tangents))

        return None, *derivatives.pulled_back(tangent, ctx.saved_tensors, ctx.needs_input_grad[1:], cotangents)


import_after("torch.utils.flop_counter", "attnloom.frontends.torch.flops")
import_after("torch.onnx._internal.exporter._decomp", "attnloom.frontends.torch.onnx")
