"""Each way in which the Hopper forward pass loads and divides its work, on ragged shapes that a seed draws."""

import math
import os
import random
from types import SimpleNamespace

import pytest
import torch

import attnloom
from attnloom import masks, scores
from tests.conformance.targets import HAS_HOPPER, TorchTarget
from tests.gpu.support import DEVICE, normal
from tests.paged import batches

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not HAS_HOPPER, reason="needs an H100 or H200")]

SEEDS = range(3 * int(os.environ.get("PROPERTY_SCALE", "1")))
FLOAT8, INT8 = torch.float8_e4m3fn, torch.int8


def _causal(a):
    return {"mask": masks.causal()}


def _window_with_scores(a):
    return {"mask": masks.sliding_window(200), "score": scores.alibi(a.heads.abs() / 50), "sinks": a.heads}


def _by_arrays(a):
    return {
        "mask": lambda b, h, i, j: (a.ids[i] == a.ids[j]) & ((i + j + h) % 3 > 0),
        "score": scores.relative_bias(a.table),
    }


PAGED = {
    "pages of 16": (_causal, {"heads": (8, 2), "dims": (128, 128)}),
    "odd pages": (_window_with_scores, {"page_size": 5, "heads": (6, 2), "dims": (64, 64), "dtype": torch.float16}),
    "odd pages at 192": (_causal, {"page_size": 3, "dims": (192, 128)}),
    "no table": (_by_arrays, {"page_size": None, "dims": (96, 64), "index_dtype": torch.int64}),
    "wide": (_causal, {"page_size": 24, "dims": (320, 320), "is_head_major": True}),
    "float8": (_causal, {"dims": (128, 128), "stored": FLOAT8, "scales": "head"}),
    "int8 in pages of 1": (_window_with_scores, {"page_size": 1, "dims": (80, 32), "stored": INT8, "scales": "token"}),
    "float8 by a number": (_causal, {"dims": (128, 128), "stored": FLOAT8, "scales": "number"}),
    "int8 by a number": (_window_with_scores, {"page_size": 5, "stored": INT8, "scales": "number", "dims": (64, 64)}),
    "wide float8": (_causal, {"page_size": 64, "dims": (256, 256), "stored": FLOAT8, "scales": "token"}),
}


