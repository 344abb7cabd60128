"""Trace errors that point at the user's line."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple, TypeGuard, cast

from attnloom.errors import TraceError

_LIBRARIES = ("attnloom", "torch", "numpy", "jax", "functools")


class Place(NamedTuple):
    function: str
    file: str
    line: int
    namespace: dict[str, Any] | None = None


_blamed: ContextVar[Callable[[], Place | None] | None] = ContextVar("blamed", default=None)


@contextlib.contextmanager
def blaming(find: Callable[[], Place | None] | None) -> Iterator[None]:
    """Errors point at the place that `find` gives, for when the user's function is no longer running."""
    token = _blamed.set(find or _blamed.get())
    try:
        yield
    finally:
        _blamed.reset(token)


def _first_of_user(frames: Iterable[tuple[FrameType, int]]) -> Place | None:
    for frame, line in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            return Place(frame.f_code.co_name, frame.f_code.co_filename, line, frame.f_globals)
    return None


def place_of(error: BaseException) -> Place | None:
    return _first_of_user(reversed(list(traceback.walk_tb(error.__traceback__))))


def _user_place() -> Place | None:
    find = _blamed.get()
    return find() if find else _first_of_user(traceback.walk_stack(sys._getframe()))


def _source_line(place: Place) -> str:
    return linecache.getline(place.file, place.line, place.namespace).strip()


def trace_error(what: str, fix: str) -> TraceError:
    """The error for the function now being traced. `what` continues a sentence that starts with its name."""
    place = _user_place()
    if place is None:
        return TraceError(f"a mask or score function {what}.\n{fix}")
    line, where = _source_line(place), f"{os.path.basename(place.file)}, line {place.line}"
    return TraceError(f"`{place.function}` {what} ({where})" + (f":\n    {line}" if line else ".") + f"\n{fix}")


def needs_number_error() -> TraceError:
    return trace_error(
        "needs a plain number or array from a traced value",
        "To index a NumPy array or a list, wrap it first: attnloom.table(array)[q_idx]. "
        "For arithmetic, use operators and torch, NumPy or jax.numpy functions, not `math`, `int` or `float`. "
        "In NumPy, cast with x.astype(dtype) and gather with np.stack, not with np.int32(x) or np.array.",
    )


def unknown_error(name: str) -> TraceError:
    return trace_error(
        f"uses `{name}`, which cannot run in a kernel",
        "Compute that part outside the function and index the resulting array, or spell it with arithmetic, "
        "comparisons, `where`, elementary functions and reductions over an array's axes.",
    )


class ArgumentsError(TraceError):
    """An operation has no rule for these arguments."""


def truth_error() -> TraceError:
    """For `and`, `or`, `not`, `if`, a chained comparison or the built-in min and max on a traced value."""
    place = _user_place()
    mended = _without_branches(_source_line(place)) if place else None
    general = (
        " Use `&`, `|` and `~` with each comparison in parentheses, `where(condition, a, b)` for `if`, "
        "and `minimum` or `maximum` for min and max."
    )
    return trace_error(
        "needs a single True or False from a traced value",
        "The function runs once for all positions, so `and`, `or` and `if` cannot choose between them."
        + (f" Write:\n    {mended}" if mended else general),
    )


def _without_branches(line: str) -> str | None:
    try:
        tree = ast.parse(line)
    except SyntaxError:
        return None
    before = ast.unparse(tree)
    after = ast.unparse(_Unbranch(line).visit(tree))
    return after if after != before else None


class _Unbranch(ast.NodeTransformer):
    """Respells Python's control flow as operations on values."""

    def __init__(self, line: str) -> None:
        self._line = line.encode()  # columns count bytes

    @staticmethod
    def _joined(op: ast.operator, values: list[ast.expr]) -> ast.expr:
        return functools.reduce(lambda left, right: ast.BinOp(left, op, right), values)

    @staticmethod
    def _call(name: str, args: list[ast.expr]) -> ast.expr:
        module = "torch" if "torch" in sys.modules else "jnp" if "jax" in sys.modules else "np"
        return ast.Call(ast.Name(f"{module}.{name}"), args, [])

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        return self._joined(ast.BitAnd() if isinstance(node.op, ast.And) else ast.BitOr(), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return ast.UnaryOp(ast.Invert(), node.operand) if isinstance(node.op, ast.Not) else node

    def _is_bare_logic(self, node: ast.expr) -> TypeGuard[ast.BinOp]:
        """Whether this is `a & b` or `a | b` with no parentheses of its own."""
        before, after = self._line[: node.col_offset].rstrip(), self._line[node.end_col_offset :].lstrip()
        is_logic = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
        return is_logic and not (before.endswith(b"(") and after.startswith(b")"))

    def _loosened(self, node: ast.expr) -> str:
        """With `and` and `or`, which bind less tightly than a comparison."""
        if not self._is_bare_logic(node):
            return f"({ast.unparse(self.visit(node))})"
        word = "and" if isinstance(node.op, ast.BitAnd) else "or"
        return f"{self._loosened(node.left)} {word} {self._loosened(node.right)}"

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        if any(map(self._is_bare_logic, node.comparators[:-1])):  # `a < b & c < d` means `(a < b) & (c < d)`
            left, *others = (ast.Name(self._loosened(x)) for x in (node.left, *node.comparators))
            meant = ast.unparse(ast.Compare(left, node.ops, [*others]))
            return cast(ast.expr, _Unbranch(meant).visit(ast.parse(meant, mode="eval").body))
        self.generic_visit(node)
        pairs = zip(itertools.pairwise([node.left, *node.comparators]), node.ops, strict=True)
        return self._joined(ast.BitAnd(), [ast.Compare(left, [op], [right]) for (left, right), op in pairs])

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        return self._call("where", [node.test, node.body, node.orelse])

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in ("min", "max") and len(node.args) == 2:
            return self._call(f"{node.func.id}imum", node.args)
        return node
