"""`torch.onnx.export`: the operator in torch's plain operations, which become standard ONNX ones.

torch's own table of decompositions would also serve its fake tensors and compilers, so only the exporter's gets this.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.onnx._internal.exporter import _decomp

from attnloom.arrays import dtype_name
from attnloom.call.problem import Layout
from attnloom.call.stored import Stored
from attnloom.errors import UnsupportedError
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.lowering import lower, wide_slots
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE
from attnloom.frontends.torch.tensors import Tensors


class _ForOnnx(Tensors):
    def take(self, array: Tensor, index: tuple[Tensor, ...]) -> Tensor:
        return super().take(array, tuple(x.long() for x in index))  # GatherND takes no narrower indices


def _dense(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, captures: list[Tensor], integers: list[Any], text: str
) -> tuple[Tensor, Tensor, Tensor]:
    variant, scalars, options = Stored(integers, text).call(captures)
    if options.paging is not None:
        raise UnsupportedError("paged_attention has no ONNX form. Export `attention` over a contiguous cache.")
    lowered, dtype, wide = lower(variant, wide_slots(scalars)), q.dtype, torch.promote_types(q.dtype, torch.float32)
    axes = (1, 1) if options.layout is Layout.BHSD else (1, 2)
    q, k, v = (x.transpose(*axes).to(wide) for x in (q, k, v))
    if q.shape[1] != k.shape[1]:
        k, v = (x[:, :, None].expand(-1, -1, q.shape[1] // x.shape[1], -1, -1).flatten(1, 2) for x in (k, v))
    b, h, q_idx, kv_idx = (torch.arange(size, device=q.device) for size in (*q.shape[:3], k.shape[2]))
    dots = q @ k.mT * (q.shape[3] ** -0.5 if options.scale is None else options.scale)
    known = {
        SCORE: dots,
        BATCH: b[:, None, None, None],
        HEAD: h[:, None, None],
        Q_INDEX: q_idx[:, None],
        KV_INDEX: kv_idx,
    }
    evaluate = Evaluator(scalars, captures, _ForOnnx(), q, dtype_name(wide))
    scores, is_visible, is_kept = evaluate([lowered.score, lowered.mask, lowered.keep], known)
    scores = (scores.where(is_visible, -math.inf) if lowered.has_mask else scores).expand_as(dots)
    top = scores.amax(3, keepdim=True)
    top = top if sinks is None else torch.maximum(top, sinks[:, None, None])
    top = top.where(top != -math.inf, 0.0)  # a row that sees nothing must not get inf - inf
    shares = torch.exp(scores - top)
    total = shares.sum(3, keepdim=True) + (0.0 if sinks is None else torch.exp(sinks[:, None, None] - top))
    if lowered.has_dropout:
        shares = shares.where(is_kept, 0.0) / (1 - options.dropout)
    out, lse = shares @ v / total.where(total != 0, 1.0), (top + total.log()).squeeze(3)
    out, lse = (x.transpose(*axes).contiguous() for x in (out.to(dtype), lse))
    return out, lse, torch.zeros_like(lse)


def _with_ours(*args: Any, **kwargs: Any) -> Any:
    aten = torch.ops.aten  # the exporter knows shifts by their other names alone
    shifts = {aten.__lshift__.Tensor: torch.bitwise_left_shift, aten.__rshift__.Tensor: torch.bitwise_right_shift}
    return {**shifts, **_make_table(*args, **kwargs), torch.ops.attnloom.attention_v2.default: _dense}


_make_table = _decomp.create_onnx_friendly_decomposition_table
_decomp.create_onnx_friendly_decomposition_table = _with_ours
