"""Run conformance cases with another target, thread count or way of holding arrays than the call would choose."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch

from attnloom.backends.cpu import target
from attnloom.backends.cpu.signature import Signature
from attnloom.call.arguments import Setting
from attnloom.call.problem import Device
from attnloom.frontends.torch.tensors import Tensors
from tests.conformance import test_cases
from tests.conformance.cases import BF16, CASES, F16, F32, Case, causal
from tests.conformance.targets import TorchTarget
from tests.support import forget_choices

ROOT = Path(__file__).parents[2]
NAMED = {case.name: case for case in CASES}


def _everything(a, xp):
    """Each way in which a kernel touches memory: summaries, a span table, whole-tile reads, gathers and scatters."""
    return {
        "mask": lambda b, h, i, j: (a.ids[b, i] == a.ids[b, j]) & a.visible[i, j] | (j == a.visible.shape[1] - 1),
        "score": lambda s, b, h, i, j: s + a.bias[h, i, j] + a.table[(i - j).clamp(0, 4)],
        "sinks": a.sinks,
        "q_offset": 0,
        "dropout": 0.25,
        "seed": 1,
    }


def _everything_reads(case):
    q_len, kv_len = case.lengths
    return {
        "ids": torch.arange(2 * max(case.lengths)).view(2, -1) // 50,
        "visible": torch.rand(q_len, kv_len) < 0.8,
        "bias": torch.randn(case.heads[0], q_len, kv_len).to(case.dtype),
        "table": torch.randn(5),
        "sinks": torch.randn(case.heads[0]),
    }


def everything(dtype, dims, lengths):
    return Case("everything", _everything, None, _everything_reads, lengths, (4, 2), dims, dtype=dtype)


def plain(dtype, dims, lengths, **more):
    return Case(
        "causal", lambda a, xp: {"mask": causal, "q_offset": 3}, lengths=lengths, dims=dims, dtype=dtype, **more
    )


# Lengths on either side of a register, a block and a tile. They share kernels, so only the dims cost time.
_LENGTHS = [(17, 1), (33, 15), (95, 129), (128, 128), (161, 271)]
EDGES = {
    "everything-f32": [everything(F32, (19, 33), lengths) for lengths in _LENGTHS],
    "bf16": [plain(BF16, (71, 40), lengths, layout="bshd") for lengths in _LENGTHS],
    "f16": [plain(F16, (1, 200), lengths) for lengths in _LENGTHS],
}


@contextlib.contextmanager
def running(chosen=None, *, checks_bounds=False, threads=1, run=None):
    """Every call on the `cpu` back end uses these. `run(bound, inputs)` replaces the front end's."""

    def signature(problem, of=Signature.of):
        return of(problem)._replace(target=chosen or target.chosen(), checks_bounds=checks_bounds)

    def setting(self, like):
        return Setting(Device("cpu", threads=threads))

    with contextlib.ExitStack() as stack:
        stack.callback(forget_choices)
        forget_choices()
        stack.enter_context(mock.patch.object(Signature, "of", signature))
        stack.enter_context(mock.patch.object(Tensors, "setting", setting))
        if run:
            stack.enter_context(mock.patch.object(Tensors, "run", staticmethod(run)))
        yield


def results(case, **options):
    return test_cases.run(TorchTarget("cpu"), case, **options)


def conforms(case):
    test_cases.check(case, results(case))


def span(tensor):
    """The elements from a tensor's first to its last, as bytes."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.detach().as_strided((count,), (1,)).view(torch.uint8)


def byte_count(shape, strides, dtype):
    return math.prod(shape) * dtype.itemsize


def as_output(raw, shape, strides, dtype):
    return raw.clone().view(dtype).view(shape).detach()


def start_python(script, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(script)],
        env=inherited | {"PYTHONPATH": path} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """The exit status and the output."""
    try:
        output = process.communicate(timeout=300)[0]
    finally:
        process.kill()
    return process.returncode, output


def succeeds(script, **environment):
    status, output = finish(start_python(script, **environment))
    assert status == 0, output
    return output
