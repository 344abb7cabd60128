"""The values and control flow of a small vector language.

Scalars broadcast against vectors, and a Python number takes the kind of the value beside it. LLVM splits vectors that
are wider than the machine's.
"""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from attnloom.backends.cpu.module import at_entry, current, declare, instruction, statement


class Kind(enum.Enum):
    """F16 and BF16 are for storage: convert them before computing."""

    BOOL = "i1", 1, "i1"
    I8 = "i8", 8, "i8"
    I16 = "i16", 16, "i16"
    I32 = "i32", 32, "i32"
    I64 = "i64", 64, "i64"
    F16 = "half", 16, "f16"
    BF16 = "i16", 16, "bf16"  # held as integers, since LLVM calls a library for each lane of a `bfloat`
    F32 = "float", 32, "f32"
    F64 = "double", 64, "f64"

    def __init__(self, text: str, bits: int, suffix: str) -> None:
        self.text, self.bits, self.suffix = text, bits, suffix
        self.size = bits // 8
        self.is_float = "f" in suffix

    __hash__ = object.__hash__


BOOL, I8, I16, I32, I64, F16, BF16, F32, F64 = Kind
KINDS = {"bool": I8, "float16": F16, "bfloat16": BF16, "float32": F32, "float64": F64} | {
    f"{sign}int{kind.bits}": kind for kind in (I8, I16, I32, I64) for sign in ("", "u")
}
INTEGERS = {kind.bits: kind for kind in (I8, I16, I32, I64)}
Number: TypeAlias = "Value | int | float"
Index: TypeAlias = "Value | int"


def type_name(kind: Kind, lanes: int) -> str:
    return f"<{lanes} x {kind.text}>" if lanes else kind.text


def emit(text: str, kind: Kind, lanes: int = 0) -> Value:
    return Value(instruction(text), kind, lanes)


def constant(x: Number, kind: Kind, lanes: int = 0) -> Value:
    """`x` as that many lanes of `kind`."""
    if isinstance(x, Value):
        return x.to(kind).splat(lanes)
    if kind in (F16, F32, F64):
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", x if kind is F64 else np.float32(x)).hex()
    else:
        text = str(int(x))
    return Value(f"splat ({kind.text} {text})" if lanes else text, kind, lanes)


def iota(lanes: int) -> Value:
    return Value("<" + ", ".join(f"i32 {lane}" for lane in range(lanes)) + ">", I32, lanes)


def unify(*numbers: Number) -> list[Value]:
    values = [x for x in numbers if isinstance(x, Value)]
    plain = F32 if any(isinstance(x, float) for x in numbers) else I64
    kind = max((x.kind for x in values), key=lambda kind: (kind.is_float, kind.bits), default=plain)
    lanes = max((x.lanes for x in values), default=0)
    return [constant(x, kind, lanes) for x in numbers]


def _operator(on_integers: str, on_floats: str = "", *, swap: bool = False) -> Callable[[Value, Number], Value]:
    def method(self: Value, other: Number) -> Value:
        a, b = unify(other, self) if swap else unify(self, other)
        op = on_floats if a.kind.is_float else on_integers
        return emit(f"{op} {a}, {b.name}", BOOL if "cmp" in op else a.kind, a.lanes)

    return method


