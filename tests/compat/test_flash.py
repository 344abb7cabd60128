"""The flash_attn functions against the formulas in the documentation of the original, which needs a GPU."""

import itertools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from attnloom import UnsupportedError, compat
from attnloom.compat import flash_attn_func, flash_attn_varlen_func
from tests import oracle
from tests.torch_frontend.support import Compiled, assert_same, normal

SLOPES = torch.rand(4, 6, generator=torch.Generator().manual_seed(0))
OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.6},
    "window": {"window_size": (3, 1)},
    "open-on-the-left": {"window_size": (-1, 2), "alibi_slopes": SLOPES[0]},
    "everything": {"causal": True, "window_size": (4, 7), "softcap": 1.5, "alibi_slopes": SLOPES},
}
Q_EDGES, KV_EDGES = torch.tensor([0, 5, 5, 14, 17]).int(), torch.tensor([0, 11, 13, 17, 20]).int()


def documented(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, softmax_scale=None):
    shift, (left, right) = k.shape[1] - q.shape[1], (x if x >= 0 else 99 for x in window_size)

    def mask(b, h, i, j):
        return (i + shift - left <= j) & (j <= i + shift + (0 if causal else right))

    def score(s, b, h, i, j):
        s = softcap * torch.tanh(s / softcap) if softcap else s
        return s if alibi_slopes is None else s - alibi_slopes.expand(len(q), -1)[b, h] * abs(i + shift - j)

    out, lse = oracle.attention(q, k, v, mask=mask, score=score, scale=softmax_scale, layout="bshd")
    return out, lse.transpose(1, 2)


def one_by_one(q, k, v, options):
    results = []
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (Q_EDGES, KV_EDGES))
    for sequence, (rows, columns) in enumerate(zip(*spans, strict=True)):
        own = {"alibi_slopes": SLOPES[sequence]} if options.get("alibi_slopes") is SLOPES else {}
        results.append(documented(q[None, rows], k[None, columns], v[None, columns], **options | own))
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)


@pytest.mark.parametrize("lengths", [(9, 14), (14, 9)])
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(0.5)
def test_batched(name, lengths):
    arrays = normal(4, lengths[0], 6, 8), normal(4, lengths[1], 2, 8), normal(4, lengths[1], 2, 8)
    out, lse, probabilities = flash_attn_func(*arrays, **OPTIONS[name], return_attn_probs=True)
    expected = documented(*arrays, **OPTIONS[name])
    assert_close(lse, expected[1])
    assert_same(out, expected[0], arrays)
    assert probabilities.numel() == 0


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(0.5)
def test_varlen(name):
    arrays = normal(19, 6, 8), normal(23, 2, 8), normal(23, 2, 8)
    out, lse, _ = flash_attn_varlen_func(*arrays, Q_EDGES, KV_EDGES, 9, 11, **OPTIONS[name], return_attn_probs=True)
    expected = one_by_one(*arrays, OPTIONS[name])
    assert_close(lse[:, :17], expected[1])
    assert not out[17:].any()
    assert_same(out[:17], expected[0], arrays)


def test_varlen_over_pages():
    q, pages = torch.randn(17, 6, 8), torch.randn(2, 12, 4, 2, 8)
    table, options = torch.randperm(12).int().view(4, 3), OPTIONS["everything"]
    gathered = [pages[:, row].flatten(1, 2)[:, :length] for row, length in zip(table, KV_EDGES.diff(), strict=True)]
    got = flash_attn_varlen_func(q, *pages, Q_EDGES, KV_EDGES, 9, 11, **options, block_table=table)
    assert_close(got, one_by_one(q, *torch.cat(gathered, 1), options)[0])


@pytest.mark.long
def test_both_compile():
    def both(q, k, v):
        ragged = flash_attn_varlen_func(q, k, v, Q_EDGES, KV_EDGES, 9, 11, **OPTIONS["everything"])
        return ragged + flash_attn_func(q[None], k[None], v[None], causal=True, window_size=(4, 0))[0]

    compiled = Compiled(both)
    for q_len, kv_len in (19, 23), (31, 25):
        arrays = normal(q_len, 6, 8), normal(kv_len, 2, 8), normal(kv_len, 2, 8)
        assert_same(compiled(*arrays), both(*arrays), arrays)
    assert len(compiled.graphs) == 1


def test_refusals():
    q, k = normal(19, 6, 8), normal(23, 2, 8)
    with pytest.raises(UnsupportedError, match="return_attn_probs with dropout"):
        flash_attn_func(q[None], k[None], k[None], 0.1, return_attn_probs=True)
    with pytest.raises(TypeError, match="must be a pair"):
        flash_attn_func(q[None], k[None], k[None], window_size=4)
    with pytest.raises(ValueError, match="max_seqlen_k is 10"):
        flash_attn_varlen_func(q, k, k, Q_EDGES, KV_EDGES, 9, 10)
    with pytest.raises(ValueError, match="running totals"):
        flash_attn_varlen_func(q, k, k, Q_EDGES.diff(), KV_EDGES, 9, 11)
    with pytest.raises(ValueError, match="one more than there are sequences"):
        flash_attn_varlen_func(q, k, k, Q_EDGES[:-1], KV_EDGES, 9, 11)
    with pytest.raises(ValueError, match="alibi_slopes must have shape"):
        flash_attn_varlen_func(q, k, k, Q_EDGES, KV_EDGES, 9, 11, alibi_slopes=SLOPES[:2])


def test_the_packed_functions():
    qkv, options = normal(4, 17, 3, 6, 8), OPTIONS["everything"]
    q, kv, edges = qkv[:, :, 0], qkv[:, :, 1:], (Q_EDGES, Q_EDGES, 9, 9)
    for got in compat.flash_attn_qkvpacked_func(qkv, **options), compat.flash_attn_kvpacked_func(q, kv, **options):
        assert_same(got, flash_attn_func(*qkv.unbind(2), **options), [qkv])
    expected = flash_attn_varlen_func(*qkv[0].unbind(1), *edges, **options)
    assert_close(compat.flash_attn_varlen_qkvpacked_func(qkv[0], Q_EDGES, 9, **options), expected)
    assert_close(compat.flash_attn_varlen_kvpacked_func(q[0], kv[0], *edges, **options), expected)
    with pytest.raises(ValueError, match=r"\[batch, token, 3, head, dim\]"):
        compat.flash_attn_qkvpacked_func(kv)


@pytest.mark.parametrize("window", [(3, 1), (-1, 2)])
def test_a_tensor_as_window_size(window):
    q = torch.randn(4, 14, 6, 8)
    expected = flash_attn_func(q, q, q, window_size=window)
    assert_close(flash_attn_func(q, q, q, window_size=torch.tensor(window)), expected)
    with FlopCounterMode(display=False):  # under a mode, as on a GPU, its values are left to the kernel
        assert_close(flash_attn_func(q, q, q, window_size=torch.tensor(window)), expected)
