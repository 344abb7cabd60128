"""The results of generated code at the edges, and what does and does not make new code."""

import math

import numpy as np
import pytest
import torch
import triton.language as tl

import attnloom
from attnloom import masks, scores
from attnloom.backends.gpu.chips import KNOWN, chip_of
from attnloom.backends.gpu.compiler import compilations
from attnloom.backends.gpu.emitter import Code, Module
from attnloom.backends.gpu.operations import jit
from attnloom.backends.gpu.program import Program
from attnloom.backends.gpu.variant import variant_code
from attnloom.expr.nodes import Array, Op, Type, apply, const, make
from tests import oracle
from tests.gpu.support import DEVICE, normal, problem_of, run

pytestmark = pytest.mark.usefixtures("triton_runs")


@jit
def _on_every_pair(values, results, CODE: tl.constexpr):
    row, column = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    found = CODE.evaluate(tl.load(values + row), tl.load(values + column))
    for i in tl.static_range(len(found)):
        tl.store(results + i * 256 + row * 16 + column, found[i])


def evaluate(values, dtype, build):
    """`build(a, b)` gives nodes; the result holds each on every pair of the 16 values."""
    kind = Type.INT if "int" in dtype else Type.FLOAT
    a, b = (make(Op.LOAD, kind, (const(0),), Array(slot, dtype)) for slot in (0, 1))
    roots, module = build(a, b), Module()
    body = module.function("evaluate", "a, b", {a: "a", b: "b"})
    body.returns(*map(body.value, roots))
    frontend, problem, _ = problem_of(1, 1)
    program = Program(chip_of(problem.device))
    results = program.output((len(roots), 16, 16), "int64" if kind is Type.INT else dtype)
    program.call(_on_every_pair, (1,), program.input(dtype), results, Code(module))
    return run(frontend, program.finish(), [torch.tensor(values, dtype=getattr(torch, dtype), device=DEVICE)])[0].cpu()


@pytest.mark.parametrize("bits", [32, 64])
def test_integers_follow_python(bits):
    top = 2 ** (bits - 1)
    values = [-top, -top + 1, -1000, -7, -3, -2, -1, 0, 1, 2, 3, 7, 63, 1000, top - 2, top - 1]
    rules = [
        lambda a, b: a // b if b else 0,
        lambda a, b: a % b if b else 0,
        lambda a, b: a * b - a,
        lambda a, b: abs(a) + ~b,
        lambda a, b: a >> (b & 63),
        lambda a, b: a << (b & 63),
    ]
    found = evaluate(
        values,
        f"int{bits}",
        lambda a, b: [a // b, a % b, a * b - a, abs(a) + ~b, a >> (b & 63), apply(Op.SHL, a, b & 63)],
    )
    wanted = [[[(rule(a, b) + 2**63) % 2**64 - 2**63 for b in values] for a in values] for rule in rules]
    assert found.tolist() == wanted


def test_floats_keep_their_accuracy_and_their_nans():
    values = [-math.inf, -90, -3, -0.7, -0.6, -1e-3, 0, 1e-20, 1e-4, 0.3, 0.625, 1, 9, 1e30, math.inf, math.nan]
    found = evaluate(
        values, "float32", lambda a, b: [apply(Op.TANH, a), apply(Op.MIN, a, b), apply(Op.MAX, a, b), a / b]
    )
    a, b = np.meshgrid(np.float32(values), np.float32(values), indexing="ij")
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, [np.tanh(a), np.minimum(a, b), np.maximum(a, b), a / b], 5e-7, 1e-37)


def test_sines_are_accurate_at_large_angles():
    values = [-math.inf, -1e7, -4.7, -math.pi, -1.5, -1e-3, 0, 1e-20, 0.3, math.pi / 2, 2, 3, 22, 355, 2**20, math.nan]
    found = evaluate(values, "float32", lambda a, b: [apply(op, a + b) for op in (Op.SIN, Op.COS)])
    with np.errstate(all="ignore"):
        angles = np.float64(np.add.outer(np.float32(values), np.float32(values)))
        np.testing.assert_allclose(found, [np.sin(angles), np.cos(angles)], 5e-7, 1e-8)


@pytest.mark.parametrize(
    ("chip", "dtype", "is_approximate"),
    [("sm_90", torch.bfloat16, True), ("sm_90", torch.float32, False), ("gfx942", torch.bfloat16, False)],
)
def test_softcap_is_one_multiplication_and_one_tanh(chip, dtype, is_approximate):
    code = variant_code(problem_of(1, 1, dtype=dtype, score=scores.softcap(30.0))[1], KNOWN[chip])
    _, product, tanh, *_ = code.source.split("def score(")[1].splitlines()[1:]
    assert code.is_bounded
    assert product.endswith(" * dots")
    assert tanh.split(" = ")[1].startswith("approximate_tanh(" if is_approximate else "tanh(")


@pytest.mark.parametrize("cap", [-3.0, 0.0])
def test_a_folded_cap_may_have_any_sign(cap):
    def score(s, b, h, i, j):
        return cap * torch.tanh(s / 2)

    def causal(b, h, i, j):
        return j <= i

    arrays = normal(3, 1, 1, 40, 16, dtype=torch.float32)
    found = attnloom.attention(*arrays, mask=causal, score=score, backend="triton")
    torch.testing.assert_close(found.cpu(), oracle.attention(*arrays.cpu(), mask=causal, score=score)[0])


def test_gradients_are_right_beside_the_lowest_finite_score():
    """All the scores round to the same number, whose lse cannot hold the log of their count."""
    q, k, v = (x.requires_grad_() for x in normal(3, 1, 1, 32, 16, dtype=torch.float32))
    lowest = torch.finfo(torch.float32).min
    out = attnloom.attention(q, k, v, score=lambda s, *_: s + lowest, backend="triton")
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.ones_like(v))


def test_lengths_and_numbers_compile_nothing():
    def step(length, batch, heads, window, cap):
        q, k, v = (x.requires_grad_() for x in normal(3, batch, heads, length, 16))
        mask = masks.documents(torch.arange(length, device=DEVICE) // window) & masks.sliding_window(window)
        attnloom.attention(q, k, v, mask=mask, score=scores.softcap(cap), backend="triton").sum().backward()

    before = compilations()
    step(64, 2, 2, 16, 30.0)
    after = compilations()
    step(77, 1, 3, 5, 1.0)
    step(1, 1, 1, 1, 2.5)
    assert compilations() == after > before
