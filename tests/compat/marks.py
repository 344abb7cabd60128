"""Which of the tests of whole models run when."""

import os

import pytest
import torch

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
thorough = pytest.mark.skipif(
    os.environ.get("MODEL_TYPES") != "all" and not torch.cuda.is_available(), reason="`make test-models` runs it"
)


def thoroughly(*values):
    return [pytest.param(value, marks=thorough) for value in values]
