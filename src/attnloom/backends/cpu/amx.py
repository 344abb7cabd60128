"""The bfloat16 instructions of x86: vdpbf16ps, and the AMX tiles.

On a target that lacks them they are spelled out in plain arithmetic, which lets tests run their layouts anywhere.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from attnloom.backends.cpu.lookahead import Meanwhile
from attnloom.backends.cpu.memory import Matrix
from attnloom.backends.cpu.module import current, declare, instruction
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import F32, I32, Index, Value, Variable, call, call_text, constant, fma, loop

_ROWS = 16  # a tile is this many rows of this many words
SIDE = 2 * _ROWS  # the product works on two tiles by two: four of sums, and two of each operand
_LEFT, _RIGHT = 4, 6
_CORNERS = [(row, column) for row in (0, 1) for column in (0, 1)]


def halves(words: Value) -> tuple[Value, Value]:
    """The low and the high bfloat16 of each word, as float32."""
    return (words.view(I32) << 16).view(F32), (words.view(I32) & -0x10000).view(F32)


def dot(a: Value, b: Value, total: Value) -> Value:
    """`total` plus the products of the low halves and of the high halves of each word."""
    if current().target.has("avx512bf16"):
        pairs = (f"<32 x bfloat> {instruction(f'bitcast {x} to <32 x bfloat>')}" for x in (a, b))
        return call("llvm.x86.avx512bf16.dpbf16ps.512", total, total, *pairs)
    lows, highs = zip(halves(a), halves(b), strict=True)
    return fma(*lows, fma(*highs, total))


def _has_tiles() -> bool:
    return current().target.has("amx-bf16")


@contextmanager
def tiles_for(unit: Unit) -> Iterator[None]:
    """Shape this thread's tiles, if the unit uses them. Other libraries shape them their own way between launches."""
    uses_tiles = unit is Unit.AMX and _has_tiles()
    if uses_tiles:
        row_bytes, rows = [4 * _ROWS, 0] * 8, [_ROWS] * 8
        palette = [1, *[0] * 15, *row_bytes, *[0] * 16, *rows, *[0] * 8]
        declare(f"@tile_shapes = internal constant [64 x i8] [{', '.join(f'i8 {byte}' for byte in palette)}], align 64")
        call_text("llvm.x86.ldtilecfg", "void", "ptr @tile_shapes")
    yield
    if uses_tiles:
        call_text("llvm.x86.tilerelease", "void")


def _move(name: str, tile: int, matrix: Matrix) -> None:
    assert matrix.step == 1
    place = matrix.pointer.checked(0, (_ROWS - 1) * matrix.stride + _ROWS)
    call_text(f"llvm.x86.{name}", "void", f"i8 {tile}", place, f"i64 {4 * matrix.stride}")


def multiply(
    out: Matrix, left: Matrix, right: Matrix, shape: tuple[Index, int, Index], adds: bool, meanwhile: Meanwhile
) -> None:
    """Rows and columns are rounded up to SIDE, and the depth, in words, to a whole tile."""
    rows, columns, depth = shape
    square = partial(_square, rereads_left=columns > SIDE) if _has_tiles() else _square_without_tiles
    with loop(0, rows, SIDE) as row, loop(0, columns, SIDE) as column:
        meanwhile(SIDE)
        square(out.at(row, column), left.at(row), right.at(0, column), depth, adds)


def _square(out: Matrix, left: Matrix, right: Matrix, depth: Index, adds: bool, *, rereads_left: bool) -> None:
    load_left = "tileloadd64" if rereads_left else "tileloaddt164"  # the second leaves `right` in the first-level cache
    corners = [out.at(row * _ROWS, column * _ROWS) for row, column in _CORNERS]
    for tile, corner in enumerate(corners):
        if adds:
            _move("tileloadd64", tile, corner)
        else:
            call_text("llvm.x86.tilezero", "void", f"i8 {tile}")
    with loop(0, depth, _ROWS) as step:
        for tile, (row, column) in enumerate(_CORNERS):
            if column == 0:
                _move(load_left, _LEFT + row, left.at(row * _ROWS, step))
            if row == 0:
                _move("tileloadd64", _RIGHT + column, right.at(step, column * _ROWS))
            call_text("llvm.x86.tdpbf16ps", "void", f"i8 {tile}", f"i8 {_LEFT + row}", f"i8 {_RIGHT + column}")
    for tile, corner in enumerate(corners):
        _move("tilestored64", tile, corner)


def _square_without_tiles(out: Matrix, left: Matrix, right: Matrix, depth: Index, adds: bool) -> None:
    """Reads exactly the words that the tiles would, and rounds as they do.

    An instruction sums the low halves and the high halves apart, each from zero and in order, and then adds both.
    """
    with loop(0, SIDE) as row:
        total = Variable(out.load(row, 0, SIDE) if adds else constant(0, F32, SIDE))
        with loop(0, depth, _ROWS) as first:
            parts = [Variable(constant(0, F32, SIDE)) for _ in range(2)]
            with loop(first, first + _ROWS) as step:
                factors = halves(left.at(row).pointer.load(step).splat(SIDE)), halves(right.load(step, 0, SIDE))
                for part, a, b in zip(parts, *factors, strict=True):
                    part.value = fma(a, b, part.value)
            total.value += parts[0].value + parts[1].value
        out.store(row, 0, total.value)
