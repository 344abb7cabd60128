"""Time your own shape and variant beside the peers that are installed.

attnloom's time includes its schedule. The peers get their masks ready-made, outside the timing.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import operator
import os
import pkgutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.arrays import library_of
from attnloom.backends.registry import BACKENDS
from attnloom.cli.frameworks import FRAMEWORKS, Numpy, installed
from attnloom.cli.peers import PEERS, Variant
from attnloom.expr.nodes import FLOAT_DTYPES
from attnloom.expr.tracing import Function
from attnloom.inspection.explain import explain


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, default, meaning in (
        ("batch", 1, "batch entries"),
        ("heads", 8, "query heads"),
        ("kv-heads", None, "key and value heads"),
        ("length", 2048, "queries, lined up with the last keys"),
        ("kv-length", None, "keys"),
        ("dim", 64, "head dim"),
    ):
        shown = default or f"--{name.removeprefix('kv-')}"
        parser.add_argument(
            f"--{name}", type=_positive, default=default, metavar="N", help=f"{meaning} (default: {shown})"
        )
    own = "or your own function as FILE.py:NAME or MODULE:NAME; may be repeated"
    stock = "causal, sliding_window=SIZE, chunked=SIZE, prefix_lm=LENGTH, documents=MEAN_LENGTH"
    parser.add_argument("--mask", action="append", default=[], help=f"{stock}, {own}")
    parser.add_argument("--score", action="append", default=[], help=f"softcap=CAP, alibi, {own}")
    parser.add_argument("--dtype", choices=FLOAT_DTYPES, help="default: float32 on a CPU, else bfloat16")
    parser.add_argument("--backward", action="store_true", help="time the forward and backward pass together")
    parser.add_argument("--framework", choices=FRAMEWORKS, help="default: torch, else jax, else numpy")
    parser.add_argument("--device", help="default: an accelerator if there is one")
    parser.add_argument("--backend", choices=BACKENDS, help="default: the fastest")


def run(options: argparse.Namespace) -> int:
    name = options.framework or next(name for name in ("torch", "jax", "numpy") if name in installed())
    if name not in installed():
        options.parser.error(f"{name} is not installed")
    framework = FRAMEWORKS[name]()
    devices = list(framework.devices())
    framework.device = options.device or min(devices, key="cpu".__eq__)
    if framework.device.partition(":")[0] not in (device.partition(":")[0] for device in devices):
        options.parser.error(f"{name} has no device {framework.device}; it has {', '.join(devices)}")
    if options.backward and not framework.has_gradients:
        options.parser.error("--backward needs torch or JAX")
    dtype = options.dtype or ("float32" if framework.device == "cpu" else "bfloat16")
    kv_heads, kv_len = options.kv_heads or options.heads, options.kv_length or options.length
    rng = np.random.default_rng(0)
    d_out, *qkv = (
        framework.array(rng.standard_normal((options.batch, *middle, options.dim), np.float32), dtype)
        for middle in [(options.heads, options.length)] * 2 + [(kv_heads, kv_len)] * 2
    )
    try:
        variant = _variant(options, framework, kv_len)
        call: dict[str, Any] = {"mask": variant.mask, "score": variant.scores, "q_offset": variant.q_offset}
        call |= {"layout": "bhsd", "backend": options.backend}
        print(explain(*qkv, **call), end="\n\n", flush=True)
    except (ValueError, TypeError, IndexError) as error:
        options.parser.error(str(error))

    def measure(function: Function) -> tuple[float, np.ndarray]:
        step = framework.with_gradients(function) if options.backward else framework.compiled(function)
        arguments = (d_out, *qkv) if options.backward else qkv
        out = step(*arguments)[0] if options.backward else step(*arguments)
        return _seconds(framework, lambda: step(*arguments)), library_of(out).to_numpy(out).astype(np.float32)

    ours, out = measure(functools.partial(attention, **call))
    print(f"{'forward + backward' if options.backward else 'forward':32}{'ms':>10}{'/ attnloom':>12}{'differs by':>12}")
    print(f"{'attnloom':32}{ours * 1e3:10.3f}{1:12.2f}", flush=True)
    for label, make in PEERS[name].items():
        try:
            seconds, theirs = measure(make(variant, *qkv))
        except Exception as error:  # a peer may fail in any way, and that is a result
            print(
                f"{label:32}cannot run this: {(str(error).strip().splitlines() or [repr(error)])[0][:100]}", flush=True
            )
        else:
            print(f"{label:32}{seconds * 1e3:10.3f}{seconds / ours:12.2f}{abs(theirs - out).max():12.1e}", flush=True)
    return 0


def _seconds(framework: Numpy, step: Callable[[], Any]) -> float:
    """The median of five bursts of about a tenth of a second."""

    def burst(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            results = step()
        framework.wait(results)
        return (time.perf_counter() - start) / count

    count = max(1, int(0.1 / min(burst(1), burst(1))))
    return statistics.median(burst(count) for _ in range(5))


def _variant(options: argparse.Namespace, framework: Numpy, kv_len: int) -> Variant:
    def documents(mean: str) -> masks.Mask:
        starts = np.random.default_rng(0).random((options.batch, kv_len)) * max(int(mean), 1) < 1
        return masks.documents(framework.array(starts.cumsum(1, np.int32)))

    def alibi() -> scores.Score:
        return scores.alibi(framework.array(2 ** (-8 * np.arange(1, options.heads + 1) / options.heads), "float32"))

    stock_masks: dict[str, Function] = {
        "causal": masks.causal,
        "sliding_window=": lambda size: masks.sliding_window(int(size)),
        "chunked=": lambda size: masks.chunked(int(size)),
        "prefix_lm=": lambda length: masks.prefix_lm(int(length)),
        "documents=": documents,
    }
    stock_scores: dict[str, Function] = {"softcap=": lambda cap: scores.softcap(float(cap)), "alibi": alibi}
    parts = [masks.Mask(_function("--mask", text, stock_masks)) for text in options.mask]
    changes = [_function("--score", text, stock_scores) for text in options.score]
    q_offset = kv_len - options.length
    is_causal = options.mask == ["causal"] and not q_offset
    return Variant(functools.reduce(operator.and_, parts) if parts else None, changes, q_offset, is_causal)


def _function(flag: str, text: str, stock: dict[str, Function]) -> Any:
    name, equals, value = text.partition("=")
    if name + equals in stock:
        return stock[name + equals](*[value][: len(equals)])
    source, _, attribute = text.rpartition(":")
    if not source:
        names = ", ".join(name + "N" * name.endswith("=") for name in stock)
        raise ValueError(f"{flag} must be one of {names}, or FILE.py:NAME or MODULE:NAME, but is {text!r}")
    sys.path.insert(0, os.getcwd())
    try:
        return getattr(_module(Path(source)), attribute) if source.endswith(".py") else pkgutil.resolve_name(text)
    except (OSError, ImportError, AttributeError) as error:
        raise ValueError(f"{flag}: cannot find `{attribute}` in {source} ({error!r})") from error


def _module(path: Path) -> ModuleType:
    """The file as a module that can be imported by its name, which is how torch.compile finds a function's globals."""
    name = f"attnloom_bench_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, str(path.resolve().parent))  # for its neighbours, as when it is run
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
