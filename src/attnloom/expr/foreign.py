"""Hooks through which the front ends teach the tracer about their frameworks."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

# For a framework whose functions accept only its own tracers, as those of `jax.numpy` do. Each takes a function, its
# role, the queries and the error that the function raised on our stand-ins. It gives the `Traced`, or None.
RETRACERS: list[Callable[..., Any]] = []
# Each takes a `Recorder`, and gives the context in which a user's function runs.
WATCHERS: list[Callable[[Any], AbstractContextManager[Any]]] = []
# By library: from the name of a method of its arrays to that method, for those that have no rule here.
METHODS: dict[str, Callable[[str], Callable[..., Any] | None]] = {}
# By library: `dispatch(function, args, kwargs)` for one of its functions that has met a stand-in.
DISPATCHERS: dict[str, Callable[..., Any]] = {}


class _State(threading.local):
    # Set while the framework traces a function. `defer(operation, *args)` stands for the result of one of our
    # operations, which is called later, with our stand-ins in place of the framework's.
    defer: Callable[..., Any] | None = None


STATE = _State()


class Patch:
    """An attribute that a framework's class or module has while any thread is inside this context.

    For the few things that a framework does without asking its arguments. The attribute must pass on other calls.
    """

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self._place, self._value, self._lock, self._users = (owner, name), value, threading.Lock(), 0
        self._own: Any = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._own = vars(self._place[0]).get(self._place[1])
                setattr(*self._place, self._value)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._own is None:
                delattr(*self._place)
            elif not self._users:
                setattr(*self._place, self._own)
