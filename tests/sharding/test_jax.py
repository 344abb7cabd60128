"""Eight host devices, against the dense result of one. The checks run in a process of their own."""

import functools
import re
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import attnloom
from attnloom import Parallel, masks, scores
from tests.sharding import cases
from tests.sharding.cases import AT_END, BIASED, CAUSAL, EVERYTHING, LATE_START, PACKED, PADDED, STRIPES, WINDOW
from tests.sharding.workers import Workers, on

COLLECTIVE = re.compile(r"= \(?(\w+)\[([\d,]*)\].* (all-\w+|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def with_eight_devices(*_):
    jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="module")
def groups():
    workers = Workers(1, with_eight_devices)
    yield {1: workers}
    workers.stop()


def mesh_of(shape, kind=AxisType.Auto):
    return jax.make_mesh(shape, tuple("xyz"[: len(shape)]), (kind,) * len(shape))


def names_for(letters, axis):
    """There is a letter for each mesh axis: that of the array's axis which it splits, or any other to replicate."""
    return tuple(name for name, letter in zip("xyz", letters, strict=False) if letter == axis)


def spec_for(letters, axes="bhs"):
    return PartitionSpec(*(names_for(letters, axis) or None for axis in axes))


def collectives(compiled):
    """Each as (operation, dtype, shape)."""
    found = COLLECTIVE.findall(compiled.as_text())
    return [(op, dtype, tuple(map(int, filter(None, shape.split(","))))) for dtype, shape, op in found]


def same_as_one_device(route, case, shape, letters, how):
    mesh = mesh_of(shape, AxisType.Explicit if route == "explicit" else AxisType.Auto)
    order = case.order(np.prod([mesh.shape[x] for x in names_for(letters, "s")])) if how.get("order") else None
    arrays = {name: jnp.asarray(x) for name, x in case.reordered(case.arrays(), order).items()}
    rows = spec_for(letters, case.layout[:3])
    specs = dict.fromkeys(arrays, PartitionSpec()) | dict.fromkeys(("q", "d_out", "d_lse"), rows)
    specs |= dict.fromkeys("kv", spec_for(how.get("kv", letters), case.layout[:3]))
    if how.get("sharded_captures"):
        axes = {"ids": "b" if route == "manual" else "bs", "slopes": "h", "sinks": "h", "bias": "bhs"}
        specs |= {name: spec_for(letters, some) for name, some in axes.items()}
    shardings = {name: NamedSharding(mesh, spec) for name, spec in specs.items()}
    names = {}
    if route == "manual":
        names = {"batch": names_for(letters, "b"), "heads": names_for(letters, "h")}
        names["sequence"] = names_for(how.get("kv", letters), "s") or names_for(letters, "s")

    def attend(arrays, traced_order):
        if route == "uneven":  # only a value inside a program can be sharded unevenly
            arrays = jax.lax.with_sharding_constraint(arrays, shardings)
        parallel = Parallel(
            **names, exchange=how.get("exchange", "blocks"), order=order if traced_order is None else traced_order
        )
        options = {"layout": case.layout, "return_lse": True, "parallel": parallel if names or how else None}
        return attnloom.attention(arrays["q"], arrays["k"], arrays["v"], **options, **case.options(arrays))

    if route == "manual":
        checks = how.get("check_vma", True)
        attend = jax.shard_map(attend, mesh=mesh, in_specs=(specs, PartitionSpec()), out_specs=rows, check_vma=checks)

    def loss(learned, arrays, traced_order):
        out, lse = how.get("wrap", lambda f: f)(attend)(arrays | learned, traced_order)
        return cases.loss(jnp, arrays, out, lse), {"out": out, "lse": lse}

    arrays = jax.device_put(arrays, NamedSharding(mesh, PartitionSpec()) if route == "uneven" else shardings)
    args = {name: arrays[name] for name in case.differentiated}, arrays, order if how.get("order") == "traced" else None
    with jax.set_mesh(mesh if route == "explicit" else None):
        compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(*args).compile()
        gradients, results = compiled(*args)
    cases.compare(case, gradients | results, order)
    if route != "uneven":
        assert results["out"].sharding.is_equivalent_to(shardings["q"], 4)
        assert not [x for x in collectives(compiled) if x[:2] == ("all-gather", "f32") and len(x[2]) > 1]


