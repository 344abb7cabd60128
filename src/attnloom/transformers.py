"""Importing this module lets Hugging Face models take `attn_implementation="attnloom"`."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import AttentionInterface, AttentionMaskInterface

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.compat.flex import mask_of
from attnloom.compat.ragged import Ragged, Sequences
from attnloom.errors import UnsupportedError
from attnloom.expr.tracing import Function

__all__: list[str] = []

# Models pass on all the keywords that they were given, so only those known to change attention can be refused.
_REFUSED = ("output_attentions", "head_mask", "sinks", "indices", "block_indices", "block_table", "read_index")
_NOT_A_TENSOR = (
    'This model computes with its attention mask as a tensor, which attn_implementation="attnloom" never builds. '
    'Load it with "sdpa" or "eager".'
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Rule:
    """What a model gets in place of a `[batch, 1, query, key]` tensor, and hands to each of its layers."""

    mask: masks.Mask
    shape: tuple[int, ...]
    ndim: int = 4

    def to(self, device: Any, non_blocking: bool = False) -> _Rule:
        """A model that is spread over devices sends each layer's arguments to that layer's."""
        frozen = self.mask._function
        if isinstance(device, torch.dtype) or not isinstance(frozen, masks.Frozen):
            return self
        arrays = tuple(x.to(device, non_blocking=non_blocking) for x in frozen.traced.arrays)
        if all(moved is x for moved, x in zip(arrays, frozen.traced.arrays, strict=True)):
            return self
        return _Rule(masks.Mask(masks.Frozen(frozen.traced._replace(arrays=arrays), frozen.name)), self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Rule, (self.mask, self.shape)

    def contiguous(self) -> _Rule:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"The attention mask has no `{name}`. {_NOT_A_TENSOR}")

    def _refuse(self, *args: Any) -> NoReturn:
        raise UnsupportedError(_NOT_A_TENSOR)

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = __lt__ = __gt__ = _refuse
    __and__ = __or__ = __invert__ = _refuse


def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Function,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | _Rule | None = None,
    **for_other_implementations: Any,
) -> _Rule:
    if isinstance(attention_mask, _Rule):  # with a static cache, `generate` makes the mask early and passes it in
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must have 2 or 4 axes, but has shape {tuple(attention_mask.shape)}.")
    # A static cache advances its offset in place, before the layers read it.
    q_first, kv_first = (x.clone() if isinstance(x, Tensor) else x for x in (q_offset, kv_offset))
    is_real = None if attention_mask is None else _for_each_key(attention_mask, kv_first, kv_length)

    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        by_model = mask_function(b, h, q_idx + q_first, kv_idx + kv_first)
        return by_model if is_real is None else by_model & is_real[b if is_real.shape[0] > 1 else 0, kv_idx]

    mask = masks.Mask(visible)
    # Frozen, it is traced once and scheduled once for all the layers.
    return _Rule(mask if torch.compiler.is_compiling() else mask.frozen(), (batch_size, 1, q_length, kv_length))


def _for_each_key(padding: Tensor, first: int | Tensor, count: int) -> Tensor:
    """A static cache is longer than the padding mask, and its compiled steps need a shape that does not grow."""
    positions = (torch.arange(count, device=padding.device) + first).clamp(max=padding.shape[1])
    return torch.nn.functional.pad(padding.bool(), (0, 1))[:, positions]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Rule | BlockMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From `[batch, head, token, dim]` to `[batch, token, head, dim]`. A mask includes causality and the window."""
    for name in _REFUSED:
        if others.get(name) is not None and others[name] is not False:
            raise UnsupportedError(f'attn_implementation="attnloom" cannot honour `{name}`. Use "eager".')
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    q_len, kv_len = query.shape[2], key.shape[2]
    score: list[Function] = [] if softcap is None else [scores.softcap(softcap)]
    if position_bias is not None:
        score.append(scores.bias(position_bias))
    mask: Function | None = None
    left = right = None
    if isinstance(attention_mask, _Rule):
        mask = attention_mask.mask
    elif isinstance(attention_mask, BlockMask):
        mask = mask_of(attention_mask, query, key)
    elif attention_mask is None:
        left = None if sliding_window is None else sliding_window - 1
        right = 0 if (getattr(module, "is_causal", True) if is_causal is None else is_causal) else left
    elif attention_mask.is_floating_point():
        score.append(scores.bias(attention_mask[..., :kv_len]))
    else:
        mask = masks.dense(attention_mask[..., :kv_len].bool())
    if cu_seq_lens_q is not None:
        if cu_seq_lens_k is None or query.shape[0] != 1:
            raise ValueError("cu_seq_lens_q describes one row of packed sequences, and needs cu_seq_lens_k beside it.")
        ragged = Ragged.of(Sequences.between(cu_seq_lens_q), Sequences.between(cu_seq_lens_k), q_len, aligns_ends=True)
        mask = ragged.mask(left, right) if mask is None else masks.Mask(mask) & ragged.mask(left, right)
    elif left is not None or right is not None:
        mask = masks.band(left, right)
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        mask=mask,
        score=score,
        scale=scaling,
        # With no mask, as for "sdpa", a lone query follows its keys, and several start with them.
        q_offset=kv_len - 1 if attention_mask is None and cu_seq_lens_q is None and q_len == 1 else 0,
        sinks=None if s_aux is None else s_aux.flatten(),
        dropout=float(dropout),
        layout="bshd",
        deterministic=bool(deterministic),
    )
    return out, None


AttentionInterface.register("attnloom", _attend)
AttentionMaskInterface.register("attnloom", _make_mask)
