"""The schedule of an invariant call, against every pair of the mask."""

import itertools

import pytest
import torch

import attnloom
from attnloom.backends.gpu import requests
from attnloom.backends.gpu.chips import chip_of
from attnloom.backends.gpu.documents import DocumentScheduler
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.schedule_kernels import COUNTER
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.schedule.plan import TileClass
from tests.gpu.support import DEVICE, intercept, problem_of, run
from tests.gpu.test_schedule import listed_classes

pytestmark = pytest.mark.usefixtures("triton_runs")

LENGTH, TILE = 90, 16
SIZES = torch.tensor([3, 40, 1, 21, 25])
IDS = torch.stack([torch.tensor(ids).repeat_interleave(SIZES) for ids in ([5, 2, 9, 7, 1], [4, 2, 8, 2, 0])]).to(DEVICE)
IS_REAL = (torch.arange(LENGTH) >= torch.tensor([[0], [37]])).to(DEVICE)

MASKS = {
    "documents": (lambda b, i, j: IDS[b, i] == IDS[b, j], lambda i, j: j <= i),
    "padding": (lambda b, i, j: IS_REAL[b, j], lambda i, j: abs(i - j) < 30),
}


def rows_in_use(mask, length, tile):
    frontend, problem, inputs = problem_of(length, length, mask=mask)
    scheduler, program = DocumentScheduler(problem, tile, tile), Program(chip_of(problem.device))
    program.input(problem.dtype)
    scheduler.add_to(program, capture_inputs(program, problem), program.output(scheduler.shape, "int32"))
    rows = run(frontend, program.finish(), (inputs.q, *inputs.captures))[0].cpu()
    return rows[:, :, : rows[0, 0, 0, requests.ROWS_IN_USE.value]]


@pytest.mark.parametrize("name", MASKS)
def test_tiles_count_from_each_document(name):
    cut, rest = MASKS[name]
    rows = rows_in_use(lambda b, h, i, j: cut(b, i, j) & rest(i, j), LENGTH, TILE)

    visits, j = torch.zeros(2, LENGTH), torch.arange(LENGTH, device=DEVICE)
    for row, classes in zip(rows[0, 0], listed_classes(rows, LENGTH // TILE + 1)[0, 0], strict=True):
        fields = requests.REQUEST, requests.FIRST_QUERY, requests.Q_END, requests.FIRST_KEY, requests.KV_END
        b, first_query, q_end, first_key, kv_end = (int(row[field.value]) for field in fields)
        visits[b, first_query:q_end] += 1
        i = j[first_query:q_end, None]
        is_own = cut(b, i, j[None]).expand(len(i), LENGTH)
        own_keys = is_own[0].nonzero()
        assert (is_own == is_own[0]).all()
        assert (first_key, kv_end) == (own_keys[0], own_keys[-1] + 1)
        assert row[requests.IS_MIXED.value] == (len(own_keys) < kv_end - first_key)
        for kind, keys in zip(classes, j[first_key:kv_end].split(TILE), strict=False):
            assert (kind != TileClass.EMPTY) == rest(i, keys).any()
            assert (kind == TileClass.FULL) == (rest(i, keys).all() and len(keys) == TILE)
    assert (visits == 1).all()


def test_a_document_that_several_programs_cut_keeps_its_own_tiles():
    bounds, tile = [0, 700, 1024, 1030, 6100, 6200], 1024
    ids = torch.arange(5).repeat_interleave(torch.tensor(bounds).diff()).to(DEVICE)
    rows = rows_in_use(lambda b, h, i, j: ids[i] == ids[j], len(ids), tile)[0, 0]
    found = rows[rows[:, requests.REQUEST.value] == 0, requests.FIRST_QUERY.value]
    assert sorted(found.tolist()) == [x for first, end in itertools.pairwise(bounds) for x in range(first, end, tile)]


def test_a_schedule_with_no_row_says_so():
    """The decoding of a paged call may leave nothing for the launch that takes its chunks."""
    q, pages, ones = torch.zeros(2, 2, 16), torch.zeros(2, 8, 1, 16), torch.ones(2, dtype=torch.int32, device=DEVICE)
    arrays = (x.to(DEVICE) for x in (q, pages, pages))
    frontend, problem, inputs = intercept(attnloom.paged_attention, *arrays, None, ones, q_lengths=ones, mask=None)
    scheduler, program = DocumentScheduler(problem, TILE, TILE, few=1), Program(chip_of(problem.device))
    program.input(problem.dtype)
    captures, rows = capture_inputs(program, problem), torch.full(scheduler.shape, 7, dtype=torch.int32, device=DEVICE)
    scheduler.add_to(program, captures, program.input("int32"))
    run(frontend, program.finish(), (inputs.q, *inputs.captures, rows))
    assert rows[0, 0, 0, [requests.ROWS_IN_USE.value, COUNTER.value]].tolist() == [0, 0]
