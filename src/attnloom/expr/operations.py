"""Arithmetic, comparisons and casts, with torch's type promotion, in terms of the few nodes that back ends implement.

A float64 value that meets the score is rounded to the score's precision, except in a sum. That stays
`double(part with the score) + rest`, so the float64 terms of `score + total[q] - total[kv]` cancel before rounding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import (
    ARRAY_TYPES,
    Axes,
    Node,
    Op,
    Type,
    apply,
    bitcast,
    cast,
    const,
    equal,
    make,
    maximum,
    minimum,
    narrow,
    walk,
    where,
)

_RANK = (Type.BOOL, Type.INT, Type.FLOAT, Type.DOUBLE)
_F = TypeVar("_F", bound=Callable[..., Node])
# No array may have these dtypes, but a cast rounds to them: the least step, the steps from one power of two to the
# next, the largest value, and what a larger one becomes.
FLOAT8 = {"float8_e4m3fn": (2.0**-9, 8, 448.0, 448.0), "float8_e5m2": (2.0**-16, 4, 57344.0, math.inf)}
remembered = functools.lru_cache(maxsize=512)  # functions are traced on every call


def _has_score(x: Node) -> bool:
    return Axes.SCORE in x.axes


def _terms(x: Node) -> tuple[Node, Node]:
    """A number as a FLOAT that holds the score, plus a DOUBLE that does not."""
    if not _has_score(x):
        return const(0.0), _as(x, Type.DOUBLE)
    if x.type is Type.DOUBLE and x.op is Op.ADD and not _has_score(x.args[1]):
        return cast(x.args[0], Type.FLOAT), x.args[1]
    return cast(x, Type.FLOAT), const(0.0, Type.DOUBLE)


def settled(x: Node) -> Node:
    """The value for any use but a further sum."""
    if x.type is not Type.DOUBLE or not _has_score(x):
        return x
    of_score, rest = _terms(x)
    return of_score - cast(rest.args[0], Type.FLOAT) if rest.op is Op.NEG else of_score + cast(rest, Type.FLOAT)


def operation(function: _F) -> _F:
    """For every operation on nodes but a sum."""

    @remembered
    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Node:
        def ready(x: Any) -> Any:
            return settled(x) if type(x) is Node else x

        return function(*map(ready, args), **{name: ready(x) for name, x in options.items()})

    return run  # type: ignore[return-value]


def _as(x: Node, type: Type) -> Node:
    """A Python number has all its digits beside a DOUBLE."""
    if type is Type.DOUBLE and x.op is Op.SCALAR and x.type is Type.FLOAT:
        return make(Op.SCALAR, type, (), x.attr)
    return cast(x, type)


def promoted(*nodes: Node, at_least: Type = Type.BOOL) -> list[Node]:
    type = max(at_least, *(node.type for node in nodes), key=_RANK.index)
    if type is Type.DOUBLE and any(map(_has_score, nodes)):
        type = Type.FLOAT
    return [_as(node, type) for node in nodes]


def floats(*nodes: Node) -> list[Node]:
    return promoted(*nodes, at_least=Type.FLOAT)


def numbers(*nodes: Node) -> list[Node]:
    return promoted(*nodes, at_least=Type.INT)


def truth(x: Node) -> Node:
    return cast(settled(x), Type.BOOL)


def saturated(x: Node, low: float = -(2.0**63), high: float = 2.0**63 - 2.0**39) -> Node:
    """A float that is safe to truncate: NaN becomes 0. The default limits are float32's widest within 64 bits."""
    return where(equal(x, x), minimum(maximum(x, low), high), 0)


@operation
def convert(x: Node, type: Type) -> Node:
    """A cast that is defined for every value."""
    if type is Type.DOUBLE:
        return promoted(x, at_least=type)[0]
    return cast(saturated(x) if x.type.is_float and type is Type.INT else x, type)


@remembered
def to_dtype(x: Node, dtype: str, score_dtype: str | None = None) -> Node:
    """An explicit cast, which rounds or wraps. `score_dtype` is that of a FLOAT, if it is known."""
    if dtype == "float64":
        return x if x.type is Type.DOUBLE else convert(x, Type.DOUBLE)
    if dtype in FLOAT8:
        return _in_eight_bits(convert(x, Type.FLOAT), *FLOAT8[dtype])
    x = convert(x, ARRAY_TYPES[dtype])
    return x if dtype in ("bool", score_dtype) else narrow(x, dtype)


def _in_eight_bits(x: Node, finest: float, steps: int, top: float, beyond: float) -> Node:
    binade = cast(bitcast(bitcast(cast(x, Type.DOUBLE)) & (0x7FF << 52)), Type.FLOAT)
    step = maximum(minimum(binade, top) / steps, finest)
    near = round_(x / step) * step
    return with_derivatives_of(where(abs(near) > top, sign(near) * beyond, near), x)


