"""transformers has a registry for attention and one for masks. For the rest, a few of its functions are wrapped.

Each wrapper leaves the other implementations as they were.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

NAME = "attnloom"


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a module's function or a class's method. `wrapper` takes the original, and then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
