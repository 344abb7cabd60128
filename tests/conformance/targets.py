"""The ways to run a case: a framework, a back end and a device. Arrays come and go as torch tensors on the CPU."""

import contextlib
import os
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton  # noqa: F401  (if first imported under TRITON_INTERPRET, it could compile nothing for other tests)

from tests.conformance.jax_targets import JAX_HAS_GPU, JaxTarget
from tests.conformance.routes import by_route

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)


def differentiate(function, arrays, cotangents):
    """{"out", "lse", "d_NAME" for each float array} of `function(namespace of arrays) -> (out, lse)`.

    `cotangents` has an entry for "out", for "lse" or for both.
    """
    arrays = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in arrays.items()}
    results = dict(zip(("out", "lse"), function(SimpleNamespace(**arrays)), strict=True))
    leaves = {name: x for name, x in arrays.items() if x.requires_grad}
    seeds = [x.to(results[name]) for name, x in cotangents.items()]
    found = torch.autograd.grad(
        [results[name] for name in cotangents], list(leaves.values()), seeds, materialize_grads=True
    )
    results |= {f"d_{name}": x for name, x in zip(leaves, found, strict=True)}
    return {name: x.detach().cpu() for name, x in results.items()}


@dataclass(frozen=True)
class TorchTarget:
    backend: str | None
    device: str = "cpu"
    route: str = "eager"

    def session(self):
        """Without a GPU, Triton's kernels run in its interpreter."""
        is_interpreted = self.backend == "triton" and self.device == "cpu"
        return mock.patch.dict(os.environ, TRITON_INTERPRET="1") if is_interpreted else contextlib.nullcontext()

    def run(self, options, arrays, cotangents):
        """`options(namespace of arrays, xp)` gives the call's keyword arguments. `arrays` includes q, k and v."""
        function = by_route(self.route, options, self.backend)
        return differentiate(function, {name: x.to(self.device) for name, x in arrays.items()}, cotangents)

    def must_accept(self, dtype, dim, v_dim):
        """Whether refusing an ordinary variant of this dtype and size is a failure."""
        if self.backend == "hopper":
            return dtype.itemsize == 2 and dim == v_dim and dim in (64, 128)
        return dtype != torch.float64 or self.backend == "portable"


_needs_hopper = [pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="needs an H100 or H200")]

TORCH_TARGETS = [
    pytest.param(TorchTarget("portable", "cuda" if HAS_GPU else "cpu"), id="portable"),
    pytest.param(TorchTarget("cpu"), id="cpu"),
    pytest.param(TorchTarget("triton", "cuda" if HAS_GPU else "cpu"), id="triton"),
    pytest.param(TorchTarget("hopper", "cuda"), id="hopper", marks=_needs_hopper),
]
_JAX_PLATFORM = "gpu" if JAX_HAS_GPU else "cpu"
_needs_jax_gpu = [pytest.mark.gpu, pytest.mark.skipif(not JAX_HAS_GPU, reason="needs a GPU that JAX can use")]

JAX_TARGETS = [
    pytest.param(JaxTarget("portable", _JAX_PLATFORM), id="jax-portable"),
    pytest.param(JaxTarget("cpu"), id="jax-cpu"),
    pytest.param(JaxTarget("tpu"), id="jax-tpu"),
    pytest.param(JaxTarget("triton", "gpu"), id="jax-triton", marks=_needs_jax_gpu),
    pytest.param(JaxTarget("hopper", "gpu"), id="jax-hopper", marks=_needs_jax_gpu + _needs_hopper),
]
TARGETS = [*TORCH_TARGETS, *JAX_TARGETS]


def sampled(targets, shares):
    """For a large grid: `shares` says, by a target's id, how much of it runs. On a GPU, all of it does."""
    marks = {name: [] if HAS_GPU else [pytest.mark.sampled(share)] for name, share in shares.items()}
    return [pytest.param(*x.values, id=x.id, marks=[*x.marks, *marks.get(x.id, ())]) for x in targets]
