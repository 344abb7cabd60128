import pytest

from tests.conformance.targets import TARGETS, TORCH_TARGETS


@pytest.fixture(params=TARGETS)
def target(request):
    with request.param.session():
        yield request.param


@pytest.fixture(params=TORCH_TARGETS)
def torch_target(request):
    """For what only torch can express, such as strides."""
    with request.param.session():
        yield request.param
