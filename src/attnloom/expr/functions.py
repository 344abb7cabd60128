"""Transcendental functions and activations, in terms of the few that back ends implement.

Each takes floats of one type. `rounded` makes an operation of it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from attnloom.expr import operations as ops
from attnloom.expr.nodes import LOG2E, Axes, Node, Op, Type, apply, cast, const, equal, make, maximum, minimum, where

INF, NAN = math.inf, math.nan
# (1 + 2x) exp(x * x) erfc(x) in (x - 3.75) / (x + 3.75), for x from 0 to 30, to within 2e-16
_ERFC = (
    1.2375126308378277, -0.140240598585546, 0.003585415485435635, 0.08227673849003393, -0.10880393014030176,
    0.09230432116424551, -0.05869339861759629, 0.02836227735569481, -0.009746579287255521, 0.0017556264307128577,
    0.00029371219292498665, -0.00029015728141326913, 5.1653763644398437e-05, 2.2395405191791833e-05,
    -1.1452382552849114e-05, -9.98224954641578e-07, 1.757691046672189e-06, -2.369708590482411e-08,
    -2.5519678041347254e-07, -2.471994550114055e-09, 2.9310866149381044e-08, 5.0723740690958995e-09,
)  # fmt: skip
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def rounded(function: Callable[..., Node]) -> Callable[..., Node]:
    """The function on any numbers, with a second form through float64 for where its last digit matters."""

    @ops.operation
    @functools.wraps(function)
    def on_numbers(*nodes: Node, **named: Node) -> Node:
        args = ops.floats(*nodes, *named.values())

        def at(values: list[Node]) -> Node:
            return function(*values[: len(nodes)], **dict(zip(named, values[len(nodes) :], strict=True)))

        if args[0].type is Type.DOUBLE or any(Axes.SCORE in x.axes for x in args):
            return at(args)
        precise = cast(at([cast(x, Type.DOUBLE) for x in args]), Type.FLOAT)
        return make(Op.ESTIMATE, Type.FLOAT, (at(args), precise))

    return on_numbers


def polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The coefficients start at the constant term."""
    *lower, highest = coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(lower), const(highest, x.type))


def _primitive(op: Op) -> Callable[[Node], Node]:
    return lambda input: apply(op, input)


exp2, log2, sqrt, tanh, erf, sin, cos = map(_primitive, (Op.EXP2, Op.LOG2, Op.SQRT, Op.TANH, Op.ERF, Op.SIN, Op.COS))


def _one(like: Node) -> Node:
    return const(1.0, like.type)


def _signed(size: Node, like: Node) -> Node:
    return where(like < 0, -size, size)


def _size(x: Node) -> Node:
    """|x|, with the slope of the right-hand branch at 0."""
    return _signed(x, x)


def exp(input: Node) -> Node:
    return exp2(input * LOG2E)


def expm1(input: Node) -> Node:
    x = input
    return ops.with_slopes(where(abs(x) < 1, tanh(x * 0.5) * (exp(x) + 1), exp(x) - 1), (x, exp(x)))


def log(input: Node) -> Node:
    return log2(input) * math.log(2)


def log10(input: Node) -> Node:
    x, y = input, log2(input) * math.log10(2)
    if x.type is not Type.DOUBLE:
        return y
    whole = ops.round_(y)
    return ops.with_slopes(where(equal(power(const(10.0, x.type), whole), x), whole, y), (x, math.log10(math.e) / x))


def log1p(input: Node) -> Node:
    x, total = input, input + 1
    return log(total) - where((total > 0) & (total < 2), (total - 1 - x) / total, 0)


def times_or_zero(x: Node, logarithm: Node, argument: Node) -> Node:
    """The product, which is 0 where x is, even if the logarithm is not finite."""
    return where(equal(x, 0) & ~(abs(logarithm) < INF) & ~ops.is_nan(argument), 0, x * logarithm)


