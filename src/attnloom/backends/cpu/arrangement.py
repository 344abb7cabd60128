"""How a call's rows are grouped and how its keys are found: in tiles of consecutive keys, or gathered."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from attnloom.backends.cpu.signature import BLOCK, LISTED, Lists, Places, Signature
from attnloom.backends.cpu.target import Unit
from attnloom.call.problem import Problem
from attnloom.expr.nodes import FALSE, TRUE, Array, Axes
from attnloom.schedule.order import Ordering, ordering
from attnloom.schedule.selection import Selection, selection


class Arrangement(NamedTuple):
    problem: Problem  # with a token order, it has the scalars of the variant on places
    signature: Signature
    q_len: int  # in places, like the next
    kv_len: int
    heads: int  # that a panel may mix
    run: int  # the consecutive queries within which a panel must stay
    selection: Selection | None = None
    ordering: Ordering | None = None

    @staticmethod
    def plain(problem: Problem, signature: Signature) -> Arrangement:
        return Arrangement(problem, signature, problem.q_len, problem.kv_len, 1, problem.q_len)

    @staticmethod
    def of(problem: Problem) -> Arrangement:
        signature = Signature.of(problem)._replace(is_invariant=problem.invariant, v_is_k=_is_v_read_as_k(problem))
        plain = Arrangement.plain(problem, signature)
        if lists := selection(problem):
            return _by_lists(plain, lists)
        block = max(least_block(signature), 16)
        if found := ordering(problem, block):
            on_places, places = found.problem, Places(found.q_token, found.kv_token)
            return plain._replace(
                problem=dataclasses.replace(problem, scalars=on_places.scalars),
                signature=signature._replace(variant=on_places.variant, places=places, block=block, has_one_block=True),
                q_len=on_places.q_len,
                kv_len=on_places.kv_len,
                run=on_places.q_len,
                ordering=found,
            )
        return plain

    @property
    def for_forward(self) -> Arrangement:
        """AVX2's products take 16 rows at a time anyway, and such blocks compute fewer hidden pairs.

        The backward pass sums over a block's rows, so it keeps the longer ones.
        """
        is_narrow = self.signature.target.lanes == 8 and not self.signature.gathers
        return self._replace(signature=self.signature._replace(block=BLOCK // 2)) if is_narrow else self

    @property
    def keys_seen(self) -> int:
        """By a query, at most or about."""
        lists = self.selection
        return self.kv_len if lists is None else min(self.kv_len, lists.count * lists.block)


def least_block(signature: Signature) -> int:
    return BLOCK if signature.unit is Unit.AMX else max(signature.target.lanes, 8)


def _is_v_read_as_k(problem: Problem) -> bool:
    return problem.v_is_k and (problem.paging is None or problem.paging.k_scale == problem.paging.v_scale)


def _by_lists(plain: Arrangement, lists: Selection) -> Arrangement:
    """An invariant panel is rows that see the same keys, since a hidden key in its list would move the others."""
    problem, signature, axes = plain.problem, plain.signature, lists.within.axes | lists.beside.axes
    heads = 1 if problem.invariant and Axes.HEAD in axes else math.gcd(problem.group, lists.heads)
    run = 1 if problem.invariant else min(lists.q_block, problem.q_len)
    is_uniform = (Axes.Q not in axes or run == 1) and (Axes.HEAD not in axes or heads == 1)
    mask = lists.within if lists.beside is FALSE else LISTED & lists.within | lists.beside
    signature = signature._replace(
        variant=dataclasses.replace(signature.variant, mask=TRUE if is_uniform else mask),
        block=max(least_block(signature), next((block for block in (8, 16) if heads * run <= block), BLOCK)),
        has_one_block=heads * run <= BLOCK,
        mixes_heads=heads > 1,
        lists=Lists(Array(lists.slot, problem.captures[lists.slot].dtype), lists.within, lists.beside, is_uniform),
    )
    return plain._replace(signature=signature, heads=heads, run=run, selection=lists)
