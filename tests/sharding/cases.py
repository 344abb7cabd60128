"""Calls to shard, in no framework's terms, and what one device gives for them."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import torch

import attnloom
from attnloom import masks, scores
from tests import oracle


@dataclasses.dataclass(frozen=True)
class Case:
    options: Callable  # from the arrays, by name, to the options of `attention`
    learned: tuple = ()  # the arrays beside q, k and v whose gradients are compared
    batch: int = 2
    heads: int = 4
    kv_heads: int = 4
    length: int = 32
    kv_length: int | None = None
    kv_batch: int | None = None
    layout: str = "bhsd"

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def in_layout(self, batch, heads, tokens, *rest):
        return (batch, heads, tokens, *rest) if self.layout == "bhsd" else (batch, tokens, heads, *rest)

    @property
    def token_axis(self):
        return self.layout.index("s")

    @property
    def differentiated(self):
        return "q", "k", "v", *self.learned

    def arrays(self):
        normal, kv_length = np.random.default_rng(0).normal, self.kv_length or self.length
        rows, keys = (self.batch, self.heads, self.length), (self.kv_batch or self.batch, self.kv_heads, kv_length)
        ids = (np.random.default_rng(1).random((self.batch, self.length)) < 4 / self.length).cumsum(1, dtype=np.int32)
        ids[0, -3:] = -1
        return {
            "q": normal(size=self.in_layout(*rows, 8)),
            "k": normal(size=self.in_layout(*keys, 8)),
            "v": normal(size=self.in_layout(*keys, 6)),
            "d_out": normal(size=self.in_layout(*rows, 6)),
            "d_lse": normal(size=self.in_layout(*rows)),
            "ids": ids,
            "slopes": normal(size=self.heads) / 8,
            "sinks": normal(size=self.heads),
            "bias": normal(size=(*rows, kv_length)),
        }

    def order(self, ranks):
        mask = self.options({name: torch.tensor(x) for name, x in self.arrays().items()}).get("mask")
        return attnloom.balance(mask, self.length, ranks, batch=self.batch, heads=self.heads).order

    def reordered(self, arrays, order):
        """The arrays that have a token axis like q's, in this order."""
        of_tokens = {"q", "k", "v", "d_out", "d_lse", "out", "lse"} if order is not None else ()
        return {name: x.take(order, self.token_axis) if name in of_tokens else x for name, x in arrays.items()}


def loss(xp, arrays, out, lse):
    return (out * arrays["d_out"]).sum() + (xp.where(lse == -np.inf, 0.0, lse) * arrays["d_lse"]).sum()


@functools.cache
def expected(case):
    """out, lse, and the gradients under their arrays' names."""
    arrays = {name: torch.tensor(x, requires_grad=name in case.differentiated) for name, x in case.arrays().items()}
    out, lse = oracle.attention(arrays["q"], arrays["k"], arrays["v"], layout=case.layout, **case.options(arrays))
    loss(torch, arrays, out, lse).backward()
    found = {"out": out, "lse": lse} | {name: arrays[name].grad for name in case.differentiated}
    return {name: x.detach().numpy() for name, x in found.items()}


def compare(case, found, order=None, tolerance=2e-5):
    wanted = case.reordered(expected(case), order)
    assert found.keys() == wanted.keys()
    for name, truth in wanted.items():
        scale = np.abs(truth[np.isfinite(truth)]).max(initial=1)
        np.testing.assert_allclose(np.asarray(found[name], float), truth, 0, tolerance * scale, err_msg=name)


def _everything(arrays):
    """Goes wrong if any of the four indices is a local one."""
    return {
        "mask": masks.documents(arrays["ids"]) & masks.causal(),
        "score": [scores.alibi(arrays["slopes"]), lambda score, b, h, q_idx, kv_idx: score * (1 + 0.1 * b + 0.05 * h)],
        "sinks": arrays["sinks"],
        "dropout": 0.25,
        "seed": 7,
    }


def _causal(arrays):
    return {"mask": masks.causal()}


def _packed(arrays):
    return {"mask": masks.documents(arrays["ids"]) & masks.causal()}


def _window(arrays):
    return {"mask": masks.sliding_window(3)}


def _late_start(arrays):
    """The first ranks see no key at all, and nobody sees the last ranks' keys."""
    return {"mask": lambda b, h, q_idx, kv_idx: kv_idx + 20 <= q_idx}


def _stripes(arrays):
    """Blocks from both directions, with gaps between them."""
    return {"mask": lambda b, h, q_idx, kv_idx: (kv_idx // 2 + h) % 8 == q_idx // 16}


def _biased(arrays):
    return {"mask": masks.causal(), "score": scores.bias(arrays["bias"])}


def _padded(arrays):
    """Half of the rows have a bias that rounds all of their scores, and lse, to one number."""
    lowest = float(np.finfo(np.float32).min)
    return {
        "score": lambda score, b, h, i, j: score * (i % 2) + (1 - i % 2) * 1.0 * lowest,
        "q_offset": 0,
    }


def _at_end(arrays):
    offset = arrays["bias"].shape[3] - arrays["bias"].shape[2]
    return {"mask": masks.causal(), "q_offset": offset, "sinks": arrays["sinks"]}


EVERYTHING = Case(_everything, ("slopes", "sinks"))
CAUSAL, PACKED, WINDOW = Case(_causal), Case(_packed), Case(_window)
LATE_START, STRIPES, BIASED = Case(_late_start), Case(_stripes), Case(_biased, ("bias",))
PADDED = Case(_padded)
AT_END = Case(_at_end, ("sinks",), length=8, kv_length=40)


def paged_arrays(kv_heads):
    normal = np.random.default_rng(0).standard_normal
    floats = {"q": (5, 8, 8), "k": (6, 4, kv_heads, 8), "v": (6, 4, kv_heads, 6), "slopes": (8,), "sinks": (8,)}
    floats |= {"k_scale": (6, 4, kv_heads), "v_scale": (kv_heads,)}
    integers = {"table": [[4, 1, 0], [2, 5, 3]], "kv_lengths": [11, 6], "q_lengths": [2, 3]}
    arrays = {name: normal(shape, np.float32) for name, shape in floats.items()}
    return arrays | {name: np.array(x, np.int32) for name, x in integers.items()}


def paged(arrays):
    options = {name: arrays[name] for name in ("q_lengths", "sinks", "k_scale", "v_scale")}
    given = (arrays[name] for name in ("q", "k", "v", "table", "kv_lengths"))
    return attnloom.paged_attention(*given, mask=masks.causal(), score=scores.alibi(arrays["slopes"]), **options)
