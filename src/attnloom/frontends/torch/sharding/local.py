"""One rank's share of a call, in plain tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, Parallel
from attnloom.frontends.torch.tensors import Tensors
from attnloom.sharding.parts import Part, place


class Local(NamedTuple):
    frontend: Tensors
    call: Call  # the whole call
    extent: Extent  # the whole call's
    parallel: Parallel
    inputs: Inputs  # with the KV heads that these query heads read
    part: Part

    @property
    def axes(self) -> ByAxis[int]:
        """Where each axis is in q, k, v and the results."""
        return ByAxis(*self.call.options.layout.swap((0, 1, 2)))

    def placed(self) -> tuple[Call, Inputs]:
        call, captures = place(self.call, self.inputs.captures, self.part)
        return call, self.inputs._replace(captures=captures, memo=None)

    def attend(self) -> Result:
        return self.frontend.attend(*self.placed())


def cut(array: Tensor, axis: int, run: range) -> Tensor:
    return array if len(run) == array.shape[axis] else array.narrow(axis, run.start, len(run))


def select(array: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
    """For indices that rise by steps of 0 or 1. A view unless some repeat."""
    span = span_of(indices)
    if len(span) == len(indices):
        return cut(array, axis, span)
    return array.index_select(axis, torch.tensor(indices, device=array.device))


def span_of(indices: Sequence[int]) -> range:
    return range(indices[0], indices[-1] + 1) if indices else range(0)


def resized(array: Tensor, sizes: dict[int, int]) -> tuple[int, ...]:
    """The array's shape with other sizes along some axes."""
    return tuple(sizes.get(axis, size) for axis, size in enumerate(array.shape))
