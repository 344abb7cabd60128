"""Kinds of fault that have been reported against other attention kernels, on every back end."""

import math

import pytest
import torch

import attnloom
from attnloom import masks
from tests import oracle
from tests.conformance.cases import causal
from tests.conformance.targets import differentiate

DTYPE = torch.bfloat16  # the one that every back end takes


def ramp(q_len, kv_len, dim=64, q=0.0, k=1.0):
    """With q = 0 the output is the mean of j + 1 over the visible keys."""
    values = torch.arange(1.0, kv_len + 1)[:, None].expand(1, 1, kv_len, dim)
    arrays = {"q": torch.full((1, 1, q_len, dim), q), "k": torch.full((1, 1, kv_len, dim), k), "v": values}
    return {name: x.to(DTYPE).contiguous() for name, x in arrays.items()}, {
        "out": torch.ones(1, 1, q_len, dim, dtype=DTYPE)
    }


def normal(length, heads=2, seed=0):
    generator = torch.Generator().manual_seed(seed)
    q, k, v, d_out = torch.randn(4, 1, heads, length, 64, generator=generator).to(DTYPE)
    return {"q": q, "k": k, "v": v}, {"out": d_out}


def corner(b, h, i, j):
    return (i < 4) & (j < 4)


def assert_gradients(got, arrays, cotangents, **options):
    """Against the oracle with these options."""

    def dense(dtype):
        qkv = {name: arrays[name].to(dtype) for name in "qkv"}
        return differentiate(lambda a: oracle.attention(a.q, a.k, a.v, **options), qkv, cotangents)

    truth, plain = dense(torch.float64), dense(DTYPE)
    for name in ("d_q", "d_k", "d_v"):
        oracle.assert_as_good_as_plain(name, got[name], truth[name], plain[name], DTYPE)


@pytest.mark.parametrize("by", ["mask", "score"])
def test_fully_masked_rows(target, by):
    def options(a, xp):
        return {"mask": corner} if by == "mask" else {"score": lambda s, *at: xp.where(corner(*at), s, -math.inf)}

    got = target.run(lambda a, xp: {**options(a, xp), "layout": "bhsd"}, *ramp(8, 8))
    assert got["out"][0, 0, :, 0].tolist() == [2.5] * 4 + [0.0] * 4
    assert got["lse"][0, 0, 4:].tolist() == [-math.inf] * 4
    assert_gradients(got, *ramp(8, 8), mask=corner)
    assert not any(got[name][0, 0, 4:].any() for name in ("d_q", "d_k", "d_v"))


@pytest.mark.parametrize("lowest", [torch.finfo(torch.float32).min, torch.finfo(DTYPE).min])
def test_a_finite_bias_hides_nothing(target, lowest):
    def options(a, xp):
        return {"score": lambda s, *at: s + xp.where(corner(*at), 0.0, lowest), "layout": "bhsd"}

    got = target.run(options, *ramp(8, 8))
    assert got["out"][0, 0, :, 0].tolist() == [2.5] * 4 + [4.5] * 4
    assert got["d_v"][0, 0, :, 0].tolist() == [1.5] * 4 + [0.5] * 4
    assert_gradients(got, *ramp(8, 8), mask=lambda b, h, i, j: (i >= 4) | (j < 4))


def test_very_negative_scores_are_not_mistaken_for_hidden(target):
    got = target.run(lambda a, xp: {"layout": "bhsd"}, *ramp(16, 16, dim=128, q=128.0, k=-128.0))
    assert got["out"].unique().tolist() == [8.5]


def test_merging_empty_results(torch_target):
    arrays, _ = normal(8)
    q, k, v = (x.to(torch_target.device).requires_grad_() for x in arrays.values())
    options = {"return_lse": True, "backend": torch_target.backend}
    empty = attnloom.attention(q, k, v, mask=lambda b, h, i, j: j > i + 8, **options)
    some = attnloom.attention(q, k, v, **options)
    out, lse = attnloom.merge([empty[0]] * 2, [empty[1]] * 2)
    assert not out.any()
    assert (lse == -math.inf).all()
    merged = attnloom.merge([out, some[0]], [lse, some[1]])
    assert all(torch.equal(x, y) for x, y in zip(merged, some, strict=True))
    found, alone = (torch.autograd.grad(x[0].sum() + x[1].sum(), q, retain_graph=True)[0] for x in (merged, some))
    torch.testing.assert_close(found, alone, atol=0.02, rtol=0.02)


