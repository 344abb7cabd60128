"""A function with a backward rule of its own, such as a straight-through estimator.

A kernel multiplies each pair's gradient by a slope, so the rule is honoured where it is linear in the gradient.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from attnloom.expr import loops, views
from attnloom.expr import operations as ops
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import TRUE, Node, Op, Scalar, Type, const, equal, make, walk, where
from attnloom.expr.views import Index, View

# From a gradient for each output to one for each input. None stands for what has none.
PullBack = Callable[[list[View]], Sequence[View | None]]

_GRADIENT = make(Op.SCALAR, Type.FLOAT, (), Scalar(-2))


def with_backward(outputs: list[View], inputs: Sequence[View], pull_back: PullBack, scalars: list[Any]) -> list[View]:
    """The outputs, with the derivatives that `pull_back` gives. Raises a TraceError if it cannot be honoured."""
    for gradient in pull_back([views.broadcast(View.single(_GRADIENT), x.shape) for x in outputs]):
        if gradient is not None and not _is_linear(_any_entry(gradient), scalars):
            raise trace_error("has a backward rule that is not linear in the gradient", "Keep it linear.")

    def differentiated(number: int, output: View) -> View:
        def at(index: Index) -> Node:
            def one_hot(place: Index) -> Node:
                return where(functools.reduce(Node.__and__, map(equal, place, index), TRUE), const(1.0), 0.0)

            seeds = [views.broadcast(View.single(const(0.0)), x.shape) for x in outputs]
            seeds[number] = View(output.shape, one_hot)
            pairs = [(x, slopes) for x, slopes in zip(inputs, pull_back(seeds), strict=True) if slopes is not None]
            terms = [views.reduce(Op.ADD, views.elementwise(_scaled, *pair)).first for pair in pairs]
            return ops.with_derivatives_of(output.at(index), functools.reduce(ops.plus, terms, const(0.0)))

        return View.of(output.shape, at, output.dtype) if output.first.type.is_float else output

    return [differentiated(number, output) for number, output in enumerate(outputs)]


def _scaled(x: Node, slope: Node) -> Node:
    """A slope of 0 stops an infinite one before it, as the flat part of a `where` does."""
    slope = ops.detach(slope)
    return ops.times(x, slope) if slope.op is Op.CONST else ops.select(ops.truth(slope), ops.times(x, slope), const(0))


def _any_entry(x: View) -> Node:
    def at(index: Index) -> Node:
        return x.at(index) if len(index) == x.ndim else loops.body_of(x.shape[len(index)], lambda i: at((*index, i)))[0]

    return at(())


def _is_linear(root: Node, scalars: list[Any]) -> bool:
    zero: set[Node] = set()
    linear: set[Node] = set()
    other: set[Node] = set()  # what depends on the gradient in some other way
    for node in walk(root):
        args = node.args[:1] if node.op in (Op.SURROGATE, Op.ESTIMATE, Op.REDUCE) else node.args
        moving = [arg for arg in args if arg in linear or arg in other]
        if node.op is Op.SCALAR and node.attr == _GRADIENT.attr:
            linear.add(node)
        elif moving:
            (linear if _keeps_linear(node, args, moving, zero) and not other.intersection(args) else other).add(node)
        elif _is_zero(node, args, zero, scalars):
            zero.add(node)
    return root in linear or root in zero


def _is_zero(node: Node, args: tuple[Node, ...], zero: set[Node], scalars: list[Any]) -> bool:
    if node.op in (Op.CONST, Op.SCALAR):
        return bool((node.attr if node.op is Op.CONST else scalars[node.attr.slot]) == 0)
    return node.op in (Op.CAST, Op.NARROW, Op.MUL, Op.NEG) and not zero.isdisjoint(args)


def _keeps_linear(node: Node, args: tuple[Node, ...], moving: list[Node], zero: set[Node]) -> bool:
    match node.op:
        case Op.MUL | Op.DIV:
            return len(moving) == 1 and (node.op is Op.MUL or moving[0] is args[0])
        case Op.ADD | Op.SUB | Op.WHERE:
            return all(arg in moving or arg in zero for arg in args[-2:])
        case Op.REDUCE:
            return node.attr is Op.ADD
    return node.op in (Op.NEG, Op.CAST, Op.NARROW, Op.SURROGATE) and node.type.is_float


def fallback_warning(name: str, error: Exception) -> str:
    reason = str(error).partition("\n")[0].rstrip(":")
    return f"The backward rule of `{name}` cannot run in a kernel, so its forward is differentiated instead: {reason}"
