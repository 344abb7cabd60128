"""Time attnloom from JAX beside the same kernels from torch and JAX's cuDNN attention, on one GPU. Prints Markdown.

    XLA_PYTHON_CLIENT_PREALLOCATE=false python benchmarks/jax_gpu.py --rows causal-d128-8k,docs

A figure is the wall time of a burst of calls over their number, the best of several bursts from a rested card. The
schedule is built in every call. JAX's results must agree with torch's before they are timed.
"""

import argparse
import math
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gpu_cases import CAP, TRAINING, WINDOW
from saving import Row, save
from timing import print_head, print_row

import attnloom
from attnloom import masks, scores

BURST_MS, ROUNDS = 20, 3  # a burst's length, beside which the wait for its first call is small
TOLERANCE = 1e-2  # on the relative difference, since the backward pass adds in no fixed order
PASSES = "forward", "training"


def attend(case, backend, q, k, v, ids):
    mask = {"dense": None, "docs": masks.documents(ids) & masks.causal(), "window": masks.sliding_window(WINDOW)}
    score = scores.softcap(CAP) if case.kind == "softcap" else None
    return attnloom.attention(
        q, k, v, mask=mask.get(case.kind, masks.causal()), score=score, layout="bshd", backend=backend
    )


def cudnn(case, q, k, v, ids):
    window = (WINDOW - 1, 0) if case.kind == "window" else None
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=case.kind != "dense", local_window_size=window, implementation="cudnn"
    )


def torch_calls(function, q, k, v, d_out, ids):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]

    def both():
        out = function(*leaves, ids)
        return out, *torch.autograd.grad(out, leaves, d_out)

    return (lambda: function(q, k, v, ids)), both


def jax_calls(function, q, k, v, d_out, ids):
    @jax.jit
    def both(q, k, v, d_out, ids):
        out, pull_back = jax.vjp(lambda *qkv: function(*qkv, ids), q, k, v)
        return out, *pull_back(d_out)

    forward = jax.jit(function)
    return (lambda: forward(q, k, v, ids)), lambda: both(q, k, v, d_out, ids)


def contenders(case, backend):
    """{name: a call for each pass}, compiled and checked."""
    ids = np.searchsorted(case.document_bounds(), np.arange(case.length), side="right").astype(np.int32)
    tensors = [*case.arrays(), torch.from_numpy(ids).cuda()]
    torch.cuda.synchronize()
    arrays = [jnp.array(jnp.from_dlpack(x)) for x in tensors]
    calls = {
        "torch": torch_calls(lambda *args: attend(case, backend, *args), *tensors),
        "jax": jax_calls(lambda *args: attend(case, backend, *args), *arrays),
    }
    if case.kind in ("dense", "causal", "window"):
        calls["cudnn"] = jax_calls(lambda *args: cudnn(case, *args), *arrays)
    results = {name: jax.block_until_ready([call() for call in own])[1] for name, own in calls.items()}
    for name in calls.keys() - {"torch"}:
        for got, wanted in zip(map(torch.from_dlpack, results[name]), results["torch"], strict=True):
            assert (got.float() - wanted.float()).norm() < TOLERANCE * wanted.float().norm(), f"{name} differs"
    return calls


def burst_ms(call, count):
    time.sleep(0.03)  # an H100 lowers its clock under sustained load
    start = time.perf_counter()
    for _ in range(count):
        result = call()
    jax.block_until_ready(result)
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / count


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", default=",".join(TRAINING), help="training shapes of gpu_cases.py, with commas")
    parser.add_argument("--backend", choices=["hopper", "triton"], help="by default, the fastest")
    parser.add_argument("--save", metavar="FILE")
    options, saved = parser.parse_args(), []
    machine = f"{torch.cuda.get_device_name()}, JAX {jax.__version__}, torch {torch.__version__}"
    title = f"{machine}, back end {options.backend or 'chosen'}. Milliseconds, with the ratio to torch or to JAX."
    print_head(title, ["case", "pass"], ["from torch", "from JAX", "JAX's cuDNN"])
    for row in options.rows.split(","):
        calls = contenders(TRAINING[row], options.backend)
        for number, name in enumerate(PASSES):
            best = dict.fromkeys(calls, math.inf)
            count = max(20, round(BURST_MS / burst_ms(calls["torch"][number], 5)))
            for contender in [*calls] * ROUNDS:
                best[contender] = min(best[contender], burst_ms(calls[contender][number], count))
            ours = f"{best['jax']:.3f} ({best['jax'] / best['torch']:.3f}x)"
            peer = f"{best['cudnn']:.3f} ({best['cudnn'] / best['jax']:.2f}x)" if "cudnn" in best else "-"
            print_row(row, name, f"{best['torch']:.3f}", ours, peer)
            saved.append(Row("beside torch", row, name, best["jax"], "attnloom from torch", best["torch"]))
            saved.append(Row("beside cuDNN", row, name, best["jax"], "JAX's cuDNN", best.get("cudnn")))
        if options.save:
            save(options.save, machine, saved)


if __name__ == "__main__":
    main()
