"""JAX arrays as the core sees them: array operations, measurements and launches."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
from jax import Array

from attnloom.arrays import AnyArray
from attnloom.backends.prepared import Bound, Forms, Sizes, Structure
from attnloom.call.arguments import Call, Inputs, Setting
from attnloom.call.problem import Device, Spec
from attnloom.frontends.base import Frontend
from attnloom.frontends.cores import usable_cores
from attnloom.frontends.jax import ffi, recipes

# The values of `jax_default_matmul_precision` that ask for less than float32.
_REDUCED_PRECISIONS = ("default", "bfloat16", "high", "tensorfloat32")
# JAX 0.7, which torch_xla pins, has it only under the older name.
enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64


def is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def numpy_rules() -> Iterator[None]:
    """Our own array code broadcasts and promotes as NumPy does, however strict the caller has made JAX."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def allows_tf32(like: AnyArray) -> bool:
    precision: Any = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return bool(like.dtype == jnp.float32 and precision in _REDUCED_PRECISIONS)


def device_for(platform: str) -> Device:
    """A compiled program may run on any of a platform's local devices, so the first stands for them all."""
    if platform == "cpu":
        return Device("cpu", threads=usable_cores())
    if platform not in ("gpu", "cuda", "rocm"):
        return Device(platform)
    try:
        first = jax.local_devices(backend=platform)[0]
    except RuntimeError:  # a program is being exported for a machine other than this
        return Device("gpu")
    return Device("hip" if "rocm" in first.client.platform_version.lower() else "cuda", first.local_hardware_id or 0)


class Arrays(Frontend):
    name = "jax"
    xp = jnp
    default_layout = None

    def cast(self, array: AnyArray, dtype: str) -> Array:
        return jax.lax.convert_element_type(array, jax.dtypes.canonicalize_dtype(self.dtype(dtype)))

    def full(self, shape: tuple[int, ...], value: float, dtype: str, like: AnyArray) -> Array:
        return jnp.full(shape, value, jax.dtypes.canonicalize_dtype(self.dtype(dtype)))

    def arange(self, start: int, stop: int, like: AnyArray) -> Array:
        return jax.lax.iota(jnp.int32, stop - start) + start

    def erf(self, array: Array) -> Array:
        return jax.lax.erf(array)

    def matmul(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=None if self.setting(a).allow_tf32 else "highest")

    def take(self, array: Array, index: tuple[AnyArray, ...]) -> Array:
        return array.at[index].get(mode="promise_in_bounds")

    def add_at(self, target: Array, index: tuple[AnyArray, ...], values: Array) -> Array:
        return target.at[index].add(values, mode="promise_in_bounds")

    def rounded(self, array: Array, dtype: str) -> Array:
        """XLA may drop a pair of casts. Its own way to round knows no subnormal numbers, and Mosaic lacks it."""
        info = ml_dtypes.finfo(self.dtype(dtype))  # type: ignore[no-untyped-call]
        result: Array
        if array.dtype == jnp.float32 and (dropped := 23 - info.nmant):
            bits = jax.lax.bitcast_convert_type(array, jnp.int32)
            bits = (bits + (2 ** (dropped - 1) - 1) + (bits >> dropped & 1)) & -(2**dropped)  # a tie goes to the even
            result = jax.lax.bitcast_convert_type(bits, jnp.float32)
            result = jnp.where((abs(result) <= float(info.max)) & (array == array), result, array * math.inf)
        else:
            result = jax.lax.reduce_precision(array, info.nexp, info.nmant)
        if dtype != "float16":
            return result
        return jnp.where(abs(array) < 2.0**-14, jnp.round(array * 2.0**24) * 2.0**-24, result)

    def fold(self, start: int, stop: int, step: Callable[[Any, Array], Array], total: Array) -> Any:
        return jax.lax.fori_loop(start, stop, step, total)

    def detach(self, array: Array) -> Array:
        return jax.lax.stop_gradient(array)

    def contiguous(self, array: Array) -> Array:
        return array

    def readable(self, array: Array) -> Array:
        return array

    def can_inspect(self, arrays: Sequence[AnyArray]) -> bool:
        return not any(map(is_traced, arrays))

    def adopt(self, array: AnyArray, like: Array, role: str) -> Array:
        return array if isinstance(array, Array) else jnp.asarray(super().adopt(array, like, role))

    def measure(self, arrays: Sequence[Array]) -> tuple[Forms, Sizes, bool]:
        """XLA hands a custom call its operands in row-major order."""
        forms = tuple((x.dtype, x.ndim, True) for x in arrays)
        return forms, tuple(Spec.contiguous(tuple(x.shape), "")[:2] for x in arrays), arrays[1] is arrays[2]

    def setting(self, like: AnyArray) -> Setting:
        """A traced array has no device yet; the default one is the best guess."""
        is_placed = isinstance(like, Array) and not is_traced(like)
        device = device_for(next(iter(like.devices())).platform if is_placed else jax.default_backend())
        return Setting(device, allow_tf32=allows_tf32(like))

    def memory(self, like: AnyArray) -> float:
        if self.setting(like).device.kind == "cpu":
            return super().memory(like)
        return float(sum((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in jax.devices()))

    @contextlib.contextmanager
    def own_operations(self) -> Iterator[None]:
        with enable_x64(True), numpy_rules():
            yield

    def context(self, like: AnyArray) -> None:
        return None

    def bind(self, call: Call, inputs: Inputs, task: tuple[Any, ...], *own: AnyArray) -> Bound | str:
        """The constants are followed by the launch's recipe."""
        if isinstance(bound := super().bind(call, inputs, task, *own), str):
            return bound
        structure, sizes = self._structure(call, inputs, task, own)
        return bound[0], bound[1] + recipes.write(Structure(*structure), sizes, call.scalars), *bound[2:]

    def run(self, bound: Bound, inputs: Sequence[Array]) -> Sequence[Array]:
        launch, words, allocations, _ = bound
        return ffi.stage(launch, words, inputs, [jax.ShapeDtypeStruct(x[0], x[2]) for x in allocations])


ARRAYS = Arrays()


class Placed(Arrays):
    """The arrays of a program whose device is settled, with the precision under which it was traced."""

    def __init__(self, device: Device, allow_tf32: bool, is_differentiated: bool = False) -> None:
        self.is_differentiated = is_differentiated
        self._setting = Setting(device, allow_tf32=allow_tf32, obstacle=ffi.obstacle())

    def setting(self, like: AnyArray) -> Setting:
        return self._setting
