"""Context parallelism: queries stay where they are, and fetch the blocks of keys and values that they see.

The next round's blocks are on their way while this round's are attended to, so a rank holds two other ranks' blocks at
most. The backward pass fetches them again, and sends their gradients home.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from attnloom.arrays import AnyArray
from attnloom.backends.protocol import Cotangents, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.frontends.torch import autograd
from attnloom.frontends.torch.sharding.collectives import gather_flags
from attnloom.frontends.torch.sharding.local import Local, cut, resized
from attnloom.frontends.torch.tensors import needs_gradient
from attnloom.schedule.splits import Split
from attnloom.sharding.exchange import rounds
from attnloom.sharding.merging import merged_totals
from attnloom.sharding.parts import Survey, mask_alone, read_slots, tokens

Pair = tuple[Tensor, ...]  # keys and values, or their gradients
_NO_ARRAYS = Inputs(None, None, None, None, ())


class Route(NamedTuple):
    """Some tokens of one rank's keys and values, on their way to or from a peer."""

    peer: int
    runs: Sequence[range]  # within their owner's shard


class Step(NamedTuple):
    outgoing: Route | None
    incoming: Route | None
    rows: range  # from the first to the last of this rank's queries that see the incoming keys


class Transfer(NamedTuple):
    requests: Sequence[Any]
    sent: Pair | None  # held until the transfer is over
    received: Pair | None

    def wait(self) -> Pair | None:
        for request in self.requests:
            request.wait()
        return self.received


def attend_by_blocks(local: Local, group: ProcessGroup) -> Result:
    q, k, v, sinks, captures, _ = inputs = local.frontend.gather(local.inputs)
    steps = _steps(local._replace(inputs=inputs), group)
    is_training = needs_gradient((q, k, v, sinks, *captures))
    local = local._replace(call=local.call.with_options(for_backward=is_training), inputs=_NO_ARRAYS)
    exchange = Exchange(local, group, steps)
    return autograd.attend(exchange, inputs) if is_training else exchange.forward(inputs)


def _steps(local: Local, group: ProcessGroup) -> list[Step]:
    """Each rank works out what its own queries see, and tells the others."""
    rank, q, memo = group.rank(), local.inputs.q, local.inputs.memo
    queries, keys = (Split(length, group.size()) for length in local.extent[2:])
    if not queries.length or not keys.length:
        return []
    survey = Survey(
        mask_alone(local.call),
        local.part._replace(queries=None, keys=None),
        q.shape[0],
        q.shape[local.axes.heads],
        queries,
        keys,
        local.parallel,
        "float64" if q.dtype is torch.float64 else "float32",
    )
    seen: AnyArray
    if not read_slots(survey.call.variant.mask):
        seen = _seen_without_arrays(survey, rank)
    elif memo is None or (seen := memo.get((survey, rank))) is None:
        seen = survey.seen(local.inputs.captures, range(rank, rank + 1))
        if memo is not None:
            memo[survey, rank] = seen
    needs: AnyArray = gather_flags(seen.any(0), group, q.device)
    steps = []
    for receiver, sender in rounds(needs.any(2), rank):
        outgoing = None if receiver is None else Route(receiver, keys.runs(rank, needs[receiver, rank]))
        incoming, rows = None, range(0)
        if sender is not None:
            incoming = Route(sender, keys.runs(sender, needs[rank, sender]))
            row_runs = queries.runs(rank, seen[:, sender].any(1))
            rows = range(row_runs[0].start, row_runs[-1].stop)
        steps.append(Step(outgoing, incoming, rows))
    return steps


@functools.lru_cache(maxsize=32)
def _seen_without_arrays(survey: Survey, rank: int) -> np.ndarray:
    return survey.seen((), range(rank, rank + 1))


