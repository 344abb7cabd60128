"""What one call of a user's function uses: its numbers and arrays get slots, and its values become nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnloom.arrays import AnyArray, dtype_name, is_array, library_of
from attnloom.expr import loops, operations, views
from attnloom.expr.casts import in_dtype_of, shared_dtype
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.elementwise import BITWISE, COMPARING, EXACT
from attnloom.expr.nodes import (
    ARRAY_TYPES,
    INT64,
    READ_TYPES,
    Array,
    Node,
    Op,
    Type,
    const,
    make,
    size,
    substitute,
    where,
)
from attnloom.expr.stand_ins import recorder_of
from attnloom.expr.values import Block, Table, Value
from attnloom.expr.variant import NUMBER_TYPES, Traced, renumber, scalar_node
from attnloom.expr.views import Index, Length, View

_MAX_LISTED = 16  # entries of a list that become numbers of their own; a longer one becomes an array


class Recorder:
    """Collects the numbers and arrays that one function uses. `like` is the call's queries, if there is a call."""

    __slots__ = ("_as_written", "arrays", "is_tracking", "like", "scalars", "spent")

    def __init__(self, like: AnyArray = None) -> None:
        self.scalars: list[Any] = []
        self.arrays: list[AnyArray] = []
        self.like = like
        self.is_tracking: Callable[[], bool] | None = None  # False under the framework's `no_grad`
        self.spent: list[AnyArray] = []  # arrays that the function has changed in place, which only seemed to happen
        self._as_written: dict[tuple[Node, int], Node] = {}  # by an index made safe for an axis of that size

    @property
    def score_dtype(self) -> str | None:
        return None if self.like is None else "float64" if dtype_name(self.like.dtype) == "float64" else "float32"

    @property
    def dialect(self) -> str:
        """The library whose meaning a method has: that of the function's arrays, or else of the queries."""
        arrays = self.arrays or [self.like]
        return "torch" if any(is_array(x) and library_of(x).name == "torch" for x in arrays) else "numpy"

    def lift(self, x: Any) -> Any:
        """A node for `x`, or a view if it has axes."""
        kind = type(x)
        if kind is Value or kind is Block:
            if x.recorder is not self:
                raise trace_error("uses a traced value from another call", "Compute it inside this function.")
            return x.node if kind is Value else x.entries
        if kind is bool or (kind is float and not math.isfinite(x)):
            return const(x)
        if kind in NUMBER_TYPES:
            if kind is int and not INT64[0] <= x <= INT64[1]:
                raise trace_error(f"uses the integer {x}", "Integers have 64 bits here; use a smaller one or a float.")
            self.scalars.append(x)
            return scalar_node(len(self.scalars) - 1, NUMBER_TYPES[kind])
        if isinstance(x, np.generic | int | float):
            return self.lift(x.item() if isinstance(x, np.generic) else int(x) if isinstance(x, int) else float(x))
        if kind is Table or is_array(x):
            return self.lift(self.whole(x.array if kind is Table else x))
        if isinstance(x, list | tuple | range):
            return self.view(x)
        raise trace_error(f"combines a traced value with a {kind.__name__}", "Use numbers and arrays.")

    def view(self, x: Any) -> View:
        """Anything that NumPy would make an array of."""
        if isinstance(x, View):
            return x
        if isinstance(x, list | tuple | range):
            is_listed = 0 < len(x) <= _MAX_LISTED or recorder_of(x)
            return views.stack([self.view(part) for part in x]) if is_listed else self.view(np.asarray(x))
        if type(x) is Table or is_array(x):
            x = self.whole(x.array if type(x) is Table else x)
        lifted = self.lift(x)
        return lifted if isinstance(lifted, View) else View.single(lifted, x.own_dtype if type(x) is Value else None)

    def whole(self, array: AnyArray) -> Value | Block:
        """A captured array, with no axis indexed yet."""
        dtype = dtype_name(array.dtype)
        if dtype not in ARRAY_TYPES:
            raise trace_error(f"reads an array of {dtype}", f"Convert it to one of: {', '.join(ARRAY_TYPES)}.")
        if self.spent:
            self.check_unspent([array])
        return self.read(Array(self._slot(array), dtype), (None,) * array.ndim)

    def check_unspent(self, values: Any) -> None:
        if any(x is spent for x in values for spent in self.spent):
            raise trace_error("uses a tensor after changing it in place", "Assign the result: x = x + y.")

    def read(self, array: Array, index: tuple[Node | None, ...]) -> Value | Block:
        """None stands for an axis that is not indexed yet."""
        if None in index:
            return self._tracked(Block(self, (array, index)))
        node = make(Op.READ, READ_TYPES[array.dtype], index, array)  # type: ignore[arg-type]
        return self.value(node, array.dtype)

    def entries(self, array: Array, index: tuple[Node | None, ...]) -> View:
        """Those along the axes that are not indexed yet."""
        sizes = self.arrays[array.slot].shape
        axes = [axis for axis, i in enumerate(index) if i is None]

        def at(rest: Index) -> Node:
            written = (
                self._as_written.get((i, int(sizes[axis])), i) if i.op is Op.MIN else i
                for i, axis in zip(rest, axes, strict=True)
            )
            return make(Op.READ, READ_TYPES[array.dtype], tuple(i or next(written) for i in index), array)

        shape = (Length.of(sizes[x], size(array.slot, x)) if type(sizes[x]) is int else sizes[x] for x in axes)
        return View(tuple(shape), at, array.dtype)

    def inside(self, index: Node, length: int) -> Node:
        """A user's index, wrapped once and clamped. A read gets it back as written, and so checks a bare one."""
        if index.type is not Type.INT:
            raise trace_error(
                f"indexes an array with a {index.type.value}", "Make it an integer first: use `//`, or cast it."
            )
        if not length:
            raise IndexError(*trace_error("indexes an empty axis", "Give it at least one entry.").args)
        length = int(length)
        safe = views.clipped(where(index < 0, index + length, index), length)
        self._as_written[safe, length] = index
        return safe

    def along(self, array: AnyArray, axis: int) -> Value:
        """The counter of a loop over that axis of a captured array, whose size the code will not depend on."""
        return Value(self, loops.step(size(self._slot(array), axis % array.ndim)))

    def _slot(self, array: AnyArray) -> int:
        slot = next((i for i, known in enumerate(self.arrays) if known is array), len(self.arrays))
        if slot == len(self.arrays):
            self.arrays.append(array)
        return slot

    def replay(self, traced: Traced, leaves: dict[Node, Any]) -> Value:
        """Call an expression that was traced before, with these values for its leaves."""
        root = renumber(traced.root, len(self.scalars), len(self.arrays))
        self.scalars += traced.scalars
        self.arrays += traced.arrays
        return Value(self, substitute(root, {leaf: self.lift(x) for leaf, x in leaves.items()}))

    def value(self, node: Node, dtype: str | None = None) -> Value:
        if node.type.is_float and self.is_tracking is not None and not self.is_tracking():
            node = operations.detach(node)
        return Value(self, node, dtype)

    def _tracked(self, block: Block) -> Block:
        if self.is_tracking is None or self.is_tracking():
            return block
        return Block(self, views.elementwise(operations.detach, block.entries, dtype=block.own_dtype))

    def wrap(self, x: Node | View) -> Value | Block:
        if isinstance(x, Node):
            return self.value(x)
        return self._tracked(Block(self, x)) if x.shape else self.value(x.first, x.dtype)

    def elementwise(self, operation: Callable[..., Node], *args: Any, **kwargs: Any) -> Value | Block:
        if len(args) == 1 and not kwargs and type(args[0]) is Value and not args[0].own_dtype:
            return self.value(operation(self.lift(args[0])))
        given = [self.whole(x) if is_array(x) else x for x in (*args, *kwargs.values())]
        dtype = None
        if operation in COMPARING and len(given) == 2:
            given = [in_dtype_of(given[0], given[1]), in_dtype_of(given[1], given[0])]
        elif operation in EXACT:
            dtype = shared_dtype(given, operation in BITWISE)
        if operation is operations.invert:
            operation = functools.partial(operation, dtype=dtype)
        lifted: list[Any] = [x if x is None or isinstance(x, str) else self.lift(x) for x in given]
        places = [place for place, x in enumerate(lifted) if isinstance(x, View)]

        def once(*entries: Node) -> Node:
            nodes = lifted.copy()
            for place, entry in zip(places, entries, strict=True):
                nodes[place] = entry
            return operation(*nodes[: len(args)], **dict(zip(kwargs, nodes[len(args) :], strict=True)))

        if not places:
            return self.value(once(), dtype)
        return self.wrap(views.elementwise(once, *(lifted[place] for place in places), dtype=dtype))
