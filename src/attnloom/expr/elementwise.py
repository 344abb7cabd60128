"""The operations on single values, by the names that Python's operators, torch, NumPy and JAX give them."""

from __future__ import annotations

import math
from collections.abc import Callable

from attnloom.expr import functions as fn
from attnloom.expr import operations as ops
from attnloom.expr.functions import INF, rounded
from attnloom.expr.nodes import LOG2E, Node, Op, Type, const, equal, maximum, where
from attnloom.expr.operations import floats, numbers, operation, truth

_float_power, _softplus = rounded(fn.power), rounded(fn.softplus)
_gelu, _gelu_by_tanh = rounded(fn.gelu), rounded(fn.gelu_by_tanh)


@operation
def power(input: Node, exponent: Node) -> Node:
    base, exponent = numbers(input, exponent)
    if base.type.is_float:
        return _float_power(base, exponent)
    count = where(exponent > 63, (exponent & 1) + 62, exponent)  # past 63, only the parity can matter without overflow
    return where((exponent < 0) & ~equal(abs(base), 1), 0, ops.by_squaring(base, count))


def _div(input: Node, other: Node, rounding_mode: str | None = None) -> Node:
    return {None: ops.divide, "floor": ops.floor_divide, "trunc": ops.truncating_divide}[rounding_mode](input, other)


def _scaled(x: Node, factor: Node | None) -> Node:
    return x if factor is None else ops.times(x, factor)


@operation
def softplus(input: Node, beta: Node | None = None, threshold: Node | None = None) -> Node:
    x = _scaled(input, beta)
    smooth = _softplus(x) if beta is None else ops.divide(_softplus(x), beta)
    return smooth if threshold is None else ops.select(ops.less(threshold, x), input, smooth)


@operation
def relu(input: Node) -> Node:
    (x,) = numbers(input)
    return maximum(x, 0) if x.type is Type.INT else where(x <= 0, 0, x)


@operation
def _leaky_relu(input: Node, negative_slope: Node | None = None) -> Node:
    x, slope = floats(input, negative_slope or const(0.01))
    return where(x > 0, x, x * slope)


@operation
def _hardtanh(input: Node, min_val: Node | None = None, max_val: Node | None = None) -> Node:
    """Unlike `clamp`, it has no gradient at a limit."""
    x, low, high = numbers(input, min_val or const(-1), max_val or const(1))
    return where(x <= low, low, where(x >= high, high, x))


@operation
def _elu(input: Node, alpha: Node | None = None, scale: Node | None = None, input_scale: Node | None = None) -> Node:
    below = _scaled(ELEMENTWISE["expm1"](_scaled(input, input_scale)), alpha)
    return _scaled(ops.select(ops.less(const(0), input), input, below), scale)


def _ignoring_nan(extreme: Op) -> Callable[[Node, Node], Node]:
    @operation
    def pick(input: Node, other: Node) -> Node:
        a, b = ops.promoted(input, other)
        is_first = ops.less_equal(a, b) if extreme is Op.MIN else ops.less_equal(b, a)
        return where(is_first | ops.is_nan(b), a, b)

    return pick


@operation
def _isclose(
    input: Node, other: Node, rtol: Node | None = None, atol: Node | None = None, equal_nan: Node | None = None
) -> Node:
    a, b, rtol, atol = floats(input, other, rtol or const(1e-5), atol or const(1e-8))
    is_near = (abs(a - b) <= atol + rtol * abs(b)) & (abs(a - b) < INF)
    return equal(a, b) | is_near | ops.is_nan(a) & ops.is_nan(b) & truth(equal_nan or const(False))


@operation
def _nan_to_num(input: Node, nan: Node | None = None, posinf: Node | None = None, neginf: Node | None = None) -> Node:
    if not input.type.is_float:
        return input
    top = 1.7976931348623157e308 if input.type is Type.DOUBLE else 3.4028234663852886e38
    x, nan, posinf, neginf = floats(input, nan or const(0.0), posinf or const(top), neginf or const(-top))
    return where(ops.is_nan(x), nan, where(equal(x, INF), posinf, where(equal(x, -INF), neginf, x)))


@operation
def _round(input: Node, decimals: Node | None = None) -> Node:
    if decimals is None:
        return ops.round_(input)
    x, places = floats(input, decimals)
    unit = power(const(10.0), abs(places))
    return ops.convert(where(places < 0, ops.round_(x / unit) * unit, ops.round_(x * unit) / unit), input.type)


