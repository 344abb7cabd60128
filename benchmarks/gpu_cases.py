"""The shapes and variants that the GPU benchmark times. Arrays are bfloat16, `[batch, token, head, dim]`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from attnloom import masks, scores

WINDOW, CAP = 1024, 50.0
GRID, KERNEL = 128, 13  # of the 2-D neighbourhood
BLOCK = 32  # of block diffusion
REACH = 128  # of the relative bias


@dataclass(frozen=True)
class Case:
    kind: str
    batch: int
    length: int
    dim: int = 128
    heads: int = 16
    kv_heads: int = 16
    v_dim: int | None = None

    def document_bounds(self):
        """Where packed documents start and end. Their lengths are log-normal, with a median of 1024."""
        lengths = np.random.default_rng(0).lognormal(np.log(min(1024, self.length / 6)), 0.8, 999).astype(int) + 1
        ends = np.cumsum(lengths)
        return np.r_[0, ends[ends < self.length], self.length]

    def arrays(self):
        """q, k, v and the output's cotangent."""
        torch.manual_seed(0)
        v_dim = self.v_dim or self.dim
        ends = (self.heads, self.dim), (self.kv_heads, self.dim), (self.kv_heads, v_dim), (self.heads, v_dim)
        return [torch.randn(self.batch, self.length, *end, device="cuda", dtype=torch.bfloat16) for end in ends]


TRAINING = {
    f"{kind}-d{dim}-{length // 1024}k": Case(kind, 16384 // length, length, dim)
    for dim in (128, 64)
    for kind in ("dense", "causal")
    for length in (2048, 8192)
} | {
    "gqa": Case("causal", 2, 8192, heads=32, kv_heads=8),
    "docs": Case("docs", 1, 32768),
    "window": Case("window", 1, 16384),
    "softcap": Case("softcap", 2, 8192),
}
VARIANTS = {
    "prefix-docs": Case("prefix-docs", 1, 32768),
    "neighborhood": Case("neighborhood", 1, GRID * GRID),
    "block-diffusion": Case("block-diffusion", 1, 16384),
    "alibi": Case("alibi", 2, 8192),
    "relative-bias": Case("relative-bias", 4, 4096),
}
DIMS = {
    "causal-d96-8k": Case("causal", 2, 8192, 96),
    "causal-d192/128-8k": Case("causal", 2, 8192, 192, v_dim=128),
    "causal-d256-8k": Case("causal", 2, 8192, 256),
}
CASES = TRAINING | VARIANTS | DIMS | {"tiny": Case("causal", 1, 256, heads=2, kv_heads=2)}


class Variant(NamedTuple):
    """Plain functions, which FlexAttention and the reference call, and attnloom's stock forms where it has them."""

    mask: Any = None
    score: Any = None
    stock: tuple[Any, Any] | None = None
    learned: tuple[torch.Tensor, ...] = ()


def _causal(b, h, q, k):
    return k <= q


def variant_of(case):
    bounds = torch.from_numpy(case.document_bounds()).cuda()
    ids = torch.searchsorted(bounds, torch.arange(case.length, device="cuda"), right=True) - 1
    match case.kind:
        case "dense":
            return Variant()
        case "causal":
            return Variant(_causal, stock=(masks.causal(), None))
        case "docs":
            stock = masks.documents(ids) & masks.causal(), None
            return Variant(lambda b, h, q, k: (ids[q] == ids[k]) & (k <= q), stock=stock)
        case "window":
            return Variant(lambda b, h, q, k: (k <= q) & (q - k < WINDOW), stock=(masks.sliding_window(WINDOW), None))
        case "softcap":
            stock = masks.causal(), scores.softcap(CAP)
            return Variant(_causal, lambda s, b, h, q, k: CAP * torch.tanh(s / CAP), stock)
        case "prefix-docs":  # the first quarter of each document is its prefix
            prefix_ends = (bounds[:-1] + bounds.diff() // 4)[ids]
            return Variant(lambda b, h, q, k: (ids[q] == ids[k]) & ((k <= q) | (k < prefix_ends[q])))
        case "neighborhood":
            return Variant(_neighborhood, stock=(masks.neighborhood((GRID, GRID), (KERNEL, KERNEL)), None))
        case "block-diffusion":
            return Variant(_block_diffusion(case.length // 2))
        case "alibi":
            slopes = 2 ** (-8 * torch.arange(1, case.heads + 1, device="cuda") / case.heads)
            stock = masks.causal(), scores.alibi(slopes)
            return Variant(_causal, lambda s, b, h, q, k: s - slopes[h] * (q - k), stock)
    table = torch.randn(case.heads, 2 * REACH + 1, device="cuda", requires_grad=True)

    def relative_bias(s, b, h, q, k):
        return s + table[h, torch.clamp(k - q, -REACH, REACH) + REACH]

    return Variant(_causal, relative_bias, (masks.causal(), scores.relative_bias(table)), (table,))


def _neighborhood(b, h, q, k):
    def is_near(query, key):
        return (torch.clamp(query, KERNEL // 2, GRID - 1 - KERNEL // 2) - key).abs() <= KERNEL // 2

    return is_near(q // GRID, k // GRID) & is_near(q % GRID, k % GRID)


def _block_diffusion(half):
    """Noised tokens, then their clean copies. Each sees its own block, and the clean blocks before that."""

    def mask(b, h, q, k):
        q_block, k_block = q % half // BLOCK, k % half // BLOCK
        return ((q_block == k_block) & ((q >= half) == (k >= half))) | ((k_block < q_block) & (k >= half))

    return mask


def check(case, variant, arrays, results):
    """The forward operations on visible pairs, and the worst relative error of out, dq, dk, dv and learned arrays.

    The reference is dense float32 attention, on the last KV head and a slab of queries at a time.
    """
    group = case.heads // case.kv_heads
    counts = group, 1, 1, group
    q, k, v, do = (x[:, :, -n:].detach().transpose(1, 2).float() for x, n in zip(arrays, counts, strict=True))
    leaves = [x.requires_grad_() for x in (q, k, v)] + list(variant.learned)
    heads = torch.arange(case.heads - group, case.heads, device="cuda")[:, None, None]
    keys, outs, gradients, pairs = torch.arange(case.length, device="cuda"), [], [0] * len(leaves), 0
    for rows in keys.split(2048):
        logits = q[:, :, rows] @ k.mT / math.sqrt(case.dim)
        if variant.score:
            logits = variant.score(logits, 0, heads, rows[:, None], keys)
        visible = variant.mask(0, heads, rows[:, None], keys) if variant.mask else rows[:, None] + keys >= 0
        pairs += visible.sum()
        outs.append(logits.masked_fill(~visible, -math.inf).softmax(-1) @ v)
        found = torch.autograd.grad(outs[-1], leaves, do[:, :, rows])
        gradients = [total + part for total, part in zip(gradients, found, strict=True)]
    wanted = [torch.cat(outs, 2), *gradients[:3], *(x[-group:] for x in gradients[3:])]
    got = [x[:, :, -n:].transpose(1, 2) for x, n in zip(results, (group, *counts[:3]), strict=False)]
    got += [x[-group:] for x in results[4:]]
    errors = torch.stack([(x - y).norm() / y.norm() for x, y in zip(got, wanted, strict=False)])
    error = errors.max().item() if all(x.isfinite().all() for x in results) else math.nan
    return 2 * int(pairs) * case.batch * case.heads * (case.dim + (case.v_dim or case.dim)), error
