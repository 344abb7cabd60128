"""Kernels as XLA custom calls: what they hold, and what happens in other processes and on other versions."""

import gc
import re
import sys

import jax
import jax.numpy as jnp
import pytest

import attnloom
from attnloom import masks, scores
from attnloom.frontends.jax import frames, native, recipes
from tests.jax_frontend.support import assert_close, attend, dense, qkv, run_script, with_gradients
from tests.support import forget_choices


def causal(b, h, i, j):
    return j <= i


def test_a_compiled_call_runs_no_python_and_copies_nothing():
    args = qkv()
    compiled = jax.jit(lambda *x: attend(*x, mask=causal)).lower(*args).compile()
    assert set(re.findall(r'custom_call_target="(\w+)"', compiled.as_text())) == {"attnloom_on_cpu"}
    assert not re.search(r" (copy|fusion|transpose)\(", compiled.as_text())
    forget_choices()
    jax.clear_caches()
    gc.collect()
    files = set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        out = compiled(*args).block_until_ready()
    finally:
        sys.setprofile(None)
    assert not any("attnloom" in file for file in files)
    assert_close(out, dense(*args, causal))


SCRIPT = """
import pickle, sys
{imports}
from jax.experimental import serialize_executable as stored

folder, is_first = sys.argv[1], sys.argv[2] == "first"
jax.config.update("jax_compilation_cache_dir", folder)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("/cache_hits")))
v = numpy.arange(1, 5, dtype="float32").reshape(1, 1, 4, 1)
call = jax.jit(lambda v, mask: attnloom.attention(0 * v, v, v, mask=mask, layout="bhsd"))
if not is_first:
    call(v, attnloom.masks.band(1, 1))  # another kernel comes first this time
    print(stored.deserialize_and_load(*pickle.load(open(folder + "/program", "rb")))(v).ravel().tolist())
hits.clear()
print(numpy.asarray(call(v, mask)).ravel().tolist(), sum(hits), "torch" in sys.modules)
if is_first:
    program = stored.serialize(jax.jit(lambda v: call(v, mask)).lower(v).compile())
    pickle.dump(program, open(folder + "/program", "wb"))
"""


def test_programs_in_another_process_and_either_order_of_imports(tmp_path):
    make_mask = "mask = attnloom.masks.documents([0, 0, 1, 1])"
    first = SCRIPT.format(imports=f"import attnloom, numpy\n{make_mask}\nassert 'jax' not in sys.modules\nimport jax")
    second = SCRIPT.format(imports=f"import jax, numpy, attnloom\n{make_mask}")
    assert run_script(first, tmp_path, "first") == "[1.5, 1.5, 3.5, 3.5] 0 False\n"
    assert run_script(second, tmp_path, "second") == "[1.5, 1.5, 3.5, 3.5]\n[1.5, 1.5, 3.5, 3.5] 1 False\n"


SHARDED = """
import sys, jax, numpy, attnloom
from jax.sharding import AxisType, NamedSharding, PartitionSpec

jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("/cache_hits")))
for kind, size in (AxisType.Auto, 2), (AxisType.Auto, 1), (AxisType.Explicit, 2):
    sharding = NamedSharding(jax.make_mesh((2,), ("x",), (kind,)), PartitionSpec(None, None, "x"))
    v = jax.device_put(numpy.arange(1, 5, dtype="float32").reshape(1, 1, 4, 1), sharding)
    call = jax.jit(lambda v: attnloom.attention(0 * v, v, v, mask=attnloom.masks.sliding_window(size), layout="bhsd"))
    hits.clear()
    print(numpy.asarray(call(v)).ravel().tolist(), sum(hits))
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", size == 2)
"""


def test_sharded_programs_come_from_the_persistent_cache(tmp_path):
    pairs, alone = "[1.0, 1.5, 2.5, 3.5]", "[1.0, 2.0, 3.0, 4.0]"
    for hits in 0, 1:
        assert run_script(SHARDED, tmp_path).splitlines() == [f"{values} {hits}" for values in (pairs, alone, pairs)]


