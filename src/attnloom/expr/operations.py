"""The operations that users have, with torch's type promotion, in terms of the few that back ends implement."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import LOG2E, Node, Op, Type, apply, cast, const, equal, maximum, minimum, where

_INF, _NAN = float("inf"), float("nan")
_RANK = (Type.BOOL, Type.INT, Type.FLOAT)


def convert(x: Node, type: Type) -> Node:
    """A cast that is defined for every value: NaN becomes the integer 0, and huge floats saturate."""
    if x.type is Type.FLOAT and type is Type.INT:
        x = where(equal(x, x), minimum(maximum(x, -(2.0**62)), 2.0**62), 0)
    return cast(x, type)


def _promote(*nodes: Node, at_least: Type = Type.BOOL) -> list[Node]:
    type = max(at_least, *(node.type for node in nodes), key=_RANK.index)
    return [cast(node, type) for node in nodes]


def _float(x: Node) -> Node:
    return cast(x, Type.FLOAT)


def _truth(x: Node) -> Node:
    return cast(x, Type.BOOL)


def _number(x: Node) -> Node:
    return _promote(x, at_least=Type.INT)[0]


def _binary(op: Op, at_least: Type = Type.INT, on_booleans: Op | None = None) -> Callable[[Node, Node], Node]:
    @functools.cache
    def operation(a: Node, b: Node) -> Node:
        if on_booleans and a.type is b.type is Type.BOOL:
            return apply(on_booleans, a, b)
        return apply(op, *_promote(a, b, at_least=at_least))

    return operation


def _whole(symbol: str, *nodes: Node, at_least: Type = Type.BOOL) -> list[Node]:
    if any(node.type is Type.FLOAT for node in nodes):
        raise trace_error(
            f"applies `{symbol}` to a float",
            "It takes booleans or integers. `&` and `|` bind tighter than comparisons, so put each comparison in "
            "parentheses: (a < b) & (c < d).",
        )
    return _promote(*nodes, at_least=at_least)


def _bitwise(op: Op, symbol: str) -> Callable[..., Node]:
    return functools.cache(lambda *nodes: apply(op, *_whole(symbol, *nodes)))


def _unary(op: Op) -> Callable[[Node], Node]:
    return lambda x: apply(op, _float(x))


plus, times = _binary(Op.ADD, on_booleans=Op.OR), _binary(Op.MUL, on_booleans=Op.AND)
minus, divide = _binary(Op.SUB), _binary(Op.DIV, Type.FLOAT)
least, greatest = _binary(Op.MIN, on_booleans=Op.AND), _binary(Op.MAX, on_booleans=Op.OR)
less, less_equal, equals = _binary(Op.LT), _binary(Op.LE), _binary(Op.EQ)
both, either, differ, invert = map(_bitwise, (Op.AND, Op.OR, Op.XOR, Op.NOT), "&|^~")
exp2, log2, sqrt, tanh, erf, sin, cos = map(_unary, (Op.EXP2, Op.LOG2, Op.SQRT, Op.TANH, Op.ERF, Op.SIN, Op.COS))


@functools.cache
def select(condition: Node, input: Node, other: Node) -> Node:
    return where(_truth(condition), *_promote(input, other))


def floor(x: Node) -> Node:
    return apply(Op.FLOOR, x) if x.type is Type.FLOAT else x


def ceil(x: Node) -> Node:
    return -floor(-x) if x.type is Type.FLOAT else x


def trunc(x: Node) -> Node:
    return where(x < 0, ceil(x), floor(x)) if x.type is Type.FLOAT else x


def round_(x: Node) -> Node:
    """Halves go to the even neighbour."""
    if x.type is not Type.FLOAT:
        return x
    down = floor(x)
    is_odd = floor(down * 0.5) * 2 < down
    return down + _float((x - down > 0.5) | equal(x - down, 0.5) & is_odd)


def sign(x: Node) -> Node:
    x = _number(x)
    return where(x > 0, const(1, x.type), where(x < 0, const(-1, x.type), const(0, x.type)))


@functools.cache
def floor_divide(a: Node, b: Node) -> Node:
    a, b = _promote(a, b, at_least=Type.INT)
    return a // b if a.type is Type.INT else floor(a / b)


@functools.cache
def remainder(a: Node, b: Node) -> Node:
    a, b = _promote(a, b, at_least=Type.INT)
    return a % b if a.type is Type.INT else a - floor(a / b) * b


def _truncating_divide(a: Node, b: Node) -> Node:
    a, b = _promote(a, b, at_least=Type.INT)
    return trunc(a / b) if a.type is Type.FLOAT else abs(a) // abs(b) * (sign(a) * sign(b))


def _fmod(a: Node, b: Node) -> Node:
    a, b = _promote(a, b, at_least=Type.INT)
    return sign(a) * remainder(abs(a), abs(b))


def _div(input: Node, other: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return divide(input, other)
    return floor_divide(input, other) if rounding_mode == "floor" else _truncating_divide(input, other)


def shift_left(a: Node, count: Node) -> Node:
    a, count = _whole("<<", a, count, at_least=Type.INT)
    return where((count < 0) | (count > 63), 0, apply(Op.SHL, a, count & 63))


def shift_right(a: Node, count: Node) -> Node:
    a, count = _whole(">>", a, count, at_least=Type.INT)
    return a >> (where((count < 0) | (count > 63), 63, count) & 63)


def repeated_product(x: Node, count: int) -> Node:
    """A power whose exponent is a small literal, and so part of the structure."""
    x = _number(x)
    product = functools.reduce(Node.__mul__, [x] * abs(count), const(1, x.type))
    return product if count >= 0 else 1 / _float(product)


def power(base: Node, exponent: Node) -> Node:
    base, exponent = _promote(base, exponent, at_least=Type.INT)
    if base.type is Type.INT:  # by squaring; past 63, only the parity can matter without overflow
        bits = where(exponent > 63, (exponent & 1) + 62, exponent)
        product, square = const(1), base
        for bit in range(6):
            product, square = where(equal(bits & (1 << bit), 0), product, product * square), square * square
        return where((exponent < 0) & ~equal(abs(base), 1), 0, product)
    magnitude = exp2(exponent * log2(abs(base)))
    is_odd = floor(exponent * 0.5) * 2 < exponent
    of_negative = where(equal(floor(exponent), exponent), where(is_odd, -magnitude, magnitude), _NAN)
    of_zero = where(exponent > 0, const(0.0), where(exponent < 0, const(_INF), const(1.0)))
    return where(equal(base, 0), of_zero, where(base < 0, of_negative, magnitude))


def clamp(input: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """At a limit, the gradient goes to the value, as in torch."""
    for limit, is_floor in ((min, True), (max, False)):
        if limit is not None:
            input, limit = _promote(input, limit, at_least=Type.INT)
            if input.type is Type.INT:
                input = maximum(input, limit) if is_floor else minimum(input, limit)
            else:
                input = where(input < limit if is_floor else input > limit, limit, input)
    return input


def exp(x: Node) -> Node:
    return exp2(_float(x) * LOG2E)


def log(x: Node) -> Node:
    return log2(x) * math.log(2)


def log1p(x: Node) -> Node:
    x = _float(x)
    rounded = x + 1
    return log(rounded) - where((rounded > 0) & (rounded < 2), (rounded - 1 - x) / rounded, 0)


def _decay(x: Node) -> Node:
    """exp(-|x|), with the slope of the right-hand branch at 0."""
    return exp(where(x >= 0, -x, x))


def sigmoid(x: Node) -> Node:
    x = _float(x)
    return where(x >= 0, 1, _decay(x)) / (_decay(x) + 1)


def softplus(input: Node, beta: Node | None = None, threshold: Node | None = None) -> Node:
    x = _float(input) if beta is None else times(_float(input), beta)
    smooth = where(x >= 0, x, 0) + log1p(_decay(x))
    if threshold is not None:
        smooth = where(x > _float(threshold), x, smooth)
    return smooth if beta is None else divide(smooth, beta)


def gelu(input: Node, approximate: str = "none") -> Node:
    x = _float(input)
    if approximate == "tanh":
        return x * 0.5 * (tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (erf(x * math.sqrt(0.5)) + 1)


def relu(input: Node, inplace: Node | None = None) -> Node:
    x = _number(input)
    return maximum(x, 0) if x.type is Type.INT else where(x <= 0, 0, x)


def leaky_relu(input: Node, negative_slope: Node | None = None, inplace: Node | None = None) -> Node:
    x = _float(input)
    return where(x > 0, x, x * (0.01 if negative_slope is None else _float(negative_slope)))


def _scaled(x: Node, alpha: Node | None) -> Node:
    return x if alpha is None else times(x, alpha)


_SPELLINGS: dict[str, Callable[..., Node]] = {
    "add": lambda input, other, alpha=None: plus(input, _scaled(other, alpha)),
    "sub subtract": lambda input, other, alpha=None: minus(input, _scaled(other, alpha)),
    "mul multiply": times,
    "div divide truediv true_divide": _div,
    "floordiv floor_divide": floor_divide,
    "mod remainder": remainder,
    "fmod": _fmod,
    "pow power": power,
    "neg negative": lambda x: -_number(x),
    "pos positive clone contiguous": lambda x: x,
    "abs absolute fabs": lambda x: abs(_number(x)),
    "sign sgn": sign,
    "square": lambda x: repeated_product(x, 2),
    "reciprocal": lambda x: repeated_product(x, -1),
    "minimum": least,
    "maximum": greatest,
    "clamp": clamp,
    "clip": lambda input, min=None, max=None, a_min=None, a_max=None: clamp(input, min or a_min, max or a_max),
    "clamp_min": lambda input, min: clamp(input, min=min),
    "clamp_max": lambda input, max: clamp(input, max=max),
    "lt less": less,
    "le less_equal": less_equal,
    "gt greater": lambda a, b: less(b, a),
    "ge greater_equal": lambda a, b: less_equal(b, a),
    "eq equal": equals,
    "ne not_equal": lambda a, b: ~equals(a, b),
    "isnan": lambda x: ~equals(x, x),
    "isinf": lambda x: equal(abs(_float(x)), _INF),
    "isfinite": lambda x: abs(_float(x)) < _INF,
    "and bitwise_and": both,
    "or bitwise_or": either,
    "xor bitwise_xor": differ,
    "invert bitwise_not bitwise_invert": invert,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
    "logical_not": lambda x: ~_truth(x),
    "lshift left_shift bitwise_left_shift": shift_left,
    "rshift right_shift bitwise_right_shift": shift_right,
    "where": select,
    "masked_fill": lambda input, mask, value: select(mask, value, input),
    "exp": exp,
    "exp2 special_exp2": exp2,
    "expm1": lambda x: where(_float(x) < 1, tanh(_float(x) * 0.5) * (exp(x) + 1), exp(x) - 1),
    "log": log,
    "log2": log2,
    "log10": lambda x: log2(x) * math.log10(2),
    "log1p": log1p,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "tanh": tanh,
    "sigmoid expit special_expit": sigmoid,
    "logsigmoid log_sigmoid": lambda x: -softplus(-_float(x)),
    "silu": lambda input, inplace=None: _float(input) * sigmoid(input),
    "relu": relu,
    "leaky_relu": leaky_relu,
    "gelu": gelu,
    "erf special_erf": erf,
    "softplus": softplus,
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "floor": floor,
    "ceil": ceil,
    "trunc": trunc,
    "round rint": round_,
    "float double half bfloat16": _float,
    "int long short": lambda x: convert(x, Type.INT),
    "bool": _truth,
}

# By the names that Python's operators, torch and NumPy give them.
ELEMENTWISE: dict[str, Callable[..., Node]] = {
    name: operation for names, operation in _SPELLINGS.items() for name in names.split()
}


def reduce(name: str, nodes: Any) -> Node:
    """One of REDUCTIONS over a few nodes."""
    prepare, combine = REDUCTIONS[name]
    return functools.reduce(combine, map(prepare, nodes))


REDUCTIONS: dict[str, tuple[Callable[[Node], Node], Callable[[Node, Node], Node]]] = {
    "any": (_truth, either),
    "all": (_truth, both),
    "sum": (_number, plus),
    "amin": (lambda x: x, least),
    "amax": (lambda x: x, greatest),
}
