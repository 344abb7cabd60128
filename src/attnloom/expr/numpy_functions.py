"""NumPy's functions of whole arrays, which are also the methods of its arrays and of JAX's."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from attnloom.expr import operations as ops
from attnloom.expr import views
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.nodes import Node, Op, Type, const
from attnloom.expr.views import View, elementwise


class Source(Protocol):
    """The part of a `Recorder` that these need."""

    def view(self, x: Any) -> View: ...

    def inside(self, index: Node, length: int) -> Node: ...


def count_of(x: View, axes: Any) -> int:
    return math.prod(x.shape[axis] for axis in x.axes(axes))


def mean(source: Source, x: View, axes: Any, keepdims: bool, less: float = 0) -> View:
    total = views.reduce(Op.ADD, x, axes, keepdims)
    return elementwise(ops.divide, total, source.view(float(max(count_of(x, axes) - less, 0))))


def variance(source: Source, x: View, axes: Any, keepdims: bool, correction: float) -> View:
    deviations = elementwise(ops.minus, x, mean(source, x, axes, True))
    return mean(source, elementwise(ELEMENTWISE["square"], deviations), axes, keepdims, correction)


def root(total: View, order: float = 2) -> View:
    """Of a sum of powers. At 0 its gradient is 0, as that of torch's norms is."""

    def of(x: Node) -> Node:
        size = ELEMENTWISE["sqrt"](x) if order == 2 else ELEMENTWISE["pow"](x, const(1 / order))
        return ops.select(ops.equals(x, const(0)), const(0 if order > 0 else math.inf), size)

    return elementwise(of, total)


def norm(x: View, order: float, axes: Any, keepdims: bool) -> View:
    sizes = elementwise(lambda node: abs(ops.floats(ops.settled(node))[0]), x)
    if math.isinf(order):
        return views.reduce(Op.MAX if order > 0 else Op.MIN, sizes, axes, keepdims)
    powers: dict[float, Callable[[Node], Node]] = {0: lambda node: ops.convert(ops.truth(node), node.type)}
    powers |= {1: lambda node: node, 2: ELEMENTWISE["square"]}
    power = powers.get(order, lambda node: ELEMENTWISE["pow"](node, const(float(order))))
    total = views.reduce(Op.ADD, elementwise(power, sizes), axes, keepdims)
    return total if order in (0, 1) else root(total, order)


def running_logsumexp(x: View, axis: int) -> View:
    """Each sum is shifted by its own largest term."""
    axis, tops = x.axis(axis), elementwise(ops.detach, views.cumulative(Op.MAX, x, axis))

    def at(index: views.Index) -> Node:
        top = ops.select(abs(tops.at(index)) < math.inf, tops.at(index), const(0))

        def term(i: Node) -> Node:
            gap = ops.minus(x.at(views.replaced(index, axis, i)), top)
            return ELEMENTWISE["exp"](ops.select(i <= index[axis], gap, const(-math.inf)))

        return ops.plus(top, ELEMENTWISE["log"](views.fold(Op.ADD, int(x.shape[axis]), term)))

    return View.of(x.shape, at) if x.ndim else x


def take(source: Source, x: View, indices: View, axis: int) -> View:
    axis = x.axis(axis)
    return views.gather(x, [axis], [safe_indices(source, indices, x.shape[axis])], axis)


def safe_indices(source: Source, indices: View, length: int) -> View:
    return elementwise(lambda index: source.inside(index, length), indices)


def matmul(a: View, b: View) -> View:
    outer = range(max(a.ndim, b.ndim) - 2)
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    of_a, of_b = (list(outer[len(outer) - max(x.ndim - 2, 0) :]) for x in (a, b))
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise trace_error(f"multiplies arrays of shapes {a.shape} and {b.shape}", "Their inner sizes must be equal.")
    return views.contract([(a, [*of_a, *rows, "inner"]), (b, [*of_b, "inner", *columns])], [*outer, *rows, *columns])


def einsum(subscripts: str, operands: Sequence[View]) -> View:
    given, arrow, wanted = subscripts.replace(" ", "").replace("...", ".").partition("->")
    terms = given.split(",")
    hidden = [x.ndim - len(term) + 1 if "." in term else 0 for x, term in zip(operands, terms, strict=False)]
    if not arrow:
        wanted = "." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))

    def labels(term: str, count: int) -> list[Any]:
        return [label for letter in term for label in (range(-count, 0) if letter == "." else [letter])]

    named = list(zip(operands, map(labels, terms, hidden), strict=False))
    if len(terms) != len(operands) or any(x.ndim != len(own) for x, own in named) or set(wanted) - {*given, "."}:
        shapes = " and ".join(str(x.shape) for x in operands)
        raise trace_error(f"calls einsum with {subscripts!r} on shapes {shapes}", "Give each axis one letter.")
    return views.contract(named, labels(wanted, max(hidden)))


