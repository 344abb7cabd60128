"""Every back end that reads pages, against dense float64 attention on each request."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest
import torch

from attnloom import masks, scores
from tests.conformance.targets import TorchTarget
from tests.gpu.support import needs_gpu
from tests.paged.batches import Batch, check, moved, noise, run, window

F8, I8, BF16 = torch.float8_e4m3fn, torch.int8, torch.bfloat16
DECODE = Batch((70, 1, 0, 16, 33))
MIXED = Batch((150, 40, 9, 0, 77, 20), (1, 4, 0, 0, 70, 20), spare_rows=3)


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


@dataclass(frozen=True)
class Case:
    name: str
    batch: Batch
    options: Callable = lambda a: {"mask": causal}
    captures: dict = field(default_factory=dict)
    reference: Callable | None = None  # the same options, written without the library
    is_interpreted: bool = False  # whether it is among the few that Triton's interpreter has time for


def by_trees(parents, batch):
    """Walks up from each node."""
    visible = torch.zeros(len(parents), max(batch.kv_lengths), max(batch.kv_lengths), dtype=torch.bool)
    for request, (length, count) in enumerate(zip(batch.kv_lengths, batch.q_lengths, strict=True)):
        first = length - count
        visible[request, :, :first] = True
        for query in range(count):
            node = query
            while node >= 0:
                visible[request, first + query, first + node] = True
                node = parents[request][node]
    return lambda a: {"mask": lambda b, h, q_idx, kv_idx: visible[b, q_idx, kv_idx]}


TREES = Batch((50, 37, 21, 44), (5, 1, 4, 20))
PARENTS = [[*tree, *[-1] * (20 - len(tree))] for tree in ([-1, 0, 0, 1, 2], [-1], [-1, -1, 1, 0], range(-1, 19))]
IDS = torch.arange(160) // torch.tensor([[23], [7], [1], [1], [30], [160]])

CASES = [
    Case("one-token", DECODE, is_interpreted=True),
    Case("no-mask", DECODE, lambda a: {"mask": None}),
    Case("mixed", MIXED, is_interpreted=True),
    Case("mixed-no-mask", MIXED, lambda a: {"mask": None}),
    Case("more-queries-than-keys", Batch((3, 0, 20), (5, 2, 40))),
    *(Case(f"page-size-{size}", replace(MIXED, page_size=size), is_interpreted=size == 5) for size in (1, 5, 256)),
    Case("contiguous", replace(MIXED, page_size=None), is_interpreted=True),
    Case("shared-pages", Batch((70, 33, 32), (1, 2, 30), shared=2)),
    Case("head-major-int64", replace(MIXED, is_head_major=True, index_dtype=torch.int64)),
    *(Case(f"group-{n}", replace(DECODE, heads=(2 * n, 2)), is_interpreted=n == 3) for n in (1, 3, 5, 7, 16)),
    Case("mixed-group-7", replace(MIXED, heads=(7, 1))),
    Case("many-heads", replace(DECODE, heads=(22, 11))),
    Case("bfloat16", replace(MIXED, dtype=BF16, heads=(8, 2), dims=(128, 128))),
    Case("float16", replace(MIXED, dtype=torch.float16, dims=(64, 64)), is_interpreted=True),
    Case("odd-dims", replace(MIXED, dtype=BF16, dims=(41, 7))),
    Case("dim-1", replace(DECODE, dims=(1, 1))),
    Case("latent", Batch((70, 33, 40), (1, 2, 9), heads=(16, 1), dims=(576, 512), dtype=BF16, is_latent=True)),
    Case("long-context", Batch((5000, 3, 2049), page_size=64)),
    Case("long-speculation", Batch((4100, 700), (3, 2)), lambda a: {"mask": window(2500)}),
    Case("float8-per-tensor", replace(MIXED, dtype=BF16, stored=F8, scales="tensor", dims=(128, 128))),
    Case("float8-per-token", replace(MIXED, stored=F8, scales="token", dims=(72, 40)), is_interpreted=True),
    Case("float8-by-number", replace(DECODE, dtype=torch.float16, stored=F8, scales="number")),
    Case("int8-per-head", replace(MIXED, dtype=BF16, stored=I8, scales="head", dims=(64, 64))),
    Case("int8-per-token", replace(DECODE, stored=I8, scales="token"), is_interpreted=True),
    Case("scaled-bfloat16", replace(MIXED, dtype=BF16, scales="number")),
    Case(
        "quantised-softcap",
        replace(DECODE, stored=F8, scales="head"),
        lambda a: {"mask": None, "score": lambda score, *_: torch.tanh(score)},
    ),
    Case("window", MIXED, lambda a: {"mask": masks.sliding_window(21)}, reference=lambda a: {"mask": window(21)}),
    Case(
        "window-by-head",
        MIXED,
        lambda a: {"mask": lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx < a.widths[h])},
        {"widths": torch.tensor([0, 100, 17, 1])},
        is_interpreted=True,
    ),
    Case(
        "trees",
        TREES,
        lambda a: {"mask": masks.tree(a.parents)},
        {"parents": torch.tensor(PARENTS)},
        by_trees(PARENTS, TREES),
        is_interpreted=True,
    ),
    Case(
        "documents",
        MIXED,
        lambda a: {"mask": masks.documents(a.ids) & masks.causal()},
        {"ids": IDS},
        lambda a: {"mask": lambda b, h, q_idx, kv_idx: (IDS[b, q_idx] == IDS[b, kv_idx]) & (kv_idx <= q_idx)},
    ),
    Case(
        "alibi-softcap-sinks",
        MIXED,
        lambda a: {"mask": causal, "score": [scores.alibi(a.slopes), scores.softcap(3.0)], "sinks": a.sinks},
        {"slopes": 0.5 ** torch.arange(3, 7), "sinks": torch.tensor([0.5, -torch.inf, 4.0, -2.0])},
        lambda a: {
            "mask": causal,
            "score": lambda s, b, h, q_idx, kv_idx: 3 * torch.tanh((s - a.slopes[h] * abs(kv_idx - q_idx)) / 3),
            "sinks": a.sinks,
        },
        is_interpreted=True,
    ),
    Case("long-context-sinks", Batch((3000, 0)), lambda a: {"mask": None, "sinks": a.sinks}, {"sinks": noise(4) + 7}),
    Case(
        "captured-bias",
        MIXED,
        lambda a: {"mask": None, "score": lambda s, b, h, q_idx, kv_idx: s + a.bias[b, h, q_idx, kv_idx]},
        {"bias": noise(6, 4, 150, 150).where(noise(150, 150) < 1, -torch.inf)},
    ),
    Case(
        "nan-score-on-hidden-pairs",
        MIXED,
        lambda a: {"mask": causal, "score": lambda s, b, h, q_idx, kv_idx: s + torch.log(q_idx - kv_idx + 1.0)},
    ),
    Case(
        "lowest-finite-bias",
        MIXED,
        lambda a: {"mask": causal, "score": lambda s, b, h, q_idx, kv_idx: s * 0 + torch.finfo(torch.float32).min},
    ),
    Case(
        "offsets",
        MIXED,
        lambda a: {"mask": window(30), "q_offset": a.first, "kv_offset": 5, "scale": -0.2},
        {"first": torch.tensor([100, 0, 0, 0, 3, 60])},
    ),
    Case(
        "evicted-prefix",
        MIXED,
        lambda a: {"mask": lambda b, h, q_idx, kv_idx: q_idx // 24 == kv_idx // 24, "kv_offset": a.first},
        {"first": torch.tensor([1000, 0, 5, 5, 2**33, 7])},
    ),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_the_oracle(target, case):
    if (target.backend, target.device) == ("triton", "cpu") and not case.is_interpreted:
        pytest.skip("needs a GPU; a sample of the cases runs in the interpreter")
    arrays = case.batch.arrays()
    got = run(target, arrays, case.options, case.captures)
    check(got, arrays, **(case.reference or case.options)(SimpleNamespace(**case.captures)))


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.name, marks=needs_gpu) for case in CASES if case.batch.dtype == torch.float32],
)
def test_bfloat16_matches_the_oracle(case):
    """On Hopper, 16-bit types have kernels of their own."""
    test_matches_the_oracle(TorchTarget(None, "cuda"), replace(case, batch=replace(case.batch, dtype=BF16)))


def test_a_request_does_not_depend_on_its_neighbours_or_its_pages(target):
    is_interpreted = (target.backend, target.device) == ("triton", "cpu")
    batch = Batch((300 if is_interpreted else 4500, 700, 90, 260), (1, 3, 40, 1))
    batch = batch if target.backend else replace(batch, dtype=BF16)
    arrays = batch.arrays()
    options = {"mask": masks.sliding_window(4000), "score": scores.softcap(5.0), "deterministic": True}
    together = run(target, arrays, **options)
    order = torch.randperm(len(arrays["k_pages"]), generator=torch.Generator().manual_seed(1))
    elsewhere = {name: arrays[name][order] for name in ("k_pages", "v_pages")}
    for request, rows in enumerate(torch.arange(len(arrays["q"])).split(batch.q_lengths)):
        pages = arrays["page_table"][request, : -(-batch.kv_lengths[request] // batch.page_size)]
        alone = elsewhere | {
            "q": arrays["q"][rows],
            "page_table": order.argsort()[pages][None].int(),
            "kv_lengths": arrays["kv_lengths"][[request]],
            "q_lengths": None if len(rows) == 1 else arrays["q_lengths"][[request]],
        }
        for got, wanted in zip(run(target, alone, **options), together, strict=True):
            assert torch.equal(got, wanted[rows]), f"request {request}"


def test_pool_beyond_2_to_the_31_elements(target):
    arrays = Batch((40, 7), (2, 40), heads=(2, 1), stored=I8, scales="number", is_latent=True).arrays()
    near, spacing = arrays["k_pages"], 2**20
    far = torch.empty(2**31 // spacing + len(near), spacing, dtype=I8, device=target.device)  # mostly never touched
    far = far[:, : near[0].numel()].unflatten(1, near.shape[1:])
    far[-len(near) :] = near
    table = moved(arrays["page_table"], target.device) + (len(far) - len(near))
    got = run(target, arrays | {"k_pages": far, "v_pages": far, "page_table": table}, mask=None)
    check(got, arrays, mask=None)


def test_a_window_does_not_read_far_pages(target):
    if (target.backend, target.device) == ("portable", "cuda"):
        pytest.skip("skipping tiles would wait for the device")
    batch = Batch((1100, 1300), (1, 40))
    clean, poisoned = batch.arrays(), batch.arrays()
    poisoned["v_pages"][clean["page_table"][:, : 768 // 16]] = torch.nan
    check(run(target, poisoned, mask=masks.sliding_window(50)), clean, mask=window(50))


@pytest.mark.parametrize("stored", [F8, I8])
def test_every_stored_number_is_exact(target, stored):
    """Each request has one key, so its output is its value. Among them are float8's subnormals and NaN."""
    values = torch.arange(256, dtype=torch.uint8).view(stored).view(8, 1, 1, 32)
    arrays = {"q": torch.zeros(8, 2, 32), "k_pages": torch.zeros_like(values), "v_pages": values, "page_table": None}
    out, _ = run(target, arrays | {"kv_lengths": torch.ones(8, dtype=torch.int32)}, mask=None)
    torch.testing.assert_close(out, values[:, 0].float().expand(8, 2, 32), rtol=0, atol=0, equal_nan=True)
