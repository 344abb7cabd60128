"""The models whose indexer picks each query's keys, such as DeepSeek-V3.2."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnloom import masks
from attnloom.transformers.wrapping import NAME, wrap

_BUILDER = "build_attention_mask_from_topk"


class Picked(NamedTuple):
    """What a layer gets where it would turn its indexer's choice into a `[batch, 1, query, key]` tensor."""

    indices: Tensor


def selected_keys(module: Any, options: dict[str, Any], kv_len: int) -> masks.Mask | None:
    if (indices := options.get("indices")) is not None:
        return masks.selected(indices[:, None] if indices.ndim == 3 else indices)
    if (blocks := options.get("block_indices")) is None:
        return None
    mask = masks.selected(blocks, block=module.indexer.block_size)
    counts = options.get("real_key_counts")
    return mask if counts is None else mask & _real_and_causal(counts, blocks.shape[2], kv_len)


def _real_and_causal(counts: Tensor, q_len: int, kv_len: int) -> masks.Mask:
    """`counts` is a running count of real tokens up to the last query. It starts one lower for each unused slot."""
    keys = torch.arange(kv_len, device=counts.device)
    is_real = counts.diff().gather(1, (keys - counts[:, :1]).clamp(max=counts.shape[1] - 2)) > 0
    queries = torch.arange(-q_len, 0, device=counts.device) + counts.shape[1] - 1 + counts[:, :1]
    return masks.causal(queries, keys) & masks.dense(is_real[:, None, None])


def _keep_indices(original: Any, config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
    if config._attn_implementation == NAME:
        return Picked(topk_indices)
    return original(config, topk_indices, *args, **kwargs)


def prepare(source: Any) -> None:
    """`source` is the module that defines a model."""
    if hasattr(source, _BUILDER) and not hasattr(source, "attnloom_picks"):
        source.attnloom_picks = True
        wrap(source, _BUILDER, _keep_indices)
    # MiniMax-M3 keeps its padding from every implementation but "eager" and "sdpa", so it is passed on here.
    layer = getattr(source, "MiniMaxM3VLAttention", None)
    if layer is not None and hasattr(source, "create_compression_mask") and not hasattr(layer, "passes_counts"):
        layer.passes_counts, signature = True, inspect.signature(layer.forward)

        def with_counts(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            if module.indexer is not None and module.config._attn_implementation == NAME:
                kwargs["real_key_counts"] = signature.bind(module, *args, **kwargs).arguments["attention_mask"]
            return original(module, *args, **kwargs)

        wrap(layer, "forward", with_counts)