def test_a_program_of_another_release_is_refused(monkeypatch):
    args = qkv(length=29)
    monkeypatch.setattr(native, "enrol", lambda launch: 1)  # as if it had been lowered elsewhere
    compiled = jax.jit(attend).lower(*args).compile()
    monkeypatch.setattr(recipes, "__version__", "0.0.0")
    with pytest.raises(jax.errors.JaxRuntimeError, match="another release"):
        compiled(*args).block_until_ready()


def test_an_eager_call_compiles_nothing_for_a_new_number():
    args, compilations = qkv(), []

    def step(number):
        options = {"mask": masks.sliding_window(number), "score": scores.softcap(number / 3), "scale": number / 20}
        return with_gradients(lambda *x: attend(*x, **options, q_offset=number - 4, kv_offset=4 - number // 2))

    def listener(name, *_, **__):
        compilations.append("compile" in name)

    step(4)(*args)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        found = {number: step(number)(*args) for number in (5, 8, 11)}
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not any(compilations)
    assert_close(found[11], jax.jit(step(11))(*args))
    with pytest.raises(IndexError, match="from 900"):
        attend(*args, mask=masks.documents(jnp.zeros(args[0].shape[2], int)), q_offset=900)


@pytest.mark.parametrize("backend", [None, pytest.param("portable", marks=pytest.mark.long)])
def test_export_with_a_symbolic_batch(backend):
    def function(q, k, v, ids):
        options = {"mask": masks.documents(ids), "score": lambda s, b, h, i, j: s * (1 + b), "dropout": 0.2, "seed": 3}
        return jax.value_and_grad(lambda *x: jnp.sin(attend(*x, **options, backend=backend)).mean(), (0, 1, 2))(q, k, v)

    def exported(*shapes):
        kinds = jax.export.symbolic_args_specs(args, shapes)
        unchecked = [jax.export.DisabledSafetyCheck.custom_call(f"attnloom_on_{kind}") for kind in ("cpu", "gpu")]
        return jax.export.export(jax.jit(function), disabled_checks=unchecked)(*kinds)

    q, k, v = (jnp.concatenate([x, -x[:1]]) for x in qkv())
    args = q, k, v, jnp.arange(len(q) * q.shape[2]).reshape(len(q), -1) // 7
    program = exported(*["b, ..."] * 4)
    for some in args, [x[:1] for x in args]:
        assert_close(program.call(*some), jax.jit(function)(*some))
    with pytest.raises(attnloom.UnsupportedError, match="batch may have a symbolic size"):
        exported(*["_, _, n, _"] * 3, "_, n")


def test_an_unknown_interface_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(frames, "version", lambda: (1, 0))
    args = qkv(length=23)
    with pytest.warns(RuntimeWarning, match=r'slower "portable".*version 1\.0 of XLA'):
        assert_close(attend(*args, mask=causal), dense(*args, causal))
    with pytest.raises(attnloom.UnsupportedError, match="does not know"):
        attend(*args, backend="cpu")
    forget_choices()


def test_the_gpu_handler_in_tritons_interpreter(monkeypatch):
    import triton  # noqa: F401  (if first imported under TRITON_INTERPRET, it could compile nothing for other tests)

    monkeypatch.setenv("TRITON_INTERPRET", "1")
    args = qkv(batch=1)
    got = jax.jit(with_gradients(lambda *x: attend(*x, mask=masks.causal(), backend="triton")))(*args)
    assert_close(got, jax.jit(with_gradients(lambda *x: dense(*x, causal)))(*args))

    monkeypatch.setattr("attnloom.backends.gpu.program.GpuLaunch.__call__", lambda *_: 1 / 0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="attnloom: ZeroDivisionError"):
        attend(*args, backend="triton").block_until_ready()
