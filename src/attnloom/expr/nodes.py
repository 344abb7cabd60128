"""The expression graph: one immutable, interned node type, so that equal structure is identity.

Numbers and arrays are not part of a node, only their slots are. That makes a node a compile key.
"""

from __future__ import annotations

import enum
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeAlias

from attnloom.errors import TraceError

# Lengths, and the integers that count as small, stay within this, so that sums of a few fit in 32 bits.
SMALL = 2**28
INT64 = (-(2**63), 2**63 - 1)
INT32 = (-(2**31), 2**31 - 1)
MAX_DEPTH = 1000
MAX_NODES = 5000


class Type(enum.Enum):
    BOOL = "bool"
    INT = "int"  # 64 bits, wrapping; see `Node.bits`
    FLOAT = "float"  # float32, or float64 in a float64 problem
    DOUBLE = "double"  # float64 in any problem

    def __init__(self, name: str) -> None:
        self.is_float = name in ("float", "double")

    __hash__ = object.__hash__


class Axes(enum.Flag):
    """What a value varies with."""

    NONE = 0
    BATCH = enum.auto()
    HEAD = enum.auto()
    Q = enum.auto()
    KV = enum.auto()
    SCORE = enum.auto()
    PAIR = Q | KV | SCORE


class Op(enum.Enum):
    """Every operation. The arguments of an arithmetic operation or a comparison have one type."""

    CONST = "const"  # attr: the value
    SCALAR = "scalar"  # attr: Scalar
    SIZE = "size"  # attr: (array slot, axis)
    SCORE = "score"  # the scaled dot product
    BATCH = "b"
    HEAD = "h"  # the query head
    Q_INDEX = "q"  # within this call's arrays
    KV_INDEX = "kv"
    LOAD = "load"  # attr: Array; one argument per axis, each in bounds whatever the leaves hold
    CLIP = "clip"  # (index, size): the index clamped to 0 .. size - 1
    STEP = "step"  # (extent); attr: a level, which tells nested loops apart. See `loops`
    REDUCE = "reduce"  # (body, step); attr: the operation that combines the body's values

    # Lowering replaces these six, so back ends never meet them.
    Q_POSITION = "q_idx"
    KV_POSITION = "kv_idx"
    READ = "read"  # LOAD with the user's indices
    FIT = "fit"  # attr: an argument's name; marks an index whose axis must match the call's exactly
    ESTIMATE = "estimate"  # (quick, precise): two ways to one float; see `precision`
    GIVEN = "given"  # attr: a name; its argument, until a call puts its own number of that name there

    # These two occur only in tile bounds. attr: an integer node of one side; the value is its extreme on a tile.
    LOW = "low"
    HIGH = "high"

    ADD = "add"
    SUB = "sub"
    MUL = "mul"
    NEG = "neg"
    ABS = "abs"
    MIN = "min"  # MIN and MAX pass on a NaN
    MAX = "max"
    WHERE = "where"
    CAST = "cast"  # to the node's type; a float that becomes an integer is in range and is truncated
    NARROW = "narrow"  # attr: a dtype, to which an integer wraps or a FLOAT rounds
    BITCAST = "bitcast"  # between an integer and a DOUBLE

    LT = "lt"  # false on NaN, like LE and EQ; there is no GT or GE
    LE = "le"
    EQ = "eq"
    AND = "and"  # these four are logical on booleans and bitwise on integers
    OR = "or"
    XOR = "xor"
    NOT = "not"

    # Integers only.
    FLOORDIV = "floordiv"  # Python's rounding; both give 0 for a divisor of 0, and INT64_MIN // -1 wraps
    MOD = "mod"
    SHL = "shl"  # the count is in 0 .. 63
    SHR = "shr"  # arithmetic
    SCRAMBLE = "scramble"  # the low 32 bits through SCRAMBLE_STEPS, read as a signed 32-bit number
    MULTIPLY_ADD = "multiply_add"  # the low 32 bits of a * b + c, likewise

    # Floats only.
    DIV = "div"
    EXP2 = "exp2"
    LOG2 = "log2"
    SQRT = "sqrt"
    TANH = "tanh"
    ERF = "erf"
    SIN = "sin"
    COS = "cos"
    FLOOR = "floor"
    SURROGATE = "surrogate"  # (value, stand-in): the first, with the derivatives of the second

    __hash__ = object.__hash__


