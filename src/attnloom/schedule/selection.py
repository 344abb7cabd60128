"""Finds the lists of keys in a mask, so that a kernel can load what they name instead of testing each pair.

The form is `any(lists[b, group, row, :] == key // block)`, whether `masks.selected` or a user wrote it.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

from attnloom.call.problem import Problem
from attnloom.call.stock import first_row
from attnloom.expr import loops
from attnloom.expr.nodes import (
    BATCH,
    FALSE,
    HEAD,
    KV_INDEX,
    Q_INDEX,
    TRUE,
    Array,
    Axes,
    Node,
    Op,
    Type,
    const,
    make,
    rebuild,
    side,
    size,
    substitute,
    walk,
)
from attnloom.schedule.known import Known, Quotient, as_written


class Selection(NamedTuple):
    """The mask is `(listed & within) | beside`.

    A key is listed if `KV_INDEX // block` is among the `count` entries of its query's list. That starts at the element
    `offset + b * strides[0] + h // heads * strides[1] + row * strides[2]` of the capture `slot`, where the row is
    `Q_INDEX // q_block`, or with `by_token` the query's row in a paged call's q. The entries are unchecked: they may be
    negative, past the last key or repeated. So is a paged call's row, which a kernel must keep below `rows`.
    """

    slot: int
    offset: int
    strides: tuple[int, int, int, int]  # of the batch, the group, the row and the entry; 0 where a list is shared
    rows: int
    count: int  # type: ignore[assignment]
    block: int
    q_block: int
    heads: int  # the query heads that share a list
    by_token: bool
    within: Node
    beside: Node
    entry: Node  # the read of a list, at the step of its loop

    def fills(self, tile_q: int, tile_kv: int) -> bool:
        """Whether the lists name whole tiles of this shape, so that a schedule of tiles wastes nothing."""
        return self.q_block % tile_q == 0 and self.block % tile_kv == 0


class Candidate(NamedTuple):
    """A search of a list, as far as the mask's structure tells."""

    entry: Node  # the read of a list
    difference: Node  # of the two sides of its comparison
    step: Node
    within: Node
    beside: Node


def selection(problem: Problem) -> Selection | None:
    """Of several lists in one mask, the first. The others stay in `within` and `beside`."""
    found = (_located(candidate, problem) for candidate in candidates(problem.variant.mask))
    return next(filter(None, found), None)


def with_mask(problem: Problem, mask: Node) -> Problem:
    """The problem for one part of its mask, such as what it shows beside the lists."""
    return dataclasses.replace(problem, variant=dataclasses.replace(problem.variant, mask=mask))


@functools.lru_cache(maxsize=256)
def candidates(mask: Node) -> tuple[Candidate, ...]:
    mask = _rolled(mask)
    nodes = list(walk(mask))
    may_hide = set(walk(*(node for node in nodes if node.op not in (Op.AND, Op.OR, Op.REDUCE))))
    may_hide.update(walk(*(node.args[0] for node in nodes if node.op is Op.REDUCE)))
    found = []
    for node in nodes:
        if node.op is not Op.REDUCE or node.attr is not Op.OR or node in may_hide:
            continue
        body, step = node.args
        entries = [x for x in walk(body) if x.op is Op.LOAD and step in x.steps]
        if body.op is Op.EQ and body.args[0].type is Type.INT and len(entries) == 1:
            within, beside = (substitute(mask, {node: value}) for value in (TRUE, FALSE))
            found.append(Candidate(entries[0], body.args[0] - body.args[1], step, within, beside))
    return tuple(found)


def _rolled(mask: Node) -> Node:
    """With a loop for a query's short list, which tracing writes out as `(entry 0 == key) | (entry 1 == key) ...`."""
    nodes = dict.fromkeys(walk(mask))
    for test in (node for node in nodes if node.op is Op.EQ and side(node) == Axes.Q | Axes.KV):
        for read in (x for x in walk(test) if x.op is Op.LOAD and side(x) is Axes.Q):
            if as_written(read.args[-1]) is not const(0):
                continue

            def at(number: Node, test: Node = test, read: Node = read) -> Node:
                index = make(Op.CLIP, Type.INT, (number, size(read.attr.slot, len(read.args) - 1)))
                return substitute(test, {read: rebuild(read, (*read.args[:-1], index))})

            chain, count = test, 1
            while (longer := chain | at(const(count))) in nodes:
                chain, count = longer, count + 1
            if count > 1:
                counter = loops.step(const(count))
                return substitute(mask, {chain: loops.reduction(Op.OR, at(counter), counter)})
    return mask


def _located(candidate: Candidate, problem: Problem) -> Selection | None:
    known, (entry, difference, step, within, beside) = Known.of(problem), candidate
    factors, rest = known.terms(difference)
    sign = factors.pop(entry, 0)
    if abs(sign) != 1 or list(factors.values()) != [-sign]:
        return None
    key, count = known.quotient(*factors), known.value(step.args[0])
    if key is None or count is None or key.leaf is not KV_INDEX or key.shift != sign * rest * key.divisor:
        return None

    spec = problem.captures[entry.attr.slot]
    extents = {BATCH: problem.batch, HEAD: problem.heads, Q_INDEX: problem.q_len}
    token = _token_row(problem)
    strides, divisors = dict.fromkeys((*extents, step), 0), {}
    offset, rows, by_token = 0, 1, False
    for index, length, stride in zip(map(as_written, entry.args), spec.shape, spec.strides, strict=True):
        if index is step and count <= length:
            strides[step] += stride
        elif not index.steps and length == 1:
            continue
        elif index is token and Q_INDEX not in divisors:
            strides[Q_INDEX], divisors[Q_INDEX], rows, by_token = stride, 1, length, True
        elif index.axes is Axes.NONE and (first := known.value(index)) is not None and 0 <= first < length:
            offset += first * stride
        elif (part := known.quotient(index)) and part.leaf in extents and part.leaf not in divisors:
            is_ragged = part.leaf is Q_INDEX and problem.paging is not None
            if not _stays_inside(part, 1 if is_ragged else extents[part.leaf], length):
                return None
            strides[part.leaf], divisors[part.leaf] = stride, part.divisor
            offset += part.shift // part.divisor * stride
            rows = length - part.shift // part.divisor if part.leaf is Q_INDEX else rows
        else:
            return None
    if divisors.get(BATCH, 1) != 1:
        return None
    return Selection(
        slot=entry.attr.slot,
        offset=offset,
        strides=(strides[BATCH], strides[HEAD], strides[Q_INDEX], strides[step]),
        rows=rows,
        count=count,
        block=key.divisor,
        q_block=divisors.get(Q_INDEX, problem.q_len),
        heads=int(min(divisors.get(HEAD, problem.heads), problem.heads)),
        by_token=by_token,
        within=within,
        beside=beside,
        entry=entry,
    )


def _token_row(problem: Problem) -> Node | None:
    if problem.paging is None:
        return None
    slot = problem.paging.q_lengths
    return first_row(None if slot is None else Array(slot, problem.captures[slot].dtype), Op.LOAD) + Q_INDEX


def _stays_inside(index: Quotient, extent: int, length: int) -> bool:
    """Whether it starts with a whole run, and is never wrapped or clamped."""
    return (
        index.shift >= 0 and index.shift % index.divisor == 0 and (extent - 1 + index.shift) // index.divisor < length
    )