def _reduction(reduce: Callable[..., View], default: Any = None) -> Callable[..., View]:
    """torch's names serve too, since a function may call them on a NumPy table."""

    def call(
        source: Source, a: Any, axis: Any = default, *, keepdims: bool = False, dim: Any = None, keepdim: bool = False
    ) -> View:
        return reduce(source, source.view(a), axis if dim is None else dim, keepdims or keepdim)

    return call


def _combining(combine: Op, each: Callable[[Node], Node] | None = None) -> Callable[..., View]:
    return lambda source, x, *how: views.reduce(combine, elementwise(each, x) if each else x, *how)


def _var(source: Source, a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> View:
    return variance(source, source.view(a), axis, keepdims, ddof)


def _norm(source: Source, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> View:
    view = source.view(x)
    if ord not in (None, "fro") and len(view.axes(axis)) > 1:
        raise trace_error("takes the norm of a matrix", "Name one axis, or flatten it.")
    return norm(view, 2 if ord in (None, "fro") else ord, axis, keepdims)


def _flat(source: Source, a: Any, axis: int | None = None) -> tuple[View, int]:
    """With no axis, NumPy flattens."""
    return (views.reshape(source.view(a), [-1]), 0) if axis is None else (source.view(a), axis)


def _cumulative(combine: Op) -> Callable[..., View]:
    return lambda source, a, axis=None: views.cumulative(combine, *_flat(source, a, axis))


def _dot(source: Source, a: Any, b: Any, b_axis: int = -2) -> View:
    x, y = source.view(a), source.view(b)
    if not (x.ndim and y.ndim):
        return elementwise(ops.times, x, y)
    of_x, of_y = [*range(x.ndim - 1)], [*range(x.ndim, x.ndim + y.ndim - 1)]
    at = max(y.ndim + b_axis, 0)
    return views.contract([(x, [*of_x, "inner"]), (y, [*of_y[:at], "inner", *of_y[at:]])], of_x + of_y)


def _listed(values: tuple[Any, ...]) -> Any:
    """A method takes its sizes or axes one by one, or as one sequence."""
    return values[0] if len(values) == 1 and isinstance(values[0], tuple | list) else values


def _squeeze(source: Source, a: Any, axis: Any = None) -> View:
    x = source.view(a)
    return views.reshape(x, [n for place, n in enumerate(x.shape) if n != 1 or place not in x.axes(axis)])


def _expand_dims(source: Source, a: Any, axis: Any) -> View:
    x, new = source.view(a), [axis] if isinstance(axis, int) else axis
    places, sizes = {x.axis(place, len(new)) for place in new}, iter(x.shape)
    return views.reshape(x, [1 if place in places else next(sizes) for place in range(x.ndim + len(new))])


def _transpose(source: Source, a: Any, *order: Any, axes: Any = None) -> View:
    x = source.view(a)
    return views.transpose(x, axes or _listed(tuple(filter(lambda x: x is not None, order))) or range(x.ndim)[::-1])


def swapaxes(x: View, first: int, second: int) -> View:
    swap = {x.axis(first): x.axis(second), x.axis(second): x.axis(first)}
    return views.transpose(x, [swap.get(axis, axis) for axis in range(x.ndim)])


def _take(source: Source, a: Any, indices: Any, axis: int | None = None) -> View:
    x, axis = _flat(source, a, axis)
    return take(source, x, source.view(indices), axis)


def _take_along_axis(source: Source, arr: Any, indices: Any, axis: int = -1) -> View:
    x = source.view(arr)
    return views.take_along(x, safe_indices(source, source.view(indices), x.shape[axis]), x.axis(axis))


def _argsort(source: Source, a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> View:
    return views.argsort(*_flat(source, a, axis))


def _sort(source: Source, a: Any, axis: int | None = -1, kind: Any = None, stable: Any = None) -> View:
    x, axis = _flat(source, a, axis)
    return views.take_along(x, views.argsort(x, axis), x.axis(axis))


def _digitize(source: Source, x: Any, bins: Any, right: bool = False) -> View:
    """The bins may rise or fall."""
    edges, values = source.view(bins), source.view(x)
    rising, falling = (views.searchsorted(own, values, not right) for own in (edges, views.flip(edges, 0)))
    falls = ops.less(views.flip(edges, 0).first, edges.first)
    return elementwise(lambda up, down: ops.select(falls, int(edges.shape[0]) - down, up), rising, falling)


def _isin(source: Source, element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> View:
    found = views.isin(source.view(element), source.view(test_elements))
    return elementwise(ops.invert, found) if invert else found


def _select(source: Source, condlist: Any, choicelist: Any, default: Any = 0) -> View:
    found = source.view(default)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        found = elementwise(ops.select, source.view(condition), source.view(choice), found)
    return found


def _interp(source: Source, x: Any, xp: Any, fp: Any) -> View:
    value, knots, heights = map(source.view, (x, xp, fp))

    def between(point: Node, right: Node) -> Node:
        ends = [(views.clipped(i, int(knots.shape[0])),) for i in (right - 1, right)]
        (x0, x1), (y0, y1) = map(knots.at, ends), map(heights.at, ends)
        slope = ops.divide(ops.minus(y1, y0), ops.minus(x1, x0))
        return ops.select(ops.equals(x0, x1), y0, ops.plus(y0, ops.times(slope, ops.minus(point, x0))))

    return elementwise(between, value, views.searchsorted(knots, value, is_right=True))


def _diff(source: Source, a: Any, *, axis: int = -1) -> View:
    x = source.view(a)
    later, earlier = (views.sliced(x, x.axis(axis), part) for part in (slice(1, None), slice(None, -1)))
    return elementwise(ops.differ if x.first.type is Type.BOOL else ops.minus, later, earlier)


_REDUCTIONS = {
    "sum add.reduce": _combining(Op.ADD),
    "prod multiply.reduce": _combining(Op.MUL),
    "min amin minimum.reduce": _combining(Op.MIN),
    "max amax maximum.reduce": _combining(Op.MAX),
    "all logical_and.reduce": _combining(Op.MIN, ops.truth),
    "any logical_or.reduce": _combining(Op.MAX, ops.truth),
    "count_nonzero": _combining(Op.ADD, ops.truth),
    "mean": mean,
    "argmin": lambda source, x, *how: views.position_of(Op.MIN, x, *how),
    "argmax": lambda source, x, *how: views.position_of(Op.MAX, x, *how),
}
SHAPED: dict[str, Callable[..., View]] = {
    **{
        name: _reduction(reduce, 0 if name.endswith(".reduce") else None)
        for names, reduce in _REDUCTIONS.items()
        for name in names.split()
    },
    "var": _var,
    "std": lambda *args, **options: elementwise(ELEMENTWISE["sqrt"], _var(*args, **options)),
    "norm": _norm,
    "vector_norm": lambda source, x, *, axis=None, keepdims=False, ord=2: norm(source.view(x), ord, axis, keepdims),
    "cumsum": _cumulative(Op.ADD),
    "cumprod": _cumulative(Op.MUL),
    "dot": _dot,
    "inner": functools.partial(_dot, b_axis=-1),
    "vdot": lambda source, a, b: _dot(source, _flat(source, a)[0], _flat(source, b)[0]),
    "vecdot": lambda source, a, b: einsum("...i,...i", [source.view(a), source.view(b)]),
    "outer": lambda source, a, b: einsum("i,j", [_flat(source, a)[0], _flat(source, b)[0]]),
    "matmul": lambda source, a, b: matmul(source.view(a), source.view(b)),
    "einsum": lambda source, subscripts, *operands, optimize=False: einsum(subscripts, [*map(source.view, operands)]),
    "reshape": lambda source, a, *shape: views.reshape(source.view(a), _listed(shape)),
    **dict.fromkeys(("ravel", "flatten"), lambda source, a: _flat(source, a)[0]),
    "squeeze": _squeeze,
    "expand_dims": _expand_dims,
    "transpose": _transpose,
    "swapaxes": lambda source, a, axis1, axis2: swapaxes(source.view(a), axis1, axis2),
    "flip": lambda source, m, axis=None: views.flip(source.view(m), axis),
    "broadcast_to": lambda source, array, shape: views.broadcast(source.view(array), _listed((shape,))),
    "stack": lambda source, arrays, axis=0: views.stack([*map(source.view, arrays)], axis),
    "concatenate": lambda source, arrays, axis=0: views.concatenate([*map(source.view, arrays)], axis),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "argsort": _argsort,
    "sort": _sort,
    "searchsorted": lambda source, a, v, side="left": views.searchsorted(
        source.view(a), source.view(v), {"left": False, "right": True}[side]
    ),
    "digitize": _digitize,
    "isin": _isin,
    "select": _select,
    "interp": _interp,
    "diff": _diff,
}
VIEWING = frozenset({"reshape", "ravel", "squeeze", "expand_dims", "transpose", "swapaxes", "flip", "broadcast_to"})
