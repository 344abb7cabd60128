"""The words that stand for interval masks, against the masks themselves; and what the back end refuses."""

import dataclasses

import numpy as np
import pytest
import torch

from attnloom import masks
from attnloom.backends.gpu import hopper
from attnloom.backends.gpu.hopper.backward_tiles import has_backward
from attnloom.backends.gpu.hopper.tiles import unsupported
from attnloom.backends.gpu.hopper.words import as_word, with_divisors_shown
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX
from attnloom.schedule.axes import Tree
from attnloom.schedule.known import Known
from attnloom.schedule.order import in_boxes
from tests.core.test_order import staggered
from tests.gpu.support import problem_of

LENGTH = 256
STARTS = torch.arange(LENGTH) // 37 * 37
EXTREMES = torch.tensor([-(2**62), 2**62])
FAR = 2**40
_generator = torch.Generator().manual_seed(0)
TABLE = torch.rand(9, 9, generator=_generator) < 0.5
LISTS = torch.randint(-1, 5, (1, 2, LENGTH, 2), generator=_generator)


def blocks(size):
    counts = (-(-LENGTH // side) for side in np.broadcast_to(size, 2))
    return masks.blocks(torch.rand(2, *counts, generator=_generator) < 0.5, size)


# Each mask, and whether it has words with the keys along the columns and with the queries there.
MASKS = {
    "none": ({}, True, True),
    "causal": ({"mask": masks.causal()}, True, True),
    "offsets": ({"mask": masks.causal(), "q_offset": 70, "kv_offset": 3}, True, True),
    "far-offsets": ({"mask": masks.sliding_window(9), "q_offset": FAR + 5, "kv_offset": FAR}, None, None),
    "window": ({"mask": masks.sliding_window(50)}, True, True),
    "not-band": ({"mask": ~masks.band(3, 140)}, True, True),
    "prefix": ({"mask": masks.prefix_lm(torch.tensor([33, 190]))}, True, True),
    "padding": ({"mask": masks.padding(torch.tensor([0, 129]), torch.tensor([7, 255]))}, True, True),
    "equal-or-xor": ({"mask": lambda b, h, q, k: (q - 4 == k) | ((k < 100) ^ (q > 8))}, True, True),
    "per-head": ({"mask": lambda b, h, q, k: abs(q - k) < 20 * h + 1}, True, True),
    "extreme-bound": ({"mask": lambda b, h, q, k: (k <= EXTREMES[b]) & (q >= EXTREMES[h])}, None, None),
    "starts": ({"mask": lambda b, h, q, k: k >= STARTS[q]}, True, False),
    "documents": ({"mask": masks.documents(STARTS)}, False, False),
    "strided": ({"mask": lambda b, h, q, k: (q - k) % 3 == 0}, False, False),
    "doubled": ({"mask": lambda b, h, q, k: k + k < q}, False, True),
    "chunked": ({"mask": masks.chunked(37), "q_offset": -5}, True, True),
    "line": ({"mask": masks.neighborhood(LENGTH, 41, stride=6)}, None, None),
    "clamped": ({"mask": lambda b, h, q, k: torch.where(q < 70, 200 - q, q.clamp(90, 150)) > k}, True, True),
    **{f"blocks-{size}": ({"mask": blocks(size)}, True, True) for size in (8, 11, 16, 24, 64, 96, 100, 128, (32, 200))},
    "blocks-7": ({"mask": blocks(7)}, False, False),
    "blocks-and-causal": ({"mask": blocks(32) & masks.causal() | blocks(64)}, True, True),
    "blocks-by-position": (
        {"mask": lambda b, h, q, k: TABLE[q // 32, k // 32], "q_offset": 32, "kv_offset": 5},
        True,
        True,
    ),
    "selected": ({"mask": masks.selected(LISTS, block=64)}, True, False),
}


def has_right_word(problem, arrays, column, span, is_aligned):
    word = as_word(with_divisors_shown(problem, is_aligned), column, span, is_aligned)
    if word is not None:
        evaluate, lengths = Evaluator(problem.scalars, arrays), {Q_INDEX: problem.q_len, KV_INDEX: problem.kv_len}
        (other,) = set(lengths) - {column}
        b, h, row, tile, thread, bit = np.indices((2, 2, 128, lengths[column] // span, 4, span // 4), sparse=True)
        first = span * tile + 2 * thread + (0 if is_aligned else 21)
        known = {BATCH: b, HEAD: h, other: row * 37 % lengths[other]}
        (words,) = evaluate([word], known | {column: first})
        (visible,) = evaluate([problem.variant.mask], known | {column: first + 8 * (bit // 2) + bit % 2})
        assert np.all((words >> bit & 1) == visible)
    return word is not None


@pytest.mark.parametrize("column", [KV_INDEX, Q_INDEX], ids=["keys", "queries"])
@pytest.mark.parametrize("name", MASKS)
def test_each_bit_is_its_pairs_visibility(name, column):
    options, *has_word = MASKS[name]
    _, problem, inputs = problem_of(LENGTH, LENGTH, device="cpu", **options)
    for span, is_aligned in (128, True), (64, True), (128, False):
        found = has_right_word(problem, [x.numpy() for x in inputs.captures], column, span, is_aligned)
        assert has_word[column is Q_INDEX] in (None, found)


def by_hand(b, h, q, k):
    return (abs(q // 20 - k // 20) <= 2) & (abs(q % 20 - k % 20) <= 3 + h) | (k < 25)


GRIDS = {
    "image": masks.neighborhood((20, 25), 7),
    "causal": masks.neighborhood((5, 10, 10), 3, causal=(True, False, False)),
    "video": masks.neighborhood((5, 9, 11), 3, start=3) | (lambda b, h, q, k: (q < 3) | (k < 3) | (k >= 498)),
    "dilated": masks.neighborhood((20, 25), 5, dilation=(2, 3)),
    "strided": masks.neighborhood((20, 25), 8, stride=(3, 4)),
    "by hand": by_hand,
}


@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_in_boxes_of_any_shape_has_words(name):
    rng, problem = np.random.default_rng(0), problem_of(500, 500, device="cpu", mask=GRIDS[name])[1]
    tree = Tree(problem.variant.mask, Known.of(problem))
    for _ in range(4):
        box = tuple(1 << int(bits) for bits in rng.multinomial(7, rng.dirichlet([1] * len(tree.leaves))))
        order = in_boxes(problem.variant, problem.scalars, (500, 500), tree, staggered(rng, box))
        q, k = (problem.q._replace(shape=(2, 2, places, 16)) for places in order.places)
        ordered = dataclasses.replace(problem, q=q, k=k, variant=order.variant, scalars=problem.scalars + order.scalars)
        assert has_right_word(ordered, [], KV_INDEX, 128, True) and has_right_word(ordered, [], Q_INDEX, 64, True)


def test_refusals_name_the_cause():
    problem = problem_of(8, 8, dims=(64, 128), device="cpu")[1]
    assert unsupported(problem) is None
    assert "H100" in hopper.refusal(problem)
    assert "bfloat16" in unsupported(problem_of(8, 8, dims=(64, 64), dtype=torch.float32, device="cpu")[1])
    for dims in (60, 64), (64, 520):
        assert "multiples of 8" in unsupported(problem_of(8, 8, dims=dims, device="cpu")[1])
    for k in problem.k._replace(aligned=False), problem.k._replace(strides=(1088, 544, 68, 1)):
        assert "16 bytes" in unsupported(dataclasses.replace(problem, k=k))
    long = {name: getattr(problem, name)._replace(shape=(1, 1, 2**21, 64)) for name in "qkv"}
    assert unsupported(dataclasses.replace(problem, **long)) is None
    assert has_backward(dataclasses.replace(problem, **long))
    assert not has_backward(dataclasses.replace(problem, **long, deterministic=True))
