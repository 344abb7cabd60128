"""The other attention functions that `attnloom bench` times. Each is given a variant in the form that suits it best."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnloom.arrays import AnyArray, dtype_name, library_of
from attnloom.expr.tracing import Function

_MOST_PAIRS = 2**30  # in a dense mask


class Variant(NamedTuple):
    mask: Function | None
    scores: list[Function]
    q_offset: int
    is_causal: bool  # and nothing else, on a square

    def score(self, score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return functools.reduce(lambda x, change: change(x, b, h, q_idx, kv_idx), self.scores, score)

    def positions(self, q: AnyArray, k: AnyArray) -> list[AnyArray]:
        """b, h, q_idx and kv_idx, each along its own axis."""
        if q.shape[0] * q.shape[2] * k.shape[2] > _MOST_PAIRS:
            raise ValueError("its dense mask would be too large")
        spans = (0, q.shape[0]), (0, q.shape[1]), (self.q_offset, self.q_offset + q.shape[2]), (0, k.shape[2])
        ranges = (library_of(q).arange(*span, q) for span in spans)
        return [x.reshape([-1 if axis == own else 1 for axis in range(4)]) for own, x in enumerate(ranges)]

    def dense_mask(self, q: AnyArray, k: AnyArray) -> AnyArray | None:
        if self.scores:
            raise ValueError("it takes no score function")
        return None if self.mask is None or self.is_causal else self.mask(*self.positions(q, k))


def _plain(variant: Variant, q: AnyArray, k: AnyArray, v: AnyArray) -> Function:
    xp, positions = library_of(q).xp, variant.positions(q, k)
    if math.prod(q.shape[:3]) * k.shape[2] > _MOST_PAIRS // 4:
        raise ValueError("its matrix of scores would be too large")
    visible = None if variant.mask is None else variant.mask(*positions)
    shared = positions[1].reshape(-1) // (q.shape[1] // k.shape[1])

    def attend(q: AnyArray, k: AnyArray, v: AnyArray) -> AnyArray:
        scores = variant.score(q @ k[:, shared].swapaxes(2, 3) * q.shape[3] ** -0.5, *positions)
        scores = scores if visible is None else xp.where(visible, scores, -math.inf)
        with np.errstate(invalid="ignore"):
            weights = xp.exp(scores - xp.amax(scores, axis=3, keepdims=True))
        weights = weights / weights.sum(axis=3, keepdims=True)
        return library_of(q).cast(weights, dtype_name(v.dtype)) @ v[:, shared]

    return attend


def _sdpa(variant: Variant, q: AnyArray, k: AnyArray, v: AnyArray) -> Function:
    from torch.nn.functional import scaled_dot_product_attention

    options = {"attn_mask": variant.dense_mask(q, k), "enable_gqa": q.shape[1] != k.shape[1]}
    return functools.partial(scaled_dot_product_attention, is_causal=variant.is_causal, **options)


def _flex(variant: Variant, q: AnyArray, k: AnyArray, v: AnyArray) -> Function:
    import torch
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask, offset, blocks = variant.mask, variant.q_offset, None
    if mask is not None:
        heads = q.shape[1] if mask(*variant.positions(q[:, :, :1], k[:, :, :1])).shape[1:2] > (1,) else None
        shape = q.shape[0], heads, q.shape[2], k.shape[2]
        blocks = create_block_mask(lambda b, h, i, j: mask(b, h, i + offset, j), *shape, device=q.device)
    score = (lambda s, b, h, i, j: variant.score(s, b, h, i + offset, j)) if variant.scores else None
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return functools.partial(compiled, score_mod=score, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])


def _jax(variant: Variant, q: AnyArray, k: AnyArray, v: AnyArray) -> Function:
    import jax

    attend = functools.partial(jax.nn.dot_product_attention, mask=variant.dense_mask(q, k), is_causal=variant.is_causal)
    return lambda *qkv: attend(*(x.swapaxes(1, 2) for x in qkv)).swapaxes(1, 2)


PEERS: dict[str, dict[str, Callable[..., Function]]] = {
    "numpy": {"plain NumPy": _plain},
    "torch": {"scaled_dot_product_attention": _sdpa, "flex_attention, compiled": _flex, "plain torch": _plain},
    "jax": {"jax.nn.dot_product_attention": _jax, "plain JAX": _plain},
}
