"""A token order that gives each rank of a sharded sequence the same work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from attnloom.arrays import NUMPY, library_of
from attnloom.call.checks import Extent, check_variant
from attnloom.call.parsing import parse
from attnloom.expr.stock import number_argument
from attnloom.expr.tracing import Function
from attnloom.schedule.splits import TILE, Split
from attnloom.sharding.dealing import balanced_order, tiles_per_row
from attnloom.sharding.parts import host_grids, spec_of


class TokenOrder(NamedTuple):
    order: np.ndarray
    inverse: np.ndarray


def balance(
    mask: Function | Sequence[Function | None] | None, length: int, ranks: int, *, batch: int = 1, heads: int = 1
) -> TokenOrder:
    """A token order that evens out the work of attention among the ranks that share a sequence.

    Reorder the tokens once with `tokens[:, order]`, shard them, and pass `Parallel(order=order)` to each call of
    `attention`. `result[:, inverse]` is in the original order again. The same arguments always give the same order.

    Args:
        mask: A mask, or a list of the masks of a model's layers. The work is evened out for each of them.
        length: The tokens on all the ranks together.
        ranks: How many shards the sequence is cut into.
        batch: How far `b` runs. The work of the batch entries is added up.
        heads: How far `h` runs, if a mask reads it.

    Returns:
        `(order, inverse)`, two NumPy arrays of `length` indices.
    """
    masks = list(mask) if isinstance(mask, list | tuple) else [mask]
    if not masks:
        raise ValueError("balance needs at least one mask, but the list is empty.")
    length, ranks, batch, heads = (
        int(number_argument(name, value, above=0))
        for name, value in (("length", length), ("ranks", ranks), ("batch", batch), ("heads", heads))
    )
    split, extent = Split(length, ranks), Extent(batch, heads, length, length)
    order = balanced_order(np.stack([_work(x, extent, min(split.block, TILE)) for x in masks]), split)
    inverse = np.empty_like(order)
    inverse[order] = np.arange(length)
    return TokenOrder(order, inverse)


def _work(mask: Any, extent: Extent, tile: int) -> np.ndarray:
    """The tiles that each query visits."""
    call, inputs = parse(NUMPY, None, None, None, mask)
    if not all(library_of(x).can_inspect([x]) for x in inputs.captures):
        raise TypeError(
            "balance needs the values of the mask's arrays, but they are being traced. "
            "Call it where the batch is made, outside jit, and pass the order in."
        )
    check_variant(call, tuple(map(spec_of, inputs.captures)), extent)
    counts = tiles_per_row(host_grids(call, inputs.captures, extent, (tile, tile)), -(-extent.q_len // tile))
    return counts.repeat(tile)[: extent.q_len]
