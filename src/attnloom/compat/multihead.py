"""`torch.nn.functional.multi_head_attention_forward`, whose own call of SDPA no function mode can see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnloom.compat.sdpa import SDPAValueError, variant
from attnloom.inspection.weights import weights


def multi_head_attention(
    attend: Callable[..., Tensor],
    variant_for: Callable[[Tensor, Tensor], tuple[Any, Any]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The original's arguments follow `attend`, which is like SDPA, and `variant_for`, which gives a mask and score."""
    is_batched = functional._mha_shape_check(query, key, value, key_padding_mask, attn_mask, num_heads)  # type: ignore[attr-defined]
    if query.shape[-1] != embed_dim_to_check:
        raise AssertionError(f"query has {query.shape[-1]} features, but embed_dim is {embed_dim_to_check}.")
    if is_causal and attn_mask is None:
        raise SDPAValueError("is_causal is a hint that attn_mask is causal. Pass that mask too.")
    if query is key is value and not use_separate_proj_weight:
        projected = functional.linear(query, in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        matrices: Any = (
            (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight.chunk(3)
        )
        biases = (None, None, None) if in_proj_bias is None else in_proj_bias.chunk(3)
        projected = tuple(functional.linear(*x) for x in zip((query, key, value), matrices, biases, strict=True))
    q, k, v = (_split_heads(x if is_batched else x[:, None], num_heads) for x in projected)
    k, v = (x if static is None else static.unflatten(0, q.shape[:2]) for x, static in ((k, static_k), (v, static_v)))
    is_causal = is_causal and key_padding_mask is None and not need_weights  # where the original trusts the hint
    bias = _bias(None if is_causal else attn_mask, key_padding_mask, q, k.shape[2])
    k, v = (_with_extra_keys(x, learned, add_zero_attn) for x, learned in ((k, bias_k), (v, bias_v)))
    if bias is not None and bias.shape[-1] != k.shape[2]:
        bias = functional.pad(bias, (0, k.shape[2] - bias.shape[-1]))
    rate, shares = dropout_p if training else 0.0, None
    if need_weights:
        shares = weights(q, k, **variant(q.shape[2], k.shape[2], bias, False, *variant_for(q, k)))
        shares = functional.dropout(shares, rate)
        out = shares @ v
        shares = shares.mean(1) if average_attn_weights else shares
        shares = shares if is_batched else shares.squeeze(0)
    else:
        out = attend(q, k, v, bias, rate, is_causal)
    out = functional.linear(out.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return out if is_batched else out.squeeze(1), shares


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """From `[token, batch, feature]` to `[batch, head, token, dim]`."""
    return torch.unflatten(x, 2, (heads, -1)).permute(1, 2, 0, 3)


def _with_extra_keys(x: Tensor, learned: Tensor | None, adds_zero: bool) -> Tensor:
    if learned is not None:
        x = torch.cat([x, _split_heads(learned, x.shape[1]).expand(x.shape[0], -1, -1, -1).to(x.dtype)], 2)
    return functional.pad(x, (0, 0, 0, 1)) if adds_zero else x


def _bias(attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, kv_len: int) -> Tensor | None:
    """The two masks' sum, which broadcasts to `[batch, head, query, key]`. A boolean one is True where hidden."""
    batch, heads, q_len = q.shape[:3]
    total = None
    if attn_mask is not None:
        if attn_mask.shape != (wanted := (batch * heads, q_len, kv_len)[-attn_mask.ndim :]):
            raise SDPAValueError(f"attn_mask has shape {tuple(attn_mask.shape)}, but must have {wanted}.")
        total = _additive(attn_mask, q) if attn_mask.ndim == 2 else _additive(attn_mask, q).unflatten(0, (batch, heads))
    if padding is not None:
        if padding.shape != (shape := (batch, kv_len)[-padding.ndim :]):
            raise AssertionError(f"key_padding_mask has shape {tuple(padding.shape)}, but must have {shape}.")
        of_keys = _additive(padding, q).reshape(batch, 1, 1, kv_len)
        total = of_keys if total is None else total + of_keys
    return total


def _additive(mask: Tensor, q: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.zeros_like(mask, dtype=q.dtype).masked_fill(mask, -torch.inf)
