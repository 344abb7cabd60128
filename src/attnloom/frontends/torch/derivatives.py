"""Both passes in torch's own operations, for what the kernels lack: forward mode and higher derivatives."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from attnloom.arrays import dtype_name
from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.pages import NO_GRADIENT
from attnloom.call.problem import Spec
from attnloom.errors import UnsupportedError
from attnloom.frontends.base import Forward
from attnloom.frontends.torch.tensors import Tensors


class _Differentiable(Tensors):
    """Its tensors may be wrapped by a transform, or fake, so it never asks for their memory."""

    def describe(self, array: Tensor) -> Spec:
        return Spec.contiguous(tuple(map(int, array.shape)), dtype_name(array.dtype))

    def add_at(self, target: Tensor, index: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return target.index_put(index, values, accumulate=True)


_RUNTIME = _Differentiable()


def _on_portable(call: Call) -> Call:
    if call.options.paging is not None:
        raise UnsupportedError(NO_GRADIENT)
    if call.options.backend not in (None, "portable"):
        raise UnsupportedError(
            f'backend="{call.options.backend}" has only first derivatives in reverse mode. '
            'Pass backend=None or backend="portable" for forward mode and higher derivatives.'
        )
    return call._replace(options=call.options._replace(backend="portable"))


def forward(call: Call, inputs: Inputs) -> tuple[Tensor, Tensor]:
    inputs = _RUNTIME.gather(inputs)
    result = _RUNTIME.forward(_RUNTIME.prepare(_on_portable(call), inputs), inputs).result
    return result.out, result.lse


def backward(
    call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
) -> list[Tensor]:
    return _RUNTIME.gradients(_on_portable(call), inputs, Forward(result), cotangents, wanted)
