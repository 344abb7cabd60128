"""JAX arrays as the core sees them: array operations, specs, devices and launches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from attnloom.arrays import AnyArray, dtype_name
from attnloom.backends.protocol import Launch
from attnloom.call.problem import Device, Spec
from attnloom.frontends.base import Frontend, Settings
from attnloom.frontends.cores import usable_cores
from attnloom.frontends.jax import ffi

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
        return jnp.matmul(a, b, precision=None if self.settings(a).allow_tf32 else "highest")

    def take(self, array: Array, index: tuple[AnyArray, ...]) -> Array:
        return array.at[index].get(mode="promise_in_bounds")

    def add_at(self, target: Array, index: tuple[AnyArray, ...], values: Array) -> Array:
        return target.at[index].add(values, mode="promise_in_bounds")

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

    def describe(self, array: Array) -> Spec:
        """XLA hands a custom call its operands in row-major order."""
        return Spec.contiguous(tuple(array.shape), dtype_name(array.dtype))

    def device(self, array: Array) -> Device:
        """A traced array has no device yet; the default one is the best guess."""
        is_placed = isinstance(array, Array) and not is_traced(array)
        return device_for(next(iter(array.devices())).platform if is_placed else jax.default_backend())

    def settings(self, like: AnyArray) -> Settings:
        precision: Any = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        return Settings(allow_tf32=like.dtype == jnp.float32 and precision in _REDUCED_PRECISIONS)

    def context(self, like: AnyArray) -> None:
        return None

    def run(self, launch: Launch, inputs: Sequence[Array]) -> Sequence[Array]:
        outputs = [jax.ShapeDtypeStruct(shape, self.dtype(dtype)) for shape, dtype in launch.outputs]
        return ffi.stage(launch, inputs, outputs)


class Placed(Arrays):
    """The arrays of a program whose device is settled, with the settings under which it was traced."""

    def __init__(self, device: Device, settings: Settings) -> None:
        self._device, self._settings = device, settings

    def device(self, array: Array) -> Device:
        return self._device

    def settings(self, like: AnyArray) -> Settings:
        return self._settings
