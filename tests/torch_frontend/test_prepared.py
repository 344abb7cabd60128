"""A call is checked once for its structure, so any difference that matters must be noticed."""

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
from attnloom.backends.prepared import Structure
from tests.support import forget_choices
from tests.torch_frontend.support import dense, gradients, operands


def attend(q, k, v):
    return attnloom.attention(q, k, v, mask=masks.causal())


@pytest.fixture
def warm():
    qkv = [x.detach() for x in operands(20)[:3]]
    forget_choices()
    attend(*qkv)
    return qkv


@contextlib.contextmanager
def checks():
    with mock.patch.object(Structure, "problem", autospec=True, side_effect=Structure.problem) as prepare:
        yield prepare


CHANGES = {  # and whether each changes the structure
    "values": (lambda x: x + 1, False),
    "strides": (lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), False),
    "length": (lambda x: x[:, :, :19], False),
    "lazy negation": (lambda x: x._neg_view(), False),
    "alignment": (lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape), True),
    "heads": (lambda x: x[:, :3], True),
    "dtype": (lambda x: x.double(), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_a_new_structure_is_checked_again(warm, name):
    change, is_new = CHANGES[name]
    others = [change(x) for x in warm]
    with checks() as prepare:
        assert_close(attend(*others), dense(*others, mask=masks.causal()))
    assert prepare.called is is_new


def test_a_wrong_length_raises_after_a_right_one(warm):
    q, k, v = warm
    with pytest.raises(ValueError, match="same length"):
        attend(q, k, v[:, :, :19])
    with pytest.raises(ValueError, match="q_offset=1"):
        attend(q[:, :, :19], k, v)


def test_generation_binds_each_length_offset_and_seed():
    q, k, v = (x.detach() for x in operands(90)[:3])
    forget_choices()
    with checks() as prepare:
        for length in range(40, 90):
            qkv = q[:, :, :1], k[:, :, :length], v[:, :, :length]
            options = {"mask": masks.sliding_window(length - 30), "q_offset": length - 1}
            assert_close(attnloom.attention(*qkv, **options), dense(*qkv, **options))
        outs = [attnloom.attention(q, k, v, dropout=0.5, seed=3**power) for power in (1, 20, 39, 1)]
    assert prepare.call_count == 2
    assert [torch.equal(outs[0], out) for out in outs] == [True, False, False, True]


def test_the_sign_of_a_zero_is_noticed(warm):
    def attend(zero):
        return attnloom.attention(*warm, score=lambda s, b, h, i, j: s * torch.tanh((j + 1) / zero))

    assert_close(attend(0.0), dense(*warm))
    assert_close(attend(-0.0), dense(-warm[0], *warm[1:]))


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


def test_the_backward_pass_takes_other_strides_back():
    qkv = operands(20)[:3]
    expected = torch.autograd.grad(dense(*qkv, mask=masks.causal()).sum(), qkv)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().mT.contiguous().mT, lambda x: x):
        offloaded = attend(*qkv)
    for out in attend(*qkv), offloaded:
        assert_close(torch.autograd.grad(out.sum(), qkv), expected)


def test_a_frozen_mask_can_be_copied_after_use():
    qkv, mask = operands(20)[:3], masks.documents(torch.arange(20) // 7).frozen()
    expected = gradients(attnloom.attention(*qkv, mask=mask), qkv)
    for copied in copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert_close(gradients(attnloom.attention(*qkv, mask=copied), qkv), expected)


@pytest.mark.parametrize("in_inference_mode", [False, True])
def test_gradients_use_the_forward_values_beside_a_frozen_mask(in_inference_mode):
    qkv, ids, bias = operands(20)[:3], torch.arange(20) // 7, torch.linspace(-1, 1, 40)[::2]
    with torch.inference_mode(in_inference_mode):
        options = {"mask": masks.documents(ids).frozen(), "score": lambda s, b, h, q_idx, kv_idx: s + bias[kv_idx]}
    expected = torch.autograd.grad(dense(*qkv, **options).sum(), qkv)
    out = attnloom.attention(*qkv, **options)
    ids.zero_(), bias.zero_()
    assert_close(torch.autograd.grad(out.sum(), qkv), expected)


def test_an_output_that_was_freed_before_the_backward_pass_raises():
    q = torch.randn(1, 2, 16, 64, requires_grad=True)
    out = attnloom.attention(q, q, q)
    out.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="has been freed"):
        out.backward(torch.ones_like(q))
