"""The host's time for a small call, beside SDPA's: warm, and with a new length, offset or seed on every call.

    python benchmarks/host.py [--device cuda] [--save results.json]

Calls are queued without waiting, and are too small to keep a GPU busy. On the CPU the time includes the kernel's.
Arrays are `bhsd` unless a row says `bshd`, for which SDPA's time includes its transposes.
"""

import argparse
import itertools
import statistics
import sys
import time
from pathlib import Path

import torch
from saving import Row, save
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnloom
from attnloom import masks

CALLS, ROUNDS = 200, 7


def workloads(device):
    """For each row, our call and SDPA's. Both take a number that differs from call to call."""
    dtype, length = (torch.bfloat16, 128) if device == "cuda" else (torch.float32, 16)
    q, k, v = (torch.randn(1, 4, length, 64, dtype=dtype, device=device) for _ in range(3))
    leaves, cotangent = [x.clone().requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    query, causal, attention = q[:, :, :1], masks.causal(), attnloom.attention
    cache = torch.randn(2, 1, 4, length + CALLS, 64, dtype=dtype, device=device)
    grown = [cache[:, :, :, : length + step].unbind() for step in range(1, CALLS + 1)]
    ids = [torch.zeros(length + step, dtype=torch.int32, device=device) for step in range(1, CALLS + 1)]
    by_token = [x.transpose(1, 2).contiguous() for x in (q, k, v)]
    return {
        "warm, bshd": (
            lambda i: attention(*by_token, mask=causal, layout="bshd"),
            lambda i: sdpa(*[x.transpose(1, 2) for x in by_token], is_causal=True).transpose(1, 2),
        ),
        "warm": (lambda i: attention(q, k, v, mask=causal), lambda i: sdpa(q, k, v, is_causal=True)),
        "warm, training": (
            lambda i: torch.autograd.grad(attention(*leaves, mask=causal), leaves, cotangent),
            lambda i: torch.autograd.grad(sdpa(*leaves, is_causal=True), leaves, cotangent),
        ),
        "warm, one query": (lambda i: attention(query, *grown[0]), lambda i: sdpa(query, *grown[0])),
        "new length, one query": (
            lambda i: attention(query, *grown[i], mask=causal, q_offset=length + i),
            lambda i: sdpa(query, *grown[i]),
        ),
        "new length": (lambda i: attention(q, *grown[i], mask=causal, q_offset=i + 1), lambda i: sdpa(q, *grown[i])),
        "new length, documents": (
            lambda i: attention(q, *grown[i], mask=masks.documents(ids[i]), q_offset=i + 1),
            lambda i: sdpa(q, *grown[i]),
        ),
        "new offset": (lambda i: attention(q, k, v, mask=causal, q_offset=i), lambda i: sdpa(q, k, v, is_causal=True)),
        "new seed": (lambda i: attention(q, k, v, dropout=0.1, seed=i), lambda i: sdpa(q, k, v, dropout_p=0.1)),
    }


def microseconds(call, device):
    start = time.perf_counter()
    for step in range(CALLS):
        call(step)
    taken = time.perf_counter() - start
    if device == "cuda":
        torch.cuda.synchronize()
    return taken / CALLS * 1e6


def python_calls(call):
    """Of functions written in Python."""
    counter = itertools.count()
    sys.setprofile(lambda frame, event, arg: event == "call" and next(counter))
    call(CALLS // 2)
    sys.setprofile(None)
    return next(counter)


def measure(rows, device):
    results = []
    for name, calls in rows.items():
        rounds = [[microseconds(call, device) for call in calls] for _ in range(1 + ROUNDS)][1:]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        count = python_calls(calls[0])
        results.append(Row("host", f"{name} ({count} Python calls)", "a call", ours / 1e3, "SDPA", theirs / 1e3))
        print(f"{name:24}{ours:7.1f} us, SDPA {theirs:7.1f} us, {ours / theirs:.2f}x; {count} Python calls", flush=True)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save", type=Path)
    arguments = parser.parse_args()
    found = measure(workloads(arguments.device), arguments.device)
    if arguments.save:
        machine = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
        save(arguments.save, f"{machine}, torch {torch.__version__}", found)
