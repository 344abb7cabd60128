"""The drop-ins against their originals."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import attnloom
from attnloom import compat, masks, scores
from tests.jax_frontend.support import ROOT, assert_close, normal, run_script, segments, with_gradients

VISIBLE = np.asarray(normal(2, 1, 30, 37) > 0) & (np.arange(30) != 4)[:, None]
CALLS = {
    "causal": {"is_causal": True, "scale": 0.3},
    "mask-with-an-empty-row": {"mask": VISIBLE, "implementation": "xla"},
    "window": {"local_window_size": (3, 1), "return_residual": True},
    "lengths": {
        "query_seq_lengths": np.int32([30, 9]),
        "key_value_seq_lengths": np.int32([0, 20]),
        "local_window_size": 7,
    },
}


def test_the_signature_is_jaxs():
    ours, theirs = (inspect.signature(x.dot_product_attention).parameters.values() for x in (compat, jax.nn))
    assert [(x.name, x.kind, x.default) for x in ours] == [(x.name, x.kind, x.default) for x in theirs]


@pytest.mark.parametrize("name", CALLS)
def test_dot_product_attention(name):
    args = normal(2, 30, 4, 8), normal(2, 37, 2, 8, seed=1), normal(2, 37, 2, 8, seed=2), normal(4, 30, 37)

    def results(module):
        def call(*args):
            result = module.dot_product_attention(*args, **CALLS[name])
            return result[0] + result[1][..., None] if isinstance(result, tuple) else result

        return jax.jit(with_gradients(call))(*args)

    assert_close(results(compat), results(jax.nn))


def test_no_batch_axis():
    x = normal(9, 2, 8)
    assert_close(*(module.dot_product_attention(x, x, x, return_residual=True) for module in (compat, jax.nn)))


@pytest.mark.long
def test_an_nnx_layer_takes_arrays_and_masks():
    x, ids = normal(2, 30, 16), segments(2, 30)
    ours, theirs = (
        nnx.MultiHeadAttention(2, 16, attention_fn=function, decode=False, rngs=nnx.Rngs(0))
        for function in (compat.flax_attention, nnx.dot_product_attention)
    )
    same = nnx.make_attention_mask(ids, ids, jnp.equal)
    wanted = theirs(x, mask=same, is_causal=True)
    assert_close(ours(x, mask=same, is_causal=True), wanted)
    assert_close(ours(x, mask=masks.documents(ids), is_causal=True), wanted)
    for layer in ours, theirs:
        layer(x, mask=same.at[:, :, 3].set(False), sow_weights=True)
    assert_close(*(jax.tree.leaves(nnx.pop(layer, nnx.Intermediate))[0] for layer in (ours, theirs)))
    with pytest.raises(attnloom.UnsupportedError, match="never holds the weights"):
        compat.flax_attention(x, x, x, qk_attn_weights_einsum=jnp.einsum)


def test_a_linen_layer_with_two_batch_axes_and_a_score():
    x, visible, bias = normal(3, 2, 30, 16), VISIBLE[..., :30], normal(2, 30, 30)
    ours, theirs = (
        linen.MultiHeadDotProductAttention(2, attention_fn=function, precision="highest")
        for function in (
            functools.partial(compat.flax_attention, score=scores.bias(bias)),
            functools.partial(linen.dot_product_attention, bias=bias),
        )
    )
    weights = jax.jit(theirs.init)(jax.random.key(0), x)
    sowing = (functools.partial(layer.apply, sow_weights=True, mutable="intermediates") for layer in (ours, theirs))
    assert_close(*(jax.jit(apply)(weights, x, mask=visible) for apply in sowing))


@pytest.mark.parametrize("is_shared", [True, False])
def test_flax_dropout(is_shared):
    zeros, identity = jnp.zeros((2, 32, 2, 32)), jnp.broadcast_to(jnp.eye(32)[:, None], (2, 32, 2, 32))
    options = {"dropout_rate": 0.25, "dropout_rng": jax.random.key(0), "broadcast_dropout": is_shared}
    is_kept = np.asarray(compat.flax_attention(zeros, zeros, identity, **options)) > 0
    assert is_kept.mean() == pytest.approx(0.75, abs=0.05)
    assert (is_kept == is_kept[:1, :, :1]).all() == is_shared
    assert compat.flax_attention(zeros, zeros, identity, **options, deterministic=True).all()


@pytest.mark.long
def test_the_example_trains_and_agrees_with_flax():
    printed = run_script((ROOT / "examples/flax_training.py").read_text(), "--steps", 5, "--length", 256)
    (first, first_peer), (last, last_peer) = (
        map(float, x) for x in re.findall(r"^ +\d+ +(\S+) +(\S+)$", printed, re.M)
    )
    assert (first, last) == pytest.approx((first_peer, last_peer), abs=0.01)
    assert last < first - 1
