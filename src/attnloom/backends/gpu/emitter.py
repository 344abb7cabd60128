"""Turns expressions into the source of small jit functions, which kernels take as one compile-time argument.

The source holds names of our own making, operations and numbers. No text of a user's reaches it.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import linecache
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from attnloom.backends.gpu.arguments import Integer, Leaf, Pointer
from attnloom.call.problem import Problem, Spec
from attnloom.call.symbols import computed
from attnloom.expr import doubles
from attnloom.expr.loops import in_order
from attnloom.expr.nodes import SCRAMBLE_STEPS, Axes, Node, Op, Type, side

_HEADER = """\
import triton.language as tl

from attnloom.backends.gpu.operations import add_gradient, approximate_tanh, erf, floor_divide, jit, modulo
from attnloom.backends.gpu.operations import sine, sine_of_score, tanh
"""

_FORMS = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.NEG: "-{}",
    Op.ABS: "tl.abs({})",
    Op.MIN: "tl.minimum({}, {})",
    Op.MAX: "tl.maximum({}, {})",
    Op.CLIP: "tl.maximum(tl.minimum({}, {} - 1), 0)",
    Op.WHERE: "tl.where({}, {}, {})",
    Op.LT: "{} < {}",
    Op.LE: "{} <= {}",
    Op.EQ: "{} == {}",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.XOR: "{} ^ {}",
    Op.NOT: "~{}",
    Op.FLOORDIV: "floor_divide({}, {})",
    Op.MOD: "modulo({}, {})",
    Op.SHL: "{} << {}",
    Op.SHR: "{} >> {}",
    Op.MULTIPLY_ADD: "{} * {} + {}",
    Op.DIV: "tl.div_rn({}, {})",
    Op.EXP2: "tl.exp2({})",
    Op.LOG2: "tl.log2({})",
    Op.SQRT: "tl.sqrt_rn({})",
    Op.TANH: "tanh({})",
    Op.ERF: "erf({})",
    Op.SIN: "sine({}, 0.0)",
    Op.COS: "sine({}, 0.25)",
    Op.FLOOR: "tl.floor({})",
}
_FLOAT_FORMS = {
    Op.NEG: "{} * -1.0",  # Triton's negation is 0 - x, which loses the sign of a zero
    Op.MIN: "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    Op.MAX: "tl.maximum({}, {}, tl.PropagateNan.ALL)",
}
_FORMS_OF_SCORES = {
    Op.DIV: "{} / {}",
    Op.SQRT: "tl.sqrt({})",
    Op.SIN: "sine_of_score({}, 0.0)",
    Op.COS: "sine_of_score({}, 0.25)",
}
_DOUBLE_FORMS = _FLOAT_FORMS | {Op.DIV: "{} / {}", Op.SQRT: "tl.sqrt({})"}  # in float64 both are rounded correctly
_DTYPES = {Type.BOOL: "tl.int1", Type.FLOAT: "tl.float32", Type.DOUBLE: "tl.float64"}


def _form_of(op: Op, type: Type) -> str:
    return {Type.FLOAT: _FLOAT_FORMS, Type.DOUBLE: _DOUBLE_FORMS}.get(type, _FORMS).get(op, _FORMS[op])


class Operand(NamedTuple):
    """One entry of the flat tuple in which generated code finds its numbers and arrays."""

    kind: str  # "scalar", "address", "size" or "stride"
    slot: int
    detail: Any = None  # a scalar's type, or an axis


class Captured(NamedTuple):
    pointer: Pointer
    spec: Spec


def dtype_of(node: Node) -> str:
    return _DTYPES.get(node.type) or f"tl.int{node.bits}"


def strides_of(spec: Spec) -> tuple[Integer, ...]:
    """As narrow as the array's extent allows. Their width sets that of the offsets computed from them."""
    extent = sum((size - 1) * abs(stride) for size, stride in zip(spec.shape, spec.strides, strict=True))
    bits = 32 if extent < 2**31 else 64
    return tuple(Integer(stride * (size > 1), bits) for size, stride in zip(spec.shape, spec.strides, strict=True))


class Module:
    """Generated functions, which share one tuple of operands."""

    def __init__(self, approximates_tanh: bool = False) -> None:
        self.approximates_tanh = approximates_tanh
        self.operands = {Operand("scalar", -1, "tl.float32"): 0}  # the scale, so that the tuple is never empty
        self.functions: list[Function] = []

    def function(self, name: str, parameters: str, known: Mapping[Node, str]) -> Function:
        self.functions.append(Function(self, name, parameters, known))
        return self.functions[-1]

    def operand(self, kind: str, slot: int, detail: Any = None) -> str:
        return f"operands[{self.operands.setdefault(Operand(kind, slot, detail), len(self.operands))}]"


