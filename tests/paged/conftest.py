import pytest

from tests.conformance.targets import HAS_GPU, TorchTarget

TARGETS = [
    pytest.param(TorchTarget("portable", "cuda" if HAS_GPU else "cpu"), id="portable"),
    pytest.param(TorchTarget("cpu"), id="cpu"),
    pytest.param(TorchTarget("triton", "cuda" if HAS_GPU else "cpu"), id="triton"),
]


@pytest.fixture(params=TARGETS)
def target(request):
    with request.param.session():
        yield request.param
