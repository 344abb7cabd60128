"""Traces a function that uses `jax.numpy` or indexes a JAX array, neither of which accepts our stand-ins."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from attnloom.arrays import NUMPY
from attnloom.errors import TraceError
from attnloom.expr import foreign, randomness
from attnloom.expr.diagnostics import blaming, needs_number_error, place_of, trace_error, truth_error
from attnloom.expr.nodes import INT_RANGES, Q_POSITION, SCORE, Type
from attnloom.expr.recorder import Recorder
from attnloom.expr.tracing import Function, Role, describe, finished
from attnloom.expr.values import Value
from attnloom.expr.variant import Traced
from attnloom.frontends.jax.arrays import enable_x64, is_traced
from attnloom.frontends.jax.translation import DEFERRED, Translator

_NEEDS_NUMBER = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def register() -> None:
    foreign.RETRACERS.append(_retrace)


def _retrace(function: Function, role: Role, like: Any, error: Exception) -> Traced | None:
    if not _came_through_jax(error):
        return None
    try:
        return _translated(function, role, like)
    except OverflowError:  # a value past 32 bits. Tracing so from the start would widen the function's own arrays.
        with enable_x64(True):
            return _translated(function, role, like)


def _came_through_jax(error: BaseException) -> bool:
    """JAX may have taken its own frames out of the traceback, and then it leaves a note or a cause."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules.append(type(error.__cause__).__module__)
    return any(name.startswith("jax.") for name in modules) or "JAX" in "".join(getattr(error, "__notes__", ()))


def _translated(function: Function, role: Role, like: Any) -> Traced:
    recorder = Recorder(like)
    others: list[Any] = []

    # A new function each time, since JAX would otherwise remember what this one's closure held.
    def traced(*args: Any) -> Any:
        with _seeing_casts(type(args[0])):
            result = randomness.call_checked(function, args, lambda: describe(function, role))
        if isinstance(result, Array):
            return result
        return others.append(result)

    of_score = recorder.score_dtype or float
    kinds = [jax.ShapeDtypeStruct((), jnp.result_type(of_score if leaf is SCORE else int)) for leaf in role.value]
    with _deferring(_defer), _explaining():
        program = jax.make_jaxpr(traced)(*kinds)
    with _deferring(None):
        result = others[0] if others else Translator(recorder).result(program, role.value)
    return finished(function, role, recorder, result)


@contextlib.contextmanager
def _seeing_casts(tracer: Any) -> Iterator[None]:
    """JAX records no cast to the dtype that it thinks a value has. Our integers are wider, and must still wrap."""
    with contextlib.ExitStack() as stack:
        for patch in (*_CASTS, _method_of(tracer)):
            stack.enter_context(patch)
        yield


def _recorded(cast: Callable[..., Any], place: int = 0) -> Callable[..., Any]:
    """`place` is that of the value among the arguments. One more is the dtype."""

    @functools.wraps(cast)
    def astype(*args: Any, **kwargs: Any) -> Any:  # the translator knows a cast by this name
        result = cast(*args, **kwargs)
        if foreign.STATE.defer is None or sys._getframe(1).f_globals.get("__name__", "").startswith("jax."):
            return result
        is_named = any(x is not None for x in (*args[1:2], kwargs.get("dtype"), kwargs.get("new_dtype")))
        if not (is_named and len(args) > place and is_traced(args[place]) and result.dtype == args[place].dtype):
            return result
        # Either changes nothing in JAX, should a cached program run there.
        if bits := {"bfloat16": (8, 7), "float16": (5, 10)}.get(str(result.dtype)):
            return jax.lax.reduce_precision(result, *bits)
        return jax.lax.bitcast_convert_type(result, result.dtype) if str(result.dtype) in INT_RANGES else result

    return astype


_CASTS = [foreign.Patch(jnp, name, _recorded(getattr(jnp, name))) for name in ("astype", "asarray", "array")]
_CASTS.append(foreign.Patch(jax.lax, "convert_element_type", _recorded(jax.lax.convert_element_type)))
_CASTS.append(foreign.Patch(type(jnp.int32), "__call__", _recorded(type(jnp.int32).__call__, place=1)))
_astype = _recorded(jnp.astype)


@functools.lru_cache(maxsize=4)
def _method_of(tracer: type) -> foreign.Patch:
    return foreign.Patch(tracer, "astype", _astype)


@contextlib.contextmanager
def _deferring(defer: Callable[..., Any] | None) -> Iterator[None]:
    previous, foreign.STATE.defer = foreign.STATE.defer, defer
    try:
        yield
    finally:
        foreign.STATE.defer = previous


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    """JAX's own errors would advise changes to a `jit` that the user never wrote."""
    try:
        yield
    except (*_NEEDS_NUMBER, jax.errors.NonConcreteBooleanIndexError) as error:
        with blaming(functools.partial(place_of, error)):
            is_truth = isinstance(error, jax.errors.TracerBoolConversionError)
            raise (truth_error() if is_truth else needs_number_error()) from None
    except TypeError as error:
        if isinstance(error, TraceError) or not _came_through_jax(error):
            raise
        with blaming(functools.partial(place_of, error)):
            raise trace_error("gives JAX something that it cannot take", str(error)) from None


def _defer(operation: Callable[..., Any], *args: Any) -> Any:
    leaves, tree = jax.tree.flatten(args)
    places = [place for place, x in enumerate(leaves) if is_traced(x)]
    fixed = {place: x for place, x in enumerate(leaves) if place not in places}

    def resume(*values: Any) -> Any:
        known = fixed | dict(zip(places, values, strict=True))
        return operation(*jax.tree.unflatten(tree, [known[place] for place in sorted(known)]))

    tracers = [leaves[place] for place in places]
    with _deferring(None):
        if not tracers:
            return resume()
        recorder = Recorder()
        sample = resume(*(_sample(recorder, x) for x in tracers))
    entries = recorder.view(sample)
    wide = {Type.BOOL: bool, Type.INT: int, Type.FLOAT: np.float32, Type.DOUBLE: float}
    dtype = jax.dtypes.canonicalize_dtype(NUMPY.dtype(entries.dtype) if entries.dtype else wide[entries.first.type])
    if entries.first.type is Type.DOUBLE and dtype != np.float64:
        raise OverflowError("JAX would round the numbers beside a float64 table")
    return DEFERRED.bind(*tracers, operation=resume, shape=sample.shape, dtype=dtype)


def _sample(recorder: Recorder, tracer: Array) -> Any:
    """Something that an operation takes in the tracer's place, to learn the type of its result."""
    if tracer.ndim:
        return np.broadcast_to(np.zeros((), tracer.dtype), tracer.shape)
    is_integer = jnp.issubdtype(tracer.dtype, jnp.integer)
    return Value(recorder, Q_POSITION) if is_integer else recorder.whole(np.zeros((), tracer.dtype))
