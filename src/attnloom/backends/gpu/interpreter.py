"""Runs a kernel on CPU addresses in Triton's interpreter, so that its logic can be tested with no GPU."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.language import core  # noqa: F401  (Triton patches the language modules that it finds among our globals)
from triton.runtime import interpreter

from attnloom.backends.gpu.arguments import like, type_name
from attnloom.backends.gpu.compiler import is_constant
from attnloom.call.symbols import pinned

_lock = threading.Lock()  # the interpreter works by patching modules
_NUMPY_TYPES = {"i32": np.int32, "i64": np.int64, "fp32": np.float32, "fp64": np.float64}


def run(function: Any, grid: Sequence[int], args: Sequence[Any], words: Iterator[int]) -> None:
    """`words` has one for each run-time leaf of `args`."""

    def convert(value: Any) -> Any:
        if isinstance(value, tuple):
            return like(value, [convert(item) for item in value])
        name = type_name(value)
        dtype = tl.str_to_ty(name, None)
        number = np.array([next(words)], np.int64).view(_NUMPY_TYPES.get(name, np.uint64))[:1]
        return tl.tensor(interpreter.TensorHandle(number, dtype), dtype)

    builder = interpreter.interpreter_builder
    with _lock, np.errstate(all="ignore"):
        values = [
            pinned(arg) if constant else convert(arg) for arg, constant in zip(args, is_constant(function), strict=True)
        ]
        scope = interpreter._patch_lang(run)
        try:
            _mend(scope, builder)
            builder.set_grid_dim(*grid)
            for index in itertools.product(*map(range, grid)):
                builder.set_grid_idx(*index)
                function(*values)
        finally:
            scope.restore()


@functools.cache
def _as_python(function: Callable[..., Any]) -> Any:
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _mend(scope: Any, builder: Any) -> None:
    """The interpreter truncates to bfloat16 and multiplies its bit patterns as integers; a GPU does neither."""
    cast = builder.cast_impl

    def convert(source: Any, target: Any, rounding: Any = None) -> Any:
        stored = {tl.bfloat16: ml_dtypes.bfloat16, tl.float8e4nv: ml_dtypes.float8_e4m3fn}.get(source.dtype.scalar)
        if stored:
            source = interpreter.TensorHandle(source.data.view(stored).astype(np.float32), tl.float32)
        if target.scalar == tl.bfloat16:
            return interpreter.TensorHandle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return cast(source, target)

    def dot(a: Any, b: Any, total: Any, *options: Any) -> Any:
        """In float64, since BLAS rounds a row by its place in the tile."""
        left, right = (convert(x, tl.float32).data.astype(np.float64) for x in (a, b))
        return interpreter.TensorHandle((left @ right + total.data).astype(total.data.dtype), total.dtype.scalar)

    def typed_binary_op(a: Any, b: Any, op: Any, original: Any = builder.binary_op) -> Any:
        """It gives a comparison its operands' type, and would broadcast a single one as that."""
        result = original(a, b, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    def typed_range(start: Any, *rest: Any, original: Any = tl.range, **options: Any) -> Any:
        """It counts in Python's integers, which generated code cannot take for an index."""
        steps = original(start, *rest, **options)
        return (start + (step - steps.start) for step in steps) if rest else steps

    scope.set_attr(tl, "range", typed_range)
    scope.set_attr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
    scope.set_attr(builder, "binary_op", typed_binary_op)
    scope.set_attr(builder, "cast_impl", convert)
    scope.set_attr(builder, "create_fp_to_fp", convert)
    scope.set_attr(builder, "create_dot", dot)
    # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
    scope.set_attr(tl.tensor, "__index__", lambda self: int(self.handle.data.item()))
    scope.set_attr(triton.JITFunction, "__call__", lambda self, *args, **named: _as_python(self.fn)(*args, **named))
    # Triton patches the language afresh for every nested call, which takes far longer than the arithmetic.
    scope.set_attr(interpreter, "_patch_lang", lambda function: None)
