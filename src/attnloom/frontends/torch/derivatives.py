"""Both passes in torch's own operations, for what the kernels lack: forward mode and higher derivatives."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from attnloom.backends.prepared import Forms, Sizes
from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.pages import NO_GRADIENT
from attnloom.call.problem import Spec
from attnloom.errors import UnsupportedError
from attnloom.frontends.torch.tensors import Tensors


class _Differentiable(Tensors):
    """Its tensors may be wrapped by a transform, or fake, so it never asks for their memory."""

    def measure(self, arrays: Sequence[Tensor]) -> tuple[Forms, Sizes, bool]:
        specs = [Spec.contiguous(tuple(map(int, x.shape)), "") for x in arrays]
        return tuple((x.dtype, x.ndim, True) for x in arrays), tuple(spec[:2] for spec in specs), False

    def aligned(self, array: Tensor) -> Tensor:
        return array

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
    return call.with_options(backend="portable", invariant=False)


def forward(call: Call, inputs: Inputs) -> Result:
    return _RUNTIME.forward(_on_portable(call), _RUNTIME.gather(inputs))


def backward(
    call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
) -> list[Tensor]:
    return _RUNTIME.gradients(_on_portable(call), _RUNTIME.gather(inputs), result, cotangents, wanted)