def _varies_smoothly(x: Node) -> bool:
    """Whether it could have a derivative."""
    return x.type.is_float and any(node.type.is_float and node.op in (Op.SCORE, Op.READ) for node in walk(x))


@remembered
def detach(x: Node) -> Node:
    return with_derivatives_of(x, const(0.0)) if _varies_smoothly(x) else x


def with_derivatives_of(value: Node, stand_in: Node) -> Node:
    value = settled(value)
    value = value.args[0] if value.op is Op.SURROGATE else value
    return make(Op.SURROGATE, value.type, (value, cast(settled(stand_in), value.type)))


def with_slopes(value: Node, *slopes: tuple[Node, Node]) -> Node:
    """The value, whose derivative by each argument is the slope beside it. All have one type."""
    terms = [x * detach(slope) for x, slope in slopes if _varies_smoothly(x)]
    return with_derivatives_of(value, functools.reduce(Node.__add__, terms)) if terms else value


def _sum(op: Op, a: Node, b: Node) -> Node:
    if Type.DOUBLE not in (a.type, b.type) or not (_has_score(a) or _has_score(b)):
        return apply(op, *numbers(a, b))

    def combined(x: Node, y: Node) -> Node:
        return -y if op is Op.SUB and x.op is Op.CONST and x.attr == 0 and y.op is not Op.CONST else apply(op, x, y)

    of_score, rest = map(combined, _terms(a), _terms(b))
    return cast(of_score, Type.DOUBLE) + rest


@remembered
def plus(a: Node, b: Node) -> Node:
    return a | b if a.type is b.type is Type.BOOL else _sum(Op.ADD, a, b)


@remembered
def minus(a: Node, b: Node) -> Node:
    return _sum(Op.SUB, a, b)


def _binary(op: Op, at_least: Type = Type.INT, on_booleans: Op | None = None) -> Callable[[Node, Node], Node]:
    @operation
    def binary(input: Node, other: Node) -> Node:
        if on_booleans and input.type is other.type is Type.BOOL:
            return apply(on_booleans, input, other)
        return apply(op, *promoted(input, other, at_least=at_least))

    return binary


def _whole(symbol: str, *nodes: Node, at_least: Type = Type.BOOL) -> list[Node]:
    if any(node.type.is_float for node in nodes):
        raise trace_error(
            f"applies `{symbol}` to a float",
            "It takes booleans or integers. `&` and `|` bind tighter than comparisons, so put each comparison in "
            "parentheses: (a < b) & (c < d).",
        )
    return promoted(*nodes, at_least=at_least)


def _bitwise(op: Op, symbol: str) -> Callable[[Node, Node], Node]:
    return remembered(lambda input, other: apply(op, *_whole(symbol, input, other)))


times, divide = _binary(Op.MUL, on_booleans=Op.AND), _binary(Op.DIV, Type.FLOAT)
least, greatest = _binary(Op.MIN, on_booleans=Op.AND), _binary(Op.MAX, on_booleans=Op.OR)
less, less_equal, equals = _binary(Op.LT), _binary(Op.LE), _binary(Op.EQ)
both, either, differ = map(_bitwise, (Op.AND, Op.OR, Op.XOR), "&|^")


@remembered
def invert(x: Node, dtype: str | None = None) -> Node:
    """`dtype` is the operand's own."""
    inverse = ~_whole("~", x)[0]
    return narrow(inverse, dtype) if dtype and dtype.startswith("uint") else inverse


@operation
def select(condition: Node, input: Node, other: Node) -> Node:
    return where(truth(condition), *promoted(input, other))


@operation
def negative(x: Node) -> Node:
    return -numbers(x)[0]


@operation
def absolute(x: Node) -> Node:
    return abs(numbers(x)[0])


@operation
def is_nan(x: Node) -> Node:
    return ~equals(x, x)


@operation
def floor(x: Node) -> Node:
    return apply(Op.FLOOR, x) if x.type.is_float else x


@operation
def ceil(x: Node) -> Node:
    return -floor(-x) if x.type.is_float else x


@operation
def trunc(x: Node) -> Node:
    return where(x < 0, ceil(x), floor(x)) if x.type.is_float else x


@operation
def round_(x: Node) -> Node:
    """Halves go to the even neighbour."""
    if not x.type.is_float:
        return x
    down = floor(x)
    is_odd = floor(down * 0.5) * 2 < down
    return where((x > down + 0.5) | equal(x - down, 0.5) & is_odd, ceil(x), down)


@operation
def sign(x: Node) -> Node:
    (x,) = numbers(x)
    return where(x > 0, const(1, x.type), where(x < 0, const(-1, x.type), const(0, x.type)))


@operation
def signbit(x: Node) -> Node:
    (x,) = numbers(x)
    return (x < 0) | (1 / x < 0) if x.type.is_float else x < 0


