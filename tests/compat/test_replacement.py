"""replace_sdpa, against torch with the same mask as an array."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attnloom import UnsupportedError, masks
from attnloom.compat import replace_sdpa
from tests.compat.marks import DEVICES, NEEDS_GPU
from tests.compat.support import WithArray
from tests.torch_frontend.support import Compiled, assert_same, gradients, normal

NEAR = masks.band(2, 2)


def near(q_len=9, kv_len=9, reach=2):
    return (torch.arange(kv_len - q_len, kv_len)[:, None] - torch.arange(kv_len)).abs() <= reach


def test_the_mask_and_score_join_the_calls_own_with_the_ends_lined_up():
    q, k, bias = normal(2, 4, 9, 8), normal(2, 2, 11, 8), normal(4, 9, 11)
    with replace_sdpa(mask=NEAR, score=lambda score, b, h, i, j: 2 * score):
        got = sdpa(q, k, k, bias, is_causal=True, enable_gqa=True)
    visible = near(9, 11) & torch.ones(9, 11).tril().bool()
    assert_same(got, sdpa(2 * q, k, k, 2 * bias + visible.log(), enable_gqa=True), (q, k, bias))


def test_it_holds_for_one_thread_and_the_innermost_wins():
    q, seen = torch.randn(2, 4, 9, 8), []
    plain = sdpa(q, q, q)
    with pytest.raises(KeyError), replace_sdpa(mask=NEAR, where=lambda q, k: q.shape[1] == 4):
        thread = threading.Thread(target=lambda: seen.append(sdpa(q, q, q)))
        thread.start()
        thread.join()
        with replace_sdpa():
            assert_close(sdpa(q, q, q), plain)
        assert_close(sdpa(q[:, :2], q[:, :2], q[:, :2]), plain[:, :2])
        masked = sdpa(query=q, key=q, value=q)
        raise KeyError
    assert torch.equal(seen[0], plain) and torch.equal(sdpa(q, q, q), plain)
    assert_close(masked, sdpa(q, q, q, near()))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_refused_call_goes_to_torch_unless_it_needs_the_mask():
    q = torch.nested.nested_tensor([torch.randn(2, 3, 8), torch.randn(2, 5, 8)])
    with replace_sdpa(mask=NEAR):
        with pytest.warns(UserWarning, match="leaves a call to torch") as caught, replace_sdpa():
            got = [sdpa(q, q, q), sdpa(q, q, q)]
        with pytest.raises(UnsupportedError, match="strided nested"):
            sdpa(q, q, q)
    assert len(caught) == 1 and torch.equal(got[1][1], sdpa(q, q, q)[1])
    with pytest.raises(TypeError, match=r"masks\.dense"):
        replace_sdpa(mask=near())


PADDING = torch.arange(9) >= torch.tensor([[9], [8]])
MODULES = {
    "fused": ({"batch_first": True}, {}),
    "padded": ({"batch_first": True}, {"key_padding_mask": PADDING, "average_attn_weights": False}),
    "causal": ({"batch_first": True}, {"attn_mask": torch.ones(9, 9).triu(1).bool(), "is_causal": True}),
    "for-each-head": ({"bias": False}, {"attn_mask": torch.arange(8 * 81).view(8, 9, 9) % 7 == 3}),
    "cross": ({"kdim": 5, "vdim": 5}, {"key_padding_mask": PADDING}),
    "extra-keys": ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING}),
    "unbatched": ({}, {"key_padding_mask": PADDING[1]}),
}


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_multihead_attention(name, need_weights):
    settings, options = MODULES[name]
    module, options = nn.MultiheadAttention(32, 4, **settings).eval(), options | {"need_weights": need_weights}
    shape = (9,) if name == "unbatched" else (2, 9) if module.batch_first else (9, 2)
    x = normal(*shape, 32)
    inputs = (x, *[normal(*shape, 5) if name == "cross" else x] * 2)
    with replace_sdpa():
        got = module(*inputs, **options)
    expected = module(*inputs, **options)
    assert_same(got[0], expected[0], [x, *module.parameters()])
    assert_close(got[1], expected[1])
    if name != "extra-keys":
        hidden = options.get("attn_mask", False) | ~near()
        with torch.no_grad(), replace_sdpa(mask=NEAR):
            got = module(*inputs, **options)
        assert_close(got, module(*inputs, **options | {"attn_mask": hidden, "is_causal": False}))


def encoder(layers=2):
    layer = nn.TransformerEncoderLayer(32, 4, 16, dropout=0.0, batch_first=True)
    return nn.TransformerEncoder(layer, layers).eval()


def test_an_encoder_in_eval_mode_leaves_its_fused_path():
    model, x = encoder(), torch.randn(2, 9, 32)
    with torch.no_grad(), replace_sdpa(mask=NEAR):
        got = model(x, src_key_padding_mask=PADDING)
    assert_close(got, model(x, ~near(), PADDING))


@pytest.mark.long
def test_compiled_code_follows_the_context_around_it():
    model, x = encoder(1), normal(2, 9, 32)
    compiled = Compiled(lambda x: model(x), dynamic=False)
    for reach in 2, None, 1:
        with replace_sdpa(mask=masks.band(reach, reach)) if reach else contextlib.nullcontext():
            got = compiled(x)
        assert_same(got, model(x, ~near(reach=reach or 9)), [x])


def test_the_context_inside_compiled_code():
    def attend(q):
        with replace_sdpa(mask=lambda b, h, i, j: abs(i - j) <= 2):
            return sdpa(q, q, q)

    q = normal(2, 4, 9, 8)
    assert_same(Compiled(attend, "eager", dynamic=False)(q), sdpa(q, q, q, near()), [q])


class OwnCheckpoint(torch.autograd.Function):
    """As DeepSpeed, Megatron and many diffusion models have one."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, function, x):
        ctx.function, ctx.x = function, x.detach().requires_grad_()
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.function(ctx.x), ctx.x, gradient)


