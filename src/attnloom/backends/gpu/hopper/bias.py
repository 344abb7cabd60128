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
from attnloom.backends.gpu.operations import await_predecessor, jit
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
    rows, columns = tl.arange(0, PART)[:, None], tl.arange(0, _GROUP)[None, :]
    q_idx, kv_idx = tl.minimum(part * PART + rows, lengths[0] - 1), tl.minimum(group * _GROUP + columns, lengths[1] - 1)
    if BY_KEYS:
        q_idx, kv_idx = kv_idx, q_idx
    values = CODE.read(operands, copy // heads, copy % heads, q_idx, kv_idx).to(address.dtype.element_ty)
    places = rows * _GROUP + (columns & 6) * 4 + (columns >> 3) * 2 + (columns & 1)
    tl.store(address + tl.program_id(0).to(tl.int64) * _BLOCK + places, values)


@gluon.constexpr_function
def _stored(columns):
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, n] for n in (32, 64) if n < columns)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def load(bias, b, h, first_row, first_column, COLUMNS: gl.constexpr):
    """A tile in the array's own dtype, and in the layout of an accumulator."""
    block = b * bias.batch_stride + h * bias.head_stride + first_row // PART * bias.groups + first_column // _GROUP
    rows = gl.arange(0, PART, gl.SliceLayout(1, _stored(COLUMNS)))[:, None]
    columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, _stored(COLUMNS)))[None, :]
    places = rows * _GROUP + (columns // _GROUP * _BLOCK + columns % _GROUP)
    tile = gl.load(
        bias.address + block.to(gl.int64) * _BLOCK + gl.max_contiguous(gl.multiple_of(places, [1, 8]), [1, 8])
    )
    tile = tile.reshape([PART, COLUMNS // _GROUP, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([PART, COLUMNS])
    return gl.convert_layout(tile, accumulator(COLUMNS), assert_trivial=True)


@gluon.jit
def widened(tile):
    """The compiler takes three instructions for two bfloat16."""
    if tile.dtype.is_bf16():
        code: gl.constexpr = "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xffff0000; }"
        found = gl.inline_asm_elementwise(code, "=r,=r,r", [tile], gl.int32, True, 2).to(gl.float32, bitcast=True)
    else:
        found = tile.to(gl.float32)
    return found
