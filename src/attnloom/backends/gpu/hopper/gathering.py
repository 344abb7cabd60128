"""The sequences of kernels that gather keys on Hopper. What they do not take runs on those of `triton`."""

from __future__ import annotations

from attnloom.backends.gpu.hopper.gathered_shapes import is_latent
from attnloom.backends.gpu.hopper.latent import KEYS, attention_latent
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import pieces
from attnloom.backends.gpu.triton.decoding import Arrays, Job, least
from attnloom.backends.gpu.triton.gathering import Gathering
from attnloom.backends.gpu.triton.tiling import Tiling
from attnloom.call.problem import Problem


class HopperGathering(Gathering):
    @property
    def tile(self) -> tuple[int, int]:
        return (PART, KEYS.value) if is_latent(self._problem) else super().tile

    def forward(self) -> GpuLaunch:
        if not is_latent(self._problem):
            return super().forward()
        program = Program(self._chip)
        add_latent(program, self._problem, Arrays.declared(program, self._problem))
        return program.finish().load()


def add_latent(program: Program, problem: Problem, arrays: Arrays, most_queries: int | None = None) -> None:
    job = Job(program, problem, arrays, Tiling(PART, KEYS.value, 4, 1), most_queries)
    batch, (division, partials) = job.batch, job.divide(1)
    runners = least(division.programs, max(1, program.chip.multiprocessors // batch.together))
    table = program.scratch((division.programs + division.slots + job.most_units) * pieces.FIELDS.value, "int32")
    planning = table, job.selected, batch, division, job.reach, runners, job.config
    program.call(pieces.list_pieces, (division.programs,), *planning, launch_pdl=True, num_warps=2)
    arguments = *job.arrays, partials, batch, table, *job.variant
    program.call(attention_latent, (runners * batch.together,), *arguments, launch_pdl=True, num_warps=4, maxnreg=128)
    job.merge(division, partials)
