"""Expressions as text for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from attnloom.expr.nodes import Node, Op, const, rewrite, walk

_INFIX = {
    Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.FLOORDIV: "//", Op.MOD: "%", Op.SHL: "<<", Op.SHR: ">>",
    Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.AND: "&", Op.OR: "|", Op.XOR: "^",
}  # fmt: skip
_REDUCTIONS = {Op.AND: "all", Op.OR: "any", Op.ADD: "sum", Op.MIN: "min", Op.MAX: "max"}
_LONG = 60  # a longer part that is used twice gets a name, which keeps the text linear in the number of nodes


def show(root: Node, scalars: Sequence[int | float] | None = None) -> str:
    """Python-like text, in which `q` and `kv` are indices. Scalars appear as their values if those are given."""
    if scalars is not None:
        root = rewrite(root, lambda node: const(scalars[node.attr.slot], node.type) if node.op is Op.SCALAR else node)
    root = rewrite(root, _as_written)
    uses = Counter(arg for node in walk(root) for arg in node.args)
    texts: dict[Node, str] = {}
    named: list[str] = []
    for node in walk(root):
        text = _spell(node, [texts[arg] for arg in node.args])
        if uses[node] > 1 and len(text) > _LONG:
            named.append(f"t{len(named)} = {text}")
            text = f"t{len(named) - 1}"
        texts[node] = text
    return "; ".join([*named, texts[root]])


def _as_written(node: Node) -> Node:
    """An index without the wrapping and clamping that lowering gave it."""
    if node.op not in (Op.CLIP, Op.FIT, Op.ESTIMATE):
        return node
    index = node.args[0]
    is_wrap = node.op is Op.CLIP and index.op is Op.WHERE and index.args[1].args == (index.args[2], node.args[-1])
    return index.args[2] if is_wrap else index


def _spell(node: Node, args: list[str]) -> str:
    def operand(position: int) -> str:
        arg = node.args[position]
        return f"({args[position]})" if arg.op in _INFIX and " " in args[position] else args[position]

    match node.op:
        case Op.CONST:
            return f"{node.attr:.6g}" if node.type.is_float else str(node.attr)
        case Op.SCALAR:
            return f"scalar{node.attr.slot}"
        case Op.SIZE:
            return f"array{node.attr[0]}.shape[{node.attr[1]}]"
        case Op.LOAD | Op.READ:
            return f"array{node.attr.slot}" + (f"[{', '.join(args)}]" if args else "")
        case Op.LOW | Op.HIGH:
            return f"{node.op.value}({show(node.attr)})"
        case Op.NARROW:
            return f"{node.attr}({args[0]})"
        case Op.SURROGATE if node.args[1].op is Op.CONST:
            return f"detach({args[0]})"
        case Op.STEP:
            return f"i{node.attr}"
        case Op.REDUCE:
            return f"{_REDUCTIONS[node.attr]}({args[0]} for {args[1]} in range({show(node.args[1].args[0])}))"
        case Op.CAST:
            return f"{node.type.value}({args[0]})"
        case Op.NEG | Op.NOT:
            return ("-" if node.op is Op.NEG else "~") + operand(0)
    if node.op in _INFIX:
        return f"{operand(0)} {_INFIX[node.op]} {operand(1)}"
    return f"{node.op.value}({', '.join(args)})" if args else node.op.value