@operation
def copysign(input: Node, other: Node) -> Node:
    size = abs(floats(input, other)[0])
    return where(signbit(other), -size, size)


def _halves(x: Node) -> tuple[Node, Node]:
    """Two DOUBLEs with the sum x, so short that their products with others like them are exact."""
    high = bitcast((bitcast(x) + 2**26) & -(2**27))
    return high, x - high


def _float_fmod(a: Node, b: Node) -> Node:
    """Exact for quotients up to 2**150, unless it depends on the score, whose last digits are uncertain anyway."""
    if _has_score(a) or _has_score(b):
        rest = a - trunc(a / b) * b
    else:
        rest, divisor = abs(cast(a, Type.DOUBLE)), abs(cast(b, Type.DOUBLE))
        high, low = _halves(divisor)
        for _ in range(3):  # each takes 50 bits off the quotient, and may leave a negative rest
            first, second = _halves(trunc(rest / divisor))
            rest = rest - first * high - first * low - second * high - second * low
        rest = cast(where(rest < 0, rest + divisor, rest), a.type)
        rest = with_slopes(where(a < 0, -rest, rest), (a, const(1.0, a.type)), (b, -trunc(a / b)))
    return where(equal(abs(b), math.inf) & (abs(a) < math.inf), a, rest)


def _is_past(rest: Node, divisor: Node) -> Node:
    return (rest < 0) & (divisor > 0) | (rest > 0) & (divisor < 0)


@operation
def fmod(input: Node, other: Node) -> Node:
    a, b = numbers(input, other)
    return _float_fmod(a, b) if a.type.is_float else a % b - where(_rounds_down(a, b), b, 0)


@operation
def remainder(input: Node, other: Node) -> Node:
    a, b = numbers(input, other)
    if a.type is Type.INT:
        return a % b
    rest = _float_fmod(a, b)
    return with_slopes(where(_is_past(rest, b), rest + b, rest), (a, const(1.0, a.type)), (b, -floor_divide(a, b)))


@operation
def floor_divide(input: Node, other: Node) -> Node:
    a, b = numbers(input, other)
    if a.type is Type.INT:
        return a // b
    rest = _float_fmod(a, b)
    return where(equal(b, 0), floor(a / b), round_((a - rest) / b) - cast(_is_past(rest, b), a.type))


@operation
def truncating_divide(input: Node, other: Node) -> Node:
    a, b = numbers(input, other)
    return trunc(a / b) if a.type.is_float else a // b + cast(_rounds_down(a, b), Type.INT)


def _rounds_down(a: Node, b: Node) -> Node:
    return ~equal(a % b, 0) & ((a < 0) ^ (b < 0))


@operation
def shift_left(input: Node, other: Node) -> Node:
    a, count = _whole("<<", input, other, at_least=Type.INT)
    return where((count < 0) | (count > 63), 0, apply(Op.SHL, a, count & 63))


@operation
def shift_right(input: Node, other: Node) -> Node:
    a, count = _whole(">>", input, other, at_least=Type.INT)
    return a >> (where((count < 0) | (count > 63), 63, count) & 63)


@operation
def gcd(input: Node, other: Node) -> Node:
    """Euclid's, with the remainder nearest to zero, so that each step takes at least a bit and a quarter off."""
    a, b = map(abs, _whole("gcd", input, other, at_least=Type.INT))
    for _ in range(51):
        rest = a % b
        a, b = where(equal(b, 0), a, b), minimum(rest, b - rest)
    return a


@operation
def count_bits(x: Node) -> Node:
    (x,) = _whole("bitwise_count", x, at_least=Type.INT)
    for shift, pattern in (1, 0x5555555555555555), (2, 0x3333333333333333), (4, 0x0F0F0F0F0F0F0F0F):
        x = (x & pattern) + (x >> shift & pattern)
    return x * 0x0101010101010101 >> 56 & 127


@operation
def repeated_product(x: Node, count: int) -> Node:
    """A power whose exponent is a small literal, and so part of the structure."""
    (x,) = numbers(x)
    product = functools.reduce(Node.__mul__, [x] * abs(count), const(1, x.type))
    return product if count >= 0 else 1 / floats(product)[0]


def by_squaring(base: Node, count: Node) -> Node:
    """A power whose exponent is an integer from 0 to 63."""
    product, square = const(1, base.type), base
    for bit in range(6):
        product, square = where(equal(count & (1 << bit), 0), product, product * square), square * square
    return product


@operation
def clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """At a limit, the gradient goes to the value, as in torch."""
    for limit, is_floor in ((min, True), (max, False)):
        if limit is not None:
            input, limit = numbers(input, limit)
            if input.type is Type.INT:
                input = maximum(input, limit) if is_floor else minimum(input, limit)
            else:
                is_outside = input < limit if is_floor else input > limit
                input = where(is_outside if limit.op is Op.SCALAR else is_outside | is_nan(limit), limit, input)
    return input
