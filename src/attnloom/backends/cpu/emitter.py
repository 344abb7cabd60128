"""Expressions as vector code. A value is a vector only if one of its leaves is."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from attnloom.backends.cpu import elementary
from attnloom.backends.cpu.launch import Program, Tensor
from attnloom.backends.cpu.vector import (
    BOOL,
    F32,
    F64,
    I32,
    I64,
    KINDS,
    Kind,
    Value,
    Variable,
    constant,
    intrinsic,
    loop,
    maximum,
    minimum,
    where,
)
from attnloom.call.symbols import computed
from attnloom.expr import doubles
from attnloom.expr.loops import in_order, inputs, reduction
from attnloom.expr.nodes import SCRAMBLE_STEPS, Axes, Node, Op, Type, side

ByStep = Mapping[Node, Callable[[Value], Value]]  # for nodes of one step that are in tables: from the step to the value


def kind_of(node: Node) -> Kind:
    if node.type is Type.INT:
        return I32 if node.bits == 32 else I64
    return BOOL if node.type is Type.BOOL else F64 if node.type is Type.DOUBLE else F32


class Operands:
    """The scalars and captured arrays of the job's problem, for one phase."""

    def __init__(self, program: Program[Any], first_capture: int) -> None:
        """`first_capture` is the position of slot 0 among the launch's inputs."""
        self.program, self._first_capture = program, first_capture
        self.arrays: dict[int, Tensor] = {}
        self.sizes: dict[tuple[int, int], Value] = {}

    def scalar(self, node: Node) -> Value:
        slot = node.attr.slot
        if node.type is Type.FLOAT:
            return self.program.real(lambda job: job.problem.scalars[slot])
        if node.type is Type.DOUBLE:
            return self.program.integer(lambda job: computed(doubles.bits_of, job.problem.scalars[slot])).view(F64)
        word = self.program.integer(lambda job: job.problem.scalars[slot] + 0)
        return word.differs(0) if node.type is Type.BOOL else word

    def size(self, slot: int, axis: int) -> Value:
        if (slot, axis) not in self.sizes:
            self.sizes[slot, axis] = self.program.integer(lambda job: job.problem.captures[slot].shape[axis])
        return self.sizes[slot, axis]

    def array(self, load: Node) -> Tensor:
        if (slot := load.attr.slot) not in self.arrays:
            self.arrays[slot] = self.capture(slot, load.attr.dtype, len(load.args))
        return self.arrays[slot]

    def capture(self, slot: int, dtype: str, rank: int) -> Tensor:
        place = f"captured array {slot}", self._first_capture + slot, dtype, rank
        return self.program.tensor(*place, lambda job: job.problem.captures[slot])


def flat_offset(indices: Sequence[Value], strides: Sequence[Value]) -> Value:
    """Scalar terms are summed first, so that they cost no vector work."""
    terms = sorted(zip(indices, strides, strict=True), key=lambda term: term[0].lanes)
    return sum((stride * index for index, stride in terms), constant(0, I64))


def decoded(stored: Value, load: Node) -> Value:
    """An array's entry as the value of the node that reads it."""
    if load.type is Type.BOOL:
        return stored.differs(0)
    return stored.unsigned(kind_of(load)) if load.attr.dtype.startswith("uint") else stored.to(kind_of(load))


