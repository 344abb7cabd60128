"""Under plain `jit`, only the compiler knows how the arrays are sharded. It asks, through `custom_partitioning`.

This happens while a primitive is lowered, when `grad` and `vmap`, which `custom_partitioning` lacks, are over.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.custom_partitioning import _sharding_callbacks
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding, PartitionSpec

from attnloom.call.arguments import Inputs, Setting
from attnloom.call.checks import Extent
from attnloom.call.parallel import ByAxis, MeshAxes
from attnloom.call.stored import Stored
from attnloom.errors import UnsupportedError
from attnloom.frontends.jax import ffi
from attnloom.frontends.jax.primitives import BACKWARD, FORWARD, STATISTICS, TANGENT, Static
from attnloom.frontends.jax.sharding import gathered, specs, transpose
from attnloom.frontends.jax.sharding.device import OnDevice, show
from attnloom.sharding.parts import Survey, within
from attnloom.version import __version__

# A lowering is otherwise shared between sets of devices, and is not told which; `custom_partitioning` needs them.
prim_requires_devices_during_lowering.update((FORWARD, BACKWARD, TANGENT, STATISTICS))


class Partitioner(NamedTuple):
    survey: Survey

    def __call__(
        self, primitive: Primitive, context: Any, static: Static, tree: Any, slots: tuple[int, ...]
    ) -> Callable[..., Sequence[Array]] | None:
        """What to lower in place of the primitive, if the compiler is going to spread it over devices."""
        if not _is_partitioned(context.module_context.axis_context):
            return None
        static = static._replace(partitioner=None)
        rule = _Rule(static, self.survey, tree, primitive, slots)
        function = custom_partitioning(lambda *x: tuple(primitive.bind(*x, static=static, tree=tree, slots=slots)))
        function.def_partition(rule.partition, rule.infer, sharding_rule=rule.factors(context.avals_in))
        return function

    def name(
        self,
        operation: Any,
        primitive: Primitive,
        context: Any,
        static: Static,
        tree: Any,
        slots: Any,
        setting: Setting,
    ) -> None:
        """Name the rule of a lowered call by all that it depends on, so that JAX's persistent cache can serve it.

        JAX names it by an address. With the option that leaves that out, nothing would tell two masks apart, so the
        name is an attribute too.
        """
        axes, survey = context.module_context.axis_context, self.survey
        calls = [(stored.text, stored.integers) for stored in map(Stored.of, (static.call, survey.call))]
        order = survey.parallel.order
        places = [device.id for device in axes.device_assignment], axes.abstract_mesh, context.avals_in
        facts = calls, primitive.name, tree, slots, setting, survey.parallel.exchange, order is None or order.tobytes()
        name = hashlib.sha256(repr((__version__, places, facts)).encode()).hexdigest()
        by_address = _sharding_callbacks[operation.attributes["backend_config"].value.encode()]
        context.module_context.add_keepalive(_sharding_callbacks.setdefault(name.encode(), by_address))
        operation.attributes["backend_config"] = text = mlir.ir.StringAttr.get(name)
        operation.attributes["mhlo.frontend_attributes"] = mlir.ir.DictAttr.get({"attnloom": text})
        if setting.device.kind in ("cpu", "cuda", "hip") and not setting.obstacle:
            ffi.register(setting.device.kind)


def _is_partitioned(axis_context: Any) -> bool:
    if hasattr(axis_context, "manual_axes"):  # inside shard_map
        sizes = axis_context.mesh.shape
        if open_axes := tuple(name for name in sizes if name not in axis_context.manual_axes and sizes[name] > 1):
            raise UnsupportedError(
                f"attention is inside a shard_map that leaves the mesh axis {show(open_axes)} to the compiler, "
                "which would gather q, k and v along it. Add the axis to the shard_map, or make it an explicit one."
            )
        return False
    if getattr(axis_context, "num_devices", 1) == 1:
        return False
    if axis_context.device_assignment is None or axis_context.abstract_mesh is None:
        raise UnsupportedError(
            "attention cannot be partitioned without a mesh of real devices, as under jax.export. "
            "Use explicit sharding or shard_map."
        )
    return True


class _Rule(NamedTuple):
    static: Static
    survey: Survey
    tree: Any
    primitive: Primitive
    slots: tuple[int, ...]

    def factors(self, operands: Sequence[Any]) -> SdyShardingRule:
        """Which axes of the operands and results are the same axis, so that shardings spread along it."""
        inputs, *others = self.tree.unflatten(operands)
        named = ByAxis[MeshAxes](("batch",), ("heads",), ("queries",))
        shard = specs.shard_for(self.static, self.survey, inputs, {"heads": 1}, named, ("keys",))
        # Fewer KV heads than shards cannot be split as the query heads are, so those two stay apart.
        heads = ("heads",) if shard.kv_heads == shard.extent.heads else ("kv_heads",)
        keys = ("queries",) if shard.extent.q_len == shard.extent.kv_len else ("keys",)
        of_inputs = specs.input_specs(dataclasses.replace(shard, kv=ByAxis(named.batch, heads, keys)), inputs)
        labels = [
            [some[0] if some else f"own_{place}_{axis}" for axis, some in enumerate(specs.names_in(spec, array.ndim))]
            for place, (array, spec) in enumerate(zip(*map(jax.tree.leaves, (inputs, of_inputs)), strict=True))
        ]
        of_inputs = jax.tree.unflatten(jax.tree.structure(inputs), labels)
        lse = of_inputs.q[:3]
        out = [*lse, of_inputs.v[3]]
        labels += self._of_others(others, of_inputs, out, lse)
        swap = self.static.call.options.layout.swap
        key_mass = swap((*swap(tuple(lse))[:2], keys[0]))
        results = self._of_results(of_inputs, out, lse, key_mass)
        return SdyShardingRule(*(tuple(ArrayMapping(*x) for x in side) for side in (labels, results)))

    def infer(self, mesh: Any, operands: Sequence[Any], results: Any) -> Any:
        """For the partitioner that came before Shardy."""
        return self.partition(mesh, operands, results)[2]

    def partition(self, mesh: Any, operands: Sequence[Any], results: Any) -> tuple[Any, ...]:
        inputs, *others = self.tree.unflatten([_with_sharding(x, mesh) for x in operands])
        shard = self._shard(inputs, dict(mesh.shape))
        specs.check_captures(shard, inputs)
        of_inputs, rows = specs.input_specs(shard, inputs), specs.rows_spec(shard)
        given = jax.tree.leaves(of_inputs) + self._of_others(others, of_inputs, rows, rows)
        wanted = self._of_results(of_inputs, rows, rows, specs.statistics_specs(shard)[2])
        body: Any = {
            FORWARD: OnDevice.attend,
            BACKWARD: functools.partial(transpose.backward, slots=self.slots, of_inputs=of_inputs),
            TANGENT: functools.partial(gathered.tangent, slots=self.slots),
            STATISTICS: gathered.statistics,
        }[self.primitive]

        def on_device(*arrays: Array) -> tuple[Array, ...]:
            cleared = self.tree.unflatten(map(functools.partial(_without_padding, shard), arrays, operands, given))
            return tuple(body(shard, *cleared))

        return mesh, on_device, *(tuple(NamedSharding(mesh, spec) for spec in some) for some in (wanted, given))

    def _of_others(self, others: Sequence[Any], of_inputs: Inputs, out: Any, lse: Any) -> list[Any]:
        """The labels or specs of the operands after the inputs, given those of the inputs, out and lse."""
        rows, tangents = (others[:-1], others[-1]) if self.primitive is TANGENT else (others, None)
        found = [out if x.ndim == 4 else lse for x in jax.tree.leaves(rows)]
        if tangents is not None:
            found += [own for own, x in zip(of_inputs[:4], tangents, strict=False) if x is not None]
            found += [of_inputs.captures[slot] for slot in self.slots]
        return found

    def _of_results(self, of_inputs: Inputs, out: Any, lse: Any, key_mass: Any) -> list[Any]:
        if self.primitive is BACKWARD:
            return transpose.differentiated(of_inputs, self.slots)
        return {FORWARD: [out, lse, lse], TANGENT: [out, lse], STATISTICS: [lse, lse, key_mass]}[self.primitive]

    def _shard(self, inputs: Inputs, sizes: dict[str, int]) -> OnDevice:
        """q decides. A mesh axis that only k is split over keeps that job, so that k is not gathered along it."""
        of_q, of_k, _ = (specs.by_axis(name, x, self.static, sizes) for name, x in zip("qkv", inputs, strict=False))
        spare = ByAxis(*(tuple(name for name in some if name not in specs.used_axes(of_q)) for some in of_k))
        of_q = ByAxis(
            of_q.batch + spare.batch, of_q.heads + spare.heads, of_q.sequence and of_q.sequence + spare.sequence
        )
        keys = (of_q.sequence if specs.used_axes(of_k) & set(of_q.sequence) else ()) or spare.sequence
        if self.primitive in (TANGENT, STATISTICS):  # they have no ring, so the compiler gathers the keys
            keys = ()
        shard = specs.shard_for(self.static, self.survey, inputs, sizes, of_q, keys)
        is_padded = (size % shard.count(names) for size, names in zip(shard.extent, (*of_q, keys), strict=True))
        limits = Extent(*(size if padded else 0 for size, padded in zip(shard.extent, is_padded, strict=True)))
        return dataclasses.replace(shard, static=self.static._replace(call=within(self.static.call, limits)))


def _with_sharding(operand: Any, mesh: Any) -> Any:
    sharding = operand.sharding or NamedSharding(mesh, specs.spec_from())
    return jax.ShapeDtypeStruct(operand.shape, operand.dtype, sharding=sharding)


def _without_padding(shard: OnDevice, array: Array, whole: Any, spec: PartitionSpec) -> Array:
    """The compiler fills the shards of an axis that does not divide with anything, NaN included."""
    for axis, (size, names) in enumerate(zip(whole.shape, specs.names_in(spec, array.ndim), strict=True)):
        if size % shard.count(names):
            index = shard.first(names, size) + lax.broadcasted_iota(jnp.int32, array.shape, axis)
            array = jnp.where(index < size, array, jnp.zeros_like(array))
    return array
