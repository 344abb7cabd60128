"""What the tests of the GPU layer share."""

from unittest import mock

import pytest
import torch

import attnloom
from attnloom.backends.prepared import bound
from attnloom.frontends.base import Frontend
from tests.conformance.targets import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")]


class _Intercepted(Exception):
    pass


def intercept(function, *args, **options):
    """The front end, problem and inputs that a public call would give to its back end."""

    def stop(frontend, call, inputs):
        raise _Intercepted(frontend, frontend.problem(call, inputs), inputs)

    with mock.patch.object(Frontend, "forward", stop), pytest.raises(_Intercepted) as caught:
        function(*args, **options)
    return caught.value.args


def problem_of(q_len, kv_len, heads=2, dims=(16, 16), dtype=torch.bfloat16, device=DEVICE, **options):
    q, k, v = (
        torch.zeros((), dtype=dtype, device=device).expand(2, heads, length, dim).contiguous()
        for length, dim in ((q_len, dims[0]), (kv_len, dims[0]), (kv_len, dims[1]))
    )
    return intercept(attnloom.attention, q, k, v, **{"q_offset": 0, **options})


def run(frontend, launch, arrays):
    """The outputs of a launch that was built on plain numbers."""
    return frontend.run(bound(launch.load(), frontend.dtype), arrays)


def normal(*shape, seed=0, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)
