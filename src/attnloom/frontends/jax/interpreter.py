"""Whether the caller has turned on Pallas's TPU interpreter, which lets `tpu` run on any device."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax._src.config import _check_vma


class Interpreter(NamedTuple):
    parameters: Any
    effects: frozenset[Any]  # it works through ordered callbacks, which whoever stages it must declare

    def mode(self) -> AbstractContextManager[None]:
        from jax.experimental.pallas import tpu

        return tpu.force_tpu_interpret_mode(self.parameters)


def tpu_interpreter() -> Interpreter | None:
    """The setting has no public reader, but a kernel that is traced under it records it."""
    from jax.experimental import pallas

    with _check_vma(False):  # inside shard_map, a kernel would have to say how its result varies
        probe = jax.make_jaxpr(pallas.pallas_call(lambda out: None, jax.ShapeDtypeStruct((8, 128), "float32")))()
    (equation,) = probe.eqns
    while "interpret" not in equation.params:
        (equation,) = equation.params["jaxpr"].eqns
    parameters = equation.params["interpret"]
    return Interpreter(parameters, frozenset(probe.effects)) if parameters else None
