"""A variant's mask, score and dropout as code for a tile, in Triton or Gluon.

Work is staged by what it varies with, so that a kernel can hoist whichever side stays in place:

    shared = V.shared(operands, b, h)
    rows, cols = V.queries(shared, q_idx), V.keys(shared, kv_idx)
    visible, kept = V.mask(shared, rows, cols), V.keep(shared, rows, cols)
    value, slope = V.score(shared, rows, cols, dots)
    factor, slope_factor = V.factors(shared)
    V.scatter(targets, shared, rows, cols, dots, dscore, visible, MEASURE)
    tangent = V.score_tangent(shared, rows, cols, dots)  # in forward mode: what the captures' tangents add

The indices are int32 tensors that broadcast against the tile, and may pass the lengths, which the mask does not test.
`dots` is the unscaled product. The score is `factor * value`, where `factor` is positive, and its derivative by `dots`
is `slope_factor * slope`, where `slope_factor` is the same for the whole call. See `gradients` for `scatter`.
"""

from __future__ import annotations

import contextlib
import functools

from attnloom.backends.gpu.arguments import Pointer
from attnloom.backends.gpu.chips import Chip
from attnloom.backends.gpu.emitter import Code, Function, Module
from attnloom.backends.gpu.program import Program
from attnloom.call.problem import Problem
from attnloom.expr.derivative import looped_slopes, score_slope
from attnloom.expr.loops import inputs, reduction
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import (
    BATCH,
    HEAD,
    KV_INDEX,
    Q_INDEX,
    SCORE,
    Axes,
    Node,
    Op,
    Scalar,
    Type,
    apply,
    const,
    invariants,
    make,
    maximum,
    rebuild,
    side,
    walk,
    where,
)

_ONE = const(1.0)
_SCALE = make(Op.SCALAR, Type.FLOAT, (), Scalar(-1))
_LEAST_FACTOR = 1e-30  # a factor of 0 would turn a hidden pair's -inf into NaN


class VariantCode(Code):
    """`is_bounded` says that a value is the product itself or a tanh, and so neither -inf nor near the float32 limit.

    Then `exp2(value * c - row_max * c)` is safe. Otherwise the factor is 1, and the maximum must be subtracted first.
    """

    def __init__(
        self,
        variant: Lowered,
        slots: tuple[int, ...],
        approximates_tanh: bool,
        tangent: Node | None,
        given: Node | None,
    ) -> None:
        self.has_mask, self.has_dropout = variant.has_mask, variant.has_dropout
        score = _with_positive_cap(variant.score)
        factor, value = _factored(score, _SCALE)
        self.is_bounded = score is SCORE or value.op is Op.TANH
        if score is SCORE:
            factor = maximum(factor, _LEAST_FACTOR)
        elif not self.is_bounded:
            factor, value = _ONE, factor * value
        slope_factor, slope = _factored(score_slope(score), _SCALE)
        if slope_factor.axes is not Axes.NONE:
            slope_factor, slope = _ONE, slope_factor * slope
        slope_factor *= _SCALE
        self.has_slope = slope is not _ONE
        reads = [(read.load, _times(*_factored(read.slope, _SCALE))) for read in looped_slopes(variant.score, slots)]
        reads = [(_times(*_factored(load, _SCALE)), slope) for load, slope in reads]
        self.has_gradients = bool(reads)

        module = Module(approximates_tanh)
        per_read = [node for load, slope in reads for node in (slope, *load.args)]
        tangents = [] if tangent is None else [_times(*_factored(tangent, _SCALE))]
        tile = _stage(module, [variant.mask, variant.keep, value, slope, *per_read, *tangents], [factor, slope_factor])

        def function(name: str, parameters: str) -> Function:
            return _reading_shared(module, name, parameters, tile)

        self.is_given = given is not None
        if given is not None:
            body = function("given", "shared, rows, cols")
            body.line(f"return {body.value(given)}")
            tile[given] = "cols[len(cols) - 1]"
        for name, root in ("mask", variant.mask), ("keep", variant.keep):
            body = function(name, "shared, rows, cols")
            body.line(f"return {body.value(root)}")
        body = function("score", "shared, rows, cols, dots")
        whole = body.value(value) if Axes.SCORE in value.axes else f"tl.broadcast({body.value(value)}, dots)[0]"
        body.returns(whole, body.value(slope))
        for root in tangents:
            body = function("score_tangent", "shared, rows, cols, dots")
            body.line(f"return {body.value(root)}")
        body = function("factors", "shared")
        body.returns(body.value(factor), body.value(slope_factor))
        body = function("scatter", "targets, shared, rows, cols, dots, dscore, visible, MEASURE: tl.constexpr")
        for load, read_slope in reads:
            target = f"targets[{slots.index(load.attr.slot)}]"
            with contextlib.ExitStack() as loops:
                for step in sorted(load.steps, key=lambda step: step.attr):
                    for node in inputs(reduction(Op.ADD, read_slope, step)):
                        if not node.steps:  # once, before the loops
                            body.value(node)
                    loops.enter_context(body.loop(step))
                offsets = body.offset(load.args, [f"{target}.strides[{axis}]" for axis in range(len(load.args))])
                amounts = f"tl.where(visible, dscore * {body.value(read_slope)}, 0.0)"
                body.line(f"add_gradient({target}, {offsets}, {amounts}, MEASURE)")
        super().__init__(module)


