"""NumPy arrays: the forward pass on the CPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from attnloom.arrays import AnyArray, dtype_name
from attnloom.backends.protocol import Context, Launch
from attnloom.call.problem import Device, Spec
from attnloom.frontends.base import Frontend
from attnloom.frontends.cores import usable_cores

_CACHE_LINE = 64


class NumpyFrontend(Frontend):
    def describe(self, array: np.ndarray) -> Spec:
        strides = tuple([stride // (array.itemsize or 1) for stride in array.strides])
        return Spec(array.shape, strides, dtype_name(array.dtype), array.ctypes.data % 16 == 0)

    def device(self, array: np.ndarray) -> Device:
        return Device("cpu", threads=usable_cores())

    def readable(self, array: np.ndarray) -> np.ndarray:
        array = self._plain(array)
        return array if not array.ndim or array.strides[-1] == array.itemsize else np.ascontiguousarray(array)

    def adopt(self, array: AnyArray, like: AnyArray, role: str) -> np.ndarray:
        return self._plain(super().adopt(array, like, role))

    def run(self, launch: Launch, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = [self._empty(shape, dtype) for shape, dtype in launch.outputs]
        launch([array.ctypes.data for array in (*inputs, *outputs)], Context())
        return outputs

    def _plain(self, array: np.ndarray) -> np.ndarray:
        """A base-class array whose elements lie at multiples of their size, as those of a record's field may not."""
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("A NumPy masked array has no meaning here. Pass its data, and its mask through `mask`.")
        return np.asarray(array) if array.flags.aligned else np.array(array)

    def _empty(self, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """On a cache line. NumPy promises 16 bytes, and then every vector access would span two lines."""
        kind = self.dtype(dtype)
        raw = np.empty(math.prod(shape) * kind.itemsize + _CACHE_LINE, np.uint8)
        return np.ndarray(shape, kind, raw, -raw.ctypes.data % _CACHE_LINE)


FRONTEND = NumpyFrontend()