class Function:
    """One function's body. `known` gives the code of the nodes that its parameters already hold."""

    def __init__(self, module: Module, name: str, parameters: str, known: Mapping[Node, str]) -> None:
        self.name, self._parameters, self._module = name, parameters, module
        self._names = dict(known)
        self._lines: list[str] = []
        self._indent = ""

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def returns(self, *values: str) -> None:
        self.line(f"return ({', '.join(values)},)")

    def know(self, known: Mapping[Node, str]) -> None:
        """Start afresh from other leaves."""
        self._names = dict(known)

    def value(self, root: Node) -> str:
        """Code for a node's value, after the lines that compute it."""
        for node in in_order([root], self._names):
            code = self._code(node)
            self._names[node] = self.assign(code) if node.args else code
        return self._names[root]

    @contextlib.contextmanager
    def loop(self, step: Node, start: int = 0) -> Iterator[None]:
        """The lines written meanwhile run for each value of the step."""
        extent, counter = self.value(step.args[0]), f"i{len(self._lines)}"
        self.line(f"for {counter} in range({start}, {extent}):")
        self._indent += "    "
        with self._at_step(step, f"tl.cast({counter}, tl.int32)"):
            yield
        self._indent = self._indent[:-4]

    @contextlib.contextmanager
    def _at_step(self, step: Node, code: str) -> Iterator[None]:
        outer = self._names
        self._names = {node: name for node, name in outer.items() if step not in node.steps} | {step: code}
        yield
        self._names = outer

    def _reduced(self, node: Node) -> str:
        """The first step comes before the loop, which gives the total its shape and its layout."""
        body, step = node.args
        with self._at_step(step, "tl.cast(0, tl.int32)"):
            total = self.assign(f"{self.value(body)}.to({dtype_of(node)})")
        with self.loop(step, start=1):
            self.line(f"{total} = {_form_of(node.attr, node.type).format(total, self.value(body))}")
        return total

    def assign(self, code: str) -> str:
        name = f"v{len(self._lines)}"
        self.line(f"{name} = {code}")
        return name

    def offset(self, indices: Sequence[Node], strides: Sequence[str]) -> str:
        """Terms that vary least come first, so that their sums leave the inner loop."""
        terms = sorted(zip(indices, strides, strict=True), key=lambda term: side(term[0]).value)
        return " + ".join(f"{self.value(index)} * {stride}" for index, stride in terms) or "tl.cast(0, tl.int32)"

    def address(self, slot: int, indices: Sequence[Node]) -> str:
        strides = [self._module.operand("stride", slot, axis) for axis in range(len(indices))]
        return f"{self._module.operand('address', slot)} + ({self.offset(indices, strides)})"

    def source(self) -> str:
        body = "".join(f"    {line}\n" for line in self._lines or ["pass"])
        return f"@jit\ndef {self.name}({self._parameters}):\n{body}"

    def _code(self, node: Node) -> str:
        match node.op:
            case Op.CONST if node.type is Type.DOUBLE:  # Triton would round a literal to float32
                return f"tl.cast({doubles.bits_of(node.attr)}, tl.int64).to(tl.float64, bitcast=True)"
            case Op.CONST if node.type is Type.FLOAT and str(node.attr) == "-0.0":  # which Triton takes for 0.0
                return f"tl.cast({-(2**31)}, tl.int32).to(tl.float32, bitcast=True)"
            case Op.CONST:
                is_literal = node.type is not Type.FLOAT or math.isfinite(node.attr)
                return f"tl.cast({node.attr if is_literal else f'float({str(node.attr)!r})'}, {dtype_of(node)})"
            case Op.SCALAR:
                operand = self._module.operand("scalar", node.attr.slot, dtype_of(node))
                if node.type is Type.DOUBLE:
                    return f"{operand}.to(tl.float64, bitcast=True)"
                return f"({operand} != 0)" if node.type is Type.BOOL else operand
            case Op.SIZE:
                return self._module.operand("size", *node.attr)
            case Op.LOAD:
                loaded = f"tl.load({self.address(node.attr.slot, node.args)})"
                return f"({loaded} != 0)" if node.type is Type.BOOL else f"{loaded}.to({dtype_of(node)})"
            case Op.REDUCE:
                return self._reduced(node)
            case Op.CAST:
                return f"{self._names[node.args[0]]}.to({dtype_of(node)})"
            case Op.NARROW:
                return f"{self._names[node.args[0]]}.to(tl.{node.attr}).to({dtype_of(node)})"
            case Op.BITCAST:
                wide = "" if node.type is Type.INT else ".to(tl.int64)"
                return f"{self._names[node.args[0]]}{wide}.to({dtype_of(node)}, bitcast=True)"
            case Op.SURROGATE:  # a value has the shape that its axes say
                value, stand_in = (self._names[arg] for arg in node.args)
                return value if node.axes is node.args[0].axes else f"tl.broadcast({value}, {stand_in})[0]"
        if simpler := doubles.expanded(node):
            return self.value(simpler)
        bits = node.working_bits
        args = [
            self._names[arg] + (f".to(tl.int{bits})" if arg.type is Type.INT and arg.bits != bits else "")
            for arg in node.args
        ]
        if node.op in (Op.ADD, Op.SUB) and node.type is Type.FLOAT and Axes.SCORE not in node.axes:
            args = [self._rounded(x) if arg.op is Op.MUL else x for arg, x in zip(node.args, args, strict=True)]
        code = self._scrambled(args[0]) if node.op is Op.SCRAMBLE else self._form(node).format(*args)
        return f"({code}).to({dtype_of(node)})" if node.type is Type.INT and node.bits != bits else code

    def _form(self, node: Node) -> str:
        # What varies with the score is inexact anyway. A mask's floats are not, and decide which keys are seen.
        if Axes.SCORE in node.axes:
            if node.op in _FORMS_OF_SCORES:
                return _FORMS_OF_SCORES[node.op]
            if node.op is Op.TANH and self._module.approximates_tanh:
                return "approximate_tanh({})"
        return _form_of(node.op, node.type)

    def _rounded(self, product: str) -> str:
        """Fused with a sum, a product would not be rounded, and `0.7 * q_idx - kv_idx >= 0` would differ on a tie.

        So it is fused with a -0.0 that the compiler cannot see, which costs the multiplication and no more.
        """
        return f"({product} + operands[0] * tl.cast({-(2**31)}, tl.int32).to(tl.float32, bitcast=True))"

    def _scrambled(self, value: str) -> str:
        state = self.assign(f"{value}.to(tl.uint32, bitcast=True)")
        for shift, factor in SCRAMBLE_STEPS:
            state = self.assign(f"({state} ^ ({state} >> {shift})) * {factor}")
        return f"{state}.to(tl.int32, bitcast=True)"


