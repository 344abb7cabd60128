"""`torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.compat.ragged import Ragged, Sequences
from attnloom.errors import UnsupportedError
from attnloom.frontends.torch import FRONTEND
from attnloom.frontends.torch.internals import known_extremes, ragged_axis


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on `[..., head, token, dim]`, whose leading axes broadcast, or on jagged nested tensors.

    A boolean `attn_mask` is True where visible, and its empty tiles are skipped; a float one is added to the scores.
    `is_causal` lines up the first query and the first key.
    """
    if FRONTEND.is_staging() and not query.is_nested and not _is_causal_bias(attn_mask):
        given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        return FRONTEND.stage(scaled_dot_product_attention, *given)  # type: ignore[no-any-return]
    for name, array in ("query", query), ("key", key), ("value", value):
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} must be a torch tensor, but is a {type(array).__name__}.")
        if array.ndim < 2:
            raise ValueError(f"{name} must have the layout [..., token, dim], but has shape {tuple(array.shape)}.")
    if dropout_p == 1:
        return scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa) * 0
    options = {"scale": scale, "dropout": dropout_p, "q_offset": 0}
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise UnsupportedError("Nested tensors take no attn_mask. Use is_causal, or pad them.")
        return _jagged(query, key, value, is_causal, enable_gqa, options)
    return _dense(query, key, value, attn_mask, is_causal, enable_gqa, options)


def _dense(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    enable_gqa: bool,
    options: dict[str, Any],
) -> Tensor:
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = _match_heads([_with_rank(x, max(rank, 4)) for x in (query, key, value)], enable_gqa)
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        q = q.expand(*batch, -1, -1, -1)
    mask, score = masks.causal() if is_causal else None, None
    if _is_causal_bias(attn_mask):
        causal = _causal_bias(attn_mask, q.shape[-2], k.shape[-2])
        mask = causal if mask is None else mask & causal
    elif attn_mask is not None:
        if attn_mask.ndim > rank:
            raise ValueError(f"attn_mask has shape {tuple(attn_mask.shape)}, but the scores have only {rank} axes.")
        pairs = _one_batch_axis(_with_rank(attn_mask, q.ndim), batch)
        if attn_mask.is_floating_point():
            score = scores.bias(pairs)
        else:
            mask = masks.dense(pairs) if mask is None else mask & masks.dense(pairs)
    out, _ = attend_like_q(*(_one_batch_axis(x, batch) for x in (q, k, v)), mask=mask, score=score, **options)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def attend_like_q(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Out and lse, with heads and tokens in q's order in memory. Models that join the heads rely on that for a view."""
    if q.ndim == k.ndim == v.ndim == 4 and q.stride(1) < q.stride(2):
        arrays = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out, lse = attention(*arrays, layout="bshd", return_lse=True, **options)
        return out.transpose(1, 2), lse.transpose(1, 2)
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, lse


def _with_rank(array: Tensor, rank: int) -> Tensor:
    return array if array.ndim == rank else array[(None,) * (rank - array.ndim)]


def _one_batch_axis(array: Tensor, batch: torch.Size) -> Tensor:
    if len(batch) > 1 and any(size != 1 for size in array.shape[:-3]):
        array = array.expand(*batch, -1, -1, -1)
    return array.flatten(0, -4)


def _match_heads(arrays: list[Tensor], enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """One head always broadcasts, and with `enable_gqa` the keys' and values' counts need only divide the queries'."""
    q, k, v = arrays
    counts = q.shape[-3], k.shape[-3], v.shape[-3]
    if counts[0] == counts[1] == counts[2]:
        return q, k, v
    heads = counts[0] if enable_gqa else max(counts)
    if not all(count in (1, heads) or (enable_gqa and count and heads % count == 0) for count in counts):
        fix = "The last two must divide the first." if enable_gqa else "For grouped heads, pass enable_gqa=True."
        raise ValueError(f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads. {fix}")
    if counts[1] != counts[2]:
        shared = math.lcm(counts[1], counts[2])
        k, v = k.repeat_interleave(shared // counts[1], -3), v.repeat_interleave(shared // counts[2], -3)
    return q if counts[0] == heads else q.expand(*q.shape[:-3], heads, -1, -1), k, v


def _is_causal_bias(attn_mask: Any) -> bool:
    return type(attn_mask).__name__ == "CausalBias"  # by name, since importing its module imports Dynamo


def _causal_bias(bias: Any, q_len: int, kv_len: int) -> masks.Mask:
    """For `torch.nn.attention.bias.causal_upper_left` and `causal_lower_right`."""
    if (bias.seq_len_q, bias.seq_len_kv) != (q_len, kv_len):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are {q_len} and {kv_len}."
        )
    return masks.band(None, kv_len - q_len if bias.variant.name == "LOWER_RIGHT" else 0)


def _jagged(query: Any, key: Any, value: Any, is_causal: bool, enable_gqa: bool, options: dict[str, Any]) -> Tensor:
    has_heads = query.ndim == 4
    for name, x in ("query", query), ("key", key), ("value", value):
        if x.layout != torch.jagged or x.ndim != query.ndim or x.ndim not in (3, 4) or ragged_axis(x) != x.ndim - 2:
            raise ValueError(
                "query, key and value must all be nested tensors of layout torch.jagged, as [batch, head, ragged, dim] "
                f"or [batch, ragged, dim], or none of them nested. {name} is not."
            )
    if not query.size(0) == key.size(0) == value.size(0):
        raise ValueError(f"query, key and value hold {query.size(0)}, {key.size(0)} and {value.size(0)} sequences.")
    may_differ = key.size(-2) != value.size(-2) and not torch.compiler.is_compiling()
    if may_differ and not all(map(torch.equal, _sequences(key), _sequences(value))):
        raise ValueError("key and value must have the same offsets and lengths. Make them contiguous.")
    q, k, v = _match_heads([_with_rank(x.values(), 4) for x in (query, key, value)], enable_gqa)
    ragged = Ragged.of(_sequences(query), _sequences(key), q.shape[2], aligns_ends=False)
    mask = ragged.mask(None, 0 if is_causal else None)
    out = attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=mask, layout="bshd", **options).squeeze(0)
    nested = torch.nested.nested_tensor_from_jagged(
        out if has_heads else out.squeeze(1), query.offsets(), query.lengths(), **known_extremes(query)
    )
    return nested.transpose(1, 2) if has_heads else nested


def _sequences(nested: Any) -> Sequences:
    offsets, lengths = nested.offsets(), nested.lengths()
    return Sequences.between(offsets) if lengths is None else Sequences(offsets[:-1], offsets[:-1] + lengths)