def power(input: Node, exponent: Node) -> Node:
    base, size = input, abs(input)
    is_whole = equal(ops.floor(exponent), exponent)
    magnitude = exp2(exponent * log2(size))
    if base.type is Type.DOUBLE:  # exact wherever float64 holds the result
        product = ops.by_squaring(size, ops.convert(abs(exponent), Type.INT) & 63)
        magnitude = where(is_whole & (abs(exponent) < 64), where(exponent < 0, 1 / product, product), magnitude)
    magnitude = where(equal(exponent, 0) | equal(size, 1), 1, magnitude)
    is_odd = is_whole & (ops.floor(exponent * 0.5) * 2 < exponent)
    is_complex = (base < 0) & (base > -INF) & ~is_whole
    y = where(is_complex, NAN, where(ops.signbit(base) & is_odd, -magnitude, magnitude))
    at_zero = where(exponent < 1, where(equal(exponent, 0), 0, exponent * INF), cast(equal(exponent, 1), y.type))
    by_base = where(equal(base, 0), at_zero, exponent * (y / base))
    return ops.with_slopes(y, (base, by_base), (exponent, where(equal(base, 0) & (exponent >= 0), 0, y * log(base))))


def cbrt(input: Node) -> Node:
    return _signed(exp2(log2(abs(input)) / 3), input)


def hypot(input: Node, other: Node) -> Node:
    large, small = maximum(abs(input), abs(other)), minimum(abs(input), abs(other))
    if input.type is Type.DOUBLE:  # exact for a whole triple such as 3, 4, 5
        scale = where(large > 2.0**500, 2.0**-600, where(large < 2.0**-500, 2.0**600, _one(input)))
    else:
        scale = where(large > 2.0**60, 2.0**-70, where(large < 2.0**-60, 2.0**90, _one(input)))
    large, small = large * scale, small * scale
    y = where(equal(abs(input), INF) | equal(abs(other), INF), INF, sqrt(large * large + small * small) / scale)
    return ops.with_slopes(y, *((x, where(equal(y, 0), 0, x / y)) for x in (input, other)))


def _angle(t: Node) -> Node:
    """atan(t) for t from 0 to 1."""
    is_far = t > 2 - math.sqrt(3)
    t = where(is_far, (t * math.sqrt(3) - 1) / (t + math.sqrt(3)), t)
    near = t * polynomial(t * t, [(-1) ** term / (2 * term + 1) for term in range(14)])
    return where(is_far, near + math.pi / 6, near)


def atan2(input: Node, other: Node) -> Node:
    y, x = input, other
    large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
    angle = _angle(where(equal(large, 0), 0, where(equal(small, INF), 1, small / large)))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = ops.copysign(where(ops.signbit(x), math.pi - angle, angle), y)
    square = where(equal(large, 0), 1, x * x + y * y)
    return ops.with_slopes(angle, (y, x / square), (x, -y / square))


def atan(input: Node) -> Node:
    return atan2(input, _one(input))


def asin(input: Node) -> Node:
    other = sqrt((1 - input) * (input + 1))
    return ops.with_slopes(atan2(input, other), (input, 1 / other))


def acos(input: Node) -> Node:
    other = sqrt((1 - input) * (input + 1))
    return ops.with_slopes(atan2(other, input), (input, -1 / other))


def cosh(input: Node) -> Node:
    return exp2(input * LOG2E - 1) + exp2(input * -LOG2E - 1)


def sinh(input: Node) -> Node:
    return ops.with_slopes(tanh(input) * cosh(input), (input, cosh(input)))


def asinh(input: Node) -> Node:
    x, root = abs(input), hypot(input, _one(input))
    size = where(x > 2.0**28, log(x) + math.log(2), log1p(x + x * x / (root + 1)))
    return ops.with_slopes(_signed(size, input), (input, 1 / root))


def acosh(input: Node) -> Node:
    x, root = input, sqrt(input - 1) * sqrt(input + 1)
    return ops.with_slopes(where(x > 2.0**28, log(x) + math.log(2), log1p(x - 1 + root)), (x, 1 / root))


def atanh(input: Node) -> Node:
    return (log1p(input) - log1p(-input)) * 0.5


def _scaled_tail(x: Node) -> Node:
    """exp(x * x) erfc(x), for x from 0 to 30."""
    return polynomial((x - 3.75) / (x + 3.75), _ERFC) / (x * 2 + 1)


