import gc
import subprocess
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests import oracle


def normal(length=40, dtype=torch.float32, heads=2):
    return torch.randn(3, 2, heads, length, 16, generator=torch.Generator().manual_seed(0), dtype=dtype).unbind()


def test_importing_loads_no_framework():
    code = (
        "import sys, attnloom; print(sorted({'torch', 'jax', 'triton', 'llvmlite', 'ml_dtypes'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("backend", [None, "portable"])
def test_numpy_in_numpy_out(dtype, backend):
    q, k, v = (x.numpy().astype(dtype)[:, ::-1] for x in normal(150))  # "bshd" below, with a negative stride
    ids, sinks = np.array([[5, 5], [1, 2]]), np.linspace(-1, 1, 150)
    options = {"layout": "bshd", "dropout": 0.2, "seed": 1}
    out, lse = attnloom.attention(
        q, k, v, mask=masks.documents(ids), sinks=sinks, return_lse=True, backend=backend, **options
    )
    assert (type(out), out.dtype, lse.dtype) == (np.ndarray, dtype, np.float64 if dtype == np.float64 else np.float32)
    wide, same = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v)), torch.from_numpy(ids)
    wanted = oracle.attention(
        *wide, mask=lambda b, h, i, j: same[b, i] == same[b, j], sinks=torch.from_numpy(sinks), **options
    )
    for got, truth in zip((out, lse), wanted, strict=True):
        np.testing.assert_allclose(got.astype(np.float64), truth, atol=16 * float(ml_dtypes.finfo(dtype).eps))


def test_numpy_arrays_that_kernels_cannot_read_in_place():
    q, k, v = (x.numpy() for x in normal())
    records = np.zeros(k.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = k
    assert np.array_equal(attnloom.attention(np.asfortranarray(q), records["value"], v), attnloom.attention(q, k, v))


def test_merging_parts_gives_the_whole_and_its_gradients():
    leaves = q, k, v = [x.requires_grad_() for x in normal(dtype=torch.float64)]
    options = {"mask": masks.causal(), "q_offset": 0, "return_lse": True}
    parts = [
        attnloom.attention(q, k[:, :, a:b], v[:, :, a:b], kv_offset=a, **options) for a, b in [(0, 9), (9, 9), (9, 40)]
    ]
    merged, whole = attnloom.merge(*zip(*parts, strict=True)), attnloom.attention(q, k, v, **options)
    torch.testing.assert_close(merged, whole)
    torch.testing.assert_close(
        *(torch.autograd.grad((out**2).sum() + lse.sum(), leaves) for out, lse in (merged, whole))
    )


def test_captures_are_read_afresh_on_every_call_unless_frozen():
    q, k, v = normal()
    ids, state = torch.arange(40) // 7, {"size": 3}
    mask = masks.documents(ids) & (lambda b, h, i, j: abs(i - j) < state["size"])
    frozen, before = mask.frozen(), attnloom.attention(q, k, v, mask=mask)
    ids.zero_()
    state["size"] = 99
    torch.testing.assert_close(attnloom.attention(q, k, v, mask=mask), attnloom.attention(q, k, v))
    for same in (frozen, frozen, frozen & masks.band(None, None), lambda *at: frozen(*at)):
        torch.testing.assert_close(attnloom.attention(q, k, v, mask=same), before)


def test_the_backward_pass_uses_the_forwards_captures():
    q, k, v = normal()
    q.requires_grad_()
    ids, slopes = torch.arange(40) // 7, np.array([0.5, 0.1])
    outs = [attnloom.attention(q, k, v, mask=masks.documents(ids), score=scores.alibi(slopes)) for _ in range(2)]
    wanted = torch.autograd.grad(outs[0].sum(), q)
    ids.zero_()
    slopes[:] = 9
    torch.testing.assert_close(torch.autograd.grad(outs[1].sum(), q), wanted)


def test_dropout_follows_torchs_generator_and_keeps_its_share():
    q, k, v = torch.zeros(1, 2, 300, 8), torch.zeros(1, 2, 256, 8), torch.eye(256).expand(1, 2, 256, 256)
    torch.manual_seed(1)
    first, second = (attnloom.attention(q, k, v, dropout=0.25) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(attnloom.attention(q, k, v, dropout=0.25), first)
    kept = (first > 0).double()
    assert kept.mean().item() == pytest.approx(0.75, abs=0.005)
    assert first.max().item() == pytest.approx(1 / 256 / 0.75)
    for other in (second > 0, kept.roll(1, 1), kept.roll(1, 2), kept.roll(1, 3)):
        assert (kept * other).mean().item() == pytest.approx(0.75**2, abs=0.007)


def test_a_learned_scale():
    q, k, v = normal(dtype=torch.float64)
    scale = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    found, wanted = attnloom.attention(q, k, v, scale=scale), oracle.attention(q, k, v, scale=scale)[0]
    torch.testing.assert_close(*(torch.autograd.grad((x**2).sum(), scale) for x in (found, wanted)))


def test_no_array_is_kept_alive():
    q, k, v = (x.clone().requires_grad_() for x in normal())
    ids = torch.arange(40) // 7
    attnloom.attention(q, k, v, mask=masks.documents(ids) & (lambda b, h, i, j, ids=ids: ids[j] > 0)).sum().backward()
    alive = [weakref.ref(x) for x in (q, k, v, ids)]
    gc.disable()
    try:
        del q, k, v, ids
        assert [x() for x in alive] == [None] * 4
    finally:
        gc.enable()
