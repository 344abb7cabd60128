"""DTensors on gloo processes, against the dense result of one device. The checks run on every rank."""

import datetime
import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils.checkpoint import checkpoint

import attnloom
from attnloom import Parallel, masks, scores
from attnloom.backends.cpu import prepare as prepare_on_cpu
from tests.conformance import test_cases
from tests.conformance.cases import CASES
from tests.conformance.targets import differentiate
from tests.sharding import cases
from tests.sharding.cases import AT_END, BIASED, CAUSAL, EVERYTHING, LATE_START, PACKED, PADDED, STRIPES, WINDOW
from tests.sharding.workers import Workers, on
from tests.support import sample


def join(rank, count, path, backend="gloo"):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(backend, store=dist.FileStore(path, count), rank=rank, world_size=count, timeout=timeout)


@pytest.fixture(scope="module")
def groups():
    by_count = {count: Workers(count, join) for count in (2, 4)}
    yield by_count
    for workers in by_count.values():
        workers.stop()


@functools.cache
def mesh_of(*shape, device="cpu"):
    return init_device_mesh(device, shape, mesh_dim_names=tuple("xyz"[: len(shape)]))


def put(array, mesh, letters, axes="bhsd"):
    """There is a letter for each mesh axis: that of the array's axis which it splits, or any other to replicate."""
    placements = [Shard(axes.index(letter)) if letter in axes else Replicate() for letter in letters]
    return distribute_tensor(torch.as_tensor(array), mesh, placements, src_data_rank=None)


def whole(array):
    """Gathered on the CPU, since DTensor's own collectives crash under gloo on a GPU."""
    if isinstance(array, DTensor):
        like = {"shape": array.shape, "stride": array.stride()}
        mesh = mesh_of(*array.device_mesh.shape) if array.is_cuda else array.device_mesh
        array = DTensor.from_local(array.to_local().cpu(), mesh, array.placements, **like).full_tensor()
    return array.detach().cpu().double().numpy()


def same_as_one_device(case, shape, letters, how):
    mesh, order = mesh_of(*shape, device=how.get("device", "cpu")), None
    if how.get("balanced"):
        order = case.order(shape[letters.index("s")])
        assert (order != np.arange(case.length)).any()
    dtype = how.get("dtype", torch.float64)
    arrays = {name: torch.tensor(x).to(mesh.device_type) for name, x in case.reordered(case.arrays(), order).items()}
    arrays |= {name: arrays[name].to(dtype) for name in "qkv"}
    for name in ("q", "k", "v", "d_out", "d_lse"):
        arrays[name] = put(arrays[name], mesh, how.get("kv", letters) if name in "kv" else letters, case.layout)
    if how.get("sharded_captures"):
        for name, axes in {"ids": "bs", "slopes": "h", "sinks": "h", "bias": "bhs"}.items():
            arrays[name] = put(arrays[name], mesh, letters, axes)
    for name in case.differentiated:
        arrays[name].requires_grad_()
    parallel = Parallel(order=order, exchange=how.get("exchange", "blocks")) if how else None

    def attend(*qkv):
        return attnloom.attention(*qkv, layout=case.layout, return_lse=True, parallel=parallel, **case.options(arrays))

    out, lse = how.get("wrap", lambda f: f)(attend)(arrays["q"], arrays["k"], arrays["v"])
    assert out.placements == lse.placements == arrays["q"].placements
    assert out.dtype == dtype
    cases.loss(
        torch, {name: x.to_local() for name, x in arrays.items() if "d_" in name}, *map(DTensor.to_local, (out, lse))
    ).backward()
    for name in case.differentiated:
        assert getattr(arrays[name].grad, "placements", None) == getattr(arrays[name], "placements", None)
    found = {"out": out, "lse": lse} | {name: arrays[name].grad for name in case.differentiated}
    tolerance = {torch.float64: 1e-6, torch.float32: 2e-5, torch.bfloat16: 3e-2}[dtype]
    cases.compare(case, {name: whole(x) for name, x in found.items()}, order, tolerance)


def recomputed(function):
    return functools.partial(checkpoint, function, use_reentrant=False)


def compiled(function):
    return torch.compile(function, backend="aot_eager")


