"""The backward pass in one kernel, which `hopper` chooses. Without a card it runs in the interpreter."""

from dataclasses import replace

import pytest
import torch

from attnloom.backends.gpu.hopper.bias import shared_read
from attnloom.backends.gpu.triton.attention import Attention
from attnloom.backends.gpu.triton.one_tile import is_one_tile, one_tile_launch
from tests.conformance.cases import F16, Case, causal
from tests.conformance.targets import TorchTarget
from tests.conformance.test_cases import check, run
from tests.gpu.support import DEVICE
from tests.support import forget_choices

WINDOWS = Case(
    "learned-bias",
    lambda a, xp: {"score": lambda s, b, h, i, j: s + a.bias[h, i, j], "mask": lambda b, h, i, j: (i + j + b) % 5 > 0},
    captures=lambda case: {"bias": torch.randn(2, 49, 49)},
    **{"lengths": (49, 49), "dims": (32, 32), "batches": (7, 7), "dtype": F16},
)
DROPOUT = Case("dropout", lambda a, xp: {"dropout": 0.2, "seed": 1}, lengths=(60, 37), dims=(40, 24))
CASES = [
    WINDOWS,
    DROPOUT,
    replace(
        DROPOUT,
        name="empty-rows",
        options=lambda a, xp: {"mask": causal, "q_offset": -20, "score": lambda s, b, h, i, j: 5 * xp.tanh(s / 5)},
        lse_slack=5 * 2**-11,
    ),
]


@pytest.fixture
def target(triton_runs, monkeypatch):
    def backward(self, given):
        problem, chip = self._problem, self._chip
        assert is_one_tile(problem, chip, given.slots)
        return one_tile_launch(problem, chip, given, shared_read(problem)).load()

    monkeypatch.setattr(Attention, "backward", backward)
    forget_choices()
    yield TorchTarget("triton", DEVICE)
    forget_choices()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_the_oracle(target, case):
    check(case, run(target, case))


def test_a_bias_gets_its_gradient_in_fixed_point(target):
    check(WINDOWS, run(target, WINDOWS, deterministic=True))


def test_a_mask_may_compute_with_the_batch_entry(target):
    """That is a loop's counter here."""
    case = replace(
        WINDOWS, options=lambda a, xp: WINDOWS.options(a, xp) | {"mask": lambda b, h, i, j: j <= i + b * 2**32}
    )
    check(case, run(target, case))
