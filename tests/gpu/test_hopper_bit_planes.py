"""Words from bit planes against the masks themselves, through plain Triton."""

import numpy as np
import pytest
import torch
import triton.language as tl

from attnloom import masks
from attnloom.backends.gpu.chips import chip_of
from attnloom.backends.gpu.hopper.bit_plane_kernels import RECORD, compared, records_of
from attnloom.backends.gpu.hopper.bit_planes import plane_code
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.variant import capture_inputs
from tests import oracle
from tests.gpu.support import DEVICE, problem_of, run

pytestmark = pytest.mark.usefixtures("triton_runs")

LENGTH = 128
_generator = torch.Generator().manual_seed(0)
_SMALL = torch.randint(-1, 40, (2, LENGTH), generator=_generator).index_fill(1, torch.arange(64), 3)
SMALL = _SMALL.to(DEVICE)
HASHES = torch.randint(-(2**63), 2**63 - 1, (41,), generator=_generator)[_SMALL].to(DEVICE)

MASKS = {
    "documents": masks.documents(SMALL) & masks.causal(),
    "hashes": lambda b, h, i, j: (HASHES[h, i] < HASHES[h, j]) ^ (HASHES[h, i] == HASHES[0, j]),
    "ranks and flags": lambda b, h, i, j: (SMALL[b, j] <= SMALL[1, i] - 2) & (SMALL[0, j] > 5) | (SMALL[h, i] == 9),
}


@jit
def _words(planes, words, CODE: tl.constexpr, COLUMNS: tl.constexpr):
    tile, h, b = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, quads = tl.arange(0, 128)[:, None], tl.arange(0, 4)[None, :]
    bounds, found = CODE.bounds(planes.operands, b, h, rows), ()
    for i in tl.static_range(len(bounds)):
        found += (compared(records_of(planes, b, h, tile, CODE) + i * RECORD, quads, bounds[i]),)
    word = CODE.word(planes.operands, b, h, rows, tile * COLUMNS + 2 * quads, found)
    tl.store(words + (((b * 2 + h) * 128 + rows) * (128 // COLUMNS) + tile) * 4 + quads, word.to(tl.int32))


@pytest.mark.parametrize(("by_keys", "columns"), [(False, 128), (True, 64)])
@pytest.mark.parametrize("name", MASKS)
def test_each_bit_is_its_pairs_visibility(name, by_keys, columns):
    frontend, problem, inputs = problem_of(LENGTH, LENGTH, mask=MASKS[name])
    code, program = plane_code(problem, by_keys, columns), Program(chip_of(problem.device))
    planes = code.add_to(program, problem, capture_inputs(program, problem), LENGTH, columns)
    output = program.output((2, 2, LENGTH, LENGTH // columns, 4), "int32")
    program.call(_words, (LENGTH // columns, 2, 2), planes, output, code, columns)
    words, column = run(frontend, program.finish(), inputs.captures)[0].cpu().numpy(), np.arange(LENGTH)
    found = words[..., column // columns, column // 2 % 4] >> (column % columns // 8 * 2 + column % 2) & 1
    visible = MASKS[name](*(x.to(DEVICE) for x in oracle.grid(2, 2, LENGTH, LENGTH))).cpu()
    assert (found == (visible.mT if by_keys else visible).numpy()).all()
