"""The stand-ins that a user's function is called with. They answer to operators, `torch.*` and `np.*`."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from attnloom.arrays import NUMPY, AnyArray, dtype_name, is_array, library_of
from attnloom.errors import TraceError
from attnloom.expr import foreign, loops, operations, views
from attnloom.expr.casts import CONSTRUCTORS, converted, dtype_of, in_dtype_of, shared_dtype
from attnloom.expr.changes import assign, assign_part, augmented
from attnloom.expr.diagnostics import ArgumentsError, needs_number_error, trace_error, truth_error, unknown_error
from attnloom.expr.elementwise import BITWISE, COMPARING, ELEMENTWISE, EXACT
from attnloom.expr.indexing import indexed
from attnloom.expr.nodes import (
    ARRAY_TYPES,
    INT64,
    READ_TYPES,
    Array,
    Node,
    Op,
    Scalar,
    Type,
    const,
    make,
    size,
    substitute,
    where,
)
from attnloom.expr.numpy_functions import SHAPED, VIEWING
from attnloom.expr.stand_ins import Shape, StandIn, recorder_of, share
from attnloom.expr.variant import Traced, renumber
from attnloom.expr.views import Index, Length, View

MAX_LITERAL_EXPONENT = 8
_MAX_LISTED = 16  # entries of a list that become numbers of their own; a longer one becomes an array

# A front end adds its symbolic numbers.
NUMBER_TYPES: dict[type, Type] = {int: Type.INT, float: Type.FLOAT}


@functools.lru_cache(maxsize=1024)
def scalar_node(slot: int, type: Type) -> Node:
    return make(Op.SCALAR, type, (), Scalar(slot))


class Recorder:
    """Collects the numbers and arrays that one function uses. `like` is the call's queries, if there is a call."""

    __slots__ = ("_as_written", "arrays", "is_tracking", "like", "scalars", "spent")

    def __init__(self, like: AnyArray = None) -> None:
        self.scalars: list[Any] = []
        self.arrays: list[AnyArray] = []
        self.like = like
        self.is_tracking: Callable[[], bool] | None = None  # False under the framework's `no_grad`
        self.spent: list[AnyArray] = []  # arrays that the function has changed in place, which only seemed to happen
        self._as_written: dict[tuple[Node, int], Node] = {}  # by an index made safe for an axis of that size

    @property
    def score_dtype(self) -> str | None:
        return None if self.like is None else "float64" if dtype_name(self.like.dtype) == "float64" else "float32"

    @property
    def dialect(self) -> str:
        """The library whose meaning a method has: that of the function's arrays, or else of the queries."""
        arrays = self.arrays or [self.like]
        return "torch" if any(is_array(x) and library_of(x).name == "torch" for x in arrays) else "numpy"

    def lift(self, x: Any) -> Any:
        """A node for `x`, or a view if it has axes."""
        kind = type(x)
        if kind is Value or kind is Block:
            if x.recorder is not self:
                raise trace_error("uses a traced value from another call", "Compute it inside this function.")
            return x.node if kind is Value else x.entries
        if kind is bool or (kind is float and not math.isfinite(x)):
            return const(x)
        if kind in NUMBER_TYPES:
            if kind is int and not INT64[0] <= x <= INT64[1]:
                raise trace_error(f"uses the integer {x}", "Integers have 64 bits here; use a smaller one or a float.")
            self.scalars.append(x)
            return scalar_node(len(self.scalars) - 1, NUMBER_TYPES[kind])
        if isinstance(x, np.generic | int | float):
            return self.lift(x.item() if isinstance(x, np.generic) else int(x) if isinstance(x, int) else float(x))
        if kind is Table or is_array(x):
            return self.lift(self.whole(x.array if kind is Table else x))
        if isinstance(x, list | tuple | range):
            return self.view(x)
        raise trace_error(f"combines a traced value with a {kind.__name__}", "Use numbers and arrays.")

    def view(self, x: Any) -> View:
        """Anything that NumPy would make an array of."""
        if isinstance(x, View):
            return x
        if isinstance(x, list | tuple | range):
            is_listed = 0 < len(x) <= _MAX_LISTED or recorder_of(x)
            return views.stack([self.view(part) for part in x]) if is_listed else self.view(np.asarray(x))
        if type(x) is Table or is_array(x):
            x = self.whole(x.array if type(x) is Table else x)
        lifted = self.lift(x)
        return lifted if isinstance(lifted, View) else View.single(lifted, x.own_dtype if type(x) is Value else None)

    def whole(self, array: AnyArray) -> Value | Block:
        """A captured array, with no axis indexed yet."""
        dtype = dtype_name(array.dtype)
        if dtype not in ARRAY_TYPES:
            raise trace_error(f"reads an array of {dtype}", f"Convert it to one of: {', '.join(ARRAY_TYPES)}.")
        if self.spent:
            self.check_unspent([array])
        return self.read(Array(self._slot(array), dtype), (None,) * array.ndim)

    def check_unspent(self, values: Any) -> None:
        if any(x is spent for x in values for spent in self.spent):
            raise trace_error("uses a tensor after changing it in place", "Assign the result: x = x + y.")

    def read(self, array: Array, index: tuple[Node | None, ...]) -> Value | Block:
        """None stands for an axis that is not indexed yet."""
        if None in index:
            return self._tracked(Block(self, (array, index)))
        node = make(Op.READ, READ_TYPES[array.dtype], index, array)  # type: ignore[arg-type]
        return self.value(node, array.dtype)

    def entries(self, array: Array, index: tuple[Node | None, ...]) -> View:
        """Those along the axes that are not indexed yet."""
        sizes = self.arrays[array.slot].shape
        axes = [axis for axis, i in enumerate(index) if i is None]

        def at(rest: Index) -> Node:
            written = (
                self._as_written.get((i, int(sizes[axis])), i) if i.op is Op.MIN else i
                for i, axis in zip(rest, axes, strict=True)
            )
            return make(Op.READ, READ_TYPES[array.dtype], tuple(i or next(written) for i in index), array)

        shape = (Length.of(sizes[x], size(array.slot, x)) if type(sizes[x]) is int else sizes[x] for x in axes)
        return View(tuple(shape), at, array.dtype)

    def inside(self, index: Node, length: int) -> Node:
        """A user's index, wrapped once and clamped. A read gets it back as written, and so checks a bare one."""
        if index.type is not Type.INT:
            raise trace_error(
                f"indexes an array with a {index.type.value}", "Make it an integer first: use `//`, or cast it."
            )
        if not length:
            raise IndexError(*trace_error("indexes an empty axis", "Give it at least one entry.").args)
        length = int(length)
        safe = views.clipped(where(index < 0, index + length, index), length)
        self._as_written[safe, length] = index
        return safe

    def along(self, array: AnyArray, axis: int) -> Value:
        """The counter of a loop over that axis of a captured array, whose size the code will not depend on."""
        return Value(self, loops.step(size(self._slot(array), axis % array.ndim)))

    def _slot(self, array: AnyArray) -> int:
        slot = next((i for i, known in enumerate(self.arrays) if known is array), len(self.arrays))
        if slot == len(self.arrays):
            self.arrays.append(array)
        return slot

    def replay(self, traced: Traced, leaves: dict[Node, Any]) -> Value:
        """Call an expression that was traced before, with these values for its leaves."""
        root = renumber(traced.root, len(self.scalars), len(self.arrays))
        self.scalars += traced.scalars
        self.arrays += traced.arrays
        return Value(self, substitute(root, {leaf: self.lift(x) for leaf, x in leaves.items()}))

    def value(self, node: Node, dtype: str | None = None) -> Value:
        if node.type.is_float and self.is_tracking is not None and not self.is_tracking():
            node = operations.detach(node)
        return Value(self, node, dtype)

    def _tracked(self, block: Block) -> Block:
        if self.is_tracking is None or self.is_tracking():
            return block
        return Block(self, views.elementwise(operations.detach, block.entries, dtype=block.own_dtype))

    def wrap(self, x: Node | View) -> Value | Block:
        if isinstance(x, Node):
            return self.value(x)
        return self._tracked(Block(self, x)) if x.shape else self.value(x.first, x.dtype)

    def elementwise(self, operation: Callable[..., Node], *args: Any, **kwargs: Any) -> Value | Block:
        if len(args) == 1 and not kwargs and type(args[0]) is Value and not args[0].own_dtype:
            return self.value(operation(self.lift(args[0])))
        given = [self.whole(x) if is_array(x) else x for x in (*args, *kwargs.values())]
        dtype = None
        if operation in COMPARING and len(given) == 2:
            given = [in_dtype_of(given[0], given[1]), in_dtype_of(given[1], given[0])]
        elif operation in EXACT:
            dtype = shared_dtype(given, operation in BITWISE)
        if operation is operations.invert:
            operation = functools.partial(operation, dtype=dtype)
        lifted: list[Any] = [x if x is None or isinstance(x, str) else self.lift(x) for x in given]
        places = [place for place, x in enumerate(lifted) if isinstance(x, View)]

        def once(*entries: Node) -> Node:
            nodes = lifted.copy()
            for place, entry in zip(places, entries, strict=True):
                nodes[place] = entry
            return operation(*nodes[: len(args)], **dict(zip(kwargs, nodes[len(args) :], strict=True)))

        if not places:
            return self.value(once(), dtype)
        return self.wrap(views.elementwise(once, *(lifted[place] for place in places), dtype=dtype))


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
        name = getattr(function, "__name__", function)
        if name in _AS_IN_NUMPY:
            return _AS_IN_NUMPY[name](*args, **kwargs)
        return (call_shaped if name in SHAPED else call)(name, *args, **kwargs)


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


