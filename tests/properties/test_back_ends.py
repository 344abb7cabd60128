"""Every back end against the oracle, on random expressions and on random shapes, strides and dtypes."""

import random

import torch

import attnloom
from attnloom import masks, scores
from tests import oracle
from tests.conformance.cases import BF16, F16, F32, document_ids
from tests.conformance.targets import differentiate
from tests.properties.expressions import Sample


def compare(target, arrays, options, reference, dtype, label):
    def dense(a):
        return oracle.attention(a.q, a.k, a.v, **reference(a))

    def ours(a):
        return attnloom.attention(a.q, a.k, a.v, **options(a), return_lse=True, backend=target.backend)

    rows = arrays["q"].shape[:3]
    cotangents = {"out": torch.randn(*rows, arrays["v"].shape[3]).to(dtype), "lse": torch.randn(rows)}
    on_cpu = {name: x.cpu() for name, x in arrays.items()}
    truth = differentiate(
        dense, {name: x.double() if x.is_floating_point() else x for name, x in on_cpu.items()}, cotangents
    )
    plain, got = differentiate(dense, on_cpu, cotangents), differentiate(ours, arrays, cotangents)
    for name in truth:
        oracle.assert_as_good_as_plain(f"{name} of {label}", got[name], truth[name], plain[name], dtype)


def test_emitters_agree_with_the_functions(torch_target, seeds):
    """With one-hot values the output is the matrix of weights, so every pair's mask and score is seen."""
    dtype = F16 if torch_target.backend == "hopper" else F32
    for seed in seeds(4):
        torch.manual_seed(seed)
        sample = Sample(seed, 200)
        mask, score = sample.grow("b", 3), ("fadd", ("argument", "s"), sample.grow("f", 3))
        qkv = {"q": torch.randn(2, 2, 150, 64), "k": torch.randn(2, 2, 192, 64), "v": torch.eye(64).repeat(2, 2, 3, 1)}
        arrays = {name: x.to(dtype) for name, x in qkv.items()} | sample.arrays

        def options(a, is_traced, sample=sample, trees=(mask, score)):
            mask, score = (sample.function(tree, a, is_traced) for tree in trees)
            return {"mask": mask, "score": score, "q_offset": 21}

        arrays = {name: x.to(torch_target.device) for name, x in arrays.items()}
        compare(
            torch_target, arrays, lambda a: options(a, True), lambda a: options(a, False), dtype, (seed, mask, score)
        )


def strided(rng, shape, dtype, device):
    """A view with gaps, with its outer axes in any order in memory."""
    order = [*rng.sample(range(3), 3), 3]
    gaps = [rng.choice([0, 0, 1]) for _ in range(3)] + [rng.choice([0, 0, 8, 3])]
    storage = torch.randn([shape[axis] + gaps[axis] for axis in order]).to(device, dtype)
    return storage.permute([order.index(axis) for axis in range(4)])[tuple(slice(gap, None) for gap in gaps)]


def variants(rng):
    """Pairs of keyword arguments, for the library and for the oracle."""
    size = rng.choice([1, 5, 64, 100, 129])
    return [
        (lambda a: {}, lambda a: {}),
        (
            lambda a: {"mask": masks.sliding_window(size), "sinks": a.per_head},
            lambda a: {"mask": lambda b, h, i, j: (j <= i) & (j > i - size), "sinks": a.per_head},
        ),
        (
            lambda a: {"mask": masks.documents(a.q_ids, a.kv_ids), "score": scores.softcap(4.0)},
            lambda a: {"mask": lambda *_: a.q_ids[:, None] == a.kv_ids, "score": lambda s, *_: 4 * torch.tanh(s / 4)},
        ),
    ]


def test_shapes_strides_and_dtypes(torch_target, seeds):
    is_hopper, is_slow = torch_target.backend == "hopper", torch_target.backend in ("triton", "hopper")
    kinds = [(BF16, 64, 64), (F16, 128, 128)] if is_hopper else [(BF16, 64, 64), (F32, 24, 40), (F16, 19, 3)]
    for seed in seeds(6 if is_slow else 24):
        torch.manual_seed(seed)
        rng = random.Random(seed)
        dtype, dim, v_dim = rng.choice(kinds)
        batch, kv_heads, group = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, 1, 2, 3])
        q_len, kv_len = (
            rng.choice([rng.randint(1, 20), rng.randint(1, 300), 64 * rng.randint(1, 4) + rng.randint(-1, 1)])
            for _ in "qk"
        )
        layout, kv_batch = rng.choice(["bhsd", "bshd"]), rng.choice([batch, batch, 1])
        shapes = {
            "q": (batch, kv_heads * group, q_len, dim),
            "k": (kv_batch, kv_heads, kv_len, dim),
            "v": (kv_batch, kv_heads, kv_len, v_dim),
        }
        arrays = {name: strided(rng, shape, dtype, torch_target.device) for name, shape in shapes.items()}
        arrays = {name: x.transpose(1, 2) if layout == "bshd" else x for name, x in arrays.items()}
        ids = document_ids(1, q_len + kv_len)[0]
        more = {"per_head": torch.randn(kv_heads * group), "q_ids": ids[:q_len], "kv_ids": ids[q_len // 2 :][:kv_len]}
        arrays |= {name: x.to(torch_target.device) for name, x in more.items()}
        shared = {"layout": layout, "q_offset": rng.choice([0, kv_len - q_len])}
        options, reference = (lambda a, own=own, shared=shared: own(a) | shared for own in rng.choice(variants(rng)))
        try:
            compare(torch_target, arrays, options, reference, dtype, seed)
        except attnloom.UnsupportedError:
            assert is_hopper, "only hopper, whose copies need aligned rows, may refuse"
