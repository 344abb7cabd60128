"""The schedule that the device builds, against every pair of the mask."""

from unittest import mock

import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks
from attnloom.backends.gpu import schedule
from attnloom.backends.gpu import schedule_kernels as layout
from attnloom.backends.gpu.chips import chip_of
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.schedule import Scheduler
from attnloom.backends.gpu.variant import capture_inputs
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import HEAD, KV_INDEX, Q_INDEX
from attnloom.schedule.plan import TileClass
from tests.gpu.support import DEVICE, problem_of, run

pytestmark = pytest.mark.usefixtures("triton_runs")

LENGTH = 300
_generator = torch.Generator().manual_seed(0)
IDS = torch.randperm(9, generator=_generator)[(torch.arange(2 * LENGTH) // 70)].view(2, LENGTH).to(DEVICE)
SCATTERED_IDS = (torch.arange(LENGTH) // 40 % 3 * 1024).to(DEVICE)  # all in one bucket of the span table
BLOCKS = torch.rand(5, 5, generator=_generator) < 0.5
DENSE = BLOCKS.repeat_interleave(60, 0).repeat_interleave(60, 1).to(DEVICE)
FINE = (torch.rand(30, 19, generator=_generator) < torch.linspace(-0.5, 1.5, 19)).to(DEVICE)
WIDTHS = torch.tensor([0, 100], device=DEVICE)

MASKS = {
    "window": lambda b, h, i, j: (j <= i) & (i - j < 150),
    "documents": lambda b, h, i, j: (IDS[b, i] == IDS[b, j]) & (j <= i),
    "scattered-ids": lambda b, h, i, j: SCATTERED_IDS[i] == SCATTERED_IDS[j],
    "dense": lambda b, h, i, j: DENSE[i, j],
    "blocks": lambda b, h, i, j: FINE[i // 10, j // 16],
    "per-head": lambda b, h, i, j: abs(i - j) < WIDTHS[h],
}


def build(mask, tile, lengths=(LENGTH, LENGTH), heads=2, **options):
    frontend, problem, inputs = problem_of(*lengths, heads, mask=mask)
    launch = Scheduler(problem, chip_of(problem.device), *tile, **options).launch
    return run(frontend, launch, (inputs.q, *inputs.captures))[0].cpu()


def listed_classes(rows, others):
    """`[b, h, tile, other tile]`, checking that no tile is listed twice and that the counts agree with the runs."""
    classes = torch.zeros(*rows.shape[:3], others, dtype=torch.int64)
    for row, found in zip(rows.flatten(0, 2), classes.flatten(0, 2), strict=True):
        partial, full = row[layout.RUNS.value :].view(2, -1, 2).tolist()
        counts = row[layout.PARTIAL_RUNS.value], row[layout.FULL_RUNS.value]
        for kind, runs in (TileClass.PARTIAL, partial[: counts[0]]), (TileClass.FULL, full[: counts[1]]):
            for start, stop in runs:
                assert 0 <= start < stop <= others
                assert not found[start:stop].any()
                found[start:stop] = kind
        assert row[layout.PARTIAL_TILES.value] == (found == TileClass.PARTIAL).sum()
        assert row[layout.ALL_TILES.value] == found.count_nonzero()
    return classes


def true_classes(mask, tile, lengths, copies, by_keys):
    b, h, i, j = torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in (*copies, *lengths)), indexing="ij")
    visible = mask(b, h, i, j).float().cpu()
    some, every = (sign * torch.nn.functional.max_pool2d(sign * visible, tile, ceil_mode=True) for sign in (1, -1))
    classes = (some + every).long().mT if by_keys else (some + every).long()
    if lengths[not by_keys] % tile[not by_keys]:
        classes[..., -1].clamp_(max=TileClass.PARTIAL)
    return classes


@pytest.mark.parametrize("by_keys", [False, True], ids=["by-queries", "by-keys"])
@pytest.mark.parametrize("name", MASKS)
def test_classes_are_exact(name, by_keys):
    rows = build(MASKS[name], (48, 32), by_keys=by_keys)
    truth = true_classes(MASKS[name], (48, 32), (LENGTH, LENGTH), rows.shape[:2], by_keys)
    assert torch.equal(listed_classes(rows, truth.shape[-1]), truth)


BOTH = torch.stack([DENSE, ~DENSE])[:, 40:]
LEVELS = (BOTH * 3.0 + 1).mT.contiguous().mT.bfloat16()
THINNED, ROWS = BOTH[:, ::3, ::5], BOTH[:, :, ::50]
ARRAYS = {
    "booleans": lambda b, h, i, j: BOTH[h, i, j],
    "transposed numbers": lambda b, h, i, j: (LEVELS[h, i, j] < 2) & (LEVELS[h, i, j] > -1),
    "small blocks": lambda b, h, i, j: THINNED[h, i // 3, (j + 3) // 5],
    "even blocks": lambda b, h, i, j: THINNED[h, (i - 9) // 2, (j + 2) // 6],
    "blocks for each query": lambda b, h, i, j: ROWS[h, i, (j + 60) // 70],
}


@pytest.mark.parametrize("by_keys", [False, True], ids=["by-queries", "by-keys"])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_of_pairs_is_classed_and_packed_in_one_pass(name, by_keys):
    mask, lengths, tile = ARRAYS[name], (70, 100), (32, 64)
    frontend, problem, inputs = problem_of(*lengths, mask=mask, q_offset=9)
    scheduler, program = Scheduler(problem, chip_of(problem.device), *tile, by_keys), Program(chip_of(problem.device))
    captures, spec = capture_inputs(program, problem), scheduler.pairs.words(program, by_keys).spec
    scheduler._build(program, captures, program.output(scheduler.shape, "int32"), program.output(spec.shape, "int32"))
    rows, table = (x.cpu() for x in run(frontend, program.finish(), inputs.captures)[:2])
    truth = true_classes(lambda b, h, i, j: mask(b, h, i + 9, j), tile, lengths, (1, 2), by_keys)
    for found in rows, run(frontend, scheduler.launch, (inputs.q, *inputs.captures))[0].cpu():
        assert torch.equal(listed_classes(found, truth.shape[-1]), truth)

    h, i, j = np.indices((2, *lengths))
    column, word = (i if by_keys else j) % tile[not by_keys], scheduler.pairs.word_at(len(captures), by_keys)
    arrays = [*(np.empty(x.shape) for x in inputs.captures), table.numpy()]
    (words,) = Evaluator(problem.scalars, arrays)([word], {HEAD: h, Q_INDEX: i, KV_INDEX: j})
    visible = mask(0, *(torch.from_numpy(x).to(DEVICE) for x in (h, i + 9, j))).cpu()
    assert np.array_equal(words >> (column // 8 * 2 + column % 2) & 1, visible)


def test_a_copy_is_made_only_for_what_the_mask_reads():
    copies = {name: tuple(build(MASKS[name], (128, 128)).shape[:2]) for name in ("window", "documents", "per-head")}
    assert copies == {"window": (1, 1), "documents": (2, 1), "per-head": (1, 2)}


@pytest.mark.parametrize("most_runs", [schedule.MAX_RUNS, 5])
def test_runs_cross_chunks_and_the_surplus_is_partial(most_runs):
    def stripes(b, h, i, j):
        return (j // 56 % 2 == 0) & (j < 4400)

    lengths = (20, 4800)
    with mock.patch.multiple(schedule, MAX_RUNS=most_runs, _SCATTERED=1):
        rows = build(stripes, (32, 16), lengths)
    found, truth = listed_classes(rows, 300), true_classes(stripes, (32, 16), lengths, (1, 1), False)
    assert rows.shape[-1] <= layout.RUNS.value + 4 * most_runs
    assert torch.equal(found, truth) == (most_runs > 5)
    assert ((found == truth) | (found == TileClass.PARTIAL)).all()
    assert not found[..., 4400 // 16 :].any()


@pytest.mark.parametrize("by_keys", [pytest.param(False, marks=pytest.mark.long), True], ids=["by-queries", "by-keys"])
@pytest.mark.parametrize("length", [pytest.param(640 * 4, marks=pytest.mark.long), 700 * 4 - 1])
def test_skipping_empty_chunks_drops_no_tile(length, by_keys):
    """One run ends with a chunk, one crosses into the next, and one reaches the last token."""
    long = torch.arange(length, device=DEVICE).add(10**12)
    long[400:512], long[1500:1600], long[-9:] = -5, 3, 7
    short = torch.tensor([-5, 3, 7, 99], device=DEVICE).repeat_interleave(4)
    q_ids, kv_ids = (long, short) if by_keys else (short, long)

    def same(b, h, i, j):
        return q_ids[i] == kv_ids[j]

    lengths = len(q_ids), len(kv_ids)
    truth = true_classes(same, (4, 4), lengths, (1, 1), by_keys)
    assert truth.shape[-1] > layout.COARSE_TILES.value
    assert torch.equal(listed_classes(build(same, (4, 4), lengths, by_keys=by_keys), truth.shape[-1]), truth)


def test_the_order_is_by_falling_work():
    rows = build(MASKS["documents"], (16, 16), ordered=True)
    for copy in rows.flatten(0, 1):
        order = copy[:, layout.ORDER.value].long()
        assert sorted(order.tolist()) == list(range(len(copy)))
        assert (copy[order, layout.ALL_TILES.value].diff() <= 0).all()


def test_a_frozen_mask_keeps_one_schedule_for_each_offset():
    frozen = (masks.documents(IDS, IDS) & masks.causal()).frozen()

    qkv = [torch.zeros(2, 2, LENGTH, 16, dtype=torch.bfloat16, device=DEVICE)] * 3

    def schedules_after(**options):
        attnloom.attention(*qkv, mask=frozen, backend="triton", **options)
        return list(frozen._memo.values())

    [first] = schedules_after()
    [same] = schedules_after(scale=0.3)
    assert same is first
    assert len(schedules_after(q_offset=1)) == 2
