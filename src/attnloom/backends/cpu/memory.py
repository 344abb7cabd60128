"""Addresses in the vector language. Every access goes through `Pointer`, which is where bounds are checked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from attnloom.backends.cpu.module import at_entry, current, declare, instruction, statement
from attnloom.backends.cpu.vector import (
    I8,
    I32,
    I64,
    INTEGERS,
    Index,
    Kind,
    Number,
    Value,
    any_lane,
    call,
    call_text,
    constant,
    emit,
    loop,
    shuffle,
    type_name,
    where,
)

LINE = 64  # bytes in a cache line
FAULT = "attnloom_fault"  # a global: 0, or 1 + the number of a region that an access has missed
_HARMLESS = "attnloom_harmless"  # where such an access goes instead


class Region(NamedTuple):
    """The addresses that a pointer may touch."""

    start: Value
    stop: Value
    number: int


class Pointer(NamedTuple):
    """A typed address. Offsets count elements, in 64 bits."""

    name: str
    kind: Kind
    region: Region | None = None

    @staticmethod
    def at(address: Value, kind: Kind) -> Pointer:
        return Pointer(instruction(f"inttoptr {address} to ptr"), kind)

    @staticmethod
    def on_stack(kind: Kind, count: int) -> Pointer:
        """For a few bytes only: the caller's stack may be small."""
        with at_entry():
            return Pointer(instruction(f"alloca [{count} x {kind.text}], align {LINE}"), kind)

    @property
    def address(self) -> Value:
        return emit(f"ptrtoint ptr {self.name} to i64", I64)

    @property
    def argument(self) -> str:
        return f"ptr {self.name}"

    def offset(self, index: Index) -> Pointer:
        if isinstance(index, int) and index == 0:
            return self
        name = instruction(f"getelementptr {self.kind.text}, ptr {self.name}, {constant(index, I64)}")
        return Pointer(name, self.kind, self.region)

    def view(self, kind: Kind) -> Pointer:
        return Pointer(self.name, kind, self.region)

    def within(self, label: str, stop: Index, start: Index = 0) -> Pointer:
        """The same address, which may reach only the elements `start .. stop - 1` when bounds are checked."""
        module = current()
        if not module.checks_bounds:
            return self
        module.regions.append(label)
        region = Region(self.offset(start).address, self.offset(stop).address, len(module.regions))
        return Pointer(self.name, self.kind, region)

    def _diverted(self, address: Value, size: int) -> Value:
        assert self.region is not None
        declare(f"@{FAULT} = global i64 0")
        declare(f"@{_HARMLESS} = internal global [65536 x i8] zeroinitializer, align {LINE}")
        misses = (address < self.region.start) | (address + size > self.region.stop)
        fault, harmless = Pointer(f"@{FAULT}", I64), Pointer(f"@{_HARMLESS}", I8)
        has_missed = any_lane(misses) if misses.lanes else misses
        Pointer.at(where(has_missed, fault.address, harmless.address), I64).store(0, self.region.number)
        return where(misses, harmless.address, address)

    def checked(self, index: Index, count: int) -> str:
        """The operand for an access to `count` elements."""
        place = self.offset(index)
        if self.region is not None:
            place = Pointer.at(self._diverted(place.address, count * self.kind.size), self.kind)
        return place.argument

    def load(self, index: Index = 0, lanes: int = 0, *, is_kept_apart: bool = False) -> Value:
        """`is_kept_apart` stops LLVM from merging it with another access."""
        place, word = self.checked(index, max(lanes, 1)), "load volatile" if is_kept_apart else "load"
        return emit(f"{word} {type_name(self.kind, lanes)}, {place}, align 1", self.kind, lanes)

    def load_doubled(self, index: Index, lanes: int, odd: int) -> Value:
        """The even or the odd elements, each twice. x86 does that for free in a load with no other use."""
        x = self.load(index, lanes, is_kept_apart=True)
        return shuffle(x, x, [lane & ~1 | odd for lane in range(lanes)])

    def store(self, index: Index, x: Number) -> None:
        lanes = x.lanes if isinstance(x, Value) else 0
        statement(f"store {constant(x, self.kind, lanes)}, {self.checked(index, max(lanes, 1))}, align 1")

    def add(self, index: Index, x: Value) -> None:
        self.store(index, self.load(index, x.lanes) + x)

    def fill(self, start: Index, stop: Index, x: Number, lanes: int = 0) -> None:
        """With `lanes`, the count is rounded up to a multiple of it."""
        with loop(start, stop, max(lanes, 1)) as index:
            self.store(index, constant(x, self.kind, lanes))

    def gather(self, indices: Value) -> Value:
        """One element for each lane of the indices."""
        lanes = indices.lanes
        if not lanes:
            return self.load(indices)
        if self.region is None:
            places = instruction(f"getelementptr {self.kind.text}, ptr {self.name}, {indices}")
        else:
            addresses = self._diverted(self.address + indices.to(I64) * self.kind.size, self.kind.size)
            places = instruction(f"inttoptr {addresses} to <{lanes} x ptr>")
        like = constant(0, self.kind, lanes)
        suffix = like.suffix.replace("bf16", "i16")
        arguments = f"<{lanes} x ptr> {places}", "i32 1", f"<{lanes} x i1> splat (i1 1)", like
        return call(f"llvm.masked.gather.{suffix}.v{lanes}p0", like, *arguments)

    def compress(self, index: Value, x: Value, is_kept: Value) -> Value:
        """Store the kept lanes one after another, and return the next index. It may touch as many as `x` has lanes."""
        if current().target.has("avx512f"):
            self.store(index, call(f"llvm.experimental.vector.compress.{x.suffix}", x, x, is_kept, x))
            bits = is_kept.view(INTEGERS[x.lanes])
            return index + call(f"llvm.ctpop.{bits.suffix}", bits, bits).to(I64)
        steps = is_kept.to(I32)
        for lane in range(x.lanes):
            self.store(index, x[lane])
            index += steps[lane]
        return index

    def prefetch(self, index: Index, level: int = 2) -> None:
        """Into that level of the cache. A prefetch never faults, so the index may be out of bounds."""
        call_text("llvm.prefetch.p0", "void", self.offset(index).argument, "i32 0", f"i32 {4 - level}", "i32 1")

    def atomic(self, op: str, index: Index, x: Number, order: str = "seq_cst") -> Value:
        """One of LLVM's `atomicrmw` operations; returns the old value."""
        return emit(f"atomicrmw {op} {self.checked(index, 1)}, {constant(x, self.kind)} {order}", self.kind)

    def atomic_load(self, index: Index) -> Value:
        place = self.checked(index, 1)
        return emit(f"load atomic {self.kind.text}, {place} seq_cst, align {self.kind.size}", self.kind)


