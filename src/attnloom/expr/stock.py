"""What stock masks and scores are built from."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from attnloom.arrays import NUMPY, AnyArray, dtype_name, dtype_of, is_array, library_of
from attnloom.expr import foreign
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import ARRAY_TYPES, BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, TRUE, Node, Op, Type, const, make
from attnloom.expr.recorder import Recorder
from attnloom.expr.stand_ins import recorder_of
from attnloom.expr.tracing import Function, Role, Traceable, index, record
from attnloom.expr.values import Table, Value
from attnloom.expr.variant import NUMBER_TYPES, Traced, Variant

PAIR_SHAPES = {0: "[]", 1: "[key]", 2: "[query, key]", 3: "[head, query, key]", 4: "[batch, head, query, key]"}


class Picture(Protocol):
    """It prints as text, and shows as an image in notebooks."""

    def plot(self, ax: Any = None) -> Any: ...


PAINTERS: dict[Role, Callable[..., Picture]] = {}  # filled by `inspection.pictures`, which needs the layers between

_MOST_TRACES = 256
_traces: dict[Any, Traced] = {}  # in place of each array, its position among the parameters

_TRIVIAL_SIZES = {0: 0, 1: 1}
_measuring: set[Function] = set()


def measures(rule: Function) -> Function:
    """Marks a rule that computes with the sizes of its arrays."""
    _measuring.add(rule)
    return rule


class Stock(Traceable):
    """A rule and its parameters. The rule is a mask or score function that takes the parameters first.

    A rule only ever sees traced values, so it may use NumPy's spellings whatever the caller's framework. It is traced
    once, unless it `derives` new arrays from its parameters. Of an array's sizes it may ask only whether they are 0 or
    1, unless it is marked with `measures`.
    """

    __slots__ = ("_traced", "array_places", "derives", "parameters", "role", "rule")

    def __init__(self, role: Role, rule: Function, *parameters: Any, derives: bool = False) -> None:
        self.role, self.rule, self.parameters, self.derives = role, rule, parameters, derives
        self.array_places: tuple[int, ...] | None = None  # set by JAX, which may put anything in an array's place
        self._traced: Traced | None = None

    def _trace(self, role: Role, like: AnyArray) -> Traced:
        if role is not self.role:
            raise TypeError(f"{self!r} is a {self.role.name.lower()}, but was passed as `{role.name.lower()}`.")
        if self.derives:  # a derived array may be out of date by the next call, or one of JAX's tracers
            return self._record()
        if self._traced is not None:
            return self._traced
        traced = self._recall()
        if not traced.arrays:  # an array may change its shape or dtype in place
            self._traced = traced
        return traced

    def _record(self) -> Traced:
        return record(functools.partial(self.rule, *self.parameters), self.role)

    def _recall(self) -> Traced:
        """A mask is often built anew for each call. Its trace depends on its numbers, not on its arrays' lengths."""
        identities = [*map(id, self.parameters)]
        told: Any = (lambda size: size) if self.rule in _measuring else _TRIVIAL_SIZES.get
        try:
            forms = [
                (*map(told, x.shape), x.dtype, identities.index(id(x))) if is_array(x) else (type(x), x)
                for x in self.parameters
            ]
            known = _traces.get(key := (self.rule, *forms))
        except TypeError:  # a symbolic size
            return self._record()
        if known is None:
            traced = self._record()
            if len(_traces) >= _MOST_TRACES:
                _traces.clear()
            known = _traces[key] = traced._replace(arrays=tuple(identities.index(id(x)) for x in traced.arrays))
        return Traced(known.root, known.scalars, tuple([self.parameters[place] for place in known.arrays]))

    def __call__(self, *args: Any) -> Any:
        if recorder := recorder_of(args):
            return self.rule(*self.parameters, *(recorder.wrap(recorder.lift(x)) for x in args))
        return call_on_arrays(self, self.role, args)

    def __repr__(self) -> str:
        shown = (f"array{list(x.shape)}" if is_array(x) else repr(x) for x in self.parameters if x is not None)
        return f"{self.rule.__name__.lstrip('_')}({', '.join(shown)})"


