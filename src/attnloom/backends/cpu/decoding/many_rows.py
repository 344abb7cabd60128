"""Requests with many rows take the ordinary tile step. The heads of a group share its blocks, and so each load."""

from __future__ import annotations

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.decoding.job import FIRST_CAPTURE, HEADS_IN_TASK, DecodingJob, DecodingSignature
from attnloom.backends.cpu.decoding.pages import Pages
from attnloom.backends.cpu.decoding.requests import Work, ceil_quotient, max_blocks, tasks_of
from attnloom.backends.cpu.decoding.results import Arrays, Place, Places
from attnloom.backends.cpu.emitter import Emitter, Operands
from attnloom.backends.cpu.hooks import Rows
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.signature import BLOCK
from attnloom.backends.cpu.softmax import Softmax, write_rows
from attnloom.backends.cpu.sweep import Sweep
from attnloom.backends.cpu.vector import F32, I32, I64, Value, constant, loop, minimum
from attnloom.expr.nodes import BATCH, HEAD, Q_INDEX


def write_many_rows_phase(program: Program[DecodingJob], signature: DecodingSignature) -> None:
    with tasks_of(program, Work.MANY_ROWS) as (scratch, request, task), amx.tiles_for(signature.core.unit):
        group, kv_heads = (
            program.integer(lambda job: job.problem.group),
            program.integer(lambda job: job.problem.kv_heads),
        )
        kv_head, split, rank = task % kv_heads, task // kv_heads % request.splits, task // kv_heads // request.splits
        first = (ceil_quotient(request.q_len * group, request.span) - 1 - rank) * request.span  # the longest go first
        rows = Rows(minimum(request.q_len * group - first, request.span), lambda row: {Q_INDEX: row + first.to(I32)})
        leaves = {BATCH: request.number, HEAD: kv_head * group, HEADS_IN_TASK: group}
        emitter = Emitter(Operands(program, FIRST_CAPTURE), {}).given(leaves)
        sweep = Sweep(signature.folded, scratch, max_blocks(signature), emitter, rows, request.kv_len)
        arrays, pages = Arrays(program, signature, request), Pages(program, signature, scratch, request)

        def query_and_head(row: Value) -> tuple[Value, Value]:
            return (first + row) // group, kv_head * group + (first + row) % group

        def sinks(block: Value) -> Value:
            row = rows.at(block * BLOCK, BLOCK)[Q_INDEX]
            return arrays.sink(emitter.given({Q_INDEX: row})(Q_INDEX % HEADS_IN_TASK) + kv_head * group, split)

        softmax = Softmax(sweep, lambda row: arrays.query(*query_and_head(row)).load, sinks)
        with sweep.tiles(*request.tiles_of(split, sweep.schedule)) as tile:

            def load() -> None:
                pages.locate(tile.first, constant(0, I64), tile.size)
                softmax.keys.load(pages.keys.source(kv_head), tile.size)
                softmax.values.load(pages.values.source(kv_head), tile.size)

            with sweep.patches(tile, load) as patch:
                softmax.step(patch)

        lanes = scratch.matrix("row totals", F32, 2, BLOCK)
        with loop(0, sweep.block_count) as block:
            totals = softmax.totals(block)
            lanes.store(0, 0, totals.lse)
            lanes.store(1, 0, totals.lse_error)

            def write(places: Places) -> None:
                def place(row: Value) -> Place:
                    return places(*query_and_head(row))

                sums, v_dim = softmax.sums.of(block), signature.core.v_dim
                write_rows(sweep, block, sums, totals.factor, v_dim, lambda row: place(row).out)
                with loop(0, sweep.rows_in(block)) as row:
                    place(block * BLOCK + row).store_totals(lanes.load(0, row), lanes.load(1, row))

            for places in arrays.destinations(split):
                write(places)
