"""Masks and scores as pytrees of their arrays, so that they can be arguments of transformed functions.

Numbers and plain functions are static. Rebuilding checks nothing, since JAX puts any object in a leaf's place.
"""

from __future__ import annotations

from typing import Any

import jax

from attnloom.arrays import is_array
from attnloom.backends.protocol import Statistics
from attnloom.expr.stock import Stock
from attnloom.expr.variant import Traced
from attnloom.masks import Combination, Frozen, Mask
from attnloom.scores import Score


def register() -> None:
    node = jax.tree_util.register_pytree_node
    jax.tree_util.register_dataclass(Statistics)
    node(Mask, _open_wrapper, lambda function, parts: Mask(function or parts[0]))
    node(Score, _open_wrapper, lambda function, parts: Score(function or parts[0]))
    node(Stock, _open_stock, _close_stock)
    node(Combination, lambda x: (x.parts, x.op), lambda op, parts: Combination(op, tuple(parts)))
    node(Frozen, _open_frozen, lambda rest, arrays: Frozen(Traced(rest[0], rest[1], tuple(arrays)), rest[2]))


def _open_wrapper(wrapper: Mask | Score) -> tuple[tuple[Any, ...], Any]:
    function = wrapper._function
    return ((function,), None) if isinstance(function, Stock | Combination | Frozen) else ((), function)


def _open_stock(stock: Stock) -> tuple[list[Any], Any]:
    places = stock.array_places
    if places is None:
        places = tuple(place for place, x in enumerate(stock.parameters) if is_array(x))
    rest = tuple(None if place in places else x for place, x in enumerate(stock.parameters))
    return [stock.parameters[place] for place in places], (stock.role, stock.rule, stock.derives, places, rest)


def _close_stock(static: Any, arrays: Any) -> Stock:
    role, rule, derives, places, rest = static
    parameters = dict(enumerate(rest)) | dict(zip(places, arrays, strict=True))
    stock = Stock(role, rule, *parameters.values(), derives=derives)
    stock.array_places = places
    return stock


def _open_frozen(frozen: Frozen) -> tuple[tuple[Any, ...], Any]:
    return frozen.traced.arrays, (frozen.traced.root, frozen.traced.scalars, frozen.name)
