"""What a sharded call needs to be told, beyond what its arrays say."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from attnloom.arrays import AnyArray, library_of
from attnloom.expr.nodes import Type
from attnloom.expr.stock import array_argument

T = TypeVar("T")
MeshAxes = tuple[str, ...]


class ByAxis(NamedTuple, Generic[T]):
    """Something for each axis of attention that can be sharded."""

    batch: T
    heads: T
    sequence: T


@dataclass(frozen=True, kw_only=True, eq=False)
class Parallel:
    """How a call is spread over devices. DTensors and sharded JAX arrays need it only to change a default.

    Attributes:
        batch: The mesh axis, or axes from major to minor, that the batch is split over. Axes are named only where the
            arrays cannot tell: inside `jax.shard_map`, and for torch_xla.
        heads: The same for the heads.
        sequence: The same for the tokens.
        exchange: What travels when the tokens are split. With `"blocks"`, queries stay and fetch the keys and values
            that they see. With `"heads"`, an all-to-all gives each rank all the tokens of some heads.
        order: The original index of each token of q, k and v, as `attnloom.balance` gives it. Masks, scores and dropout
            see the original positions, so the arrays that they read stay in the original order.
    """

    batch: str | MeshAxes = ()
    heads: str | MeshAxes = ()
    sequence: str | MeshAxes = ()
    exchange: Literal["blocks", "heads"] = "blocks"
    order: AnyArray | None = None
    _key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        named = [name for axes in mesh_axes(self) for name in axes]
        if len(set(named)) != len(named):
            raise ValueError(f"A mesh axis can split just one of batch, heads and sequence, once, but got {named}.")
        if self.exchange not in ("blocks", "heads"):
            raise ValueError(f'exchange must be "blocks" or "heads", but is {self.exchange!r}.')
        if self.order is not None:
            object.__setattr__(self, "order", _permutation(self.order))
        content = None if self.order is None else id(self.order)
        if isinstance(self.order, np.ndarray):
            content = int.from_bytes(hashlib.sha256(self.order.data).digest()[:16])
        object.__setattr__(self, "_key", (mesh_axes(self), self.exchange, content))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Parallel) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def mesh_axes(parallel: Parallel) -> ByAxis[MeshAxes]:
    found = []
    for role in ByAxis._fields:
        given = getattr(parallel, role)
        names = (given,) if isinstance(given, str) else given
        if not isinstance(names, tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"{role} must be the name of a mesh axis or a tuple of names, but is {given!r}.")
        found.append(names)
    return ByAxis(*found)


DEFAULT = Parallel()


def refuse_names(parallel: Parallel, why: str) -> None:
    for role, names in mesh_axes(parallel)._asdict().items():
        if names:
            raise ValueError(f"parallel names the mesh axis {names[0]!r} for `{role}`, but {why}")


def check_order(parallel: Parallel, q_len: int, kv_len: int) -> None:
    if parallel.order is not None and not len(parallel.order) == q_len == kv_len:
        raise ValueError(
            f"parallel.order has {len(parallel.order)} tokens, but the call has {q_len} queries and {kv_len} keys on "
            "all ranks together. An order serves calls whose queries and keys are the same tokens; check the layout."
        )


def _permutation(given: AnyArray) -> AnyArray:
    """A checked copy on the host. An order that is being traced has no values to check."""
    order = array_argument("order", given, Type.INT, {1: "[token]"})
    library = library_of(order)
    if not library.can_inspect([order]):
        return library.cast(order, "int32")
    order = library.to_numpy(order)
    is_present = np.zeros(len(order), bool)
    is_present[order[(order >= 0) & (order < len(order))]] = True
    if not is_present.all():
        raise ValueError(f"order must hold each of 0 to {len(order) - 1} once, but lacks {is_present.argmin()}.")
    order = order.astype(np.int32)
    order.flags.writeable = False
    return order
