"""Every route gives what the eager call gives. tests/sharding runs a sample of the cases on a mesh."""

import dataclasses
import math

import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests import oracle
from tests.conformance.cases import CASES
from tests.conformance.routes import ROUTES
from tests.conformance.targets import TorchTarget
from tests.conformance.test_cases import check, run
from tests.support import sample

LOWEST = [torch.finfo(torch.float32).min, -1e9]


def drawn():
    return [(route, case) for route in ROUTES[1:] for case in sample(CASES, 4, route)]


@pytest.mark.parametrize(("route", "case"), drawn(), ids=lambda x: getattr(x, "name", x))
def test_matches_the_oracle(route, case):
    target = TorchTarget(None, "cuda" if torch.cuda.is_available() else "cpu", route)
    check(case, run(target, case))


def padded_rows(target, lowest):
    """Of 32 rows, 16 have every score biased. Each row's weights sum to 1, and so dV sums to 32."""
    dtype, dim = (torch.bfloat16, 64) if target.backend == "hopper" else (torch.float32, 1)
    q, k, v = torch.randn(3, 1, 1, 32, dim, generator=torch.Generator().manual_seed(0)).to(dtype)
    arrays = {"q": q, "k": k, "v": v, "bias": torch.tensor([0.0, lowest]).repeat_interleave(16)}

    def options(a, xp):
        return {"score": lambda s, b, h, i, j: s + a.bias[i], "layout": "bhsd"}

    d_v = target.run(options, arrays, {"out": torch.ones_like(v)})["d_v"]
    assert d_v[..., 0].double().sum().item() == pytest.approx(32, rel=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("lowest", LOWEST)
def test_a_huge_bias_on_every_back_end(target, lowest):
    padded_rows(target, lowest)


@pytest.mark.parametrize("lowest", LOWEST)
@pytest.mark.parametrize("route", ROUTES[2:])
def test_a_huge_bias_by_every_route(torch_target, route, lowest):
    padded_rows(dataclasses.replace(torch_target, route=route), lowest)


def large_logits(target):
    generator = torch.Generator().manual_seed(0)
    dtype = torch.bfloat16 if target.backend == "hopper" else torch.float32
    q, k, v, d_out = (torch.randn(1, 2, length, 64, generator=generator).to(dtype) for length in (4, 70, 70, 4))
    got = target.run(lambda a, xp: {"layout": "bhsd"}, {"q": q * 1000, "k": k * 1000, "v": v}, {"out": d_out})
    v = v.double().requires_grad_()
    (truth,) = torch.autograd.grad(oracle.attention((q * 1000).double(), (k * 1000).double(), v)[0], v, d_out.double())
    oracle.assert_as_good_as_plain("d_v", got["d_v"], truth, truth, dtype)


def test_few_queries_with_large_logits_on_every_back_end(target):
    large_logits(target)


@pytest.mark.parametrize("route", ROUTES[2:])
def test_few_queries_with_large_logits_by_every_route(route):
    large_logits(TorchTarget("cpu", route=route))


@pytest.mark.parametrize("way", ["eager", "compiled", "func", "shared with a tensor"])
def test_a_large_numpy_capture_may_be_refilled_before_the_backward_pass(way):
    bias = np.random.default_rng(0).standard_normal((1025, 1025), np.float32)
    q, k, v = torch.randn(3, 1, 1, 1025, 8, generator=torch.Generator().manual_seed(0))
    forward_values, q = torch.tensor(bias), q.requires_grad_()
    (wanted,) = torch.autograd.grad(oracle.attention(q, k, v, score=lambda s, *_: s + forward_values)[0].sum(), q)

    def loss(q):
        captured = torch.from_numpy(bias) if way == "shared with a tensor" else bias
        return attnloom.attention(q, k, v, score=scores.bias(captured)).sum()

    if way == "func":
        value, pull_back = torch.func.vjp(loss, q)
    else:
        value = (torch.compile(loss, backend="aot_eager", fullgraph=True) if way == "compiled" else loss)(q)
    bias[:] = 0
    (found,) = pull_back(torch.ones(())) if way == "func" else torch.autograd.grad(value, q)
    torch.testing.assert_close(found, wanted)


def test_stock_variants_follow_their_arrays():
    q, k, v = torch.randn(3, 2, 2, 12, 8, generator=torch.Generator().manual_seed(0))
    ids, module = torch.arange(12) // 5, torch.nn.ParameterList([torch.randn(2, 7)])
    options = {"mask": masks.documents(ids), "score": scores.relative_bias(module[0])}

    def check_now():
        table, reach, rows = module[0].detach(), module[0].shape[1] // 2, ids.expand(2, 12)
        wanted = oracle.attention(
            *(x.double() for x in (q, k, v)),
            mask=lambda b, h, i, j: rows[b, i] == rows[b, j],
            score=lambda s, b, h, i, j: s + table[h, (j - i).clamp(-reach, reach) + reach],
        )[0]
        torch.testing.assert_close(attnloom.attention(q, k, v, **options), wanted.float())

    check_now()
    ids.resize_(2, 12).copy_(torch.arange(24).view(2, 12) // 7)
    check_now()
    module[0].data = torch.randn(2, 19)
    check_now()
    module.to(torch.bfloat16)
    check_now()


@pytest.mark.parametrize("name", ["q", "strided k", "sinks", "bias", "frozen mask", "at the backward pass"])
def test_a_tensor_whose_memory_was_freed_raises(name):
    arrays = {"q": torch.randn(1, 2, 9, 8), "sinks": torch.randn(2), "bias": torch.randn(1100, 1100)}
    arrays |= {"strided k": torch.randn(1, 2, 8, 9).mT, "frozen mask": torch.arange(9)}
    arrays["at the backward pass"] = v = torch.randn(1, 2, 9, 8, requires_grad=True)

    def attend():
        return attnloom.attention(
            *(arrays["q"], arrays["strided k"], v),
            mask=masks.documents(arrays["frozen mask"]).frozen(),
            score=lambda s, b, h, i, j: s + arrays["bias"][i, j],
            sinks=arrays["sinks"],
        )

    action = attend().sum().backward if name == "at the backward pass" else attend
    arrays[name].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="memory has been freed"):
        action()


def test_any_head_dim():
    for dim, v_dim in (1024, 600), (0, 3), (3, 0):
        q, k, v = (torch.randn(1, 2, 5, size, requires_grad=True) for size in (dim, dim, v_dim))
        found, wanted = attnloom.attention(q, k, v), oracle.attention(q, k, v, scale=1 / math.sqrt(dim or 1))[0]
        torch.testing.assert_close(found, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (found, wanted)))
