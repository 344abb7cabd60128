"""The short arrays inside a function. An entry becomes an expression only when something reads it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from attnloom.expr import loops
from attnloom.expr import operations as ops
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import Node, Op, Type, const, equal, is_pairwise, maximum, minimum, walk, where

Index = tuple[Node, ...]
Shape = tuple[int, ...]
ZERO = const(0)

MAX_UNROLLED = 8  # steps of a loop that are written out, which lets bounds and hoisting see each
MAX_WRITTEN_OUT = 256  # steps of what cannot be a loop


class Length(int):
    """The size of a captured array's axis. It knows its SIZE node, so that a loop along it can serve any size."""

    node: Node

    @staticmethod
    def of(value: int, node: Node) -> Length:
        length = Length(value)
        length.node = node
        return length


@dataclass(frozen=True, slots=True, eq=False)
class View:
    shape: Shape
    at: Callable[[Index], Node]  # for an index that is within the shape
    dtype: str | None = None  # the one that the entries were read from or cast to, if no arithmetic has followed

    @staticmethod
    def of(shape: Sequence[int], at: Callable[[Index], Node], dtype: str | None = None) -> View:
        """One entry is worked out at once, so that an error in it blames the right line."""
        view = View(tuple(shape), functools.cache(at), dtype)
        if 0 not in shape:
            view.at((ZERO,) * len(shape))
        return view

    @staticmethod
    def single(node: Node, dtype: str | None = None) -> View:
        return View((), lambda index: node, dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def first(self) -> Node:
        return self.at((ZERO,) * len(self.shape))

    def axis(self, axis: int, more: int = 0) -> int:
        """Counted from the front, among `more` axes than the view has."""
        count = max(self.ndim + more, 1)
        if not -count <= axis < count:
            raise trace_error(f"names axis {axis} of an array of shape {self.shape}", "Name one that it has.")
        return axis % count

    def axes(self, axes: int | Sequence[int] | None) -> list[int]:
        chosen = range(self.ndim) if axes is None else [axes] if isinstance(axes, int) else axes
        return sorted({self.axis(axis) for axis in chosen}) if self.ndim else []

    def moved(self, shape: Sequence[int], source: Callable[[Index], Sequence[Node]]) -> View:
        """The same entries in other places. `source` says where each came from."""
        return View(tuple(shape), lambda index: self.at(tuple(source(index))), self.dtype)


def shifted(index: Node, start: int, step: int = 1) -> Node:
    return const(index.attr * step + start) if index.op is Op.CONST else index * step + start


def clipped(index: Node, size: int) -> Node:
    if index.op is Op.CONST:
        return const(min(max(index.attr, 0), size - 1))
    return index if index.low >= 0 and index.high < size else minimum(maximum(index, 0), size - 1)


def replaced(index: Index, axis: int, *entries: Node) -> Index:
    return (*index[:axis], *entries, *index[axis + 1 :])


def merged(axes: Sequence[int], along: Sequence[Node], rest: Sequence[Node]) -> Index:
    """An index with the entries `along` at `axes`, and `rest` in order elsewhere."""
    chosen, others = dict(zip(axes, along, strict=True)), iter(rest)
    return tuple(chosen[axis] if axis in chosen else next(others) for axis in range(len(along) + len(rest)))


def joint_shape(*shapes: Shape) -> Shape:
    joint = []
    for sizes in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        joint.append(next((size for size in sizes if size != 1), 1))
        if any(size not in (1, joint[-1]) for size in sizes):
            listed = " and ".join(map(str, shapes))
            raise trace_error(f"combines arrays of shapes {listed}", "Index them to shapes that broadcast.")
    return tuple(joint[::-1])


def broadcast(x: View, shape: Sequence[int], axes: Sequence[int] | None = None) -> View:
    """`axes` are those of the result that the view's own become: by default, the last."""
    own = range(len(shape) - x.ndim, len(shape)) if axes is None else axes
    if len(shape) < x.ndim or any(n not in (1, shape[axis]) for axis, n in zip(own, x.shape, strict=True)):
        raise trace_error(f"broadcasts an array of shape {x.shape} to {tuple(shape)}", "Only an axis of 1 can grow.")
    return x.moved(shape, lambda index: [ZERO if n == 1 else index[axis] for axis, n in zip(own, x.shape, strict=True)])


def elementwise(operation: Callable[..., Node], *views: View, dtype: str | None = None) -> View:
    shape = joint_shape(*(x.shape for x in views))
    whole = [broadcast(x, shape) for x in views]
    return View.of(shape, lambda index: operation(*(x.at(index) for x in whole)), dtype)


def iota(shape: Sequence[int], axis: int = 0) -> View:
    return View(tuple(shape), lambda index: index[axis])


def reshape(x: View, shape: Sequence[int]) -> View:
    known = math.prod(n for n in shape if n != -1)
    shape = [x.size // max(known, 1) if n == -1 else n for n in shape]
    if math.prod(shape) != x.size or min(shape, default=0) < 0:
        raise trace_error(f"reshapes an array of shape {x.shape} to {tuple(shape)}", "Keep the number of entries.")
    if not x.size:
        return x.moved(shape, lambda index: [ZERO] * x.ndim)
    if [n for n in shape if n != 1] == (long := [n for n in x.shape if n != 1]):
        sizes = iter(long)  # they may be Lengths

        def source(index: Index) -> list[Node]:
            kept = (i for i, n in zip(index, shape, strict=True) if n != 1)
            return [ZERO if n == 1 else next(kept) for n in x.shape]

        return x.moved([n if n == 1 else next(sizes) for n in shape], source)

    def unravelled(index: Index) -> list[Node]:
        strides = [math.prod(x.shape[axis + 1 :]) for axis in range(x.ndim)]
        terms = [shifted(i, 0, math.prod(shape[axis + 1 :])) for axis, i in enumerate(index)]
        if all(term.op is Op.CONST for term in terms):
            place = sum(term.attr for term in terms)
            return [const(place // stride % n) for stride, n in zip(strides, x.shape, strict=True)]
        flat = functools.reduce(Node.__add__, terms)
        return [flat] if x.ndim == 1 else [flat // stride % n for stride, n in zip(strides, x.shape, strict=True)]

    return x.moved(shape, unravelled)


def transpose(x: View, order: Sequence[int]) -> View:
    axes = [x.axis(axis) for axis in order]
    if sorted(axes) != list(range(x.ndim)):
        raise trace_error(f"orders the axes of an array of shape {x.shape} as {tuple(order)}", "Name each axis once.")
    return x.moved([x.shape[axis] for axis in axes], lambda index: merged(axes, index, ()))


def sliced(x: View, axis: int, part: slice) -> View:
    if part == slice(None):
        return x
    kept = range(x.shape[axis])[part]
    shape = (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])
    return x.moved(shape, lambda index: replaced(index, axis, shifted(index[axis], kept.start, kept.step)))


def split(x: View, sizes: Sequence[int], axis: int) -> list[View]:
    return [sliced(x, x.axis(axis), slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def flip(x: View, axes: int | Sequence[int] | None) -> View:
    return functools.reduce(lambda part, axis: sliced(part, axis, slice(None, None, -1)), x.axes(axes), x)


def gather(x: View, axes: Sequence[int], indices: Sequence[View], place: int) -> View:
    """The entries at indices that are within those axes. Their joint shape goes to `place` among the other axes."""
    joint = joint_shape(*(i.shape for i in indices))
    indices, rest = [broadcast(i, joint) for i in indices], [n for axis, n in enumerate(x.shape) if axis not in axes]
    stop = place + len(joint)

    def source(index: Index) -> Index:
        return merged(axes, [i.at(index[place:stop]) for i in indices], (*index[:place], *index[stop:]))

    return x.moved((*rest[:place], *joint, *rest[place:]), source)


def take_along(x: View, indices: View, axis: int) -> View:
    def source(index: Index) -> Index:
        own = tuple(ZERO if n == 1 else i for i, n in zip(index, x.shape, strict=True))
        return replaced(own, axis, indices.at(index))

    return x.moved(indices.shape, source)


def places(shape: Sequence[int]) -> View:
    """Each entry's number, counted row by row."""
    return reshape(iota([math.prod(shape)]), shape)


def put(x: View, where_to: View, values: View, combine: Op | None = None) -> View:
    """`x` with the values at some of its `places`. Those for one place combine with its entry; or the last counts."""
    shape = (1,) * (values.ndim - where_to.ndim) + where_to.shape
    targets, values = reshape(where_to, [-1]), reshape(broadcast(values, shape), [-1])

    def at(index: Index) -> Node:
        old, place = x.at(index), places(x.shape).at(index)

        def hits(i: Node) -> Node:
            return (targets.at((i,)) <= place) & (place <= targets.at((i,)))  # unlike `equal`, folds on constants

        if combine is None:
            last = fold(Op.MAX, targets.size, lambda i: where(hits(i), i, -1))
            return ops.select(last >= 0, values.at((clipped(last, targets.size),)), old)
        limit = const(math.inf if combine is Op.MIN else -math.inf) if old.type.is_float else old
        neutral = {Op.ADD: const(0), Op.MUL: const(1)}.get(combine, limit)
        total = fold(combine, targets.size, lambda i: ops.select(hits(i), values.at((i,)), neutral))
        return _COMBINE[combine](old, total)

    return View.of(x.shape, at) if targets.size else x


def concatenate(parts: Sequence[View], axis: int) -> View:
    parts = [x for x in parts if x.shape != (0,)] or parts
    axis = parts[0].axis(axis)
    if len({(*x.shape[:axis], *x.shape[axis + 1 :], x.ndim) for x in parts}) > 1 or not parts[0].ndim:
        listed = " and ".join(str(x.shape) for x in parts)
        raise trace_error(f"joins arrays of shapes {listed}", f"They may differ along axis {axis} alone.")
    total, samples = sum(x.shape[axis] for x in parts), [ops.settled(x.first) for x in parts if x.size]
    type = ops.promoted(*samples)[0].type if samples else Type.FLOAT

    def at(index: Index) -> Node:
        position, found, stop = index[axis], None, total
        for x in reversed(parts):
            start = stop - x.shape[axis]
            if start < stop and position.low < stop and position.high >= start:
                value = x.at(replaced(index, axis, clipped(shifted(position, -start), stop - start)))
                value = ops.convert(value, type)
                found = value if found is None else ops.select(position < stop, value, found)
            stop = start
        return const(0, type) if found is None else found

    shape = (*parts[0].shape[:axis], total, *parts[0].shape[axis + 1 :])
    return View.of(shape, at, parts[0].dtype if len({x.dtype for x in parts}) == 1 else None)


def stack(parts: Sequence[View], axis: int = 0) -> View:
    axis = parts[0].axis(axis, 1)
    return concatenate([reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in parts], axis)


def pad(x: View, widths: Sequence[tuple[int, int]], value: Node) -> View:
    """`widths` has the entries to add before and after each axis. A negative number drops some."""
    for axis, (before, after) in enumerate(widths):
        x = sliced(x, axis, slice(max(-before, 0), after if after < 0 else None)) if min(before, after) < 0 else x
        filler = View.single(ops.convert(value, x.first.type))
        ends = [broadcast(filler, (*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :])) for n in (before, after)]
        x = concatenate([ends[0], x, ends[1]], axis) if max(before, after) > 0 else x
    return x


_COMBINE: dict[Op, Callable[[Node, Node], Node]] = {Op.ADD: ops.plus, Op.MUL: ops.times}
_COMBINE |= {Op.MIN: ops.least, Op.MAX: ops.greatest}
_ON_BOOLEANS = {Op.MIN: Op.AND, Op.MAX: Op.OR}


def fold(combine: Op, count: int, term: Callable[[Node], Node]) -> Node:
    """The sum, product, minimum or maximum of `term` at 0 to `count - 1`. On booleans the last two are all and any."""
    if not count:
        sample = term(ZERO)
        if combine in _ON_BOOLEANS and sample.type is not Type.BOOL:
            raise trace_error("takes the minimum or maximum of an empty array", "Give it at least one entry.")
        return const(combine in (Op.MUL, Op.MIN), sample.type)
    # Steps that tie for an extreme share its gradient evenly, which a chain of pairs would not.
    most = 2 if combine in _ON_BOOLEANS and term(ZERO).type.is_float else MAX_UNROLLED
    if combine is not Op.MUL and (count > most or isinstance(count, Length)):
        body, counter = loops.body_of(int(count), lambda i: ops.settled(term(i)))
        extent = _own_size(count, body) or (const(int(count)) if count > most else None)
        if extent is not None:
            return loops.closed(_ON_BOOLEANS[combine] if body.type is Type.BOOL else combine, body, counter, extent)
    if count > MAX_WRITTEN_OUT:
        raise trace_error(f"multiplies {count} values together", "Sum their logarithms.")
    return functools.reduce(_COMBINE[combine], (term(const(number)) for number in range(count)))


def _own_size(count: int, body: Node) -> Node | None:
    """A run-time extent, so that a list of another length compiles nothing. Gradients and a TPU need a constant."""
    if not isinstance(count, Length) or body.type.is_float or (is_pairwise(body) and count <= MAX_WRITTEN_OUT):
        return None
    reads = [node for node in walk(body) if node.op is Op.READ]
    is_read = any(node.attr.slot == count.node.attr[0] for node in reads)
    return count.node if is_read and not any(node.type.is_float and node.steps for node in reads) else None


def fold_all(combine: Op, counts: Sequence[int], term: Callable[[Index], Node]) -> Node:
    if not counts:
        return term(())
    return fold(combine, counts[0], lambda first: fold_all(combine, counts[1:], lambda rest: term((first, *rest))))


def reduce(combine: Op, x: View, axes: int | Sequence[int] | None = None, keepdims: bool = False) -> View:
    chosen, is_extreme = x.axes(axes), combine in _ON_BOOLEANS

    rest = [axis for axis in range(x.ndim) if axis not in chosen]
    kept_shape = [1 if axis in chosen else n for axis, n in enumerate(x.shape)]
    if is_extreme and len(chosen) > 1 and x.size and x.first.type.is_float:  # one loop, so that all ties count alike
        rows = reshape(transpose(x, rest + chosen), [*(x.shape[axis] for axis in rest), -1])
        return reshape(reduce(combine, rows, -1), kept_shape if keepdims else rows.shape[:-1])

    def at(index: Index) -> Node:
        def term(along: Index) -> Node:
            value = x.at(merged(chosen, along, index))
            return value if is_extreme or value.type is not Type.BOOL else ops.convert(value, Type.INT)

        return fold_all(combine, [x.shape[axis] for axis in chosen], term)

    result = View.of([x.shape[axis] for axis in rest], at, x.dtype if is_extreme else None)
    return reshape(result, kept_shape) if keepdims else result


def position_of(extreme: Op, x: View, axis: int | None = None, keepdims: bool = False) -> View:
    """argmin or argmax: the first on a tie, and the first NaN if there is one."""
    if axis is None or not x.ndim:
        return reshape(position_of(extreme, reshape(x, [-1]), 0), [1] * x.ndim * keepdims)

    def place(value: Node, best: Node, position: Node) -> Node:
        return where(ops.equals(value, best) | ops.is_nan(value), position, x.shape[axis] - 1)

    places = elementwise(place, x, reduce(extreme, x, axis, keepdims=True), iota(x.shape, axis))
    return reduce(Op.MIN, places, axis, keepdims)


def cumulative(combine: Op, x: View, axis: int) -> View:
    if not x.ndim:
        return x
    axis = x.axis(axis)

    def at(index: Index) -> Node:
        def term(position: Node) -> Node:
            value = x.at(replaced(index, axis, position))
            if combine in _ON_BOOLEANS:
                return ops.select(position <= index[axis], value, x.at(index))
            return ops.select(position <= index[axis], value, const(int(combine is Op.MUL)))

        return fold(combine, index[axis].attr + 1 if index[axis].op is Op.CONST else int(x.shape[axis]), term)

    return View.of(x.shape, at)


def contract(operands: Sequence[tuple[View, Sequence[Hashable]]], result: Sequence[Hashable]) -> View:
    """einsum, where each operand comes with a label for each of its axes."""
    sizes: dict[Hashable, int] = {}
    for x, labels in operands:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = joint_shape((sizes.get(label, 1),), (size,))
    summed = [label for label in sizes if label not in result]

    def at(index: Index) -> Node:
        def term(along: Index) -> Node:
            where_is = dict(zip((*result, *summed), (*index, *along), strict=True))
            factors = (
                x.at(tuple(ZERO if n == 1 else where_is[label] for label, n in zip(labels, x.shape, strict=True)))
                for x, labels in operands
            )
            return functools.reduce(ops.times, factors)

        is_logical = all(x.first.type is Type.BOOL for x, _ in operands)
        return fold_all(Op.MAX if is_logical else Op.ADD, [sizes[label] for label in summed], term)

    return View.of([sizes[label] for label in result], at)


def precedes(a: Node, b: Node) -> Node:
    """The order of sorting, in which NaN comes last."""
    return ops.less(a, b) | ~ops.is_nan(a) & ops.is_nan(b)


def argsort(x: View, axis: int, descending: bool = False) -> View:
    """Stable. An entry's rank is the number of those before it, which takes a loop inside a loop."""
    if not x.ndim:
        return View.single(ZERO)
    axis = x.axis(axis)
    count = int(x.shape[axis])

    def at(index: Index) -> Node:
        def is_before(i: Node, j: Node) -> Node:
            a, b = (x.at(replaced(index, axis, position)) for position in ((j, i) if descending else (i, j)))
            return ops.convert(where(i < j, ~precedes(b, a), precedes(a, b)), Type.INT)

        def if_chosen(j: Node) -> Node:
            return where(equal(fold(Op.ADD, count, lambda i: is_before(i, j)), index[axis]), j, 0)

        return fold(Op.MAX, count, if_chosen)

    return View.of(x.shape, at)


def searchsorted(edges: View, values: View, is_right: bool) -> View:
    """By bisection along the last axis of `edges`. Its other axes, if any, are the first of `values`."""
    count = edges.shape[-1]
    size = count.node if isinstance(count, Length) else const(int(count))

    def at(index: Index) -> Node:
        value, found = values.at(index), ZERO
        for bit in reversed(range(int(count).bit_length())):
            stop = found + (1 << bit)
            edge = edges.at((*index[: edges.ndim - 1], minimum(stop, size) - 1))
            found = where((stop <= size) & (~precedes(value, edge) if is_right else precedes(edge, value)), stop, found)
        return found

    return View.of(values.shape, at)


def isin(values: View, choices: View) -> View:
    def at(index: Index) -> Node:
        return fold_all(Op.MAX, choices.shape, lambda place: ops.equals(choices.at(place), values.at(index)))

    return View.of(values.shape, at)
