"""From a call and the specs of its arrays to a `Problem`."""

from __future__ import annotations

from collections.abc import Sequence

from attnloom.call.arguments import Call, Setting
from attnloom.call.checks import Extent, check_arrays, check_variant
from attnloom.call.pages import checked_paging
from attnloom.call.problem import Problem, Spec
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import Node, Op, walk


def make_problem(
    call: Call, qkv: Sequence[Spec], sinks: Spec | None, captures: tuple[Spec, ...], setting: Setting, **facts: bool
) -> Problem:
    """The specs are in the arrays' own axis order. `facts` are further fields of the problem."""
    options, paging = call.options, None
    if options.paging is None:
        check_arrays(qkv, sinks, options.layout)
        extent = Extent.of(options.layout, qkv[0].shape, qkv[1].shape)
        check_variant(call, captures, extent)
        facts["shares_kv"] = qkv[1].shape[0] == qkv[2].shape[0] == 1
        qkv = qkv[0], _over_batch(qkv[1], extent.batch), _over_batch(qkv[2], extent.batch)
    else:
        paging = checked_paging(call, qkv, sinks, captures)
    # A dim of 1 has any stride.
    q, k, v = (spec._replace(strides=(*spec.strides[:3], 1)).swapped(options.layout) for spec in qkv)
    if facts.get("v_is_k"):
        facts["v_is_k"] = k.dtype == v.dtype and v.shape[3] <= k.shape[3] and k.strides == v.strides
    # A seed is as often small as not, and must not decide which kernel runs.
    seeds = frozenset(node.args[0].attr.slot for node in walk(call.variant.keep) if _is_shifted_scalar(node))
    others = [0 if slot in seeds else value for slot, value in enumerate(call.scalars)]
    return Problem(
        q=q,
        k=k,
        v=v,
        layout=options.layout,
        device=setting.device,
        variant=lower(call.variant, wide_slots(others) | seeds),
        scalars=call.scalars,
        captures=captures,
        scale=max(q.shape[3], 1) ** -0.5 if options.scale is None else options.scale,
        dropout=options.dropout,
        has_sinks=sinks is not None,
        deterministic=options.deterministic or options.invariant or setting.deterministic,
        allow_tf32=setting.allow_tf32,
        paging=paging,
        invariant=options.invariant,
        for_backward=options.for_backward,
        **facts,
    )


def _is_shifted_scalar(node: Node) -> bool:
    return node.op is Op.SHR and node.args[0].op is Op.SCALAR


def _over_batch(spec: Spec, batch: int) -> Spec:
    if spec.shape[0] == batch:
        return spec
    return spec._replace(shape=(batch, *spec.shape[1:]), strides=(0, *spec.strides[1:]))
