"""The conformance cases that a pass runs on: a few for each back end, and all with a PROPERTY_SCALE above 1."""

import os

import jax
import pytest

from tests.conformance.cases import CASES
from tests.conformance.jax_targets import JaxTarget, to_jax
from tests.conformance.targets import TARGETS

IS_LONG = float(os.environ.get("PROPERTY_SCALE", "1")) > 1


def pairs(**names):
    """`names` lists the cases for each target, by its id with `_` for `-`. A GPU's targets get those of `gpu`."""
    found = []
    for target in TARGETS:
        own = names.get("gpu" if target.marks else target.id.replace("-", "_"), "").split()
        for case in CASES:
            if case.name in own or (IS_LONG and target.id != "jax-tpu"):
                found.append(pytest.param(target.values[0], case, id=f"{target.id}-{case.name}", marks=target.marks))
    return found


def placed(target, arrays):
    if isinstance(target, JaxTarget):
        return {name: to_jax(x, jax.devices(target.platform)[0]) for name, x in arrays.items()}
    return {name: x.to(target.device) for name, x in arrays.items()}


def widened(arrays):
    return {name: x.double() if x.is_floating_point() else x for name, x in arrays.items()}


def reference(case, a, xp):
    return case.reference(a) if case.reference else case.options(a, xp)
