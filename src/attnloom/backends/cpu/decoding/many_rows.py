"""Requests with many rows take the ordinary products. The heads of a group share its blocks, and so each load."""

from __future__ import annotations

from collections.abc import Callable

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import DecodingJob, DecodingSignature
from attnloom.backends.cpu.decoding.pages import Pages
from attnloom.backends.cpu.decoding.requests import Work, panel_shape, tasks_of
from attnloom.backends.cpu.decoding.results import Arrays
from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.forward import FIRST_CAPTURE, max_blocks
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.rows import Rows
from attnloom.backends.cpu.softmax import BlockProducts, Softmax, write_rows
from attnloom.backends.cpu.sweep import Sweep
from attnloom.backends.cpu.vector import I64, Value, constant, loop
from attnloom.expr.nodes import BATCH, HEAD


def write_many_rows_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    core = signature.core
    with tasks_of(program, Work.MANY_ROWS) as (scratch, request, task), amx.tiles_for(core.unit):
        shape = panel_shape(program, request.span)
        parts = program.integer(lambda job: job.problem.heads) // shape.heads
        head, split, rank = task % parts * shape.heads, task // parts % request.splits, task // parts // request.splits
        first, queries = shape.first_and_count(shape.panels(request.q_len) - 1 - rank, request.q_len)  # longest first
        leaves = {BATCH: request.number} | ({} if core.mixes_heads else {HEAD: head})
        emitter, blocks = Emitter(Operands(program, FIRST_CAPTURE), {}).given(leaves), max_blocks(core)
        rows = Rows(
            core, scratch, blocks, emitter, queries * shape.heads, shape.rows(core, first, head), request.first_token
        )
        sweep = Sweep(core, scratch, blocks, emitter, rows, request.kv_len)
        arrays, pages = Arrays(program, signature, request), Pages(program, signature, scratch, request, is_copied=True)
        products = BlockProducts(sweep, lambda row: arrays.query(rows.token(row), rows.head(row)).load)
        softmax, kv_head = Softmax(sweep, products), head // program.integer(lambda job: job.problem.group)
        with sweep.tiles(*request.tiles_of(split, sweep)) as tile:

            def load() -> None:
                if core.gathers:
                    pages.locate_each(lambda key: sweep.token(tile.first + key), tile.size)
                else:
                    pages.locate(tile.first, constant(0, I64), tile.size)
                products.keys.load(pages.keys.source(kv_head), tile.size)
                if products.values is not products.keys:
                    products.values.load(pages.values.source(kv_head), tile.size)

            with sweep.patches(tile, load) as patch:
                softmax.step(patch)

        with loop(0, sweep.block_count) as block:

            def write_values(factor: Value, row_at: Callable[[Value], Pointer]) -> None:
                write_rows(sweep, block, products.sums.of(block), factor, core.v_dim, row_at)

            arrays.write(sweep, softmax, block, split, write_values)
