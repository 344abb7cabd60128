"""The one differentiable wrapper. Eager calls, the operators, rings and torch_xla differ only in their `Passes`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.pages import NO_GRADIENT
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import Node, Op, walk
from attnloom.frontends.torch import internals
from attnloom.frontends.torch.tensors import PLAIN_TYPES, has_values

_ALWAYS_COPIED = 2**20  # elements


class Passes(Protocol):
    """Not a tuple, so that torch's transforms pass it on whole. The inputs that it gets have no memo.

    Forward mode needs one more method: see `operators.OneDevice.tangent`.
    """

    @property
    def call(self) -> Call: ...

    def forward(self, inputs: Inputs) -> Result: ...

    def backward(
        self, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The gradients to q, k, v, and those of the sinks and the captures that are `wanted`."""


def attend(passes: Passes, inputs: Inputs) -> Result:
    q, k, v, sinks, captures, memo = inputs
    frozen = () if memo is None else _slots_read(passes.call.variant.mask)
    kept = [_kept(x, q, slot in frozen) for slot, x in enumerate(captures)]
    apply: Callable[..., Any] = Attend.apply if internals.is_transforming() else _apply_at_once
    return Result(*apply(passes, q, k, v, None if sinks is None else _kept(sinks, q), *kept))


@functools.lru_cache(maxsize=1024)
def _slots_read(root: Node) -> frozenset[int]:
    return frozenset(node.attr.slot for node in walk(root) if node.op is Op.READ)


def _kept(array: Tensor, q: Tensor, is_frozen: bool = False) -> Tensor:
    """The backward pass must see the forward's values, so an array is copied, and may be refilled in between.

    One that is larger than q, such as a dense bias, is not: autograd raises if it has changed. But autograd cannot see
    writes through NumPy, which leaves a storage that cannot be resized, nor keep what was made in inference mode.
    """
    count = internals.example_size(array.numel())
    is_small = count <= _ALWAYS_COPIED or count <= internals.example_size(q.numel())
    is_plain = type(array) in PLAIN_TYPES and internals.has_storage(array)
    is_unseen = is_plain and (array.is_inference() or not (is_frozen or array.untyped_storage().resizable()))
    if not (is_unseen or (is_small and not is_frozen)):
        return array
    return array.clone() if has_values([array]) else snapshot(array)


def snapshot(array: Tensor) -> Tensor:
    """A copy that compilers cannot see through, and so cannot drop or put off until the backward pass."""
    return array.clone() if array.device.type == "xla" else _Snapshot.apply(array)  # type: ignore[no-untyped-call]


def refuse_second_derivative(where: str) -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError(f"attention has no second derivatives {where}. Leave out create_graph=True.")


def in_places(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The gradients to q, k, v and the wanted arrays, with None for each of the others."""
    others = iter(gradients[3:])
    return [*gradients[:3], *(next(others) if is_wanted else None for is_wanted in wanted)]


class Attend(torch.autograd.Function):
    """Its arrays are q, k, v, the sinks and the captures."""

    generate_vmap_rule = True

    @staticmethod
    def forward(passes: Passes, *arrays: Any) -> Any:
        return (*passes.forward(Inputs(arrays[0], arrays[1], arrays[2], arrays[3], arrays[4:])),)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.passes = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])
        if internals.is_forward_mode():  # the mark would get lost in a vmap, so lse's error gets a tangent of 0
            ctx.save_for_forward(*output, *inputs[1:])
        else:
            ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> Any:
        # Before autograd can complain that the cache has changed since. A compiler only records the backward pass.
        if ctx.passes.call.options.paging is not None and has_values([d_out, d_lse]):
            raise UnsupportedError(NO_GRADIENT)
        (out, lse, lse_error, q, k, v, sinks, *captures), wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        inputs, result = Inputs(q, k, v, sinks, tuple(captures)), Result(out, lse, lse_error)
        cotangents = Cotangents(torch.zeros_like(out) if d_out is None else d_out, d_lse)
        return None, *in_places(ctx.passes.backward(inputs, result, cotangents, wanted), wanted)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        if not hasattr(ctx.passes, "tangent"):
            raise UnsupportedError("attention has no forward mode where it exchanges keys between devices, nor on XLA.")
        out, lse, lse_error, q, k, v, sinks, *captures = ctx.saved_tensors
        given = [None if internals.is_symbolic_zero(x) else x for x in tangents]
        inputs, result = Inputs(q, k, v, sinks, tuple(captures)), Result(out, lse, lse_error)
        return *ctx.passes.tangent(inputs, result, given), torch.zeros_like(lse_error)


_apply_at_once = internals.unbound_apply(Attend)


class _Snapshot(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(capture: Tensor) -> Any:
        return torch.ops.attnloom.snapshot(capture)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent
