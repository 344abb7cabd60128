"""Stock masks, and `Mask`, which combines them. A mask is True where a query sees a key.

Arrays with one entry per token are `[token]` or `[batch, token]`, and a batch axis of size 1 is shared.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnloom.arrays import AnyArray, is_array, library_of
from attnloom.call.stock import FIRST_ROW, GRID, HEADS
from attnloom.expr.nodes import Op, Type, const
from attnloom.expr.serial import to_text
from attnloom.expr.stand_ins import recorder_of
from attnloom.expr.stock import (
    PAINTERS,
    PAIR_SHAPES,
    Picture,
    Stock,
    array_argument,
    call_on_arrays,
    entry,
    fit,
    given,
    number_argument,
    offset,
)
from attnloom.expr.tracing import Function, Role, Traceable, index, trace
from attnloom.expr.values import Table, reduced
from attnloom.expr.variant import NUMBER_TYPES, Traced, join
from attnloom.schedule.trees import SMALL_TREE, ancestry, subtrees

__all__ = [
    "Mask",
    "band",
    "blocks",
    "causal",
    "chunked",
    "dense",
    "documents",
    "neighborhood",
    "padding",
    "prefix_lm",
    "selected",
    "sliding_window",
    "tree",
]


class Mask(Traceable):
    """A function `(b, h, q_idx, kv_idx) -> bool` that can be combined with `&`, `|` and `~`."""

    __slots__ = ("_function",)

    def __init__(self, function: Function) -> None:
        if not callable(function):
            raise TypeError(
                f"Mask takes a function {Role.MASK.signature}, but was given a {type(function).__name__}. "
                "For a boolean array, use masks.dense(array)."
            )
        self._function: Function = function._function if isinstance(function, Mask) else function

    def __call__(self, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return self._function(b, h, q_idx, kv_idx)

    def _trace(self, role: Role, like: Any) -> Traced:
        if role is not Role.MASK:
            raise TypeError(f"{self!r} is a mask, but was passed as `score`. Pass it as `mask`.")
        return trace(self._function, role, like)

    @property
    def _memo(self) -> dict[Any, Any] | None:
        return self._function.memo if type(self._function) is Frozen else None

    def __and__(self, other: Function) -> Mask:
        return _joined(Op.AND, self, Mask(other))

    def __rand__(self, other: Function) -> Mask:
        return Mask(other) & self

    def __or__(self, other: Function) -> Mask:
        return _joined(Op.OR, self, Mask(other))

    def __ror__(self, other: Function) -> Mask:
        return Mask(other) | self

    def __invert__(self) -> Mask:
        return Mask(Combination(Op.NOT, (self,)))

    def __bool__(self) -> bool:
        if sys._getframe(1).f_globals.get("__name__", "").startswith("torch._dynamo."):
            return True  # in torch 2.11 the compiler asks this of any object before it follows a call of it
        raise TypeError("A mask has no truth value. Combine masks with `&`, `|` and `~`, not `and`, `or` and `not`.")

    def __repr__(self) -> str:
        return getattr(self._function, "__name__", None) or repr(self._function)

    def draw(self, q_len: int, kv_len: int, *, b: int = 0, h: int = 0, q_offset: int = 0, tile: int = 1) -> Picture:
        """A picture that prints as text and shows as an image in notebooks.

        Long sides are drawn in cells of whole tiles of `tile` tokens, each empty, partial or full.
        """
        return PAINTERS[Role.MASK](self, (q_len, kv_len), b, h, q_offset, tile)

    def plot(self, q_len: int, kv_len: int, *, ax: Any = None, **options: int) -> Any:
        """`draw` on matplotlib axes, which are returned."""
        return self.draw(q_len, kv_len, **options).plot(ax)

    def frozen(self) -> Mask:
        """This mask with copies of the arrays and numbers that it reads now, so that its schedule can be reused."""
        return freeze(self)


def _joined(op: Op, first: Mask, second: Mask) -> Mask:
    """A chain of one operator stays flat, so that its length is not limited by Python's stack."""
    parts: tuple[Mask, ...] = ()
    for mask in first, second:
        inner = mask._function
        parts += inner.parts if isinstance(inner, Combination) and inner.op is op else (mask,)
    return Mask(Combination(op, parts))


