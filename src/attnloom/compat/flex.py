"""`torch.nn.attention.flex_attention`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from attnloom import masks
from attnloom.compat.sdpa import attend_like_q
from attnloom.expr.derivative import looped_slopes
from attnloom.expr.lowering import lower
from attnloom.expr.nodes import TRUE, const
from attnloom.expr.tracing import Function, Role, Traceable, trace
from attnloom.expr.variant import Traced, Variant
from attnloom.frontends.torch import FRONTEND

_ENDLESS = 1 << 30  # the block size of FlexAttention's empty block mask, which suits every length


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attention on `[batch, head, token, dim]` with FlexAttention's functions. It is fused without torch.compile.

    `block_mask` is torch's own or that of `create_block_mask`. `max_scores` costs a second forward pass.
    `kernel_options` only tune FlexAttention's kernels, and have no effect.
    """
    if return_lse and return_aux is not None:
        raise ValueError("Pass return_aux=AuxRequest(lse=True) or return_lse=True, but not both.")
    mask = None
    if query.ndim == key.ndim == 4:  # `attention` explains other ranks
        if not enable_gqa and query.shape[1] != key.shape[1]:
            raise ValueError(
                f"query has {query.shape[1]} heads and key {key.shape[1]}. For grouped heads, pass enable_gqa=True."
            )
        mask = None if block_mask is None else mask_of(block_mask, query, key)
    options: dict[str, Any] = {"mask": mask, "scale": scale, "q_offset": 0}
    if not query.dtype == key.dtype == value.dtype and all(x.is_floating_point() for x in (query, key, value)):
        key, value = key.to(query.dtype), value.to(query.dtype)
    out, lse = _attend(query, key, value, mask, score_mod, scale)
    out = _in_order_of(query, out)
    if return_aux is None:
        return (out, lse.contiguous()) if return_lse else out
    top = _max_scores(query, key, score_mod, options) if return_aux.max_scores else None
    return out, AuxOutput(lse=lse.contiguous() if return_aux.lse else None, max_scores=top)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, score: Any, scale: float | None) -> Any:
    if FRONTEND.is_staging():
        return FRONTEND.stage(_attend, query, key, value, mask, score, scale)
    if score is not None and torch.is_grad_enabled():
        score = _Pruned(score)
    return attend_like_q(query, key, value, mask=mask, score=score, scale=scale, q_offset=0)


@dataclass(frozen=True, slots=True, eq=False)
class _Pruned(Traceable):
    """A score whose captures get a gradient of None, as from FlexAttention, where none can reach them."""

    score: Function

    def __call__(self, *args: Any) -> Any:
        return self.score(*args)

    def _trace(self, role: Role, like: Any) -> Traced:
        traced = trace(self.score, role, like)
        if not any(getattr(x, "requires_grad", False) for x in traced.arrays):
            return traced
        lowered = lower(Variant(TRUE, traced.root, TRUE, const(0), const(0)), frozenset())
        live = {read.load.attr.slot for read in looped_slopes(lowered.score, tuple(range(len(traced.arrays))))}
        arrays = (
            x.detach() if isinstance(x, Tensor) and slot not in live else x for slot, x in enumerate(traced.arrays)
        )
        return traced._replace(arrays=tuple(arrays))


