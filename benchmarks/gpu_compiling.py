"""Time the first call of a new expression on a GPU: forward alone, and with its backward pass. Prints Markdown.

Each runs in a process of its own with an empty cache, after one call of another kind has paid for the imports.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from gpu_cases import Case
from saving import Row, save
from timing import print_head, print_row

CASES = {
    "causal": Case("causal", 2, 2048),
    "softcap at dim 256": Case("softcap", 2, 2048, dim=256),
    "documents with prefixes": Case("prefix-docs", 1, 4096),
    "block diffusion": Case("block-diffusion", 1, 4096),
    "a learned relative bias": Case("relative-bias", 2, 2048),
    "float32": Case("causal", 2, 2048, dim=64, dtype="float32"),
}
WARM_UP = Case("dense", 1, 16, heads=1, kv_heads=1, dim=20, dtype="float16")
STEPS = "forward", "training"


def first_call_s(case, step):
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        import torch
        from gpu_worker import call_of, describe

        call_of(WARM_UP, "attnloom", step)()  # torch imports SymPy for its first gradient
        call = call_of(case, "attnloom", step)
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        return time.perf_counter() - start, describe(case)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", type=int, default=max(1, os.cpu_count() // 3), help="processes at a time")
    parser.add_argument("--save", help="a file for the rows of the manual's tables")
    options, rows = parser.parse_args(), []
    print_head("First calls", ["expression"], [f"{step}, s" for step in STEPS])
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {title: [pool.submit(first_call_s, case, step) for step in STEPS] for title, case in CASES.items()}
        for title, futures in runs.items():
            times, (machine, _) = zip(*(future.result() for future in futures), strict=True)
            print_row(title, *(f"{seconds:.1f}" for seconds in times))
            rows += [Row("compiling", title, step, 1e3 * s, "none", None) for step, s in zip(STEPS, times, strict=True)]
            if options.save:
                save(options.save, f"{machine['card']}, Triton {machine['triton']}", rows)


if __name__ == "__main__":
    main()