class Emitter:
    """Evaluates nodes, each once. What it has written inside a loop or a branch is not valid outside: use `given`."""

    def __init__(self, operands: Operands, known: Mapping[Node, Value], by_step: ByStep | None = None) -> None:
        self.operands = operands
        self._known, self._by_step = dict(known), by_step or {}

    def given(self, values: Mapping[Node, Value], by_step: ByStep | None = None) -> Emitter:
        """An emitter for an inner scope, which knows these nodes too."""
        known = self._known | {node: x.to(kind_of(node)) for node, x in values.items()}
        return Emitter(self.operands, known, by_step or self._by_step)

    @contextlib.contextmanager
    def loop(self, step: Node, roots: Sequence[Node] = ()) -> Iterator[Emitter]:
        """The emitter inside a loop over the step. What the roots read from outside the loop is computed first."""
        for node in (
            x for root in roots for x in inputs(reduction(Op.ADD, root, step)) if x.steps <= self._known.keys()
        ):
            self(node)
        with loop(0, self(step.args[0])) as number:
            known = {node: x for node, x in self._known.items() if step not in node.steps} | {step: number.to(I32)}
            known |= {node: read(number) for node, read in self._by_step.items() if step in node.steps}
            yield Emitter(self.operands, known, self._by_step)

    def __call__(self, root: Node) -> Value:
        for node in in_order([root], self._known):
            self._known[node] = self._compute(node, [self._known[arg] for arg in inputs(node)]).to(kind_of(node))
        return self._known[root]

    def _reduced(self, node: Node, outside: list[Value]) -> Value:
        body, step = node.args
        total = Variable(constant(_neutral(node), kind_of(node), max(x.lanes for x in outside)))
        with self.loop(step) as inner:
            total.value = _OPERATIONS[node.attr](total.value, inner(body).to(kind_of(node)))
        return total.value

    def _compute(self, node: Node, args: list[Value]) -> Value:
        match node.op:
            case Op.CONST:
                return constant(node.attr, kind_of(node))
            case Op.SCALAR:
                return self.operands.scalar(node)
            case Op.SIZE:
                return self.operands.size(*node.attr)
            case Op.LOAD:
                array = self.operands.array(node)
                return decoded(array.pointer.gather(flat_offset(args, array.strides)), node)
            case Op.REDUCE:
                return self._reduced(node, args)
            case Op.CAST | Op.SURROGATE:
                return args[0]
            case Op.BITCAST:
                return args[0].to(I64).view(F64) if node.type is Type.DOUBLE else args[0].view(I64)
            case Op.NARROW:
                narrowed = args[0].to(KINDS[node.attr])
                return narrowed.unsigned(kind_of(node)) if node.attr.startswith("uint") else narrowed
            case Op.WHERE:
                return where(*args)
            case Op.DIV if Axes.SCORE in node.args[0].axes and side(node.args[1]) is Axes.NONE:
                # As in a softcap. Division is slow, and a value made from a dot product has no exact last bit to keep.
                return args[0] * (1.0 / args[1])
        if simpler := doubles.expanded(node):
            return self(simpler)
        if node.args[0].type is Type.INT:
            args = [arg.to(I32 if node.working_bits == 32 else I64) for arg in args]
        elif node.args[0].type is Type.BOOL and node.op in (Op.LT, Op.LE):
            args = [arg.to(I32) for arg in args]
        return _OPERATIONS[node.op](*args)


def _neutral(reduction: Node) -> int | float:
    low, high = (-math.inf, math.inf) if reduction.type.is_float else (reduction.low, reduction.high)
    return {Op.AND: 1, Op.MIN: high, Op.MAX: low}.get(reduction.attr, 0)


def _divide(a: Value, b: Value) -> tuple[Value, Value]:
    """Python's quotient and remainder, both 0 for a divisor of 0. The hardware never sees a divisor that can trap."""
    is_zero, is_minus_one = b.equals(0), b.equals(-1)
    divisor = where(is_zero | is_minus_one, 1, b)
    if a.kind is I32:  # exact, and there is a vector instruction for it
        quotient = intrinsic("floor", a.to(F64) / divisor.to(F64)).to(I32)
    else:
        quotient = a // divisor
        rest = a - quotient * divisor
        quotient -= (rest.differs(0) & ((rest ^ divisor) < 0)).to(I64)
    return where(is_zero, 0, where(is_minus_one, -a, quotient)), a - quotient * divisor


def _scramble(x: Value) -> Value:
    for shift, factor in SCRAMBLE_STEPS:
        x = (x ^ x.shift_in_zeros(shift)) * (factor - (factor >> 31 << 32))
    return x


def _extreme(pick: Callable[[Value, Value], Value], a: Value, b: Value) -> Value:
    return where(a.differs(a), a, pick(a, b)) if a.kind.is_float else pick(a, b)


_OPERATIONS: dict[Op, Callable[..., Value]] = {
    Op.CLIP: lambda index, size: maximum(minimum(index, size - 1), 0),
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.ABS: operator.abs,
    Op.MIN: functools.partial(_extreme, minimum),
    Op.MAX: functools.partial(_extreme, maximum),
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: Value.equals,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.FLOORDIV: lambda a, b: _divide(a, b)[0],
    Op.MOD: lambda a, b: _divide(a, b)[1],
    Op.SHL: operator.lshift,
    Op.SHR: operator.rshift,
    Op.SCRAMBLE: _scramble,
    Op.MULTIPLY_ADD: lambda a, b, c: a * b + c,
    Op.DIV: operator.truediv,
    Op.EXP2: elementary.exp2,
    Op.LOG2: elementary.log2,
    Op.SQRT: functools.partial(intrinsic, "sqrt"),
    Op.TANH: elementary.tanh,
    Op.ERF: elementary.erf,
    Op.SIN: elementary.sin,
    Op.COS: elementary.cos,
    Op.FLOOR: functools.partial(intrinsic, "floor"),
}
