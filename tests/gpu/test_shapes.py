"""Dims and alignments that take their own paths through Triton's compiler, whose faults no interpreter shows."""

import pytest
import torch

import attnloom
from tests.conformance.cases import BF16, F16, F32, Case, causal
from tests.conformance.targets import TorchTarget
from tests.conformance.test_cases import check, run
from tests.gpu.support import needs_gpu, normal

pytestmark = needs_gpu

SHAPES = [
    (41, 7, BF16),
    (64, 16, F16),
    (8, 24, BF16),
    (48, 32, BF16),
    (80, 80, F16),
    (128, 60, BF16),
    (160, 224, BF16),
    (320, 320, F16),
    (575, 576, BF16),
    (128, 128, F32),
    (576, 576, F32),
]


@pytest.mark.parametrize("q_len", [5, 200])
@pytest.mark.parametrize(("dim", "v_dim", "dtype"), SHAPES, ids=str)
def test_dims(dim, v_dim, dtype, q_len):
    options = {"mask": causal, "q_offset": 600 - q_len}
    shape = {"lengths": (q_len, 600), "heads": (8, 1), "batches": (1, 1), "dims": (dim, v_dim), "dtype": dtype}
    case = Case("dims", lambda a, xp: options, **shape)
    check(case, run(TorchTarget("triton", "cuda"), case))


def test_arrays_that_start_off_alignment():
    def results(arrays):
        q, k, v = (x.detach().requires_grad_() for x in arrays[:3])
        out = attnloom.attention(q, k, v, mask=causal, backend="triton")
        return out, *torch.autograd.grad(out, (q, k, v), arrays[3])

    shifted = normal(4 * 300 * 64 + 1, dtype=F16)[1:].view(4, 1, 1, 300, 64)
    torch.testing.assert_close(results(shifted), results(shifted.clone()), atol=4e-3, rtol=4e-3)


def test_float32_is_rounded_to_tf32_only_on_request(monkeypatch):
    arrays = normal(3, 1, 2, 100, 64, dtype=F32)
    truth = torch.nn.functional.scaled_dot_product_attention(*arrays.double())
    errors = {}
    for precision in ("ieee", "tf32"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = (attnloom.attention(*arrays, backend="triton") - truth).abs().max()
    assert errors["ieee"] < 1e-5 < errors["tf32"] < 1e-2
