"""From a mask or score function to an expression."""

from __future__ import annotations

import abc
import contextlib
import enum
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from attnloom.arrays import AnyArray, is_array
from attnloom.errors import TraceError
from attnloom.expr import foreign, randomness
from attnloom.expr.diagnostics import blaming, place_of, trace_error
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, KV_POSITION, Q_INDEX, Q_POSITION, SCORE, Node, Type
from attnloom.expr.operations import convert
from attnloom.expr.recorder import Recorder
from attnloom.expr.values import Block, Table, Value
from attnloom.expr.variant import Traced
from attnloom.expr.views import View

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
    def _trace(self, role: Role, like: AnyArray) -> Traced: ...

    @abc.abstractmethod
    def __call__(self, *args: Any) -> Any: ...


def trace(function: Function, role: Role, like: AnyArray = None) -> Traced:
    """`like` is the queries, from which the function learns `q_idx.device` and `score.dtype`."""
    if isinstance(function, Traceable):
        try:
            return function._trace(role, like)
        except RecursionError:
            raise TraceError(f"A {role.name.lower()} is {_TOO_DEEP}") from None
    if not callable(function):
        name, stock = ("mask", "masks.dense") if role is Role.MASK else ("score", "scores.bias")
        fix = f"Write one, or take one from attnloom.{name}s."
        if is_array(function):
            fix = f"For an array, pass {stock}(array)."
        elif role is Role.MASK and isinstance(function, list | tuple):
            fix = "Combine several with `&` or `|`."
        raise TypeError(f"{name} must be a function {role.signature}, but is a {type(function).__name__}. {fix}")
    try:
        return _record_watched(function, role, like)
    except RecursionError:
        raise TraceError(f"{describe(function, role)} is {_TOO_DEEP}") from None


_TOO_DEEP = (
    "nested more deeply than Python's stack allows. Put what a long chain computes into an array, and index that."
)


def _record_watched(function: Function, role: Role, like: AnyArray) -> Traced:
    recorder = Recorder(like)
    args = [Value(recorder, leaf) for leaf in role._value_]
    try:
        with contextlib.ExitStack() as stack:
            for watcher in foreign.WATCHERS:
                stack.enter_context(watcher(recorder))
            result = randomness.call_checked(function, args, lambda: describe(function, role))
    except Exception as error:
        if isinstance(error, TypeError):
            _check_arity(function, role)
        for retrace in foreign.RETRACERS:
            if traced := retrace(function, role, like, error):
                return traced  # type: ignore[no-any-return]
        if not isinstance(error, TraceError) and re.search(
            r"\b(Value|Block)\b", str(error)
        ):  # a library met a stand-in
            with blaming(functools.partial(place_of, error)):
                raise trace_error("gives a traced value to something that cannot take one", str(error)) from error
        raise
    return finished(function, role, recorder, result)


def record(rule: Function, role: Role) -> Traced:
    """Call a function of our own on stand-ins."""
    recorder = Recorder()
    return finished(rule, role, recorder, rule(*[Value(recorder, leaf) for leaf in role._value_]))


def finished(function: Function, role: Role, recorder: Recorder, result: Any) -> Traced:
    return Traced(_checked_result(function, role, recorder, result), tuple(recorder.scalars), tuple(recorder.arrays))


def describe(function: Function, role: Role) -> str:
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
        problem = f"{describe(function, role)} takes ({', '.join(signature.parameters)}), but must take"
        raise TypeError(f"{problem} {role.signature}. If it makes such a function, call it first.") from None


def _checked_result(function: Function, role: Role, recorder: Recorder, result: Any) -> Node:
    if not isinstance(result, Value | Block | bool | int | float | np.generic) and not is_array(result):
        raise TraceError(f"{describe(function, role)} returns {type(result).__name__}; it must return one value.")
    node: Node | View = recorder.lift(result)
    if isinstance(node, View):
        if node.size != 1:
            raise TraceError(
                f"{describe(function, role)} returns an array of shape {node.shape} for each pair. "
                "Index the remaining axes, or reduce them with any, all or sum."
            )
        node = node.first
    if role is Role.MASK and node.type is not Type.BOOL:
        raise TraceError(
            f"{describe(function, role)} returns {node.type.value} values, but a mask must be boolean. "
            "End it with a comparison, such as `!= 0`, and put each comparison beside `&` or `|` in parentheses."
        )
    if role is Role.SCORE and node.type is Type.BOOL:
        raise TraceError(f"{describe(function, role)} returns booleans, but a score is a number. Pass it as `mask`.")
    return node if role is Role.MASK else convert(node, Type.FLOAT)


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
