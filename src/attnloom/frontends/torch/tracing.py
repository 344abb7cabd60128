"""torch's functions inside a mask or score: where each goes, and what torch does without asking our stand-ins."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, _SingleLevelFunction
from torch.overrides import TorchFunctionMode

from attnloom.expr import custom, foreign, randomness
from attnloom.expr.changes import assign
from attnloom.expr.diagnostics import ArgumentsError, trace_error
from attnloom.expr.dispatch import call, has_rule
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.recorder import Recorder
from attnloom.expr.stand_ins import recorder_of
from attnloom.expr.values import Symbolic
from attnloom.expr.views import View
from attnloom.frontends.torch.decomposition import decomposed


def register() -> None:
    foreign.WATCHERS.append(Watcher)
    foreign.DISPATCHERS["torch"] = dispatch
    foreign.METHODS["torch"] = _method


def _method(name: str) -> Callable[..., Any] | None:
    method = getattr(Tensor, name, None)
    return (lambda *args, **kwargs: dispatch(method, args, kwargs)) if callable(method) else None


def dispatch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the stand-ins have a rule for goes straight to it, and the rest through torch's own decompositions."""
    name = function.__name__
    if name == "custom_function_call":  # `Function.apply` under torch.func
        return _apply(*args, **kwargs)
    if _draws(function, kwargs):
        raise trace_error(f"draws random numbers with `{name}`", randomness.ADVICE)
    if name == "__getitem__":  # the usual case
        return call("getitem", *args)
    bare, ordered = name.strip("_").removeprefix("special_"), args
    is_in_place = (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace", False)
    if name.startswith("__") and not has_rule(bare) and has_rule(bare[1:]):
        is_in_place = bare[0] == "i"
        bare, ordered = bare[1:], args if is_in_place else args[::-1]
    elif name == "where" and "Tensor" in function.__qualname__:
        ordered = (args[1], args[0], *args[2:])
    elif bare in ("min", "max") and len(args) == 2 and (type(args[1]) is not int or not args[0].ndim):
        bare += "imum"
    elif name == "equal":
        return call("eq", *args).all() if args[0].shape == args[1].shape else False
    if name == "__setitem__" or kwargs.get("out") is not None:
        raise trace_error("writes a traced value into a tensor", "Use `where`, or build the result with `stack`.")
    if not has_rule(bare) or (is_in_place and bare not in ELEMENTWISE):
        return decomposed(function, args, kwargs)
    try:
        result = call(bare, *ordered, **{key: x for key, x in kwargs.items() if key != "inplace"})
    except ArgumentsError:
        return decomposed(function, args, kwargs)
    if is_in_place and isinstance(args[0], Symbolic):
        return assign(args[0], result)
    if is_in_place:  # `x += y` arrives so, and then binds the name to the result
        result.recorder.spent.append(args[0])
    return result


def _draws(function: Any, kwargs: dict[str, Any]) -> bool:
    is_off = kwargs.get("training") is False or kwargs.get("p") == 0
    return _is_random(getattr(function, "__name__", "")) and not is_off


@functools.lru_cache(maxsize=1024)
def _is_random(name: str) -> bool:
    packet = None if name.startswith("_") else getattr(torch.ops.aten, name.partition(".")[0], None)
    overloads = (getattr(packet, x) for x in packet.overloads()) if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    return any(torch.Tag.nondeterministic_seeded in x.tags for x in overloads) and "attention" not in name


class _State(threading.local):
    depth = 0  # of the watchers that this thread is inside
    applying: tuple[Any, bool] = (None, False)  # an autograd.Function about to run, and whether gradients were on


_STATE = _State()


class Watcher(TorchFunctionMode):
    """The context of a user's function. It sees constructors such as `torch.tensor(q_idx)`, draws and `no_grad`."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __enter__(self) -> Watcher:
        if torch.is_grad_enabled():
            self.recorder.is_tracking = torch.is_grad_enabled
        _APPLY.__enter__()
        _STATE.depth += 1
        return super().__enter__()  # type: ignore[no-any-return,no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _STATE.depth -= 1
        _APPLY.__exit__()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if recorder_of(args) or recorder_of(kwargs.values()):
            return dispatch(function, args, kwargs)
        if self.recorder.spent:
            self.recorder.check_unspent((*args, *kwargs.values()))
        result = function(*args, **kwargs)
        # A whole table of draws, to be indexed, means what it says.
        if isinstance(result, Tensor) and _draws(function, kwargs) and result.numel() == 1:
            raise trace_error(f"draws a random number with `{function.__name__}`", randomness.ADVICE)
        return result


class _Context:
    """What an `autograd.Function` calls `ctx`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self.non_differentiable: tuple[Any, ...] = ()

    def save_for_backward(self, *values: Any) -> None:
        self.saved_tensors = values

    def mark_non_differentiable(self, *values: Any) -> None:
        self.non_differentiable += values

    def save_for_forward(self, *values: Any) -> None:
        """Forward mode uses the slopes that `backward` gives."""

    def set_materialize_grads(self, value: bool) -> None:
        """Every output gets a gradient, if only of zeros."""

    def mark_dirty(self, *values: Any) -> None:
        raise trace_error("changes an input of an autograd.Function in place", "Return a new value.")


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    """`Function.apply`, which would run the forward on our stand-ins and forget the backward."""
    recorder = recorder_of(args)
    if recorder is None:
        return super(_SingleLevelFunction, kind).apply(*args, **kwargs)
    inputs = {place: recorder.view(x) for place, x in enumerate(args) if isinstance(x, Symbolic | Tensor)}
    inputs = {place: x for place, x in inputs.items() if x.first.type.is_float}
    context = _Context(tuple(place in inputs for place in range(len(args))))
    # Both passes are traced with their derivatives, which the rule then replaces.
    with torch.enable_grad():
        if kind.setup_context is _NO_SETUP:
            result = kind.forward(context, *args, **kwargs)
        else:
            result = kind.forward(*args, **kwargs)
            kind.setup_context(context, args, result)
    results = list(result) if isinstance(result, tuple | list) else [result]
    places = [place for place, x in enumerate(results) if isinstance(x, Symbolic | Tensor)]
    outputs = [recorder.view(results[place]) for place in places]
    backward = kind.vjp if kind.backward is Function.backward else kind.backward

    def pull_back(gradients: list[View]) -> list[View | None]:
        given = dict(zip(places, gradients, strict=True))
        with Watcher(recorder):
            found = backward(context, *(recorder.wrap(given[x]) if x in given else None for x in range(len(results))))
        found = found if isinstance(found, tuple | list) else (found,)
        return [None if found[place] is None else recorder.view(found[place]) for place in inputs]

    is_constant = [any(results[place] is x for x in context.non_differentiable) for place in places]
    try:
        if not all(is_constant):
            outputs = custom.with_backward(outputs, list(inputs.values()), pull_back, recorder.scalars)
    except Exception as error:
        if torch.is_grad_enabled():
            warnings.warn(custom.fallback_warning(kind.__name__, error), stacklevel=3)
    for place, output, is_detached in zip(places, outputs, is_constant, strict=True):
        results[place] = recorder.wrap(output).detach() if is_detached else recorder.wrap(output)
    return tuple(results) if isinstance(result, tuple | list) else results[0]


def _attribute(kind: Any, name: str) -> Any:
    """Where `apply` is built in, a name such as `ste = Ste.apply` leads past any patch. So what it calls is replaced.

    It asks for `_backward_cls`, then turns gradients off, and calls `forward` and any `setup_context`.
    """
    own = type.__getattribute__(kind, name)
    if not _STATE.depth:
        return own
    if name == "_backward_cls":
        _STATE.applying = kind, torch.is_grad_enabled()
    elif name == "forward" and _STATE.applying[0] is kind:
        is_tracking, _STATE.applying = _STATE.applying[1], (None, False)
        return functools.update_wrapper(functools.partial(_forward, kind, own, is_tracking), own)
    elif name == "setup_context" and own is not _NO_SETUP:
        return lambda ctx, args, result: (type(ctx) is _Context or not recorder_of(args)) and own(ctx, args, result)
    return own


def _forward(kind: Any, own: Any, is_tracking: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not recorder_of(args):
        return own(*args, **kwargs)
    with torch.set_grad_enabled(is_tracking):
        return _apply(kind, *args[kind.setup_context is _NO_SETUP :], **kwargs)


_NO_SETUP = Function.setup_context
if inspect.isbuiltin(Function.apply):
    _APPLY = foreign.Patch(type(Function), "__getattribute__", _attribute)
else:
    _APPLY = foreign.Patch(_SingleLevelFunction, "apply", classmethod(_apply))
