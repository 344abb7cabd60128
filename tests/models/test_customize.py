"""customize, against "eager" with the same mask as a tensor, and against each document alone."""

import pytest
import torch
import transformers
from torch.testing import assert_close

import attnloom
from attnloom import masks, scores
from attnloom.transformers import customize
from tests.models import tiny
from tests.models.support import IDS, LEFT, PACKED, decoder, generate, with_gradients
from tests.torch_frontend.support import Compiled

# It depends on where a document starts, and shows later keys too.
MASK = masks.sliding_window(2) | (lambda b, h, q_idx, kv_idx: kv_idx < 2)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def additive(mask, length=11):
    return mask(0, 0, torch.arange(length)[:, None], torch.arange(length)).log()[None, None]


def test_the_mask_replaces_the_pattern_and_the_score_gets_a_gradient():
    model, slopes = decoder("mistral"), torch.rand(4, requires_grad=True)
    before, distances = model(IDS).logits, (torch.arange(11)[:, None] - torch.arange(11)).abs()
    model.set_attn_implementation("eager")
    expected = model(IDS, additive(MASK) - slopes[:, None, None] * distances).logits
    got = customize(model, mask=MASK, score=scores.alibi(slopes))(IDS).logits
    assert_close(*((x, torch.autograd.grad(x.sin().sum(), slopes)) for x in (got, expected)), **CLOSE)
    model.set_attn_implementation("sdpa")
    with pytest.warns(UserWarning, match="leaves out the mask"):
        model(IDS)
    assert_close(customize(model)(IDS).logits, before)


@pytest.mark.long
def test_positions_count_from_a_documents_first_real_token():
    model = customize(decoder("llama"), mask=MASK, score=lambda s, b, h, i, j: s + (j == 0))
    alone = torch.cat([model(part).logits for part in IDS[:1].split([6, 2, 3], 1)], 1)
    edges = torch.tensor([0, 6, 8, 11]).int()
    assert_close(model(IDS[:1], position_ids=PACKED, use_cache=False).logits, alone)
    assert_close(model(IDS[:1], position_ids=PACKED, cu_seq_lens_q=edges, cu_seq_lens_k=edges).logits, alone)
    is_real = torch.arange(11) != 10
    padded = model(IDS[:1], is_real[None], PACKED, cu_seq_lens_q=edges, cu_seq_lens_k=edges).logits
    assert_close(padded[:, :8], alone[:, :8])
    compiled = Compiled(lambda: model(IDS[:1], position_ids=PACKED, use_cache=False).logits, "eager", dynamic=False)
    with torch.no_grad():
        assert_close(compiled(), alone)
    assert_close(model(IDS, LEFT).logits[2, 6:], model(IDS[2:, 6:]).logits[0], **CLOSE)


def test_layers_that_share_keys_and_keep_only_the_last_queries():
    model = customize(tiny.build("gemma4_text", tiny.configs("gemma4_text")[0], "attnloom"), mask=MASK)
    with torch.no_grad():
        expected = model(IDS[2:, 6:]).logits[0, -2:]
        ids, positions = torch.cat([IDS[:1, :6], IDS[2:, 6:]], 1), torch.tensor([[*range(6), *range(5)]])
        for inputs in {"attention_mask": LEFT[2:]}, {"use_cache": False}:
            assert_close(model(ids, position_ids=positions, logits_to_keep=2, **inputs).logits[0], expected, **CLOSE)


def test_a_score_alone_keeps_the_layers_own_mask():
    model, slopes = decoder("llama"), torch.rand(4)
    bias = additive(masks.causal()) - slopes[:, None, None] * (torch.arange(11)[:, None] - torch.arange(11))
    expected = model(IDS, bias).logits[:, 8:]
    customize(model, score=scores.alibi(slopes))
    for mask in None, masks.causal(), additive(masks.causal())[:, :, 8:]:
        cache = model(IDS[:, :8]).past_key_values
        assert_close(model(IDS[:, 8:], mask, None, cache).logits, expected, **CLOSE)


def test_index_is_not_moved_by_padding():
    model = decoder("llama")
    expected = model(IDS, LEFT).logits
    assert_close(customize(model, mask=masks.dense(torch.ones(11, 11).tril().bool()))(IDS, LEFT).logits, expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache):
    model = customize(decoder("llama"), mask=MASK)
    got = torch.stack(generate(model, cache, input_ids=IDS, attention_mask=LEFT), 1)[2]
    whole = torch.cat([IDS[2, 6:], got.argmax(-1)[:-1]])[None]
    assert_close(got, model(whole).logits[0, 4:], **CLOSE)


def test_a_mask_that_is_not_causal_sees_no_empty_slot():
    model = customize(decoder("llama"), mask=masks.band(None, None))
    assert_close(*(generate(model, cache, input_ids=IDS) for cache in ("static", "dynamic")), **CLOSE)


def test_keys_that_a_cache_has_dropped():
    model = customize(decoder("mistral"), mask=masks.sliding_window(3))
    expected = generate(decoder("mistral", sliding_window=3), "dynamic", input_ids=IDS, attention_mask=LEFT)
    assert_close(generate(model, "dynamic", input_ids=IDS, attention_mask=LEFT), expected)
    with pytest.raises(attnloom.UnsupportedError, match="has dropped"):
        generate(customize(model, mask=MASK), "dynamic", input_ids=IDS, attention_mask=LEFT)
    got = generate(model, None, input_ids=IDS, past_key_values=transformers.DynamicCache())
    assert_close(got, generate(model, None, input_ids=IDS, use_cache=False), **CLOSE)


def test_some_layers_with_checkpoints():
    model = customize(decoder("llama", use_cache=False), mask=MASK, layers=[-1]).train()
    reference = decoder("llama", use_cache=False)
    reference.model.layers[1].register_forward_pre_hook(
        lambda layer, args, kwargs: (args, kwargs | {"attention_mask": additive(MASK)}), with_kwargs=True
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(*(with_gradients(x, x(IDS).logits) for x in (model, reference)), **CLOSE)
    with pytest.raises(IndexError, match=r"are \[0, 1\]"):
        customize(model, mask=MASK, layers=[2])
    with pytest.raises(attnloom.UnsupportedError, match="four axes"):
        model(IDS, additive(MASK))


@pytest.mark.parametrize(
    ("name", "sizes", "path"),
    [
        ("bert", {"num_hidden_layers": 1}, "encoder.layer.0.attention.self"),
        ("gpt2", {"n_layer": 1, "add_cross_attention": True}, "h.0.attn"),
        ("bart", {"decoder_layers": 1}, "decoder.layers.0.self_attn"),
        ("t5", {"num_decoder_layers": 1}, "decoder.block.0.layer.0.SelfAttention"),
    ],
)
def test_only_the_decoders_or_a_lone_encoders_self_attention_changes(name, sizes, path):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes))
    changed = {key: x for key, x in customize(model, mask=MASK).named_modules() if hasattr(x, "attnloom_custom")}
    assert [*changed] == [path] and changed[path].config._attn_implementation == "attnloom"
