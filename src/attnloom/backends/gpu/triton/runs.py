"""The runs of tiles that a program visits, in tokens. Without a mask there is no schedule, and they are known."""

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.schedule_kernels import FULL_RUNS, PARTIAL_RUNS, RUNS, schedule_row


@jit
def run_count(schedule, b, h, tile, V: tl.constexpr, IS_FULL: tl.constexpr):
    count = 1
    if V.has_mask:
        count = tl.load(schedule_row(schedule, b, h, tile) + (FULL_RUNS if IS_FULL else PARTIAL_RUNS))
    return count


@jit
def run_ends(schedule, b, h, tile, run, length, V: tl.constexpr, IS_FULL: tl.constexpr, TILE: tl.constexpr):
    if V.has_mask:
        entry = schedule_row(schedule, b, h, tile) + RUNS + 2 * (schedule.capacity * IS_FULL + run)
        start, stop = tl.load(entry), tl.load(entry + 1)
    elif IS_FULL:
        start, stop = 0, length // TILE
    else:
        start, stop = length // TILE, tl.cdiv(length, TILE)
    return start * TILE, stop * TILE


@jit
def within(index, length, IS_FULL: tl.constexpr):
    """Which tokens exist. All those of a full tile do, and saying so takes the masks off its loads."""
    return tl.full(index.shape, True, tl.int1) if IS_FULL else index < length
