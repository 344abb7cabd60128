"""What is particular to the CPU's decoding kernels: memory safety, instruction sets and compilation."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import attnloom
from attnloom import masks
from attnloom.backends import cpu
from attnloom.backends.cpu import target as targets
from attnloom.backends.cpu.signature import Signature
from attnloom.backends.cpu.target import Unit
from tests.cpu.support import succeeds
from tests.paged.batches import Batch, check, noise, run, window
from tests.paged.edges import CPU
from tests.support import forget_choices

FASTEST = next(iter(targets.available()))


@pytest.mark.parametrize("name", dict.fromkeys([FASTEST, "avx2"]))
@pytest.mark.long
def test_between_guard_pages(name):
    if name not in targets.available():
        pytest.skip(f"this processor lacks {name}")
    script = "from tests.paged import edges; edges.check_paged(); edges.check_unpaged(); edges.check_bad_values()"
    succeeds(script, ATTNLOOM_CPU_TARGET=name, OMP_NUM_THREADS="1")


@pytest.fixture
def compiled_with():
    """Replaces fields of every kernel's signature."""
    real = Signature.of
    with mock.patch.object(Signature, "of") as of:
        forget_choices()
        yield lambda **fields: of.configure_mock(side_effect=lambda problem: real(problem)._replace(**fields))
    forget_choices()


@pytest.mark.parametrize("deterministic", [False, True])
def test_stays_within_each_part_of_the_workspace(compiled_with, deterministic):
    compiled_with(checks_bounds=True)
    for batch in (
        Batch((40_000,), (1,), heads=(3, 1)),
        Batch((2100, 2100, 1500), (8, 32, 9), heads=(6, 2)),
        Batch((700, 600), (1, 7), heads=(150, 50), page_size=1),
        Batch((900, 5), (700, 5), heads=(3, 1), page_size=7),
    ):
        arrays = replace(batch, dims=(5, 3)).arrays()
        check(run(CPU, arrays, mask=window(30_000), deterministic=deterministic), arrays, mask=window(30_000))


PLAIN = next(option for option in targets.available().values() if option.unit is Unit.FMA)


@pytest.mark.parametrize(
    "other",
    [PLAIN._replace(unit=Unit.AMX, lanes=16), list(targets.available().values())[-1]],
    ids=["AMX spelled out", "four lanes"],
)
@pytest.mark.long
def test_other_targets(compiled_with, other):
    compiled_with(target=other)
    batch = Batch((1300, 200, 90), (1, 3, 45), heads=(6, 2), dims=(40, 24), dtype=torch.bfloat16)
    arrays = replace(batch, stored=torch.int8, scales="token").arrays()
    check(run(CPU, arrays, mask=window(1000)), arrays, mask=window(1000))


def test_lengths_pages_and_windows_compile_nothing():
    def call(batch, size):
        run(CPU, batch.arrays(), mask=masks.sliding_window(size))

    call(Batch((30, 5), (1, 5)), 9)
    before = cpu.compilations()
    call(Batch((3000, 0, 77), (2, 0, 60), page_size=3, heads=(10, 5), is_head_major=True), 500)
    assert cpu.compilations() == before


def test_one_token_reads_exactly_its_window():
    batch = Batch((1100, 1031, 1000, 1129))
    clean, poisoned = batch.arrays(), batch.arrays()
    for request, length in enumerate(batch.kv_lengths):
        hidden = torch.arange(length - 1000)
        poisoned["v_pages"][clean["page_table"][request, hidden // 16], hidden % 16] = torch.nan
    check(run(CPU, poisoned, mask=window(1000)), clean, mask=window(1000))


@pytest.mark.parametrize("q_len", [1, 16])
def test_attention_with_few_queries_takes_the_same_kernels(q_len):
    q, k, v = noise(2, q_len, 4, 32), noise(2, 1500, 2, 32), noise(2, 1500, 2, 32).flip(1)
    options = {"mask": masks.causal(), "deterministic": True}
    unpaged = attnloom.attention(q, k, v, q_offset=1500 - q_len, layout="bshd", **options)
    paged = attnloom.paged_attention(q.flatten(0, 1), k, v, None, [1500] * 2, q_lengths=[q_len] * 2, **options)
    assert torch.equal(unpaged.flatten(0, 1), paged)
