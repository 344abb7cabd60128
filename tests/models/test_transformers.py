"""attn_implementation="attnloom" against transformers' own implementations."""

import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import attnloom.transformers
from attnloom import masks
from tests.compat.marks import long
from tests.models.support import IDS, LEFT, PACKED, SMALL, SMOLLM, compare, decoder, generate, with_gradients
from tests.torch_frontend.support import Compiled


@pytest.mark.parametrize("name", ["gpt_oss", *long("llama", "mistral", "gemma2")])
def test_padding_on_either_side_and_packing(name):
    model, padding = decoder(name), torch.cat([LEFT[:2], LEFT[2:].flip(1)])
    compare(model, lambda model: with_gradients(model, model(IDS, padding).logits[padding.bool()]))
    compare(model, lambda model: with_gradients(model, model(IDS, position_ids=PACKED, use_cache=False).logits))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", *long("mistral", "gpt_oss")])
def test_generate(name, cache):
    compare(decoder(name), lambda model: generate(model, cache, input_ids=IDS, attention_mask=LEFT))


def test_packed_documents_do_not_mix():
    model, edges = decoder("llama"), torch.tensor([0, 6, 8, 11]).int()
    alone = torch.cat([model(part).logits for part in IDS[:1].split([6, 2, 3], 1)], 1)
    assert_close(model(IDS[:1], position_ids=PACKED, use_cache=False).logits, alone)
    flattened = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": 6, "max_length_k": 6}
    assert_close(model(IDS[:1], position_ids=PACKED, **flattened).logits, alone)


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_mask_of_four_axes(is_boolean):
    model = decoder("llama")
    visible = (torch.rand(3, 1, 11, 11) < 0.5) | torch.eye(11, dtype=torch.bool)
    compare(model, lambda model: model(IDS, visible if is_boolean else visible.float().log()).logits, "sdpa")


@pytest.mark.parametrize("name", ["t5", "bart"])
@pytest.mark.long
def test_cross_attention_and_position_biases(name):
    sizes = {"d_ff": 32, "d_kv": 8, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    if name == "bart":
        halves = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
        sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in halves.items()} | {"init_std": 0.2}
    config = transformers.AutoConfig.for_model(name, vocab_size=64, d_model=32, eos_token_id=None, **sizes)
    config.forced_eos_token_id = None
    models = {}
    for implementation in "attnloom", "eager":  # T5's stacks keep copies of the config, which a switch would not reach
        torch.manual_seed(0)
        copy = type(config).from_dict(config.to_dict())
        models[implementation] = AutoModelForSeq2SeqLM.from_config(copy, attn_implementation=implementation).eval()
    inputs = {"input_ids": IDS, "attention_mask": LEFT.flip(1)}
    for run in (
        lambda model: with_gradients(model, model(**inputs, decoder_input_ids=IDS[:, :6]).logits),
        lambda model: generate(model, "dynamic", **inputs),
        lambda model: generate(model, "static", **inputs),
    ):
        assert_close(run(models["attnloom"]), run(models["eager"]), atol=1e-4, rtol=1e-4)


def test_an_encoder_that_passes_no_mask():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
    model = AutoModel.from_config(transformers.ViTConfig(**sizes, image_size=16, patch_size=4, initializer_range=0.2))
    pixels = torch.randn(2, 3, 16, 16)
    compare(model.eval(), lambda model: model(pixels).last_hidden_state)


@pytest.mark.parametrize(
    ("q_len", "options", "is_visible"),
    [
        (6, {}, lambda i, j: j <= i),
        (1, {}, lambda i, j: j >= i),
        (1, {"sliding_window": 3}, lambda i, j: j >= 6 + i),
        (9, {"sliding_window": 3, "is_causal": False}, lambda i, j: abs(i - j) < 3),
    ],
)
def test_a_layer_that_gets_no_mask(q_len, options, is_visible):
    q, k = torch.randn(2, 4, q_len, 8), torch.randn(2, 4, 9, 8)
    out, _ = transformers.AttentionInterface()["attnloom"](torch.nn.Module(), q, k, k, None, **options)
    mask = is_visible(torch.arange(q_len)[:, None], torch.arange(9))
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k, mask))


