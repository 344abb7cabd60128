"""Marks that the tests of whole models share."""

import pytest
import torch

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]