GROUPED = EVERYTHING.but(heads=8, kv_heads=2)
BY_HEADS, CAPTURES = {"exchange": "heads"}, {"sharded_captures": True}
SHARDINGS = {
    "auto, three axes": (EVERYTHING.but(layout="bshd"), (2, 2, 2), "bsh", CAPTURES),
    "auto, ring": (EVERYTHING, (2, 4), "bs", {}),
    "auto, few KV heads": (GROUPED, (2, 4), "hh", {"kv": "h-"}),
    "auto, by heads": (GROUPED, (2, 4), "bs", BY_HEADS | CAPTURES),
    "auto, balanced": (PACKED, (2, 4), "-s", {"order": "known"}),
    "auto, only KV sharded": (AT_END.but(length=1), (2, 4), "h-", {"kv": "hs"}),
    "auto, ranks that see nothing": (LATE_START, (2, 4), "ss", {}),
    "uneven, three axes": (EVERYTHING.but(batch=3, heads=3, kv_heads=1, length=37), (2, 2, 2), "bhs", {"kv": "b-s"}),
    "uneven, heads across groups": (CAUSAL.but(heads=6, kv_heads=2), (2, 2, 2), "hhb", {"kv": "h-b"}),
    "uneven, ring": (BIASED.but(length=13), (8,), "s", {}),
    "uneven, by heads": (PACKED.but(length=37), (2, 4), "bs", BY_HEADS | {"order": "known"}),
    "explicit, three axes": (EVERYTHING, (2, 2, 2), "bhs", CAPTURES),
    "explicit, bias": (BIASED, (2, 4), "hs", CAPTURES | {"wrap": jax.checkpoint}),
    "explicit, KV replicated": (EVERYTHING.but(heads=12, kv_heads=3, kv_batch=1), (2, 2, 2), "bhs", {"kv": "---"}),
    "explicit, scattered blocks": (STRIPES, (4, 2), "hs", {}),
    "explicit, balanced window": (WINDOW.but(layout="bshd"), (2, 4), "bs", {"order": "known"}),
    "explicit, huge bias": (PADDED, (2, 4), "bs", {}),
    "auto, huge bias, only KV sharded": (PADDED.but(length=8, kv_length=40), (2, 4), "h-", {"kv": "hs"}),
    "manual, ring": (EVERYTHING, (2, 4), "hs", {"order": "traced"}),
    "manual, unchecked": (EVERYTHING, (2, 2, 2), "bhs", CAPTURES | {"check_vma": False}),
    "manual, by heads": (GROUPED, (4, 2), "hs", BY_HEADS | {"kv": "-s", "order": "known"}),
    "manual, only KV sharded": (AT_END, (8,), "-", {"kv": "s"}),
}


@pytest.mark.sampled(0.4)
@pytest.mark.parametrize("name", SHARDINGS)
def test_same_as_one_device(groups, name):
    groups[1].run(same_as_one_device, name.partition(",")[0], *SHARDINGS[name])


def qkv(mesh, letters, case=CAUSAL):
    arrays = case.arrays()
    return [jax.device_put(arrays[name], NamedSharding(mesh, spec_for(letters, "bhsd"))) for name in "qkv"]


def attention(q, k, v, **options):
    return attnloom.attention(q, k, v, layout="bhsd", **options)


def on_one_device(*arrays):
    return [jnp.asarray(np.asarray(x)) for x in arrays]


def assert_close(found, wanted):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4, 1e-4), found, wanted)


