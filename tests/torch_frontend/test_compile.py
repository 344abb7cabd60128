"""torch.compile: one graph, no break, and the eager result."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attnloom
from attnloom import attention, compat, masks, scores
from attnloom.frontends.torch import FRONTEND, dynamo, internals
from tests.torch_frontend.support import Compiled, assert_same, dense, gradients, normal, operands

WIDTHS = np.array([2, 3, 5, 7, 11, 13])
OUTSIDE = masks.sliding_window(5) | masks.prefix_lm(np.array([2, 4]))
FROZEN = (masks.padding(torch.tensor([9, 14])) & (lambda b, h, i, j: j < i + 3)).frozen()


def lambdas(slopes, ids, window):
    grid = slopes[:, None] * ids

    def score(s, b, h, i, j):
        s += slopes[h] * (j - i) / 9 + grid[h, j] * grid[h][i] / 9
        return torch.where(j < ids.shape[0] - 2, 5 * torch.tanh(s / 5), s * slopes.mean() * ids.shape[0] ** -0.5)

    return {"mask": lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i) & (i - j < window), "score": score}


def tables(slopes, ids, window):
    pairs = torch.stack([slopes, slopes.cos()], 1)
    return {
        "mask": lambda b, h, i, j: abs(i - j) < attnloom.table(WIDTHS)[h] + ids[attnloom.index(i)],
        "score": lambda s, b, h, i, j: s * (pairs[h] @ pairs[5 - h]) * attnloom.table([0.5, 0.25])[b],
        "q_offset": window,
    }


OPTIONS = {
    "lambdas": lambdas,
    "tables": tables,
    "stock": lambda slopes, ids, window: {
        "mask": masks.documents(ids) & masks.sliding_window(window) | ~masks.band(window, None),
        "score": [scores.alibi(slopes), lambda s, *_: s * 2, scores.softcap(7.5)],
        "sinks": slopes * 2,
        "scale": 0.3,
    },
    "built-outside": lambda slopes, ids, window: {"mask": OUTSIDE & FROZEN & (lambda b, h, i, j: i != j + window)},
    "stock-in-a-lambda": lambda slopes, ids, window: {
        "mask": lambda b, h, i, j: masks.chunked(window)(b, h, i, j) | OUTSIDE(b, h, i, j) & FROZEN(b, h, i, j),
        "score": lambda s, *indices: scores.alibi(slopes)(s, *indices),
    },
    "arrays": lambda slopes, ids, window: {
        "mask": masks.dense(ids[:, None] >= ids) & masks.padding([8, 30]),
        "score": scores.bias(slopes[:, None, None] * ids),
        "dropout": 0.25,
        "seed": window,
        "kv_offset": ids[-2:],
    },
}


def check_one_graph(function, **settings):
    compiled = Compiled(function, **settings)
    for length, window in (19, 4), (23, 4), (41, 9):
        args = (*operands(length), window)
        got, expected = compiled(*args), function(*args)
        assert torch.equal(got, expected)
        assert_same(got, expected, args)
    assert len(compiled.graphs) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.sampled(0.6)
@pytest.mark.parametrize("name", OPTIONS)
def test_one_graph_across_lengths_and_windows(name):
    options = OPTIONS[name]
    check_one_graph(lambda q, k, v, *rest: attention(q, k, v, **options(*rest)))


def test_inductor():
    def model(q, k, v, slopes, ids, window):
        return attention(q * 2, k, v, **lambdas(slopes.detach(), ids, window) | {"score": scores.alibi(slopes)})

    check_one_graph(model, backend="inductor")


def test_eager_backend_and_the_oracle():
    q, k, v, slopes, ids = args = operands(19)
    options = {"mask": lambda b, h, i, j: ids[i] >= ids[j], "score": lambda s, b, h, i, j: s * slopes[h]}
    compiled = Compiled(lambda: attention(q, k, v, **options), backend="eager")
    assert_same(compiled(), dense(q, k, v, **options), args)


def test_attention_itself_compiles():
    q, k, v, _, ids = operands(19)
    mask = masks.documents(ids) & masks.tree(torch.arange(19) // 2 - 1) | masks.neighborhood((4, 5), 3)
    assert_same(Compiled(attention)(q, k, v, mask=mask), attention(q, k, v, mask=mask), (q, k, v))


def test_merge_inside_a_checkpoint():
    def halves(q, k, v, slopes, ids, window):
        options = {**lambdas(slopes, ids, window), "q_offset": 0, "return_lse": True}
        half = k.shape[2] // 2
        first = attention(q, k[:, :, :half], v[:, :, :half], **options)
        second = attention(q, k[:, :, half:], v[:, :, half:], kv_offset=half, **options)
        return attnloom.merge([first[0], second[0]], [first[1], second[1]])[0]

    check_one_graph(lambda *args: checkpoint(halves, *args, use_reentrant=False))


def test_a_length_that_depends_on_data():
    def kept(q, ids):
        chosen = (ids != 1).nonzero()[:, 0]
        x = q.index_select(2, chosen)
        return attention(x, x, x, mask=masks.documents(ids[chosen]) & (lambda b, h, i, j: j < x.shape[2] - 1))

    q, *_, ids = operands(19)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(Compiled(kept)(q, ids), kept(q, ids), [q])


def test_backward_uses_the_forward_values_of_captures():
    q, k, v, _, ids = operands(19)
    expected = gradients(attention(q, k, v, mask=masks.documents(ids)), (q, k, v))
    out = Compiled(lambda ids: attention(q, k, v, mask=masks.documents(ids)))(ids)
    ids.zero_()
    assert_close(gradients(out, (q, k, v)), expected)


def test_frozen_inside_copies_the_captures():
    def function(q, ids):
        ids = ids.clone()
        mask = (masks.documents(ids) & masks.causal()).frozen()
        ids.zero_()
        return attention(q, q, q, mask=mask)

    q, *_, ids = operands(19)
    assert torch.equal(Compiled(function)(q, ids), function(q, ids))


def test_dropout_draws_a_new_seed_each_call():
    q = normal(1, 2, 19, 8)
    compiled = Compiled(lambda q: attention(q, q, q, dropout=0.5))
    assert not torch.equal(compiled(q), compiled(q))


def test_a_function_that_dynamo_cannot_capture_breaks_the_graph():
    seen = []

    def noisy(b, h, i, j):
        seen.append(repr(type(i)))
        return j <= i

    q = normal(1, 2, 19, 8)
    got = Compiled(lambda q: attention(q * 2, q, q, mask=noisy) + 1, fullgraph=False)(q)
    assert_same(got, dense(q * 2, q, q, mask=lambda b, h, i, j: j <= i) + 1, [q])


def test_a_missing_hook_breaks_the_graph(monkeypatch):
    assert internals.dynamo_hooks() is not None
    monkeypatch.setattr(dynamo, "_HOOKS", None)
    q, k, v, *rest = args = (*operands(19), 4)
    compiled = Compiled(lambda q: attention(q * 2, k, v, **lambdas(*rest)) + 1, fullgraph=False)
    assert_same(compiled(q), attention(q * 2, k, v, **lambdas(*rest)) + 1, args)
    assert len(compiled.graphs) == 2


def test_errors_keep_their_words():
    q, k, v, _, ids = operands(19)
    with pytest.raises(ValueError, match="k and v must have the same length"):
        Compiled(attention)(q, k, v[:, :, 1:])
    with pytest.raises(RuntimeError, match="a mask must be boolean"):
        Compiled(lambda: attention(q, k, v, mask=lambda b, h, i, j: i - j))()
    with pytest.raises(attnloom.TraceError, match="needs a single True or False"):
        Compiled(lambda: attention(q, k, v, mask=lambda b, h, i, j: j <= i and ids[i] > 0), fullgraph=False)()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_stock_masks_serve_torchs_create_block_mask(is_compiled):
    ids = torch.arange(64) // 24
    create = Compiled(flex.create_block_mask, dynamic=False) if is_compiled else flex.create_block_mask
    got = create(masks.documents(ids) & masks.sliding_window(9), 1, 1, 64, 64, "cpu", 8)
    plain = lambda b, h, i, j: (ids[i] == ids[j]) & (j <= i) & (i - j < 9)  # noqa: E731
    assert torch.equal(got.to_dense(), flex.create_block_mask(plain, 1, 1, 64, 64, "cpu", 8).to_dense())


@pytest.mark.parametrize(
    "function",
    [
        attnloom.attention,
        attnloom.paged_attention,
        compat.scaled_dot_product_attention,
        compat.flash_attn_func,
        compat.flash_attn_varlen_func,
    ],
)
def test_every_argument_is_staged_under_its_own_name(function):
    arguments = {name: torch.zeros(()) for name in inspect.signature(function).parameters}
    with mock.patch.object(FRONTEND, "is_staging"), mock.patch("attnloom.frontends.torch.dynamo.stage") as stage:
        function(**arguments)
    staged = {name: id(x) for name, x in stage.call_args.args[1].items() if x is not None}  # SDPA adds an empty variant
    assert staged == {name: id(x) for name, x in arguments.items()}