# On an unsigned 32-bit x, for each (shift, factor): x = (x ^ (x >> shift)) * factor. These are the
# constants of the public-domain hash lowbias32.
SCRAMBLE_STEPS = ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1))
COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ})


class Scalar(NamedTuple):
    """A number passed at run time. An integer that is not `wide` lies within +-SMALL."""

    slot: int
    wide: bool = True


class Array(NamedTuple):
    """An array passed at run time, with its sizes and strides."""

    slot: int
    dtype: str


INT_RANGES = {
    **{f"int{bits}": (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (0, 2**bits - 1) for bits in (8, 16, 32)},
}
FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
ARRAY_TYPES = {"bool": Type.BOOL} | dict.fromkeys(INT_RANGES, Type.INT) | dict.fromkeys(FLOAT_DTYPES, Type.FLOAT)
READ_TYPES = ARRAY_TYPES | {"float64": Type.DOUBLE}  # a read of float64 as a FLOAT rounds it

Operand: TypeAlias = "Node | bool | int | float"

_NO_STEPS: frozenset[Node] = frozenset()
_LEAF_AXES = {
    Op.SCORE: Axes.SCORE,
    Op.BATCH: Axes.BATCH,
    Op.HEAD: Axes.HEAD,
    Op.Q_INDEX: Axes.Q,
    Op.KV_INDEX: Axes.KV,
    Op.Q_POSITION: Axes.Q,
    Op.KV_POSITION: Axes.KV,
}


class Node:
    """One value. Build nodes with `make`, `apply` or the operators; `==` is identity, see `equal`.

    An integer node always lies in `low .. high`. `wraps` says that its operation may overflow 64 bits.
    """

    __slots__ = ("__weakref__", "args", "attr", "axes", "depth", "high", "low", "op", "steps", "type", "wraps")

    def __init__(self, op: Op, type: Type, args: tuple[Node, ...], attr: Any) -> None:
        self.op, self.type, self.args, self.attr = op, type, args, attr
        self.axes: Axes = attr.axes if op in (Op.LOW, Op.HIGH) else _LEAF_AXES.get(op, Axes.NONE)
        self.steps: frozenset[Node] = frozenset([self]) if op is Op.STEP else _NO_STEPS  # of the loops around it
        for arg in args:
            self.axes |= arg.axes
            if arg.steps:
                self.steps |= arg.steps
        if op is Op.REDUCE:
            self.steps -= {args[1]}
        self.depth: int = 1 + max((arg.depth for arg in args), default=0)
        if self.depth > MAX_DEPTH:
            raise TraceError(
                f"the expression is nested more than {MAX_DEPTH} operations deep. "
                "Put what a long Python loop computes into an array, and index that."
            )
        low, high = _int_range(self) if type is Type.INT else (0, 1)
        self.wraps: bool = low < INT64[0] or high > INT64[1]
        self.low: int = INT64[0] if self.wraps else low
        self.high: int = INT64[1] if self.wraps else high

    @property
    def bits(self) -> int:
        """The width that holds this integer: 32 where its range proves that safe, else 64."""
        return 32 if INT32[0] <= self.low and self.high <= INT32[1] else 64

    @property
    def working_bits(self) -> int:
        """The width in which this operation on integers is exact. Convert to it, operate, convert to `bits`."""
        if self.op in (Op.SCRAMBLE, Op.MULTIPLY_ADD):
            return 32
        if self.op in (Op.SHL, Op.SHR) and self.args[1].high > 31:
            return 64
        return max((node.bits for node in (self, *self.args) if node.type is Type.INT), default=32)

    def __repr__(self) -> str:
        return f"<{self.type.value} {self.op.value}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return make, (self.op, self.type, self.args, self.attr)

    def __deepcopy__(self, memo: Any) -> Node:
        return self

    def __add__(self, other: Operand) -> Node:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Operand) -> Node:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Operand) -> Node:
        return apply(Op.DIV, other, self)

    def __floordiv__(self, other: Operand) -> Node:
        return apply(Op.FLOORDIV, self, other)

    def __mod__(self, other: Operand) -> Node:
        return apply(Op.MOD, self, other)

    def __and__(self, other: Operand) -> Node:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Node:
        return apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply(Op.XOR, self, other)

    def __rshift__(self, other: Operand) -> Node:
        return apply(Op.SHR, self, other)

    def __lt__(self, other: Operand) -> Node:
        return apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Node:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply(Op.LE, other, self)

    def __neg__(self) -> Node:
        return apply(Op.NEG, self)

    def __abs__(self) -> Node:
        return apply(Op.ABS, self)

    def __invert__(self) -> Node:
        return apply(Op.NOT, self)


