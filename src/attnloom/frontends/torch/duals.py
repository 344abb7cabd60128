"""torch.func.jvp, where it is the only transform.

torch can take longer to lead a Function through a transform than the kernels take to run. So the passes are
called here on the tensors beneath it.
"""

from __future__ import annotations

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Inputs
from attnloom.frontends.torch import autograd, internals
from attnloom.frontends.torch.operators import OneDevice
from attnloom.frontends.torch.tensors import needs_gradient


def attend(passes: OneDevice, inputs: Inputs) -> Result:
    primals, tangents = zip(*map(internals.split_dual, (*inputs[:4], *inputs.captures)), strict=True)
    inputs = Inputs(primals[0], primals[1], primals[2], primals[3], primals[4:], inputs.memo)
    with internals.beneath_transform():
        result = autograd.attend(passes, inputs) if needs_gradient(primals) else passes.forward(inputs)
        if all(x is None for x in tangents):
            return result
        out, lse = passes.tangent(inputs, result, tangents)
    return Result(internals.joined_dual(result.out, out), internals.joined_dual(result.lse, lse), result.lse_error)
