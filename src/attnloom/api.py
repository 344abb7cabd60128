"""The public functions that compute."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, cast

from attnloom.arrays import AnyArray, dtype_name, library_of
from attnloom.call.arguments import Call, Inputs
from attnloom.call.parallel import Parallel
from attnloom.call.parsing import parse, with_paging
from attnloom.expr.nodes import FLOAT_DTYPES
from attnloom.expr.tracing import Function
from attnloom.frontends.base import Frontend, frontend_of
from attnloom.sharding.merging import merged_totals


def attention(
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    *,
    mask: Function | None = None,
    score: Function | Sequence[Function] | None = None,
    scale: float | None = None,
    q_offset: int | AnyArray | None = None,
    kv_offset: int | AnyArray = 0,
    sinks: AnyArray | None = None,
    dropout: float = 0.0,
    seed: int | AnyArray | None = None,
    layout: str | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    parallel: Parallel | None = None,
    backend: str | None = None,
    invariant: bool = False,
) -> Any:
    """Fused, block-sparse attention. The steps are: scale, score, mask, softmax, dropout.

    Args:
        q: Queries, `[batch, head, token, dim]` in the default layout.
        k: Keys. Their heads must divide the queries', and their batch may be 1.
        v: Values, like the keys but with a dim of their own.
        mask: `(b, h, q_idx, kv_idx) -> bool`, True where visible. `None` leaves everything visible.
        score: `(score, b, h, q_idx, kv_idx) -> score`, or a list of them to apply in order. `-inf` hides a key.
        scale: What the dot products are multiplied by; `dim ** -0.5` by default.
        q_offset: The position of the first query: an int, or one per batch entry. It is needed when the lengths differ
            and a function reads `q_idx`: 0 lines up the starts, and `kv_len - q_len` the ends.
        kv_offset: The position of the first key.
        sinks: One logit per query head that joins the softmax and has no value.
        dropout: The share of weights to drop. The choice depends only on the seed and the four indices.
        seed: An int, an array with no axes or a JAX key. With torch it may be left to torch's generator.
        layout: `"bhsd"`, or `"bshd"` for `[batch, token, head, dim]`. JAX callers must name one.
        return_lse: Also return each row's log-sum-exp, in natural log and of shape `out.shape[:-1]`.
        deterministic: Give the same bits on every run, gradients included.
        parallel: For sharded arrays: mesh axis names, the kind of exchange, or a balanced token order.
        backend: `"cpu"`, `"hopper"`, `"triton"`, `"tpu"` or `"portable"`; by default the fastest that accepts the call.
        invariant: Give a query the same bits in any batch, chunk or pack, in `attention` and in `paged_attention`.

    Returns:
        The output, of the same kind, device, dtype and layout as `q`, or `(out, lse)`. A query that sees no key gives
        zeros and an lse of `-inf`.
    """
    if (library := library_of(q, "q")).is_staging():
        given = (q, k, v, mask, score, scale, q_offset, kv_offset, sinks, dropout, seed, layout, return_lse)
        return library.stage(attention, *given, deterministic, parallel, backend, invariant)
    frontend = cast(Frontend, library) if type(q) is type(k) is type(v) else frontend_of(q=q, k=k, v=v)
    call, inputs = parse(
        frontend, q, k, v, mask, score, scale, q_offset, kv_offset, sinks, dropout, seed, layout, deterministic,
        backend, invariant,
    )  # fmt: skip
    if parallel is None:
        out, lse, _ = frontend.attend(call, inputs)
    elif isinstance(parallel, Parallel):
        out, lse, _ = frontend.attend_parallel(call, inputs, parallel)
    else:
        raise TypeError(f"parallel must be an attnloom.Parallel or None, but is a {type(parallel).__name__}.")
    return (out, lse) if return_lse else out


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
    invariant: bool = False,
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
        backend: `"cpu"`, `"hopper"`, `"triton"` or `"portable"`; by default the fastest that accepts the call.
        invariant: Give a query the same bits in any batch, chunk or pack, in `attention` and in `paged_attention`.

    Returns:
        The output, `[token, head, dim]` with the dim of the values, or `(out, lse)`.
    """
    if library_of(q, "q").is_staging():
        given = (q, k_pages, v_pages, page_table, kv_lengths, mask, q_lengths, score, scale, q_offset, kv_offset, sinks)
        flags = return_lse, deterministic, backend, invariant
        return library_of(q).stage(paged_attention, *given, k_scale, v_scale, *flags)
    frontend = frontend_of(q=q, k_pages=k_pages, v_pages=v_pages)
    call, inputs = parse_paged(
        frontend, q, k_pages, v_pages, page_table, kv_lengths, mask, q_lengths, score, scale, q_offset, kv_offset,
        sinks, k_scale, v_scale, deterministic, backend, invariant,
    )  # fmt: skip
    out, lse, _ = frontend.attend(call, inputs)
    return (out[0], lse[0]) if return_lse else out[0]


def parse_paged(
    frontend: Frontend, q: AnyArray, k_pages: AnyArray, v_pages: AnyArray, page_table: Any, kv_lengths: Any, mask: Any,
    q_lengths: Any, score: Any, scale: Any, q_offset: Any, kv_offset: Any, sinks: Any, k_scale: Any, v_scale: Any,
    deterministic: bool, backend: str | None, invariant: bool,
) -> tuple[Call, Inputs]:  # fmt: skip
    if q.ndim != 3:
        raise ValueError(
            f"q must have the layout [token, head, dim], with the requests end to end, but has shape {tuple(q.shape)}."
        )
    offset = 0 if q_offset is None else q_offset
    call, inputs = parse(
        frontend, q[None], k_pages, v_pages, mask, score, scale, offset, kv_offset, sinks, 0.0, None, "bshd",
        deterministic, backend, invariant,
    )  # fmt: skip
    return with_paging(call, inputs, page_table, kv_lengths, q_lengths, k_scale, v_scale, q_offset is None)


def merge(outs: Sequence[AnyArray], lses: Sequence[AnyArray]) -> tuple[AnyArray, AnyArray]:
    """Combine the results of the same queries over disjoint sets of keys. Differentiable, also through empty parts.

    Sinks count in lse, so give them to just one of the calls.

    Returns:
        `(out, lse)`, as if one call had seen all the keys.
    """
    if len(outs) != len(lses) or not len(outs):
        raise ValueError(f"merge takes one lse for each output, and at least one, but has {len(outs)} and {len(lses)}.")
    named = {f"{name}[{i}]": x for name, arrays in (("outs", outs), ("lses", lses)) for i, x in enumerate(arrays)}
    library = frontend_of(**named)
    shape, dtype = tuple(outs[0].shape), dtype_name(outs[0].dtype)
    for name, array in named.items():
        is_out = name.startswith("outs")
        if tuple(array.shape) != (wanted := shape if is_out else shape[:-1]):
            raise ValueError(f"{name} has shape {tuple(array.shape)}, but beside outs[0] it must have {wanted}.")
        if (given := dtype_name(array.dtype)) not in FLOAT_DTYPES or (is_out and given != dtype):
            raise TypeError(f"{name} is of {given}. The outputs must share one float dtype, and each lse be a float.")
    wide = "float64" if dtype == "float64" else "float32"
    weights, lse, _ = merged_totals(library, [(library.cast(lse, wide), None) for lse in lses])
    parts = (library.cast(out, wide) * weight[..., None] for out, weight in zip(outs, weights, strict=True))
    return library.cast(functools.reduce(operator.add, parts), dtype), lse
