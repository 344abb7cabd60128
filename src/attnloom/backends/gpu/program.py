"""A sequence of kernels with every argument bound but the addresses: the GPU's kind of `Launch`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from attnloom.backends.gpu import driver
from attnloom.backends.gpu.arguments import Descriptor, Integer, Leaf, Pointer, Region, itemsize
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import Signature, bind, compile_all
from attnloom.backends.protocol import Context, KernelError

_SCRATCH_ALIGNMENT = 256

Step = Callable[[Sequence[int], int], None]  # takes the addresses and a stream


class Call(NamedTuple):
    signature: Signature
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    leaves: list[Leaf]


class Clear(NamedTuple):
    pointer: Pointer
    size: int


class Program:
    """Collects arrays and kernels. Inputs and outputs keep the order in which they are declared."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._inputs = 0
        self._outputs: list[tuple[tuple[int, ...], str]] = []
        self._scratch = {Region.ZEROED: 0, Region.SCRATCH: 0}
        self._steps: list[Call | Clear] = []

    def input(self, dtype: str, aligned: bool = True) -> Pointer:
        self._inputs += 1
        return Pointer(Region.INPUT, self._inputs - 1, dtype, aligned=aligned)

    def output(self, shape: tuple[int, ...], dtype: str) -> Pointer:
        self._outputs.append((shape, dtype))
        return Pointer(Region.OUTPUT, len(self._outputs) - 1, dtype)

    def scratch(self, count: int, dtype: str, zeroed: bool = False) -> Pointer:
        """Memory for one run. All of it is a single output, after the others; it is zeroed before the first kernel."""
        region = Region.ZEROED if zeroed else Region.SCRATCH
        offset = self._scratch[region]
        self._scratch[region] += -(-count * itemsize(dtype) // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        return Pointer(region, 0, dtype, offset)

    def clear(self, pointer: Pointer, size: int) -> None:
        self._steps.append(Clear(pointer, size))

    def call(self, function: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Run a jit function on `args`, which `arguments` describes. The options are those of Triton's compiler."""
        signature, leaves = bind(function, args, options)
        self._steps.append(Call(signature, (*grid, 1, 1)[:3], args, leaves))

    def finish(self) -> GpuLaunch:
        zeroed, size = self._scratch[Region.ZEROED], sum(self._scratch.values())
        first = [Clear(Pointer(Region.ZEROED, 0, "uint8"), zeroed)] if zeroed else []
        workspace = [((size // _SCRATCH_ALIGNMENT, _SCRATCH_ALIGNMENT), "uint8")] if size else []
        places = _Places(self._inputs, self._inputs + len(self._outputs), zeroed)
        return GpuLaunch(self.chip, [*self._outputs, *workspace], [*first, *self._steps], places)


@dataclass(frozen=True, slots=True)
class _Places:
    first_output: int
    workspace: int
    zeroed_size: int

    def __call__(self, pointer: Pointer) -> tuple[int, int]:
        """Which of a launch's addresses a pointer is relative to, and by how many bytes."""
        if pointer.region is Region.INPUT:
            return pointer.index, pointer.offset
        if pointer.region is Region.OUTPUT:
            return self.first_output + pointer.index, pointer.offset
        return self.workspace, pointer.offset + (self.zeroed_size if pointer.region is Region.SCRATCH else 0)


class GpuLaunch:
    """Queues its steps on a stream and waits for nothing. It keeps no device memory, so streams can share it."""

    def __init__(
        self, chip: Chip, outputs: Sequence[tuple[tuple[int, ...], str]], steps: Sequence[Call | Clear], places: _Places
    ) -> None:
        self.chip, self.outputs = chip, outputs
        self.signatures = [step.signature for step in steps if isinstance(step, Call)]
        self._steps, self._places = steps, places
        self._idle: list[list[Step]] = []  # a call writes its addresses into parameter blocks, so it borrows a set

    def compile(self) -> list[Any]:
        """Triton's compiled kernels, in order. This needs no GPU."""
        return compile_all(self.signatures, self.chip)

    def fingerprint(self) -> str:
        """Text that two launches share, in any process, only if they do the same."""
        codes = iter(kernel.hash if kernel else id(self) for kernel in self.compile())
        steps = [step if isinstance(step, Clear) else (next(codes), step.grid, step.leaves) for step in self._steps]
        return repr((steps, self._places))

    def on(self, number: int) -> GpuLaunch:
        """The same launch for another device of the same kind."""
        if number == self.chip.number:
            return self
        return GpuLaunch(self.chip._replace(number=number), self.outputs, self._steps, self._places)

    def load(self) -> None:
        """Compile and load now, so that a `KernelError` comes while another back end can still take over."""
        if not self._idle:
            kernels = self.compile()
            if self.chip.kind != "interpreter":
                leave = self._driver.enter(self.chip.number)
                try:
                    self._idle.append(self._bind(kernels))
                finally:
                    if leave:
                        leave()

    def __call__(self, addresses: Sequence[int], context: Context) -> None:
        if self.chip.kind == "interpreter":
            self._interpret(addresses)
            return
        leave = self._driver.enter(self.chip.number)
        try:
            try:
                steps = self._idle.pop()
            except IndexError:
                steps = self._bind(self.compile())
            for step in steps:
                step(addresses, context.stream)
            self._idle.append(steps)
        finally:
            if leave:
                leave()

    @functools.cached_property
    def _driver(self) -> driver.Driver:
        return driver.load(self.chip.kind)

    def _interpret(self, addresses: Sequence[int]) -> None:
        from attnloom.backends.gpu import interpreter

        def address(pointer: Pointer) -> int:
            index, offset = self._places(pointer)
            return addresses[index] + offset

        self.compile()
        for step in self._steps:
            if isinstance(step, Clear):
                ctypes.memset(address(step.pointer), 0, step.size)
            else:
                interpreter.run(step.signature.function, step.grid, step.args, address)

    def _bind(self, kernels: list[Any]) -> list[Step]:
        remaining = iter(kernels)
        return [
            self._bind_clear(step) if isinstance(step, Clear) else self._bind_call(step, next(remaining))
            for step in self._steps
        ]

    def _bind_clear(self, step: Clear) -> Step:
        (index, offset), clear = self._places(step.pointer), self._driver.clear
        return lambda addresses, stream: clear(addresses[index] + offset, step.size, stream)

    def _bind_call(self, step: Call, kernel: Any) -> Step:
        if getattr(kernel.metadata, "global_scratch_size", 0) or kernel.metadata.profile_scratch_size:
            raise KernelError(f"the kernel {kernel.name} needs Triton's scratch memory; turn its instrumentation off")
        block = _ParameterBlock(step.leaves)
        maps = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
        pointers, writers = [], []
        for leaf in step.leaves:
            if isinstance(leaf, Pointer):
                pointers.append((block.add(0), *self._places(leaf)))
            elif isinstance(leaf, Descriptor):
                assert isinstance(self._driver, driver.Cuda)
                write = self._driver.tensor_map_writer(block.add_tensor_map(), leaf, next(maps))
                writers.append((write, *self._places(leaf.pointer)))
                for number in (*leaf.shape, *leaf.strides):
                    block.add(number)
            else:
                block.add(leaf.value if isinstance(leaf, Integer) else leaf)
        start = self._driver.starter(kernel, self.chip.number, step.grid, block.table())
        cells = block.cells

        def run(addresses: Sequence[int], stream: int) -> None:
            for cell, index, offset in pointers:
                cells[cell] = addresses[index] + offset
            for write, index, offset in writers:
                write(addresses[index] + offset)
            start(stream)

        return run


class _ParameterBlock:
    """A kernel's arguments in host memory. Each number has eight bytes, of which a narrower type reads the first."""

    _SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        descriptors = [leaf for leaf in leaves if isinstance(leaf, Descriptor)]
        count = len(leaves) + sum(2 * len(leaf.shape) for leaf in descriptors) + self._SCRATCH_POINTERS
        memory = ctypes.create_string_buffer(8 * count + driver.TENSOR_MAP_BYTES * (len(descriptors) + 1))
        self.cells = memoryview(memory).cast("B").cast("q")  # also keeps the memory alive
        self._base = ctypes.addressof(memory)
        self._next_map = self._base + 8 * count + -(self._base + 8 * count) % driver.TENSOR_MAP_BYTES
        self._addresses: list[int] = []

    def add(self, number: int | float) -> int:
        cell = len(self._addresses)
        self._addresses.append(self._base + 8 * cell)
        if isinstance(number, float):
            ctypes.c_float.from_address(self._addresses[cell]).value = number
        else:
            self.cells[cell] = number
        return cell

    def add_tensor_map(self) -> int:
        self._addresses.append(self._next_map)
        self._next_map += driver.TENSOR_MAP_BYTES
        return self._addresses[-1]

    def table(self) -> Any:
        for _ in range(self._SCRATCH_POINTERS):
            self.add(0)
        return (ctypes.c_void_p * len(self._addresses))(*self._addresses)


def compile_together(*launches: GpuLaunch) -> None:
    """Compile the kernels of several launches for one chip, side by side."""
    compile_all([signature for launch in launches for signature in launch.signatures], launches[0].chip)
