"""The sizes of tiles and of the schedule. They follow Splash attention's usual ones, and have not been tuned."""

from __future__ import annotations

from attnloom.call.problem import Problem
from attnloom.schedule.plan import plan

# A row of the schedule: how many tiles it visits, then a start and a length for each gap and each run of full tiles.
GAPS, FULL_RUNS = 4, 2
ROW_WORDS = 1 + 2 * (GAPS + FULL_RUNS)
_SCALAR_MEMORY = 2**19  # bytes: half of what a core has since TPU v4


def tile_for(problem: Problem) -> tuple[int, int]:
    """A grid step has a fixed cost, which wants large tiles; skipping wants several along each side."""
    largest = 512 if max(problem.dim, problem.v_dim) <= 256 else 256
    sizes = (512 if length >= 4096 else 256 if length >= 2048 else 128 for length in (problem.q_len, problem.kv_len))
    queries, keys = (min(size, largest) for size in sizes)
    return queries, keys


def obstacle(problem: Problem) -> str | None:
    batch, heads = plan(problem.variant.mask, len(problem.captures)).copies(problem.batch, problem.heads)
    tile = tile_for(problem)
    size = 4 * ROW_WORDS * batch * heads * max(-(-problem.q_len // tile[0]), -(-problem.kv_len // tile[1]))
    return f"its schedule of {size} bytes does not fit in scalar memory" if size > _SCALAR_MEMORY else None
