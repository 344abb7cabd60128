"""The sequences of kernels in the backward pass of listed keys."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from attnloom.backends.gpu.arguments import Integer, Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.gradients import CaptureGradients, GradientSums
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import inverse, wide_backward
from attnloom.backends.gpu.triton.blocks import View, has_aligned_rows, input_view, output_view
from attnloom.backends.gpu.triton.decoding import Arrays, DecodeConfig, Job, least, team_size, tilings
from attnloom.backends.gpu.triton.gathered_backward import ROUNDED_KEYS, gathered_keys, gathered_queries, round_sums
from attnloom.backends.gpu.triton.tiling import Tiling, key_ladder, power_of_two_from
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem
from attnloom.expr.nodes import FALSE
from attnloom.schedule.selection import Selection

_LEAST_BLOCK = 8  # whose gradients come from the inverted lists, in a tile of 16
_PARTS_PER_MULTIPROCESSOR = 8
_LEAST_PART_ROWS = 1024
_MOST_BATCHES = 1024  # of readers
_MOST_SHARES = 16
_WARP_ROWS = 16
_SECTION_SUMS, _LEAST_SECTION = 9 * 2**19, 256  # 18 MiB of float32; keys
_BAND_ROWS = 512  # that choose a block, on average


class Product(NamedTuple):
    """How a kernel of `wide_backward` is cut."""

    keys: int
    columns: int
    warps: int
    stages: int


# The pairs, dQ, and dK or dV. The second rung is for chips with little shared memory.
_PRODUCTS = (
    (Product(128, 0, 8, 4), Product(64, 128, 4, 5), Product(64, 128, 4, 3)),
    (Product(32, 0, 4, 1), Product(32, 64, 4, 1), Product(32, 64, 4, 1)),
)


def backward_routes(problem: Problem, chip: Chip, given: Given, chosen: Selection) -> list[Callable[[], GpuLaunch]]:
    """The best first."""
    block, rows = int(chosen.block), team_size(problem) * int(chosen.q_block)
    routes: list[Callable[[], GpuLaunch]] = []
    is_aligned = all(map(has_aligned_rows, (problem.q, problem.k, problem.v, given.dout)))
    is_wide = problem.dim > 256 or (block < _LEAST_BLOCK and rows >= 32)
    if is_wide and is_aligned and chosen.beside is FALSE and problem.dtype != "float32":
        height = min(max(16, power_of_two_from(rows)), 128)
        routes += [functools.partial(_wide, problem, chip, given, height, rung) for rung in _PRODUCTS]
    ladders = tilings(problem, chip), key_ladder(problem, chip, given.dout, block)
    for rung in range(max(map(len, ladders))):
        of_queries, of_keys = (steps[min(rung, len(steps) - 1)] for steps in ladders)
        routes.append(functools.partial(_two_passes, problem, chip, given, of_queries, of_keys, block))
    return routes


def _wide(problem: Problem, chip: Chip, given: Given, height: int, products: tuple[Product, ...]) -> GpuLaunch:
    return ListedBackward(problem, chip, given, Tiling(height, products[0].keys, 4, 1)).wide(*products)


def _two_passes(
    problem: Problem, chip: Chip, given: Given, of_queries: Tiling, of_keys: Tiling, block: int
) -> GpuLaunch:
    return ListedBackward(problem, chip, given, of_queries, block < _LEAST_BLOCK).two_passes(of_keys)


class ListedBackward:
    def __init__(self, problem: Problem, chip: Chip, given: Given, tiling: Tiling, adds_keys: bool = True) -> None:
        """`adds_keys` is whether dK and dV come from atomics."""
        self._problem, self._program = problem, (program := Program(chip))
        specs = problem.q, problem.k, problem.v
        q, k, v, *results = (program.input(spec.dtype) for spec in (*specs, problem.out, problem.lse, problem.lse))
        self._cotangents = tuple(input_view(program, spec) for spec in (given.dout, problem.lse))[: 1 + given.has_dlse]
        arrays = Arrays(q, k, v, results[1], capture_inputs(program, problem), results)
        self._adds_keys, shares_sums = adds_keys, adds_keys and problem.shares_kv and problem.batch > 1
        self._kv_batch = 1 if shares_sums else problem.batch
        shapes = problem.q.shape, *((self._kv_batch, *spec.shape[1:]) for spec in specs[1:])
        self._gradients = [output_view(program, problem, problem.result(shape, problem.dtype)) for shape in shapes]
        self._by_thread = False  # see `round_sums`
        self._job = job = Job(program, problem, arrays, tiling, slots=given.slots)
        job.config = dataclasses.replace(job.config, shares_sums=bool(shares_sums))
        self._division, config = job.divide(0)[0], job.config
        self._tiles = self._division.programs * config.teams * config.together
        steps = (problem.kv_len + job.reach.entries * config.block) // config.tile_kv + 2
        self._captures = CaptureGradients(program, problem, given.slots, self._tiles * steps)
        self._terms = tuple(program.scratch(problem.batch * problem.heads * problem.q_len, "float32") for _ in range(3))

    def two_passes(self, of_keys: Tiling) -> GpuLaunch:
        job, adds_keys = self._job, self._adds_keys
        (q, kv, selected, _, results), (operands, keep_scale, _) = job.arrays, job.variant
        sums = self._atomic_sums() if adds_keys else ()
        arrays = q, kv, selected, results, self._cotangents, self._gradients[0], self._terms, sums or 0
        others = self._captures.targets, job.batch, self._division, job.reach, operands, keep_scale
        for config in self._rounds(adds_keys):
            self._program.call(gathered_queries, (self._tiles,), *arrays, *others, config, adds_keys, **job.options)
        if adds_keys:
            return self._finish(sums, 0)
        inverted, dims = self._invert(), (self._problem.dim, self._problem.v_dim)
        parts = inverted.sheets * inverted.blocks + inverted.spare_parts
        shares = tuple(self._program.scratch(parts * job.config.block * dim, "float32") for dim in dims)
        stages = 2 * of_keys.stages - 1  # the readers are loaded first
        self._visit_blocks(gathered_keys, of_keys._replace(stages=stages), inverted, parts, shares)
        return self._finish(tuple(_target(x, x, 0) for x in shares), inverted.first_parts)

    def one_pass(self, kernel: object, tiling: Tiling) -> GpuLaunch:
        """For a kernel like `gathered_keys` that takes bands of readers, and adds to the sums of all three."""
        problem, inverted, sums, dq = self._problem, self._invert(), self._atomic_sums(), self._gradients[0]
        of_q = self._program.scratch(self._job.batch.tokens * problem.heads * problem.dim, "float32", zeroed=True)
        self._by_thread = True
        self._write_terms()
        parts = inverted.sheets * inverted.bands * inverted.blocks
        self._visit_blocks(kernel, tiling, inverted, parts, (sums[0].sums, sums[1].sums, of_q))
        # These sums are `[batch, query, head]`, so the queries stand for heads, and the heads for tokens.
        swapped = dq._replace(head_stride=dq.token_stride, token_stride=dq.head_stride)
        self._round(
            _target(of_q, of_q, 0), 0, swapped, (problem.batch, problem.q_len, problem.heads, problem.dim), True
        )
        return self._finish(sums, 0)

    def wide(self, of_pairs: Product, of_queries: Product, of_keys: Product) -> GpuLaunch:
        problem, program, job, dout = self._problem, self._program, self._job, self._cotangents[0]
        (q, kv, selected, _, _), ((operands, _), keep_scale, common) = job.arrays, job.variant
        steps, wheres = -(-job.reach.entries * common.block // of_pairs.keys), (job.batch, self._division)
        places, width = steps * of_pairs.keys, problem.dim + problem.v_dim
        shares = next(n for n in itertools.count(1) if n == _MOST_SHARES or 2 * places <= n * width)
        each, sums = -(-self._tiles // shares), self._atomic_sums()
        weights, dscores = (program.scratch(each * places * common.tile_q, problem.dtype) for _ in range(2))

        def call(kernel: object, grid: tuple[int, ...], cut: Product, *arguments: object) -> None:
            options = {"num_warps": cut.warps, "num_stages": cut.stages}
            program.call(kernel, grid, *arguments, launch_pdl=common.overlaps, **options)

        self._write_terms()
        for config, number in itertools.product(self._rounds(True), range(shares)):
            share = wide_backward.Share(number * each, least((number + 1) * each, self._tiles), Integer(places))
            pairs = q, kv, dout, selected, self._terms, weights, dscores, share, self._captures.targets, *wheres
            variant = operands, keep_scale, config, common.tile_q >= _WARP_ROWS * of_pairs.warps
            call(wide_backward.pair_gradients, (each * steps,), of_pairs, *pairs, *variant)
            if not config.measures:
                grid = (each * -(-problem.dim // of_queries.columns),)
                arguments = kv.k, selected, dscores, share, self._gradients[0], *wheres, operands
                constants = dataclasses.replace(common, tile_kv=of_queries.keys), of_queries.columns
                call(wide_backward.query_sums, grid, of_queries, *arguments, *constants)
            constants = dataclasses.replace(config, tile_kv=of_keys.keys), of_keys.columns
            for rows, array, target, dim in (q, dscores, sums[0], problem.dim), (dout, weights, sums[1], problem.v_dim):
                by_keys = rows, selected, array, share, target, *wheres, *constants, dim
                sections = least(-(-problem.kv_len * dim // _SECTION_SUMS), -(-places // _LEAST_SECTION))
                call(wide_backward.key_sums, (each * -(-dim // of_keys.columns), sections), of_keys, *by_keys)
        return self._finish(sums, 0)

    def _write_terms(self) -> None:
        job = self._job
        grid = (-(-job.batch.tokens * self._problem.heads // wide_backward.TERM_ROWS.value),)
        arguments = job.arrays[-1], self._cotangents, self._terms, job.batch, job.config
        self._program.call(wide_backward.write_terms, grid, *arguments, launch_pdl=job.config.overlaps)

    def _rounds(self, adds_keys: bool) -> list[DecodeConfig]:
        """Sums in fixed point must be measured first."""
        config = dataclasses.replace(self._job.config, scatters=self._job.config.listed.has_gradients)
        is_measured = self._problem.deterministic and (adds_keys or config.scatters)
        return [dataclasses.replace(config, measures=True), config] if is_measured else [config]

    def _atomic_sums(self) -> tuple[GradientSums, ...]:
        problem, zeros = self._problem, functools.partial(self._program.scratch, zeroed=True)
        keys, dtype = (
            self._kv_batch * problem.kv_heads * problem.kv_len,
            "int64" if problem.deterministic else "float32",
        )
        bits = self._tiles.bit_length()
        return tuple(_target(zeros(keys * dim, dtype), zeros(1, "int32"), bits) for dim in (problem.dim, problem.v_dim))

    def _round(
        self, sums: GradientSums, firsts: Pointer | int, gradient: View, shape: tuple[int, ...], scales: bool
    ) -> None:
        (batch, heads, tokens, dim), (operands, keep_scale, config) = shape, self._job.variant
        grid = (batch * heads * -(-tokens // ROUNDED_KEYS.value),)
        arguments = sums, firsts, gradient, heads, tokens, (operands[0], keep_scale), dim, scales, self._by_thread
        self._program.call(round_sums, grid, *arguments, config, launch_pdl=config.overlaps)

    def _finish(self, sums: tuple[GradientSums, ...], first_parts: Pointer | int) -> GpuLaunch:
        problem = self._problem
        for i, dim in enumerate((problem.dim, problem.v_dim)):
            self._round(
                sums[i],
                first_parts,
                self._gradients[1 + i],
                (self._kv_batch, problem.kv_heads, problem.kv_len, dim),
                i == 0,
            )
        self._captures.finish()
        return self._program.finish().load()

    def _visit_blocks(
        self, kernel: object, tiling: Tiling, inverted: inverse.Inverse, parts: int, sums: tuple[Pointer, ...]
    ) -> None:
        job = self._job
        config = dataclasses.replace(job.config, tile_q=tiling.streamed, tile_kv=tiling.resident)
        self._program.call(
            kernel,
            (parts * -(-config.block // config.tile_kv),),
            *(*job.arrays[:2], self._cotangents[0], job.selected, inverted, self._terms, sums, job.batch, job.reach),
            *(*job.variant[:2], config),
            launch_pdl=config.overlaps,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )

    def _invert(self) -> inverse.Inverse:
        problem, program, job = self._problem, self._program, self._job
        lists, config, overlaps = job.selected, job.config, job.config.overlaps
        sheets, blocks = problem.batch * problem.kv_heads, -(-problem.kv_len // job.config.block)
        readers = problem.group // config.team * lists.rows
        entries, buckets = readers * lists.room.value, sheets * blocks
        # Each batch has a count for every block, so there are no more counts than entries.
        batches = least(entries // blocks + 1, readers, _MOST_BATCHES)
        least_queries = -(-_LEAST_PART_ROWS // problem.group)
        queries = sheets * (entries * config.q_block + problem.q_len * blocks * job.config.has_range)
        spare = least(_PARTS_PER_MULTIPROCESSOR * program.chip.multiprocessors, queries // least_queries + 1)
        sizes = sheets * entries, sheets * entries, buckets * batches, buckets, buckets, buckets + 1
        arrays = [program.scratch(size, "int32") for size in sizes]
        bands = least(-(-entries * config.team * config.q_block // (blocks * _BAND_ROWS)), batches)
        inverted = inverse.Inverse._make([*arrays, sheets, blocks, batches, readers, spare, bands])
        ranking = inverse.rank_readers, (sheets * batches,), inverted, lists, config
        counting = (sheets * -(-blocks // inverse.BUCKETS.value),), inverted, job.batch, job.reach, job.config
        program.call(*ranking, False, launch_pdl=overlaps, num_warps=2)
        program.call(inverse.count_readers, *counting, launch_pdl=overlaps)
        program.call(inverse.place_buckets, (sheets + 1,), inverted, least_queries, overlaps, launch_pdl=overlaps)
        program.call(*ranking, True, launch_pdl=overlaps, num_warps=2)
        return inverted


def _target(sums: Pointer, peak: Pointer, count_bits: int) -> GradientSums:
    return GradientSums(sums, peak, count_bits, (Integer(0, 32),))
