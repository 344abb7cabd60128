"""From a jaxpr to an expression, with `//`, `%` and indexing folded back to what the user wrote."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from attnloom.arrays import dtype_name
from attnloom.expr import custom, views
from attnloom.expr.diagnostics import Place, blaming, trace_error, unknown_error
from attnloom.expr.dispatch import call
from attnloom.expr.nodes import ARRAY_TYPES, INT_RANGES, READ_TYPES, Node, Op, Type, const, maximum, minimum, where
from attnloom.expr.operations import convert, select
from attnloom.expr.recorder import Recorder
from attnloom.expr.values import Symbolic
from attnloom.expr.views import ZERO, Index, View, elementwise
from attnloom.frontends.jax.rules import ON_VIEWS, WHOLE_FUNCTIONS, choose, on_nodes

# One of our own operations inside a jaxpr: `index`, a read of a `table`, or a stock mask or score.
DEFERRED = Primitive("attnloom_deferred")
DEFERRED.def_abstract_eval(lambda *args, operation, shape, dtype: jax.core.ShapedArray(shape, dtype))

_CALLS = (
    "jit",
    "pjit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "checkpoint",
    "remat2",
    "custom_jvp_call",
    "custom_vjp_call",
)
_CASTS = ("astype", "asarray", "array", "convert_element_type", "call__", "full_like")
_JAX_FOLDER, _OUR_FOLDER = (os.path.dirname(file) + os.sep for file in (jax.__file__, __file__.split("frontends")[0]))


def _is_number(x: Any) -> bool:
    return type(x) in (bool, int, float)


def _known(x: Any) -> Any:
    """A literal as a Python number, and a NumPy array without the subclass that JAX may have given it."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, float):  # it may know a dtype that JAX has not yet rounded it to
        return float(x)
    array = np.asarray(x)
    if array.ndim:
        return array
    return float(array) if jnp.issubdtype(array.dtype, jnp.floating) else array.item()


def _place(equation: Any) -> Place | None:
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    users = (frame for frame in frames if not frame.file_name.startswith((_JAX_FOLDER, _OUR_FOLDER)))
    return next((Place(x.function_name.rpartition(".")[2], x.file_name, x.line_num) for x in users), None)


def _is_explicit(equation: Any) -> bool:
    """Whether the user asked for this conversion. JAX also converts to promote, and inside its own functions."""
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    inner = itertools.takewhile(lambda frame: frame.file_name.startswith((_JAX_FOLDER, _OUR_FOLDER)), frames)
    names = [frame.function_name for frame in inner if not frame.function_name.endswith("meth")]
    return bool(names) and names[-1].rpartition(".")[2].lstrip("_") in _CASTS and not names[-1].startswith("ufunc")


def _is_from_jax(program: Any) -> bool:
    return _JAX_FOLDER in (program.debug_info.func_src_info or "")


