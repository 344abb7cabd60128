"""Shapes drawn from a seed against float64, on a card. Run them under compute-sanitizer too; see docs/gpu.md."""

import random

import pytest
import torch

import attnloom
from attnloom import masks
from tests import oracle
from tests.gpu.support import DEVICE, needs_gpu, normal

pytestmark = needs_gpu

IDS = (torch.rand(1500, generator=torch.Generator().manual_seed(0)) < 0.006).cumsum(0).to(DEVICE)
PACKED = masks.causal() & (lambda b, h, i, j: IDS[i] == IDS[j])

# What shapes the code is fixed for each kind, so that its draws share kernels: the dims, the dtype and the options.
KINDS = {
    "grouped-128": (128, 128, torch.bfloat16, {"mask": masks.causal()}),
    "ordered-128": (128, 128, torch.float16, {"mask": masks.causal(), "deterministic": True}),
    "dropout-64": (64, 64, torch.float16, {"dropout": 0.1, "seed": 5}),
    "bias-32": (32, 32, torch.bfloat16, {}),
    "window-40": (40, 40, torch.bfloat16, {"mask": masks.sliding_window(150)}),
    "dense-72": (72, 72, torch.bfloat16, {}),
    "causal-192": (192, 128, torch.bfloat16, {"mask": masks.causal()}),
    "causal-256": (256, 256, torch.bfloat16, {"mask": masks.causal()}),
    "documents-64": (64, 64, torch.bfloat16, {"mask": PACKED}),
    "documents-128": (128, 128, torch.float16, {"mask": PACKED}),
    "documents-256": (256, 256, torch.bfloat16, {"mask": PACKED, "deterministic": True}),
    "dense-320": (320, 320, torch.float16, {}),
    "ordered-512": (512, 512, torch.bfloat16, {"deterministic": True}),
    "causal-576": (576, 512, torch.bfloat16, {"mask": masks.causal()}),
    "single-64": (64, 64, torch.float32, {"mask": masks.causal()}),
}
DRAWS = 8


def results(attend, arrays, cotangent, dtype, options):
    q, k, v, *learned = leaves = [x.to(dtype).detach().requires_grad_() for x in arrays]
    if learned:
        options = options | {"score": lambda s, b, h, i, j: s + learned[0][h, i, j]}
    out = attend(q, k, v, **options)
    return [x.double() for x in (out.detach(), *torch.autograd.grad(out, leaves, cotangent.to(dtype)))]


def dense(q, k, v, mask=None, score=None, q_offset=0, dropout=0.0, seed=0, deterministic=False):
    indices = oracle.grid(*q.shape[:3], k.shape[2], q_offset)
    b, h, i, j = (x.to(q.device) for x in indices)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.mT / q.shape[3] ** 0.5
    logits = score(logits, b, h, i, j) if score else logits
    weights = (logits.masked_fill(~mask(b, h, i, j), -torch.inf) if mask is not None else logits).softmax(-1)
    if dropout:
        weights = weights * oracle.kept_by_dropout(dropout, seed, *indices).to(q.device) / (1 - dropout)
    return weights @ v


def check(arrays, cotangent, options):
    dtype, shapes = cotangent.dtype, [tuple(x.shape) for x in arrays]
    truth, plain = (results(dense, arrays, cotangent, wide, options) for wide in (torch.float64, dtype))
    found = results(attnloom.attention, arrays, cotangent, dtype, options)
    for name, *versions in zip(("out", "dq", "dk", "dv", "dbias"), found, truth, plain, strict=False):
        oracle.assert_as_good_as_plain(f"{name} at {shapes}", *versions, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_matches_float64(kind):
    dim, v_dim, dtype, options = KINDS[kind]
    rng = random.Random(kind)
    for draw in range(DRAWS):
        longest = rng.choice([64, 300, 1500])
        q_len, kv_len = sorted(rng.randint(17, longest) for _ in range(2))
        batch, kv_heads, group = rng.randint(1, 3 if longest > 300 else 30), rng.randint(1, 3), rng.choice([1, 1, 2, 7])
        kv_batch, heads = rng.choice([batch, batch, batch, 1]), kv_heads * group
        shapes = [(batch, heads, q_len, dim), (kv_batch, kv_heads, kv_len, dim), (kv_batch, kv_heads, kv_len, v_dim)]
        shapes += [(heads, q_len, kv_len)] * ("bias" in kind)
        arrays = [normal(*shape, seed=draw + 100 * place, dtype=dtype) for place, shape in enumerate(shapes)]
        arrays[0] *= rng.choice([1, 4])
        cotangent = normal(batch, heads, q_len, v_dim, seed=draw + 500, dtype=dtype)
        own = options | {"q_offset": kv_len - q_len if "mask" in options else 0}
        check(arrays, cotangent, own)


def test_many_queries_on_few_keys():
    """Their backward pass is cut into more parts than the group has heads."""
    q, cotangent = normal(2, 2, 12, 7001, 64)
    check([q, *normal(2, 2, 2, 380, 64, seed=1)], cotangent, {})


def test_a_grid_whose_boxes_overhang_it():
    q, cotangent = normal(2, 2, 4, 45 * 152, 96)
    k, v = normal(2, 2, 2, 45 * 152, 96, seed=1)
    options = {"mask": masks.neighborhood((45, 152), (9, 13))}
    assert "boxes" in str(attnloom.explain(q, k, v, **options))
    check([q, k, v], cotangent, options)
