"""Functions written with jax.numpy mean what JAX makes of them, and become the expressions of the torch spelling."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attnloom
from attnloom import TraceError, masks, scores
from attnloom.arrays import NUMPY
from attnloom.expr.stock import apply_to_arrays
from attnloom.expr.text import show
from attnloom.expr.tracing import Role, trace
from tests.jax_frontend.support import assert_close, attend, dense, normal, on_each_pair, qkv, segments, with_gradients

SHAPE = (2, 3, 11, 11)
IDS, KIND = segments(2, 11), jnp.asarray([2, -1, 0, 1, -3, 2, 0, 1, 1, -2, 0])
GAIN, PAIR, SPOT = normal(3), normal(3, 3), normal(11, 4)
DOUBLE = jax.jit(lambda x: 2 * x)

MASKS = {
    "reads": lambda b, h, i, j: (IDS[b, i] == IDS[b][j]) | (IDS[-1, i - j] > IDS[b, j + 5]),
    "floor": lambda b, h, i, j: jnp.logical_xor((i - j) // -3 == -1, (j - i) % (h + 2) == 1),
    "divmod": lambda b, h, i, j: jnp.equal(*jnp.divmod(i - 2 * j, 4)),
    "truncation": lambda b, h, i, j: jax.lax.div(i - j, 3) + jax.lax.rem(j - i, 4) > 0,
    "bits": lambda b, h, i, j: jnp.not_equal(((i << h) ^ ~j) >> 1 & 3 | b, 3),
    "computed-array": lambda b, h, i, j: jnp.cumsum(IDS, 1)[b, i] - (IDS[b] * 2 + h)[j] > jnp.arange(3)[h],
    "sliced": lambda b, h, i, j: IDS[b, 1:][i] >= IDS[b, ::-1][j] - IDS[b, 2::3][i - j],
    "short-axes": lambda b, h, i, j: jnp.any(SPOT[i] > SPOT[j] + 1) & ~jnp.all(jnp.stack([i > 3, j > 3])),
    "take": lambda b, h, i, j: jnp.take(KIND, i + j, fill_value=7) > IDS.at[b, i - j].get(mode="clip"),
    "vector-index": lambda b, h, i, j: KIND[jnp.array([i, j])].sum() > KIND[IDS[:, j]].max(),
    "constant": lambda b, h, i, j: jnp.array(True) | jnp.any(IDS > 0),
    "cond": lambda b, h, i, j: jax.lax.cond(i > 4, lambda: j < DOUBLE(h), lambda: jnp.clip(j, 2, 5) == i),
}
SCORES = {
    "elementary": lambda s, b, h, i, j: (
        jnp.tanh(s) * jnp.exp(GAIN[h]) + jnp.log1p(s * s) - jnp.sin(i) / jnp.sqrt(j + 1)
    ),
    "more": lambda s, b, h, i, j: jnp.exp2(s) + jnp.log2(2.0 + j) * jax.lax.rsqrt(1 + s**2) + jnp.tan(jnp.cos(s)),
    "nn": lambda s, b, h, i, j: jax.nn.relu(s) + jax.nn.silu(s) + jax.nn.softplus(-s) + jax.nn.log_sigmoid(s),
    "gelu": lambda s, b, h, i, j: jax.nn.gelu(s) + jax.nn.gelu(s, approximate=False) + jax.scipy.special.erf(s),
    "rounding": lambda s, b, h, i, j: jnp.floor(s) + jnp.round(j / 2) + (3 * s).astype(int) + s % 0.75 + jnp.sign(s),
    "powers": lambda s, b, h, i, j: jnp.power(2.0, -h) * jnp.abs(s) ** 1.5 + jnp.minimum(s, 0.3) ** 2.0,
    "nested": lambda s, b, h, i, j: s + PAIR[KIND[i], KIND[j]] + SPOT[i] @ SPOT[j] + SPOT[i].reshape(2, 2).T[0, b],
    "hiding": lambda s, b, h, i, j: jnp.where(j <= i, s / jnp.sqrt(2.0), -jnp.inf),
}


def evaluated(function, role, *values):
    traced = trace(function, role)
    traced = traced._replace(arrays=tuple(map(NUMPY.to_numpy, traced.arrays)))
    return np.broadcast_to(apply_to_arrays(traced, role, (*values, *np.indices(SHAPE))), SHAPE)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_means_what_it_does_in_jax(name):
    wanted = jax.jit(lambda: on_each_pair(MASKS[name], SHAPE))()
    np.testing.assert_array_equal(evaluated(MASKS[name], Role.MASK), wanted)


@pytest.mark.parametrize("name", SCORES)
def test_a_score_means_what_it_does_in_jax(name):
    dots = normal(*SHAPE)
    wanted = jax.jit(lambda x: on_each_pair(SCORES[name], SHAPE, x))(dots)
    np.testing.assert_allclose(evaluated(SCORES[name], Role.SCORE, np.asarray(dots)), wanted, rtol=1e-5, atol=1e-5)


def test_division_and_indexing_are_folded_back():
    def text(ids, xp):
        traced = trace(
            lambda b, h, i, j: xp.where(ids[b, i] == ids[b][j], i // 8 == j // 8, (i - j) % 4 == 0), Role.MASK
        )
        return show(traced.root, traced.scalars)

    assert text(IDS, jnp) == text(attnloom.table(np.asarray(IDS)), np)


def test_a_bare_index_is_checked_against_its_axis():
    with pytest.raises(IndexError, match=r"shape \(2, 11\) is read along axis 1 at q_idx"):
        attend(*qkv(), mask=lambda b, h, i, j: IDS[b, i] > 0)


def test_our_own_operations_inside_a_jnp_function():
    q, k, v = qkv()
    reach, ids = np.arange(80).reshape(2, 40) % 7, segments(2, 45)

    def ours(slopes, window):
        def mask(b, h, i, j):
            is_near = attnloom.table(reach)[b][attnloom.index(i)] >= attnloom.table([0, 1])[h] + abs(i - j)
            stock = masks.documents(ids + 1) & masks.sliding_window(window).frozen()
            return jnp.logical_or(is_near, stock(b, h, i, j)) | (i == j)

        return attend(q, k, v, mask=mask, score=lambda s, *at: jnp.tanh(scores.alibi(slopes)(s, *at)), q_offset=5)

    def plain(slopes, window):
        def mask(b, h, i, j):
            d = i + 5 - j
            return (jnp.asarray(reach)[b, i] >= h + abs(d)) | (ids[b, i + 5] == ids[b, j]) & (d >= 0) & (d < window)

        return dense(
            q,
            k,
            v,
            lambda b, h, i, j: mask(b, h, i, j) | (i + 5 == j),
            lambda s, b, h, i, j: jnp.tanh(s - slopes[h] * abs(i + 5 - j)),
        )

    with jax.checking_leaks():
        got, wanted = (
            jax.jit(lambda x, w, f=f: with_gradients(lambda x: f(x, w))(x))(normal(2) / 9, 12) for f in (ours, plain)
        )
    assert_close(got, wanted)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_integers_have_64_bits_without_x64(backend):
    stamps = np.arange(40) // 7 * 2**32 + 5

    def mask(b, h, i, j):
        is_same = attnloom.table(stamps)[i] == attnloom.table(stamps)[j]
        return jnp.logical_or(is_same, (i * 2**40 + j * 1_000_003 * 1_000_003) % 11 == 0)

    i, j = np.indices((40, 40))
    visible = jnp.asarray((i // 7 == j // 7) | ((i * 2**40 + j * 1_000_003**2) % 11 == 0))
    got = jax.jit(lambda *x: attend(*x, mask=mask, backend=backend))(*qkv())
    assert_close(got, jax.jit(lambda *x: dense(*x, lambda b, h, i, j: visible[i, j]))(*qkv()))


def test_a_closure_is_read_afresh():
    def mask(b, h, i, j):
        return jnp.abs(i - j) < widths[h]

    for widths in (jnp.asarray([1, 2, 3]), jnp.asarray([4, 0, 9])):
        assert evaluated(mask, Role.MASK)[0, :, 0].sum(-1).tolist() == widths.tolist()


def branches(b, h, i, j):
    return jnp.abs(i - j) < 4 and j <= i


def factors(b, h, i, j):
    return jnp.linalg.cholesky(PAIR * i)[0, 0] > 0


def reads_numpy(b, h, i, j):
    return np.arange(11)[jnp.abs(i)] > 0


def draws(b, h, i, j):
    return jax.random.uniform(jax.random.fold_in(jax.random.key(0), i)) < 0.5


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (branches, "(jnp.abs(i - j) < 4) & (j <= i)"),
        (factors, "`cholesky`, which cannot run in a kernel"),
        (reads_numpy, "attnloom.table(array)"),
        (draws, "`dropout`"),
    ],
)
def test_errors_point_at_the_line(function, words):
    with pytest.raises(TraceError) as caught:
        trace(function, Role.MASK)
    assert f"test_tracing.py, line {function.__code__.co_firstlineno + 1}" in str(caught.value)
    assert f"`{function.__name__}`" in str(caught.value)
    assert words in str(caught.value)


def test_a_mask_must_be_boolean():
    with pytest.raises(TraceError, match="must be boolean"):
        trace(lambda b, h, i, j: jnp.abs(i - j), Role.MASK)


HALVES, OCTETS = (jnp.arange(11) / 10).astype(jnp.bfloat16), (jnp.arange(11) * 37).astype(jnp.uint8)
CASTS = {
    "by the dtype": lambda b, h, i, j: jnp.int32((KIND[i] + j) * 1103515245) >= 0,
    "by asarray": lambda b, h, i, j: jnp.asarray((KIND[i] + j) * 1103515245, dtype=jnp.int32) >= 0,
    "wraps": lambda b, h, i, j: jnp.greater_equal(((KIND[i] + j) * 1103515245).astype(jnp.int32), 0),
    "narrows": lambda b, h, i, j: jnp.int8(i * 50) > jnp.asarray(j * 40.0, jnp.int8) - 100,
    "rounds": lambda b, h, i, j: jax.lax.convert_element_type(j + 256.0, jnp.bfloat16).astype(float) == i + 256,
    "own-dtype": lambda b, h, i, j: (HALVES[j] == 0.1) | (~OCTETS[i] > 200),
    "powers": lambda b, h, i, j: jnp.power(10.0, j % 8).astype(int) == 10 ** (i % 8),
}


@pytest.mark.parametrize("name", CASTS)
def test_casts_round_and_wrap(name):
    np.testing.assert_array_equal(evaluated(CASTS[name], Role.MASK), on_each_pair(CASTS[name], SHAPE))


def test_promotion_does_not_round():
    found = evaluated(lambda s, b, h, i, j: HALVES[10] * (j + 256), Role.SCORE, np.float32(0))
    np.testing.assert_array_equal(found[0, 0, 0], np.arange(11) + 256)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_a_float64_table_keeps_its_digits_without_x64(backend):
    times = attnloom.table(1.7e9 + 10.0 * np.arange(40))
    got = attend(*qkv(), mask=lambda b, h, i, j: jnp.abs(times[i] - times[j]) < 60, backend=backend)
    assert_close(got, dense(*qkv(), lambda b, h, i, j: abs(i - j) < 6))


through = jax.custom_jvp(jnp.floor)
through.defjvps(lambda tangent, result, x: tangent * x)
doubled = jax.custom_vjp(lambda x, y: x * y)
doubled.defvjp(lambda x, y: (x * y, (x, y)), lambda saved, gradient: (2 * gradient * saved[1], -gradient))
clipped = jax.custom_vjp(lambda x: 2 * x)
clipped.defvjp(lambda x: (2 * x, None), lambda _, gradient: (jnp.clip(gradient, -1, 1),))


def test_gradients_follow_stop_gradient_and_custom_rules():
    def run(attention):
        def call(q, gain):
            def score(s, b, h, i, j):
                return doubled(s, gain[h]) * jax.lax.stop_gradient(jnp.tanh(s)) + through(gain[h] * j)

            return attention(q, *qkv()[1:], score=score)

        return jax.jit(with_gradients(call))(qkv()[0], jnp.asarray([0.37, -0.61]))

    assert_close(run(attend), run(dense))


def test_a_rule_that_cannot_be_honoured_warns():
    with pytest.warns(UserWarning, match="its forward is differentiated"):
        trace(lambda s, b, h, i, j: clipped(s), Role.SCORE)
