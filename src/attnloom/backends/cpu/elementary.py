"""Elementary functions of float32 values, as polynomials that vectorise and need no C library.

Each is within a few units in the last place, and passes on a NaN.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from attnloom.backends.cpu.module import current
from attnloom.backends.cpu.vector import (
    F32,
    F64,
    I32,
    Value,
    call,
    fma,
    intrinsic,
    joined,
    maximum,
    minimum,
    parted,
    where,
)
from attnloom.expr.nodes import LOG2E

# Coefficients start at the constant term. Those that are not Taylor's minimise the largest relative error.
_EXP2 = {  # 2**x on 0 .. 1, by degree
    3: (1.0, 0.695116816, 0.22764486, 0.0770671618),  # error 9e-05
    4: (1.0, 0.693044843, 0.241280217, 0.0522424477, 0.0134267007),  # error 3e-06
    5: (1.0, 0.693151312, 0.240164449, 0.055799916, 0.00901702634, 0.00186713195),  # error 8e-08
}
_EXP2_CENTRED = {  # 2**x on -1/2 .. 1/2, by degree
    3: (1.0, 0.693282931, 0.242210998, 0.055008934),  # error 1e-04
    4: (1.0, 0.693124193, 0.240240986, 0.0559064304, 0.00958285393),  # error 3e-06
    5: (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151328, 0.00132647277),  # error 9e-08
}
# (2**x - 1) / x on -1/2 .. 1/2
_EXP2_LESS_ONE = (0.693147188, 0.240226498, 0.0555035743, 0.0096182375, 0.00133907361, 0.000154035132)
# erf(x) / x in x * x, on 0 .. 1
_ERF = (1.12837917, -0.376126258, 0.112835852, -0.0268538126, 0.00518832865, -0.000801020075, 7.85388143e-05)
# log2(1 - erf(x)) on 1 .. 4
_LOG2_ERFC = (-0.00105835712, -1.62369466, -0.924646151, -0.145196987, 0.0297642316, -0.00380731937, 0.000222513307)
_LOG2 = tuple(2 * LOG2E / power for power in (1, 3, 5, 7, 9))  # log2((1 + s) / (1 - s)) / s in s * s
_SIN = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(7))  # sin(x) / x in x * x
_PI_REST = 1.2246467991473532e-16  # pi - math.pi


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    *lower, second, highest = coefficients
    return functools.reduce(lambda total, term: fma(total, x, term), reversed(lower), fma(x, highest, second))


def _exp2_avx512(x: Value, degree: int) -> Value:
    """Both instructions treat infinities as exp2 needs, so there is nothing to clamp."""
    round_down, every_lane, usual_rounding = "i32 9", "i16 -1", "i32 4"

    def each(name: str, firsts: Sequence[Value], seconds: Sequence[object]) -> list[Value]:
        name = f"llvm.x86.avx512.mask.{name}.ps.512"
        return [call(name, a, a, b, a, every_lane, usual_rounding) for a, b in zip(firsts, seconds, strict=True)]

    registers = parted(x, 16)
    power = _polynomial(joined(each("reduce", registers, [round_down] * len(registers))), _EXP2[degree])
    return joined(each("scalef", parted(power, 16), registers))


def _has_scalef(x: Value) -> bool:
    """A scalar must get the same bits as a lane, since what is uniform in one kernel varies in another."""
    return (x.lanes >= 16 or not x.lanes) and current().target.has("avx512dq")


def exp2_weight(x: Value, degree: int = 5) -> Value:
    """2**x for x below 127. It is exactly 1 at 0, and exactly 0 below -150, -inf included."""
    if _has_scalef(x):
        return _exp2_avx512(x, degree) if x.lanes else _exp2_avx512(x.splat(16), degree)[0]
    x = maximum(-127.0, x)
    magic = 1.5 * 2**23 + 127  # adding it leaves round(x) + 127 in the low bits
    shifted = x + magic
    return _polynomial(x - (shifted - magic), _EXP2_CENTRED[degree]) * (shifted.view(I32) << 23).view(F32)


def exp2(x: Value) -> Value:
    if _has_scalef(x):
        return exp2_weight(x)
    is_large = x > 64.0
    return exp2_weight(where(is_large, minimum(x, 129.0) - 64.0, x)) * where(is_large, 2.0**64, 1.0)


def log2(x: Value) -> Value:
    is_tiny = x < 2.0**-126
    bits = where(is_tiny, x * 2.0**24, x).view(I32)
    exponent = (bits - 0x3F3504F3) >> 23  # leaves a mantissa between the square roots of 1/2 and 2
    mantissa = (bits - (exponent << 23)).view(F32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    result = fma(ratio, _polynomial(ratio * ratio, _LOG2), exponent.to(F32) - where(is_tiny, 24.0, 0.0))
    return where(x > 0.0, where(x < math.inf, result, x), where(x.equals(0.0), -math.inf, math.nan))


def tanh(x: Value) -> Value:
    """With m = exp(2|x|) - 1, found without cancellation, the result is m / (m + 2)."""
    power = minimum(10.0, abs(x)) * (2 * LOG2E)
    magic = 1.5 * 2**23 + 127
    shifted = power + magic
    fraction, whole = power - (shifted - magic), (shifted.view(I32) << 23).view(F32)
    less_one = fma(_polynomial(fraction, _EXP2_LESS_ONE) * fraction, whole, whole - 1.0)
    return intrinsic("copysign", less_one / (less_one + 2.0), x)


def erf(x: Value) -> Value:
    size = minimum(4.0, abs(x))
    far = 1.0 - exp2_weight(_polynomial(size, _LOG2_ERFC))
    return where(size < 1.0, x * _polynomial(x * x, _ERF), intrinsic("copysign", far, x))


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2). The reduction is in float64, as positions times frequencies are large."""
    wide = x.to(F64)
    half_turns = intrinsic("floor", fma(wide, 1 / math.pi, (quarter_turns + 1) / 2))
    taken = half_turns - quarter_turns / 2
    rest = fma(taken, -_PI_REST, fma(taken, -math.pi, wide)).to(F32)
    rest = minimum(1.6, maximum(-1.6, rest))
    is_odd = (intrinsic("floor", half_turns * 0.5) * 2.0).differs(half_turns)
    return where(is_odd, -rest, rest) * _polynomial(rest * rest, _SIN)


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)
