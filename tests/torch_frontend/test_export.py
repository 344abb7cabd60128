"""Exported models: the eager result bit for bit, at new lengths and in a fresh process."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import attnloom
from attnloom import masks, scores
from tests.torch_frontend.support import assert_same, operands

WIDTHS = np.array([20, 3, 5, 7, 11, 13])


class Model(torch.nn.Module):
    """Its lengths come from a shape, from a tensor's values, and from data that decides a shape."""

    def __init__(self, widths=WIDTHS):
        super().__init__()
        self.widths = widths
        self.slopes = torch.nn.Parameter(torch.linspace(0.1, 0.6, 6))

    def forward(self, q, k, v, ids):
        length, used = q.shape[2], (ids >= 0).sum()
        first = attnloom.attention(
            q,
            k,
            v,
            mask=masks.documents(ids) & masks.sliding_window(length // 2 + 1) & masks.padding(used),
            score=[scores.softcap(7.3), lambda s, b, h, i, j: s + self.slopes[h] * (j - i) * (2 / length)],
            sinks=self.slopes,
            scale=0.3,
        )
        kept = (ids != 1).nonzero()[:, 0]
        k, v = k.index_select(2, kept), v.index_select(2, kept)
        second = attnloom.attention(
            q,
            k,
            v,
            mask=masks.causal(),
            score=lambda s, b, h, i, j: torch.where(i - j < attnloom.table(self.widths)[h], s, -torch.inf),
            q_offset=k.shape[2] - length,
        )
        return first, second, attnloom.attention(q, q, q, q_offset=used, kv_offset=used), attnloom.attention(q, k, v)


def inputs(length, dtype=torch.float32):
    q, k, v, _, ids = (x.detach() for x in operands(length, dtype))
    return q, k, v, ids


def exported(model, args, strict=False):
    length = Dim("length", min=4, max=4096)
    shapes = {2: length}, {2: length}, {2: length}, {0: length}
    return torch.export.export(model, args, dynamic_shapes=shapes, strict=strict)


def run_fresh(code, *args):
    done = subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("strict", [False, True])
def test_export_is_eager_bit_for_bit_and_trains(strict):
    model = Model(WIDTHS.tolist() if strict else WIDTHS)  # a strict export loses any NumPy array's values
    module = exported(model, inputs(19, torch.bfloat16), strict).module()
    q, k, v, ids = inputs(150, torch.bfloat16)
    q.requires_grad_()
    for got, expected in zip(module(q, k, v, ids), model(q, k, v, ids), strict=True):
        assert torch.equal(got, expected)
        assert_same(got, expected, [q], 0.01)


def test_transforms_of_an_exported_model_are_not_silently_zero():
    module, model, (q, *rest) = exported(Model(), inputs(19)).module(), Model(), inputs(12)
    for transform in (
        lambda f: torch.func.jvp(lambda q: f(q, *rest)[0], (q,), (q.cos(),)),
        lambda f: torch.func.grad(lambda q: f(q, *rest)[0].sum())(q),
    ):
        assert_close(transform(module), transform(model))


def check_packages(model, example, args, tmp_path):
    program = exported(model, example)
    torch.export.save(program, tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "package.pt2"))
    with torch.no_grad():
        torch.save((args, model(*args)), tmp_path / "expected.pt")
    code = """
import sys, attnloom
assert "torch" not in sys.modules
import torch, torch._inductor
args, expected = torch.load(sys.argv[1] + "/expected.pt")
saved = torch.export.load(sys.argv[1] + "/model.pt2").module()
for model in saved, torch._inductor.aoti_load_package(sys.argv[1] + "/package.pt2"):
    torch.testing.assert_close(tuple(model(*args)), expected, atol=0, rtol=0)
"""
    run_fresh(code, tmp_path)


@pytest.mark.long
def test_saved_and_compiled_packages_in_a_fresh_process(tmp_path):
    check_packages(Model(), inputs(19), inputs(150), tmp_path)


def test_importing_after_torch_registers_the_operator_and_leaves_dynamo_alone():
    code = """
import sys, torch, attnloom, attnloom.compat
q = torch.ones(1, 1, 2, 2, requires_grad=True)
assert torch.ops.attnloom.attention.default
attnloom.compat.scaled_dot_product_attention(q, q, q).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    run_fresh(code)