@dataclass(frozen=True, slots=True)
class Exchange:
    local: Local  # without its arrays, which autograd keeps
    group: ProcessGroup
    steps: Sequence[Step]

    @property
    def call(self) -> Call:
        return self.local.call

    @torch.no_grad()
    def forward(self, inputs: Inputs) -> Result:
        frontend, axis, inputs = self.local.frontend, self.local.axes.sequence, _with_memory(inputs)

        def attend(call: Call, inputs: Inputs) -> Result:
            return frontend.forward(call, frontend.gather(inputs))

        arrivals = self._arrivals(inputs)
        result = attend(*self.local._replace(inputs=inputs).placed())
        for step, pair in arrivals:
            if pair:
                result = result._replace(out=result.out.to(result.lse.dtype))
                out, lse, lse_error = (cut(x, axis, step.rows) for x in result)
                found = attend(*self._visit(inputs, step, pair))
                (old, new), lse[...], lse_error[...] = merged_totals(frontend, [(lse, lse_error), found[1:]])
                out.mul_(old[..., None]).addcmul_(found.out, new[..., None])
                del found
            del pair  # before the next one is allocated
        return result._replace(out=result.out.to(inputs.q.dtype))

    def backward(self, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]) -> list[Tensor]:
        """With the lse of all the keys, each block gives its exact share of every gradient."""
        autograd.refuse_second_derivative('over a sequence that is sharded with exchange="blocks"')
        frontend, axis = self.local.frontend, self.local.axes.sequence
        inputs, result, cotangents = _with_memory((inputs, result, cotangents))

        def gradients(call: Call, inputs: Inputs, *rest: Any) -> list[Tensor]:
            return frontend.gradients(call, frontend.gather(inputs), *rest)

        arrivals = self._arrivals(inputs)
        totals = gradients(*self.local._replace(inputs=inputs).placed(), result, cotangents, wanted)
        totals = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in totals]  # autograd rounds them back

        def attend(step: Step, pair: Pair) -> Pair:
            rows: list[AnyArray] = [*result, *cotangents]
            out, lse, lse_error, d_out, d_lse = (x if x is None else cut(x, axis, step.rows) for x in rows)
            call, block = self._visit(inputs, step, pair)
            forward, given = Result(out, lse, lse_error), Cotangents(d_out, d_lse)
            d_q, d_k, d_v, *d_captures = gradients(call, block, forward, given, (False, *wanted[1:]))
            cut(totals[0], axis, step.rows).add_(d_q)
            for total, share in zip(totals[3 + wanted[0] :], d_captures, strict=True):
                total.add_(share)
            return d_k, d_v

        def add_returned(transfer: Transfer, route: Route | None) -> None:
            if (returned := transfer.wait()) and route:
                for total, joined in zip(totals[1:3], returned, strict=True):
                    for run, piece in zip(route.runs, joined.split([len(x) for x in route.runs], axis), strict=True):
                        cut(total, axis, run).add_(piece)

        returning: tuple[Transfer, Route | None] = Transfer((), None, None), None
        for step, pair in arrivals:
            pair = pair and attend(step, pair)
            add_returned(*returning)
            returning = self._post(inputs, pair, step.incoming, step.outgoing), step.outgoing
        add_returned(*returning)
        return totals

    def _arrivals(self, inputs: Inputs) -> Iterator[tuple[Step, Pair | None]]:
        """Each step with its keys and values. The first sets out now, and each other when the one before is here."""
        axis = self.local.axes.sequence

        def post(step: Step) -> Transfer:
            runs = step.outgoing.runs if step.outgoing else ()
            pair = tuple(torch.cat([cut(x, axis, run) for run in runs], axis) for x in inputs[1:3] if runs)
            return self._post(inputs, pair, step.outgoing, step.incoming)

        transfers = map(post, self.steps)
        under_way = list(itertools.islice(transfers, 1))

        def arrive(step: Step) -> tuple[Step, Pair | None]:
            pair = under_way.pop().wait()
            under_way.extend(itertools.islice(transfers, 1))
            return step, pair

        return map(arrive, self.steps)

    def _post(self, inputs: Inputs, pair: Pair | None, to: Route | None, source: Route | None) -> Transfer:
        sent = received = None
        operations = []
        if to and pair:
            sent = tuple(x.contiguous() for x in pair)
            operations += [dist.P2POp(dist.isend, x, group=self.group, group_peer=to.peer) for x in sent]
        if source:
            sizes = {self.local.axes.sequence: sum(map(len, source.runs))}
            received = tuple(x.new_empty(resized(x, sizes)) for x in inputs[1:3])
            operations += [dist.P2POp(dist.irecv, x, group=self.group, group_peer=source.peer) for x in received]
        return Transfer(dist.batch_isend_irecv(operations) if operations else (), sent, received)

    def _visit(self, inputs: Inputs, step: Step, pair: Pair) -> tuple[Call, Inputs]:
        assert step.incoming is not None
        local, ranks, order = self.local, self.group.size(), self.local.parallel.order
        own = Split(local.extent.q_len, ranks).shard(self.group.rank())
        theirs = Split(local.extent.kv_len, ranks).shard(step.incoming.peer)
        part = local.part._replace(
            queries=tokens([own[step.rows.start : step.rows.stop]], order),
            keys=tokens([theirs[run.start : run.stop] for run in step.incoming.runs], order),
        )
        inputs = Inputs(cut(inputs.q, local.axes.sequence, step.rows), pair[0], pair[1], None, inputs.captures)
        return local._replace(inputs=inputs, part=part).placed()


def _with_memory(tree: Any) -> Any:
    """The result of a collective that is still under way has no address. Copying it waits."""
    return tree_map_only(Tensor, lambda x: x if type(x) in (Tensor, torch.nn.Parameter) else x.clone(), tree)
