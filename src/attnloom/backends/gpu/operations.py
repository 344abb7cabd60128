"""The operations of generated code that Triton has no single name for. They serve Gluon kernels too."""

import math

import triton
import triton.language as tl

from attnloom.expr import nodes

# Unlike `triton.jit`, this ignores TRITON_INTERPRET, so that one process can both compile and interpret a function.
jit = triton.JITFunction

LOG2E = tl.constexpr(nodes.LOG2E)
_RADIANS_PER_TURN, _TURNS_PER_RADIAN = tl.constexpr(math.tau), tl.constexpr(1 / math.tau)
_TOTAL_BITS = tl.constexpr(61)  # of a fixed-point sum, leaving room in an int64 for rounding


@jit
def floor_divide(a, b):
    # The hardware leaves division by 0, and of the lowest integer by -1, undefined.
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // divisor
    rest = a - quotient * divisor
    quotient = tl.where((rest != 0) & ((rest ^ divisor) < 0), quotient - 1, quotient)
    return tl.where(b == 0, 0, tl.where(b == -1, -a, quotient))


@jit
def modulo(a, b):
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    rest = a % divisor
    return tl.where((rest != 0) & ((rest ^ divisor) < 0), rest + divisor, rest)


@jit
def tanh(x):
    """To float32 accuracy. Near zero, where the exponential's form cancels, it is the polynomial of Cephes."""
    z = x * x
    series = ((-5.70498872745e-3 * z + 2.06390887954e-2) * z - 5.37397155531e-2) * z + 1.33314422036e-1
    far = 1.0 - 2.0 / (tl.exp2(tl.abs(x) * (2.0 * LOG2E)) + 1.0)
    return tl.where(z < 0.390625, (series * z - 3.33332819422e-1) * z * x + x, tl.where(x < 0, -far, far))


@jit
def approximate_tanh(x):
    """One instruction on NVIDIA GPUs, with a relative error of 2**-11."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@jit
def erf(x):
    """To float32 accuracy, with the CPU's polynomials. Triton's own branches, and is slow to compile for a tile."""
    z, size = x * x, tl.minimum(tl.abs(x), 4.0)
    near = ((7.85388143e-05 * z - 0.000801020075) * z + 0.00518832865) * z - 0.0268538126
    near = ((near * z + 0.112835852) * z - 0.376126258) * z + 1.12837917
    far = ((0.000222513307 * size - 0.00380731937) * size + 0.0297642316) * size - 0.145196987
    far = 1.0 - tl.exp2(((far * size - 0.924646151) * size - 1.62369466) * size - 0.00105835712)
    return tl.where(z >= 1.0, tl.where(x < 0, -far, far), near * x)


@jit
def sine(x, TURNS: tl.constexpr):
    """sin(x + 2 pi TURNS), reduced in float64. Triton's own has a loop, which takes minutes to compile for a tile."""
    turns = x.to(tl.float64) * _TURNS_PER_RADIAN + TURNS
    turns -= tl.floor(turns + 0.5)
    rest = tl.where(turns > 0.25, 0.5 - turns, tl.where(turns < -0.25, -0.5 - turns, turns))
    return _sine_series((rest * _RADIANS_PER_TURN).to(tl.float32))


@jit
def sine_of_score(x, TURNS: tl.constexpr):
    """The same, reduced in float32. That loses less than the last digit of x, which a score does not have."""
    magic = 12582912.0  # 1.5 * 2**23: adding it leaves the nearest integer in the low bits
    shifted = x * (2.0 * _TURNS_PER_RADIAN) + 2.0 * TURNS + magic
    taken = shifted - magic - 2.0 * TURNS
    rest = x - taken * 3.140625 - taken * 9.67502593994140625e-4 - taken * 1.509957990978376e-7
    rest = tl.where(tl.abs(rest) > 2.0, x * 0.0, rest)
    return _sine_series(tl.where((shifted.to(tl.int32, bitcast=True) & 1) == 0, rest, -rest))


@jit
def _sine_series(angle):
    z = angle * angle
    series = (((z * (1 / 6227020800) - 1 / 39916800) * z + 1 / 362880) * z - 1 / 5040) * z + 1 / 120
    return (series * z - 1 / 6) * z * angle + angle


@jit
def in_log2(lse, error):
    """`lse + error` in units of log2, as the nearest float and the rest, which large logits need."""
    high = lse * LOG2E
    return high, tl.fma(lse, LOG2E, -high) + error * LOG2E


@jit
def fixed_point_shift(peak, count_bits):
    """The power of two that fills an int64 with the sum of 2**count_bits numbers, given the bits of the largest."""
    return tl.minimum(_TOTAL_BITS - count_bits - ((peak >> 23) - 126), 126)


@jit
def power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@jit
def add_gradient(target, offsets, values, MEASURE: tl.constexpr):
    """Add a tile of values to a gradient, with one atomic for each distinct offset where that is cheap to see."""
    if MEASURE:
        size = _total(tl.abs(values)).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.atomic_max(target.peak, size, sem="relaxed")
    elif len(offsets.shape) == 0:
        _add(target, offsets, _total(values))
    elif offsets.shape[0] == 1:
        # Without the axis of size 1. Triton 3.6 would add once for each register that holds a copy along it.
        _add(target, tl.max(offsets, 0), tl.sum(values, 0))
    elif offsets.shape[1] == 1:
        _add(target, tl.max(offsets, 1), tl.sum(values, 1))
    else:
        # Far from the diagonal, a whole tile reads the same entry of a clamped table.
        first = tl.min(tl.min(offsets, 1), 0)
        if first == tl.max(tl.max(offsets, 1), 0):
            _add(target, first, _total(values))
        else:
            _add(target, offsets, values)


@jit
def _total(tile):
    return tl.sum(tl.sum(tile, 1), 0)


@jit
def _add(target, offsets, values):
    if target.sums.dtype.element_ty == tl.int64:
        unit = power_of_two(fixed_point_shift(tl.load(target.peak), target.count_bits))
        amounts = tl.floor(values * unit + 0.5).to(tl.int64)
    else:
        amounts = values.to(target.sums.dtype.element_ty)
    tl.atomic_add(target.sums + offsets, amounts, mask=amounts != 0, sem="relaxed")