class Code:
    """A loaded module. Its jit functions are attributes, and it is one `constexpr` argument to a kernel."""

    def __init__(self, module: Module) -> None:
        self.source = "\n\n".join([_HEADER, *(function.source() for function in module.functions)])
        self._layout = tuple(module.operands)
        self._name = f"generated_{hashlib.sha256(self.source.encode()).hexdigest()[:20]}"
        # Triton reads a function's source back through `inspect`.
        path = f"<attnloom {self._name}>"
        linecache.cache[path] = len(self.source), None, self.source.splitlines(keepends=True), path
        namespace: dict[str, Any] = {"__name__": self._name}
        exec(compile(self.source, path, "exec"), namespace)
        self._functions = {function.name: namespace[function.name] for function in module.functions}
        vars(self).update(self._functions)

    def __repr__(self) -> str:
        return self._name

    @functools.cached_property
    def cache_key(self) -> str:
        """Triton's disk cache is keyed on this. It covers the operations that the functions call, and the flags."""
        flags = sorted((name, value) for name, value in vars(self).items() if isinstance(value, int))
        return "".join(function.cache_key for function in self._functions.values()) + str(flags)

    def operands(self, problem: Problem, captures: Sequence[Pointer], *more: Captured) -> tuple[Leaf, ...]:
        """The tuple that the functions take. The arrays in `more` have the slots after the captures."""
        numbers: tuple[Any, ...] = *problem.scalars, problem.scale
        arrays = *zip(captures, problem.captures, strict=True), *more

        def value(kind: str, slot: int, detail: Any) -> Leaf:
            if kind == "scalar":
                if detail == "tl.float32":
                    return cast(float, numbers[slot] * 1.0)
                if detail == "tl.float64":
                    return Integer(computed(doubles.bits_of, numbers[slot]), 64)
                return Integer(numbers[slot], 64 if detail == "tl.int64" else 32)
            pointer, spec = arrays[slot]
            return pointer if kind == "address" else spec.shape[detail] if kind == "size" else strides_of(spec)[detail]

        return tuple(value(*operand) for operand in self._layout)
