"""Which back end runs a problem, and what happens when its kernel fails to compile."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar, cast

from attnloom.backends.protocol import Backend, KernelError
from attnloom.call.problem import MAX_DIM, Problem
from attnloom.errors import UnsupportedError

T = TypeVar("T")


class Entry(NamedTuple):
    module: str
    devices: tuple[str, ...] | None  # on which it is tried without being named; None for any
    is_native: bool  # whether it gives `NativeKernels`, or `ArrayKernels`


BACKENDS = {  # fastest first
    "cpu": Entry("attnloom.backends.cpu", ("cpu",), True),
    "hopper": Entry("attnloom.backends.gpu.hopper", ("cuda",), True),
    "triton": Entry("attnloom.backends.gpu.triton", ("cuda", "hip"), True),
    "tpu": Entry("attnloom.backends.tpu", ("tpu",), False),
    "portable": Entry("attnloom.backends.portable", None, False),
}


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(BACKENDS[name].module))


def refusal(name: str, problem: Problem, is_named: bool = True) -> str | None:
    """Why the back end cannot run the problem, or would not be chosen for it unless named."""
    devices = BACKENDS[name].devices
    if not is_named and devices is not None and problem.device.kind not in devices:
        return f"it does not run on {problem.device.kind} devices"
    if devices is not None and not all(1 <= dim <= MAX_DIM for dim in (problem.dim, problem.v_dim)):
        return f"it needs head dims from 1 to {MAX_DIM}"
    try:
        return load(name).refusal(problem)
    except ImportError as error:
        return f"it needs a package that is missing or too old ({error})"


class Choice(NamedTuple, Generic[T]):
    name: str
    built: T
    refusals: dict[str, str]  # of the faster back ends


def choose(problem: Problem, named: str | None, build: Callable[[str, Any], T]) -> Choice[T]:
    """Offer the problem to each back end, until `build` makes something of one's name and kernels."""
    refusals: dict[str, str] = {}
    has_failed = False
    for name in [named] if named else BACKENDS:
        if reason := refusal(name, problem, bool(named)):
            if named:
                raise UnsupportedError(f'backend="{name}" cannot run this call: {reason}. Pass backend=None.')
            refusals[name] = reason
            continue
        try:
            built = build(name, load(name).prepare(problem))
        except KernelError as error:
            if named:
                raise UnsupportedError(
                    f'backend="{name}" failed: {error}. Pass backend=None to use another.'
                ) from error
            refusals[name], has_failed = f"its kernel could not be built ({error})", True
            continue
        if has_failed or (name == "portable" and not named and problem.device.kind != "cpu"):
            warn_once(f'attnloom is using the slower "{name}" back end on {_reasons(problem, refusals)}')
        return Choice(name, built, refusals)
    raise UnsupportedError(f"No back end can run this call on {_reasons(problem, refusals)}")


def _reasons(problem: Problem, refusals: dict[str, str]) -> str:
    kind = problem.device.kind
    reasons = [f'"{name}": {why}' for name, why in refusals.items() if kind in (BACKENDS[name].devices or (kind,))]
    return f"{kind}. Why not the others: {'; '.join(reasons) or 'no other runs there'}."
