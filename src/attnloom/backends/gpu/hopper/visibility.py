"""The visibility of a partial tile's pairs, as one word for each thread and row; see `words`.

A mask made of intervals, boxes or blocks gives its words directly, and an array of pairs is packed into words first.
Any other is tested pair by pair, once for all the heads that share it, into a pool. Each row of the schedule has a
fixed share of the pool; its other partial tiles are compared by `bit_planes`, or else tested in place.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.hopper.bit_plane_kernels import RECORD, compared, records_of
from attnloom.backends.gpu.hopper.registers import (
    PART,
    QUADS,
    accumulator,
    column_indices,
    opaque,
    row_indices,
    spread,
    thread_sums,
)
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.schedule_kernels import PARTIAL_RUNS, RUNS, schedule_row

# A step's kind is one of these, or the place of its words in the pool.
FULL = gl.constexpr(-1)  # and uniform, if the score can be; see `uniform`
UNPOOLED = gl.constexpr(-2)
UNEVEN = gl.constexpr(-3)  # full, but needing the general step: not uniform, or with large logits

_KEYS_ACROSS = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
_KEYS_DOWN = gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1]))


class Pool(NamedTuple):
    words: Any  # [place, part, row, 4]
    share: Any  # the places for each row of the schedule; 0 for a mask that gives words
    batch_stride: Any  # in places
    head_stride: Any
    planes: Any  # for the tiles that have no place, if the mask has a `PlaneCode`


class Masking(NamedTuple):
    operands: Any
    uniform_operands: Any
    pool: Pool
    row_length: Any  # the tokens of the side that stays in place
    column_length: Any
    bias: Any  # 0, or the copy that `bias` makes


@gluon.jit
def first_place(pool, b, h, tile):
    """A row's partial tiles take the places from here on, last tile first."""
    return b * pool.batch_stride + h * pool.head_stride + tile * pool.share


@gluon.jit
def checked_if_uniform(kind, masking, b, h, first_query, first_key, C: gl.constexpr):
    if C.uniform_test is not None:
        TEST: gl.constexpr = C.uniform_test
        shared = TEST.shared(masking.uniform_operands, b, h)
        is_uniform = TEST.mask(shared, TEST.queries(shared, first_query), TEST.keys(shared, first_key))
        kind = gl.where((kind == FULL) & ~is_uniform, UNEVEN, kind)
    return kind


@gluon.jit
def _pool_addresses(pool, place, part, C: gl.constexpr):
    block = pool.words + (place.to(gl.int64) * C.parts + part) * (PART * 4)
    return block + (row_indices(0, QUADS) * 4 + gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :])


@gluon.jit
def _mask(shared, rows, columns, C: gl.constexpr):
    V: gl.constexpr = C.variant
    if C.keys_are_rows:
        result = V.mask(shared, V.queries(shared, columns), V.keys(shared, rows))
    else:
        result = V.mask(shared, V.queries(shared, rows), V.keys(shared, columns))
    return result


@gluon.jit
def _bits(COLUMNS: gl.constexpr):
    """The bit of its thread's word that each column has. They are constants once compiled."""
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, accumulator(COLUMNS)))
    return (1 << (columns >> 3 << 1 | columns & 1))[None, :]


@gluon.jit
def _tested(shared, first_row, first_column, C: gl.constexpr, CHUNK: gl.constexpr):
    """Words from a test of each pair, `CHUNK` columns at a time."""
    rows = row_indices(first_row, accumulator(CHUNK))
    words = gl.zeros([PART, 4], gl.int32, QUADS)
    for start in range(0, C.columns, CHUNK):
        visible = _mask(shared, rows, column_indices(opaque(first_column + start), CHUNK), C)
        nothing = gl.zeros([PART, CHUNK], gl.int32, accumulator(CHUNK))
        words |= thread_sums(gl.where(visible, nothing + _bits(CHUNK), nothing)) << (start >> 2)
    return words


@gluon.jit
def _tested_along_keys(shared, first_row, first_column, C: gl.constexpr):
    """The same with a warp's lanes on adjacent keys, so that a read of an array of pairs takes whole sectors."""
    COLUMNS: gl.constexpr = C.columns
    LANES: gl.constexpr = _KEYS_DOWN if C.keys_are_rows else _KEYS_ACROSS
    columns = (first_column + gl.arange(0, COLUMNS, gl.SliceLayout(0, LANES)))[None, :]
    visible = _mask(shared, row_indices(first_row, LANES), columns, C)
    flags = gl.zeros([PART, COLUMNS], gl.int8, LANES) + visible.to(gl.int8)
    return thread_sums(gl.convert_layout(flags, accumulator(COLUMNS)).to(gl.int32) * _bits(COLUMNS))


@gluon.jit
def _computed(shared, first_row, first_column, C: gl.constexpr):
    """Words from a mask that gives them."""
    columns = first_column + 2 * gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :]
    return gl.full([PART, 4], -1, gl.int32, QUADS) & _mask(shared, row_indices(first_row, QUADS), columns, C).to(
        gl.int32
    )


@gluon.jit
def _prefetch(record):
    """The sectors of its first 16 planes. Waiting for L2 instead costs an H100 a tenth of each step."""
    sectors = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) % 32, 8)
    gl.inline_asm_elementwise(
        "prefetch.global.L1 [$1];", "=r,l", [(record + 8 * sectors).to(gl.int64)], gl.int32, False, 1
    )