UNEVEN = EVERYTHING.but(batch=3, heads=6, kv_heads=3, length=37)
GROUPED = EVERYTHING.but(heads=8, kv_heads=2)
BY_HEADS, BALANCED, CAPTURES = {"exchange": "heads"}, {"balanced": True}, {"sharded_captures": True}
SHARDINGS = {
    **{f"{x} on {n}": (EVERYTHING, (n,), x, {}) for n in (2, 4) for x in "bhs-"},
    **{f"uneven {x} on {n}": (UNEVEN, (n,), x, {}) for n in (2, 4) for x in "bhs"},
    **{f"{x} on a square": (UNEVEN.but(kv_heads=6), (2, 2), x, CAPTURES) for x in ("bh", "bs", "sh", "hh", "bb", "-s")},
    "three axes": (EVERYTHING.but(layout="bshd"), (1, 2, 2), "bsh", CAPTURES),
    "fewer tokens than ranks": (EVERYTHING.but(length=3), (4,), "s", {}),
    "few KV heads, sharded": (GROUPED, (4,), "h", {}),
    "few KV heads, replicated": (GROUPED, (4,), "h", {"kv": "-"}),
    "one KV head": (GROUPED.but(kv_heads=1), (2, 2), "hs", {"kv": "-s"}),
    "KV shared by the batch": (EVERYTHING.but(kv_batch=1), (2, 2), "bs", {"kv": "-s"}),
    "KV replicated": (UNEVEN, (2, 2), "bs", {"kv": "--"}),
    "only KV sharded": (AT_END.but(length=1), (2, 2), "h-", {"kv": "hs"}),
    "only KV sharded, empty rows": (LATE_START, (4,), "-", {"kv": "s"}),
    "more keys than queries": (AT_END, (4,), "s", {}),
    "ranks that see nothing": (LATE_START, (4,), "s", {}),
    "scattered blocks": (STRIPES.but(length=70), (4,), "s", {}),
    "window": (WINDOW, (4,), "s", {}),
    "sharded bias": (BIASED.but(length=37), (2, 2), "hs", CAPTURES),
    "plain bias": (BIASED, (2, 2), "bs", {}),
    "by heads on 2": (EVERYTHING, (2,), "s", BY_HEADS),
    "by heads, uneven": (UNEVEN.but(layout="bshd"), (4,), "s", BY_HEADS),
    "by heads, few KV heads": (GROUPED, (2, 2), "hs", BY_HEADS | CAPTURES),
    "by heads, ranks with none": (EVERYTHING.but(heads=1, kv_heads=1), (2, 2), "sh", BY_HEADS | {"kv": "s-"}),
    "by heads, balanced": (EVERYTHING, (4,), "s", BY_HEADS | BALANCED),
    "balanced on 2": (EVERYTHING, (2,), "s", BALANCED),
    "balanced, uneven": (UNEVEN, (4,), "s", BALANCED | CAPTURES),
    "balanced, KV replicated": (BIASED, (4,), "s", BALANCED | {"kv": "-"}),
    "cpu kernels": (UNEVEN.but(length=600, batch=1), (2, 2), "hs", {"dtype": torch.float32}),
    "cpu kernels, balanced": (PACKED.but(length=1100, layout="bshd"), (2,), "s", BALANCED | {"dtype": torch.bfloat16}),
    "huge bias": (PADDED.but(length=37), (4,), "s", {"dtype": torch.float32}),
    "huge bias, only KV sharded": (PADDED.but(length=37), (4,), "-", {"kv": "s", "dtype": torch.float32}),
    "checkpointed": (EVERYTHING, (2,), "s", {"wrap": recomputed}),
    "compiled": (PACKED, (2,), "s", {"wrap": compiled}),
}


@pytest.mark.sampled(0.4)
@pytest.mark.parametrize("name", SHARDINGS)
def test_same_as_one_device(groups, name):
    groups[np.prod(SHARDINGS[name][1])].run(same_as_one_device, *SHARDINGS[name])


def conforms(name):
    case, mesh = next(case for case in CASES if case.name == name), mesh_of(dist.get_world_size())

    def attend(a):
        by_tokens = [Shard(case.layout.index("s"))]
        qkv = (DTensor.from_local(x, mesh).redistribute(placements=by_tokens) for x in (a.q, a.k, a.v))
        results = attnloom.attention(*qkv, **case.options(a, torch), layout=case.layout, return_lse=True)
        return [x.full_tensor() for x in results]

    test_cases.check(case, differentiate(attend, *case.arrays()))


@pytest.mark.parametrize("case", sample(CASES, 4, "sharded"), ids=lambda case: case.name)
def test_conforms(groups, case):
    groups[2].run(conforms, case.name)


def qkv(letters="s", length=32, mesh=None):
    arrays = CAUSAL.but(length=length).arrays()
    return [put(arrays[name], mesh or mesh_of(dist.get_world_size()), letters).requires_grad_() for name in "qkv"]


