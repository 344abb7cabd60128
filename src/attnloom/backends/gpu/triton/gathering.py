"""The back end's side of the protocol, for a problem whose keys are gathered."""

from __future__ import annotations

import dataclasses
from typing import Any

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.gradients import CaptureGradients, Target
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import gathered, inverse
from attnloom.backends.gpu.triton.attention import Attention
from attnloom.backends.gpu.triton.blocks import View, input_view, output_view
from attnloom.backends.gpu.triton.decoding import Arrays, Job, add_decoding, least, tilings
from attnloom.backends.gpu.triton.gathered_backward import ROUNDED_KEYS, gathered_keys, gathered_queries, round_sums
from attnloom.backends.gpu.triton.tiling import Pass, Tiling, ladder, power_of_two_from
from attnloom.backends.gpu.variant import capture_inputs, variant_code
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem

_LEAST_BLOCK = 8  # whose gradients come from the inverted lists, in a tile of 16
_PARTS_PER_MULTIPROCESSOR = 8
_LEAST_PART_ROWS = 1024
_MOST_BATCHES = 1024  # of readers


class Gathering:
    def __init__(self, problem: Problem, chip: Chip) -> None:
        self._problem, self._chip, self._tiled = problem, chip, Attention(problem, chip)

    def __getattr__(self, name: str) -> Any:
        """Any other pass visits tiles of pairs."""
        return getattr(self._tiled, name)

    @property
    def tile(self) -> tuple[int, int]:
        return tilings(self._problem, self._chip)[0][:2]

    def source(self) -> str:
        return variant_code(self._problem, self._chip).source

    def forward(self) -> GpuLaunch:
        def load(tiling: Tiling) -> GpuLaunch:
            program = Program(self._chip)
            add_decoding(program, self._problem, Arrays.declared(program, self._problem), tiling)
            return program.finish().load()

        return first_fitting(tilings(self._problem, self._chip), load)

    def backward(self, given: Given) -> GpuLaunch:
        problem, chosen = self._problem, gathered(self._problem)
        if chosen is None:
            return self._tiled.backward(given)
        ladders = tilings(problem, self._chip), key_tilings(problem, self._chip, given, int(chosen.block))
        pairs = [[steps[min(rung, len(steps) - 1)] for steps in ladders] for rung in range(max(map(len, ladders)))]
        return first_fitting(pairs, lambda pair: Backward(problem, self._chip, given, pair[0]).finish(pair[1]))


def key_tilings(problem: Problem, chip: Chip, given: Given, block: int) -> tuple[Tiling, ...]:
    """Those of tiles of pairs, but with no more keys than a block has."""
    most = max(16, power_of_two_from(block))
    found = ladder(Pass.KEYS, problem, chip, (problem.q, given.dout))
    return tuple(x._replace(resident=most, warps=4) if x.resident > most else x for x in found)


