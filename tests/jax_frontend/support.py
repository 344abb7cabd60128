"""Small inputs, and dense attention that lets JAX call the user's functions on each pair."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import attnloom

ROOT = Path(__file__).parents[2]
BATCH, HEADS, LENGTH, DIM = 2, 2, 40, 8


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape).astype(np.float32))


def qkv(*outer, length=LENGTH, batch=BATCH):
    return tuple(normal(*outer, batch, HEADS, length, DIM, seed=seed) for seed in range(3))


def segments(*shape, seed=0):
    return jnp.asarray(np.sort(np.random.default_rng(seed).integers(3, size=shape, dtype=np.int32)))


def on_each_pair(function, shape, *values):
    flat = [jnp.broadcast_to(x, shape).ravel() for x in (*values, *np.indices(shape, np.int32))]
    return jax.vmap(function)(*flat).reshape(shape)


def dense(q, k, v, mask=None, score=None, sinks=None):
    """In layout "bhsd". No row may be empty."""
    logits = jnp.einsum("bhqd,bhkd->bhqk", q, k, precision="highest") * q.shape[3] ** -0.5
    logits = logits if score is None else on_each_pair(score, logits.shape, logits)
    logits = logits if mask is None else jnp.where(on_each_pair(mask, logits.shape), logits, -jnp.inf)
    lse = jax.nn.logsumexp(logits, -1)
    lse = lse if sinks is None else jnp.logaddexp(lse, sinks[:, None])
    return jnp.matmul(jnp.exp(logits - lse[..., None]), v, precision="highest")


def attend(q, k, v, **options):
    return attnloom.attention(q, k, v, layout="bhsd", **options)


def assert_close(got, wanted, tolerance=2e-5):
    """Leaf by leaf, relative to each one's largest value."""
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * max(1, np.abs(y).max(initial=0)), equal_nan=False)


def with_gradients(function):
    """The result, and the gradients of a fixed random loss to all the arguments."""

    def both(*args):
        out, pull_back = jax.vjp(function, *args)
        return out, pull_back(normal(*out.shape, seed=9).astype(out.dtype))

    return both


def run_script(text, *args, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "src"), "JAX_PLATFORMS": "cpu", **environment}
    done = subprocess.run(
        [sys.executable, "-c", text, *map(str, args)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
