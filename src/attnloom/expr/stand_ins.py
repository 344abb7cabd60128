"""What every stand-in has, for the modules that `values` builds on."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from attnloom.arrays import is_array
from attnloom.expr.nodes import Type
from attnloom.expr.views import View

if TYPE_CHECKING:
    from attnloom.expr.recorder import Recorder


class Shape(tuple[int, ...]):
    """With the one method that `torch.Size` adds."""

    def numel(self) -> int:
        return math.prod(self)


class Origin(NamedTuple):
    """What a view is of: a stand-in or a captured array. `take` gives the same view of another, unless it is whole."""

    base: Any
    take: Callable[[Any], Any] | None
    is_detached: bool


class StandIn:
    __slots__ = ("__weakref__", "origin", "recorder", "views")
    recorder: Recorder
    origin: Origin  # these two are set only by `share`
    views: weakref.WeakValueDictionary[int, StandIn]
    own_dtype: str | None  # the one that it was read from or cast to, if no arithmetic has followed
    shape: tuple[int, ...]

    @property
    def kind(self) -> Type:
        return self.recorder.view(self).first.type

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def hold(self, entries: View | None) -> None:
        """Take other entries. After None, any use raises."""
        raise NotImplementedError


def recorder_of(args: Any) -> Recorder | None:
    for x in args:
        if found := x.recorder if isinstance(x, StandIn) else isinstance(x, tuple | list) and recorder_of(x):
            return found
    return None


def share(view: Any, base: Any, take: Callable[[Any], Any] | None = None, is_detached: bool = False) -> Any:
    """Notes that `view` would hold the memory of `base`, and returns it."""
    if view is base or not (isinstance(base, StandIn) or is_array(base)):
        return view
    view.origin = Origin(base, take, is_detached)
    if isinstance(base, StandIn):
        if not hasattr(base, "views"):
            base.views = weakref.WeakValueDictionary()
        base.views[id(view)] = view
    return view
