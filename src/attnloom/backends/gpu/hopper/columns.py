"""Tiles whose width is no power of two, as tuples of pieces that are.

In shared memory a tile is one buffer, which is padded with zeros, or else several of one width. Its pieces cover the
dim and little more, so 96 is 64 + 32 of a buffer of 128, and products skip the rest.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from attnloom.backends.gpu.hopper import registers
from attnloom.backends.gpu.hopper.registers import PART, accumulator, product


@gluon.constexpr_function
def _widths(total, most):
    """No piece may straddle two buffers, so `most` is at most the width of one."""
    first = min(most, 1 << (total.bit_length() - 1))
    return [min(first, total - start) for start in range(0, total, first)]


@gluon.constexpr_function
def count(total, most):
    return len(_widths(total, most))


@gluon.constexpr_function
def width(total, piece, most):
    return _widths(total, most)[piece]


@gluon.jit
def tile(buffers, first, WIDTH: gl.constexpr, MOST: gl.constexpr):
    """`first` is the index of its first buffer."""
    WHOLE: gl.constexpr = buffers.shape[2]
    STEP: gl.constexpr = width(WIDTH, 0, MOST)
    pieces = ()
    for i in gl.static_range(count(WIDTH, MOST)):
        piece = buffers.index(first + i * STEP // WHOLE)
        if width(WIDTH, i, MOST) < WHOLE:
            pieces += (piece.slice(i * STEP % WHOLE, width(WIDTH, i, MOST), dim=1),)
        else:
            pieces += (piece,)
    return pieces


@gluon.jit
def rows_of(pieces, WHICH: gl.constexpr):
    """The 64 that a wgmma takes."""
    rows = ()
    for i in gl.static_range(len(pieces)):
        rows += (pieces[i].slice(WHICH * PART, PART),)
    return rows


@gluon.jit
def in_registers(pieces):
    held = ()
    for i in gl.static_range(len(pieces)):
        held += (pieces[i].load(gl.DotOperandLayout(0, accumulator(PART), 2)),)
    return held


@gluon.jit
def zeros(SECTIONS: gl.constexpr):
    pieces = ()
    for i in gl.static_range(count(SECTIONS.width, SECTIONS.buffer)):
        pieces += (registers.zeros(width(SECTIONS.width, i, SECTIONS.buffer)),)
    return pieces


@gluon.jit
def inner_products(a, b):
    """Start those of a's rows with b's. Each piece counts as a product in flight."""
    pending = product(a[0], b[0].permute((1, 0)))
    for i in gl.static_range(1, len(a)):
        pending = warpgroup_mma(a[i], b[i].permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def add_products(acc, a, b, IS_PACKED: gl.constexpr = True, has_sum=True):
    """Start acc + a . b. Unless it is packed in registers, `a` is in shared memory."""
    pending = ()
    for i in gl.static_range(len(acc)):
        if IS_PACKED:
            pending += (registers.add_product(acc[i], a, b[i], has_sum),)
        else:
            pending += (warpgroup_mma(a, b[i], acc[i], use_acc=has_sum, is_async=True),)
    return pending


@gluon.jit
def settle(pending):
    """Wait for every product in flight."""
    pieces = ()
    for i in gl.static_range(len(pending)):
        pieces += (warpgroup_mma_wait(0, deps=[pending[i]]),)
    return pieces


@gluon.jit
def cut(whole, WIDTH: gl.constexpr):
    """A tile in registers, as pieces of that many columns. No value moves."""
    pieces = (whole,)
    for _ in gl.static_range(3):
        if pieces[0].shape[1] > WIDTH:
            halves = ()
            for i in gl.static_range(len(pieces)):
                halves += gl.split(pieces[i].reshape([PART, 2, pieces[i].shape[1] // 2]).permute((0, 2, 1)))
            pieces = halves
    return pieces


@gluon.jit
def without_padding(acc, WIDTH: gl.constexpr):
    """The first columns of an accumulator, as one or two of their own."""
    pieces = ()
    for i in gl.static_range(count(WIDTH, WIDTH)):
        piece = cut(acc, width(WIDTH, i, WIDTH))[i * width(WIDTH, 0, WIDTH) // width(WIDTH, i, WIDTH)]
        pieces += (gl.convert_layout(piece, accumulator(piece.shape[1]), assert_trivial=True),)
    return pieces


@gluon.jit
def with_padding(pieces):
    """The inverse, with zeros. Those are constants, and take no registers."""
    if len(pieces) == 1:
        whole = pieces[0]
    else:
        rest = pieces[1]
        for _ in gl.static_range(2):
            if rest.shape[1] < pieces[0].shape[1]:
                rest = _beside(rest, gl.zeros_like(rest))
        whole = _beside(pieces[0], rest)
    return whole


@gluon.jit
def _beside(left, right):
    both = gl.join(left, right).permute((0, 2, 1)).reshape([PART, 2 * left.shape[1]])
    return gl.convert_layout(both, accumulator(both.shape[1]), assert_trivial=True)


@gluon.jit
def put(pieces, values, factor):
    for i in gl.static_range(len(pieces)):
        pieces[i].store((values[i] * factor).to(pieces[i].dtype))


@gluon.jit
def first_buffer(slot, section, SECTIONS: gl.constexpr):
    """Of a section of the tile in a slot."""
    return slot * SECTIONS.buffers + section * (SECTIONS.step // SECTIONS.buffer)
