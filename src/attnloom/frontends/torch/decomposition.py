"""torch's functions of whole tensors, by way of ATen.

torch parses the arguments and takes composite functions apart, on tensors that hold a `View` in place of memory. What
arrives has a rule in `rules` or among the elementwise operations, or one of torch's decompositions into such.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only, tree_unflatten

from attnloom.errors import TraceError
from attnloom.expr import operations as ops
from attnloom.expr import views
from attnloom.expr.changes import assign, overwritten
from attnloom.expr.diagnostics import trace_error, unknown_error
from attnloom.expr.dispatch import call
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.nodes import Type
from attnloom.expr.recorder import Recorder
from attnloom.expr.stand_ins import recorder_of, share
from attnloom.expr.values import Symbolic
from attnloom.expr.views import View, elementwise
from attnloom.frontends.torch.rules import RESHAPES, RULES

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
            if tensor.entries.shape != view.shape:
                raise trace_error("changes a shape in place", "Assign the result: x = x.squeeze().")
            assign(x, recorder.wrap(tensor.entries))

    def leave(place: int, x: Tensor) -> Any:
        known = [own for own, tensor, _ in given if tensor is x]
        value = known[0] if known else recorder.wrap(_view_of(recorder, x))
        if kwargs.get("dtype") is not None and value.kind is not Type.BOOL:
            return call("to", value, kwargs["dtype"])
        for base in (own for own, tensor, _ in given if tensor is getattr(x, "base", None)):

            def take(other: Any, base: Any = base) -> Any:
                moved = tree_map(lambda y: other if y is base else y, (args, kwargs))
                return tree_flatten(decomposed(function, *moved))[0][place]

            return share(value, base, take)
        return value

    leaves, tree = tree_flatten(result)
    return tree_unflatten([leave(place, x) if isinstance(x, Tensor) else x for place, x in enumerate(leaves)], tree)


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
    base: _Traced | None = None  # the tensor that this is a view of
    is_viewed = False

    def __new__(cls, recorder: Recorder, entries: View) -> _Traced:
        shape, dtype = [int(n) for n in entries.shape], _DTYPES[entries.first.type]
        tensor: _Traced = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.recorder, tensor.entries = recorder, entries
        return tensor

    def __init__(self, recorder: Recorder, entries: View) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        """torch's own would fail inside a guard that the error keeps alive, and that later turns autograd off."""
        return f"traced tensor of shape {tuple(self.shape)}"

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
        if name in RESHAPES:
            on_meta = tree_map_only(Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
            if (like := op(*on_meta, **kwargs)).dtype != args[0].dtype:
                raise _UnknownError  # a view of the bits
            result: Any = views.reshape(views_given[0], like.shape)
        elif name in RULES:
            result = RULES[name](recorder, *_with_defaults(op, views_given, options))
        elif name in ELEMENTWISE:
            wrapped, named = tree_map_only(View, recorder.wrap, (views_given, options))
            result = recorder.view(call(name, *wrapped, **named))
        else:
            return _taken_apart(op, args, kwargs)
        result = tree_map_only(View, functools.partial(cls, recorder), result)
        if op.is_view:
            base = args[0] if getattr(args[0], "base", None) is None else args[0].base
            base.is_viewed = True
            for view in tree_flatten(result)[0]:
                view.base, view.is_viewed = base, True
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
    pure = getattr(torch.ops.aten, name)
    result = args[1] if name == "copy" else getattr(pure, op._overloadname, pure)(*args, **kwargs)
    if name in RESHAPES:  # as `matmul` does to its own result
        with torch._C._DisableTorchDispatch():
            op(*args, **kwargs)
        target.entries = result.entries
        return target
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
