"""torch_xla's SPMD mode on eight CPU devices, against the dense result of one. Run with `make test-xla`."""

import numpy as np
import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as spmd
import torch_xla.runtime as runtime

import attnloom
from attnloom import Parallel, masks
from tests import oracle
from tests.sharding import cases
from tests.sharding.cases import BIASED, EVERYTHING, LATE_START, PACKED, WINDOW

runtime.use_spmd()
MESH = spmd.Mesh(np.arange(8), (2, 4), ("x", "y"))
spmd.set_global_mesh(MESH)


def sharding_of(tensor):
    """How many ways each axis is cut."""
    return torch_xla._XLAC._get_xla_sharding_spec(tensor).partition("]")[0]


CALLS = {
    "batch and heads": (EVERYTHING, {"batch": "x", "heads": "y"}),
    "batch and sequence": (EVERYTHING.but(layout="bshd"), {"batch": "x", "sequence": "y"}),
    "few KV heads": (PACKED.but(heads=8, kv_heads=2), {"heads": "y", "sequence": "x"}),
    "by heads": (PACKED, {"batch": "x", "sequence": "y", "exchange": "heads"}),
    "balanced": (PACKED, {"sequence": "y", "order": PACKED.order(4)}),
    "window": (WINDOW, {"sequence": ("x", "y")}),
    "ranks that see nothing": (LATE_START, {"sequence": "y"}),
    "bias": (BIASED, {"heads": "x", "sequence": "y"}),
}


@pytest.mark.parametrize("name", CALLS)
def test_same_as_one_device(name):
    case, how = CALLS[name]
    arrays = {name: torch.tensor(x) for name, x in case.reordered(case.arrays(), how.get("order")).items()}
    arrays = {name: (x.float() if x.is_floating_point() else x).to("xla") for name, x in arrays.items()}
    arrays["ids"] = arrays["ids"].long() * 2  # straight out of another computation
    spmd.mark_sharding(arrays["q"], MESH, case.in_layout(*map(how.get, ("batch", "heads", "sequence")), None))
    for learned in case.differentiated:
        arrays[learned].requires_grad_()
    options = case.options(arrays) | {"layout": case.layout, "return_lse": True, "parallel": Parallel(**how)}
    out, lse = attnloom.attention(arrays["q"], arrays["k"], arrays["v"], **options)
    if name == "batch and heads":
        torch_xla.sync()  # the two passes in two programs
    cases.loss(torch, arrays, out, lse).backward()
    torch_xla.sync()
    assert sharding_of(out) == sharding_of(arrays["q"].grad) == sharding_of(arrays["q"])
    found = {"out": out, "lse": lse} | {learned: arrays[learned].grad for learned in case.differentiated}
    cases.compare(case, {name: x.detach().cpu().numpy() for name, x in found.items()}, how.get("order"))


def test_views_keep_the_sequence_sharded():
    """Embed, reshape, shard the sequence, reshape, attend with ids that were just computed, reshape back."""
    generator = torch.Generator().manual_seed(0)
    table, words = torch.randn(8, 12, generator=generator), torch.randint(8, (2, 32), generator=generator)

    def model(table, words, attend, shard):
        x = shard(table.index_select(0, words.view(-1)).view(2, 32, 12)).view(2, 32, 12).view(2, 32, 3, 4)
        out = attend(x, x, x, mask=masks.documents((words == 0).long().cumsum(1)) & masks.causal(), layout="bshd")
        out = out.reshape(2, 32, 12)
        out.square().sum().backward()
        return out, table.grad

    def sharded_attention(*arrays, **options):
        return attnloom.attention(*arrays, **options, parallel=Parallel(batch="x", sequence="y"))

    def shard(x):
        return spmd.mark_sharding_with_gradients(x, MESH, ("x", "y", None))

    found = model(table.to("xla").requires_grad_(), words.to("xla"), sharded_attention, shard)
    torch_xla.sync()
    wanted = model(table.requires_grad_(), words, lambda *x, **options: oracle.attention(*x, **options)[0], lambda x: x)
    torch.testing.assert_close([x.cpu() for x in found], wanted, atol=1e-4, rtol=1e-4)
    assert sharding_of(found[0]) == "{devices=[2,4,1"


def test_takes_what_mark_sharding_returns():
    q = torch.randn(2, 4, 16, 8, generator=torch.Generator().manual_seed(0))
    marked = spmd.mark_sharding(q.to("xla"), MESH, ("x", "y", None, None))
    out = attnloom.attention(marked, marked, marked, parallel=Parallel(batch="x", heads="y"))
    torch.testing.assert_close(out.cpu(), oracle.attention(q, q, q)[0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "must name the mesh axes"),
        ({"parallel": Parallel(batch="z")}, ValueError, r"from \('x', 'y'\), but names \['z'\]"),
        ({"parallel": Parallel(sequence="y")}, ValueError, "30 queries do not divide .* mesh axis 'y'"),
        ({"parallel": Parallel(batch="x"), "backend": "cpu"}, attnloom.UnsupportedError, "torch_xla"),
    ],
)
def test_what_cannot_be_sharded_raises(options, error, message):
    q = torch.ones(2, 4, 30, 8).to("xla")
    with pytest.raises(error, match=message):
        attnloom.attention(q, q, q, **options)
