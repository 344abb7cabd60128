"""Runs host code once on symbolic numbers, and leaves a straight-line function that repeats its arithmetic.

Checking a call and laying out its launch take a millisecond of ordinary Python, nearly all of which is the same for any
length. So that code runs on `Symbol`s, which have the first call's values and write down what is done to them. Whatever
takes a value out of their hands becomes a guard: a comparison must come out the same again, and `int`, `hash` or `repr`
needs the very same value. The function is thus right for any numbers that pass its guards, whatever the host code does.
"""

from __future__ import annotations

import ctypes
import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class _Line(NamedTuple):
    target: str | None  # None for a guard
    code: str
    reads: tuple[str, ...]


class Recording:
    """The source that it writes holds only names of its own making, operators and integers."""

    def __init__(self) -> None:
        self._lines: list[_Line] = []
        self._known: dict[str, Symbol | None] = {}  # by code, so that each is computed or guarded once
        self._objects: dict[str, Any] = {}
        self._parameters: list[str] = []

    def parameter(self, numbers: Any) -> Any:
        """The function's next parameter, as nested tuples of symbols."""

        def symbolic(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(symbolic, value))
            name = f"p{len(self._known)}"
            self._known[name] = Symbol(self, name, value)
            return self._known[name]

        symbols, name = symbolic(numbers), f"given{len(self._parameters)}"
        self._parameters.append(name)
        self._lines.append(_Line("", f"{self._code(symbols, [])} = {name}", ()))
        return symbols

    def compile(self, result: Any) -> Callable[..., Any]:
        """A function that gives `result` with each symbol's new value in its tuples, or None if a guard fails."""
        reads: list[str] = []
        body, needed = [f"return {self._code(result, reads)}"], {"", *reads}
        for target, code, reads_too in reversed(self._lines):
            if target is None or target in needed:
                needed.update(reads_too)
                body.append(f"if {code}: return None" if target is None else f"{target} = {code}" if target else code)
        source = "\n ".join([f"def bind({', '.join(self._parameters)}):", *reversed(body)])
        namespace = dict(self._objects)
        exec(compile(source, "<attnloom binding>", "exec"), namespace)
        self._lines, self._known = [], {}
        return namespace["bind"]  # type: ignore[no-any-return]

    def assign(self, form: str, value: Any, *operands: Any) -> Any:
        reads: list[str] = []
        code = form.format(*(self._code(x, reads) for x in operands))
        if code not in self._known:
            symbol = self._known[code] = Symbol(self, f"v{len(self._lines)}", value)
            self._lines.append(_Line(symbol.name, code, tuple(reads)))
        return self._known[code]

    def guard(self, form: str, outcome: bool, *operands: Any) -> bool:
        reads: list[str] = []
        code = ("not " if outcome else "") + form.format(*(self._code(x, reads) for x in operands))
        if code not in self._known:
            self._known[code] = None
            self._lines.append(_Line(None, code, tuple(reads)))
        return outcome

    def _code(self, value: Any, reads: list[str]) -> str:
        if type(value := _plain(value)) is Symbol:
            assert value.recording is self, "a cache has kept a symbol of another call"
            reads.append(value.name)
            return value.name
        if type(value) is tuple:
            return f"({''.join(self._code(item, reads) + ', ' for item in value)})"
        if type(value) in (int, bool):
            return f"({value})"
        self._objects[name := f"object{id(value)}"] = value
        return name


def _plain(value: Any) -> Any:
    return value.value if type(value) is Symbol and value.is_pinned else value


def _example(value: Any) -> Any:
    return value.value if type(value) is Symbol else value


def _arithmetic(function: Callable[[Any, Any], Any], sign: str, unit: int | None = None) -> tuple[Any, Any]:
    def operate(a: Any, b: Any) -> Any:
        if not isinstance(a, int | float) or not isinstance(b, int | float):
            return function(pinned(a), pinned(b))  # such as a tuple times a count
        a, b, value = _plain(a), _plain(b), function(_example(a), _example(b))
        symbol, other = (a, b) if type(a) is Symbol else (b, a)
        if type(symbol) is not Symbol or (
            sign == "*" and type(value) is int and type(other) is not Symbol and not other
        ):
            return value
        is_unit = type(other) in (int, bool) and other == unit and (other is b or sign in "+*")
        if is_unit and type(value) is type(symbol.value) is int:
            return symbol
        return symbol.recording.assign(f"{{}} {sign} {{}}", value, a, b)

    return lambda self, other: operate(self, other), lambda self, other: operate(other, self)


