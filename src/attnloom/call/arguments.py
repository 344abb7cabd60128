"""A call once its functions have been traced: what it says, and its arrays."""

from __future__ import annotations

from typing import Any, NamedTuple

from attnloom.arrays import AnyArray
from attnloom.call.problem import Layout, PagedSlots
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


class Call(NamedTuple):
    """All of a call but its arrays."""

    variant: Variant
    scalars: tuple[Any, ...]
    options: Options


class Inputs(NamedTuple):
    """The framework's own arrays, as the problem's specs describe them: in the caller's layout, not transposed."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    sinks: AnyArray | None  # [head], contiguous, in the compute dtype
    captures: tuple[AnyArray, ...]
    # Present when the mask's captures and the offsets cannot change: a place to keep a schedule between calls.
    # Its key must hold whatever else shapes the schedule.
    memo: dict[Any, Any] | None = None
