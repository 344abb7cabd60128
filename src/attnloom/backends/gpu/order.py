"""A token order on the device: tables for a kernel whose loads follow it."""

from __future__ import annotations

import functools

from attnloom.backends.gpu import order_kernels as kernels
from attnloom.backends.gpu.emitter import Code, Module
from attnloom.backends.gpu.order_kernels import Table, Tables
from attnloom.backends.gpu.program import Program
from attnloom.expr.nodes import KV_INDEX, Q_INDEX, Node
from attnloom.schedule.order import Ordering


@functools.lru_cache(maxsize=64)
def _code(q_token: Node, kv_token: Node) -> Code:
    module = Module()
    for name, leaf, token in ("query", Q_INDEX, q_token), ("key", KV_INDEX, kv_token):
        body = module.function(name, "operands, place", {leaf: "place"})
        body.line(f"return {body.value(token)}.to(tl.int32)")
    return Code(module)


def tables(program: Program, ordered: Ordering) -> Tables:
    """Make filling them a program's next step."""
    places, code, overlaps = ordered.order.places, _code(*ordered.order.tokens), program.chip.overlaps_launches
    found = Tables(*(Table(*(program.scratch(n, "int32") for n in (x, 2 * x // ordered.strip))) for x in places))
    operands = code.operands(ordered.problem, [None] * len(ordered.problem.captures))  # type: ignore[list-item]
    grid = (-(-max(places) // kernels.PLACES.value),)
    program.call(kernels.tabulate, grid, operands, found, *places, code, ordered.strip, overlaps, launch_pdl=overlaps)
    return found
