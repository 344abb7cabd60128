"""Tiny decoders, and ways to compare implementations on them."""

import torch
import transformers
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import attnloom.transformers  # noqa: F401

SMALL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 6},
    "gpt_oss": {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2},
}
IDS = torch.randint(3, 64, (3, 11), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(11) >= torch.tensor([[0], [3], [6]])).long()
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACKED = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 0, 1, 2]])


def decoder(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL | DECODERS[name] | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="attnloom").eval()


def compare(model, run, baseline="eager", tolerance=1e-4):
    results = []
    for name in "attnloom", baseline:
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(run(model))
    assert_close(*results, atol=tolerance, rtol=tolerance)


def with_gradients(model, logits):
    loss = logits.log_softmax(-1)[..., 7].mean()
    return logits, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def generate(model, cache, **inputs):
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    return model.generate(**inputs, **options, max_new_tokens=5, cache_implementation=cache).logits
