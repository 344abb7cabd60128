"""A call once its functions have been traced: what it says, and its arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

from attnloom.arrays import AnyArray
from attnloom.call.problem import Device, Layout, PagedSlots
from attnloom.expr.variant import Variant

BACKEND_NAMES = ("cpu", "hopper", "triton", "tpu", "portable")  # fastest first


class Options(NamedTuple):
    layout: Layout
    scale: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    backend: str | None = None
    has_q_offset: bool = True
    paging: PagedSlots | None = None
    invariant: bool = False
    for_backward: bool = False  # set by a front end's differentiable wrapper


class Call(NamedTuple):
    """All of a call but its arrays."""

    variant: Variant
    scalars: tuple[Any, ...]
    options: Options

    def with_options(self, **changes: Any) -> Call:
        return Call(self.variant, self.scalars, self.options._replace(**changes))


class Setting(NamedTuple):
    """Where a call runs, and the framework's global state as far as it shapes one."""

    device: Device
    deterministic: bool = False
    allow_tf32: bool = False
    obstacle: str | None = None  # why the framework cannot call native code


class Inputs(NamedTuple):
    """The framework's own arrays, as the problem's specs describe them: in the caller's layout, not transposed."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    sinks: AnyArray | None  # [head], contiguous, in the compute dtype
    captures: tuple[AnyArray, ...]
    # Present when neither the mask's captures nor the offsets' can change: where schedules are kept between calls.
    memo: dict[Any, Any] | None = None