def test_one_key_documents_and_padding(target):
    arrays, cotangents = normal(150)
    arrays["ids"] = torch.cat([torch.arange(20), torch.full((60,), 20), torch.full((70,), -1)])
    for size in (150 * 128, 150 * 256, 2**20):  # leave NaN in the memory that the call will be given
        [torch.full((size,), math.nan, device=target.device) for _ in range(8)]
    got = target.run(
        lambda a, xp: {"mask": masks.documents(a.ids) & masks.causal(), "layout": "bhsd"}, arrays, cotangents
    )
    ids = arrays["ids"]
    assert_gradients(got, arrays, cotangents, mask=lambda b, h, i, j: (ids[i] == ids[j]) & (ids[i] >= 0) & (j <= i))
    assert torch.equal(got["out"][:, :, :20], arrays["v"][:, :, :20])
    assert not any(got[name][:, :, 80:].any() for name in ("out", "d_q", "d_k", "d_v"))


def test_a_loss_of_lse_alone(target):
    got = target.run(lambda a, xp: {"layout": "bhsd"}, ramp(16, 16)[0], {"lse": torch.ones(1, 1, 16)})
    assert got["d_q"].unique().tolist() == [0.125]
    assert not got["d_v"].any()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_in_a_visible_input_shows(target, name):
    arrays, cotangents = normal(70)
    arrays[name][0, 1, 30, 5] = math.nan
    out = target.run(lambda a, xp: {"mask": causal, "layout": "bhsd"}, arrays, cotangents)["out"]
    assert out[0, 1, 30, 5].isnan()
    assert name == "q" or out[0, 1, 69, 5].isnan()
    truth, plain = (
        oracle.attention(*(x[:, :1].to(dtype) for x in arrays.values()), mask=causal)[0]
        for dtype in (torch.float64, DTYPE)
    )
    oracle.assert_as_good_as_plain("the other head", out[:, :1], truth, plain, DTYPE)


def test_strides_of_the_output_gradient(torch_target):
    arrays, cotangents = normal(70)
    leaves = [x.to(torch_target.device).requires_grad_() for x in arrays.values()]
    plain = cotangents["out"].to(torch_target.device)
    for d_out in (
        plain.mT.contiguous().mT,
        plain[:, :1, :1].expand_as(plain),
        plain[0, 0, 0, 0].expand_as(plain),
        plain,
    ):
        out = attnloom.attention(*leaves, mask=causal, deterministic=True, backend=torch_target.backend)
        found, wanted = (torch.autograd.grad(out, leaves, x, retain_graph=True) for x in (d_out, d_out.contiguous()))
        assert all(torch.equal(x, y) for x, y in zip(found, wanted, strict=True))


def test_strided_inputs(torch_target):
    arrays, _ = normal(70)
    fused = torch.stack(list(arrays.values()), 3).permute(0, 2, 3, 1, 4).contiguous().to(torch_target.device)
    q, k, v = fused.permute(2, 0, 3, 1, 4)  # as from one projection: [batch, token, 3, head, dim]
    options = {"mask": causal, "backend": torch_target.backend}
    wanted = attnloom.attention(q.contiguous(), k.contiguous(), v.contiguous(), **options)
    assert torch.equal(attnloom.attention(q, k, v.mT.contiguous().mT, **options), wanted)


def test_token_offsets_past_32_bits(torch_target):
    arrays, _ = normal(4, heads=1)
    storage = torch.empty(3 * 2**30 + 128, dtype=DTYPE, device=torch_target.device)  # mostly never touched
    k, v = (storage.as_strided((1, 1, 4, 64), (0, 0, 2**30, 1), first) for first in (0, 64))
    k.copy_(arrays["k"]), v.copy_(arrays["v"])
    q = arrays["q"].to(torch_target.device).requires_grad_()
    far, near = (attnloom.attention(q, *kv, backend=torch_target.backend) for kv in ((k, v), (k.clone(), v.clone())))
    assert torch.equal(far, near)
    assert torch.equal(*(torch.autograd.grad(x.sum(), q)[0] for x in (far, near)))


def test_a_table_past_32_bits(torch_target):
    arrays, _ = normal(20, heads=1)
    table = torch.empty(46_400, 46_400, dtype=DTYPE, device=torch_target.device)
    table[-20:, -20:] = bias = torch.randn(20, 20, generator=torch.Generator().manual_seed(1)).to(DTYPE)
    q, k, v = (x.to(torch_target.device) for x in arrays.values())
    options = {"q_offset": 46_380, "kv_offset": 46_380, "backend": torch_target.backend}
    got = attnloom.attention(q, k, v, score=lambda s, b, h, i, j: s + table[i, j], **options).cpu()
    truth, plain = (
        oracle.attention(*(x.to(dtype) for x in arrays.values()), score=lambda s, *_: s + bias)[0]
        for dtype in (torch.float64, DTYPE)
    )
    oracle.assert_as_good_as_plain("out", got, truth, plain, DTYPE)
