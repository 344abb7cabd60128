"""What the conformance suite is too small to reach: many items to a program, a full pool, and rising scores."""

import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests.conformance.targets import HAS_HOPPER, differentiate
from tests.gpu.support import DEVICE, normal

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="needs an H100 or H200")]

Q_LEN, KV_LEN = 1901, 2222
HEADS = 12


def _ids(length):
    ids = torch.arange(3 * length, device=DEVICE).view(3, length) % length // torch.tensor([[90], [700], [2000]]).cuda()
    return ids.where(ids != 1, -1)


def _speckled(b, h, q, k):
    """Every tile is partial, and no head shares them, so the pool is too small."""
    return (q * 7 + k * 3 + h + b) % 5 < 2


def _ranked(a):
    """Hashes that take all 64 bit planes, and a flag of the keys."""
    ranks, is_real = (normal(HEADS, KV_LEN, dtype=torch.float32) * 2.0**60).long(), normal(3, KV_LEN) > -1
    return {"mask": lambda b, h, q, k: (ranks[h, k] <= ranks[h, q]) & is_real[b, k]}


def _levels(a):
    levels = normal(3, KV_LEN, Q_LEN + 3)
    return {"mask": lambda b, h, q, k: (levels[b, k, q + 3] < 0.5) & (k < q + 700)}


OPTIONS = {
    "dense": lambda a: {},
    "causal": lambda a: {"mask": masks.causal(), "q_offset": -300},
    "documents": lambda a: {"mask": masks.documents(_ids(Q_LEN), _ids(KV_LEN)) & masks.causal()},
    "per-head": lambda a: {"mask": lambda b, h, q, k: (abs(q - k) < 150 * h) & (h != 5)},
    "speckled": lambda a: {"mask": _speckled},
    "ranked": _ranked,
    "levels": _levels,
    "small-blocks": lambda a: {"mask": masks.blocks(normal(HEADS, 634, 101) > 1, (3, 22))},
    # Tiles go last to first, so this score raises the maximum at every step.
    "rising": lambda a: {"score": lambda s, b, h, q, k: s - k * 0.1},
    "softcap-dropout": lambda a: {"mask": masks.sliding_window(500), "score": scores.softcap(5), "dropout": 0.2},
    "learned": lambda a: {"mask": masks.causal(), "score": scores.relative_bias(a.table), "sinks": a.sinks},
    "gated": lambda a: {"mask": masks.causal(), "score": lambda s, b, h, i, j: s + a.gate[b, h, j] * a.gate[b, h, i]},
}


def check(name, dims, dtype=torch.bfloat16, deterministic=False, kv_batch=3):
    q, d_out = (normal(3, HEADS, Q_LEN, dim, seed=seed, dtype=dtype) for seed, dim in enumerate(dims))
    k, v = (normal(kv_batch, HEADS // 3, KV_LEN, dim, seed=seed, dtype=dtype) for seed, dim in enumerate(dims, 2))
    arrays = {"q": 3 * q, "k": k, "v": v}
    if name == "learned":
        arrays |= {"table": normal(HEADS, 81, dtype=torch.float32), "sinks": 9 * normal(HEADS, dtype=torch.float32)}

    if name == "gated":
        arrays["gate"] = normal(3, HEADS, KV_LEN, dtype=torch.float32)

    def run(backend, dtype):
        def attend(a):
            options = {"q_offset": 0, "return_lse": True, "deterministic": deterministic} | OPTIONS[name](a)
            seed = {"seed": 1} if "dropout" in options else {}
            return attnloom.attention(*(x.to(dtype) for x in (a.q, a.k, a.v)), **options, **seed, backend=backend)

        return differentiate(attend, arrays, {"out": d_out, "lse": normal(3, HEADS, Q_LEN, seed=4)})

    found, wanted = run("hopper", dtype), run("portable", torch.float64)
    for key, truth in wanted.items():
        is_finite = truth.isfinite()
        assert torch.equal(found[key].isfinite(), is_finite), key
        errors, truth = ((x.double() - y).where(is_finite, 0) for x, y in ((found[key], truth.double()), (truth, 0)))
        # Each head of each batch entry by itself, so that one bad tile shows.
        # A learned array is taken whole: a head's shares may cancel, and what `out` lost to rounding does not.
        axes = tuple(range(0 if key in ("d_table", "d_sinks") else 2, truth.ndim))
        assert (errors.square().sum(axes) <= torch.finfo(dtype).eps ** 2 * truth.square().sum(axes)).all(), key
    if deterministic:
        for again in (run("hopper", dtype) for _ in range(3)):
            assert all(torch.equal(again[key], found[key]) for key in found)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", OPTIONS)
def test_matches_float64(name, dim):
    check(name, (dim, dim), torch.float16 if dim == 64 and name in ("causal", "rising") else torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "dim"),
    [("dense", 64), ("documents", 128), ("per-head", 128), ("learned", 64), ("gated", 128), ("gated", 256)],
)
def test_deterministic_gives_the_same_bits(name, dim):
    check(name, (dim, dim), deterministic=True)


@pytest.mark.parametrize(
    "dims",
    [
        (8, 8),
        (96, 96),
        (104, 72),
        (64, 128),
        (128, 64),
        (192, 128),
        (136, 192),
        (144, 144),
        (80, 256),
        (200, 96),
        (256, 256),
    ],
    ids=str,
)
def test_other_dims(dims):
    check("documents", dims)


@pytest.mark.parametrize("dims", [(96, 96), (192, 128)], ids=str)
def test_padded_dims_in_a_fixed_order(dims):
    check("gated", dims, deterministic=True)


def test_a_kept_schedule_serves_any_number_of_calls():
    """The forward pass counts its items in the schedule, and must leave the count at 0."""
    mask = masks.documents(_ids(Q_LEN)[0])
    frozen = mask.frozen()
    for heads in HEADS, 1, 5, HEADS:
        q = normal(3, heads, Q_LEN, 64, seed=heads, dtype=torch.bfloat16)
        assert torch.equal(*(attnloom.attention(q, q, q, mask=x, backend="hopper") for x in (frozen, mask)))


def test_keys_that_the_batch_shares():
    check("causal", (128, 128), kv_batch=1)
