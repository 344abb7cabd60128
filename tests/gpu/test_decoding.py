"""How decoding divides its work: splits and their merge, pages that a mask spares, and untrusted lengths."""

import random
from unittest import mock

import pytest
import torch

import attnloom
from attnloom import masks
from attnloom.backends.gpu.compiler import compilations
from attnloom.frontends import base
from tests import oracle
from tests.conformance.targets import HAS_GPU
from tests.gpu.support import DEVICE, needs_gpu, normal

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


def test_a_deterministic_request_takes_the_same_kernels_in_any_company():
    """Another kernel may add the parts in another order, which only a GPU would show in the bits."""
    (k, v), q = normal(2, 282, PAGE, 1, DIM), normal(16, 3, DIM, seed=1)
    few = decode(q[:2], k, v, [4500, 1], mask=None, deterministic=True)
    before = compilations()
    many = decode(q, k, v, [4500] + [1] * 15, mask=None, deterministic=True)
    assert compilations() == before
    assert all(torch.equal(x[0], y[0]) for x, y in zip(few, many, strict=True))


def test_long_requests_are_merged_among_more_requests_than_programs():
    requests = 600 if HAS_GPU else 12
    lengths, (k, v) = [30] * requests, normal(2, 282, PAGE, 1, DIM, dtype=torch.float32)
    lengths[3], lengths[4], lengths[-1] = 2500, 900, 1100
    q = normal(requests, 3, DIM, seed=1, dtype=torch.float32)
    out, lse = decode(q, k, v, lengths, mask=None)
    for request, length in enumerate(lengths):
        torch.testing.assert_close((out[request].cpu(), lse[request].cpu()), truth(q[request], k, v, length, None))


@pytest.mark.parametrize(
    ("mask", "spared"), [(lambda b, h, i, j: i - j < 300, slice(0, 2688)), (sinks_and_window, slice(128, 2500))]
)
def test_keys_that_the_mask_hides_are_not_read(mask, spared):
    (k, v), q = normal(2, 188, PAGE, 1, DIM, dtype=torch.float32), normal(1, 2, DIM, seed=1, dtype=torch.float32)
    wanted = truth(q[0], k, v, 3000, mask)
    v.flatten(0, 1)[spared] = torch.nan
    torch.testing.assert_close([x[0].cpu() for x in decode(q, k, v, [3000], mask=mask)], wanted)


@pytest.mark.long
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

    def attend(table, kv_lengths, q_lengths):
        options = {"q_lengths": q_lengths, "mask": None, "backend": "triton"}
        return attnloom.paged_attention(normal(5, 2, DIM), pool, pool, table, kv_lengths, **options)

    with mock.patch.object(base, "check_values"):
        out = attend(table, kv_lengths, q_lengths)
    clamped = table.clamp(0, 3), kv_lengths.clamp(0, 32), torch.tensor([2, 0, 3], device=DEVICE)
    assert torch.equal(out, attend(*clamped))
    assert out[:2].any()


