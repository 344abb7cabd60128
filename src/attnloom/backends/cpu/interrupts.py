"""Ctrl-C during a launch.

Python runs its handler only between bytecodes. So while the main thread is in a long launch, a native handler raises a
flag that the kernel's threads look at. They stop, and the signal is then sent again, to the handler that was there.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from attnloom.backends.cpu import jit
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import Module, declare, function, writing
from attnloom.backends.cpu.target import available
from attnloom.backends.cpu.vector import I64

_displaced: list[Any] = []  # the `struct sigaction` to put back, while ours is in its place


@functools.cache
def _handler() -> tuple[ctypes.c_int64, ctypes.c_void_p, Any]:
    """The flag, the handler, and the C library."""
    with writing(Module(list(available().values())[-1])) as module:
        declare("@flag = global i64 0")
        with function("handle", "i32 %signal"):
            Pointer("@flag", I64).atomic("xchg", 0, 1)
    flag, handler = jit.load(module, ("flag", "handle"))
    return ctypes.c_int64.from_address(flag), ctypes.c_void_p(handler), ctypes.CDLL(None)


def _restore() -> None:
    if _displaced:
        _handler()[2].sigaction(signal.SIGINT, _displaced[-1], None)
        _displaced.clear()


def run_interruptibly(run: Callable[[int], None]) -> None:
    """`run` takes the address of a flag, or 0. If the program's own handler lets it go on, it starts again."""
    is_main = threading.current_thread() is threading.main_thread()
    if os.name != "posix" or not is_main or not callable(signal.getsignal(signal.SIGINT)):
        run(0)
        return
    flag, handler, library = _handler()
    while True:
        flag.value, usual = 0, ctypes.create_string_buffer(512)
        library.sigaction(signal.SIGINT, None, usual)
        try:
            _displaced.append(usual)
            ctypes.pythonapi.PyOS_setsig(signal.SIGINT, handler)
            run(ctypes.addressof(flag))
        finally:
            _restore()
        if not flag.value:
            return
        signal.raise_signal(signal.SIGINT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
