"""The validated, frozen description of one call: everything about it but the data."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from attnloom.expr.lowering import Lowered

MAX_DIM = 576  # of the kernels; `portable` takes any
QUANTISED_DTYPES = ("float8_e4m3fn", "int8")  # what pages may hold besides the dtype of q
T = TypeVar("T")


class Layout(enum.Enum):
    BHSD = "bhsd"
    BSHD = "bshd"

    __hash__ = object.__hash__

    def swap(self, axes: tuple[T, ...]) -> tuple[T, ...]:
        """Sizes or strides from this layout's order to `[batch, head, token, ...]`, or back."""
        return axes if self is Layout.BHSD else (axes[0], axes[2], axes[1], *axes[3:])


class Device(NamedTuple):
    kind: str  # "cpu", "cuda", "hip", "tpu", or the framework's name for anything else
    number: int = 0
    threads: int = 1  # how many a CPU kernel may use


class Spec(NamedTuple):
    """An array without its data. Strides count elements, and may be zero or negative."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    aligned: bool = True  # the address is a multiple of 16 bytes

    @staticmethod
    def contiguous(shape: tuple[int, ...], dtype: str) -> Spec:
        return Spec(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), dtype)

    def swapped(self, layout: Layout) -> Spec:
        return Spec(layout.swap(self.shape), layout.swap(self.strides), self.dtype, self.aligned)


class PagedSlots(NamedTuple):
    """Which of a call's captures describe its cache, and the scales that were given as numbers."""

    kv_lengths: int
    q_lengths: int | None
    table: int | None
    k_scale: int | None
    k_factor: float
    v_scale: int | None
    v_factor: float


class Scale(NamedTuple):
    """A key or value is what is stored, times `factor`, times its entry in the float capture `slot` if there is one."""

    factor: float = 1.0
    slot: int | None = None
    strides: tuple[int, ...] = (0, 0, 0)  # over [page, slot, kv_head]


class Paging(NamedTuple):
    """How a paged call's tokens belong to requests. Its arrays are captures, named here by slot: int32 or int64.

    Their values are unchecked, so a kernel clamps them. Rows of q that belong to no request are empty.
    """

    requests: int
    capacity: int  # the most keys that a request has room for
    table: int | None  # [request, page]; None if request r owns page r
    kv_lengths: int  # [request]
    q_lengths: int | None  # [request]; None if there is exactly one token for each request
    k_scale: Scale
    v_scale: Scale
    q_limit: int  # longer requests run off the variant's arrays: an error where the host can tell
    kv_limit: int


@dataclass(frozen=True, slots=True)
class Problem:
    """The specs of q, k and v are `[batch, head, token, dim]` whatever the layout, with a unit last stride.

    K and V that the batch shares have the full batch size here, and a batch stride of 0. Results are contiguous in
    `layout`; see `result`. Query head `h` reads KV head `h // group`.

    Heads, dims and the page size are plain numbers. Any other size, stride or scalar may be a `symbols.Symbol`.

    With `paging`, q is `[1, head, token, dim]`, k and v are `[page, kv_head, slot, dim]`, and the layout is "bshd".
    `batch` then counts requests, and `q_len` and `kv_len` are upper limits for one request.
    """

    q: Spec
    k: Spec
    v: Spec
    layout: Layout
    device: Device
    variant: Lowered
    scalars: tuple[int | float, ...]  # by slot: each is an int or a float, as its node says
    captures: tuple[Spec, ...]  # by slot, in their own axis order; no axis is empty
    scale: float  # positive and finite; any other scale has become part of the score
    dropout: float = 0.0  # weights for which `variant.keep` holds are scaled by 1 / (1 - dropout)
    has_sinks: bool = False
    deterministic: bool = False
    allow_tf32: bool = False
    paging: Paging | None = None
    invariant: bool = False  # implies `deterministic`
    # Whether a backward pass may follow. It rounds its dot products as the forward pass's tile step does, and a large
    # logit that a decoding kernel had rounded otherwise would get the wrong weight.
    for_backward: bool = False
    is_frozen: bool = False  # whether the mask's schedule is kept between calls
    shares_kv: bool = False  # whether K and V both came with batch 1, so that their gradients may have batch 1 too
    v_is_k: bool = False  # whether V is a view of the leading columns of K

    @property
    def paged(self) -> Paging:
        assert self.paging is not None
        return self.paging

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.paging is None else self.paging.requests

    @property
    def heads(self) -> int:
        return self.q.shape[1]

    @property
    def kv_heads(self) -> int:
        return self.k.shape[1]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def q_len(self) -> int:
        return 1 if self.paging is not None and self.paging.q_lengths is None else self.q.shape[2]

    @property
    def kv_len(self) -> int:
        return self.k.shape[2] if self.paging is None else self.paging.capacity

    @property
    def dim(self) -> int:
        return self.q.shape[3]

    @property
    def v_dim(self) -> int:
        return self.v.shape[3]

    @property
    def dtype(self) -> str:
        return self.q.dtype

    @property
    def compute_dtype(self) -> str:
        """The dtype of scores, lse, sinks and the gradients of captures."""
        return "float64" if self.dtype == "float64" else "float32"

    @property
    def is_empty(self) -> bool:
        """Whether there is no pair at all. Back ends never see such a problem."""
        return 0 in (self.batch, self.heads, self.q_len, self.kv_len, self.k.shape[0])

    def result(self, shape: tuple[int, ...], dtype: str) -> Spec:
        """A result of shape `[batch, head, token, ...]`, in that order, laid out contiguously in the call's layout."""
        return Spec.contiguous(self.layout.swap(shape), dtype).swapped(self.layout)

    @property
    def out(self) -> Spec:
        return self.result((*self.q.shape[:3], self.v_dim), self.dtype)

    @property
    def lse(self) -> Spec:
        return self.result(self.q.shape[:3], self.compute_dtype)

    @property
    def key_mass(self) -> Spec:
        return self.result((self.batch, self.heads, self.kv_len), self.compute_dtype)