def _in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """The kernels keep the batch outermost, so it takes a copy to follow a query whose batch is not."""
    batch, heads, tokens, _ = query.stride()
    if query.shape[0] == 1 or not batch or (batch >= heads and batch >= tokens):
        return out
    first, second = (2, 1) if heads < tokens else (1, 2)
    order = (first, second, 0, 3) if batch < heads and batch < tokens else (first, 0, second, 3)
    return out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _max_scores(query: Tensor, key: Tensor, score_mod: Function | None, options: dict[str, Any]) -> Tensor:
    """The lse of `sharpness * score` exceeds `sharpness * max` by at most log(keys), which is lost in rounding."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    sharpness, limit = 2.0 ** (70 if dtype == torch.float64 else 40), torch.finfo(dtype).max / 4

    def sharpened(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        return torch.where(score == -torch.inf, score, torch.clamp(score * sharpness, -limit, limit))

    with torch.no_grad():
        score = [sharpened] if score_mod is None else [score_mod, sharpened]
        return attend_like_q(query, key, key, score=score, **options)[1].contiguous() / sharpness


def mask_of(block_mask: BlockMask, query: Tensor, key: Tensor) -> Function:
    """What FlexAttention's kernels make of it: full blocks are visible, and `mask_mod` decides in partial ones."""
    if not isinstance(block_mask, BlockMask):
        raise TypeError(f"block_mask must come from create_block_mask, but is a {type(block_mask).__name__}.")
    lengths = query.shape[2], key.shape[2]
    batch, heads = (1, 1, *block_mask.shape[:-2])[-2:]
    fits = tuple(block_mask.seq_lengths) == lengths or tuple(block_mask.BLOCK_SIZE) == (_ENDLESS, _ENDLESS)
    if not fits or 1 < batch < query.shape[0] or 1 < heads != query.shape[1]:
        raise ValueError(
            f"block_mask was created for shape {block_mask.shape}, but the call's [batch, head, query, key] is "
            f"{(*query.shape[:2], *lengths)}. Create one of that shape."
        )
    if isinstance(block_mask, _Deferred) and block_mask.has_own_mask_mod:
        return masks.Mask(block_mask.mask_mod)
    sizes = block_mask.BLOCK_SIZE
    rows, columns = (-(-length // size) for length, size in zip(lengths, sizes, strict=True))

    def listed(counts: Tensor, indices: Any) -> masks.Mask:
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        visible = is_listed.new_zeros((*indices.shape[:-1], columns + 1))  # the last column takes what is not listed
        visible = visible.scatter(-1, torch.where(is_listed, indices, columns).clamp(0, columns).long(), True)
        visible = visible[: query.shape[0]] if visible.ndim == 4 else visible
        return masks.blocks(visible[..., :rows, :columns], sizes)

    partial = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod
    if block_mask.full_kv_num_blocks is None:
        return partial
    return listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices) | partial


def create_block_mask(
    mask_mod: Function,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """A `BlockMask` that only remembers its arguments, since `flex_attention` finds the blocks by itself.

    Its tables are built, by torch, if something asks for them: printing, slicing, or torch's own `flex_attention`.
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function (b, h, q_idx, kv_idx), but is a {type(mask_mod).__name__}.")
    recipe: dict[str, Any] = {"mask_mod": mask_mod, "B": B, "H": H, "Q_LEN": Q_LEN, "KV_LEN": KV_LEN}
    recipe |= {"device": device, "BLOCK_SIZE": BLOCK_SIZE, "_compile": _compile}
    if not separate_full_blocks:  # torch 2.11 lacks these three
        recipe["separate_full_blocks"] = False
    if compute_dq_write_order:
        recipe |= {"compute_dq_write_order": True, "dq_kv_order": dq_kv_order}
    return _Deferred(recipe)


class _Deferred(BlockMask):
    # What torch builds from tables is an ordinary BlockMask.
    from_kv_blocks = staticmethod(BlockMask.from_kv_blocks)  # type: ignore[assignment]
    _unflatten = staticmethod(BlockMask._unflatten)  # type: ignore[assignment]

    def __init__(self, recipe: dict[str, Any]) -> None:
        size = recipe["BLOCK_SIZE"]
        self.recipe, self.seq_lengths = recipe, (recipe["Q_LEN"], recipe["KV_LEN"])
        # A flag, because under torch.compile `is` does not hold between two sights of a partial or a bound method.
        self._mask_mod, self.has_own_mask_mod = recipe["mask_mod"], True
        self.BLOCK_SIZE = (size, size) if isinstance(size, int) else tuple(size)

    @property
    def mask_mod(self) -> Any:
        return self._mask_mod

    @mask_mod.setter
    def mask_mod(self, function: Function) -> None:
        self._mask_mod, self.has_own_mask_mod = function, function is self.recipe["mask_mod"]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.recipe["B"] or 1, self.recipe["H"] or 1, *self.seq_lengths

    def to(self, device: torch.device | str) -> BlockMask:
        moved = _Deferred(self.recipe | {"device": device})
        moved._mask_mod, moved.has_own_mask_mod = self._mask_mod, self.has_own_mask_mod
        moved.seq_lengths = self.seq_lengths
        return moved

    def __getattr__(self, name: str) -> Any:
        if name not in BlockMask.__annotations__:
            raise AttributeError(name)
        for field, value in vars(original.create_block_mask(**self.recipe)).items():
            vars(self).setdefault(field, value)
        return vars(self)[name]
