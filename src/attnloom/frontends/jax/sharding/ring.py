"""Context parallelism: queries stay where they are, and keys and values come to them.

Shapes are static, so what travels is settled while compiling, from the conditions in the mask that read no array. If
those leave little, as a window does, just those blocks go straight to the devices that see them. Otherwise whole shards
go round a ring, as far as any is needed, and the kernels skip what is hidden.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.call.arguments import Inputs
from attnloom.frontends.jax.primitives import equally_varying, sinks_gradient
from attnloom.schedule.splits import Split
from attnloom.sharding.exchange import Shift, shifts
from attnloom.sharding.parts import Part, Survey
from attnloom.sharding.shard import Block

if TYPE_CHECKING:
    from attnloom.frontends.jax.sharding.device import OnDevice

Pair = tuple[Array, Array]  # keys and values, or their gradients


@functools.lru_cache(maxsize=32)
def _plan(survey: Survey) -> tuple[tuple[Shift, ...], int]:
    return shifts(survey.needs(()), survey.keys)


class Ring(NamedTuple):
    shard: OnDevice
    size: int
    direct: tuple[Shift, ...]
    hops: int  # none if any blocks go direct

    @staticmethod
    def of(shard: OnDevice) -> Ring:
        size = shard.count(shard.kv.sequence)
        queries, keys = (Split(length, size) for length in shard.extent[2:])
        return Ring(shard, size, *_plan(shard.survey._replace(queries=queries, keys=keys)))

    def attend(self, inputs: Inputs) -> Result:
        """`forward`, with `backward` as its gradient. Left to itself, JAX would keep every hop's keys and values."""
        attend = jax.custom_vjp(lambda inputs: self.forward(inputs))

        def forward(primals: Inputs) -> tuple[Result, Any]:
            inputs = custom_vjp_primal_tree_values(primals)
            result = self._replace(
                shard=dataclasses.replace(self.shard, static=self.shard.static.for_backward())
            ).forward(inputs)
            return result, (inputs, result, {slot: () for slot, x in enumerate(primals.captures) if x.perturbed})

        def backward(saved: Any, given: Result) -> tuple[Inputs]:
            inputs, result, slots = saved
            d_out, d_lse = (x if isinstance(x, Array) else None for x in given[:2])
            cotangents = Cotangents(jnp.zeros_like(result.out) if d_out is None else d_out, d_lse)
            *d_qkv, found = self.backward(inputs, result, cotangents, tuple(slots))
            d_sinks = None if inputs.sinks is None else sinks_gradient(self.shard.static, inputs, result, cotangents)
            d_captures = map(dict(zip(slots, found, strict=True)).get, range(len(inputs.captures)))
            return (Inputs(d_qkv[0], d_qkv[1], d_qkv[2], d_sinks, tuple(d_captures)),)

        attend.defvjp(forward, backward, symbolic_zeros=True)
        return attend(_varying(inputs, self.shard.part()))

    def forward(self, inputs: Inputs) -> Result:
        def visit(state: Result, pair: Pair, part: Part) -> Result:
            return self.shard.visit(inputs, state, Block(*pair, part))

        def hop(carry: tuple[Result, Pair], distance: Array) -> tuple[Any, None]:
            state, pair = carry
            return (visit(state, pair, self._part(distance)), self._send(pair, 1)), None  # the two may overlap

        rows, wide = inputs.q.shape[:3], jnp.promote_types(inputs.q.dtype, jnp.float32)
        lse = jnp.full(rows, -jnp.inf, wide)
        if inputs.sinks is not None:  # a key with no value that has been seen already
            lse = lax.broadcast_in_dim(inputs.sinks, rows, (self.shard.axes.heads,))
        start = Result(jnp.zeros((*rows, inputs.v.shape[3]), wide), lse, jnp.zeros(rows, wide))
        state, pair = _varying(start, inputs), (inputs.k, inputs.v)
        if self.hops:
            (state, pair), _ = lax.scan(hop, (state, pair), jnp.arange(self.hops, dtype=jnp.int32))
        state = visit(state, pair, self._part(self.hops))
        for shift in self.direct:
            state = visit(state, *self._fetch(inputs, shift))
        return state._replace(out=state.out.astype(inputs.q.dtype))

    def backward(self, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]) -> Gradients:
        axis = self.shard.axes.sequence

        def visit(totals: Gradients, pair: Pair, part: Part) -> tuple[Gradients, Pair]:
            return self.shard.visit_backward(inputs, result, cotangents, slots, totals, Block(*pair, part))

        def passing(totals: Gradients, pair: Pair, distance: Any) -> Gradients:
            """The gradients of the keys and values follow them round, a step behind."""
            d_k, d_v = self._send((totals.k, totals.v), 1) if self.hops else (totals.k, totals.v)
            totals, found = visit(totals, pair, self._part(distance))
            return totals._replace(k=d_k + found[0], v=d_v + found[1])

        def hop(carry: tuple[Gradients, Pair], distance: Array) -> tuple[Any, None]:
            return (passing(*carry, distance), self._send(carry[1], 1)), None

        primals = Gradients(inputs.q, inputs.k, inputs.v, tuple(inputs.captures[slot] for slot in slots))
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, jnp.float32)), primals)
        totals, pair = _varying(zeros, inputs), (inputs.k, inputs.v)
        if self.hops:
            (totals, pair), _ = lax.scan(hop, (totals, pair), jnp.arange(self.hops, dtype=jnp.int32))
        totals = passing(totals, pair, self.hops)
        own = list(self._send((totals.k, totals.v), -self.hops) if self.hops else (totals.k, totals.v))
        for shift in self.direct:
            totals, found = visit(totals, *self._fetch(inputs, shift))
            for side, joined in enumerate(self._send(found, -shift.distance, shift.receivers)):
                pieces = jnp.split(joined, np.cumsum([len(run) for run in shift.runs[:-1]], dtype=int), axis)
                for run, piece in zip(shift.runs, pieces, strict=True):
                    # Not `.at[].add`: for a whole shard it has an empty index, on which JAX 0.11's partitioner crashes.
                    total = lax.slice_in_dim(own[side], run.start, run.stop, axis=axis) + piece
                    own[side] = lax.dynamic_update_slice_in_dim(own[side], total, run.start, axis)
        totals = totals._replace(k=own[0], v=own[1])
        return jax.tree.map(lambda total, x: total.astype(x.dtype), totals, primals)  # type: ignore[no-any-return]

    def _part(self, distance: Any, runs: tuple[range, ...] = (range(0),)) -> Part:
        """For the keys of the device that is that far back."""
        owner = (lax.axis_index(self.shard.kv.sequence) + self.size - distance) % self.size
        within = (
            runs[0].start if len(runs) == 1 else jnp.concatenate([x.start + lax.iota("int32", len(x)) for x in runs])
        )
        return self.shard.part()._replace(keys=owner * Split(self.shard.extent.kv_len, self.size).size + within)

    def _fetch(self, inputs: Inputs, shift: Shift) -> tuple[Pair, Part]:
        """A device that needs nothing from this far back gets zeros, which its mask hides."""
        axis = self.shard.axes.sequence
        k, v = (
            jnp.concatenate([lax.slice_in_dim(x, run.start, run.stop, axis=axis) for run in shift.runs], axis)
            for x in (inputs.k, inputs.v)
        )
        senders = tuple((receiver - shift.distance) % self.size for receiver in shift.receivers)
        return self._send((k, v), shift.distance, senders), self._part(shift.distance, shift.runs)

    def _send(self, pair: Pair, distance: int, senders: tuple[int, ...] = ()) -> Pair:
        links = [(sender, (sender + distance) % self.size) for sender in senders or range(self.size)]
        return lax.ppermute(pair, self.shard.kv.sequence, links)  # type: ignore[no-any-return]


def _varying(tree: Any, beside: Any) -> Any:
    """Marked as varying over the mesh axes that any array here or `beside` does, as a loop's state must be."""
    leaves, structure = jax.tree.flatten(tree)
    others = [x for x in jax.tree.leaves(beside) if isinstance(x, Array)]
    return jax.tree.unflatten(structure, equally_varying([*leaves, *others])[: len(leaves)])
