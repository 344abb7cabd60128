"""NumPy, JAX, torch's compiler and autocast, CUDA graphs, and asking for a gradient."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests.conformance.targets import HAS_GPU
from tests.paged.batches import Batch, check, moved, window
from tests.torch_frontend.support import Compiled

BATCH = Batch((150, 40, 0, 77), (1, 4, 0, 30), stored=torch.float8_e4m3fn, scales="token")
EXPECTED = {"mask": window(50), "score": lambda score, *_: 5 * torch.tanh(score / 5)}
on_the_cpu = pytest.mark.parametrize("backend", ["cpu", "portable"])


def decode(arrays, backend=None):
    variant = {"mask": masks.sliding_window(50), "score": scores.softcap(5.0)}
    return attnloom.paged_attention(**arrays, **variant, return_lse=True, backend=backend)


def as_numpy(arrays):
    def converted(x):
        is_float8 = x.dtype is torch.float8_e4m3fn
        return x.view(torch.uint8).numpy().view(ml_dtypes.float8_e4m3fn) if is_float8 else x.numpy()

    return {name: converted(x) for name, x in arrays.items() if x is not None}


def as_jax(arrays):
    return jax.device_put(as_numpy(arrays), jax.devices("cpu")[0])


def as_torch(results):
    return [torch.tensor(np.asarray(x)) for x in results]


@on_the_cpu
def test_numpy_with_negative_strides(backend):
    arrays = BATCH.arrays()
    reversed_in_memory = {name: x[::-1].copy()[::-1] for name, x in as_numpy(arrays).items()}
    check(as_torch(decode(reversed_in_memory, backend)), arrays, **EXPECTED)


@on_the_cpu
def test_jax_under_jit(backend):
    arrays = BATCH.arrays()
    check(as_torch(jax.jit(decode, static_argnums=1)(as_jax(arrays), backend)), arrays, **EXPECTED)


def test_jax_raises_for_a_bad_entry_or_under_jit_gives_nan():
    bad = as_jax(BATCH.arrays())
    bad["page_table"] = bad["page_table"].at[3, 4].set(2**30)
    with pytest.raises(IndexError, match=r"page_table\[3, 4\]"):
        decode(bad)
    assert all(jnp.isnan(x).all() for x in jax.jit(decode)(bad))


def test_float64_runs_on_portable():
    arrays = replace(BATCH, dtype=torch.float64, stored=None, scales=None).arrays()
    check(decode(arrays), arrays, **EXPECTED)


@pytest.mark.parametrize("stored", [None, torch.int8])
def test_autocast_never_converts_the_pages(stored):
    arrays = replace(BATCH, stored=stored).arrays()
    with torch.autocast("cpu", torch.bfloat16):
        got = decode(arrays | {"q": arrays["q"].bfloat16()})
    rounded = arrays["q"].bfloat16()
    check(got, arrays | {"q": rounded if stored else rounded.float()}, **EXPECTED)


def test_torch_compile_makes_one_graph_for_all_lengths():
    compiled = Compiled(decode)
    for batch in BATCH, replace(BATCH, kv_lengths=(9, 300, 64, 5, 1, 2, 3), q_lengths=(9, 1, 2, 0, 1, 2, 3)):
        arrays = replace(batch, heads=(6, 3), dims=(24, 24)).arrays() | {"v_scale": 0.25}
        arrays["page_table"] = torch.cat([arrays["page_table"]] * 3, 1)  # equal sizes would be tied in the graph
        check(compiled(arrays), arrays, **EXPECTED)
    assert len(compiled.graphs) == 1
    with pytest.raises(ValueError, match="kv_lengths"):
        compiled(arrays | {"kv_lengths": -arrays["kv_lengths"]})


@pytest.mark.parametrize("name", ["q", "k_scale"])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_torch_says_that_there_is_no_gradient(name, is_compiled):
    arrays = BATCH.arrays()
    arrays[name].requires_grad_()
    got = (Compiled(decode, dynamic=False) if is_compiled else decode)(arrays)
    with torch.no_grad():
        check(got, arrays, **EXPECTED)
    with pytest.raises(attnloom.UnsupportedError, match="paged_attention has no gradient"):
        got[0].sum().backward()


def test_it_says_so_after_the_cache_has_changed_too():
    arrays = Batch((9,)).arrays()
    out, _ = decode(arrays | {"q": arrays["q"].requires_grad_()})
    arrays["k_pages"].zero_()
    with pytest.raises(attnloom.UnsupportedError, match="paged_attention has no gradient"):
        out.sum().backward()


def test_jax_says_that_there_is_no_gradient():
    arrays = as_jax(BATCH.arrays())
    with pytest.raises(attnloom.UnsupportedError, match="paged_attention has no gradient"):
        jax.grad(lambda q: decode(arrays | {"q": q})[0].sum())(arrays["q"])


@pytest.mark.gpu
@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
@pytest.mark.parametrize("backend", ["triton", "portable"])
def test_a_cuda_graph_follows_the_lengths_and_the_table(backend):
    def sized(batch, seed):
        """The same shapes whatever the lengths."""
        pages = sum(-(-length // 16) for length in batch.kv_lengths)
        arrays = replace(batch, spare_pages=200 - pages, spare_rows=40 - sum(batch.q_lengths)).arrays(seed)
        table = arrays["page_table"]
        return arrays | {"page_table": torch.nn.functional.pad(table, (0, 190 - table.shape[1]), value=-7)}

    fixed = moved(sized(BATCH, 0), "cuda")
    decode(fixed, backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = decode(fixed, backend)
    for seed, (kv_lengths, q_lengths) in enumerate([((2900, 1, 33, 0), (2, 1, 33, 0)), ((5, 6, 7, 8), (1, 1, 1, 1))]):
        arrays = sized(replace(BATCH, kv_lengths=kv_lengths, q_lengths=q_lengths), seed + 1)
        for name, x in arrays.items():
            fixed[name].copy_(x)
        graph.replay()
        check([x.cpu() for x in results], arrays, **EXPECTED)
