"""Stock score changes. Each is a function `(score, b, h, q_idx, kv_idx) -> score`; a list of them applies in order."""

from __future__ import annotations

from typing import Any

import numpy as np

from attnloom.arrays import AnyArray
from attnloom.expr.nodes import Type
from attnloom.expr.stock import PAINTERS, PAIR_SHAPES, Picture, Stock, array_argument, entry, measures, number_argument
from attnloom.expr.tracing import Function, Role, Traceable, index, trace
from attnloom.expr.variant import Traced

__all__ = ["Score", "alibi", "bias", "relative_bias", "softcap"]


class Score(Traceable):
    """A function `(score, b, h, q_idx, kv_idx) -> score` that can draw itself."""

    __slots__ = ("_function",)

    def __init__(self, function: Function) -> None:
        if not callable(function):
            raise TypeError(
                f"Score takes a function {Role.SCORE.signature}, but was given a {type(function).__name__}. "
                "For an array, use scores.bias(array)."
            )
        self._function: Function = function._function if isinstance(function, Score) else function

    def __call__(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self._function(score, b, h, q_idx, kv_idx)

    def _trace(self, role: Role, like: Any) -> Traced:
        if role is not Role.SCORE:
            raise TypeError(f"{self!r} is a score, but was passed as a mask. Pass it as `score`.")
        return trace(self._function, role, like)

    def draw(
        self, q_len: int, kv_len: int, *, b: int = 0, h: int = 0, q_offset: int = 0, score: float = 0.0
    ) -> Picture:
        """A picture of what `score` becomes at each pair. It prints as text and shows as an image in notebooks."""
        return PAINTERS[Role.SCORE](self, (q_len, kv_len), b, h, q_offset, score)

    def plot(self, q_len: int, kv_len: int, *, ax: Any = None, **options: Any) -> Any:
        """`draw` on matplotlib axes, which are returned."""
        return self.draw(q_len, kv_len, **options).plot(ax)

    def __repr__(self) -> str:
        return getattr(self._function, "__name__", None) or repr(self._function)


def _stock(rule: Function, *parameters: Any) -> Score:
    return Score(Stock(Role.SCORE, rule, *parameters))


def softcap(cap: float | AnyArray) -> Score:
    """`cap * tanh(score / cap)`, which keeps scores within `cap` of zero."""
    return _stock(_softcap, number_argument("cap", cap, Type.FLOAT, above=0))


def _softcap(cap: Any, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return np.tanh(score / cap) * cap


def alibi(slopes: AnyArray) -> Score:
    """`score - slopes[h] * abs(kv_idx - q_idx)`. `slopes` is `[head]` or `[batch, head]`."""
    return _stock(_alibi, array_argument("slopes", slopes, Type.FLOAT, {1: "[head]", 2: "[batch, head]"}))


def _alibi(slopes: Any, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return score - entry("slopes", slopes, [b, h]) * abs(kv_idx - q_idx)


def bias(array: AnyArray) -> Score:
    """Adds a float array, broadcast to `[batch, head, query, key]`. An entry of `-inf` hides its key."""
    return _stock(_bias, array_argument("bias", array, Type.FLOAT, PAIR_SHAPES))


def _bias(array: Any, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return score + entry("bias", array, [b, h, index(q_idx), index(kv_idx)])


def relative_bias(table: AnyArray) -> Score:
    """Adds `table[h, clamp(kv_idx - q_idx, -R, R) + R]`, for a table of shape `[head, 2R + 1]`.

    >>> relative_bias([[-1.0, 0.0, 2.0]]).draw(3, 3)
     0  2  2
    -1  0  2
    -1 -1  0
    """
    table = array_argument("table", table, Type.FLOAT, {2: "[head, 2R + 1]"})
    if table.shape[1] % 2 == 0:
        raise ValueError(f"table must have an odd number of columns, for distances -R to R, but has {table.shape[1]}.")
    return _stock(_relative_bias, table)


@measures
def _relative_bias(table: Any, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    # A read clamps its index at the far end by itself.
    return score + entry("table", table, [h], (kv_idx - q_idx + table.shape[1] // 2).relu())
