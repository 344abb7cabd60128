"""The two passes as plain JAX functions, for a framework that runs JAX programs under an autograd of its own."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.call.parallel import Parallel, mesh_axes
from attnloom.frontends.jax import primitives
from attnloom.frontends.jax.primitives import Static
from attnloom.frontends.jax.sharding import meshes, specs, transpose
from attnloom.frontends.jax.sharding.device import OnDevice, Staged, show


@dataclass(frozen=True, slots=True)
class Job:
    """All of a call but its arrays, as a key. `parallel` names the axes of `mesh` that split them."""

    call: Call
    parallel: Parallel
    mesh: Any  # None on one device
    wanted: tuple[bool, ...] = ()  # whether the sinks and each capture need a gradient

    def _shard(self, inputs: Inputs) -> tuple[OnDevice, Inputs]:
        order = None if self.parallel.order is None else jax.numpy.asarray(self.parallel.order)
        static, survey, inputs = Staged(Static(self.call, False), self.parallel, order).checked(inputs, inputs)
        names, sizes = mesh_axes(self.parallel), {} if self.mesh is None else dict(self.mesh.shape)
        shard = specs.shard_for(static, survey, inputs, sizes, names, names.sequence)
        for noun, size, some in zip(
            ("batch entries", "heads", "queries", "keys"), shard.extent, (*names, names[2]), strict=True
        ):
            if size % shard.count(some):
                raise ValueError(
                    f"The {size} {noun} do not divide among the {shard.count(some)} devices of mesh axis "
                    f"{show(some)}. Pad them, and hide the padding with masks.padding."
                )
        return shard, inputs


def forward(job: Job, inputs: Inputs) -> Result:
    shard, inputs = job._shard(inputs)
    return shard.attend(inputs) if job.mesh is None else meshes.on_mesh(shard, inputs, job.mesh)


def backward(job: Job, inputs: Inputs, result: Result, cotangents: Cotangents) -> list[Array]:
    """To q, k, v, and those of the sinks and the captures that are wanted."""
    shard, inputs = job._shard(inputs)
    slots = tuple(slot for slot, is_wanted in enumerate(job.wanted[1:]) if is_wanted)
    of_inputs, rows = specs.input_specs(shard, inputs), specs.rows_spec(shard)
    of_gradients = transpose.differentiated(of_inputs, slots)
    body = functools.partial(transpose.backward, shard, slots=slots, of_inputs=of_inputs)
    if job.mesh is not None:
        body = jax.shard_map(
            body, mesh=job.mesh, in_specs=(of_inputs, rows, rows), out_specs=of_gradients, check_vma=False
        )
    found = list(body(inputs, result, cotangents))
    if job.wanted[0]:
        found.insert(3, primitives.sinks_gradient(shard.static, inputs, result, cotangents))
    return found
