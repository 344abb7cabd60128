"""jit, grad, jvp, vmap, checkpoint and scan, against dense attention under the same transform."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnloom
from attnloom import masks, scores
from tests.jax_frontend.support import assert_close, attend, dense, normal, qkv, segments, with_gradients
from tests.support import SCALE

IDS, SLOPES, SINKS = segments(2, 40), normal(2) / 9, normal(2, seed=1)


def layer(attention, q, k, v, slopes, sinks, ids=IDS):
    def mask(b, h, i, j):
        return (ids[b, i] == ids[b, j]) & (j <= i + b)

    return attention(q, k, v, mask=mask, score=lambda s, b, h, i, j: s + slopes[h] * (j - i), sinks=sinks)


def check(transform, *args, backend=None):
    ours, plain = (functools.partial(layer, x) for x in (functools.partial(attend, backend=backend), dense))
    assert_close(jax.jit(transform(ours))(*args), jax.jit(transform(plain))(*args))


def test_eager_gradients():
    args = (*qkv(), SLOPES, SINKS)
    wanted = jax.jit(with_gradients(functools.partial(layer, dense)))(*args)
    assert_close(with_gradients(functools.partial(layer, attend))(*args), wanted)
    with jax.disable_jit(), jax.numpy_rank_promotion("raise"):
        assert_close(with_gradients(functools.partial(layer, attend))(*args), wanted)


def test_forward_mode():
    args = (*qkv(), SLOPES, SINKS)
    tangents = tuple(normal(*x.shape, seed=7) for x in args)
    check(lambda f: lambda *x: jax.jvp(f, x, tangents), *args)
    check(lambda f: jax.jacfwd(f, 3), *args, backend="portable")


@pytest.mark.long
def test_mapped_forward_mode():
    q, k, v = qkv(3)

    def transform(f):
        return jax.vmap(lambda q, slopes: jax.jvp(f, (q, k[0], v[0], slopes, SINKS), (-q, q, v[1], slopes, SINKS)))

    check(transform, q, normal(3, 2) / 9)


def test_a_loss_that_stops_the_tangent_needs_only_the_kernels():
    def transform(f):
        def loss(*args):
            out, tangent = jax.jvp(f, args, tuple(map(jnp.cos, args)))
            return jnp.square(out - jax.lax.stop_gradient(tangent)).sum()

        return jax.grad(loss, range(5))

    args = (*qkv(), SLOPES, SINKS)
    wanted = jax.jit(transform(functools.partial(layer, dense)))(*args)
    gradient = transform(functools.partial(layer, functools.partial(attend, backend="cpu")))  # which has no others
    assert_close(gradient(*args), wanted)
    if SCALE > 1:
        assert_close(jax.jit(gradient)(*args), wanted)


def test_second_derivatives():
    args = (*qkv(), SLOPES, SINKS)

    def penalised(f):
        gradient = jax.grad(lambda *x: jnp.square(f(*x)).mean(), range(5))
        return jax.grad(lambda *x: sum(jnp.square(y).sum() for y in gradient(*x)) * 1e3, range(5))

    check(penalised, *args)
    if SCALE > 1:
        check(lambda f: jax.hessian(lambda *x: jnp.square(f(*x)).mean(), 3), *args)
        check(lambda f: jax.grad(lambda *x: jnp.square(jax.jvp(f, x, x)[1]).mean(), (0, 3, 4)), *args)
    with pytest.raises(attnloom.UnsupportedError, match="only first derivatives"):
        check(penalised, *args, backend="cpu")


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("mapped", ["q", "ids", "k slopes", "sinks"])
def test_vmap_of_grad(mapped):
    q, k, v = qkv()
    arrays = {"q": q, "k": k[:1], "v": v[:1], "slopes": SLOPES, "sinks": SINKS, "ids": IDS}
    for name in mapped.split():
        shape = arrays[name].shape
        arrays[name] = segments(3, *shape).swapaxes(0, 1) if name == "ids" else normal(shape[0], 3, *shape[1:]) / 3
    axes = [1 if name in mapped.split() else None for name in arrays]
    check(lambda f: jax.vmap(lambda *x: with_gradients(lambda *y: f(*y, x[5]))(*x[:5]), axes), *arrays.values())


def test_grad_of_nested_vmap_over_single_examples():
    ids = segments(3, 2, 1, 40)

    def transform(f):
        axes = (0, 0, 0, None, None, 0)
        return with_gradients(lambda *x: jax.vmap(jax.vmap(f, axes), axes)(*x, ids))

    check(transform, *qkv(3, 2, batch=1), SLOPES, SINKS)


def test_vmap_is_one_kernel_and_keeps_each_calls_dropout():
    def call(q, key):
        return attend(q, q, q, dropout=0.5, seed=key)

    queries, keys = qkv(3)[0], jax.random.split(jax.random.key(0), 3)
    (kernel,) = (x for x in jax.jit(jax.vmap(call)).lower(queries, keys).as_text().splitlines() if "@attnloom" in x)
    assert f"tensor<{queries.shape[0] * queries.shape[1]}x" in kernel
    assert_close(jax.vmap(call)(queries, keys), jnp.stack(list(map(call, queries, keys))))


def test_checkpointed_scan_over_layers():
    def transform(f):
        def model(x, slopes, sinks):
            step = jax.checkpoint(lambda x, own: (x + f(x, x, x, *own), None))
            return jax.lax.scan(step, x, (slopes, sinks))[0]

        return with_gradients(model)

    check(transform, qkv()[0] / 3, normal(3, 2) / 9, normal(3, 2))


def test_merge_is_differentiable_through_an_empty_part():
    def in_parts(q, k, v):
        cuts = (slice(0, 25), slice(25, 40))
        options = {"mask": masks.causal(), "q_offset": 0, "return_lse": True}
        parts = [attend(q, k[:, :, cut], v[:, :, cut], kv_offset=cut.start, **options) for cut in cuts]
        return attnloom.merge(*zip(*parts, strict=True))[0]

    def whole(q, k, v):
        return dense(q, k, v, lambda b, h, i, j: j <= i)

    assert_close(jax.jit(with_gradients(in_parts))(*qkv()), jax.jit(with_gradients(whole))(*qkv()))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_gradients_under_a_huge_bias(backend):
    q, k, v = qkv()
    score = scores.bias(jnp.full((), jnp.finfo(jnp.float32).min))
    d_v = jax.jit(jax.grad(lambda v: attend(q, k, v, score=score, backend=backend).sum()))(v)
    assert_close(d_v, jnp.ones_like(v))


def test_stock_variants_are_pytrees_of_their_arrays():
    traces = []

    @jax.jit
    def call(mask, score):
        traces.append(mask)
        return attend(*qkv(), mask=mask, score=score)

    nearby = masks.Mask(lambda b, h, i, j: j <= i + 2)
    for seed in range(2):
        ids, slopes = segments(2, 40, seed=seed), normal(2, seed=seed)
        mask, score = masks.documents(ids) & nearby | ~masks.band(9, 9).frozen(), scores.alibi(slopes)
        assert [id(x) for x in jax.tree.leaves((mask, score))] == [id(ids), id(slopes)]
        assert_close(call(mask, score), attend(*qkv(), mask=mask, score=score))
    assert len(traces) == 1
    assert jax.tree.structure(jax.tree.map(lambda x: 0, mask)) == jax.tree.structure(mask)
    (d_slopes,) = jax.tree.leaves(jax.grad(lambda score: attend(*qkv(), score=score).sum())(score))
    assert_close(d_slopes, jax.grad(lambda x: attend(*qkv(), score=scores.alibi(x)).sum())(slopes))


def test_no_tracer_stays_in_a_mask():
    mask = masks.tree(jnp.arange(-1, 39))
    with jax.checking_leaks():
        traced = jax.jit(lambda *x: attend(*x, mask=mask))(*qkv())
    assert_close(traced, attend(*qkv(), mask=masks.causal()))


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_new_segment_ids_skip_their_own_tiles(backend):
    """A NaN among the values spoils every tile that is visited, even where the mask hides it."""
    q, k, v = qkv(length=1536, batch=1)
    call = jax.jit(lambda ids: attend(q, k, v.at[:, :, 700].set(jnp.nan), mask=masks.documents(ids), backend=backend))
    for ids, spoiled in (
        ([5, 2, 9], [False, True, False]),
        ([2, 2, 0], [True, True, False]),
        ([1, 0, 0], [False, True, True]),
    ):
        assert np.isnan(call(np.repeat(ids, 512))).reshape(2, 3, -1).any((0, 2)).tolist() == spoiled
    assert call._cache_size() == 1


def test_portable_neither_unrolls_nor_holds_all_pairs():
    def lowered(length):
        x = jax.ShapeDtypeStruct((1, 1, length, 16), jnp.float32)
        return jax.jit(jax.grad(lambda q: attend(q, q, q, mask=masks.causal(), backend="portable").sum())).lower(x)

    short, long = lowered(2**12), lowered(2**18)
    assert long.as_text().count("\n") == short.as_text().count("\n")
    assert long.compile().memory_analysis().temp_size_in_bytes < 16 * (2**18 * 16 * 4)


def test_seeds():
    def dropped(seed):
        return np.asarray(attend(*qkv(), dropout=0.5, seed=seed))

    assert np.array_equal(dropped(3), dropped(jnp.int32(3)))
    assert np.array_equal(dropped(jax.random.key(3)), dropped(jax.random.PRNGKey(3)))
    assert len({dropped(seed).tobytes() for seed in (3, 3 + 2**32, -3, jax.random.key(3), jax.random.key(4))}) == 5
    with pytest.raises(ValueError, match="needs a seed"):
        dropped(None)
    with pytest.raises(ValueError, match="a single key"):
        dropped(jax.random.split(jax.random.key(0)))


def test_bad_calls_raise_while_tracing():
    q, k, v = qkv()
    with pytest.raises(ValueError, match="no default"):
        attnloom.attention(q, k, v)
    with pytest.raises(ValueError, match="same head dim"):
        jax.eval_shape(attend, q, k[..., :4], v)
    with pytest.raises(ValueError, match="four axes"):
        attend(q[0], k[0], v[0])
    with pytest.raises(TypeError, match="k is a numpy array"):
        attend(q, np.asarray(k), v)
    with pytest.raises(attnloom.UnsupportedError, match="force_tpu_interpret_mode"):
        attend(q, k, v, backend="tpu")
