"""The stand-ins that a user's function is called with. They answer to operators, `torch.*` and `np.*`."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from attnloom.arrays import NUMPY, AnyArray
from attnloom.errors import TraceError
from attnloom.expr import foreign, loops
from attnloom.expr.casts import dtype_of, in_dtype_of
from attnloom.expr.changes import assign, assign_part, augmented
from attnloom.expr.diagnostics import needs_number_error, trace_error, truth_error, unknown_error
from attnloom.expr.dispatch import call, call_numpy, call_shaped, has_rule
from attnloom.expr.elementwise import COMPARING, ELEMENTWISE, EXACT
from attnloom.expr.indexing import indexed
from attnloom.expr.nodes import Array, Node, Op, Type
from attnloom.expr.numpy_functions import SHAPED
from attnloom.expr.stand_ins import Shape, StandIn, recorder_of
from attnloom.expr.variant import NUMBER_TYPES
from attnloom.expr.views import Length, View

if TYPE_CHECKING:
    from attnloom.expr.recorder import Recorder


def _operator(name: str, reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    operation = ELEMENTWISE[name]
    compares, keeps_dtype = operation in COMPARING, operation in EXACT

    def method(self: Symbolic, other: Any) -> Any:
        recorder, kind = self.recorder, type(other)
        if type(self) is Value and (kind is Value or kind is int or kind is float):
            if kind is int and self.node.type.is_float:
                other = float(other)  # so that a cap of 30 and one of 50.0 share a kernel
            if not (keeps_dtype and self.own_dtype):
                node = recorder.lift(in_dtype_of(other, self) if compares and self.own_dtype else other)
                return recorder.value(operation(node, self.node) if reflected else operation(self.node, node))
        return recorder.elementwise(operation, *((other, self) if reflected else (self, other)))

    return method


def _augmented(pure: Callable[[Any, Any], Any]) -> Callable[[Symbolic, Any], Any]:
    return lambda self, other: augmented(self, pure(self, other))


def _needs_number(self: Symbolic, *args: Any, **kwargs: Any) -> NoReturn:
    raise needs_number_error()


class Symbolic(StandIn):
    """What a single traced value and a short array of them answer to."""

    __slots__ = ()

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", True)
    __rshift__, __rrshift__ = _operator("rshift"), _operator("rshift", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __rpow__ = _operator("pow", True)
    __iadd__, __isub__, __imul__, __itruediv__ = map(_augmented, (__add__, __sub__, __mul__, __truediv__))
    __ifloordiv__, __imod__, __ipow__ = _augmented(__floordiv__), _augmented(__mod__), _augmented(pow)
    __iand__, __ior__, __ixor__ = map(_augmented, (__and__, __or__, __xor__))
    __ilshift__, __irshift__ = map(_augmented, (__lshift__, __rshift__))
    __hash__ = object.__hash__
    __index__ = __int__ = __float__ = __array__ = item = tolist = _needs_number

    def __pow__(self, exponent: Any) -> Any:
        return call("pow", self, exponent)

    def __matmul__(self, other: Any) -> Any:
        return self._method("matmul")(other)

    def __rmatmul__(self, other: Any) -> Any:
        return self.recorder.wrap(self.recorder.view(other)) @ self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __round__(self, *digits: int) -> Any:
        return call("round", self, *digits)

    def __neg__(self) -> Any:
        return call("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return call("abs", self)

    def __invert__(self) -> Any:
        return call("invert", self)

    def __bool__(self) -> NoReturn:
        raise truth_error()

    def __len__(self) -> int:
        if not self.shape:
            raise _NoLengthError(
                *trace_error("takes the length of a single value", "Keep an axis, or drop `len`.").args
            )
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return indexed(self, key if isinstance(key, tuple) else (key,))

    def __setitem__(self, key: Any, value: Any) -> None:
        assign_part(self, key, value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("origin", "views"):
            raise AttributeError(name)
        if name in ("node", "source"):
            raise trace_error(
                "uses a value that `+=` or the like changed under another name, which torch would show and JAX not",
                "Assign the result: x = x + y.",
            )
        return self._method(name)

    def _method(self, name: str) -> Any:
        if name == "where":  # the method takes its arguments in another order than the function
            return lambda condition, other: call("where", condition, self, other)
        if name.endswith("_") and (name[:-1] in ELEMENTWISE or name == "copy_"):
            pure: Any = functools.partial(call, name[:-1], self) if name != "copy_" else lambda other: other
            return lambda *args, **kwargs: assign(self, pure(*args, **kwargs))
        if name in _PROPERTIES:
            return _PROPERTIES[name](self)
        if has_rule(name) and name != "equal":  # which only NumPy's function takes entry by entry
            return functools.partial(call, name, self)
        of_torch = foreign.METHODS["torch"](name) if "torch" in foreign.METHODS else None
        if name in SHAPED and not (of_torch and self.recorder.dialect == "torch"):
            return functools.partial(call_shaped, name, self)
        if of_torch is None:
            raise _MissingMethodError(*unknown_error(name).args)
        return functools.partial(of_torch, self)

    @property
    def device(self) -> Any:
        return getattr(self.recorder.like, "device", None)

    @property
    def dtype(self) -> Any:
        is_torch = type(self.device).__module__ == "torch"
        return getattr(sys.modules["torch"], dtype_of(self)) if is_torch else NUMPY.dtype(dtype_of(self))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return foreign.DISPATCHERS["torch"](function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.__array_function__(name, (), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_numpy(getattr(function, "__name__", function), *args, **kwargs)


def _size(x: Symbolic, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: call_shaped("transpose", x),
    "mT": lambda x: call_shaped("swapaxes", x, -1, -2),
    "data": lambda x: x.detach(),
    "real": lambda x: x,
    "is_cuda": lambda x: getattr(x.device, "type", None) == "cuda",
    "is_cpu": lambda x: getattr(x.device, "type", "cpu") == "cpu",
    "size": lambda x: functools.partial(_size, x) if x.recorder.dialect == "torch" else math.prod(x.shape),
}


class _MissingMethodError(TraceError, AttributeError):
    """Also an AttributeError, for libraries that probe with `hasattr`."""


class _NoLengthError(TraceError, TypeError):
    """Also a TypeError, for libraries that probe with `len`."""


class Value(Symbolic):
    """One number per pair."""

    __slots__ = ("node", "own_dtype")
    shape = ()

    def __init__(self, recorder: Recorder, node: Node, own_dtype: str | None = None) -> None:
        self.recorder, self.node, self.own_dtype = recorder, node, own_dtype

    def hold(self, entries: View | None) -> None:
        if entries is None:
            del self.node
        else:
            self.node, self.own_dtype = entries.first, entries.dtype


class Block(Symbolic):
    """A few numbers per pair: a captured array with axes still to index, or what was computed from one."""

    __slots__ = ("source",)

    def __init__(self, recorder: Recorder, source: View | tuple[Array, tuple[Node | None, ...]]) -> None:
        self.recorder, self.source = recorder, source

    def hold(self, entries: View | None) -> None:
        if entries is None:
            del self.source
        else:
            self.source = entries

    @property
    def entries(self) -> View:
        return self.source if isinstance(self.source, View) else self.recorder.entries(*self.source)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return Shape(int(n) if isinstance(n, Length) else n for n in self.entries.shape)

    @property
    def own_dtype(self) -> str | None:  # type: ignore[override]
        return self.entries.dtype

    def __getitem__(self, key: Any) -> Any:
        keys = key if isinstance(key, tuple) else (key,)
        if not isinstance(self.source, View) and len(keys) <= self.source[1].count(None):
            array, index = self.source
            if all((x.node.type if type(x) is Value else NUMBER_TYPES.get(type(x))) is Type.INT for x in keys):
                rest = map(self.recorder.lift, keys)
                return self.recorder.read(array, tuple([i or next(rest, None) for i in index]))
        return indexed(self, keys)


def reduced(combine: Op, body: Value, step: Value) -> Value:
    """`body` combined over a step from `Recorder.along`: Op.OR gives `any`, Op.ADD the sum, and so on."""
    return Value(body.recorder, loops.reduction(combine, body.node, step.node))


class Table:
    """An array that traced values can index, whatever its library."""

    __slots__ = ("array",)

    def __init__(self, array: AnyArray) -> None:
        self.array = array

    @property
    def shape(self) -> tuple[int, ...]:
        return Shape(self.array.shape)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, key: Any) -> Any:
        if recorder_of(key if isinstance(key, tuple) else (key,)):
            return call("getitem", self.array, key)
        return read_table(self.array, key)


def read_table(array: AnyArray, key: Any) -> Any:
    """At indices that are not traced. Not in the method, because torch.compile can replace only functions."""
    if defer := foreign.STATE.defer:
        return defer(lambda array, key: Table(array)[key], array, key)
    part = array[key]
    return Table(part) if isinstance(key, int) and np.ndim(part) else part
