"""Forward mode and statistics on JAX's eight host devices, against the same calls on one."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import attnloom
from tests.sharding.cases import EVERYTHING
from tests.sharding.test_jax import assert_close, collectives, groups, mesh_of, spec_for  # noqa: F401

CASE = EVERYTHING.but(heads=4, kv_heads=2, layout="bshd")


def look_inside(arrays):
    def attend(varied):
        every = arrays | varied
        return attnloom.attention(*map(every.get, "qkv"), **CASE.options(every), layout=CASE.layout, return_lse=True)

    varied = {name: arrays[name] for name in CASE.differentiated}
    options = {name: x for name, x in CASE.options(arrays).items() if name not in ("dropout", "seed")}
    found = attnloom.statistics(arrays["q"], arrays["k"], **options, layout=CASE.layout)
    return jax.jvp(attend, (varied,), (jax.tree.map(jnp.cos, varied),))[1], found


def same_as_one_device(kind, letters):
    mesh, arrays = mesh_of((2, 4), AxisType[kind]), {name: jnp.asarray(x) for name, x in CASE.arrays().items()}
    wanted = jax.jit(look_inside)(arrays)
    specs = dict.fromkeys("kv", spec_for(letters.replace("h", "-"), "bsh")) | {"q": spec_for(letters, "bsh")}
    arrays = {
        name: jax.device_put(x, NamedSharding(mesh, specs.get(name, PartitionSpec()))) for name, x in arrays.items()
    }
    with jax.set_mesh(mesh if kind == "Explicit" else None):
        compiled = jax.jit(look_inside).lower(arrays).compile()
        assert_close(compiled(arrays), wanted)
    assert "s" in letters or not [x for x in collectives(compiled) if len(x[2]) > 2]


@pytest.mark.parametrize(("kind", "letters"), [("Auto", "hs"), ("Auto", "bh"), ("Explicit", "bh")])
@pytest.mark.long
def test_same_as_one_device(groups, kind, letters):  # noqa: F811
    groups[1].run(same_as_one_device, kind, letters)
