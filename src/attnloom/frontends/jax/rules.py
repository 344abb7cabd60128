"""What each of JAX's primitives makes of its operands, as far as that needs no more than them and its parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from attnloom.expr import operations as ops
from attnloom.expr import views
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.nodes import Node, Op, Type, const, equal, narrow, where
from attnloom.expr.numpy_functions import running_logsumexp
from attnloom.expr.views import View


def choose(which: Node, *cases: Node) -> Node:
    """`select_n`: the case with that number, where False is 0."""
    if len(cases) == 2 and which.low == 0 and which.high == 1:
        return ops.select(which, cases[1], cases[0])
    found = cases[0]
    for number, case in enumerate(cases[1:], 1):
        found = ops.select(equal(which, number), case, found)
    return found


@ops.operation
def _abs(x: Node) -> Node:
    """Its slope at 0 is 1, unlike torch's."""
    size = ops.absolute(x)
    return ops.with_slopes(size, (x, where(x >= 0, const(1.0, x.type), -1))) if x.type.is_float else size


@ops.operation
def _clamp(low: Node, x: Node, high: Node) -> Node:
    """At a limit there is no gradient."""
    low, x, high = ops.numbers(low, x, high)
    value = ops.least(ops.greatest(x, low), high)
    if not x.type.is_float:
        return value
    takers = (x, (low < x) & (x < high)), (low, (x < low) & (low < high)), (high, high < x)
    return ops.with_slopes(value, *((own, ops.convert(is_taken, x.type)) for own, is_taken in takers))


def _round_away(x: Node) -> Node:
    return ops.select(equal(abs(x - ops.trunc(x)), 0.5), ops.trunc(x) + ops.sign(x), ops.round_(x))


_SAME_NAME = (
    "add sub mul neg square lt le gt ge eq ne and or xor pow exp exp2 expm1 log log2 log1p sqrt rsqrt cbrt logistic "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc erf_inv lgamma digamma floor ceil "
    "is_finite shift_left shift_right_arithmetic stop_gradient"
)
_ON_NODES: dict[str, Callable[..., Node]] = {
    **{name: ELEMENTWISE[name] for name in _SAME_NAME.split()},
    **dict.fromkeys(("copy", "pvary", "reshard", "sharding_constraint", "name", "device_put"), lambda x: x),
    "add_any": ops.plus,
    "abs": _abs,
    "sign": lambda x: ops.select(ops.is_nan(x), x, ops.sign(x)),
    "min": ops.least,
    "max": ops.greatest,
    "rem": ops.fmod,
    "div": lambda a, b: ops.divide(a, b) if a.type.is_float or b.type.is_float else ops.truncating_divide(a, b),
    "lt_to": views.precedes,
    "le_to": lambda a, b: ~views.precedes(b, a),
    "eq_to": lambda a, b: ops.equals(a, b) | ops.is_nan(a) & ops.is_nan(b),
    "clamp": _clamp,
    "select_n": choose,
}


def on_nodes(name: str, parameters: dict[str, Any], dtype: Any) -> Callable[..., Node] | None:
    """The rule of an elementwise primitive whose result has that dtype."""
    dtype = str(dtype)

    def unsigned(x: Node) -> Node:
        return x if dtype.endswith("64") else narrow(x, f"uint{np.dtype(dtype).itemsize * 8}")

    match name:
        case "not":
            return functools.partial(ops.invert, dtype=dtype)
        case "round":
            is_to_even = parameters["rounding_method"] is jax.lax.RoundingMethod.TO_NEAREST_EVEN
            return ops.round_ if is_to_even else ops.operation(_round_away)
        case "reduce_precision":
            bits = parameters["exponent_bits"], parameters["mantissa_bits"]
            target = {(5, 10): "float16", (8, 7): "bfloat16", (8, 23): "float32"}.get(bits)
            return functools.partial(ops.to_dtype, dtype=target) if target else None
        case "clz":
            return lambda x: _leading_zeros(unsigned(x), np.dtype(dtype).itemsize * 8)
        case "population_count":
            return lambda x: ops.count_bits(unsigned(x))
        case "shift_right_logical" if dtype.endswith("64"):
            return lambda x, count: ops.shift_right(x, count) & ~ops.shift_left(const(-1), 64 - count)
        case "shift_right_logical":
            return lambda x, count: narrow(ops.shift_right(unsigned(x), count), dtype)
    return _ON_NODES.get(name)


