"""What a call would do, without running it."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnloom.api import attention, paged_attention, parse_paged
from attnloom.arrays import AnyArray
from attnloom.backends.registry import BACKENDS, choose, refusal
from attnloom.call.arguments import Call, Inputs
from attnloom.call.pages import check_values
from attnloom.call.parsing import parse
from attnloom.call.problem import Device, Problem
from attnloom.errors import UnsupportedError
from attnloom.expr.nodes import FALSE, SMALL, Node
from attnloom.expr.simplify import conjuncts
from attnloom.expr.text import show
from attnloom.frontends.base import Frontend, frontend_of
from attnloom.schedule.counting import PairCounts, listed_pairs, visible_in_tiles
from attnloom.schedule.selection import selection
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
            None under a tracing compiler, where the mask's arrays have no values. Listed keys take no tiles.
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
    _area: int = 0  # the pairs, hidden ones included

    @property
    def code(self) -> str:
        """The code generated for the variant."""
        return self._source()

    def __repr__(self) -> str:
        problem, variant = self._problem, self._problem.variant
        name, batch, lengths = "attention", f"batch {problem.batch}", f"{problem.q_len} queries x {problem.kv_len} keys"
        if problem.paging is not None:
            name, batch = "paged_attention", f"{problem.batch} requests"
            pages, _, size, _ = problem.k.shape
            lengths = f"{problem.q.shape[2]} queries, {pages} pages of {size} {problem.k.dtype} keys"
        lines = [
            f"{name} on {problem.device.kind}, {problem.dtype}: {batch}, heads {problem.heads}/{problem.kv_heads}, "
            f"{lengths}, dims {problem.dim}/{problem.v_dim}",
            f"  mask      {_shown(variant.mask, problem)}",
            f"  score     {_shown(variant.score, problem)}",
            f"  back end  {self.backend or 'none, since there are no pairs'}",
            *(f"    not {name}: {reason}" for name, reason in self.refusals.items()),
        ]
        if self.order:
            lines.append(f"  order     {self.order}")
        if self.pairs:
            visible, computed = self.pairs
            share = visible / max(self._area, 1)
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

    With `kv_lengths` and `page_table` among the options, it describes that call of `paged_attention`, and k and v are
    the pages. Nothing is compiled. Tiles are counted on the host, from the plan that every back end follows.
    """
    if options.pop("parallel", None) is not None or hasattr(q, "device_mesh"):
        raise UnsupportedError("explain describes a call on one device. Give it unsharded arrays, and no `parallel`.")
    frontend = frontend_of(q=q, k=k, v=v)
    call, inputs = _parsed(frontend, q, k, v, options)
    inputs = frontend.gather(frontend.autocast(call, inputs))
    is_training = any(getattr(x, "requires_grad", False) for x in (*inputs[:4], *inputs.captures))
    problem = frontend.problem(call.with_options(for_backward=is_training and call.options.paging is None), inputs)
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
    scheduled, area = (
        ordered.problem if ordered else problem,
        problem.batch * problem.heads * problem.q_len * problem.kv_len,
    )
    if frontend.can_inspect(inputs.captures):
        schedules = list(grids(scheduled, inputs.captures, tile))
        copies = problem.batch * problem.heads // len(schedules)
        if problem.paging is not None:
            lengths = _request_lengths(frontend, problem, inputs)
            schedules, copies = _by_request(schedules, lengths), problem.heads // (schedules[-1].h + 1)
            area = problem.heads * sum(map(math.prod, lengths))
        counts = [PairCounts(0, 0)]
        if lists := selection(problem):
            counts += [listed_pairs(grid, lists, len(schedules)) for grid in schedules]
            schedules = [dataclasses.replace(x, mask=lists.beside) for x in schedules if lists.beside is not FALSE]
        tiles, pairs = _count(schedules, copies, loose) if schedules else (None, counts[0])
        pairs = PairCounts(*(tiled + copies * sum(listed) for tiled, *listed in zip(pairs, *counts, strict=True)))
    parts = {_shown(part, scheduled): count for part, count in loose.most_common() if count}
    order = ordered and str(ordered)
    return Explanation(choice.name, refusals, tile, tiles, parts, problem, choice.built.source, pairs, order, area)


def _shown(root: Node, problem: Problem) -> str:
    """With a paged call's lengths under their own names."""
    text = show(root, problem.scalars)
    for name in ("kv_lengths", "q_lengths") if problem.paging else ():
        text = text.replace(f"min(max(array{getattr(problem.paging, name)}[b], 0), {SMALL})", f"{name}[b]")
    return text


def _parsed(frontend: Frontend, q: AnyArray, k: AnyArray, v: AnyArray, options: dict[str, Any]) -> tuple[Call, Inputs]:
    is_paged = not options.keys().isdisjoint(("kv_lengths", "page_table"))
    given = inspect.signature(paged_attention if is_paged else attention).bind(q, k, v, **options)
    given.apply_defaults()
    arguments = {name: x for name, x in given.arguments.items() if name not in ("return_lse", "parallel")}
    return parse_paged(frontend, **arguments) if is_paged else parse(frontend, **arguments)


def _request_lengths(frontend: Frontend, problem: Problem, inputs: Inputs) -> list[tuple[int, int]]:
    """Each request's queries and keys. They are checked wherever they lie, since here they reach the host anyway."""
    check_values(dataclasses.replace(problem, device=Device("cpu")), frontend, inputs.captures)
    slots = problem.paged.q_lengths, problem.paged.kv_lengths
    sides = ([1] * problem.batch if x is None else frontend.to_numpy(inputs.captures[x]).tolist() for x in slots)
    return list(zip(*sides, strict=True))


def _by_request(schedules: list[Grid], lengths: list[tuple[int, int]]) -> list[Grid]:
    """The grids of each request that has a pair. A tile is no taller than its request has queries."""
    return [
        dataclasses.replace(grid, b=b, lengths=own, tile=(min(grid.tile[0], own[0]), grid.tile[1]))
        for b, own in enumerate(lengths)
        for grid in schedules
        if grid.b == 0 and all(own)
    ]


def _count(schedules: list[Grid], copies: int, loose: Counter[Node]) -> tuple[TileCounts, PairCounts]:
    """Each grid stands for that many pairs of a batch entry and a head."""
    bounded = [grid.visited(scan=False) for grid in schedules]

    def size(all_tiles: list[Tiles]) -> int:
        return copies * sum(len(tiles.q) for tiles in all_tiles)

    exact = None
    if sum(map(Grid.scan_cost, schedules, bounded)) <= _SCAN_LIMIT:
        exact = list(map(Grid.scanned, schedules, bounded))
        for grid, before, after in zip(schedules, bounded, exact, strict=True):
            loose.update({part: copies * count for part, count in _blame(grid, before, after).items()})
    visited = exact if exact and schedules[0].plan.scans else bounded
    total = copies * sum(math.prod(grid.counts) for grid in schedules)
    full = copies * sum(int(tiles.full.sum()) for tiles in visited)
    visible = copies * sum(
        visible_in_tiles(*pair, len(schedules)) for pair in zip(schedules, exact or bounded, strict=True)
    )
    areas = (len(tiles.q) * math.prod(grid.tile) for grid, tiles in zip(schedules, visited, strict=True))
    pairs = PairCounts(visible, copies * sum(areas))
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
