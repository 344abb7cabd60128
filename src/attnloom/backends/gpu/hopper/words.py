"""Masks rewritten to give the visibility of 32 pairs at once.

Of one row of a tile, a thread holds the columns `first + 8 * (i // 2) + i % 2`. Bit `i` of its word says whether that
pair is visible. The columns below a bound are a word's low bits, so a comparison takes a few instructions a row, as
long as it can be solved for the column or for a coordinate of a box. A read by blocks is made once for each block.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnloom.call.problem import Problem
from attnloom.expr.nodes import (
    COMPARISONS,
    KV_INDEX,
    Q_INDEX,
    Node,
    Op,
    Type,
    apply,
    cast,
    const,
    is_pairwise,
    make,
    maximum,
    minimum,
    substitute,
    walk,
    where,
)
from attnloom.expr.simplify import separate
from attnloom.schedule.known import Known

_ZERO, _ALL = const(0), const(-1)
_FINEST, _COARSEST = 3, 7  # the log2 of a block. A finer one would take a read for each pair
_MOST_STEPS = 200  # in solving one mask's comparisons; parts that are shared could make it exponential


def with_divisors_shown(problem: Problem, is_aligned: bool) -> Node:
    """The same mask, in which a node's range tells what the host knows of the divisors of an index.

    For a read by blocks that is their size within a factor of 2, and if they line up with the tiles, a shift.
    """
    known, shown = Known.of(problem), {}
    for node, is_looked_up in _quotients(problem.variant.mask):
        if (part := known.quotient(node)) is None or part.leaf not in (Q_INDEX, KV_INDEX):
            continue
        (dividend, divisor), bits = node.args, 0
        while is_looked_up and bits < _COARSEST and part.divisor >= 2 << bits:
            bits += 1
        if dividend.op is Op.FLOORDIV or bits < _FINEST:
            shown[node] = dividend // maximum(divisor, 1)
        elif not is_aligned or part.divisor % (1 << bits) or part.shift % (1 << bits):
            shown[node] = dividend // maximum(divisor, 1 << bits)
        elif part.divisor == 1 << bits and part.shift == 0:
            shown[node] = part.leaf >> bits
        else:
            shown[node] = substitute(dividend, {part.leaf: (part.leaf >> bits) * (1 << bits)}) // divisor
    return _substituted(problem.variant.mask, tuple(shown.items()))


@functools.lru_cache(maxsize=256)
def _quotients(mask: Node) -> tuple[tuple[Node, bool], ...]:
    """Each quotient of one side, and whether a read or a list of both sides is looked up by it."""
    reads = (node for node in walk(mask) if node.op in (Op.LOAD, Op.REDUCE) and is_pairwise(node))
    looked_up = set(walk(*reads))
    quotients = (node for node in walk(mask) if node.op is Op.FLOORDIV and node.axes in (Q_INDEX.axes, KV_INDEX.axes))
    return tuple((node, node in looked_up) for node in quotients)


@functools.lru_cache(maxsize=256)
def _substituted(mask: Node, replacements: tuple[tuple[Node, Node], ...]) -> Node:
    return substitute(mask, dict(replacements))


@functools.lru_cache(maxsize=256)
def as_word(
    mask: Node, column: Node, span: int = 128, is_aligned: bool = True, stored: tuple[Node, Node] | None = None
) -> Node | None:
    """The word, with the index leaf `column` standing for `first`; None if the mask has to be tested pair by pair.

    A tile has `span` columns. If it `is_aligned`, it begins at a multiple of that. `stored` is a condition of the
    mask with its word.
    """
    root = separate(mask, column.axes)
    try:
        return _Words(root, column, span, is_aligned, dict([stored] if stored else [])).of(root)
    except _NoWord:
        return None


class Sliced(NamedTuple):
    """A comparison that cannot be solved for the column, and leaves that stand for the words of its results."""

    value: Node  # of the column
    bound: Node
    below: Node
    equal: Node


def sliced_word(mask: Node, column: Node, span: int) -> tuple[Node | None, tuple[Sliced, ...]]:
    """Like `as_word`, but such comparisons are left to the caller; see `bit_planes`."""
    root = separate(mask, column.axes)
    words = _SlicedWords(root, column, span, True, {})
    try:
        return words.of(root), tuple(words.comparisons.values())
    except _NoWord:
        return None, ()


class _NoWord(Exception):
    pass


class _Words:
    def __init__(self, root: Node, column: Node, span: int, is_aligned: bool, words: dict[Node, Node]) -> None:
        self._column, self._span, self._is_aligned, self._steps = column, span, is_aligned, 0
        self._words = words
        self._varying = {column}  # along a row of a tile
        for node in walk(root):
            if not self._varying.isdisjoint(node.args) and (self._run(node) or 0) < span:
                self._varying.add(node)

    def _run(self, node: Node) -> int | None:
        """For `column >> bits`, the columns that share a value."""
        is_shift = node.op is Op.SHR and node.args[0] is self._column and node.args[1].op is Op.CONST
        return 1 << node.args[1].attr if is_shift and self._is_aligned else None

    def of(self, root: Node) -> Node:
        stack = [root]
        while stack:
            node = stack[-1]
            is_joint = node.op in (Op.AND, Op.OR, Op.XOR, Op.NOT) and node in self._varying
            if is_joint and (missing := [arg for arg in node.args if arg not in self._words]):
                stack += missing
            elif stack.pop() not in self._words:
                words = (self._words[arg] for arg in node.args)
                self._words[node] = apply(node.op, *words) if is_joint else self._atom(node)
        return self._words[root]

    def _atom(self, node: Node) -> Node:
        if node not in self._varying:
            return where(node, _ALL, _ZERO)
        if node.op in COMPARISONS and node.args[0].type is Type.INT:
            try:
                return self._compared(node)
            except _NoWord:
                pass
        return self._by_blocks(node)

    def _compared(self, node: Node) -> Node:
        is_left = node.args[0] in self._varying
        moving, bound = node.args if is_left else node.args[::-1]
        if bound in self._varying:
            raise _NoWord
        if bound.bits > moving.bits:  # no comparison changes, and the sums below stay narrow
            bound = minimum(maximum(bound, moving.low - 1), moving.high + 1)
        if node.op is Op.EQ:
            return self._below(moving, bound + 1) ^ self._below(moving, bound)
        word = self._below(moving, bound + 1 if (node.op is Op.LE) == is_left else bound)
        return word if is_left else ~word

    def _below(self, node: Node, bound: Node) -> Node:
        """The columns at which the node is less than a bound that they share."""
        self._steps += 1
        if node not in self._varying:
            return where(node < bound, _ALL, _ZERO)
        if node.wraps or bound.wraps or self._steps > _MOST_STEPS:
            raise _NoWord
        if node.bits == 32 and max(-bound.low, bound.high) >= 2**30 + 2**29:
            bound = minimum(maximum(bound, node.low), node.high + 1)
        if node is self._column:
            return self._low_bits(bound - node)
        a, b = node.args[0], node.args[-1]
        if node.op in (Op.MIN, Op.MAX):
            return apply(Op.OR if node.op is Op.MIN else Op.AND, self._below(a, bound), self._below(b, bound))
        if node.op in (Op.WHERE, Op.CAST) and a.type is Type.BOOL:
            chosen, (one, other) = self.of(a), node.args[1:] or (const(1), _ZERO)
            return chosen & self._below(one, bound) | ~chosen & self._below(other, bound)
        if node.op is Op.NEG:
            return ~self._below(a, 1 - bound)
        if a in self._varying and b in self._varying:
            raise _NoWord
        moving, fixed = (a, b) if a in self._varying else (b, a)
        match node.op:
            case Op.ADD:
                return self._below(moving, bound - fixed)
            case Op.SUB:
                return self._below(a, bound + b) if moving is a else ~self._below(b, a - bound + 1)
            case Op.MUL if fixed.low > 0:
                return self._below(moving, -(-bound // fixed))
            case Op.FLOORDIV if moving is a and b.low > 0:
                return self._below(a, bound * b)
            case Op.AND if (run := self._run(a)) and b.op is Op.CONST and not b.attr & b.attr + 1:
                return self._digit_below(node, run, b.attr + 1, bound)
        raise _NoWord

    def _digit_below(self, digit: Node, run: int, count: int, bound: Node) -> Node:
        """`digit` takes `count` values in turn, each for a run of columns, and then starts again."""
        period = min(run * count, self._span)
        if run >= 8:  # a thread has the same share of each run
            bound = bound - digit if run * count > self._span else bound
            word = apply(Op.SHL, const(1), minimum(maximum(bound, 0), period // run) * (run // 4)) - 1
        else:
            word = self._low_bits(minimum(maximum(bound, 0), count) * run - (self._column & run * count - 1), period)
        bits = max(period // 4, 2)
        return word * (((1 << self._span // 4) - 1) // ((1 << bits) - 1))

    def _low_bits(self, distance: Node, most: int = 0) -> Node:
        """The bits of the columns that are less than `distance` past the first."""
        distance = minimum(maximum(distance, 0), most or self._span)
        return apply(Op.SHL, const(1), (distance >> 3) * 2 + minimum(distance & 7, 2)) - 1

    def _by_blocks(self, node: Node) -> Node:
        """A condition that knows the column only by its block is evaluated once for each block of the tile."""
        column, span, word = self._column, self._span, _ZERO
        blocks = (x for x in walk(node) if x in self._varying and x.op in (Op.SHR, Op.FLOORDIV) and not x.steps)
        block = next((x for x in blocks if column.axes not in substitute(node, {x: _ZERO}).axes), None)
        if block is not None and (run := self._run(block) or 0) >= 1 << _FINEST:
            for number in range(span // run):
                bits = ((1 << run // 4) - 1) << number * run // 4
                word |= where(substitute(node, {block: block + number}), const(bits - (bits >> 31 << 32)), _ZERO)
            return word
        if block is None or block.op is Op.SHR or block.args[1] in self._varying or not self._is_shifted(block.args[0]):
            raise _NoWord
        (dividend, size), before = block.args, _ZERO
        if size.low < 1 << _FINEST:
            raise _NoWord
        last = -(-(span - 7) // size.low)
        for number in range(last + 1):
            up_to = _ALL if number == last else self._low_bits((block + (number + 1)) * size - dividend)
            word, before = word | where(substitute(node, {block: block + number}), up_to ^ before, _ZERO), up_to
        return word

    def _is_shifted(self, node: Node) -> bool:
        """Whether the node is the column plus something that the columns share."""
        while node.op in (Op.ADD, Op.SUB) and not node.wraps and node.args[1] not in self._varying:
            node = node.args[0]
        return node is self._column


class _SlicedWords(_Words):
    @functools.cached_property
    def comparisons(self) -> dict[tuple[Node, Node], Sliced]:
        return {}

    def _atom(self, node: Node) -> Node:
        try:
            return super()._atom(node)
        except _NoWord:
            if not is_pairwise(node):
                return self._sliced(cast(node, Type.INT), const(1)).equal
            if node.op not in COMPARISONS or node.args[0].type is not Type.INT or any(map(is_pairwise, node.args)):
                raise
        is_left = self._column.axes in node.args[0].axes
        _, _, below, equal = self._sliced(*(node.args if is_left else node.args[::-1]))
        if node.op is Op.EQ:
            return equal
        word = below | equal if (node.op is Op.LE) == is_left else below
        return word if is_left else ~word

    def _sliced(self, value: Node, bound: Node) -> Sliced:
        # LOW and HIGH are leaves with their attribute's range, and a scramble has that of a word.
        label = apply(Op.SCRAMBLE, self._column + len(self.comparisons))
        leaves = (make(op, Type.INT, (), label) for op in (Op.LOW, Op.HIGH))
        return self.comparisons.setdefault((value, bound), Sliced(value, bound, *leaves))
