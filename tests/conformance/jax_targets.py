"""Runs a case through JAX, under `jit` and `grad`, with every array an argument."""

import contextlib
import functools
import os
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.pallas import tpu as pltpu

import attnloom

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch and other workers share the GPU
JAX_HAS_GPU = torch.cuda.is_available() and jax.default_backend() == "gpu"
# The TPU interpreter's programs are long and run once.
QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK_TO_COMPILE["xla_cpu_use_fusion_emitters"] = False


def to_jax(tensor, device):
    array = tensor.float().numpy().astype(jnp.bfloat16) if tensor.dtype is torch.bfloat16 else tensor.numpy()
    return jax.device_put(array, device)


def to_torch(array):
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(np.array(array, np.float32)).bfloat16()
    return torch.from_numpy(np.array(array))


@dataclass(frozen=True)
class JaxTarget:
    backend: str
    platform: str = "cpu"
    device = "cpu"  # of the torch tensors that come and go

    def session(self):
        if self.backend == "tpu":
            return pltpu.force_tpu_interpret_mode()
        return contextlib.nullcontext()

    def run(self, options, arrays, cotangents):
        @functools.partial(jax.jit, compiler_options=QUICK_TO_COMPILE if self.backend == "tpu" else None)
        def differentiate(floats, others, cotangents):
            def function(floats):
                a = SimpleNamespace(**floats, **others)
                out, lse = attnloom.attention(a.q, a.k, a.v, **options(a, jnp), return_lse=True, backend=self.backend)
                results = {"out": out, "lse": lse}
                return {name: results[name] for name in cotangents}, results

            _, pull_back, results = jax.vjp(function, floats, has_aux=True)
            (found,) = pull_back({name: x.astype(results[name].dtype) for name, x in cotangents.items()})
            return results | {f"d_{name}": x for name, x in found.items()}

        floats = {name: x for name, x in arrays.items() if x.is_floating_point()}
        others = {name: x for name, x in arrays.items() if name not in floats}
        device = jax.devices(self.platform)[0]
        with jax.enable_x64(arrays["q"].dtype is torch.float64):
            given = jax.tree.map(lambda x: to_jax(x, device), (floats, others, cotangents))
            try:
                return jax.tree.map(to_torch, differentiate(*given))
            except attnloom.UnsupportedError as refusal:
                if self.backend == "tpu" and "at an index that depends on both" in str(refusal):
                    pytest.skip(str(refusal))
                raise

    def must_accept(self, dtype, dim, v_dim):
        if self.backend == "hopper":
            return dtype.itemsize == 2 and dim == v_dim and dim in (64, 128)
        return dtype != torch.float64 or self.backend == "portable"
