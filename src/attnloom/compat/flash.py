"""The functions of FlashAttention-2's `flash_attn` package."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom import masks, scores
from attnloom.api import attention, paged_attention
from attnloom.compat.ragged import Ragged, Sequences
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import SMALL, Type
from attnloom.expr.stock import array_argument
from attnloom.expr.tracing import Function
from attnloom.frontends.torch import FRONTEND
from attnloom.frontends.torch.tensors import has_values

Window = Sequence[int | Tensor] | Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, token, head, dim]`. Causality, windows and ALiBi line up the last query and the last key.

    With `return_attn_probs` the result is `(out, lse, empty)`, as from the original without dropout, and lse is
    `[batch, head, token]`.
    """
    if FRONTEND.is_staging():
        options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
        return FRONTEND.stage(flash_attn_func, q, k, v, *options)
    _check_probabilities(return_attn_probs, dropout_p)
    out, lse = attention(
        q,
        k,
        v,
        mask=window_mask(causal, window_size),
        score=flash_scores(softcap, alibi_slopes),
        scale=softmax_scale,
        q_offset=k.shape[1] - q.shape[1] if q.ndim == k.ndim == 4 else 0,
        dropout=dropout_p,
        layout="bshd",
        return_lse=True,
        deterministic=deterministic,
    )
    return (out, lse.transpose(1, 2).contiguous(), out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences that lie end to end in `[token, head, dim]`; lse is `[head, token]`.

    `cu_seqlens_q` and `cu_seqlens_k` hold where each starts, and where the last stops. With `block_table`, k and v are
    pages, `[page, slot, head, dim]`, and there is no gradient.
    """
    if FRONTEND.is_staging():
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
        return FRONTEND.stage(flash_attn_varlen_func, q, k, v, *lengths, *options, block_table)
    _check_probabilities(return_attn_probs, dropout_p)
    kv_rank = 3 if block_table is None else 4
    if (q.ndim, k.ndim, v.ndim) != (3, kv_rank, kv_rank):
        raise ValueError(
            "q, k and v must have the layout [token, head, dim], or k and v [page, slot, head, dim] with block_table, "
            f"but have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}."
        )
    _check_edges("q", cu_seqlens_q, max_seqlen_q, q.shape[0])
    _check_edges("k", cu_seqlens_k, max_seqlen_k, k.shape[0] if block_table is None else None)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(
            f"cu_seqlens_q has {len(cu_seqlens_q)} entries and cu_seqlens_k {len(cu_seqlens_k)}. "
            "Give each of them one more than there are sequences."
        )
    shared: dict[str, Any] = {"scale": softmax_scale, "return_lse": True, "deterministic": deterministic}
    if block_table is None:
        queries, keys = Sequences.between(cu_seqlens_q), Sequences.between(cu_seqlens_k)
        ragged = Ragged.of(queries, keys, q.shape[0], aligns_ends=True)
        mask, score = ragged.mask(*_reaches(causal, window_size)), flash_scores(softcap, None)
        if alibi_slopes is not None:
            score.append(_ragged_alibi(ragged, alibi_slopes, q.shape[1]))
        out, lse = attention(
            q[None], k[None], v[None], mask=mask, score=score, q_offset=0, dropout=dropout_p, layout="bshd", **shared
        )
        out, lse = out.squeeze(0), lse.squeeze(0)  # indexing would cost a copy in the backward pass
    elif dropout_p:
        raise UnsupportedError("There is no dropout over pages. Pass dropout_p=0.0, or no block_table.")
    else:
        shared |= {"mask": window_mask(causal, window_size), "score": flash_scores(softcap, alibi_slopes)}
        out, lse = paged_attention(q, k, v, block_table, cu_seqlens_k.diff(), q_lengths=cu_seqlens_q.diff(), **shared)
    return (out, lse.T.contiguous(), out.new_empty(0)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[batch, token, 3, head, dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, "batch, token")
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with the keys and values in `[batch, token, 2, head, dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, "batch, token")
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[token, 3, head, dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, "token")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with the keys and values in `[token, 2, head, dim]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, "token")
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _unpacked(name: str, packed: Tensor, outer: str) -> tuple[Tensor, ...]:
    """A view for each letter of the name."""
    if packed.ndim != outer.count(",") + 4 or packed.shape[-3] != len(name):
        raise ValueError(
            f"{name} must have the layout [{outer}, {len(name)}, head, dim], but has shape {tuple(packed.shape)}."
        )
    return packed.unbind(-3)


def window_mask(causal: bool, window_size: Window) -> masks.Mask | None:
    left, right = _reaches(causal, window_size)
    if left is None and (right is None or causal):
        return masks.causal() if causal else None
    return masks.band(left, right)


def flash_scores(softcap: float, alibi_slopes: Tensor | None) -> list[Function]:
    """The cap comes first, and so does not limit the bias."""
    capped: list[Function] = [scores.softcap(softcap)] if softcap else []
    return capped if alibi_slopes is None else [*capped, scores.alibi(alibi_slopes)]


def _reaches(causal: bool, window_size: Window) -> tuple[Any, Any]:
    is_pair = window_size.shape == (2,) if isinstance(window_size, Tensor) else isinstance(window_size, tuple | list)
    if not is_pair or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), with -1 for no limit, but is {window_size!r}.")
    return _reach(window_size[0]), 0 if causal else _reach(window_size[1])


def _reach(size: int | Tensor) -> int | Tensor | None:
    """A tensor is read only where that makes nobody wait."""
    if isinstance(size, Tensor):
        if not size.is_cpu or torch.compiler.is_compiling() or not has_values([size]):
            return size.long().where(size >= 0, SMALL)
        size = operator.index(size)
    return None if size < 0 else size


def _ragged_alibi(ragged: Ragged, slopes: Tensor, heads: int) -> Function:
    count = ragged.queries.starts.shape[0]
    if tuple(slopes.shape) not in ((heads,), (count, heads)):
        raise ValueError(
            f"alibi_slopes must have shape ({heads},) or ({count}, {heads}), but has {tuple(slopes.shape)}."
        )

    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        slope = slopes[h] if slopes.ndim == 1 else slopes[ragged.owners[q_idx], h]
        return score - slope * abs(ragged.diagonal(q_idx) - kv_idx)

    return alibi


def _check_probabilities(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p:
        raise UnsupportedError(
            "return_attn_probs with dropout asks for a tokens x tokens array, which is never formed. "
            "For the lse alone, call attnloom.attention with return_lse=True."
        )


def _check_edges(side: str, edges: Tensor, longest: int, tokens: int | None) -> None:
    """The values are checked only where that makes nobody wait; wrong ones cannot make a kernel leave an array."""
    name = f"cu_seqlens_{side}"
    if not isinstance(edges, Tensor):
        raise TypeError(f"{name} must be a tensor of ints, but is a {type(edges).__name__}.")
    array_argument(name, edges, Type.INT, {1: "[sequences + 1]"})
    if not edges.is_cpu or not has_values([edges]):
        return
    values = edges.numpy()
    lengths = values[1:] - values[:-1]
    if not len(values) or values[0] < 0 or (lengths < 0).any() or (tokens is not None and values[-1] > tokens):
        limit = "" if tokens is None else f" to at most the {tokens} tokens of {side}"
        raise ValueError(f"{name} must be running totals of the lengths, rising from 0{limit}, but is {values}.")
    if lengths.max(initial=0) > longest:
        raise ValueError(f"max_seqlen_{side} is {longest}, but {name} has a sequence of {lengths.max()}. Raise it.")
