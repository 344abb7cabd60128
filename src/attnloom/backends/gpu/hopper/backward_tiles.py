"""The backward pass's tile shapes, as measured on an H100 and an H200."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attnloom.backends.gpu.hopper.masking import pair_reads
from attnloom.backends.gpu.hopper.tiles import PART, padded
from attnloom.call.problem import Problem
from attnloom.schedule.grain import grain
from attnloom.schedule.plan import plan

_RANK_TABLE_FLOOR = 2**24
_NARROWEST = 16  # a wgmma's depth
_WIDEST = 256  # a gradient of 64 keys that one warpgroup's registers hold
_BUFFERS = 224 * 1024  # the rest of shared memory holds statistics, messages and barriers


@dataclass(frozen=True)
class Sections:
    """The columns that products take of a dim; see `columns`. An item finds the gradients of one section of them.

    Two sections overlap where that spares shared memory: 576 is 0 to 320, and 256 to 576.
    """

    width: int  # of a section
    step: int = 0  # from the first to the second, if there are two

    @property
    def whole(self) -> int:
        return self.step + self.width

    @property
    def buffer(self) -> int:
        """Past 128 columns, padding to a power of two would take too much shared memory."""
        return PART if 128 < self.width < padded(self.width) else padded(self.width)

    @property
    def buffers(self) -> int:
        return -(-self.whole // self.buffer)

    @property
    def padded(self) -> int:
        return self.buffers * self.buffer


@dataclass(frozen=True)
class BackwardTiles:
    qk: Sections
    v: Sections
    stages: int
    parts: int = 2  # of 64 keys
    has_roles: bool = False  # the warpgroups have different products, and not each a part
    do_stages: int = 0  # with roles; otherwise dO goes with Q
    k_slots: int = 1
    v_slots: int = 1
    holds_keys: bool = False  # K and V stay in registers, which spares shared memory's bandwidth
    registers: int = 240  # for each thread of the second warpgroup. The first has what the others leave
    spare_registers: int = 24  # for the single warps
    rounding_registers: int = 0  # for a warpgroup that rounds dQ, if there is one
    queries: int = PART

    @property
    def keys(self) -> int:
        return self.parts * PART

    @property
    def sections(self) -> int:
        return 2 if self.qk.step else 1

    @property
    def dq_width(self) -> int:
        return max(self.qk.width, 2 * _NARROWEST)

    @property
    def dq_piece(self) -> int:
        """A step's share of dQ leaves the registers in at least two pieces, of at most so many columns."""
        return 32 if self.parts == 2 and self.qk.width > 128 else self.dq_block // 2  # beside such a dK, no more fit

    @property
    def staged(self) -> int:
        """The pieces that shared memory holds."""
        return 1 if self.qk.width > _WIDEST else self.dq_block // self.dq_piece

    @property
    def dq_pieces(self) -> int:
        return -(-self.dq_width // self.dq_piece)

    @property
    def sums_width(self) -> int:
        return self.sections * self.dq_width

    @property
    def dq_block(self) -> int:
        """The columns that are rounded at once."""
        return min(128, 1 << (self.dq_width - 1).bit_length())

    @property
    def shared_memory(self) -> int:
        """The bytes of the buffers."""
        qk, v = (2 * x.padded for x in (self.qk, self.v))
        resident = self.keys * (self.k_slots * qk + self.v_slots * v)
        streamed = self.queries * (self.stages * qk + (self.do_stages or self.stages) * v)
        return resident + streamed + 4 * self.queries * (self.keys + self.staged * self.dq_piece)


_ONE_PART: dict[str, Any] = {"parts": 1, "has_roles": True, "do_stages": 1, "registers": 200, "spare_registers": 64}


def _covering(dim: int) -> Sections:
    return Sections(next(width for width in (16, 32, 48, 64, 80, 96, 128, 192, 256) if width >= dim))


def _halves(dim: int) -> Sections:
    choices = Sections(128, 128), Sections(192, 128), Sections(192, 192), Sections(256, 256), Sections(320, 256)
    return next(x for x in choices if x.whole >= dim)


def backward_tiles(problem: Problem) -> BackwardTiles:
    if max(problem.dim, problem.v_dim) > _WIDEST:
        tiles = BackwardTiles(_halves(problem.dim), _halves(problem.v_dim), stages=1, queries=32, **_ONE_PART)
        if tiles.qk.width > _WIDEST:
            tiles = replace(tiles, registers=216)
        return _filled(tiles, {"stages": 2}, {"do_stages": 2})
    qk, v = _covering(problem.dim), _covering(problem.v_dim)
    widest, is_fine = max(problem.dim, problem.v_dim), grain(problem) < 128 or problem.kv_len <= PART
    if widest <= 64 and not is_fine:
        registers: dict[str, Any] = {"registers": 208, "spare_registers": 32, "rounding_registers": 64}
        holds_keys = not pair_reads(problem.variant.score)  # a tile of a bias takes those registers
        return BackwardTiles(qk, v, stages=4, k_slots=2, v_slots=2, holds_keys=holds_keys, **registers)
    if widest <= 96 and not is_fine:
        return BackwardTiles(qk, v, stages=2, k_slots=2, registers=216, rounding_registers=56)
    if widest <= 128 and not is_fine:
        return BackwardTiles(qk, v, stages=2, k_slots=2)
    if problem.dim <= 192 and problem.v_dim <= 128 and not is_fine:
        return BackwardTiles(qk, v, stages=2, has_roles=True, do_stages=2)
    tiles = BackwardTiles(qk, v, stages=2, **_ONE_PART)
    if widest <= 192:  # ptxas refuses a product of 256 columns in a kernel that starts with 128 registers
        tiles = replace(tiles, registers=168, spare_registers=40, rounding_registers=64)
    return _filled(tiles, {"do_stages": 2}, {"k_slots": 2}, {"stages": 3}, {"v_slots": 2}, {"do_stages": 3})


def _filled(tiles: BackwardTiles, *wishes: dict[str, Any]) -> BackwardTiles:
    for more in wishes:
        if (larger := replace(tiles, **more)).shared_memory <= _BUFFERS:
            tiles = larger
    return tiles


def backward_ladder(problem: Problem) -> tuple[BackwardTiles, BackwardTiles]:
    """The best tiles nearly fill shared memory. The others leave room to reduce the gradients of captures."""
    best = backward_tiles(problem)
    return best, replace(best, k_slots=1) if best.k_slots > 1 else replace(best, stages=1)


def has_backward(problem: Problem) -> bool:
    """The deterministic mode keeps a number for each pair of tiles."""
    if not problem.deterministic:
        return True
    batch, heads = plan(problem.variant.mask, len(problem.captures)).copies(problem.batch, problem.heads)
    tiles = backward_tiles(problem)
    ranks = batch * heads * -(-problem.q_len // tiles.queries) * -(-problem.kv_len // tiles.keys)
    return ranks <= max(_RANK_TABLE_FLOOR, problem.batch * problem.heads * max(problem.q_len, problem.kv_len) * PART)
