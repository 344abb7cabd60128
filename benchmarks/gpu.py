"""Time the public call on an H100 or H200, schedule included, beside its peers in the same run. Prints Markdown.

    python benchmarks/gpu.py --json results.json
    python benchmarks/gpu.py --rows docs,window --peers flex

The peers fa4 and flex-fa4 need the flash-attn-4 package. Every contender compiles in a process of its own, and then has
the GPU to itself. Its results are checked against dense float32 attention before it is timed.
"""

import argparse
import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata

from timing import print_head, print_row

REPEATS = 15
ROUNDS = 4
TOLERANCE = 1e-2  # on the relative error of each result; rounding to bfloat16 alone gives 2e-3
PASSES = {"forward": ("Forward", 1.0), "both": ("Forward + backward", 3.5)}  # with their operations, in forwards
PEERS = "fa4", "cudnn", "flex", "flex-fa4", "deterministic", "triton"
ROWS_A_PROCESS = {"attnloom": 4, "deterministic": 4, "fa4": 4, "cudnn": 16, "flex": 2, "flex-fa4": 2, "triton": 2}


def device_ms(call):
    """The median time by CUDA events. A spin lets the host run ahead, so that its own time stays out.

    Each measurement starts from a rested card, since an H100 lowers its clock under sustained load.
    """
    import torch

    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    repeats = REPEATS if time.perf_counter() - start < 0.03 else 3
    time.sleep(0.1)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(30_000_000)
    call()
    for mark in marks[:-1]:
        mark.record()
        call()
    marks[-1].record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def host_ms(call):
    """On a problem so small that the GPU keeps up, this is the host's time: the best median of 200 calls in a row."""
    times = []
    for _ in range(2000):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(statistics.median(times[first : first + 200]) for first in range(0, len(times), 200))


def calls_of(function, learned, arrays):
    import torch

    *qkv, cotangent = arrays
    leaves = [x.detach().requires_grad_() for x in qkv]

    def forward():
        return [function(*qkv)]

    def both():
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, [*leaves, *learned], cotangent)]

    return {"forward": torch.no_grad()(forward) if learned else forward, "both": both}


def work(contender, rows):
    """Compile and check, report each row as a line of JSON, and then time a row for each line of the input."""
    import torch
    from gpu_cases import CASES, check, variant_of
    from gpu_peers import IMPLEMENTATIONS

    functions, records = {}, {}
    for row in rows:
        case = CASES[row]
        variant, arrays = variant_of(case), case.arrays()
        functions[row] = IMPLEMENTATIONS[contender](case, variant), variant.learned
        record, results = records.setdefault(row, {}), None
        for name, call in calls_of(*functions[row], arrays).items():
            start = time.perf_counter()
            try:
                results = call()
                torch.cuda.synchronize()
            except Exception as error:
                record["failure"] = f"{name}: {str(error).strip().splitlines()[0][:200]}"
            else:
                record[f"{name}_first_s"] = time.perf_counter() - start
        if results:
            record["operations"], record["error"] = check(case, variant, arrays, results)
        del arrays, call, results
        torch.cuda.empty_cache()
    print(json.dumps(records), flush=True)
    for line in sys.stdin:
        timer = host_ms if (row := line.strip()) == "tiny" else device_ms
        calls = calls_of(*functions[row], CASES[row].arrays())
        times = {name: timer(calls[name]) for name in PASSES if f"{name}_first_s" in records[row]}
        del calls
        torch.cuda.empty_cache()
        print(json.dumps(times), flush=True)


def entries(rows, peers):
    """The rows that each contender runs."""
    from gpu_cases import CASES, DIMS, TRAINING, VARIANTS

    fixed = [*TRAINING, *DIMS, "tiny"]
    able = {
        "attnloom": list(CASES),
        "deterministic": [*TRAINING, "relative-bias"],
        "triton": list(DIMS),
        "fa4": fixed,
        "cudnn": [row for row in fixed if CASES[row].kind in ("dense", "causal")],
        "flex": ["docs", "window", "softcap", *VARIANTS],
        "flex-fa4": list(VARIANTS),
    }
    return {name: [row for row in able[name] if row in rows] for name in ("attnloom", *peers)}


def answer(worker, deadline):
    """A worker's next line of JSON. None if it dies or hangs, which costs only its own rows."""
    if worker.poll() is None and select.select([worker.stdout], [], [], max(0, deadline - time.time()))[0]:
        for line in worker.stdout:
            if line.startswith("{"):
                return json.loads(line)
    worker.kill()
    return None


