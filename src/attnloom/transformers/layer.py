"""The function of transformers' attention interface."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from transformers import PreTrainedModel
from transformers.utils.output_capturing import _active_collector

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.call.arguments import Inputs
from attnloom.call.parsing import parse
from attnloom.compat.flex import mask_of
from attnloom.compat.ragged import Ragged, Sequences
from attnloom.errors import UnsupportedError
from attnloom.expr.tracing import Function
from attnloom.frontends.torch import FRONTEND
from attnloom.inspection.weights import weights
from attnloom.transformers.admission import STRAY, refuse_functions
from attnloom.transformers.batching import attend_in_batch
from attnloom.transformers.custom import Custom, custom_of
from attnloom.transformers.positions import place
from attnloom.transformers.rule import Rule, Tokens
from attnloom.transformers.selection import Picked, selected_keys
from attnloom.transformers.wrapping import NAME

# Models pass on all the keywords that they were given, so only those known to be about attention can be looked at.
_RARE = frozenset((*STRAY, "head_mask", "indices", "block_indices"))


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Rule | Picked | masks.Mask | BlockMask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Any = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `[batch, head, token, dim]` to `[batch, token, head, dim]`. A mask includes causality and the window."""
    custom, sinks = custom_of(module), s_aux if sinks is None else sinks
    if isinstance(attention_mask, Picked):  # the indexer has seen to padding and causality
        others["indices"], attention_mask, sliding_window = attention_mask.indices, None, None
    # Some models keep output_attentions from their layers.
    collected = _active_collector.get()  # type: ignore[no-untyped-call]
    wants_weights = bool(output_attentions) or (bool(collected) and any("attentions" in name for name in collected))
    if is_rare := any(name in _RARE for name in others):
        refuse_functions(others)
        if others.get("head_mask") is not None:
            raise UnsupportedError(f'attn_implementation="{NAME}" cannot honour `head_mask`. Use "eager".')
    is_plain = not is_rare and position_bias is None
    is_shared = is_plain and custom is None and cu_seq_lens_q is None and not dropout and not wants_weights
    if is_shared and type(attention_mask) is Rule and _is_decoding(query, key, sinks):
        return _decode(attention_mask, query, key, value, sinks, (scaling, softcap, bool(deterministic))), None
    score: list[Function] = [] if softcap is None else [scores.softcap(softcap)]
    if position_bias is not None:
        score.append(scores.bias(position_bias))
    if "read_index" in others:
        options: dict[str, Any] = {"score": score, "scale": scaling, "sinks": sinks}
        step = cu_seq_lens_q, cu_seq_lens_k, sliding_window, is_plain, others
        return attend_in_batch(module, query, key, value, options, *step), None
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    if attention_mask is None:
        is_causal = _is_causal(module) if is_causal is None else is_causal
        if others.get("indices") is not None or others.get("block_indices") is not None:
            is_causal = False
            if custom is not None and custom.mask is not None:
                raise UnsupportedError(
                    f"{type(module).__name__}'s indexer picks its keys, and keeps the padding to itself, so "
                    "customize's mask cannot replace its pattern. Leave this layer out of `layers`, or give a score."
                )
    options = _variant(
        query, key, attention_mask, is_causal, sliding_window, cu_seq_lens_q, cu_seq_lens_k, custom, score
    )
    if is_rare and (selected := selected_keys(module, others, key.shape[2])) is not None:
        options["mask"] = selected if options["mask"] is None else selected & options["mask"]
    return _run(query, key, value, options | {"scale": scaling}, sinks, dropout, bool(deterministic), wants_weights)


