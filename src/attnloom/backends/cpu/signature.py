"""What is compiled into a kernel, and the tile sizes that follow from it."""

from __future__ import annotations

import os
from typing import NamedTuple

from attnloom.backends.cpu import target as targets
from attnloom.backends.cpu.module import Module
from attnloom.backends.cpu.target import Target, Unit
from attnloom.call.problem import Problem
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import KV_INDEX, Array, Node, Op, Type, make

BLOCK = 32  # the usual rows in a tile step, one to a lane; a key's visibility is then one word
TILE = 128  # keys in a tile step
CHUNK = 32  # keys of a partial tile that are bounded together before their pairs are tested
# Tiles whose softmax an invariant call finds apart from the rest. Decoding may then give each segment to any thread.
SEGMENT = 4
# A task is a panel of blocks that share each loaded tile. Their state should stay in the second-level cache.
_PANEL_BYTES, _AMX_PANEL_BYTES, _PANEL_ROWS = 384 * 1024, 768 * 1024, 512

# Whether a gathered key came from its query's list. The kernel gives its value.
LISTED = make(Op.LOAD, Type.BOOL, (KV_INDEX,), Array(-1, "bool"))


class Lists(NamedTuple):
    """A mask that shows the keys of a list where `within` holds, and other keys where `beside` does."""

    array: Array
    within: Node
    beside: Node
    is_uniform: bool  # whether a panel's rows all see the same keys, so that no hidden key is gathered


class Places(NamedTuple):
    """The token at each Q_INDEX and at each KV_INDEX, or -1 for padding, where the schedule has chosen an order."""

    q_token: Node
    kv_token: Node


class Signature(NamedTuple):
    """Lengths, strides, head counts and scalars are not here, so they never cause a compilation."""

    target: Target
    checks_bounds: bool
    dtype: str
    dim: int
    v_dim: int
    variant: Lowered
    capture_count: int
    is_invariant: bool = False
    v_is_k: bool = False
    block: int = BLOCK
    has_one_block: bool = False  # in a panel
    mixes_heads: bool = False  # whether a panel's rows may be of several heads
    lists: Lists | None = None
    places: Places | None = None

    @staticmethod
    def of(problem: Problem) -> Signature:
        checks_bounds = os.environ.get("ATTNLOOM_CPU_CHECK_BOUNDS", "") not in ("", "0")
        shape = problem.dtype, problem.dim, problem.v_dim
        return Signature(targets.chosen(), checks_bounds, *shape, problem.variant, len(problem.captures))

    @property
    def unit(self) -> Unit:
        return self.target.unit if self.dtype == "bfloat16" else Unit.FMA

    @property
    def gathers(self) -> bool:
        """Whether a tile is the next keys that its panel sees, wherever they lie, rather than consecutive keys."""
        return self.lists is not None or self.places is not None

    @property
    def scheduled_mask(self) -> Node:
        """The part of the mask whose keys are found by its bounds."""
        return self.variant.mask if self.lists is None else self.lists.beside

    @property
    def exp2_degree(self) -> int:
        """The least that keeps the weights' error below the rounding of the dtype, and that of lse near float32's."""
        return 5 if self.dtype == "float32" else 4

    def max_blocks(self, floats_per_query: int) -> int:
        room = _AMX_PANEL_BYTES if self.unit is Unit.AMX else _PANEL_BYTES
        return 1 if self.has_one_block else max(2, min(_PANEL_ROWS, room // (4 * floats_per_query)) // self.block)

    @property
    def tasks_per_thread(self) -> int:
        """Enough for threads to finish together. Each task copies the tiles anew, which is dear beside AMX."""
        return 2 if self.unit is Unit.AMX else 4

    def module(self) -> Module:
        return Module(self.target, self.checks_bounds)
