"""The forward launch. Inputs: q, k, v, sinks (any array if there are none), captures. Outputs: out, lse, lse_error."""

from __future__ import annotations

import math
from typing import NamedTuple

from attnloom.backends.cpu import amx
from attnloom.backends.cpu.emitter import Operands
from attnloom.backends.cpu.launch import Program
from attnloom.backends.cpu.module import writing
from attnloom.backends.cpu.panels import Cut, Panel
from attnloom.backends.cpu.schedule import write_index_phase
from attnloom.backends.cpu.signature import BLOCK, Signature
from attnloom.backends.cpu.softmax import Softmax, write_rows
from attnloom.backends.cpu.vector import F32, Value, Variable, loop, when
from attnloom.backends.protocol import Shapes
from attnloom.call.problem import Problem, Spec

_SINKS, _FIRST_CAPTURE = 3, 4


def _max_blocks(signature: Signature) -> int:
    return signature.max_blocks(signature.dim + signature.v_dim)


class ForwardJob(NamedTuple):
    problem: Problem
    cut: Cut

    @staticmethod
    def of(problem: Problem, signature: Signature) -> ForwardJob:
        return ForwardJob(problem, Cut.of(problem, signature, _max_blocks(signature)))

    @property
    def workers(self) -> int:
        return self.cut.workers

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
            place = task // panels // heads, task // panels % heads, task % panels
            panel = Panel(Operands(program, _FIRST_CAPTURE), signature, worker.scratch, _max_blocks(signature), place)
            sweep, sink = panel.sweep, _sink(program, panel.head)
            softmax = Softmax(sweep, panel.queries, lambda block: sink)
            position = _FIRST_CAPTURE + signature.capture_count
            out = panel.row_of(
                program.tensor("out", position, signature.dtype, 3, lambda job: job.problem.out), signature.v_dim
            )
            with (
                sweep.tiles() as tile,
                sweep.patches(tile, lambda: panel.load(tile, softmax.keys, softmax.values)) as patch,
            ):
                softmax.step(patch)

            lse = panel.row_of(program.tensor("lse", position + 1, "float32", 3, lambda job: job.problem.lse))
            lse_error = panel.row_of(
                program.tensor("lse_error", position + 2, "float32", 3, lambda job: job.problem.lse)
            )
            lanes = worker.scratch.matrix("row totals", F32, 2, BLOCK)
            with loop(0, sweep.block_count) as block:
                totals = softmax.totals(block)
                write_rows(sweep, block, softmax.sums.of(block), totals.factor, signature.v_dim, out)
                lanes.store(0, 0, totals.lse)
                lanes.store(1, 0, totals.lse_error)
                with loop(0, sweep.rows_in(block)) as row:
                    lse(block * BLOCK + row).store(0, lanes.load(0, row))
                    lse_error(block * BLOCK + row).store(0, lanes.load(1, row))
        program.finish({position: lambda job: job.problem.out})
    return program


def _sink(program: Program[ForwardJob], head: Value) -> Value:
    sinks = program.tensor("sinks", _SINKS, "float32", 1, lambda job: Spec.contiguous((job.problem.heads,), "float32"))
    logit = Variable(-math.inf)
    with when(program.flag(lambda job: job.problem.has_sinks)):
        logit.value = sinks.at(head).load()
    return logit.value
