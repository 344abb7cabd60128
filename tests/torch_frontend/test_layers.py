"""A model's later layers replay the launches of its first, so any difference between them must be noticed."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import attnloom.transformers
from attnloom import masks, scores
from attnloom.frontends.torch.replay import Tape
from tests.gpu.support import needs_gpu

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LENGTH = 200


class Model:
    """The mask of one forward pass, and attention under it, both as a layer asks for it and by the public call."""

    def __init__(self, device):
        self.device, self.dtype = device, torch.bfloat16 if device == "cuda" else torch.float32
        padding = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [70]], device=device)
        make = transformers.AttentionMaskInterface()["attnloom"]
        self.rule = make(2, LENGTH, LENGTH, mask_function=lambda b, h, i, j: j <= i, attention_mask=padding)
        self.mask = masks.Mask(lambda b, h, i, j: (j <= i) & padding[b, j])

    def operands(self):
        shapes = ((2, LENGTH, heads, 64) for heads in (4, 2, 2))
        return [torch.randn(shape, dtype=self.dtype, device=self.device).transpose(1, 2) for shape in shapes]

    def layer(self, q, k, v, **options):
        return transformers.AttentionInterface()["attnloom"](None, q, k, v, self.rule, **options)[0]

    def public(self, q, k, v, scaling=None, softcap=None):
        score = None if softcap is None else scores.softcap(softcap)
        return attnloom.attention(q, k, v, mask=self.mask, score=score, scale=scaling).transpose(1, 2)

    def check(self, qkv, cotangent=None, **options):
        leaves = [x.detach().requires_grad_() for x in qkv]
        outs = [attend(*leaves, **options) for attend in (self.layer, self.public)]
        cotangent = torch.randn_like(outs[0]) if cotangent is None else cotangent
        gradients = [torch.autograd.grad(out, leaves, cotangent) for out in outs]
        assert_close(*outs)
        assert_close(*gradients, **({"atol": 1e-2, "rtol": 2e-2} if self.device == "cuda" else {}))  # dQ's order


@pytest.fixture(params=DEVICES)
def warm(request):
    model = Model(request.param)
    model.check(model.operands())
    return model


def test_later_layers_replay_both_passes(warm):
    with mock.patch.object(Tape, "run", side_effect=AssertionError("a layer went the long way")):
        warm.check(warm.operands())


CHANGES = {
    "strides": lambda x: x.contiguous(),
    "last stride": lambda x: x.mT.contiguous().mT,
    "alignment": lambda x: x.new_empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x),
    "dim": lambda x: x[..., :32],
    "negated": lambda x: x._neg_view(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_tensors(warm, change):
    warm.check([*map(CHANGES[change], warm.operands())])
    warm.check(warm.operands())


@pytest.mark.parametrize("change", ["last stride", "alignment", "negated"])
def test_other_cotangents(warm, change):
    qkv = warm.operands()
    warm.check(qkv, CHANGES[change](torch.randn_like(qkv[0].transpose(1, 2))))
    warm.check(qkv)


def test_other_numbers(warm):
    cap = torch.tensor(2.0, device=warm.device)
    for options in {"scaling": 0.3}, {"softcap": 1.0}, {"softcap": 3.0}, {"softcap": cap}, {}:
        warm.check(warm.operands(), **options)


@pytest.mark.parametrize("device", DEVICES)
def test_a_first_layer_whose_keys_are_its_values(device):
    model = Model(device)
    q, k, v = model.operands()
    model.check([q, k, k])
    model.check([q, k, v])


def test_the_mask_can_be_copied_after_use(warm):
    warm.rule = copy.deepcopy(warm.rule)
    warm.check(warm.operands())


def test_second_derivatives(warm):
    q, k, v = warm.operands()

    def second(attend):
        leaf = q.detach().requires_grad_()
        (first,) = torch.autograd.grad(attend(leaf, k, v).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)[0].float()

    got, wanted = second(warm.layer), second(warm.public)
    assert (got - wanted).norm() < 4 * torch.finfo(warm.dtype).eps * wanted.norm()


@pytest.mark.parametrize("device", DEVICES[1:])
def test_another_stream_and_a_graph(device):
    model, stream, graph = Model(device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    qkv = model.operands()
    expected = model.layer(*qkv)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10_000_000)
        beside = model.layer(*(x.clone() for x in qkv))
    with torch.cuda.graph(graph, stream=stream):
        replayed = model.layer(*qkv)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(beside, expected) and torch.equal(replayed, expected)
