"""Context parallelism: queries stay where they are, and fetch the blocks of keys and values that they see.

The next round's blocks are on their way while this round's are attended to, so a rank holds two other ranks' blocks at
most. The backward pass fetches them again, and sends their gradients home.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from attnloom.arrays import AnyArray
from attnloom.backends.protocol import Cotangents, Gradients, Result
from attnloom.call.arguments import Call, Inputs
from attnloom.frontends.base import remember
from attnloom.frontends.torch import autograd
from attnloom.frontends.torch.sharding.collectives import cut, gather_flags, resized
from attnloom.frontends.torch.tensors import Tensors, needs_gradient
from attnloom.schedule.splits import Split
from attnloom.sharding.exchange import rounds
from attnloom.sharding.parts import Survey, mask_alone, read_slots, tokens
from attnloom.sharding.shard import Block, Shard

Pair = tuple[Tensor, ...]  # keys and values, or their gradients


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
    device: torch.device | None = None

    def wait(self) -> Pair | None:
        for request in self.requests:
            request.wait()
        return self.received and tuple(x.to(self.device) for x in self.received)


def attend(shard: Shard, frontend: Tensors, inputs: Inputs, group: ProcessGroup) -> Result:
    q, k, v, sinks, captures, _ = inputs = frontend.gather(inputs)
    is_training = needs_gradient((q, k, v, sinks, *captures))
    shard = replace(shard, call=shard.call.with_options(for_backward=is_training))  # type: ignore[type-var]
    exchange = Exchange(shard, frontend, group, _steps(shard, inputs, group))
    return autograd.attend(exchange, inputs) if is_training else exchange.forward(inputs)


def _steps(shard: Shard, inputs: Inputs, group: ProcessGroup) -> list[Step]:
    """Each rank works out what its own queries see, and tells the others."""
    rank, q, memo = group.rank(), inputs.q, inputs.memo
    queries, keys = (Split(length, group.size()) for length in shard.extent[2:])
    if not queries.length or not keys.length:
        return []
    survey = Survey(
        mask_alone(shard.call),
        shard.part()._replace(queries=None, keys=None),
        q.shape[0],
        q.shape[shard.axes.heads],
        queries,
        keys,
        shard.parallel,
        "float64" if q.dtype is torch.float64 else "float32",
    )
    seen: AnyArray
    if not read_slots(survey.call.variant.mask):
        seen = _seen_without_arrays(survey, rank)
    elif memo is None or (seen := memo.get((survey, rank))) is None:
        seen = survey.seen(inputs.captures, range(rank, rank + 1))
        if memo is not None:
            remember(memo, (survey, rank), seen)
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
    shard: Shard
    frontend: Tensors
    group: ProcessGroup
    steps: Sequence[Step]

    @property
    def call(self) -> Call:
        return self.shard.call

    @torch.no_grad()
    def forward(self, inputs: Inputs) -> Result:
        shard, inputs = self.shard, _with_memory(inputs)
        arrivals = self._arrivals(inputs)
        result = shard.forward(*shard.placed(inputs, shard.part()))
        for step, pair in arrivals:
            if pair:
                result = shard.visit(
                    inputs, result._replace(out=result.out.to(result.lse.dtype)), self._block(step, pair)
                )
            del pair  # before the next one is allocated
        return result._replace(out=result.out.to(inputs.q.dtype))

    def backward(self, inputs: Inputs, result: Result, cotangents: Cotangents, wanted: Sequence[bool]) -> list[Tensor]:
        autograd.refuse_second_derivative('over a sequence that is sharded with exchange="blocks"')
        shard, axis, slots = (
            self.shard,
            self.shard.axes.sequence,
            tuple(itertools.compress(itertools.count(), wanted[1:])),
        )
        inputs, result, cotangents = _with_memory((inputs, result, cotangents))
        arrivals = self._arrivals(inputs)
        totals: Gradients = shard.backward(*shard.placed(inputs, shard.part()), result, cotangents, slots)
        totals = tree_map_only(Tensor, lambda x: x.to(result.lse.dtype), totals)  # autograd rounds them back

        def add_returned(transfer: Transfer, route: Route | None) -> None:
            if (returned := transfer.wait()) and route:
                for total, joined in zip(totals[1:3], returned, strict=True):
                    for run, piece in zip(route.runs, joined.split([len(x) for x in route.runs], axis), strict=True):
                        cut(total, axis, run).add_(piece)

        returning: tuple[Transfer, Route | None] = Transfer((), None, None), None
        for step, pair in arrivals:
            if pair:
                totals, pair = shard.visit_backward(inputs, result, cotangents, slots, totals, self._block(step, pair))
            add_returned(*returning)
            returning = self._post(inputs, pair, step.incoming, step.outgoing), step.outgoing
        add_returned(*returning)
        layout = self.call.options.layout
        d_sinks = [self.frontend.sinks_gradient(layout, inputs.sinks, result, cotangents)] if wanted[0] else []
        return [*totals[:3], *d_sinks, *totals.captures]

    def _arrivals(self, inputs: Inputs) -> Iterator[tuple[Step, Pair | None]]:
        """Each step with its keys and values. The first sets out now, and each other when the one before is here."""
        axis = self.shard.axes.sequence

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
        operations, device = [], inputs.k.device
        wire = "cpu" if dist.get_backend(self.group) == "gloo" else device  # gloo sends only the host's memory
        if to and pair:
            sent = tuple(x.contiguous().to(wire) for x in pair)
            operations += [dist.P2POp(dist.isend, x, group=self.group, group_peer=to.peer) for x in sent]
        if source:
            sizes = {self.shard.axes.sequence: sum(map(len, source.runs))}
            received = tuple(x.new_empty(resized(x, sizes), device=wire) for x in inputs[1:3])
            operations += [dist.P2POp(dist.irecv, x, group=self.group, group_peer=source.peer) for x in received]
        return Transfer(dist.batch_isend_irecv(operations) if operations else (), sent, received, device)

    def _block(self, step: Step, pair: Pair) -> Block:
        assert step.incoming is not None
        shard, ranks, order = self.shard, self.group.size(), self.shard.parallel.order
        own = Split(shard.extent.q_len, ranks).shard(self.group.rank())
        theirs = Split(shard.extent.kv_len, ranks).shard(step.incoming.peer)
        part = shard.part()._replace(
            queries=tokens([own[step.rows.start : step.rows.stop]], order),
            keys=tokens([theirs[run.start : run.stop] for run in step.incoming.runs], order),
        )
        return Block(pair[0], pair[1], part, step.rows)


def _with_memory(tree: Any) -> Any:
    """The result of a collective that is still under way has no address. Copying it waits."""
    return tree_map_only(Tensor, lambda x: x if type(x) in (Tensor, torch.nn.Parameter) else x.clone(), tree)
