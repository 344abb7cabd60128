"""Dropout's draws cannot be told from independent ones by the patterns that a product of two hashes might leave."""

import numpy as np
import pytest
import torch

import attnloom
from tests import oracle

SIZE, SIGMAS = 512, 5


def kept(rate, seed, heads=4):
    q, v = np.zeros((2, heads, SIZE, 8), np.float32), np.eye(SIZE, dtype=np.float32)[None, None]
    values = np.broadcast_to(v, (2, heads, SIZE, SIZE))
    return attnloom.attention(q, q, values, dropout=rate, seed=seed, backend="portable") > 0


def standardised(rate, seed):
    """Rows of all heads and batch entries by keys, with a mean of 0 and a variance of 1."""
    return (kept(rate, seed).reshape(-1, SIZE) - (1 - rate)) / np.sqrt(rate * (1 - rate))


def is_noise(terms):
    return abs(terms.mean()) * np.sqrt(terms.size) < SIGMAS * terms.std()


def test_the_rule_is_the_oracles():
    wanted = oracle.kept_by_dropout(0.3, -5, *oracle.grid(2, 4, SIZE, SIZE))
    assert torch.equal(torch.from_numpy(kept(0.3, -5)), wanted)


@pytest.mark.parametrize("rate", [0.01, 0.1, 0.5, 0.9])
def test_neighbours_rectangles_and_seeds_are_independent(rate):
    x = standardised(rate, 0)
    assert is_noise(x) and is_noise(x * standardised(rate, 1)) and is_noise(x * standardised(rate, 2**32))
    for step in 1, 2, 64:
        down, across = np.roll(x, step, 0), np.roll(x, step, 1)
        assert is_noise(x * down) and is_noise(x * across) and is_noise(x * down * across * np.roll(down, step, 1))
    assert is_noise(x * np.roll(x, SIZE, 0)) and is_noise(x[:SIZE] * x[:SIZE].T * (1 - np.eye(SIZE)))


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_matrix_has_the_spectrum_of_a_random_one(rate):
    """Rows or columns that are biased, or that resemble each other, would lift the largest singular value."""
    x = standardised(rate, 3)
    largest, *_, least = np.linalg.svd(x, compute_uv=False)
    rows, columns = np.sqrt(x.shape)
    assert (largest, least) == pytest.approx((rows + columns, rows - columns), rel=0.015)
    assert (x.sum(1).var(), x.sum(0).var()) == pytest.approx(x.shape[::-1], rel=0.25)


def test_a_rate_just_below_one_keeps_next_to_nothing():
    assert kept(1 - 1e-9, 0, heads=1).sum() <= 1
