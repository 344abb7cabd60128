"""Attention maps, in the framework's own operations, so that it differentiates and compiles them."""

from __future__ import annotations

import math
from collections.abc import Sequence

from attnloom.arrays import AnyArray, Library, dtype_name, library_of
from attnloom.call.arguments import Call, Inputs, Setting
from attnloom.call.parsing import parse
from attnloom.call.problem import Device, Layout, Problem, Spec
from attnloom.call.resolving import make_problem
from attnloom.errors import UnsupportedError
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.loops import unrolled
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, Node, Op, walk
from attnloom.expr.tracing import Function
from attnloom.frontends.base import Frontend, frontend_of

_PAIRS_AT_ONCE = 2**24  # bounds the temporaries of an eager call, of which an expression may have many


def weights(
    q: AnyArray,
    k: AnyArray,
    *,
    mask: Function | None = None,
    score: Function | Sequence[Function] | None = None,
    scale: float | None = None,
    q_offset: int | AnyArray | None = None,
    kv_offset: int | AnyArray = 0,
    sinks: AnyArray | None = None,
    layout: str | None = None,
) -> AnyArray:
    """The softmax's result: how much of each key's value each query takes. The arguments are those of `attention`.

    This is the one call whose memory is quadratic. For long sequences, pass a few of the queries with their
    `q_offset`, or use `statistics`.

    Returns:
        `[batch, head, query, key]` in either layout, in q's dtype, and differentiable. A hidden pair has 0. A row sums
        to 1, less a sink's share, or to 0 if it sees no key.

    Raises:
        ValueError: If the result cannot fit in the device's memory.
    """
    if (library := library_of(q, "q")).is_staging():
        return library.stage(weights, q, k, mask, score, scale, q_offset, kv_offset, sinks, layout)
    frontend = frontend_of(q=q, k=k)
    return weights_of(
        frontend, *parse(frontend, q, k, k, mask, score, scale, q_offset, kv_offset, sinks, layout=layout)
    )


def weights_of(frontend: Frontend, call: Call, inputs: Inputs) -> AnyArray:
    """The weights of a parsed call, before dropout."""
    if hasattr(inputs.q, "device_mesh"):
        raise UnsupportedError("weights takes tensors on one device. Pass q.full_tensor() and k.full_tensor().")
    with frontend.own_operations():
        inputs = frontend.gather(frontend.autocast(call, inputs))
        problem = _checked(call, inputs)
        q, k = (x if problem.layout is Layout.BHSD else x.swapaxes(1, 2) for x in (inputs.q, inputs.k))
        is_eager = frontend.can_inspect([q, k, *inputs.captures])
        _check_size(problem, frontend, q)
        if problem.is_empty:
            return frontend.cast(_dots(problem, frontend, q, k), problem.dtype)
        k = frontend.cast(k, problem.compute_dtype)
        evaluate = Evaluator(problem.scalars, inputs.captures, frontend, q, problem.compute_dtype)
        if not is_eager:  # a compiler fuses the temporaries away
            return _rows(problem, evaluate, q, k, inputs.sinks, 0)
        step = max(1, _PAIRS_AT_ONCE // (problem.batch * problem.heads * problem.kv_len))
        firsts = range(0, problem.q_len, step)
        parts = [_rows(problem, evaluate, q[:, :, first : first + step], k, inputs.sinks, first) for first in firsts]
        return parts[0] if len(parts) == 1 else frontend.xp.concatenate(parts, 2)


def _checked(call: Call, inputs: Inputs) -> Problem:
    """From shapes alone, since the arrays may be a compiler's stand-ins."""

    def spec(array: AnyArray) -> Spec:
        return Spec(tuple(array.shape), (0,) * array.ndim, dtype_name(array.dtype))

    qkv, sinks = (spec(inputs.q), spec(inputs.k), spec(inputs.v)), None if inputs.sinks is None else spec(inputs.sinks)
    return make_problem(call, qkv, sinks, tuple(map(spec, inputs.captures)), Setting(Device("any")))


def _check_size(problem: Problem, frontend: Frontend, q: AnyArray) -> None:
    shape = problem.batch, problem.heads, problem.q_len, problem.kv_len
    if not all(type(size) is int for size in shape):
        return
    size, memory = math.prod(shape) * q.dtype.itemsize, frontend.memory(q)
    if 2 * size > memory:
        raise ValueError(
            f'The weights would have shape {shape} (layout "{problem.layout.value}") and take {size / 2**30:,.1f} GiB, '
            f"and as much again while they are computed, but the device has {memory / 2**30:,.1f} GiB. Pass fewer "
            "heads, or some of the queries with their q_offset; or use attnloom.statistics, whose memory is linear."
        )


def _dots(problem: Problem, library: Library, q: AnyArray, k: AnyArray) -> AnyArray:
    batch, heads, rows, dim = q.shape
    grouped = q.reshape(batch, problem.kv_heads, heads // max(problem.kv_heads, 1) * rows, dim)
    return library.matmul(grouped, k.swapaxes(2, 3)).reshape(batch, heads, rows, problem.kv_len)


def _rows(
    problem: Problem, evaluate: Evaluator, q: AnyArray, k: AnyArray, sinks: AnyArray | None, first: int
) -> AnyArray:
    """The weights of the queries from index `first` on."""
    library, xp = evaluate.library, evaluate.library.xp
    known = {
        SCORE: _dots(problem, library, library.cast(q, problem.compute_dtype), k) * problem.scale,
        BATCH: library.arange(0, problem.batch, q)[:, None, None, None],
        HEAD: library.arange(0, problem.heads, q)[None, :, None, None],
        Q_INDEX: library.arange(first, first + q.shape[2], q)[None, None, :, None],
        KV_INDEX: library.arange(0, problem.kv_len, q)[None, None, None, :],
    }
    scores = _scores(problem, evaluate, known)
    top = xp.amax(library.detach(scores), axis=-1, keepdims=True)
    if sinks is not None:
        top = xp.maximum(top, library.detach(sinks)[:, None, None])
    shift = xp.where(top == -math.inf, 0.0, top)  # a row that sees nothing must not get inf - inf
    shares = xp.exp(scores - shift)
    total = shares.sum(axis=-1, keepdims=True)
    if sinks is not None:
        total = total + xp.exp(sinks[:, None, None] - shift)
    return library.cast(shares / xp.where(total == 0, 1.0, total), problem.dtype)


def _scores(problem: Problem, evaluate: Evaluator, known: dict[Node, AnyArray]) -> AnyArray:
    """With -inf for a hidden pair."""
    library, xp, variant = evaluate.library, evaluate.library.xp, problem.variant
    is_visible = evaluate([variant.mask], known)[0]
    if not variant.has_score:
        return xp.where(is_visible, known[SCORE], -math.inf) if variant.has_mask else known[SCORE]
    # A hidden pair's slope may be NaN, which a gradient of 0 does not cancel. So the leaves are detached there.
    score = unrolled(variant.score, lambda loop: loop.attr is Op.ADD and loop.type.is_float)
    leaves = [x for x in walk(score) if x is SCORE or (x.op is Op.LOAD and x.type.is_float and not x.steps)]
    scores, *values = evaluate([score, *leaves], known)
    is_visible = xp.broadcast_to(is_visible & (scores != -math.inf), known[SCORE].shape)
    if any(library.detach(x) is not x for x in values):
        guarded = {leaf: xp.where(is_visible, x, library.detach(x)) for leaf, x in zip(leaves, values, strict=True)}
        scores = evaluate([score], known | guarded)[0]
    return xp.where(is_visible, scores, -math.inf)
