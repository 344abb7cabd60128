"""Attention inside torch.compile.

Dynamo cannot follow our tracer, so it is not shown it. It captures the user's functions on stand-in tensors, and the
captured graph is later replayed with traced values in their place, ending in an ordinary call of the public function.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnloom import arrays, masks
from attnloom.errors import TraceError
from attnloom.expr import stock, tracing, values
from attnloom.expr.nodes import Op, Type
from attnloom.expr.recorder import Recorder
from attnloom.expr.serial import from_rows
from attnloom.expr.stock import Stock
from attnloom.expr.tracing import Function, Role, Traceable, finished
from attnloom.expr.values import Table, Value
from attnloom.expr.variant import NUMBER_TYPES, Traced
from attnloom.frontends import numpy as numpy_frontend
from attnloom.frontends import torch as torch_frontend
from attnloom.frontends.torch.internals import (
    compiles_duals,
    dynamo_hooks,
    is_forward_mode,
    known_forward_mode,
    let_dynamo_invert,
)
from attnloom.frontends.torch.tracing import Watcher
from attnloom.masks import Combination, Frozen, Mask
from attnloom.scores import Score

_ROLES = {"mask": "MASK", "score": "SCORE"}
_AUGMENTED: dict[Any, str] = {
    Tensor.add_: "iadd",
    Tensor.sub_: "isub",
    Tensor.mul_: "imul",
    Tensor.div_: "itruediv",
    Tensor.remainder_: "imod",
}
_AUGMENTED |= {getattr(operator, name): name for name in _AUGMENTED.values()}  # as a strict export spells them
# Dynamo's own spellings of `x.data` and of `torch.tensor([i, j])`, which take nothing but tensors.
_RESPELLED: dict[Any, Any] = {torch._refs.tensor: torch.tensor}
_RESPELLED[vars(torch._C._autograd).get("_get_data_attr")] = torch.detach
_HOOKS = dynamo_hooks()
_state = threading.local()
_F = TypeVar("_F", bound=Function)


def _in_graph(function: _F) -> _F:
    """Dynamo puts a call of it into the graph, and does not look inside."""
    torch.compiler.allow_in_graph(function)
    return function


def stage(function: Function, arguments: dict[str, Any]) -> Any:
    """Put a call of a public function, whose first argument is the queries, into the graph. Dynamo traces this."""
    is_skipped = not torch.compiler.is_dynamo_compiling()  # Dynamo may trace `is_staging` alone
    if is_skipped or _HOOKS is None or _is_sharded(arguments) or _compiles_duals():
        return _outside_graph(function, arguments)
    (replace, permit, configure), q = _HOOKS, next(iter(arguments.values()))

    def body() -> Any:
        reads = _Reads()
        permit(_enter, reads)
        try:
            packed = {name: _pack(value, _ROLES.get(name), q) for name, value in arguments.items()}
        finally:
            permit(_leave, reads)
        return _finish(function.__module__, function.__name__, packed, _is_forward_mode())

    # The operator fixes floats anyway, and Dynamo cannot share a symbolic one between two bodies.
    with configure(specialize_float=True):
        return replace(_replay, body)


def _is_sharded(arguments: dict[str, Any]) -> bool:
    """What ranks exchange depends on the values of the mask, so it cannot be fixed in a graph."""
    return arguments.get("parallel") is not None or hasattr(next(iter(arguments.values())), "device_mesh")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_forward_mode() -> bool:
    return is_forward_mode()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _compiles_duals() -> bool:
    return is_forward_mode() and compiles_duals()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _outside_graph(function: Function, arguments: dict[str, Any]) -> Any:
    return function(**arguments)


def _replay(graph: Any) -> Function:
    nodes = graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ()
    if any(x.target is _updated and not x.users for x in nodes):
        raise TraceError("A mask or score function changes a value in place. Assign the result: x = x + y.")
    for node in (x for x in nodes if x.target in _RESPELLED):
        node.target = _RESPELLED[node.target]
        graph.recompile()

    def run(*inputs: Any) -> Any:
        before, _state.is_replaying = _is_replaying(), True
        try:
            return graph(*inputs)
        finally:
            _state.is_replaying = before
            _watching().close()

    return run


def _watching() -> contextlib.ExitStack:
    """It holds the `Watcher` while the part of a graph that came from a user's function runs."""
    return vars(_state).setdefault("watching", contextlib.ExitStack())  # type: ignore[no-any-return]


