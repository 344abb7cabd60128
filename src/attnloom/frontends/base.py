"""What all front ends share: the cached way from arrays to kernels, and the work that needs no kernel."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from typing import NamedTuple, cast

from attnloom.arrays import AnyArray, dtype_name, library_of
from attnloom.backends.protocol import Cotangents, Gradients, Kernels, Result, Runtime
from attnloom.backends.registry import Choice
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import make_problem
from attnloom.call.pages import NO_GRADIENT, check_values, make_paged_problem
from attnloom.call.parallel import Parallel, refuse_names
from attnloom.call.problem import Device, Layout, Problem, Spec
from attnloom.errors import UnsupportedError
from attnloom.sharding.parts import Part, check_whole, place


class Settings(NamedTuple):
    """The framework's global state, as far as it shapes a call."""

    deterministic: bool = False
    allow_tf32: bool = False


class Prepared(NamedTuple):
    problem: Problem
    choice: Choice | None  # None if there is no pair to attend to


class Forward(NamedTuple):
    """A forward pass's result, with the kernels that `result.kept` belongs to."""

    result: Result
    kernels: Kernels | None = None


@functools.lru_cache(maxsize=1024)
def _prepare(
    call: Call,
    qkv: tuple[Spec, Spec, Spec],
    sinks: Spec | None,
    captures: tuple[Spec, ...],
    device: Device,
    settings: Settings,
) -> Prepared:
    problem = (make_problem if call.options.paging is None else make_paged_problem)(call, qkv, sinks, captures, device)
    if any(settings):
        deterministic = problem.deterministic or settings.deterministic
        problem = dataclasses.replace(problem, deterministic=deterministic, allow_tf32=settings.allow_tf32)
    return Prepared(problem, None if problem.is_empty else Choice(problem, call.options.backend))


class Frontend(Runtime):
    @abc.abstractmethod
    def device(self, array: AnyArray) -> Device: ...

    @abc.abstractmethod
    def readable(self, array: AnyArray) -> AnyArray:
        """The array itself if kernels can read it as q, k or v, which takes a unit last stride; else a copy."""

    def settings(self, like: AnyArray) -> Settings:
        return Settings()

    def attend(self, call: Call, inputs: Inputs) -> tuple[AnyArray, AnyArray]:
        """The output and lse. A front end with autograd or compilers overrides this."""
        inputs = self.gather(inputs)
        result = self.forward(self.prepare(call, inputs), inputs).result
        return result.out, result.lse

    def attend_parallel(self, call: Call, inputs: Inputs, parallel: Parallel) -> tuple[AnyArray, AnyArray]:
        """On one device, only the token order matters. A front end with sharded arrays overrides this."""
        refuse_names(parallel, "q is not a shard. Axes are named only inside jax.shard_map, and for torch_xla.")
        if parallel.order is None:
            return self.attend(call, inputs)
        check_whole(call, inputs, parallel)
        call, captures = place(call, inputs.captures, Part(queries=parallel.order, keys=parallel.order))
        return self.attend(call, inputs._replace(captures=captures, memo=None))

    def gather(self, inputs: Inputs) -> Inputs:
        """The caller's arrays as back ends want them. Only differentiable operations are used."""
        q, k, v, sinks, captures, memo = inputs
        if sinks is not None:
            dtype = "float64" if dtype_name(q.dtype) == "float64" else "float32"
            sinks = self.contiguous(self.cast(self.adopt(sinks, q, "sinks"), dtype))
        if captures:
            captures = tuple([self.adopt(x, q, "An array that a mask, score, offset or seed reads") for x in captures])
        return Inputs(self.readable(q), self.readable(k), self.readable(v), sinks, captures, memo)

    def prepare(self, call: Call, inputs: Inputs) -> Prepared:
        """Check the call and choose its back end. A call like an earlier one costs a look-up."""
        describe, q = self.describe, inputs.q
        qkv = describe(q), describe(inputs.k), describe(inputs.v)
        sinks = None if inputs.sinks is None else describe(inputs.sinks)
        return _prepare(call, qkv, sinks, tuple(map(describe, inputs.captures)), self.device(q), self.settings(q))

    def forward(self, prepared: Prepared, inputs: Inputs) -> Forward:
        problem, choice = prepared
        if choice is not None:
            return choice.run(lambda kernels: Forward(kernels.forward(self, inputs), kernels))
        if problem.paging is not None:
            check_values(problem, self, inputs.captures)
        out = self._zeros(problem, problem.out.shape, problem.dtype, inputs.q)
        lse = self._zeros(problem, problem.lse.shape, problem.compute_dtype, inputs.q)
        return Forward(Result(out, lse + (-math.inf if inputs.sinks is None else _along_heads(problem, inputs.sinks))))

    def backward(
        self, prepared: Prepared, inputs: Inputs, forward: Forward, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        """Gradients of the shapes and dtypes of q, k, v and the captures in `slots`."""
        problem, choice = prepared
        if problem.paging is not None:
            raise UnsupportedError(NO_GRADIENT)
        if choice is None:
            wanted = [inputs.q, inputs.k, inputs.v, *(inputs.captures[slot] for slot in slots)]
            found = [self.xp.zeros_like(x) for x in wanted]
            return Gradients(found[0], found[1], found[2], tuple(found[3:]))
        d_lse = None if cotangents.lse is None else self.contiguous(cotangents.lse)
        cotangents = Cotangents(self.readable(cotangents.out), d_lse)

        def task(kernels: Kernels) -> Gradients:
            result = forward.result if kernels is forward.kernels else forward.result._replace(kept=())
            return kernels.backward(self, inputs, result, cotangents, slots)

        d_q, d_k, d_v, d_captures = choice.run(task)
        d_k, d_v = (x if x.shape[0] == y.shape[0] else x.sum(0)[None] for x, y in ((d_k, inputs.k), (d_v, inputs.v)))
        casts = (self.cast(x, problem.captures[slot].dtype) for x, slot in zip(d_captures, slots, strict=True))
        return Gradients(d_q, d_k, d_v, tuple(casts))

    def sinks_gradient(self, problem: Problem, sinks: AnyArray, result: Result, cotangents: Cotangents) -> AnyArray:
        """A sink is a key whose value is 0, so its gradient follows from the output and lse."""
        xp, dtype = self.xp, problem.compute_dtype
        pull = -(self.cast(result.out, dtype) * self.cast(cotangents.out, dtype)).sum(-1)
        if cotangents.lse is not None:
            pull = pull + cotangents.lse
        weights = xp.exp(_along_heads(problem, sinks) - xp.where(result.lse == -math.inf, 0.0, result.lse))
        return (weights * pull).sum((0, 2 if problem.layout is Layout.BHSD else 1))

    def _zeros(self, problem: Problem, shape: tuple[int, ...], dtype: str, like: AnyArray) -> AnyArray:
        return self.full(problem.layout.swap(shape), 0.0, dtype, like)


def _along_heads(problem: Problem, per_head: AnyArray) -> AnyArray:
    return per_head[:, None] if problem.layout is Layout.BHSD else per_head


def frontend_of(**arrays: AnyArray) -> Frontend:
    """The front end of arrays, given by argument name, that must all be of one kind."""
    first = next(iter(arrays))
    frontend, kind = library_of(arrays[first], first), type(arrays[first])
    for name, array in arrays.items():
        if type(array) is not kind and (other := library_of(array, name)) is not frontend:
            raise TypeError(f"{first} is a {frontend.name} array but {name} is a {other.name} array. Convert one.")
    return cast(Frontend, frontend)
