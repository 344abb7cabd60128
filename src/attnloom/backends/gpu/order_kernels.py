"""The kernels that tabulate a token order, and that copy rows into it and out of it."""

from typing import Any, NamedTuple

import triton.language as tl

from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.overlapping import await_predecessor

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


class Rows(NamedTuple):
    """An array of `[batch, head, token, column]` with a unit last stride."""

    pointer: Any
    strides: Any


@jit
def move_rows(
    given, copy, tokens, places, heads, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr, IS_RESULT: tl.constexpr
):
    """Copy each token's row to its place, with zeros where there is none; or back, for a result."""
    program, blocks = tl.program_id(0), tl.cdiv(places, ROWS)
    h, b = program % heads, program // heads // blocks
    place = program // heads % blocks * ROWS + tl.arange(0, ROWS)[:, None]
    token = tl.load(tokens + place, place < places, -1)
    at_token = given.pointer + (b * given.strides[0] + h * given.strides[1]) + token * given.strides[2]
    at_place = copy.pointer + (b * copy.strides[0] + h * copy.strides[1]) + place * copy.strides[2]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_token = (token >= 0) & (column < columns)
    if IS_RESULT:
        tl.store(at_token + column, tl.load(at_place + column, has_token), has_token)
    else:
        tl.store(at_place + column, tl.load(at_token + column, has_token, 0.0), (place < places) & (column < columns))
