"""Each kind of case as a mask and a score, and the dense attention that every contender is checked against."""

import math
from typing import Any, NamedTuple

import torch
from gpu_cases import BLOCK, CAP, GRID, KERNEL, REACH

from attnloom import masks, scores

SLAB = 2**26  # the scores that the reference holds at once


class Variant(NamedTuple):
    """Plain functions, which FlexAttention and the reference call, and attnloom's stock forms where it has them."""

    mask: Any = None
    score: Any = None
    stock: tuple[Any, Any] | None = None
    learned: tuple[torch.Tensor, ...] = ()  # each has the heads on its first axis


def _causal(b, h, q, k):
    return k <= q


def variant_of(case):
    torch.manual_seed(1)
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
            size = case.window
            return Variant(lambda b, h, q, k: (k <= q) & (q - k < size), stock=(masks.sliding_window(size), None))
        case "softcap":
            stock = masks.causal(), scores.softcap(CAP)
            return Variant(_causal, lambda s, b, h, q, k: CAP * torch.tanh(s / CAP), stock)
        case "bias":
            shape, dtype = (case.heads, case.length, case.length), getattr(torch, case.dtype)
            bias = torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)
            return Variant(None, lambda s, b, h, q, k: s + bias[h, q, k], learned=(bias,))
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


class Reference:
    """Dense attention in a wider dtype, on the last KV head. A long case gives it only the last batch entry."""

    def __init__(self, case, variant, arrays):
        self._case, self._group = case, case.heads // case.kv_heads
        self._batch = case.batch if variant.learned or case.length <= 1024 else 1
        dtype = torch.float64 if case.dtype == "float32" else torch.float32
        q, k, v, do = (self._part(x).detach().to(dtype) for x in arrays)
        leaves = [x.requires_grad_() for x in (q, k, v)] + list(variant.learned)
        heads = torch.arange(case.heads - self._group, case.heads, device="cuda")[:, None, None]
        queries, keys = (torch.arange(x.shape[2], device="cuda") for x in (q, k))
        outs, gradients, pairs = [], [0] * len(leaves), 0
        for rows in queries.split(max(1, SLAB // (self._batch * self._group * len(keys)))):
            logits = q[:, :, rows] @ k.mT / math.sqrt(case.dim)
            if variant.score:
                logits = variant.score(logits, 0, heads, rows[:, None], keys)
            visible = variant.mask(0, heads, rows[:, None], keys) if variant.mask else rows[:, None] + keys >= 0
            pairs += visible.sum()
            outs.append(logits.masked_fill(~visible, -math.inf).softmax(-1) @ v)
            found = torch.autograd.grad(outs[-1], leaves, do[:, :, rows])
            gradients = [total + part.to(dtype) for total, part in zip(gradients, found, strict=True)]
        self._wanted = [torch.cat(outs, 2).detach(), *gradients[:3], *(x[-self._group :] for x in gradients[3:])]
        self.operations = 2 * int(pairs) * case.batch * case.heads * (case.dim + (case.v_dim or case.dim))

    def _part(self, array):
        return array[-self._batch :, :, -(array.shape[2] // self._case.kv_heads) :].transpose(1, 2)

    def error(self, results):
        """The worst relative error of out and, if they follow it, of dq, dk, dv and the learned arrays' gradients.

        Contenders drop different weights, so with dropout only the part of the error along the truth counts.
        """
        if not all(x.isfinite().all() for x in results):
            return math.inf
        got = [*map(self._part, results[:4]), *(x[-self._group :] for x in results[4:])]
        pairs = [(x.detach() - y, y) for x, y in zip(got, self._wanted, strict=False)]
        if self._case.dropout:
            return max(abs((error * y).sum() / y.square().sum()).item() for error, y in pairs)
        return max((error.norm() / y.norm()).item() for error, y in pairs)