def _is_decoding(query: Tensor, key: Tensor, sinks: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or (sinks is not None and sinks.ndim != 1):
        return False
    batch, _, q_len, _ = query.shape
    return q_len == 1 and batch == key.shape[0]


def _decode(rule: Rule, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    """Generation waits for the host, so a step's layers share one parsed call. One query needs no change of layout."""
    if (parsed := rule.derived.get(key := (q.shape[1], *settings))) is None:
        (scale, softcap, deterministic), (q_at, kv_at) = settings, rule.offsets or (0, 0)
        score = None if softcap is None else scores.softcap(softcap)
        call, inputs = parse(FRONTEND, q, k, v, rule.mask, score, scale, q_at, kv_at, deterministic=deterministic)
        parsed = rule.derived[key] = call, inputs.captures, inputs.memo
    call, captures, memo = parsed
    return FRONTEND.attend(call, Inputs(q, k, v, sinks, captures, memo)).out.transpose(1, 2)  # type: ignore[no-any-return]


def _is_causal(module: Any) -> bool:
    """With no mask, "sdpa" follows a layer's own flag. Where only "eager" has been tried, that flag may be wrong."""
    return getattr(module, "is_causal", True) and not _is_eager_only(type(module).__module__)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_eager_only(source: str) -> bool:
    return _has_eager_models_only(source)


@functools.lru_cache(maxsize=256)
def _has_eager_models_only(source: str) -> bool:
    classes = [x for x in getattr(sys.modules.get(source), "__dict__", {}).values() if isinstance(x, type)]
    models = [x for x in classes if issubclass(x, PreTrainedModel) and x.__module__ == source]
    is_stock = source.startswith("transformers.models.")
    return is_stock and not any(x._supports_sdpa or x._supports_flash_attn for x in models)


def _variant(
    query: Tensor,
    key: Tensor,
    given: Any,
    is_causal: bool | None,
    window: int | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    custom: Custom | None,
    score: list[Function],
) -> dict[str, Any]:
    """The call's mask, score and offsets."""
    q_len, kv_len = query.shape[2], key.shape[2]
    mask: Any = None
    offsets, left, right = (0, 0), None, None
    if isinstance(given, Rule):
        mask, offsets = given.mask, given.offsets or offsets
    elif given is None:
        left = None if window is None else window - 1
        right = 0 if is_causal else left
        # As for "sdpa", a lone query follows its keys, and several start with them.
        offsets = kv_len - 1 if cu_seq_lens_q is None and q_len == 1 else 0, 0
    elif isinstance(given, masks.Mask):
        mask, offsets = given, (kv_len - q_len, 0)
    elif isinstance(given, BlockMask):
        mask = masks.Mask(mask_of(given, query, key))
    elif given.is_floating_point():
        score.append(scores.bias(given[..., :kv_len]))
    else:
        mask = masks.dense(given[..., :kv_len].bool())
    documents = None
    if cu_seq_lens_q is not None:
        if cu_seq_lens_k is None or query.shape[0] != 1:
            raise ValueError("cu_seq_lens_q describes one row of packed sequences, and needs cu_seq_lens_k beside it.")
        ragged = Ragged.of(Sequences.between(cu_seq_lens_q), Sequences.between(cu_seq_lens_k), q_len, aligns_ends=True)
        mask = masks.Mask(ragged.mask(left, right)) if mask is None else mask & ragged.mask(left, right)
        documents = ragged.owners[None]
    elif left is not None or right is not None:
        mask = masks.band(left, right)
    options = {"mask": mask, "score": score, "q_offset": offsets[0], "kv_offset": offsets[1]}
    if custom is None:
        return options
    if documents is not None and q_len != kv_len:
        raise UnsupportedError("A customised model takes cu_seq_lens_q only with an empty cache.")
    if isinstance(given, Rule) and given.offsets is None:
        placed = _placed(custom, given, documents, query, kv_len)
    elif custom.mask is None and isinstance(given, Rule):
        placed = {"score": custom.scores}
    elif custom.mask is None:  # the layer's own mask keeps its offsets, so the score reads its positions from an array
        row = query.new_zeros((1, kv_len), dtype=torch.int32) if documents is None else documents
        placed = {"score": place(custom, Tokens(kv_len - q_len, documents=row), query, kv_len)["score"]}
    elif given is None:
        placed = place(custom, Tokens(kv_len - q_len, documents=documents), query, kv_len)
    else:
        raise UnsupportedError(
            "customize's mask takes the place of the model's pattern, but this layer got its pattern and padding "
            "in one mask of four axes. Pass a [batch, token] attention_mask, or customize only the score."
        )
    return options | placed | {"score": [*score, *placed["score"]]}


def _placed(custom: Custom, rule: Rule, documents: Tensor | None, query: Tensor, kv_len: int) -> dict[str, Any]:
    if documents is not None or torch.compiler.is_compiling():
        tokens = rule.tokens if documents is None else rule.tokens._replace(documents=documents)
        return place(custom, tokens, query, kv_len)
    if (key := (custom, query.shape[1])) not in rule.derived:
        rule.derived[key] = place(custom, rule.tokens, query, kv_len)
    return rule.derived[key]  # type: ignore[no-any-return]


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    sinks: Tensor | None,
    dropout: float,
    deterministic: bool,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    has_own_sinks = sinks is not None and sinks.ndim == 4 and sinks.numel() != query.shape[1]  # one for each query
    options["sinks"] = None if sinks is None or has_own_sinks else sinks.flatten()
    kept = None
    if has_own_sinks or not wants_weights:
        arrays = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        rate = 0.0 if wants_weights else float(dropout)
        out, lse = attention(
            *arrays, **options, dropout=rate, layout="bshd", return_lse=True, deterministic=deterministic
        )
        if sinks is not None and has_own_sinks:
            kept = torch.sigmoid(lse.transpose(1, 2)[..., None] - sinks)
            out = (out * kept.transpose(1, 2)).to(out.dtype)
        if not wants_weights:
            return out, None
    # The output comes from the weights, so that their gradient can be asked for, as attribution methods do.
    shares = weights(query, key, **options)
    shares = torch.nn.functional.dropout(shares if kept is None else (shares * kept).to(shares.dtype), dropout)
    out = shares.unflatten(1, (key.shape[1], -1)) @ value[:, :, None].to(shares.dtype)
    return out.flatten(1, 2).transpose(1, 2).contiguous(), shares
