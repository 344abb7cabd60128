"""Puts the tokens of a grid in an order in which a tile is a box, so that a window meets few tiles.

A *place* is an index in that order. The boxes lie one after another, and within a box the places are row-major. Boxes
that overhang the grid leave places with no token. The variant is rewritten on places, so a back end schedules and
computes as ever: only its loads and stores go by the order. Callers never see it.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from attnloom.call.problem import Problem, Spec
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import (
    COMPARISONS,
    SMALL,
    TRUE,
    Axes,
    Node,
    Op,
    Scalar,
    Type,
    const,
    make,
    maximum,
    minimum,
    rebuild,
    substitute,
    walk,
    where,
)
from attnloom.schedule.axes import LEAVES, TOKENS, Axis, Sum, Tree, divisions
from attnloom.schedule.boxes import Box, Boxes, best_boxes, strip_axis, without_arrays
from attnloom.schedule.known import Known

_NARROW = 2 * SMALL - 1  # an integer that is known to lie below this is anded with it, which proves that 32 bits do


class Order(NamedTuple):
    """A grid and its boxes. The scalars are those that the nodes need after the call's own."""

    axes: tuple[Axis, ...]
    box: Box
    places: tuple[int, int]  # of the queries and of the keys; whole boxes
    variant: Lowered  # its mask hides the places that have no token
    tokens: tuple[Node, Node]  # the query and the key at a place, or -1
    scalars: tuple[int, ...]
    has_strips: bool
    saving: float = 0.0  # an estimate of the tiles that it spares a tile of queries


@dataclasses.dataclass(frozen=True, slots=True)
class Ordering:
    """A call in an order. `problem` is the call on places, as if q, k and v had been copied into that order."""

    problem: Problem
    order: Order

    @property
    def q_token(self) -> Node:
        return self.order.tokens[0]

    @property
    def kv_token(self) -> Node:
        return self.order.tokens[1]

    @property
    def strip(self) -> int:
        """From any multiple of this, that many places hold tokens `step` apart."""
        return self.order.box[strip_axis(self.order.box)]

    @property
    def step(self) -> int:
        return self.order.axes[strip_axis(self.order.box)].stride

    @property
    def has_strips(self) -> bool:
        """Whether each strip has its tokens first, and any empty places after them."""
        return self.order.has_strips

    def __str__(self) -> str:
        extents = (str(axis.extent or "n") for axis in self.order.axes)
        return f"boxes of {' x '.join(map(str, self.order.box))} on a grid of {' x '.join(extents)}"


def ordering(problem: Problem, volume: int, strip: int = 1) -> Ordering | None:
    """The best order with boxes of `volume` tokens and strips of `strip` or more; None to keep the given order."""
    slots = _deciding_slots(problem.variant)
    if slots is None or problem.paging is not None or problem.invariant:
        return None
    if problem.q_len < 2 * volume or problem.kv_len < 2 * volume:
        return None
    scalars = tuple(value if slot in slots else 0 for slot, value in enumerate(problem.scalars))
    scalars = tuple(int(value) if isinstance(value, int) else float(value) for value in scalars)
    order = _order(problem.variant, scalars, (int(problem.q_len), int(problem.kv_len)), volume, strip)
    if order is None:
        return None

    def copied(spec: Spec, places: int, is_shared: bool = False) -> Spec:
        copy = problem.result((*spec.shape[:2], places, spec.shape[3]), spec.dtype)
        return copy._replace(strides=(0, *copy.strides[1:])) if is_shared else copy

    q, (k, v) = (
        copied(problem.q, order.places[0]),
        (copied(x, order.places[1], problem.shares_kv) for x in (problem.k, problem.v)),
    )
    scalars = (*problem.scalars, *order.scalars)
    on_places = dataclasses.replace(problem, q=q, k=k, v=v, variant=order.variant, scalars=scalars, v_is_k=False)
    return Ordering(on_places, order)


@functools.lru_cache(maxsize=256)
def _deciding_slots(variant: Lowered) -> frozenset[int] | None:
    """The scalars that an order depends on; None if the mask has no grid, or lists its keys."""
    pattern = without_arrays(variant.mask)
    if pattern is None or not divisions(pattern) or any(node.op is Op.REDUCE for node in walk(variant.mask)):
        return None
    nodes = [*walk(variant.mask), *(node for node in walk(variant.score) if node.type is Type.INT)]
    return frozenset(node.attr.slot for node in nodes if node.op is Op.SCALAR)


@functools.lru_cache(maxsize=64)
def _order(
    variant: Lowered, scalars: tuple[int | float, ...], lengths: tuple[int, int], volume: int, strip: int
) -> Order | None:
    tree, pattern = _tree(variant.mask, scalars)
    if len(tree.leaves) == 1:
        return None
    best = _box(pattern, scalars, tuple(_rounded(length, tree.leaves[0].stride) for length in lengths), volume, strip)
    order = best and in_boxes(variant, scalars, lengths, tree, best[0])
    return best and order and order._replace(saving=best[1])