def _int_range(node: Node) -> tuple[int, int]:
    """Limits on an integer node that hold for any operands, before wrapping to 64 bits."""
    match node.op:
        case Op.CONST:
            return node.attr, node.attr
        case Op.SCALAR:
            return INT64 if node.attr.wide else (-SMALL, SMALL)
        case Op.BATCH | Op.HEAD | Op.Q_INDEX | Op.KV_INDEX | Op.GIVEN:
            return 0, SMALL
        case Op.SIZE:
            return 1, INT32[1]
        case Op.LOAD | Op.READ:
            return INT_RANGES[node.attr.dtype]
        case Op.LOW | Op.HIGH:
            return node.attr.low, node.attr.high
        case Op.SCRAMBLE | Op.MULTIPLY_ADD:
            return INT32
        case Op.Q_POSITION | Op.KV_POSITION:
            return INT64
    a, b = node.args[-2:] if len(node.args) > 1 else node.args * 2
    match node.op:
        case Op.FIT:
            return a.low, a.high
        case Op.NARROW:
            return INT_RANGES[node.attr]
        case Op.BITCAST:
            return INT64
        case Op.STEP:
            return 0, a.high - 1
        case Op.REDUCE:
            count = b.high + 1 if node.attr is Op.ADD else 1
            return min(a.low, a.low * count), max(a.high, a.high * count)
        case Op.CAST:
            return (0, 1) if a.type is Type.BOOL else INT64
        case Op.CLIP:
            return 0, max(0, min(a.high, b.high - 1))
        case Op.ADD:
            return a.low + b.low, a.high + b.high
        case Op.SUB:
            return a.low - b.high, a.high - b.low
        case Op.MUL:
            corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
            return min(corners), max(corners)
        case Op.NEG:
            return -a.high, -a.low
        case Op.NOT:
            return ~a.high, ~a.low
        case Op.ABS:
            return max(0, a.low, -a.high), max(-a.low, a.high)
        case Op.MIN:
            return min(a.low, b.low), min(a.high, b.high)
        case Op.MAX:
            return max(a.low, b.low), max(a.high, b.high)
        case Op.WHERE:
            return min(a.low, b.low), max(a.high, b.high)
        case Op.FLOORDIV:
            reach = max(-a.low, a.high)
            return (min(a.low, 0), max(a.high, 0)) if b.low >= 0 else (-reach, reach)
        case Op.MOD:
            return min(b.low + 1, 0), max(b.high - 1, 0)
        case Op.SHL:
            return min(a.low, a.low << min(b.high, 63)), max(a.high, a.high << min(b.high, 63))
        case Op.SHR:
            return min(a.low >> max(b.low, 0), 0), max(a.high >> max(b.low, 0), 0)
        case Op.AND if a.low >= 0 or b.low >= 0:
            return 0, min(x.high for x in (a, b) if x.low >= 0)
        case Op.AND | Op.OR | Op.XOR:
            reach = 1 << max(max(~x.low, x.high).bit_length() for x in (a, b))
            return 0 if a.low >= 0 and b.low >= 0 else -reach, reach - 1
    raise AssertionError(f"{node.op} gives no integer")


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def make(op: Op, type: Type, args: tuple[Node, ...] = (), attr: Any = None) -> Node:
    """The one node with these parts."""
    key = (op, type, args, repr(attr) if op is Op.CONST else attr)  # repr tells 0.0 from -0.0, and matches NaN
    if (node := _interned.get(key)) is not None:
        return node
    with _interning:
        return _interned.setdefault(key, Node(op, type, args, attr))