def _is_replaying() -> bool:
    """If not, Dynamo is asking for the shapes of results."""
    return getattr(_state, "is_replaying", False)


def _pack(value: Any, role: str | None, q: Tensor) -> tuple[Any, ...]:
    """An argument in the few types that a graph can hold. `_unpack` undoes it."""
    if isinstance(value, Mask | Score):
        is_mask = isinstance(value, Mask)
        return "mask" if is_mask else "score", _pack(value._function, "MASK" if is_mask else "SCORE", q)
    if isinstance(value, Combination):
        return "combination", value.op.value, [_pack(part, "MASK", q) for part in value.parts]
    if isinstance(value, Stock):
        parameters = [_pack(x, None, q) for x in value.parameters]
        return "stock", value.role.name, value.rule.__module__, value.rule.__name__, value.derives, parameters
    if isinstance(value, Frozen):
        traced = value.traced
        return "frozen", value.text, list(traced.scalars), [_pack(x, None, q) for x in traced.arrays]
    if isinstance(value, list | tuple):
        return "tuple", [_pack(x, role, q) for x in value]
    if isinstance(value, np.ndarray | Table):
        return "plain", _from_numpy(value.array if isinstance(value, Table) else value).to(q.device)
    if role is not None and callable(value):
        leaves = _begin(role, q)
        result = value(*leaves)
        return "function", role, _end(leaves[-1]), result
    return "plain", value


def _from_numpy(array: Any) -> Tensor:
    """Autograd cannot see a NumPy array being refilled before the backward pass, so that gets a copy."""
    tensor = torch.as_tensor(array)
    return tensor if isinstance(array, Tensor) or not torch.is_grad_enabled() else torch.ops.attnloom.snapshot(tensor)


def _unpack(packed: Any) -> Any:
    match packed:
        case "mask", function:
            return Mask(_unpack(function))
        case "score", function:
            return Score(_unpack(function))
        case "combination", op, parts:
            return Combination(Op(op), tuple(map(_unpack, parts)))
        case "stock", role, module, name, derives, parameters:
            return Stock(Role[role], getattr(sys.modules[module], name), *map(_unpack, parameters), derives=derives)
        case "frozen", text, scalars, captures:
            root = from_rows(json.loads(text), [NUMBER_TYPES[type(x)] for x in scalars], len(captures))[-1]
            return Frozen(Traced(root, tuple(scalars), tuple(map(_unpack, captures))), "mask")
        case "tuple", items:
            return tuple(map(_unpack, items))
        case "function", role, leaf, result:
            return _Captured(leaf, result)
    return float(packed[1]) if isinstance(packed[1], torch.SymFloat) else packed[1]


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class _Captured(Traceable):
    """What a user's function returned in the graph, and one of the arguments that it was given."""

    leaf: Value | Tensor
    result: Any

    def _trace(self, role: Role, like: Any) -> Traced:
        if isinstance(self.leaf, Value):
            recorder, result = self.leaf.recorder, self.result
        else:  # only the result's type counts, and whether it needs a gradient
            recorder = Recorder()
            result = self.result.reshape(-1)[0] if isinstance(self.result, Tensor) else self.result
        return finished(self, role, recorder, result)

    def __call__(self, *args: Any) -> Any:
        return self.result


@_in_graph
def _begin(role: str, q: Tensor) -> tuple[Any, ...]:
    if _is_replaying():
        recorder = Recorder(q)
        _watching().enter_context(Watcher(recorder))
        return tuple(Value(recorder, leaf) for leaf in Role[role].value)
    dtypes = {Type.INT: torch.int64, Type.FLOAT: torch.promote_types(q.dtype, torch.float32)}
    # Dynamo drops the backward of an autograd.Function whose inputs need no gradient.
    kinds = [(dtypes[leaf.type], leaf.type is Type.FLOAT and torch.is_grad_enabled()) for leaf in Role[role].value]
    return tuple(torch.zeros((), dtype=x, device=q.device, requires_grad=needs).clone() for x, needs in kinds)


@_in_graph
def _end(leaf: Any) -> Any:
    _watching().close()
    return leaf