def _rounded(length: int, stride: int) -> int:
    """Few lengths then need a search of their own. It rounds up, or a long box would seem not to overhang the grid."""
    if length < 64 * stride:
        return length
    step = stride << (length // stride).bit_length() - 3
    return -(-length // step) * step


def _tree(mask: Node, scalars: Sequence[int | float]) -> tuple[Tree, Node]:
    pattern = without_arrays(mask) or TRUE
    return Tree(pattern, Known(scalars)), pattern


@functools.lru_cache(maxsize=64)
def _box(
    mask: Node, scalars: tuple[int | float, ...], lengths: tuple[int, int], volume: int, strip: int
) -> tuple[Boxes, float] | None:
    return best_boxes(mask, scalars, _tree(mask, scalars)[0], dict(zip(LEAVES, lengths, strict=True)), volume, strip)


def in_boxes(
    variant: Lowered, scalars: Sequence[int | float], lengths: tuple[int, int], tree: Tree, boxes: Boxes
) -> Order | None:
    """The order with those boxes; None if it would have too many places."""
    numbers = _Numbers(len(scalars))
    sides = {side: _Side(tree, boxes, side, length, numbers) for side, length in zip(LEAVES, lengths, strict=True)}
    queries, keys = sides.values()
    if max(queries.places, keys.places) > SMALL:
        return None
    known = Known(scalars)
    mask, score = (_on_places(root, tree, sides, known) for root in (variant.mask, variant.score))
    keep = substitute(variant.keep, {LEAVES[side]: own.token for side, own in sides.items()})
    return Order(
        axes=tree.leaves,
        box=boxes.box,
        places=(queries.places, keys.places),
        variant=Lowered(mask & (queries.has_token & keys.has_token), score, keep),
        tokens=(where(queries.has_token, queries.token, -1), where(keys.has_token, keys.token, -1)),
        scalars=tuple(numbers.values.values()),
        has_strips=queries.has_strips and keys.has_strips,
    )


class _Numbers:
    """New scalars, one for each use whatever its value, so that grids of other sizes share the kernels."""

    def __init__(self, first_slot: int) -> None:
        self._first_slot = first_slot
        self.values: dict[Node, int] = {}

    def __call__(self, value: int) -> Node:
        node = make(Op.SCALAR, Type.INT, (), Scalar(self._first_slot + len(self.values), abs(value) > SMALL))
        self.values[node] = value
        return node


class _Side:
    """The coordinates of the token at a place. Those of the outermost axes count from the first box."""

    def __init__(self, tree: Tree, boxes: Boxes, side: Axes, length: int, numbers: _Numbers) -> None:
        self._tree, self._number = tree, numbers
        leaves, shift, place = tree.leaves, tree.shift[side], LEAVES[side]
        (box, stagger), (first, counts) = boxes.of(side), boxes.cover(tree, side, length)
        self._origin = first * leaves[0].stride  # on TOKENS
        self.places, self.has_token = math.prod(counts) * math.prod(box), TRUE
        self._coordinates: dict[Axis, Node] = {}

        # Axes that a box does not extend along change slowest. Then the boxes that see each other form few runs.
        slowest, *others = sorted(range(len(box)), key=lambda number: box[number] > 1 or number == 0)
        rest, which = place >> _log2(math.prod(box)), {}
        for number in reversed(others):
            rest, which[number] = self._divided(rest, counts[number])
        which[slowest] = rest
        for number, (axis, size) in enumerate(zip(leaves, box, strict=True)):
            start = which[number] * size
            digit = place >> _log2(math.prod(box[number + 1 :])) & size - 1 if size > 1 else const(0)
            if number and stagger[number]:
                start -= numbers(stagger[number]) & size - 1
                coordinate, stop = maximum(start, 0) + digit, minimum(start + size, numbers(axis.extent))
                self._coordinates[axis] = minimum(coordinate, maximum(stop - 1, 0))  # so its extremes are the tokens'
                self.has_token &= coordinate < stop
            else:
                self._coordinates[axis] = start + digit
                self.has_token &= self.is_below(axis, axis.extent) if axis.extent % size else TRUE

        self.token = self.total(Sum({TOKENS: 1}, -shift))
        for axis in tree.below():
            if (parts := tree.parts(axis)) and axis.extent % parts[1].extent:
                self.has_token &= self.is_below(axis, axis.extent)
        if shift != self._origin:
            self.has_token &= ~self.is_below(TOKENS, shift)
        if shift + length != self._origin + counts[0] * box[0] * leaves[0].stride:
            self.has_token &= self.is_below(TOKENS, shift + length)
        along = strip_axis(box)
        self.has_strips = self._begins_strip(shift, leaves[along], box[along], stagger[along])

    def _divided(self, value: Node, divisor: int) -> tuple[Node, Node]:
        """The quotient and remainder, by a multiplication that is exact below 2**27."""
        bits, limit = 27 + (divisor - 1).bit_length(), (1 << value.high.bit_length()) - 1
        quotient = value * self._number(-(-(1 << bits) // divisor)) >> (self._number(bits) & 63) & limit
        return quotient, value - quotient * self._number(divisor) & limit

    def _coordinate(self, axis: Axis) -> Node:
        if axis not in self._coordinates:
            outer, inner = self._tree.parts(axis) or (axis, axis)
            self._coordinates[axis] = self._scaled(outer, inner.extent) + self._coordinate(inner)
        return self._coordinates[axis]

    def _scaled(self, axis: Axis, factor: int) -> Node:
        return self._coordinate(axis) if factor == 1 else self._coordinate(axis) * self._number(factor) & _NARROW

    def _first(self, axis: Axis) -> int:
        return 0 if axis.extent else self._origin // axis.stride

    def fits(self, total: Sum) -> bool:
        """Whether `total` can take it: no term overflows."""
        return all(abs(factor) <= axis.stride for axis, factor in total.factors.items())

    def total(self, total: Sum) -> Node:
        found = const(0)
        for axis, factor in total.factors.items():
            found = found + self._scaled(axis, factor) if factor > 0 else found - self._scaled(axis, -factor)
        rest = total.rest + sum(factor * self._first(axis) for axis, factor in total.factors.items())
        return found + self._number(rest) if rest else found

    def is_below(self, axis: Axis, limit: int) -> Node:
        """Whether the coordinate is less, by comparing leaves alone: on those, a tile's extremes decide exactly."""
        if (parts := self._tree.parts(axis)) is None:
            return self._coordinates[axis] < self._number(min(max(limit - self._first(axis), 0), SMALL))
        (outer, inner), (whole, rest) = parts, divmod(limit, parts[1].extent)
        before = self.is_below(outer, whole)
        return before | self.is_below(outer, whole + 1) & self.is_below(inner, rest) if rest else before

    def _begins_strip(self, first_token: int, along: Axis, strip: int, stagger: int) -> bool:
        """Whether no strip has a place before the first token and another from it on."""
        axis, value = TOKENS, first_token
        while parts := self._tree.parts(axis):
            outer, inner = divmod(value, parts[1].extent)
            if along in self._tree.below(parts[1]):
                axis, value = parts[1], inner
            elif inner:
                return False
            else:
                axis, value = parts[0], outer
        return (value + stagger) % strip == 0 or (value == 0 and along.extent > 0)


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _on_places(root: Node, tree: Tree, sides: dict[Axes, _Side], known: Known) -> Node:
    """The same function of the tokens at two places, with coordinates for the divisions that give them."""
    done: dict[Node, Node] = {}
    for node in walk(root):
        own = sides.get(node.axes)
        done[node] = (own and _from_coordinates(node, tree, own)) or rebuild(node, _arguments(node, done, known))
    return done[root]


def _arguments(node: Node, done: dict[Node, Node], known: Known) -> tuple[Node, ...]:
    """Rewritten, and with a factor or divisor that is positive marked as such, so that a comparison can undo it."""
    args = [done[arg] for arg in node.args]
    if node.op in (Op.MUL, Op.FLOORDIV) and node.axes in LEAVES and node.type is Type.INT:
        args = [
            maximum(new, 1) if (known.value(old) or 0) > 0 else new for old, new in zip(node.args, args, strict=True)
        ]
    return tuple(args)


def _from_coordinates(node: Node, tree: Tree, own: _Side) -> Node | None:
    if node is LEAVES[node.axes]:
        return own.token
    if node.type is Type.INT:
        total = tree.sum_of(node)
        is_simpler = total and (node.op not in (Op.ADD, Op.SUB, Op.MUL) or set(total.factors) <= set(tree.leaves))
        return own.total(total) if total and total.factors and is_simpler and own.fits(total) else None
    if node.op not in COMPARISONS or node.args[0].type is not Type.INT:
        return None
    total = tree.sum_of(node.args[0] - node.args[1])
    if total is None or list(map(abs, total.factors.values())) != [1]:
        return None
    ((axis, sign),) = total.factors.items()
    root_at = -sign * total.rest  # the coordinate at which the two sides are equal
    if node.op is Op.EQ:
        return own.is_below(axis, root_at + 1) & ~own.is_below(axis, root_at)
    is_before = own.is_below(axis, root_at + ((node.op is Op.LE) == (sign > 0)))
    return is_before if sign > 0 else ~is_before