def const(value: bool | int | float, type: Type | None = None) -> Node:
    """A number that is part of the structure."""
    type = type or (Type.BOOL if isinstance(value, bool) else Type.INT if isinstance(value, int) else Type.FLOAT)
    return make(Op.CONST, type, (), (float if type.is_float else int if type is Type.INT else bool)(value))


SCORE = make(Op.SCORE, Type.FLOAT)
BATCH, HEAD, Q_INDEX, KV_INDEX, Q_POSITION, KV_POSITION = (
    make(op, Type.INT) for op in (Op.BATCH, Op.HEAD, Op.Q_INDEX, Op.KV_INDEX, Op.Q_POSITION, Op.KV_POSITION)
)
TRUE, FALSE = const(True), const(False)
LOG2E = 1 / math.log(2)


def apply(op: Op, *operands: Operand) -> Node:
    """`op` on operands of one type, with identities folded. A Python number takes the type of the nodes beside it."""
    values = operands[1:] if op is Op.WHERE else operands
    type = next((x.type for x in values if isinstance(x, Node)), None)
    args = tuple(x if isinstance(x, Node) else const(x, type) for x in operands)
    return _fold(op, args) or make(op, Type.BOOL if op in COMPARISONS else args[-1].type, args)


def _fold(op: Op, args: tuple[Node, ...]) -> Node | None:
    a, b = args[0], args[-1]
    is_exact = not b.type.is_float

    def equals(node: Node, value: int) -> bool:
        return node.op is Op.CONST and node.attr == value

    match op:
        case Op.WHERE if a.op is Op.CONST or args[1] is b:
            return args[1] if a is TRUE else b
        case Op.AND | Op.OR if a.type is Type.BOOL and Op.CONST in (a.op, b.op):
            known, other = (a, b) if a.op is Op.CONST else (b, a)
            return other if known.attr == (op is Op.AND) else known
        case Op.AND | Op.OR | Op.MIN | Op.MAX if a is b:
            return a
        case Op.NOT if a.op is Op.CONST and a.type is Type.BOOL:
            return const(not a.attr)
        case Op.NOT | Op.NEG if a.op is op:
            return a.args[0]
        case Op.NOT if a.op in (Op.LT, Op.LE) and a.args[0].type is Type.INT:
            return apply(Op.LE if a.op is Op.LT else Op.LT, *reversed(a.args))
        case Op.ADD | Op.SUB if equals(b, 0):
            return a
        case Op.SUB if is_exact and a is b:
            return const(0)
        case Op.SUB if is_exact and a.op is Op.ADD and a.args[0] is b:
            return a.args[1]
        case Op.ADD if equals(a, 0):
            return b
        case Op.MUL if equals(a, 1) or equals(b, 1):
            return b if equals(a, 1) else a
        case Op.LE | Op.EQ | Op.LT if is_exact and a is b:
            return const(op is not Op.LT)
        case Op.LT if a.type is Type.INT and (a.high < b.low or a.low >= b.high):
            return const(a.high < b.low)
        case Op.LE if a.type is Type.INT and (a.high <= b.low or a.low > b.high):
            return const(a.high <= b.low)
    return None