@on(1)
def batch_and_heads_communicate_nothing():
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = mesh_of((2, 4), kind)
        arrays = {name: jnp.asarray(x) for name, x in GROUPED.arrays().items()}
        for name, spec in {"q": ("x", "y"), "k": "x", "v": "x", "ids": "x"}.items():
            arrays[name] = jax.device_put(arrays[name], NamedSharding(mesh, PartitionSpec(*spec)))
        attend = jax.jit(lambda arrays: attention(*map(arrays.get, "qkv"), **GROUPED.options(arrays)))
        compiled = attend.lower(arrays).compile()
        assert not collectives(compiled)
        assert "f32[1,2,32,6]" in compiled.as_text()  # a device computes its own share, and no more
        assert "f32[2,8,32,6]" not in compiled.as_text()


@on(1)
def pages_stay_on_their_heads():
    for kind, kv_heads, pools in (AxisType.Auto, 4, "y"), (AxisType.Explicit, 4, "y"), (AxisType.Explicit, 2, None):
        mesh, arrays = mesh_of((2, 4), kind), jax.tree.map(jnp.asarray, cases.paged_arrays(kv_heads))
        wanted = cases.paged(arrays)
        specs = {"q": (None, "y"), **dict.fromkeys(("k", "v", "k_scale"), (None, None, pools))}
        arrays = {
            name: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*specs.get(name, ()))))
            for name, x in arrays.items()
        }
        with jax.set_mesh(mesh):
            compiled = jax.jit(cases.paged).lower(arrays).compile()
            found = compiled(arrays)
        assert not collectives(compiled)
        assert found.sharding.is_equivalent_to(arrays["q"].sharding, 3)
        assert_close(found, wanted)


@on(1)
def tpu_kernels_lower_on_a_mesh():
    def loss(q, k, v, **options):
        return attention(q, k, v, mask=masks.causal(), backend="tpu", **options).sum((2, 3))

    mesh, spec = mesh_of((2, 4), AxisType.Explicit), spec_for("bs")
    inside = functools.partial(loss, parallel=Parallel(batch="x", sequence="y"))
    mapped = jax.shard_map(
        lambda *x: jax.lax.psum(inside(*x), "y"), mesh=mesh, in_specs=spec, out_specs=spec_for("b", "b")
    )
    for function in loss, mapped:
        with jax.set_mesh(mesh):
            step = jax.jit(jax.grad(lambda *x, function=function: function(*x).sum(), (0, 1, 2)))
            assert "@tpu_custom_call" in jax.export.export(step, platforms=["tpu"])(*qkv(mesh, "bs")).mlir_module()


@on(1)
def a_window_sends_only_its_blocks():
    arrays = qkv(mesh_of((8,)), "s", CAUSAL.but(length=512))

    def attend(q, k, v, ids):
        return attention(q, k, v, mask=masks.sliding_window(12) & masks.documents(ids))

    sent = collectives(jax.jit(attend).lower(*arrays, jnp.zeros(512, int)).compile())
    assert sorted(sent) == [("collective-permute", "f32", (2, 4, 16, dim)) for dim in (6, 8)]


@on(1)
def views_keep_the_sequence_sharded():
    """Embed, reshape, shard the sequence, reshape, attend with ids that were just computed, reshape back."""
    table, words = np.random.default_rng(0).normal(size=(8, 12)), np.random.default_rng(0).integers(8, size=(2, 32))

    def model(table, words, shard):
        x = shard(table[words.reshape(-1)].reshape(2, 32, 12)).reshape(2, 32, 12).reshape(2, 32, 3, 4)
        mask = masks.documents(shard((words == 0).cumsum(1)) + 1) & masks.causal()
        out = attnloom.attention(x, x, x, mask=mask, layout="bshd").reshape(2, 32, 12)
        return (out**2).sum(), out

    step = jax.jit(jax.grad(model, has_aux=True), static_argnums=2)
    wanted = step(table, words, lambda x: x)
    for kind, move in (AxisType.Auto, jax.lax.with_sharding_constraint), (AxisType.Explicit, jax.sharding.reshard):
        mesh = mesh_of((2, 4), kind)
        sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
        with jax.set_mesh(mesh if kind is AxisType.Explicit else None):
            compiled = step.lower(table, words, lambda x, move=move, to=sharding: move(x, to)).compile()
            found = compiled(table, words)
        assert_close(found, wanted)
        assert found[1].sharding.is_equivalent_to(sharding, 3)
        assert not [x for x in collectives(compiled) if x[:2] == ("all-gather", "f32") and x[2][-2:] == (3, 4)]


