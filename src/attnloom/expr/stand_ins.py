"""What every stand-in has, for the modules that `values` builds on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from attnloom.expr.nodes import Type

if TYPE_CHECKING:
    from attnloom.expr.values import Recorder


class StandIn:
    __slots__ = ("is_shared", "recorder")
    recorder: Recorder
    is_shared: bool  # set if another stand-in holds the same memory, in torch's eyes
    own_dtype: str | None  # the one that it was read from or cast to, if no arithmetic has followed
    shape: tuple[int, ...]

    @property
    def kind(self) -> Type:
        return self.recorder.view(self).first.type

    @property
    def ndim(self) -> int:
        return len(self.shape)


def recorder_of(args: Any) -> Recorder | None:
    for x in args:
        if found := x.recorder if isinstance(x, StandIn) else isinstance(x, tuple | list) and recorder_of(x):
            return found
    return None


def share(result: Any, *sources: Any) -> Any:
    """Marks stand-ins whose tensors would be views of each other, so that none may be changed in place."""
    for x in (*(result if isinstance(result, tuple | list) else [result]), *sources):
        if isinstance(x, StandIn):
            x.is_shared = True
    return result
