"""What a long run must not accumulate: compilations, memory and references to its tensors."""

import gc
import sys
import weakref

import pytest
import torch

import attnloom
from attnloom.backends import cpu
from attnloom.backends.gpu import compiler
from tests.conformance.targets import TORCH_TARGETS, TorchTarget, sampled


def step(target, number):
    """With a closure, ids and a learned array of its own. Gives weak references to all that it made."""
    q, k, v = (torch.randn(1, 1, 24, 64, device=target.device).bfloat16().requires_grad_() for _ in range(3))
    ids, gain = torch.randint(3, (24,), device=target.device), torch.ones(1, device=target.device, requires_grad=True)
    window = 5 + number % 4

    def mask(b, h, i, j):
        return (ids[i] == ids[j]) & (i - j < window)

    out = attnloom.attention(q, k, v, mask=mask, score=lambda s, b, h, i, j: s * gain[h], backend=target.backend)
    out.sum().backward()
    return [*map(weakref.ref, (q, k, v, ids, gain, gain.grad, mask, out))]


def holdings(target):
    gc.collect()
    sys._clear_type_cache()  # it holds on to a few thousand attribute names
    on_device = torch.cuda.memory_allocated() if target.device == "cuda" else 0
    return cpu.compilations() + compiler.compilations(), on_device, sys.getallocatedblocks()


@pytest.mark.parametrize("torch_target", sampled(TORCH_TARGETS, {"portable": 0.05, "triton": 0.05}), indirect=True)
def test_new_closures_and_ids_leave_nothing_behind(torch_target):
    steps = 4 if torch_target == TorchTarget("triton", "cpu") else 1000  # the interpreter is slow
    step(torch_target, 0)
    compiled = holdings(torch_target)[0]
    for number in range(4):
        step(torch_target, number)
    _, on_device, blocks = holdings(torch_target)
    for number in range(steps):
        references = step(torch_target, number)
    after = holdings(torch_target)
    assert after[:2] == (compiled, on_device)
    assert after[2] - blocks < 200
    assert [alive for reference in references if (alive := reference()) is not None] == []
