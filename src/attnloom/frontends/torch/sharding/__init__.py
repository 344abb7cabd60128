"""Attention on DTensors and XLA tensors. What serves them is imported only once such a tensor turns up."""

from __future__ import annotations

import sys
from typing import Any

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.parallel import Parallel
from attnloom.frontends.torch.tensors import Tensors


def is_dtensor(array: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(array, module.DTensor)


def is_sharded(inputs: Inputs) -> bool:
    return inputs.q.is_xla or any(map(is_dtensor, (*inputs[:4], *inputs.captures)))


def attend(frontend: Tensors, call: Call, inputs: Inputs, parallel: Parallel) -> Result:
    if inputs.q.is_xla:
        from attnloom.frontends.torch.sharding import xla

        return xla.attend(frontend, call, inputs, parallel)
    from attnloom.frontends.torch.sharding import dtensors

    return dtensors.attend(frontend, call, inputs, parallel)
