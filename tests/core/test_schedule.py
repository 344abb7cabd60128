"""How tight schedules are at 128k tokens. That they drop no visible pair is a property test."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks
from attnloom.expr.nodes import FALSE, Op
from attnloom.schedule.grain import band_width, grain
from attnloom.schedule.plan import plan
from attnloom.schedule.trees import ancestry, subtrees

LENGTH = 2**17
RNG = np.random.default_rng(0)
IDS = np.repeat(np.arange(LENGTH // 64), RNG.lognormal(6.5, 0.9, LENGTH // 64).astype(int) + 1)[:LENGTH]
SHUFFLED = RNG.permutation(LENGTH // 64)[IDS]
POSITIONS = np.arange(LENGTH) - np.searchsorted(IDS, IDS)


def explain(mask, length=LENGTH, batch=1, heads=1, **options):
    x = np.broadcast_to(np.zeros(64, np.float32), (batch, heads, length, 64))
    return attnloom.explain(x, x, x, mask=mask, **options)


# Each with how far bounds alone, before any pair is tested, may exceed the tiles that are needed.
STOCK = {
    "causal": (masks.causal(), 1),
    "window": (masks.sliding_window(1000), 1),
    "band": (masks.band(300, 77), 1),
    "documents": (masks.documents(IDS) & masks.causal(), 1),
    "shuffled documents": (masks.documents(SHUFFLED) & masks.causal(), 1.05),
    "short shuffled documents": (masks.documents(RNG.permutation(LENGTH)[np.arange(LENGTH) // 24]), 1.05),
    "hashed ids": (masks.documents(RNG.integers(2**62, size=LENGTH)[IDS]), 1.05),
    "short hashed ids": (masks.documents(RNG.integers(2**62, size=LENGTH)[np.arange(LENGTH) // 24]), 1.2),
    "ids with equal low bits": (masks.documents(SHUFFLED << 20), 1.05),
    "ids with equal low words": (masks.documents(SHUFFLED << 32), 1.05),
    "padded documents": (masks.documents(np.where(POSITIONS < 500, SHUFFLED, -1)), 1.25),
    "restarting positions": (masks.documents(SHUFFLED, SHUFFLED) & masks.causal(POSITIONS, POSITIONS), 1.25),
    "padding": (masks.padding([5000], [70_001]), 1),
    "prefix": (masks.prefix_lm([1000]), 1),
    "chunked": (masks.chunked(2000) & masks.causal(), 1),
    "neighborhood": (masks.neighborhood((256, 512), 13), 1.05),
    "odd neighborhood": (masks.neighborhood((16, 91, 91), (3, 7, 7)), 3),
    "blocks": (masks.blocks(RNG.random((1024, 1024)) < 0.01, 128), 1),
}


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.long] * ("neighborhood" in x)) for x in STOCK])
def test_stock_masks_visit_few_tiles_beyond_those_needed(name):
    mask, slack = STOCK[name]
    tiles = explain(mask).tiles
    assert tiles.needed <= tiles.visited <= 1.25 * tiles.needed
    assert tiles.undecided <= slack * tiles.needed


def test_a_tree_is_full_before_its_first_node():
    keys = np.broadcast_to(np.zeros(64, np.float32), (1, 1, LENGTH, 64))
    tiles = attnloom.explain(keys[:, :, :4], keys, keys, mask=masks.tree([-1, 0, 0, 1]), q_offset=LENGTH - 4).tiles
    assert tiles.visited - tiles.full == 1


def test_a_flag_of_one_side_leaves_no_tile_to_scan():
    def scans(mask):
        problem = explain(mask, 256)._problem
        return plan(problem.variant.mask, len(problem.captures)).scans

    assert not scans(masks.causal() & (lambda b, h, i, j: j % 64 < 63))
    assert scans(lambda b, h, i, j: j % 64 < i % 50)


def test_only_a_mask_that_is_loose_in_its_ids_alone_is_ever_settled():
    def settled(mask):
        problem = explain(mask, 256)._problem
        return plan(problem.variant.mask, len(problem.captures)).is_settled

    assert settled(masks.documents(IDS) & masks.causal()).op is not Op.CONST
    assert settled(masks.documents(IDS) & (lambda b, h, i, j: j % 64 < i % 50)) is FALSE


@pytest.mark.parametrize(
    ("size", "side"), [(8, 128), (16, 128), ((16, 64), 64), (40, 128), (48, 64), (128, 128), (192, 64)]
)
def test_tiles_are_finer_only_for_blocks_of_middling_size(size, side):
    counts = [-(-384 // block) for block in np.broadcast_to(size, 2)]
    assert grain(explain(masks.blocks(np.ones(counts, bool), size), 384)._problem) == side


@pytest.mark.parametrize(
    ("mask", "width"),
    [
        (masks.sliding_window(100), 100),
        (masks.band(3, 4), 8),
        (lambda b, h, i, j: abs(i - j) <= 5, 11),
        (lambda b, h, i, j: (j <= i) & (j > i - 7), 7),
        (masks.causal(), 384),
        (masks.sliding_window(100) | (lambda b, h, i, j: j < 4), 384),
    ],
)
def test_a_band_s_width_is_found_however_it_is_written(mask, width):
    assert band_width(explain(mask, 384)._problem) == width


def test_a_dense_mask_skips_its_empty_tiles():
    plan = explain(masks.dense(np.kron(np.eye(4), np.ones((512, 512))) > 0), 2048)
    assert plan.tiles.visited == plan.tiles.full == plan.tiles.total // 4
    assert plan.loose == {"array0[q, kv]": plan.tiles.total * 3 // 4}


def test_schedules_are_per_entry_and_head_only_where_the_mask_is():
    def copies(mask):
        problem = explain(mask, 256, 3, 4)._problem
        return plan(problem.variant.mask, len(problem.captures)).copies(3, 4)

    assert copies(masks.documents(IDS[None]) & masks.causal()) == (1, 1)
    assert copies(masks.padding([1, 2, 3])) == (3, 1)
    assert copies(lambda b, h, i, j: i - j < 8 * h) == (1, 4)


def test_nothing_is_quadratic_at_four_million_tokens():
    length = 2**22
    mask = masks.documents(np.arange(length, dtype=np.int32) // 1000) & masks.sliding_window(256)
    problem = explain(mask, 256)._problem
    from attnloom.expr.evaluate import Evaluator
    from attnloom.schedule.tiles import Grid

    ids = np.arange(length) // 1000
    tracemalloc.start()
    tiles = Grid(problem.variant.mask, Evaluator(problem.scalars, [ids]), (length, length), (128, 128)).visited(
        scan=False
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(tiles.q) <= 3 * length // 128
    assert peak < (length // 128) ** 2  # a byte for each pair of tiles


@pytest.mark.parametrize("count", [1, 17, 257, 512, 513])
def test_a_node_sees_its_ancestors_in_a_forest_of_any_order(count):
    rng = np.random.default_rng(count)
    parents, expected = np.full((3, count), -1), np.zeros((3, count, count), bool)
    for b, spread in enumerate((1, 3, count + 1)):  # a chain, a deep tree and a forest
        order = rng.permutation(count)
        for place, node in enumerate(order):
            if (above := place - rng.integers(1, spread + 1)) >= 0:
                parents[b, node], expected[b, node] = order[above], expected[b, order[above]]
            expected[b, node, node] = True
    assert np.array_equal(masks.tree(parents)(*np.indices((3, 1, count, count), sparse=True))[:, 0], expected)


def test_a_large_tree_needs_no_array_of_pairs():
    tracemalloc.start()
    assert masks.tree(np.arange(LENGTH) - 1)(0, 0, LENGTH - 1, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * LENGTH


@pytest.mark.parametrize("convert", [torch.from_numpy, jnp.asarray])
def test_every_framework_finds_the_subtrees(convert):
    parents = np.random.default_rng(0).integers(-1, np.arange(40), (2, 40))
    first, stop = (np.asarray(x)[:, None] for x in subtrees(convert(parents)))
    assert np.array_equal((first <= first.swapaxes(1, 2)) & (first.swapaxes(1, 2) < stop), ancestry(parents))