def has_rule(name: str) -> bool:
    """Whether `call` knows the name. It then means the same in every library."""
    return name in ELEMENTWISE or name in _OTHERS


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """The operation of that name, on arguments of which at least one is traced."""
    recorder = recorder_of(args) or recorder_of(kwargs.values())
    assert recorder is not None
    if name in _OTHERS:
        return _applied(name, _OTHERS[name], _OTHERS[name], (recorder, *args), kwargs, 1)
    if name not in ELEMENTWISE:
        raise unknown_error(name)
    return _applied(name, ELEMENTWISE[name], recorder.elementwise, (ELEMENTWISE[name], *args), kwargs, 0)


def call_shaped(name: str, *args: Any, **kwargs: Any) -> Any:
    """The same for one of NumPy's functions of whole arrays."""
    recorder = recorder_of(args) or recorder_of(kwargs.values())
    assert recorder is not None
    dtype = kwargs.pop("dtype", None)
    result = recorder.wrap(_applied(name, SHAPED[name], SHAPED[name], (recorder, *args), kwargs, 1))
    if name in VIEWING:
        return share(result, args[0], lambda base: call_shaped(name, base, *args[1:], **kwargs))
    return result if dtype is None else converted(recorder, result, dtype)


def _applied(name: str, rule: Any, run: Any, args: Any, kwargs: dict[str, Any], own: int) -> Any:
    """`run(*args)`. The rule's signature takes `own` of the first argument, and the rest."""
    if kwargs:
        kwargs = {key: x for key, x in kwargs.items() if key not in _UNIMPORTANT and not (key == "out" and x is None)}
    try:
        return run(*args, **kwargs)
    except (TypeError, KeyError, TraceError) as error:
        cause: Exception = error
        try:
            inspect.signature(rule).bind(*args[1 - own :], **kwargs)
        except TypeError as mismatch:
            cause = mismatch
        if isinstance(cause, TraceError):
            raise
        message = trace_error(f"calls `{name}` with arguments that a kernel cannot honour", f"Python says: {cause}.")
        raise ArgumentsError(*message.args) from None


