"""The back end's side of the protocol, for paged calls."""

from __future__ import annotations

from attnloom.backends.cpu import kernels, target
from attnloom.backends.protocol import Result, Runtime
from attnloom.call.arguments import Inputs
from attnloom.call.pages import check_values
from attnloom.call.problem import Problem
from attnloom.expr.nodes import SMALL


def refusal(problem: Problem) -> str | None:
    if "float8_e4m3fn" in (problem.k.dtype, problem.v.dtype) and not target.chosen().converts_float16:
        return "this processor has no float16 instructions, which float8 is read with"
    if problem.q_len * problem.group > SMALL:
        return f"it needs at most {SMALL} pairs of a query and a head for each KV head"
    return kernels.refusal(problem)


class PagedKernels(kernels.CpuKernels):
    def forward(self, runtime: Runtime, inputs: Inputs) -> Result:
        if self._forward is None:
            self._forward = self._forward_launch()
        q, k, v, sinks, captures, _ = inputs
        out, lse, _, is_bad, _ = runtime.run(self._forward, (q, k, v, q if sinks is None else sinks, *captures))
        if runtime.can_inspect([is_bad]) and is_bad:
            check_values(self._problem, runtime, captures)
        return Result(out, lse)


def prepare(problem: Problem) -> PagedKernels:
    return PagedKernels(problem)
