import pytest
import torch

from tests.conformance.targets import HAS_GPU, TorchTarget
from tests.gpu.support import needs_gpu

TARGETS = [
    pytest.param(TorchTarget("portable", "cuda" if HAS_GPU else "cpu"), id="portable"),
    pytest.param(TorchTarget("cpu"), id="cpu"),
    pytest.param(TorchTarget("triton", "cuda" if HAS_GPU else "cpu"), id="triton"),
    pytest.param(TorchTarget(None, "cuda"), id="fastest", marks=needs_gpu),
]


@pytest.fixture(params=TARGETS)
def target(request):
    with request.param.session():
        yield request.param


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    """Kernels split long contexts only if there are threads to take the parts. torch itself keeps its own number."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
