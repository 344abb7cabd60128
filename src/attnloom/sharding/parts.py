"""A call on a part of the arrays is the whole call with each index replaced by its global value.

Masks, scores and dropout are all expressions, so they follow, and no back end knows of sharding. Where a part lies is
an operand, so that all the ranks run the same kernels.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from attnloom.arrays import AnyArray, dtype_name
from attnloom.call.arguments import Call, Inputs
from attnloom.call.checks import Extent, check_arrays, check_variant
from attnloom.call.pages import checked_paging
from attnloom.call.parallel import ByAxis, Parallel, check_order
from attnloom.call.problem import Spec
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import (
    BATCH,
    HEAD,
    KV_INDEX,
    Q_INDEX,
    Q_POSITION,
    SCORE,
    SMALL,
    TRUE,
    Array,
    Node,
    Op,
    Type,
    const,
    is_pairwise,
    make,
    maximum,
    minimum,
    rewrite,
    substitute,
    walk,
)
from attnloom.expr.simplify import conjuncts
from attnloom.expr.variant import Variant, scalar_node
from attnloom.schedule.splits import Split
from attnloom.schedule.tiles import Grid, grids_over
from attnloom.sharding.exchange import seen_blocks

_LEAVES = BATCH, HEAD, Q_INDEX, KV_INDEX
_SHARD_PAIRS_AT_ONCE = 2**15  # under a token order few such pairs are decided whole, and each is 64 tiles a level down


class Follower(NamedTuple):
    """An axis of a captured array that is only ever read at `b`, `h` or `q_idx`, so that it can be sharded like q."""

    slot: int
    axis: int
    leader: int  # an index into `ByAxis`


class Part(NamedTuple):
    """Where a call's arrays lie in the whole.

    An entry is None where the axis is whole; the first index, as an int or an int32 array with no axes; or an int32
    array with the global index of each.
    """

    batch: Any = None
    heads: Any = None
    queries: Any = None
    keys: Any = None
    followers: tuple[Follower, ...] = ()  # the axes of captures that hold only a shard
    origins: ByAxis[Any] = ByAxis(None, None, None)  # the first index of those shards


class _Form(enum.Enum):
    NUMBER = enum.auto()
    FIRST = enum.auto()
    TABLE = enum.auto()


def spec_of(array: AnyArray) -> Spec:
    """Of an array whose strides do not matter or cannot be had."""
    return Spec.contiguous(tuple(array.shape), dtype_name(array.dtype))


def check_whole(call: Call, inputs: Inputs, how: Parallel) -> Extent:
    """Check a call against the shapes of all its parts together. The parts' own calls can no longer tell."""
    layout, (q, k, v) = call.options.layout, map(spec_of, inputs[:3])
    sinks, captures = None if inputs.sinks is None else spec_of(inputs.sinks), tuple(map(spec_of, inputs.captures))
    if call.options.paging is not None:
        checked_paging(call, (q, k, v), sinks, captures)
        return Extent.of(layout, q.shape, k.shape)
    check_arrays((q, k, v), sinks, layout)
    extent = Extent.of(layout, q.shape, k.shape)
    check_variant(call, captures, extent)
    check_order(how, extent.q_len, extent.kv_len)
    return extent


def place(call: Call, captures: Sequence[AnyArray], part: Part) -> tuple[Call, tuple[AnyArray, ...]]:
    """The call for a part, and its captures: the whole call's, then any arrays of `part`."""
    cut = tuple(follower for follower in part.followers if part.origins[follower.leader] is not None)
    leaders = {follower.leader for follower in cut}
    operands = (*part[:4], *(origin if i in leaders else None for i, origin in enumerate(part.origins)))
    forms = tuple(
        None if x is None else _Form.NUMBER if isinstance(x, int) else _Form.TABLE if x.ndim else _Form.FIRST
        for x in operands
    )
    variant = _placed(call.variant, forms, cut, len(call.scalars), len(captures))
    numbers = (x for x in operands if isinstance(x, int))
    arrays = (x for x in operands if not isinstance(x, int | None))
    return Call(variant, (*call.scalars, *numbers), call.options), (*captures, *arrays)


