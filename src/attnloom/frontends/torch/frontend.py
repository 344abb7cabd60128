"""Attention on torch tensors: straight to the kernels when nothing is watching, and else through the operator."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.pages import NO_GRADIENT
from attnloom.call.parallel import DEFAULT, Parallel
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import Array, Node, Op, Type, make, walk
from attnloom.expr.variant import Traced
from attnloom.frontends.base import Forward, Frontend, Prepared
from attnloom.frontends.torch import operators, recent, sharding
from attnloom.frontends.torch.internals import is_autocasting, is_symbolic_zero
from attnloom.frontends.torch.replay import Tape
from attnloom.frontends.torch.stored import Stored
from attnloom.frontends.torch.tensors import Tensors, autocast, is_direct, is_small, needs_gradient


class TorchFrontend(Tensors):
    def is_staging(self) -> bool:
        return torch.compiler.is_dynamo_compiling()

    def stage(self, function: Callable[..., Any], *values: Any) -> Any:
        from attnloom.frontends.torch.dynamo import stage  # it imports Dynamo, which takes seconds

        return stage(function, dict(zip(function.__code__.co_varnames, values, strict=False)))

    def seed(self, seed: Any, like: Tensor) -> Traced | None:
        if seed is not None:
            return None
        drawn = torch.randint(2**63 - 1, (), device=like.device)  # on the device, so that a graph's replays differ
        return Traced(make(Op.READ, Type.INT, (), Array(0, "int64")), (), (drawn,))

    def attend(self, call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
        arrays, has_sinks = _in_a_row(inputs), inputs.sinks is not None
        if (prepared := recent.find(call, arrays, has_sinks)) is None:
            given, inputs = arrays, self.gather(_with_autocast(call, inputs) if is_autocasting() else inputs)
            if not is_direct(arrays := _in_a_row(inputs)) or inputs.q.is_xla:
                if sharding.is_sharded(inputs):
                    return sharding.attend(self, call, inputs, DEFAULT)
                return operators.attend(call, inputs)
            prepared = self.prepare(call, inputs)
            if all(map(operator.is_, arrays, given)) and not is_autocasting():
                recent.keep(call, arrays, has_sinks, prepared)
        if not needs_gradient(arrays):
            return self.forward(prepared, inputs).result[:2]
        q, k, v, sinks, captures, memo = inputs
        frozen = () if memo is None else _slots_read(call.variant.mask)
        copies = [x.clone() if _needs_copy(x, q, slot in frozen) else x for slot, x in enumerate(captures)]
        if any(copy.stride() != x.stride() for copy, x in zip(copies, captures, strict=True)):
            prepared = self.prepare(call, inputs._replace(captures=tuple(copies)))
        return _Attend.apply(self, call, prepared, memo, q, k, v, sinks, *copies)  # type: ignore[no-any-return,no-untyped-call]

    def attend_parallel(self, call: Call, inputs: Inputs, parallel: Parallel) -> tuple[Tensor, Tensor]:
        if not sharding.is_sharded(inputs):
            return super().attend_parallel(call, inputs, parallel)
        return sharding.attend(self, call, self.gather(Inputs(*autocast(*inputs[:3]), *inputs[3:])), parallel)


@functools.cache
def _slots_read(root: Node) -> frozenset[int]:
    return frozenset(node.attr.slot for node in walk(root) if node.op is Op.READ)


def _needs_copy(capture: Tensor, q: Tensor, is_frozen: bool) -> bool:
    """Nobody can write to a frozen mask's arrays, but autograd cannot keep those that were made in inference mode."""
    return capture.is_inference() if is_frozen else is_small(capture, q)


def _in_a_row(inputs: Inputs) -> tuple[Tensor, ...]:
    q, k, v, sinks, captures, _ = inputs
    return (q, k, v, *captures) if sinks is None else (q, k, v, sinks, *captures)


def _with_autocast(call: Call, inputs: Inputs) -> Inputs:
    if call.options.paging is None:
        return Inputs(*autocast(*inputs[:3]), *inputs[3:])
    # Converting a pool would copy all of it, so q follows the pages.
    plain = [x.dtype for x in inputs[1:3] if x.dtype.itemsize > 1 and x.is_floating_point()]
    return inputs._replace(q=inputs.q.to(plain[0]) if plain else autocast(*inputs[:3])[0])


class _Attend(torch.autograd.Function):
    """It costs a fraction of the operator's autograd, and hands the forward pass's schedule to the backward pass."""

    @staticmethod
    def forward(ctx: Any, frontend: Frontend, call: Call, prepared: Prepared, memo: Any, *arrays: Tensor) -> Any:
        q, k, v, sinks, *captures = arrays
        inputs = Inputs(q, k, v, sinks, tuple(captures), memo)
        (out, lse, kept), ctx.kernels = frontend.forward(prepared, inputs)
        ctx.call, ctx.memo, ctx.kept = call, memo, kept
        ctx.save_for_backward(out, lse, *arrays)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.call.options.paging is not None:  # before autograd can complain that the cache has changed since
            raise UnsupportedError(NO_GRADIENT)
        out, lse, q, k, v, sinks, *captures = ctx.saved_tensors
        wanted = ctx.needs_input_grad[7:]
        given: tuple[Any, ...] = out, lse, q, k, v, *captures, *ctx.kept, d_out
        is_usual, key = sinks is None and is_plain_backward(d_out, d_lse), (ctx.kernels, wanted)
        replays = recent.replays(ctx.memo)
        found: Sequence[Tensor] | None = replay(*given) if is_usual and (replay := replays.get(key)) else None
        if found is None:
            tape, inputs = Tape(), Inputs(q, k, v, sinks, tuple(captures), ctx.memo)
            forward = Forward(Result(out, lse, ctx.kept), ctx.kernels)
            found = pull_back(tape, ctx.call, inputs, forward, d_out, d_lse, wanted)
            if is_usual:
                replays[key] = tape.replay(given, found, ctx.memo)
        return None, None, None, None, *operators.in_places(found, wanted)


def is_plain_backward(d_out: Tensor | None, d_lse: Tensor | None) -> bool:
    return d_out is not None and d_lse is None and not torch.is_grad_enabled() and is_direct(())


def pull_back(
    runtime: Tensors,
    call: Call,
    inputs: Inputs,
    forward: Forward,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    wanted: Sequence[bool],
) -> Sequence[Tensor]:
    """`Tensors.gradients` for whatever autograd may bring: through the operator, if anything is watching."""
    out, lse, _ = forward.result
    cotangents = Cotangents(torch.zeros_like(out) if d_out is None else d_out, d_lse)
    given = [x for x in cotangents if x is not None]
    if torch.is_grad_enabled() or not is_direct([*given, out, *inputs[:3]]) or any(map(is_symbolic_zero, given)):
        saved = out, lse, *inputs[:4], *inputs.captures
        return operators.differentiate(Stored.of(call), wanted, cotangents, saved)  # type: ignore[no-any-return]
    prepared = recent.find(call, _in_a_row(inputs), inputs.sinks is not None)
    return runtime.gradients(call, inputs, forward, cotangents, wanted, prepared)
