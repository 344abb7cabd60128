"""`statistics` on every back end, against the weights of dense float64 attention."""

import dataclasses
import functools
import importlib
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests import oracle
from tests.conformance.jax_targets import JaxTarget, to_torch
from tests.conformance.targets import TORCH_TARGETS
from tests.inspection.sample import pairs, placed, reference, widened

MODULE = importlib.import_module("attnloom.inspection.statistics")


def dense(q, k, layout="bhsd", **options):
    swap = (lambda x: x) if layout == "bhsd" else (lambda x: x.transpose(1, 2))
    q, k = swap(q), swap(k)
    weights, lse = oracle.attention(q, k, torch.eye(k.shape[2], dtype=q.dtype).expand(*k.shape[:3], -1), **options)
    largest = torch.nn.functional.pad(weights, (0, 1)).amax(-1)
    return [swap(x) for x in (largest.log() + lse, -torch.xlogy(weights, weights).sum(-1), weights.sum(-2))]


def fields(found):
    return [getattr(found, field.name) for field in dataclasses.fields(found)]


def assert_close(found, wanted, tolerance=2e-5):
    for x, y in zip(fields(found), wanted, strict=True):
        x = x.cpu() if torch.is_tensor(x) else to_torch(x)
        torch.testing.assert_close(x, y.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


def use(target, monkeypatch):
    monkeypatch.setattr(MODULE, "parse", functools.partial(MODULE.parse, backend=target.backend))
    return target.session()


def without_dropout(options):
    return {name: x for name, x in options.items() if name not in ("dropout", "seed")}


@pytest.mark.parametrize(
    ("target", "case"),
    pairs(
        cpu="sinks listed-blocks empty-5-0 empty-0-5",
        portable="sinks",
        triton="sinks",
        jax_cpu="sinks",
        jax_portable="sinks",
        gpu="documents gqa sinks softcap alibi band-empty-rows shared-kv listed-keys listed-tiles strided",
    ),
)
def test_matches_the_oracle(target, case, monkeypatch):
    arrays, _ = case.arrays()
    with use(target, monkeypatch), jax.enable_x64(case.dtype is torch.float64):
        a = SimpleNamespace(**placed(target, arrays))
        options = without_dropout(case.options(a, jnp if isinstance(target, JaxTarget) else torch))
        try:
            found = attnloom.statistics(a.q, a.k, **options, layout=case.layout)
        except attnloom.UnsupportedError as refusal:
            if case.is_required and target.must_accept(case.dtype, *case.dims):
                raise
            pytest.skip(str(refusal))
    a = SimpleNamespace(**widened(arrays))
    wanted = dense(a.q, a.k, **without_dropout(reference(case, a, torch)), layout=case.layout)
    # With 16-bit inputs, a GPU's tanh has 11 bits, here as in attention.
    assert_close(found, wanted, 2e-3 if "softcap" in case.name and case.dtype.itemsize == 2 else 1e-4)


@pytest.mark.parametrize("target", TORCH_TARGETS)
def test_huge_biases_and_a_nan(target, monkeypatch):
    q, bias = torch.zeros(1, 2, 4, 64, dtype=torch.bfloat16, device=target.device), torch.zeros(2, 4, 4)
    lowest = torch.finfo(torch.float32).min
    bias[0, 0], bias[0, 1, 1:], bias[0, 2], bias[0, 3, 2], bias[1, 2, 1] = lowest, lowest, -math.inf, 1e30, math.nan
    with use(target, monkeypatch):
        found = attnloom.statistics(q, q, score=scores.bias(bias.to(q.device)))
    nan, log4 = math.nan, math.log(4)
    wanted = [[lowest, 0, -math.inf, 1e30], [0, 0, nan, 0]], [[log4, 0, 0, 0], [log4, log4, nan, log4]]
    assert_close(found, torch.tensor([*wanted, [[1.25, 0.25, 1.25, 0.25], [nan] * 4]])[:, None])


def test_every_framework_and_its_transforms():
    q, k, sinks = torch.randn(3, 1, 4, 20, 8), torch.randn(1, 2, 30, 8), torch.randn(4, requires_grad=True)

    def summarise(q, k, sinks):
        return attnloom.statistics(q, k, mask=masks.causal(), q_offset=-2, sinks=sinks, layout="bhsd")

    each = [dense(x, k, mask=lambda b, h, i, j: j <= i, q_offset=-2, sinks=sinks.detach()) for x in q]
    stacked, arrays = [torch.stack(x) for x in zip(*each, strict=True)], [x.detach().numpy() for x in (q, k, sinks)]
    found = summarise(q[0].requires_grad_(), k, sinks)
    assert not any(x.requires_grad for x in fields(found))
    assert_close(found, each[0])
    assert_close(summarise(arrays[0][0], *arrays[1:]), each[0])
    assert_close(torch.compile(summarise, fullgraph=True, backend="aot_eager", dynamic=True)(q[0], k, sinks), each[0])
    assert_close(torch.vmap(summarise, (0, None, None))(q, k, sinks), stacked)
    assert_close(jax.jit(jax.vmap(summarise, (0, None, None)))(*arrays), stacked)
    gradient = jax.grad(lambda q: summarise(q, *map(jnp.asarray, arrays[1:])).entropy.sum())(arrays[0][0])
    assert not np.any(gradient)


def test_the_threads_do_not_change_the_bits():
    q, before = torch.randn(1, 1, 700, 8), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        first, second = (attnloom.statistics(q, q, mask=masks.causal()) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, fields(first), fields(second)))
    assert first.key_mass.sum().item() == pytest.approx(700)
