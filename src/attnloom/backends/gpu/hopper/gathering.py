"""The sequences of kernels that gather keys on Hopper. What they do not take runs on those of `triton`."""

from __future__ import annotations

from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.compiler import first_fitting
from attnloom.backends.gpu.hopper.block_backward import block_gradients
from attnloom.backends.gpu.hopper.decode import attention_gathered
from attnloom.backends.gpu.hopper.gather import KEYS
from attnloom.backends.gpu.hopper.gathered_shapes import is_latent, is_narrow
from attnloom.backends.gpu.hopper.latent import attention_latent
from attnloom.backends.gpu.hopper.tiles import PART
from attnloom.backends.gpu.program import GpuLaunch, Program
from attnloom.backends.gpu.triton import gathered
from attnloom.backends.gpu.triton.blocks import has_aligned_rows
from attnloom.backends.gpu.triton.decoding import FEW_ENTRIES, Arrays, Job, add_decoding, least, team_size, tilings
from attnloom.backends.gpu.triton.gathering import Gathering
from attnloom.backends.gpu.triton.listed_backward import ListedBackward
from attnloom.backends.gpu.triton.tiling import Tiling
from attnloom.backends.protocol import Given
from attnloom.call.problem import Problem

_TILING = Tiling(PART, KEYS.value, 4, 1)
_REGISTERS = 128  # at launch: both kernels fill a multiprocessor with 512 threads
_UNITED = 16, 8, 4, 2
_FEW_ROWS = 32  # that share a list. With more, atomics to dQ move more than gathering the keys again


class HopperGathering(Gathering):
    @property
    def tile(self) -> tuple[int, int]:
        return gathering_tilings(self._problem, self._chip)[0][:2]

    def forward(self) -> GpuLaunch:
        def load(tiling: Tiling) -> GpuLaunch:
            program = Program(self._chip)
            add_gathering(program, self._problem, Arrays.declared(program, self._problem), tiling)
            return program.finish().load()

        return first_fitting(gathering_tilings(self._problem, self._chip), load)

    def backward(self, given: Given) -> GpuLaunch:
        if not _has_one_pass(self._problem, given):
            return super().backward(given)
        return ListedBackward(self._problem, self._chip, given, _TILING).one_pass(block_gradients, _TILING)


def _has_one_pass(problem: Problem, given: Given) -> bool:
    chosen = gathered(problem)
    if chosen is None or problem.deterministic or given.slots or not is_narrow(problem):
        return False
    is_whole = (problem.dim | problem.v_dim) % 16 == 0 and chosen.block % KEYS.value == 0
    return is_whole and team_size(problem) * chosen.q_block <= _FEW_ROWS and has_aligned_rows(given.dout)


def _has_kernel(problem: Problem) -> bool:
    return is_latent(problem) or is_narrow(problem)


def _united(problem: Problem) -> int:
    """Rows that would idle take the next queries, and a block that several of them chose is then loaded once."""
    chosen = gathered(problem)
    if chosen is None or problem.paging or is_latent(problem) or chosen.block % KEYS.value:
        return 1
    rows = team_size(problem) * chosen.q_block
    return next(n for n in (*_UNITED, 1) if n == 1 or (n * rows <= PART and n * chosen.count <= FEW_ENTRIES))


def gathering_tilings(problem: Problem, chip: Chip, most_queries: int | None = None) -> tuple[Tiling, ...]:
    return (_TILING,) if _has_kernel(problem) else tilings(problem, chip, most_queries)


def add_gathering(
    program: Program, problem: Problem, arrays: Arrays, tiling: Tiling, most_queries: int | None = None
) -> None:
    """See `add_decoding`."""
    if not _has_kernel(problem):
        add_decoding(program, problem, arrays, tiling, most_queries)
        return
    kernel, residents, least_steps = (attention_latent, 1, 1) if is_latent(problem) else (attention_gathered, 2, 2)
    job = Job(program, problem, arrays, tiling, most_queries, united=_united(problem))
    batch, (division, partials) = job.batch, job.divide(residents, least_steps * KEYS.value)
    at_once = max(1, residents * program.chip.multiprocessors // job.config.together)
    grid = (least(division.programs * job.config.teams, at_once) * job.config.together,)
    arguments = *job.arrays, partials, batch, division, job.reach, *job.variant
    program.call(kernel, grid, *arguments, launch_pdl=True, num_warps=4, maxnreg=_REGISTERS)
    job.merge(division, partials)
