"""Tiles in a warpgroup's registers, and the products that make them.

A thread holds two rows of a wgmma's accumulator, and of each row two adjacent columns in every eight. So four threads
share a row, and a tensor of shape [64, 4] in the layout `QUADS` has one value for each thread's share of each row.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from attnloom.backends.gpu.hopper import tiles

PART = gl.constexpr(tiles.PART)
QUADS = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def accumulator(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([PART, COLUMNS], gl.float32, accumulator(COLUMNS))


@gluon.jit
def product(a, b):
    """Start a . b; `warpgroup_mma_wait` gives the result."""
    return warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def opaque(x):
    """The same integers. Nothing computed from them can move out of its loop or branch, to hold registers there."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def uniform(x):
    """The same integer. ptxas keeps a loop's counters and wgmma descriptors in uniform registers only if it can prove
    that the whole warp takes the loop; and one loop in doubt, in any partition, casts doubt on them all."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def row_indices(first, LAYOUT: gl.constexpr):
    return (first + gl.arange(0, PART, gl.SliceLayout(1, LAYOUT)))[:, None]


@gluon.jit
def column_indices(first, COLUMNS: gl.constexpr):
    """As one register and constants. Otherwise LLVM hoists each column's offset out of the loop, and they spill."""
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator(COLUMNS)))
    base = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [first + (columns & 6)], gl.int32, True, 1)
    return (base + (columns & ~6))[None, :]


@gluon.jit
def as_columns(vectors):
    """From the layout `ONE_EACH` and through shared memory, ready to broadcast against a tile."""
    spread_out = ()
    for i in gl.static_range(len(vectors)):
        spread_out += (gl.convert_layout(vectors[i], gl.SliceLayout(0, accumulator(vectors[i].shape[0])))[None, :],)
    return spread_out


@gluon.jit
def per_row(values, tile):
    """One value a row, ready to broadcast against a tile of any width."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def thread_sums(tile):
    """The sum of each thread's share of each row, which takes no shuffle."""
    shares = tile.reshape([PART, tile.shape[1] // 8, 4, 2])
    return gl.convert_layout(gl.sum(gl.sum(shares, 3), 1), QUADS, assert_trivial=True)


@gluon.jit
def spread(quads, tile):
    """Each thread's value for a row, at all of that thread's columns of a tile."""
    shares = tile.reshape([PART, tile.shape[1] // 8, 4, 2])
    quads = gl.convert_layout(quads, gl.SliceLayout(1, gl.SliceLayout(3, shares.type.layout)), assert_trivial=True)
    values, _ = gl.broadcast(gl.expand_dims(gl.expand_dims(quads, 1), 3), shares)
    return gl.convert_layout(values.reshape(tile.shape), tile.type.layout, assert_trivial=True)


@gluon.jit
def warp_exceeds(quads, limit):
    """Whether any value in this warp is above the limit, or NaN. Warps may differ, so no barrier may depend on it.

    Gluon can make a scalar of a tensor only through shared memory and a barrier. So the first statement leaves a PTX
    scope open, and the second reads the predicate in it.
    """
    test: gl.constexpr = "{ .reg .pred above; setp.gtu.f32 above, $2, $4; setp.gtu.or.f32 above, $3, $5, above;"
    gl.inline_asm_elementwise(test, "=r,=r,f,f,f,f", [quads, gl.full_like(quads, limit)], gl.int32, False, 2)
    vote: gl.constexpr = "vote.sync.any.pred above, above, -1; selp.b32 $0, 1, 0, above; }"
    return gl.inline_asm_elementwise(vote, "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def pack(tile, DTYPE: gl.constexpr):
    """Round to pairs of 16-bit floats in int32s. A 16-bit tensor that crosses a branch takes a register an element."""
    low, high = gl.split(tile.reshape([PART, tile.shape[1] // 2, 2]))
    code: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, False, 1)


@gluon.jit
def keep_packed(packed, kept):
    """Zero the packed floats where a whole tile of conditions does not hold."""
    low, high = gl.split(kept.reshape([PART, packed.shape[1], 2]))
    return packed & (gl.where(low, 0xFFFF, 0) | gl.where(high, -0x10000, 0))


@gluon.jit
def unpack(packed, DTYPE: gl.constexpr, LAYOUT: gl.constexpr):
    """The inverse of `pack`, which takes no instruction."""
    pairs = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [gl.join(packed, packed)], DTYPE.value, True, 2)
    return gl.convert_layout(pairs.reshape([PART, packed.shape[1] * 2]), LAYOUT, assert_trivial=True)


@gluon.jit
def add_product(acc, packed, b, has_sum=True):
    """Start acc + packed . b, or just the product unless `acc` has a sum."""
    a = unpack(packed, b.dtype, gl.DotOperandLayout(0, acc.type.layout, 2))
    return warpgroup_mma(a, b, acc, use_acc=has_sum, is_async=True)
