"""A process of the GPU benchmark. It answers each line of JSON on its input with one on its output."""

import functools
import json
import os
import statistics
import sys
import time
import warnings

import torch
from gpu_cases import Case
from gpu_peers import IMPLEMENTATIONS
from gpu_variants import Reference, variant_of

BURST_S, REST_S, SUSTAINED_S = 0.012, 0.015, 2.0
CYCLES_A_SECOND = 2e9


def _event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def device_ms(call, is_sustained=False):
    """The median time by CUDA events. A spin lets the host run ahead, so that its own time stays out.

    A burst is short and starts from a rested card, since an H100 lowers its clock under sustained load.
    """
    before, start = _event(), time.perf_counter()
    call()
    host_s, after = time.perf_counter() - start, _event()
    torch.cuda.synchronize()
    call_s = before.elapsed_time(after) / 1e3
    repeats = round(SUSTAINED_S / call_s) if is_sustained else min(9, max(1, round(BURST_S / call_s)) | 1)
    time.sleep(REST_S)
    torch.cuda._sleep(int(CYCLES_A_SECOND * min(0.02, 1e-3 + 1.5 * host_s * repeats)))
    marks = [_event()]
    for _ in range(repeats):
        call()
        marks.append(_event())
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def host_ms(call):
    """On a problem so small that the GPU keeps up, this is the host's time: the best median of 100 calls in a row."""
    times = []
    for _ in range(400):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * min(statistics.median(times[first : first + 100]) for first in range(0, len(times), 100))


cached_variant = functools.cache(variant_of)
cached_arrays = functools.lru_cache(1)(Case.arrays)


@functools.cache
def function_of(case, contender):
    return IMPLEMENTATIONS[contender](case, cached_variant(case))


def call_of(case, contender, name):
    function, (*qkv, cotangent) = function_of(case, contender), cached_arrays(case)
    leaves = [x.detach().requires_grad_() for x in qkv]

    def training():
        out = function(*leaves)
        return [out, *torch.autograd.grad(out, [*leaves, *cached_variant(case).learned], cotangent)]

    return training if name == "training" else torch.no_grad()(lambda: [function(*qkv)])


def prepare(case, contenders):
    """Compile and check: {contender: {pass: record}}, and the case's operations."""
    reference = Reference(case, cached_variant(case), cached_arrays(case))
    records = {contender: {} for contender in contenders}
    for contender in contenders:
        for name in ("training",) if contender == "deterministic" else ("training", "forward"):
            start = time.perf_counter()
            try:
                results = call_of(case, contender, name)()
                torch.cuda.synchronize()
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".strip().splitlines()[0][:200]
                records[contender][name] = {"failure": reason}
            else:
                first_s = time.perf_counter() - start
                records[contender][name] = {"first_s": first_s, "error": reference.error(results)}
                del results
    cached_arrays.cache_clear()
    torch.cuda.empty_cache()
    return {"operations": reference.operations, "contenders": records}


def measure(case, contender, name, clock):
    call = call_of(case, contender, name)
    return host_ms(call) if clock == "host" else device_ms(call, clock == "sustained")


def describe(case):
    import triton

    versions = {"torch": torch.__version__, "triton": triton.__version__, "cuDNN": torch.backends.cudnn.version()}
    return {"card": torch.cuda.get_device_name(), **versions}


def main():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # so that nothing a peer prints is taken for an answer
    warnings.filterwarnings("ignore", module="gpu_peers")  # SDPA warns of each refusal before it raises
    for line in sys.stdin:
        task, fields, *args = json.loads(line)
        answer = {"prepare": prepare, "measure": measure, "describe": describe}[task](Case(**fields), *args)
        if torch.cuda.memory_reserved() > 2**32:  # many processes share the card
            torch.cuda.empty_cache()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
