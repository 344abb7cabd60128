"""From a jaxpr to an expression, with `//`, `%` and indexing folded back to what the user wrote."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from attnloom.arrays import dtype_name
from attnloom.expr import operations
from attnloom.expr.diagnostics import Place, blaming, trace_error
from attnloom.expr.nodes import ARRAY_TYPES, Node, Op, Type, const, maximum, minimum, where
from attnloom.expr.operations import ELEMENTWISE
from attnloom.expr.values import Block, Recorder, Value, call, unknown_error
from attnloom.frontends.jax.views import REARRANGEMENTS, ZERO, Index, View, choose, elementwise

# One of our own operations inside a jaxpr: `index`, a read of a `table`, or a stock mask or score.
DEFERRED = Primitive("attnloom_deferred")
DEFERRED.def_abstract_eval(lambda *args, operation, shape, dtype: jax.core.ShapedArray(shape, dtype))

_SAME_NAME = (
    "add sub mul neg abs sign square lt le gt ge eq ne and or xor "
    "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh erf sin cos tan floor ceil"
)
_OPERATIONS: dict[str, Callable[..., Node]] = {
    **{name: ELEMENTWISE[name] for name in _SAME_NAME.split()},
    **dict.fromkeys(("copy", "pvary", "reshard", "sharding_constraint", "name"), lambda x: x),
    "add_any": operations.plus,
    "min": operations.least,
    "max": operations.greatest,
    "not": operations.invert,
    "rem": ELEMENTWISE["fmod"],
    "div": lambda a, b: ELEMENTWISE["div"](a, b, "trunc" if a.type is Type.INT else None),
    "erfc": lambda x: 1 - operations.erf(x),
    "logistic": operations.sigmoid,
    "is_finite": ELEMENTWISE["isfinite"],
    "shift_left": operations.shift_left,
    "shift_right_arithmetic": operations.shift_right,
    "clamp": lambda low, x, high: operations.clamp(x, low, high),
    "select_n": choose,
}
# JAX's own functions that expand to something looser for bounds, or that have a derivative of their own.
_WHOLE_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "floor_divide": operations.floor_divide,
    "remainder": operations.remainder,
    "relu": operations.relu,
    "softplus": operations.softplus,
}
_CALLS = ("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "checkpoint", "remat2", "custom_jvp_call")
_JAX_FOLDER, _OUR_FOLDER = (os.path.dirname(file) + os.sep for file in (jax.__file__, __file__.split("frontends")[0]))


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float)


def _known(x: Any) -> Any:
    """A literal as a Python number, and a NumPy array without the subclass that JAX may have given it."""
    if isinstance(x, jax.Array):
        return x
    array = np.asarray(x)
    if array.ndim:
        return array
    return float(array) if jnp.issubdtype(array.dtype, jnp.floating) else array.item()


def _place(equation: Any) -> Place | None:
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    users = (frame for frame in frames if not frame.file_name.startswith((_JAX_FOLDER, _OUR_FOLDER)))
    return next((Place(x.function_name.rpartition(".")[2], x.file_name, x.line_num) for x in users), None)


# JAX gives these a rule only for accuracy. Another rule may differ from the derivative, as a straight-through one does.
_PLAIN_DERIVATIVES = ("relu", "relu6", "logaddexp", "logaddexp2", "logit", "log1mexp")


def _is_from_jax(program: Any) -> bool:
    return _JAX_FOLDER in (program.debug_info.func_src_info or "")


class Translator:
    """A value is a `View` if it depends on the function's arguments; else a number or an array, which JAX computes."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._as_written: dict[tuple[Node, int], Node] = {}  # by an index made safe for an axis of that size

    def result(self, closed: Any, leaves: Sequence[Node]) -> Any:
        (value,) = self._run(closed, [View.single(leaf) for leaf in leaves], is_outermost=True)
        return self._stand_in(value)

    def _run(self, closed: Any, args: Sequence[Any], is_outermost: bool = False) -> list[Any]:
        program = getattr(closed, "jaxpr", closed)
        values = dict(zip(program.constvars, map(_known, getattr(closed, "consts", ())), strict=True))
        values.update(zip(program.invars, args, strict=True))

        def read(variable: Any) -> Any:
            return _known(variable.val) if isinstance(variable, Literal) else values[variable]

        for equation in program.eqns:
            # JAX caches the programs of inner functions, with the places of whoever called them first.
            with blaming(functools.partial(_place, equation) if is_outermost else None):
                results = self._equation(equation, [read(x) for x in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [read(x) for x in program.outvars]

    def _equation(self, equation: Any, args: list[Any]) -> Sequence[Any]:
        name, parameters = equation.primitive.name, equation.params
        if equation.primitive is DEFERRED:
            return [self._deferred(parameters["operation"], args)]
        if not any(isinstance(x, View) for x in args) and not _has_deferred(equation):
            return _computed(equation, args)
        if name in _CALLS:
            return self._call(equation, args)
        if name == "cond":
            which, branches = self._view(args[0]), [self._run(x, args[1:]) for x in parameters["branches"]]
            return [elementwise(choose, [which, *map(self._view, cases)]) for cases in zip(*branches, strict=True)]
        if name == "pow" and _is_number(args[1]):
            return [self._power(args[0], args[1])]
        views, kind = [self._view(x) for x in args], equation.outvars[0].aval
        if operation := _OPERATIONS.get(name) or _special(name, parameters, kind.dtype):
            return [elementwise(operation, views)]
        if name == "integer_pow":
            return [self._power(views[0], parameters["y"])]
        if rule := REARRANGEMENTS.get(name) or {"dynamic_slice": self._sliced, "gather": self._gathered}.get(name):
            parameters = {key: value for key, value in parameters.items() if key != "shape"}
            return [View.of(kind.shape, lambda index: rule(index, kind.shape, *views, **parameters))]
        raise unknown_error(name)

    def _call(self, equation: Any, args: list[Any]) -> Sequence[Any]:
        closed = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        program = getattr(closed, "jaxpr", closed)
        name = program.debug_info.func_name
        if name in _WHOLE_FUNCTIONS and _is_from_jax(program):
            return [elementwise(_WHOLE_FUNCTIONS[name], [self._view(x) for x in args])]
        if equation.primitive.name == "custom_jvp_call" and not (name in _PLAIN_DERIVATIVES and _is_from_jax(program)):
            raise trace_error(f"calls `{name}`, which has a derivative of its own", "Call the plain function.")
        return self._run(closed, args)

    def _power(self, base: View, exponent: float) -> View:
        return elementwise(lambda node: call("pow", Value(self.recorder, node), exponent).node, [base])

    def _view(self, value: Any) -> View:
        if isinstance(value, View):
            return value
        if _is_number(value):
            return View.single(self.recorder.lift(value))
        return self._view_of(self.recorder.whole(value), is_whole=True)

    def _view_of(self, value: Value | Block, is_whole: bool = False) -> View:
        """Only a whole captured array is sure to take traced indices."""
        if isinstance(value, Value):
            return View.single(value.node)

        def at(index: Index) -> Node:
            written = (self._as_written.get(pair, pair[0]) for pair in zip(index, value.shape, strict=True))
            keys = (i.attr if i.op is Op.CONST and not is_whole else Value(self.recorder, i) for i in written)
            return value[tuple(keys)].node  # type: ignore[no-any-return]

        return View.of(value.shape, at)

    def _stand_in(self, value: Any) -> Any:
        return self.recorder.wrap(value.nodes()) if isinstance(value, View) else value

    def _deferred(self, operation: Callable[..., Any], args: list[Any]) -> Any:
        result = operation(*map(self._stand_in, args))
        return self._view_of(result) if isinstance(result, Value | Block) else _known(result)

    def _number(self, node: Node) -> Any:
        is_scalar = node.op is Op.SCALAR
        return self.recorder.scalars[node.attr.slot] if is_scalar else node.attr if node.op is Op.CONST else None

    def _start(self, start: Node, size: int, width: int) -> Node:
        """Where a slice of `width` entries begins on an axis of `size`. JAX clamps it."""
        if width == size and width != 1:
            return ZERO
        if (number := self._number(start)) is not None:
            return const(min(max(number, 0), size - width))
        safe = minimum(maximum(start, 0), size - width)
        if width == 1 and (index := self._unwrapped(start, size)):
            safe = minimum(maximum(where(index < 0, index + size, index), 0), size - 1) if size > 1 else safe
            self._as_written[safe, size] = index  # a read wraps and clamps by itself, and checks a bare index
        return safe

    def _unwrapped(self, start: Node, size: int) -> Node | None:
        """The `i` of `where(i < 0, i + size, i)`."""
        if start.op is not Op.WHERE:
            return None
        test, wrapped, index = start.args
        is_match = all(
            node.op is op and node.args[0] is index and self._number(node.args[1]) == number
            for node, op, number in ((test, Op.LT, 0), (wrapped, Op.ADD, size))
        )
        return index if is_match else None

    def _sliced(self, index: Index, shape: Any, x: View, *starts: View, **_: Any) -> Node:
        firsts = map(self._start, (start.at(()) for start in starts), x.shape, shape)
        return x.at(tuple(map(_sum, firsts, index)))

    def _gathered(self, index: Index, shape: Any, x: View, starts: View, **parameters: Any) -> Node:
        axes, widths = parameters["dimension_numbers"], parameters["slice_sizes"]
        outer = [i for axis, i in enumerate(index) if axis not in axes.offset_dims]
        within = (index[axis] for axis in axes.offset_dims)
        dropped = (*axes.collapsed_slice_dims, *axes.operand_batching_dims)
        place = [ZERO if axis in dropped else next(within) for axis in range(len(x.shape))]
        for axis, source in zip(axes.operand_batching_dims, axes.start_indices_batching_dims, strict=True):
            place[axis] = outer[source]
        is_inside = const(True)
        for column, axis in enumerate(axes.start_index_map):
            start = starts.at((*outer, const(column)))
            is_inside &= (start >= 0) & (start <= x.shape[axis] - widths[axis])
            place[axis] = _sum(self._start(start, x.shape[axis], widths[axis]), place[axis])
        value = x.at(tuple(place))
        if parameters["mode"] is not jax.lax.GatherScatterMode.FILL_OR_DROP:
            return value
        return where(is_inside, value, const(_known(parameters["fill_value"]), value.type))


def _sum(a: Node, b: Node) -> Node:
    return const(a.attr + b.attr) if a.op is b.op is Op.CONST else a + b


def _special(name: str, parameters: dict[str, Any], dtype: Any) -> Callable[..., Node] | None:
    """The elementwise operations whose meaning depends on a parameter or a dtype."""
    type = Type.INT if jnp.issubdtype(dtype, jnp.integer) else ARRAY_TYPES.get(dtype_name(dtype))
    if name == "convert_element_type" and type:
        return lambda x: operations.convert(x, type)
    if name == "round" and parameters["rounding_method"] is jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return operations.round_
    if name == "shift_right_logical" and jnp.issubdtype(dtype, jnp.unsignedinteger):
        return operations.shift_right
    return operations.power if name == "pow" else None


def _has_deferred(equation: Any) -> bool:
    if equation.primitive.name not in _CALLS:
        return False
    program = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return any(x.primitive is DEFERRED or _has_deferred(x) for x in program.eqns)


def _computed(equation: Any, args: list[Any]) -> list[Any]:
    """An equation that no pair matters to. JAX runs or stages it, and so differentiates it too."""
    kinds = [x.aval for x in equation.outvars]
    is_plain = all(map(_is_number, args)) and not any(kind.shape for kind in kinds)
    if is_plain and equation.primitive.name == "convert_element_type":
        return [{Type.BOOL: bool, Type.INT: int}.get(ARRAY_TYPES.get(dtype_name(kinds[0].dtype)), float)(args[0])]  # type: ignore[arg-type]
    given = [np.asarray(x, v.aval.dtype) if _is_number(x) else x for x, v in zip(args, equation.invars, strict=True)]
    primitive = equation.primitive
    with jax.ensure_compile_time_eval() if is_plain else contextlib.nullcontext():
        results = primitive.bind(*given, **primitive.get_bind_params(equation.params))
    results = results if primitive.multiple_results else [results]
    return [_known(np.asarray(x)) if is_plain else x for x in results]
