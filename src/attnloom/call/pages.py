"""Whether a paged call's pools, table and lengths suit each other. An error names the cause and the fix."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from attnloom.arrays import AnyArray, Library
from attnloom.call.arguments import Call
from attnloom.call.checks import Extent, check_sinks, check_variant
from attnloom.call.problem import QUANTISED_DTYPES, PagedSlots, Paging, Problem, Scale, Spec
from attnloom.call.stock import check_rows
from attnloom.expr.nodes import FLOAT_DTYPES, KV_INDEX, KV_POSITION, Q_INDEX, SMALL, Axes, Node, Op, rewrite, side, walk
from attnloom.expr.variant import Variant

NO_GRADIENT = (
    "paged_attention has no gradient. To train, gather each request's keys and values and call attnloom.attention "
    "with the same mask and score; to decode, detach the inputs or turn gradients off."
)


def checked_paging(call: Call, qkv: Sequence[Spec], sinks: Spec | None, captures: tuple[Spec, ...]) -> Paging:
    """q is `[1, token, head, dim]`, and k and v are `[page, slot, kv_head, dim]`."""
    slots = call.options.paging
    assert slots is not None
    _check_pools(*qkv)
    (_, tokens, heads, _), pool = qkv[0].shape, qkv[1].shape[:3]
    check_sinks(sinks, heads)
    requests, capacity = _checked_extent(slots, captures, tokens, pool)
    # The lengths are data, so each array that is read along a token axis sets a limit for them.
    check_variant(call._replace(variant=_ragged(call.variant)), captures, Extent(requests, heads, 1, 1))
    check_rows(call, captures, tokens)
    limits = _limits(call, captures)
    return Paging(
        requests=requests,
        capacity=capacity,
        table=slots.table,
        kv_lengths=slots.kv_lengths,
        q_lengths=slots.q_lengths,
        k_scale=_scale("k_scale", slots.k_factor, slots.k_scale, captures, pool),
        v_scale=_scale("v_scale", slots.v_factor, slots.v_scale, captures, pool),
        q_limit=limits[Axes.Q],
        kv_limit=min(capacity, limits[Axes.KV]),
    )


def _check_pools(q: Spec, k: Spec, v: Spec) -> None:
    if q.dtype not in FLOAT_DTYPES:
        raise TypeError(f"q is of {q.dtype}. Convert it to one of {', '.join(FLOAT_DTYPES)}.")
    for name, pool in ("k_pages", k), ("v_pages", v):
        if pool.dtype not in (q.dtype, *QUANTISED_DTYPES):
            raise TypeError(
                f"{name} is of {pool.dtype}, but must be of q's dtype, {q.dtype}, or {' or '.join(QUANTISED_DTYPES)}."
            )

    def refuse(what: str) -> ValueError:
        return ValueError(
            f"{what}. q is {q.shape[1:]}, read in the layout [token, head, dim]; k_pages is {k.shape} and v_pages is "
            f"{v.shape}, read as [page, slot, kv_head, dim]. For another order of axes, pass a transposed view."
        )

    if len(k.shape) != 4 or len(v.shape) != 4:
        raise refuse("k_pages and v_pages must have four axes")
    (_, tokens, heads, dim), (_, page_size, kv_heads, k_dim) = q.shape, k.shape
    if k.shape[:3] != v.shape[:3]:
        raise refuse("k_pages and v_pages must agree in all but their last axis")
    if heads % kv_heads if kv_heads else heads:
        raise refuse(f"q's {heads} heads must be a multiple of the {kv_heads} heads of the pages")
    if dim != k_dim:
        raise refuse(f"q and k_pages must have the same head dim, but have {dim} and {k_dim}")
    if max(tokens, heads, page_size) > SMALL or k.shape[0] >= 2**31:
        raise refuse(f"There may be at most {SMALL} tokens, heads or slots in a page, and fewer than 2**31 pages")


def _checked_extent(
    slots: PagedSlots, captures: tuple[Spec, ...], tokens: int, pool: tuple[int, ...]
) -> tuple[int, int]:
    """How many requests there are, and how many keys each has room for."""
    (requests,) = captures[slots.kv_lengths].shape
    for name, slot in ("page_table", slots.table), ("q_lengths", slots.q_lengths):
        if slot is not None and captures[slot].shape[0] != requests:
            raise ValueError(
                f"{name} has shape {captures[slot].shape}, but kv_lengths has {requests} entries. "
                "Give each of them one per request."
            )
    if slots.q_lengths is None and tokens != requests:
        raise ValueError(
            f"q has {tokens} tokens (layout [token, head, dim]), but kv_lengths has {requests} requests. "
            "Pass one token for each request, or pass q_lengths."
        )
    if slots.table is None and pool[0] < requests:
        raise ValueError(
            f"With page_table=None request r owns page r, but there are {requests} requests and {pool[0]} pages."
        )
    width = 1 if slots.table is None else captures[slots.table].shape[1]
    return requests, min(width * pool[1], SMALL)


def _scale(name: str, factor: float, slot: int | None, captures: tuple[Spec, ...], pool: tuple[int, ...]) -> Scale:
    if slot is None:
        return Scale(factor)
    spec = captures[slot]
    missing = len(pool) - len(spec.shape)
    shape, strides = (1,) * missing + spec.shape, (0,) * missing + spec.strides
    if any(size not in (1, whole) for size, whole in zip(shape, pool, strict=True)):
        raise ValueError(f"{name} has shape {spec.shape}, which must broadcast to [page, slot, kv_head] = {pool}.")
    return Scale(factor, slot, tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)))


@functools.lru_cache(maxsize=256)
def _ragged(variant: Variant) -> Variant:
    """Without the marks that tie an axis to one length of queries or keys."""

    def unmarked(node: Node) -> Node:
        return node.args[0] if node.op is Op.FIT and side(node) is not Axes.NONE else node

    return Variant(*(rewrite(root, unmarked) for root in variant))


def _limits(call: Call, captures: tuple[Spec, ...]) -> dict[Axes, int]:
    """The most queries and keys of one request for which the variant's arrays have an entry each."""
    limits = {Axes.Q: SMALL, Axes.KV: SMALL}
    offset = call.variant.kv_offset
    for node in walk(*call.variant):
        if node.op is not Op.READ:
            continue
        for index, count in zip(node.args, captures[node.attr.slot].shape, strict=True):
            leaf = index.args[0] if index.op is Op.FIT else index
            if index.op is Op.FIT and leaf.op is Op.FLOORDIV and leaf.args[1].op is Op.SCALAR:
                leaf, count = leaf.args[0], count * call.scalars[leaf.args[1].attr.slot]
            elif leaf is KV_POSITION and offset.op is Op.SCALAR:
                leaf, count = KV_INDEX, count - call.scalars[offset.attr.slot]
            if leaf in (Q_INDEX, KV_INDEX):
                limits[leaf.axes] = min(limits[leaf.axes], count)
    return limits


