"""`torch.nn.functional.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.compat.ragged import Ragged, Sequences
from attnloom.errors import TraceError, UnsupportedError
from attnloom.expr.tracing import Function
from attnloom.frontends.torch import FRONTEND
from attnloom.frontends.torch.internals import known_extremes, ragged_axis

Scores = Function | Sequence[Function] | None


# torch raises RuntimeError for every bad argument, and its callers catch that.
class SDPAValueError(ValueError, RuntimeError): ...


class SDPATypeError(TypeError, RuntimeError): ...


class SDPAIndexError(IndexError, RuntimeError): ...


class SDPATraceError(TraceError, RuntimeError): ...


class SDPAUnsupportedError(UnsupportedError, RuntimeError): ...


ERRORS = (SDPATraceError, SDPAUnsupportedError, SDPAValueError, SDPATypeError, SDPAIndexError)  # the narrowest first


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | masks.Mask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on `[..., head, token, dim]`, whose leading axes broadcast, or on jagged nested tensors.

    A boolean `attn_mask` is True where visible, and its empty tiles are skipped; a float one is added to the scores.
    It may also be a `Mask`. That and `is_causal` line up the first query and the first key.
    """
    return with_variant(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, None, None)


def with_variant(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | masks.Mask | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    mask: Function | None,
    score: Scores,
) -> Tensor:
    """The same call with a further mask and score, which see the last query and the last key lined up."""
    given = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, mask, score
    if FRONTEND.is_staging() and not query.is_nested and not _is_causal_bias(attn_mask):
        return FRONTEND.stage(with_variant, *given)  # type: ignore[no-any-return]
    try:
        return _attend(*given)
    except (ValueError, TypeError, IndexError) as error:
        kind = next(kind for kind in ERRORS if isinstance(error, kind.__bases__[0]))
        raise kind(*error.args).with_traceback(error.__traceback__) from error.__cause__


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | masks.Mask | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    mask: Function | None,
    score: Scores,
) -> Tensor:
    for name, array in ("query", query), ("key", key), ("value", value):
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} must be a torch tensor, but is a {type(array).__name__}.")
        if array.is_nested and array.layout != torch.jagged:
            raise UnsupportedError(f"{name} is a strided nested tensor. Build it with layout=torch.jagged, or pad it.")
        if array.ndim < 2:
            raise ValueError(f"{name} must have the layout [..., token, dim], but has shape {tuple(array.shape)}.")
    if dropout_p == 1:
        return _attend(query, key, value, attn_mask, 0.0, is_causal, scale, enable_gqa, mask, score) * 0
    options: dict[str, Any] = {"scale": scale, "dropout": dropout_p, "q_offset": 0}
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None or mask is not None or score is not None:
            raise UnsupportedError("Nested tensors take no attn_mask, mask or score. Use is_causal, or pad them.")
        return _jagged(query, key, value, is_causal, enable_gqa, options)
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = _match_heads([_with_rank(x, max(rank, 4)) for x in (query, key, value)], enable_gqa)
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
        q = q.expand(*batch, -1, -1, -1)
    if isinstance(attn_mask, Tensor) and not _is_causal_bias(attn_mask):
        if attn_mask.ndim > rank:
            raise ValueError(f"attn_mask has shape {tuple(attn_mask.shape)}, but the scores have only {rank} axes.")
        attn_mask = _one_batch_axis(_with_rank(attn_mask, q.ndim), batch)
    options |= variant(q.shape[-2], k.shape[-2], attn_mask, is_causal, mask, score)
    out, _ = attend_like_q(*(_one_batch_axis(x, batch) for x in (q, k, v)), **options)
    return out if rank == 4 else out.view((*batch, *out.shape[1:])[-rank:])


def variant(
    q_len: int, kv_len: int, attn_mask: Any, is_causal: bool, mask: Function | None, score: Scores
) -> dict[str, Any]:
    """The mask, score and offset of an SDPA call that has a further mask and score."""
    is_plain = mask is None and score is None
    q_offset = 0 if is_plain else kv_len - q_len
    parts: list[Any] = [masks.causal() if is_plain else masks.band(None, -q_offset)] if is_causal else []
    changes: list[Function] = []
    if _is_causal_bias(attn_mask):
        parts.append(masks.band(None, _reach(attn_mask, q_len, kv_len) - q_offset))
    elif isinstance(attn_mask, masks.Mask):
        parts.append(attn_mask)
    elif isinstance(attn_mask, Tensor):
        if attn_mask.is_floating_point():
            changes.append(scores.bias(attn_mask))
        else:
            parts.append(masks.dense(attn_mask))
    elif attn_mask is not None:
        fix = " Wrap a function in attnloom.masks.Mask." if callable(attn_mask) else ""
        raise TypeError(f"attn_mask must be a tensor or a Mask, but is a {type(attn_mask).__name__}.{fix}")
    changes.extend(listed(score))
    for part in parts:
        mask = part if mask is None else part & mask
    return {"mask": mask, "score": changes or None, "q_offset": q_offset}


def listed(score: Any) -> tuple[Function, ...]:
    return tuple(score) if isinstance(score, list | tuple) else () if score is None else (score,)


def check_functions(mask: Any, score: Any) -> None:
    """For those that are kept for later calls, where an error would be far from its cause."""
    for name, function, stock in [("mask", mask, "masks.dense"), *(("score", x, "scores.bias") for x in listed(score))]:
        if function is not None and not callable(function):
            kind = type(function).__name__
            raise TypeError(f"{name} must be a function, but is a {kind}. For an array, pass {stock}(array).")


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
    if not all(count == 1 or count == heads or (enable_gqa and count and heads % count == 0) for count in counts):
        fix = "The last two must divide the first." if enable_gqa else "For grouped heads, pass enable_gqa=True."
        raise ValueError(f"query, key and value have {counts[0]}, {counts[1]} and {counts[2]} heads. {fix}")
    if counts[1] != counts[2]:
        shared = math.lcm(counts[1], counts[2])
        k, v = k.repeat_interleave(shared // counts[1], -3), v.repeat_interleave(shared // counts[2], -3)
    return q if counts[0] == heads else q.expand(*q.shape[:-3], heads, -1, -1), k, v


def _is_causal_bias(attn_mask: Any) -> bool:
    return type(attn_mask).__name__ == "CausalBias"  # by name, since importing its module imports Dynamo


def _reach(bias: Any, q_len: int, kv_len: int) -> int:
    """The last key that the first query sees under `causal_upper_left` or `causal_lower_right`."""
    if (bias.seq_len_q, bias.seq_len_kv) != (q_len, kv_len):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but there are {q_len} and {kv_len}."
        )
    return kv_len - q_len if bias.variant.name == "LOWER_RIGHT" else 0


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
