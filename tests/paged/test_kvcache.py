"""flash_attn_with_kvcache, against what its original documents."""

import pytest
import torch
from torch.testing import assert_close

from attnloom.compat import flash_attn_with_kvcache
from tests import oracle
from tests.paged.batches import noise
from tests.torch_frontend.support import Compiled

LENGTHS, SLOPES = torch.tensor([21, 0, 37], dtype=torch.int32), torch.tensor([0.5, 0.1, 0.0, 0.02])
ANGLES = torch.arange(48.0)[:, None] * 0.7 ** torch.arange(8)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def arrays(q_len=3):
    random = torch.Generator().manual_seed(0)
    shapes = {"q": (3, q_len, 4), "k_cache": (3, 48, 2), "v_cache": (3, 48, 2), "k": (3, q_len, 2), "v": (3, q_len, 2)}
    return {name: torch.randn(*shape, 32, generator=random) for name, shape in shapes.items()}


def turned(x, positions, is_interleaved):
    """Each pair of features as a complex number."""
    real, imaginary = (slice(0, 16, 2), slice(1, 16, 2)) if is_interleaved else (slice(8), slice(8, 16))
    product = torch.complex(x[..., real], x[..., imaginary]) * torch.exp(1j * ANGLES[positions, None])
    x = x.clone()
    x[..., real], x[..., imaginary] = product.real, product.imag
    return x


def reference(q, k_cache, v_cache, k, v, cache_seqlens, **options):
    """A batch entry at a time. Changes the caches."""
    left, right = options.get("window_size", (-1, -1))
    right, results = 0 if options.get("causal") else right, []
    for entry, old in enumerate(torch.as_tensor(cache_seqlens).expand(3).tolist()):
        row, first = options.get("cache_batch_idx", range(3))[entry], options.get("cache_leftpad", [0] * 3)[entry]
        query, key, new = q[entry], k[entry], torch.arange(old, old + k.shape[1])
        if "rotary_cos" in options:
            is_interleaved = options.get("rotary_interleaved", True)
            query = turned(query, new[:1] if left == right == -1 else new, is_interleaved)
            key = turned(key, new, is_interleaved)
        k_cache[row, new], v_cache[row, new] = key, v[entry]
        keys, values = (x[row][None, first : old + len(new)] for x in (k_cache, v_cache))
        cap, slopes = options.get("softcap"), options.get("alibi_slopes", torch.zeros(4))
        results.append(
            oracle.attention(
                query[None],
                keys,
                values,
                mask=lambda b, h, i, j: ((i - j <= left) | (left < 0)) & ((j - i <= right) | (right < 0)),
                score=lambda s, b, h, i, j, cap=cap, slopes=slopes: (
                    (cap * torch.tanh(s / cap) if cap else s) - slopes[h] * abs(i - j)
                ),
                scale=options.get("softmax_scale"),
                q_offset=keys.shape[1] - len(query),
                layout="bshd",
            )
        )
    out, lse = map(torch.cat, zip(*results, strict=True))
    return out, lse.transpose(1, 2)


OPTIONS = {
    "plain": {},
    "one length, fixed splits": {"cache_seqlens": 9, "num_splits": 1, "softmax_scale": 0.3},
    "causal rotary": {"causal": True, **ROTARY},
    "unordered rotary in halves": {"rotary_interleaved": False, **ROTARY},
    "window, softcap, alibi": {"window_size": (6, 1), "softcap": 2.0, "alibi_slopes": SLOPES, **ROTARY},
    "rows and left padding": {
        "causal": True,
        "cache_batch_idx": torch.tensor([2, 0, 1], dtype=torch.int32),
        "cache_leftpad": torch.tensor([5, 0, 37], dtype=torch.int32),
    },
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_appends_and_attends(options):
    ours, theirs, options = arrays(), arrays(), {"cache_seqlens": LENGTHS} | options
    assert_close(flash_attn_with_kvcache(**ours, **options, return_softmax_lse=True), reference(**theirs, **options))
    assert_close(ours, theirs)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_one_token_into_pages(is_compiled):
    ours, theirs = arrays(1), arrays(1)
    table = noise(18).argsort().view(3, 6)
    for name in ("k_cache", "v_cache"):
        ours[name] = ours[name].view(18, 8, 2, 32)[table.flatten().argsort()]
    function = Compiled(flash_attn_with_kvcache) if is_compiled else flash_attn_with_kvcache
    options = {"cache_seqlens": LENGTHS, "causal": True, **ROTARY}
    assert_close(function(**ours, block_table=table.int(), **options), reference(**theirs, **options)[0])
    assert_close(ours["k_cache"][table].flatten(1, 2), theirs["k_cache"])


def test_without_lengths_it_reads_the_whole_cache():
    q, k_cache, v_cache, _, _ = arrays().values()
    assert_close(flash_attn_with_kvcache(q, k_cache, v_cache), oracle.attention(q, k_cache, v_cache, layout="bshd")[0])


MISTAKES = {
    "no room": ({"cache_seqlens": 46}, IndexError, "no slot for position 48"),
    "negative page": ({"block_table": torch.tensor([[0], [1], [-1]])}, IndexError, "batch entry 2"),
    "short table": ({"block_table": torch.tensor([[0]])}, ValueError, "block_table must"),
    "k alone": ({"v": None}, ValueError, "Pass both"),
    "nowhere to write": ({"cache_seqlens": None}, ValueError, "cache_seqlens, which is None"),
    "lengths": ({"cache_seqlens": LENGTHS[:2]}, ValueError, "one per batch entry"),
    "cos alone": ({"rotary_cos": ANGLES}, ValueError, "need each other"),
    "two tables": ({"cache_batch_idx": LENGTHS, "block_table": LENGTHS[:, None]}, ValueError, "cannot be used with"),
    "dtype": ({"k": noise(3, 3, 2, 32).half()}, TypeError, "k is of torch.float16"),
}


@pytest.mark.parametrize(("change", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_raise_before_the_cache_changes(change, error, message):
    ours = arrays()
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(**ours | {"cache_seqlens": LENGTHS} | change)
    assert_close(ours, arrays(), rtol=0, atol=0)
