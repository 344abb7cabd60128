"""The Pallas kernels, interpreted and lowered. The conformance suite covers their results."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import attnloom
from attnloom import masks, scores
from attnloom.arrays import library_of
from attnloom.backends import registry
from attnloom.backends.tpu.kernels import Tiles
from tests.conformance.cases import CASES
from tests.conformance.jax_targets import QUICK_TO_COMPILE, to_jax
from tests.jax_frontend.support import assert_close, attend, normal, with_gradients

LENGTH = 512
IDS = jnp.repeat(jnp.arange(3), np.array([100, 156, 256]))


@pytest.mark.long
def test_agrees_with_splash_attention():
    pattern = splash.MultiHeadMask([splash.LocalMask((LENGTH, LENGTH), (199, 0), 0)] * 2)
    peer = splash.make_splash_mha_single_device(pattern, attn_logits_soft_cap=5.0, interpret=True)

    def theirs(q, k, v):
        return peer(q / 128**0.5, k, v, splash.SegmentIds(IDS, IDS))

    def ours(q, k, v):
        mask = masks.documents(IDS) & masks.sliding_window(200)
        return attend(q[None], k[None], v[None], mask=mask, score=scores.softcap(5.0), backend="tpu")[0]

    qkv = [normal(heads, LENGTH, 128, seed=seed) for seed, heads in enumerate((2, 1, 1))]
    with pltpu.force_tpu_interpret_mode():
        got = jax.jit(with_gradients(ours), compiler_options=QUICK_TO_COMPILE)(*qkv)
    assert_close(got, jax.jit(with_gradients(theirs))(*qkv))


def test_segment_ids_skip_tiles_at_run_time():
    steps, when_due = [], Tiles._when_due

    def counted(tiles, visit, step):
        def count_and_step(is_partial):
            jax.debug.callback(lambda: steps.append(is_partial))
            step(is_partial)

        when_due(tiles, visit, count_and_step)

    q = normal(1, 1, LENGTH, 8)
    call = jax.jit(lambda ids: attend(q, q, q, mask=masks.documents(ids), backend="tpu"))
    with pltpu.force_tpu_interpret_mode(), mock.patch.object(Tiles, "_when_due", counted):
        # Tiles of 128: the first two are mixed and see each other, and the last two are one document.
        for ids, partial, full in (IDS, 3, 5), (0 * IDS, 0, 16), (jnp.arange(LENGTH) // 128, 0, 4):
            steps.clear()
            call(ids).block_until_ready()
            jax.effects_barrier()
            assert (steps.count(True), steps.count(False)) == (partial, full)
    assert call._cache_size() == 1


def lowered_for_tpu(function, *args):
    return jax.export.export(jax.jit(function), platforms=["tpu"])(*args).mlir_module()


_SKIPPED = ("segments-", "length-", "empty-")  # the same kernels as other cases, or none


@pytest.mark.sampled(0.4)
@pytest.mark.parametrize(
    "case",
    [x for x in CASES if x.is_required and x.dtype.itemsize < 8 and not x.name.startswith(_SKIPPED)] + [CASES[-6]],
    ids=lambda case: case.name,
)
def test_lowers_for_tpu(case):
    def function(floats, others):
        options = case.options(mock.Mock(**floats, **others), jnp)
        return attnloom.attention(*map(floats.get, "qkv"), **options, layout=case.layout, backend="tpu")

    arrays = {name: to_jax(x, None) for name, x in case.arrays()[0].items()}
    floats = {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    others = {name: x for name, x in arrays.items() if name not in floats}
    try:
        text = lowered_for_tpu(lambda x, y: with_gradients(functools.partial(function, others=y))(x), floats, others)
    except attnloom.UnsupportedError as refusal:
        assert case.name in ("tree", "blocks", "dense-mask") and "depends on both" in str(refusal)
    else:
        assert text.count("@tpu_custom_call") == 3


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_cast_of_each_pair_rounds_and_lowers(dtype):
    values = np.float32([*(np.arange(-4100, 4100) * 2.0**-26), *np.arange(-4100, 4100), 65519, 65520, 3.4e38, np.nan])
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            library_of(IDS).rounded(jnp.asarray(values), dtype.__name__), values.astype(dtype).astype(np.float32)
        )
    function = with_gradients(lambda q: attend(q, q, q, score=lambda s, *_: s.astype(dtype), backend="tpu"))
    assert lowered_for_tpu(function, normal(1, 2, 200, 8)).count("@tpu_custom_call") == 3


def test_what_exceeds_a_memory_runs_on_portable():
    def many_tables(s, b, h, i, j):
        return sum((table[i] * (j - n) for n, table in enumerate(tables)), s)

    tables, q = [jnp.ones(128)] * 300, jax.ShapeDtypeStruct((4096, 16, 128, 8), "float32")
    by_entry = {"mask": lambda b, h, i, j: j < i + b + h}
    for options, memory in (by_entry, "scalar"), ({"score": many_tables}, "vector"):
        with pytest.raises(attnloom.UnsupportedError, match=f"{memory} memory"):
            lowered_for_tpu(lambda q, options=options: attend(q, q, q, **options, backend="tpu"), q)
    with pytest.warns(RuntimeWarning, match='slower "portable".*scalar memory'):
        assert "tpu_custom_call" not in lowered_for_tpu(lambda q: attend(q, q, q, **by_entry), q)


def test_what_mosaic_cannot_lower_runs_on_portable(monkeypatch):
    registry.warn_once.cache_clear()
    q, table = normal(1, 2, 200, 8), normal(2, 9)
    with pytest.warns(RuntimeWarning, match='slower "portable".*depends on both the query and the key'):
        text = lowered_for_tpu(lambda q, table: attend(q, q, q, score=scores.relative_bias(table)), q, table)
    assert "tpu_custom_call" not in text
    assert "tpu_custom_call" in lowered_for_tpu(lambda q: attend(q, q, q, mask=masks.causal()), q)