def _comparison(function: Callable[[Any, Any], Any], sign: str) -> Any:
    def compare(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return function(self.pin(), other) if hasattr(other, "__array__") else NotImplemented
        outcome, other = function(self.value, _example(other)), _plain(other)
        symbol = other if self.is_pinned else self
        return symbol.recording.guard(f"{{}} {sign} {{}}", outcome, self, other) if type(symbol) is Symbol else outcome

    return compare


class Symbol:
    """A number. `isinstance` takes it for its value's type, but it is no subclass, whose value C could read unseen."""

    __slots__ = ("is_pinned", "name", "recording", "value")

    def __init__(self, recording: Recording, name: str, value: Any) -> None:
        self.recording, self.name, self.value, self.is_pinned = recording, name, value, False

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self.value)

    def pin(self) -> Any:
        """The value, which later calls must have too."""
        if not self.is_pinned:
            exact = self if isinstance(self.value, int) else computed(repr, self)  # 0.0 == -0.0, and NaN != NaN
            self.is_pinned = self.recording.guard("{} == {}", True, exact, exact.value)
        return self.value

    __add__, __radd__ = _arithmetic(operator.add, "+", 0)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-", 0)
    __mul__, __rmul__ = _arithmetic(operator.mul, "*", 1)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, "//", 1)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "/")
    __mod__, __rmod__ = _arithmetic(operator.mod, "%")
    __pow__, __rpow__ = _arithmetic(operator.pow, "**")
    __lshift__, __rlshift__ = _arithmetic(operator.lshift, "<<")
    __rshift__, __rrshift__ = _arithmetic(operator.rshift, ">>")
    __and__, __rand__ = _arithmetic(operator.and_, "&")
    __or__, __ror__ = _arithmetic(operator.or_, "|")
    __xor__, __rxor__ = _arithmetic(operator.xor, "^")
    __lt__, __le__ = _comparison(operator.lt, "<"), _comparison(operator.le, "<=")
    __gt__, __ge__ = _comparison(operator.gt, ">"), _comparison(operator.ge, ">=")
    __eq__, __ne__ = _comparison(operator.eq, "=="), _comparison(operator.ne, "!=")

    def __neg__(self) -> Any:
        return -self.value if self.is_pinned else self.recording.assign("-{}", -self.value, self)

    def __abs__(self) -> Any:
        if self.is_pinned or not isinstance(self.value, int):
            return computed(abs, self)
        return self.recording.assign("{0} if {0} > 0 else -{0}", abs(self.value), self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __ceil__(self) -> Any:
        return computed(math.ceil, self)

    def __floor__(self) -> Any:
        return computed(math.floor, self)

    def bit_length(self) -> Any:
        return computed(int.bit_length, self)

    def __bool__(self) -> bool:
        return self != 0  # type: ignore[no-any-return]

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __round__(self, digits: int | None = None) -> Any:
        return computed(round, self, digits)

    def __hash__(self) -> int:
        return hash(self.pin())

    def __repr__(self) -> str:
        return repr(self.pin())

    def __format__(self, form: str) -> str:
        return format(self.pin(), form)


def computed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, to be called again on each call's values. Unlike a plain call, it pins no symbol."""
    value = function(*map(_example, args))
    symbol = next((x for x in args if type(_plain(x)) is Symbol), None)
    if symbol is None:
        return value
    return symbol.recording.assign(f"{{}}({', '.join(['{}'] * len(args))})", value, function, *args)


def pinned(value: Any) -> Any:
    """With plain numbers for the symbols, also inside tuples and dataclasses: for what is compiled into a kernel."""
    return _without_symbols(value, Symbol.pin)


def example(value: Any) -> Any:
    """With the first call's numbers, and no guard: only for work that cannot change what a call does."""
    return _without_symbols(value, _example)


def _without_symbols(value: Any, number: Callable[[Symbol], Any]) -> Any:
    if type(value) is Symbol:
        return number(value)
    if isinstance(value, tuple):
        items = [_without_symbols(item, number) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", tuple)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
        changes = {name: new for name, old in fields.items() if (new := _without_symbols(old, number)) is not old}
        return dataclasses.replace(value, **changes) if changes else value
    return value


def float32_bits(number: float) -> int:
    """How a launch's constants hold a float."""
    return ctypes.c_int32.from_buffer(ctypes.c_float(number)).value
