"""A sequence of kernels and their arguments: the GPU's kind of `Launch`."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from attnloom.backends.gpu import driver
from attnloom.backends.gpu.arguments import Descriptor, Leaf, Pointer, Region, itemsize, words
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import Signature, bind, compile_all
from attnloom.backends.protocol import Context, KernelError, Shapes

_SCRATCH_ALIGNMENT = 256

_SCRATCH_POINTERS = 2  # Triton appends these to every kernel's parameters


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
        self._schedules: list[GpuLaunch] = []

    def input(self, dtype: str, aligned: bool = True) -> Pointer:
        self._inputs += 1
        return Pointer(Region.INPUT, self._inputs - 1, dtype, aligned=aligned)

    def kept(self, schedule: GpuLaunch) -> Pointer:
        """The first output of another launch, which the front end keeps; see `Launch.schedules`."""
        self._schedules.append(schedule)
        return Pointer(Region.SCHEDULE, len(self._schedules) - 1, schedule.outputs[0][1])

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

    def include(self, launch: GpuLaunch, inputs: Sequence[Pointer], outputs: Sequence[Pointer]) -> None:
        """Run another program's steps next, on these arrays. Its workspace becomes scratch memory of this one."""
        zeroed, scratch = (self.scratch(size, "uint8") for size in launch.scratch_sizes)
        kept = [self.kept(schedule) for schedule in launch.schedules]
        bases = {Region.INPUT: inputs, Region.OUTPUT: outputs, Region.SCHEDULE: kept}
        bases |= {Region.ZEROED: [zeroed], Region.SCRATCH: [scratch]}

        def moved(leaf: Any) -> Any:
            if isinstance(leaf, Descriptor):
                return dataclasses.replace(leaf, pointer=moved(leaf.pointer))
            if not isinstance(leaf, Pointer):
                return leaf
            base = bases[leaf.region][leaf.index]
            return dataclasses.replace(leaf, region=base.region, index=base.index, offset=base.offset + leaf.offset)

        for step in launch.actions:
            changed = (
                {"pointer": moved(step.pointer)} if isinstance(step, Clear) else {"leaves": [*map(moved, step.leaves)]}
            )
            self._steps.append(step._replace(**changed))

    def finish(self) -> GpuLaunch:
        zeroed, size = self._scratch[Region.ZEROED], sum(self._scratch.values())
        first = [Clear(Pointer(Region.ZEROED, 0, "uint8"), zeroed)] if zeroed else []
        workspace = [((size // _SCRATCH_ALIGNMENT, _SCRATCH_ALIGNMENT), "uint8")] if size else []
        first_output = self._inputs + len(self._schedules)
        starts = {Region.INPUT: 0, Region.SCHEDULE: self._inputs, Region.OUTPUT: first_output}
        constants, pointers = [0], []  # the first is a null pointer

        def lay_out(leaf: Leaf) -> int:
            cell = len(constants)
            constants.extend(words(leaf))
            if isinstance(pointer := leaf.pointer if isinstance(leaf, Descriptor) else leaf, Pointer):
                pointers.append((cell, starts.get(pointer.region, first_output + len(self._outputs)) + pointer.index))
                constants[cell + 1] += zeroed if pointer.region is Region.SCRATCH else 0
            return cell

        steps = [
            _Step(step, [*map(lay_out, step if isinstance(step, Clear) else (*step.grid, *step.leaves))])
            for step in (*first, *self._steps)
        ]
        outputs, sizes = [*self._outputs, *workspace], (zeroed, size - zeroed)
        return GpuLaunch(self.chip, outputs, constants, self._schedules, steps, pointers, sizes)


class _Step(NamedTuple):
    """Its numbers are the first call's. Each call's own are in the constants."""

    action: Call | Clear
    cells: list[int]  # where the words start: of a pointer and a size, or of the grid's axes and each leaf


class GpuLaunch:
    """Queues its steps on a stream and waits for nothing. It keeps no device memory, so streams can share it."""

    reports_status = False

    def __init__(
        self,
        chip: Chip,
        outputs: Shapes,
        constants: Sequence[int],
        schedules: Sequence[GpuLaunch],
        steps: Sequence[_Step],
        pointers: Sequence[tuple[int, int]],
        scratch_sizes: tuple[int, int] = (0, 0),  # in bytes: what is zeroed, and the rest
    ) -> None:
        """Each of `pointers` is a cell, and which of a call's addresses it is relative to."""
        self.chip, self.outputs, self.constants, self.schedules = chip, outputs, constants, schedules
        self.actions, self.scratch_sizes = [action for action, _ in steps], scratch_sizes
        self.signatures = [action.signature for action in self.actions if isinstance(action, Call)]
        self._steps, self._pointers = steps, pointers
        self._idle: list[_Parameters] = []  # a call writes into a block of parameters, so it borrows one

    def compile(self, later: Sequence[Signature] = ()) -> list[Any]:
        """Triton's compiled kernels, in order. The schedules' compile beside them. This needs no GPU."""
        others = [signature for schedule in self.schedules for signature in schedule.signatures]
        return compile_all([*self.signatures, *others], self.chip, later)[: len(self.signatures)]

    def load(self, later: Sequence[Signature] = ()) -> GpuLaunch:
        """Compile and load now, so that a `KernelError` comes while another back end can still take over."""
        self.compile(later)
        if self.chip.is_present:
            for launch in (self, *self.schedules):
                with launch._driver.entered(launch.chip.number):
                    launch._idle.append(_Parameters(launch))
        return self

    @functools.cached_property
    def identity(self) -> str:
        """The same in any process."""
        kernels = zip(self.compile(), self.signatures, strict=True)
        codes = [kernel.hash if kernel else hash(signature) for kernel, signature in kernels]
        return hashlib.sha256(repr((codes, [x.cells for x in self._steps], self._pointers)).encode()).hexdigest()

    def on(self, number: int) -> GpuLaunch:
        """The same launch for another device of the same kind."""
        chip = self.chip._replace(number=number)
        return GpuLaunch(chip, self.outputs, self.constants, self.schedules, self._steps, self._pointers)

    def __call__(self, constants: bytes, addresses: Sequence[int], context: Context) -> None:
        if self.chip.kind == "interpreter":
            self._interpret(constants, addresses)
            return
        leave = self._driver.enter(self.chip.number)
        try:
            try:
                parameters = self._idle.pop()
            except IndexError:
                parameters = _Parameters(self)
            if is_new := constants != parameters.constants:
                parameters.constants, parameters.bytes[:] = None, constants
            cells = parameters.cells
            for cell, index in self._pointers:
                cells[cell] = addresses[index] + cells[cell + 1]
            for action in parameters.actions:
                action(context.stream, is_new)
            parameters.constants = constants
            self._idle.append(parameters)
        finally:
            if leave:
                leave()

    @functools.cached_property
    def _driver(self) -> driver.Driver:
        return driver.load(self.chip.kind)

    def _interpret(self, constants: bytes, addresses: Sequence[int]) -> None:
        from attnloom.backends.gpu import interpreter

        cells = memoryview(constants).cast("q").tolist()
        for cell, index in self._pointers:
            cells[cell] = addresses[index] + cells[cell + 1]
        for action, places in self._steps:
            values = [cells[place] for place in places]
            if isinstance(action, Clear):
                ctypes.memset(values[0], 0, values[1])
            else:
                interpreter.run(action.signature.function, values[:3], action.args, iter(values[3:]))


class _Parameters:
    """A launch's constants and tensor maps in host memory, and the driver's calls, which read them from there."""

    def __init__(self, launch: GpuLaunch) -> None:
        self._driver, self._number = launch._driver, launch.chip.number
        self._memory = (ctypes.c_int64 * len(launch.constants))()
        self.bytes = memoryview(self._memory).cast("B")
        self.cells = self.bytes.cast("q")
        self.constants: bytes | None = None  # those that the cells hold
        self.actions: list[driver.Action] = []
        kernels = iter(launch.compile())
        for action, places in launch._steps:
            if isinstance(action, Clear):
                self.actions.append(functools.partial(self._clear, places[0], places[1]))
            else:
                self._add_call(action.leaves, places, next(kernels))

    def _clear(self, address: int, size: int, stream: int, is_new: bool) -> None:
        self._driver.clear(self.cells[address], self.cells[size], stream)

    def _add_call(self, leaves: Sequence[Leaf], places: Sequence[int], kernel: Any) -> None:
        if getattr(kernel.metadata, "global_scratch_size", 0) or kernel.metadata.profile_scratch_size:
            raise KernelError(f"the kernel {kernel.name} needs Triton's scratch memory; turn its instrumentation off")
        base, maps = ctypes.addressof(self._memory), iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
        table = []
        for leaf, cell in zip(leaves, places[3:], strict=True):
            if isinstance(leaf, Descriptor):
                assert isinstance(self._driver, driver.Cuda)
                rank, form = len(leaf.shape), next(maps)
                if leaf.columns:
                    form = {**form, "block_size": [*form["block_size"][:-1], leaf.columns]}
                address, write = self._driver.tensor_map(self._memory, cell, cell + 2 + 2 * rank, rank, form)
                self.actions.append(write)
                table += [address, *(base + 8 * (cell + 2 + i) for i in range(2 * rank))]
            else:
                table.append(base + 8 * cell)
        parameters = (ctypes.c_void_p * (len(table) + _SCRATCH_POINTERS))(*table, *[base] * _SCRATCH_POINTERS)
        grid = self.cells[places[0] : places[0] + 3]
        self.actions.append(self._driver.starter(kernel, self._number, grid, parameters))
