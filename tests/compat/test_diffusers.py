"""diffusers' models under replace_sdpa, against torch's SDPA with the same mask as an array."""

import re
import runpy
import sys
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models.autoencoders.autoencoder_kl_wan import WanAttentionBlock
from torch.testing import assert_close

from attnloom import masks
from attnloom.compat import replace_sdpa
from tests.compat.marks import long
from tests.compat.support import WithArray
from tests.torch_frontend.support import gradients

pytestmark = pytest.mark.filterwarnings("error:replace_sdpa leaves")


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [32], "layers_per_block": 1, "cross_attention_dim": 8, "attention_head_dim": 4}
    model = diffusers.UNet2DConditionModel(**blocks, **sizes)
    return model, lambda x: model(x, 3, x.flatten()[:40].view(1, 5, 8)), (1, 4, 4, 4)


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 4, "joint_attention_dim": 4, "pooled_projection_dim": 4}
    model = diffusers.FluxTransformer2DModel(1, 4, None, 1, 1, **sizes, axes_dims_rope=(2, 2, 4))
    ids = {"img_ids": torch.rand(12, 3), "txt_ids": torch.zeros(4, 3)}
    return model, lambda x: model(x, x[:, :4], x[:, 0], torch.ones(1), **ids), (1, 12, 4)


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "num_layers": 1}
    model = diffusers.WanTransformer3DModel(num_attention_heads=4, attention_head_dim=8, **sizes)
    return model, lambda x: model(x, torch.ones(1), x.flatten()[:40].view(1, 5, 8)), (1, 4, 4, 4, 4)


def vae():
    model = diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=4)
    return model, model, (1, 3, 4, 4)


def wide_vae():
    """The attention block of Wan 2.2's VAE, which has one head of 1024."""
    model = WanAttentionBlock(1024)
    return model, lambda x: [model(x)], (1, 1024, 2, 4, 4)


@pytest.mark.parametrize("mask", [None, masks.band(2, 3)], ids=["plain", "masked"])
@pytest.mark.parametrize("make", [wan, wide_vae, *long(unet, flux, vae)])
def test_with_checkpoints(make, mask):
    model, run, shape = make()
    x = torch.randn(shape, requires_grad=True)
    with WithArray(mask) as reference:
        expected = run(x)[0]
    if make is not wide_vae:
        model.enable_gradient_checkpointing()
    with replace_sdpa(mask=mask):
        got = run(x)[0]
    assert reference.calls
    assert_close((got, gradients(got, [x])), (expected, gradients(expected, [x])), atol=2e-4, rtol=2e-4)


@pytest.mark.long
def test_the_example_makes_a_video_transformer_sparse(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["video", "--grid", "3", "4", "4", "--kernel", "3", "4", "4", "--heads", "1"])
    runpy.run_path(Path(__file__).parents[2] / "examples/video.py", run_name="__main__")
    assert float(re.search(r"differs .* by (\S+)", capsys.readouterr().out)[1]) < 1e-4
