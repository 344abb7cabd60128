"""Binds the forward and backward kernels to one problem."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients
from attnloom.backends.gpu.program import GpuLaunch, Program, compile_together
from attnloom.backends.gpu.schedule import Schedule, Scheduler
from attnloom.backends.gpu.triton import is_decoding
from attnloom.backends.gpu.triton.backward import backward_keys, backward_queries
from attnloom.backends.gpu.triton.blocks import input_view, output_view, view
from attnloom.backends.gpu.triton.decoding import compile_decoding, typical_rows
from attnloom.backends.gpu.triton.forward import attention_forward
from attnloom.backends.gpu.triton.tiling import Config, Pass, Tiling, arithmetic, decoding_ladder, first_fitting, ladder
from attnloom.backends.gpu.variant import capture_inputs, variant_code
from attnloom.backends.protocol import Cotangents, Gradients, Inputs, Result, Runtime
from attnloom.paging import check_values
from attnloom.problem import Problem, Spec


class Sizes(NamedTuple):
    heads: int
    group: int
    q_len: int
    kv_len: int
    keep_scale: float


class Compiled(NamedTuple):
    """A launch, and the schedulers whose results are its last inputs."""

    launch: GpuLaunch
    schedulers: tuple[Scheduler, ...]


class Attention:
    def __init__(self, problem: Problem, chip: Chip) -> None:
        self._problem, self._chip = problem, chip
        self._sizes = Sizes(problem.heads, problem.group, problem.q_len, problem.kv_len, 1 / (1 - problem.dropout))
        self._backward: dict[tuple[Spec, Spec, bool, tuple[int, ...]], Compiled] = {}

    @property
    def tile(self) -> tuple[int, int]:
        return self._forward_ladder()[0][:2]

    def source(self) -> str:
        return variant_code(self._problem, self._chip).source

    def forward(self, runtime: Runtime, inputs: Inputs) -> Result:
        if self._problem.paging:
            check_values(self._problem, runtime, inputs.captures)
        launch, schedulers = self.compiled_forward
        sinks = () if inputs.sinks is None else (inputs.sinks,)
        schedules = [scheduler.build(runtime, inputs) for scheduler in schedulers]
        out, lse, *_ = runtime.run(launch, (inputs.q, inputs.k, inputs.v, *sinks, *inputs.captures, *schedules))
        return Result(out, lse)

    def backward(
        self, runtime: Runtime, inputs: Inputs, result: Result, cotangents: Cotangents, slots: tuple[int, ...]
    ) -> Gradients:
        out, dout = (runtime.describe(array).swapped(self._problem.layout) for array in (result.out, cotangents.out))
        key = out, dout, cotangents.lse is not None, slots
        launch, schedulers = self._backward.get(key) or self._backward.setdefault(key, self.compile_backward(*key))
        dlse = () if cotangents.lse is None else (cotangents.lse,)
        schedules = [scheduler.build(runtime, inputs) for scheduler in schedulers]
        arrays = inputs.q, inputs.k, inputs.v, result.out, result.lse, cotangents.out, *dlse, *inputs.captures
        dq, dk, dv, *rest = runtime.run(launch, (*arrays, *schedules))
        return Gradients(dq, dk, dv, tuple(rest[: len(slots)]))

    @functools.cached_property
    def compiled_forward(self) -> Compiled:
        return first_fitting(self._forward_ladder(), self._compile_forward)

    def compile_backward(self, out: Spec, dout: Spec, has_dlse: bool, slots: tuple[int, ...]) -> Compiled:
        ladders = self._ladder(Pass.QUERIES), self._ladder(Pass.KEYS)
        pairs = [[steps[min(rung, len(steps) - 1)] for steps in ladders] for rung in range(max(map(len, ladders)))]
        return first_fitting(pairs, lambda pair: self._compile_backward(pair[0], pair[1], out, dout, has_dlse, slots))

    def _compile_forward(self, tiling: Tiling) -> Compiled:
        problem, program = self._problem, Program(self._chip)
        if is_decoding(problem):
            return Compiled(compile_decoding(problem, self._chip, tiling), ())
        code = variant_code(problem, self._chip)
        q, k, v = (input_view(program, spec) for spec in (problem.q, problem.k, problem.v))
        sinks = program.input("float32", aligned=False) if problem.has_sinks else 0
        operands = code.operands(problem, capture_inputs(program, problem))
        config = self._config(tiling.resident, tiling.streamed, has_sinks=problem.has_sinks)
        schedulers, schedule = self._schedule(program, config, by_keys=False)
        out, lse = output_view(program, problem, problem.out), output_view(program, problem, problem.lse)
        grid = (problem.batch * problem.heads * -(-problem.q_len // config.tile_q),)
        arguments = q, k, v, sinks, out, lse, schedule, operands, self._sizes, code, config
        program.call(attention_forward, grid, *arguments, **tiling.options)
        return _compiled(program, schedulers)

    def _compile_backward(
        self, of_q: Tiling, of_kv: Tiling, out_spec: Spec, dout_spec: Spec, has_dlse: bool, slots: tuple[int, ...]
    ) -> Compiled:
        problem, chip, program = self._problem, self._chip, Program(self._chip)
        code = variant_code(problem, chip, slots)
        specs = problem.q, problem.k, problem.v
        q, k, v, out, lse, dout = (input_view(program, spec) for spec in (*specs, out_spec, problem.lse, dout_spec))
        dlse = input_view(program, problem.lse) if has_dlse else 0
        operands = code.operands(problem, capture_inputs(program, problem))
        # The first kernel adds to the captures' gradients, or else measures them for the second.
        is_split = code.has_gradients and problem.deterministic
        first = self._config(of_q.resident, of_q.streamed, scatters=code.has_gradients, measures=is_split)
        second = self._config(of_kv.streamed, of_kv.resident, scatters=is_split)
        q_schedulers, q_schedule = self._schedule(program, first, by_keys=False)
        kv_schedulers, kv_schedule = self._schedule(program, second, by_keys=True)

        dq, dk, dv = (output_view(program, problem, problem.result(spec.shape, spec.dtype)) for spec in specs)
        q_programs = problem.batch * problem.heads * -(-problem.q_len // first.tile_q)
        kv_programs = problem.batch * problem.kv_heads * -(-problem.kv_len // second.tile_kv)
        gradients = CaptureGradients(program, problem, slots, q_programs * -(-problem.kv_len // first.tile_kv))
        per_row = Spec.contiguous(problem.q.shape[:3], "float32")
        row_terms = tuple(view(program.scratch(math.prod(per_row.shape), "float32"), per_row) for _ in range(2))
        common, rest = (row_terms, gradients.targets), (operands, self._sizes, code)
        arguments = q, k, v, out, lse, dout, dlse, dq, *common, q_schedule, *rest, first, has_dlse
        program.call(backward_queries, (q_programs,), *arguments, **of_q.options)
        program.call(
            backward_keys, (kv_programs,), q, k, v, dout, dk, dv, *common, kv_schedule, *rest, second, **of_kv.options
        )
        gradients.finish()
        return _compiled(program, q_schedulers + kv_schedulers)

    def _forward_ladder(self) -> tuple[Tiling, ...]:
        problem = self._problem
        if not is_decoding(problem):
            return self._ladder(Pass.FORWARD)
        dtypes, rows = (problem.dtype, problem.k.dtype, problem.v.dtype), min(typical_rows(problem), 64)
        return decoding_ladder(self._chip, dtypes, problem.dim, problem.v_dim, rows)

    def _ladder(self, kind: Pass) -> tuple[Tiling, ...]:
        return ladder(kind, self._chip, self._problem.dtype, self._problem.dim, self._problem.v_dim)

    def _config(self, tile_q: int, tile_kv: int, **switches: bool) -> Config:
        return Config(tile_q, tile_kv, *arithmetic(self._problem, self._chip), **switches)

    def _schedule(
        self, program: Program, config: Config, by_keys: bool
    ) -> tuple[tuple[Scheduler, ...], Schedule | int]:
        if not self._problem.variant.has_mask:
            return (), 0
        scheduler = Scheduler(self._problem, self._chip, config.tile_q, config.tile_kv, by_keys)
        return (scheduler,), scheduler.argument(program.input("int32"))


def _compiled(program: Program, schedulers: tuple[Scheduler, ...]) -> Compiled:
    launch = program.finish()
    compile_together(launch, *(scheduler.launch for scheduler in schedulers))
    return Compiled(launch, schedulers)
