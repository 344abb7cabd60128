"""What `FlopCounterMode` counts for the operators: every pair, hidden or not, as it does for SDPA."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from attnloom.call.stored import read


def _pairs(q: Any, k: Any, captures: Any, integers: Any, text: str) -> Any:
    """The arrays are shapes. A paged request counts with all the keys that its pages could hold."""
    options = read(text, len(integers), len(captures)).options
    keys = options.layout.swap(tuple(k))[2]
    if options.paging is not None and options.paging.table is not None:
        keys *= captures[options.paging.table][1]
    return q[0] * q[1] * q[2] * keys


def _forward(q: Any, k: Any, v: Any, sinks: Any, *call: Any, out_shape: Any = None) -> Any:
    return 2 * _pairs(q, k, *call) * (q[3] + v[3])


def _backward(*args: Any, out_shape: Any = None) -> Any:
    """Three products over the keys' dim, of which one recomputes the scores, and two over the values'."""
    q, k, v, _, *call = args[-7:]
    return 2 * _pairs(q, k, *call) * (3 * q[3] + 2 * v[3])


register_flop_formula(torch.ops.attnloom.attention_v2)(_forward)
register_flop_formula(torch.ops.attnloom.attention_v2_backward)(_backward)
