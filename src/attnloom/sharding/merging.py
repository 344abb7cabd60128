"""Joins the results of the same queries over disjoint sets of keys."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from attnloom.arrays import AnyArray, Library, dtype_name
from attnloom.backends.protocol import Result


class Across(NamedTuple):
    """Reductions over the ranks that hold the other keys. Only the sum needs a gradient."""

    maximum: Callable[[AnyArray], AnyArray] = lambda array: array
    total: Callable[[AnyArray], AnyArray] = lambda array: array


Totals = Sequence[tuple[AnyArray, AnyArray | None]]  # each part's lse, and its error if that is known


def merged_totals(library: Library, parts: Totals) -> tuple[list[AnyArray], AnyArray, AnyArray]:
    """The weight of each part's output, and the whole's lse and its error."""
    weights, total, lse, lse_error = _weighed(library, parts, Across())
    return [weight / total for weight in weights], lse, lse_error


def merged_across(library: Library, own: Result, across: Across) -> Result:
    """Differentiable. The division comes last, so that what each rank feeds into a sum is its own alone."""
    (weight,), total, lse, lse_error = _weighed(library, [own[1:]], across)
    out = across.total(own.out * weight[..., None]) / total[..., None]
    return Result(library.cast(out, dtype_name(own.out.dtype)), lse, lse_error)


def _weighed(library: Library, parts: Totals, across: Across) -> tuple[list[AnyArray], AnyArray, AnyArray, AnyArray]:
    xp = library.xp

    def greatest(arrays: Sequence[AnyArray]) -> AnyArray:
        return across.maximum(library.detach(functools.reduce(xp.maximum, arrays)))

    top = greatest([lse for lse, _ in parts])
    is_empty = top == -math.inf
    top = xp.where(is_empty, 0.0, top)
    logs = [lse - top + (0.0 if error is None else xp.where(lse == -math.inf, 0.0, error)) for lse, error in parts]
    shift = xp.where(is_empty, 0.0, greatest(logs))  # the error of a huge lse is huge too
    weights = [xp.exp(log - shift) for log in logs]
    total = xp.where(is_empty, 1.0, across.total(functools.reduce(operator.add, weights)))
    lse = top + (rest := shift + xp.log(total))
    return weights, total, xp.where(is_empty, -math.inf, lse), library.detach(top - lse + rest)
