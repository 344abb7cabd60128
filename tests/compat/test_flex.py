"""flex_attention and create_block_mask against torch's own, and their gradients against the oracle."""

import functools
import inspect
import itertools

import pytest
import torch
from torch.nn.attention import flex_attention as original
from torch.nn.attention.flex_attention import AuxRequest, BlockMask
from torch.testing import assert_close

from attnloom.compat import create_block_mask, flex_attention
from tests.torch_frontend.support import Compiled, assert_same, dense, normal, operands

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def functions(slopes, ids):
    rows = torch.stack([ids, ids // 2])
    mask_mod = original.and_masks(causal, lambda b, h, i, j: rows[b][i] == rows[b][j])
    return mask_mod, lambda s, b, h, i, j: 9 * torch.tanh(s / 9) + slopes[h] * (j - i) / 9


@pytest.mark.parametrize("function", [flex_attention, create_block_mask])
def test_signature(function):
    ours, theirs = (inspect.signature(x).parameters.values() for x in (function, getattr(original, function.__name__)))
    assert [(x.name, x.default, x.kind) for x in ours][: len(theirs)] == [(x.name, x.default, x.kind) for x in theirs]


def test_matches_the_original_with_either_block_mask():
    q, k, v, slopes, ids = (x.detach() for x in operands(45))
    mask_mod, score_mod = functions(slopes, ids)
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    options = {"scale": 0.4, "enable_gqa": True}
    theirs, ours = (x(mask_mod, 2, None, 45, 45, "cpu", 4) for x in (original.create_block_mask, create_block_mask))
    request = AuxRequest(lse=True)
    expected = original.flex_attention(q, k, v, score_mod, theirs, **options, return_aux=request)
    for block_mask in theirs, ours:
        got = flex_attention(q, k, v, score_mod, block_mask, **options, return_aux=request)
        assert_close(got, expected, check_stride=True)
    assert_close(flex_attention(q, k, v, score_mod, ours, **options, return_lse=True), (expected[0], expected[1].lse))
    assert flex_attention(q, k, v, **options, return_aux=AuxRequest())[1] == (None, None)


def test_max_scores():
    q, k, v = (normal(2, 3, 45, 8) for _ in range(3))
    block_mask = create_block_mask(causal, None, None, 45, 45)
    request = AuxRequest(max_scores=True)
    _, aux = flex_attention(q, k, v, lambda s, *_: 3 * s.tanh(), block_mask, 0.1, return_aux=request)
    assert_close(aux.max_scores, (3 * torch.tanh(q @ k.mT / 10) + torch.ones(45, 45).tril().log()).amax(-1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_max_scores_of_tied_and_empty_rows(dtype):
    q = torch.zeros(1, 1, 300, 8, dtype=dtype)
    block_mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 300, 300)
    aux = flex_attention(q, q, q, lambda s, b, h, i, j: s - i, block_mask, return_aux=AuxRequest(max_scores=True))[1]
    assert_close(aux.max_scores[0, 0], torch.tensor([-torch.inf, *range(-1, -300, -1)]).to(aux.max_scores))


def test_has_a_backward_pass_on_the_cpu():
    q, k, v, slopes, ids = arrays = operands(45)
    mask_mod, score_mod = functions(slopes, ids)
    got = flex_attention(q, k, v, score_mod, original.create_block_mask(mask_mod, 2, 6, 45, 45, "cpu"), enable_gqa=True)
    mask = original.create_mask(mask_mod, 2, 6, 45, 45, "cpu")
    assert_same(got, dense(q, k, v, mask=lambda *_: mask, score=score_mod), arrays)


def test_from_kv_blocks_obeys_the_tables():
    """Only listed blocks are seen, and `mask_mod` is not asked about full ones."""
    q, k, v = normal(2, 2, 22, 8), normal(1, 2, 30, 8), normal(1, 2, 30, 8)
    partial = torch.tensor([[[1, 0, 2]]]).int(), torch.tensor([[[[0, 3], [1, 2], [2, 1]]]]).int()
    full = torch.tensor([[[1, 1, 0]]]).int(), torch.tensor([[[[3, 2], [0, 1], [0, 3]]]]).int()
    block_mask = BlockMask.from_kv_blocks(*partial, *full, 8, causal, seq_lengths=(22, 30), compute_q_blocks=False)
    kinds = torch.tensor([[1, 0, 0, 2], [2, 0, 0, 0], [0, 1, 1, 0]])
    expected = dense(q, k, v, mask=lambda b, h, i, j: kinds[i // 8, j // 8] + (i >= j) >= 2)
    assert_same(flex_attention(q, k, v, block_mask=block_mask), expected, (q, k, v))


@pytest.mark.parametrize("create", [original.create_block_mask, create_block_mask])
def test_sliced_for_decoding(create):
    q, k, v = (normal(1, 2, 32, 8) for _ in range(3))
    position = torch.tensor(19)
    row = create(causal, None, None, 32, 32, "cpu", 8)[:, :, position[None] // 8]
    row.seq_lengths = (1, 32)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex_attention(q[:, :, 19:20], k, v, block_mask=row)
    row.mask_mod = lambda b, h, i, j: causal(b, h, i + position, j)
    assert_close(flex_attention(q[:, :, 19:20], k, v, block_mask=row), dense(q, k, v, mask=causal)[:, :, 19:20])


def test_create_block_mask_builds_tables_only_on_demand():
    calls = []
    huge = create_block_mask(lambda *indices: calls.append(indices), 4, None, 2**24, 2**24).to("cpu")
    assert huge.shape == (4, 1, 2**24, 2**24) and isinstance(huge, BlockMask) and not calls
    ours, theirs = (x(causal, 1, 2, 40, 40, "cpu", 8) for x in (create_block_mask, original.create_block_mask))
    assert str(ours) == str(theirs)
    assert torch.equal(ours._adjust(16, 16).to_dense(), theirs._adjust(16, 16).to_dense())


@pytest.mark.long
def test_compiles_with_either_block_mask():
    def model(q, k, v, slopes, ids, block_mask=None):
        mask_mod, score_mod = functions(slopes, ids)
        if block_mask is None:
            block_mask = create_block_mask(mask_mod, 2, None, q.shape[2], k.shape[2])
        return flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True)

    compiled = Compiled(model)
    for length in 19, 45:
        arrays = operands(length)
        assert_same(compiled(*arrays), model(*arrays), arrays)
    assert len(compiled.graphs) == 1
    for create in torch.compile(create_block_mask, backend="eager"), original.create_block_mask:
        block_mask = create(causal, None, None, 45, 45, "cpu", 16)
        assert_close(compiled(*arrays, block_mask), model(*arrays, block_mask))


def window(b, h, q_idx, kv_idx, size):
    return abs(q_idx - kv_idx) < size


class Window(torch.nn.Module):
    def forward(self, *indices):
        return window(*indices, size=5)


@pytest.mark.parametrize("mask_mod", [functools.partial(window, size=5), Window(), Window().forward])
def test_no_callable_has_its_tables_built_under_compile(mask_mod, monkeypatch):
    def model(q):
        return flex_attention(q, q, q, block_mask=create_block_mask(mask_mod, 2, 3, q.shape[2], q.shape[2]))

    monkeypatch.setattr(original, "create_block_mask", None)
    q = normal(2, 3, 45, 8)
    assert_close(Compiled(model)(q), dense(q, q, q, mask=mask_mod))


def test_kernel_options_and_the_empty_block_mask_change_nothing():
    q, k = normal(2, 3, 45, 8), normal(2, 3, 19, 8)
    empty = original._create_empty_block_mask(q, k)
    assert_close(flex_attention(q, k, k, block_mask=empty, kernel_options={"BLOCK_M": 64}), dense(q, k, k))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_keys_and_values_of_another_dtype(dtype):
    q, k, v = torch.randn(3, 2, 3, 45, 8)
    assert_close(flex_attention(q, k.to(dtype), v.to(dtype)), original.flex_attention(q, k.to(dtype), v.to(dtype)))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_output_has_the_stride_order_of_q(order):
    q = torch.randn(2, 3, 45, 8).permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
    out = flex_attention(q, q, q)
    assert out.stride() == q.stride()
    assert_close(out, dense(q, q, q))


def test_a_capture_that_no_gradient_reaches_gets_none():
    q, used, unused, compared = normal(2, 3, 45, 8), normal(3), normal(3), normal(3)

    def score_mod(s, b, h, i, j):
        return (unused[h], torch.where(compared[h] > 0, s * used[h], s))[1]

    flex_attention(q, q, q, score_mod).sum().backward()
    assert used.grad is not None and unused.grad is None and compared.grad is None


def test_refusals():
    q, k, v, *_ = operands(19)
    with pytest.raises(ValueError, match="enable_gqa=True"):
        flex_attention(q, k, v)
    with pytest.raises(ValueError, match="not both"):
        flex_attention(q, q, q, return_lse=True, return_aux=AuxRequest(lse=True))
    with pytest.raises(ValueError, match=r"created for shape \(1, 1, 20, 20\)"):
        flex_attention(q, q, q, block_mask=create_block_mask(causal, None, None, 20, 20))
    with pytest.raises(TypeError, match="create_block_mask"):
        flex_attention(q, q, q, block_mask=causal)
