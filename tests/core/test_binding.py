"""A call's numbers are bound to host code that ran on symbols. That must give what the code gives on plain numbers."""

import math
import random
import struct
from unittest import mock

import pytest
import torch

import attnloom
from attnloom import masks, scores
from attnloom.backends import prepared, registry
from attnloom.backends.gpu import chips, hopper, program, triton
from attnloom.call.arguments import Setting
from attnloom.call.problem import Device
from attnloom.call.symbols import Recording, computed
from attnloom.frontends.base import Frontend
from attnloom.frontends.torch.tensors import Tensors
from tests.support import forget_choices

FUNCTIONS = [
    lambda a, b, x: (-(-a // b), a % b, a * 1 + 0, 0 * b, 7 - a, abs(a - b), a << 2, a & b, divmod(a, b)),
    lambda a, b, x: (min(a, b, 9), max(a // 2, 1), a * (b > 3), 1 << (b - 1).bit_length(), math.ceil(a / b)),
    lambda a, b, x: (len(range(a % 3)), (1, 2)[a & 1], {0: "even", 1: "odd"}[b % 2], int(a > 5) + b, f"{a % 2}"),
    lambda a, b, x: (x * 2, 1 / (x + 3), computed(math.copysign, 1, x), isinstance(x, float), isinstance(a, int)),
    lambda a, b, x: (math.copysign(1, x), (0,) * (a % 2), a in (0, b), bool(a), sorted((a, b))[0]),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_a_recording_is_right_wherever_its_guards_pass(function):
    rng, passes = random.Random(0), 0
    draws = [(rng.randint(-3, 12), rng.randint(1, 6), rng.choice([0.0, -0.0, 1.5])) for _ in range(60)]
    for first in draws[:20]:
        recording = Recording()
        bind = recording.compile(function(*recording.parameter(first)))
        assert bind(first) == function(*first)
        for numbers in draws:
            found = bind(numbers)
            assert found in (None, function(*numbers))
            passes += found is not None and numbers != first
    assert passes > 20


@pytest.fixture(params=["hopper", "triton"])
def recordings(request, monkeypatch):
    """As on an H100, but nothing compiles or runs. Each bound launch is compared with one built on plain numbers."""

    def checked_bind(frontend, call, inputs, task, *own, bind=Frontend.bind):
        bound = bind(frontend, call.with_options(backend=request.param), inputs, task, *own)
        problem, (structure, sizes) = frontend.problem(call, inputs), frontend._structure(call, inputs, task, own)
        specs = prepared.Structure(*structure).specs(sizes)[len(sizes) - len(own) :]
        kernels = registry.load(request.param).prepare(problem)
        plain = task[0](kernels, *task[1:], *(spec.swapped(problem.layout) for spec in specs))
        assert bound[1] == struct.pack(f"{len(plain.constants)}q", *plain.constants)
        assert bound[2] == prepared.bound(plain, frontend.dtype)[2]
        assert bound[0].signatures == plain.signatures
        launched.append([signature.function.__name__ for signature in plain.signatures])
        return bound

    for backend in hopper, triton:
        monkeypatch.setattr(backend, "unavailable", lambda device: None)
        monkeypatch.setattr(backend, "chip_of", lambda device: chips.KNOWN["sm_90"])
    monkeypatch.setattr(Tensors, "setting", lambda *_: Setting(Device("cuda")))
    monkeypatch.setattr(program.GpuLaunch, "compile", lambda launch, *_: [None] * len(launch.signatures))
    monkeypatch.setattr(program.GpuLaunch, "__call__", lambda *_: None)
    monkeypatch.setattr(Frontend, "bind", checked_bind)
    forget_choices()
    with mock.patch.object(prepared, "Recording", wraps=Recording) as made:
        made.launched = launched = []
        yield made
    forget_choices()


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def training(length):
    q, k, v = (empty(2, heads, length, 64).requires_grad_() for heads in (4, 2, 2))
    mask = masks.documents(torch.zeros(length, dtype=torch.int32)) & masks.sliding_window(length // 2)
    out = attnloom.attention(q, k, v, mask=mask, score=scores.softcap(length / 7), dropout=0.1, seed=length**5)
    torch.autograd.grad(out, (q, k, v), out)


def looking(length):
    q, k, v = (empty(2, heads, length, 64) for heads in (4, 2, 2))
    attnloom.statistics(q, k, mask=masks.causal())
    torch.func.jvp(lambda *x: attnloom.attention(*x, mask=masks.causal()), (q, k, v), (q, k, v))


def generation(length):
    k, v = empty(2, 2, length, 64), empty(2, 2, length, 64)
    attnloom.attention(empty(2, 4, 1, 64), k, v, mask=masks.causal(), q_offset=length - 1)


def serving(length):
    table, lengths = torch.zeros(3, length // 16, dtype=torch.int32), torch.ones(3, dtype=torch.int32)
    k, v = empty(length // 8, 16, 2, 64), empty(length // 8, 16, 2, 64)
    attnloom.paged_attention(empty(length // 4, 4, 64), k, v, table, lengths, q_lengths=lengths, mask=masks.causal())


@pytest.mark.parametrize("workload", [training, looking, generation, serving])
def test_lengths_of_any_size_are_bound_exactly(recordings, workload):
    rng = random.Random(0)
    for _ in range(12):
        workload(int(2 ** rng.uniform(4, 14)))


@pytest.mark.parametrize("workload", [training, looking, generation, serving])
def test_a_new_length_is_seldom_prepared(recordings, workload):
    for length in range(3000, 3320, 16):
        workload(length + length % 7)
    assert recordings.call_count <= len(recordings.launched) // 4


def test_one_query_takes_the_decoding_kernel(recordings):
    generation(4096)
    assert {"attention_decode", "attention_gathered"} & set(recordings.launched[0])
