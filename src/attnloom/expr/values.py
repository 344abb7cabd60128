"""The stand-ins that a user's function is called with. They answer to operators, `torch.*` and `np.*`."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from attnloom.arrays import NUMPY, AnyArray, dtype_name, is_array
from attnloom.errors import TraceError
from attnloom.expr import foreign, loops, operations
from attnloom.expr.diagnostics import trace_error, truth_error
from attnloom.expr.nodes import ARRAY_TYPES, INT64, Array, Node, Op, Scalar, Type, const, make, size, substitute
from attnloom.expr.operations import ELEMENTWISE, REDUCTIONS
from attnloom.expr.variant import Traced, renumber

MAX_SHORT_AXES = 256  # elements that a function may handle as a whole, as in `features[q_idx].sum()`
MAX_LITERAL_EXPONENT = 8

# A front end adds its symbolic numbers.
NUMBER_TYPES: dict[type, Type] = {int: Type.INT, float: Type.FLOAT}


@functools.cache
def scalar_node(slot: int, type: Type) -> Node:
    return make(Op.SCALAR, type, (), Scalar(slot))


class Recorder:
    """Collects the numbers and arrays that one function uses."""

    __slots__ = ("arrays", "device", "scalars")

    def __init__(self, device: Any = None) -> None:
        self.scalars: list[Any] = []
        self.arrays: list[AnyArray] = []
        self.device = device

    def lift(self, x: Any) -> Any:
        """A node for `x`, or a NumPy array of nodes if it has axes."""
        kind = type(x)
        if kind is Value or kind is Block:
            if x.recorder is not self:
                raise trace_error("uses a traced value from another call", "Compute it inside this function.")
            return x.node if kind is Value else x.nodes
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
        raise trace_error(f"combines a traced value with a {kind.__name__}", "Use numbers and arrays.")

    def whole(self, array: AnyArray) -> Value | Block:
        """A captured array, with no axis indexed yet."""
        dtype = dtype_name(array.dtype)
        if dtype not in ARRAY_TYPES:
            raise trace_error(f"reads an array of {dtype}", f"Convert it to one of: {', '.join(ARRAY_TYPES)}.")
        return self.read(Array(self._slot(array), dtype), (slice(None),) * array.ndim)

    def read(self, array: Array, index: tuple[Node | slice, ...]) -> Value | Block:
        if slice in map(type, index):
            return Block(self, (array, index))
        return Value(self, make(Op.READ, ARRAY_TYPES[array.dtype], index, array))  # type: ignore[arg-type]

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

    def wrap(self, nodes: Any) -> Value | Block:
        if isinstance(nodes, np.ndarray):
            return Block(self, nodes) if nodes.ndim else Value(self, nodes.item())
        return Value(self, nodes)

    def elementwise(self, operation: Callable[..., Node], *args: Any, **kwargs: Any) -> Value | Block:
        lifted = [x if x is None or isinstance(x, str) else self.lift(x) for x in (*args, *kwargs.values())]

        def once(*nodes: Any) -> Node:
            return operation(*nodes[: len(args)], **dict(zip(kwargs, nodes[len(args) :], strict=True)))

        if np.ndarray in map(type, lifted):
            return self.wrap(np.frompyfunc(once, len(lifted), 1)(*lifted))
        return Value(self, once(*lifted))


def _operator(name: str, reflected: bool = False) -> Callable[[Symbolic, Any], Any]:
    operation = ELEMENTWISE[name]

    def method(self: Symbolic, other: Any) -> Any:
        recorder = self.recorder
        if type(self) is Value:
            if type(other) is int and self.node.type is Type.FLOAT:
                other = float(other)  # so that a cap of 30 and one of 50.0 share a kernel
            node = recorder.lift(other)
            if type(node) is Node:
                return Value(recorder, operation(node, self.node) if reflected else operation(self.node, node))
        return recorder.elementwise(operation, *((other, self) if reflected else (self, other)))

    return method


def _needs_number(self: Symbolic, *args: Any, **kwargs: Any) -> NoReturn:
    raise needs_number_error()


def needs_number_error() -> TraceError:
    return trace_error(
        "needs a plain number or array from a traced value",
        "To index a NumPy array or a list, wrap it first: attnloom.table(array)[q_idx]. "
        "For arithmetic, use operators and torch, NumPy or jax.numpy functions, not `math`, `int` or `float`.",
    )


class Symbolic:
    """What a single traced value and a short array of them share."""

    __slots__ = ("recorder",)
    recorder: Recorder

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
    __hash__ = object.__hash__
    __index__ = __int__ = __float__ = __array__ = item = _needs_number

    def __pow__(self, exponent: Any) -> Any:
        return call("pow", self, exponent)

    def __matmul__(self, other: Any) -> Any:
        return call("dot", self, other)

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

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "where":  # the method takes its arguments in another order than the function
            return lambda condition, other: call("where", condition, self, other)
        if name.rstrip("_") not in ELEMENTWISE and name not in _OTHERS:
            raise _MissingMethodError(*unknown_error(name).args)
        if name.endswith("_"):
            raise _MissingMethodError(*trace_error(f"uses `{name}` in place", f"Use `{name[:-1]}`.").args)
        return functools.partial(call, name, self)

    @property
    def device(self) -> Any:
        return self.recorder.device

    @property
    def dtype(self) -> Any:
        name = {Type.BOOL: "bool", Type.INT: "int64", Type.FLOAT: "float32"}[np.ravel(self.recorder.lift(self))[0].type]
        is_torch = type(self.device).__module__ == "torch"
        return getattr(sys.modules["torch"], name) if is_torch else NUMPY.dtype(name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        bare = name.strip("_")
        if name.startswith("__") and bare not in ELEMENTWISE and (bare[1:] in ELEMENTWISE or bare == "rmatmul"):
            bare, args = bare[1:], args[::-1] if bare[0] == "r" else args  # __rsub__ is reflected; __iand__ is not
        if name == "where" and "Tensor" in function.__qualname__:
            args = (args[1], args[0], *args[2:])
        return call(bare, *args, **(kwargs or {}))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call(function.__name__, *args, **kwargs)


class _MissingMethodError(TraceError, AttributeError):
    """Also an AttributeError, for libraries that probe with `hasattr`."""


class Value(Symbolic):
    """One number per pair."""

    __slots__ = ("node",)
    shape, ndim = (), 0

    def __init__(self, recorder: Recorder, node: Node) -> None:
        self.recorder, self.node = recorder, node


class Block(Symbolic):
    """A few numbers per pair: a captured array with axes still to index, or what was computed from one."""

    __slots__ = ("_source",)

    def __init__(self, recorder: Recorder, source: np.ndarray | tuple[Array, tuple[Node | slice, ...]]) -> None:
        self.recorder, self._source = recorder, source

    @property
    def shape(self) -> tuple[int, ...]:
        if isinstance(self._source, np.ndarray):
            return self._source.shape
        array, index = self._source
        sizes = zip(index, self.recorder.arrays[array.slot].shape, strict=True)
        return tuple(len(range(size)[i]) for i, size in sizes if isinstance(i, slice))

    @property
    def ndim(self) -> int:
        source = self._source
        return source.ndim if isinstance(source, np.ndarray) else sum(isinstance(i, slice) for i in source[1])

    @property
    def nodes(self) -> np.ndarray:
        if isinstance(self._source, np.ndarray):
            return self._source
        if not 0 < math.prod(self.shape) <= MAX_SHORT_AXES:
            raise trace_error(
                f"uses an array of shape {self.shape} as a whole",
                f"Index it down to one value, as in array[b, q_idx]. Axes left whole may hold 1 to {MAX_SHORT_AXES}.",
            )
        array, index = self._source
        sizes = zip(index, self.recorder.arrays[array.slot].shape, strict=True)
        choices = [[const(j) for j in range(size)[i]] if isinstance(i, slice) else [i] for i, size in sizes]
        reads = [make(Op.READ, ARRAY_TYPES[array.dtype], at, array) for at in itertools.product(*choices)]
        return np.array(reads, object).reshape(self.shape)

    def __iter__(self) -> Iterator[Any]:
        return map(self.recorder.wrap, self.nodes)

    def __getitem__(self, key: Any) -> Any:
        keys = list(key) if isinstance(key, tuple) else [key]
        ndim, count = self.ndim, sum(x is not None and x is not ... for x in keys)
        if count > ndim:
            raise IndexError(*trace_error(f"gives {count} indices to an array of {ndim} axes", "Drop some.").args)
        is_open = not isinstance(self._source, np.ndarray) and all(
            i == slice(None) for i in self._source[1] if isinstance(i, slice)
        )
        if not is_open or any(x is None for x in keys):
            return self._pick(keys)
        at = next((i for i, x in enumerate(keys) if x is ...), len(keys))
        keys[at : at + 1] = [slice(None)] * (ndim - count)
        if any(type(x) is Block or (is_array(x) and x.ndim) for x in keys):  # one read per element of the index
            return self.recorder.elementwise(lambda *nodes: self._read(list(nodes)).node, *keys)
        return self._read([x if isinstance(x, slice) else self.recorder.lift(x) for x in keys])

    def _read(self, keys: list[Any]) -> Any:
        array, index = self._source
        if wrong := [x.type.value for x in keys if type(x) is Node and x.type is not Type.INT]:
            raise trace_error(f"indexes an array with a {wrong[0]}", "Make it an integer first: use `//`, or cast it.")
        return self.recorder.read(array, tuple(keys.pop(0) if isinstance(i, slice) else i for i in index))

    def _pick(self, keys: list[Any]) -> Any:
        if any(isinstance(x, Symbolic) for x in keys):
            raise trace_error("indexes a computed array with a traced value", "Index the captured array first.")
        return self.recorder.wrap(self.nodes[tuple(keys)])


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
        return tuple(self.array.shape)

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


def recorder_of(args: Any) -> Recorder | None:
    for x in args:
        if found := x.recorder if isinstance(x, Symbolic) else isinstance(x, tuple | list) and recorder_of(x):
            return found
    return None


def unknown_error(name: str) -> TraceError:
    return trace_error(
        f"uses `{name}`, which cannot run in a kernel",
        "Compute that part outside the function and index the resulting array, or spell it with: + - * / // % **, "
        "comparisons, & | ^ ~ << >>, where, abs, minimum, maximum, clamp, casts, exp, exp2, log, log2, sqrt, rsqrt, "
        "tanh, sigmoid, silu, relu, gelu, erf, softplus, sin, cos, tan, floor, and any, all, sum or dot on short axes.",
    )


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """The operation of that name, on arguments of which at least one is traced."""
    recorder = recorder_of(args) or recorder_of(kwargs.values())
    assert recorder is not None
    operation = _OTHERS.get(name) or ELEMENTWISE.get(name)
    if operation is None:
        raise unknown_error(name)
    try:
        return (
            operation(recorder, *args, **kwargs)
            if name in _OTHERS
            else recorder.elementwise(operation, *args, **kwargs)
        )
    except TypeError as error:
        try:
            inspect.signature(operation).bind(*[recorder][: name in _OTHERS], *args, **kwargs)
        except TypeError:
            raise trace_error(f"calls `{name}` with arguments that a kernel cannot honour", f"It {error}.") from None
        raise


def _type_of(x: Any) -> Type | None:
    """The type that a value, an array or a dtype stands for; None for anything else, such as a device."""
    if isinstance(x, Symbolic):
        return np.ravel(x.recorder.lift(x))[0].type  # type: ignore[no-any-return]
    name = dtype_name(x.dtype if is_array(x) else x)
    return ARRAY_TYPES.get({"int": "int64", "float": "float64"}.get(name, name))


def _to(recorder: Recorder, x: Any, *targets: Any, **options: Any) -> Any:
    """Every integer dtype means 64 bits, and every float dtype the precision of scores."""
    type = next(filter(None, map(_type_of, (*targets, options.get("dtype")))), None)
    return recorder.elementwise(lambda node: operations.convert(node, type or node.type), x)


def _filled(recorder: Recorder, like: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Any:
    return _to(recorder, fill_value, dtype, like)


def _reduction(name: str) -> Callable[..., Any]:
    def reduce(recorder: Recorder, x: Any, dim: Any = None, axis: Any = None) -> Any:
        nodes = np.asarray(recorder.lift(x), object)
        chosen = dim if axis is None else axis
        axes = range(nodes.ndim) if chosen is None else np.atleast_1d(chosen).tolist()
        rows = np.moveaxis(nodes, axes, range(len(axes)))
        rows = rows.reshape(-1, *rows.shape[len(axes) :])
        return recorder.wrap(np.frompyfunc(lambda *row: operations.reduce(name, row), len(rows), 1)(*rows)
                             if rows.ndim > 1 else operations.reduce(name, rows))  # fmt: skip

    return reduce


def _extreme(name: str) -> Callable[..., Any]:
    """`torch.min(a, b)` is elementwise, and `min` of one array is a reduction."""

    def extreme(recorder: Recorder, x: Any, other: Any = None, *, axis: Any = None) -> Any:
        if other is None:
            return call(f"a{name}", x, axis=axis)
        if type(other) is int and x.ndim:
            raise trace_error(f"takes `{name}` along an axis", f"Use `a{name}`, which gives the values alone.")
        return call(f"{name}imum", x, other)

    return extreme


def _power(recorder: Recorder, base: Any, exponent: Any) -> Any:
    if type(exponent) in (int, float) and abs(exponent) <= MAX_LITERAL_EXPONENT and exponent == int(exponent):
        base = _to(recorder, base, float) if type(exponent) is float else base
        return recorder.elementwise(lambda node: operations.repeated_product(node, int(exponent)), base)
    if type(exponent) is float and exponent == 0.5:
        return call("sqrt", base)
    return recorder.elementwise(operations.power, base, exponent)


def _dot(recorder: Recorder, a: Any, b: Any) -> Any:
    if (a.ndim, b.ndim) != (1, 1):
        raise trace_error("multiplies matrices", "Only two short vectors can be multiplied; use `*` and `sum`.")
    return call("sum", call("mul", a, b))


def _getitem(recorder: Recorder, array: Any, key: Any) -> Any:
    whole = array if isinstance(array, Symbolic) else recorder.whole(array)
    if type(whole) is not Block:
        raise IndexError(*trace_error("indexes an array that has no axes", "Use it as it is.").args)
    return whole[key]


def _embedding(recorder: Recorder, input: Any, weight: Any, norm_type: float = 2.0, **options: Any) -> Any:
    if unusual := [name for name, value in options.items() if value is not None and value is not False]:
        raise trace_error(f"reads an embedding that has `{unusual[0]}`", "Index its `weight` instead.")
    return _getitem(recorder, weight, input)


_OTHERS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(name) for name in REDUCTIONS},
    **dict.fromkeys(("to", "astype", "type", "type_as"), _to),
    **dict.fromkeys(("dot", "matmul", "inner", "vdot"), _dot),
    **dict.fromkeys(("pow", "power"), _power),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "getitem": _getitem,
    "embedding": _embedding,
    "unsqueeze": lambda recorder, x, dim: recorder.wrap(np.expand_dims(np.asarray(recorder.lift(x), object), dim)),
    "rsub": lambda recorder, x, other: call("sub", other, x),
    "stack": lambda recorder, values: recorder.wrap(np.array([recorder.lift(x) for x in values], object)),
    "full_like": _filled,
    "zeros_like": lambda recorder, like, **options: _filled(recorder, like, False, **options),
    "ones_like": lambda recorder, like, **options: _filled(recorder, like, True, **options),
    "new_full": lambda recorder, like, size, fill_value, **options: _filled(recorder, like, fill_value, **options),
    "new_zeros": lambda recorder, like, size, **options: _filled(recorder, like, False, **options),
    "new_ones": lambda recorder, like, size, **options: _filled(recorder, like, True, **options),
}
