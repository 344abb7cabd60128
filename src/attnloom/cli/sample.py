"""The conformance sample of `attnloom check`, and the child process that runs it.

The reference is dense float64 attention with its gradients written out. It shares no code with the back ends.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.arrays import NUMPY, library_of
from attnloom.cli.frameworks import FRAMEWORKS, Numpy
from attnloom.errors import UnsupportedError

_IDS = np.repeat(np.array([4, 0, 9, -1, 2], np.int32), [70, 1, 140, 9, 81])
_LENGTHS, _SLOPES = np.array([129, 0], np.int32), np.array([0.25, 0.01], np.float32)
_TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}  # relative to the largest value


class Case(NamedTuple):
    dtype: str
    options: Callable[[Callable[[np.ndarray], Any]], dict[str, Any]]  # given a way to put an array on the device
    visible: Callable[..., Any]  # of (b, i, j)
    score: Callable[..., tuple[Any, Any]] = lambda s, h, i, j: (s, 1.0)  # the value and its slope
    q_len: int = 301
    kv_heads: int = 2
    dim: int = 64


CASES = {
    "causal": Case("bfloat16", lambda put: {"mask": masks.causal()}, lambda b, i, j: j <= i),
    "ragged lengths": Case(
        "bfloat16", lambda put: {"mask": masks.causal(), "q_offset": 0}, lambda b, i, j: j <= i, q_len=131
    ),
    "window": Case(
        "float32", lambda put: {"mask": masks.sliding_window(100)}, lambda b, i, j: (j <= i) & (j > i - 100)
    ),
    "documents": Case(
        "bfloat16",
        lambda put: {"mask": masks.documents(put(_IDS))},
        lambda b, i, j: (_IDS[i] == _IDS[j]) & (_IDS[i] >= 0),
    ),
    "padding": Case("float16", lambda put: {"mask": masks.padding(put(_LENGTHS))}, lambda b, i, j: j < _LENGTHS[b]),
    "softcap": Case(
        "bfloat16",
        lambda put: {"score": scores.softcap(2.0)},
        lambda b, i, j: True,
        lambda s, h, i, j: (2 * np.tanh(s / 2), 1 - np.tanh(s / 2) ** 2),
    ),
    "alibi, gqa": Case(
        "float16",
        lambda put: {"score": scores.alibi(put(_SLOPES))},
        lambda b, i, j: True,
        lambda s, h, i, j: (s - _SLOPES[h] * abs(i - j), 1.0),
        kv_heads=1,
        dim=128,
    ),
}


def _reference(case: Case, d_out: np.ndarray, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> list[np.ndarray]:
    b, h, i, j = np.indices((*q.shape[:3], k.shape[2]), sparse=True)
    value, slope = case.score(q @ k.mT * case.dim**-0.5, h, i, j)
    weights = np.exp(value) * case.visible(b, i, j)
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    out = weights @ v
    d_dots = weights * (d_out @ v.mT - (out * d_out).sum(-1, keepdims=True)) * slope * case.dim**-0.5
    d_k, d_v = (x.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2) for x in (d_dots.mT @ q, weights.mT @ d_out))
    return [out, d_dots @ k, d_k, d_v]


def run_case(framework: Numpy, backend: str, case: Case) -> tuple[str, str]:
    """The status, which is "passed", "failed" or "refused", and the particulars."""
    rng = np.random.default_rng(0)
    shapes = [(2, 2, case.q_len, case.dim)] * 2 + [(2, case.kv_heads, len(_IDS), case.dim)] * 2
    exact = [rng.standard_normal(shape).astype(NUMPY.dtype(case.dtype)).astype(np.float32) for shape in shapes]
    options = case.options(framework.array)
    try:
        both = framework.with_gradients(lambda *qkv: attention(*qkv, **options, layout="bhsd", backend=backend))
        results = [library_of(x).to_numpy(x) for x in both(*(framework.array(x, case.dtype) for x in exact))]
    except UnsupportedError as error:
        return "refused" if "cannot run this call" in str(error) else "failed", str(error)
    wanted = _reference(case, *(x.astype(np.float64) for x in exact))
    worst = np.max([abs(x.astype(np.float64) - y).max() / abs(y).max() for x, y in zip(results, wanted, strict=False)])
    limit = _TOLERANCES[case.dtype]
    return "passed" if worst <= limit else "failed", f"{case.dtype} error {worst:.1e}, limit {limit:.1e}"


def serve(name: str, device: str = "cpu", backend: str = "") -> None:
    """Answer each line, which names a case, with a line of JSON; with no back end, with the framework's devices."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what libraries print must not pass for a reply
    framework = FRAMEWORKS[name](device)
    for line in sys.stdin:
        if backend:
            start = time.perf_counter()
            status, detail = run_case(framework, backend, CASES[line.strip()])
            reply: dict[str, Any] = {
                "status": status,
                "detail": detail,
                "seconds": round(time.perf_counter() - start, 3),
            }
        else:
            reply = {"version": framework.version, "devices": framework.devices()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
