"""Kernels that load the keys that lists name, against float64."""

import random

import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests import oracle
from tests.conformance.targets import HAS_GPU
from tests.gpu.support import DEVICE, normal

pytestmark = pytest.mark.usefixtures("triton_runs")
BACKEND = None if HAS_GPU else "triton"

# The heads, KV heads and lists' groups; the dims; `block` and `q_block`; the entries in a list; and a variant.
CASES = {
    "keys": ((4, 1, 1), (32, 16), (1, 1), 21, "causal"),
    "blocks": ((4, 2, 2), (16, 16), (16, 1), 3, "window"),
    "lists for each head": ((2, 1, 2), (16, 16), (24, 5), 2, "learned"),
    "small blocks": ((2, 2, 1), (16, 32), (3, 4), 7, "window"),
    "many entries": ((1, 1, 1), (16, 16), (1, 2), 300, "none"),
    "many rows": ((8, 1, 1), (24, 72), (2, 4), 9, "learned"),
}
if HAS_GPU:
    CASES |= {
        "NSA": ((32, 2, 2), (128, 128), (64, 1), 6, "causal"),
        "NSA and a window": ((32, 2, 2), (128, 128), (64, 1), 4, "window"),
        "two lists for a group": ((12, 2, 4), (96, 48), (128, 2), 3, "window"),
        "wide blocks": ((12, 4, 1), (64, 64), (128, 16), 3, "learned"),
        "DeepSeek": ((128, 1, 1), (576, 512), (1, 1), 200, "causal"),
        "latent and a window": ((16, 1, 1), (512, 512), (1, 1), 70, "window"),
        "latent blocks": ((24, 1, 1), (576, 512), (32, 4), 5, "learned"),
        "long lists": ((8, 1, 1), (64, 64), (1, 1), 4500, "none"),
    }
SHARED = "keys", "blocks", "two lists for a group", "DeepSeek"  # whose batch shares K and V


def listed(indices, heads, block, q_block, kv_len):
    """As booleans of `[batch, head, row, key]`, with a row for each query."""
    blocks = torch.arange(kv_len) // block
    is_listed = torch.zeros(*indices.shape[:-1], kv_len + 1, dtype=torch.bool)
    is_listed.scatter_(-1, torch.where((indices < 0) | (indices > kv_len), kv_len, indices), True)
    return is_listed[..., blocks].repeat_interleave(heads // indices.shape[1], 1).repeat_interleave(q_block, 2)


def drawn_lists(shape, blocks, seed):
    """With repeats, and with entries that name no key."""
    indices = torch.randint(-2, blocks + 2, shape, generator=torch.Generator().manual_seed(seed))
    return torch.where(indices == -2, 2**40, indices)


def with_variant(name, mask, table):
    if name == "learned":
        return {"mask": mask, "score": [scores.softcap(5.0), scores.relative_bias(table)], "sinks": table[:, 0]}
    if name == "window":
        return {"mask": mask & masks.causal() | masks.sliding_window(9) | (lambda b, h, i, j: j < 2)}
    return {"mask": mask & masks.causal() if name == "causal" else mask}


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(name, deterministic):
    (heads, kv_heads, groups), (dim, v_dim), (block, q_block), count, variant = CASES[name]
    rng = random.Random(name + str(deterministic))
    batch, q_len = (2, rng.randint(2000, 4000) // (heads + 12)) if HAS_GPU else (1 + deterministic, rng.randint(4, 7))
    kv_len = q_len + (rng.randint(0, 300) + count if HAS_GPU else 45)
    indices = drawn_lists((batch, groups, -(-q_len // q_block), count), -(-kv_len // block), 0)
    visible = listed(indices, heads, block, q_block, kv_len)[:, :, :q_len]
    shapes = (heads, q_len, dim), (kv_heads, kv_len, dim), (kv_heads, kv_len, v_dim), (heads, q_len, v_dim)
    *inputs, dout = (normal(batch, *shape, seed=seed) for seed, shape in enumerate(shapes))
    if name in SHARED:
        inputs[1:] = inputs[1][:1], inputs[2][:1]
    inputs.append(normal(heads, 9, dtype=torch.float32))

    def results(attend, mask, device, dtype, **options):
        q, k, v, table = leaves = [x.to(device, dtype or x.dtype).detach().requires_grad_() for x in inputs]
        values = k[..., :v_dim] if v_dim == 512 else v
        out, lse = attend(q, k, values, **with_variant(variant, mask, table), q_offset=kv_len - q_len, **options)
        loss = (out * dout.to(out)).sum() + lse.nan_to_num(neginf=0).sum() / 8
        return [x.detach().cpu() for x in (out, lse, *torch.autograd.grad(loss, leaves, materialize_grads=True))]

    mask = masks.selected(indices.to(DEVICE), block, q_block)
    options = {"return_lse": True, "backend": BACKEND, "deterministic": deterministic}
    found = results(attnloom.attention, mask, DEVICE, None, **options)
    dense = masks.Mask(lambda b, h, i, j: visible[b, h, i - (kv_len - q_len), j])
    truths = results(oracle.attention, dense, "cpu", torch.float64)
    for label, x, truth in zip(["out", "lse", "dq", "dk", "dv", "dtable"], found, truths, strict=True):
        assert torch.equal(x.isneginf(), truth.isneginf()), label
        assert (x - truth)[truth.isfinite()].norm() <= 8e-3 * truth[truth.isfinite()].norm(), label
    if deterministic and HAS_GPU:
        assert all(map(torch.equal, found, results(attnloom.attention, mask, DEVICE, None, **options)))


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][2][1] == 1])
def test_pages_with_a_list_for_each_token(name):
    (heads, kv_heads, groups), (dim, v_dim), (block, _), count, variant = CASES[name]
    q_lengths, kv_lengths = [2, 0, 1, 3], [6000, 5, 777, 3] if HAS_GPU else [300, 5, 77, 3]
    width = -(-max(kv_lengths) // 16)
    table = torch.randperm(4 * width, generator=torch.Generator().manual_seed(0)).view(4, width)
    q, k, v = normal(8, heads, dim), *(normal(4 * width, 16, kv_heads, size, seed=size) for size in (dim, v_dim + 8))
    v, indices = (k if v_dim == 512 else v)[..., :v_dim], drawn_lists((8, groups, count), max(kv_lengths) // block, 1)
    out = attnloom.paged_attention(
        *(q, k, v, table.to(DEVICE), torch.tensor(kv_lengths, device=DEVICE)),
        q_lengths=torch.tensor(q_lengths, device=DEVICE),
        backend=BACKEND,
        **with_variant(variant, masks.selected(indices.to(DEVICE), block), None),
    ).cpu()
    assert not out[6:].any()
    for b in (0, 2, 3):
        own, offset = slice(sum(q_lengths[:b]), sum(q_lengths[: b + 1])), kv_lengths[b] - q_lengths[b]
        visible = listed(indices[None, own].transpose(1, 2), heads, block, 1, kv_lengths[b])
        dense = masks.Mask(lambda b, h, i, j, visible=visible, offset=offset: visible[b, h, i - offset, j])
        keys, values = (pool.cpu()[table[b]].flatten(0, 1)[None, : kv_lengths[b]].double() for pool in (k, v))
        options = with_variant(variant, dense, None)
        truth = oracle.attention(q[None, own].cpu().double(), keys, values, **options, q_offset=offset, layout="bshd")[
            0
        ]
        torch.testing.assert_close(out[None, own].double(), truth, atol=1.5e-2, rtol=1e-2)