def drawn_step(seed, most_requests=6, most_keys=700, heads=(6, 2), dim=DIM):
    """A ragged step with shuffled pages, as the arguments of a call, and a mask for it."""
    rng = random.Random(seed)
    requests, page = rng.randint(1, most_requests), 16
    q_lengths = [rng.choice([0, 1, 1, 2, 7, 19]) if seed % 2 else 1 for _ in range(requests)]
    longest = rng.randint(20, most_keys)
    kv_lengths = [rng.choice([longest, rng.randint(count, longest)]) for count in q_lengths]
    width = -(-longest // page)
    table = torch.randperm(requests * width, generator=torch.Generator().manual_seed(seed)).view(requests, -1)
    k, v = normal(2, requests * width, page, heads[1], dim, seed=seed)
    v = k[..., :512] if dim > 512 else v
    q = normal(sum(q_lengths) + seed % 2 * rng.randint(1, 9), heads[0], dim, seed=seed + 1)
    ids = (torch.arange(width * page) // torch.tensor([rng.randint(9, 300) for _ in q_lengths])[:, None]) % 2
    choices = [
        lambda ids: masks.causal(),
        lambda ids: masks.causal() & (lambda b, h, i, j: (j < 4) | (i - j < 50 * h + 1)),
        lambda ids: masks.causal() & masks.documents(ids),
    ]
    return q, k, v, table, kv_lengths, q_lengths, ids, choices[seed // 2 % 3]


def check_step(q, k, v, table, kv_lengths, q_lengths, ids, mask, **options):
    counts = None if set(q_lengths) == {1} and len(q) == len(q_lengths) else torch.tensor(q_lengths, device=DEVICE)
    arrays = q, k, v, table.to(DEVICE), torch.tensor(kv_lengths, device=DEVICE)
    found = attnloom.paged_attention(*arrays, q_lengths=counts, mask=mask(ids.to(DEVICE)), return_lse=True, **options)
    outs, lses = (x.cpu().double().split([*q_lengths, len(q) - sum(q_lengths)]) for x in found)
    q, k, v = (x.cpu().double() for x in (q, k, v))
    assert not outs[-1].any() and lses[-1].isneginf().all()
    for b, (count, length) in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        if count:
            keys, values = (pool[table[b]].flatten(0, 1)[None, :length] for pool in (k, v))
            queries, own = q[None, sum(q_lengths[:b]) :][:, :count], mask(ids[b])
            out, lse = oracle.attention(queries, keys, values, mask=own, q_offset=length - count, layout="bshd")
            torch.testing.assert_close(outs[b], out[0], atol=1.5e-2, rtol=1e-2)
            torch.testing.assert_close(lses[b], lse[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["triton", None] if HAS_GPU else ["triton"])
@pytest.mark.parametrize("is_paged", [True, False])
def test_the_first_queries_do_not_see_the_last_tile_of_keys(is_paged, backend):
    """Sixteen queries of eight heads take two tiles of rows, and only the second sees past key 128."""
    q, (k, v) = normal(16, 8, DIM), normal(2, 9, 16, 1, DIM, seed=1)
    if is_paged:
        check_step(q, k, v, torch.arange(9)[None], [131], [16], q, lambda _: masks.causal(), backend=backend)
    else:
        arrays = q[None], *(x.flatten(0, 1)[None, :131] for x in (k, v))
        options = {"mask": masks.causal(), "q_offset": 115, "layout": "bshd"}
        truth = oracle.attention(*(x.cpu().double() for x in arrays), **options)[0]
        found = attnloom.attention(*arrays, **options, backend=backend)
        torch.testing.assert_close(found.cpu().double(), truth, atol=1.5e-2, rtol=1e-2)


@pytest.mark.parametrize("seed", range(54 if HAS_GPU else 6))
@pytest.mark.parametrize("backend", ["triton", None] if HAS_GPU else ["triton"])
def test_drawn_steps(backend, seed):
    sizes = [(6, 9000), (40, 2000), (300, 200)][seed // 6 % 3] if HAS_GPU else ()
    check_step(*drawn_step(seed, *sizes), backend=backend, deterministic=seed % 5 == 4)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=needs_gpu) for seed in (0, 1, 3, 5)])
@pytest.mark.parametrize(("heads", "dim"), [((32, 8), 128), ((7, 1), 96), ((128, 1), 576), ((16, 1), 576)])
def test_drawn_steps_of_models(heads, dim, seed):
    check_step(*drawn_step(seed, 6, 2500, heads, dim))


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=needs_gpu) for seed in (0, 1, 4)])
def test_a_program_takes_many_latent_requests_in_turn(seed):
    check_step(*drawn_step(seed, 400, 300, (128, 1), 576))


@pytest.mark.parametrize("q_lengths", [[6] * 4, [1, 15, 0, 8]], ids=["even", "uneven"])
@pytest.mark.parametrize(
    ("heads", "dim"), [((32, 2), 32), *(pytest.param((n, 1), 576, marks=needs_gpu) for n in (32, 128))]
)
def test_guesses_whose_tiles_go_together(heads, dim, q_lengths):
    """The host sees only the number of tokens, which is the same in both."""
    q, (k, v) = normal(24, heads[0], dim), normal(2, 4 * 20, PAGE, heads[1], dim, seed=1)
    arrays = q, k, k[..., :512] if dim > 512 else v, torch.arange(4 * 20).view(4, -1)
    backend = None if HAS_GPU else "triton"
    check_step(*arrays, [320, 131, 6, 200], q_lengths, q, lambda _: masks.causal(), backend=backend)


def test_an_invariant_token_has_the_same_bits_whether_or_not_its_segments_are_split():
    (k, v), q = normal(2, 160, PAGE, 1, DIM), normal(300, 2, DIM, seed=1)
    keys, values = (x.flatten(0, 1)[None, :2500] for x in (k, v))
    options = {"mask": masks.causal(), "invariant": True}
    whole = attnloom.attention(
        q[None], keys, values, **options, q_offset=2200, layout="bshd", return_lse=True, backend="triton"
    )
    out, lse = decode(q[-1:], k, v, [2500], **options)
    assert torch.equal(out[0], whole[0][0, -1]) and torch.equal(lse[0], whole[1][0, -1])
    torch.testing.assert_close(
        (out[0].cpu().float(), lse[0].cpu()), truth(q[-1], k, v, 2500, None), atol=1e-3, rtol=1e-2
    )


def test_keys_that_an_array_hides_are_not_read():
    (k, v), q = normal(2, 94, PAGE, 1, DIM, dtype=torch.float32), normal(1, 2, DIM, seed=1, dtype=torch.float32)
    ids = torch.tensor([-1] * 300 + [5] * 100 + [2] * 800 + [5] * 304)
    wanted = truth(q[0], k, v, 1500, masks.documents(ids))
    v.flatten(0, 1)[:256] = v.flatten(0, 1)[512:1152] = torch.nan
    found = decode(q, k, v, [1500], mask=masks.documents(ids.to(DEVICE)))
    torch.testing.assert_close([x[0].cpu() for x in found], wanted)
