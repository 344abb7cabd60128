"""torch_xla: its tensors have no memory to read, so the JAX front end writes the call into their graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as runtime
from torch import Tensor
from torch_xla.core.xla_builder import call_jax

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.parallel import Parallel, mesh_axes, refuse_names
from attnloom.errors import UnsupportedError
from attnloom.frontends.jax.arrays import enable_x64
from attnloom.frontends.jax.primitives import on_portable
from attnloom.frontends.jax.sharding import hosted
from attnloom.frontends.torch import autograd
from attnloom.frontends.torch.tensors import Tensors


def attend(frontend: Tensors, call: Call, inputs: Inputs, parallel: Parallel) -> Result:
    if call.options.paging is not None:
        raise UnsupportedError("paged_attention takes no XLA tensors. Call it from JAX.")
    if runtime.device_type() != "TPU":  # torch_xla brings an XLA of its own, which cannot call our native kernels
        if call.options.backend not in (None, "portable"):
            raise UnsupportedError(f'backend="{call.options.backend}" cannot run in torch_xla here. Pass backend=None.')
        call = on_portable(call)
    if isinstance(parallel.order, Tensor):
        parallel = dataclasses.replace(parallel, order=frontend.to_numpy(parallel.order))
    job = hosted.Job(call.with_options(for_backward=True), parallel, _mesh(parallel))
    given: list[Any] = [*inputs[:4], *inputs.captures]
    q, k, v, sinks, *captures = (x.global_tensor if isinstance(x, spmd.XLAShardedTensor) else x for x in given)
    return autograd.attend(_ThroughJax(job), Inputs(q, k, v, sinks, tuple(captures)))


def _mesh(parallel: Parallel) -> Any:
    """A tensor's sharding is unknown until the graph is compiled, and this XLA cannot call back to ask us then."""
    mesh = spmd.get_global_mesh()
    names = {name for some in mesh_axes(parallel) for name in some}
    if not runtime.is_spmd() or mesh is None:
        refuse_names(parallel, "torch_xla has no global mesh. Call use_spmd() and set_global_mesh(mesh) first.")
        if runtime.is_spmd() and runtime.global_runtime_device_count() > 1:
            raise ValueError("In SPMD mode attention needs a mesh. Call set_global_mesh(mesh), and name its axes.")
        return None
    if (mesh.size() > 1 and not names) or not names <= set(mesh.axis_names or ()):
        raise ValueError(
            f"In SPMD mode, `parallel` must name the mesh axes that split q, from {mesh.axis_names}, but names "
            f"{sorted(names)}. For example: parallel=attnloom.Parallel(batch=..., heads=..., sequence=...)."
        )
    return mesh.get_jax_mesh()


@dataclasses.dataclass(frozen=True, slots=True)
class _ThroughJax:
    """JAX is told to keep 64-bit types, since the program's parameters must have the tensors' own."""

    job: hosted.Job

    @property
    def call(self) -> Call:
        return self.job.call

    def forward(self, inputs: Inputs) -> Result:
        with enable_x64(True):
            return Result(*call_jax(hosted.forward, (self.job, inputs)))

    def backward(
        self, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        autograd.refuse_second_derivative("on XLA tensors")
        job = dataclasses.replace(self.job, wanted=tuple(wanted))
        with enable_x64(True):
            return call_jax(hosted.backward, (job, inputs, result, cotangents))  # type: ignore[no-any-return]
