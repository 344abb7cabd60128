"""The elementary functions of a DOUBLE, as arithmetic that any back end can emit, within a few units in the last place.

A C library's would take one lane at a time on a CPU, and minutes to compile for a tile on a GPU.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable

from attnloom.expr.functions import erfc, exp2, polynomial
from attnloom.expr.nodes import LOG2E, Node, Op, Type, apply, bitcast, cast, equal, maximum, minimum, where
from attnloom.expr.operations import saturated

# Their sum is pi. All but the last have 22 bits, so that their products with a count of turns are exact.
_PI_PARTS = (3.141592025756836, 6.278328328335192e-07, 1.2446743939339977e-13, 4.044532497591901e-21)


def bits_of(number: float) -> int:
    """As which a kernel is handed a DOUBLE."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _floor(x: Node) -> Node:
    return apply(Op.FLOOR, x)


def _exp2(x: Node) -> Node:
    def power_of_two(exponent: Node) -> Node:
        return bitcast(apply(Op.SHL, cast(saturated(exponent, -1022, 1023), Type.INT) + 1023, 52))

    x = minimum(maximum(x, -1100), 1100)
    whole = _floor(x + 0.5)
    half = _floor(whole * 0.5)
    rest = polynomial(x - whole, [math.log(2) ** term / math.factorial(term) for term in range(14)])
    return rest * power_of_two(half) * power_of_two(whole - half)


def _log2(x: Node) -> Node:
    is_tiny = x < 2.0**-1022
    bits = bitcast(where(is_tiny, x * 2.0**54, x))
    exponent = (bits - 0x3FE6A09E667F3BCD) >> 52  # leaves a mantissa between the square roots of 1/2 and 2
    mantissa = bitcast(bits - apply(Op.SHL, exponent, 52))
    ratio = (mantissa - 1) / (mantissa + 1)
    whole = cast(where(is_tiny, exponent - 54, exponent), Type.DOUBLE)
    result = ratio * polynomial(ratio * ratio, [2 * LOG2E / power for power in range(1, 23, 2)]) + whole
    return where(x > 0, where(x < math.inf, result, x), where(equal(x, 0), -math.inf, x * math.nan))


def _sine(x: Node, quarter_turns: int) -> Node:
    half_turns = _floor(x * (1 / math.pi) + (quarter_turns + 1) / 2)
    taken = half_turns - quarter_turns / 2
    rest = minimum(maximum(functools.reduce(lambda left, part: left - taken * part, _PI_PARTS, x), -1.6), 1.6)
    series = polynomial(rest * rest, [(-1) ** term / math.factorial(2 * term + 1) for term in range(12)])
    return where(equal(_floor(half_turns * 0.5) * 2, half_turns), rest, -rest) * series


def _tanh(x: Node) -> Node:
    y = minimum(abs(x), 20) * 2
    near = y * polynomial(y, [1 / math.factorial(term + 1) for term in range(16)])
    less_one = where(y < 0.7, near, exp2(y * LOG2E) - 1)
    size = less_one / (less_one + 2)
    return where(x < 0, -size, size)


def _erf(x: Node) -> Node:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(13)]
    return where(abs(x) < 0.5, x * polynomial(x * x, terms), 1 - erfc(x))


_EXPANSIONS: dict[Op, Callable[[Node], Node]] = {
    Op.EXP2: _exp2,
    Op.LOG2: _log2,
    Op.SIN: lambda x: _sine(x, 0),
    Op.COS: lambda x: _sine(x, 1),
    Op.TANH: _tanh,
    Op.ERF: _erf,
}


def expanded(node: Node) -> Node | None:
    """The same value in simpler terms, if the node is one of these functions."""
    is_ours = node.type is Type.DOUBLE and node.op in _EXPANSIONS
    return _EXPANSIONS[node.op](node.args[0]) if is_ours else None
