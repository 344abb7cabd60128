"""The LLVM module being written, as text. Python runs once, while it is written: a Python loop unrolls."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from attnloom.backends.cpu.target import Target

# Without the last two, LLVM turns loops into calls to memset, and may split 512-bit vectors in two.
_ATTRIBUTES = 'nounwind "no-builtins" "min-legal-vector-width"="512"'


class Module:
    def __init__(self, target: Target, checks_bounds: bool = False) -> None:
        self.target = target
        self.checks_bounds = checks_bounds
        self.regions: list[str] = []  # the labels that a failed bounds check refers to
        self.declarations: dict[str, None] = {}
        self.definitions: list[str] = []
        self.ids = itertools.count()
        self.entry: list[str] = []
        self.body: list[str] = []

    def __str__(self) -> str:
        return "\n".join([*self.declarations, *self.definitions])


_current: ContextVar[Module] = ContextVar("module")
current = _current.get


@contextmanager
def writing(module: Module) -> Iterator[Module]:
    token = _current.set(module)
    try:
        yield module
    finally:
        _current.reset(token)


@contextmanager
def function(name: str, parameters: str = "ptr %words") -> Iterator[None]:
    """Write a function that returns nothing."""
    module = current()
    outer = module.entry, module.body
    module.entry, module.body = [], []
    yield
    head = f"define void @{name}({parameters}) noinline {_ATTRIBUTES} {{"
    module.definitions.append("\n".join([head, *module.entry, *module.body, "ret void", "}"]))
    module.entry, module.body = outer


@contextmanager
def at_entry() -> Iterator[None]:
    """Write at the top of the function, so that the results can be used anywhere in it."""
    module = current()
    body, module.body = module.body, module.entry
    yield
    module.body = body


def statement(text: str) -> None:
    current().body.append(text)


def instruction(text: str) -> str:
    """Write an instruction, and return the name of its result."""
    module = current()
    name = f"%v{next(module.ids)}"
    module.body.append(f"{name} = {text}")
    return name


def declare(text: str) -> None:
    current().declarations[text] = None