class Translator:
    """A value is a `View` if it depends on the function's arguments; else a number or an array, which JAX computes."""

    def __init__(self, recorder: Recorder, differentiates: bool = True) -> None:
        self.recorder, self._differentiates = recorder, differentiates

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
        if name == "call_hi_primitive":
            return self._expanded(equation, args)
        if name == "cond":
            which, branches = self._view(args[0]), [self._run(x, args[1:]) for x in parameters["branches"]]
            return [elementwise(choose, which, *map(self._view, cases)) for cases in zip(*branches, strict=True)]
        if name.startswith(("random_", "threefry", "rng_")):
            raise trace_error("draws random numbers for each pair", "To drop pairs at random, pass `dropout`.")
        if name == "scan":
            return self._scan(equation, args)
        if name == "integer_pow" or (name == "pow" and _is_number(args[1]) and args[1] != 0.5):
            power = call("pow", self.recorder.wrap(args[0]), parameters["y"] if name == "integer_pow" else args[1])
            return [self._view(power)]
        operands, kind = [self._view(x) for x in args], equation.outvars[0].aval
        if name in ("convert_element_type", "bitcast_convert_type"):
            return [self._converted(equation, operands[0])]
        if operation := on_nodes(name, parameters, kind.dtype):
            return [elementwise(operation, *operands)]
        if name in ON_VIEWS:
            result = ON_VIEWS[name](
                kind.shape, *operands, **{key: x for key, x in parameters.items() if key != "shape"}
            )
            if result is not None:
                return result if isinstance(result, list) else [result]
        reads: dict[str, Callable[..., Node]] = {
            "dynamic_slice": self._sliced,
            "gather": self._gathered,
            "dynamic_update_slice": self._updated,
        }
        if rule := reads.get(name):
            return [View.of(kind.shape, lambda index: rule(index, kind.shape, *operands, **parameters))]
        raise unknown_error(name)

    def _converted(self, equation: Any, x: View) -> View:
        source, dtype = str(equation.invars[0].aval.dtype), str(equation.outvars[0].aval.dtype)
        is_of_bits = equation.primitive.name == "bitcast_convert_type"
        if is_of_bits and (source.lstrip("u") != dtype.lstrip("u") or dtype not in INT_RANGES):
            raise trace_error(f"reads the bits of a {source} as a {dtype}", "Use arithmetic, or a cast.")
        if is_of_bits or _is_explicit(equation):
            return self._view(_cast(self.recorder.wrap(x), dtype))
        type = Type.INT if dtype == "uint64" else READ_TYPES.get(dtype)
        if type is None:
            raise unknown_error(dtype)
        # Arithmetic is at least float32 or int64, so a promotion never narrows.
        return x if type.is_float and x.first.type is Type.DOUBLE else elementwise(lambda y: convert(y, type), x)

    def _call(self, equation: Any, args: list[Any]) -> Sequence[Any]:
        closed = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        program = getattr(closed, "jaxpr", closed)
        name = program.debug_info.func_name
        if name in WHOLE_FUNCTIONS and _is_from_jax(program):
            return [elementwise(WHOLE_FUNCTIONS[name], *map(self._view, args))]
        results = self._run(closed, args)
        return self._ruled(name, equation, args, results) if equation.primitive.name.startswith("custom_") else results

    def _expanded(self, equation: Any, args: list[Any]) -> Sequence[Any]:
        """Newer releases of JAX record `searchsorted`, `einsum` and others whole, and take them apart when lowering."""
        name = type(equation.params["_prim"]).__name__
        kinds = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
        program = jax.make_jaxpr(lambda *x: equation.primitive.to_lojax(*x, **equation.params))(*kinds)
        results = self._run(program, args)
        return self._ruled(name, equation, args, results) if name.startswith("Custom") else results

    def _ruled(self, name: str, equation: Any, args: list[Any], results: list[Any]) -> Sequence[Any]:
        if not self._differentiates:
            return results
        outputs = [self._view(x) for x in results]
        try:
            return self._with_rule(equation, args, outputs)
        except Exception as error:
            warnings.warn(custom.fallback_warning(name, error), stacklevel=2)
            return outputs

    def _with_rule(self, equation: Any, args: list[Any], outputs: list[View]) -> list[View]:
        """JAX transposes a custom rule of either kind into a program from the results' gradients to the operands'."""
        primitive, kinds = equation.primitive, [x.aval for x in (*equation.invars, *equation.outvars)]
        count, constants = len(args), equation.params.get("num_consts", 0)
        is_float = [jnp.issubdtype(kind.dtype, jnp.floating) for kind in kinds]
        varied = [place for place in range(constants, count) if is_float[place] and not _is_number(args[place])]

        def transposed(*values: Any) -> Any:
            def forward(*moving: Any) -> Any:
                operands = [*(dict(enumerate(values[:count])) | dict(zip(varied, moving, strict=True))).values()]
                results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
                return list(itertools.compress(results, is_float[count:]))

            pull_back = jax.vjp(forward, *(values[place] for place in varied))[1]
            return pull_back(list(itertools.compress(values[count:], is_float[count:])))

        program = jax.make_jaxpr(transposed)(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in kinds))

        def pull_back(gradients: list[View]) -> list[View]:
            plain = Translator(self.recorder, differentiates=False)  # a rule may call the function that it is for
            return [self._view(x) for x in plain._run(program, [*args, *gradients])]

        return custom.with_backward(outputs, [self._view(args[x]) for x in varied], pull_back, self.recorder.scalars)

    def _scan(self, equation: Any, args: list[Any]) -> Sequence[Any]:
        """Written out, as `searchsorted` and `fori_loop` need. What it carries has the same rank in and out."""
        closed, length, reverse = (equation.params[key] for key in ("jaxpr", "length", "reverse"))
        program = getattr(closed, "jaxpr", closed)
        if not 0 < length <= views.MAX_WRITTEN_OUT:
            raise trace_error(f"loops {length} times", f"A loop may take 1 to {views.MAX_WRITTEN_OUT} steps.")
        whole, carried = (
            sum(len(x.aval.shape) == len(y.aval.shape) for x, y in zip(outer, inner, strict=True))
            for outer, inner in ((equation.invars, program.invars), (equation.outvars, program.outvars))
        )
        carry, rows = args[whole - carried : whole], []
        for number in range(length)[:: -1 if reverse else 1]:
            parts = [views.gather(self._view(x), [0], [View.single(const(number))], 0) for x in args[whole:]]
            results = self._run(closed, [*args[: whole - carried], *carry, *parts])
            carry = results[:carried]
            rows.append([self._view(x) for x in results[carried:]])
        return [*carry, *(views.stack(column[:: -1 if reverse else 1]) for column in zip(*rows, strict=True))]

    def _view(self, value: Any) -> View:
        return self.recorder.view(value)

    def _stand_in(self, value: Any) -> Any:
        return self.recorder.wrap(value) if isinstance(value, View) else value

    def _deferred(self, operation: Callable[..., Any], args: list[Any]) -> Any:
        result = operation(*map(self._stand_in, args))
        return self._view(result) if isinstance(result, Symbolic) else _known(result)

    def _number(self, node: Node) -> Any:
        is_scalar = node.op is Op.SCALAR
        return self.recorder.scalars[node.attr.slot] if is_scalar else node.attr if node.op is Op.CONST else None

    def _start(self, start: Node, size: int, width: int) -> Node:
        """Where a slice of `width` entries begins on an axis of `size`. JAX clamps it."""
        if width == size and width != 1:
            return ZERO
        if (number := self._number(start)) is not None:
            return const(min(max(number, 0), size - width))
        if width == 1 and (index := self._unwrapped(start, size)):
            return self.recorder.inside(index, size)
        return minimum(maximum(start, 0), int(size) - width)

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

    def _updated(self, index: Index, shape: Any, x: View, update: View, *starts: View, **_: Any) -> Node:
        firsts = map(self._start, (start.at(()) for start in starts), x.shape, update.shape)
        within = [i - first for i, first in zip(index, firsts, strict=True)]
        new = update.at(tuple(map(views.clipped, within, map(int, update.shape))))
        return select(_is_inside(within, update.shape), new, x.at(index))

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
            is_inside &= (start >= 0) & (start <= int(x.shape[axis]) - widths[axis])
            place[axis] = _sum(self._start(start, x.shape[axis], widths[axis]), place[axis])
        value = x.at(tuple(place))
        if parameters["mode"] is not jax.lax.GatherScatterMode.FILL_OR_DROP:
            return value
        return where(is_inside, value, const(_known(parameters["fill_value"]), value.type))


