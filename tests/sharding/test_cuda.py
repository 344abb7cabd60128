"""The sharded paths on CUDA tensors: gloo ranks that share one card, and NCCL with a single rank."""

import functools

import pytest
import torch

from tests.gpu.support import needs_gpu
from tests.sharding.cases import PACKED
from tests.sharding.test_torch import BALANCED, BY_HEADS, join, same_as_one_device
from tests.sharding.workers import Workers

pytestmark = needs_gpu
SHARDINGS = {
    "blocks": ("s", {}),
    "by heads": ("s", BY_HEADS),
    "balanced": ("s", BALANCED),
    "heads": ("h", {}),
    "only KV": ("-", {"kv": "s"}),
}


def join_on_the_card(*args, backend):
    torch.cuda.set_device(0)
    join(*args, backend)


@pytest.fixture(scope="module", params=[("gloo", 2), ("cpu:gloo,cuda:nccl", 1)], ids=["gloo", "nccl"])
def workers(request):
    backend, count = request.param
    found = Workers(count, functools.partial(join_on_the_card, backend=backend))
    yield found
    found.stop()


@pytest.mark.parametrize("name", SHARDINGS)
def test_same_as_one_device(workers, name):
    if name == "balanced" and workers.count == 1:
        pytest.skip("one rank has nothing to balance")
    letters, how = SHARDINGS[name]
    on_the_card = {"device": "cuda", "dtype": torch.bfloat16}
    workers.run(same_as_one_device, PACKED.but(length=1100), (workers.count,), letters, how | on_the_card)
