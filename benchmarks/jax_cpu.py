"""Time attnloom beside `jax.nn.dot_product_attention` on the CPU, both under `jit`. Prints Markdown.

    JAX_PLATFORMS=cpu python benchmarks/jax_cpu.py

Both use every core that the process may; `taskset` limits that. Their results must agree before they are timed.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
from llvmlite.binding import get_host_cpu_name
from saving import Row, save
from timing import print_head, print_row, race

import attnloom
from attnloom import masks
from attnloom.frontends.cores import usable_cores

BATCH, LENGTH, HEADS, DIM = 1, 2048, 8, 64
DOCUMENTS = 8
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}  # on the relative difference
ROWS = [("causal", "float32"), ("causal", "bfloat16"), ("documents", "float32")]


def ours(kind, q, k, v, ids):
    mask = masks.causal() if kind == "causal" else masks.causal() & masks.documents(ids)
    return attnloom.attention(q, k, v, mask=mask, layout="bshd", backend="cpu")


def theirs(kind, q, k, v, ids):
    mask = None if kind == "causal" else ids[:, None] == ids
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True)


def with_gradients(function, d_out, q, k, v, ids):
    out, pull_back = jax.vjp(lambda *qkv: function(*qkv, ids), q, k, v)
    return out, *pull_back(d_out)


def wait_for(function, args):
    return jax.block_until_ready(function(*args))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=1.5, help="for each contender in each row")
    parser.add_argument("--save", metavar="FILE")
    arguments, saved = parser.parse_args(), []
    random = np.random.default_rng(0)
    ids = jnp.asarray(np.sort(random.integers(DOCUMENTS, size=LENGTH)))
    title = f"JAX {jax.__version__}, {usable_cores()} cores, {LENGTH} tokens, {HEADS} heads of {DIM}. Milliseconds."
    print_head(title, ["mask", "dtype", "pass"], ["attnloom", "jax.nn.dot_product_attention", "ratio"])
    for kind, dtype in ROWS:
        d_out, *qkv = jnp.asarray(random.normal(size=(4, BATCH, LENGTH, HEADS, DIM)), dtype)
        for name, args in ("forward", (*qkv, ids)), ("training", (d_out, *qkv, ids)):
            calls = {}
            for contender in (ours, theirs):
                function = functools.partial(contender, kind)
                function = function if name == "forward" else functools.partial(with_gradients, function)
                calls[contender] = functools.partial(wait_for, jax.jit(function), args)
            got, wanted = (np.asarray(call(), np.float32) for call in calls.values())
            assert np.linalg.norm(got - wanted) < TOLERANCES[dtype] * np.linalg.norm(wanted), "the results differ"
            best = race(calls, arguments.seconds)
            times = (f"{1e3 * best[contender]:.1f}" for contender in calls)
            print_row(kind, dtype, name, *times, f"{best[theirs] / best[ours]:.1f}x")
            saved.append(Row("JAX", f"{kind}, {dtype}", name, 1e3 * best[ours], "JAX's own", 1e3 * best[theirs]))
    if arguments.save:
        save(arguments.save, f"{get_host_cpu_name()}, {usable_cores()} cores, JAX {jax.__version__}", saved)


if __name__ == "__main__":
    main()
