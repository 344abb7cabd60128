"""Torch function modes that also hold for what a checkpoint recomputes.

torch drops every function mode for the length of `backward`, which may also be called outside the mode's context. So
each checkpoint is told of the mode that was active when it began. torch has no public hook for that: importing this
module wraps its two kinds of checkpoint, which behave as before while no such mode is active.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import overrides
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint


class Recomputed(overrides.TorchFunctionMode):
    """Of the modes of this kind, only the innermost counts."""

    def __init__(self) -> None:
        super().__init__()
        self._around = [] if torch.compiler.is_compiling() else _running_functions()

    def follow_functions(self) -> bool:
        """Hold for the backward pass of each `autograd.Function` that has begun inside this mode and is still running.

        Those are other libraries' checkpoints. Returns whether all of them could be found.
        """
        begun = [ctx for ctx in _running_functions() if ctx not in self._around]
        for ctx in begun:
            if ctx is not None and not hasattr(ctx, "attnloom_mode"):
                ctx.attnloom_mode = self
                # The engine restores the thread's modes after each node, so this one need not be left.
                ctx.register_prehook(lambda gradients: overrides._push_mode(self))
        return None not in begun


def _running_functions() -> list[Any]:
    """The ctx of each `autograd.Function` whose forward is running, outermost first; None if it was not given one."""
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():  # such a forward turns the first off
        return []
    with_ctx, without = set(), set()
    for kind in _subclasses(torch.autograd.Function):
        if kind.setup_context is torch.autograd.Function.setup_context:
            with_ctx.add(getattr(kind.forward, "__code__", None))
        else:  # a decorator's code may also be running for something else
            without.add(getattr(inspect.unwrap(kind.forward), "__code__", None))
    found: list[Any] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code in without:
            found.append(None)
        elif frame.f_code in with_ctx:
            arguments = (x if isinstance(x, tuple) else (x,) for x in frame.f_locals.values())
            found += [x[0] for x in arguments if x and isinstance(x[0], BackwardCFunction)][:1]
        frame = frame.f_back
    return found[::-1]


def _subclasses(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


@contextlib.contextmanager
def only(mode: Recomputed | None) -> Iterator[None]:
    """With this in place of all the active modes of its kind."""
    before = overrides._get_current_function_mode_stack()
    _set_modes([x for x in before if not isinstance(x, Recomputed)] + ([] if mode is None else [mode]))
    try:
        yield
    finally:
        _set_modes(before)


def _set_modes(modes: list[Any]) -> None:
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


def _as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    active = [x for x in overrides._get_current_function_mode_stack() if isinstance(x, Recomputed)]
    if not active:
        return function

    def recompute(*args: Any, **kwargs: Any) -> Any:
        with only(active[-1]):
            return function(*args, **kwargs)

    return recompute


def _wrap_checkpoints() -> None:
    begin: Any = checkpoint._CheckpointFrame.__init__
    forward: Any = checkpoint.CheckpointFunction.forward

    @functools.wraps(begin)
    def begin_frame(frame: Any, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
        begin(frame, _as_now(recompute_fn), *args, **kwargs)

    @functools.wraps(forward)
    def run_reentrant(ctx: Any, run_function: Any, *args: Any) -> Any:
        return forward(ctx, _as_now(run_function), *args)

    checkpoint._CheckpointFrame.__init__ = begin_frame  # type: ignore[method-assign,assignment]
    checkpoint.CheckpointFunction.forward = staticmethod(run_reentrant)  # type: ignore[method-assign]


_wrap_checkpoints()
