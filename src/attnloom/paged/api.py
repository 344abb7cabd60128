"""Attention over a paged cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from attnloom.arguments import parse
from attnloom.arrays import AnyArray, dtype_name, is_array, library_of
from attnloom.backends.protocol import Inputs
from attnloom.checks import Call
from attnloom.expr.nodes import BATCH, SMALL, Array, Node, Op, Type, make, maximum, minimum
from attnloom.expr.stock import array_argument, number_argument
from attnloom.expr.tracing import Function
from attnloom.frontends.base import frontend_of
from attnloom.problem import PagedSlots

_SCALE_SHAPES = {0: "[]", 1: "[kv_head]", 2: "[slot, kv_head]", 3: "[page, slot, kv_head]"}


def paged_attention(
    q: AnyArray,
    k_pages: AnyArray,
    v_pages: AnyArray,
    page_table: AnyArray | None,
    kv_lengths: AnyArray,
    *,
    mask: Function | None,
    q_lengths: AnyArray | None = None,
    score: Function | Sequence[Function] | None = None,
    scale: float | None = None,
    q_offset: int | AnyArray | None = None,
    kv_offset: int | AnyArray = 0,
    sinks: AnyArray | None = None,
    k_scale: float | AnyArray | None = None,
    v_scale: float | AnyArray | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention of a ragged batch of requests over a paged cache, with the masks and scores of `attention`.

    In a mask or score, `b` is the request and indices count within it. There is no gradient.

    Args:
        q: Queries, `[token, head, dim]`, with the requests end to end.
        k_pages: Keys, `[page, slot, kv_head, dim]`, of q's dtype, float8 e4m3 or int8. Unused slots may hold NaN.
        v_pages: Values, like the keys but with a dim of their own. They may be a view of the keys.
        page_table: `[request, page]`; unused entries may hold anything. With `None`, request `r` owns page `r`.
        kv_lengths: How many keys each request has, the new tokens included.
        mask: As in `attention`. `None` leaves everything visible, so several new tokens need `masks.causal()`.
        q_lengths: How many queries each request has; one by default. Rows of `q` past their sum are empty.
        score: As in `attention`.
        scale: What the dot products are multiplied by; `dim ** -0.5` by default.
        q_offset: The position of each request's first query. By default the queries are its last positions.
        kv_offset: The position of each request's first key.
        sinks: One logit per query head that joins the softmax and has no value.
        k_scale: A key is what is stored times this: a number, or an array that broadcasts to `[page, slot, kv_head]`.
        v_scale: The same for values.
        return_lse: Also return each row's log-sum-exp, `[token, head]`.
        deterministic: Make a request's bits independent of the other requests and of where its pages lie.
        backend: `"cpu"`, `"triton"` or `"portable"`; by default the fastest that accepts the call.

    Returns:
        The output, `[token, head, dim]` with the dim of the values, or `(out, lse)`.
    """
    if library_of(q, "q").is_staging():
        given = (q, k_pages, v_pages, page_table, kv_lengths, mask, q_lengths, score, scale, q_offset, kv_offset, sinks)
        return library_of(q).stage(paged_attention, *given, k_scale, v_scale, return_lse, deterministic, backend)
    frontend = frontend_of(q=q, k_pages=k_pages, v_pages=v_pages)
    if q.ndim != 3:
        raise ValueError(
            f"q must have the layout [token, head, dim], with the requests end to end, but has shape {tuple(q.shape)}."
        )
    offset = 0 if q_offset is None else q_offset
    call, inputs = parse(
        frontend, q[None], k_pages, v_pages, mask, score, scale, offset, kv_offset, sinks, 0.0, None, "bshd",
        deterministic, backend,
    )  # fmt: skip
    call, inputs = _with_paging(call, inputs, page_table, kv_lengths, q_lengths, k_scale, v_scale, q_offset is None)
    out, lse = frontend.attend(call, inputs)
    return (out[0], lse[0]) if return_lse else out[0]


def _with_paging(
    call: Call, inputs: Inputs, table: Any, kv_lengths: Any, q_lengths: Any, k_scale: Any, v_scale: Any, at_end: bool
) -> tuple[Call, Inputs]:
    """The cache's arrays travel after those that the variant captured, so front ends need not know of them."""
    arrays = list(inputs.captures)

    def indices(name: str, value: Any, rank: int, axes: str) -> int:
        array = array_argument(name, value, Type.INT, {rank: axes})
        if dtype_name(array.dtype) not in ("int32", "int64"):
            array = library_of(array).cast(array, "int32")
        arrays.append(array)
        return len(arrays) - 1

    def scale(name: str, value: Any) -> tuple[int | None, float]:
        if value is None:
            return None, 1.0
        if is_array(value) or isinstance(value, list | tuple):
            arrays.append(array_argument(name, value, Type.FLOAT, _SCALE_SHAPES))
            return len(arrays) - 1, 1.0
        if not math.isfinite(factor := float(number_argument(name, value, Type.FLOAT))):
            raise ValueError(f"{name} must be finite, but is {value}.")
        return None, factor

    slots = PagedSlots(
        indices("kv_lengths", kv_lengths, 1, "[request]"),
        None if q_lengths is None else indices("q_lengths", q_lengths, 1, "[request]"),
        None if table is None else indices("page_table", table, 2, "[request, page]"),
        *scale("k_scale", k_scale),
        *scale("v_scale", v_scale),
    )
    variant = call.variant
    if at_end:
        of_keys, of_queries = (
            None if slot is None else Array(slot, dtype_name(arrays[slot].dtype))
            for slot in (slots.kv_lengths, slots.q_lengths)
        )
        variant = variant._replace(q_offset=_last_positions(variant.kv_offset, of_keys, of_queries))
    call = Call(variant, call.scalars, call.options._replace(paging=slots))
    return call, inputs._replace(captures=tuple(arrays), memo=None)


@functools.cache
def _last_positions(kv_offset: Node, kv_lengths: Array, q_lengths: Array | None) -> Node:
    def length(array: Array) -> Node:
        """The limits change no valid length, and let kernels compute positions in 32 bits."""
        return minimum(maximum(make(Op.READ, Type.INT, (BATCH,), array), 0), SMALL)

    return kv_offset + (length(kv_lengths) - (1 if q_lengths is None else length(q_lengths)))