def _reduction(combine: Op) -> Callable[..., View]:
    return lambda shape, x, *, axes, **_: views.reduce(combine, x, axes)


def _cumulative(combine: Op | None) -> Callable[..., View]:
    """None stands for logaddexp."""
    run = running_logsumexp if combine is None else functools.partial(views.cumulative, combine)

    def accumulate(shape: Any, x: View, *, axis: int, reverse: bool, **_: Any) -> View:
        flipped = [axis] * reverse
        return views.flip(run(views.flip(x, flipped), axis), flipped)

    return accumulate


def _reshape(shape: Any, x: View, **parameters: Any) -> View:
    order = parameters.get("dimensions") if "new_sizes" in parameters else None
    return views.reshape(x if order is None else views.transpose(x, order), shape)


def _slice(shape: Any, x: View, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> View:
    for axis, part in enumerate(zip(start_indices, limit_indices, strides or [1] * x.ndim, strict=True)):
        x = x if part == (0, x.shape[axis], 1) else views.sliced(x, axis, slice(*part))
    return x


def _split(shape: Any, x: View, *, sizes: Any, axis: int, **_: Any) -> list[View]:
    return views.split(x, [int(size) for size in sizes], axis)


def _dot(shape: Any, a: View, b: View, *, dimension_numbers: Any, **_: Any) -> View:
    (a_summed, b_summed), (a_shared, b_shared) = dimension_numbers
    same = dict(zip((*b_summed, *b_shared), (*a_summed, *a_shared), strict=True))
    of_a, of_b = list(range(a.ndim)), [same.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    free = [label for label in of_a + of_b if label not in same.values()]
    return views.contract([(a, of_a), (b, of_b)], [*a_shared, *free])


def _pad(shape: Any, x: View, value: View, *, padding_config: Any, **_: Any) -> View:
    for axis, (_, _, gap) in enumerate(padding_config):
        if gap:
            spread = views.stack([x, *[views.broadcast(value, x.shape)] * gap], axis + 1)
            x = views.reshape(spread, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))
            x = views.sliced(x, axis, slice(-gap))
    return views.pad(x, [widths[:2] for widths in padding_config], value.first)


def _sort(shape: Any, *parts: View, dimension: int, num_keys: int, **_: Any) -> list[View] | None:
    order = views.argsort(parts[0], dimension)
    return [views.take_along(x, order, dimension) for x in parts] if num_keys == 1 else None


def _top(shape: Any, x: View, *, k: int, axis: int = -1, **_: Any) -> list[View]:
    order = views.sliced(views.argsort(x, axis, descending=True), x.axis(axis), slice(k))
    return [views.take_along(x, order, x.axis(axis)), order]


def _position_of(extreme: Op) -> Callable[..., View]:
    return lambda shape, x, *, axes, **_: views.position_of(extreme, x, axes[0])


def _scatter(combine: Op | None) -> Callable[..., View]:
    """JAX drops a window that is out of bounds, unless it is told to clip."""

    def scatter(
        shape: Any, x: View, starts: View, updates: View, *, dimension_numbers: Any, mode: Any, **_: Any
    ) -> View:
        axes = dimension_numbers
        dropped = (*axes.inserted_window_dims, *axes.operand_batching_dims)
        windows = dict(
            zip((axis for axis in range(x.ndim) if axis not in dropped), axes.update_window_dims, strict=True)
        )

        def target(index: views.Index) -> Node:
            outer = [i for axis, i in enumerate(index) if axis not in axes.update_window_dims]
            place = [index[windows[axis]] if axis in windows else views.ZERO for axis in range(x.ndim)]
            for axis, source in zip(axes.operand_batching_dims, axes.scatter_indices_batching_dims, strict=True):
                place[axis] = outer[source]
            is_kept = const(True)
            for column, axis in enumerate(axes.scatter_dims_to_operand_dims):
                start = starts.at((*outer, const(column)))
                room = int(x.shape[axis]) - (updates.shape[windows[axis]] if axis in windows else 1)
                is_kept &= const(mode is jax.lax.GatherScatterMode.CLIP) | (start >= 0) & (start <= room)
                place[axis] += views.clipped(start, room + 1)
            return where(is_kept, views.places(x.shape).at(tuple(place)), -1)

        return views.put(x, View(updates.shape, target), updates, combine)

    return scatter


def _leading_zeros(x: Node, bits: int) -> Node:
    for shift in 1, 2, 4, 8, 16, 32:
        x |= x >> shift
    return bits - ops.count_bits(x)


def _tile(shape: Any, x: View, **_: Any) -> View:
    return x.moved(shape, lambda index: [i % int(n) for i, n in zip(index, x.shape, strict=True)])


# Each takes the shape of the first result, the operands and the parameters.
ON_VIEWS: dict[str, Callable[..., View | list[View] | None]] = {
    "broadcast_in_dim": lambda shape, x, *, broadcast_dimensions, **_: views.broadcast(x, shape, broadcast_dimensions),
    "squeeze": _reshape,
    "reshape": _reshape,
    "transpose": lambda shape, x, *, permutation, **_: views.transpose(x, permutation),
    "slice": _slice,
    "split": _split,
    "unstack": lambda shape, x, *, axis, **_: [
        views.reshape(y, shape) for y in views.split(x, [1] * x.shape[axis], axis)
    ],
    "rev": lambda shape, x, *, dimensions, **_: views.flip(x, dimensions),
    "concatenate": lambda shape, *parts, dimension, **_: views.concatenate(parts, dimension),
    "stack": lambda shape, *parts, axis, **_: views.stack(parts, axis),
    "tile": _tile,
    "pad": _pad,
    "dot_general": _dot,
    "reduce_sum": _reduction(Op.ADD),
    "reduce_prod": _reduction(Op.MUL),
    "reduce_min": _reduction(Op.MIN),
    "reduce_max": _reduction(Op.MAX),
    "reduce_and": lambda shape, x, *, axes, **_: views.reduce(Op.MIN, x, axes) if x.first.type is Type.BOOL else None,
    "reduce_or": lambda shape, x, *, axes, **_: views.reduce(Op.MAX, x, axes) if x.first.type is Type.BOOL else None,
    "argmin": _position_of(Op.MIN),
    "argmax": _position_of(Op.MAX),
    "cumsum": _cumulative(Op.ADD),
    "cumprod": _cumulative(Op.MUL),
    "cummin": _cumulative(Op.MIN),
    "cummax": _cumulative(Op.MAX),
    "cumlogsumexp": _cumulative(None),
    "scatter": _scatter(None),
    **{f"scatter-{op.value}": _scatter(op) for op in (Op.ADD, Op.MUL, Op.MIN, Op.MAX)},
    "optimization_barrier": lambda shape, *parts: list(parts),
    "sort": _sort,
    "top_k": _top,
}
# JAX's own functions that expand to something looser for bounds, or slower, or that read a float's bits.
WHOLE_FUNCTIONS: dict[str, Callable[..., Node]] = {
    name: ELEMENTWISE[name]
    for name in ("floor_divide", "remainder", "relu", "softplus", "logaddexp", "signbit", "log2", "log10", "gcd")
} | {
    "copysign": lambda x, like: ops.select(ops.signbit(like), -_abs(x), _abs(x)),
    "ldexp": lambda x, exponent: ops.times(x, ELEMENTWISE["exp2"](exponent)),
}
