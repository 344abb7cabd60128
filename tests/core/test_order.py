"""Token orders: that the variant on places is the variant on tokens, and that the boxes chosen are good ones."""

import math

import numpy as np
import pytest

import attnloom
from attnloom import masks
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE
from attnloom.schedule.axes import Tree
from attnloom.schedule.boxes import Boxes
from attnloom.schedule.known import Known
from attnloom.schedule.order import in_boxes, ordering
from attnloom.schedule.tiles import Grid
from tests.gpu.support import intercept


def problem_of(q_len, kv_len=None, **options):
    q, k = (np.broadcast_to(np.zeros(8, np.float32), (1, 1, length, 8)) for length in (q_len, kv_len or q_len))
    return intercept(attnloom.attention, q, k, k, **options)[1]


def natten(extent, kernel, dilation, stride, causal):
    """One axis, query by query, in the words of its definition."""
    visible = np.zeros((extent, extent), bool)
    for query in range(extent):
        group = list(range(query % dilation, extent, dilation))
        own = group.index(query)
        leader = min(own - own % stride + (stride - 1 if causal else stride // 2), len(group) - 1)
        first = max(leader - kernel + 1, 0) if causal else min(max(leader - kernel // 2, 0), len(group) - kernel)
        visible[query, group[first : own + 1 if causal else first + kernel]] = True
    return visible


def random_grid(rng):
    axes = []
    for _ in range(rank := rng.integers(1, 4)):
        extent = int(rng.integers(2, (90, 18, 8)[rank - 1]))
        dilation = int(rng.integers(1, min(extent, 3) + 1))
        kernel = int(rng.integers(1, extent // dilation + 1))
        axes.append((extent, kernel, dilation, int(rng.choice([1, rng.integers(1, kernel + 1)])), rng.random() < 0.3))
    return axes


def stock(axes, start=0):
    shape, kernel, dilation, stride, causal = zip(*axes, strict=True)
    return masks.neighborhood(shape, kernel, dilation=dilation, stride=stride, causal=causal, start=start)


@pytest.mark.parametrize("seed", range(4))
def test_neighborhoods_follow_their_definition(seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        axes, start = random_grid(rng), int(rng.integers(0, 9))
        expected = np.ones((1, 1), bool)
        for axis in axes:
            expected = np.kron(expected, natten(*axis))
        tokens = np.arange(start + len(expected) + 5)
        found = stock(axes, start)(0, 0, tokens[:, None], tokens)
        assert np.array_equal(found, np.pad(expected, (start, 5))), axes


def staggered(rng, box):
    return Boxes(tuple(box), tuple(int(rng.integers(size) * rng.integers(2)) for size in box))


def by_hand(rng):
    """A mask, a score that reads the same grid, and how many tokens they are meant for."""
    height, width, text, step = (int(rng.integers(low, 12)) for low in (3, 3, 0, 2))
    area = height * width

    def place(i):
        return (i - text) // area, (i - text) // width % height, (i - text) % width

    def by_subtraction(i):
        return i // width, i - i // width * width

    def near(coordinates):
        def mask(b, h, i, j):
            return math.prod(abs(x - y) <= 1 + h for x, y in zip(coordinates(i), coordinates(j), strict=True)) > 0

        return masks.Mask(mask)

    choices = [
        near(place) | (lambda b, h, i, j: (i < text) | (text > j)),
        near(lambda i: (i % area // width, i % area % width)) & masks.causal(),
        near(by_subtraction) | (lambda b, h, i, j: (j == text) | (i >= area)),
        near(lambda i: (i >> 3, i & 7)),
        near(lambda i: ((i // width + 2) % height // 3, (i % width + 2) % width // 3)),
        near(lambda i: (-i // width, (text - i) % width, i * 2 % (2 * step))),
        masks.Mask(lambda b, h, i, j: ((i - j) % step == 0) & (abs(i - j) <= 5 * step)),
        masks.Mask(lambda b, h, i, j: (i // width == j // width) | (j % width >= width - 2) | (i % step == 1)),
    ]
    return choices[rng.integers(len(choices))], lambda s, b, h, i, j: s + (place(i)[1] - place(j)[2]) + i, 2 * area


@pytest.mark.parametrize("seed", range(8))
def test_a_variant_on_places_is_the_variant_on_their_tokens(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        if rng.random() < 0.4:
            axes, start = random_grid(rng), int(rng.choice([0, 1, 16]))
            mask, score = stock(axes, start) | (lambda b, h, i, j, start=start: j < start), None
            length = start + math.prod(axis[0] for axis in axes)
        else:
            mask, score, length = by_hand(rng)
        lengths = [length if rng.random() < 0.5 else int(rng.integers(1, length + 9)) for _ in range(2)]
        offsets = {name: int(rng.choice([0, 0, 7, -20, 1000])) for name in ("q_offset", "kv_offset")}
        problem = problem_of(*lengths, mask=mask, score=score, dropout=0.5, seed=seed, **offsets)
        tree = Tree(problem.variant.mask, Known(problem.scalars))
        box = [1] * len(tree.leaves)
        for axis in rng.integers(len(box), size=rng.integers(1, 5)):
            box[axis] *= 2
        order = in_boxes(problem.variant, problem.scalars, lengths, tree, staggered(rng, box))

        def values(variant, queries, keys, scalars=(*problem.scalars, *order.scalars)):
            known = {BATCH: np.int32(0), HEAD: np.int32(1), SCORE: np.float32(1)}
            known |= {Q_INDEX: queries[:, None], KV_INDEX: keys}
            return Evaluator(scalars, ())(variant, known)

        places = [np.arange(count) for count in order.places]
        queries, keys = (x.ravel() for x in values(order.tokens, *places))
        exists = (queries >= 0)[:, None] & (keys >= 0)
        for tokens, count in zip((queries, keys), lengths, strict=True):
            assert np.array_equal(np.sort(tokens[tokens >= 0]), np.arange(count))
        found = values([order.variant.mask, order.variant.score, order.variant.keep], *places)
        expected = values([problem.variant.mask, problem.variant.score, problem.variant.keep], queries, keys)
        assert np.array_equal(found[0] & np.True_, expected[0] & exists)
        assert all(((x == y) | ~exists).all() for x, y in zip(found[1:], expected[1:], strict=True))

        axis = max(number for number, side in enumerate(box) if side > 1)
        for strips in (x.reshape(-1, box[axis]) for x in (queries, keys) if order.has_strips):
            counts, steps = (strips >= 0).sum(1, keepdims=True), np.arange(box[axis])
            assert np.array_equal(
                strips, np.where(steps < counts, strips[:, :1] + steps * tree.leaves[axis].stride, -1)
            )


def visited(problem):
    lengths = problem.q_len, problem.kv_len
    return len(Grid(problem.variant.mask, Evaluator(problem.scalars, ()), lengths, (128, 128)).visited(scan=False).q)


VIDEO = 30 * 48 * 80
# The tokens, and the most tiles that a tile of queries may visit.
GOOD = {
    "image": (masks.neighborhood((256, 256), 33), 2**16, 15),
    "video": (masks.neighborhood((30, 48, 80), (19, 25, 25)), VIDEO, 165),
    "sliding tiles": (masks.neighborhood((30, 48, 80), (18, 24, 24), stride=(6, 8, 8)), VIDEO, 81),
    "dilated": (masks.neighborhood((128, 128), 9, dilation=4), 2**14, 6),
    "dilated, with odd sides": (masks.neighborhood((11, 59, 53), (1, 25, 9), dilation=2), 11 * 59 * 53, 8),
    "just past a power of two": (masks.neighborhood((276, 160), (115, 45), dilation=2), 276 * 160, 65),
    "after text": (masks.neighborhood((4, 10, 120), (3, 7, 7), start=8) | (lambda b, h, i, j: j < 8), 4808, 14),
    "small window": (masks.neighborhood((128, 128), 7), 2**14, 4),
    "strided": (lambda b, h, i, j: (i - j) % 16 == 0, 2**14, 8),
    "columns": (lambda b, h, i, j: i % 100 == j % 100, 12_800, 1),
    "by hand": (lambda b, h, i, j: (abs(i // 200 - j // 200) < 5) & (abs(i % 200 - j % 200) < 5), 200 * 96, 4.5),
}


@pytest.mark.parametrize("name", GOOD)
def test_the_box_chosen_visits_few_tiles(name):
    mask, length, most = GOOD[name]
    ordered = ordering(problem_of(length, mask=mask), 128, strip=8)
    assert ordered.has_strips and ordered.strip >= 8
    assert visited(ordered.problem) <= most * length / 128


@pytest.mark.parametrize(
    "mask", [masks.causal(), masks.chunked(100), masks.neighborhood(4096, 65), lambda b, h, i, j: i % 4096 >= j % 4096]
)
def test_an_order_that_gains_nothing_is_not_taken(mask):
    assert ordering(problem_of(4096, mask=mask), 128) is None


def test_grids_of_other_sizes_share_a_variant():
    def variant(shape, kernel):
        problem, lengths = problem_of(math.prod(shape), mask=masks.neighborhood(shape, kernel)), (math.prod(shape),) * 2
        tree = Tree(problem.variant.mask, Known(problem.scalars))
        return in_boxes(problem.variant, problem.scalars, lengths, tree, Boxes((8, 16), (0, 0))).variant

    assert variant((96, 320), 33) == variant((128, 256), 7)
