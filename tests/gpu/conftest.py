import pytest

from tests.conformance.targets import TorchTarget
from tests.gpu.support import DEVICE


@pytest.fixture
def triton_runs():
    """Kernels run on the GPU if there is one, and else in the interpreter."""
    with TorchTarget("triton", DEVICE).session():
        yield
