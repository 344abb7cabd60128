"""Stages a launch as an XLA custom call.

A compiled program outlives our caches, and JAX's persistent cache takes it into other processes. So a call holds no
address: it names its code by a digest, and lowering it enters that digest, for good, into this process's table. Where
the table lacks it, the call's recipe gives the code.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np
from jax import Array

from attnloom.backends.protocol import Context, Launch
from attnloom.frontends.jax import frames, recipes

if TYPE_CHECKING:
    from attnloom.backends.gpu.program import GpuLaunch

_PLATFORMS = {"cuda": "CUDA", "hip": "ROCM", "interpreter": "cpu"}
_gpu_launches: dict[int, GpuLaunch] = {}


def obstacle() -> str | None:
    if (found := frames.version()) in frames.KNOWN_VERSIONS:
        return None
    return (
        f"JAX {jax.__version__} has version {found and '.'.join(map(str, found))} of XLA's interface for custom "
        "calls, which this attnloom does not know; upgrade attnloom"
    )


def stage(
    launch: Launch, words: bytes, inputs: Sequence[Array], outputs: Sequence[jax.ShapeDtypeStruct]
) -> Sequence[Array]:
    """`words` are the constants and the recipe. They go into the call's attribute, so the table holds no shape."""
    if hasattr(launch, "entry"):
        from attnloom.frontends.jax import native

        target, key = register("cpu"), native.enrol(cast(Any, launch))
    else:
        launch = cast("GpuLaunch", launch)
        target, key = register(launch.chip.kind), frames.digest(launch.identity)
        _gpu_launches.setdefault(key, launch)
    attribute = np.array([key, len(launch.constants), *np.frombuffer(words, np.int64)], np.int64)
    return jax.ffi.ffi_call(target, outputs)(*inputs, words=attribute)


def register(kind: str) -> str:
    """Give XLA the handler for a kind of device. The result is its name."""
    if kind != "cpu":
        return _gpu_target(_PLATFORMS[kind])
    from attnloom.frontends.jax import native

    return native.register(_REBUILDER)


@functools.cache
def _gpu_target(platform: str) -> str:
    jax.ffi.register_ffi_target("attnloom_on_gpu", jax.ffi.pycapsule(_HANDLER), platform=platform)
    return "attnloom_on_gpu"


_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
_at = (ctypes.c_int64 * 2**20).from_address  # the words from an address on


def _handle(address: int) -> int | None:
    """Queues a GPU launch on XLA's stream. An exception must become an XLA error, or ctypes would swallow it."""
    frame = _at(address)
    extension = frame[frames.EXTENSION]
    if extension and _at(extension)[frames.EXTENSION_KIND] & 0xFFFFFFFF == frames.ASKS_FOR_METADATA:
        metadata = _at(extension)[frames.EXTENSION_METADATA]
        (ctypes.c_int32 * 3).from_address(metadata + 8 * frames.METADATA_VERSION)[:] = [0, frames.DECLARED_MINOR, 0]
        return None
    try:
        _start(frame)
    except BaseException as error:
        message = ctypes.create_string_buffer(f"attnloom: {type(error).__name__}: {error}".encode())
        return _request(frame, frames.CREATE_ERROR, ctypes.addressof(message), frames.INTERNAL_ERROR)[0]
    return None


_HANDLER = _Function(_handle)


def _words(frame: Any) -> tuple[int, bytes, Callable[[], Launch | None]]:
    """A call's digest, its constants, and a function that builds its launch."""
    attribute = _at(_at(frame[frames.ATTRIBUTES[1]])[0])
    start, count = attribute[frames.ARRAY_DATA], attribute[frames.ARRAY_COUNT]
    words = _at(start)
    stop = frames.CONSTANTS + words[frames.CONSTANT_COUNT]
    constants = ctypes.string_at(start + 8 * frames.CONSTANTS, 8 * words[frames.CONSTANT_COUNT])

    def build() -> Launch | None:
        return recipes.build(ctypes.string_at(start + 8 * stop, 8 * (count - stop)), constants)

    return words[frames.DIGEST], constants, build


def _rebuild(address: int) -> None:
    """For the CPU's handler, which then looks again, and reports it if the kernel is still missing."""
    from attnloom.frontends.jax import native

    key, _, build = _words(_at(address))
    if launch := build():
        native.enrol(cast(Any, launch), key)


_REBUILDER = _Function(_rebuild)


def _request(frame: Any, function: int, first: int, second: int = 0) -> tuple[int | None, int]:
    """Call one of XLA's functions. Gives the error that it returns, and the last field, where it puts an answer."""
    fields = (ctypes.c_int64 * 4)(frames.REQUEST_BYTES, 0, first, second)
    return _Function(_at(frame[frames.API])[function])(fields), fields[3]


def _ask(frame: Any, function: int) -> int:
    error, answer = _request(frame, function, frame[frames.CONTEXT])
    if error:
        raise RuntimeError("XLA does not say on which stream and device to run")
    return answer


@functools.lru_cache(maxsize=4096)
def _launch_on(key: int, number: int) -> GpuLaunch:
    return _gpu_launches[key].on(number)


def _start(frame: Any) -> None:
    key, constants, build = _words(frame)
    if key not in _gpu_launches:
        if (built := build()) is None:
            raise LookupError(frames.OTHER_RELEASE)
        _gpu_launches[key] = cast("GpuLaunch", built)
    addresses = [
        _at(buffer)[frames.BUFFER_DATA]
        for count, buffers in (frames.ARGUMENTS, frames.RESULTS)
        for buffer in _at(frame[buffers])[: frame[count]]
    ]
    if _gpu_launches[key].chip.kind == "interpreter":
        _gpu_launches[key](constants, addresses, Context())
    else:
        launch = _launch_on(key, _ask(frame, frames.GET_DEVICE))
        launch(constants, addresses, Context(_ask(frame, frames.GET_STREAM)))