CHECKPOINTS = {
    "plain": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "nested": lambda f, x: checkpoint(lambda x: checkpoint(f, x.sin(), use_reentrant=False), x, use_reentrant=False),
    "compiled": lambda f, x: checkpoint(Compiled(f, dynamic=False), x, use_reentrant=True),
    "own": OwnCheckpoint.apply,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_recomputes_with_the_variant_of_its_forward_pass(name, device):
    def through(mask, forward, backward):
        x = start.clone().requires_grad_()
        with forward:
            out = CHECKPOINTS[name](lambda x: sdpa(x, x, x, mask).tanh(), x)
        with backward:
            out.square().sum().backward()
        return x.grad

    start, outside = torch.randn(2, 4, 9, 8, device=device), contextlib.nullcontext()
    expected = through(near().to(device), outside, outside)
    assert_close(through(None, replace_sdpa(mask=NEAR), outside), expected)
    if name != "compiled":
        assert_close(through(None, replace_sdpa(mask=NEAR), replace_sdpa(mask=masks.causal())), expected)
        assert_close(through(near().to(device), outside, replace_sdpa(mask=masks.causal())), expected)
    assert not torch.overrides.has_torch_function((start,))


@pytest.mark.parametrize("name", ["plain", "own"])
def test_a_context_inside_a_checkpoint(name):
    def block(x):
        x = sdpa(x, x, x)
        with replace_sdpa(mask=NEAR):
            return sdpa(x, x, x)

    x = normal(2, 4, 9, 8)
    assert_close(gradients(CHECKPOINTS[name](block, x), [x]), gradients(block(x), [x]))


def test_a_function_that_cannot_be_followed_raises():
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda x: sdpa(x, x, x))
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    with replace_sdpa(mask=NEAR), pytest.raises(UnsupportedError, match="setup_context"):
        Opaque.apply(normal(2, 4, 9, 8))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
@pytest.mark.parametrize("mask", [None, NEAR])
def test_timms_vision_transformer(mask, device):
    """Only beside a GPU, since timm needs torchvision, whose wheels on PyPI need torch's CUDA build."""
    import timm

    model = timm.create_model("vit_tiny_patch16_224", img_size=64, depth=2, global_pool="avg").to(device)
    x = torch.randn(2, 3, 64, 64, device=device, requires_grad=True)
    with WithArray(mask) as reference:
        expected = model(x)
    model.set_grad_checkpointing()
    with replace_sdpa(mask=mask):
        results = model(x), Compiled(model, dynamic=False)(x)
    assert reference.calls == 2
    for got in results:
        assert_close(got, expected, atol=1e-4, rtol=1e-3)
    assert_close(*(gradients(out, [x]) for out in (results[0], expected)), atol=1e-4, rtol=1e-2)
