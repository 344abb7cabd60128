"""From a mask or score function to an expression."""

from __future__ import annotations

import abc
import enum
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from attnloom.arrays import AnyArray, is_array
from attnloom.errors import TraceError
from attnloom.expr import foreign
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, KV_POSITION, Q_INDEX, Q_POSITION, SCORE, Node, Type, cast
from attnloom.expr.values import Block, Recorder, Table, Value
from attnloom.expr.variant import Traced

T = TypeVar("T")
Function = Callable[..., Any]


class Role(enum.Enum):
    """What a function is for, and the leaves that it is called with."""

    MASK = (BATCH, HEAD, Q_POSITION, KV_POSITION)
    SCORE = (SCORE, BATCH, HEAD, Q_POSITION, KV_POSITION)

    __hash__ = object.__hash__

    @property
    def signature(self) -> str:
        return f"({', '.join(leaf.op.value for leaf in self.value)})"


class Traceable:
    """A function that knows a better way to its expression than being called. An ABC would make `isinstance` slow."""

    __slots__ = ()

    @property
    def _memo(self) -> dict[Any, Any] | None:
        """Where to keep schedules, if the function's captures cannot change."""
        return None

    @abc.abstractmethod
    def _trace(self, role: Role, device: Any) -> Traced: ...

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...


def trace(function: Function, role: Role, device: Any = None) -> Traced:
    """`device` is what the function sees as `q_idx.device`."""
    if isinstance(function, Traceable):
        return function._trace(role, device)
    if not callable(function):
        name, stock = ("mask", "masks.dense") if role is Role.MASK else ("score", "scores.bias")
        fix = f"Write one, or take one from attnloom.{name}s."
        if is_array(function):
            fix = f"For an array, pass {stock}(array)."
        elif role is Role.MASK and isinstance(function, list | tuple):
            fix = "Combine several with `&` or `|`."
        raise TypeError(f"{name} must be a function {role.signature}, but is a {type(function).__name__}. {fix}")
    return record(function, role, device)


def record(function: Function, role: Role, device: Any = None) -> Traced:
    """Call the function on stand-ins."""
    recorder = Recorder(device)
    args = [Value(recorder, leaf) for leaf in role._value_]
    try:
        result = function(*args)
    except Exception as error:
        if isinstance(error, TypeError):
            _check_arity(function, role)
        for retrace in foreign.RETRACERS:
            if traced := retrace(function, role, error):
                return traced  # type: ignore[no-any-return]
        raise
    return Traced(checked_result(function, role, recorder, result), tuple(recorder.scalars), tuple(recorder.arrays))


def _describe(function: Function, role: Role) -> str:
    code = getattr(function, "__code__", None)
    place = f" ({code.co_filename.rpartition('/')[2]}, line {code.co_firstlineno})" if code else ""
    return f"{role.name.lower()} `{getattr(function, '__name__', type(function).__name__)}`{place}"


def _check_arity(function: Function, role: Role) -> None:
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in
        return
    try:
        signature.bind(*role.value)
    except TypeError:
        problem = f"{_describe(function, role)} takes ({', '.join(signature.parameters)}), but must take"
        raise TypeError(f"{problem} {role.signature}. If it makes such a function, call it first.") from None


def checked_result(function: Function, role: Role, recorder: Recorder, result: Any) -> Node:
    if not isinstance(result, Value | Block | bool | int | float | np.generic) and not is_array(result):
        raise TraceError(f"{_describe(function, role)} returns {type(result).__name__}; it must return one value.")
    node: Node | np.ndarray = recorder.lift(result)
    if isinstance(node, np.ndarray):
        if node.size != 1:
            raise TraceError(
                f"{_describe(function, role)} returns an array of shape {node.shape} for each pair. "
                "Index the remaining axes, or reduce them with any, all or sum."
            )
        node = node.item()
    assert isinstance(node, Node)
    if role is Role.MASK and node.type is not Type.BOOL:
        raise TraceError(
            f"{_describe(function, role)} returns {node.type.value} values, but a mask must be boolean. "
            "End it with a comparison, such as `!= 0`, and put each comparison beside `&` or `|` in parentheses."
        )
    if role is Role.SCORE and node.type is Type.BOOL:
        raise TraceError(f"{_describe(function, role)} returns booleans, but a score is a number. Pass it as `mask`.")
    return node if role is Role.MASK else cast(node, Type.FLOAT)


def index(position: T) -> T:
    """Inside a mask or score function: a query's or key's index in this call's arrays, whatever the offsets.

    Use it to read an array that has one entry per token of the call: `ids[attnloom.index(q_idx)]`.
    """
    if not isinstance(position, Value):
        return defer(index, position) if (defer := foreign.STATE.defer) else position
    for of_position, of_index in ((Q_POSITION, Q_INDEX), (KV_POSITION, KV_INDEX)):
        if position.node in (of_position, of_index):
            return Value(position.recorder, of_index)  # type: ignore[return-value]
    raise trace_error("takes the index of a computed value", "Give `index` the bare q_idx or kv_idx, then compute.")


def table(array: AnyArray) -> Any:
    """Let a mask or score function index a NumPy array or a list: `attnloom.table(slopes)[h]`.

    An array is not copied, so each call sees its current contents. torch and JAX arrays need no wrapper.
    """
    if isinstance(array, Table):
        return array
    wrapped = array if is_array(array) else np.asarray(array)
    if wrapped.dtype == object:
        raise TypeError(f"table takes an array or a list of numbers, but was given a {type(array).__name__}.")
    return Table(wrapped)