def test_nothing_is_as_large_as_tokens_by_tokens():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.largest = max([self.largest, *(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))])
            return result

    model, ids = decoder("mistral"), torch.randint(3, 64, (1, 512))
    with Sizes() as sizes:
        model(ids, position_ids=torch.arange(512)[None] % 100, use_cache=False, labels=ids).loss.backward()
        generate(model, "static", input_ids=ids, attention_mask=(torch.arange(512) > 9)[None].long())
    assert sizes.largest <= 512 * SMALL["vocab_size"]


@pytest.mark.long
def test_training_under_autocast_with_checkpoints_and_dropout():
    model = decoder("llama", attention_dropout=0.3).train()

    def step():
        torch.manual_seed(1)
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(IDS, LEFT, use_cache=False).logits
        return with_gradients(model, logits.float())

    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(step(), expected)
    assert not torch.allclose(model.eval()(IDS, LEFT).logits, expected[0], atol=0.1)


@pytest.mark.long
def test_compiles_to_one_graph():
    model = decoder("gemma2")
    compiled = Compiled(lambda **inputs: model(**inputs, use_cache=False).logits)
    for length, stance in (11, "default"), (7, "fail_on_recompile"):
        inputs = {"input_ids": IDS[:, :length].clone(), "attention_mask": LEFT[:, :length].clone()}
        with torch.no_grad(), torch.compiler.set_stance(stance):
            assert_close(compiled(**inputs), model(**inputs).logits)


def test_compiled_steps_on_a_static_cache():
    model = decoder("llama", num_hidden_layers=1)
    expected = generate(model, "dynamic", input_ids=IDS, attention_mask=LEFT)
    plain, compiled = model.forward, Compiled(model.forward, dynamic=False)
    model.forward = functools.wraps(plain)(lambda **x: (compiled if x["input_ids"].shape[1] == 1 else plain)(**x))
    assert_close(generate(model, "static", input_ids=IDS, attention_mask=LEFT), expected)
    assert len(compiled.graphs) == 1


@pytest.mark.long
def test_an_exported_model_runs_at_a_new_length():
    model, length = decoder("mistral", num_hidden_layers=1, use_cache=False), torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (IDS[:, :7].clone(), LEFT[:, :7].clone()), dynamic_shapes=[{1: length}] * 2)
    assert torch.equal(program.module()(IDS, LEFT).logits, model(IDS, LEFT).logits)


def test_the_mask_follows_a_layer_to_its_device():
    make = transformers.AttentionMaskInterface()["attnloom"]
    mask = make(3, 11, 11, mask_function=lambda b, h, i, j: j <= i, attention_mask=LEFT)
    q = torch.empty(3, 4, 11, 8, device="meta")
    assert mask.to("cpu") is mask
    assert transformers.AttentionInterface()["attnloom"](None, q, q, q, mask.to("meta"))[0].shape == (3, 11, 4, 8)


@pytest.mark.parametrize("name", ["gpt_oss", *long("gemma2")])
def test_output_attentions(name):
    def run(model):
        result = model(IDS, LEFT.flip(1), output_attentions=True)
        maps = [x[:, :, :5] for x in result.attentions]
        return maps, result.logits[:, :5], torch.autograd.grad(result.logits[:, 4].sum(), result.attentions[0])

    compare(decoder(name), run)


def test_a_mask_as_attention_mask():
    model, mask = decoder("llama"), masks.sliding_window(3) | (lambda b, h, i, j: (j == h) & (j <= i))
    b, h, i, j = torch.meshgrid(*map(torch.arange, (3, 4, 11, 11)), indexing="ij")
    expected = model(IDS, mask(b, h, i, j)).logits
    assert_close(model(IDS, mask, use_cache=False).logits, expected)
    assert_close(model(IDS, lambda *indices: mask(*indices)).logits, expected)
    with pytest.raises(TypeError, match="customize"):
        model.generate(IDS, attention_mask=mask)
    cache = model(IDS[:, :8], mask).past_key_values
    assert_close(model(IDS[:, 8:], mask, None, cache).logits, expected[:, 8:])
    model.set_attn_implementation("eager")
    with pytest.raises(TypeError, match="needs attn_implementation"):
        model(IDS, mask)


