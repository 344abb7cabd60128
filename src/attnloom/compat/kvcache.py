"""FlashAttention 2's call for decoding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnloom.api import paged_attention
from attnloom.compat.flash import Window, flash_scores, window_mask
from attnloom.masks import Mask


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write `k` and `v` into the caches at `cache_seqlens`, in place, and attend to the caches. It has no gradient.

    Pages may have any size. The left padding must be finite. The kernels choose their own splits: a `num_splits` other
    than 0 makes that choice independent of the batch, as a fixed number does in the original.
    """
    _check_shapes(q, k_cache, v_cache, k, v)
    _check_together(k, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, block_table)
    batch, q_len = q.shape[:2]
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if table is None else table.shape[1])
    lengths = cache_seqlens if isinstance(cache_seqlens, Tensor) else _each(q, cache_seqlens)
    for name, x in (("cache_seqlens", lengths), ("cache_batch_idx", cache_batch_idx), ("cache_leftpad", cache_leftpad)):
        if x is not None and x.shape != (batch,):
            raise ValueError(f"{name} must have shape ({batch},), one per batch entry, but has {tuple(x.shape)}.")
    if block_table is not None and (block_table.ndim != 2 or len(block_table) != batch or not block_table.shape[1]):
        raise ValueError(f"block_table must be [{batch}, page], but has shape {tuple(block_table.shape)}.")
    mask, score = window_mask(causal, window_size), flash_scores(softcap, alibi_slopes)
    if k is not None and v is not None:
        positions = lengths[:, None] + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            # With no mask the queries have no order, and all take the first new position.
            steps = torch.arange(q_len, device=q.device) * (causal | (window_size[0] >= 0) | (window_size[1] >= 0))
            q = _rotated(q, rotary_cos, rotary_sin, lengths[:, None] + steps, rotary_interleaved)
            k = _rotated(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
        _write(k_cache, v_cache, k, v, table, positions)
        lengths = lengths + k.shape[1]
    if cache_leftpad is not None:
        unpadded = Mask(lambda b, h, q_idx, kv_idx: kv_idx >= cache_leftpad[b])
        mask = unpadded if mask is None else mask & unpadded
    out, lse = paged_attention(
        q.flatten(0, 1),
        k_cache,
        v_cache,
        table,
        lengths,
        mask=mask,
        q_lengths=None if q_len == 1 else _each(q, q_len),
        score=score,
        scale=softmax_scale,
        return_lse=True,
        deterministic=num_splits != 0,
    )
    out = out.unflatten(0, (batch, q_len))
    return (out, lse.unflatten(0, (batch, q_len)).transpose(1, 2).contiguous()) if return_softmax_lse else out


def _each(q: Tensor, count: int) -> Tensor:
    return torch.full(q.shape[:1], count, dtype=torch.int32, device=q.device)


def _check_shapes(q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None) -> None:
    for name, x in (("q", q), ("k_cache", k_cache), ("v_cache", v_cache), ("k", k), ("v", v)):
        if x is not None and x.ndim != 4:
            raise ValueError(f"{name} must have the layout [batch, token, head, dim], but has shape {tuple(x.shape)}.")
    if (k is None) != (v is None):
        raise ValueError("k and v are appended together. Pass both, or neither.")
    if k is not None and v is not None:
        for name, x, cache in (("k", k, k_cache), ("v", v, v_cache)):
            if x.shape != (shape := (q.shape[0], k.shape[1], *cache.shape[2:])):
                raise ValueError(f"{name} has shape {tuple(x.shape)}, but beside q and its cache it must have {shape}.")
            if x.dtype != cache.dtype:
                raise TypeError(f"{name} is of {x.dtype}, but {name}_cache is of {cache.dtype}. Convert it.")


def _check_together(k: Any, cos: Any, sin: Any, lengths: Any, batch_idx: Any, block_table: Any) -> None:
    if (cos is None) != (sin is None) or (cos is not None and k is None):
        raise ValueError(
            "rotary_cos and rotary_sin turn the new keys, so they need each other, k and v. Pass all four."
        )
    if k is not None and lengths is None:
        raise ValueError("k and v are written at cache_seqlens, which is None. Pass it.")
    if batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx cannot be used with block_table. Pass block_table[cache_batch_idx] alone.")


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, is_interleaved: bool) -> Tensor:
    if cos.ndim != 2 or cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin must both be [position, at most {x.shape[3] // 2}], "
            f"but have shapes {tuple(cos.shape)} and {tuple(sin.shape)}."
        )
    turned, dtype = 2 * cos.shape[1], torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[positions][:, :, None].to(dtype) for table in (cos, sin))
    axis = -1 if is_interleaved else -2
    first, second = x[..., :turned].unflatten(-1, (-1, 2) if is_interleaved else (2, -1)).unbind(axis)
    pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], axis)
    return torch.cat([pairs.flatten(-2).to(x.dtype), x[..., turned:]], -1)


def _write(k_cache: Tensor, v_cache: Tensor, k: Tensor, v: Tensor, table: Tensor | None, positions: Tensor) -> None:
    pages, page_size = k_cache.shape[:2]
    columns = positions // page_size
    if table is None:
        table = torch.arange(len(k), device=k.device)[:, None]
    page = table.gather(1, columns.clamp(0, table.shape[1] - 1))
    fits = (columns >= 0) & (columns < table.shape[1]) & (page >= 0) & (page < pages)
    if k.is_cpu and not torch.compiler.is_compiling() and not fits.all():
        entry, token = (~fits).nonzero()[0].tolist()
        raise IndexError(
            f"The cache has no slot for position {int(positions[entry, token])} of batch entry {entry}. Check "
            "cache_seqlens, cache_batch_idx and block_table, and leave room for the new tokens."
        )
    # Elsewhere torch's own bounds check stops the write. A negative page would wrap, and land in another sequence.
    slots = page.where(fits, pages), positions % page_size
    k_cache[slots], v_cache[slots] = k.detach(), v.detach()