@_in_graph
def _finish(module: str, name: str, packed: dict[str, Any], has_tangents: bool) -> Any:
    with known_forward_mode() if has_tangents else contextlib.nullcontext():
        return getattr(sys.modules[module], name)(**{name: _unpack(value) for name, value in packed.items()})


class _Reads(TorchFunctionMode):
    """Indexing with a tensor that has no axes would ask for its value, and `+=` would work in place."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ or getattr(function, "__name__", None) in ("__getitem__", "getitem"):
            return _read(args[0], args[1], False)
        is_write = getattr(function, "__name__", None) in ("__setitem__", "setitem")
        if is_write and isinstance(args[1], Tensor) and args[1].dtype is torch.bool and not args[1].ndim:
            return args[0].masked_fill_(args[1], args[2])
        if is_write:
            return _write(args[0], args[1], args[2])
        if function in _AUGMENTED and not kwargs:
            return _updated(_AUGMENTED[function], args[0], args[1])
        return function(*args, **(kwargs or {}))


def _enter(mode: _Reads) -> None:
    mode.__enter__()  # type: ignore[no-untyped-call]


def _leave(mode: _Reads) -> None:
    mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]


@_in_graph
def _read(array: Any, key: Any, may_move: bool) -> Any:
    keys = key if isinstance(key, tuple) else (key,)
    devices = [x.device for x in keys if isinstance(x, Tensor | Value)]
    if may_move and devices:
        array = array.to(devices[0])
    return array[key if _is_replaying() else _any_place(key)]


@_in_graph
def _write(array: Any, key: Any, value: Any) -> None:
    array[key if _is_replaying() else _any_place(key)] = value


def _any_place(key: Any) -> tuple[Any, ...]:
    """A key that gives the same shape, and needs no tensor's value."""
    keys = key if isinstance(key, tuple) else (key,)
    return tuple(0 if isinstance(x, Tensor) and x.ndim == 0 and x.dtype != torch.bool else x for x in keys)


@_in_graph
def _updated(name: str, target: Any, other: Any) -> Any:
    return getattr(operator, name)(target, other)


@_in_graph
def _call_packed(packed: Any, args: Any) -> Any:
    return _unpack(packed)(*args)


def _instead_of(original: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces the decorated function wherever it meets the original."""
    return torch.compiler.substitute_in_graph(original, skip_signature_check=True)


@_instead_of(arrays._library_for)
def _library_for(kind: type) -> arrays.Library | None:
    if issubclass(kind, Tensor):
        return torch_frontend.FRONTEND
    return numpy_frontend.FRONTEND if issubclass(kind, np.ndarray) else None


@_instead_of(arrays.dtype_name)
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@_instead_of(arrays.dtype_of)
def _dtype_of(array: Any) -> str:
    return str(torch.as_tensor(array).dtype).removeprefix("torch.")


@_in_graph
def _index_in_graph(position: Any) -> Any:
    return tracing.index(position)


@_instead_of(tracing.index)
def _index(position: Any) -> Any:
    return _index_in_graph(position) if isinstance(position, Tensor) else position


@_instead_of(tracing.table)
def _table(array: Any) -> Any:
    return array if isinstance(array, Table) else Table(array if isinstance(array, Tensor) else np.asarray(array))


@_instead_of(values.read_table)
def _read_table(array: Any, key: Any) -> Any:
    part = _read(_from_numpy(array), key, not isinstance(array, Tensor))
    return Table(part) if isinstance(key, int) and part.ndim else part


@_instead_of(masks.freeze)
def _freeze(mask: Mask) -> Any:
    """A stock mask's arrays are in plain sight. To find those of a function takes the tracer, and a graph break."""
    function = mask._function
    if isinstance(function, Combination):
        return Mask(Combination(function.op, tuple(part.frozen() for part in function.parts)))
    if isinstance(function, Stock):
        copies = [torch.as_tensor(x).detach().clone() if arrays.is_array(x) else x for x in function.parameters]
        return Mask(Stock(function.role, function.rule, *copies, derives=function.derives))
    return mask if isinstance(function, Frozen) else _outside_graph(Mask.frozen, {"self": mask})


@_instead_of(stock.call_on_arrays)
def _call_on_arrays(function: Stock | Frozen, role: Role, args: Any) -> Any:
    return _call_packed(_pack(function, None, args[-1]), args)


let_dynamo_invert(Mask)
