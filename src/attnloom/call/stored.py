"""A call as a JSON text and integers that may be symbolic. Exported models and compiled programs hold these."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from attnloom.arrays import AnyArray, dtype_name
from attnloom.call.arguments import BACKEND_NAMES, Call, Options
from attnloom.call.problem import Layout, PagedSlots
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import FLOAT_DTYPES, Axes, Type
from attnloom.expr.serial import FormatError, from_rows, is_slot, to_rows
from attnloom.expr.variant import NUMBER_TYPES, Variant

# A new field or operation takes a new version, and a new fixture in tests/torch_frontend/fixtures.
VERSION = 2
_MAX_CHARACTERS = 2**20

# The type of each part of a variant, and what it must not vary with.
_PARTS = {
    "mask": (Type.BOOL, Axes.SCORE),
    "score": (Type.FLOAT, Axes.NONE),
    "keep": (Type.BOOL, Axes.SCORE),
    "q_offset": (Type.INT, ~Axes.BATCH),
    "kv_offset": (Type.INT, ~Axes.BATCH),
}
_OPTIONS = Options._fields
_SINCE_VERSION_2 = {"invariant": False, "for_backward": False}
_INDICES = "int32", "int64"
_PAGE_ARRAYS = {
    "kv_lengths": (_INDICES, [1]),
    "q_lengths": (_INDICES, [1]),
    "table": (_INDICES, [2]),
    "k_scale": (FLOAT_DTYPES, [0, 1, 2, 3]),
    "v_scale": (FLOAT_DTYPES, [0, 1, 2, 3]),
}


@dataclass(frozen=True, slots=True)
class Stored:
    """Not a tuple, so that torch's transforms pass it on whole."""

    integers: Sequence[Any]
    text: str

    @staticmethod
    def of(call: Call) -> Stored:
        """Floats go into the text, since torch fixes their values in a graph anyway."""
        floats = tuple(None if NUMBER_TYPES[type(x)] in (Type.INT, Type.BOOL) else repr(float(x)) for x in call.scalars)
        integers = [x for x, digits in zip(call.scalars, floats, strict=True) if digits is None]
        if not integers:  # AOTInductor cannot pass an empty list of them
            floats, integers = (*floats, None), [0]
        return Stored(integers, _write(call.variant, floats, call.options))

    def unchecked(self, capture_count: int) -> Call:
        variant, floats, options = read(self.text, len(self.integers), capture_count)
        integers = iter(self.integers)
        return Call(variant, tuple([next(integers) if x is None else x for x in floats]), options)

    def call(self, captures: Sequence[AnyArray]) -> Call:
        call = self.unchecked(len(captures))
        if call.options.paging is not None:
            _check_page_arrays(call.options.paging, captures)
        return call


@functools.lru_cache(maxsize=1024)
def _write(variant: Variant, floats: tuple[str | None, ...], options: Options) -> str:
    rows, places = to_rows(variant)
    fields = {name: getattr(options, name) for name in _OPTIONS}
    fields |= {"layout": options.layout.value, "paging": options.paging and options.paging._asdict()}
    scalars = [digits and float(digits) for digits in floats]
    parts = dict(zip(Variant._fields, places, strict=True))
    return json.dumps({"version": VERSION, **fields, "scalars": scalars, **parts, "nodes": rows}, separators=(",", ":"))


@functools.lru_cache(maxsize=1024)
def read(text: str, integer_count: int, capture_count: int) -> Call:
    """The call that a text describes, with None for each of its integers."""
    try:
        fields = _fields(text)
        scalars = fields["scalars"]
        if type(scalars) is not list or not all(x is None or _is_finite(x) for x in scalars):
            raise FormatError("the scalars are not a list of finite floats and nulls")
        if scalars.count(None) != integer_count:
            raise FormatError(f"it takes {scalars.count(None)} integers, but comes with {integer_count}")
        nodes = from_rows(fields["nodes"], [Type.INT if x is None else Type.FLOAT for x in scalars], capture_count)
        for name, (kind, forbidden) in _PARTS.items():
            node = nodes[fields[name]] if is_slot(fields[name], len(nodes)) else None
            if node is None or node.type is not kind or node.axes & forbidden:
                raise FormatError(f"{name} does not name a node that can be one")
        variant = Variant(*(nodes[fields[name]] for name in Variant._fields))
        return Call(variant, tuple(scalars), _options(fields, capture_count))
    except FormatError as error:
        raise _damaged(str(error)) from None


def _damaged(reason: str) -> ValueError:
    return ValueError(f"The attention call stored in this model is damaged: {reason}. Export it again.")


def _check_page_arrays(slots: PagedSlots, captures: Sequence[AnyArray]) -> None:
    """Kernels rely on what `paged_attention` has checked of these arrays, and a stored call bypasses it."""
    for name, (dtypes, ranks) in _PAGE_ARRAYS.items():
        slot = getattr(slots, name)
        if slot is not None and (dtype_name(captures[slot].dtype) not in dtypes or captures[slot].ndim not in ranks):
            raise _damaged(f"{name} names an array of {captures[slot].dtype} with {captures[slot].ndim} axes")


def _fields(text: str) -> dict[str, Any]:
    if len(text) > _MAX_CHARACTERS:
        raise FormatError(f"it is longer than {_MAX_CHARACTERS} characters")
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise FormatError("it is not JSON") from None
    if type(fields) is not dict or type(fields.get("version")) is not int or fields["version"] < 1:
        raise FormatError("it has no version")
    if fields["version"] > VERSION:
        raise UnsupportedError(
            f"This model stores its attention in format version {fields['version']}, but this release of attnloom "
            f"reads versions up to {VERSION}. Upgrade attnloom."
        )
    if fields["version"] == 1:
        fields = _SINCE_VERSION_2 | fields
    if odd := fields.keys() ^ {"version", "scalars", "nodes", *_PARTS, *_OPTIONS}:
        raise FormatError(f"the field {min(odd)[:64]!r} is unknown or missing")
    return dict(fields)


def _is_finite(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _options(fields: dict[str, Any], capture_count: int) -> Options:
    options = Options(*(fields[name] for name in _OPTIONS))
    layout, scale, dropout, backend, paging = (
        fields[name] for name in ("layout", "scale", "dropout", "backend", "paging")
    )
    is_valid = {
        "layout": layout in [x.value for x in Layout],
        "scale": scale is None or (_is_finite(scale) and 1e-20 < scale < 1e20),
        "dropout": _is_finite(dropout) and 0 <= dropout < 1,
        "backend": backend in (None, *BACKEND_NAMES),
        "paging": paging is None or (_is_paging(paging, capture_count) and layout == "bshd" and dropout == 0),
    }
    for name in _OPTIONS:
        if not is_valid.get(name, type(fields[name]) is bool):  # the others are flags
            raise FormatError(f"{name} is invalid")
    slots = None if paging is None else PagedSlots(**paging)
    return options._replace(layout=Layout(layout), paging=slots)


def _is_paging(fields: Any, capture_count: int) -> bool:
    if type(fields) is not dict or fields.keys() != set(PagedSlots._fields) or fields["kv_lengths"] is None:
        return False
    return all(
        _is_finite(value) if name.endswith("_factor") else value is None or is_slot(value, capture_count)
        for name, value in fields.items()
    )
