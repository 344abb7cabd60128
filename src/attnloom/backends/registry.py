"""Which back end runs a problem, and what happens when its kernel fails to compile."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

from attnloom.backends.protocol import Backend, KernelError, Kernels
from attnloom.call.problem import Problem
from attnloom.errors import UnsupportedError

T = TypeVar("T")

# Fastest first: each back end's module, and the devices on which it is tried without being named.
BACKENDS: dict[str, tuple[str, tuple[str, ...] | None]] = {
    "cpu": ("attnloom.backends.cpu", ("cpu",)),
    "hopper": ("attnloom.backends.gpu.hopper", ("cuda",)),
    "triton": ("attnloom.backends.gpu.triton", ("cuda", "hip")),
    "tpu": ("attnloom.backends.tpu", ("tpu",)),
    "portable": ("attnloom.backends.portable", None),
}

# The back ends that read pages do so in a module of their own, whose kernels need no backward pass.
PAGED = {name: f"{BACKENDS[name][0]}.paged" for name in ("cpu", "triton", "portable")}

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def _load(name: str, problem: Problem) -> Backend:
    return cast(Backend, importlib.import_module(BACKENDS[name][0] if problem.paging is None else PAGED[name]))


def refusal(name: str, problem: Problem, is_named: bool = True) -> str | None:
    """Why the back end cannot run the problem, or would not be chosen for it unless named."""
    devices = BACKENDS[name][1]
    if not is_named and devices is not None and problem.device.kind not in devices:
        return f"it does not run on {problem.device.kind} devices"
    if problem.paging is not None and name not in PAGED:
        return "it does not read paged caches"
    try:
        return _load(name, problem).refusal(problem)
    except ImportError as error:
        return f"it needs a package that is missing or too old ({error})"


class Choice:
    """The back end in use for one problem. `refusals` says why the faster ones are not."""

    def __init__(self, problem: Problem, named: str | None) -> None:
        self.problem, self.named = problem, named
        self.refusals: dict[str, str] = {}
        self._has_failed = False
        self._current = self._first_willing()

    @property
    def name(self) -> str:
        return self._current[0]

    @property
    def kernels(self) -> Kernels:
        return self._current[1]

    def run(self, task: Callable[[Kernels], T]) -> T:
        """Give `task` the kernels; if those cannot be built, give it the next back end's."""
        while True:
            name, kernels = self._current
            try:
                return task(kernels)
            except KernelError as error:
                self._give_up(name, error)
                self._current = self._first_willing()

    def _give_up(self, name: str, error: KernelError) -> None:
        if self.named:
            raise UnsupportedError(f'backend="{name}" failed: {error}. Pass backend=None to use another.') from error
        self.refusals[name] = f"its kernel could not be built ({error})"
        self._has_failed = True

    def _first_willing(self) -> tuple[str, Kernels]:
        for name in [self.named] if self.named else BACKENDS:
            if reason := self.refusals.get(name) or refusal(name, self.problem, bool(self.named)):
                if self.named:
                    raise UnsupportedError(f'backend="{name}" cannot run this call: {reason}. Pass backend=None.')
                self.refusals[name] = reason
                continue
            try:
                kernels = _load(name, self.problem).prepare(self.problem)
            except KernelError as error:
                self._give_up(name, error)
                continue
            if self._has_failed or (name == "portable" and not self.named and self.problem.device.kind != "cpu"):
                self._warn(name)
            return name, kernels
        raise AssertionError("portable refuses nothing")

    def _warn(self, name: str) -> None:
        kind = self.problem.device.kind
        reasons = [f'"{other}": {why}' for other, why in self.refusals.items() if kind in (BACKENDS[other][1] or ())]
        why = "; ".join(reasons) or "no other runs there"
        warn_once(f'attnloom is using the slower "{name}" back end on {kind}. Why not the others: {why}.')
