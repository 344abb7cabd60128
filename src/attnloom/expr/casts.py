"""The dtypes of stand-ins: casts, constructors, and the operations that look at an operand's own dtype."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from attnloom.arrays import NUMPY, dtype_name, is_array
from attnloom.expr import operations, views
from attnloom.expr.diagnostics import trace_error
from attnloom.expr.nodes import ARRAY_TYPES, Type, const, narrow
from attnloom.expr.stand_ins import StandIn, share

if TYPE_CHECKING:
    from attnloom.expr.recorder import Recorder

_NARROW_DTYPES = frozenset(ARRAY_TYPES) - {"bool", "int64", "float64"}


def in_dtype_of(x: Any, other: Any) -> Any:
    """A Python number as it is compared with `other`: rounded or wrapped to that one's dtype, as in torch."""
    if type(x) not in (int, float) or not isinstance(other, StandIn) or other.own_dtype not in _NARROW_DTYPES:
        return x
    if ARRAY_TYPES[other.own_dtype] is Type.INT:
        return narrow(const(x), other.own_dtype).attr if type(x) is int and not 0 <= x < 128 else x
    with np.errstate(over="ignore"):
        return float(np.float32(x).astype(NUMPY.dtype(other.own_dtype)))


def shared_dtype(operands: list[Any], takes_numbers: bool) -> str | None:
    """That of the operands other than conditions, if they have the same."""
    dtypes = {
        x.own_dtype if isinstance(x, StandIn) else None
        for x in operands
        if (x.kind is not Type.BOOL if isinstance(x, StandIn) else x is not None and not takes_numbers)
    }
    return dtypes.pop() if len(dtypes) == 1 else None


def dtype_of(x: StandIn) -> str:
    wide = {Type.BOOL: "bool", Type.INT: "int64", Type.DOUBLE: "float64"}
    return x.own_dtype or wide.get(x.kind) or x.recorder.score_dtype or "float32"


def _named_dtype(x: Any) -> str | None:
    """The dtype that a value, an array or a dtype's name stands for; None for anything else, such as a device."""
    if isinstance(x, StandIn):
        return dtype_of(x)
    if (is_array(x) and not isinstance(x, np.dtype)) or type(x).__name__ == "tensortype":
        x = x.dtype
    if isinstance(x, str) and x.startswith("torch."):  # as in `x.type("torch.HalfTensor")`
        kind = x.rpartition(".")[2].removesuffix("Tensor").lower()
        name: str | None = _CASTS.get(kind, kind)
    elif type(x).__module__ == "torch":
        name = dtype_name(x) if type(x).__name__ == "dtype" else None
    else:
        try:
            name = None if x is None else (NUMPY.dtype(x) if isinstance(x, str) else np.dtype(x)).name
        except TypeError:
            name = None
    if name == "uint64":  # released programs cast to it, so it cannot raise
        warnings.warn("A kernel has no uint64, so this cast gives int64, which differs from 2**63 up.", stacklevel=2)
        return "int64"
    if name is not None and name not in ARRAY_TYPES and name not in operations.FLOAT8:
        raise trace_error(f"casts to {name}", f"A kernel has only: {', '.join([*ARRAY_TYPES, *operations.FLOAT8])}.")
    return name


def converted(recorder: Recorder, x: Any, *targets: Any, dtype: Any = None, requires_grad: bool = False) -> Any:
    whole = x if isinstance(x, StandIn) else recorder.wrap(recorder.view(x))
    name = next(filter(None, map(_named_dtype, (dtype, *targets))), None)
    if name is None or name == whole.own_dtype:
        return share(recorder.wrap(recorder.view(whole)), x)
    cast = functools.partial(operations.to_dtype, dtype=name, score_dtype=recorder.score_dtype)
    return recorder.wrap(views.elementwise(cast, recorder.view(whole), dtype=name))


def _filled(recorder: Recorder, like: Any, shape: Any, fill_value: Any, **options: Any) -> Any:
    """`shape` is None for that of `like`."""
    value = recorder.view(converted(recorder, fill_value, like, **options))
    shape = like.shape if shape is None else (shape,) if isinstance(shape, int) else shape
    return recorder.wrap(views.broadcast(value, shape))


def _constant(value: bool, takes_shape: bool) -> Callable[..., Any]:
    def make_it(recorder: Recorder, like: Any, *sizes: Any, size: Any = None, **options: Any) -> Any:
        shape = size if size is not None else sizes[0] if len(sizes) == 1 else sizes
        if takes_shape:
            return _filled(recorder, like, shape, value, **options)
        return _filled(recorder, like, None, value, **({"dtype": sizes[0]} if sizes else {}), **options)

    return make_it


def _new_tensor(recorder: Recorder, like: Any, data: Any, **options: Any) -> Any:
    return converted(recorder, data, like, **options).detach().clone()


def _cast_to(dtype: str) -> Callable[..., Any]:
    return lambda recorder, x: converted(recorder, x, dtype)


_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16", "bool": "bool"}
_CASTS |= {"long": "int64", "int": "int32", "short": "int16", "char": "int8", "byte": "uint8"}
CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{name: _cast_to(dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("to", "astype", "type", "type_as", "as_tensor", "asarray", "cpu", "cuda"), converted),
    "tensor": lambda recorder, data, **options: converted(recorder, data, **options).detach().clone(),
    "new_tensor": _new_tensor,
    "full_like": lambda recorder, like, fill_value, **options: _filled(recorder, like, None, fill_value, **options),
    "new_full": lambda recorder, like, size, fill_value, **options: _filled(
        recorder, like, size, fill_value, **options
    ),
    **{f"{name}_like": _constant(name == "ones", takes_shape=False) for name in ("zeros", "ones")},
    **{f"new_{name}": _constant(name == "ones", takes_shape=True) for name in ("zeros", "ones")},
}