class Backward:
    """The sequence of kernels in the backward pass."""

    def __init__(self, problem: Problem, chip: Chip, given: Given, tiling: Tiling) -> None:
        self._problem, self._given, self._program = problem, given, (program := Program(chip))
        specs = problem.q, problem.k, problem.v
        q, k, v, *results = (program.input(spec.dtype) for spec in (*specs, problem.out, problem.lse, problem.lse))
        self._cotangents = tuple(input_view(program, spec) for spec in (given.dout, problem.lse))[: 1 + given.has_dlse]
        arrays = Arrays(q, k, v, results[1], capture_inputs(program, problem), results)
        self._gradients = [output_view(program, problem, problem.result(spec.shape, spec.dtype)) for spec in specs]
        self._job = Job(program, problem, arrays, tiling, slots=given.slots)

    def finish(self, of_keys: Tiling) -> GpuLaunch:
        problem, program, job = self._problem, self._program, self._job
        config, dims = job.config, (problem.dim, problem.v_dim)
        adds_keys, sheets = config.block < _LEAST_BLOCK, problem.batch * problem.kv_heads
        division = job.divide(0)[0]
        programs = division.programs * job.batch.teams * job.batch.together
        steps = (problem.kv_len + job.reach.entries * config.block) // config.tile_kv + 2
        captures = CaptureGradients(program, problem, self._given.slots, programs * steps)
        rows = problem.batch * problem.heads * problem.q_len
        terms = tuple(program.scratch(rows * (not adds_keys), "float32") for _ in range(3))
        sums: tuple[Target | int, ...] = (0,)
        if adds_keys:
            dtype, bits = "int64" if problem.deterministic else "float32", programs.bit_length()
            sums = tuple(
                _target(
                    program.scratch(sheets * problem.kv_len * dim, dtype, True), program.scratch(1, "int32", True), bits
                )
                for dim in dims
            )
        q, kv, selected, _, results = job.arrays
        arguments = q, kv, selected, results, self._cotangents, self._gradients[0], terms, sums, captures.targets
        operands, keep_scale, _ = job.variant
        scatters = config.listed.has_gradients
        for measures in (True, False) if problem.deterministic and (adds_keys or scatters) else (False,):
            program.call(
                gathered_queries,
                (programs,),
                *(*arguments, job.batch, division, job.reach, operands, keep_scale),
                *(dataclasses.replace(config, scatters=scatters, measures=measures), adds_keys),
                **job.options,
            )
        first_parts: Pointer | int = 0
        if not adds_keys:
            sums, first_parts = self._sum_blocks(of_keys, terms)
        for is_dk, target, gradient, dim in zip((True, False), sums, self._gradients[1:], dims, strict=True):
            self._round(target, first_parts, gradient, dim, is_dk)
        captures.finish()
        return program.finish().load()

    def _round(self, sums: Target | int, first_parts: Pointer | int, gradient: View, dim: int, is_dk: bool) -> None:
        problem, (operands, keep_scale, config) = self._problem, self._job.variant
        grid = (problem.batch * problem.kv_heads * -(-problem.kv_len // ROUNDED_KEYS.value),)
        arguments = sums, first_parts, gradient, problem.kv_heads, problem.kv_len, (operands[0], keep_scale)
        self._program.call(round_sums, grid, *arguments, dim, is_dk, config, launch_pdl=config.overlaps)

    def _sum_blocks(self, tiling: Tiling, terms: tuple[Pointer, ...]) -> tuple[tuple[Target, ...], Pointer]:
        problem, program, job, inverted = self._problem, self._program, self._job, self._invert()
        config = dataclasses.replace(job.config, tile_q=tiling.streamed, tile_kv=tiling.resident)
        parts = inverted.sheets * inverted.blocks + inverted.spare_parts
        sums = tuple(program.scratch(parts * config.block * dim, "float32") for dim in (problem.dim, problem.v_dim))
        program.call(
            gathered_keys,
            (parts * -(-config.block // config.tile_kv),),
            *(*job.arrays[:2], self._cotangents[0], job.selected, inverted, terms, sums, job.batch, job.reach),
            *(*job.variant[:2], config, problem.group, job.batch.team, int(job.batch.q_block)),
            launch_pdl=config.overlaps,
            num_warps=tiling.warps,
            num_stages=2 * tiling.stages - 1,
        )
        return tuple(_target(x, x, 0) for x in sums), inverted.first_parts

    def _invert(self) -> inverse.Inverse:
        problem, program, job = self._problem, self._program, self._job
        lists, batch, overlaps = job.selected, job.batch, job.config.overlaps
        sheets, blocks = problem.batch * problem.kv_heads, -(-problem.kv_len // job.config.block)
        readers = problem.group // batch.team * lists.rows
        entries, buckets = readers * lists.room.value, sheets * blocks
        # Each batch has a count for every block, so there are no more counts than entries.
        batches = least(entries // blocks + 1, readers, _MOST_BATCHES)
        least_queries = -(-_LEAST_PART_ROWS // problem.group)
        queries = sheets * (entries * batch.q_block + problem.q_len * blocks * job.config.has_range)
        spare = least(_PARTS_PER_MULTIPROCESSOR * program.chip.multiprocessors, queries // least_queries + 1)
        sizes = sheets * entries, sheets * entries, buckets * batches, buckets, buckets, buckets + 1
        arrays = (program.scratch(size, "int32") for size in sizes)
        inverted = inverse.Inverse(*arrays, sheets, blocks, batches, readers, spare)  # type: ignore[call-arg]
        ranking = inverse.rank_readers, (sheets * batches,), inverted, lists, batch
        counting = (sheets * -(-blocks // inverse.BUCKETS.value),), inverted, batch, job.reach, job.config
        program.call(*ranking, False, overlaps, launch_pdl=overlaps, num_warps=2)
        program.call(inverse.count_readers, *counting, launch_pdl=overlaps)
        program.call(inverse.place_buckets, (sheets + 1,), inverted, least_queries, overlaps, launch_pdl=overlaps)
        program.call(*ranking, True, overlaps, launch_pdl=overlaps, num_warps=2)
        return inverted


def _target(sums: Pointer, peak: Pointer, count_bits: int) -> Target:
    return Target(sums, peak, count_bits, (Integer(0, 32),))
