"""Summaries of the attention weights, in linear memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from attnloom.arrays import AnyArray, library_of
from attnloom.backends.protocol import Statistics
from attnloom.call.parsing import parse
from attnloom.expr.tracing import Function
from attnloom.frontends.base import frontend_of


def statistics(
    q: AnyArray,
    k: AnyArray,
    *,
    mask: Function | None = None,
    score: Function | Sequence[Function] | None = None,
    scale: float | None = None,
    q_offset: int | AnyArray | None = None,
    kv_offset: int | AnyArray = 0,
    sinks: AnyArray | None = None,
    layout: str | None = None,
) -> Statistics:
    """Each query's largest score and entropy, and each key's total weight. The arguments are those of `attention`.

    Fused kernels compute them, which skip hidden tiles and never hold the weights. There is no gradient.

    Returns:
        A frozen dataclass of three float32 arrays. A sink takes its share of the softmax, and appears in none.

        - `max_score`, shaped like lse: the largest visible score, after the score functions, or `-inf`.
        - `entropy`, shaped like lse: `-sum(w * log(w))` over the weights on keys, so 0 for a query that sees none.
        - `key_mass`, with keys in the place of queries: a key's weight summed over the queries, for each query head.
    """
    return Statistics(*_fields(q, k, mask, score, scale, q_offset, kv_offset, sinks, layout))


def _fields(
    q: AnyArray, k: AnyArray, mask: Any, score: Any, scale: Any, q_offset: Any, kv_offset: Any, sinks: Any, layout: Any
) -> Any:
    """A tuple, which a compiler's graph can return."""
    if (library := library_of(q, "q")).is_staging():
        return library.stage(_fields, q, k, mask, score, scale, q_offset, kv_offset, sinks, layout)
    frontend = frontend_of(q=q, k=k)
    return tuple(
        frontend.summarise(*parse(frontend, q, k, k, mask, score, scale, q_offset, kv_offset, sinks, layout=layout))
    )
