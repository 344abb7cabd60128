import pytest

from tests.conformance.targets import TARGETS, TORCH_TARGETS, sampled


@pytest.fixture(params=sampled(TARGETS, {"jax-portable": 0.5, "jax-tpu": 0.3}))
def target(request):
    with request.param.session():
        yield request.param


@pytest.fixture(params=TORCH_TARGETS)
def torch_target(request):
    """For what only torch can express, such as strides."""
    with request.param.session():
        yield request.param
