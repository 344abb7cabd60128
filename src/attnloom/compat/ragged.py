"""Sequences of different lengths, laid end to end along one token axis."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sequences(NamedTuple):
    """Where each sequence starts and stops, in increasing order. There may be unused tokens between them."""

    starts: Tensor
    stops: Tensor

    @staticmethod
    def between(edges: Tensor) -> Sequences:
        return Sequences(edges[:-1], edges[1:])


@dataclass(frozen=True)
class Ragged:
    """Each sequence of queries, with its sequence of keys."""

    queries: Sequences
    keys: Sequences
    owners: Tensor  # the sequence of each query; for an unused one, the next sequence
    aligns_ends: bool

    @staticmethod
    def of(queries: Sequences, keys: Sequences, q_len: int, aligns_ends: bool) -> Ragged:
        tokens = torch.arange(q_len, dtype=queries.stops.dtype, device=queries.stops.device)
        owners = torch.searchsorted(queries.stops.contiguous(), tokens, right=True, out_int32=True)
        return Ragged(queries, keys, owners, aligns_ends)

    def diagonal(self, q_idx: Any) -> Any:
        """The index of the key that has this query's position."""
        owner = self.owners[q_idx]
        if self.aligns_ends:
            return q_idx - self.queries.stops[owner] + self.keys.stops[owner]
        return q_idx - self.queries.starts[owner] + self.keys.starts[owner]

    def mask(self, left: int | None, right: int | None) -> Any:
        """Like `masks.band` within each sequence. It is one run of keys a query, the form that kernels test fastest."""

        def within_sequence(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            owner = self.owners[q_idx]
            first, stop = self.keys.starts[owner], self.keys.stops[owner]
            if left is not None:
                first = torch.maximum(first, self.diagonal(q_idx) - left)
            if right is not None:
                stop = torch.minimum(stop, self.diagonal(q_idx) + right + 1)
            is_used = (self.queries.starts[owner] <= q_idx) & (q_idx < self.queries.stops[owner])
            return (first <= kv_idx) & (kv_idx < torch.where(is_used, stop, first))

        return within_sequence
