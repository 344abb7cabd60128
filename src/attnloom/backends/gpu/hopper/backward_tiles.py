"""The backward pass's tile shapes, as measured on an H100 and an H200."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from attnloom.backends.gpu.hopper.tiles import PART, padded
from attnloom.call.problem import Problem
from attnloom.schedule.grain import grain
from attnloom.schedule.plan import plan

_RANK_TABLE_FLOOR = 2**24
_NARROWEST = 16  # a wgmma's depth
_WIDEST = 256  # a gradient of 64 keys that one warpgroup's registers hold
_BUFFERS = 224 * 1024  # the rest of shared memory holds statistics, messages and barriers


@dataclass(frozen=True)
class BackwardTiles:
    qk: int  # the columns that products take; see `columns`
    v: int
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
    sections: int = 1  # of the columns, each `qk` and `v` wide. An item finds the gradients of one

    @property
    def keys(self) -> int:
        return self.parts * PART

    @property
    def qk_buffer(self) -> int:
        return _buffer(self.qk)

    @property
    def v_buffer(self) -> int:
        return _buffer(self.v)

    @property
    def dq_width(self) -> int:
        return max(self.qk, 2 * _NARROWEST)

    @property
    def dq_piece(self) -> int:
        """A step's share of dQ leaves the registers in at least two pieces, of at most so many columns."""
        return 32 if self.parts * self.qk > 256 else self.dq_block // 2  # beside so wide a dK, no more fit

    @property
    def staged(self) -> int:
        """The pieces that shared memory holds."""
        return self.dq_block // self.dq_piece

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
        qk, v = (2 * self.sections * max(_buffer(width), width) for width in (self.qk, self.v))
        resident = self.keys * (self.k_slots * qk + self.v_slots * v)
        streamed = self.queries * (self.stages * qk + (self.do_stages or self.stages) * v)
        return resident + streamed + 4 * self.queries * (self.keys + self.dq_block)


_ONE_PART: dict[str, Any] = {"parts": 1, "has_roles": True, "do_stages": 1, "registers": 200, "spare_registers": 64}


def _buffer(width: int) -> int:
    return PART if width == 192 else padded(width)


def _covering(dim: int) -> int:
    return next(width for width in (16, 32, 48, 64, 80, 96, 128, 192, 256) if width >= dim)


def backward_tiles(problem: Problem) -> BackwardTiles:
    if max(problem.dim, problem.v_dim) > _WIDEST:
        qk, v = (max(128, _covering(-(-dim // 2))) for dim in (problem.dim, problem.v_dim))
        tiles = BackwardTiles(qk, v, stages=1, queries=32, sections=2, **_ONE_PART)
        return _filled(tiles, {"stages": 2}, {"do_stages": 2})
    qk, v = _covering(problem.dim), _covering(problem.v_dim)
    widest, is_fine = max(problem.dim, problem.v_dim), grain(problem) < 128 or problem.kv_len <= PART
    if widest <= 64 and not is_fine:
        registers: dict[str, Any] = {"registers": 208, "spare_registers": 32, "rounding_registers": 64}
        return BackwardTiles(qk, v, stages=4, k_slots=2, v_slots=2, holds_keys=True, **registers)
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
    """Wider tiles do not fit, and the deterministic mode keeps a number for each pair of tiles."""
    if max(problem.dim, problem.v_dim) > _WIDEST:
        return False
    if not problem.deterministic:
        return True
    batch, heads = plan(problem.variant.mask, len(problem.captures)).copies(problem.batch, problem.heads)
    tiles = backward_tiles(problem)
    ranks = batch * heads * -(-problem.q_len // tiles.queries) * -(-problem.kv_len // tiles.keys)
    return ranks <= max(_RANK_TABLE_FLOOR, problem.batch * problem.heads * max(problem.q_len, problem.kv_len) * PART)