@on(2, 4)
def views_keep_the_sequence_sharded():
    """Embed, reshape, shard the sequence, reshape into heads, attend with ids that were just computed, reshape back."""
    mesh, generator = mesh_of(dist.get_world_size()), torch.Generator().manual_seed(0)
    table, words = torch.randn(8, 12, generator=generator).double(), torch.randint(8, (2, 32), generator=generator)

    def model(table, words, shard):
        x = shard(torch.nn.functional.embedding(words.view(-1), table).view(2, 32, 12)).view(2, 32, 12)
        heads = x.view(2, 32, 3, 4).transpose(1, 2)
        mask = masks.documents(shard((words == 0).cumsum(1)) + 1) & masks.causal()
        return attnloom.attention(heads, heads, heads, mask=mask).transpose(1, 2).reshape(2, 32, 12)

    sharded = put(table, mesh, "-").requires_grad_()
    found = model(sharded, put(words, mesh, "-"), lambda x: x.redistribute(placements=[Shard(1)]))
    wanted = model(table.requires_grad_(), words, lambda x: x)
    assert found.placements == (Shard(1),)
    found.full_tensor().square().sum().backward()
    wanted.square().sum().backward()
    torch.testing.assert_close((found.full_tensor(), sharded.grad.full_tensor()), (wanted, table.grad))


@on(4)
def batch_and_heads_communicate_nothing():
    arrays = qkv("bh", mesh=mesh_of(2, 2))
    with CommDebugMode() as mode:
        attnloom.attention(*arrays, mask=masks.causal()).to_local().sum().backward()
    assert mode.get_total_counts() == 0


@on(4)
def only_needed_blocks_travel():
    arrays, rank = qkv(length=256), dist.get_rank()
    ids = (torch.arange(256) >= 120).long()
    from_each = {  # the tokens that come from each other rank; a block is 8
        masks.causal(): dict.fromkeys(range(rank), 64),
        masks.sliding_window(12): {rank - 1: 16} if rank else {},
        masks.documents(ids).frozen() & masks.causal(): [{}, {0: 64}, {1: 8}, {1: 8, 2: 64}][rank],
        masks.documents(ids).frozen(): [{1: 56}, {0: 64, 2: 64, 3: 64}, {1: 8, 3: 64}, {1: 8, 2: 64}][rank],
        masks.dense(torch.eye(256, dtype=torch.bool).flip(0)): {3 - rank: 64},
    }
    for mask, wanted in from_each.items():
        with mock.patch.object(dist, "batch_isend_irecv", wraps=dist.batch_isend_irecv) as post:
            attnloom.attention(*arrays, mask=mask)
        rounds = [[op for op in call.args[0] if op.op is dist.irecv] for call in post.call_args_list]
        assert {op.group_peer: op.tensor.shape[2] for ops in rounds for op in ops} == wanted
        assert all(len(ops) <= 2 for ops in rounds)


@on(4)
def ranks_share_their_kernels():
    with mock.patch("attnloom.backends.cpu.prepare", wraps=prepare_on_cpu) as prepare:
        attnloom.attention(*(x.detach().float() for x in qkv(length=52)), mask=masks.causal())
    variants = {call.args[0].variant for call in prepare.call_args_list}
    assert len(variants) == 1
    everyone = [None] * 4
    dist.all_gather_object(everyone, variants.pop())
    assert len(set(everyone)) == 1


@on(2)
def drawn_seeds_are_the_first_rank_s():
    arrays = qkv()
    torch.manual_seed(dist.get_rank())
    found = attnloom.attention(*arrays, dropout=0.5).full_tensor()
    torch.manual_seed(0)
    torch.testing.assert_close(found, attnloom.attention(*(x.full_tensor() for x in arrays), dropout=0.5))


@on(2)
def takes_the_results_of_collectives_under_way():
    arrays = qkv("h")
    moved = [x.redistribute(placements=[Shard(2)], async_op=True) for x in arrays]
    found = attnloom.attention(*moved, mask=masks.causal()).redistribute(placements=[Shard(1)], async_op=True)
    wanted = attnloom.attention(*arrays, mask=masks.causal())
    gradients = [torch.autograd.grad(out.to_local().square().sum(), arrays) for out in (found, wanted)]
    torch.testing.assert_close(*([whole(x) for x in some] for some in gradients))


@on(4)
def pages_stay_on_their_heads():
    mesh = mesh_of(2, 2)
    for kv_heads, pools, scales in (4, "hh", "hh"), (4, "hh", "--"), (2, "--", "--"):
        arrays = {name: torch.tensor(x) for name, x in cases.paged_arrays(kv_heads).items()}
        wanted = cases.paged(arrays)
        arrays |= {name: put(arrays[name], mesh, pools, "psh") for name in "kv"}
        arrays |= {"q": put(arrays["q"], mesh, "hh", "th"), "k_scale": put(arrays["k_scale"], mesh, scales, "psh")}
        with CommDebugMode() as mode:
            found = cases.paged(arrays)
        assert not any("gather" in str(op) or "all_to_all" in str(op) for op in mode.get_comm_counts())
        assert found.placements == (Shard(1), Shard(1))
        torch.testing.assert_close(found.full_tensor(), wanted)
    with pytest.raises(ValueError, match="shards of the heads"):
        cases.paged(arrays | {name: put(arrays[name].full_tensor(), mesh, "s-", "psh") for name in "kv"})


