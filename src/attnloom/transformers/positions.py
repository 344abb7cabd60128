"""A customised layer's functions, whose positions count from a document's first real token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from attnloom import masks
from attnloom.errors import UnsupportedError
from attnloom.expr.tracing import Function, Role, index, trace
from attnloom.inspection.weights import weights
from attnloom.transformers.custom import Custom
from attnloom.transformers.rule import Tokens, for_each_token, shared

_PAIRS_AT_ONCE = 2**24
_DROPPED = (
    "The mask given to customize shows keys that this layer's sliding-window cache has dropped. Keep it within the "
    "model's window, leave this layer out of `layers`, or pass transformers.DynamicCache(), which keeps every key."
)


def place(custom: Custom, tokens: Tokens, q: Tensor, kv_len: int) -> dict[str, Any]:
    """The score, the offsets and the mask, if there is one. `q` is `[batch, head, token, dim]`."""
    q_len, (q_first, kv_first, padding, _) = q.shape[2], tokens
    positions = _positions(tokens)
    options = _options(custom, tokens, positions, q_len, kv_len)
    if custom.mask is None:
        return {name: value for name, value in options.items() if name != "mask"}
    if padding is None and (isinstance(q_first, Tensor) or kv_first + kv_len > q_first + q_len > kv_first):
        # A static cache has slots that are not filled yet, and the mask need not be causal.
        options["mask"] = options["mask"] & masks.padding(q_first + q_len - kv_first)
    if not isinstance(kv_first, Tensor) and kv_first > 0:
        _check_dropped(custom, tokens, positions, q)
    return options | {"mask": shared(options["mask"])}


def _positions(tokens: Tokens) -> Tensor | None:
    """`[batch, token]` over whole rows, or None where a token's position is its place in the row."""
    padding, documents = tokens.padding, tokens.documents
    if documents is None:
        return None if padding is None else (padding.cumsum(1, dtype=torch.int32) - 1).clamp(min=0)
    documents = documents.contiguous()
    is_real = torch.ones_like(documents) if padding is None else for_each_token(padding, 0, documents.shape[1]).long()
    before = is_real.cumsum(1) - is_real
    return before - before.gather(1, torch.searchsorted(documents, documents))


def _options(custom: Custom, tokens: Tokens, positions: Tensor | None, q_len: int, kv_len: int) -> dict[str, Any]:
    q_first, kv_first, padding, documents = tokens
    mask = None if custom.mask is None else masks.Mask(custom.mask)
    if positions is None:
        return {"mask": mask, "score": custom.scores, "q_offset": q_first, "kv_offset": kv_first}
    sides = for_each_token(positions, q_first, q_len), for_each_token(positions, kv_first, kv_len)
    if mask is not None:
        mask = masks.Mask(_moved(mask, Role.MASK, *sides))
        if padding is not None:
            mask = mask & masks.dense(for_each_token(padding, kv_first, kv_len)[:, None, None])
        if documents is not None:
            mask = mask & masks.documents(for_each_token(documents, q_first, q_len), documents)
    scores = tuple(_moved(score, Role.SCORE, *sides) for score in custom.scores)
    return {"mask": mask, "score": scores, "q_offset": 0, "kv_offset": 0}


def _moved(function: Function, role: Role, of_queries: Tensor, of_keys: Tensor) -> Function:
    """The function with positions from these arrays. `attnloom.index` inside it still gives the call's indices."""

    def moved(*args: Any) -> Any:
        *others, q_idx, kv_idx = args
        row = others[-2] if of_keys.shape[0] > 1 else 0
        args = (*others, of_queries[row, index(q_idx)], of_keys[row, index(kv_idx)])
        if torch.compiler.is_dynamo_compiling():
            return function(*args)
        return q_idx.recorder.replay(trace(function, role, of_keys.device), dict(zip(role.value, args, strict=True)))

    return moved


def _check_dropped(custom: Custom, tokens: Tokens, positions: Tensor | None, q: Tensor) -> None:
    """Run the mask on the keys before the cache's first."""
    batch, heads, q_len, _ = q.shape
    queries, dropped = q.new_zeros(batch, heads, q_len, 1), int(tokens.kv_first)
    step, shows = max(1, _PAIRS_AT_ONCE // max(1, batch * heads * q_len)), q.new_zeros((), dtype=torch.bool)
    for first in range(0, dropped, step):
        count = min(step, dropped - first)
        options = _options(Custom(custom.mask, ()), tokens._replace(kv_first=first), positions, q_len, count)
        shows = shows | weights(queries, q.new_zeros(1, 1, count, 1), **options).any()
    if torch.compiler.is_compiling():
        torch._assert_async(~shows, _DROPPED)
    elif shows:
        raise UnsupportedError(_DROPPED)
