"""Forward mode on every back end, against torch's forward mode through dense float64 attention."""

import dataclasses
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.autograd import forward_ad

import attnloom
from tests import oracle
from tests.conformance.cases import CASES
from tests.conformance.jax_targets import JaxTarget, to_torch
from tests.conformance.targets import TORCH_TARGETS
from tests.inspection.sample import pairs, placed, reference, widened

SHARED = dataclasses.replace(
    next(case for case in CASES if case.name == "relative-bias-then-softcap"), batches=(2, 1), lengths=(40, 40)
)


def tangent_of(jvp, function, arrays, tangents):
    def varied(some):
        return function(SimpleNamespace(**(arrays | some)))

    return jvp(varied, ({name: arrays[name] for name in tangents},), (tangents,))[1]


def dense_tangent(function, arrays, tangents):
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(arrays[name], x) for name, x in tangents.items()}
        found = [*map(forward_ad.unpack_dual, function(SimpleNamespace(**(arrays | duals))))]
    return [torch.zeros_like(x.primal) if x.tangent is None else x.tangent for x in found]


def check(target, case, names=None):
    arrays, _ = case.arrays()
    names = names or [name for name, x in arrays.items() if x.is_floating_point()]
    tangents = {name: torch.randn(arrays[name].shape).to(arrays[name].dtype) for name in names}
    is_jax = isinstance(target, JaxTarget)

    def fused(a):
        options = case.options(a, jnp if is_jax else torch)
        return attnloom.attention(a.q, a.k, a.v, **options, layout=case.layout, return_lse=True, backend=target.backend)

    def dense(a):
        return oracle.attention(a.q, a.k, a.v, **reference(case, a, torch), layout=case.layout)

    with target.session(), jax.enable_x64(case.dtype is torch.float64):
        try:
            got = tangent_of(
                jax.jvp if is_jax else torch.func.jvp, fused, *(placed(target, x) for x in (arrays, tangents))
            )
        except attnloom.UnsupportedError as refusal:
            if case.is_required and target.must_accept(case.dtype, *case.dims):
                raise
            pytest.skip(str(refusal))
    truth = dense_tangent(dense, widened(arrays), widened(tangents))
    plain = dense_tangent(dense, arrays, tangents)
    for name, x, *wanted in zip(("out", "lse"), got, truth, plain, strict=True):
        oracle.assert_as_good_as_plain(name, to_torch(x) if is_jax else x.cpu(), *wanted, case.dtype)


@pytest.mark.parametrize(
    ("target", "case"),
    pairs(
        cpu="listed-blocks dropout-f32 nan-where-hidden empty-5-0 segments-256-1",
        portable="sinks dropout-f32 nan-where-hidden",
        triton="dropout-f32 segments-256-1",
        jax_cpu="sinks",
        jax_portable="relative-bias-then-softcap",
        gpu="documents gqa sinks dropout alibi nan-where-hidden shared-kv listed-keys listed-tiles strided",
    ),
)
def test_matches_the_oracle(target, case):
    check(target, case)


@pytest.mark.parametrize("name", ["q", "k", "v", "table"])
@pytest.mark.parametrize("target", TORCH_TARGETS)
def test_one_tangent_alone(target, name):
    check(target, SHARED, [name])


@pytest.mark.parametrize("target", TORCH_TARGETS)
def test_an_array_that_only_the_mask_reads_moves_nothing(target):
    q, width = torch.randn(1, 1, 20, 64).to(target.device, torch.bfloat16), torch.tensor(3.5, device=target.device)

    def attend(width):
        return attnloom.attention(q, q, q, mask=lambda b, h, i, j: abs(i - j) < width, backend=target.backend)

    with target.session():
        assert not torch.func.jvp(attend, (width,), (width,))[1].any()


def test_the_meanflow_example_agrees_with_dense_attention(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["meanflow.py", "--steps", "10", "--length", "96"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/meanflow.py"), run_name="__main__")
    first, _, last = ([*map(float, x)] for x in re.findall(r"^ +\d+ +(\S+) +(\S+)$", capsys.readouterr().out, re.M))
    assert last[0] == pytest.approx(last[1], rel=1e-4)
    assert last[0] < 0.9 * first[0]
