"""What schedules derive from a mask, on random masks made of quotients, remainders and reads by blocks."""

import dataclasses
import operator
import random

import numpy as np

import attnloom
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX
from attnloom.schedule.axes import Tree
from attnloom.schedule.known import Known
from attnloom.schedule.order import in_boxes
from attnloom.schedule.tiles import grids
from tests.core.test_order import staggered
from tests.gpu.support import intercept
from tests.gpu.test_hopper_words import has_right_word

LENGTH = 256
TABLE = attnloom.table(np.random.default_rng(0).random((40, 40)) < np.linspace(0, 1.2, 40))


def random_mask(seed, reads=True):
    """A function that draws the same expression each time that it is traced."""

    def mask(b, h, q_idx, kv_idx):
        rng = random.Random(seed)

        def number(x, depth):
            if not depth:
                return x
            x, size, shift = number(x, depth - 1), rng.choice([2, 4, 5, 16, 20, 32, 64, -3, 0]), rng.randint(-40, 40)
            choices = [
                *[lambda: x // size, lambda: x % size] * 3,
                *(lambda: x + shift, lambda: shift - x, lambda: -x, lambda: x * size, lambda: x + h),
                *(lambda: np.minimum(x, shift), lambda: np.maximum(x, shift), lambda: x - x // size * size),
                *(lambda: np.where(x < shift, x + 1, size), lambda: x >> 2, lambda: x & 7, lambda: x * 2**40),
            ]
            return rng.choice(choices)()

        def condition(depth):
            if depth:
                join = rng.choice([operator.and_, operator.and_, operator.or_, operator.xor, lambda x, y: x & ~y])
                return join(condition(depth - 1), condition(rng.randrange(depth)))
            if reads and rng.random() < 0.3:
                return TABLE[
                    tuple(
                        (x + rng.choice([0, 0, 16, -9])) // rng.choice([16, 24, 32, 64, 200]) for x in (q_idx, kv_idx)
                    )
                ]
            sides = [number(x, rng.randrange(4)) for x in rng.sample([q_idx, kv_idx], 2)]
            if rng.random() < 0.3:
                sides = rng.choice([sides[0], abs(sides[0] - sides[1])]), rng.randint(-3, 30)
            return rng.choice([operator.lt, operator.le, operator.eq, operator.ge])(*sides)

        return condition(rng.randrange(3))

    return mask


def lowered(seed, lengths=(LENGTH, LENGTH), **options):
    q, k = (np.zeros((2, 2, length, 1), np.float32) for length in lengths)
    offsets = {name: random.Random(f"{seed}{name}").choice([0, 0, 32, -7, 1000]) for name in ("q_offset", "kv_offset")}
    return intercept(attnloom.attention, q, k, k, mask=random_mask(seed, **options), **offsets)[1:]


def test_words_hold_each_pairs_visibility(seeds):
    found = []
    for seed in seeds(40):
        problem, inputs = lowered(seed)
        column, span = [Q_INDEX, KV_INDEX][seed % 2], [64, 128][seed // 2 % 2]
        found.append(has_right_word(problem, inputs.captures, column, span, is_aligned=seed % 5 > 0))
    assert np.mean(found) > 0.25


def test_looking_up_a_tiles_blocks_proves_only_what_is_true(seeds):
    for seed in seeds(40):
        problem, inputs = lowered(seed, (200, 230))
        tile = random.Random(seed).choice([(16, 32), (64, 64), (48, 128), (128, 64)])
        *_, grid = grids(problem, inputs.captures, tile)
        tiles, classes = grid.visited(scan=False), np.zeros(grid.counts, int)
        classes[tiles.q, tiles.kv] = 1 + tiles.full
        of_pairs = np.kron(classes, np.ones(tile, int))[:200, :230]
        visible = grid.visible(np.arange(200)[:, None], np.arange(230))
        assert not visible[of_pairs == 0].any() and visible[of_pairs == 2].all(), seed


def test_any_box_keeps_a_masks_meaning(seeds):
    for seed in seeds(60):
        (problem, _), rng = lowered(seed, (70, 90), reads=False), np.random.default_rng(seed)
        tree = Tree(problem.variant.mask, Known.of(problem))
        box = tuple(1 << int(bits) for bits in rng.multinomial(6, rng.dirichlet([1] * len(tree.leaves))))
        order = in_boxes(problem.variant, problem.scalars, (70, 90), tree, staggered(rng, box))
        if max(order.places) > 2048:
            continue
        evaluate, outer = Evaluator((*problem.scalars, *order.scalars), ()), {BATCH: np.int32(0), HEAD: np.int32(1)}
        places = outer | {Q_INDEX: np.arange(order.places[0])[:, None], KV_INDEX: np.arange(order.places[1])}
        queries, keys, found = evaluate([*order.tokens, order.variant.mask], places)
        (expected,) = evaluate([problem.variant.mask], outer | {Q_INDEX: queries, KV_INDEX: keys})
        assert [np.sort(x[x >= 0]).tolist() for x in (queries, keys)] == [[*range(70)], [*range(90)]], seed
        assert (found == expected & (queries >= 0) & (keys >= 0)).all(), seed

        q, k = (problem.q._replace(shape=(2, 2, count, 1)) for count in order.places)
        ordered = dataclasses.replace(problem, q=q, k=k, variant=order.variant, scalars=evaluate.scalars)
        has_right_word(ordered, (), [Q_INDEX, KV_INDEX][seed % 2], 64, True)
