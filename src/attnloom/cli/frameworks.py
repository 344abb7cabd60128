"""Making arrays and taking gradients in each framework, for the commands."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from attnloom.arrays import NUMPY, AnyArray

Function = Callable[..., AnyArray]


class Numpy:
    """A framework and one of its devices. Creating one imports the framework."""

    has_gradients = False

    def __init__(self, device: str = "cpu") -> None:
        self.device = device
        self.version: str = np.__version__

    def devices(self) -> dict[str, tuple[str, str]]:
        """For each device, by the name that selects it: its kind as back ends know it, and its model."""
        return {"cpu": ("cpu", "")}

    def array(self, values: np.ndarray, dtype: str | None = None) -> AnyArray:
        return values.astype(NUMPY.dtype(dtype) if dtype else values.dtype)

    def compiled(self, function: Function) -> Function:
        return function

    def with_gradients(self, function: Function) -> Callable[..., Sequence[AnyArray]]:
        """`(d_out, q, k, v) -> (out, d_q, d_k, d_v)`"""
        return lambda d_out, *qkv: (function(*qkv),)

    def wait(self, results: Any) -> None:
        """Until the device has computed them."""


class Torch(Numpy):
    has_gradients = True

    def __init__(self, device: str = "cpu") -> None:
        import torch

        self.torch, self.device, self.version = torch, device, torch.__version__

    def devices(self) -> dict[str, tuple[str, str]]:
        found = super().devices()
        if self.torch.cuda.is_available():
            kind = "hip" if self.torch.version.hip else "cuda"
            models = {self.torch.cuda.get_device_name(i): i for i in reversed(range(self.torch.cuda.device_count()))}
            found |= {f"cuda:{i}": (kind, model) for model, i in models.items()}  # one of each model
        elif accelerator := self.torch.accelerator.current_accelerator(check_available=True):
            found[accelerator.type] = (accelerator.type, "")
        return found

    def array(self, values: np.ndarray, dtype: str | None = None) -> AnyArray:
        return self.torch.from_numpy(values).to(dtype=getattr(self.torch, dtype) if dtype else None).to(self.device)

    def with_gradients(self, function: Function) -> Callable[..., Sequence[AnyArray]]:
        def both(d_out: AnyArray, *qkv: AnyArray) -> Sequence[AnyArray]:
            leaves = [x.detach().requires_grad_() for x in qkv]
            out = function(*leaves)
            return out, *self.torch.autograd.grad(out, leaves, d_out)

        return both

    def wait(self, results: Any) -> None:
        if self.device != "cpu":
            self.torch.accelerator.synchronize(self.device)


class Jax(Numpy):
    has_gradients = True

    def __init__(self, device: str = "cpu") -> None:
        import jax

        self.jax, self.device, self.version = jax, device, jax.__version__

    def devices(self) -> dict[str, tuple[str, str]]:
        first = self.jax.devices()[0]
        kind = first.platform if first.platform != "gpu" else "hip" if "rocm" in str(first).lower() else "cuda"
        return {first.platform: (kind, first.device_kind)} | super().devices()

    def array(self, values: np.ndarray, dtype: str | None = None) -> AnyArray:
        return self.jax.device_put(super().array(values, dtype), self.jax.devices(self.device)[0])

    def compiled(self, function: Function) -> Function:
        return self.jax.jit(function)

    def with_gradients(self, function: Function) -> Callable[..., Sequence[AnyArray]]:
        def both(d_out: AnyArray, *qkv: AnyArray) -> Sequence[AnyArray]:
            out, pull = self.jax.vjp(function, *qkv)
            return out, *pull(d_out)

        return self.jax.jit(both)

    def wait(self, results: Any) -> None:
        self.jax.block_until_ready(results)


FRAMEWORKS: dict[str, type[Numpy]] = {"numpy": Numpy, "torch": Torch, "jax": Jax}


def installed() -> list[str]:
    return [name for name in FRAMEWORKS if importlib.util.find_spec(name)]
