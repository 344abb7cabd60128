"""torch_xla: its tensors have no memory to read, so the JAX front end writes the call into their graph."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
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
from attnloom.frontends.torch.operators import in_places
from attnloom.frontends.torch.tensors import Tensors


def attend(frontend: Tensors, call: Call, inputs: Inputs, parallel: Parallel) -> tuple[Tensor, Tensor]:
    if call.options.paging is not None:
        raise UnsupportedError("paged_attention takes no XLA tensors. Call it from JAX.")
    if runtime.device_type() != "TPU":  # torch_xla brings an XLA of its own, which cannot call our native kernels
        if call.options.backend not in (None, "portable"):
            raise UnsupportedError(f'backend="{call.options.backend}" cannot run in torch_xla here. Pass backend=None.')
        call = on_portable(call)
    if isinstance(parallel.order, Tensor):
        parallel = dataclasses.replace(parallel, order=frontend.to_numpy(parallel.order))
    job = hosted.Job(call, frontend.settings(inputs.q), parallel, _mesh(parallel))
    given: list[Any] = [*inputs[:4], *inputs.captures]
    q, k, v, sinks, *captures = (x.global_tensor if isinstance(x, spmd.XLAShardedTensor) else x for x in given)
    return _Attend.apply(job, q, k, v, sinks, *(x.clone() for x in captures))  # type: ignore[no-any-return,no-untyped-call]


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


class _Attend(torch.autograd.Function):
    """JAX is told to keep 64-bit types, since the program's parameters must have the tensors' own."""

    @staticmethod
    def forward(ctx: Any, job: hosted.Job, *arrays: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, sinks, *captures = arrays
        with enable_x64(True):
            out, lse, (residual,) = call_jax(hosted.forward, (job, Inputs(q, k, v, sinks, tuple(captures))))
        ctx.job = job
        ctx.save_for_backward(out, lse, residual, *arrays)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, residual, q, k, v, sinks, *captures = ctx.saved_tensors
        job = dataclasses.replace(ctx.job, wanted=ctx.needs_input_grad[4:])
        arrays = Inputs(q, k, v, sinks, tuple(captures)), Result(out, lse, (residual,)), Cotangents(d_out, d_lse)
        with enable_x64(True):
            return None, *in_places(call_jax(hosted.backward, (job, *arrays)), job.wanted)
