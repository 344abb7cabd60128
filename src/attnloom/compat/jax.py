"""`jax.nn.dot_product_attention`, and an `attention_fn` for Flax's attention layers."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from attnloom import masks, scores
from attnloom.api import attention
from attnloom.call.parsing import parse
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import BATCH, HEAD, const, substitute
from attnloom.expr.tracing import Function
from attnloom.frontends.jax import FRONTEND
from attnloom.inspection.weights import weights_of

_BACKENDS = {None: None, "cudnn": None, "xla": "portable"}
_HIDDEN = -0.7 * float(np.finfo(np.float32).max)  # the logit that JAX gives a hidden key


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`. As there, a query that sees no key gives the mean of the values.

    `implementation="xla"` selects the `portable` back end, which is made of XLA's own operations; `"cudnn"` and `None`
    select the fastest fused kernel.
    """
    if implementation not in _BACKENDS:
        raise ValueError(f'implementation must be "xla", "cudnn" or None, but is {implementation!r}.')
    shape = jnp.shape(query)
    q, k, v = (x.reshape((1,) * (4 - x.ndim) + x.shape) for x in map(jnp.asarray, (query, key, value)))
    parts = [] if mask is None else [masks.dense(jnp.asarray(mask))]
    if local_window_size is not None:
        reaches = (local_window_size,) * 2 if isinstance(local_window_size, int) else local_window_size
        parts.append(masks.band(*reaches))
    q_lengths, kv_lengths = (None if x is None else jnp.asarray(x) for x in (query_seq_lengths, key_value_seq_lengths))
    if q_lengths is not None or kv_lengths is not None:
        parts.append(masks.padding(k.shape[1] if kv_lengths is None else kv_lengths, q_lengths))
    out, lse = attention(
        q, k, v, mask=_all_of(parts, is_causal), score=_added(bias), scale=scale, q_offset=0, layout="bshd",
        return_lse=True, backend=_BACKENDS[implementation],
    )  # fmt: skip
    if parts:
        is_empty = lse == -math.inf
        if q_lengths is not None:
            is_empty &= (jnp.arange(q.shape[1])[None] < q_lengths[:, None])[..., None]
        out = _mean_where(is_empty, out, v)
    if not return_residual:
        return out.reshape(shape[:-1] + out.shape[-1:])
    residual = jax.lax.stop_gradient(jnp.maximum(lse, _HIDDEN).astype(k.dtype))
    return out.reshape(shape[:-1] + out.shape[-1:]), residual.reshape(shape[:-1])


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | Function | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
    score: Function | Sequence[Function] | None = None,
) -> Array:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    The layer's `mask` may be an array, as in Flax, or one of attnloom's masks, which then needs no memory. Bind `score`
    with `functools.partial`. Positions start at 0 on both sides, and `b` counts over all the batch axes.
    With `sow_weights`, the weights are computed beside the fused kernel, and take quadratic memory.
    """
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise UnsupportedError(
            "Fused attention never holds the weights, so it cannot pass them to an einsum of yours. "
            "Use Flax's own attention_fn for that."
        )
    outer, dtype = query.shape[:-3], jnp.result_type(query, key, value) if dtype is None else dtype

    def flat(x: Array) -> Array:
        if x.ndim <= 3:
            return x.reshape((1,) * (4 - x.ndim) + x.shape)
        if math.prod(x.shape[:-3]) == 1:
            return x.reshape(1, *x.shape[-3:])
        return jnp.broadcast_to(x, outer + x.shape[-3:]).reshape(math.prod(outer), *x.shape[-3:])

    q, k, v = (flat(jnp.asarray(x, dtype)) for x in (query, key, value))
    is_array = mask is not None and not callable(mask)
    parts = [] if mask is None else [masks.Mask(mask) if callable(mask) else masks.dense(flat(jnp.asarray(mask, bool)))]
    changes = _added(None if bias is None else flat(bias))
    changes += [] if score is None else list(score) if isinstance(score, Sequence) else [score]
    rate, seed = (0.0, None) if deterministic or not dropout_rate else (dropout_rate, dropout_rng)
    call, inputs = parse(
        FRONTEND, q, k, v, _all_of(parts, is_causal), changes, q_offset=0, dropout=rate, seed=seed, layout="bshd"
    )
    if broadcast_dropout:
        keep = substitute(call.variant.keep, {BATCH: const(0), HEAD: const(0)})
        call = call._replace(variant=call.variant._replace(keep=keep))
    with _matmul_precision(precision):
        out, lse, _ = FRONTEND.attend(call, inputs)
        if module is not None:
            maps = weights_of(FRONTEND, call, inputs)
            if is_array and maps.size:
                maps = jnp.where((lse == -math.inf).swapaxes(1, 2)[..., None], 1 / k.shape[1], maps)
            _sow(module, maps.reshape(outer + maps.shape[1:]))
    out = _mean_where(lse == -math.inf, out, v) if is_array else out
    return out.reshape(outer + out.shape[1:])


def _sow(module: Any, maps: Array) -> None:
    nnx = importlib.import_module("flax.nnx")
    module.sow(nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates", "attention_weights", maps)


def _all_of(parts: list[masks.Mask], is_causal: bool) -> masks.Mask | None:
    parts = [*parts, masks.causal()] if is_causal else parts
    return functools.reduce(operator.and_, parts) if parts else None


def _added(bias: ArrayLike | None) -> list[Function]:
    return [] if bias is None else [scores.bias(jnp.asarray(bias, jnp.result_type(bias, float)))]


def _mean_where(is_empty: Array, out: Array, v: Array) -> Array:
    """The originals hide a key behind a finite logit, so a row of hidden keys weighs them all alike."""
    if not v.size:
        return out
    means = jnp.repeat(v.mean(1, keepdims=True), out.shape[2] // v.shape[2], 2)
    return jnp.where(is_empty[..., None], means, out)


def _matmul_precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    """Of a pair, the more precise counts."""
    if precision is None:
        return contextlib.nullcontext()
    each = [jax.lax.Precision(x) for x in (precision if isinstance(precision, tuple) else (precision,))]
    return jax.default_matmul_precision(max(each, key=lambda x: x.value).name.lower())  # type: ignore[no-any-return]