def _is_inside(index: Sequence[Node], shape: Sequence[int]) -> Node:
    tests = ((i >= 0) & (i < int(size)) for i, size in zip(index, shape, strict=True))
    return functools.reduce(Node.__and__, tests, const(True))


def _sum(a: Node, b: Node) -> Node:
    return const(a.attr + b.attr) if a.op is b.op is Op.CONST else a + b


def _cast(x: Any, dtype: Any) -> Any:
    """A float saturates at the limits of an integer dtype, where torch's would wrap."""
    if x.kind.is_float and (name := str(np.dtype(dtype))) in INT_RANGES:
        x = x.long().clamp(*INT_RANGES[name])
    return x.astype(dtype)


def _has_deferred(equation: Any) -> bool:
    if equation.primitive.name not in _CALLS:
        return False
    program = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return any(x.primitive is DEFERRED or _has_deferred(x) for x in program.eqns)


def _computed(equation: Any, args: list[Any]) -> list[Any]:
    """An equation that no pair matters to. JAX runs or stages it, and so differentiates it too."""
    kinds = [x.aval for x in equation.outvars]
    is_plain = all(map(_is_number, args)) and all(not x.shape and isinstance(x.dtype, np.dtype) for x in kinds)
    if is_plain and equation.primitive.name == "convert_element_type":
        return [{Type.BOOL: bool, Type.INT: int}.get(ARRAY_TYPES.get(dtype_name(kinds[0].dtype)), float)(args[0])]  # type: ignore[arg-type]
    given = [np.asarray(x, v.aval.dtype) if _is_number(x) else x for x, v in zip(args, equation.invars, strict=True)]
    primitive = equation.primitive
    with jax.ensure_compile_time_eval() if is_plain else contextlib.nullcontext():
        results = primitive.bind(*given, **primitive.get_bind_params(equation.params))
    results = results if primitive.multiple_results else [results]
    return [_known(np.asarray(x)) if is_plain else x for x in results]
