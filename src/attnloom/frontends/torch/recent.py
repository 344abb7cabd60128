"""Recognises a call like a recent one in a single check, which spares a small call half of its time on the host."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnloom.call.arguments import Call
from attnloom.frontends.base import Prepared
from attnloom.frontends.torch.internals import is_autocasting, likeness
from attnloom.frontends.torch.replay import Replay
from attnloom.frontends.torch.tensors import is_direct, may_use_tf32

_MOST_CALLS, _MOST_SHAPES = 256, 3
_calls: dict[Hashable, tuple[tuple[Callable[..., bool], Prepared], ...]] = {}
_replays: dict[Hashable, Replay | None] = {}


def _key(call: Call, arrays: Sequence[Tensor], has_sinks: bool) -> Hashable:
    return call, len(arrays), has_sinks, torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()


def _is_aligned(arrays: Sequence[Tensor]) -> bool:
    addresses = 0
    for array in arrays:
        addresses |= array.data_ptr()
    return not addresses & 15


def find(call: Call, arrays: Sequence[Tensor], has_sinks: bool) -> Prepared | None:
    if is_autocasting() or not is_direct(()):
        return None
    for is_like, prepared in _calls.get(_key(call, arrays, has_sinks), ()):
        if is_like(*arrays):
            return prepared if _is_aligned(arrays) else None
    return None


def keep(call: Call, arrays: Sequence[Tensor], has_sinks: bool, prepared: Prepared) -> None:
    """For tensors that went to the kernels just as they were given."""
    if not may_use_tf32(arrays[0]) and _is_aligned(arrays) and (is_like := likeness(arrays)):
        if len(_calls) >= _MOST_CALLS:
            forget()
        key = _key(call, arrays, has_sinks)
        _calls[key] = ((is_like, prepared), *_calls.get(key, ())[: _MOST_SHAPES - 1])


def replays(memo: dict[Any, Any] | None) -> dict[Hashable, Replay | None]:
    """Where to keep a backward pass. One that reads a frozen mask's schedule must not outlive that mask."""
    kept = _replays if memo is None else memo.setdefault(Replay, {})
    if len(kept) >= _MOST_CALLS:
        kept.clear()
    return kept


def forget() -> None:
    _calls.clear()
    _replays.clear()
