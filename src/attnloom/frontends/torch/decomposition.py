"""torch's functions of whole tensors, by way of ATen.

torch parses the arguments and takes composite functions apart, on tensors that hold a `View` in place of memory. What
arrives has a rule here or among the elementwise operations, or one of torch's decompositions into such.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map, tree_map_only

from attnloom.errors import TraceError
from attnloom.expr import numpy_functions as shaped
from attnloom.expr import operations as ops
from attnloom.expr import views
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.nodes import Op, Type
from attnloom.expr.stand_ins import recorder_of, share
from attnloom.expr.values import (
    Recorder,
    Symbolic,
    assign,
    call,
    needs_number_error,
    overwritten,
    unknown_error,
)
from attnloom.expr.views import View, elementwise

_DTYPES = {Type.BOOL: torch.bool, Type.INT: torch.int64, Type.FLOAT: torch.float32, Type.DOUBLE: torch.float64}


def decomposed(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    recorder = recorder_of(args) or recorder_of(kwargs.values())
    assert recorder is not None
    given: list[tuple[Any, _Traced, View]] = []

    def enter(x: Any) -> Any:
        if not isinstance(x, Symbolic | Tensor):
            return x
        view = recorder.view(x)
        given.append((x, _Traced(recorder, view), view))
        return given[-1][1]

    try:
        with _unobserved():
            inner_args, inner_kwargs = tree_map(enter, (args, kwargs))
            result = function(*inner_args, **inner_kwargs)
    except _UnknownError:
        raise unknown_error(function.__name__) from None
    except TraceError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise trace_error(f"calls `{function.__name__}` in a way that fails", str(error)) from error
    for x, tensor, view in given:
        if tensor.entries is not view:
            if not isinstance(x, Symbolic):
                raise trace_error("changes a captured tensor in place", "Assign the result: x = x + y.")
            assign(x, recorder.wrap(tensor.entries))
        if tensor.is_viewed:
            share(x)

    def leave(x: Tensor) -> Any:
        known = [own for own, tensor, _ in given if tensor is x]
        value = known[0] if known else recorder.wrap(_view_of(recorder, x))
        if kwargs.get("dtype") is not None and value.kind is not Type.BOOL:
            return call("to", value, kwargs["dtype"])
        return share(value) if getattr(x, "is_viewed", False) else value

    return tree_map_only(Tensor, leave, result)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """No compiler, transform or autocast that is at work on the real tensors may see these."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        _disable_current_modes(),
    ):
        yield


class _UnknownError(Exception):
    """An operation has neither a rule nor a decomposition."""


class _Traced(Tensor):
    """Its dtype is that of the arithmetic, so that no decomposition rounds on the way."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    recorder: Recorder
    entries: View
    is_viewed = False

    def __new__(cls, recorder: Recorder, entries: View) -> _Traced:
        shape, dtype = [int(n) for n in entries.shape], _DTYPES[entries.first.type]
        tensor: _Traced = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.recorder, tensor.entries = recorder, entries
        return tensor

    def __init__(self, recorder: Recorder, entries: View) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        traced: list[_Traced] = []
        tree_map_only(cls, traced.append, (args, kwargs))
        recorder, name = traced[0].recorder, op.overloadpacket.__name__.removeprefix("special_")
        if torch.Tag.nondeterministic_seeded in op.tags and name != "dropout":
            raise _UnknownError
        if name.endswith("_") and not name.endswith("__"):
            return _in_place(op, args, kwargs)
        views_given, options = tree_map_only(Tensor, functools.partial(_view_of, recorder), (args, kwargs))
        if name in _RESHAPES:
            on_meta = tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
            if (like := op(*on_meta, **kwargs)).dtype != args[0].dtype:
                raise _UnknownError  # a view of the bits
            result: Any = views.reshape(views_given[0], like.shape)
        elif name in _RULES:
            result = _RULES[name](recorder, *_with_defaults(op, views_given, options))
        elif name in ELEMENTWISE:
            wrapped, named = tree_map_only(View, recorder.wrap, (views_given, options))
            result = recorder.view(call(name, *wrapped, **named))
        else:
            return _taken_apart(op, args, kwargs)
        result = tree_map_only(View, functools.partial(cls, recorder), result)
        if op.is_view:
            tree_map_only(cls, lambda x: setattr(x, "is_viewed", True), (result, args[0]))
        return result


def _view_of(recorder: Recorder, x: Tensor) -> View:
    """Any plain tensor here is a constant that a decomposition made."""
    if isinstance(x, _Traced):
        return x.entries
    if x.numel() and bool((x == x.reshape(-1)[0]).all()):
        return views.broadcast(recorder.view(x.reshape(-1)[0].item()), x.shape)
    return recorder.view(x.numpy().copy())


def _taken_apart(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
    if result is NotImplemented:
        raise _UnknownError
    return result


def _in_place(op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    target, name = args[0], op.overloadpacket.__name__[:-1]
    if not isinstance(target, _Traced) or not hasattr(torch.ops.aten, name):
        raise _UnknownError
    result = args[1] if name == "copy" else getattr(torch.ops.aten, name)(*args, **kwargs)
    if name in _RESHAPES:  # composite functions do this only to their own results
        return result  # type: ignore[no-any-return]
    if target.is_viewed:
        raise _UnknownError
    target.entries = overwritten(target.recorder, target.entries, _view_of(target.recorder, result))
    return target


def _with_defaults(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument, in the order of the schema. A `dtype` applies to the first, and is then left out."""
    rest = op._schema.arguments[len(args) :]
    values = [*args, *(kwargs.get(x.name, x.default_value) for x in rest)]
    named = dict(zip((x.name for x in op._schema.arguments), values, strict=True))
    if (dtype := named.pop("dtype", None)) is not None:
        type = Type.DOUBLE if dtype == torch.float64 else Type.FLOAT if dtype.is_floating_point else Type.INT
        convert = functools.partial(ops.convert, type=Type.BOOL if dtype == torch.bool else type)
        named[op._schema.arguments[0].name] = elementwise(convert, values[0])
    return list(named.values())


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


def _needs_number(*args: Any) -> Any:
    raise needs_number_error()


def _product(recorder: Recorder, a: View, b: View) -> View:
    return shaped.matmul(a, b)


_RESHAPES = ("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "view_of", "collapse_view", "split_dim")
# Each takes the arguments in the order of the operation's schema.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("_to_copy", "convert_element_type"), lambda recorder, x, *_: x),
    **dict.fromkeys(("_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal"), _needs_number),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), _product),
    **dict.fromkeys(("full_like", "fill"), _filled(None)),
    **dict.fromkeys(("zeros_like", "zero", "empty_like"), _filled(False)),
    "ones_like": _filled(True),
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
    "gather": _gather,
    "index_select": lambda recorder, x, dim, index: shaped.take(recorder, x, views.reshape(index, [-1]), dim),
    "take": lambda recorder, x, index: shaped.take(recorder, views.reshape(x, [-1]), index, 0),
}