def test_the_mask_turns_into_eagers_tensor():
    sizes = {"batch_size": 3, "q_length": 4, "kv_length": 11, "q_offset": 7, "attention_mask": LEFT.bool()}
    makers = (transformers.AttentionMaskInterface()[name] for name in ("attnloom", "eager"))
    ours, theirs = (make(**sizes, mask_function=lambda b, h, i, j: j <= i) for make in makers)
    for use in (
        lambda x: torch.ones(()) + x,
        lambda x: torch.cat([x, x], -1),
        lambda x: x[:, 0] < 0,
        lambda x: x.exp(),
        lambda x: x[..., :5],
        lambda x: x[:, :, 1:, :],
        lambda x: x[..., :11] + 0,
        lambda x: x[:, :, -2:, :] + 0,
    ):
        assert torch.equal(use(ours), use(theirs))


@pytest.mark.parametrize("keyword", ["score", "mask_mod"])
def test_a_stray_function_points_to_customize(keyword):
    for run in (model := decoder("llama")), model.generate:
        with pytest.raises(TypeError, match="customize"):
            run(IDS, **{keyword: lambda *indices: True})


@pytest.mark.parametrize("name", ["bloom", "sam_vision_model"])
def test_a_model_with_attention_of_its_own_is_refused_at_load(name):
    with pytest.raises(attnloom.UnsupportedError, match="computes attention by itself"), torch.device("meta"):
        AutoModel.from_config(transformers.AutoConfig.for_model(name), attn_implementation="attnloom")


@pytest.mark.long
def test_real_checkpoint_gives_the_greedy_tokens_of_sdpa():
    prompts = ["The capital of France is", "Once upon a time, in a small village by the sea,"]
    batch = AutoTokenizer.from_pretrained(SMOLLM, padding_side="left")(prompts, return_tensors="pt", padding=True)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, attn_implementation="attnloom")
    compare(model, lambda model: model.generate(**batch, max_new_tokens=16, do_sample=False), "sdpa", tolerance=0)


@pytest.mark.long
def test_real_checkpoint_gives_the_embeddings_of_sdpa():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    sentences = ["A short one.", "Each sentence is converted to a vector, whatever its length may be."]
    batch = AutoTokenizer.from_pretrained(name)(sentences, return_tensors="pt", padding=True)
    weights = batch["attention_mask"][..., None] / batch["attention_mask"].sum(1)[:, None, None]
    model = AutoModel.from_pretrained(name, attn_implementation="attnloom")
    compare(model, lambda model: (model(**batch).last_hidden_state * weights).sum(1), "sdpa", tolerance=1e-5)


@pytest.mark.parametrize(
    ("example", "options"),
    [("finetune", "--text text --output end"), pytest.param("custom_mask", "", marks=pytest.mark.long)],
)
def test_the_examples_fine_tune(example, options, tmp_path, monkeypatch, capsys):
    tokenizer, examples = AutoTokenizer.from_pretrained(SMOLLM), Path(__file__).parents[2] / "examples"
    tokenizer.save_pretrained(tmp_path / "start")
    decoder("llama", vocab_size=len(tokenizer), num_hidden_layers=1).save_pretrained(tmp_path / "start")
    (tmp_path / "text").write_text("\n\n".join(f"Line {number} is like all the others." for number in range(60)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(examples)
    monkeypatch.setattr(sys, "argv", f"{example} --model start --steps 6 --length 64 --rate 0.03 {options}".split())
    runpy.run_path(examples / f"{example}.py", run_name="__main__")
    *_, before, after = map(float, re.findall(r"Held-out loss .+: +(\S+)", capsys.readouterr().out))
    assert after < before - (2 if options else 0.2)
    assert not options or (tmp_path / "end/model.safetensors").exists()
