"""Calls whose sharding is known while tracing: explicit sharding, and the inside of the caller's `shard_map`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from attnloom.backends.protocol import Result
from attnloom.call.arguments import Inputs
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, MeshAxes, mesh_axes
from attnloom.frontends.jax.primitives import varying_axes
from attnloom.frontends.jax.sharding import gathered, specs
from attnloom.frontends.jax.sharding.device import OnDevice, Staged, show
from attnloom.sharding.parts import followers
from attnloom.sharding.shard import check_splits


def on_mesh(shard: OnDevice, inputs: Inputs, mesh: Any) -> Result:
    """Run a call on whole arrays in a `shard_map` of our own, whose transpose sums the gradients of shared arrays."""
    return _mapped(OnDevice.attend, shard, inputs, mesh, specs.rows_spec(shard))  # type: ignore[no-any-return]


def _mapped(body: Callable[..., Any], shard: OnDevice, inputs: Inputs, mesh: Any, of_results: Any) -> Any:
    mapped = jax.shard_map(
        functools.partial(body, shard),
        mesh=mesh,
        in_specs=(specs.input_specs(shard, inputs),),
        out_specs=of_results,
        axis_names=frozenset(mesh.axis_names) - frozenset(jax.sharding.get_abstract_mesh().manual_axes),
    )
    return mapped(inputs)


def explicit(staged: Staged, inputs: Inputs, mesh: Any) -> Result:
    static, survey, inputs = staged.checked(inputs, inputs)
    kinds, sizes = jax.tree.map(jax.typeof, inputs), dict(mesh.shape)
    of_q, of_k, of_v = (specs.by_axis(name, x, static, sizes) for name, x in zip("qkv", kinds, strict=False))
    shard = specs.shard_for(static, survey, inputs, sizes, of_q, of_k.sequence or of_v.sequence)
    is_decoding = not of_q.sequence and specs.used_axes(of_q).isdisjoint(shard.kv.sequence)
    check_splits(static.call, of_q, of_k, show)
    allowed = shard.kv if is_decoding else shard.kv._replace(sequence=of_q.sequence)
    for name, given in ("k", of_k), ("v", of_v):
        for role, names, wanted in zip(ByAxis._fields, given, allowed, strict=True):
            if names != wanted[: len(names)]:
                raise ValueError(
                    f"{name} has its {role} sharded over mesh axis {show(names)}, but q is sharded as "
                    f"{kinds.q.sharding.spec}. Reshard k and v to that, or replicate them."
                )
    return on_mesh(shard, _resharded(shard, inputs, mesh), mesh)


def explicit_statistics(staged: Staged, inputs: Inputs, mesh: Any) -> list[jax.Array]:
    """Each device gets all the keys that its queries may see."""
    static, survey, inputs = staged.checked(inputs, inputs)
    of_q = specs.by_axis("q", jax.typeof(inputs.q), static, dict(mesh.shape))
    shard = specs.shard_for(static, survey, inputs, dict(mesh.shape), of_q, ())
    return [*_mapped(gathered.statistics, shard, _resharded(shard, inputs, mesh), mesh, specs.statistics_specs(shard))]


def _resharded(shard: OnDevice, inputs: Inputs, mesh: Any) -> Inputs:
    specs.check_captures(shard, jax.tree.map(jax.typeof, inputs))
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs.input_specs(shard, inputs))
    return jax.sharding.reshard(inputs, shardings)  # type: ignore[no-any-return]


def manual(staged: Staged, inputs: Inputs) -> Result:
    """The arrays are shards, and `parallel` says of what. Sinks and captures are whole, or split as q is."""
    call, mesh = staged.static.call, jax.sharding.get_abstract_mesh()
    layout, sizes = call.options.layout, dict(mesh.shape)
    of_q, of_kv = _named_axes(staged, inputs, mesh.manual_axes)

    def whole(array: Any, names: Sequence[MeshAxes]) -> Any:
        counts = [math.prod(sizes[name] for name in some) for some in names] + [1] * array.ndim
        return jax.ShapeDtypeStruct(
            [size * count for size, count in zip(array.shape, counts, strict=False)], array.dtype
        )

    own = Extent.of(layout, (*inputs.q.shape, 1, 1, 1), (0, 0, 0))  # a wrong rank is reported below
    kept = tuple(followers(call, [x.shape for x in inputs.captures], own, staged.with_order()))
    led = {(slot, axis): of_q[leader] for slot, axis, leader in kept}
    sinks = inputs.sinks
    has_own_sinks = sinks is not None and sinks.shape == (own.heads,)
    k, v = (whole(x, layout.swap(of_kv._replace(batch=()) if x.shape[:1] == (1,) else of_kv)) for x in inputs[1:3])
    captures = (whole(x, [led.get((slot, i), ()) for i in range(x.ndim)]) for slot, x in enumerate(inputs.captures))
    q = whole(inputs.q, layout.swap(of_q))
    shapes = Inputs(q, k, v, whole(sinks, [of_q.heads]) if has_own_sinks else sinks, tuple(captures))

    static, survey, inputs = staged.checked(inputs, shapes)
    extent = Extent(survey.batch, survey.heads, survey.queries.length, survey.keys.length)
    shard = OnDevice(static, survey, extent, layout.swap(k.shape)[1], sizes, of_q, of_kv, kept)
    if sinks is not None and not has_own_sinks:
        inputs = inputs._replace(sinks=sinks.reshape(-1, own.heads)[lax.axis_index(of_q.heads)])
    return shard.attend(inputs)


def _named_axes(staged: Staged, inputs: Inputs, manual_axes: MeshAxes) -> tuple[ByAxis[MeshAxes], ByAxis[MeshAxes]]:
    """Of q, and of k and v. Both are as named, unless `shard_map` has on record that just one of them varies."""
    named = mesh_axes(staged.parallel)
    for role, names in named._asdict().items():
        if strange := tuple(name for name in names if name not in manual_axes):
            raise ValueError(
                f"parallel names the mesh axis {show(strange)} for `{role}`, but the call is not inside a "
                "shard_map over that axis. Outside one, sharded arrays need no names."
            )
    q_varies, kv_varies = varying_axes(inputs.q), varying_axes(inputs.k) | varying_axes(inputs.v)
    of_kv = ByAxis(*(tuple(name for name in some if name in kv_varies or name not in q_varies) for some in named))
    if of_kv.heads != named.heads[: len(of_kv.heads)] or of_kv.sequence not in ((), named.sequence):
        raise ValueError(
            f"k and v are split over only some of the mesh axes {show(named.heads + named.sequence)}. "
            "Split their tokens over all the sequence's axes or none, and their heads over the first of the heads'."
        )
    is_decoding = kv_varies.issuperset(named.sequence) and q_varies.isdisjoint(named.sequence)
    return named._replace(sequence=()) if is_decoding else named, of_kv