def check_values(problem: Problem, library: Library, captures: Sequence[AnyArray]) -> bool:
    """Raise if a length or a used table entry is wrong. Returns False if the values are not at hand on the host."""
    paging = problem.paged
    slots = [slot for slot in (paging.kv_lengths, paging.q_lengths, paging.table) if slot is not None]
    if problem.device.kind != "cpu" or not library.can_inspect([captures[slot] for slot in slots]):
        return False
    values = {slot: library.to_numpy(captures[slot]).astype(np.int64) for slot in slots}
    pages, _, page_size, _ = problem.k.shape
    kv_lengths = values[paging.kv_lengths]
    room = "page" if paging.table is None else "row of page_table"
    _check_lengths("kv_lengths", kv_lengths, paging.capacity, f"A request's {room} holds {paging.capacity} keys")
    _check_lengths("kv_lengths", kv_lengths, paging.kv_limit, _too_short(paging.kv_limit, "keys"))
    if paging.q_lengths is not None:
        q_lengths, tokens = values[paging.q_lengths], problem.q.shape[2]
        _check_lengths("q_lengths", q_lengths, tokens, f"q has {tokens} tokens")
        _check_lengths("q_lengths", q_lengths, paging.q_limit, _too_short(paging.q_limit, "queries"))
        if q_lengths.sum() > tokens:
            raise ValueError(
                f"q_lengths adds up to {q_lengths.sum()}, but q has {tokens} tokens (layout [token, head, dim])."
            )
    if paging.table is None:
        return True
    table = values[paging.table]
    is_used = np.arange(table.shape[1]) * page_size < kv_lengths[:, None]
    for request, column in np.argwhere(is_used & ((table < 0) | (table >= pages)))[:1]:
        raise IndexError(
            f"page_table[{request}, {column}] is {table[request, column]}, but the pool has {pages} pages, and "
            f"kv_lengths[{request}] = {kv_lengths[request]} reaches that entry. Give it a page, or shorten the request."
        )
    return True


def _too_short(limit: int, noun: str) -> str:
    return f"An array that the mask or score reads has entries for {limit} {noun} of a request"


def _check_lengths(name: str, lengths: np.ndarray, limit: int, reason: str) -> None:
    for request in np.flatnonzero((lengths < 0) | (lengths > limit))[:1]:
        raise ValueError(f"{name}[{request}] is {lengths[request]}. {reason}, so it must be from 0 to {limit}.")
