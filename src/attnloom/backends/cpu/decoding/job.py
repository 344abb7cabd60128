"""What is compiled into a decoding kernel, and the limits on how its work is cut.

Inputs: q, k, v, sinks (any array if there are none), captures. Outputs: out, lse, lse_error, and if paged a status.
A request's rows are the pairs of a query and a head that share one KV head.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from attnloom.backends.cpu.memory import aligned, ceil_div
from attnloom.backends.cpu.signature import BLOCK, TILE, Signature
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import I8, KINDS
from attnloom.backends.protocol import Shapes
from attnloom.call.problem import QUANTISED_DTYPES, Problem, Scale
from attnloom.expr.lowering import Lowered
from attnloom.expr.nodes import HEAD, Q_INDEX, SMALL, Array, Op, Scalar, Type, make, maximum, minimum, substitute
from attnloom.expr.simplify import separate

SINKS, FIRST_CAPTURE = 3, 4
MAX_SPLITS = 64  # of a request with one query; this also limits the partial results of a longer one
# The parts of a tile that few rows read side by side. On Zen 5, a bare loop over shuffled pages was a quarter faster
# with four than with one, and slower again with eight.
STREAMS = 4
RANKS = TILE // STREAMS  # keys in a stream: their visibility is one 32-bit word
TASK_ROWS = 128  # the most rows, over all its KV heads, that a task of few rows holds
_SPLITS_PER_THREAD, _PANELS_PER_THREAD = 8, 4  # so that the threads finish together
_BYTES_AHEAD = 2**11  # in each stream. On Zen 5, both half and twice this were slower.
_WORK_PER_THREAD = 2**18  # multiply-adds, which here wait for memory

# How many heads the rows of a task run through before the next query. The kernel gives its value.
HEADS_IN_TASK = make(Op.SCALAR, Type.INT, (), Scalar(-1, wide=False))


def is_decoding(problem: Problem) -> bool:
    """Whether a call runs here: it is paged, or it would leave half of each block of queries empty."""
    has_few_queries = problem.q_len <= BLOCK // 2 and problem.kv_len > BLOCK // 2
    return problem.paging is not None or (has_few_queries and not (problem.variant.has_dropout or problem.for_backward))


@functools.cache
def _folded(variant: Lowered) -> Lowered:
    """Q_INDEX becomes a task's row and HEAD its first head, so that one schedule bounds all of its heads."""
    heads = maximum(HEADS_IN_TASK, 1)
    leaves = {Q_INDEX: Q_INDEX // heads, HEAD: minimum(HEAD + Q_INDEX % heads, SMALL)}
    mask, score = (separate(substitute(root, leaves)) for root in (variant.mask, variant.score))
    return Lowered(mask, score, variant.keep)


class Stored(NamedTuple):
    """How the keys or the values are held."""

    dtype: str
    scales: Array | None
    is_scaled: bool


class DecodingSignature(NamedTuple):
    core: Signature
    k: Stored
    v: Stored
    kv_lengths: Array | None  # None if the call is not paged
    q_lengths: Array | None
    table: Array | None
    rows_at_once: int  # the rows that share each load of a key; 0 if no request has few rows
    has_many_rows: bool

    @staticmethod
    def of(problem: Problem) -> DecodingSignature:
        core, paging = Signature.of(problem), problem.paging

        def array(slot: int | None) -> Array | None:
            return None if slot is None else Array(slot, problem.captures[slot].dtype)

        def stored(dtype: str, scale: Scale) -> Stored:
            return Stored(dtype, array(scale.slot), dtype in QUANTISED_DTYPES or scale != Scale())

        k_scale, v_scale = scales_of(problem)
        slots = (None, None, None) if paging is None else (paging.kv_lengths, paging.q_lengths, paging.table)
        kv_lengths, q_lengths, table = map(array, slots)
        most = problem.group * problem.q_len
        least = most if q_lengths is None else problem.group
        passes = ceil_div(problem.group, core.target.registers // 4)
        return DecodingSignature(
            core=core,
            k=stored(problem.k.dtype, k_scale),
            v=stored(problem.v.dtype, v_scale),
            kv_lengths=kv_lengths,
            q_lengths=q_lengths,
            table=table,
            rows_at_once=ceil_div(problem.group, passes) if least <= few_rows(core) else 0,
            has_many_rows=q_lengths is not None or most > few_rows(core),
        )

    @property
    def is_paged(self) -> bool:
        return self.kv_lengths is not None

    @property
    def folded(self) -> Signature:
        return self.core._replace(variant=_folded(self.core.variant))


def few_rows(signature: Signature) -> int:
    """Up to this many rows, lanes run along the features. Beyond it, a block with a row in each lane is faster."""
    return 8 if signature.unit is Unit.AMX else 24


def scales_of(problem: Problem) -> tuple[Scale, Scale]:
    return (Scale(), Scale()) if problem.paging is None else (problem.paging.k_scale, problem.paging.v_scale)


class DecodingJob(NamedTuple):
    problem: Problem

    @property
    def tokens(self) -> int:
        return self.problem.q.shape[0] * self.problem.q.shape[2]

    @property
    def workers(self) -> int:
        problem = self.problem
        work = self.tokens * problem.heads * problem.kv_len * (problem.dim + problem.v_dim)
        return max(1, min(problem.device.threads, work // _WORK_PER_THREAD))

    @property
    def shares(self) -> int:
        """Keys are split into this many equal shares: those of all requests, or if deterministic those of each."""
        return 32 if self.problem.deterministic else 1 if self.workers == 1 else _SPLITS_PER_THREAD * self.workers

    @property
    def least_share(self) -> int:
        """In keys."""
        return 4 * TILE if self.problem.deterministic else 2 * TILE

    @property
    def panels(self) -> int:
        """How many tasks the rows of one KV head should make, where there are many."""
        return 1 if self.workers == 1 else ceil_div(_PANELS_PER_THREAD * self.workers, self.problem.kv_heads)

    @property
    def partial_tokens(self) -> int:
        """The most that the splits of all requests write. A request is split only if it exceeds one share."""
        problem = self.problem
        splits = min(self.shares, ceil_div(problem.kv_len, self.least_share))
        requests = problem.batch if problem.deterministic else min(problem.batch, self.shares)
        return 0 if splits == 1 else min(requests * min(MAX_SPLITS, splits * problem.q_len), splits * self.tokens)

    @property
    def partial_width(self) -> int:
        return aligned(self.problem.v_dim, 32)

    @property
    def heads_together(self) -> int:
        """The KV heads that one task should read: all those of a token, if they lie together."""
        k = self.problem.k
        return self.problem.kv_heads if abs(k.strides[1]) < abs(k.strides[2]) else 1

    @property
    def keys_ahead(self) -> int:
        """How long before it is read a key is fetched."""
        size = self.heads_together * self.problem.dim * KINDS.get(self.problem.k.dtype, I8).size
        return max(1, min(round(_BYTES_AHEAD / size), RANKS))

    @property
    def outputs(self) -> Shapes:
        problem = self.problem
        results = [(problem.layout.swap(spec.shape), spec.dtype) for spec in (problem.out, problem.lse, problem.lse)]
        return results if problem.paging is None else [*results, ((), "int32")]