@gluon.jit
def _from_planes(planes, b, h, first_row, first_column, C: gl.constexpr):
    CODE: gl.constexpr = C.plane_code
    rows, quads = row_indices(first_row, QUADS), gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :]
    records, bounds = (
        records_of(planes, b, h, first_column // C.columns, CODE),
        CODE.bounds(planes.operands, b, h, rows),
    )
    found = ()
    for i in gl.static_range(len(bounds)):
        found += (compared(records + i * RECORD, quads, bounds[i]),)
        _prefetch(records + (i - gl.where(first_column > 0, len(bounds), 0)) * RECORD)  # tiles go last to first
    word = CODE.word(planes.operands, b, h, rows, first_column + 2 * quads, found)
    return gl.full([PART, 4], -1, gl.int32, QUADS) & word.to(gl.int32)


@gluon.jit
def _within_lengths(words, masking, first_row, first_column, C: gl.constexpr):
    columns = first_column + 2 * gl.arange(0, 4, gl.SliceLayout(0, QUADS))[None, :]
    distance = gl.minimum(gl.maximum(masking.column_length - columns, 0), 128)
    count = (distance >> 3) * 2 + gl.minimum(distance & 7, 2)
    words &= ((1 << count.to(gl.int64)) - 1).to(gl.int32)
    if C.keys_are_rows:  # a query past the length is never stored, but a key past it would reach dQ
        words = gl.where(row_indices(first_row, QUADS) < masking.row_length, words, 0)
    return words


@gluon.jit
def pooled_words(masking, b, h, kind, first_row, first_column, part, C: gl.constexpr):
    """Call this before a step's products start: they hide the load, and their registers are still free."""
    words = gl.full([PART, 4], -1, gl.int32, QUADS)
    if C.is_pooled:
        if kind >= 0:
            words = gl.load(_pool_addresses(masking.pool, kind, part, C))
        elif C.plane_code is None and kind == UNPOOLED:
            first_row = opaque(first_row)
            words = _tested(C.variant.shared(masking.operands, b, h), first_row, first_column, C, C.columns // 2)
            words = _within_lengths(words, masking, first_row, first_column, C)
    return words


@gluon.jit
def with_read_words(words, masking, b, h, kind, first_row, first_column, C: gl.constexpr):
    """Call this once the products have started. It waits for its reads, and would hold them up."""
    if C.plane_code is not None:
        if kind == UNPOOLED:
            first_row = opaque(first_row)
            words = _from_planes(masking.pool.planes, b, h, first_row, first_column, C)
            words = _within_lengths(words, masking, first_row, first_column, C)
    elif C.reads_ahead:  # noqa: SIM102
        if kind != FULL:
            words &= _computed(C.variant.shared(masking.operands, b, h), opaque(first_row), first_column, C)
    return words


@gluon.jit
def hide(tile, filler, pooled, masking, shared, first_row, first_column, C: gl.constexpr):
    """A partial tile, with `filler` on its hidden pairs."""
    words = pooled
    if not C.is_pooled:
        first_row = opaque(first_row)
        if not C.reads_ahead:
            words &= _computed(shared, first_row, first_column, C)
        words = _within_lengths(words, masking, first_row, first_column, C)
    # One row at a time and in order, so that ptxas can move seven bits into predicates with each instruction.
    words = spread(words, tile)
    words, bits, values = _rows_apart(words), _rows_apart(gl.broadcast(_bits(C.columns), words)[0]), _rows_apart(tile)
    both = gl.join(_select(words[0], bits[0], values[0], filler), _select(words[1], bits[1], values[1], filler))
    return gl.convert_layout(both.permute((0, 3, 1, 2)).reshape(tile.shape), tile.type.layout, assert_trivial=True)


@gluon.jit
def _select(words, bits, values, filler):
    code: gl.constexpr = (
        "{ .reg .pred p; .reg .b32 t; and.b32 t, $1, $2; setp.ne.b32 p, t, 0; selp.f32 $0, $3, $4, p; }"
    )
    return gl.inline_asm_elementwise(
        code, "=f,r,r,f,f", [words, bits, values, gl.full_like(values, filler)], gl.float32, False, 1
    )


@gluon.jit
def _rows_apart(tile):
    return gl.split(tile.reshape([4, 2, 8, tile.shape[1]]).permute((0, 2, 3, 1)))


@gluon.jit
def fill_pool(masking, schedule, head_copies, C: gl.constexpr, READS_PAIRS: gl.constexpr):
    """The grid's first axis is over copies, tiles and parts. Programs along the second share a row's tiles."""
    await_predecessor(True)
    tiles = gl.cdiv(masking.row_length, C.parts * PART)
    part, tile, copy = gl.program_id(0) % C.parts, gl.program_id(0) // C.parts % tiles, gl.program_id(0)
    copy = copy // (C.parts * tiles)
    b, h = copy // head_copies, copy % head_copies
    row, shared = schedule_row(schedule, b, h, tile), C.variant.shared(masking.operands, b, h)
    first_row = (tile * C.parts + part) * PART
    run, passed, ordinal = gl.load(row + PARTIAL_RUNS), 0, gl.program_id(1)
    while (run > 0) & (ordinal < masking.pool.share):
        run -= 1
        start, stop = gl.load(row + RUNS + 2 * run), gl.load(row + RUNS + 2 * run + 1)
        while ordinal < gl.minimum(passed + stop - start, masking.pool.share):
            first_column = (stop - 1 - (ordinal - passed)) * C.columns
            if C.plane_code is not None:
                words = _from_planes(masking.pool.planes, b, h, first_row, first_column, C)
            elif READS_PAIRS:
                words = _tested_along_keys(shared, first_row, first_column, C)
            else:
                words = _tested(shared, first_row, first_column, C, C.columns)
            addresses = _pool_addresses(masking.pool, first_place(masking.pool, b, h, tile) + ordinal, part, C)
            gl.store(addresses, _within_lengths(words, masking, first_row, first_column, C))
            ordinal += gl.num_programs(1)
        passed += stop - start
