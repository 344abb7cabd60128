"""The passes in torch's own operations, for what the kernels lack: second and higher derivatives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom.backends.prepared import Forms, Sizes
from attnloom.backends.protocol import Cotangents, Result, Tangents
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
            f'backend="{call.options.backend}" has only first derivatives. '
            'Pass backend=None or backend="portable" for higher ones.'
        )
    return call.with_options(backend="portable", invariant=False)


def forward(call: Call, inputs: Inputs) -> Result:
    return _RUNTIME.forward(_on_portable(call), _RUNTIME.gather(inputs))


def backward(
    call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
) -> list[Tensor]:
    return _RUNTIME.gradients(_on_portable(call), _RUNTIME.gather(inputs), result, cotangents, wanted)


def tangent(
    call: Call, inputs: Inputs, result: Result, tangents: Tangents, slots: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    return _RUNTIME.tangent(_on_portable(call), _RUNTIME.gather(inputs), result, tangents, slots)


def pulled_back(
    function: Callable[..., Sequence[Tensor]],
    arrays: Sequence[Any],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor],
) -> list[Tensor | None]:
    """The gradient of `function(*arrays)` to each array that is `wanted`, and None for the others."""

    def partial(varied: dict[int, Tensor]) -> list[Tensor]:
        return list(function(*(varied.get(place, x) for place, x in enumerate(arrays))))

    varied = {place: x for place, x in enumerate(arrays) if wanted[place]}
    (found,) = torch.func.vjp(partial, varied)[1](list(cotangents))
    return [*map(found.get, range(len(arrays)))]