def _of_floats(function: Callable[..., Node]) -> Callable[..., Node]:
    return operation(lambda *nodes: function(*floats(*nodes)))


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "exp": fn.exp,
    "exp2": fn.exp2,
    "expm1": fn.expm1,
    "log": fn.log,
    "log2": fn.log2,
    "log10": fn.log10,
    "log1p": fn.log1p,
    "logaddexp": fn.logaddexp,
    "logaddexp2": lambda input, other: fn.logaddexp(input / LOG2E, other / LOG2E) * LOG2E,
    "xlogy": lambda input, other: fn.times_or_zero(input, fn.log(other), other),
    "xlog1py": lambda input, other: fn.times_or_zero(input, fn.log1p(other), other),
    "cbrt": fn.cbrt,
    "hypot": fn.hypot,
    "sin": fn.sin,
    "cos": fn.cos,
    "tan": lambda input: fn.sin(input) / fn.cos(input),
    "sinc": lambda input: where(equal(input, 0), 1, fn.sin(input * math.pi) / (input * math.pi)),
    "asin arcsin": fn.asin,
    "acos arccos": fn.acos,
    "atan arctan": fn.atan,
    "atan2 arctan2": fn.atan2,
    "sinh": fn.sinh,
    "cosh": fn.cosh,
    "tanh": fn.tanh,
    "asinh arcsinh": fn.asinh,
    "acosh arccosh": fn.acosh,
    "atanh arctanh": fn.atanh,
    "erf": fn.erf,
    "erfc": fn.erfc,
    "erfcx": fn.erfcx,
    "erfinv erf_inv": fn.erfinv,
    "ndtri": fn.ndtri,
    "lgamma gammaln": fn.lgamma,
    "digamma psi": fn.digamma,
    "sigmoid expit logistic": fn.sigmoid,
    "logsigmoid log_sigmoid": lambda input: -fn.softplus(-input),
    "silu": lambda input: input * fn.sigmoid(input),
}
_SPELLINGS: dict[str, Callable[..., Node]] = {
    **{names: rounded(function) for names, function in _FUNCTIONS.items()},
    "add": lambda input, other, alpha=None: ops.plus(input, _scaled(other, alpha)),
    "sub subtract": lambda input, other, alpha=None: ops.minus(input, _scaled(other, alpha)),
    "rsub": lambda input, other, alpha=None: ops.minus(other, _scaled(input, alpha)),
    "mul multiply": ops.times,
    "div divide truediv true_divide": _div,
    "floordiv floor_divide": ops.floor_divide,
    "mod remainder": ops.remainder,
    "fmod": ops.fmod,
    "pow power": power,
    "float_power": lambda input, exponent: power(ops.convert(input, Type.DOUBLE), exponent),
    "neg negative": ops.negative,
    "pos positive clone copy contiguous real conj conjugate": lambda input, memory_format=None: input,
    "detach stop_gradient": ops.detach,
    "abs absolute fabs": ops.absolute,
    "sign sgn": ops.sign,
    "signbit": ops.signbit,
    "copysign": ops.copysign,
    "heaviside": lambda input, values: ops.select(ops.equals(input, const(0)), values, ops.less(const(0), input)),
    "square": lambda input: ops.repeated_product(input, 2),
    "reciprocal": lambda input: ops.repeated_product(input, -1),
    "sqrt": _of_floats(fn.sqrt),
    "rsqrt": _of_floats(lambda x: ops.with_slopes(y := 1 / fn.sqrt(x), (x, y * y * y * -0.5))),
    "deg2rad radians": _of_floats(lambda x: x * (math.pi / 180)),
    "rad2deg degrees": _of_floats(lambda x: x * (180 / math.pi)),
    "minimum": ops.least,
    "maximum": ops.greatest,
    "fmin": _ignoring_nan(Op.MIN),
    "fmax": _ignoring_nan(Op.MAX),
    "clamp": ops.clamp,
    "clip": lambda input, min=None, max=None, a_min=None, a_max=None: ops.clamp(input, min or a_min, max or a_max),
    "clamp_min": lambda input, min: ops.clamp(input, min=min),
    "clamp_max": lambda input, max: ops.clamp(input, max=max),
    "lt less": ops.less,
    "le less_equal": ops.less_equal,
    "gt greater": lambda input, other: ops.less(other, input),
    "ge greater_equal": lambda input, other: ops.less_equal(other, input),
    "eq equal": ops.equals,
    "ne not_equal": lambda input, other: ~ops.equals(input, other),
    "isclose": _isclose,
    "isnan": ops.is_nan,
    "isinf": _of_floats(lambda x: equal(abs(x), INF)),
    "isposinf": _of_floats(lambda x: equal(x, INF)),
    "isneginf": _of_floats(lambda x: equal(x, -INF)),
    "isfinite is_finite": _of_floats(lambda x: abs(x) < INF),
    "nan_to_num": _nan_to_num,
    "and bitwise_and": ops.both,
    "or bitwise_or": ops.either,
    "xor bitwise_xor": ops.differ,
    "invert bitwise_not bitwise_invert": ops.invert,
    "gcd": ops.gcd,
    "lcm": lambda input, other: ops.absolute(ops.times(ops.floor_divide(input, ops.gcd(input, other)), other)),
    "bitwise_count": lambda input: ops.count_bits(ops.absolute(input)),
    "logical_and": lambda input, other: truth(input) & truth(other),
    "logical_or": lambda input, other: truth(input) | truth(other),
    "logical_xor": lambda input, other: truth(input) ^ truth(other),
    "logical_not": lambda input: ~truth(input),
    "lshift left_shift bitwise_left_shift shift_left": ops.shift_left,
    "rshift right_shift bitwise_right_shift shift_right_arithmetic": ops.shift_right,
    "where": ops.select,
    "masked_fill": lambda input, mask, value: ops.select(mask, value, input),
    "relu": relu,
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "hardsigmoid": _of_floats(lambda x: _hardtanh(x + 3, const(0), const(6)) / 6),
    "hardswish": _of_floats(lambda x: x * _hardtanh(x + 3, const(0), const(6)) / 6),
    "elu": _elu,
    "gelu": lambda input, approximate="none": {"none": _gelu, "tanh": _gelu_by_tanh}[approximate](input),
    "softplus": softplus,
    "floor": ops.floor,
    "ceil": ops.ceil,
    "trunc fix": ops.trunc,
    "round rint around": _round,
}
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    name: operation for names, operation in _SPELLINGS.items() for name in names.split()
}


def _among(names: str) -> frozenset[Callable[..., Node]]:
    return frozenset(ELEMENTWISE[name] for name in names.split())


COMPARING = _among("lt le gt ge eq ne")
BITWISE = _among("and or xor invert rshift")
# On operands of one dtype, these give a value that the dtype holds, so the result still counts as being of it.
EXACT = BITWISE | _among("pos detach abs sign minimum maximum clamp clip where masked_fill floor ceil trunc relu")
