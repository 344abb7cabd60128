"""The compilers, the drop-ins and transformers on CUDA tensors, against eager calls and the originals' own kernels."""

import pytest
import torch
import transformers
from torch.nn.attention import flex_attention as flex
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.testing import assert_close

from attnloom import attention, compat, masks, scores
from tests.models import support as models
from tests.torch_frontend import test_export
from tests.torch_frontend.support import Compiled, assert_same, gradients, opcheck

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:.*portable"),
]
HALF = 4e-3  # four roundings of a float16 near 1


def normal(*shape):
    return torch.randn(shape, dtype=torch.float16, device="cuda", requires_grad=True)


def operands(length):
    slopes = torch.rand(6, device="cuda", requires_grad=True)
    return *(normal(2, heads, length, 64) for heads in (6, 3, 3)), slopes, torch.arange(length, device="cuda") // 150


def model(q, k, v, slopes, ids, window=90):
    mask = masks.documents(ids) & (lambda b, h, i, j: (j <= i) & (i - j < window))
    return attention(q * 2, k, v, mask=mask, score=lambda s, b, h, i, j: s + slopes[h] * (j - i) / 64)


def test_inductor_makes_one_graph():
    compiled = Compiled(model, backend="inductor")
    for length, window in (300, 40), (777, 200):
        args = (*operands(length), window)
        got, expected = compiled(*args), model(*args)
        assert torch.equal(got, expected)
        assert_same(got, expected, args, HALF)
    assert len(compiled.graphs) == 1


def test_inductors_cuda_graphs_read_new_captures():
    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True, dynamic=False)
    for step in range(4):
        *floats, ids = operands(300)
        args = (*floats, ids.roll(31 * step))
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(compiled(*args), model(*args), args, HALF)


def test_opcheck():
    q, k, v, slopes, ids = operands(300)
    opcheck(q, k, v, mask=masks.documents(ids), score=scores.alibi(slopes.detach()), deterministic=True)


def test_autocast_and_per_sample_gradients():
    q, k, v, slopes, ids = (x.detach() for x in operands(300))
    with torch.autocast("cuda", torch.float16):
        assert torch.equal(model(q.float(), k.float(), v, slopes, ids), model(q, k, v, slopes, ids))
    many = torch.stack([q, -q]).requires_grad_()
    got = torch.func.vmap(torch.func.grad(lambda q: model(q, k, v, slopes, ids).sum()))(many)
    (expected,) = torch.autograd.grad(sum(model(x, k, v, slopes, ids).sum() for x in many), many)
    assert_close(got, expected, atol=HALF, rtol=HALF)


def test_saved_and_compiled_packages_in_a_fresh_process(tmp_path):
    def inputs(length):
        q, k, v, _, ids = (x.detach() for x in operands(length))
        return q, k, v, ids

    test_export.check_packages(test_export.Model().cuda(), inputs(300), inputs(777), tmp_path)


@pytest.mark.parametrize("kind", ["causal", "boolean", "bias"])
def test_sdpa(kind):
    arrays = normal(2, 6, 200, 64), normal(2, 3, 330, 64), normal(2, 3, 330, 64)
    mask = {"causal": None, "boolean": normal(2, 1, 200, 330) > 0, "bias": normal(6, 200, 330)}[kind]
    options = {"attn_mask": mask, "is_causal": mask is None, "enable_gqa": True}
    assert_same(
        compat.scaled_dot_product_attention(*arrays, **options), sdpa(*arrays, **options), [*arrays, mask], HALF
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_jagged(is_causal):
    values, edges = normal(500, 6, 64), torch.tensor([0, 140, 143, 500], device="cuda")
    results = []
    for function in compat.scaled_dot_product_attention, sdpa:
        x = torch.nested.nested_tensor_from_jagged(values, edges, min_seqlen=3, max_seqlen=357).transpose(1, 2)
        results.append(function(x, x, x, is_causal=is_causal).values())
    assert_same(*results, [values], HALF)


def test_flex():
    q, k, v, slopes, ids = operands(300)
    slopes = slopes.detach()

    def score_mod(s, b, h, i, j):
        return s + slopes[h] * (j - i) / 64

    theirs, ours = (
        create(lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i), None, None, 300, 300, "cuda")
        for create in (flex.create_block_mask, compat.create_block_mask)
    )
    options = {"enable_gqa": True, "return_aux": flex.AuxRequest(lse=True, max_scores=True)}
    out, aux = torch.compile(flex.flex_attention)(q, k, v, score_mod, theirs, **options)
    expected = out, aux, gradients(out, (q, k, v))
    for block_mask in theirs, ours:
        out, aux = compat.flex_attention(q, k, v, score_mod, block_mask, **options)
        assert_close((out, aux, gradients(out, (q, k, v))), expected, atol=2 * HALF, rtol=HALF)


@pytest.mark.parametrize(("causal", "left", "right"), [(True, -1, -1), (False, 70, 20)])
def test_flash_against_the_flashattention_inside_torch(causal, left, right):
    def original(*arguments):
        window = {"window_size_left": left, "window_size_right": right}
        return torch.ops.aten._flash_attention_forward(*arguments, 0.0, causal, False, **window)[:2]

    options = {"causal": causal, "window_size": (left, right), "return_attn_probs": True}
    arrays = normal(2, 200, 6, 64), normal(2, 330, 3, 64), normal(2, 330, 3, 64)
    flat = [x.flatten(0, 1) for x in arrays]
    edges = torch.tensor([[0, 140, 143, 400], [0, 150, 300, 660]], dtype=torch.int32, device="cuda")
    for got, expected, leaves in (
        (compat.flash_attn_func(*arrays, **options), original(*arrays, None, None, 200, 330), arrays),
        (compat.flash_attn_varlen_func(*flat, *edges, 257, 360, **options), original(*flat, *edges, 257, 360), flat),
    ):
        assert_close(got[1], expected[1], atol=1e-4, rtol=1e-4)
        assert_same(got[0], expected[0], leaves, HALF)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_transformers_training(name):
    ids, left, packed = (x.cuda() for x in (models.IDS, models.LEFT, models.PACKED))
    decoder = models.decoder(name).cuda()
    models.compare(decoder, lambda x: models.with_gradients(x, x(ids, left).logits[left.bool()]))
    models.compare(decoder, lambda x: models.with_gradients(x, x(ids, position_ids=packed, use_cache=False).logits))


def test_transformers_generate_compiles_its_steps():
    decoder, inputs = (
        models.decoder("llama").cuda(),
        {"input_ids": models.IDS.cuda(), "attention_mask": models.LEFT.cuda()},
    )
    torch.compiler.reset()
    decoder.generation_config.compile_config = transformers.CompileConfig(fullgraph=True)
    got = models.generate(decoder, "static", **inputs)
    decoder.generation_config.compile_config = None
    decoder.set_attn_implementation("eager")
    assert_close(got, models.generate(decoder, "dynamic", **inputs), atol=1e-4, rtol=1e-4)
