"""Kernels as XLA custom calls: what they hold, and what happens in other processes and on other versions."""

import gc
import re
import sys

import jax
import pytest

import attnloom
from attnloom import masks
from attnloom.frontends.jax import frames
from tests.jax_frontend.support import assert_close, attend, dense, qkv, run_script, with_gradients
from tests.support import forget_choices


def causal(b, h, i, j):
    return j <= i


def test_a_compiled_call_runs_no_python_and_copies_nothing():
    args = qkv()
    compiled = jax.jit(lambda *x: attend(*x, mask=causal)).lower(*args).compile()
    assert set(re.findall(r'custom_call_target="(\w+)"', compiled.as_text())) == {"attnloom_cpu"}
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
    try:
        stored.deserialize_and_load(*pickle.load(open(folder + "/program", "rb")))(v).block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print("refused" if "built in another process" in str(error) else error)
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
    assert run_script(second, tmp_path, "second") == "refused\n[1.5, 1.5, 3.5, 3.5] 1 False\n"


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
