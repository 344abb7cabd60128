"""A pass is prepared once for a call's structure. Each call then binds its own lengths, strides and numbers to it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from attnloom.arrays import dtype_name
from attnloom.backends import registry
from attnloom.backends.protocol import Given, KernelError, Launch, NativeKernels, Varied
from attnloom.call.arguments import Call, Options, Setting
from attnloom.call.problem import Problem, Spec
from attnloom.call.resolving import make_problem
from attnloom.call.symbols import Recording, computed, pinned
from attnloom.expr.variant import Variant

Forms: TypeAlias = tuple[tuple[Any, int, bool], ...]  # of each array: its dtype, its rank, and whether it is aligned
Sizes: TypeAlias = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]  # of each array: its shape and its strides
# A launch, its constants, the shape, strides and dtype of each output, and the same for each of its schedules.
Bound: TypeAlias = tuple[Launch, bytes, tuple[tuple[Any, ...], ...], tuple[Any, ...]]

# Host code may branch on a length, such as whether keys fill a tile, and each way through it is a binding of its own.
_MOST_BINDINGS = 64


def forward(kernels: NativeKernels) -> Launch:
    return kernels.forward()


def backward(kernels: NativeKernels, has_dlse: bool, slots: tuple[int, ...], dout: Spec) -> Launch:
    return kernels.backward(Given(dout, has_dlse, slots))


def tangent(kernels: NativeKernels, is_varied: tuple[bool, ...], slots: tuple[int, ...], *specs: Spec) -> Launch:
    """`specs` are those of q, k and v's tangents, where `is_varied`. One that the batch shares gets a stride of 0."""
    given = (x if x.shape[0] > 1 else x._replace(strides=(0, *x.strides[1:])) for x in specs)
    q, k, v = (next(given) if is_given else None for is_given in is_varied)
    return kernels.tangent(Varied(q, k, v, slots))


def statistics(kernels: NativeKernels) -> Launch:
    return kernels.statistics()


class Structure(NamedTuple):
    """All that is known of a pass but its lengths, strides and numbers."""

    variant: Variant
    options: Options
    setting: Setting
    forms: Forms  # of q, k, v, the sinks if any and the captures, and then of the pass's own arrays
    scalar_types: tuple[type, ...]
    capture_count: int
    has_sinks: bool
    is_frozen: bool  # whether the mask's schedule may be kept
    shares_memory: bool  # whether v starts where k does
    dims: tuple[Any, ...]  # the last axes of q and v
    task: tuple[Any, ...] = (forward,)  # a function of the kernels, these arguments, and the pass's own arrays' specs

    def specs(self, sizes: Sizes) -> list[Spec]:
        pairs = zip(self.forms, sizes, strict=True)
        return [
            Spec(tuple(shape), strides, dtype_name(dtype), aligned) for (dtype, _, aligned), (shape, strides) in pairs
        ]

    def problem(self, sizes: Sizes, scalars: tuple[Any, ...]) -> Problem:
        """Raises if the call is wrong."""
        q, k, v, *rest = self.specs(sizes)
        sinks, call = rest.pop(0) if self.has_sinks else None, Call(self.variant, scalars, self.options)
        facts = {"is_frozen": self.is_frozen, "v_is_k": self.shares_memory}
        return make_problem(call, (q, k, v), sinks, tuple(rest[: self.capture_count]), self.setting, **facts)


class Prepared:
    """`dtype` turns a name into the framework's dtype."""

    def __init__(self, structure: tuple[Any, ...], dtype: Callable[[str], Any]) -> None:
        self.structure, self._dtype = Structure(*structure), dtype
        self._bindings: tuple[Callable[..., Bound | str | None], ...] = ()  # the latest used comes first
        self._latest: tuple[Any, Bound | str] = None, ""

    def bind(self, sizes: Sizes, scalars: tuple[Any, ...]) -> Bound | str:
        """A launch; or else the name of a back end that is not native, which is empty if there are no pairs."""
        numbers = sizes, repr(scalars)  # unlike `==`, that tells 0.0 from -0.0
        latest, same = self._latest
        if numbers == latest:
            return same
        for binding in (bindings := self._bindings):
            if (found := binding(sizes, scalars)) is not None:
                break
        else:
            found = (binding := self._record(sizes, scalars))(sizes, scalars)
            assert found is not None
        if not bindings or binding is not bindings[0]:
            self._bindings = (binding, *(other for other in bindings if other is not binding))[:_MOST_BINDINGS]
        self._latest = numbers, found
        return found

    def _record(self, sizes: Sizes, scalars: tuple[Any, ...]) -> Callable[..., Bound | str | None]:
        structure, recording = self.structure, Recording()
        sizes, scalars = recording.parameter(sizes), recording.parameter(scalars)
        sizes = (*map(self._with_fixed_axes, range(3), sizes), *sizes[3:])
        problem = structure.problem(sizes, scalars)
        if problem.is_empty:
            return recording.compile("")
        task, *arguments = structure.task
        own = structure.specs(sizes)[3 + structure.has_sinks + structure.capture_count :]

        def build(name: str, kernels: Any) -> Bound | str:
            if not registry.BACKENDS[name].is_native:
                return name
            if structure.setting.obstacle:
                raise KernelError(structure.setting.obstacle)
            return bound(task(kernels, *arguments, *(spec.swapped(problem.layout) for spec in own)), self._dtype)

        return recording.compile(registry.choose(problem, structure.options.backend, build).built)

    def _with_fixed_axes(self, place: int, size: tuple[Any, Any]) -> tuple[Any, Any]:
        """Heads, dims and the page size shape the code, so back ends get them as plain numbers."""
        options, (shape, strides) = self.structure.options, size
        fixed = {options.layout.swap((0, 1, 2))[1], 3, *([1] if options.paging and place else [])}
        return tuple(pinned(x) if axis in fixed else x for axis, x in enumerate(shape)), strides


def bound(launch: Launch, dtype: Callable[[str], Any]) -> Bound:
    constants = computed(struct.Struct(f"{len(launch.constants)}q").pack, *launch.constants)
    specs = [Spec.contiguous(tuple(shape), name) for shape, name in launch.outputs]
    outputs = tuple((spec.shape, spec.strides, dtype(spec.dtype)) for spec in specs)
    return launch, constants, outputs, tuple(bound(schedule, dtype) for schedule in launch.schedules)


prepare = functools.lru_cache(maxsize=1024)(Prepared)
