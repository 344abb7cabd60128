"""What functions mean, as every back end computes it: dtypes, gradients, and random operations."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import attnloom
from tests import oracle
from tests.conformance.cases import F16, F32
from tests.conformance.targets import HAS_GPU, TORCH_TARGETS
from tests.properties.test_back_ends import compare
from tests.properties.test_meaning import disagreements, is_defined, native, scalar_case, scalar_cases

NAN, INF = 12345.0, 54321.0  # what a score shows in their place
slow_to_interpret = pytest.mark.parametrize(
    "torch_target",
    [
        pytest.param(*x.values, id=x.id, marks=pytest.mark.long) if x.id == "triton" and not HAS_GPU else x
        for x in TORCH_TARGETS
    ],
    indirect=True,
)


def per_head(functions):
    """One kernel for several functions: head `n` takes function `n`."""

    def function(*args):
        result = functions[0](*args)
        for number, other in enumerate(functions[1:], 1):
            result = torch.where(args[-3] == number, other(*args), result)
        return result

    return function


@slow_to_interpret
def test_emitters_agree_with_torch_on_edge_values(torch_target, seeds):
    """With one key and no product, lse is the score. Each query is one pair of values, which compiles quickly."""
    if torch_target.backend == "hopper":
        pytest.skip("it shares Triton's emitter, and lse here would not be exact")
    everything, count = scalar_cases("torch"), 12
    random.Random(seeds(1)[0]).shuffle(everything)
    for first in range(0, min(len(seeds(1)) * count, len(everything)), count):
        cases = [scalar_case(*x) for x in everything[first : first + count]]
        size = len(cases[0].rows)

        def shown(case, size=size):
            rows, columns = (native("torch", x).to(torch_target.device) for x in (case.rows, case.columns))

            def score(s, b, h, i, j):
                x = case.function((rows, columns))(s, b, h, i // size, i % size).float()
                return torch.nan_to_num(x, NAN, INF, -INF)

            return score

        q = torch.zeros(1, len(cases), size * size, 16, device=torch_target.device)
        options = {"score": per_head([*map(shown, cases)]), "q_offset": 0, "backend": torch_target.backend}
        lse = attnloom.attention(q, q[:, :, :1], q[:, :, :1], **options, return_lse=True)[1]
        for case, got in zip(cases, lse[0].cpu().numpy(), strict=True):
            with np.errstate(over="ignore"):
                wanted = np.nan_to_num(case.wanted()[0].astype(np.float32), nan=NAN, posinf=INF, neginf=-INF)
            is_fair = is_defined(case) & (abs(wanted) < 1e38)
            assert not disagreements(case, got.reshape(size, size), wanted, 3e-5, is_fair)


TIMES = 1.7e9 + 10 * torch.arange(32, dtype=torch.float64)
MASKS = [
    lambda a, i, j: a.times[i] - a.times[j] < 60,
    lambda a, i, j: (a.times[i] + j) % 60.1 < a.times[j] - 1700000100.25,
    lambda a, i, j: ((i + j) * 1103515245).to(torch.int32) >= 0,
    lambda a, i, j: (i * j * 37).to(torch.uint8) > (j * 20).char(),
    lambda a, i, j: (j + 256.0).to(torch.bfloat16) == i + 256.0,
    lambda a, i, j: (j * 0.5 + 2048).half() <= i + 2048.0,
    lambda a, i, j: (j * 1.5).to(torch.float8_e4m3fn).float() <= (i * 1.25).to(torch.float8_e5m2).float(),
    lambda a, i, j: ~a.octets[j] > i * 8,
    lambda a, i, j: ~(a.octets[j] & a.octets[i] | 1) > 200,
    lambda a, i, j: (a.tenths[j] == 0.1) | (a.tenths[i] > 0.3) & (j < 9),
    lambda a, i, j: 0.7 * i - j >= 0,
    lambda a, i, j: (10.0 ** (i % 8)).long() == 10 ** (j % 8),
    lambda a, i, j: (torch.log(abs(i - j) + 1.0) / math.log(3)).long() % 2 == 0,
    lambda a, i, j: (torch.sin(a.times[j]) > 0) ^ (torch.erf(torch.tanh((a.times[i] - 1.7e9) / 99)) > 0.6),
]


def visible(target, masks, arrays):
    """Which keys each query sees: with no scores and one-hot values, the output is not zero there."""
    q = torch.zeros(1, len(masks), 32, 64, dtype=F16 if target.backend == "hopper" else F32, device=target.device)
    v = torch.eye(32, 64).to(q).expand_as(q)
    mask = per_head([lambda b, h, i, j, mask=mask: mask(arrays, i, j) for mask in masks])
    return attnloom.attention(q, q, v, mask=mask, backend=target.backend)[0, :, :, :32].cpu() > 0


class Arrays:
    def __init__(self, device):
        self.times = TIMES.to(device)
        self.octets = (torch.arange(32) * 37 % 256).to(device, torch.uint8)
        self.tenths = (torch.arange(32) % 5 / 10).to(device, torch.bfloat16)


@slow_to_interpret
def test_masks_keep_their_dtypes(torch_target):
    i, j = torch.arange(32)[:, None], torch.arange(32)
    for number, got in enumerate(visible(torch_target, MASKS, Arrays(torch_target.device))):
        assert torch.equal(got, MASKS[number](Arrays("cpu"), i, j).expand(32, 32)), number


def test_a_forgetting_gate_cancels_in_float64(target):
    """The sums are so large that float32 could not tell neighbours apart. A NumPy table is float64 from JAX too."""
    gates = np.log(np.random.default_rng(0).uniform(0.5, 1, 40))
    total, small = attnloom.table(gates.cumsum() - 3e7), torch.tensor(gates.cumsum())
    dtype = F16 if target.backend == "hopper" else F32
    arrays = {name: torch.randn(1, 1, 40, 64).to(dtype) for name in "qkv"}
    options = {"mask": lambda b, h, i, j: j <= i, "score": lambda s, b, h, i, j: s + total[i] - total[j]}
    got = target.run(lambda a, xp: options | {"layout": "bhsd"}, arrays, {"out": torch.ones(1, 1, 40, 64)})["out"]
    wanted = oracle.attention(
        *(x.double() for x in arrays.values()),
        mask=options["mask"],
        score=lambda s, b, h, i, j: s + small[i] - small[j],
    )[0]
    torch.testing.assert_close(got, wanted.to(dtype), **({"atol": 2e-3, "rtol": 2e-3} if dtype == F16 else {}))


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, width):
        ctx.save_for_backward(x)
        steps = torch.round(x * 4)
        ctx.mark_non_differentiable(steps)
        return (torch.round(x * 4) / 4 + x) * width, steps

    @staticmethod
    def backward(ctx, gradient, _):
        (x,) = ctx.saved_tensors
        passed = gradient.clone()
        passed.masked_fill_(x.abs() > 1, 0)
        return passed * 3, None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse = Reverse.apply


def with_own_gradients(a):
    def score(s, b, h, i, j):
        with torch.no_grad():
            gate = torch.sigmoid(a.gate[h] + s)
        rounded, steps = RoundThrough.apply(a.bias[j], 0.5)
        own = rounded + steps / 9 + a.gate[h].detach() * a.bias[i] * j / 99
        return reverse(s) * gate + own + torch.sqrt(F.relu(a.bias[i] + a.gate[h] + j % 3 - 1))

    return {"score": score}


def with_short_axes(a):
    def score(s, b, h, i, j):
        x, y = a.spots[i], a.spots[j]
        hidden = torch.tanh(F.linear(x - y, a.weight) + s[..., None])
        return s + (x * y).sum(-1) / 9 - (x - y).norm(dim=-1) + hidden.amax(-1) + torch.isin(i - j, a.marks)

    return {"score": score}


@slow_to_interpret
@pytest.mark.parametrize("options", [with_own_gradients, with_short_axes])
def test_gradients_mean_what_they_do_in_torch(torch_target, options):
    torch.manual_seed(0)
    dtype = F16 if torch_target.backend == "hopper" else F32
    arrays = {name: torch.randn(1, 2, 37, 64).to(dtype) for name in "qkv"}
    arrays |= {"gate": torch.randn(2), "bias": torch.randn(37), "spots": torch.randn(37, 12)}
    arrays |= {"weight": torch.randn(3, 12) / 4, "marks": torch.arange(-20, 20, 3)}
    compare(torch_target, {name: x.to(torch_target.device) for name, x in arrays.items()}, options, options, dtype, "")
