"""NumPy arrays: the forward pass on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from attnloom.arrays import AnyArray
from attnloom.backends.prepared import Bound, Forms, Sizes
from attnloom.backends.protocol import Context
from attnloom.call.arguments import Setting
from attnloom.call.problem import Device
from attnloom.frontends.base import Frontend
from attnloom.frontends.cores import usable_cores

_CACHE_LINE = 64


class NumpyFrontend(Frontend):
    def measure(self, arrays: Sequence[np.ndarray]) -> tuple[Forms, Sizes, bool]:
        addresses = [x.ctypes.data for x in arrays]
        forms = tuple([(x.dtype, x.ndim, not address % 16) for x, address in zip(arrays, addresses, strict=True)])
        sizes = tuple([(x.shape, tuple([stride // (x.itemsize or 1) for stride in x.strides])) for x in arrays])
        return forms, sizes, addresses[1] == addresses[2]

    def setting(self, like: np.ndarray) -> Setting:
        return Setting(Device("cpu", threads=usable_cores()))

    def readable(self, array: np.ndarray) -> np.ndarray:
        array = self._plain(array)
        return array if not array.ndim or array.strides[-1] == array.itemsize else np.ascontiguousarray(array)

    def adopt(self, array: AnyArray, like: AnyArray, role: str) -> np.ndarray:
        return self._plain(super().adopt(array, like, role))

    def run(self, bound: Bound, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        launch, constants, allocations, _ = bound
        outputs = [self._empty(shape, dtype) for shape, _, dtype in allocations]
        launch(constants, [array.ctypes.data for array in (*inputs, *outputs)], Context())
        return outputs

    def _plain(self, array: np.ndarray) -> np.ndarray:
        """A base-class array whose elements lie at multiples of their size, as those of a record's field may not."""
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("A NumPy masked array has no meaning here. Pass its data, and its mask through `mask`.")
        return np.asarray(array) if array.flags.aligned else np.array(array)

    def _empty(self, shape: tuple[int, ...], kind: np.dtype) -> np.ndarray:
        """On a cache line. NumPy promises 16 bytes, and then every vector access would span two lines."""
        raw = np.empty(math.prod(shape) * kind.itemsize + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, kind, raw, -raw.ctypes.data % _CACHE_LINE)


FRONTEND = NumpyFrontend()
