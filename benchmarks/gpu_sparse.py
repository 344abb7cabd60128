"""Sparse masks on a GPU: each case is checked, and then timed with its schedule and any reordering inside the time.

    python benchmarks/gpu_sparse.py --save sparse.json
    python benchmarks/gpu_sparse.py partial neighborhood --drawn 0

After the fixed cases come `--drawn` more, which take their sizes, densities and shapes from the seed. Each compiles in
a process of its own, and they are timed one at a time. Beside each is a call with no mask on 8k tokens and 16 heads,
scaled by the pairs: by the visible ones, or by all where every tile is partial.
"""

import argparse
import contextlib
import math
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from saving import Row, save
from timing import print_head, print_row
from torch.nn.attention.flex_attention import BlockMask

import attnloom
from attnloom import masks
from attnloom.compat.flex import mask_of
from attnloom.frontends.cores import usable_cores

DEVICE = "cuda"
CHECKED_QUERIES = 96
STEPS = "forward", "training"


@dataclass(frozen=True)
class Case:
    name: str
    masks: Callable  # case -> our mask, and the same as a function of h, q_idx and kv_idx in plain torch
    tokens: int
    heads: tuple = (16, 16)
    dims: tuple = (128, 128)
    queries: int | None = None  # the last tokens, if not all

    @property
    def q_len(self):
        return self.queries or self.tokens


def unmasked(case):
    return None, lambda h, i, j: (h + i + j) >= 0


