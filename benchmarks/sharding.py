"""Context parallelism: balance and traffic computed from the real schedules, and measured runs on this machine.

    python benchmarks/sharding.py computed
    python benchmarks/sharding.py measured --processes 1,2,4,8

Work is counted in visited tiles of 128 x 128. A plain ring sends every shard of K and V to every other rank.
The measured runs are gloo processes over loopback with one thread each, beside a ring that is written out here.
"""

import argparse
import os
import resource
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.multiprocessing
from llvmlite.binding import get_host_cpu_name
from saving import Row, save
from timing import print_head, print_row
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import attnloom
from attnloom import Parallel, masks
from attnloom.call.checks import Extent
from attnloom.call.parsing import parse
from attnloom.frontends.cores import usable_cores
from attnloom.frontends.numpy import FRONTEND
from attnloom.schedule.splits import TILE, Split
from attnloom.sharding.balance import _work
from attnloom.sharding.parts import Part, Survey, mask_alone

SIZES = [(8, 2**17), (64, 2**20), (512, 2**22)]  # ranks and tokens
HEADS, DIM, WINDOW = 4, 64, 4096


def variants(length):
    """Documents have log-normal lengths, with a median of 1/64 of the sequence."""
    stops = np.random.default_rng(0).lognormal(np.log(length / 64), 1.0, 999).cumsum()
    packed = masks.documents(np.searchsorted(stops, np.arange(length)).astype(np.int32)) & masks.causal()
    return {"causal": masks.causal(), "packed": packed, "window": masks.sliding_window(WINDOW)}


def busiest(mask, order, split):
    work = _work(mask, Extent(1, 1, split.length, split.length), TILE)[order].reshape(split.ranks, -1).sum(1)
    return work.max() / work.mean()


def traffic(mask, order, split):
    """The tokens of K and V that the forward pass sends, over a plain ring's."""
    call, inputs = parse(FRONTEND, None, None, None, mask)
    needs = Survey(mask_alone(call), Part(), 1, 1, split, split, Parallel(order=order)).needs(inputs.captures)
    needs[np.diag_indices(split.ranks)] = False
    return (needs * split.block_lengths()).sum() / (split.length * (split.ranks - 1))


def computed(arguments):
    saved = []
    figures = ["busiest / mean, in order", "balanced", "bytes / ring's, in order", "balanced", "`balance`, s"]
    print_head("Computed from the schedules; nothing was run:", ["mask", "ranks", "tokens"], figures)
    for ranks, length in SIZES:
        split, in_order = Split(length, ranks), np.arange(length)
        for name, mask in variants(length).items():
            start = time.perf_counter()
            order = attnloom.balance(mask, length, ranks).order
            took = time.perf_counter() - start
            loads = [busiest(mask, x, split) for x in (in_order, order)]
            sent = [traffic(mask, x, split) for x in (None, order)]
            print_row(
                name, ranks, f"{length:,}", *(f"{x:.3f}" for x in loads), *(f"{x:.2%}" for x in sent), f"{took:.1f}"
            )
            title = f"{name}, {ranks} ranks"
            saved.append(Row("balanced", title, "the busiest rank's tiles", loads[1], "an even share", 1.0))
            saved.append(Row("balanced", title, "bytes sent", sent[1], "a plain ring", 1.0))
        both = [masks.causal(), masks.sliding_window(WINDOW)]
        order = attnloom.balance(both, length, ranks).order
        loads = (f"{max(busiest(mask, x, split) for mask in both):.3f}" for x in (in_order, order))
        print_row("causal and window, the worse", ranks, f"{length:,}", *loads, "", "", "")
    return "any machine, since nothing is timed", saved


def ring(q, k, v, mask):
    """The forward pass with the same kernels, on whole shards in their original order."""
    rank, ranks, size = dist.get_rank(), dist.get_world_size(), q.shape[2]
    pair, total = torch.stack([k, v]), None
    for hop in range(ranks):
        arriving, transfers = torch.empty_like(pair), []
        if hop + 1 < ranks:
            transfers = [dist.isend(pair, (rank + 1) % ranks), dist.irecv(arriving, (rank - 1) % ranks)]
        offsets = {"q_offset": rank * size, "kv_offset": (rank - hop) % ranks * size}
        part = attnloom.attention(q, *pair, mask=mask, **offsets, return_lse=True)
        total = part if total is None else attnloom.merge(*zip(total, part, strict=True))
        for transfer in transfers:
            transfer.wait()
        pair = arriving
    return total[0]


def _seconds(run):
    times = []
    for _ in range(2):
        dist.barrier()
        start = time.perf_counter()
        run()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return min(times)


def _rank(rank, ranks, store, name, length, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))

    def passes(length):
        mask = variants(length)[name]
        parallel = Parallel(order=attnloom.balance(mask, length, ranks).order)
        shards = [torch.randn(1, HEADS, length // ranks, DIM, dtype=torch.bfloat16) for _ in range(3)]
        qkv = [DTensor.from_local(x, mesh, [Shard(2)]).requires_grad_() for x in shards]

        def attend():
            return attnloom.attention(*qkv, mask=mask, parallel=parallel)

        return lambda: torch.autograd.grad(attend(), qkv, qkv[0]), torch.no_grad()(attend), lambda: ring(*shards, mask)

    def high_water():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    for run in passes(256 * ranks):  # to compile
        run()
    before, (both, forward, peer) = high_water(), passes(length)
    whole, memory = _seconds(both), torch.tensor(high_water() - before)
    ours, theirs = _seconds(forward), _seconds(peer)
    dist.all_reduce(memory, dist.ReduceOp.MAX)
    if rank == 0:
        print_row(name, ranks, f"{ours:.2f}", f"{theirs / ours:.2f}x", f"{whole:.2f}", f"{memory:.0f}")
        results.put(Row("sharded", f"{name}, {ranks} processes", "forward", 1e3 * ours, "a plain ring", 1e3 * theirs))
    dist.destroy_process_group()


def measured(arguments):
    figures = ["forward, s", "ring / attnloom", "forward + backward, s", "peak MiB of a rank"]
    print_head(f"{arguments.length:,} tokens, {HEADS} heads, dim {DIM}, bfloat16:", ["mask", "processes"], figures)
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**18)  # so that the peak counts arrays, not what malloc has kept
    results, saved = torch.multiprocessing.get_context("spawn").SimpleQueue(), []
    for name in variants(1):
        for ranks in map(int, arguments.processes.split(",")):
            with tempfile.TemporaryDirectory() as folder:
                torch.multiprocessing.spawn(_rank, (ranks, f"{folder}/store", name, arguments.length, results), ranks)
            saved.append(results.get())
    return f"{get_host_cpu_name()}, {usable_cores()} cores, torch {torch.__version__}", saved


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["computed", "measured"])
    parser.add_argument("--processes", default="1,2,4,8")
    parser.add_argument("--length", type=int, default=32768)
    parser.add_argument("--save", metavar="FILE")
    arguments = parser.parse_args()
    machine, rows = (computed if arguments.table == "computed" else measured)(arguments)
    if arguments.save:
        save(arguments.save, machine, rows)


if __name__ == "__main__":
    main()
