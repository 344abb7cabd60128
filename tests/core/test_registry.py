"""Falling back from a back end whose kernel cannot be built."""

import warnings
from unittest import mock

import pytest
import torch

import attnloom
from attnloom.backends import cpu
from attnloom.backends.protocol import KernelError
from tests.support import forget_choices


@pytest.fixture
def failing(monkeypatch):
    """Makes one method of the `cpu` back end's kernels raise."""

    def install(method, error):
        def prepare(problem):
            kernels = cpu.kernels.CpuKernels(problem)
            setattr(kernels, method, mock.Mock(side_effect=error))
            return kernels

        monkeypatch.setattr(cpu, "prepare", prepare)

    forget_choices()
    yield install
    forget_choices()


def gradient(length, **options):
    q = torch.randn(1, 1, length, 8, generator=torch.Generator().manual_seed(0)).requires_grad_()
    return torch.autograd.grad(attnloom.attention(q, q, q, **options).square().sum(), q)[0]


@pytest.mark.parametrize("method", ["forward", "backward"])
def test_the_next_back_end_answers_with_one_warning(failing, method):
    failing(method, KernelError("out of registers"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (5, 5, 6):
            torch.testing.assert_close(gradient(length), gradient(length, backend="portable"))
    assert len(caught) == 1
    assert 'slower "portable"' in str(caught[0].message)
    assert "out of registers" in str(caught[0].message)


def test_a_named_back_end_raises_instead(failing):
    failing("forward", KernelError("out of registers"))
    with pytest.raises(attnloom.UnsupportedError, match="out of registers"):
        gradient(5, backend="cpu")


@pytest.mark.parametrize("error", [MemoryError, torch.OutOfMemoryError, ValueError])
def test_other_errors_are_not_swallowed(failing, error):
    failing("forward", error)
    with pytest.raises(error):
        gradient(5)
