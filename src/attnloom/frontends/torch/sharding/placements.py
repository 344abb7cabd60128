"""What a call's placements mean: which mesh axes split the batch, the heads and the tokens."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from attnloom.call.arguments import Call
from attnloom.call.parallel import ByAxis
from attnloom.call.problem import Layout
from attnloom.schedule.splits import shard
from attnloom.sharding.shard import by_axis, check_splits

MeshDims = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Arrangement:
    """The mesh dims that split each axis of q, and of k and v. A dim of size 1 splits nothing."""

    mesh: DeviceMesh
    layout: Layout
    q: ByAxis[MeshDims]
    kv: ByAxis[MeshDims]

    @staticmethod
    def of(q: DTensor, k: DTensor, v: DTensor, call: Call) -> Arrangement:
        mesh, layout = q.device_mesh, call.options.layout
        of_q, of_k, of_v = (_by_axis(name, x, mesh, layout) for name, x in zip("qkv", (q, k, v), strict=True))
        if of_k != of_v:
            raise ValueError(f"k has placements {k.placements} but v has {v.placements}. Redistribute one of them.")
        found = Arrangement(mesh, layout, of_q, of_k)
        check_splits(call, of_q, of_k, functools.partial(axis_names, mesh))
        for role, q_dims, kv_dims in zip(ByAxis._fields, of_q, of_k, strict=True):
            is_decoding = role == "sequence" and not q_dims and not set(kv_dims) & set(itertools.chain(*of_q))
            if kv_dims and kv_dims != q_dims and not is_decoding:
                raise ValueError(
                    f"k and v have their {role} sharded over mesh axis {axis_names(mesh, kv_dims)}, but q has "
                    f"placements {q.placements}. Redistribute k and v to those, or replicate them."
                )
        if len(dims := of_q.sequence or of_k.sequence) > 1:
            raise ValueError(
                f"The sequence is sharded over the mesh axes {axis_names(mesh, dims)}, but can be over just one. "
                "Build the mesh with those axes as one."
            )
        if of_k.batch and not q.shape[0] == k.shape[0] == v.shape[0]:
            raise ValueError(
                f"k and v are shared by the batch, but their batch axis is sharded over mesh axis "
                f"{axis_names(mesh, of_k.batch)}. Replicate them there."
            )
        return found

    @property
    def active(self) -> MeshDims:
        """The dims along which ranks do different work."""
        return tuple(sorted({*itertools.chain(*self.q, *self.kv)}))

    @property
    def axes(self) -> ByAxis[int]:
        """Where each axis is in q, k, v and the results."""
        return ByAxis(*self.layout.swap((0, 1, 2)))

    def groups(self, dims: Sequence[int]) -> list[ProcessGroup]:
        return [self.mesh.get_group(dim) for dim in dims]

    def owned(self, dims: MeshDims, size: int) -> range:
        """This rank's share of an axis."""
        whole = range(size)
        for dim in dims:
            whole = shard(whole, self.mesh.size(dim), self.mesh.get_local_rank(dim))
        return whole

    def shares(self, dims: MeshDims, size: int) -> list[range]:
        """Every rank's share of an axis."""
        found = [range(size)]
        for ranks in map(self.mesh.size, dims):
            found = [shard(whole, ranks, rank) for whole in found for rank in range(ranks)]
        return found

    def check_local(self, name: str, array: DTensor) -> None:
        """`from_local` takes a shard's shape on trust."""
        dims, local = sharded_dims(name, array, self.mesh), tuple(array._local_tensor.shape)
        wanted = tuple(len(self.owned(dims[axis], size)) for axis, size in enumerate(array.shape))
        if local != wanted:
            raise ValueError(
                f"{name} has the global shape {tuple(array.shape)}, so this rank's shard must have shape {wanted}, "
                f"but it has {local}. Cut uneven axes as torch.chunk does."
            )


def axis_names(mesh: DeviceMesh, dims: Sequence[int]) -> str:
    return " and ".join(repr(mesh.mesh_dim_names[dim] if mesh.mesh_dim_names else dim) for dim in dims)


def sharded_dims(name: str, array: Tensor, mesh: DeviceMesh) -> list[MeshDims]:
    """For each axis of the array, the mesh dims that split it."""
    found: list[MeshDims] = [()] * array.ndim
    if not isinstance(array, DTensor):
        return found
    if array.device_mesh != mesh:
        raise ValueError(f"{name} is on the mesh {array.device_mesh}, but q is on {mesh}. Put them on one mesh.")
    for dim, placement in enumerate(array.placements):
        if placement.is_replicate() or mesh.size(dim) == 1:
            continue
        if type(placement) is not Shard:  # a pending sum, or the interleaving that a flattened view leaves
            raise ValueError(
                f"{name} has the placement {placement!r} on mesh axis {axis_names(mesh, [dim])}, which attention "
                "cannot run on. Redistribute it to Shard or Replicate."
            )
        if not _ascends(mesh, dim):
            raise ValueError(
                f"{name} is sharded over mesh axis {axis_names(mesh, [dim])}, whose ranks {mesh.mesh.tolist()} do not "
                "ascend. torch cuts such a tensor in the mesh's order but gathers it in the ranks', so a shard's place "
                "is ambiguous. Build the mesh with ascending ranks."
            )
        found[placement.dim] += (dim,)
    return found


def _by_axis(name: str, array: Tensor, mesh: DeviceMesh, layout: Layout) -> ByAxis[MeshDims]:
    if not isinstance(array, DTensor):
        raise TypeError(f"q is a DTensor but {name} is a plain tensor. Wrap it with DTensor.from_local.")
    return by_axis(name, sharded_dims(name, array, mesh), layout, functools.partial(axis_names, mesh))


@functools.lru_cache(maxsize=64)
def _ascends(mesh: DeviceMesh, dim: int) -> bool:
    return bool((np.diff(mesh.mesh.tolist(), axis=dim) > 0).all())
