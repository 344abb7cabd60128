"""The kernels that tabulate a token order, and that copy rows into it and out of it."""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import await_predecessor, jit

PLACES = tl.constexpr(128)  # for one program of `tabulate`


class Table(NamedTuple):
    """One side's order, in int32."""

    tokens: Any  # [place]: the token there, or -1
    strips: Any  # [strip, 2]: its first token and how many it has, which may be none; see `Ordering.has_strips`


class Tables(NamedTuple):
    queries: Table
    keys: Table


@jit
def tabulate(operands, tables, q_places, kv_places, CODE: tl.constexpr, STRIP: tl.constexpr, OVERLAPS: tl.constexpr):
    await_predecessor(OVERLAPS)
    strip = tl.program_id(0) * (PLACES // STRIP) + tl.arange(0, PLACES // STRIP)
    place = strip[:, None] * STRIP + tl.arange(0, STRIP)[None, :]
    _store(tables.queries, CODE.query(operands, place), strip, place, q_places, STRIP)
    _store(tables.keys, CODE.key(operands, place), strip, place, kv_places, STRIP)


@jit
def _store(table, tokens, strip, place, places, STRIP: tl.constexpr):
    tl.store(table.tokens + place, tokens, place < places)
    first = tl.max(tl.where(place % STRIP == 0, tokens, 0), 1)
    tl.store(table.strips + 2 * strip, tl.maximum(first, 0), strip * STRIP < places)
    tl.store(table.strips + 2 * strip + 1, tl.sum((tokens >= 0).to(tl.int32), 1), strip * STRIP < places)
