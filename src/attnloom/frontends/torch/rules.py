"""What each of ATen's operations on whole tensors makes of its operands."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from attnloom.expr import numpy_functions as shaped
from attnloom.expr import operations as ops
from attnloom.expr import views
from attnloom.expr.diagnostics import needs_number_error, trace_error
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.nodes import Op, Type, const
from attnloom.expr.recorder import Recorder
from attnloom.expr.views import View, elementwise


def _axes(dim: Any) -> Any:
    return None if dim in ([], ()) else dim


def _reduction(combine: Op, each: Any = None) -> Callable[..., View]:
    def reduce(recorder: Recorder, x: View, dim: Any = None, keepdim: bool = False) -> View:
        return views.reduce(combine, elementwise(each, x) if each else x, _axes(dim), keepdim)

    return reduce


def _extreme(combine: Op) -> Callable[..., Any]:
    """`min` and `max`. Along an axis, the gradient goes to the one entry that the index names."""

    def extreme(recorder: Recorder, x: View, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is None:
            return views.reduce(combine, x)
        if not x.ndim:
            return x, View.single(views.ZERO)
        return _chosen(x, views.position_of(combine, x, dim, keepdims=True), x.axis(dim), keepdim)

    return extreme


def _variance(recorder: Recorder, x: View, dim: Any = None, correction: Any = None, keepdim: bool = False) -> View:
    return shaped.variance(recorder, x, _axes(dim), keepdim, 1 if correction is None else correction)


def _sorted(recorder: Recorder, x: View, *options: Any) -> tuple[View, View]:
    *_, dim, descending = options
    index = views.argsort(x, dim, descending)
    return views.take_along(x, index, x.axis(dim)) if x.ndim else x, index


def _top(recorder: Recorder, x: View, k: int, dim: int, largest: bool, _: bool) -> tuple[View, ...]:
    return tuple(views.sliced(part, x.axis(dim), slice(k)) for part in _sorted(recorder, x, dim, largest))


def _running(combine: Op) -> Callable[..., tuple[View, View]]:
    """`cummin` and `cummax`, which name the last entry of a tie."""

    def run(recorder: Recorder, x: View, dim: int) -> tuple[View, View]:
        if not x.ndim:
            return x, View.single(views.ZERO)
        is_record = elementwise(ops.equals, x, views.cumulative(combine, x, dim))
        places = elementwise(
            ops.times, elementwise(ops.either, is_record, elementwise(ops.is_nan, x)), views.iota(x.shape, dim)
        )
        index = views.cumulative(Op.MAX, places, dim)
        return views.take_along(x, index, x.axis(dim)), index

    return run


def _median(recorder: Recorder, x: View, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two in the middle, or a NaN if there is one: those sort last."""
    if dim is None or not x.ndim:
        found = _median(recorder, views.reshape(x, [-1]), 0)
        return found[0] if dim is None else found
    axis, count = x.axis(dim), int(x.shape[dim])
    order = views.argsort(x, axis)
    middle, last = (views.sliced(order, axis, slice(at, at + 1)) for at in ((count - 1) // 2, count - 1))
    index = elementwise(ops.select, elementwise(ops.is_nan, views.take_along(x, last, axis)), last, middle)
    return _chosen(x, index, axis, keepdim)


def _chosen(x: View, index: View, axis: int, keepdim: bool) -> tuple[View, View]:
    shape = [n for place, n in enumerate(index.shape) if keepdim or place != axis]
    return views.reshape(views.take_along(x, index, axis), shape), views.reshape(index, shape)


def _index(recorder: Recorder, x: View, indices: Sequence[View | None]) -> View:
    keys = tuple(slice(None) if index is None else recorder.wrap(index) for index in indices)
    return recorder.view(recorder.wrap(x)[keys])


def _gather(recorder: Recorder, x: View, dim: int, index: View, _: bool) -> View:
    if x.ndim != index.ndim:
        x, index = (views.reshape(part, part.shape or (1,)) for part in (x, index))
        return views.reshape(_gather(recorder, x, dim, index, False), index.shape)
    return views.take_along(x, shaped.safe_indices(recorder, index, x.shape[dim]), x.axis(dim)) if x.ndim else x


def _expand(recorder: Recorder, x: View, size: Sequence[int], _: bool) -> View:
    return views.broadcast(x, [x.shape[axis - len(size)] if n == -1 else n for axis, n in enumerate(size)])


def _repeat(recorder: Recorder, x: View, counts: Sequence[int]) -> View:
    x = views.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    shape = [n * count for n, count in zip(x.shape, counts, strict=True)]
    return x.moved(shape, lambda index: [i % int(n) for i, n in zip(index, x.shape, strict=True)])


def _diagonal(recorder: Recorder, x: View, offset: int, first: int, second: int) -> View:
    axes = [x.axis(first), x.axis(second)]
    x = views.sliced(x, axes[offset >= 0], slice(abs(offset), None))
    steps = views.iota([min(int(x.shape[axis]) for axis in axes)])
    return views.gather(x, axes, [steps, steps], x.ndim - 2)


def _pad(recorder: Recorder, x: View, pad: Sequence[int], value: float) -> View:
    widths = [(pad[place], pad[place + 1]) for place in range(0, len(pad), 2)][::-1]
    return views.pad(x, [(0, 0)] * (x.ndim - len(widths)) + widths, recorder.view(value).first)


def _searchsorted(recorder: Recorder, edges: View, x: Any, _: bool, right: bool, side: Any, sorter: Any) -> View:
    if sorter is not None:
        edges = _gather(recorder, edges, -1, sorter, False)
    return views.searchsorted(edges, recorder.view(x), right or side == "right")


def _isin(recorder: Recorder, values: Any, choices: Any, _: bool, invert: bool) -> View:
    return shaped.SHAPED["isin"](recorder, values, choices, invert=invert)


def _softmax(x: View, dim: int, is_log: bool) -> View:
    shifted = elementwise(ops.minus, x, elementwise(ops.detach, views.reduce(Op.MAX, x, dim, keepdims=True)))
    weights = elementwise(ELEMENTWISE["exp"], shifted)
    total = views.reduce(Op.ADD, weights, dim, keepdims=True)
    if is_log:
        return elementwise(ops.minus, shifted, elementwise(ELEMENTWISE["log"], total))
    return elementwise(ops.divide, weights, total)


def _distances(recorder: Recorder, a: View, b: View, order: float, *_: Any) -> View:
    a, b = views.reshape(a, (*a.shape[:-1], 1, a.shape[-1])), views.reshape(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    return shaped.norm(elementwise(ops.minus, a, b), order, -1, False)


def _filled(value: Any) -> Callable[..., View]:
    def fill(recorder: Recorder, x: View, *options: Any) -> View:
        entry = recorder.view(options[0] if value is None else value).first
        return views.broadcast(View.single(ops.convert(entry, x.first.type)), x.shape)

    return fill


def _kth(recorder: Recorder, x: View, k: int, dim: int, keepdim: bool) -> tuple[View, View]:
    return _chosen(x, views.sliced(views.argsort(x, dim), x.axis(dim), slice(k - 1, k)), x.axis(dim), keepdim)


_COMBINED = {
    None: None,
    "sum": Op.ADD,
    "add": Op.ADD,
    "prod": Op.MUL,
    "multiply": Op.MUL,
    "amin": Op.MIN,
    "amax": Op.MAX,
}


def _in_type_of(x: View, values: View) -> View:
    return elementwise(functools.partial(ops.convert, type=x.first.type), values)


def _scatter(recorder: Recorder, x: View, dim: int, index: View, src: Any, how: Any = None, own: bool = True) -> View:
    if how not in _COMBINED or not own:
        raise trace_error("scatters a mean, or leaves out a tensor's own entries", "Spell it with `where` and sums.")
    values = recorder.view(src)
    values = _in_type_of(x, values.moved(index.shape, lambda at: at[: values.ndim]))
    return views.put(x, _gather(recorder, views.places(x.shape), dim, index, False), values, _COMBINED[how])


def _index_put(recorder: Recorder, x: View, indices: Sequence[View | None], values: View, accumulate: bool) -> View:
    first = indices[0]
    if len(indices) == values.size == 1 and first is not None and first.first.type is Type.BOOL:
        is_chosen = views.reshape(first, first.shape + (1,) * (x.ndim - first.ndim))
        return elementwise(ops.select, is_chosen, elementwise(ops.plus, x, values) if accumulate else values, x)
    return views.put(x, _index(recorder, views.places(x.shape), indices), values, Op.ADD if accumulate else None)


def _into(name: str) -> Callable[..., View]:
    """`slice_scatter` and its like, which write where the view of that name reads."""
    return lambda recorder, x, src, *how: views.put(x, RULES[name](recorder, views.places(x.shape), *how), src)


def _unfold(recorder: Recorder, x: View, dim: int, size: int, step: int) -> View:
    axis = x.axis(dim)
    shape = (*x.shape[:axis], (x.shape[axis] - size) // step + 1, *x.shape[axis + 1 :], size)
    return x.moved(shape, lambda at: views.replaced(at[:-1], axis, views.shifted(at[axis], 0, step) + at[-1]))


def _trilinear(recorder: Recorder, *args: Any) -> View:
    count = args[0].ndim + len(args[3])
    labels = [[axis for axis in range(count) if axis not in absent] for absent in args[3:7]]
    return views.contract(list(zip(args[:3], labels, strict=False)), labels[3])


def _determinant(recorder: Recorder, x: View) -> tuple[View, View, View]:
    """By minors. The factors that torch returns beside it serve only its own backward pass."""

    def minor(index: views.Index, columns: tuple[int, ...]) -> Any:
        total = const(float(not columns))
        for place, column in enumerate(columns):
            entry = x.at((*index, const(len(columns) - 1), const(column)))
            term = ops.times(entry, minor(index, columns[:place] + columns[place + 1 :]))
            total = (ops.plus if (len(columns) - place) % 2 else ops.minus)(total, term)
        return total

    if x.shape[-1] > 5:
        raise trace_error(f"takes the determinant of {x.shape[-1]} rows", "A kernel takes at most 5.")
    return View.of(x.shape[:-2], lambda index: minor(index, tuple(range(x.shape[-1])))), x, x


def _needs_number(*args: Any) -> Any:
    raise needs_number_error()


def _product(recorder: Recorder, a: View, b: View) -> View:
    return shaped.matmul(a, b)


RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "view_of", "collapse_view", "split_dim")
# Each takes the arguments in the order of the operation's schema.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_to_copy", "convert_element_type"), lambda recorder, x, *_: x),
    **dict.fromkeys(("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "allclose"), _needs_number),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _product),
    **dict.fromkeys(("full_like", "fill"), _filled(None)),
    **dict.fromkeys(("zeros_like", "zero", "empty_like"), _filled(False)),
    "ones_like": _filled(True),
    "copy": lambda recorder, x, src, _: views.broadcast(_in_type_of(x, src), x.shape),
    "sum": _reduction(Op.ADD),
    "prod": _reduction(Op.MUL),
    "amin": _reduction(Op.MIN),
    "amax": _reduction(Op.MAX),
    "all": _reduction(Op.MIN, ops.truth),
    "any": _reduction(Op.MAX, ops.truth),
    "min": _extreme(Op.MIN),
    "max": _extreme(Op.MAX),
    "argmin": lambda recorder, x, *how: views.position_of(Op.MIN, x, *how),
    "argmax": lambda recorder, x, *how: views.position_of(Op.MAX, x, *how),
    "mean": lambda recorder, x, dim=None, keepdim=False: shaped.mean(recorder, x, _axes(dim), keepdim),
    "var": _variance,
    "std": lambda *args: shaped.root(_variance(*args)),
    "linalg_vector_norm": lambda recorder, x, order, dim, keepdim: shaped.norm(x, order, _axes(dim), keepdim),
    "_cdist_forward": _distances,
    "cumsum": lambda recorder, x, dim: views.cumulative(Op.ADD, x, dim),
    "cumprod": lambda recorder, x, dim: views.cumulative(Op.MUL, x, dim),
    "_softmax": lambda recorder, x, dim, _: _softmax(x, dim, is_log=False),
    "_log_softmax": lambda recorder, x, dim, _: _softmax(x, dim, is_log=True),
    "cummin": _running(Op.MIN),
    "cummax": _running(Op.MAX),
    "median": _median,
    "kthvalue": _kth,
    "logcumsumexp": lambda recorder, x, dim: shaped.running_logsumexp(x, dim),
    "_trilinear": _trilinear,
    "_linalg_det": _determinant,
    "sort": _sorted,
    "topk": _top,
    "searchsorted": _searchsorted,
    "bucketize": lambda recorder, x, edges, _, right: views.searchsorted(edges, recorder.view(x), right),
    "isin": _isin,
    "expand": _expand,
    "broadcast_in_dim": lambda recorder, x, shape, axes: views.broadcast(x, shape, axes),
    "permute": lambda recorder, x, order: views.transpose(x, order),
    "transpose": lambda recorder, x, *axes: shaped.swapaxes(x, *axes) if len(axes) == 2 else views.transpose(x, *axes),
    "t": lambda recorder, x: views.transpose(x, range(x.ndim)[::-1]),
    **dict.fromkeys(("flip", "rev"), lambda recorder, x, axes: views.flip(x, axes)),
    "slice": lambda recorder, x, dim, *part: views.sliced(x, x.axis(dim), slice(*part)),
    "select": lambda recorder, x, dim, index: recorder.view(recorder.wrap(x)[(*[slice(None)] * x.axis(dim), index)]),
    "split_with_sizes": lambda recorder, x, sizes, dim: views.split(x, sizes, dim),
    "diagonal": _diagonal,
    "repeat": _repeat,
    "constant_pad_nd": _pad,
    "cat": lambda recorder, parts, dim: views.concatenate(parts, dim),
    "stack": lambda recorder, parts, dim: views.stack(parts, dim),
    "index": _index,
    **dict.fromkeys(("index_put", "_unsafe_index_put"), _index_put),
    **dict.fromkeys(("scatter", "scatter_reduce"), _scatter),
    "scatter_add": functools.partial(_scatter, how="add"),
    **{f"{name}_scatter": _into(name) for name in ("slice", "select", "diagonal")},
    "unfold": _unfold,
    "_unsafe_index": _index,
    "gather": _gather,
    "index_select": lambda recorder, x, dim, index: shaped.take(recorder, x, views.reshape(index, [-1]), dim),
    "take": lambda recorder, x, index: shaped.take(recorder, views.reshape(x, [-1]), index, 0),
}
