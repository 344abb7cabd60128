"""A score's read for each pair, copied once into the order of the registers for all the batch entries that share it.

Gathered in place, a tile takes a load for each register, and each load touches eight lines of L1: four times as long
as the tile's exponentials. From the copy, a thread loads eight of its columns at once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.emitter import Code, Module
from attnloom.backends.gpu.hopper.registers import PART, accumulator
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Axes, Node, Op, Type, is_pairwise, walk

_GROUP = gl.constexpr(32)  # columns, of which each thread has eight
_BLOCK = gl.constexpr(PART.value * _GROUP.value)


class Bias(NamedTuple):
    address: Any  # [batch, head, part, group, row, thread, 8]
    batch_stride: Any  # in blocks of a part and a group
    head_stride: Any
    groups: Any


def shared_read(problem: Problem) -> Node | None:
    """The read that is worth a copy, if any. The copy may be about as large as q, or as the array itself."""
    for read in _reads(problem.variant.score):
        spec, (batch, heads) = problem.captures[read.attr.slot], _copies(problem, read)
        entries = batch * heads * problem.q_len * problem.kv_len
        size = math.prod(extent for extent, stride in zip(spec.shape, spec.strides, strict=True) if stride != 0)
        is_shared = 2 * batch * heads <= problem.batch * problem.heads
        is_small = entries <= problem.batch * problem.heads * problem.q_len * problem.dim or entries <= size
        if is_shared and is_small and spec.dtype in ("bfloat16", "float16", "float32"):
            return read
    return None


@functools.lru_cache(maxsize=256)
def _reads(score: Node) -> list[Node]:
    found = (node for node in walk(score) if node.op is Op.LOAD and node.type is Type.FLOAT and is_pairwise(node))
    return [node for node in found if not node.steps and Axes.SCORE not in node.axes][::-1]


def _copies(problem: Problem, read: Node) -> tuple[int, int]:
    return problem.batch if Axes.BATCH in read.axes else 1, problem.heads if Axes.HEAD in read.axes else 1


@functools.lru_cache(maxsize=256)
def _read_code(read: Node) -> Code:
    module, leaves = Module(), {BATCH: "b", HEAD: "h", Q_INDEX: "q_idx", KV_INDEX: "kv_idx"}
    body = module.function("read", "operands, b, h, q_idx, kv_idx", leaves)
    body.line(f"return {body.value(read)}")
    return Code(module)


def add_copy(
    program: Program,
    problem: Problem,
    captures: Sequence[Pointer],
    read: Node,
    tile: tuple[int, int],
    by_keys: bool = False,
) -> Bias:
    """Make the copy a program's next step. It is padded to whole tiles, whose rows are keys if `by_keys`."""
    (batch, heads), code = _copies(problem, read), _read_code(read)
    lengths = (problem.kv_len, problem.q_len) if by_keys else (problem.q_len, problem.kv_len)
    parts = -(-lengths[0] // tile[0]) * (tile[0] // PART.value)
    groups = -(-lengths[1] // tile[1]) * (tile[1] // _GROUP.value)
    blocks = batch * heads * parts * groups
    address = program.scratch(blocks * _BLOCK.value, problem.captures[read.attr.slot].dtype)
    arguments = code.operands(problem, captures), address, heads, parts, groups, lengths
    program.call(copy_bias, (blocks,), *arguments, code, by_keys, launch_pdl=True)
    by_batch, by_head = (int(axis in read.axes) * parts * groups for axis in (Axes.BATCH, Axes.HEAD))
    return Bias(address, heads * by_batch, by_head, groups)


@jit
def copy_bias(operands, address, heads, parts, groups, lengths, CODE: tl.constexpr, BY_KEYS: tl.constexpr):
    await_predecessor(True)
    group, part, copy = (
        tl.program_id(0) % groups,
        tl.program_id(0) // groups % parts,
        tl.program_id(0) // groups // parts,
    )
    place = tl.arange(0, _BLOCK)  # in one axis, so that a warp's lanes read along the keys
    rows, places = (place % PART, place // PART) if BY_KEYS else (place // _GROUP, place % _GROUP)
    columns = (places & 6) * 4 + (places >> 3) * 2 + (places & 1)
    q_idx, kv_idx = tl.minimum(part * PART + rows, lengths[0] - 1), tl.minimum(group * _GROUP + columns, lengths[1] - 1)
    if BY_KEYS:
        q_idx, kv_idx = kv_idx, q_idx
    values = CODE.read(operands, copy // heads, copy % heads, q_idx, kv_idx).to(address.dtype.element_ty)
    if BY_KEYS:
        values = tl.reshape(tl.trans(tl.reshape(values, [_GROUP, PART])), [_BLOCK])
    tl.store(address + tl.program_id(0).to(tl.int64) * _BLOCK + place, values)


@gluon.constexpr_function
def _stored(words, per_thread):
    """Of a tile's rows as 32-bit words, of which each thread has `per_thread` in a group."""
    own = ([0, n] for n in (1, 2, 4) if n < per_thread)
    groups = ([0, n * per_thread] for n in (4, 8) if n * per_thread < words)
    lanes = [[0, per_thread], [0, 2 * per_thread], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*own, [8, 0], *groups], lanes, [[16, 0], [32, 0]], [], [64, words])


@gluon.jit
def load(bias, b, h, first_row, first_column, COLUMNS: gl.constexpr):
    """A tile as words, for a 16-bit tensor that crosses a branch takes a register an element."""
    OWN: gl.constexpr = bias.address.dtype.element_ty.primitive_bitwidth // 4
    WORDS: gl.constexpr = COLUMNS * OWN // 8
    block = b * bias.batch_stride + h * bias.head_stride + first_row // PART * bias.groups + first_column // _GROUP
    rows = gl.arange(0, PART, gl.SliceLayout(1, _stored(WORDS, OWN)))[:, None]
    words = gl.arange(0, WORDS, gl.SliceLayout(0, _stored(WORDS, OWN)))[None, :]
    places = rows * (4 * OWN) + (words // (4 * OWN) * (PART * 4 * OWN) + words % (4 * OWN))
    start = bias.address.to(gl.pointer_type(gl.int32)) + block.to(gl.int64) * (PART * 4 * OWN)
    return gl.load(start + gl.max_contiguous(gl.multiple_of(places, [1, 4]), [1, 4]))


@gluon.jit
def unpacked(bias, words, COLUMNS: gl.constexpr):
    """In float32, and in the layout of an accumulator."""
    DTYPE: gl.constexpr = bias.address.dtype.element_ty
    if DTYPE.is_bf16():
        tile = gl.join(words << 16, words & -0x10000).to(gl.float32, bitcast=True)
    elif DTYPE.is_fp16():
        tile = gl.join(words, words >> 16).to(gl.int16).to(gl.float16, bitcast=True).to(gl.float32)
    else:
        tile = words.to(gl.float32, bitcast=True)
    tile = tile.reshape([PART, COLUMNS // _GROUP, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([PART, COLUMNS])
    return gl.convert_layout(tile, accumulator(COLUMNS), assert_trivial=True)
