"""scaled_dot_product_attention against torch's own."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original
from torch.testing import assert_close

from attnloom import UnsupportedError, masks
from attnloom.compat import scaled_dot_product_attention as ours
from tests.torch_frontend.support import Compiled, assert_same, normal

PLAIN = (2, 4), (2, 4), (2, 4)


def visible(*shape):
    return torch.rand(shape) < 0.6


CASES = {
    "plain": (PLAIN, dict),
    "causal-from-the-top-left": (PLAIN, lambda: {"is_causal": True, "scale": 0.7}),
    "boolean-with-an-empty-row": (PLAIN, lambda: {"attn_mask": visible(2, 1, 9, 13) & (torch.arange(9) != 4)[:, None]}),
    "padding": (PLAIN, lambda: {"attn_mask": visible(2, 1, 1, 13)}),
    "learned-bias": (PLAIN, lambda: {"attn_mask": normal(4, 9, 13)}),
    "minus-infinity": (PLAIN, lambda: {"attn_mask": visible(9, 13).float().log()}),
    "lower-right": (PLAIN, lambda: {"attn_mask": causal_lower_right(9, 13)}),
    "upper-left": (PLAIN, lambda: {"attn_mask": causal_upper_left(9, 13)}),
    "all-dropped": (PLAIN, lambda: {"dropout_p": 1.0}),
    "grouped": (((2, 6), (2, 2), (2, 3)), lambda: {"enable_gqa": True}),
    "one-shared-head": (((2, 4), (1, 1), (2, 1)), dict),
    "shared-queries": (((1, 1), (2, 4), (2, 4)), dict),
    "two-axes": (((), (), ()), lambda: {"attn_mask": visible(9, 13)}),
    "three-axes": (((3,), (3,), ()), lambda: {"attn_mask": visible(3, 9, 13)}),
    "five-axes": (((2, 3, 4), (1, 3, 4), (4,)), lambda: {"attn_mask": visible(2, 1, 1, 9, 13)}),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(0.5)
def test_matches_the_original(name):
    (of_q, of_k, of_v), make_options = CASES[name]
    arrays, options = (normal(*of_q, 9, 8), normal(*of_k, 13, 8), normal(*of_v, 13, 5)), make_options()
    bias = [options["attn_mask"]] if name == "learned-bias" else []
    assert_same(ours(*arrays, **options), original(*arrays, **options), [*arrays, *bias])


def test_the_output_lies_in_memory_as_the_originals_does():
    for x in normal(2, 4, 9, 8), normal(2, 9, 4, 8).transpose(1, 2), normal(2, 9, 3, 4, 8)[:, :, 0].transpose(1, 2):
        got, expected = ours(x, x, x, is_causal=True), original(x, x, x, is_causal=True)
        assert got.stride() == expected.stride()
        assert_same(got, expected, [x])


def test_a_dense_mask_skips_its_empty_tiles():
    q, k, v = (torch.randn(1, 1, 2048, 8) for _ in range(3))
    mask = (torch.arange(2048) < 100).expand(2048, -1).clone()
    expected = original(q, k[:, :, :100], v[:, :, :100])
    v[:, :, 1024:] = torch.nan  # a tile that was visited would multiply these by 0
    assert_close(ours(q, k, v, mask), expected)


def test_dropout_follows_torchs_generator():
    q, ones = torch.zeros(1, 1, 300, 8), torch.ones(1, 1, 300, 8)
    runs = [(torch.manual_seed(seed), ours(q, q, ones, dropout_p=0.5))[1] for seed in (1, 1, 2)]
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    assert abs(runs[0].mean() - 1) < 0.02 < runs[0].std()


def jagged(values, offsets, lengths=None):
    nested = torch.nested.nested_tensor_from_jagged(values, offsets, lengths)
    return nested.transpose(1, 2) if values.ndim == 3 else nested


@pytest.mark.parametrize(
    ("heads", "is_causal", "has_holes"), [((4,), False, False), ((4,), True, True), ((), True, False)]
)
@pytest.mark.sampled(0.5)
def test_jagged(heads, is_causal, has_holes):
    q, k, v = normal(20, *heads, 8), normal(30, *heads, 8), normal(30, *heads, 8)
    q_edges, kv_edges = torch.tensor([0, 5, 7, 20]), torch.tensor([0, 9, 26, 30])
    q_lengths, kv_lengths = q_edges.diff() - 1 * has_holes, kv_edges.diff() - 2 * has_holes
    query = jagged(q, q_edges, q_lengths if has_holes else None)
    out = ours(query, *(jagged(x, kv_edges, kv_lengths if has_holes else None) for x in (k, v)), is_causal=is_causal)
    assert out.shape == query.shape

    def parts(x, edges, lengths):
        return [x[start : start + length].transpose(0, -2) for start, length in zip(edges, lengths, strict=False)]

    sequences = zip(parts(q, q_edges, q_lengths), *(parts(x, kv_edges, kv_lengths) for x in (k, v)), strict=True)
    expected = torch.cat([original(*arrays, is_causal=is_causal) for arrays in sequences], -2)
    assert_same(torch.cat(parts(out.values().transpose(0, -2), q_edges, q_lengths), -2), expected, (q, k, v))


@pytest.mark.long
def test_jagged_matches_the_original_and_compiles():
    x = jagged(torch.randn(20, 4, 8), torch.tensor([0, 5, 7, 20]))
    expected = original(x, x, x).values()
    assert_close(ours(x, x, x).values(), expected)
    assert_close(Compiled(lambda x: ours(x, x, x))(x).values(), expected)


def test_compiles_to_one_graph():
    compiled = Compiled(lambda *arrays: ours(*arrays, is_causal=True, enable_gqa=True))
    for length in 9, 21:
        arrays = normal(2, 6, length, 8), normal(2, 3, length, 8), normal(2, 3, length, 8)
        mask = visible(length, length)
        assert_same(compiled(*arrays, mask), original(*arrays, mask.tril(), enable_gqa=True), arrays)
    assert len(compiled.graphs) == 1


def test_a_mask_as_attn_mask_lines_up_the_starts():
    q, k = normal(2, 4, 9, 8), normal(2, 4, 13, 8)
    expected = original(q, k, k, torch.ones(9, 13).tril().triu(-2).bool())
    assert_same(ours(q, k, k, masks.sliding_window(3)), expected, (q, k))
    assert_close(Compiled(lambda q, k: ours(q, k, k, masks.band(2, 5), is_causal=True))(q, k), expected)


def test_a_head_dim_of_zero():
    q, v = normal(2, 4, 9, 0), normal(2, 4, 9, 8)
    assert ours(q, q, q).shape == q.shape and ours(v, v, q).shape == q.shape
    assert_same(ours(q, q, v, is_causal=True), original(q, q, v, is_causal=True, scale=1.0), [v])


def test_errors_are_also_runtime_errors():
    q, short = normal(2, 4, 9, 8), torch.ones(3, dtype=torch.bool)
    for kind, given in [
        (ValueError, (q, q[..., :4], q)),
        (TypeError, (q, q.double(), q)),
        (TypeError, (q, q, q, lambda b, h, i, j: i > j)),
        (IndexError, (q, q, q, masks.Mask(lambda b, h, i, j: short[j]))),
    ]:
        with pytest.raises(RuntimeError) as caught:
            ours(*given)
        assert isinstance(caught.value, kind)


def test_refusals():
    q, k = normal(2, 4, 9, 8), normal(2, 2, 9, 8)
    nested = jagged(torch.randn(20, 4, 8), torch.tensor([0, 5, 20]))
    with pytest.raises(ValueError, match="enable_gqa=True"):
        ours(q, k, k)
    with pytest.raises(ValueError, match="axis 3 must have size 9"):
        ours(q, q, q, visible(9, 10))
    with pytest.raises(TypeError, match="array of bools"):
        ours(q, q, q, visible(9, 9).int())
    with pytest.raises(UnsupportedError, match="no attn_mask"):
        ours(nested, nested, nested, visible(9, 9))
    with pytest.raises(ValueError, match="key is not"):
        ours(nested, q, q)
    with pytest.raises(ValueError, match="same offsets"):
        ours(nested, nested, jagged(torch.randn(20, 4, 8), torch.tensor([0, 6, 20])))
