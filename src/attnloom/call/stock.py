"""What stock masks need to know of the call that they are used in, and what they check of it.

`masks.selected` holds the number of heads, and the row where a paged request begins, as `GIVEN` nodes. Outside a call,
as in a picture, there is a head for each group and one request.
"""

from __future__ import annotations

import functools

from attnloom.arrays import AnyArray
from attnloom.call.arguments import Call
from attnloom.call.problem import Spec
from attnloom.expr import loops
from attnloom.expr.nodes import (
    BATCH,
    Q_POSITION,
    SMALL,
    TRUE,
    Array,
    Node,
    Op,
    Type,
    make,
    maximum,
    minimum,
    rewrite,
    size,
    walk,
    where,
)
from attnloom.expr.variant import Variant, scalar_node

HEADS, FIRST_ROW, GRID = "heads", "first_row", "grid"


@functools.lru_cache(maxsize=1024)
def _readers(variant: Variant, name: str) -> tuple[Node, ...]:
    """The reads whose indices use the number of that name."""
    reads = (node for node in walk(*variant) if node.op is Op.READ)
    return tuple(read for read in reads if any(x.op is Op.GIVEN and x.attr == name for x in walk(read)))


@functools.lru_cache(maxsize=1024)
def _given(variant: Variant, name: str, value: Node) -> Variant:
    def rule(node: Node) -> Node:
        return make(Op.GIVEN, Type.INT, (value,), name) if node.op is Op.GIVEN and node.attr == name else node

    return Variant(*(rewrite(root, rule) for root in variant))


def with_heads(call: Call, q: AnyArray) -> Call:
    """The call with the number of heads of q, which is whole and not a shard. A later q replaces an earlier one."""
    if not _readers(call.variant, HEADS) or len(q.shape) != 4:
        return call
    variant = _given(call.variant, HEADS, scalar_node(len(call.scalars), Type.INT))
    return call._replace(variant=variant, scalars=(*call.scalars, call.options.layout.swap(tuple(q.shape))[1]))


def with_first_rows(variant: Variant, q_lengths: Array | None) -> Variant:
    """The variant of a paged call."""
    return _given(variant, FIRST_ROW, first_row(q_lengths, Op.READ)) if _readers(variant, FIRST_ROW) else variant


def first_row(q_lengths: Array | None, read: Op) -> Node:
    """Where request `b` begins in q. `read` is READ, or LOAD for the lowered form."""
    if q_lengths is None:
        return BATCH
    request = loops.step(size(q_lengths.slot, 0))
    length = minimum(maximum(make(read, Type.INT, (request,), q_lengths), 0), SMALL)
    return minimum(loops.reduction(Op.ADD, where(request < BATCH, length, 0), request), SMALL)


def check_stock(call: Call, captures: tuple[Spec, ...], q_len: int) -> None:
    _check_lists(call, captures)
    _check_grid(call, q_len)


def _check_lists(call: Call, captures: tuple[Spec, ...]) -> None:
    for read in _readers(call.variant, HEADS):
        (given,) = next(x for x in walk(read) if x.op is Op.GIVEN and x.attr == HEADS).args
        if given.op is not Op.SCALAR:
            continue
        shape, heads = captures[read.attr.slot].shape, call.scalars[given.attr.slot]
        if not (groups := shape[-2 if read in _readers(call.variant, FIRST_ROW) else -3]) or heads % groups:
            raise ValueError(
                f"indices has shape {shape}, with {groups} groups, but those must divide the call's {heads} query "
                f'heads (layout "{call.options.layout.value}"). The axes are [batch, groups, row, n] in either layout.'
            )
    for read in _readers(call.variant, FIRST_ROW) if call.options.paging is None else ():
        raise ValueError(
            f"indices has shape {captures[read.attr.slot].shape}, but only paged_attention takes [token, groups, n]. "
            "Give it the axes [batch, groups, row, n], where the first two may have size 1."
        )


def _check_grid(call: Call, q_len: int) -> None:
    """A `neighborhood` ends with `& ((0 <= place) & (place < size))`. At the root, nothing else lets a query see."""
    limit, offset = call.variant.mask, call.variant.q_offset
    for op in Op.AND, Op.AND:
        limit = limit.args[1] if limit.op is op else TRUE
    if limit.op is not Op.LT or limit.args[0].op is not Op.FIT or limit.args[0].attr != GRID or not q_len:
        return
    place = limit.args[0].args[0]
    if place.op is not Op.SUB or place.args[0] is not Q_POSITION:
        return
    numbers = [call.scalars[x.attr.slot] for x in (offset, place.args[1], limit.args[1]) if x.op is Op.SCALAR]
    if len(numbers) == 3 and not numbers[1] <= numbers[0] <= numbers[1] + numbers[2] - q_len:
        first, start, count = numbers
        raise ValueError(
            f"The neighborhood's grid has the positions {start} to {start + count - 1}, but the call's {q_len} queries "
            f'(layout "{call.options.layout.value}") have {first} to {first + q_len - 1}, and those outside would see '
            "nothing. Correct `shape` or `start`, or say with `|` what the other tokens see."
        )


def check_rows(call: Call, captures: tuple[Spec, ...], tokens: int) -> None:
    """For a paged call with that many rows in q."""
    for read in _readers(call.variant, FIRST_ROW):
        if (shape := captures[read.attr.slot].shape)[0] != tokens:
            raise ValueError(
                f"indices has shape {shape}, read as [token, groups, n], but q has {tokens} tokens "
                "(layout [token, head, dim]). Give it a list for each."
            )
