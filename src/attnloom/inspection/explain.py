"""What a call would do, without running it."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnloom.api import attention
from attnloom.arrays import AnyArray
from attnloom.backends.registry import BACKENDS, choose, refusal
from attnloom.call.parsing import parse
from attnloom.call.problem import Problem
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import Node
from attnloom.expr.simplify import conjuncts
from attnloom.expr.text import show
from attnloom.frontends.base import frontend_of
from attnloom.schedule.counting import PairCounts, visible_in_tiles
from attnloom.schedule.tiles import Grid, Tiles, grids

_SCAN_LIMIT = 2**31  # pairs tested for one explanation: several seconds


class TileCounts(NamedTuple):
    """Summed over batch entries and heads."""

    total: int
    visited: int  # computed on by the forward pass
    full: int  # of those, the ones that need no mask
    needed: int | None  # that hold a visible pair; None if there are too many pairs to test
    undecided: int  # that bounds alone could not prove empty


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a plan.

    Attributes:
        backend: The back end that would run; None if there is no pair to attend to.
        refusals: For each other back end, why it is not the one.
        tile: The queries and keys in a tile of the forward pass.
        tiles: How many tiles there are in `total`, and how many are `visited`, `full`, `needed` and `undecided`.
            None under a tracing compiler, where the mask's arrays have no values.
        loose: The parts of the mask that hide whole tiles without bounds proving it, each with the number of those.
        pairs: How many pairs of a query and a key are `visible`, and how many the forward pass has `computed`. Where
            there are too many to test, the first is estimated from a sample. None like `tiles`.
        order: The order that the tokens are put in, such as boxes on a grid; None if they keep their own.
    """

    backend: str | None
    refusals: dict[str, str]
    tile: tuple[int, int] | None
    tiles: TileCounts | None
    loose: dict[str, int]
    _problem: Problem
    _source: Callable[[], str]
    pairs: PairCounts | None = None
    order: str | None = None

    @property
    def code(self) -> str:
        """The code generated for the variant."""
        return self._source()

    def __repr__(self) -> str:
        problem, variant = self._problem, self._problem.variant
        lines = [
            f"attention on {problem.device.kind}, {problem.dtype}: batch {problem.batch}, "
            f"heads {problem.heads}/{problem.kv_heads}, {problem.q_len} queries x {problem.kv_len} keys, "
            f"dims {problem.dim}/{problem.v_dim}",
            f"  mask      {show(variant.mask, problem.scalars)}",
            f"  score     {show(variant.score, problem.scalars)}",
            f"  back end  {self.backend or 'none, since there are no pairs'}",
            *(f"    not {name}: {reason}" for name, reason in self.refusals.items()),
        ]
        if self.order:
            lines.append(f"  order     {self.order}")
        if self.pairs:
            visible, computed = self.pairs
            share = visible / (problem.batch * problem.heads * problem.q_len * problem.kv_len)
            lines.append(f"  pairs     {visible} visible ({share:.1%}), {computed} computed")
        if self.tile and self.tiles:
            total, visited, full, needed, undecided = self.tiles
            lines += [
                f"  tiles     {total} of {self.tile[0]} x {self.tile[1]}",
                f"    visited {visited} ({visited / total:.1%}): {full} full, {visited - full} partial",
                f"    needed  {'not counted: too many pairs to test' if needed is None else needed}",
            ]
            if undecided > visited:
                lines.append(f"    {undecided - visited} more were found empty only by testing their pairs")
        lines += [f"    bounds cannot see that `{part}` hides {count} tiles" for part, count in self.loose.items()]
        return "\n".join(lines)


def explain(q: AnyArray, k: AnyArray, v: AnyArray, **options: Any) -> Explanation:
    """What `attention(q, k, v, **options)` would do: the back end, why not the others, and the tiles that it visits.

    Nothing is compiled. Tiles are counted on the host, from the plan that every back end follows.
    """
    inspect.signature(attention).bind(q, k, v, **options)
    options.pop("return_lse", None)  # the plan is the same either way
    if options.pop("parallel", None) is not None or hasattr(q, "device_mesh"):
        raise UnsupportedError("explain describes a call on one device. Give it unsharded arrays, and no `parallel`.")
    frontend = frontend_of(q=q, k=k, v=v)
    call, inputs = parse(frontend, q, k, v, **options)
    inputs = frontend.gather(inputs)
    is_training = any(getattr(x, "requires_grad", False) for x in (*inputs[:4], *inputs.captures))
    problem = frontend.problem(call.with_options(for_backward=is_training), inputs)
    if problem.is_empty:
        return Explanation(None, {}, None, None, {}, problem, str)
    choice = choose(problem, call.options.backend, lambda name, kernels: kernels)
    passed_over = f'backend="{choice.name}" was asked for' if call.options.backend else f"{choice.name} is faster"
    refusals = {
        name: choice.refusals.get(name) or refusal(name, problem, is_named=False) or passed_over
        for name in BACKENDS
        if name != choice.name
    }
    tile, tiles, loose = choice.built.tile, None, Counter[Node]()
    ordered, pairs = getattr(choice.built, "ordering", None), None
    scheduled = ordered.problem if ordered else problem
    if frontend.can_inspect(inputs.captures):
        tiles, pairs = _count(scheduled, list(grids(scheduled, inputs.captures, tile)), loose)
    parts = {show(part, scheduled.scalars): count for part, count in loose.most_common() if count}
    order = ordered and str(ordered)
    return Explanation(choice.name, refusals, tile, tiles, parts, problem, choice.built.source, pairs, order)


def _count(problem: Problem, schedules: list[Grid], loose: Counter[Node]) -> tuple[TileCounts, PairCounts]:
    bounded = [grid.visited(scan=False) for grid in schedules]
    copies = problem.batch * problem.heads // len(schedules)

    def size(all_tiles: list[Tiles]) -> int:
        return copies * sum(len(tiles.q) for tiles in all_tiles)

    exact = None
    if sum(map(Grid.scan_cost, schedules, bounded)) <= _SCAN_LIMIT:
        exact = list(map(Grid.scanned, schedules, bounded))
        for grid, before, after in zip(schedules, bounded, exact, strict=True):
            loose.update({part: copies * count for part, count in _blame(grid, before, after).items()})
    visited = exact if exact and schedules[0].plan.scans else bounded
    total = problem.batch * problem.heads * int(np.prod(schedules[0].counts))
    full = copies * sum(int(tiles.full.sum()) for tiles in visited)
    visible = copies * sum(
        visible_in_tiles(*pair, len(schedules)) for pair in zip(schedules, exact or bounded, strict=True)
    )
    pairs = PairCounts(visible, size(visited) * math.prod(schedules[0].tile))
    return TileCounts(total, size(visited), full, size(exact) if exact else None, size(bounded)), pairs


def _blame(grid: Grid, bounded: Tiles, exact: Tiles) -> dict[Node, int]:
    """For each condition of the mask, the undecided tiles that it alone leaves empty."""
    width = grid.counts[1]
    is_wasted = ~np.isin(bounded.q * width + bounded.kv, exact.q * width + exact.kv)
    wasted, parts = Tiles(*(x[is_wasted] for x in bounded)), conjuncts(grid.mask)
    if len(parts) == 1:
        return {grid.mask: len(wasted.q)}
    counts = {part: len(wasted.q) - len(dataclasses.replace(grid, mask=part).scanned(wasted).q) for part in parts}
    return counts if any(counts.values()) else {grid.mask: len(wasted.q)}
