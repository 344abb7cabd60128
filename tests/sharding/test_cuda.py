"""The sharded paths on CUDA tensors: gloo ranks that share one card, and NCCL with a single rank."""

import functools

import pytest
import torch

from tests.gpu.support import needs_gpu
from tests.sharding.test_torch import conforms, join
from tests.sharding.workers import Workers

pytestmark = needs_gpu
SHARDINGS = {"blocks": ("s", "s"), "by heads": ("s", "s", "heads"), "heads": ("h", "h"), "only KV": ("-", "s")}


def join_on_the_card(*args, backend):
    torch.cuda.set_device(0)
    join(*args, backend)


@pytest.fixture(scope="module", params=[("gloo", 2), ("nccl", 1)], ids=["gloo", "nccl"])
def workers(request):
    backend, count = request.param
    found = Workers(count, functools.partial(join_on_the_card, backend=backend))
    yield found
    found.stop()


@pytest.mark.parametrize("name", SHARDINGS)
def test_conforms(workers, name):
    workers.run(conforms, "causal", "cuda", *SHARDINGS[name])
