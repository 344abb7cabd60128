"""The forward launch. Inputs: q, k, v, sinks (any array if there are none), captures. Outputs: out, lse, residual."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.launch import Program, Shapes
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.panels import Cut, Panel
from attnloom.backends.cpu.schedule import write_index_phase
from attnloom.backends.cpu.signature import BLOCK, Signature
from attnloom.backends.cpu.softmax import Softmax, write_rows
from attnloom.backends.cpu.vector import F32, Value, Variable, loop, when
from attnloom.problem import Problem, Spec

_SINKS, _FIRST_CAPTURE = 3, 4


def _max_blocks(signature: Signature) -> int:
    return signature.max_blocks(signature.dim + signature.v_dim)


class ForwardJob(NamedTuple):
    problem: Problem
    cut: Cut

    @staticmethod
    def of(problem: Problem, signature: Signature) -> ForwardJob:
        return ForwardJob(problem, Cut.of(problem, _max_blocks(signature)))

    @property
    def seats(self) -> int:
        return self.cut.seats

    @property
    def outputs(self) -> Shapes:
        problem = self.problem
        return [(problem.layout.swap(spec.shape), spec.dtype) for spec in (problem.out, problem.lse, problem.lse)]


def write_forward(signature: Signature) -> Program[ForwardJob]:
    with writing(signature.module()) as module:
        program: Program[ForwardJob] = Program(module, _FIRST_CAPTURE + signature.capture_count + 3)
        write_index_phase(program, signature, _FIRST_CAPTURE)
        with (
            program.phase(lambda job: job.problem.batch * job.problem.heads * job.cut.panels) as worker,
            amx.tiles_for(signature.unit),
            worker.tasks() as task,
        ):
            panels, heads = program.integer(lambda job: job.cut.panels), program.integer(lambda job: job.problem.heads)
            panel = Panel(program, signature.dtype, task // panels // heads, task // panels % heads, task % panels)
            sweep = panel.sweep(signature, worker.scratch, _max_blocks(signature), _FIRST_CAPTURE)
            sink = _sink(program, panel.head)
            softmax = Softmax(sweep, panel.queries, lambda block: sink)
            with sweep.tiles() as tile:

                def load() -> None:
                    softmax.keys.load(panel.keys(tile), tile.size)
                    softmax.values.load(panel.values(tile), tile.size)

                with sweep.patches(tile, load) as patch:
                    softmax.step(patch)

            position = _FIRST_CAPTURE + signature.capture_count
            out = panel.row_of(program.tensor("out", position, signature.dtype, 3, lambda job: job.problem.out))
            lse = panel.row_of(program.tensor("lse", position + 1, "float32", 3, lambda job: job.problem.lse))
            residual = panel.row_of(program.tensor("residual", position + 2, "float32", 3, lambda job: job.problem.lse))
            lanes = worker.scratch.matrix("row totals", F32, 2, BLOCK)
            with loop(0, sweep.block_count) as block:
                totals = softmax.totals(block)
                write_rows(sweep, block, softmax.sums.of(block), totals.factor, signature.v_dim, out)
                lanes.store(0, 0, totals.lse)
                lanes.store(1, 0, totals.residual)
                with loop(0, sweep.rows_in(block)) as row:
                    lse(block * BLOCK + row).store(0, lanes.load(0, row))
                    residual(block * BLOCK + row).store(0, lanes.load(1, row))
        program.finish()
    return program


def _sink(program: Program[ForwardJob], head: Value) -> Value:
    sinks = program.tensor("sinks", _SINKS, "float32", 1, lambda job: Spec.contiguous((job.problem.heads,), "float32"))
    logit = Variable(-math.inf)
    with when(program.flag(lambda job: job.problem.has_sinks)):
        logit.value = sinks.at(head).load()
    return logit.value
