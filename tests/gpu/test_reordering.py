"""Calls whose tokens are put in another order, against the oracle."""

from unittest import mock

import pytest
import torch

import attnloom
from attnloom import masks
from attnloom.backends.gpu import reordering
from attnloom.schedule.order import ordering
from tests import oracle
from tests.conformance.targets import HAS_GPU, HAS_HOPPER, TorchTarget, differentiate
from tests.gpu.support import DEVICE, normal, problem_of


def strided(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx) % 2 == 0


def video_and_text(b, h, q_idx, kv_idx):
    return masks.neighborhood((4, 10, 120), (3, 7, 7), start=5)(b, h, q_idx, kv_idx) | (kv_idx < 5) | (q_idx < 5)


# The mask, the tokens, the batch of K and V, and the layout. The interpreter has time for the first alone.
CASES = {
    "strided": (strided, 1000 if HAS_GPU else 256, 1, "bshd"),
    "image": (masks.neighborhood((40, 100), 9), 4000, 2, "bhsd"),
    "dilated": (masks.neighborhood((62, 90), 7, dilation=(2, 3), causal=(True, False)), 5580, 2, "bshd"),
    "dilated, with odd sides": (masks.neighborhood((61, 95), 7, dilation=2), 5795, 2, "bshd"),
    "video and text": (video_and_text, 4805, 2, "bshd"),
}


@pytest.mark.parametrize("name", CASES)
def test_each_case_has_an_order(name):
    mask, length, *_ = CASES[name]
    assert ordering(problem_of(length, length, mask=mask)[1], reordering.VOLUME)


@pytest.mark.parametrize("backend", ["triton", "hopper"] if HAS_HOPPER else ["triton"])
@pytest.mark.parametrize("name", CASES if HAS_GPU else ["strided"])
def test_an_order_changes_no_result(name, backend):
    mask, length, kv_batch, layout = CASES[name]
    dtype, dim = (torch.bfloat16, 64) if HAS_GPU else (torch.float32, 16)
    sizes = {"q": (2, 1 + HAS_GPU), "k": (kv_batch, 1), "v": (kv_batch, 1), "out": (2, 1 + HAS_GPU)}
    arrays = {name: normal(*size, length, dim, seed=i, dtype=dtype) for i, (name, size) in enumerate(sizes.items())}
    arrays = {name: x.transpose(1, 2) if layout == "bshd" else x for name, x in arrays.items()}
    cotangents = {"out": arrays.pop("out")}
    cotangents["lse"] = cotangents["out"][..., 0].float()
    arrays["bias"] = normal(length, seed=7, dtype=torch.float32)

    def options(a):
        return {"mask": mask, "score": lambda s, b, h, i, j: s + a.bias[j], "layout": layout}

    def ours(a):
        return attnloom.attention(a.q, a.k, a.v, **options(a), return_lse=True, backend=backend)

    with TorchTarget(backend, DEVICE).session(), mock.patch.object(reordering, "_COPIES_COST", 0):
        assert attnloom.explain(arrays["q"], arrays["k"], arrays["v"], mask=mask, layout=layout, backend=backend).order
        found = differentiate(ours, arrays, cotangents)
    truth, plain = (
        differentiate(
            lambda a: oracle.attention(a.q, a.k, a.v, **options(a)),
            {name: x.cpu().to(kind) for name, x in arrays.items()},
            cotangents,
        )
        for kind in (torch.float64, dtype)
    )
    for key, value in found.items():
        oracle.assert_as_good_as_plain(key, value, truth[key], plain[key], dtype)
