"""One call that all of a model's layers make. The first to make it works out the launches, and the others replay them.

A small model on a GPU is bound by the host. Between its layers the caches go cold, and Python takes thrice as long.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom.backends.protocol import Kernels, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.frontends.base import Forward
from attnloom.frontends.torch.frontend import is_plain_backward, pull_back
from attnloom.frontends.torch.internals import is_autocasting
from attnloom.frontends.torch.replay import Replay, Tape
from attnloom.frontends.torch.tensors import autocast, is_direct


class LayerCall:
    """The call's layout is "bshd", but q, k and v come as "bhsd". It reads no arrays other than a frozen mask's."""

    def __init__(self, call: Call, inputs: Inputs) -> None:
        assert inputs.memo is not None
        self._call, self._captures, self._memo = call, inputs.captures, inputs.memo
        self._forward: Replay | None = None
        self._backward: Replay | None = None
        self.kernels: Kernels | None = None  # of the latest forward pass

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """The output, or None for tensors that kernels cannot simply be handed."""
        if not is_direct((q, k, v)) or not (q.is_cuda or q.is_cpu):
            return None
        if is_autocasting():
            q, k, v = autocast(q, k, v)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _Attend.apply(self, q, k, v)[0]  # type: ignore[no-any-return,no-untyped-call]
        return self.forward(q, k, v)[0]

    def forward(self, *qkv: Tensor) -> tuple[Tensor, ...]:
        """The output, lse, and what the kernels keep."""
        if self._forward and (results := self._forward(*qkv)):
            return results
        tape = Tape()
        inputs = tape.gather(self._inputs(qkv))
        (out, lse, kept), self.kernels = tape.forward(tape.prepare(self._call, inputs), inputs)
        self._forward = tape.replay(qkv, (out, lse, *kept), self._memo, *self._captures)
        return out, lse, *kept

    def backward(self, ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Sequence[Tensor]:
        q, k, v, out, lse = ctx.saved_tensors
        is_usual = is_plain_backward(d_out, d_lse)
        given: tuple[Any, ...] = q, k, v, out, lse, d_out, *ctx.kept
        if is_usual and self._backward and (gradients := self._backward(*given)):
            return gradients
        tape, inputs = Tape(), self._inputs((q, k, v))
        forward, wanted = Forward(Result(out, lse, ctx.kept), ctx.kernels), [False] * (1 + len(inputs.captures))
        gradients = _swapped(pull_back(tape, self._call, inputs, forward, d_out, d_lse, wanted))
        if is_usual:
            self._backward = tape.replay(given, gradients, self._memo, *self._captures)
        return gradients

    def _inputs(self, qkv: Sequence[Tensor]) -> Inputs:
        q, k, v = _swapped(qkv)
        return Inputs(q, k, v, None, self._captures, self._memo)


def _swapped(arrays: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(x.transpose(1, 2) for x in arrays)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: LayerCall, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        results = call.forward(*qkv)
        ctx.call, ctx.kernels, ctx.kept = call, call.kernels, results[2:]
        ctx.save_for_backward(*qkv, *results[:2])
        ctx.set_materialize_grads(False)
        return results[0], results[1]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.backward(ctx, d_out, d_lse)