@on(1)
def transforms_work_on_sharded_arrays():
    def attend(q, k, v):
        return attention(q, k, v, mask=masks.causal())

    def layers(q, k, v):
        return jax.lax.scan(lambda q, _: (q + attend(q, k, k), None), q, length=2)[0].sum()

    transforms = [
        attend,
        jax.grad(layers, (0, 1)),
        jax.jit(lambda q, k, v: jax.vmap(attend, (0, None, None))(jnp.stack([q, -q]), k, v)),
    ]
    wanted = [transform(*on_one_device(*qkv(mesh_of((8,)), "-"))) for transform in transforms]
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = mesh_of((2, 4), kind)
        with jax.set_mesh(mesh):
            assert_close([transform(*qkv(mesh, "hs")) for transform in transforms], wanted)


@on(1)
def explicit_axes_work_inside_a_shard_map():
    mesh = mesh_of((2, 4), AxisType.Explicit)
    arrays, spec = qkv(mesh, "bs"), PartitionSpec("x")

    def compile_mapped(function):
        mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={"x"})
        with jax.set_mesh(mesh):
            return jax.jit(mapped).lower(*arrays).compile()

    compiled = compile_mapped(attention)
    assert_close(compiled(*arrays), attention(*on_one_device(*arrays)))
    # Such a shard_map gathers its own arguments and results along the other axes, whatever its body is.
    of_the_map = collectives(compile_mapped(lambda q, k, v: v * (q * k).sum(-1, keepdims=True)))
    assert {op for op, *_ in Counter(collectives(compiled)) - Counter(of_the_map)} == {"collective-permute"}


@on(1)
def what_cannot_be_sharded_raises():
    auto, explicit = mesh_of((2, 4)), mesh_of((2, 4), AxisType.Explicit)
    q, k, v = qkv(explicit, "bs")
    by_keys = jax.device_put(jnp.zeros((32, 32)), NamedSharding(explicit, PartitionSpec(None, "y")))

    def inside(mesh, letters, names=frozenset(), **options):
        def attend(*arrays):
            return attention(*arrays, **options)

        spec = spec_for(letters)
        return jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names))

    halves = masks.documents(jnp.zeros(8, int))
    for call, error, message in [
        (lambda: attention(*qkv(explicit, "dh")), ValueError, "head dim .* over mesh axis 'x'"),
        (lambda: attention(*qkv(auto, "dh")), jax.errors.JaxRuntimeError, "head dim .* over mesh axis 'x'"),
        (lambda: attention(q, *qkv(explicit, "bh")[1:]), ValueError, "heads sharded over mesh axis 'y'"),
        (lambda: attention(q, k, v, score=scores.bias(by_keys)), ValueError, "axis 1 sharded over mesh axis 'y'"),
        (lambda: attention(*qkv(explicit, "hs"), parallel=Parallel(exchange="heads")), ValueError, "axis 'y'"),
        (lambda: attention(q, k, v, parallel=Parallel(sequence="y")), ValueError, "not inside a shard_map"),
        (lambda: inside(auto, "bs", mask=halves, parallel=Parallel(sequence="y"))(*qkv(auto, "bs")), IndexError, "31"),
        (lambda: inside(auto, "b-", {"x"})(*qkv(auto, "bs")), attnloom.UnsupportedError, "mesh axis 'y'"),
    ]:
        with pytest.raises(error, match=message):
            call()
