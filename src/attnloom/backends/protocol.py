"""What a back end offers, and what it may ask of a front end."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from attnloom.arrays import AnyArray, Library
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Problem, Spec


class KernelError(RuntimeError):
    """A kernel failed to compile or load, through no fault of the caller. The next back end takes over."""


class Result(NamedTuple):
    out: AnyArray
    lse: AnyArray  # natural log, sinks included; -inf for a row that sees nothing
    kept: tuple[AnyArray, ...] = ()  # whatever the backward pass wants back, such as a schedule


class Cotangents(NamedTuple):
    out: AnyArray  # any strides but the last, which is 1
    lse: AnyArray | None  # contiguous, like lse


class Gradients(NamedTuple):
    """In the inputs' dtype, contiguous in the caller's layout, and with the full batch even if K and V are shared."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    captures: tuple[AnyArray, ...]  # for the slots asked for: contiguous, in the compute dtype


class Context(NamedTuple):
    """Where a launch runs."""

    stream: int = 0  # a GPU stream's handle
    openmp: bool = False  # whether the framework's OpenMP workers should be borrowed


class Launch(Protocol):
    """Native code with every shape, stride and number bound, so that only addresses are missing."""

    @property
    def outputs(self) -> Sequence[tuple[tuple[int, ...], str]]:
        """The shape and dtype of each contiguous, uninitialised array to allocate. A workspace is one of them."""

    def __call__(self, addresses: Sequence[int], context: Context) -> None:
        """Run on the inputs' addresses followed by the outputs'. Several threads may call at once."""


class Runtime(Library, abc.ABC):
    """A front end as back ends see it. Native back ends touch arrays through these methods alone."""

    @abc.abstractmethod
    def describe(self, array: AnyArray) -> Spec:
        """In the array's own axis order."""

    @abc.abstractmethod
    def run(self, launch: Launch, inputs: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """Allocate the launch's outputs beside `inputs[0]`, run or stage it, and return them."""

    def context(self, like: AnyArray) -> Context | None:
        """Where launches beside `like` run; None while they are only recorded, so that nothing may be kept."""
        return Context()


class Kernels(Protocol):
    """A back end's answer to one problem. It is cached, so what is worked out here costs a warm call nothing."""

    @property
    def tile(self) -> tuple[int, int]:
        """The queries and keys in a tile of the forward pass."""

    def forward(self, runtime: Runtime, inputs: Inputs) -> Result: ...

    def backward(
        self, runtime: Runtime, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        """Gradients to q, k, v and the captures in `slots`. The sinks' gradient needs no kernel."""

    def source(self) -> str:
        """The code that was generated for the variant."""


class Backend(Protocol):
    """A module with these two functions."""

    def refusal(self, problem: Problem) -> str | None:
        """Why this back end cannot run the problem, as a clause such as "it needs a 16-bit dtype"; None if it can."""

    def prepare(self, problem: Problem) -> Kernels:
        """Kernels compile when first run, so that `explain` stays cheap."""