@functools.lru_cache(maxsize=1024)
def _placed(
    variant: Variant, forms: tuple[_Form | None, ...], followers: tuple[Follower, ...], scalars: int, arrays: int
) -> Variant:
    def operand(position: int, *index: Node) -> Node:
        earlier = [form for form in forms[:position] if form]
        if forms[position] is _Form.NUMBER:
            node = scalar_node(scalars + earlier.count(_Form.NUMBER), Type.INT)
        else:
            slot = arrays + len(earlier) - earlier.count(_Form.NUMBER)
            node = make(Op.READ, Type.INT, index, Array(slot, "int32"))
        return minimum(maximum(node, 0), SMALL)  # changes nothing, but proves that 32 bits do and no read wraps

    origins = {(slot, axis): operand(len(_LEAVES) + leader) for slot, axis, leader in followers}

    def within_shard(node: Node) -> Node:
        if node.op is not Op.READ:
            return node
        indices = (index - origins.get((node.attr.slot, axis), 0) for axis, index in enumerate(node.args))
        return make(Op.READ, node.type, tuple(indices), node.attr)

    global_values = {
        leaf: operand(position, leaf) if forms[position] is _Form.TABLE else operand(position) + leaf
        for position, leaf in enumerate(_LEAVES)
        if forms[position]
    }
    mask, score, keep = (substitute(rewrite(root, within_shard), global_values) for root in variant.placed()[:3])
    return Variant(mask, score, keep, const(0), const(0))


def within(call: Call, limits: Extent) -> Call:
    """The call with the indices at and beyond each limit hidden, for padded arrays. A limit of 0 is none."""
    variant, scalars = call.variant, call.scalars
    for leaf, limit in zip(_LEAVES, limits, strict=True):
        if limit:
            stop, scalars = scalar_node(len(scalars), Type.INT), (*scalars, limit)
            # The captures are not padded, and a bare index that ran off one would raise.
            variant = Variant(*(substitute(root, {leaf: minimum(leaf, stop - 1)}) for root in variant))
            variant = variant._replace(mask=variant.mask & (leaf < stop))
    return Call(variant, scalars, call.options)


def followers(call: Call, shapes: Sequence[tuple[int, ...]], extent: Extent, how: Parallel) -> list[Follower]:
    """The axes of the captures that a rank needs only its own shard of."""
    is_paged = call.options.paging is not None
    leaders = {HEAD: 1} if is_paged else {BATCH: 0, HEAD: 1}
    if how.order is None and how.exchange == "blocks" and not is_paged:
        offset = call.variant.q_offset
        starts_at_zero = offset.op is Op.SCALAR and call.scalars[offset.attr.slot] == 0
        leaders |= dict.fromkeys((Q_INDEX, Q_POSITION) if starts_at_zero else (Q_INDEX,), 2)
    found: dict[tuple[int, int], int | None] = {}
    for node in walk(*call.variant):
        if node.op is Op.READ:
            read_at = [leaders.get(index.args[0] if index.op is Op.FIT else index) for index in node.args]
            for axis, leader in enumerate(read_at):
                is_consistent = found.get((node.attr.slot, axis), leader) == leader and read_at.count(leader) == 1
                found[node.attr.slot, axis] = leader if is_consistent else None
    return [
        Follower(slot, axis, leader)
        for (slot, axis), leader in found.items()
        if leader is not None and shapes[slot][axis] == extent[leader]
    ]


def scale_axes(call: Call, shapes: Sequence[tuple[int, ...]]) -> dict[int, int]:
    """By slot, the last axis of each of a paged call's scales that has an entry for each KV head."""
    slots = () if call.options.paging is None else (call.options.paging.k_scale, call.options.paging.v_scale)
    return {slot: len(shapes[slot]) - 1 for slot in slots if slot is not None and shapes[slot][-1:] > (1,)}