@on(2)
def no_tokens():
    q, k, v = qkv()
    empty = [put(torch.zeros(2, 4, 0, x.shape[3], dtype=x.dtype), q.device_mesh, "s") for x in (q, k, v)]
    for parallel in (None, Parallel(exchange="heads")):
        assert attnloom.attention(empty[0], k, v, parallel=parallel).shape == (2, 4, 0, 6)
        assert not attnloom.attention(q, *empty[1:], parallel=parallel).full_tensor().any()


@on(2, 4)
def ranks_that_disagree_raise():
    mesh, is_last = mesh_of(dist.get_world_size()), dist.get_rank() == dist.get_world_size() - 1

    def wrap(local_shape, **options):
        return DTensor.from_local(torch.ones(local_shape), mesh, [Shard(2)], **options)

    usual, longer, wider = wrap((1, 2, 4, 8)), wrap((1, 2, 4 + is_last, 8)), wrap((1, 2, 4, 8 + is_last))
    miscut = wrap((1, 2, 4 - is_last, 8), shape=usual.shape, stride=usual.stride())
    order = np.roll(np.arange(usual.shape[2]), is_last)
    for q, k, parallel, detail in [
        (longer, longer, None, f"rank {mesh.size() - 1}: q .1, 2, {5 * mesh.size()}, 8"),
        (usual, wider, None, "same head dim"),
        (miscut, miscut, None, "must have shape"),
        (usual, usual, Parallel(order=order), "order"),
        (usual, usual, Parallel(exchange="heads") if is_last else None, "heads"),
    ]:
        with pytest.raises(ValueError, match=f"(?s)ranks disagree.*{detail}"):
            attnloom.attention(q, k, k, parallel=parallel)


@on(4)
def what_cannot_be_sharded_raises():
    mesh = mesh_of(2, 2)
    q, k, v = qkv("bs", mesh=mesh)
    partial = DTensor.from_local(q.to_local(), mesh, [Shard(0), Partial()])
    descending = DeviceMesh("cpu", [[1, 0], [3, 2]])
    by_keys = put(torch.zeros(32, 32), mesh, "-k", "qk")
    for arrays, options, error, message in [
        (qkv("bd", mesh=mesh), {}, ValueError, r"head dim \(axis 3\) sharded over mesh axis 'y'"),
        (qkv("ss", mesh=mesh), {}, ValueError, "mesh axes 'x' and 'y'"),
        ([partial] * 3, {}, ValueError, "Partial.* on mesh axis 'y'"),
        ([q, *qkv("bh", mesh=mesh)[1:]], {}, ValueError, "heads sharded over mesh axis 'y'"),
        ([q, k, qkv("b-", mesh=mesh)[2]], {}, ValueError, "but v has"),
        ([q, k, v], {"score": scores.bias(by_keys)}, ValueError, "axis 1 sharded over mesh axis 'y'"),
        ([q, *qkv()[1:]], {}, ValueError, "one mesh"),
        ([q, k.full_tensor(), v], {}, TypeError, "k is a plain tensor"),
        ([q.full_tensor(), k, v], {}, TypeError, "q is a plain tensor"),
        (qkv("-s", mesh=descending), {}, ValueError, "do not ascend"),
        ([q, k, v], {"invariant": True}, ValueError, "sequence sharded over mesh axis 'y'"),
        ([q, k, v], {"parallel": Parallel(sequence="y")}, ValueError, "Leave the names out"),
        ([q, k, v], {"parallel": Parallel(order=np.arange(16))}, ValueError, "order has 16 tokens"),
        ([q, k, v], {"mask": masks.documents(torch.zeros(2, 16, dtype=torch.int32))}, IndexError, "from 0 to 31"),
    ]:
        with pytest.raises(error, match=message):
            attnloom.attention(*arrays, **options)


class Sloped(torch.nn.Linear):
    """Its score is built in `forward`, where FSDP has gathered the parameter."""

    def forward(self, x):
        q = super().forward(x)
        return attnloom.attention(q, q, x, mask=masks.causal(), score=scores.alibi(self.bias))


@on(2)
def fsdp():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain, sharded, x = Sloped(4, 4), Sloped(4, 4), torch.randn(2, 4, 9, 4)
    sharded.load_state_dict(plain.state_dict())
    fully_shard(sharded, mesh=mesh_of(2))
    plain(x).square().mean().backward()
    sharded(x[dist.get_rank(), None]).square().mean().backward()
    for got, expected in zip(sharded.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(got.grad.full_tensor(), expected.grad)
