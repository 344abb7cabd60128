"""The CUDA and HIP drivers through ctypes. Triton's own launcher needs torch and a C compiler, and takes 4x as long."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from typing import Any

from attnloom.backends.protocol import KernelError

_OUT_OF_MEMORY = 2  # in both drivers
_TENSOR_MAP_BYTES = 128

# Queues work on the stream with this handle. The flag says whether more than addresses changed since the last time.
Action = Callable[[int, bool], None]


class Driver(abc.ABC):
    def __init__(self, path: str) -> None:
        try:
            self.library = ctypes.CDLL(path)
        except OSError as error:
            raise KernelError(f"the GPU's driver does not load: {error}") from error
        self._functions: dict[tuple[str, int], c_void_p] = {}

    def call(self, name: str, *args: Any, failure: type[Exception] = RuntimeError) -> None:
        if status := getattr(self.library, name)(*args):
            self.fail(name, status, failure)

    def fail(self, name: str, status: int, failure: type[Exception] = RuntimeError) -> None:
        kind = MemoryError if status == _OUT_OF_MEMORY else failure
        raise kind(f"{name} failed: {self._message(status)} (error {status})")

    def function(self, kernel: Any, number: int) -> c_void_p:
        """A compiled kernel on the current device, which is `number`. It stays loaded, as graphs may refer to it.

        Loading waits for the device, whose running collective may wait for another device's thread. So it takes no
        lock, and two threads may both load a kernel.
        """
        key = kernel.hash, number
        return self._functions.get(key) or self._functions.setdefault(key, self._load(kernel))

    @contextlib.contextmanager
    def entered(self, number: int) -> Iterator[None]:
        leave = self.enter(number)
        try:
            yield
        finally:
            if leave:
                leave()

    @abc.abstractmethod
    def describe(self, number: int) -> tuple[int | str, int, int, int]:
        """A device's architecture, warp size, shared memory and multiprocessors."""

    @abc.abstractmethod
    def enter(self, number: int) -> Callable[[], None] | None:
        """Make a device current on this thread. If that changed anything, the result undoes it."""

    @abc.abstractmethod
    def starter(self, kernel: Any, number: int, grid: Sequence[int], parameters: Any) -> Action:
        """`grid` and the arguments, whose addresses are `parameters`, change in place. It serves one thread."""

    @abc.abstractmethod
    def clear(self, address: int, size: int, stream: int) -> None: ...

    @abc.abstractmethod
    def _load(self, kernel: Any) -> c_void_p: ...

    @abc.abstractmethod
    def _message(self, status: int) -> str: ...


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_memory", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class Cuda(Driver):
    # Values of the enums in cuda.h.
    _MULTIPROCESSORS, _MAJOR, _MINOR, _SHARED_MEMORY = 16, 75, 76, 97
    _DYNAMIC_SHARED_MEMORY = 8
    _PROGRAMMATIC_SERIALIZATION = 6
    _L2_PROMOTION_128B = 2

    def __init__(self) -> None:
        super().__init__("libcuda.so.1")
        self.call("cuInit", 0, failure=KernelError)
        self._contexts: dict[int, int | None] = {}

    def describe(self, number: int) -> tuple[int | str, int, int, int]:
        def attribute(which: int) -> int:
            value = c_int()
            self.call("cuDeviceGetAttribute", byref(value), which, number, failure=KernelError)
            return value.value

        arch = 10 * attribute(self._MAJOR) + attribute(self._MINOR)
        return arch, 32, attribute(self._SHARED_MEMORY), attribute(self._MULTIPROCESSORS)

    def enter(self, number: int) -> Callable[[], None] | None:
        # Frameworks use a device's primary context, but a new thread, such as autograd's, starts with none.
        context = c_void_p()
        if number not in self._contexts:
            self.call("cuDevicePrimaryCtxRetain", byref(context), number)
            self._contexts[number] = context.value
        self.library.cuCtxGetCurrent(byref(context))
        if context.value == self._contexts[number]:
            return None
        # Stream 0 is the current context's own, and a green context's is not ordered with the primary one's.
        if context.value and not self.library.cuCtxGetDevice(byref(device := c_int())) and device.value == number:
            return None
        self.call("cuCtxPushCurrent_v2", c_void_p(self._contexts[number]))
        return lambda: self.call("cuCtxPopCurrent_v2", byref(context))

    def starter(self, kernel: Any, number: int, grid: Sequence[int], parameters: Any) -> Action:
        metadata = kernel.metadata
        config = _LaunchConfig((1, 1, 1), (32 * metadata.num_warps, 1, 1), metadata.shared)
        if metadata.launch_pdl:
            config.attributes = ctypes.pointer(_LaunchAttribute(self._PROGRAMMATIC_SERIALIZATION, 0, (1,)))
            config.attribute_count = 1
        launch, args = self.library.cuLaunchKernelEx, (byref(config), self.function(kernel, number), parameters, None)

        def start(stream: int, is_new: bool) -> None:
            if is_new:
                config.grid[:] = grid
            config.stream = stream
            if status := launch(*args):
                self.fail("cuLaunchKernelEx", status)

        return start

    def clear(self, address: int, size: int, stream: int) -> None:
        self.call("cuMemsetD8Async", c_uint64(address), 0, c_size_t(size), c_void_p(stream))

    def tensor_map(self, cells: Any, pointer: int, shape: int, rank: int, metadata: Any) -> tuple[int, Action]:
        """Its address, and what keeps it up with the cells of an array's address, and of its shape and then strides."""
        memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
        start = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
        flags, destination = c_uint64.from_buffer(memory, start + 8), c_void_p(ctypes.addressof(memory) + start)
        address, size = c_void_p.from_buffer(cells, 8 * pointer), metadata["elem_size"]
        arguments = (
            destination,
            # Triton numbers the types as the device does; the driver has these three in another order.
            {8: 10, 9: 8, 10: 9}.get(metadata["elem_type"], metadata["elem_type"]),
            *(rank, address, byref(cells, 8 * shape), byref(cells, 8 * (shape + rank))),
            (c_uint32 * rank)(*metadata["block_size"][::-1]),
            (c_uint32 * rank)(*[1] * rank),
            *(0, metadata["swizzle"], self._L2_PROMOTION_128B, 0),
        )
        encode, move = self.library.cuTensorMapEncodeTiled, self.library.cuTensorMapReplaceAddress
        # Drivers up to 13.1 set a bit that lets small tensors be read out of bounds; Triton and CUTLASS clear it too.
        has_bad_bit, known_address, known_sizes, kept_flags = self._version <= 13010, None, [0], -1

        def write(stream: int, is_new: bool) -> None:
            nonlocal known_address, known_sizes, kept_flags
            if is_new and (sizes := cells[shape : shape + 2 * rank - 1]) != known_sizes:
                status, known_sizes, extent = encode(*arguments), sizes, sizes[0] * size
                for axis in range(1, rank):
                    extent += (sizes[axis] - 1) * sizes[rank + axis - 1]
                wraps = extent >= 2**60  # and so says nothing of the array's size
                kept_flags = ~(1 << 21) if wraps or (has_bad_bit and extent < 128 * 1024) else -1
            elif address.value != known_address:
                status = move(destination, address)
            else:
                return
            if status:
                self.fail("cuTensorMapEncodeTiled", status)
            known_address = address.value
            flags.value &= kept_flags

        return ctypes.addressof(memory) + start, write

    @functools.cached_property
    def _version(self) -> int:
        version = c_int()
        self.call("cuDriverGetVersion", byref(version))
        return version.value

    def _load(self, kernel: Any) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        call = functools.partial(self.call, failure=KernelError)
        call("cuModuleLoadData", byref(module), kernel.asm["cubin"])
        call("cuModuleGetFunction", byref(function), module, kernel.name.encode())
        call("cuFuncSetAttribute", function, self._DYNAMIC_SHARED_MEMORY, kernel.metadata.shared)
        return function

    def _message(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return (text.value or b"unknown error").decode()


class Hip(Driver):
    def __init__(self) -> None:
        try:
            from triton.backends.amd import driver

            path, self._utilities = driver._get_path_to_hip_runtime_dylib(), driver.HIPUtils()
        except Exception as error:
            raise KernelError(f"Triton cannot reach the HIP runtime: {error}") from error
        super().__init__(path)
        self.library.hipGetErrorString.restype = c_char_p

    def describe(self, number: int) -> tuple[int | str, int, int, int]:
        found = self._utilities.get_device_properties(number)
        return found["arch"].split(":")[0], found["warpSize"], found["max_shared_mem"], found["multiprocessor_count"]

    def enter(self, number: int) -> Callable[[], None] | None:
        previous = c_int()
        self.call("hipGetDevice", byref(previous))
        if previous.value == number:
            return None
        self.call("hipSetDevice", number)
        return lambda: self.call("hipSetDevice", previous)

    def starter(self, kernel: Any, number: int, grid: Sequence[int], parameters: Any) -> Action:
        threads = kernel.metadata.target.warp_size * kernel.metadata.num_warps
        function, block = self.function(kernel, number), (threads, 1, 1, kernel.metadata.shared)
        return lambda stream, is_new: self.call(
            "hipModuleLaunchKernel", function, *grid, *block, c_void_p(stream), parameters, None
        )

    def clear(self, address: int, size: int, stream: int) -> None:
        self.call("hipMemsetAsync", c_void_p(address), 0, c_size_t(size), c_void_p(stream))

    def _load(self, kernel: Any) -> c_void_p:
        module, function = c_void_p(), c_void_p()
        self.call("hipModuleLoadData", byref(module), kernel.asm["hsaco"], failure=KernelError)
        self.call("hipModuleGetFunction", byref(function), module, kernel.name.encode(), failure=KernelError)
        return function

    def _message(self, status: int) -> str:
        return str(self.library.hipGetErrorString(status).decode())


@functools.cache
def load(kind: str) -> Driver:
    return Cuda() if kind == "cuda" else Hip()
