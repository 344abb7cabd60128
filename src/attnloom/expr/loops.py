"""Reductions over an axis, which back ends run as loops.

A `STEP` node counts from 0 up to its extent, and the nearest `REDUCE` of that step above it is its loop. A node whose
`steps` is not empty has a value only inside those loops, so it can be neither hoisted nor summarised on a tile.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Container, Iterable, Iterator

from attnloom.expr.nodes import Node, Op, Type, apply, const, make, rebuild, rewrite, walk

COMBINERS = {
    Op.AND: (Type.BOOL,),
    Op.OR: (Type.BOOL,),
    **dict.fromkeys((Op.ADD, Op.MIN, Op.MAX), (Type.INT, Type.FLOAT, Type.DOUBLE)),
}


class _Open(threading.local):
    count = 0  # of the loops whose bodies are being built


_OPEN = _Open()


def step(extent: Node, within: Iterable[Node] = ()) -> Node:
    """The counter of a loop whose body may also use the nodes `within`. `extent` is a SIZE, or a positive CONST."""
    return step_at(extent, max((outer.attr + 1 for node in within for outer in node.steps), default=0))


def step_at(extent: Node, level: int) -> Node:
    return make(Op.STEP, Type.INT, (extent,), level)


def body_of(count: int, term: Callable[[Node], Node]) -> tuple[Node, Node]:
    """`term` at a step that no other loop has, and that step. Its level is not final: pass both to `closed`."""
    _OPEN.count += 1
    try:
        counter = step_at(const(count), -_OPEN.count)
        return term(counter), counter
    finally:
        _OPEN.count -= 1


def closed(combine: Op, body: Node, counter: Node, extent: Node) -> Node:
    """The loop over the counter. Its level is above those of the loops inside, so equal structure is one node."""
    final = step_at(extent, max([0, *(node.attr + 1 for node in walk(body) if node.op is Op.STEP)]))
    return reduction(combine, at_step(body, counter, final), final)


def reduction(combine: Op, body: Node, step: Node) -> Node:
    """The values of `body` at each step, combined in order with one of COMBINERS."""
    if step not in body.steps and combine is not Op.ADD:
        return body
    return make(Op.REDUCE, body.type, (body, step), combine)


def inputs(node: Node) -> tuple[Node, ...]:
    """What must be computed before the node: its arguments, or all that its loop reads from outside."""
    return _loop_inputs(node) if node.op is Op.REDUCE else node.args


@functools.lru_cache(maxsize=1024)
def _loop_inputs(node: Node) -> tuple[Node, ...]:
    body, step = node.args
    found, seen, stack = {step.args[0]: None}, set(), [body]
    while stack:
        if (part := stack.pop()) not in seen:
            seen.add(part)
            if step in part.steps:
                stack += inputs(part)
            else:
                found[part] = None
    return tuple(found)


def in_order(roots: Iterable[Node], known: Container[Node]) -> Iterator[Node]:
    """The nodes to compute for the roots, each after its `inputs`. What varies inside a loop is left to that loop."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen and node not in known:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(inputs(node)))


def at_step(root: Node, step: Node, value: Node) -> Node:
    """The root with `value` for the step, except inside any loop of its own over that step."""
    done = {step: value}
    stack = [root]
    while stack:
        node = stack[-1]
        if node in done or step not in node.steps:
            done.setdefault(stack.pop(), node)
        elif missing := [arg for arg in node.args if arg not in done]:
            stack += missing
        else:
            done[node] = rebuild(node, tuple(done[arg] for arg in node.args))
    return done[root]


def unrolled(root: Node, is_chosen: Callable[[Node], bool]) -> Node:
    """The root with the chosen loops written out, if their extents are constants."""

    def rule(node: Node) -> Node:
        if node.op is not Op.REDUCE or (extent := node.args[1].args[0]).op is not Op.CONST or not is_chosen(node):
            return node
        terms = [at_step(node.args[0], node.args[1], const(number)) for number in range(extent.attr)]
        while len(terms) > 1:  # in pairs, to stay shallow
            terms = [*terms[2:], apply(node.attr, *terms[:2])]
        return terms[0]

    return rewrite(root, rule)
