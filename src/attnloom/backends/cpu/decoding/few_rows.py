"""Requests with too few rows to fill a register, where the time goes to reading the cache.

A task takes several KV heads through each key, so that it reads a page from end to end. Their rows make one block of
the softmax, KV head by KV head, each head's padded to whole passes of `rows_at_once`.
"""

from __future__ import annotations

from attnloom.backends.cpu.decoding.job import DecodingJob, DecodingSignature
from attnloom.backends.cpu.decoding.pages import Heads, Pages
from attnloom.backends.cpu.decoding.requests import Work, padded_rows, tasks_of
from attnloom.backends.cpu.decoding.results import Arrays
from attnloom.backends.cpu.decoding.streams import StreamProducts
from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.forward import FIRST_CAPTURE
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.rows import Rows
from attnloom.backends.cpu.signature import TILE
from attnloom.backends.cpu.softmax import Softmax
from attnloom.backends.cpu.sweep import Sweep
from attnloom.backends.cpu.vector import I32, I64, Value, ceil_quotient, constant, minimum, where
from attnloom.expr.nodes import BATCH


def write_few_rows_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    core = signature.for_few_rows
    with tasks_of(program, Work.FEW_ROWS) as (scratch, request, task):
        group, kv_heads = (
            program.integer(lambda job: job.problem.group),
            program.integer(lambda job: job.problem.kv_heads),
        )
        parts, real_rows = ceil_quotient(kv_heads, request.span), request.q_len * group
        split, first = task // parts, task % parts * request.span
        heads = Heads(first, minimum(kv_heads - first, request.span), padded_rows(signature, real_rows))

        def query_and_head(row: Value) -> tuple[Value, Value]:
            """A row of padding repeats a real one, and so writes the same results again."""
            row, rows, size = (x.to(I32) for x in (row, heads.rows, group))
            real = minimum(row % rows, real_rows.to(I32) - 1)
            return real // size, (first + row // rows) * group + real % size

        emitter = Emitter(Operands(program, FIRST_CAPTURE), {}).given({BATCH: request.number})
        rows = Rows(core, scratch, 1, emitter, heads.number * heads.rows, query_and_head)
        sweep, arrays = Sweep(core, scratch, 1, emitter, rows, request.kv_len), Arrays(program, signature, request)
        pages = Pages(program, signature, scratch, request, is_copied=core.is_invariant)
        products = StreamProducts(
            sweep, signature.rows_at_once, pages, heads, lambda row: arrays.query(rows.token(row), rows.head(row))
        )
        softmax, (first_tile, stop_tile) = Softmax(sweep, products), request.tiles_of(split, sweep)
        last_key = sweep.schedule.tile(stop_tile).first
        with sweep.tiles(first_tile, stop_tile) as tile, sweep.patches(tile, lambda: None) as patch:
            start, stop = patch.seen  # the next tile is located too, to be fetched
            pages.locate(tile.first, start, where(stop.equals(TILE), minimum(last_key - tile.first, 2 * TILE), stop))
            softmax.step(patch)
        arrays.write(sweep, softmax, constant(0, I64), split, products.write)
