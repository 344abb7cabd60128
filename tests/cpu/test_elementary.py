"""The elementary functions against float64, on every target that this processor runs."""

import ctypes
import math

import numpy as np
import pytest

from attnloom.backends.cpu import elementary, jit, target
from attnloom.backends.cpu.memory import Pointer
from attnloom.backends.cpu.module import Module, function, writing
from attnloom.backends.cpu.vector import F32, loop

_SIZES = np.concatenate([np.logspace(-30, 9, 4000), np.linspace(0, 12, 4000), np.linspace(120, 130, 183)])
INPUTS = np.concatenate([_SIZES, -_SIZES, [np.inf, -np.inf, np.nan, 3e38, -3e38, 1e-40] * 3]).astype(np.float32)
# The truth, and the error allowed besides four roundings of it.
FUNCTIONS = {
    "exp2": (np.exp2, 2.0**-125),
    "log2": (np.log2, 0),
    "tanh": (np.tanh, 1e-44),
    "erf": (np.vectorize(math.erf), 1e-44),
    "sin": (np.sin, 1e-7),
    "cos": (np.cos, 1e-7),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("chosen", target.available().values(), ids=target.available())
def test_within_a_few_roundings(chosen, name):
    with writing(Module(chosen)) as module, function("apply"), loop(0, len(INPUTS), 16) as at:
        numbers = Pointer("%words", F32)
        numbers.store(at, getattr(elementary, name)(numbers.load(at, 16)))
    got = INPUTS.copy()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(*jit.load(module, ["apply"]))(got.ctypes.data)
    reference, floor = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        truth = reference(INPUTS.astype(np.float64)).astype(np.float32)
    if name in ("sin", "cos"):  # neighbouring floats this large are many periods apart
        is_huge = np.isfinite(INPUTS) & (abs(INPUTS) > 1e30)
        assert (abs(got[is_huge]) <= 1).all()
        got, truth = got[~is_huge], truth[~is_huge]
    np.testing.assert_allclose(got, truth, rtol=4 * np.finfo(np.float32).eps, atol=floor)