_variant_code = functools.lru_cache(maxsize=256)(VariantCode)


def variant_code(
    problem: Problem, chip: Chip, slots: tuple[int, ...] = (), tangent: Node | None = None, given: Node | None = None
) -> VariantCode:
    """The code for a problem, with gradients to the captures in `slots`.

    The kernel itself finds a tile of the score's node `given`, and appends it to the `cols` that it passes to `score`.
    It may get that from `V.given(shared, rows, cols)`, outside a loop.
    """
    return _variant_code(problem.variant, slots, chip.is_nvidia() and problem.dtype != "float32", tangent, given)


def capture_inputs(program: Program, problem: Problem) -> list[Pointer]:
    """Declare the captures as a program's next inputs. They are gathered from, so alignment would gain nothing."""
    return [program.input(spec.dtype, aligned=False) for spec in problem.captures]


def _stage(module: Module, per_pair: list[Node], uniform: list[Node]) -> dict[Node, str]:
    """Write `shared`, `queries` and `keys`. The result says where a tile finds the values that they return."""
    edge = invariants(*per_pair)
    varying = [node for node in walk(*edge) if side(node) is not Axes.NONE]
    wanted = [BATCH, HEAD, *uniform, *edge, *(arg for node in varying for arg in node.args)]
    leaves = (Op.CONST, Op.SCALAR, Op.SIZE)
    held = list(dict.fromkeys(node for node in wanted if side(node) is Axes.NONE and not node.steps))
    held = [node for node in held if node.op not in leaves]
    body = module.function("shared", "operands, b, h", {BATCH: "b", HEAD: "h"})
    body.returns("operands", *map(body.value, held))
    shared = {node: f"shared[{place}]" for place, node in enumerate(held, 1)}
    tile = {**shared, SCORE: "dots"}
    for name, index, parameter, result in ("queries", Q_INDEX, "q_idx", "rows"), ("keys", KV_INDEX, "kv_idx", "cols"):
        held = list(dict.fromkeys([index, *(node for node in edge if side(node) is side(index))]))
        body = _reading_shared(module, name, f"shared, {parameter}", {**shared, index: parameter})
        body.returns(*map(body.value, held))
        tile |= {node: f"{result}[{place}]" for place, node in enumerate(held)}
    return tile


def _reading_shared(module: Module, name: str, parameters: str, known: dict[Node, str]) -> Function:
    body = module.function(name, parameters, known)
    body.line("operands = shared[0]")
    return body


def _times(factor: Node, rest: Node) -> Node:
    return rest if factor is _ONE else factor * rest


def _factored(root: Node, scale: Node) -> tuple[Node, Node]:
    """A node as `factor * rest`, with every chain of products gathered into one factor that the whole tile shares.

    The `SCORE` of the root is `scale` times the `SCORE` of the result.
    """
    parts: dict[Node, tuple[Node, Node]] = {}
    for node in walk(root):
        args = [parts[arg] for arg in node.args]
        if node is SCORE:
            parts[node] = scale, SCORE
        elif Axes.SCORE not in node.axes:
            parts[node] = (node, _ONE) if node.type is Type.FLOAT and side(node) is Axes.NONE else (_ONE, node)
        elif node.op is Op.MUL and node.type is Type.FLOAT:
            parts[node] = args[0][0] * args[1][0], args[0][1] * args[1][1]
        elif node.op is Op.DIV and node.type is Type.FLOAT and side(node.args[1]) is Axes.NONE:
            parts[node] = args[0][0] / node.args[1], args[0][1]
        else:
            parts[node] = _ONE, rebuild(node, tuple(_times(*arg) for arg in args))
    return parts[root]


def _with_positive_cap(score: Node) -> Node:
    """`cap * tanh(x)` with the cap's sign moved inside, so that the largest tanh is the largest score."""
    cap, rest = _factored(score, _ONE)
    if rest.op is not Op.TANH:
        return score
    return maximum(abs(cap), _LEAST_FACTOR) * apply(Op.TANH, where(cap < 0, -_ONE, _ONE) * rest.args[0])
