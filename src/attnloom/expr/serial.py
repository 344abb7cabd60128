"""Expressions as plain data, for exported models. What this writes, every later release must read.

Reading trusts nothing: it admits only what tracing can produce, so lowering still makes every array read safe.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence
from typing import Any

from attnloom.errors import TraceError
from attnloom.expr.loops import COMBINERS
from attnloom.expr.nodes import (
    ARRAY_TYPES,
    COMPARISONS,
    INT32,
    INT64,
    MAX_NODES,
    READ_TYPES,
    Array,
    Node,
    Op,
    Scalar,
    Type,
    make,
    walk,
)
from attnloom.expr.operations import saturated

MAX_ROWS = 4 * MAX_NODES  # each estimate holds two expressions, of which a kernel gets one
_FLOATS = (Type.FLOAT, Type.DOUBLE)
_NUMBERS, _BITS = (Type.INT, *_FLOATS), (Type.BOOL, Type.INT)

# The operations whose arguments share one type: how many they take, and of which types.
_UNIFORM: dict[Op, tuple[int, tuple[Type, ...]]] = {
    **dict.fromkeys((Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, *COMPARISONS), (2, _NUMBERS)),
    **dict.fromkeys((Op.NEG, Op.ABS), (1, _NUMBERS)),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), (2, _BITS)),
    **dict.fromkeys((Op.FLOORDIV, Op.MOD, Op.SHL, Op.SHR), (2, (Type.INT,))),
    **dict.fromkeys((Op.EXP2, Op.LOG2, Op.SQRT, Op.TANH, Op.ERF, Op.SIN, Op.COS, Op.FLOOR), (1, _FLOATS)),
    **dict.fromkeys((Op.SCRAMBLE, Op.FIT, Op.GIVEN), (1, (Type.INT,))),
    Op.MULTIPLY_ADD: (3, (Type.INT,)),
    Op.NOT: (1, _BITS),
    Op.NARROW: (1, (Type.INT, Type.FLOAT)),
    Op.DIV: (2, _FLOATS),
    Op.SURROGATE: (2, _FLOATS),
    Op.ESTIMATE: (2, (Type.FLOAT,)),
}
_LEAVES = dict.fromkeys((Op.BATCH, Op.HEAD, Op.Q_INDEX, Op.KV_INDEX, Op.Q_POSITION, Op.KV_POSITION), Type.INT)
_LEAVES[Op.SCORE] = Type.FLOAT
_DETAILED = (Op.CONST, Op.SCALAR, Op.READ, Op.FIT, Op.GIVEN, Op.SIZE, Op.STEP, Op.REDUCE, Op.NARROW)
_STORED_OPS = {op.value: op for op in (*_UNIFORM, *_LEAVES, *_DETAILED, Op.WHERE, Op.CAST, Op.BITCAST)}
_COMBINERS = {op.value: op for op in COMBINERS}
_ARGUMENT_NAME = re.compile(r"\w{1,64}", re.ASCII)


class FormatError(ValueError):
    """Stored data is not what any release writes."""


def to_rows(roots: Sequence[Node]) -> tuple[list[list[Any]], list[int]]:
    """One row `[operation, type, earlier rows, *details]` for each node, and the row of each root."""
    places = {node: place for place, node in enumerate(walk(*roots))}
    rows = [[node.op.value, node.type.value, [places[arg] for arg in node.args], *_details(node)] for node in places]
    return rows, [places[root] for root in roots]


@functools.lru_cache(maxsize=256)
def to_text(root: Node) -> str:
    """The rows of one expression as JSON. The root is the last."""
    return json.dumps(to_rows([root])[0])


def _details(node: Node) -> list[Any]:
    match node.op:
        case Op.CONST:
            return [repr(node.attr) if node.type.is_float else node.attr]  # JSON has no infinity
        case Op.SCALAR:
            return [node.attr.slot]
        case Op.READ | Op.SIZE:
            return list(node.attr)
        case Op.FIT | Op.GIVEN | Op.STEP | Op.NARROW:
            return [node.attr]
        case Op.REDUCE:
            return [node.attr.value]
    return []


def from_rows(rows: Any, scalars: Sequence[Type], array_count: int) -> list[Node]:
    """The node of each row, given the type of each scalar slot and the number of array slots."""
    if type(rows) is not list or len(rows) > MAX_ROWS:
        raise FormatError(f"the nodes are not a list of at most {MAX_ROWS}")
    nodes: list[Node] = []
    for place, row in enumerate(rows):
        try:
            nodes.append(_node(row, nodes, scalars, array_count))
        except (ValueError, TraceError) as error:
            raise FormatError(f"node {place} is invalid: {error}") from None
    axes = {(node.attr.slot, axis) for node in nodes if node.op is Op.READ for axis in range(len(node.args))}
    if any(node.op is Op.SIZE and node.attr not in axes for node in nodes):
        raise FormatError("a size belongs to no axis that is read")
    used = {arg for node in nodes for arg in node.args}
    if any(node.steps and node not in used for node in nodes):
        raise FormatError("a step is used outside its loop")
    return nodes


def is_slot(value: Any, count: int) -> bool:
    return type(value) is int and 0 <= value < count


def _node(row: Any, earlier: list[Node], scalars: Sequence[Type], array_count: int) -> Node:
    match row:
        case [str(name), str(type_name), list(places), *details] if name in _STORED_OPS:
            op, result = _STORED_OPS[name], Type(type_name)
        case _:
            raise FormatError("it is not [operation, type, arguments, ...] with a known operation")
    if not all(is_slot(place, len(earlier)) for place in places):
        raise FormatError("its arguments are not earlier nodes")
    args = tuple(earlier[place] for place in places)
    if not _is_well_typed(op, result, args):
        raise FormatError(f"{name} does not give {type_name} from ({', '.join(arg.type.value for arg in args)})")
    node = make(op, result, args, _attribute(op, result, details, scalars, array_count))
    if op in (Op.SHL, Op.SHR) and not 0 <= args[1].low <= args[1].high <= 63:
        raise FormatError("its shift count may leave 0 to 63")
    if op is Op.CAST and args[0].type.is_float and result is Type.INT and not _is_saturating(args[0]):
        raise FormatError("it turns a float of any size into an integer")
    return node


def _is_well_typed(op: Op, result: Type, args: tuple[Node, ...]) -> bool:
    given = [arg.type for arg in args]
    if op in _UNIFORM:
        count, allowed = _UNIFORM[op]
        return any(given == [x] * count and result is (Type.BOOL if op in COMPARISONS else x) for x in allowed)
    match op:
        case Op.WHERE:
            return given == [Type.BOOL, result, result]
        case Op.CAST:
            return len(given) == 1 and result not in (given[0], Type.BOOL)
        case Op.READ:
            return all(x is Type.INT for x in given)
        case Op.BITCAST:
            return len(given) == 1 and {*given, result} == {Type.INT, Type.DOUBLE}
        case Op.STEP:
            is_extent = given == [Type.INT] and args[0].op in (Op.CONST, Op.SIZE)
            return result is Type.INT and is_extent and 1 <= args[0].low <= args[0].high <= INT32[1]
        case Op.REDUCE:
            return given == [result, Type.INT] and args[1].op is Op.STEP
    return not given and _LEAVES.get(op, result) is result


def _attribute(op: Op, result: Type, details: list[Any], scalars: Sequence[Type], array_count: int) -> Any:
    match op, result, details:
        case Op.CONST, Type.BOOL, [bool(value)]:
            return value
        case Op.CONST, Type.INT, [number] if type(number) is int and INT64[0] <= number <= INT64[1]:
            return number
        case Op.CONST, Type.FLOAT | Type.DOUBLE, [str(digits)]:
            return float(digits)
        case Op.SCALAR, _, [slot] if is_slot(slot, len(scalars)):
            if scalars[slot] is (Type.FLOAT if result.is_float else result):
                return Scalar(slot)
        case Op.READ, _, [slot, str(dtype)] if is_slot(slot, array_count) and dtype in ARRAY_TYPES:
            if result in (ARRAY_TYPES[dtype], READ_TYPES[dtype]):
                return Array(slot, dtype)
        case Op.FIT | Op.GIVEN, _, [str(name)] if _ARGUMENT_NAME.fullmatch(name):
            return name
        case Op.SIZE, Type.INT, [slot, axis] if is_slot(slot, array_count) and is_slot(axis, MAX_NODES):
            return slot, axis
        case Op.NARROW, _, [str(dtype)] if ARRAY_TYPES.get(dtype) is result and not dtype.endswith("64"):
            return dtype
        case Op.STEP, _, [level] if is_slot(level, MAX_NODES):
            return level
        case Op.REDUCE, _, [str(name)] if name in _COMBINERS and result in COMBINERS[_COMBINERS[name]]:
            return _COMBINERS[name]
        case _, _, [] if op not in _DETAILED:
            return None
    raise FormatError(f"its value, slot, dtype or name does not suit a {result.value} {op.value} in this call")


def _is_saturating(guard: Node) -> bool:
    """Kernels may assume that a float fits the integer that it becomes, which holds if it is `saturated`."""
    if guard.op is not Op.WHERE or guard.args[0].op is not Op.EQ:
        return False
    x = guard.args[0].args[0]
    return guard in (saturated(x), saturated(x, -(2.0**62), 2.0**62))  # the limits of version 1