class Matrix(NamedTuple):
    """A buffer whose strides are compiled in."""

    pointer: Pointer
    stride: int
    step: int = 1  # between columns; vectors need 1

    def at(self, row: Index, column: Index = 0) -> Matrix:
        """The part from that row and column on."""
        return Matrix(self.pointer.offset(row * self.stride).offset(column * self.step), self.stride, self.step)

    def load(self, row: Index, column: Index = 0, lanes: int = 0) -> Value:
        return self.at(row, column).pointer.load(0, lanes)

    def store(self, row: Index, column: Index, x: Number) -> None:
        self.at(row, column).pointer.store(0, x)

    def view(self, kind: Kind) -> Matrix:
        return Matrix(self.pointer.view(kind), self.stride * self.pointer.kind.size // kind.size)

    def flipped(self) -> Matrix:
        """The transpose, without a copy."""
        return Matrix(self.pointer, self.step, self.stride)


class Stack(NamedTuple):
    """Matrices of one shape, one after another."""

    first: Matrix
    size: int

    def of(self, index: Index) -> Matrix:
        return self.first._replace(pointer=self.first.pointer.offset(index * self.size))


class Scratch:
    """One thread's part of the workspace, handed out while the kernel is written. Nothing in it starts as zero."""

    def __init__(self, base: Pointer) -> None:
        self._base = base
        self.size = 0

    def array(self, label: str, kind: Kind, count: int) -> Pointer:
        pointer = self._base.offset(self.size).view(kind).within(label, count)
        self.size += aligned(count * kind.size, LINE)
        return pointer

    def matrix(self, label: str, kind: Kind, rows: int, columns: int) -> Matrix:
        return Matrix(self.array(label, kind, rows * columns), columns)

    def stack(self, label: str, kind: Kind, count: int, rows: int, columns: int) -> Stack:
        return Stack(self.matrix(label, kind, count * rows, columns), rows * columns)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def aligned(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


@contextmanager
def flushing_denormals(*, of_operands: bool = False) -> Iterator[None]:
    """Make results below 2**-126 zero, and perhaps operands too.

    On x86 each such result costs over a hundred cycles, and a steep bias such as ALiBi makes many.
    """
    if not current().target.is_x86:
        yield
        return
    slot = Pointer.on_stack(I32, 1)
    call_text("llvm.x86.sse.stmxcsr", "void", slot.argument)
    mode = slot.load()
    slot.store(0, mode | 0x8000 | 0x40 * of_operands)
    call_text("llvm.x86.sse.ldmxcsr", "void", slot.argument)
    yield
    slot.store(0, mode)
    call_text("llvm.x86.sse.ldmxcsr", "void", slot.argument)