class Value:
    """A scalar (no lanes) or a vector. `//` and `%` round towards zero, and trap on a zero divisor."""

    __slots__ = ("kind", "lanes", "name")

    def __init__(self, name: str, kind: Kind, lanes: int = 0) -> None:
        self.name, self.kind, self.lanes = name, kind, lanes

    @property
    def type(self) -> str:
        return type_name(self.kind, self.lanes)

    @property
    def suffix(self) -> str:
        """The type as the name of an intrinsic spells it."""
        return f"v{self.lanes}{self.kind.suffix}" if self.lanes else self.kind.suffix

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written: use where() or when()")

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", swap=True)
    __rshift__, shift_in_zeros = _operator("ashr"), _operator("lshr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def __neg__(self) -> Value:
        return emit(f"fneg {self}", self.kind, self.lanes) if self.kind.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.kind.is_float else maximum(self, -self)

    def __getitem__(self, lanes: Index | slice) -> Value:
        if isinstance(lanes, slice):
            return shuffle(self, self, range(self.lanes)[lanes])
        return emit(f"extractelement {self}, {constant(lanes, I32)}", self.kind)

    def splat(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        one = emit(f"insertelement <1 x {self.kind.text}> poison, {self}, i32 0", self.kind, 1)
        return emit(f"shufflevector {one}, {one}, <{lanes} x i32> zeroinitializer", self.kind, lanes)

    def padded(self, lanes: int) -> Value:
        """Followed by zeros."""
        if self.lanes == lanes:
            return self
        return shuffle(self, constant(0, self.kind, self.lanes), [min(lane, self.lanes) for lane in range(lanes)])

    def _converted(self, op: str, kind: Kind, lanes: int | None = None) -> Value:
        lanes = self.lanes if lanes is None else lanes
        return emit(f"{op} {self} to {type_name(kind, lanes)}", kind, lanes)

    def view(self, kind: Kind) -> Value:
        """The same bits as another kind. Booleans pack into an integer, lane 0 lowest, and unpack from one."""
        lanes = max(self.lanes, 1) * self.kind.bits // kind.bits
        return self._converted("bitcast", kind, 0 if lanes == 1 and self.lanes != 1 else lanes)

    def unsigned(self, kind: Kind) -> Value:
        """Widened with zeros."""
        return self._converted("zext", kind)

    def to(self, kind: Kind) -> Value:
        if kind is self.kind:
            return self
        if self.kind is BF16:
            return (self.unsigned(I32) << 16).view(F32).to(kind)
        if kind is BF16:
            return self.to(F32)._rounded_to_bfloat16()
        if self.kind is BOOL:
            return self._converted("uitofp" if kind.is_float else "zext", kind)
        if self.kind.is_float != kind.is_float:
            return self._converted("sitofp" if kind.is_float else "fptosi", kind)
        widen, narrow = ("fpext", "fptrunc") if kind.is_float else ("sext", "trunc")
        return self._converted(widen if kind.bits > self.kind.bits else narrow, kind)

    def _rounded_to_bfloat16(self) -> Value:
        if current().target.has("avx512bf16") and self.lanes == 64:
            return joined([self[:32].to(BF16), self[32:].to(BF16)])
        if current().target.has("avx512bf16") and self.lanes in (16, 32):
            name, halves = ("cvtne2ps2bf16", [self[16:], self[:16]]) if self.lanes == 32 else ("cvtneps2bf16", [self])
            result = f"<{self.lanes} x bfloat>"
            rounded = call_text(f"llvm.x86.avx512bf16.{name}.512", result, *map(str, halves))
            return emit(f"bitcast {result} {rounded} to {type_name(BF16, self.lanes)}", BF16, self.lanes)
        bits = self.view(I32)
        to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return where(self.differs(self), 0x7FC0, to_even)._converted("trunc", BF16)


class Variable:
    """A value that changes inside loops and branches. LLVM keeps it in a register."""

    def __init__(self, first: Number) -> None:
        (self._like,) = unify(first)
        with at_entry():
            self._slot = instruction(f"alloca {self._like.type}")
        self.value = self._like

    @property
    def value(self) -> Value:
        return emit(f"load {self._like.type}, ptr {self._slot}", self._like.kind, self._like.lanes)

    @value.setter
    def value(self, x: Number) -> None:
        statement(f"store {constant(x, self._like.kind, self._like.lanes)}, ptr {self._slot}")


def call_text(name: str, result: str, *arguments: str) -> str:
    """Call an external function on arguments written as "type name"."""
    types = (text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in arguments)
    declare(f"declare {result} @{name}({', '.join(types)})")
    text = f"call {result} @{name}({', '.join(arguments)})"
    if result != "void":
        return instruction(text)
    statement(text)
    return ""


def call(name: str, like: Value, *arguments: object) -> Value:
    """Call an external function whose result has the type of `like`."""
    return Value(call_text(name, like.type, *map(str, arguments)), like.kind, like.lanes)


def intrinsic(name: str, *numbers: Number) -> Value:
    values = unify(*numbers)
    return call(f"llvm.{name}.{values[0].suffix}", values[0], *values)


def fma(a: Number, b: Number, c: Number) -> Value:
    return intrinsic("fmuladd", a, b, c)


def trailing_zeros(x: Value) -> Value:
    return call(f"llvm.cttz.{x.suffix}", x, x, "i1 0")


def leading_zeros(x: Value) -> Value:
    return call(f"llvm.ctlz.{x.suffix}", x, x, "i1 0")


def where(condition: Value, a: Number, b: Number) -> Value:
    x, y = unify(a, b)
    lanes = max(condition.lanes, x.lanes)
    return emit(f"select {condition}, {x.splat(lanes)}, {y.splat(lanes)}", x.kind, lanes)


def maximum(a: Number, b: Number) -> Value:
    """One instruction on x86. With a NaN on either side, the result is `b`."""
    x, y = unify(a, b)
    return where(x > y, x, y)


def minimum(a: Number, b: Number) -> Value:
    x, y = unify(a, b)
    return where(x < y, x, y)


def shuffle(a: Value, b: Value, lanes: Iterable[int]) -> Value:
    picks = [f"i32 {lane}" for lane in lanes]
    return emit(f"shufflevector {a}, {b}, <{len(picks)} x i32> <{', '.join(picks)}>", a.kind, len(picks))


def joined(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    while len(parts) > 1:
        parts = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def parted(x: Value, lanes: int) -> list[Value]:
    return [x[first : first + lanes] for first in range(0, x.lanes, lanes)]


def interleaved(a: Value, b: Value) -> Value:
    """a0 b0 a1 b1 ..."""
    return shuffle(a, b, [lane + side for lane in range(a.lanes) for side in (0, a.lanes)])


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of 32-bit numbers, by shuffles that stay within or move whole 128-bit groups."""
    size, rows = len(rows), list(rows)
    groups = range(0, size, 4)
    for step, pattern in ((1, (0, size, 1, size + 1)), (2, (0, 1, size, size + 1))):
        for low in (row for row in range(size) if not row & step):
            a, b = rows[low], rows[low + step]
            rows[low], rows[low + step] = (
                shuffle(a, b, [group + half + lane for group in groups for lane in pattern]) for half in (0, 2)
            )
    rows = [rows[group + row] for group in groups for row in (0, 2, 1, 3)]
    for step in (step for step in (4, 8) if step < size):
        for low in (row for row in range(size) if not row & step):
            a, b = rows[low], rows[low + step]
            rows[low], rows[low + step] = (
                shuffle(a, b, [group + lane for group in range(odd, 2 * size, 8) for lane in range(4)])
                for odd in (0, 4)
            )
    return rows


def fold(x: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Reduce a power of two of lanes to a scalar."""
    while x.lanes > 1:
        x = combine(x[: x.lanes // 2], x[x.lanes // 2 :])
    return x[0]


def any_lane(condition: Value) -> Value:
    return call(f"llvm.vector.reduce.or.{condition.suffix}", constant(0, BOOL), condition)


def ceil_quotient(count: Value, size: Index) -> Value:
    return (count + size - 1) // size


def round_up(x: Value, multiple: int) -> Value:
    """`multiple` is a power of two."""
    return (x + (multiple - 1)) & -multiple


@contextmanager
def when(condition: Value) -> Iterator[None]:
    label = next(current().ids)
    statement(f"br {condition}, label %then{label}, label %end{label}\nthen{label}:")
    yield
    statement(f"br label %end{label}\nend{label}:")


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    label = next(current().ids)
    statement(f"br label %head{label}\nhead{label}:")
    statement(f"br {condition()}, label %body{label}, label %end{label}\nbody{label}:")
    yield
    statement(f"br label %head{label}\nend{label}:")


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
    """A loop at run time, with a 64-bit index."""
    index = Variable(constant(start, I64))
    with while_(lambda: index.value < stop):
        yield index.value
        index.value = emit(f"add nsw {index.value}, {constant(step, I64).name}", I64)
