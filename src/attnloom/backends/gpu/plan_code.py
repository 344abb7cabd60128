"""A schedule's plan as jit functions.

A tile's summary is the tuple `(first token, last token, *the plan's summaries of that side)`.
"""

from __future__ import annotations

import functools

from attnloom.backends.gpu.emitter import Code, Module, dtype_of
from attnloom.expr.bounds import Bounds, extremes
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, Node, Op, const, rewrite
from attnloom.schedule.plan import Plan

_OUTER = {BATCH: "b", HEAD: "h"}


@functools.lru_cache(maxsize=256)
def plan_code(plan: Plan) -> Code:
    module = Module()
    body = module.function("visible", "operands, b, h, q_idx, kv_idx", {**_OUTER, Q_INDEX: "q_idx", KV_INDEX: "kv_idx"})
    body.line(f"return {body.value(plan.mask)}")

    leaves = dict(_OUTER)
    for name, index, summaries in ("queries", Q_INDEX, plan.q_summaries), ("keys", KV_INDEX, plan.kv_summaries):
        body = module.function(f"summarise_{name}", "operands, b, h, first, last, tokens", {**_OUTER, index: "tokens"})
        found = (f"tl.{'min' if node.op is Op.LOW else 'max'}({body.value(node.attr)}, 0)" for node in summaries)
        body.returns("first", "last", *found)
        for place, node in enumerate((*extremes(index), *summaries)):
            leaves[node] = f"{name}[{place}].to({dtype_of(node)})"
    body = module.function("bounds", "operands, b, h, queries, keys", leaves)
    body.returns(body.value(plan.sometimes), body.value(plan.always))
    body = module.function("is_settled", "operands, b, h, queries, keys", leaves)
    body.line(f"return {body.value(plan.is_settled)}")

    # Only the key at either end of a run of equal ids writes. A long run's atomics would queue on one address.
    body = module.function("mark_spans", "operands, b, h, tokens, length", {})
    for span in plan.spans:
        for column, step, end in (0, "-", "0"), (1, "+", "length - 1"):
            body.know({**_OUTER, KV_INDEX: body.assign(f"tl.minimum(tl.maximum(tokens {step} 1, 0), length - 1)")})
            neighbour = body.value(span.index[2])
            body.know({**_OUTER, KV_INDEX: "tokens"})
            is_end = f"({body.value(span.index[2])} != {neighbour}) | (tokens == {end})"
            entry = body.address(span.slot, (*span.index, const(column)))
            body.line(f"tl.atomic_max({entry}, {body.value(span.values[column])}, mask={is_end}, sem='relaxed')")
    return Code(module)


@functools.lru_cache(maxsize=256)
def reach_code(mask: Node) -> Code:
    """`may_see`, which bounds a mask on two ranges of indices without visiting their tokens. False is a proof."""
    ends = dict(
        zip((*extremes(Q_INDEX), *extremes(KV_INDEX)), ("q_first", "q_last", "kv_first", "kv_last"), strict=True)
    )
    module = Module()
    body = module.function("may_see", f"operands, b, h, {', '.join(ends.values())}", _OUTER | ends)
    body.line(f"return {body.value(unsummarised(Bounds(mask)[mask].high))}")
    return Code(module)


def unsummarised(bound: Node) -> Node:
    """The same bound, or a looser one, from the tiles' first and last indices alone."""

    def whole_range(node: Node) -> Node:
        if node.op in (Op.LOW, Op.HIGH) and node.attr not in (Q_INDEX, KV_INDEX):
            return const(node.low if node.op is Op.LOW else node.high)
        return node

    return rewrite(bound, whole_range)
