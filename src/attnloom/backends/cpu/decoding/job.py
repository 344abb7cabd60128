"""What is compiled into a decoding kernel, and the limits on how its work is cut.

Inputs: q, k, v, sinks (any array if there are none), captures. Outputs: out, lse, lse_error, and if paged a status.
A request's rows are the pairs of a query and a head that share one KV head.
"""

from __future__ import annotations

from typing import NamedTuple

from attnloom.backends.cpu.arrangement import Arrangement
from attnloom.backends.cpu.forward import max_blocks
from attnloom.backends.cpu.memory import aligned, ceil_div
from attnloom.backends.cpu.rows import largest_divisor
from attnloom.backends.cpu.schedule import cuts_in
from attnloom.backends.cpu.signature import BLOCK, SEGMENT, TILE, Signature
from attnloom.backends.cpu.target import Unit
from attnloom.backends.cpu.vector import I8, KINDS
from attnloom.backends.protocol import Shapes
from attnloom.call.problem import QUANTISED_DTYPES, Problem, Scale
from attnloom.expr.nodes import Array
from attnloom.schedule.selection import Selection

MAX_SPLITS = 64  # of a request with one query, unless invariant; this also limits the partial results of a longer one
# The parts of a tile that few rows read side by side. On Zen 5, a bare loop over shuffled pages was a quarter faster
# with four than with one, and slower again with eight.
STREAMS = 4
RANKS = TILE // STREAMS  # keys in a stream
_SPLITS_PER_THREAD, _PANELS_PER_THREAD = 8, 4  # so that the threads finish together
_BYTES_AHEAD = 2**11  # in each stream. On Zen 5, both half and twice this were slower.
_WORK_PER_THREAD = 2**18  # multiply-adds, which here wait for memory
_MOST_PARTIAL_BYTES = 2**26  # of an invariant call. A request whose segments do not fit stays on one thread per head