def random_blocks(size, share, per_head=True):
    rows, columns = size if isinstance(size, tuple) else (size, size)

    def build(case):
        shape = case.heads[0] if per_head else 1, -(-case.tokens // rows), -(-case.tokens // columns)
        visible = torch.empty(shape, dtype=torch.bool, device=DEVICE).bernoulli_(share)
        mask = masks.dense(visible) if size == 1 else masks.blocks(visible, size)
        return mask, lambda h, i, j: visible[h % len(visible), i // rows, j // columns]

    return build


def listed_blocks(size, share):
    """torch's `BlockMask`, whose function keeps all but the last key of each block. Its lists are read on each call."""

    def build(case):
        blocks = case.tokens // size
        order = torch.rand(1, case.heads[0], blocks, blocks, device=DEVICE).argsort().int()
        counts = torch.full_like(order[..., 0], round(share * blocks))
        visible = order.argsort()[0] < counts[0, ..., None]
        lists = BlockMask.from_kv_blocks(
            counts, order, BLOCK_SIZE=size, mask_mod=lambda b, h, i, j: j % size < size - 1
        )
        return lists, lambda h, i, j: visible[h, i // size, j // size] & (j % size < size - 1)

    return build


def by_function(draw):
    """`draw` takes the heads and the tokens, and gives the one function that both sides use."""

    def build(case):
        function = draw(case.heads[0], case.tokens)
        return (lambda b, h, i, j: function(h, i, j)), function

    return build


def levels(heads, tokens):
    array = torch.randint(4, (heads, tokens, tokens), device=DEVICE, dtype=torch.int8).mT
    return lambda h, i, j: array[h, i, j] > 1


def ranks(heads, tokens):
    array = torch.rand(heads, tokens, device=DEVICE).argsort().int()
    return lambda h, i, j: array[h, j] <= array[h, i]


def equal_ids(per_head):
    def build(case):
        ids = torch.randint(2, (case.heads[0] if per_head else 1, case.tokens), device=DEVICE, dtype=torch.int32)
        mask = (lambda b, h, i, j: ids[h, i] == ids[h, j]) if per_head else masks.documents(ids[0])
        return mask, lambda h, i, j: ids[h % len(ids), i] == ids[h % len(ids), j]

    return build


def stripes(step):
    return lambda case: (lambda b, h, i, j: (i - j) % step == 0, lambda h, i, j: (i - j) % step == 0)


def grid(shape, kernel, dilation=1, stride=1):
    def reference(h, i, j):
        visible = True
        for axis, (extent, width) in enumerate(zip(shape, kernel, strict=True)):
            step, run = (x[axis] if isinstance(x, tuple) else x for x in (dilation, stride))
            query, key = (x // math.prod(shape[axis + 1 :]) % extent for x in (i, j))
            count = (extent - query % step + step - 1) // step
            leader = torch.minimum(query // step // run * run + run // 2, count - 1)
            first = torch.minimum((leader - width // 2).clamp(min=0), count - width)
            visible = visible & (query % step == key % step) & (first <= key // step) & (key // step < first + width)
        return visible

    return lambda case: (masks.neighborhood(shape, kernel, dilation=dilation, stride=stride), reference)


def top_k(count, block, q_block=1):
    """Random lists, a list for each KV head. Those for single queries are causal."""

    def build(case):
        first, groups = case.tokens - case.q_len, case.heads[1]
        last = first + torch.arange(0, case.q_len, q_block, device=DEVICE)[:, None]
        affinity = torch.rand(groups, len(last), -(-case.tokens // block), device=DEVICE)
        if q_block == 1:
            affinity[:, torch.arange(affinity.shape[2], device=DEVICE) * block > last] = -1
        indices = affinity.topk(count).indices.int()
        is_listed = torch.zeros_like(affinity, dtype=torch.bool).scatter_(2, indices.long(), True)
        mask = masks.selected(indices[None], block, q_block)

        def reference(h, i, j):
            return is_listed[h * groups // case.heads[0], (i - first) // q_block, j // block] & (
                (j <= i) | (q_block > 1)
            )

        return mask & masks.causal() if q_block == 1 else mask, reference

    return build


CASES = [
    Case("128-blocks", random_blocks(128, 1 / 8), 32768, (12, 12)),
    Case("64-blocks", random_blocks(64, 1 / 8), 32768, (12, 12)),
    Case("64-blocks as lists", top_k(64, 64, 64), 32768, (12, 12)),
    Case("64-blocks as a BlockMask", listed_blocks(64, 1 / 8), 32768, (12, 12)),
    Case("2-d neighborhood", grid((256, 256), (33, 33)), 65536),
    Case("3-d neighborhood", grid((30, 48, 80), (19, 25, 25)), 115200, (4, 4)),
    Case("sliding tiles", grid((30, 48, 80), (18, 24, 24), stride=(6, 8, 8)), 115200, (4, 4)),
    Case("16 blocks for each query", top_k(16, 64), 32768, (32, 2)),
    Case("2,048 keys for each query", top_k(2048, 1), 32768, (128, 1), (576, 512), 4096),
    Case("partial: equal ids", equal_ids(False), 8192),
    Case("partial: ids for each head", equal_ids(True), 8192),
    Case("partial: equal ids at 32k", equal_ids(False), 32768, (4, 4)),
    Case("partial: ranks for each head", by_function(ranks), 8192),
    Case("partial: stripes", stripes(2), 8192),
    Case("partial: one array", random_blocks(1, 0.5, per_head=False), 8192),
    Case("partial: an array for each head", random_blocks(1, 0.5), 8192),
    Case("partial: transposed numbers for each head", by_function(levels), 8192),
    *(Case(f"partial: {size}-blocks for each head", random_blocks(size, 0.5), 8192) for size in (64, 40, 16, 8, 4)),
]


def drawn(seed, number):
    rng = random.Random(f"{seed} {number}")
    dims, tokens = (rng.choice([64, 128]),) * 2, rng.randrange(10_000, 40_000)
    if number % 3 == 0:
        size, share = tuple(rng.choice([32, 48, 64, 64, 128, 256]) for _ in range(2)), rng.choice([0.03, 0.1, 0.25])
        return Case(f"drawn: blocks of {size}, {share:.0%}", random_blocks(size, share), tokens, (12, 12), dims)
    if number % 3 == 1:
        ranges = rng.choice([[(96, 300)] * 2, [(8, 30), (24, 60), (24, 90)]])
        shape, dilation = tuple(rng.randrange(*x) for x in ranges), rng.choice([1, 1, 2])
        kernel = tuple(rng.randrange(extent // 8, extent // 2) | 1 for extent in shape)
        name = f"drawn: grid {shape}, kernel {kernel}, dilation {dilation}"
        return Case(name, grid(shape, kernel, dilation), math.prod(shape), (8, 8), dims)
    block, heads = rng.choice([1, 16, 32, 64, 128]), rng.choice([(32, 2), (32, 4), (64, 4)])
    count = rng.choice([512, 1024, 2048]) // block
    return Case(f"drawn: {count} blocks of {block} for each query", top_k(count, block), tokens // 2, heads, dims)


class Call:
    def __init__(self, case, backend):
        torch.manual_seed(0)
        self.case, (self.mask, self.reference) = case, case.masks(case)
        self.options = {"q_offset": case.tokens - case.q_len, "layout": "bshd", "backend": backend}
        self.inputs, self.dout = None, None

    @contextlib.contextmanager
    def allocated(self):
        case = self.case
        sizes = (case.q_len, case.heads[0], case.dims[0]), *((case.tokens, case.heads[1], dim) for dim in case.dims)
        q, k, v = (torch.randn(1, *size, device=DEVICE, dtype=torch.bfloat16, requires_grad=True) for size in sizes)
        self.inputs = (q, k) if case.dims[1] < case.dims[0] else (q, k, v)  # latent values are a view of the keys
        self.dout = torch.randn(*q.shape[:3], case.dims[1], device=DEVICE, dtype=q.dtype)
        yield
        self.inputs, self.dout = None, None

    def attend(self):
        q, k, v = *self.inputs[:2], self.inputs[-1][..., : self.case.dims[1]]
        mask = mask_of(self.mask, q.transpose(1, 2), k.transpose(1, 2)) if type(self.mask) is BlockMask else self.mask
        return attnloom.attention(q, k, v, mask=mask, **self.options)

    def forward(self):
        with torch.no_grad():
            return self.attend()

    def training(self, dout=None):
        return torch.autograd.grad(self.attend(), self.inputs, self.dout if dout is None else dout)

    def check(self, trains):
        """The largest relative error against float32 on some queries, and the share of their pairs that is visible."""
        case = self.case
        rows = (
            torch.cat([torch.randperm(case.q_len - 2)[: CHECKED_QUERIES - 2] + 1, torch.tensor([0, -1])]) % case.q_len
        )
        rows, h = rows.to(DEVICE), torch.arange(case.heads[0], device=DEVICE)[:, None, None]
        visible = self.reference(h, rows[:, None] + self.options["q_offset"], torch.arange(case.tokens, device=DEVICE))
        found, errors = self.forward(), []
        dout = torch.zeros_like(self.dout).index_copy_(1, rows, self.dout[:, rows])  # then only those rows count
        gradients = self.training(dout) if trains else ()
        if not all(x.isfinite().all() for x in (found, *gradients)):
            return math.inf, 0.0
        group = case.heads[0] // case.heads[1]
        for kv_head in {0, case.heads[1] - 1}:
            own = slice(kv_head * group, kv_head * group + group)
            parts = [(0, rows, own), *[(0, slice(None), kv_head)] * (len(self.inputs) - 1)]
            wide = [x.detach()[part].float().requires_grad_() for x, part in zip(self.inputs, parts, strict=True)]
            sees = visible.expand(case.heads[0], -1, -1)[own].transpose(0, 1)
            logits = (wide[0] @ wide[1].T * case.dims[0] ** -0.5).masked_fill_(~sees, -1e30)
            out = logits.softmax(-1) @ wide[-1][:, : case.dims[1]] * sees.any(-1, keepdim=True)
            expected = [out, *(torch.autograd.grad(out, wide, dout[parts[0]].float()) if trains else ())]
            for x, part, truth in zip((found, *gradients), (parts[0], *parts), expected, strict=False):
                errors.append(((x[part] - truth).norm() / truth.norm()).item())
        return max(errors), visible.float().mean().item()


def milliseconds(function, budget=20.0):
    """The median of some calls, by CUDA events."""
    times = []
    function()
    while len(times) < 3 or (sum(times) < budget and len(times) < 15):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        function()  # so that the device is busy while the host prepares the next
        start.record()
        function()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop))
    return statistics.median(times)


def serve(case, backend, parent):
    """Compile and check a case, and time it when the parent says so."""
    torch.set_num_threads(1)
    call = Call(case, backend)
    with call.allocated():
        error, share = call.check(trains=True)
    torch.cuda.empty_cache()
    parent.send((torch.cuda.get_device_name(), error, share))
    parent.recv()
    with call.allocated():
        parent.send([milliseconds(getattr(call, step)) for step in STEPS])


def measured(cases, backend, seconds):
    """Each case with its device, error, visible share and times; or with None, if it failed or took too long."""
    context, deadline, workers = multiprocessing.get_context("fork"), time.monotonic() + seconds, []
    for case in cases:
        ours, theirs = context.Pipe()
        workers.append((context.Process(target=serve, args=(case, backend, theirs), daemon=True), ours))
        workers[-1][0].start()
        theirs.close()
    checks = []
    for process, pipe in workers:
        checks.append(None)
        with contextlib.suppress(EOFError):
            checks[-1] = pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else process.kill()
    for case, (_, pipe), check in zip(cases, workers, checks, strict=True):
        if check:
            pipe.send(None)
        yield case, check and (*check, pipe.recv())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run the cases whose names contain one of these")
    parser.add_argument("--drawn", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend")
    parser.add_argument("--compile-seconds", type=float, default=600, help="cases not ready by then are left out")
    parser.add_argument("--save", help="a file for the results")
    arguments = parser.parse_args()
    cases = [*CASES, *(drawn(arguments.seed, number) for number in range(arguments.drawn))]
    cases = [case for case in cases if any(name in case.name for name in arguments.names or [""])]
    # No dense kernel is meant for the dims of latent attention, so that is set against dim 128, by its arithmetic.
    plain = {dim: Case("no mask", unmasked, 8192, dims=(dim, dim)) for dim in {min(x.dims[0], 128) for x in cases}}
    cases, at_once = [*plain.values(), *cases], 2 * usable_cores()
    print_head("Milliseconds:", ["Case"], ["Visible", "Forward", "Training", "Over no mask"])
    rates, rows, failures = {}, [], 0
    for first in range(0, len(cases), at_once):
        for case, found in measured(cases[first : first + at_once], arguments.backend, arguments.compile_seconds):
            title = f"{case.name}; {case.tokens} tokens, {case.heads[0]}/{case.heads[1]} heads, dim {case.dims[0]}"
            if not found or not found[1] < 1e-2:
                print_row(title, f"WRONG by {found[1]:.2g}" if found else "not run")
                failures += 1
                continue
            (device, _, share, times), dim = found, min(case.dims[0], 128)
            work = case.heads[0] * case.q_len * case.tokens * sum(case.dims)
            rate = rates.setdefault(dim, [ms / work for ms in times] if case is plain[dim] else [math.nan] * 2)
            suite, peer = "partial tiles", "no mask"
            if not case.name.startswith(("partial", "no mask")):
                suite = f"seed {arguments.seed}" if case.name.startswith("drawn") else "sparse"
                work, peer = work * share, "no mask x visible share"
            new = [Row(suite, title, step, ms, peer, x * work) for step, ms, x in zip(STEPS, times, rate, strict=True)]
            ratios = " / ".join(f"{row.ms / row.peer_ms:.2f}" for row in new)
            print_row(title, f"{share:.1%}", *(f"{ms:.2f}" for ms in times), ratios)
            if arguments.save and case is not plain[dim] and not math.isnan(rate[0]):
                rows += new
                save(arguments.save, f"{device}, torch {torch.__version__}", rows)
    raise SystemExit(failures > 0)


if __name__ == "__main__":
    main()