def cast(node: Node, type: Type) -> Node:
    """The bare conversion. `operations.convert` also makes a float safe to turn into an integer."""
    if node.type is type:
        return node
    if type is Type.BOOL:
        return ~equal(node, 0)
    if node.op is Op.CAST and node.type is Type.DOUBLE and type is Type.FLOAT:
        return cast(node.args[0], type)
    return const(node.attr, type) if node.op is Op.CONST else make(Op.CAST, type, (node,))


def narrow(node: Node, dtype: str) -> Node:
    """An integer or a FLOAT, with only the values that the dtype has."""
    if node.type is Type.INT:
        low, high = INT_RANGES[dtype]
        if node.op is Op.CONST:
            return const((node.attr - low) % (high - low + 1) + low)
        if low <= node.low and node.high <= high:
            return node
    elif (node.op is Op.NARROW and node.attr == dtype) or (node.op is Op.READ and node.attr.dtype == dtype):
        return node
    return make(Op.NARROW, node.type, (node,), dtype)


def bitcast(node: Node) -> Node:
    return make(Op.BITCAST, Type.DOUBLE if node.type is Type.INT else Type.INT, (node,))


def where(condition: Node, a: Operand, b: Operand) -> Node:
    return apply(Op.WHERE, condition, a, b)


def equal(a: Operand, b: Operand) -> Node:
    return apply(Op.EQ, a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return apply(Op.MIN, a, b)


def maximum(a: Operand, b: Operand) -> Node:
    return apply(Op.MAX, a, b)


def size(slot: int, axis: int) -> Node:
    return make(Op.SIZE, Type.INT, (), (slot, axis))


def walk(*roots: Node) -> Iterator[Node]:
    """Each node under the roots once, arguments before their users, in an order that the structure fixes."""
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))


def rebuild(node: Node, args: tuple[Node, ...]) -> Node:
    """The same operation on other arguments."""
    if args == node.args:
        return node
    if node.op is Op.CAST:
        return cast(args[0], node.type)
    if node.op is Op.NARROW:
        return narrow(args[0], node.attr)
    return _fold(node.op, args) or make(node.op, node.type, args, node.attr)


def rewrite(root: Node, rule: Callable[[Node], Node]) -> Node:
    """Apply `rule` from the leaves up. It sees each node with its arguments already rewritten."""
    done: dict[Node, Node] = {}
    for node in walk(root):
        args = tuple(done[arg] for arg in node.args)
        new = rebuild(node, args)
        done[node] = new if new in args else rule(new)  # a fold onto an argument has been through the rule
    return done[root]


def substitute(root: Node, replacements: dict[Node, Node]) -> Node:
    """Replace nodes, all at once."""
    done: dict[Node, Node] = {}
    for node in walk(root):
        done[node] = replacements.get(node) or rebuild(node, tuple(done[arg] for arg in node.args))
    return done[root]


def side(node: Node) -> Axes:
    """What the node varies with inside a tile: NONE, Q, KV, or several flags for a value of each pair."""
    return node.axes & Axes.PAIR


def is_pairwise(node: Node) -> bool:
    return side(node) not in (Axes.NONE, Axes.Q, Axes.KV)


def invariants(*roots: Node) -> list[Node]:
    """The largest subexpressions that do not vary with the pair: those that a kernel computes outside its tile."""
    inside, edge = set(roots), list(roots)
    for node in reversed(list(walk(*roots))):
        if node in inside and (is_pairwise(node) or node.steps):
            inside.update(node.args)
            edge += reversed(node.args)
    return list(dict.fromkeys(node for node in reversed(edge) if not (is_pairwise(node) or node.steps)))
