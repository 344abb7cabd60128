"""The conformance cases that a pass runs on: a few for each back end, and all in `make test-long`."""

import jax
import pytest
import torch

from attnloom import masks
from tests.conformance.cases import CASES, Case
from tests.conformance.jax_targets import JaxTarget, to_jax
from tests.conformance.targets import TARGETS


def _selected(name, block, q_block, heads, **more):
    """With a window beside the lists, unless they are of whole tiles."""

    def lists(case):
        count, blocks = -(-case.lengths[0] // q_block), -(-case.lengths[1] // block)
        return {"lists": torch.randint(-1, blocks, (2, 2, count, 3)), "sinks": torch.randn(heads)}

    def mask(a):
        def visible(b, h, i, j):
            listed = (a.lists[b, h // (heads // 2), i // q_block] == (j // block)[..., None]).any(-1)
            return listed | (i == j) if block < 64 else listed

        return visible

    def options(a, xp):
        listed = masks.selected(a.lists, block, q_block)
        return {"mask": listed | masks.band(0, 0) if block < 64 else listed, "sinks": a.sinks}

    return Case(name, options, lambda a: {"mask": mask(a), "sinks": a.sinks}, lists, heads=(heads, 2), **more)


# Masks whose keys are gathered, or whose tokens are put in another order.
ARRANGED = [
    _selected("listed-keys", 1, 1, 6, lengths=(70, 70), layout="bshd"),
    _selected("listed-blocks", 8, 16, 6, lengths=(150, 150)),
    _selected("listed-tiles", 128, 128, 2, lengths=(300, 300)),
    Case(
        "strided",
        lambda a, xp: {"mask": lambda b, h, i, j: (i - j) % 9 == 0},
        lengths=(1100, 1100),
        batches=(2, 1),
        heads=(2, 1),
    ),
]


def pairs(**names):
    """`names` lists the cases for each target, by its id with `_` for `-`. A GPU's targets get those of `gpu`."""
    found = []
    for target in TARGETS:
        own = names.get("gpu" if target.marks else target.id.replace("-", "_"), "").split()
        for case in (*CASES, *ARRANGED):
            if case.name in own or target.id != "jax-tpu":
                marks = [*target.marks, *[pytest.mark.long] * (case.name not in own)]
                found.append(pytest.param(target.values[0], case, id=f"{target.id}-{case.name}", marks=marks))
    return found


def placed(target, arrays):
    if isinstance(target, JaxTarget):
        return {name: to_jax(x, jax.devices(target.platform)[0]) for name, x in arrays.items()}
    return {name: x.to(target.device) for name, x in arrays.items()}


def widened(arrays):
    return {name: x.double() if x.is_floating_point() else x for name, x in arrays.items()}


def reference(case, a, xp):
    return case.reference(a) if case.reference else case.options(a, xp)
