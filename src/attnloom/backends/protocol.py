"""What a back end offers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from attnloom.arrays import AnyArray, Library
from attnloom.call.arguments import Inputs
from attnloom.call.problem import Problem, Spec

Shapes = Sequence[tuple[tuple[int, ...], str]]  # a shape and a dtype for each of some contiguous arrays


class KernelError(RuntimeError):
    """A kernel failed to compile or load, through no fault of the caller. The next back end takes over."""


class Result(NamedTuple):
    """All that the backward pass needs of the forward pass, on whichever back end. Each is contiguous."""

    out: AnyArray
    lse: AnyArray  # natural log, sinks included; -inf for a row that sees nothing
    # What rounding took from lse. Under a huge bias, such as `finfo.min`, that is the log of the row's whole sum.
    lse_error: AnyArray


class Cotangents(NamedTuple):
    out: AnyArray  # contiguous, or with rows that are contiguous and aligned
    lse: AnyArray | None  # contiguous, like lse


class Gradients(NamedTuple):
    """In the inputs' dtype, and contiguous in the caller's layout. Of shared K and V, the batch may be still to sum."""

    q: AnyArray
    k: AnyArray
    v: AnyArray
    captures: tuple[AnyArray, ...]  # for the slots asked for: contiguous, in the compute dtype


class Given(NamedTuple):
    """What a backward pass depends on, beside the problem."""

    dout: Spec  # in the order [batch, head, token, dim]
    has_dlse: bool = False
    slots: tuple[int, ...] = ()  # the captures that get a gradient


class Tangents(NamedTuple):
    """Of the inputs, in forward mode. None stands for zero."""

    q: AnyArray | None
    k: AnyArray | None
    v: AnyArray | None
    sinks: AnyArray | None = None
    captures: tuple[AnyArray, ...] = ()  # for the slots asked for


class Varied(NamedTuple):
    """What a tangent pass depends on, beside the problem: the specs of the tangents, which are like the problem's."""

    q: Spec | None
    k: Spec | None
    v: Spec | None
    slots: tuple[int, ...] = ()  # the captures that have one. Those are the problem's last captures, in this order


@dataclass(frozen=True)
class Statistics:
    """Summaries of the attention weights, in float32. A sink takes its share of the softmax, and appears in none.

    Attributes:
        max_score: A query's largest visible score, after the score functions, or `-inf`. Shaped like lse.
        entropy: `-sum(w * log(w))` over a query's weights on keys, so 0 if it sees none. Shaped like lse.
        key_mass: A key's weight summed over the queries, for each query head. Shaped like lse, with keys for queries.
    """

    max_score: AnyArray
    entropy: AnyArray
    key_mass: AnyArray


class Context(NamedTuple):
    """Where a launch runs."""

    stream: int = 0  # a GPU stream's handle
    openmp: bool = False  # whether the framework's OpenMP workers should be borrowed


class Launch(Protocol):
    """Loaded native code, and how its numbers follow from the problem's, which may be `call.symbols`."""

    @property
    def outputs(self) -> Shapes:
        """The uninitialised arrays to allocate. Workspaces come after the results."""

    @property
    def constants(self) -> Sequence[int]:
        """Every number that the code takes, as signed 64-bit words."""

    @property
    def schedules(self) -> Sequence[Launch]:
        """A frozen mask's, from q and the captures. Their first outputs are kept, and are this one's last inputs."""

    @property
    def identity(self) -> Hashable:
        """Shared only by launches that do the same with the same constants."""

    @property
    def reports_status(self) -> bool:
        """Whether the output after the results says if a paged call's lengths or table were bad."""

    def __call__(self, constants: bytes, addresses: Sequence[int], context: Context) -> None:
        """Run on the inputs' addresses followed by the outputs'. Several threads may call at once."""


class Kernels(Protocol):
    """A back end's answer to one problem."""

    @property
    def tile(self) -> tuple[int, int]:
        """The queries and keys in a tile of the forward pass."""

    def source(self) -> str:
        """The code that was generated for the variant."""


class NativeKernels(Kernels, Protocol):
    """They never touch an array, so every framework runs the same. Any array stands in for one that a call lacks."""

    def forward(self) -> Launch:
        """From q, k, v, the sinks and the captures to the `Result`."""

    def backward(self, given: Given) -> Launch:
        """From q, k, v, the `Result`, the `Cotangents` and the captures to the `Gradients`, in a row."""

    def tangent(self, varied: Varied) -> Launch:
        """From q, k, v, the `Result`, the tangents of q, k and v and the captures to the tangents of out and lse."""

    def statistics(self) -> Launch:
        """From the arrays of `forward` to the fields of `Statistics`."""


class ArrayKernels(Kernels, Protocol):
    """They are written in the framework's own operations, and are prepared for each call, with plain numbers."""

    def forward(self, runtime: Library, inputs: Inputs) -> Result: ...

    def backward(
        self, runtime: Library, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        """The sinks' gradient needs no kernel."""

    def tangent(
        self, runtime: Library, inputs: Inputs, result: Result, tangents: Tangents, slots: tuple[int, ...]
    ) -> Sequence[AnyArray]:
        """Of out and lse. The captures' tangents come as in `Varied`, and that of the sinks needs no kernel."""

    def statistics(self, runtime: Library, inputs: Inputs) -> Sequence[AnyArray]:
        """The fields of `Statistics`."""


class Backend(Protocol):
    """A module with these two functions."""

    def refusal(self, problem: Problem) -> str | None:
        """Why this back end cannot run the problem, as a clause such as "it needs a 16-bit dtype"; None if it can."""

    def prepare(self, problem: Problem) -> Kernels:
        """Nothing compiles until a pass is asked for, so that `explain` stays cheap."""
