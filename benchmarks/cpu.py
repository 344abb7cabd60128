"""Time the public call on the CPU, mask building included, beside its peers in the same run. Prints Markdown.

    python benchmarks/cpu.py
    python benchmarks/cpu.py speed --rows causal,packed --peers sdpa,loop --threads 2

Contenders take turns and the best call counts. Operations are counted on visible pairs only. The peak is measured
beside each row, for the instruction that attnloom multiplies that dtype with.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
import warnings
from dataclasses import replace

import torch
from cpu_cases import all_cases, causal
from cpu_peak import machine, peak_kernel
from cpu_peers import PEERS, ours
from saving import Row, save
from timing import clock_for, print_head, print_row, race

import attnloom
from attnloom import masks, scores
from attnloom.backends.cpu import target

STEPS = {"forward": "forward", "with_backward": "training"}
PASSES = {"forward": "forward", "with_backward": "forward + backward"}


def _peak(dtype, threads):
    chosen = target.chosen()
    return peak_kernel(chosen, chosen.unit if dtype == "bfloat16" else target.Unit.FMA, threads)


def _arrays(shape, dtype):
    return [torch.randn(shape).to(getattr(torch, dtype)) for _ in range(3)]


def _measure(case, dtype, arguments):
    """For each pass, a row of the table."""
    arrays = _arrays(case.shape, dtype)
    contenders = {"attnloom": ours} | {name: PEERS[name] for name in arguments.peers}
    ways = {(name, n): way for name, peer in contenders.items() for n, way in enumerate(peer(case, *arrays))}
    rows = case.pieces[0][2] if case.pieces else 64 * 8 if case.window else case.shape[2]
    expected = ways["attnloom", 0].forward()[0]
    for (name, _), way in ways.items():  # this compiles, and shows that all were given the same problem
        got = way.check(way.forward())[:, :rows]
        tolerance = 1e-4 if dtype == "float32" else 0.06
        torch.testing.assert_close(got, expected[:, : got.shape[1]], atol=tolerance, rtol=0, msg=f"{name} disagrees")
    peak, peak_operations = _peak(dtype, arguments.threads)
    for which in arguments.passes:
        runs = {key: getattr(way, which) for key, way in ways.items() if getattr(way, which)}
        runs["attnloom", 0]()
        times = race(runs | {("peak", 0): peak}, arguments.seconds, clock_for(arguments.threads))
        best = {name: min(t for (other, _), t in times.items() if other == name) for name, _ in times}
        took, peak_rate = best.pop("attnloom"), peak_operations / best.pop("peak")
        rate = case.operations(which == "with_backward") / took
        peers = [f"{best[name] * 1e3:.1f}" if name in best else "" for name in arguments.peers]
        groups = [t for name, t in best.items() if name != "onnx"], best.values()
        ratios = (f"{min(group) / took:.2f}" if group else "" for group in groups)
        rates = f"{rate / 1e9:.0f}", f"{peak_rate / 1e9:.0f}", f"{rate / peak_rate:.0%}"
        row = Row(
            f"peak, {dtype}", case.name, STEPS[which], took * 1e3, "arithmetic peak", took * rate / peak_rate * 1e3
        )
        arguments.saved.append(row)
        if best:
            peer = min(best, key=best.get)
            arguments.saved.append(row._replace(suite=f"peers, {dtype}", peer=peer, peer_ms=best[peer] * 1e3))
        yield which, (case.name, dtype, *peers, f"{took * 1e3:.1f}", *ratios, *rates)


def speed(arguments):
    cases = [case for case in all_cases() if any(part in case.name for part in arguments.rows)]
    results = [row for case in cases for dtype in arguments.dtypes for row in _measure(case, dtype, arguments)]
    for which in arguments.passes:
        figures = [
            *arguments.peers,
            "attnloom",
            "best of torch / attnloom",
            "best peer / attnloom",
            "GFLOP/s",
            "peak",
            "share",
        ]
        print_head(f"Milliseconds, {PASSES[which]}:", ["case", "dtype"], figures)
        for row in (row for other, row in results if other == which):
            print_row(*row)


def invariant(arguments):
    print_head(
        "The time with invariant=True, over that without:", ["case", "dtype"], [PASSES[x] for x in arguments.passes]
    )
    for case in (case for case in all_cases() if any(part in case.name for part in arguments.rows)):
        for dtype in arguments.dtypes:
            arrays, same = (
                _arrays(case.shape, dtype),
                replace(case, options=lambda x=case: x.options() | {"invariant": True}),
            )
            ways, ratios = [way for variant in (same, case) for way in ours(variant, *arrays)], []
            for which in arguments.passes:
                runs = dict(enumerate(getattr(way, which) for way in ways))
                for run in runs.values():
                    run()
                ms, plain = (
                    took * 1e3 for took in race(runs, arguments.seconds, clock_for(arguments.threads)).values()
                )
                arguments.saved.append(
                    Row(f"invariant, {dtype}", case.name, STEPS[which], ms, "invariant=False", plain)
                )
                ratios.append(f"{ms / plain:.2f}")
            print_row(case.name, dtype, *ratios)


def tiny(arguments):
    q, k, v = _arrays((1, 1, 16, 64), "float32")
    calls = {
        "SDPA, causal": lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
        "no mask": lambda: attnloom.attention(q, k, v),
        "`masks.causal()`": lambda: attnloom.attention(q, k, v, mask=masks.causal()),
        "a lambda": lambda: attnloom.attention(q, k, v, mask=lambda b, h, i, j: (j <= i) & (i - j < 8)),
    }
    for run in calls.values():
        run()
    print_head("A warm call on 16 tokens:", ["call"], ["microseconds"])
    for name, took in race(calls, arguments.seconds).items():
        print_row(name, f"{took * 1e6:.1f}")


def threads(arguments):
    """One head, so that all the parallelism is within a sequence. It goes up to the cores that there are."""
    case = causal("causal 8k", (1, 1, 8192, 128))
    counts = sorted({1, attnloom.frontends.cores.usable_cores()})
    figures = [*(f"ms on {count}" for count in counts), "speed-up", "of the peak", "ratio"]
    print_head("One head of causal 8k, dim 128, by threads:", ["dtype", "pass"], figures)
    for dtype in arguments.dtypes:
        (way,) = ours(case, *_arrays(case.shape, dtype))
        for which in arguments.passes:
            times = []
            for count in counts:
                torch.set_num_threads(count)
                getattr(way, which)()
                peak, operations = _peak(dtype, count)
                best = race({"ours": getattr(way, which), "peak": peak}, arguments.seconds)
                times.append((best["ours"], best["peak"] / operations))
            gain, peak_gain = (first / last for first, last in zip(times[0], times[-1], strict=True))
            cells = (f"{took * 1e3:.1f}" for took, _ in times)
            print_row(dtype, PASSES[which], *cells, f"{gain:.1f}", f"{peak_gain:.1f}", f"{gain / peak_gain:.0%}")
    torch.set_num_threads(arguments.threads)


def scale(arguments):
    def call(tokens):
        q, k, v = _arrays((1, 1, tokens, 32), "float32")
        ids = torch.randperm(tokens)[(torch.rand(tokens) < 1 / 2000).cumsum(0)]
        return lambda: attnloom.attention(q, k, v, mask=masks.documents(ids) & masks.sliding_window(256))

    def high_water():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    call(1000)()
    calls = {tokens: call(tokens) for tokens in (100_000, 1_000_000)}
    before = high_water()
    output_bytes = calls[1_000_000]().nbytes
    extra = high_water() - before - output_bytes
    short, long = race(calls, 2.0, clock_for(arguments.threads)).values()
    figures = ["100,000 tokens, ms", "1,000,000 tokens, ms", "ratio", "MiB beyond the tensors"]
    print_head("Shuffled documents in a window of 256, one head, dim 32, float32, forward:", [], figures)
    print_row(f"{short * 1e3:.0f}", f"{long * 1e3:.0f}", f"{long / short:.1f}", f"{max(extra, 0) / 2**20:.0f}")


def compiling(arguments):
    q, k, v = (x.requires_grad_() for x in _arrays((1, 2, 64, 64), "bfloat16"))
    ids, table = torch.arange(64) // 20, torch.randn(2, 9, requires_grad=True)
    variants = {
        "none (LLVM starts too)": {},
        "causal": {"mask": masks.causal()},
        "causal documents": {"mask": masks.documents(ids) & masks.causal()},
        "window, softcap": {"mask": masks.sliding_window(9), "score": scores.softcap(30.0)},
        "learned relative bias, dropout": {"score": scores.relative_bias(table), "dropout": 0.1},
    }
    torch.autograd.grad(q * 2, q, q)  # torch's first backward pass imports a great deal
    print_head("Seconds for the first call of a variant, with no disk cache:", ["variant"], ["forward", "backward"])
    for name, options in variants.items():
        start = time.process_time()
        out = attnloom.attention(q, k, v, **options)
        middle = time.process_time()
        out.backward(q.detach())
        print_row(name, f"{middle - start:.2f}", f"{time.process_time() - middle:.2f}")


TABLES = {table.__name__: table for table in (speed, invariant, tiny, threads, scale, compiling)}


def main():
    def words(text):
        return [word for word in text.split(",") if word]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    parser.add_argument("--rows", type=words, default=[""], help="parts of case names, with commas between")
    parser.add_argument("--peers", type=words, default=list(PEERS))
    parser.add_argument("--dtypes", type=words, default=["float32", "bfloat16"])
    parser.add_argument("--passes", type=words, default=list(PASSES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.25, help="spent on each entry")
    parser.add_argument("--save", help="a file for the results of the first two tables")
    arguments = parser.parse_args(namespace=argparse.Namespace(saved=[]))
    for name, known in (("tables", TABLES), ("peers", PEERS), ("passes", PASSES)):
        if unknown := set(getattr(arguments, name)) - set(known):
            parser.error(f"{name} must be among {', '.join(known)}, not {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    if arguments.tables == ["compiling"]:
        os.environ["ATTNLOOM_CACHE_DIR"] = ""
    names = arguments.tables or list(TABLES)
    for name in names:
        if name in ("scale", "compiling") and len(names) > 1:  # these need a process with no history
            subprocess.run([sys.executable, __file__, name, f"--threads={arguments.threads}"], check=True)
            continue
        if name == "speed":
            print(machine(arguments.threads))
        TABLES[name](arguments)
    if arguments.save:
        save(arguments.save, machine(arguments.threads), arguments.saved)


if __name__ == "__main__":
    main()
