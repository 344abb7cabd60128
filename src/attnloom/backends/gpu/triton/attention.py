"""The back end's side of the protocol."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.parts import Parts, add_up, members_of
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.schedule import Schedule, Scheduler
from attnloom.backends.gpu.triton import batch_sums
from attnloom.backends.gpu.triton.backward import KeyGradients, RowTerms, backward_keys, backward_queries
from attnloom.backends.gpu.triton.blocks import View, input_view, output_view, result_views, view
from attnloom.backends.gpu.triton.forward import attention_forward
from attnloom.backends.gpu.triton.planes import operand
from attnloom.backends.gpu.triton.statistics import column_sums, row_statistics
from attnloom.backends.gpu.triton.tangent import HasTangent, attention_tangent
from attnloom.backends.gpu.triton.tiling import Config, Pass, Tiling, configure, ladder
from attnloom.backends.gpu.variant import capture_inputs, variant_code
from attnloom.backends.protocol import Given, Varied
from attnloom.call.problem import Problem
from attnloom.expr.derivative import score_tangent

_ROW_ALIGNMENT = 16
_WAVES = 8  # of programs for dK and dV, up to which a KV head's members are shared out


class Sizes(NamedTuple):
    heads: int
    group: int
    q_len: int
    kv_len: int
    keep_scale: float


class Attention:
    def __init__(self, problem: Problem, chip: Chip) -> None:
        self._problem, self._chip = problem, chip
        self._sizes = Sizes(problem.heads, problem.group, problem.q_len, problem.kv_len, 1 / (1 - problem.dropout))

    @property
    def tile(self) -> tuple[int, int]:
        return self._forward_ladder()[0][:2]

    def source(self) -> str:
        return variant_code(self._problem, self._chip).source

    def forward(self) -> GpuLaunch:
        return first_fitting(self._forward_ladder(), self._compile_forward)

    def backward(self, given: Given) -> GpuLaunch:
        problem = self._problem
        streams = (Pass.QUERIES, (problem.k, problem.v)), (Pass.KEYS, (problem.q, given.dout))
        ladders = [ladder(kind, problem, self._chip, streamed) for kind, streamed in streams]
        pairs = [[steps[min(rung, len(steps) - 1)] for steps in ladders] for rung in range(max(map(len, ladders)))]
        return first_fitting(pairs, lambda pair: self._compile_backward(pair[0], pair[1], given))

    def tangent(self, varied: Varied) -> GpuLaunch:
        problem = self._problem
        streamed = [spec for spec in (problem.k, problem.v, varied.k, varied.v) if spec]
        tilings = ladder(Pass.TANGENT, problem, self._chip, streamed)
        return first_fitting(tilings, lambda tiling: self._compile_tangent(tiling, varied))

    def statistics(self) -> GpuLaunch:
        problem = self._problem
        return first_fitting(
            ladder(Pass.STATISTICS, problem, self._chip, (problem.q, problem.k)), self._compile_statistics
        )

    def _compile_forward(self, tiling: Tiling) -> GpuLaunch:
        problem, program = self._problem, Program(self._chip)
        code = variant_code(problem, self._chip)
        specs = problem.q, problem.k, problem.v
        q, k, v = (operand(program, input_view(program, spec), spec, tiling.planes) for spec in specs)
        sinks = program.input("float32", aligned=False)
        captures = capture_inputs(program, problem)
        operands = code.operands(problem, captures)
        config = configure(
            problem, self._chip, tiling.resident, tiling.streamed, tiling.planes, has_sinks=problem.has_sinks
        )
        schedule = self._schedule(program, captures, config)
        grid = (problem.batch * problem.heads * -(-problem.q_len // config.tile_q),)
        arguments = q, k, v, sinks, result_views(program, problem), schedule, operands, self._sizes, code, config
        program.call(attention_forward, grid, *arguments, **tiling.options)
        return program.finish().load()

    def _compile_backward(self, of_q: Tiling, of_kv: Tiling, given: Given) -> GpuLaunch:
        problem, chip, program = self._problem, self._chip, Program(self._chip)
        slots = () if batch_sums.are_summed(problem, chip, given.slots) else given.slots
        code = variant_code(problem, chip, slots)
        specs = problem.q, problem.k, problem.v
        q, k, v = (operand(program, input_view(program, spec), spec, of_q.planes) for spec in specs)
        results = tuple(input_view(program, spec) for spec in (problem.out, problem.lse, problem.lse))
        cotangents = tuple(input_view(program, spec) for spec in (given.dout, problem.lse))[: 1 + given.has_dlse]
        captures = capture_inputs(program, problem)
        operands = code.operands(problem, captures)
        dout = operand(program, cotangents[0], given.dout, of_q.planes)
        # The first kernel adds to the captures' gradients, or else measures them for the second.
        is_split = code.has_gradients and problem.deterministic
        first = configure(
            problem, chip, of_q.resident, of_q.streamed, of_q.planes, scatters=code.has_gradients, measures=is_split
        )
        second = configure(problem, chip, of_kv.streamed, of_kv.resident, of_kv.planes, scatters=is_split)
        q_schedule = self._schedule(program, captures, first)
        kv_schedule = self._schedule(program, captures, second, by_keys=True)

        dq = output_view(program, problem, problem.result(problem.q.shape, problem.dtype))
        q_programs = problem.batch * problem.heads * -(-problem.q_len // first.tile_q)
        members = members_of(problem)
        kv_tiles = problem.batch * problem.heads // members * -(-problem.kv_len // second.tile_kv)
        parts = max(1, min(members, _WAVES * chip.multiprocessors // kv_tiles))
        dk, dv = (Parts(program, problem, spec, parts) for spec in specs[1:])
        firsts = view(dk.first, dk.spec), view(dv.first, dv.spec)
        of_keys = KeyGradients(firsts, (dk.others, dv.others), (dk.size, dv.size), members, parts)
        gradients = CaptureGradients(program, problem, slots, q_programs * -(-problem.kv_len // first.tile_kv))
        terms = self._row_terms(program, len(results))
        common = terms, gradients.targets, operands, self._sizes, code
        for_queries = q, k, v, dout, results, cotangents, dq, q_schedule, *common, first
        for_keys = q, k, v, dout, of_keys, kv_schedule, *common, second
        program.call(backward_queries, (q_programs,), *for_queries, **of_q.options)
        program.call(backward_keys, (kv_tiles * parts,), *for_keys, **of_kv.options)
        if parts > 1:
            add_up(program, dk, dv, parts)
        gradients.finish()
        if slots != given.slots:
            strides = replace(terms.room, value=problem.heads * terms.room.value), terms.room, Integer(1, 32)
            of_queries = batch_sums.Terms._make([*(View(x, *strides) for x in terms.arrays), math.log2(math.e)])
            batch_sums.add_to(program, problem, given.slots, (q, k, v, dout), of_queries, captures, of_q.planes)
        return program.finish().load()

    def _compile_tangent(self, tiling: Tiling, varied: Varied) -> GpuLaunch:
        problem, program = self._problem, Program(self._chip)
        of_captures = score_tangent(problem.variant.score, varied.slots, len(problem.captures))
        code = variant_code(problem, self._chip, tangent=of_captures)
        specs = problem.q, problem.k, problem.v
        q, k, v = (operand(program, input_view(program, spec), spec, tiling.planes) for spec in specs)
        results = tuple(input_view(program, spec) for spec in (problem.out, problem.lse, problem.lse))
        views = [input_view(program, spec or problem.q) for spec in varied[:3]]
        tangents = tuple(
            operand(program, x, spec, tiling.planes) if spec else 0 for x, spec in zip(views, varied[:3], strict=True)
        )
        captures = capture_inputs(program, problem)
        config = configure(problem, self._chip, tiling.resident, tiling.streamed, tiling.planes)
        schedule = self._schedule(program, captures, config)
        destinations = tuple(output_view(program, problem, spec) for spec in (problem.out, problem.lse))
        grid = (problem.batch * problem.heads * -(-problem.q_len // config.tile_q),)
        arguments = q, k, v, results, tangents, destinations, schedule, code.operands(problem, captures), self._sizes
        program.call(attention_tangent, grid, *arguments, code, config, HasTangent.of(varied), **tiling.options)
        return program.finish().load()

    def _compile_statistics(self, tiling: Tiling) -> GpuLaunch:
        problem, chip, program = self._problem, self._chip, Program(self._chip)
        q, k = (operand(program, input_view(program, spec), spec, tiling.planes) for spec in (problem.q, problem.k))
        program.input(problem.dtype)  # the values
        sinks, captures = program.input("float32", aligned=False), capture_inputs(program, problem)
        first = configure(problem, chip, tiling.resident, tiling.streamed, tiling.planes, has_sinks=problem.has_sinks)
        second = configure(problem, chip, tiling.streamed, tiling.resident, tiling.planes)
        q_schedule = self._schedule(program, captures, first)
        kv_schedule = self._schedule(program, captures, second, by_keys=True)
        *of_rows, key_mass = (output_view(program, problem, x) for x in (problem.lse, problem.lse, problem.key_mass))
        code, terms, heads = variant_code(problem, chip), self._row_terms(program, 2), problem.batch * problem.heads
        common = code.operands(problem, captures), self._sizes, code
        for kernel, length, arguments in (
            (row_statistics, problem.q_len, (q, k, sinks, *of_rows, terms, q_schedule, *common, first)),
            (column_sums, problem.kv_len, (q, k, key_mass, terms, kv_schedule, *common, second)),
        ):
            program.call(kernel, (heads * -(-length // tiling.resident),), *arguments, **tiling.options)
        return program.finish().load()

    def _row_terms(self, program: Program, count: int) -> RowTerms:
        problem = self._problem
        room = -(-problem.q_len // _ROW_ALIGNMENT) * _ROW_ALIGNMENT
        arrays = tuple(program.scratch(problem.batch * problem.heads * room, "float32") for _ in range(count))
        return RowTerms(arrays, Integer(room, 64, _ROW_ALIGNMENT))

    def _forward_ladder(self) -> tuple[Tiling, ...]:
        problem = self._problem
        return ladder(Pass.FORWARD, problem, self._chip, (problem.k, problem.v))

    def _schedule(
        self, program: Program, captures: list[Pointer], config: Config, by_keys: bool = False
    ) -> Schedule | int:
        if not self._problem.variant.has_mask:
            return 0
        return Scheduler(self._problem, self._chip, config.tile_q, config.tile_kv, by_keys).add_to(program, captures)
