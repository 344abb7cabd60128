"""The arrays inside a traced `jax.numpy` function. An entry becomes an expression only when something reads it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnloom.expr import operations
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import Node, Op, const, equal, where
from attnloom.expr.values import MAX_SHORT_AXES

Index = tuple[Node, ...]
ZERO = const(0)


class View(NamedTuple):
    shape: tuple[int, ...]
    at: Callable[[Index], Node]  # for an index that is within the shape

    @staticmethod
    def of(shape: Sequence[int], at: Callable[[Index], Node]) -> View:
        """A single value is worked out at once, so that an error in it blames the right line."""
        view = View(tuple(shape), functools.cache(at))
        if not shape:
            view.at(())
        return view

    @staticmethod
    def single(node: Node) -> View:
        return View((), lambda index: node)

    def nodes(self) -> np.ndarray:
        return np.array([self.at(index) for index in every_index(self.shape)], object).reshape(self.shape)


def every_index(shape: Sequence[int]) -> list[Index]:
    if not 0 < math.prod(shape) <= MAX_SHORT_AXES:
        raise trace_error(
            f"uses an array of shape {tuple(shape)} as a whole",
            f"Index it down to one value, as in array[b, q_idx]. Axes left whole may hold 1 to {MAX_SHORT_AXES}.",
        )
    return list(itertools.product(*([const(i) for i in range(size)] for size in shape)))


def shifted(index: Node, start: int, step: int = 1) -> Node:
    return const(index.attr * step + start) if index.op is Op.CONST else index * step + start


def elementwise(operation: Callable[..., Node], views: Sequence[View]) -> View:
    def at(index: Index) -> Node:
        own = (tuple(ZERO if n == 1 else i for i, n in zip(index, x.shape, strict=False)) for x in views)
        return operation(*(x.at(i) for x, i in zip(views, own, strict=True)))

    return View.of(np.broadcast_shapes(*(x.shape for x in views)), at)


def _merged(rank: int, axes: Sequence[int], along: Sequence[Node], rest: Sequence[Node]) -> Index:
    """An index with the entries `along` at `axes`, and `rest` in order elsewhere."""
    chosen, others = dict(zip(axes, along, strict=True)), iter(rest)
    return tuple(chosen[axis] if axis in chosen else next(others) for axis in range(rank))


# Each of the following gives the entry at `index` of a primitive's result, which has `shape`.


def _broadcast(index: Index, shape: Any, x: View, *, broadcast_dimensions: Any, **_: Any) -> Node:
    return x.at(tuple(ZERO if n == 1 else index[axis] for axis, n in zip(broadcast_dimensions, x.shape, strict=True)))


def _squeeze(index: Index, shape: Any, x: View, *, dimensions: Any, **_: Any) -> Node:
    return x.at(_merged(len(x.shape), dimensions, [ZERO] * len(dimensions), index))


def _reshape(index: Index, shape: Any, x: View, *, dimensions: Any, **_: Any) -> Node:
    if dimensions is not None:
        raise trace_error("reshapes in another order than row-major", "Transpose first.")
    if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:
        kept = (i for i, n in zip(index, shape, strict=True) if n != 1)
        return x.at(tuple(ZERO if n == 1 else next(kept) for n in x.shape))
    if all(i.op is Op.CONST for i in index):
        place = np.ravel_multi_index([i.attr for i in index], shape)
        return x.at(tuple(const(int(i)) for i in np.unravel_index(place, x.shape)))
    flat = functools.reduce(Node.__add__, (i * math.prod(shape[axis + 1 :]) for axis, i in enumerate(index)))
    return x.at(tuple(flat // math.prod(x.shape[axis + 1 :]) % n for axis, n in enumerate(x.shape)))


def _transpose(index: Index, shape: Any, x: View, *, permutation: Any, **_: Any) -> Node:
    return x.at(_merged(len(shape), permutation, index, ()))


def _slice(index: Index, shape: Any, x: View, *, start_indices: Any, strides: Any, **_: Any) -> Node:
    return x.at(tuple(map(shifted, index, start_indices, strides or itertools.repeat(1))))


def _reverse(index: Index, shape: Any, x: View, *, dimensions: Any, **_: Any) -> Node:
    return x.at(tuple(shifted(i, shape[axis] - 1, -1) if axis in dimensions else i for axis, i in enumerate(index)))


def _pick(position: Node, sizes: Sequence[int], read: Callable[[int, Node], Node]) -> Node:
    """`read(part, position within it)`, among parts of these sizes that lie end to end."""
    found, stop = None, sum(sizes)
    for part, size in reversed(list(enumerate(sizes))):
        start = stop - size
        if size and position.low < stop and position.high >= start:
            within = shifted(position, -start)
            value = read(part, within if within.op is Op.CONST else operations.clamp(within, ZERO, const(size - 1)))
            found = value if found is None else where(position < stop, value, found)
        stop = start
    assert found is not None
    return found


def _concatenate(index: Index, shape: Any, *parts: View, dimension: int, **_: Any) -> Node:
    before, after = index[:dimension], index[dimension + 1 :]
    sizes = [x.shape[dimension] for x in parts]
    return _pick(index[dimension], sizes, lambda part, within: parts[part].at((*before, within, *after)))


def _stack(index: Index, shape: Any, *parts: View, axis: int, **_: Any) -> Node:
    return _pick(index[axis], [1] * len(parts), lambda part, _: parts[part].at((*index[:axis], *index[axis + 1 :])))


def _reduction(name: str) -> Callable[..., Node]:
    def reduce(index: Index, shape: Any, x: View, *, axes: Any, **_: Any) -> Node:
        along = every_index([x.shape[axis] for axis in axes])
        return operations.reduce(name, [x.at(_merged(len(x.shape), axes, i, index)) for i in along])

    return reduce


def _dot(index: Index, shape: Any, a: View, b: View, *, dimension_numbers: Any, **_: Any) -> Node:
    (a_summed, b_summed), (a_shared, b_shared) = dimension_numbers
    shared, split = index[: len(a_shared)], len(a.shape) - len(a_summed)

    def term(along: Index) -> Node:
        left = _merged(len(a.shape), (*a_shared, *a_summed), (*shared, *along), index[len(shared) : split])
        right = _merged(len(b.shape), (*b_shared, *b_summed), (*shared, *along), index[split:])
        return operations.times(a.at(left), b.at(right))

    return operations.reduce("sum", map(term, every_index([a.shape[axis] for axis in a_summed])))


def choose(which: Node, *cases: Node) -> Node:
    """`select_n`: the case with that number, where False is 0."""
    if len(cases) == 2 and which.low == 0 and which.high == 1:
        return operations.select(which, cases[1], cases[0])
    found = cases[0]
    for number, case in enumerate(cases[1:], 1):
        found = operations.select(equal(which, number), case, found)
    return found


REARRANGEMENTS: dict[str, Callable[..., Node]] = {
    "broadcast_in_dim": _broadcast,
    "squeeze": _squeeze,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "rev": _reverse,
    "concatenate": _concatenate,
    "stack": _stack,
    "dot_general": _dot,
    "reduce_sum": _reduction("sum"),
    "reduce_or": _reduction("any"),
    "reduce_and": _reduction("all"),
    "reduce_min": _reduction("amin"),
    "reduce_max": _reduction("amax"),
}
