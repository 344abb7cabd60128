"""The one way from a call to its kernels, which every front end, compiler and ring takes."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, cast

import numpy as np

from attnloom.arrays import AnyArray, Library, dtype_name, library_of
from attnloom.backends import prepared, registry
from attnloom.backends.prepared import Bound, Forms, Sizes, Structure, prepare
from attnloom.backends.protocol import ArrayKernels, Context, Cotangents, Gradients, Result, Tangents
from attnloom.call.arguments import Call, Inputs, Setting
from attnloom.call.pages import NO_GRADIENT, check_values
from attnloom.call.parallel import Parallel, refuse_names
from attnloom.call.problem import Layout, Problem
from attnloom.errors import UnsupportedError
from attnloom.frontends.cores import usable_memory
from attnloom.sharding.parts import Part, check_whole, place

_FORWARD = (prepared.forward,)
_MOST_SCHEDULES = 32  # that a frozen mask keeps


class Frontend(Library, abc.ABC):
    @abc.abstractmethod
    def setting(self, like: AnyArray) -> Setting: ...

    @abc.abstractmethod
    def readable(self, array: AnyArray) -> AnyArray:
        """The array itself if kernels can read it as q, k or v, which takes a unit last stride; else a copy."""

    @abc.abstractmethod
    def measure(self, arrays: Sequence[AnyArray]) -> tuple[Forms, Sizes, bool]:
        """Strides count elements. The last result says whether the third array starts where the second does."""

    @abc.abstractmethod
    def run(self, bound: Bound, inputs: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """Allocate the launch's outputs beside `inputs[0]`, run or stage it, and return them."""

    def context(self, like: AnyArray) -> Context | None:
        """Where launches beside `like` run; None while they are only recorded, so that nothing may be kept."""
        return Context()

    def aligned(self, array: AnyArray) -> AnyArray:
        """The array if its rows are contiguous and start at multiples of 16 bytes, and else a contiguous copy."""
        return array

    def memory(self, like: AnyArray) -> float:
        """The bytes that arrays beside `like` may take in all; infinite where that is unknown."""
        return usable_memory()

    def own_operations(self) -> AbstractContextManager[Any]:
        """For array code of ours outside a back end: integers have 64 bits, and arrays broadcast as in NumPy."""
        return np.errstate(all="ignore")

    def autocast(self, call: Call, inputs: Inputs) -> Inputs:
        """With q, k and v in the dtype that the framework's mixed precision asks for."""
        return inputs

    def attend(self, call: Call, inputs: Inputs) -> Result:
        """A front end with autograd or compilers overrides this."""
        return self.forward(call, self.gather(inputs))

    def attend_parallel(self, call: Call, inputs: Inputs, parallel: Parallel) -> Result:
        """On one device, only the token order matters. A front end with sharded arrays overrides this."""
        refuse_names(parallel, "q is not a shard. Axes are named only inside jax.shard_map, and for torch_xla.")
        if parallel.order is None:
            return self.attend(call, inputs)
        check_whole(call, inputs, parallel)
        call, captures = place(call, inputs.captures, Part(queries=parallel.order, keys=parallel.order))
        return self.attend(call, inputs._replace(captures=captures, memo=None))

    def summarise(self, call: Call, inputs: Inputs) -> Sequence[AnyArray]:
        """`statistics`, as `attend` is `forward`. A front end with autograd or compilers overrides this."""
        return self.statistics(call, self.gather(inputs))

    def gather(self, inputs: Inputs) -> Inputs:
        """The caller's arrays as the passes want them. Only differentiable operations are used."""
        q, k, v, sinks, captures, memo = inputs
        if sinks is not None:
            dtype = "float64" if dtype_name(q.dtype) == "float64" else "float32"
            sinks = self.contiguous(self.cast(self.adopt(sinks, q, "sinks"), dtype))
        if captures:
            captures = tuple([self.adopt(x, q, "An array that a mask, score, offset or seed reads") for x in captures])
        return Inputs(self.readable(q), self.readable(k), self.readable(v), sinks, captures, memo)

    def problem(self, call: Call, inputs: Inputs) -> Problem:
        """The checked call, with plain numbers."""
        structure, sizes = self._structure(call, inputs, _FORWARD, ())
        return Structure(*structure).problem(sizes, call.scalars)

    def forward(self, call: Call, inputs: Inputs) -> Result:
        bound = self.bind(call, inputs, _FORWARD)
        if isinstance(bound, str):
            problem = self.problem(call, inputs)
            return self.kernels(bound, problem).forward(self, inputs) if bound else self._nothing(problem, inputs)
        q, k, v, sinks, captures, _ = inputs
        out, lse, lse_error, *rest = self.launch(bound, inputs, (q, k, v, q if sinks is None else sinks, *captures))
        may_be_bad = call.options.paging and (not bound[0].reports_status or (self.can_inspect(rest[:1]) and rest[0]))
        if may_be_bad and self.setting(q).device.kind == "cpu":
            check_values(self.problem(call, inputs), self, captures)
        return Result(out, lse, lse_error)

    def backward(
        self, call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        """Gradients of the shapes and dtypes of q, k, v and the captures in `slots`."""
        if call.options.paging is not None:
            raise UnsupportedError(NO_GRADIENT)
        q, k, v, _, captures, _ = inputs
        # Checkpointing, offloading and compilers hand back arrays of their own, whose strides may differ.
        out, lse, lse_error = map(self.contiguous, result)
        out, d_out = self.aligned(out), self.aligned(cotangents.out)
        d_lse = None if cotangents.lse is None else self.contiguous(cotangents.lse)
        bound = self.bind(call, inputs, (prepared.backward, d_lse is not None, slots), d_out)
        if not isinstance(bound, str):
            arrays = q, k, v, out, lse, lse_error, d_out, lse if d_lse is None else d_lse, *captures
            d_q, d_k, d_v, *d_captures = self.launch(bound, inputs, arrays)
        elif bound:
            kernels, result = self.kernels(bound, self.problem(call, inputs)), Result(out, lse, lse_error)
            found = kernels.backward(self, inputs, result, Cotangents(d_out, d_lse), slots)
            d_q, d_k, d_v, d_captures = found.q, found.k, found.v, [*found.captures]
        else:
            d_q, d_k, d_v, *d_captures = map(self.xp.zeros_like, (q, k, v, *(captures[slot] for slot in slots)))
        d_k = d_k if d_k.shape[0] == k.shape[0] else d_k.sum(0)[None]
        d_v = d_v if d_v.shape[0] == v.shape[0] else d_v.sum(0)[None]
        casts = [self.cast(d_captures[place], dtype_name(captures[slot].dtype)) for place, slot in enumerate(slots)]
        return Gradients(d_q, d_k, d_v, tuple(casts))

    def gradients(
        self, call: Call, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]
    ) -> list[AnyArray]:
        """To q, k, v, and those of the sinks and the captures that are `wanted`."""
        slots = tuple([slot for slot, is_wanted in enumerate(wanted[1:]) if is_wanted])
        d_q, d_k, d_v, d_captures = self.backward(call, inputs, result, cotangents, slots)
        d_sinks = [self.sinks_gradient(call.options.layout, inputs.sinks, result, cotangents)] if wanted[0] else []
        return [d_q, d_k, d_v, *d_sinks, *d_captures]

    def sinks_gradient(self, layout: Layout, sinks: AnyArray, result: Result, cotangents: Cotangents) -> AnyArray:
        """A sink is a key whose value is 0, so its gradient follows from the result."""
        dtype = dtype_name(result.lse.dtype)
        pull = -(self.cast(result.out, dtype) * self.cast(cotangents.out, dtype)).sum(-1)
        if cotangents.lse is not None:
            pull = pull + cotangents.lse
        return (self._sink_weights(layout, sinks, result) * pull).sum((0, 2 if layout is Layout.BHSD else 1))

    def tangent(
        self, call: Call, inputs: Inputs, result: Result, tangents: Tangents, slots: tuple[int, ...]
    ) -> tuple[AnyArray, AnyArray]:
        """Forward mode: the tangents of out and lse. `tangents.captures` are those of the captures in `slots`."""
        if call.options.paging is not None:
            raise UnsupportedError(NO_GRADIENT)
        (q, k, v, sinks, captures, _), layout = inputs, call.options.layout
        dtype, wide = dtype_name(q.dtype), dtype_name(result.lse.dtype)
        result = Result(self.aligned(self.contiguous(result.out)), *map(self.contiguous, result[1:]))
        given = [None if x is None else self.aligned(self.cast(x, dtype)) for x in tangents[:3]]
        for slot, x in zip(slots, tangents.captures, strict=True):
            captures += (self.cast(self.adopt(x, q, "A tangent"), dtype_name(captures[slot].dtype)),)
        inputs, own = inputs._replace(captures=captures), [x for x in given if x is not None]
        task = prepared.tangent, tuple([x is not None for x in given]), slots
        bound = self.bind(call, inputs, task, *own) if own or slots else ""
        if not isinstance(bound, str):
            arrays = q, k, v, *result, *(q if x is None else x for x in given), *captures
            out, lse, *_ = self.launch(bound, inputs, arrays)
        elif bound:
            kernels = self.kernels(bound, self.problem(call, inputs))
            out, lse = kernels.tangent(self, inputs, result, Tangents(given[0], given[1], given[2]), slots)
        else:
            out, lse = map(self.xp.zeros_like, result[:2])
        if tangents.sinks is None:
            return out, lse
        of_sinks = _along_heads(layout, self.cast(self.adopt(tangents.sinks, q, "A tangent"), wide))
        share = self._sink_weights(layout, sinks, result) * of_sinks
        return self.cast(self.cast(out, wide) - share[..., None] * self.cast(result.out, wide), dtype), lse + share

    def statistics(self, call: Call, inputs: Inputs) -> Sequence[AnyArray]:
        """The fields of `Statistics`. The values are not read, so k may stand in for them."""
        q, k, v, sinks, captures, _ = inputs
        if not isinstance(bound := self.bind(call, inputs, (prepared.statistics,)), str):
            return self.launch(bound, inputs, (q, k, v, q if sinks is None else sinks, *captures))[:3]
        problem = self.problem(call, inputs)
        if bound:
            return self.kernels(bound, problem).statistics(self, inputs)
        nothing = (problem.lse, -math.inf), (problem.lse, 0.0), (problem.key_mass, 0.0)
        return [self.full(problem.layout.swap(spec.shape), value, "float32", q) for spec, value in nothing]

    def bind(self, call: Call, inputs: Inputs, task: tuple[Any, ...], *own: AnyArray) -> Bound | str:
        """Check the call and choose its back end, for one pass. See `Structure` for `task` and its own arrays."""
        structure, sizes = self._structure(call, inputs, task, own)
        return prepare(structure, self.dtype).bind(sizes, call.scalars)

    def launch(self, bound: Bound, inputs: Inputs, arrays: Sequence[AnyArray]) -> Sequence[AnyArray]:
        for schedule in bound[3]:
            arrays = *arrays, self._schedule(schedule, inputs)
        return self.run(bound, arrays)

    def kernels(self, backend: str, problem: Problem) -> ArrayKernels:
        return cast(ArrayKernels, registry.load(backend).prepare(problem))

    def _structure(
        self, call: Call, inputs: Inputs, task: tuple[Any, ...], own: tuple[AnyArray, ...]
    ) -> tuple[tuple[Any, ...], Sizes]:
        """The fields of a `Structure`, as a plain tuple, which is quicker to make."""
        q, k, v, sinks, captures, memo = inputs
        arrays = (q, k, v, *captures, *own) if sinks is None else (q, k, v, sinks, *captures, *own)
        forms, sizes, shares_memory = self.measure(arrays)
        dims = (sizes[0][0][3], sizes[2][0][3]) if forms[0][1] == forms[2][1] == 4 else ()
        flags = (*map(type, call.scalars),), len(captures), sinks is not None, memo is not None, shares_memory
        return (call.variant, call.options, self.setting(q), forms, *flags, dims, task), sizes

    def _schedule(self, bound: Bound, inputs: Inputs) -> AnyArray:
        """A frozen mask's. Each stream has its own, since nothing orders one stream after another."""
        memo, context = inputs.memo, self.context(inputs.q)
        if memo is None or context is None:
            return self.run(bound, (inputs.q, *inputs.captures))[0]
        key = bound[0].identity, bound[1], context.stream
        if (rows := memo.get(key)) is None:
            remember(memo, key, rows := self.run(bound, (inputs.q, *inputs.captures))[0])
        return rows

    def _sink_weights(self, layout: Layout, sinks: AnyArray, result: Result) -> AnyArray:
        is_empty = result.lse == -math.inf
        logits = _along_heads(layout, sinks) - self.xp.where(is_empty, 0.0, result.lse)
        return self.xp.exp(logits - self.xp.where(is_empty, 0.0, result.lse_error))

    def _nothing(self, problem: Problem, inputs: Inputs) -> Result:
        """The result where there is no pair."""
        if problem.paging is not None:
            check_values(problem, self, inputs.captures)
        specs, swap = (problem.out, problem.lse, problem.lse), problem.layout.swap
        out, lse, lse_error = (self.full(swap(spec.shape), 0.0, spec.dtype, inputs.q) for spec in specs)
        sinks = -math.inf if inputs.sinks is None else _along_heads(problem.layout, inputs.sinks)
        return Result(out, lse + sinks, lse_error)


def remember(memo: dict[Any, Any], key: Any, schedule: Any) -> None:
    if len(memo) >= _MOST_SCHEDULES:
        memo.clear()
    memo[key] = schedule


def _along_heads(layout: Layout, per_head: AnyArray) -> AnyArray:
    return per_head[:, None] if layout is Layout.BHSD else per_head


def frontend_of(**arrays: AnyArray) -> Frontend:
    """The front end of arrays, given by argument name, that must all be of one kind."""
    first = next(iter(arrays))
    frontend, kind = library_of(arrays[first], first), type(arrays[first])
    for name, array in arrays.items():
        if type(array) is not kind and (other := library_of(array, name)) is not frontend:
            raise TypeError(f"{first} is a {frontend.name} array but {name} is a {other.name} array. Convert one.")
    return cast(Frontend, frontend)
