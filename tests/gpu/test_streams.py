"""Graphs, streams and threads, on a real GPU and on each of its back ends."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnloom
from attnloom import masks
from tests.conformance.targets import HAS_HOPPER
from tests.gpu.support import needs_gpu, normal

pytestmark = needs_gpu
LENGTH = 1500


@pytest.fixture(params=["triton", pytest.param("hopper", marks=pytest.mark.skipif(not HAS_HOPPER, reason="no H100"))])
def step(request):
    """A function from document ids to the output and gradients."""
    arrays = normal(4, 2, 4, LENGTH, 64)

    def run(ids, mask=None):
        q, k, v = (x.detach().requires_grad_() for x in arrays[:3])
        mask = masks.documents(ids) & masks.causal() if mask is None else mask
        out = attnloom.attention(q, k, v, mask=mask, deterministic=True, backend=request.param)
        return torch.stack([out.detach(), *torch.autograd.grad(out, (q, k, v), arrays[3])])

    return run


def documents(size):
    return torch.arange(2 * LENGTH, device="cuda").view(2, LENGTH) // size


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_graph_replays_with_new_ids(step, is_frozen):
    def run():
        return step(ids, (masks.documents(ids) & masks.causal()).frozen() if is_frozen else None)

    ids, graph = documents(100), torch.cuda.CUDAGraph()
    before = run()
    with torch.cuda.graph(graph):
        replayed = run()
    for size in (700, 33):
        ids.copy_(documents(size))
        graph.replay()
        assert torch.equal(replayed, step(documents(size)))
        assert not torch.equal(replayed, before)


def test_no_call_waits_for_the_device(step):
    ids = documents(200)
    step(ids)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)  # about a second
    woken = torch.cuda.Event()
    woken.record()
    step(ids)
    assert not woken.query()
    torch.cuda.synchronize()


def test_threads_on_their_own_streams_do_not_disturb_each_other(step):
    ids = [documents(size) for size in (50, 300, 900, 3000)]
    wanted = [step(x) for x in ids]
    torch.cuda.synchronize()

    def repeat(own_ids, own_wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(found, own_wanted) for found in [step(own_ids) for _ in range(20)])

    with ThreadPoolExecutor(len(ids)) as pool:
        assert all(pool.map(repeat, ids, wanted))


def test_a_frozen_mask_is_safe_on_a_second_stream(step):
    ids = documents(123)
    frozen, wanted = (masks.documents(ids) & masks.causal()).frozen(), step(ids)
    torch.cuda.synchronize()
    found = []
    for delay in (200_000_000, 1):  # the first stream's schedule does not exist yet when the second runs
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(delay)
            found.append(step(ids, frozen))
    torch.cuda.synchronize()
    assert all(torch.equal(x, wanted) for x in found)


@pytest.mark.parametrize("way", ["context", "stream"])
def test_a_green_context_orders_the_kernels_with_its_other_work(step, way):
    """It has a few of the multiprocessors, so most of a persistent kernel's programs start only once others end."""
    ids, wanted = documents(100), step(documents(700))
    later, green = documents(700), torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        if way == "context":
            green.set_context()
            stack.callback(green.pop_context)
            # Autograd's own thread would lack the context, and even torch's gradients are then out of order.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        else:
            stack.enter_context(torch.cuda.stream(green.Stream()))
        step(ids)  # which loads all that the next call needs, and so spares it a wait for the device
        torch.cuda._sleep(400_000_000)
        ids.copy_(later)
        found = step(ids).cpu()
    assert torch.equal(found, wanted.cpu())
