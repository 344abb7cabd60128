"""The sizes of tiles and of the schedule. They follow Splash attention's usual ones, and have not been tuned."""

from __future__ import annotations

from attnloom.backends.tpu.variant import tile_variant
from attnloom.call.problem import Problem
from attnloom.schedule.plan import plan

# A row of the schedule: how many tiles it visits, then a start and a length for each gap and each run of full tiles.
GAPS, FULL_RUNS = 4, 2
ROW_WORDS = 1 + 2 * (GAPS + FULL_RUNS)
_LANES = 128  # the smallest tile, and what the last axis of anything in vector memory is padded to
_VECTOR_MEMORY = 2**24  # bytes that a kernel may use by default, on any generation
_LIVE_TILES = 6  # of float32 pairs in a backward step: scores, weights, slopes, and their gradients


def tile_for(problem: Problem) -> tuple[int, int]:
    """A grid step has a fixed cost, which wants large tiles; skipping wants several along each side."""
    largest = 512 if max(problem.dim, problem.v_dim) <= 256 else 256
    sizes = [512 if length >= 4096 else 256 if length >= 2048 else 128 for length in (problem.q_len, problem.kv_len)]
    while largest > _LANES and _vector_bytes(problem, min(max(sizes), largest)) > _VECTOR_MEMORY:
        largest //= 2
    return min(sizes[0], largest), min(sizes[1], largest)


def obstacle(problem: Problem) -> str | None:
    batch, heads = plan(problem.variant.mask, len(problem.captures)).copies(problem.batch, problem.heads)
    tile = tile_for(problem)
    size = 4 * ROW_WORDS * batch * heads * max(-(-problem.q_len // tile[0]), -(-problem.kv_len // tile[1]))
    if size + 4 * problem.heads * problem.has_sinks > _scalar_memory() // 2:  # the compiler needs some too
        return f"its schedule of {size} bytes does not fit in scalar memory"
    if (size := _vector_bytes(problem, max(tile))) > _VECTOR_MEMORY:
        return f"its smallest tiles, with the functions' values for each token, take {size} bytes of vector memory"
    return None


def _scalar_memory() -> int:
    """Of the TPU at hand, or of any since v4 when a program is lowered elsewhere."""
    import jax

    return 2**14 if jax.devices()[0].device_kind.startswith(("TPU v2", "TPU v3")) else 2**20


def _vector_bytes(problem: Problem, tile: int) -> int:
    """An upper estimate for the backward pass, which needs the most. Blocks have two buffers each."""
    counts = [len(values) for values in tile_variant(problem.variant).tokens]
    vectors = sum(-(-dim // _LANES) * _LANES for dim in (problem.dim, problem.v_dim))
    values = sum(-(-count // _LANES) * _LANES for count in (*counts, max(counts), 3))
    # In the kernel each of a token's values is a column, padded to a whole row of lanes.
    return 4 * tile * (7 * vectors + 2 * values + _LANES * max(counts) + _LIVE_TILES * tile)
