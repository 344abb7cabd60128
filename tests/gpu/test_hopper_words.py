"""The words that stand for interval masks, against the masks themselves; and what the back end refuses."""

import dataclasses

import numpy as np
import pytest
import torch

from attnloom import masks
from attnloom.backends.gpu import hopper
from attnloom.backends.gpu.hopper.tiles import unsupported
from attnloom.backends.gpu.hopper.words import as_word
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX
from tests.gpu.support import problem_of

LENGTH = 256
STARTS = torch.arange(LENGTH) // 37 * 37
EXTREMES = torch.tensor([-(2**62), 2**62])
FAR = 2**40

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
}


@pytest.mark.parametrize("column", [KV_INDEX, Q_INDEX], ids=["keys", "queries"])
@pytest.mark.parametrize("name", MASKS)
def test_each_bit_is_its_pairs_visibility(name, column):
    options, *has_word = MASKS[name]
    _, problem, inputs = problem_of(LENGTH, LENGTH, device="cpu", **options)
    word = as_word(problem.variant.mask, column)
    assert has_word[column is Q_INDEX] in (None, word is not None)
    if word is not None:
        evaluate = Evaluator(problem.scalars, [x.numpy() for x in inputs.captures])
        b, h, row, tile, thread, bit = np.indices((2, 2, LENGTH, LENGTH // 128, 4, 32), sparse=True)
        first = 128 * tile + 2 * thread
        known = {BATCH: b, HEAD: h, Q_INDEX if column is KV_INDEX else KV_INDEX: row}
        (words,) = evaluate([word], known | {column: first})
        (visible,) = evaluate([problem.variant.mask], known | {column: first + 8 * (bit // 2) + bit % 2})
        assert np.all((words >> bit & 1) == visible)


def test_refusals_name_the_cause():
    problem = problem_of(8, 8, dims=(64, 128), device="cpu")[1]
    assert unsupported(problem) is None
    assert "H100" in hopper.refusal(problem)
    assert "bfloat16" in unsupported(problem_of(8, 8, dims=(64, 64), dtype=torch.float32, device="cpu")[1])
    for dims in (60, 64), (64, 264):
        assert "multiples of 8, up to 256" in unsupported(problem_of(8, 8, dims=dims, device="cpu")[1])
    for k in problem.k._replace(aligned=False), problem.k._replace(strides=(1088, 544, 68, 1)):
        assert "16 bytes" in unsupported(dataclasses.replace(problem, k=k))
    long = {name: getattr(problem, name)._replace(shape=(1, 1, 2**21, 64)) for name in "qkv"}
    assert unsupported(dataclasses.replace(problem, **long)) is None
    assert "deterministic" in unsupported(dataclasses.replace(problem, **long, deterministic=True))
