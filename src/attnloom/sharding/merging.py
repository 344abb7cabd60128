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


_ALONE = Across()


def merged_totals(
    library: Library, parts: Sequence[tuple[AnyArray, AnyArray | None]], across: Across = _ALONE
) -> tuple[list[AnyArray], AnyArray, AnyArray]:
    """From each part's lse and its error, the weight of each part's output, and the lse and its error of the whole."""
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
    return [weight / total for weight in weights], xp.where(is_empty, -math.inf, lse), library.detach(top - lse + rest)


def merged(library: Library, parts: Sequence[Result], across: Across = _ALONE) -> Result:
    """Differentiable. The output has the dtype of lse."""
    weights, lse, error = merged_totals(library, [part[1:] for part in parts], across)
    outs = (library.cast(x.out, dtype_name(lse.dtype)) * w[..., None] for x, w in zip(parts, weights, strict=True))
    return Result(across.total(functools.reduce(operator.add, outs)), lse, error)