_UNIMPORTANT = frozenset({"device", "memory_format", "non_blocking", "layout", "pin_memory", "copy"})


def _power(recorder: Recorder, input: Any, exponent: Any) -> Any:
    if type(exponent) in (int, float) and abs(exponent) <= MAX_LITERAL_EXPONENT and exponent == int(exponent):
        widen = operations.floats if type(exponent) is float else operations.numbers
        return recorder.elementwise(lambda node: operations.repeated_product(widen(node)[0], int(exponent)), input)
    if type(exponent) is float and exponent == 0.5:
        return call("sqrt", input)
    return recorder.elementwise(ELEMENTWISE["pow"], input, exponent)


def _getitem(recorder: Recorder, array: Any, key: Any) -> Any:
    return (array if isinstance(array, Symbolic) else recorder.whole(array))[key]


def _embedding(recorder: Recorder, input: Any, weight: Any, norm_type: float = 2.0, **options: Any) -> Any:
    """A padding row gets no gradient."""
    padding = options.pop("padding_idx", None)
    if unusual := [name for name, value in options.items() if value is not None and value is not False]:
        raise trace_error(f"reads an embedding that has `{unusual[0]}`", "Index its `weight` instead.")
    rows = _getitem(recorder, weight, input)
    return rows if padding is None else call("where", (input == padding % len(weight))[..., None], rows.detach(), rows)


def _size(x: Symbolic, dim: int | None = None) -> Any:
    return x.shape if dim is None else x.shape[dim]


_OTHERS: dict[str, Callable[..., Any]] = {
    **CONSTRUCTORS,
    **dict.fromkeys(("pow", "power"), _power),
    "detach": lambda recorder, input: share(recorder.elementwise(operations.detach, input), input, is_detached=True),
    "getitem": _getitem,
    "embedding": _embedding,
}
_PROPERTIES: dict[str, Callable[[Any], Any]] = {
    "T": lambda x: call_shaped("transpose", x),
    "mT": lambda x: call_shaped("swapaxes", x, -1, -2),
    "data": lambda x: x.detach(),
    "real": lambda x: x,
    "is_cuda": lambda x: getattr(x.device, "type", None) == "cuda",
    "is_cpu": lambda x: getattr(x.device, "type", "cpu") == "cpu",
    "size": lambda x: functools.partial(_size, x) if x.recorder.dialect == "torch" else math.prod(x.shape),
}
_AS_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "sign": lambda x: call("where", call("isnan", x), x, call("sign", x)),
    "heaviside": lambda x, at_zero: call("where", call("isnan", x), x, call("heaviside", x, at_zero)),
    "divmod": divmod,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}
