"""paged_attention on JAX arrays, against the same call on NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnloom
from attnloom import masks, scores
from tests.jax_frontend.support import assert_close, normal

TABLE, KV_LENGTHS, Q_LENGTHS = np.arange(24)[::-1].reshape(3, 8), np.array([300, 0, 77]), np.array([5, 0, 2])


def arrays():
    return normal(8, 4, 16), normal(24, 40, 2, 16, seed=1), normal(24, 40, 2, 16, seed=2)


def attend(q, k, v, table, kv_lengths, q_lengths=Q_LENGTHS, **options):
    variant = {"mask": masks.sliding_window(30), "score": scores.alibi([0.1, 0.2, 0.3, 0.4]), "sinks": [0.0, 1, 2, 3]}
    return attnloom.paged_attention(
        q, k, v, table, kv_lengths, q_lengths=q_lengths, return_lse=True, **variant, **options
    )


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", "float32"), ("cpu", "int8"), ("portable", "float8_e4m3fn")])
def test_under_jit_with_new_lengths(backend, dtype):
    q, *pools = arrays()
    args = (q, *((4 * x).astype(dtype) for x in pools), jnp.asarray(TABLE))
    call = jax.jit(lambda *x: attend(*x, k_scale=0.25, backend=backend))
    for lengths in (KV_LENGTHS, KV_LENGTHS + 11):
        wanted = attend(*map(np.asarray, args), lengths, k_scale=0.25, backend="portable")
        assert_close(call(*args, lengths), wanted)


def test_eager_calls_check_the_table():
    with pytest.raises(IndexError, match=r"page_table\[0, 0\] is 24"):
        attend(*arrays(), jnp.asarray(TABLE + 1), KV_LENGTHS)


def test_vmap_over_layers():
    q, k, v = arrays()
    got = jax.vmap(lambda k: attend(q, k, v, TABLE, KV_LENGTHS)[0])(jnp.stack([k, v]))
    assert_close(got, jnp.stack([attend(q, x, v, TABLE, KV_LENGTHS)[0] for x in (k, v)]))


def test_there_is_no_gradient():
    with pytest.raises(attnloom.UnsupportedError, match="no gradient"):
        jax.grad(lambda *x: attend(*x, TABLE, KV_LENGTHS)[0].sum())(*arrays())
