"""The conformance cases. Where a case uses stock variants, `reference` says the same in separately written formulas."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from attnloom import index, masks, scores

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@dataclass(frozen=True)
class Case:
    name: str
    options: Callable = lambda a, xp: {}  # (arrays, torch or jax.numpy) -> keyword arguments
    reference: Callable | None = None  # the same for the oracle, if that differs
    captures: Callable = lambda case: {}  # further arrays; those of floats get gradients
    lengths: tuple = (200, 200)
    heads: tuple = (2, 2)
    dims: tuple = (64, 64)
    batches: tuple = (2, 2)
    dtype: torch.dtype = BF16
    layout: str = "bhsd"
    spread: float = 1.0
    is_required: bool = True  # if not, a back end may refuse it
    lse_slack: float = 0.0  # on a GPU, whose tanh for 16-bit inputs is off by 2**-11 of the cap

    def arrays(self):
        torch.manual_seed(0)

        def normal(side, dim):
            middle = (self.heads[side], self.lengths[side])
            return torch.randn(self.batches[side], *(middle if self.layout == "bhsd" else middle[::-1]), dim)

        q, k, v = normal(0, self.dims[0]) * self.spread, normal(1, self.dims[0]) * self.spread, normal(1, self.dims[1])
        cotangents = {"out": normal(0, self.dims[1]).to(self.dtype), "lse": normal(0, 1)[..., 0]}
        return {"q": q.to(self.dtype), "k": k.to(self.dtype), "v": v.to(self.dtype), **self.captures(self)}, cotangents


def document_ids(batch, length, mean=60, dtype=torch.int64):
    """Runs of equal ids, labelled in no order."""
    runs = (torch.rand(batch, length) < 1 / mean).cumsum(1)
    return torch.randperm(length + 1)[runs].to(dtype)


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def _packed(case):
    ids = document_ids(case.batches[0], case.lengths[0])
    ids[0, -30:] = ids[-1, :7] = -1
    return {"ids": ids}


def _same_document(a):
    return lambda b, h, i, j: (a.ids[b, i] == a.ids[b, j]) & (a.ids[b, i] >= 0) & (i >= j)


def _segments(case):
    """Positions and segment ids of their own for each side, the queries being spread over the keys' range."""
    q_len, kv_len = case.lengths
    q_at, kv_at = torch.linspace(kv_len - 1, 0, q_len).flip(0).long(), torch.arange(kv_len)
    edges = torch.tensor([[kv_len // 3], [kv_len // 2]])
    sides = {"q": q_at, "kv": kv_at}
    segments = {f"{side}_ids": (at >= edges).int() for side, at in sides.items()}
    return segments | {f"{side}_at": (at - edges * (at >= edges)).int() for side, at in sides.items()}


def _neighbours(shape, kernel):
    def mask(b, h, i, j):
        cells = torch.cartesian_prod(*map(torch.arange, shape))
        half = torch.tensor(kernel) // 2
        centre = torch.minimum(torch.maximum(cells, half), torch.tensor(shape) - 1 - half)
        return ((centre[i] - cells[j]).abs() <= half).all(-1)

    return mask


def _ancestors(parents, first):
    visible = torch.zeros(*parents.shape, first + parents.shape[1] + 4, dtype=torch.bool)
    visible[..., :first] = True
    for b, row in enumerate(parents.tolist()):
        for node in range(len(row)):
            above = node
            while above >= 0:
                visible[b, node, first + above], above = True, row[above]
    return lambda b, h, i, j: visible[b, i - first, j]


def _every_float_operation(a, xp):
    def score(s, b, h, i, j):
        wave = xp.sin(s) * xp.cos(0.1 * (i - j)) + xp.tan(xp.tanh(s) / 2) + xp.floor((i + j) / 7) % 2
        soft = xp.log(1 + xp.exp(-abs(s))) + xp.exp2(xp.minimum(s, a.gain[h])) - xp.log2(2 + s * s) + xp.sqrt(1 + s**2)
        return xp.where(s > 0, wave, soft) + (2 + abs(s)) ** a.gain[h] / 4

    return {"score": score}


def _integer_mask(b, h, i, j):
    big = (i * 4_000_037 + 1) * (j * 1_000_003 - 7) * 1021
    return ((i - j) % (h + 2) == 0) ^ ((j - i) // 48 % 2 == 0) | ((big >> 40) & 7 == (1 << h)) & ~(i & j == 0)


MASKS = [
    Case("dense"),
    Case("causal", lambda a, xp: {"mask": masks.causal()}, lambda a: {"mask": causal}, lengths=(333, 333)),
    Case("causal-f32", lambda a, xp: {"mask": causal}, dtype=F32),
    Case("causal-f16-d128", lambda a, xp: {"mask": causal}, dtype=F16, dims=(128, 128), layout="bshd"),
    Case("causal-f64", lambda a, xp: {"mask": causal}, dtype=F64),
    Case(
        "window",
        lambda a, xp: {"mask": masks.sliding_window(70)},
        lambda a: {"mask": lambda b, h, i, j: (j - i > -70) & (j <= i)},
        lengths=(520, 520),
        batches=(1, 1),
    ),
    Case(
        "band-empty-rows",
        lambda a, xp: {"mask": masks.band(-150, 180), "q_offset": 0},
        lambda a: {"mask": lambda b, h, i, j: (j - i >= 150) & (j - i <= 180)},
        lengths=(390, 300),
        batches=(1, 1),
        dims=(128, 128),
    ),
    Case(
        "documents",
        lambda a, xp: {"mask": masks.documents(a.ids) & masks.causal()},
        lambda a: {"mask": _same_document(a)},
        _packed,
        lengths=(450, 450),
    ),
    Case(
        "padding",
        lambda a, xp: {"mask": masks.padding(a.kv_lengths, a.q_lengths)},
        lambda a: {"mask": lambda b, h, i, j: (i < a.q_lengths[b]) & (j < a.kv_lengths[b])},
        lambda case: {"kv_lengths": torch.tensor([129, 0, 270]), "q_lengths": torch.tensor([140, 5, 64])},
        lengths=(140, 270),
        batches=(3, 3),
    ),
    Case(
        "prefix-lm-or-chunks",
        lambda a, xp: {"mask": masks.prefix_lm(a.prefix) | masks.chunked(48)},
        lambda a: {"mask": lambda b, h, i, j: (j <= i) | (j < a.prefix[b]) | (i - i % 48 == j - j % 48)},
        lambda case: {"prefix": torch.tensor([0, 131], dtype=torch.int32)},
    ),
    Case(
        "neighborhood",
        lambda a, xp: {"mask": masks.neighborhood((4, 7, 9), (3, 3, 5))},
        lambda a: {"mask": _neighbours((4, 7, 9), (3, 3, 5))},
        lengths=(252, 252),
        batches=(1, 1),
    ),
    Case(
        "tree",
        lambda a, xp: {"mask": masks.tree(a.parents), "q_offset": 250},
        lambda a: {"mask": _ancestors(a.parents, 250), "q_offset": 250},
        lambda case: {"parents": torch.tensor([[-1, 0, 0, 1, 1, 2, -1, 6, 5], [-1, 0, 1, 2, 3, 4, 5, 6, 7]])},
        lengths=(9, 263),
    ),
    Case(
        "blocks",
        lambda a, xp: {"mask": masks.blocks(a.visible, (100, 128))},
        lambda a: {"mask": lambda b, h, i, j: a.visible[h, i // 100, j // 128]},
        lambda case: {"visible": torch.rand(2, 3, 4) < 0.5},
        lengths=(270, 400),
        batches=(1, 1),
    ),
    Case(
        "dense-mask",
        lambda a, xp: {"mask": masks.dense(a.visible)},
        lambda a: {"mask": lambda b, h, i, j: a.visible},
        lambda case: {"visible": (torch.rand(2, 1, 150, 300) < 0.7).tril()},
        lengths=(150, 300),
    ),
    Case(
        "width-per-head",
        lambda a, xp: {"mask": lambda b, h, i, j: abs(i - j) < a.width[h]},
        captures=lambda case: {"width": torch.tensor([1, 20, 0, 150])},
        heads=(4, 2),
        lengths=(290, 290),
        batches=(1, 1),
    ),
    Case("integers", lambda a, xp: {"mask": _integer_mask}, is_required=False),
]

SCORES = [
    Case(
        "softcap",
        lambda a, xp: {"mask": causal, "score": scores.softcap(5.0)},
        lambda a: {"mask": causal, "score": lambda s, *_: 5 * torch.tanh(s / 5)},
        spread=3,
        lse_slack=5 * 2**-11,
    ),
    Case(
        "softcap-f32",
        lambda a, xp: {"score": scores.softcap(50)},
        lambda a: {"score": lambda s, *_: 50 * torch.tanh(s / 50)},
        dtype=F32,
        lengths=(70, 140),
    ),
    Case(
        "alibi",
        lambda a, xp: {"mask": causal, "score": scores.alibi(a.slopes)},
        lambda a: {"mask": causal, "score": lambda s, b, h, i, j: s + a.slopes[h] * (j - i)},
        lambda case: {"slopes": torch.tensor([0.5, 0.01])},
        dims=(128, 128),
    ),
    Case(
        "bias",
        lambda a, xp: {"score": scores.bias(a.bias)},
        lambda a: {"score": lambda s, *_: s + a.bias},
        lambda case: {"bias": torch.randn(2, 130, 150).masked_fill(torch.rand(130, 150) < 0.2, -math.inf).bfloat16()},
        lengths=(130, 150),
        is_required=False,
    ),
    Case(
        "relative-bias-then-softcap",
        lambda a, xp: {"score": [scores.relative_bias(a.table), scores.softcap(4.0)]},
        lambda a: {"score": lambda s, b, h, i, j: 4 * torch.tanh((s + a.table[h, (j - i).clamp(-9, 9) + 9]) / 4)},
        lambda case: {"table": torch.randn(4, 19)},
        heads=(4, 2),
        lse_slack=4 * 2**-11,
        batches=(1, 1),
        is_required=False,
    ),
    Case(
        "learned-scalar-and-per-token",
        lambda a, xp: {"mask": causal, "score": lambda s, b, h, i, j: s * a.gain + a.gate[b, h, i] - a.gate[b, h, j]},
        captures=lambda case: {"gain": torch.tensor(0.7), "gate": torch.randn(2, 2, 200)},
    ),
    Case(
        "nested-reads",
        lambda a, xp: {"score": lambda s, b, h, i, j: s + a.pair[a.kind[b][i]][a.kind[b, j]] + a.spot[i] @ a.spot[j]},
        lambda a: {"score": lambda s, b, h, i, j: s + a.pair[a.kind[b, i], a.kind[b, j]] + a.spot @ a.spot.T},
        lambda case: {"kind": torch.randint(-3, 3, (2, 90)), "pair": torch.randn(3, 3), "spot": torch.randn(90, 2)},
        lengths=(90, 90),
        dtype=F32,
        is_required=False,
    ),
    Case(
        "every-float-operation",
        _every_float_operation,
        captures=lambda case: {"gain": torch.tensor([0.5, -1.5])},
        lengths=(70, 70),
        dtype=F32,
        is_required=False,
    ),
    Case(
        "nan-where-hidden",
        lambda a, xp: {"mask": causal, "score": lambda s, b, h, i, j: s * xp.sqrt(1.0 * (i - j)) * a.gain[h]},
        lambda a: {"mask": causal, "score": lambda s, b, h, i, j: s * torch.sqrt(1.0 * abs(i - j)) * a.gain[h]},
        lambda case: {"gain": torch.tensor([0.1, -0.05])},
    ),
    Case("negative-scale", lambda a, xp: {"mask": causal, "scale": -0.2}, lengths=(70, 70)),
]

FEATURES = [
    Case("gqa", lambda a, xp: {"mask": causal, "scale": 0.1}, heads=(6, 2), layout="bshd", dims=(128, 128)),
    Case("shared-kv", heads=(3, 1), batches=(3, 1), lengths=(50, 170)),
    Case(
        "offsets",
        lambda a, xp: {"mask": causal, "q_offset": a.first, "kv_offset": 1000},
        captures=lambda case: {"first": torch.tensor([1200, 960])},
        lengths=(100, 300),
    ),
    Case(
        "index-and-position",
        lambda a, xp: {"mask": lambda b, h, i, j: (j <= i) & (a.reach[index(i)] > i - j), "q_offset": 60},
        lambda a: {"mask": lambda b, h, i, j: (j <= i) & (a.reach[i - 60] > i - j), "q_offset": 60},
        lambda case: {"reach": torch.randint(0, 90, (140,))},
        lengths=(140, 200),
    ),
    Case(
        "sinks",
        lambda a, xp: {"mask": lambda b, h, i, j: i > j + 3, "sinks": a.sinks},
        captures=lambda case: {"sinks": torch.tensor([2.0, -1.0, -math.inf, 9.0])},
        heads=(4, 2),
        layout="bshd",
    ),
    Case("dropout", lambda a, xp: {"mask": causal, "dropout": 0.3, "seed": 2**40 + 5, "q_offset": 7}, heads=(4, 2)),
    Case(
        "dropout-f32",
        lambda a, xp: {"dropout": 0.5, "seed": a.seed},
        captures=lambda case: {"seed": torch.tensor(3)},
        dtype=F32,
        lengths=(70, 130),
    ),
    Case(
        "few-queries",
        lambda a, xp: {"mask": masks.sliding_window(1000), "q_offset": 1097},
        lambda a: {"mask": lambda b, h, i, j: (j <= i) & (i - j < 1000), "q_offset": 1097},
        lengths=(3, 1100),
        heads=(6, 2),
        dims=(128, 128),
    ),
    *(
        Case(
            f"dims-{dim}-{v_dim}",
            lambda a, xp: {"mask": causal},
            dims=(dim, v_dim),
            dtype=dtype,
            lengths=(131, 131),
            batches=(1, 1),
        )
        for dim, v_dim, dtype in [
            (1, 1, F32),
            (7, 33, F16),
            (40, 40, BF16),
            (96, 96, BF16),
            (192, 128, BF16),
            (256, 256, F16),
            (576, 512, BF16),
            (200, 72, F32),
        ]
    ),
    *(Case(f"empty-{q_len}-{kv_len}", lengths=(q_len, kv_len)) for q_len, kv_len in [(0, 5), (5, 0)]),
    *(
        Case(
            f"length-{length}",
            lambda a, xp: {
                "mask": lambda b, h, i, j: abs(i - j) < 100,
                "score": lambda s, b, h, i, j: s + (j - i) / 64,
            },
            lengths=(length, length),
            batches=(1, 1),
            heads=(1, 1),
        )
        for length in (1, 129, 1025)
    ),
]

SEGMENTS = [
    Case(
        f"segments-{q_len}-{kv_len}",
        lambda a, xp: {"mask": masks.causal(a.q_at, a.kv_at) & masks.documents(a.q_ids, a.kv_ids)},
        lambda a: {"mask": lambda b, h, i, j: (a.q_at[b, i] >= a.kv_at[b, j]) & (a.q_ids[b, i] == a.kv_ids[b, j])},
        _segments,
        lengths=(q_len, kv_len),
        layout="bshd",
    )
    for q_len, kv_len in [
        (384, 384),
        (400, 400),
        (384, 256),
        (384, 300),
        (400, 256),
        (400, 300),
        (1, 256),
        (1, 300),
        (256, 1),
        (300, 1),
        (1, 3),
    ]
]

CASES = [*MASKS, *SCORES, *FEATURES, *SEGMENTS]
