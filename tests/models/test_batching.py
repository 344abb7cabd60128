"""Continuous batching gives the tokens that each prompt gets alone from "eager"."""

import dataclasses
import types

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ContinuousBatchingConfig, GenerationConfig

from attnloom import UnsupportedError, masks
from attnloom.transformers import batching, customize
from tests.compat.marks import DEVICES, long
from tests.models.support import SMALL, SMOLLM, decoder

PROMPTS = [torch.randint(3, 64, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (3, 150, 9, 61, 15)]


def in_batch(model, prompts, count):
    """The batches are small, so that prompts come in chunks beside other requests' decoding."""
    fields = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    sizes = {"page_size": 8, "num_sectors": 128} if "num_sectors" in fields else {"block_size": 8, "num_blocks": 128}
    on_host = {} if model.device.type == "cuda" else {"use_cuda_graph": False}
    config = ContinuousBatchingConfig(max_batch_tokens=96, **sizes, **on_host)
    generation = GenerationConfig(max_new_tokens=count, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation, continuous_batching_config=config, progress_bar=False)
    assert model.config._attn_implementation == "attnloom"
    return [x.generated_tokens for x in sorted(results.values(), key=lambda x: prompts.index(x.prompt_ids))]


def alone(model, prompts, count):
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return [model.generate(torch.tensor([x], device=model.device), **options)[0, len(x) :].tolist() for x in prompts]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "gpt_oss", *long("gemma2")])
def test_windows_softcap_and_sinks(name, device, monkeypatch):
    page_sizes, original = set(), batching.paged_attention
    monkeypatch.setattr(batching, "paged_attention", lambda *x, **y: page_sizes.add(x[1].shape[1]) or original(*x, **y))
    model = decoder(name).to(device)
    model.set_experts_implementation("eager" if device == "cpu" else "batched_mm")  # a graph cannot wait for the host
    got = in_batch(model, PROMPTS, 10)
    model.set_attn_implementation("eager")
    assert got == alone(model, PROMPTS, 10)
    assert (8 if name == "llama" else 1) in page_sizes


@pytest.mark.skipif(not hasattr(batching.continuous_api, "hook_cached_tensor_meta"), reason="an older kind of cache")
def test_layers_that_share_keys_are_sent_to_generate():
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 4}
    widths = {"global_head_dim": 8, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    config = AutoConfig.for_model("gemma4_text", num_kv_shared_layers=2, **SMALL | layers | widths)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="attnloom").eval()
    with pytest.raises(UnsupportedError, match=r"num_kv_shared_layers=2.*Use `generate`"):
        in_batch(model, PROMPTS, 2)
    got = alone(model, PROMPTS[2:3], 6)
    model.set_attn_implementation("sdpa")
    assert got == alone(model, PROMPTS[2:3], 6)
    with pytest.raises(KeyError):  # once transformers mends this, run such a model here too
        in_batch(model, PROMPTS, 2)


@pytest.mark.long
def test_a_customised_model():
    model = customize(decoder("llama"), mask=masks.causal() & (lambda b, h, i, j: (j < 2) | (i - j < 3)), layers=1)
    assert in_batch(model, PROMPTS, 6) == alone(model, PROMPTS, 6) != alone(decoder("llama"), PROMPTS, 6)


@pytest.mark.long
def test_a_real_checkpoint():
    texts = ["The capital of France is", "Once upon a time, in a small village by the sea,"]
    prompts = AutoTokenizer.from_pretrained(SMOLLM)(texts)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="attnloom")
    got = in_batch(model, prompts, 8)
    model.set_attn_implementation("eager")
    assert got == alone(model, prompts, 8)


def test_the_server_admits_the_name():
    from attnloom.transformers.serve import model_manager

    validate = getattr(model_manager, "ModelLoader", model_manager.ModelManager)._validate_args
    loader = types.SimpleNamespace(attn_implementation="attnloom", quantization=None)
    validate(loader)
    assert loader.attn_implementation == "attnloom"
    with pytest.raises(ValueError, match="Unsupported attention"):
        validate(types.SimpleNamespace(attn_implementation="other", quantization=None))
