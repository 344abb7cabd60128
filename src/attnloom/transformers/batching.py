"""transformers' continuous batching (`generate_batch`, `transformers serve`) on `paged_attention`.

A step in which every request decodes comes with a block table, and reads the pool in place. For any other step, and for
every step of a model with sliding windows, transformers gathers each request's keys end to end, and those are read as
pages of one token.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache, continuous_api, initialization

from attnloom import masks
from attnloom.api import paged_attention
from attnloom.errors import UnsupportedError
from attnloom.transformers.custom import custom_of
from attnloom.transformers.wrapping import NAME, wrap


def install() -> None:
    wrap(continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_implementation)
    wrap(continuous_api, "resolve_continuous_batching_config", _resolve)
    wrap(PagedAttentionCache, "__init__", _make_cache)


def _keep_implementation(original: Any, manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if model.config.get_text_config()._attn_implementation != NAME:
        original(manager, model, *args, **kwargs)


def _resolve(original: Any, config: Any, cb_config: Any, workload_hints: Any, **others: Any) -> Any:
    """transformers gives CUDA graphs, asynchronous batching and block tables by name, to FlashAttention alone."""
    if config._attn_implementation != NAME:
        return original(config=config, cb_config=cb_config, workload_hints=workload_hints, **others)
    like_flash, sized, without_table = copy.copy(config), copy.copy(cb_config), copy.copy(cb_config)
    like_flash._attn_implementation_internal, without_table.max_blocks_per_request = f"flash_{NAME}", 0
    resolved = original(config=like_flash, cb_config=without_table, workload_hints=workload_hints, **others)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * (not getattr(config, "sliding_window", None))
    if set(kinds) == {"full_attention"}:
        initialization.resolve_using_hints(sized, workload_hints)
        initialization.resolve_without_hints(sized)
        resolved.max_blocks_per_request = sized.max_blocks_per_request
    return resolved


def _make_cache(original: Any, cache: Any, config: Any, *args: Any, **kwargs: Any) -> None:
    """transformers looks up the keys that each layer writes, and a layer that borrows another's writes none."""
    try:
        original(cache, config, *args, **kwargs)
    except KeyError as error:
        if config._attn_implementation != NAME or not getattr(config, "num_kv_shared_layers", 0):
            raise
        raise UnsupportedError(
            "transformers' continuous batching cannot make a cache for layers that share their keys and values "
            f"(num_kv_shared_layers={config.num_kv_shared_layers}), with any attn_implementation. Use `generate`."
        ) from error


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_in_batch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: dict[str, Any],
    q_edges: Tensor,
    kv_edges: Any,
    window: int | None,
    is_plain: bool,
    step: Any,
) -> Any:
    """From `[1, head, token, dim]` to `[1, token, head, dim]`. The edges are transformers' running totals."""
    if not is_plain:
        raise UnsupportedError(f"Continuous batching cannot run {type(module).__name__}'s position bias or indexer.")
    step["cu_seq_lens_k"] = kv_edges
    if (cache := step.get("cache")) is not None:  # older releases leave the cache to the attention function
        if "max_seqlen_k" in step:
            key, value = _update_before_5_19(cache, key, value, module.layer_idx, window, step)
        else:
            key, value = cache.update(key, value, module.layer_idx, step)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    table, kv_edges = step.get("block_table"), step["cu_seq_lens_k"]
    mask: Any = masks.sliding_window(window) if window else masks.causal()
    if (custom := custom_of(module)) is not None:
        if window:
            raise UnsupportedError(
                "Continuous batching drops the keys outside a layer's sliding window, and their positions, so that "
                f"layer cannot be customised. Leave layer {module.layer_idx} out of `layers`, or use `generate`."
            )
        mask, options["score"] = mask if custom.mask is None else custom.mask, [*options["score"], *custom.scores]
    once = _for_the_step(q_edges, module.layer_idx)
    if options["sinks"] is not None:
        options["sinks"] = options["sinks"].flatten()
    if table is not None:
        pool, lengths = (step["k_cache"], step["v_cache"]), once("lengths", kv_edges.diff)
        rows, slots = once(table.data_ptr(), lambda: _new_slots(table, lengths, pool[0].shape[1]))
        for pages, new in zip(pool, (k, v), strict=True):
            pages.flatten(0, 1).index_copy_(0, slots, new.index_select(0, rows))
        return paged_attention(q, *pool, table, lengths, mask=mask, **options)[None]
    table, lengths, q_lengths = once(("pages", window), lambda: _as_pages(q_edges, kv_edges, step["max_length_k"]))
    return paged_attention(q, k[:, None], v[:, None], table, lengths, q_lengths=q_lengths, mask=mask, **options)[None]


def _update_before_5_19(cache: Any, key: Tensor, value: Tensor, layer: int, window: int | None, step: Any) -> Any:
    """What later releases' `cache.update` does: it leaves this layer's share of everything in `step`."""
    kind = "sliding_attention" if window else "full_attention"
    for name, given in ("cu_seq_lens_k", step["cu_seq_lens_k"]), ("max_length_k", step["max_seqlen_k"]):
        step[name] = given[kind] if isinstance(given, dict) else given
    if step["block_table"] is None:
        k, v = cache.update(key, value, layer, step["read_index"], step["write_index"])
        return k.transpose(0, 1)[None], v.transpose(0, 1)[None]
    if hasattr(cache, "get_cache_for_block_table"):
        group, *pools = cache.get_cache_for_block_table(layer)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        pools = [x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)]
    step.update(block_table=step["block_table"][group], k_cache=pools[0], v_cache=pools[1])
    return key, value


def _for_the_step(q_edges: Any, layer: int) -> Callable[[Any, Callable[[], Any]], Any]:
    """Lets the layers share what they derive, for one pass only: a CUDA graph is recorded in a second one."""
    last, known = getattr(q_edges, "attnloom_step", (layer, {}))
    known = known if last < layer else {}
    q_edges.attnloom_step = layer, known
    return lambda key, derive: known[key] if key in known else known.setdefault(key, derive())


def _new_slots(table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Which new token to write where. A request that only pads the batch has no page, and repeats the first's write."""
    rows = torch.arange(len(lengths), device=lengths.device) * (lengths > 0)
    last = lengths[rows].long() - 1
    return rows, table[rows, last // page_size].long() * page_size + last % page_size


def _as_pages(q_edges: Tensor, kv_edges: Tensor, longest: int) -> tuple[Tensor, Tensor, Tensor]:
    table = kv_edges[:-1, None] + torch.arange(longest, dtype=kv_edges.dtype, device=kv_edges.device)
    return table, kv_edges.diff(), q_edges.diff()
