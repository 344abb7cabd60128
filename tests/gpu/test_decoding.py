"""How decoding divides its work: splits and their merge, pages that a mask spares, and untrusted lengths."""

from unittest import mock

import pytest
import torch

import attnloom
from attnloom import masks
from attnloom.backends.gpu.triton import attention
from tests import oracle
from tests.gpu.support import DEVICE, normal

pytestmark = pytest.mark.usefixtures("triton_runs")
PAGE, DIM = 16, 32


def decode(q, k, v, lengths, **options):
    """Each request has the same keys, as far as its length."""
    table = torch.arange(len(k), device=DEVICE).expand(len(lengths), -1)
    lengths = torch.tensor(lengths, device=DEVICE)
    return attnloom.paged_attention(q, k, v, table, lengths, return_lse=True, backend="triton", **options)


def truth(q, k, v, length, mask):
    q, k, v = (x.cpu().double() for x in (q[None], k.flatten(0, 1)[:length], v.flatten(0, 1)[:length]))
    out, lse = oracle.attention(q[None], k[None], v[None], mask=mask, q_offset=length - 1, layout="bshd")
    return out[0, 0].float(), lse[0, 0].float()


def sinks_and_window(b, h, i, j):
    return (j < 4) | (i - j < 300)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_skewed_batch_is_split_and_merged(deterministic):
    lengths, (k, v) = [40, 4500, 0, 700], normal(2, 282, PAGE, 1, DIM, dtype=torch.float32)
    q = normal(4, 3, DIM, seed=1, dtype=torch.float32)
    out, lse = decode(q, k, v, lengths, mask=None, deterministic=deterministic)
    for request, length in enumerate(lengths):
        torch.testing.assert_close((out[request].cpu(), lse[request].cpu()), truth(q[request], k, v, length, None))


@pytest.mark.parametrize(
    ("mask", "spared"), [(lambda b, h, i, j: i - j < 300, slice(0, 2700)), (sinks_and_window, slice(128, 2500))]
)
def test_keys_that_the_mask_hides_are_not_read(mask, spared):
    (k, v), q = normal(2, 188, PAGE, 1, DIM, dtype=torch.float32), normal(1, 2, DIM, seed=1, dtype=torch.float32)
    wanted = truth(q[0], k, v, 3000, mask)
    v.flatten(0, 1)[spared] = torch.nan
    torch.testing.assert_close([x[0].cpu() for x in decode(q, k, v, [3000], mask=mask)], wanted)


def test_more_requests_than_the_planner_takes_at_once():
    lengths = [1 + 7 * request % 32 for request in range(140)]
    (k, v), q = normal(2, 2, PAGE, 1, DIM, dtype=torch.float32), normal(140, 1, DIM, seed=1, dtype=torch.float32)
    out = decode(q, k, v, lengths, mask=None)[0].cpu()
    for request in (0, 127, 128, 139):
        torch.testing.assert_close(out[request], truth(q[request], k, v, lengths[request], None)[0])


def test_queries_beyond_the_range_of_float16_meet_float8_keys():
    k, v = normal(2, 4, PAGE, 1, DIM).to(torch.float8_e4m3fn)
    q = normal(1, 2, DIM, seed=1)
    plain = decode(q, k, v, [60], mask=None)
    for power in (-60, 60):
        scaled = decode(q * 2.0**power, k, v, [60], mask=None, k_scale=2.0**-power)
        assert all(torch.equal(x, y) for x, y in zip(scaled, plain, strict=True))


def test_bad_lengths_and_entries_stay_inside_the_pool():
    """The host cannot check a GPU's values, so the kernel clamps them. NaN surrounds the pool."""
    padded = torch.full((6, PAGE, 1, DIM), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    pool = padded[1:5].copy_(normal(4, PAGE, 1, DIM))
    table = torch.tensor([[4, -1], [2**31 - 1, -(2**31)], [0, 1]], device=DEVICE)
    kv_lengths, q_lengths = torch.tensor([[32, 2**40, -5], [2, -1, 2**33]], device=DEVICE)
    with mock.patch.object(attention, "check_values"):
        out = attnloom.paged_attention(
            normal(5, 2, DIM), pool, pool, table, kv_lengths, q_lengths=q_lengths, mask=masks.causal(), backend="triton"
        )
    assert out.isfinite().all()
    assert out[:2].any()