def freeze(mask: Mask) -> Mask:
    """Not in the method, because torch.compile can replace only functions."""
    traced = trace(mask, Role.MASK)
    copies = tuple(library_of(array).copy(library_of(array).detach(array)) for array in traced.arrays)
    return Mask(Frozen(traced._replace(arrays=copies), repr(mask)))


@dataclass(frozen=True, slots=True, eq=False)
class Combination(Traceable):
    op: Op
    parts: tuple[Mask, ...]

    def __call__(self, *args: Any) -> Any:
        result = self.parts[0](*args)
        for part in self.parts[1:]:
            result = result & part(*args) if self.op is Op.AND else result | part(*args)
        return result ^ True if self.op is Op.NOT else result

    def _trace(self, role: Role, like: Any) -> Traced:
        traced = trace(self.parts[0], role, like)
        for part in self.parts[1:]:
            traced = join(self.op, traced, trace(part, role, like))
        return traced._replace(root=~traced.root) if self.op is Op.NOT else traced

    def __repr__(self) -> str:
        if self.op is Op.NOT:
            return f"~{self.parts[0]!r}"
        return f"({(' & ' if self.op is Op.AND else ' | ').join(map(repr, self.parts))})"


@dataclass(frozen=True, slots=True, eq=False)
class Frozen(Traceable):
    traced: Traced
    name: str
    memo: dict[Any, Any] = field(default_factory=dict)  # the back ends' schedules
    text: str = field(init=False)  # the expression, in a form that a compiler's graph can hold

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", to_text(self.traced.root))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts with an empty memo, whose entries know the original's addresses."""
        return Frozen, (self.traced, self.name)

    def __call__(self, *args: Any) -> Any:
        if recorder := recorder_of(args):
            return recorder.replay(self.traced, dict(zip(Role.MASK.value, args, strict=True)))
        return call_on_arrays(self, Role.MASK, args)

    def _trace(self, role: Role, like: Any) -> Traced:
        return self.traced

    def __repr__(self) -> str:
        return f"{self.name}.frozen()"


def _stock(rule: Function, *parameters: Any, derives: bool = False) -> Mask:
    return Mask(Stock(Role.MASK, rule, *parameters, derives=derives))


def _per_token(name: str, value: Any) -> AnyArray:
    return array_argument(name, value, Type.INT, {1: "[token]", 2: "[batch, token]"})


def _per_entry(name: str, value: Any) -> Any:
    if isinstance(value, int) or type(value) in NUMBER_TYPES:
        return number_argument(name, value)
    return array_argument(name, value, Type.INT, {0: "[]", 1: "[batch]"})


def _both_sides(name: str, of_q: AnyArray, of_kv: AnyArray | None, b: Any, q_idx: Any, kv_idx: Any) -> tuple[Any, Any]:
    """A query's and a key's entry: by index from an array each, or by position from one that they share."""
    if of_kv is None:
        return entry(f"q_{name}", of_q, [b], q_idx), entry(f"q_{name}", of_q, [b], kv_idx)
    sides = (f"q_{name}", of_q, q_idx), (f"kv_{name}", of_kv, kv_idx)
    q_entry, kv_entry = (entry(label, array, [b], fit(label, index(token))) for label, array, token in sides)
    return q_entry, kv_entry


def causal(q_positions: AnyArray | None = None, kv_positions: AnyArray | None = None) -> Mask:
    """Each query sees the keys up to and including its own position.

    With arrays, a key is visible where its entry is at most the query's. Positions that restart need `documents` too.
    """
    if q_positions is None:
        if kv_positions is not None:
            raise ValueError("causal was given kv_positions alone. Pass q_positions too.")
        return _CAUSAL
    of_keys = None if kv_positions is None else _per_token("kv_positions", kv_positions)
    return _stock(_causal, _per_token("q_positions", q_positions), of_keys)


