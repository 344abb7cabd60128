"""Every back end against dense float64 attention: outputs, lse and all gradients."""

import functools
from types import SimpleNamespace

import pytest
import torch

import attnloom
from tests import oracle
from tests.conformance.cases import CASES
from tests.conformance.targets import HAS_GPU, TARGETS, differentiate, sampled

SAMPLED = sampled(TARGETS, {"triton": 0.35, "jax-portable": 0.2, "jax-tpu": 0.12})


@functools.lru_cache(maxsize=8)
def expected(case):
    """The truth, and what plain torch makes of the case in its own dtype."""
    arrays, cotangents = case.arrays()

    def dense(a):
        options = case.reference(a) if case.reference else case.options(a, torch)
        return oracle.attention(a.q, a.k, a.v, **options, layout=case.layout)

    wide = {name: x.double() if x.is_floating_point() else x for name, x in arrays.items()}
    plain = differentiate(dense, arrays, cotangents)
    if case.dtype.itemsize == 2:  # lse is computed in float32, so rounding the inputs is all that excuses it
        single = {name: x.float() if x.is_floating_point() else x for name, x in arrays.items()}
        plain["lse"] = dense(SimpleNamespace(**single))[1]
    return differentiate(dense, wide, cotangents), plain


def run(target, case, **more):
    try:
        return target.run(lambda a, xp: {**case.options(a, xp), "layout": case.layout, **more}, *case.arrays())
    except attnloom.UnsupportedError as refusal:
        if "cannot run this call" not in str(refusal) or (
            case.is_required and target.must_accept(case.dtype, *case.dims)
        ):
            raise
        pytest.skip(str(refusal))


def check(case, got):
    truth, plain = expected(case)
    assert got.keys() == truth.keys()
    for name in got:
        assert got[name].dtype == plain[name].dtype, name
        dtype, slack = (got[name].dtype, case.lse_slack * HAS_GPU) if name == "lse" else (case.dtype, 0.0)
        oracle.assert_as_good_as_plain(name, got[name], truth[name], plain[name], dtype, slack)


@pytest.mark.parametrize("target", SAMPLED, indirect=True)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_the_oracle(target, case):
    check(case, run(target, case))


@pytest.mark.parametrize("target", SAMPLED, indirect=True)
@pytest.mark.parametrize("name", ["gqa", "relative-bias-then-softcap", "learned-scalar-and-per-token"])
def test_deterministic_gives_the_same_bits(target, name):
    case = next(case for case in CASES if case.name == name)
    first, second = (run(target, case, deterministic=True) for _ in range(2))
    check(case, first)
    assert [name for name in first if not torch.equal(first[name], second[name])] == []
