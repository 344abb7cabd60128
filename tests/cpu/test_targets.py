"""The layouts and instruction sets that this processor would not choose."""

import pytest

from attnloom.backends.cpu import jit, target
from attnloom.backends.cpu.backward import write_backward
from attnloom.backends.cpu.forward import write_forward
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.target import Unit
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import SCORE, TRUE
from tests.conformance.cases import BF16
from tests.conformance.targets import TorchTarget
from tests.cpu.support import EDGES, conforms, everything, running
from tests.properties.test_invariance import MORE_VARIANTS, Routes

PLAIN = next(option for option in target.available().values() if option.unit is Unit.FMA)


@pytest.mark.parametrize("unit", [pytest.param(Unit.DOT, marks=pytest.mark.long), Unit.AMX])
def test_bfloat16_layouts_with_the_instructions_spelled_out(unit):
    spelled_out = PLAIN._replace(unit=unit, lanes=16)
    with running(spelled_out, checks_bounds=unit is Unit.AMX):
        for case in EDGES["bf16"]:
            conforms(case)


@pytest.mark.long
def test_every_hook_with_amx_spelled_out():
    with running(PLAIN._replace(unit=Unit.AMX, lanes=16)):
        conforms(everything(BF16, (32, 7), (70, 150)))


@pytest.mark.long
@pytest.mark.parametrize("unit", [Unit.DOT, Unit.AMX])
def test_decoding_rounds_as_the_bfloat16_instructions_do(unit):
    with running(PLAIN._replace(unit=unit, lanes=16), threads=3):
        routes = Routes(TorchTarget("cpu"), MORE_VARIANTS["odd bfloat16"], seed=1, longest=1200)
        routes.compare(list(routes.whole()), routes.decoded)


@pytest.mark.parametrize(
    "other",
    [PLAIN._replace(prefers_row_pairs=not PLAIN.prefers_row_pairs), list(target.available().values())[-1]],
    ids=["the other product", "the oldest processors"],
)
def test_other_targets(other):
    with running(other):
        for case in EDGES["bf16"]:
            conforms(case)


@pytest.mark.parametrize(
    ("other", "instruction"),
    [(target.x86("amx"), "tdpbf16ps"), (target.x86("avx512bf16"), "vdpbf16ps"), (target.NEON, "fmla")],
    ids=["amx", "avx512bf16", "neon"],
)
def test_compiles_for(other, instruction):
    if other.name != "neon":
        other = other._replace(triple="x86_64-unknown-linux-gnu")
    signature = Signature(other, False, "bfloat16", 64, 64, Lowered(TRUE, SCORE, TRUE), 0)
    for program in (write_forward(signature), write_backward(signature, ())):
        assert instruction in jit.assembly(program.module)


def test_a_target_can_be_named(monkeypatch):
    last = list(target.available())[-1]
    monkeypatch.setenv("ATTNLOOM_CPU_TARGET", last)
    assert target.chosen().name == last
    monkeypatch.setenv("ATTNLOOM_CPU_TARGET", "avx9")
    with pytest.raises(ValueError, match=f"ATTNLOOM_CPU_TARGET is 'avx9'.*{last}"):
        target.chosen()
