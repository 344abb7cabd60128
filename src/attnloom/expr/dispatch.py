"""From the name of an operation to its rule, whichever library or method the name came from."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attnloom.errors import TraceError
from attnloom.expr import operations
from attnloom.expr.casts import CONSTRUCTORS, converted
from attnloom.expr.diagnostics import ArgumentsError, trace_error, unknown_error
from attnloom.expr.elementwise import ELEMENTWISE
from attnloom.expr.numpy_functions import SHAPED, VIEWING
from attnloom.expr.stand_ins import StandIn, recorder_of, share

if TYPE_CHECKING:
    from attnloom.expr.recorder import Recorder

_MAX_LITERAL_EXPONENT = 8


def has_rule(name: str) -> bool:
    """Whether `call` knows the name. It then means the same in every library."""
    return name in ELEMENTWISE or name in _OTHERS


def call(name: str, *args: Any, **kwargs: Any) -> Any:
    """The operation of that name, on arguments of which at least one is traced."""
    recorder = recorder_of(args) or recorder_of(kwargs.values())
    assert recorder is not None
    if name in _OTHERS:
        return _applied(name, _OTHERS[name], _OTHERS[name], (recorder, *args), kwargs, 1)
    if name not in ELEMENTWISE:
        raise unknown_error(name)
    return _applied(name, ELEMENTWISE[name], recorder.elementwise, (ELEMENTWISE[name], *args), kwargs, 0)


def call_shaped(name: str, *args: Any, **kwargs: Any) -> Any:
    """The same for one of NumPy's functions of whole arrays."""
    recorder = recorder_of(args) or recorder_of(kwargs.values())
    assert recorder is not None
    dtype = kwargs.pop("dtype", None)
    result = recorder.wrap(_applied(name, SHAPED[name], SHAPED[name], (recorder, *args), kwargs, 1))
    if name in VIEWING:
        return share(result, args[0], lambda base: call_shaped(name, base, *args[1:], **kwargs))
    return result if dtype is None else converted(recorder, result, dtype)


def call_numpy(name: str, *args: Any, **kwargs: Any) -> Any:
    """The same for any function of NumPy."""
    if name in _AS_IN_NUMPY:
        return _AS_IN_NUMPY[name](*args, **kwargs)
    return (call_shaped if name in SHAPED else call)(name, *args, **kwargs)


def _applied(name: str, rule: Any, run: Any, args: Any, kwargs: dict[str, Any], own: int) -> Any:
    """`run(*args)`. The rule's signature takes `own` of the first argument, and the rest."""
    if kwargs:
        kwargs = {key: x for key, x in kwargs.items() if key not in _UNIMPORTANT and not (key == "out" and x is None)}
    try:
        return run(*args, **kwargs)
    except (TypeError, KeyError, TraceError) as error:
        cause: Exception = error
        try:
            inspect.signature(rule).bind(*args[1 - own :], **kwargs)
        except TypeError as mismatch:
            cause = mismatch
        if isinstance(cause, TraceError):
            raise
        message = trace_error(f"calls `{name}` with arguments that a kernel cannot honour", f"Python says: {cause}.")
        raise ArgumentsError(*message.args) from None


_UNIMPORTANT = frozenset({"device", "memory_format", "non_blocking", "layout", "pin_memory", "copy"})


def _power(recorder: Recorder, input: Any, exponent: Any) -> Any:
    if type(exponent) in (int, float) and abs(exponent) <= _MAX_LITERAL_EXPONENT and exponent == int(exponent):
        widen = operations.floats if type(exponent) is float else operations.numbers
        return recorder.elementwise(lambda node: operations.repeated_product(widen(node)[0], int(exponent)), input)
    if type(exponent) is float and exponent == 0.5:
        return call("sqrt", input)
    return recorder.elementwise(ELEMENTWISE["pow"], input, exponent)


def _getitem(recorder: Recorder, array: Any, key: Any) -> Any:
    whole: Any = array if isinstance(array, StandIn) else recorder.whole(array)
    return whole[key]


def _embedding(recorder: Recorder, input: Any, weight: Any, norm_type: float = 2.0, **options: Any) -> Any:
    """A padding row gets no gradient."""
    padding = options.pop("padding_idx", None)
    if unusual := [name for name, value in options.items() if value is not None and value is not False]:
        raise trace_error(f"reads an embedding that has `{unusual[0]}`", "Index its `weight` instead.")
    rows = _getitem(recorder, weight, input)
    return rows if padding is None else call("where", (input == padding % len(weight))[..., None], rows.detach(), rows)


_OTHERS: dict[str, Callable[..., Any]] = {
    **CONSTRUCTORS,
    **dict.fromkeys(("pow", "power"), _power),
    "detach": lambda recorder, input: share(recorder.elementwise(operations.detach, input), input, is_detached=True),
    "getitem": _getitem,
    "embedding": _embedding,
}
_AS_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "sign": lambda x: call("where", call("isnan", x), x, call("sign", x)),
    "heaviside": lambda x, at_zero: call("where", call("isnan", x), x, call("heaviside", x, at_zero)),
    "divmod": divmod,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
}
