"""The `triton` kernels compile for chips that are not here, and a chip that Triton refuses gets another back end."""

import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import attnloom
from attnloom import masks, scores
from attnloom.backends import registry
from attnloom.backends.gpu import chips
from attnloom.backends.gpu import triton as backend
from attnloom.backends.gpu.chips import KNOWN
from attnloom.backends.gpu.compiler import TilingError, confuses_assembler
from attnloom.backends.gpu.triton.attention import Attention
from attnloom.backends.gpu.triton.gathering import Gathering
from attnloom.backends.protocol import Given, KernelError, Varied
from attnloom.call.problem import Device
from tests import oracle
from tests.gpu.support import intercept, problem_of
from tests.support import forget_choices

CHIPS = ["sm_80", "sm_89", "sm_90", "sm_100", "gfx90a", "gfx942", "gfx1100", "gfx1201"]
MATRIX_INSTRUCTION = re.compile(r"mma\.sync|wgmma|tcgen05\.mma|v_mfma|v_wmma")


def training_problem(dims=(128, 128), **options):
    return problem_of(256, 256, dims=dims, device="cpu", **options)[1]


def paged_problem(dtype, heads=(32, 8), dims=(128, 128)):
    q, pool = torch.zeros(2, heads[0], dims[0], dtype=torch.bfloat16), torch.zeros(4, 16, heads[1], dims[0]).to(dtype)
    arrays = q, pool, pool[..., : dims[1]], torch.zeros(2, 64, dtype=torch.int32), torch.ones(2, dtype=torch.int32)
    return intercept(attnloom.paged_attention, *arrays, mask=masks.sliding_window(100))[1]


def check(launch, products):
    """`products` is how many of the kernels multiply matrices."""
    kernels = launch.compile()
    assert max(kernel.metadata.shared for kernel in kernels) <= launch.chip.shared_memory
    code = [kernel.asm["ptx" if launch.chip.is_nvidia() else "amdgcn"] for kernel in kernels]
    assert sum(bool(MATRIX_INSTRUCTION.search(text)) for text in code) == products
    if not launch.chip.is_nvidia():
        assert not any("elementwise_inline_asm" in kernel.asm["ttir"] for kernel in kernels)


@pytest.mark.sampled(0.3)
@pytest.mark.parametrize("name", CHIPS)
def test_training_compiles(name):
    # The schedule's kernels for arrays take long to compile and differ little between chips, so each vendor has one.
    mask = masks.documents(torch.arange(256) // 100) if name in ("sm_80", "gfx942") else masks.causal()
    problem = training_problem(mask=mask, score=scores.softcap(30.0))
    kernels = Attention(problem, KNOWN[name])
    check(kernels.forward(), 1)
    check(kernels.backward(Given(problem.out)), 2)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("name", ["sm_89", "gfx942"])
def test_forward_mode_and_statistics_compile(name):
    problem = training_problem((32, 32), score=scores.softcap(30.0))
    kernels = Attention(problem, KNOWN[name])
    check(kernels.tangent(Varied(problem.q, problem.k, problem.v)), 1)
    check(kernels.statistics(), 2)


@pytest.mark.sampled(0.3)
@pytest.mark.parametrize("name", CHIPS)
def test_float8_decoding_compiles(name):
    check(Gathering(paged_problem(torch.float8_e4m3fn), KNOWN[name]).forward(), 1)


@pytest.mark.sampled(0.5)
@pytest.mark.parametrize("name", ["sm_89", "gfx942"])
def test_latent_decoding_fits_little_shared_memory(name):
    check(Gathering(paged_problem(torch.bfloat16, (16, 1), (576, 512)), KNOWN[name]).forward(), 1)


def test_tiles_shrink_until_they_fit():
    """A float32 bias is staged in shared memory, which no estimate from the dims foresees."""
    problem = training_problem((16, 16), score=scores.bias(torch.zeros(256, 256)))
    small = KNOWN["sm_80"]._replace(shared_memory=20 * 1024)
    (roomy,) = Attention(problem, KNOWN["sm_80"]).forward().compile()
    assert roomy.metadata.shared > small.shared_memory
    check(Attention(problem, small).forward(), 1)
    with pytest.raises(TilingError, match="shared memory"):
        Attention(problem, small._replace(shared_memory=64)).forward()


@pytest.mark.parametrize(
    ("what", "needs"),
    [("shared memory", {"shared": 2**18}), ("tensor memory", {"tmem_size": 1024}), ("threads", {"num_warps": 64})],
)
def test_a_kernel_that_could_not_be_launched_is_refused(what, needs):
    """Triton compiles these without a word, and leaves the checks to its own launcher."""
    launch = Attention(training_problem((16, 16)), KNOWN["sm_100"]).forward()
    (kernel,) = launch.compile()
    assert kernel.metadata.tmem_size > 0
    with (
        mock.patch.object(kernel, "metadata", kernel.metadata._replace(**needs)),
        pytest.raises(TilingError, match=what),
    ):
        launch.compile()


def test_windows_gets_a_reason(monkeypatch):
    monkeypatch.setattr(chips, "sys", SimpleNamespace(platform="win32"))
    assert "Windows" in chips.unavailable(Device("cuda", 99))


@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="this release still compiles for gfx1030")
def test_a_chip_that_triton_refuses_falls_back_with_one_warning():
    with pytest.raises(KernelError, match="gfx1030"):
        Attention(training_problem(), KNOWN["gfx1030"]).forward()

    q, k, v = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    only_here = {
        name: registry.BACKENDS[name]._replace(devices=("cpu",) if name == "triton" else None)
        for name in ("triton", "portable")
    }
    forget_choices()
    with (
        mock.patch.dict(registry.BACKENDS, only_here, clear=True),
        mock.patch.object(backend, "unavailable", return_value=None),
        mock.patch.object(backend, "chip_of", return_value=KNOWN["gfx1030"]),
        pytest.warns(RuntimeWarning, match="gfx1030") as warnings,
    ):
        found = [attnloom.attention(q[:, :, :length], k, v) for length in (40, 40, 30)]
    forget_choices()
    assert len(warnings) == 1
    torch.testing.assert_close(found[0], oracle.attention(q, k, v)[0])


def test_an_unusable_cache_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    check(Attention(training_problem((16, 16)), KNOWN["sm_80"]).forward(), 1)


def test_code_that_an_old_assembler_gets_wrong_is_recognised():
    """The lines are from a kernel with dims 41 and 7, whose output was wrong on an H200."""
    ptx = """
.version 8.7
	or.b64 	%rd338, %rd285, -9223371899415822336;
	or.b64 	%rd355, %rd285, -4611685949707911168;
	wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"""
    assert confuses_assembler(ptx)
    assert not confuses_assembler(ptx.replace("%rd355, %rd285", "%rd355, %rd286"))
    assert not confuses_assembler(ptx.replace("8.7", "9.1"))
