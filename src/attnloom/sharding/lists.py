"""Gives a part of a call lists of keys of its own.

A shard, or a batch that `vmap` has folded, reads the whole call's lists at indices that only the device may know. No
kernel can gather by those, so the part's lists are taken out first, and read at its own indices.
"""

from __future__ import annotations

import functools
import math

from attnloom.arrays import Library, dtype_name
from attnloom.call.arguments import Call, Inputs
from attnloom.expr import loops
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import (
    BATCH,
    HEAD,
    KV_INDEX,
    Q_INDEX,
    SCORE,
    TRUE,
    Array,
    Node,
    Op,
    Type,
    const,
    equal,
    make,
    size,
    substitute,
    walk,
)
from attnloom.expr.variant import scalar_node
from attnloom.schedule.known import Known, as_written
from attnloom.schedule.selection import candidates
from attnloom.sharding.parts import spec_of


def with_own_lists(library: Library, call: Call, inputs: Inputs, head_multiple: int = 1) -> tuple[Call, Inputs]:
    """`head_multiple` divides the part's first head, where that is an array."""
    search = _search(call.variant.mask)
    if search is None or call.options.paging is not None or 0 in inputs.q.shape:
        return call, inputs
    alone = lower(call.variant._replace(mask=search, score=SCORE, keep=TRUE), wide_slots(call.scalars)).mask
    if not (found := candidates(alone)):
        return call, inputs
    known, (entry, difference, step, _, _) = Known(call.scalars, [*map(spec_of, inputs.captures)]), found[0]
    factors = known.terms(difference)[0]
    sign, keys = factors.pop(entry, 0), [term for term in factors if KV_INDEX.axes in term.axes]
    if abs(sign) != 1 or len(keys) != 1 or factors[keys[0]] != -sign or KV_INDEX.axes in entry.axes:
        return call, inputs
    key = known.quotient(keys[0])
    if key is None or key.leaf is not KV_INDEX or key.shift % key.divisor or not (count := known.value(step.args[0])):
        return call, inputs
    if any(term.axes & (HEAD.axes | Q_INDEX.axes) for term in factors):
        return call, inputs

    extents = call.options.layout.swap(tuple(inputs.q.shape))[:3]
    runs = 1, _run(known, entry, HEAD, head_multiple), _run(known, entry, Q_INDEX, 1)
    evaluate = Evaluator(call.scalars, inputs.captures, library, inputs.q)
    leaves = {step: library.arange(0, count, inputs.q)[None, None, None], KV_INDEX: library.arange(0, 1, inputs.q)[0]}
    for axis, (leaf, extent, run) in enumerate(zip((BATCH, HEAD, Q_INDEX), extents, runs, strict=True)):
        leaves[leaf] = (library.arange(0, -(-extent // run), inputs.q) * run).reshape(
            [-1 if i == axis else 1 for i in range(4)]
        )
    # At key 0 the difference is the entry, less the block at which this part's keys begin.
    (lists,) = evaluate([difference if sign > 0 else -difference], leaves)
    lists = library.cast(library.xp.clip(lists, -1, 2**31 - 1), "int32")

    slot, first = len(inputs.captures), len(call.scalars)
    numbers, counter = [scalar_node(first + i, Type.INT) for i in range(3)], loops.step(size(slot, 3))
    at = zip((BATCH, HEAD, Q_INDEX), (BATCH, HEAD // numbers[0], Q_INDEX // numbers[1]), strict=True)
    index = *(x if leaf.axes in difference.axes else const(0) for leaf, x in at), counter
    read = make(Op.READ, Type.INT, index, Array(slot, dtype_name(lists.dtype)))
    own = loops.reduction(Op.OR, equal(read, KV_INDEX // numbers[2]), counter)
    variant = call.variant._replace(mask=substitute(call.variant.mask, {search: own}))
    call = call._replace(variant=variant, scalars=(*call.scalars, *runs[1:], key.divisor))
    return call, inputs._replace(captures=(*inputs.captures, lists))


@functools.lru_cache(maxsize=256)
def _search(mask: Node) -> Node | None:
    searches = (node for node in walk(mask) if node.op is Op.REDUCE and node.attr is Op.OR and not node.steps)
    return next((node for node in searches if node.args[0].op is Op.EQ), None)


def _run(known: Known, entry: Node, leaf: Node, multiple: int) -> int:
    """How many consecutive values of the leaf, from 0 on, surely read the same list."""
    found = 0
    for index in (as_written(x) for x in entry.args if leaf.axes in x.axes):
        if index.op is not Op.FLOORDIV or (divisor := known.value(index.args[1])) is None:
            return 1
        factors, rest = known.terms(index.args[0])
        if factors.pop(leaf, 0) != 1 or any(term.axes for term in factors):
            return 1
        found = math.gcd(found, divisor, rest, multiple if factors else 0)
    return found or 1