def is_decoding(arrangement: Arrangement) -> bool:
    """Whether a call runs here: it is paged, or it would leave half of each block of queries empty."""
    problem = arrangement.problem
    if problem.paging is not None:
        return True
    if arrangement.signature.gathers or problem.variant.has_dropout or (problem.for_backward and not problem.invariant):
        return False
    return problem.q_len <= BLOCK // 2 and problem.kv_len > BLOCK // 2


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
    few_rows_block: int  # the most rows, over all its KV heads, that a task of few rows holds
    has_many_rows: bool

    @staticmethod
    def of(arrangement: Arrangement) -> DecodingSignature:
        problem, core, paging = *arrangement[:2], arrangement.problem.paging

        def array(slot: int | None) -> Array | None:
            return None if slot is None else Array(slot, problem.captures[slot].dtype)

        def stored(dtype: str, scale: Scale) -> Stored:
            return Stored(dtype, array(scale.slot), dtype in QUANTISED_DTYPES or scale != Scale())

        k_scale, v_scale = scales_of(problem)
        slots = (None, None, None) if paging is None else (paging.kv_lengths, paging.q_lengths, paging.table)
        kv_lengths, q_lengths, table = map(array, slots)
        most = problem.group * problem.q_len
        has_few_rows = (most if q_lengths is None else problem.group) <= few_rows(core) and not core.gathers
        passes = ceil_div(problem.group, core.target.registers // 4)
        rows_at_once = ceil_div(problem.group, passes)
        rows = heads_together(problem) * passes * rows_at_once
        rows = rows if q_lengths is None and problem.q_len == 1 else max(rows, BLOCK)
        block = max(core.target.lanes, next((block for block in (8, 16, 32) if rows <= block), 64))
        return DecodingSignature(
            core=core if core.gathers else core._replace(mixes_heads=True),
            k=stored(problem.k.dtype, k_scale),
            v=stored(problem.v.dtype, v_scale),
            kv_lengths=kv_lengths,
            q_lengths=q_lengths,
            table=table,
            rows_at_once=rows_at_once if has_few_rows else 0,
            few_rows_block=block if has_few_rows else 0,
            has_many_rows=q_lengths is not None or not has_few_rows,
        )

    @property
    def is_paged(self) -> bool:
        return self.kv_lengths is not None

    @property
    def may_split(self) -> bool:
        """An invariant split is a segment, whose place the lengths alone must tell."""
        return not self.core.gathers and cuts_in(self.core) is None

    @property
    def for_few_rows(self) -> Signature:
        """They never use AMX's tiles, and follow its rounding only to be invariant."""
        core = self.core._replace(block=self.few_rows_block, has_one_block=True)
        is_plain = core.unit is Unit.AMX and not core.is_invariant
        return core._replace(target=core.target._replace(unit=Unit.FMA)) if is_plain else core


def few_rows(signature: Signature) -> int:
    """Up to this many rows, lanes run along the features. Beyond it, a block with a row in each lane is faster."""
    return 8 if signature.unit is Unit.AMX else 24


def heads_together(problem: Problem) -> int:
    """The KV heads that one task should read: all those of a token, if they lie together."""
    return problem.kv_heads if abs(problem.k.strides[1]) < abs(problem.k.strides[2]) else 1


def scales_of(problem: Problem) -> tuple[Scale, Scale]:
    return (Scale(), Scale()) if problem.paging is None else (problem.paging.k_scale, problem.paging.v_scale)


class DecodingJob(NamedTuple):
    problem: Problem
    signature: DecodingSignature
    selection: Selection | None
    workers: int
    panel_heads: int  # where there are many rows, like the next
    run: int

    @staticmethod
    def of(arrangement: Arrangement) -> DecodingJob:
        problem, core, lists = arrangement.problem, arrangement.signature, arrangement.selection
        tokens, most_rows = problem.q.shape[0] * problem.q.shape[2], max_blocks(core) * core.block
        work = tokens * problem.heads * arrangement.keys_seen * (problem.dim + problem.v_dim)
        workers = max(1, min(problem.device.threads, work // _WORK_PER_THREAD))
        heads = largest_divisor(problem.group if lists is None else arrangement.heads, most_rows)
        # A list is never split, so only its heads can keep the threads busy.
        while lists is not None and heads % (2 * core.block) == 0 and tokens * problem.heads < workers * heads:
            heads //= 2
        return DecodingJob(problem, DecodingSignature.of(arrangement), lists, workers, heads, arrangement.run)

    @property
    def tokens(self) -> int:
        return self.problem.q.shape[0] * self.problem.q.shape[2]

    @property
    def is_reproducible(self) -> bool:
        """Whether a request's splits must not depend on the others or the threads. An invariant one's may."""
        return self.problem.deterministic and not self.problem.invariant

    @property
    def shares(self) -> int:
        """Keys are split into this many equal shares: those of all requests, or if `is_reproducible` those of each."""
        if not self.signature.may_split:
            return 1
        return 32 if self.is_reproducible else 1 if self.workers == 1 else _SPLITS_PER_THREAD * self.workers

    @property
    def least_share(self) -> int:
        """In keys."""
        return SEGMENT * TILE if self.problem.deterministic else 2 * TILE

    @property
    def panels(self) -> int:
        """How many tasks the queries of some heads should make, where there are many rows."""
        if self.workers == 1:
            return 1
        return ceil_div(_PANELS_PER_THREAD * self.workers, self.problem.heads // self.panel_heads)

    @property
    def partial_tokens(self) -> int:
        """The most that the splits of all requests write. A request is split only if it exceeds one share."""
        problem, most = self.problem, ceil_div(self.problem.kv_len, self.least_share)
        splits = min(self.shares, most)
        if splits == 1:
            return 0
        if problem.invariant:
            return min(most * self.tokens, _MOST_PARTIAL_BYTES // (4 * problem.heads * self.partial_width))
        requests = problem.batch if self.is_reproducible else min(problem.batch, self.shares)
        return min(requests * min(MAX_SPLITS, splits * problem.q_len), splits * self.tokens)

    @property
    def partial_width(self) -> int:
        return aligned(self.problem.v_dim, 32)

    @property
    def keys_ahead(self) -> int:
        """How long before it is read a key is fetched."""
        size = heads_together(self.problem) * self.problem.dim * KINDS.get(self.problem.k.dtype, I8).size
        return max(1, min(round(_BYTES_AHEAD / size), RANKS))

    @property
    def outputs(self) -> Shapes:
        problem = self.problem
        results = [(problem.layout.swap(spec.shape), spec.dtype) for spec in (problem.out, problem.lse, problem.lse)]
        return results if problem.paging is None else [*results, ((), "int32")]
