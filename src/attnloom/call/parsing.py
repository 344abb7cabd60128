"""From the public functions' arguments to a `Call` and its captured arrays."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from attnloom.arrays import AnyArray, Library, dtype_name, is_array, library_of
from attnloom.call.arguments import BACKEND_NAMES, Call, Inputs, Options
from attnloom.call.problem import Layout, PagedSlots
from attnloom.call.stock import with_first_rows, with_heads
from attnloom.expr.nodes import BATCH, SMALL, Array, Node, Op, Type, make, maximum, minimum
from attnloom.expr.recorder import Recorder
from attnloom.expr.stock import array_argument, entry, number_argument
from attnloom.expr.tracing import Function, Role, Traceable, record, trace
from attnloom.expr.values import Value
from attnloom.expr.variant import ALL_VISIBLE, KEEP_BITS, UNCHANGED, Traced, gather, join, keep_rule, scalar_node

_LAYOUTS = {layout.value: layout for layout in Layout}
_SCALE_SHAPES = {0: "[]", 1: "[kv_head]", 2: "[slot, kv_head]", 3: "[page, slot, kv_head]"}
_INT_SCALAR = scalar_node(0, Type.INT)
_NO_OFFSET = Traced(_INT_SCALAR, (0,))
_options = functools.lru_cache(maxsize=256)(Options)  # quicker to make, and to compare


def parse(
    library: Library,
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
    invariant: bool = False,
) -> tuple[Call, Inputs]:
    """Trace the functions, and check what does not depend on the arrays' shapes."""
    if backend is not None and backend not in BACKEND_NAMES:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKEND_NAMES))}, but is {backend!r}.")
    if sinks is not None:
        sinks = array_argument("sinks", sinks, Type.FLOAT, {1: "[head]"})
    traced_score, scale = (UNCHANGED, None) if scale is None else _scaled(scale)
    if score is not None:
        for function in score if isinstance(score, list | tuple) else (score,):
            traced_score = join(Op.SCORE, traced_score, trace(function, Role.SCORE, q))
    traced_mask = ALL_VISIBLE if mask is None else trace(mask, Role.MASK, q)
    offsets = _NO_OFFSET if q_offset is None else _offset("q_offset", q_offset), _offset("kv_offset", kv_offset)
    keep = ALL_VISIBLE if type(dropout) is float and not dropout and seed is None else _keep(library, dropout, seed, q)
    variant, scalars, captures = gather(traced_mask, traced_score, keep, *offsets)
    if invariant and dropout:
        raise ValueError("invariant=True cannot be had with dropout, which depends on a token's place. Pass dropout=0.")
    flags = bool(deterministic), backend, q_offset is not None, None, bool(invariant)
    options = _options(_layout(library, layout), scale, float(dropout), *flags)
    memo = mask._memo if isinstance(mask, Traceable) and not (offsets[0].arrays or offsets[1].arrays) else None
    call = Call(variant, scalars, options)
    return with_heads(call, q) if captures else call, Inputs(q, k, v, sinks, captures, memo)


def _layout(library: Library, name: Any) -> Layout:
    given = library.default_layout if name is None else name
    layout = _LAYOUTS.get(given) if isinstance(given, str) else None
    if layout is None:
        raise ValueError(
            'layout must be "bhsd", for [batch, head, token, dim], or "bshd", for [batch, token, head, dim], '
            f"but is {name!r}."
            + (f" Both are usual in {library.name}, so there is no default." if name is None else "")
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
    if type(offset) is int and -(2**63) <= offset < 2**63:
        return Traced(_INT_SCALAR, (offset,)) if offset else _NO_OFFSET
    if is_array(offset) or isinstance(offset, list | tuple):
        offset = array_argument(name, offset, Type.INT, {0: "[]", 1: "[batch]"})
    else:
        offset = number_argument(name, offset)
    recorder = Recorder()
    root = recorder.lift(entry(name, offset, [Value(recorder, BATCH)]))
    return Traced(root, tuple(recorder.scalars), tuple(recorder.arrays))


def _keep(library: Library, dropout: Any, seed: Any, like: AnyArray) -> Traced:
    if not isinstance(dropout, Real):
        raise TypeError(f"dropout must be a number, but is {dropout!r}.")
    rate = float(dropout)
    if not 0 <= rate < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, but is {dropout}.")
    if not rate and seed is None:
        return ALL_VISIBLE
    root, scalars, arrays = library.seed(seed, like) or _plain_seed(library, seed)
    if not rate:
        return ALL_VISIBLE
    threshold = scalar_node(len(scalars), Type.INT)
    return Traced(keep_rule(root, threshold), (*scalars, min(round(rate * 2**KEEP_BITS), 2**KEEP_BITS - 1)), arrays)


def _plain_seed(library: Library, seed: Any) -> Traced:
    if seed is None:
        raise ValueError(f"dropout on {library.name} arrays needs a seed. Pass seed=an_int, a new one for each step.")
    seed = number_argument("seed", seed)
    if isinstance(seed, int):
        return Traced(_INT_SCALAR, ((seed + 2**63) % 2**64 - 2**63,))
    recorder = Recorder()
    root = recorder.lift(seed)
    return Traced(root, tuple(recorder.scalars), tuple(recorder.arrays))


def with_paging(
    call: Call, inputs: Inputs, table: Any, kv_lengths: Any, q_lengths: Any, k_scale: Any, v_scale: Any, at_end: bool
) -> tuple[Call, Inputs]:
    """The cache's arrays travel after those that the variant captured, so front ends need not know of them."""
    arrays = list(inputs.captures)

    def indices(name: str, value: Any, rank: int, axes: str) -> int:
        array = array_argument(name, value, Type.INT, {rank: axes})
        if dtype_name(array.dtype) not in ("int32", "int64"):
            array = library_of(array).cast(array, "int32")
        arrays.append(array)
        return len(arrays) - 1

    def scale(name: str, value: Any) -> tuple[int | None, float]:
        if value is None:
            return None, 1.0
        if is_array(value) or isinstance(value, list | tuple):
            arrays.append(array_argument(name, value, Type.FLOAT, _SCALE_SHAPES))
            return len(arrays) - 1, 1.0
        if not math.isfinite(factor := float(number_argument(name, value, Type.FLOAT))):
            raise ValueError(f"{name} must be finite, but is {value}.")
        return None, factor

    slots = PagedSlots(
        indices("kv_lengths", kv_lengths, 1, "[request]"),
        None if q_lengths is None else indices("q_lengths", q_lengths, 1, "[request]"),
        None if table is None else indices("page_table", table, 2, "[request, page]"),
        *scale("k_scale", k_scale),
        *scale("v_scale", v_scale),
    )
    of_keys, of_queries = (
        None if slot is None else Array(slot, dtype_name(arrays[slot].dtype))
        for slot in (slots.kv_lengths, slots.q_lengths)
    )
    variant = with_first_rows(call.variant, of_queries)
    if at_end:
        variant = variant._replace(q_offset=_last_positions(variant.kv_offset, of_keys, of_queries))
    call = Call(variant, call.scalars, call.options._replace(paging=slots))
    return call, inputs._replace(captures=tuple(arrays), memo=None)


@functools.lru_cache(maxsize=256)
def _last_positions(kv_offset: Node, kv_lengths: Array, q_lengths: Array | None) -> Node:
    def length(array: Array) -> Node:
        """The limits change no valid length, and let kernels compute positions in 32 bits."""
        return minimum(maximum(make(Op.READ, Type.INT, (BATCH,), array), 0), SMALL)

    return kv_offset + (length(kv_lengths) - (1 if q_lengths is None else length(q_lengths)))