@pytest.mark.parametrize("name", PAGED)
def test_chunks_beside_decoding(name):
    """The first seed has one long request, whose keys are split."""
    options, fields = PAGED[name]
    for seed in SEEDS:
        draw = random.Random(seed)
        q_lengths = [draw.choice([0, 1, 16, 17, draw.randint(18, 300)]) for _ in range(6 * bool(seed))] + [70]
        kv_lengths = [draw.choice([0, n, n + draw.randint(1, 900)]) for n in q_lengths[:-1]] + [300 if seed else 3001]
        batch = batches.Batch(kv_lengths, q_lengths, **{"dtype": torch.bfloat16, "spare_rows": seed, **fields})
        heads, arrays = batch.heads[0], batch.arrays(seed)
        captures = {"heads": batches.noise(heads), "table": batches.noise(heads, 41), "ids": torch.arange(4000) // 900}
        found = batches.run(TorchTarget("hopper", DEVICE), arrays, options, captures)
        batches.check(found, arrays, **options(SimpleNamespace(**captures)))


def _blocks(draw, heads):
    q_len, kv_len = draw.randint(500, 1500), draw.randint(500, 1500)
    visible = normal(1, heads, -(-q_len // 64), -(-kv_len // 64), seed=q_len) > 0.5
    return q_len, kv_len, {"mask": masks.blocks(visible, 64) & masks.causal()}


def _grid(shape, kernel, **more):
    return math.prod(shape), math.prod(shape), {"mask": masks.neighborhood(shape, kernel, **more)}


def _scored_grid(draw):
    q_len, kv_len, options = _grid((draw.randint(42, 50), 200), 15)
    return q_len, kv_len, options | {"score": scores.softcap(5.0)}


def _short(draw, heads):
    length = draw.randint(33, 64)
    return length, length, {"score": scores.bias(normal(1, heads, length, length, dtype=torch.float32))}


def _indexed_bias(draw):
    q_len, kv_len = draw.randint(129, 600), draw.randint(129, 256)
    table, index = normal(90, 4), normal(q_len, kv_len).abs().mul(20).long().clamp(max=89)
    return q_len, kv_len, {"score": lambda s, b, h, i, j: s + table[index[i, j], h], "mask": masks.causal()}


def _causal_lengths(draw):
    return draw.randint(100, 700), draw.randint(100, 700), {"mask": masks.causal()}


def _many_scored_rows(draw):
    return draw.randint(1100, 1300), draw.randint(1600, 1900), {"score": scores.softcap(5.0)}


def _biased_window(draw):
    length = draw.randint(300, 900)
    return length, length, {"mask": masks.sliding_window(70), "score": scores.bias(normal(1, 4, length, length))}


def _scattered_documents(draw):
    ids = torch.tensor([3, -1, 5, 3, 8]).repeat_interleave(torch.tensor([draw.randint(1, 400) for _ in range(5)]))
    return len(ids), len(ids), {"mask": masks.documents(ids.to(DEVICE)) & masks.causal(), "invariant": True}


def _long_keys(draw):
    options = {"mask": masks.sliding_window(5000), "score": lambda s, b, h, i, j: s - j * 0.01, "q_offset": 4000}
    return draw.randint(65, 300), draw.randint(4000, 6000), options | {"sinks": normal(2, dtype=torch.float32)}


# The heads of q and of k, the dims, and a function from the draws to the lengths and the options.
PLAIN = {
    "blocks for each head": ((3, 3), (128, 128), lambda draw: _blocks(draw, 3)),
    "blocks for all heads": ((4, 2), (64, 64), lambda draw: _blocks(draw, 1)),
    "image": ((2, 1), (128, 128), lambda draw: _grid((draw.randint(50, 60), draw.randint(200, 230)), 21)),
    "dilated": ((2, 2), (64, 64), lambda draw: _grid((draw.randint(3000, 4000),), 65, dilation=5)),
    "video": ((1, 1), (72, 72), lambda draw: _grid((9, 30, 61), (5, 9, 13))),
    "image with paired heads": ((2, 1), (256, 256), lambda draw: _grid((draw.randint(40, 50), 200), 15)),
    "image with a score": ((2, 2), (64, 64), _scored_grid),
    "short": ((3, 3), (32, 32), lambda draw: _short(draw, 3)),
    "bias by a table of indices": ((4, 2), (128, 128), _indexed_bias),
    "few queries": ((4, 1), (40, 40), lambda draw: (draw.randint(17, 64), draw.randint(129, 1000), {})),
    "split keys": ((2, 1), (128, 128), _long_keys),
    "many rows with a score": ((16, 4), (64, 64), _many_scored_rows),
    "paired heads with a bias": ((4, 2), (256, 256), _biased_window),
    "thin window": ((4, 2), (96, 96), lambda draw: (900, draw.randint(900, 1200), {"mask": masks.band(150, 20)})),
    "dim 24": ((2, 1), (24, 24), _causal_lengths),
    "dims 200 and 136": ((2, 1), (200, 136), _causal_lengths),
    "invariant, with an id in two places": ((2, 1), (64, 64), _scattered_documents),
    "invariant, with tiles of 64 keys": ((2, 1), (256, 256), _scattered_documents),
    "dim 512": ((2, 1), (512, 512), _causal_lengths),
    "dims 576 and 64": ((2, 2), (576, 64), _causal_lengths),
    "dims 16 and 264": ((2, 2), (16, 264), _causal_lengths),
}


@pytest.mark.parametrize("name", PLAIN)
def test_matches_float64(name):
    (heads, kv_heads), dims, case = PLAIN[name]
    for seed in SEEDS:
        q_len, kv_len, options = case(random.Random(seed))
        shapes = (q_len, heads, dims[0]), (kv_len, kv_heads, dims[0]), (kv_len, kv_heads, dims[1])
        q, k, v = (normal(2, *shape, seed=3 * seed + i) for i, shape in enumerate(shapes))
        q, options = q * (1 + 2 * seed % 6), {"q_offset": 0, "layout": "bshd", "return_lse": True, **options}
        found = attnloom.attention(q, k, v, **options, backend="hopper")
        truth = attnloom.attention(
            q.double(), k.double(), v.double(), **options | {"invariant": False}, backend="portable"
        )
        errors, sizes = ((x - y).norm(dim=-1) for x, y in ((found[0], truth[0]), (truth[0], 0)))
        assert (errors <= 2 * torch.finfo(q.dtype).eps * sizes).all(), seed
        torch.testing.assert_close(found[1].double(), truth[1], rtol=1e-5, atol=1e-4)
