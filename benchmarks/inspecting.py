"""Time forward mode and `statistics` beside the forward pass and a training step, on a GPU if there is one.

    python benchmarks/inspecting.py --save results.json
    python benchmarks/inspecting.py --device cpu --threads 2 --random 8

Every time is that of the public torch call, mask building included. `jvp` gives the output too, and has tangents for q,
k and v. `MeanFlow` is a jvp and the backward pass of its output. Contenders take turns, and the best burst counts.
"""

import argparse
import functools
import os
import random
from typing import NamedTuple

import llvmlite.binding as llvm
import torch
from gpu_worker import device_ms
from saving import Row, save
from timing import clock_for, compile_ahead, print_head, print_row, race

import attnloom
from attnloom import masks, scores

VARIANTS = {
    "dense": lambda case, device: {},
    "causal": lambda case, device: {"mask": masks.causal()},
    "window": lambda case, device: {"mask": masks.sliding_window(case.length // 4)},
    "documents": lambda case, device: {"mask": masks.documents(_ids(case.length).to(device)) & masks.causal()},
    "softcap": lambda case, device: {"mask": masks.causal(), "score": scores.softcap(30.0)},
    "alibi": lambda case, device: {"score": scores.alibi(torch.logspace(-1, -3, case.heads, device=device))},
}
BASELINES = {"jvp": "forward", "MeanFlow": "training", "statistics": "training"}
PASSES = "training", "jvp", "statistics"  # between them they use every kernel
PEERS = {"forward": "forward pass", "training": "training step"}


class Case(NamedTuple):
    variant: str
    batch: int
    heads: int
    kv_heads: int
    length: int
    dim: int
    dtype: str

    def __str__(self):
        shape = f"{self.batch} x {self.heads}/{self.kv_heads} x {self.length}"
        return f"{self.variant}, {shape}, dim {self.dim}, {self.dtype}"


def _ids(length):
    return (torch.rand(length, generator=torch.Generator().manual_seed(0)) < 4 / length).cumsum(0)


def cases(is_gpu, count=0, seed=0):
    """The usual shapes, or that many random ones."""
    dtypes, length, heads = (["bfloat16"], 4096, 16) if is_gpu else (["float32", "bfloat16"], 2048, 8)
    if not count:
        shapes = [(name, 128) for name in ("dense", "causal", "documents", "softcap")] + [("dense", 64), ("causal", 64)]
        return [Case(name, 1, heads, heads, length, dim, dtype) for dtype in dtypes for name, dim in shapes]
    rng = random.Random(seed)
    return [
        Case(
            *(rng.choice(list(VARIANTS)), rng.randint(1, 3), heads, heads // rng.choice([1, 2, 4])),
            *(rng.randint(length // 2, 2 * length), rng.choice([64, 128]), rng.choice(dtypes)),
        )
        for _ in range(count)
    ]


def steps(case, device):
    """The tangents of q, k and v, and a function for each step, which takes the output's gradient."""
    shapes = [(case.batch, heads, case.length, case.dim) for heads in (case.heads, case.kv_heads, case.kv_heads)]
    qkv, tangents = (tuple(torch.randn(x, device=device).to(getattr(torch, case.dtype)) for x in shapes) for _ in "pt")
    leaves, options = tuple(x.clone().requires_grad_() for x in qkv), VARIANTS[case.variant](case, device)

    def attend(q, k, v):
        return attnloom.attention(q, k, v, **options)

    return tangents, {
        "forward": lambda d_out: attend(*qkv),
        "training": lambda d_out: torch.autograd.grad(attend(*leaves), leaves, d_out),
        "jvp": lambda d_out: torch.func.jvp(attend, qkv, tangents),
        "MeanFlow": lambda d_out: torch.autograd.grad(torch.func.jvp(attend, leaves, tangents)[0], leaves, d_out),
        "statistics": lambda d_out: attnloom.statistics(*qkv[:2], **options),
    }


def run_once(case, name):
    tangents, functions = steps(case, "cuda")
    functions[name](tangents[0])


def contenders(case, device):
    """Each has run once, and the tangent has been checked against the gradient."""
    tangents, functions = steps(case, device)
    d_out = functions["jvp"](None)[1]
    runs = {name: functools.partial(function, d_out) for name, function in functions.items()}
    found = {name: run() for name, run in runs.items()}
    pulled = sum((x.double() * y).sum() for x, y in zip(found["training"], tangents, strict=True))
    torch.testing.assert_close(pulled, d_out.double().square().sum(), rtol=0.01, atol=0)
    mass = found["statistics"].key_mass.sum(-1)
    torch.testing.assert_close(mass, torch.full_like(mass, case.length), rtol=1e-3, atol=0)
    return runs


def measure(runs, device, seconds):
    """Seconds for each call. On a GPU that is the device's time: in a model, the host works ahead."""
    if device == "cpu":
        return race(runs, seconds, clock_for(torch.get_num_threads()))
    return {name: min(device_ms(run) for _ in range(3)) / 1e3 for name, run in runs.items()}


def report(measured, device, suite="usual", path=None):
    """`measured` yields each case with its times."""
    names, rows = ["forward", "training", "jvp", "MeanFlow", "statistics"], []
    print_head("Times in ms", ["case"], [*names, "jvp / forward", "statistics / training"])
    for case, times in measured:
        ms = {name: x * 1e3 for name, x in times.items()}
        ratios = ms["jvp"] / ms["forward"], ms["statistics"] / ms["training"]
        print_row(case, *(f"{ms[name]:.3f}" for name in names), *(f"{x:.2f}" for x in ratios))
        rows += [Row(suite, str(case), step, ms[step], PEERS[peer], ms[peer]) for step, peer in BASELINES.items()]
        if path:
            save(path, machine(device), rows)


def machine(device):
    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{llvm.get_host_cpu_name()}, {torch.get_num_threads()} threads"
    )
    return f"{hardware}, torch {torch.__version__}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--random", type=int, default=0, metavar="COUNT", help="shapes drawn from --seed")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=0.5, help="for each figure on a CPU")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes that compile for a GPU")
    parser.add_argument("--save", metavar="FILE")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    chosen = cases(options.device == "cuda", options.random, options.seed)
    if options.device == "cuda":
        compile_ahead([functools.partial(run_once, x, name) for x in chosen for name in PASSES], options.jobs)
    measured = ((x, measure(contenders(x, options.device), options.device, options.seconds)) for x in chosen)
    report(measured, options.device, f"seed {options.seed}" if options.random else "usual", options.save)


if __name__ == "__main__":
    main()
