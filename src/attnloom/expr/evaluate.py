"""Evaluates lowered expressions with an array library's own operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attnloom.arrays import NUMPY, AnyArray, Library
from attnloom.expr.loops import in_order, inputs
from attnloom.expr.nodes import INT32, INT_RANGES, SCRAMBLE_STEPS, Node, Op, Type, walk

_OPERATORS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.NEG: operator.neg,
    Op.ABS: operator.abs,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.MULTIPLY_ADD: lambda a, b, c: a * b + c,
    Op.CAST: lambda x: x,
}
_RENAMED = {Op.MIN: "minimum", Op.MAX: "maximum"}


def _with_derivatives_of(library: Library, value: AnyArray, stand_in: AnyArray) -> AnyArray:
    """For the library's own differentiation. What is subtracted is exactly zero."""
    finite = library.xp.where(abs(stand_in) < math.inf, stand_in, 0.0)
    return library.detach(value) - (library.detach(finite) - finite)


@dataclass(frozen=True, slots=True)
class Evaluator:
    """The operands of one call, and the library that computes on them."""

    scalars: Sequence[Any]
    arrays: Sequence[AnyArray]
    library: Library = NUMPY
    like: AnyArray = None
    float_dtype: str = "float32"

    def __call__(self, roots: Sequence[Node], known: Mapping[Node, AnyArray]) -> list[AnyArray]:
        """The value of each root. `known` holds the leaves, as arrays that broadcast against each other."""
        with np.errstate(all="ignore"):
            given = {node: self.library.cast(known[node], self.dtype(node)) for node in walk(*roots) if node in known}
            return self._values(roots, given)

    def _values(self, roots: Sequence[Node], values: dict[Node, AnyArray]) -> list[AnyArray]:
        for node in in_order(roots, values):
            compute = self._reduced if node.op is Op.REDUCE else self._compute
            values[node] = self.library.cast(compute(node, [values[arg] for arg in inputs(node)]), self.dtype(node))
        return [values[root] for root in roots]

    def _reduced(self, node: Node, outside: list[AnyArray]) -> AnyArray:
        """One step at a time, so that memory does not grow with the extent."""
        body, step = node.args
        extent, known = step.args[0], dict(zip(inputs(node), outside, strict=True))
        count = extent.attr if extent.op is Op.CONST else self.arrays[extent.attr[0]].shape[extent.attr[1]]

        def term(number: Any) -> AnyArray:
            counter = self.library.full((), number, "int32", self.like)
            return self.library.cast(self._values([body], known | {step: counter})[0], self.dtype(node))

        combine = self._function(node.attr)
        return self.library.fold(1, count, lambda number, total: combine(total, term(number)), term(0))

    def _function(self, op: Op) -> Callable[..., AnyArray]:
        return _OPERATORS.get(op) or getattr(self.library.xp, _RENAMED.get(op, op.value))

    def dtype(self, node: Node) -> str:
        if node.type.is_float:
            return "float64" if node.type is Type.DOUBLE else self.float_dtype
        return f"int{node.bits}" if node.type is Type.INT else "bool"

    def _compute(self, node: Node, args: list[AnyArray]) -> AnyArray:
        library, xp = self.library, self.library.xp
        match node.op:
            case Op.CONST:
                return library.full((), node.attr, self.dtype(node), self.like)
            case Op.SCALAR:
                return library.full((), self.scalars[node.attr.slot], self.dtype(node), self.like)
            case Op.SIZE:
                return library.full((), self.arrays[node.attr[0]].shape[node.attr[1]], "int32", self.like)
            case Op.LOAD:
                return library.take(self.arrays[node.attr.slot], tuple(args))
        width = f"int{node.working_bits}"
        args = [library.cast(x, width) if arg.type is Type.INT else x for arg, x in zip(node.args, args, strict=True)]
        match node.op:
            case Op.CLIP:
                return xp.minimum(xp.maximum(args[0], xp.zeros_like(args[1])), args[1] - 1)
            case Op.FLOORDIV | Op.MOD:
                a, b = args
                is_awkward = (b == 0) | (b == -1)  # a trap on some hardware; a * b is the quotient in both cases
                safe = xp.where(is_awkward, xp.ones_like(b), b)
                return xp.where(is_awkward, a * b, a // safe) if node.op is Op.FLOORDIV else a % safe
            case Op.SCRAMBLE:
                x = args[0]
                for shift, factor in SCRAMBLE_STEPS:
                    x = (x ^ ((x >> shift) & (2 ** (32 - shift) - 1))) * ((factor + 2**31) % 2**32 - 2**31)
                return x
            case Op.NARROW if node.type is Type.INT:
                low, high = INT_RANGES[node.attr]
                return library.cast(args[0], "int32") if high == INT32[1] else ((args[0] - low) & (high - low)) + low
            case Op.NARROW:
                return _with_derivatives_of(library, library.rounded(library.detach(args[0]), node.attr), args[0])
            case Op.BITCAST:
                return library.detach(args[0]).view(library.dtype("int64" if node.type is Type.INT else "float64"))
            case Op.SURROGATE:
                return _with_derivatives_of(library, *args)
            case Op.ERF:
                return library.erf(args[0])
        return self._function(node.op)(*args)
