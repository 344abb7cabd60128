"""Paths that small conformance cases miss: several panels, shared sums, long schedules and extreme scores."""

import dataclasses

import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from attnloom.backends import cpu
from attnloom.backends.cpu import scatter
from tests import oracle
from tests.conformance import test_cases
from tests.conformance.cases import F32
from tests.cpu.support import NAMED, conforms, everything, results, running


def _same_bits(first, second):
    return [name for name in first if not torch.equal(first[name], second[name])] == []


@pytest.mark.parametrize("name", ["causal", "window", "documents"])
@pytest.mark.parametrize("heads", [(1, 1), (4, 2), (5, 5)])
def test_threads_share_one_sequence_and_give_the_same_bits(name, heads):
    case = dataclasses.replace(NAMED[name], heads=heads, batches=(1, 1), lengths=(700, 700))
    with running(threads=5):
        first, *others = (results(case) for _ in range(4))
    test_cases.check(case, first)
    assert all(_same_bits(first, other) for other in others)


@pytest.mark.parametrize("is_large", [False, True], ids=["in copies", "with atomics"])
def test_gradients_to_captures_on_threads(is_large, monkeypatch):
    """With atomics, the bias is summed in place and the table in float64, as float32 would miss the bound."""
    if is_large:
        monkeypatch.setattr(scatter, "_MAX_COPIED", 0)
    case = everything(F32, (19, 33), (300, 280))
    with running(threads=4):
        conforms(case)
        first, *others = (results(case, deterministic=True) for _ in range(4))
    test_cases.check(case, first)
    assert all(_same_bits(first, other) for other in others)


def test_reads_of_whole_tiles_follow_any_strides():
    case = everything(F32, (19, 33), (70, 150))

    def transposed(case, reads=case.captures):
        return {name: x.mT.contiguous().mT if x.ndim > 1 else x for name, x in reads(case).items()}

    conforms(dataclasses.replace(case, captures=transposed))


def test_a_million_tokens_of_shuffled_documents():
    """q is 0, so each output is the mean of the visible values. A quadratic schedule would not finish."""
    tokens, window, generator = 1_000_000, 8, np.random.default_rng(0)
    runs = (generator.random(tokens) < 1 / 300).cumsum()
    ids, at = generator.permutation(tokens)[runs], np.arange(tokens)
    values = generator.random(tokens, np.float32)
    q, v = np.zeros((1, 1, tokens, 1), np.float32), values.reshape(1, 1, -1, 1)
    out = attnloom.attention(q, q, v, mask=masks.documents(ids) & masks.sliding_window(window), backend="cpu")
    start, sums = np.maximum(np.searchsorted(runs, runs), at - window + 1), np.r_[0, values.cumsum(dtype=float)]
    np.testing.assert_allclose(out.ravel(), (sums[at + 1] - sums[start]) / (at + 1 - start), atol=1e-6)


def test_gradients_are_right_when_lse_has_lost_the_row_sum():
    """Adding the lowest float makes all scores equal, and lse equal to them."""
    q, k, v = (torch.randn(1, 1, 40, 64, requires_grad=True) for _ in range(3))
    lowest = torch.full((40, 40), torch.finfo(torch.float32).min)
    found = torch.autograd.grad(attnloom.attention(q, k, v, score=scores.bias(lowest), backend="cpu").sum(), (q, k, v))
    truth = torch.autograd.grad(((q @ k.mT / 8 + lowest).softmax(-1) @ v).sum(), (q, k, v))
    torch.testing.assert_close(found, truth)


def test_rising_scores_rescale_the_sums():
    q, v = torch.ones(1, 1, 40, 64), torch.randn(1, 1, 600, 64)
    k = torch.linspace(-8, 8, 600)[:, None].expand(1, 1, 600, 64).contiguous()
    truth = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    torch.testing.assert_close(attnloom.attention(q, k, v, backend="cpu"), truth.float(), atol=1e-4, rtol=0)


def test_the_callers_denormals_survive():
    x = np.ones((1, 1, 40, 64), np.float32)
    attnloom.attention(x, x, x, backend="cpu")
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_lengths_strides_heads_and_numbers_compile_nothing():
    def step(batch, heads, length, window, layout):
        shape = (batch, heads, length, 64) if layout == "bhsd" else (batch, length, heads, 64)
        q = torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
        options = {"mask": masks.sliding_window(window), "scale": 1 / window, "layout": layout}
        out, lse = attnloom.attention(q, q, q, **options, return_lse=True, backend="cpu")
        (out.sum() + lse.sum() if window % 2 else out.sum()).backward()

    step(1, 1, 40, 4, "bhsd")
    before = cpu.compilations()
    for arguments in [(2, 3, 129, 7, "bshd"), (1, 8, 600, 256, "bhsd"), (3, 1, 17, 1000, "bshd")]:
        step(*arguments)
    assert cpu.compilations() == before > 0


def test_rows_that_see_nothing_may_hold_nan():
    q, k, v, cotangent = (torch.randn(1, 2, 70, 64) for _ in range(4))
    q[:, :, 50:] = cotangent[:, :, 50:] = torch.nan
    leaves = [x.requires_grad_() for x in (q, k, v)]
    out = attnloom.attention(*leaves, mask=lambda b, h, i, j: i < 50, backend="cpu")
    d_q, d_k, d_v = torch.autograd.grad(out, leaves, cotangent)
    assert not out[:, :, 50:].any() and not d_q[:, :, 50:].any()
    real = [x.detach().double().requires_grad_() for x in (q[:, :, :50], k, v)]
    truth = torch.autograd.grad(oracle.attention(*real)[0], real, cotangent[:, :, :50].double())
    torch.testing.assert_close((d_q[:, :, :50], d_k, d_v), truth, atol=1e-5, rtol=0, check_dtype=False)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("queries", [1, 40])
def test_a_long_row_keeps_float32_accuracy(queries, invariant):
    q, v = torch.zeros(1, 1, queries, 64), (torch.rand(64) + 1).expand(1, 1, 131_072, 64)
    with running(threads=1):
        out = attnloom.attention(
            q, v, v.clone(memory_format=torch.contiguous_format), invariant=invariant, backend="cpu"
        )
    torch.testing.assert_close(out, v[:, :, :queries], atol=0, rtol=2e-5)
