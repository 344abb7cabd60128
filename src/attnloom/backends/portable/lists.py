"""A call's lists of keys, and the tile step on keys that were gathered by them."""

from __future__ import annotations

import dataclasses
import math

from attnloom.arrays import AnyArray
from attnloom.backends.portable.steps import Keys, Queries, Steps
from attnloom.call.problem import Problem
from attnloom.expr.evaluate import Evaluator
from attnloom.expr.nodes import BATCH, HEAD, KV_INDEX, Q_INDEX, SCORE, Node
from attnloom.schedule.selection import Selection, with_mask


@dataclasses.dataclass(frozen=True, slots=True)
class _ListSteps(Steps):
    indices: dict[Node, AnyArray]

    def _leaves(self, queries: Queries, keys: Keys) -> dict[Node, AnyArray]:
        return {SCORE: self._times(queries.q, keys.k.swapaxes(-1, -2)) * self.problem.scale, **self.indices}


class Lists:
    """A run is some queries of one batch entry that share their lists. A unit is heads that share a list and keys."""

    def __init__(self, problem: Problem, selection: Selection, evaluate: Evaluator) -> None:
        self._problem, self._selection, self._evaluate = problem, selection, evaluate
        self._sharers, self._block = math.gcd(selection.heads, problem.group), min(selection.block, problem.kv_len)
        self.units, self.length = problem.heads // self._sharers, selection.count * self._block
        self._first_heads = self._range(self.units)[:, None] * self._sharers
        self.kv_heads = self._first_heads // problem.group  # [unit, 1]

    def keys(self, b: AnyArray, q_idx: AnyArray, kv_len: AnyArray) -> tuple[AnyArray, AnyArray]:
        """For runs with these first queries, the keys as `[run, unit, key]` and which count. The others are key 0."""
        selection, library, xp = self._selection, self._evaluate.library, self._evaluate.library.xp
        (step,), places, shape = selection.entry.steps, self._range(selection.count), (len(b), self.units, -1)
        known = {BATCH: b[:, None, None], HEAD: self._first_heads, Q_INDEX: q_idx[:, None, None], step: places}
        entries = xp.broadcast_to(self._evaluate([selection.entry], known)[0], (*shape[:2], selection.count))
        entries = xp.where((entries >= 0) & (entries < -(-self._problem.kv_len // selection.block)), entries, -1)
        outer = self._range(len(b))[:, None, None], self._range(self.units)[:, None]
        entries = library.take(entries, (*outer, xp.argsort(entries, -1)))
        is_new = (entries >= 0) & ((places == 0) | (entries != entries[..., places - 1]))
        kv_idx = entries[..., None] * self._block + self._range(self._block)
        exists = is_new[..., None] & (kv_idx < kv_len)
        return xp.where(exists, kv_idx, 0).reshape(shape), exists.reshape(shape)

    def steps(self, b: AnyArray, q_idx: AnyArray, keys: Keys) -> tuple[Steps, Keys]:
        """They take each run for a batch entry, and each unit for a KV head. `q_idx` is `[run, query]`."""
        problem, selection, heads = self._problem, self._selection, self._range(self._problem.heads)
        kv_idx, exists = (x[:, heads // self._sharers, None, :] for x in (keys.index, keys.exists))  # type: ignore[index]
        k = problem.k._replace(shape=(problem.batch, self.units, *problem.k.shape[2:]))
        own = dataclasses.replace(with_mask(problem, selection.within & ~selection.beside), k=k, shares_kv=False)
        indices = {BATCH: b[:, None, None, None], HEAD: heads[None, :, None, None], KV_INDEX: kv_idx}
        indices[Q_INDEX] = q_idx[:, None, :, None]
        return _ListSteps(own, self._evaluate, indices), keys._replace(exists=exists)

    def _range(self, count: int) -> AnyArray:
        return self._evaluate.library.arange(0, count, self._evaluate.like)
