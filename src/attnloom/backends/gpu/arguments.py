"""The values that kernels take, described before any address is known.

Beside these, a plain int is a 32-bit integer, a float is a float32, and tuples nest.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import Any

from attnloom.call.symbols import computed, float32_bits

ALIGNMENT = 16

# For each dtype, Triton's name and the size in bytes.
_DTYPES = {
    "bool": ("u8", 1),
    **{f"int{bits}": (f"i{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"u{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    "float8_e4m3fn": ("fp8e4nv", 1),
    "float16": ("fp16", 2),
    "bfloat16": ("bf16", 2),
    "float32": ("fp32", 4),
    "float64": ("fp64", 8),
}


def itemsize(dtype: str) -> int:
    return _DTYPES[dtype][1]


class Region(enum.Enum):
    INPUT = enum.auto()
    SCHEDULE = enum.auto()  # a frozen mask's: these inputs come last
    OUTPUT = enum.auto()
    SCRATCH = enum.auto()
    ZEROED = enum.auto()


@dataclass(frozen=True, slots=True)
class Pointer:
    region: Region
    index: int  # which input or output
    dtype: str
    offset: int = 0  # in bytes
    aligned: bool = True

    def __add__(self, elements: int) -> Pointer:
        step = elements * itemsize(self.dtype)
        return Pointer(self.region, self.index, self.dtype, self.offset + step, self.aligned and step % ALIGNMENT == 0)


@dataclass(frozen=True, slots=True)
class Integer:
    """An integer of a stated width, which the compiler may assume to be a multiple of `multiple`."""

    value: int
    bits: int = 64
    multiple: int = 1


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A view for Hopper's tensor memory accelerator. Reads past `shape` give 0, and writes there are dropped."""

    pointer: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; the last is 1, and the others are multiples of 16 bytes
    block_shape: tuple[int, ...]
    layout: Any = None  # Gluon's layout of a block in shared memory
    columns: int | None = None  # that are copied, if fewer than a block's. A swizzled row keeps its width


Leaf = Pointer | Descriptor | Integer | int | float


def type_name(leaf: Leaf) -> str:
    """The type as Triton's signatures spell it."""
    match leaf:
        case Pointer():
            return "*" + _DTYPES[leaf.dtype][0]
        case Integer():
            return f"i{leaf.bits}"
        case Descriptor():
            layout = "" if leaf.layout is None else f",{leaf.layout!r}"
            return f"tensordesc<{_DTYPES[leaf.pointer.dtype][0]}[{','.join(map(str, leaf.block_shape))}]{layout}>"
        case float():
            return "fp32"
    if not isinstance(leaf, int) or not -(2**31) <= leaf < 2**31:
        raise AssertionError(f"{leaf!r} is no kernel argument; a large integer needs Integer")
    return "i32"


def words(leaf: Leaf) -> list[int]:
    """A leaf's numbers among a launch's constants. A type narrower than a word reads its first bytes."""
    match leaf:
        case Pointer():
            return [0, leaf.offset]  # each call adds an address to the second, and puts that into the first
        case Descriptor():  # the kernel's parameters, and then the driver's: innermost first, and strides in bytes
            steps = (stride * itemsize(leaf.pointer.dtype) for stride in leaf.strides[-2::-1])
            return [*words(leaf.pointer), *leaf.shape, *leaf.strides, *leaf.shape[::-1], *steps]
        case Integer():
            return [leaf.value]
        case float():
            return [computed(float32_bits, leaf)]
    return [leaf]


def divisibility(leaf: Leaf) -> int:
    if isinstance(leaf, Pointer):
        return ALIGNMENT if leaf.aligned else 1
    return leaf.multiple if isinstance(leaf, Integer) else 1


def like(original: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """A tuple of the same class, so that a kernel can read fields by name."""
    return type(original)(*items) if hasattr(original, "_fields") else tuple(items)
