"""Attention on a mesh. However a sharding becomes known, each device ends up attending to its share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Inputs
from attnloom.call.parallel import mesh_axes
from attnloom.frontends.jax import primitives
from attnloom.frontends.jax.sharding import meshes
from attnloom.frontends.jax.sharding.automatic import Partitioner
from attnloom.frontends.jax.sharding.device import Staged

__all__ = ["Staged", "forward", "statistics"]


def forward(staged: Staged, inputs: Inputs) -> Result:
    if any(mesh_axes(staged.parallel)):
        return meshes.manual(staged, inputs)
    if (mesh := _explicit_mesh(inputs)) is not None:
        return meshes.explicit(staged, inputs, mesh)
    static, survey, inputs = staged.checked(inputs, inputs)
    return primitives.forward(static._replace(partitioner=Partitioner(survey)), inputs)


def statistics(staged: Staged, inputs: Inputs) -> Sequence[jax.Array]:
    if (mesh := _explicit_mesh(inputs)) is not None:
        return meshes.explicit_statistics(staged, inputs, mesh)
    static, survey, inputs = staged.checked(inputs, inputs)
    return primitives.bind(primitives.STATISTICS, static._replace(partitioner=Partitioner(survey)), (inputs,))


def _explicit_mesh(inputs: Inputs) -> Any:
    mesh = max((jax.typeof(x).sharding.mesh for x in inputs[:3]), key=lambda mesh: len(mesh.axis_names))
    return mesh if mesh.explicit_axes and all(mesh.shape[name] == 1 for name in mesh.auto_axes) else None
