"""A call that is like a recent one skips its checks, so any difference must be noticed."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import attnloom
from attnloom import masks
from attnloom.frontends.base import Frontend
from attnloom.frontends.torch import recent
from attnloom.frontends.torch.replay import Tape
from tests.torch_frontend.support import dense, gradients, operands


def attend(q, k, v):
    return attnloom.attention(q, k, v, mask=masks.causal())


@pytest.fixture
def warm():
    qkv = [x.detach() for x in operands(20)[:3]]
    attend(*qkv)
    return qkv


@contextlib.contextmanager
def checks():
    with mock.patch.object(Frontend, "prepare", autospec=True, side_effect=Frontend.prepare) as prepare:
        yield prepare


def test_new_tensors_of_the_same_form_skip_the_checks(warm):
    others = [x + 1 for x in warm]
    with checks() as prepare:
        assert_close(attend(*others), dense(*others, mask=masks.causal()))
    assert not prepare.called


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x[:1],
        lambda x: x.double(),
        lambda x: x._neg_view(),
    ],
    ids=["strides", "alignment", "shape", "dtype", "lazy negation"],
)
def test_another_form_is_checked(warm, change):
    others = [change(x) for x in warm]
    with checks() as prepare:
        assert_close(attend(*others), dense(*others, mask=masks.causal()))
    assert prepare.called


def test_modes_and_settings_are_noticed(warm):
    q, k, v = warm
    with torch.autocast("cpu", torch.bfloat16):
        assert attend(q, k, v).dtype is torch.bfloat16
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert type(attend(q, k, v)) is not torch.Tensor
    assert "attnloom.attention" in make_fx(attend)(q, k, v).code
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(attend(forward_ad.make_dual(q, q.cos()), k, v)).tangent.any()
    assert attend(q.requires_grad_(), k, v).requires_grad
    torch.use_deterministic_algorithms(True)
    try:
        with checks() as prepare:
            attend(q, k, v)
    finally:
        torch.use_deterministic_algorithms(False)
    assert prepare.called


def test_it_works_without_torchs_guards(warm):
    recent.forget()
    with mock.patch.object(recent, "likeness", return_value=None):
        assert torch.equal(attend(*warm), attend(*warm))


def test_the_backward_pass_skips_the_checks_unless_it_gets_other_tensors_back():
    qkv = operands(20)[:3]
    expected = torch.autograd.grad(dense(*qkv, mask=masks.causal()).sum(), qkv)
    plain = attend(*qkv)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().mT.contiguous().mT, lambda x: x):
        offloaded = attend(*qkv)
    for out, is_checked in (plain, False), (offloaded, True):
        with checks() as prepare:
            assert_close(torch.autograd.grad(out.sum(), qkv), expected)
        assert prepare.called is is_checked


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_backward_pass_is_replayed_on_new_values_alone(is_frozen):
    frozen = masks.documents(torch.arange(20) // 7).frozen()

    def step(length, learns=True, change=lambda x: x):
        qkv, bias = operands(20)[:3], torch.randn(20, requires_grad=learns)
        mask = frozen if is_frozen else masks.documents(torch.arange(20) // length)
        options = {"mask": mask, "score": lambda s, b, h, q_idx, kv_idx: s + bias[kv_idx]}
        out, leaves = attnloom.attention(*qkv, **options), [*qkv, bias][: 3 + learns]
        cotangent = change(torch.randn_like(out))
        with mock.patch.object(Tape, "run", autospec=True, side_effect=Tape.run) as run:
            found = torch.autograd.grad(out, leaves, cotangent)
        assert_close(found, torch.autograd.grad(dense(*qkv, **options), leaves, cotangent))
        return not run.called

    recent.forget()
    assert [step(3), step(5), step(7, learns=False), step(9)] == [False, True, False, True]
    assert not step(4, change=lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))


def test_a_frozen_mask_can_be_copied_after_use():
    qkv, mask = operands(20)[:3], masks.documents(torch.arange(20) // 7).frozen()
    expected = gradients(attnloom.attention(*qkv, mask=mask), qkv)
    for twin in copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert_close(gradients(attnloom.attention(*qkv, mask=twin), qkv), expected)


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_gradients_use_the_forward_values_beside_a_frozen_mask(in_inference_mode):
    qkv, ids, bias = operands(20)[:3], torch.arange(20) // 7, torch.linspace(-1, 1, 40)[::2]
    with torch.inference_mode(in_inference_mode):
        options = {"mask": masks.documents(ids).frozen(), "score": lambda s, b, h, q_idx, kv_idx: s + bias[kv_idx]}
    expected = torch.autograd.grad(dense(*qkv, **options).sum(), qkv)
    out = attnloom.attention(*qkv, **options)
    ids.zero_(), bias.zero_()
    assert_close(torch.autograd.grad(out.sum(), qkv), expected)