def call_on_arrays(function: Traceable, role: Role, args: Sequence[Any]) -> AnyArray:
    """Not in the methods that use it, because torch.compile can replace only functions."""
    if defer := foreign.STATE.defer:
        return defer(lambda function, *args: function(*args), function, *args)
    return apply_to_arrays(function._trace(role, None), role, args)


def apply_to_arrays(traced: Traced, role: Role, args: Sequence[Any]) -> AnyArray:
    """Call a traced function as if it were the original, on arrays or numbers, with positions equal to indices."""
    if len(args) != len(role.value):
        raise TypeError(f"a {role.name.lower()} takes {role.signature}, but was given {len(args)} arguments.")
    candidates = [x for x in (*args, *traced.arrays) if is_array(x)]
    like = next((x for x in candidates if not isinstance(x, np.ndarray)), np.zeros(()))
    library = library_of(like) if candidates else NUMPY
    arrays = [library.adopt(x, like, "a captured array") for x in traced.arrays]
    values = [library.adopt(x if is_array(x) else np.asarray(x), like, "an argument") for x in args]
    parts = (traced.root, SCORE) if role is Role.MASK else (TRUE, traced.root)
    lowered = lower(Variant(*parts, TRUE, const(0), const(0)), wide_slots(traced.scalars))
    known = dict(zip((KV_INDEX, Q_INDEX, HEAD, BATCH, SCORE), reversed(values), strict=False))
    float_dtype = "float64" if role is Role.SCORE and dtype_name(values[0].dtype) == "float64" else "float32"
    evaluate = Evaluator(traced.scalars, arrays, library, like, float_dtype)
    return evaluate([lowered.mask if role is Role.MASK else lowered.score], known)[0]


def array_argument(name: str, value: Any, type: Type, shapes: dict[int, str]) -> AnyArray:
    """`value` as an array of that type, with one of the ranks in `shapes`."""
    array = value.array if isinstance(value, Table) else value if is_array(value) else np.asarray(value)
    dtype = dtype_of(array)
    if type is Type.FLOAT and not is_array(value) and dtype.startswith("int"):
        array, dtype = array.astype("float64"), "float64"
    if ARRAY_TYPES.get(dtype) is not type:
        given = dtype if dtype != "object" else value.__class__.__name__
        raise TypeError(f"{name} must be an array of {type.value}s, but is of {given}. Convert it.")
    if array.ndim not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(shapes.values())}, but has {tuple(array.shape)}.")
    return array


def number_argument(name: str, value: Any, type: Type = Type.INT, above: int | None = None) -> Any:
    """A number, or an array with no axes. Only a plain number can be compared with `above`."""
    if is_array(value):
        return array_argument(name, value, type, {0: "[]"})
    value = value.item() if isinstance(value, np.generic) else value
    if NUMBER_TYPES.get(builtins.type(value)) not in (type, Type.INT):
        raise TypeError(f"{name} must be {'an int' if type is Type.INT else 'a number'}, but is {value!r}.")
    if above is not None and isinstance(value, int | float) and not above < value < float("inf"):
        raise ValueError(f"{name} must be finite and above {above}, but is {value}.")
    return value


def fit(name: str, position: Any) -> Value:
    """Marks an index of the argument `name`: the call raises unless the axis ends exactly where the index does."""
    return Value(position.recorder, make(Op.FIT, Type.INT, (position.node,), name))


def given(name: str, recorder: Recorder, default: Node) -> Value:
    """A number that the call supplies by that name; see `call.stock`."""
    return Value(recorder, make(Op.GIVEN, Type.INT, (default,), name))


def offset(q_idx: Any) -> Any:
    """The position of the call's first query. Lowering cancels the index, so this varies with neither side."""
    return q_idx - index(q_idx)


def entry(name: str, array: Any, outer: Sequence[Any], *inner: Any) -> Any:
    """`array[*outer, *inner]`, where the outer axes broadcast: they may be missing, or of size 1."""
    if not is_array(array) or not array.ndim:
        return array
    count = array.ndim - len(inner)
    first = Value(outer[0].recorder, const(0))
    leading = zip(outer[len(outer) - count :], array.shape, strict=False)
    # A size that is symbolic is not 1, or is not known yet.
    fitted = (first if isinstance(size, int) and size == 1 else fit(name, i) for i, size in leading)
    return Table(array)[(*fitted, *inner)]