def refuse_to_gather(call: Call, slot: int, shape: tuple[int, ...], axis: int, mesh_axis: str) -> None:
    """Raise for a sharded capture with an entry for each pair. One with an entry for each token is small, and every
    rank needs the keys' entries to know what to fetch, so that may be gathered."""
    for node in walk(*call.variant):
        is_read = node.op is Op.READ and node.attr.slot == slot
        if is_read and is_pairwise(node) and not any(map(is_pairwise, node.args)):
            raise ValueError(
                f"An array of shape {shape} that a mask or score reads for each pair has its axis {axis} sharded over "
                f"mesh axis {mesh_axis}, and would have to be gathered. Shard only its batch, head and query axes, "
                "and as q's are (the query axis not with an order or an exchange of heads), or replicate it."
            )


def tokens(runs: Sequence[range], order: np.ndarray | None) -> int | np.ndarray:
    """A `Part`'s entry for the tokens in these runs of places."""
    if order is None and len(runs) == 1:
        return runs[0].start
    places = np.concatenate([np.arange(run.start, run.stop, dtype=np.int32) for run in runs])
    return places if order is None else order[places]


def mask_alone(call: Call, reads_arrays: bool = True) -> Call:
    """The call without what does not shape its schedule, as a key. Without arrays, the mask may let more through."""
    variant = call.variant.placed()
    kept = [node for node in conjuncts(variant.mask) if reads_arrays or not read_slots(node)]
    mask = functools.reduce(Node.__and__, kept, TRUE)
    used = {node.attr.slot for node in walk(mask) if node.op is Op.SCALAR}
    scalars = tuple(value if slot in used else 0 for slot, value in enumerate(call.scalars))
    return Call(Variant(mask, SCORE, TRUE, const(0), const(0)), scalars, call.options)


def read_slots(root: Node) -> set[int]:
    return {node.attr.slot for node in walk(root) if node.op is Op.READ}


def host_grids(
    call: Call, captures: Sequence[AnyArray], extent: Extent, tile: tuple[int, int], float_dtype: str = "float32"
) -> Iterator[Grid]:
    mask = lower(call.variant, wide_slots(call.scalars)).mask
    return grids_over(mask, Evaluator(call.scalars, captures, float_dtype=float_dtype), extent, tile)


class Survey(NamedTuple):
    """What decides which blocks of keys some ranks' queries see."""

    call: Call  # as `mask_alone` gives it
    part: Part  # of the ranks' batch entries and heads
    batch: int
    heads: int
    queries: Split
    keys: Split
    parallel: Parallel
    float_dtype: str = "float32"

    def seen(self, captures: Sequence[AnyArray], ranks: range, together: int = 1) -> np.ndarray:
        """`[row, owner, block]`, where a row is `together` blocks of these ranks' queries."""
        order, keys = self.parallel.order, self.keys
        rows = len(ranks) * self.queries.blocks // together
        if 0 in (self.batch, self.heads, self.queries.length, keys.length):
            return np.zeros((rows, keys.ranks, keys.blocks), bool)
        places = self.queries.aligned(ranks), keys.aligned(range(keys.ranks))
        of_queries, of_keys = (x if order is None else order[x] for x in places)
        call, captures = place(self.call, captures, self.part._replace(queries=of_queries, keys=of_keys))
        extent = Extent(self.batch, self.heads, len(of_queries), len(of_keys))
        grids = host_grids(call, captures, extent, (self.queries.block, keys.block), self.float_dtype)
        seen = seen_blocks(grids, (rows, keys.ranks * keys.blocks), together).reshape(rows, keys.ranks, keys.blocks)
        queries = self.queries.block_lengths()[ranks.start : ranks.stop].reshape(rows, together, 1, 1).sum(1)
        return np.where(queries * keys.block_lengths() > 0, seen, False)

    def needs(self, captures: Sequence[AnyArray]) -> np.ndarray:
        """`[receiver, owner, block]`, for all the ranks."""
        everyone, step = range(self.queries.ranks), max(1, _SHARD_PAIRS_AT_ONCE // self.keys.ranks)
        groups = (everyone[start : start + step] for start in everyone[::step])
        return np.concatenate([self.seen(captures, ranks, self.queries.blocks) for ranks in groups])
