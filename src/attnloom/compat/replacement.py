"""`replace_sdpa`: a torch function mode that takes over SDPA and `nn.MultiheadAttention`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnloom.compat import recomputation
from attnloom.compat.multihead import multi_head_attention
from attnloom.compat.sdpa import ERRORS, Scores, check_functions, with_variant
from attnloom.errors import UnsupportedError
from attnloom.expr.tracing import Function

Where = Callable[[Tensor, Tensor], bool]

_SDPA, _MULTI_HEAD = functional.scaled_dot_product_attention, functional.multi_head_attention_forward


def replace_sdpa(
    *, mask: Function | None = None, score: Scores = None, where: Where | None = None
) -> AbstractContextManager[Any]:
    """A context in which torch's `scaled_dot_product_attention` and `nn.MultiheadAttention` run on attnloom.

    It holds for the thread that enters it, and the innermost wins. What a checkpoint recomputes gets the mask and
    score of its forward pass, wherever `backward` is called. A call that attnloom refuses goes to torch with a warning,
    unless it was to get the mask or score: then it raises.

    Args:
        mask: Anded with each call's own. Where the lengths differ, it sees the last query and the last key lined up.
        score: A function or a list of them, applied after the call's own bias.
        where: `(q, k) -> bool`, on a call's `[..., head, token, dim]` tensors: whether it gets the mask and score.
    """
    check_functions(mask, score)
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function (q, k) -> bool, but is a {type(where).__name__}.")
    return _Replacement(mask, score, where)


class _Replacement(recomputation.Recomputed):
    """While any function mode is active, torch's modules leave out their fused paths, which would bypass it."""

    def __init__(self, mask: Function | None, score: Scores, where: Where | None) -> None:
        super().__init__()
        self.mask, self.score, self.where = mask, score, where
        self.has_warned = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _SDPA:
            return self._attend(*args, **(kwargs or {}))
        if function is _MULTI_HEAD:
            return multi_head_attention(self._attend, self._variant, *args, **(kwargs or {}))
        return function(*args, **(kwargs or {}))

    def _variant(self, query: Tensor, key: Tensor) -> tuple[Function | None, Scores]:
        mask, score = (self.mask, self.score) if self.where is None or self.where(query, key) else (None, None)
        if not torch.compiler.is_compiling() and not self.follow_functions() and not (mask is None and score is None):
            raise UnsupportedError(
                "This attention runs inside an autograd.Function with setup_context, whose backward pass would not "
                "get replace_sdpa's mask and score. Enter replace_sdpa inside the function that it calls."
            )
        return mask, score

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        mask, score = self._variant(query, key)
        given = query, key, value, attn_mask, dropout_p, is_causal
        if mask is not None or score is not None or torch.compiler.is_compiling():
            return with_variant(*given, scale, enable_gqa, mask, score)
        try:
            return with_variant(*given, scale, enable_gqa, None, None)
        except ERRORS as error:
            reason = str(error)
        with recomputation.only(None):  # or an outer context would take the call
            out = _SDPA(*given, scale=scale, enable_gqa=enable_gqa)
        if not self.has_warned:
            self.has_warned = True
            warnings.warn(f"replace_sdpa leaves a call to torch: {reason}", stacklevel=3)
        return out
