"""What is compiled into a kernel, and the tile sizes that follow from it."""

from __future__ import annotations

import os
from typing import NamedTuple

from attnloom.backends.cpu import target as targets
from attnloom.backends.cpu.module import Module
from attnloom.backends.cpu.target import Target, Unit
from attnloom.call.problem import Problem
from attnloom.expr.lowering import Lowered

BLOCK = 32  # queries in a tile step, one to a lane; a key's visibility is then one 32-bit word
TILE = 128  # keys in a tile step
# A task is a panel of blocks that share each loaded tile. Their state should stay in the second-level cache.
_PANEL_BYTES, _AMX_PANEL_BYTES, _MAX_BLOCKS = 384 * 1024, 768 * 1024, 16


class Signature(NamedTuple):
    """Lengths, strides, head counts and scalars are not here, so they never cause a compilation."""

    target: Target
    checks_bounds: bool
    dtype: str
    dim: int
    v_dim: int
    variant: Lowered
    capture_count: int

    @staticmethod
    def of(problem: Problem) -> Signature:
        checks_bounds = os.environ.get("ATTNLOOM_CPU_CHECK_BOUNDS", "") not in ("", "0")
        shape = problem.dtype, problem.dim, problem.v_dim
        return Signature(targets.chosen(), checks_bounds, *shape, problem.variant, len(problem.captures))

    @property
    def unit(self) -> Unit:
        return self.target.unit if self.dtype == "bfloat16" else Unit.FMA

    @property
    def exp2_degree(self) -> int:
        """The least that keeps the weights' error well below the rounding of the dtype."""
        return {"bfloat16": 3, "float16": 4}.get(self.dtype, 5)

    def max_blocks(self, floats_per_query: int) -> int:
        room = _AMX_PANEL_BYTES if self.unit is Unit.AMX else _PANEL_BYTES
        return max(2, min(_MAX_BLOCKS, room // (4 * BLOCK * floats_per_query)))

    @property
    def tasks_per_thread(self) -> int:
        """Enough for threads to finish together. Each task copies the tiles anew, which is dear beside AMX."""
        return 2 if self.unit is Unit.AMX else 4

    def module(self) -> Module:
        return Module(self.target, self.checks_bounds)
