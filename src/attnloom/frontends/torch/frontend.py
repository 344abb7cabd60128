"""Attention on torch tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.parallel import DEFAULT, Parallel
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import Array, Op, Type, make
from attnloom.expr.variant import Traced
from attnloom.frontends.torch import autograd, duals, operators, sharding
from attnloom.frontends.torch.internals import is_autocasting, is_only_jvp
from attnloom.frontends.torch.tensors import Tensors, autocast, has_values, is_direct, is_ready, needs_gradient

_DRAWN_SEED = make(Op.READ, Type.INT, (), Array(0, "int64"))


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
        return Traced(_DRAWN_SEED, (), (drawn,))

    def attend(self, call: Call, inputs: Inputs) -> Result:
        if is_autocasting():
            inputs = self.autocast(call, inputs)
        if not is_ready(inputs):
            inputs = self.gather(inputs)
            if not is_direct((*inputs[:4], *inputs.captures)) or inputs.q.is_xla:
                if sharding.is_sharded(inputs):
                    return sharding.attend(self, call, inputs, DEFAULT)
                if is_only_jvp():
                    return duals.attend(operators.OneDevice(call, inputs.memo), inputs)
                return operators.attend(call, inputs)
        if needs_gradient((*inputs[:4], *inputs.captures)):
            return autograd.attend(operators.OneDevice(call, inputs.memo), inputs)
        return self.forward(call, inputs)

    def attend_parallel(self, call: Call, inputs: Inputs, parallel: Parallel) -> Result:
        if not sharding.is_sharded(inputs):
            return super().attend_parallel(call, inputs, parallel)
        return sharding.attend(self, call, self.gather(Inputs(*autocast(*inputs[:3]), *inputs[3:])), parallel)

    def summarise(self, call: Call, inputs: Inputs) -> Sequence[Tensor]:
        if sharding.is_sharded(inputs):
            raise UnsupportedError("statistics takes tensors on one device. Pass each rank's own, from to_local().")
        q, k, _, sinks, captures, memo = self.gather(self.autocast(call, inputs))
        q, k, sinks, *rest = arrays = [None if x is None else x.detach() for x in (q, k, sinks, *captures)]
        inputs = Inputs(q, k, k, sinks, tuple(rest), memo)
        return self.statistics(call, inputs) if has_values(arrays) else operators.summarise(call, inputs)

    def memory(self, like: Tensor) -> float:
        if like.is_cuda:
            return float(torch.cuda.get_device_properties(like.device).total_memory)
        return super().memory(like) if like.is_cpu else math.inf

    def autocast(self, call: Call, inputs: Inputs) -> Inputs:
        if call.options.paging is None:
            return Inputs(*autocast(*inputs[:3]), *inputs[3:])
        # Converting a pool would copy all of it, so q follows the pages.
        plain = [x.dtype for x in inputs[1:3] if x.dtype.itemsize > 1 and x.is_floating_point()]
        return inputs._replace(q=inputs.q.to(plain[0]) if plain else autocast(*inputs[:3])[0])
