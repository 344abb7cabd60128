"""`weights` against the oracle, whose output is its weights when the values are the identity."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests import oracle


def dense(q, k, **options):
    return oracle.attention(q, k, torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:3], -1), **options)[0]


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True) for shape in shapes]


def near(b, h, q_idx, kv_idx):
    return (kv_idx < q_idx - b) & (q_idx - kv_idx < 4 + h)


def variant(slopes, sinks):
    def score(score, b, h, q_idx, kv_idx):
        return score * slopes[h] + 0.1 * kv_idx

    return {"mask": near, "score": score, "sinks": sinks, "q_offset": -1}


@pytest.mark.parametrize("has_sinks", [False, True])
def test_values_and_gradients_in_parts(has_sinks, monkeypatch):
    monkeypatch.setattr(importlib.import_module("attnloom.inspection.weights"), "_PAIRS_AT_ONCE", 200)
    q, k, slopes, sinks, pull = draw((2, 4, 7, 8), (1, 2, 9, 8), (4,), (4,), (2, 4, 7, 9))
    options = variant(slopes, sinks if has_sinks else None)
    got, wanted = (
        attnloom.weights(q.transpose(1, 2), k.transpose(1, 2), layout="bshd", **options),
        dense(q, k, **options),
    )
    assert (got[:, :, 0] == 0).all()
    varied = (q, k, slopes, sinks)[: 3 + has_sinks]
    torch.testing.assert_close(*((x, torch.autograd.grad(x, varied, pull)) for x in (got, wanted)))


def test_a_hidden_nan_reaches_no_gradient():
    q, k, gains = draw((1, 2, 5, 4), (1, 2, 5, 4), (2,))

    def score(score, b, h, q_idx, kv_idx):
        return score * gains[h] * torch.sqrt(1.0 * (q_idx - kv_idx))

    assert torch.autograd.gradcheck(
        lambda *x: attnloom.weights(*x[:2], mask=masks.causal(), score=score), (q, k, gains), fast_mode=True
    )


def test_numpy_and_jax_agree_with_torch():
    q, k, slopes, sinks, pull = draw((2, 4, 7, 8), (2, 2, 9, 8), (4,), (4,), (2, 4, 7, 9))
    wanted = dense(q, k, **variant(slopes, sinks))
    arrays = [x.detach().float().numpy() for x in (q, k, slopes, sinks)]
    got = attnloom.weights(*arrays[:2], **variant(attnloom.table(arrays[2]), arrays[3]))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, wanted.detach(), atol=1e-6)

    def loss(q, k, slopes, sinks):
        return (attnloom.weights(q, k, layout="bhsd", **variant(slopes, sinks)) * pull.detach().numpy()).sum()

    gradients = jax.jit(jax.grad(loss, range(4)))(*arrays)
    for ours, theirs in zip(gradients, torch.autograd.grad(wanted, (q, k, slopes, sinks), pull), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_jax_has_64_bit_integers():
    codes = np.arange(6) * 2**33 + 2**40

    def hashed(b, h, q_idx, kv_idx):
        return (q_idx * 2**31 + attnloom.table(codes)[kv_idx]) % 7 < 4

    x = np.ones((1, 1, 6, 2), np.float32)
    got = jax.jit(jax.vmap(lambda x: attnloom.weights(x, x, mask=hashed, layout="bhsd")))(jnp.asarray(x)[None])
    np.testing.assert_array_equal(got[0, 0, 0] > 0, (np.arange(6)[:, None] * 2**31 + codes) % 7 < 4)
    assert got.dtype == jnp.float32


@pytest.mark.long
def test_torch_compile():
    q, k, slopes = (x.detach().float().requires_grad_() for x in draw((1, 2, 6, 4), (1, 2, 6, 4), (2,)))

    def maps(q, k):
        return attnloom.weights(
            q, k, mask=masks.causal(), score=[scores.softcap(2.0), lambda s, b, h, *_: s * slopes[h]]
        )

    results = maps(q, k), torch.compile(maps, fullgraph=True, backend="aot_eager", dynamic=True)(q, k)
    torch.testing.assert_close(*((x, torch.autograd.grad(x.square().sum(), (q, k, slopes))) for x in results))


@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 3), (3, 0)])
def test_no_pairs(q_len, kv_len):
    got = attnloom.weights(torch.ones(1, 4, q_len, 8).bfloat16(), torch.ones(1, 2, kv_len, 8).bfloat16())
    assert (got.shape, got.dtype) == ((1, 4, q_len, kv_len), torch.bfloat16)


def test_a_result_too_large_for_memory_is_refused():
    x = torch.ones(1, 1, 1, 8).expand(1, 64, 2**20, 8)
    with pytest.raises(ValueError, match=r"\(1, 64, 1048576, 1048576\).* 262,144.0 GiB.*statistics"):
        attnloom.weights(x, x)