def measure(rows, peers, compile_seconds):
    """{row: {contender: record}}. A row's contenders take turns, and each one's best round counts."""
    results, workers = {row: {} for row in rows}, {}
    with tempfile.TemporaryDirectory() as caches:  # empty, so that first calls are cold
        environment = os.environ | {"TRITON_CACHE_DIR": caches, "TORCHINDUCTOR_CACHE_DIR": caches}
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        for name, own in entries(rows, peers).items():
            for first in range(0, len(own), ROWS_A_PROCESS[name]):
                command = [sys.executable, __file__, "--worker", name, "--rows"]
                command.append(",".join(own[first : first + ROWS_A_PROCESS[name]]))
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                workers[subprocess.Popen(command, **pipes, text=True, env=environment)] = name
        deadline = time.time() + compile_seconds
        turns = {row: [] for row in rows}
        for worker, name in workers.items():
            for row, record in (answer(worker, deadline) or {}).items():
                results[row][name] = record
                turns[row].append(worker)
        for row in rows:
            for worker in turns[row] * ROUNDS:
                if worker.poll() is None:
                    print(row, file=worker.stdin, flush=True)
                record = results[row][workers[worker]]
                for name, ms in (answer(worker, time.time() + 20) or {}).items():
                    record[name] = min(ms, record.get(name, math.inf))
        for worker in workers:
            worker.kill()
            worker.wait()
    return results


def time_of(records, contender, name):
    """None unless the contender ran, and was right."""
    record = records.get(contender, {})
    return record.get(name) if record.get("error", math.nan) < TOLERANCE else None


def print_table(title, results, rows, name):
    """attnloom's time, and each other contender's time with its ratio to that."""
    rows = [row for row in rows if time_of(results.get(row, {}), "attnloom", name)]
    if not rows:
        return
    peers = [peer for peer in PEERS if any(time_of(results[row], peer, name) for row in rows)]
    peers = [peer for peer in peers if peer != "deterministic" or name == "both"]
    print_head(f"{PASSES[name][0]}: {title}", ["case"], ["attnloom, ms", "TFLOP/s", *peers])
    ratios = {}
    for row in rows:
        ours, times = time_of(results[row], "attnloom", name), [time_of(results[row], peer, name) for peer in peers]
        rate = PASSES[name][1] * results[row]["attnloom"]["operations"] / ours / 1e9
        print_row(row, f"{ours:.3f}", f"{rate:.0f}", *(f"{ms:.3f} ({ms / ours:.2f}x)" if ms else "-" for ms in times))
        if theirs := time_of(results[row], "fa4", name):
            ratios[row] = theirs / ours
    if len(ratios) > 3:
        rest = [ratio for row, ratio in ratios.items() if row != "softcap"]
        means = [statistics.geometric_mean(values) for values in (ratios.values(), rest)]
        print(f"\nAgainst fa4: geometric mean {means[0]:.3f}x, {means[1]:.3f}x without softcap;", end=" ")
        print(f"least {min(ratios.values()):.3f}x.")


def report(machine, results):
    from gpu_cases import DIMS, TRAINING, VARIANTS

    print(", ".join(f"{name} {value}" for name, value in machine.items()))
    print("\nIn brackets is a contender's time over attnloom's. Operations are counted on visible pairs.")
    for title, rows in ("training shapes", TRAINING), ("variants", VARIANTS), ("other head dims", DIMS):
        for name in PASSES:
            print_table(title, results, rows, name)
    if "tiny" in results:
        print_head("Host time of a warm call, in microseconds", ["contender"], ["forward", "forward + backward"])
        for contender, record in results["tiny"].items():
            print_row(contender, *(f"{1e3 * record.get(name, math.nan):.0f}" for name in PASSES))
    ours = [records["attnloom"] for records in results.values() if "error" in records.get("attnloom", {})]
    print(f"\nattnloom's worst relative error: {max((record['error'] for record in ours), default=math.nan):.1e}.")
    for row, records in results.items():
        for contender in (name for name, own in entries([row], machine["peers"]).items() if own):
            record = records.get(contender, {"failure": "no answer"})
            if "failure" in record or not record["error"] < TOLERANCE:
                print(f"- {contender} on {row}: {record.get('failure') or 'an error of ' + str(record['error'])}")


def describe(peers):
    import torch

    machine = {"card": torch.cuda.get_device_name(), "torch": torch.__version__, "triton": metadata.version("triton")}
    machine |= {"cuDNN": torch.backends.cudnn.version(), "peers": peers}
    return machine | {found.name: found.version for found in metadata.distributions(name="flash-attn-4")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", help="names from gpu_cases.py, with commas; all by default")
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--json", help="a file for every figure")
    parser.add_argument("--compile-seconds", type=float, default=600, help="contenders that take longer are left out")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.worker, options.rows.split(","))
    from gpu_cases import CASES

    rows = options.rows.split(",") if options.rows else list(CASES)
    peers = [peer for peer in options.peers.split(",") if peer]
    if unknown := {*rows} - {*CASES} | {*peers} - {*PEERS}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}. The rows are {[*CASES]}, and the peers {[*PEERS]}.")
    machine = describe(peers)
    results = measure(rows, peers, options.compile_seconds)
    if options.json:
        with open(options.json, "w") as file:
            json.dump({"machine": machine, "results": results}, file, indent=1)
    report(machine, results)


if __name__ == "__main__":
    main()
