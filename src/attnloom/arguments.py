"""From the public functions' arguments to a `Call` and its captured arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from attnloom.arrays import AnyArray, is_array
from attnloom.backends.choice import BACKENDS
from attnloom.backends.protocol import Inputs
from attnloom.checks import Call, Options
from attnloom.expr.nodes import BATCH, Op, Type
from attnloom.expr.stock import array_argument, entry, number_argument
from attnloom.expr.tracing import Function, Role, record, trace
from attnloom.expr.values import Recorder, Value, scalar_node
from attnloom.expr.variant import ALL_VISIBLE, KEEP_BITS, UNCHANGED, Traced, gather, join, keep_rule
from attnloom.frontends.base import Frontend
from attnloom.masks import Frozen, Mask
from attnloom.problem import Layout

_LAYOUTS = {layout.value: layout for layout in Layout}
_INT_SCALAR = scalar_node(0, Type.INT)
_NO_OFFSET = Traced(_INT_SCALAR, (0,))
_options = functools.lru_cache(maxsize=256)(Options)  # quicker to make, and to compare


def parse(
    frontend: Frontend,
    q: AnyArray,
    k: AnyArray,
    v: AnyArray,
    mask: Function | None = None,
    score: Function | Sequence[Function] | None = None,
    scale: float | None = None,
    q_offset: Any = None,
    kv_offset: Any = 0,
    sinks: AnyArray | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    layout: str | None = None,
    deterministic: bool = False,
    backend: str | None = None,
) -> tuple[Call, Inputs]:
    """Trace the functions, and check what does not depend on the arrays' shapes."""
    if backend is not None and backend not in tuple(BACKENDS):
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, but is {backend!r}.")
    if sinks is not None:
        sinks = array_argument("sinks", sinks, Type.FLOAT, {1: "[head]"})
    device = getattr(q, "device", None)
    traced_score, scale = (UNCHANGED, None) if scale is None else _scaled(scale)
    if score is not None:
        for function in score if isinstance(score, list | tuple) else (score,):
            traced_score = join(Op.SCORE, traced_score, trace(function, Role.SCORE, device))
    traced_mask = ALL_VISIBLE if mask is None else trace(mask, Role.MASK, device)
    offsets = _NO_OFFSET if q_offset is None else _offset("q_offset", q_offset), _offset("kv_offset", kv_offset)
    keep = ALL_VISIBLE if type(dropout) is float and not dropout and seed is None else _keep(frontend, dropout, seed, q)
    variant, scalars, captures = gather(traced_mask, traced_score, keep, *offsets)
    options = _options(
        _layout(frontend, layout), scale, float(dropout), bool(deterministic), backend, q_offset is not None
    )
    memo = None
    if type(mask) is Mask and type(mask._function) is Frozen and not (offsets[0].arrays or offsets[1].arrays):
        memo = mask._function.memo
    return Call(variant, scalars, options), Inputs(q, k, v, sinks, captures, memo)


def _layout(frontend: Frontend, name: Any) -> Layout:
    layout = frontend.default_layout if name is None else _LAYOUTS.get(name) if isinstance(name, str) else None
    if layout is None:
        raise ValueError(
            'layout must be "bhsd", for [batch, head, token, dim], or "bshd", for [batch, token, head, dim], '
            f"but is {name!r}."
            + (f" Both are usual in {frontend.name}, so there is no default." if name is None else "")
        )
    return layout


def _scaled(scale: Any) -> tuple[Traced, float]:
    """The score before the user's functions, and the kernel's own scale, which is always a positive number."""
    if type(scale) is float or not is_array(scale := number_argument("scale", scale, Type.FLOAT)):
        if not math.isfinite(scale):
            raise ValueError(f"scale must be finite, but is {scale}.")
        if 1e-20 < float(scale) < 1e20:
            return UNCHANGED, float(scale)
    return record(lambda score, *_: score * scale, Role.SCORE), 1.0


def _offset(name: str, offset: Any) -> Traced:
    if type(offset) is int and not offset:
        return _NO_OFFSET
    if is_array(offset) or isinstance(offset, list | tuple):
        offset = array_argument(name, offset, Type.INT, {0: "[]", 1: "[batch]"})
    else:
        offset = number_argument(name, offset)
    recorder = Recorder()
    root = recorder.lift(entry(name, offset, [Value(recorder, BATCH)]))
    return Traced(root, tuple(recorder.scalars), tuple(recorder.arrays))


def _keep(frontend: Frontend, dropout: Any, seed: Any, like: AnyArray) -> Traced:
    if not isinstance(dropout, Real):
        raise TypeError(f"dropout must be a number, but is {dropout!r}.")
    rate = float(dropout)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, but is {dropout}.")
    if not rate and seed is None:
        return ALL_VISIBLE
    root, scalars, arrays = frontend.seed(seed, like) or _plain_seed(frontend, seed)
    if not rate:
        return ALL_VISIBLE
    threshold = scalar_node(len(scalars), Type.INT)
    return Traced(keep_rule(root, threshold), (*scalars, round(rate * 2**KEEP_BITS)), arrays)


def _plain_seed(frontend: Frontend, seed: Any) -> Traced:
    if seed is None:
        raise ValueError(f"dropout on {frontend.name} arrays needs a seed. Pass seed=an_int, a new one for each step.")
    seed = number_argument("seed", seed)
    if isinstance(seed, int):
        return Traced(_INT_SCALAR, ((seed + 2**63) % 2**64 - 2**63,))
    recorder = Recorder()
    root = recorder.lift(seed)
    return Traced(root, tuple(recorder.scalars), tuple(recorder.arrays))
