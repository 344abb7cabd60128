"""Attention on torch tensors, with autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnloom.backends.protocol import Cotangents, Inputs, Result
from attnloom.checks import Call
from attnloom.expr.nodes import Array, Op, Type, make
from attnloom.expr.variant import Traced
from attnloom.frontends.base import Forward, Frontend
from attnloom.frontends.torch.tensors import Tensors

_ALWAYS_COPIED = 2**20  # elements


class TorchFrontend(Tensors):
    def seed(self, seed: Any, like: Tensor) -> Traced | None:
        if seed is not None:
            return None
        drawn = torch.randint(2**63 - 1, (), device=like.device)  # on the device, so that a graph's replays differ
        return Traced(make(Op.READ, Type.INT, (), Array(0, "int64")), (), (drawn,))

    def attend(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
        for name, array in (("k", inputs.k), ("v", inputs.v)):
            if array.device != inputs.q.device:
                raise ValueError(f"q is on {inputs.q.device} but {name} is on {array.device}. Move them to one device.")
        inputs = self.gather(inputs)
        q, k, v, sinks, captures, memo = inputs
        if not torch.is_grad_enabled() or not any(
            x is not None and x.requires_grad for x in (q, k, v, sinks, *captures)
        ):
            result = self.forward(self.prepare(call, inputs), inputs).result
            return result.out, result.lse
        captures = tuple(_snapshot(x, q) for x in captures)
        return _Attend.apply(self, call, memo, q, k, v, sinks, *captures)  # type: ignore[no-any-return,no-untyped-call]


def _snapshot(capture: Tensor, q: Tensor) -> Tensor:
    """A copy, so that a buffer may be refilled before the backward pass.

    An array larger than q, such as a dense bias, is not copied: autograd raises if it has changed by then.
    """
    return capture.clone() if capture.numel() <= max(_ALWAYS_COPIED, q.numel()) else capture


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frontend: Frontend, call: Call, memo: Any, *arrays: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, sinks, *captures = arrays
        inputs = Inputs(q, k, v, sinks, tuple(captures), memo)
        (out, lse, kept), ctx.kernels = frontend.forward(frontend.prepare(call, inputs), inputs)
        ctx.frontend, ctx.call, ctx.memo, ctx.kept = frontend, call, memo, kept
        ctx.save_for_backward(out, lse, *arrays)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        frontend: Frontend = ctx.frontend
        out, lse, q, k, v, sinks, *captures = ctx.saved_tensors
        # Checkpointing and offloading hand back tensors of their own, whose strides may differ.
        inputs = frontend.gather(Inputs(q, k, v, sinks, tuple(captures), ctx.memo))
        result = Result(out.contiguous(), lse.contiguous(), ctx.kept)
        cotangents = Cotangents(torch.zeros_like(out) if d_out is None else d_out, d_lse)
        wants_sinks, *wants_capture = ctx.needs_input_grad[6:]
        slots = tuple(slot for slot, is_wanted in enumerate(wants_capture) if is_wanted)
        prepared = frontend.prepare(ctx.call, inputs)
        found = frontend.backward(prepared, inputs, Forward(result, ctx.kernels), cotangents, slots)
        d_sinks = frontend.sinks_gradient(prepared.problem, sinks, result, cotangents) if wants_sinks else None
        d_captures = dict(zip(slots, found.captures, strict=True))
        return None, None, None, found.q, found.k, found.v, d_sinks, *map(d_captures.get, range(len(captures)))
