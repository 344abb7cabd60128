"""Hooks for a framework whose functions accept only its own tracers, as those of `jax.numpy` do."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

# Each takes a function, its role and the error that it raised on our stand-ins. It gives the `Traced`, or None.
RETRACERS: list[Callable[..., Any]] = []


class _State(threading.local):
    # Set while the framework traces a function. `defer(operation, *args)` stands for the result of one of our
    # operations, which is called later, with our stand-ins in place of the framework's.
    defer: Callable[..., Any] | None = None


STATE = _State()
