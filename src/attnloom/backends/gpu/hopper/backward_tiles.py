"""The backward pass's tile shapes, as measured on an H100 and an H200."""

from __future__ import annotations

from dataclasses import dataclass, replace

from attnloom.backends.gpu.hopper.tiles import PART, padded
from attnloom.call.problem import Problem
from attnloom.schedule.plan import plan

_RANK_TABLE_FLOOR = 2**24


@dataclass(frozen=True)
class BackwardTiles:
    queries: int
    stages: int
    pieces: int = 2  # in which a step's share of dQ leaves the registers
    parts: int = 2  # of 64 keys. With one, each warpgroup has half the columns of dK and dV
    k_slots: int = 2
    v_slots: int = 1
    holds_keys: bool = False  # K and V stay in registers, which spares shared memory's bandwidth
    registers: int = 240

    @property
    def keys(self) -> int:
        return self.parts * PART


def backward_tiles(problem: Problem) -> BackwardTiles:
    width, v_width = padded(problem.dim), padded(problem.v_dim)
    if width == v_width == 64:
        return BackwardTiles(queries=64, stages=4, v_slots=2, holds_keys=True, registers=232)
    if max(width, v_width) == 128:
        return BackwardTiles(queries=64, stages=2)
    if width == v_width:
        return BackwardTiles(queries=64, stages=2, pieces=8, parts=1, k_slots=1)
    return BackwardTiles(queries=64, stages=2, pieces=max(2, width // 64), parts=1)


def backward_ladder(problem: Problem) -> tuple[BackwardTiles, BackwardTiles]:
    """The best tiles nearly fill shared memory. The others leave room to reduce the gradients of captures."""
    best = backward_tiles(problem)
    return best, replace(best, k_slots=1) if best.k_slots > 1 else replace(best, stages=1)


def has_backward(problem: Problem) -> bool:
    """The deterministic mode keeps a number for each pair of tiles, which may be too many."""
    if max(problem.dim, problem.v_dim) > 256:
        return False
    if not problem.deterministic:
        return True
    batch, heads = plan(problem.variant.mask, len(problem.captures)).copies(problem.batch, problem.heads)
    tiles = backward_tiles(problem)
    ranks = batch * heads * -(-problem.q_len // tiles.queries) * -(-problem.kv_len // tiles.keys)
    return ranks <= max(_RANK_TABLE_FLOOR, problem.batch * problem.heads * max(problem.q_len, problem.kv_len) * PART)
