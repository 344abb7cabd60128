"""Changing a stand-in in place, which its views and what it is a view of then show, as in torch and NumPy."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from attnloom.arrays import library_of
from attnloom.expr import operations, views
from attnloom.expr.casts import converted
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import Axes, Type
from attnloom.expr.stand_ins import StandIn
from attnloom.expr.views import View

if TYPE_CHECKING:
    from attnloom.expr.recorder import Recorder


def overwritten(recorder: Recorder, old: View, new: View) -> View:
    """What a tensor holds after a change in place. Under `no_grad` its derivatives stay as they were."""
    new = views.broadcast(new, old.shape)
    if recorder.is_tracking is None or recorder.is_tracking() or not new.first.type.is_float:
        return new
    return views.elementwise(operations.with_derivatives_of, new, old)


def _suited(target: StandIn, value: Any) -> View:
    new = target.recorder.view(value)
    is_alike = new.first.type is target.kind or (new.first.type.is_float and target.kind.is_float)
    return new if is_alike else target.recorder.view(converted(target.recorder, value, target))


def assign(target: StandIn, value: Any) -> Any:
    recorder, owner = target.recorder, target
    new = overwritten(recorder, recorder.view(target), _suited(target, value))
    with _as_they_are(recorder):
        while origin := getattr(owner, "origin", None):
            if not isinstance(origin.base, StandIn):
                raise trace_error("changes a captured array in place", "Assign the result: x = x + y.")
            owner, old = origin.base, recorder.view(origin.base)
            if origin.take is None:
                new = views.elementwise(operations.with_derivatives_of, new, old) if origin.is_detached else new
            else:
                new = views.put(old, _places(owner, origin.take), new)
        _spread(owner, new)
    return target


def assign_part(target: StandIn, key: Any, value: Any) -> None:
    """`target[key] = value`."""
    recorder, old, new = target.recorder, target.recorder.view(target), _suited(target, value)
    if isinstance(key, StandIn) and key.kind is Type.BOOL:
        is_chosen = views.reshape(recorder.view(key), key.shape + (1,) * (target.ndim - key.ndim))
        assign(target, recorder.wrap(views.elementwise(operations.select, is_chosen, new, old)))
    else:
        assign(target, recorder.wrap(views.put(old, _places(target, lambda x: x[key]), new)))


def augmented(target: StandIn, result: StandIn) -> Any:
    """What `target += other` gives, where `result` is the sum. Where torch would refuse it, it only binds the name."""
    recorder = target.recorder
    old, new = recorder.view(target).first, recorder.view(result).first
    keeps_type = old.type is new.type or (old.type.is_float and new.type.is_float)
    keeps_shape = target.shape == result.shape and (Axes.SCORE in old.axes or new.axes in old.axes)
    if not (keeps_type and keeps_shape):
        return result
    if recorder.like is None:  # nothing tells whether the function is written for JAX, whose arrays never change
        target.hold(None)
        return result
    return result if library_of(recorder.like).name == "jax" else assign(target, result)


def _places(base: StandIn, take: Callable[[Any], Any]) -> View:
    return base.recorder.view(take(base.recorder.wrap(views.places(base.shape))))


def _spread(owner: StandIn, new: View) -> None:
    owner.hold(new)
    for view in [*getattr(owner, "views", {}).values()]:
        _, take, is_detached = view.origin
        part = new if take is None else owner.recorder.view(take(owner.recorder.wrap(new)))
        _spread(view, views.elementwise(operations.detach, part, dtype=part.dtype) if is_detached else part)


@contextmanager
def _as_they_are(recorder: Recorder) -> Iterator[None]:
    """`no_grad` applies to the change, and not to the entries that it leaves alone."""
    is_tracking, recorder.is_tracking = recorder.is_tracking, None
    try:
        yield
    finally:
        recorder.is_tracking = is_tracking
