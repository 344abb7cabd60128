"""Notices a function that draws from Python's or NumPy's generators, which would give every pair the same number."""

from __future__ import annotations

import inspect
import random
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnloom.errors import TraceError

ADVICE = (
    "The function runs once for all pairs, so they would all get the same draw. To drop pairs at random, pass "
    "`dropout`. For other noise, draw an array outside the function and index it."
)
_checked: weakref.WeakSet[Any] = weakref.WeakSet()


def call_checked(function: Callable[..., Any], args: Sequence[Any], describe: Callable[[], str]) -> Any:
    """`function(*args)`. Reading the generators is slow, so each piece of code is watched just until it passes."""
    inner = getattr(function, "func", function)
    code = getattr(inner, "__code__", type(inner))
    if code in _checked:
        return function(*args)
    for _ in range(3):  # another thread may be drawing
        before = _states(inner)
        result = function(*args)
        if _states(inner) == before:
            _checked.add(code)
            return result
    raise TraceError(f"{describe()} draws a random number.\n{ADVICE}")


def _states(function: Callable[..., Any]) -> list[Any]:
    near = [*getattr(getattr(function, "__self__", function), "__dict__", {}).values()]
    if inspect.isfunction(function):
        near += [function.__globals__.get(name) for name in function.__code__.co_names]
        near += [_contents(cell) for cell in function.__closure__ or ()] + [*(function.__defaults__ or ())]
    states: list[Any] = [random.getstate(), _flat(np.random.get_state())]
    for x in near:
        if issubclass(type(x), random.Random) and type(x) is not random.SystemRandom:
            states.append(x.getstate())
        elif type(x) is np.random.RandomState:
            states.append(_flat(x.get_state()))
        elif type(x) is np.random.Generator:
            states.append(str(x.bit_generator.state))
    return states


def _flat(state: Any) -> list[Any]:
    return [x.tobytes() if isinstance(x, np.ndarray) else x for x in state]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None