def _causal(q_positions: Any, kv_positions: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    if q_positions is not None:
        q_idx, kv_idx = _both_sides("positions", q_positions, kv_positions, b, q_idx, kv_idx)
    return kv_idx <= q_idx


_CAUSAL = _stock(_causal, None, None)


def sliding_window(size: int | AnyArray) -> Mask:
    """Each query sees the latest `size` keys, counting its own position.

    >>> sliding_window(2).draw(4, 4)
    # . . .
    # # . .
    . # # .
    . . # #
    """
    return _stock(_sliding_window, number_argument("size", size, above=0))


def _sliding_window(size: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (kv_idx <= q_idx) & (q_idx - kv_idx < size)


def band(left: int | AnyArray | None, right: int | AnyArray | None) -> Mask:
    """Each query sees `left` keys before its position, its own, and `right` after. `None` leaves a side open.

    >>> band(1, None).draw(4, 4)
    # # # #
    # # # #
    . # # #
    . . # #
    """
    reaches = (None if x is None else number_argument(name, x) for name, x in (("left", left), ("right", right)))
    return _stock(_band, *reaches)


def _band(left: Any, right: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (left is None or q_idx - kv_idx <= left) & (right is None or kv_idx - q_idx <= right)


def documents(q_ids: AnyArray, kv_ids: AnyArray | None = None) -> Mask:
    """Tokens see those with the same id. A negative id is padding, which sees nothing. Ids may come in any order.

    A single array is read by position on both sides, so it also serves a call that has offsets.

    >>> documents([7, 7, 3, -1]).draw(4, 4)
    # # . .
    # # . .
    . . # .
    . . . .
    """
    return _stock(_documents, _per_token("q_ids", q_ids), None if kv_ids is None else _per_token("kv_ids", kv_ids))


def _documents(q_ids: Any, kv_ids: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    q_id, kv_id = _both_sides("ids", q_ids, kv_ids, b, q_idx, kv_idx)
    # Padding gets one id among queries and another among keys, which leaves one comparison for each pair.
    return np.where(q_id < 0, -2, q_id) == np.maximum(kv_id, -1)


def padding(kv_lengths: AnyArray, q_lengths: AnyArray | None = None) -> Mask:
    """Hides the keys, and optionally the queries, whose index is not below their batch entry's length."""
    if getattr(kv_lengths, "ndim", 0) == 2:
        raise ValueError(
            f"kv_lengths must have shape [batch], but has {tuple(kv_lengths.shape)}. "
            "For booleans that mark each entry's real keys, use masks.dense(is_real[:, None, None])."
        )
    of_queries = None if q_lengths is None else _per_entry("q_lengths", q_lengths)
    return _stock(_padding, _per_entry("kv_lengths", kv_lengths), of_queries)


def _padding(kv_lengths: Any, q_lengths: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    is_real_query = q_lengths is None or index(q_idx) < entry("q_lengths", q_lengths, [b])
    return (index(kv_idx) < entry("kv_lengths", kv_lengths, [b])) & is_real_query


def prefix_lm(prefix_lengths: int | AnyArray) -> Mask:
    """Causal, except that every query sees the whole of its batch entry's prefix."""
    return _stock(_prefix_lm, _per_entry("prefix_lengths", prefix_lengths))


def _prefix_lm(prefix_lengths: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return (kv_idx <= q_idx) | (kv_idx < entry("prefix_lengths", prefix_lengths, [b]))


def chunked(size: int | AnyArray) -> Mask:
    """Tokens see those in the same run of `size` positions. It is not causal by itself."""
    return _stock(_chunked, number_argument("size", size, above=0))


def _chunked(size: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return q_idx // size == kv_idx // size


def _sizes(name: str, value: int | Sequence[int], count: int) -> tuple[int, ...]:
    sizes = value if isinstance(value, Sequence) else (value,) * count
    return tuple(number_argument(name, size, above=0) for size in sizes)


def neighborhood(
    shape: int | Sequence[int],
    kernel: int | Sequence[int],
    *,
    dilation: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    causal: bool | Sequence[bool] = False,
    start: int = 0,
) -> Mask:
    """On a row-major grid of 1 to 3 axes, each token sees the `kernel` around it, shifted inward at the borders.

    `kernel`, `dilation`, `stride` and `causal` are one value or one for each axis, as in NATTEN.

    Args:
        shape: The grid's size along each axis.
        kernel: The tokens in a window. It begins `kernel // 2` before its leader.
        dilation: A token sees only those of its own remainder modulo this.
        stride: Each run of this many tokens shares the window of its leader, the one at `stride // 2`.
        causal: The leader is the run's last token, its window ends there, and shows nothing after the query.
        start: The grid's first position. Tokens outside the grid neither see nor are seen; add them with `|`.

    >>> neighborhood(5, 3).draw(5, 5)
    # # # . .
    # # # . .
    . # # # .
    . . # # #
    . . # # #
    >>> neighborhood(6, 2, dilation=2, causal=True).draw(6, 6)
    # . . . . .
    . # . . . .
    # . # . . .
    . # . # . .
    . . # . # .
    . . . # . #
    """
    shape = _sizes("shape", shape, 1)
    sizes = {"kernel": kernel, "dilation": dilation, "stride": stride}
    by_axis: dict[str, tuple[Any, ...]] = {name: _sizes(name, value, len(shape)) for name, value in sizes.items()}
    by_axis["causal"] = tuple(causal) if isinstance(causal, Sequence) else (causal,) * len(shape)
    for name, values in by_axis.items():
        if not 1 <= len(shape) == len(values) <= 3:
            raise ValueError(f"shape {shape} and {name} {values} must both have 1, 2 or 3 axes.")
    if not all(isinstance(flag, bool | np.bool_) for flag in by_axis["causal"]):
        raise TypeError(f"causal must be a bool, or one for each axis, but is {causal!r}.")
    kernel, dilation, stride, causal = by_axis.values()
    if any(width * step > extent for width, step, extent in zip(kernel, dilation, shape, strict=True)):
        dilated = f" with dilation {dilation}" if max(dilation) > 1 else ""
        raise ValueError(f"kernel {kernel}{dilated} is larger than the grid {shape}. Shrink it to fit.")
    if any(run > width for run, width in zip(stride, kernel, strict=True)):
        raise ValueError(
            f"stride {stride} is larger than the kernel {kernel}, so some queries would not see themselves."
        )
    return _stock(_neighborhood, shape, kernel, dilation, stride, causal, number_argument("start", start))


def _neighborhood(
    shape: Any,
    kernel: Any,
    dilation: Any,
    stride: Any,
    causal: Any,
    start: Any,
    b: Any,
    h: Any,
    q_idx: Any,
    kv_idx: Any,
) -> Any:
    visible, places = True, (q_idx - start, kv_idx - start)
    for axis, (extent, width, step, run) in enumerate(zip(shape, kernel, dilation, stride, strict=True)):
        query, key = places
        if axis + 1 < len(shape):
            query, key = (x // math.prod(shape[axis + 1 :]) for x in (query, key))
        if axis:
            query, key = query % extent, key % extent
        if step != 1:
            remainder = query % step
            visible = visible & (key % step == remainder)
            query, key, extent = query // step, key // step, extent // step + (remainder < extent % step)
        leader = (
            query if run == 1 else np.minimum(query // run * run + (run - 1 if causal[axis] else run // 2), extent - 1)
        )
        if causal[axis]:
            visible = visible & (np.maximum(leader - (width - 1), 0) <= key) & (key <= query)
        else:
            first = np.clip(leader - width // 2, 0, extent - width)
            visible = visible & (first <= key) & (key < first + width)
    place = fit(GRID, places[0])  # the windows keep the keys inside the grid
    return visible & ((place >= 0) & (place < math.prod(shape)))


def selected(indices: AnyArray, block: int = 1, q_block: int = 1) -> Mask:
    """Each query sees the keys, or the blocks of `block` keys, that its list names. Only those are loaded.

    Args:
        indices: Integers, `[batch, groups, ceil(q_len / q_block), n]` in either layout. The groups divide the query
            heads, and a batch of 1 is shared. `paged_attention` also takes `[token, groups, n]`, like its q. Entries
            come in any order; a repeated one counts once, and one that is negative or past the last key for nothing.
        block: The keys that an entry stands for: those whose index divided by this equals it.
        q_block: The queries that share a list.

    Outside a call, as in `draw`, `h` counts groups.

    >>> selected([[[[0, -1], [2, 0]]]], block=2, q_block=2).draw(4, 6)
    # # . . . .
    # # . . . .
    # # . . # #
    # # . . # #
    """
    shapes = {4: "[batch, groups, row, n]", 3: "in paged_attention [token, groups, n]"}
    indices = array_argument("indices", indices, Type.INT, shapes)
    for name, value in ("block", block), ("q_block", q_block):
        if is_array(value):
            raise TypeError(f"{name} must be an int, since it shapes the kernel's loads, but is an array.")
    block, q_block = number_argument("block", block, above=0), number_argument("q_block", q_block, above=0)
    if indices.ndim == 3 and q_block != 1:
        raise ValueError(f"indices of [token, groups, n] has a list for each query, but q_block is {q_block}.")
    return _stock(_selected, indices, block, q_block)


def _selected(indices: Any, block: Any, q_block: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    def is_size(axis: int, size: int) -> bool:
        return isinstance(indices.shape[axis], int) and indices.shape[axis] == size

    if is_size(-1, 0):
        return False
    recorder, zero = b.recorder, b.recorder.wrap(const(0))
    groups, step = recorder.along(indices, 1).node.args[0], recorder.along(indices, -1)
    group = zero if is_size(1, 1) else h // (given(HEADS, recorder, groups) // recorder.wrap(groups))
    if indices.ndim == 3:
        at = given(FIRST_ROW, recorder, zero.node) + index(q_idx), group
    else:
        row = fit("indices", index(q_idx) if q_block == 1 else index(q_idx) // q_block)
        at = zero if is_size(0, 1) else fit("indices", b), group, row  # type: ignore[assignment]
    key = index(kv_idx) if block == 1 else index(kv_idx) // block
    return reduced(Op.OR, Table(indices)[(*at, step)] == key, step)


def tree(parents: AnyArray) -> Mask:
    """The queries are the nodes of a tree: each sees itself, its ancestors and every key before the first node.

    `parents` is `[node]` or `[batch, node]`, with -1 for a root. The first node's position is the query offset.

    >>> tree([-1, 0, 0, 2]).draw(4, 6, q_offset=2)
    # # # . . .
    # # # # . .
    # # # . # .
    # # # . # #
    """
    return _stock(_tree, array_argument("parents", parents, Type.INT, {1: "[node]", 2: "[batch, node]"}), derives=True)


def _tree(parents: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    node, query = kv_idx - offset(q_idx), fit("parents", index(q_idx))
    if parents.shape[-1] <= SMALL_TREE:
        is_above = entry("parents", ancestry(parents), [b], query, node)
    else:
        first, stop = subtrees(parents)
        own = entry("parents", first, [b], query)
        is_above = (entry("parents", first, [b], node) <= own) & (own < entry("parents", stop, [b], node))
    return (node < 0) | (node < parents.shape[-1]) & is_above


def blocks(visible: AnyArray, block_size: int | tuple[int, int]) -> Mask:
    """Whole blocks of tokens see each other where `visible[..., q_block, kv_block]` is True.

    `visible` may have batch and head axes. `block_size` is an int or a pair, and the last block may be short.
    """
    sizes = _sizes("block_size", block_size, 2)
    if len(sizes) != 2:
        raise ValueError(f"block_size must be an int or a pair (queries, keys), but is {block_size}.")
    shapes = {2: "[q_block, kv_block]", 3: "[head, q_block, kv_block]", 4: "[batch, head, q_block, kv_block]"}
    return _stock(_blocks, array_argument("visible", visible, Type.BOOL, shapes), sizes)


def _blocks(visible: Any, sizes: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    inner = (fit("visible", index(token) // size) for token, size in zip((q_idx, kv_idx), sizes, strict=True))
    return entry("visible", visible, [b, h], *inner)


def dense(visible: AnyArray) -> Mask:
    """Visible where a boolean array, broadcast to `[batch, head, query, key]`, is True. Its empty tiles are skipped."""
    return _stock(_dense, array_argument("visible", visible, Type.BOOL, PAIR_SHAPES))


def _dense(visible: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return entry("visible", visible, [b, h, index(q_idx), index(kv_idx)])
