"""Whether a call's arrays suit each other and its variant. An error names the cause and the fix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attnloom.call.arguments import Call
from attnloom.call.problem import Layout, Spec
from attnloom.call.stock import check_stock
from attnloom.expr.nodes import FLOAT_DTYPES, INT32, Q_POSITION, SMALL, Node, Op, Type, walk


class Extent(NamedTuple):
    """How far each index of a variant runs."""

    batch: int
    heads: int
    q_len: int
    kv_len: int

    @staticmethod
    def of(layout: Layout, q_shape: tuple[int, ...], k_shape: tuple[int, ...]) -> Extent:
        batch, heads, q_len = layout.swap(q_shape)[:3]
        return Extent(batch, heads, q_len, layout.swap(k_shape)[2])


def check_arrays(qkv: Sequence[Spec], sinks: Spec | None, layout: Layout) -> None:
    axes = f"[{', '.join(layout.swap(('batch', 'head', 'token', 'dim')))}]"
    for name, spec in zip("qkv", qkv, strict=True):
        if len(spec.shape) != 4:
            raise ValueError(
                f'{name} must have the four axes {axes} of layout "{layout.value}", but has shape {spec.shape}.'
            )
        if spec.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} is of {spec.dtype}. Convert it to one of {', '.join(FLOAT_DTYPES)}.")
        if spec.dtype != qkv[0].dtype:
            raise TypeError(f"q is of {qkv[0].dtype} but {name} is of {spec.dtype}. Convert q, k and v to one dtype.")

    def refuse(what: str) -> ValueError:
        shapes = ", ".join(f"{name} {spec.shape}" for name, spec in zip("qkv", qkv, strict=True))
        other = Layout.BSHD if layout is Layout.BHSD else Layout.BHSD
        return ValueError(
            f'{what}. The shapes are {shapes}, read in layout "{layout.value}" as {axes}; '
            f'if the middle axes are the other way round, pass layout="{other.value}".'
        )

    (batch, heads, q_len, dim), (k_batch, kv_heads, kv_len, k_dim), v = (layout.swap(spec.shape) for spec in qkv)
    if k_batch not in (batch, 1) or v[0] not in (batch, 1):
        raise refuse(f"k and v must have q's batch size {batch}, or 1 to be shared")
    if kv_len != v[2]:
        raise refuse(f"k and v must have the same length, but have {kv_len} and {v[2]} tokens")
    if kv_heads != v[1]:
        raise refuse(f"k and v must have the same number of heads, but have {kv_heads} and {v[1]}")
    if heads % kv_heads if kv_heads else heads:
        raise refuse(f"q's {heads} heads must be a multiple of the {kv_heads} heads of k and v")
    if dim != k_dim:
        raise refuse(f"q and k must have the same head dim, but have {dim} and {k_dim}")
    if max(batch, heads, q_len, kv_len) > SMALL:
        raise refuse(f"No axis may be longer than {SMALL}; split the call, and merge the results")
    check_sinks(sinks, heads)


def check_sinks(sinks: Spec | None, heads: int) -> None:
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks must have one logit per query head, shape ({heads},), but has shape {sinks.shape}.")


_COUNTED = {
    Op.BATCH: ("batch", "batch entries"),
    Op.HEAD: ("heads", "query heads"),
    Op.Q_INDEX: ("q_len", "queries"),
    Op.KV_INDEX: ("kv_len", "keys"),
    Op.Q_POSITION: ("q_len", "queries"),
    Op.KV_POSITION: ("kv_len", "keys"),
}


def check_variant(call: Call, captures: tuple[Spec, ...], extent: Extent) -> None:
    """Whether the variant's arrays and offsets suit a call of this extent."""
    variant, options = call.variant, call.options
    check_stock(call, captures, extent.q_len)
    is_ambiguous = not options.has_q_offset and extent.q_len != extent.kv_len
    if is_ambiguous and Q_POSITION in walk(variant.mask, variant.score):
        raise ValueError(
            f'There are {extent.q_len} queries and {extent.kv_len} keys (layout "{options.layout.value}"), '
            "and a function reads q_idx, so the queries' position must be given. q_offset=0 lines up the starts; "
            f"q_offset={extent.kv_len - extent.q_len}, the filled key length minus q_len, lines up the ends."
        )
    for node in walk(*variant):
        if node.op is Op.READ:
            spec = captures[node.attr.slot]
            if (spec.dtype, len(spec.shape)) != (node.attr.dtype, len(node.args)):
                raise TypeError(
                    f"A captured array was of {node.attr.dtype} with {len(node.args)} axes when it was traced, and is "
                    f"now of {spec.dtype} with shape {spec.shape}. Build the mask or score again."
                )
            for axis, index in enumerate(node.args):
                _check_index(call, index, spec.shape, axis, extent)


def _check_index(call: Call, index: Node, shape: tuple[int, ...], axis: int, extent: Extent) -> None:
    layout = f'layout "{call.options.layout.value}"'
    if index.op is Op.FIT:
        leaf, block = index.args[0], 1
        if leaf.op is Op.FLOORDIV and leaf.args[1].op is Op.SCALAR and leaf.args[1].type is Type.INT:
            leaf, block = leaf.args[0], call.scalars[leaf.args[1].attr.slot]
        if leaf.op in (Op.BATCH, Op.HEAD, Op.Q_INDEX, Op.KV_INDEX):
            field, noun = _COUNTED[leaf.op]
            count = getattr(extent, field)
            if shape[axis] != -(-count // block):
                raise ValueError(
                    f"{index.attr} has shape {shape}, but the call has {count} {noun} ({layout}), "
                    f"so its axis {axis} must have size {-(-count // block)}."
                )
    if 0 in extent:
        return
    if index.op in _COUNTED:
        field, noun = _COUNTED[index.op]
        offset = {Op.Q_POSITION: call.variant.q_offset, Op.KV_POSITION: call.variant.kv_offset}.get(index.op)
        if offset is None or offset.op is Op.SCALAR:
            first = 0 if offset is None else call.scalars[offset.attr.slot]
            last = first + getattr(extent, field) - 1
            if first < 0 or last >= shape[axis]:
                name = index.op.value if offset is not None or index.op in (Op.BATCH, Op.HEAD) else "the index"
                hint = (
                    f" If it has an entry per token of this call, read it at attnloom.index({name})." if first else ""
                )
                raise IndexError(
                    f"An array of shape {shape} is read along axis {axis} at {name}, which runs from {first} to {last} "
                    f"over the call's {noun} ({layout}). Give that axis an entry for each.{hint}"
                )
    if not 0 < shape[axis] <= INT32[1]:
        raise IndexError(
            f"An array of shape {shape} is read along axis {axis}, which must have 1 to {INT32[1]} entries."
        )