def erfcx(input: Node) -> Node:
    x = abs(input)
    far = polynomial(-0.5 / (x * x), (1, 1, 3, 15, 105, 945, 10395)) / (x * math.sqrt(math.pi))
    tail = where(x > 30, far, _scaled_tail(x))
    y = where(input < 0, exp(x * x) * 2 - tail, tail)
    return ops.with_slopes(y, (input, input * y * 2 - 2 / math.sqrt(math.pi)))


def _inverse_erf(value: Node, rest: Node) -> Node:
    """The x >= 0 whose erf is `value` and whose erfc is `rest`: Winitzki's estimate, then Newton's steps."""
    size = where(value < 0.5, log1p(-(value * value)), log(rest * (2 - rest)))
    middle = size * 0.5 + 2 / (math.pi * 0.147)
    root = sqrt(middle * middle - size / 0.147)
    x = sqrt(where(middle > 0, size / -0.147 / (root + middle), root - middle))
    for _ in range(3):
        tail = _scaled_tail(x)
        near, far = (value - erf(x)) * exp(x * x), (log(tail / rest) - x * x) * tail
        x = x + where(value < 0.5, near, far) * (math.sqrt(math.pi) / 2)
    return where(equal(rest, 0), INF, x)


def erfinv(input: Node) -> Node:
    y = _signed(_inverse_erf(abs(input), 1 - abs(input)), input)
    return ops.with_slopes(y, (input, exp(y * y) * (math.sqrt(math.pi) / 2)))


def ndtri(input: Node) -> Node:
    y = _signed(_inverse_erf(abs(input * 2 - 1), minimum(input, 1 - input) * 2), input - 0.5) * math.sqrt(2)
    return ops.with_slopes(y, (input, exp(y * y * 0.5) * math.sqrt(math.tau)))


def erfc(input: Node) -> Node:
    x = minimum(abs(input), 30)
    bell = exp(-(x * x))
    tail = bell * _scaled_tail(x)
    return ops.with_slopes(where(input < 0, 2 - tail, tail), (input, bell * (-2 / math.sqrt(math.pi))))


def lgamma(input: Node) -> Node:
    """Stirling's series, after stepping up to 8 and reflecting what is negative."""
    x = where(input < 0, 1 - input, input)
    is_small = x < 8
    steps = log(functools.reduce(Node.__mul__, (x + number for number in range(8))))
    z = where(is_small, x + 8, x)
    far = (z - 0.5) * (log(z) - 1) + (math.log(math.tau) - 1) / 2 + polynomial(1 / (z * z), _STIRLING) / z
    y = where(is_small, far - steps, far)
    reflected = math.log(math.pi) - log(abs(sin((input - ops.round_(input)) * math.pi))) - y
    return where(equal(abs(input), INF), INF, where(input < 0, reflected, y))


def digamma(input: Node) -> Node:
    """The derivative of `lgamma`'s series."""
    x = where(input < 0, 1 - input, input)
    z = x + 8
    series = polynomial(1 / (z * z), [term * (2 * n + 1) for n, term in enumerate(_STIRLING)])
    y = (
        log(z)
        - 0.5 / z
        - series / (z * z)
        - functools.reduce(Node.__add__, [1 / x, *(1 / (x + n) for n in range(1, 8))])
    )
    angle = (input - ops.round_(input)) * math.pi
    return where(input < 0, where(equal(angle, 0), NAN, y - cos(angle) / sin(angle) * math.pi), y)


def sigmoid(input: Node) -> Node:
    decay = exp(-_size(input))
    return where(input < 0, decay, 1) / (decay + 1)


def softplus(input: Node) -> Node:
    return where(input < 0, 0, input) + log1p(exp(-_size(input)))


def logaddexp(input: Node, other: Node) -> Node:
    is_first = input > other
    large, small = where(is_first, input, other), where(is_first, other, input)
    return where(equal(abs(large), INF) & ~ops.is_nan(small), large, large + log1p(exp(small - large)))


def gelu(input: Node) -> Node:
    return input * 0.5 * (erf(input * math.sqrt(0.5)) + 1)


def gelu_by_tanh(input: Node) -> Node:
    x = input
    return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
