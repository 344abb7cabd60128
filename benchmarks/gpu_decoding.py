"""Serving steps on a GPU, beside FlashAttention-3, FlashMLA and cuDNN: python benchmarks/gpu_decoding.py

attnloom and FlashAttention-3 read the same shuffled pages of 16 tokens, FlashMLA pages of 64, and cuDNN a contiguous
cache. The first two peers are vLLM's builds, and are left out if it is not installed; their plans are made beforehand,
while attnloom's time includes dividing the work. Each result is checked against float64, then timed as a CUDA graph.
The two separate calls that stand beside a mixed step are only timed.
"""

import argparse
import dataclasses
import functools
import importlib.util
import multiprocessing
import os
import random
import statistics
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import torch
import triton
from saving import Row, save
from timing import print_head, print_row
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnloom
from attnloom import masks

PAGE, LATENT, TOLERANCE = 16, 512, 1e-2
PAGED_PEERS = "FA3", "FlashMLA"
PEERS, INVARIANT, APART = (*PAGED_PEERS, "cuDNN"), "invariant=True", "two calls"
integers = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    kv_lengths: list[int]
    queries: int | list[int] = 1  # of each request
    heads: tuple[int, int] = (32, 8)
    dim: int = 128  # above 512, V is K's first 512 columns
    is_paged: bool = True  # otherwise `attention` reads a contiguous cache
    dtype: torch.dtype = torch.bfloat16  # of the pages
    padding: float = 0.0  # the share of the keys, on the left, that an array hides
    has_invariant: bool = False  # whether to time `invariant=True` too


STEPS = [
    Step("prefill 2 x 4k", [4096] * 2, 4096, has_invariant=True),
    Step("a 2k chunk on 32k", [32768], 2048, has_invariant=True),
    Step("latent 64 x 4k, 128 heads", [4096] * 64, heads=(128, 1), dim=576),
    Step("latent 64 x 4k, 16 heads", [4096] * 64, heads=(16, 1), dim=576),
    Step("1 x 2k", [2048]),
    Step("8 x 1k", [1024] * 8, has_invariant=True),
    Step("256 x 1k", [1024] * 256, has_invariant=True),
    Step("64 x 4k, 64/8, dim 64", [4096] * 64, heads=(64, 8), dim=64),
    Step("8 guesses, 32 x 4k, 64/8", [4096] * 32, 8, (64, 8)),
    Step("attention, 2 x 32k", [32768] * 2, is_paged=False),
    Step("1 x 128k", [131072], has_invariant=True),
    Step("100k + 63 x 1k", [1024] * 31 + [102400] + [1024] * 32, has_invariant=True),
    Step("a 1k chunk + 63 x 4k", [4096] * 64, [1] * 31 + [1024] + [1] * 32),
    Step("a 1k chunk + 63 x 4k, float8", [4096] * 64, [1] * 31 + [1024] + [1] * 32, dtype=torch.float8_e4m3fn),
    Step("32 x 8k", [8192] * 32, has_invariant=True),
    Step("32 x 8k, float8", [8192] * 32, dtype=torch.float8_e4m3fn),
    Step("32 x 8k, 3/4 padding", [8192] * 32, padding=0.75),
]


def drawn_steps(seed, count):
    rng = random.Random(seed)
    shapes = [((32, 8), 128), ((28, 4), 128), ((64, 8), 64), ((16, 8), 256), ((12, 12), 64), ((8, 1), 128)]
    for _ in range(count):
        heads, dim = rng.choice([*shapes, ((32, 1), 576), ((128, 1), 576)])
        requests, queries = round(2 ** rng.uniform(0, 7.5)), rng.choice([1, 1, 1, 2, 4])
        mean = min(2 ** rng.uniform(9, 15), 2**17 / requests)
        lengths = [max(queries, round(mean * rng.uniform(0.2, 1.8))) for _ in range(requests)]
        name = f"{requests} x about {mean:.0f}, {queries} new, {heads[0]}/{heads[1]}, dim {dim}"
        yield Step(name, lengths, queries, heads, dim)


class Batch:
    """A step's arrays, and a call on them for each contender that can take it."""

    def __init__(self, step):
        self.step, self.requests, self.is_latent = step, len(step.kv_lengths), step.dim > LATENT
        self.counts = [step.queries] * self.requests if isinstance(step.queries, int) else step.queries
        self.lengths, self.starts = integers(step.kv_lengths), integers([0, *self.counts]).cumsum(0).int()
        self.q = torch.randn(sum(self.counts), step.heads[0], step.dim, dtype=torch.bfloat16, device="cuda")
        # Four pages of 16 are shuffled among the others, and make one page of 64 in `runs`.
        pages = [-(-length // 64) * 4 for length in step.kv_lengths]
        self.order = torch.randperm(sum(pages), dtype=torch.int32, device="cuda")
        self.table = torch.nn.utils.rnn.pad_sequence(self.order.split(pages), batch_first=True)
        shape = 2 - self.is_latent, sum(pages), PAGE, step.heads[1], step.dim
        pools = torch.randn(shape, dtype=self.q.dtype, device="cuda").to(step.dtype)
        self.k, self.v = pools[0], pools[-1][..., :LATENT]
        self.is_plain = step.dtype == self.q.dtype and not step.padding

    def contiguous(self):
        pools = self.k, self.v
        return (pool[self.table].flatten(1, 2).transpose(1, 2).contiguous() for pool in pools)

    def ours(self, **options):
        step, mask = self.step, masks.causal()
        if not step.is_paged:
            k, v = self.contiguous()
            return lambda: attnloom.attention(self.q[:, :, None], k, v, **options)
        if step.padding:
            keys = torch.arange(max(step.kv_lengths), device="cuda")
            mask &= masks.dense((keys >= self.lengths[:, None] * step.padding)[:, None, None])
        arrays = self.q, self.k, self.v, self.table, self.lengths
        q_lengths = None if step.queries == 1 else integers(self.counts)
        return lambda: attnloom.paged_attention(*arrays, q_lengths=q_lengths, mask=mask, **options)

    def apart(self):
        """One call for the requests that decode, and one for the chunks."""
        counts, mask = integers(self.counts), masks.causal()
        calls = [
            functools.partial(
                attnloom.paged_attention,
                *(self.q[own.repeat_interleave(counts)], self.k, self.v, self.table[own], self.lengths[own]),
                q_lengths=q_lengths,
                mask=mask,
            )
            for own, q_lengths in ((counts == 1, None), (counts > 1, counts[counts > 1]))
        ]
        return lambda: [call() for call in calls]

    def joined(self, outs):
        """The results of `apart`, in the order of the tokens."""
        counts = integers(self.counts)
        return torch.cat(outs)[(counts > 1).repeat_interleave(counts).int().argsort(stable=True).argsort()]

    def flash_attention_3(self, splits):
        from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

        q, k, q_v, (heads, kv_heads) = self.q, self.k, None, self.step.heads
        if self.is_latent:
            q, k, q_v = q[..., LATENT:], k[..., LATENT:], q[..., :LATENT]
        longest, capacity = max(self.counts), max(self.step.kv_lengths)
        common = {"causal": True, "num_splits": splits}
        plan = get_scheduler_metadata(
            *(self.requests, longest, capacity, heads, kv_heads, q.shape[-1], self.lengths),
            **{"headdim_v": self.v.shape[-1], "cu_seqlens_q": self.starts, "page_size": PAGE, **common},
        )
        return functools.partial(
            flash_attn_varlen_func,
            *(q, k, self.v, longest, self.starts, capacity),
            **{"seqused_k": self.lengths, "q_v": q_v, "softmax_scale": self.step.dim**-0.5, "block_table": self.table},
            **{"scheduler_metadata": plan, "fa_version": 3, **common},
        )

    def flash_mla(self):
        from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

        runs = self.k[self.order].view(-1, 64, 1, self.step.dim)
        table = self.order.argsort()[self.table[:, ::4]].int() // 4
        q, plan = self.q.unflatten(0, (self.requests, -1)), get_mla_metadata()[0]
        return lambda: flash_mla_with_kvcache(q, runs, table, self.lengths, LATENT, plan, causal=True)[0]

    def cudnn(self):
        (k, v), q = self.contiguous(), self.q.unflatten(0, (self.requests, -1)).transpose(1, 2)

        @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
        def call():
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
            return out.transpose(1, 2)

        return call

    def peers(self):
        """Pairs of a name and a call. A peer with several settings is given its best."""
        step = self.step
        if self.is_plain and importlib.util.find_spec("vllm"):
            if importlib.util.find_spec("vllm.vllm_flash_attn"):
                settings = (0, 1, 32) if max(self.counts) <= 16 else (0,)
                yield from (("FA3", self.flash_attention_3(splits)) for splits in settings)
            if self.is_latent and importlib.util.find_spec("vllm._flashmla_C"):
                yield "FlashMLA", self.flash_mla()
        is_square = set(step.kv_lengths) == {self.table.shape[1] * PAGE} and step.queries in (1, step.kv_lengths[0])
        if self.is_plain and is_square and not self.is_latent:
            yield "cuDNN", self.cudnn()

    def error(self, out):
        """The worst of the first, last and longest requests' last tokens, relative to float64."""
        errors, lengths = [], self.step.kv_lengths
        for request in {0, self.requests - 1, lengths.index(max(lengths))}:
            token, seen = sum(self.counts[: request + 1]) - 1, slice(int(lengths[request] * self.step.padding), None)
            k, v = (
                pool.view(torch.uint8)[self.table[request]].view(pool.dtype).flatten(0, 1)[: lengths[request]][seen]
                for pool in (self.k, self.v)
            )
            q = self.q[token].double().unflatten(0, (k.shape[1], -1)) * self.step.dim**-0.5
            weights = torch.einsum("hgd,thd->hgt", q, k.double()).softmax(-1)
            truth = torch.einsum("hgt,thd->hgd", weights, v.double()).flatten(0, 1)
            errors.append((out.reshape(len(self.q), *truth.shape)[token] - truth).norm() / truth.norm())
        return float(torch.stack(errors).max())


class Graph:
    def __init__(self, call):
        self.call, self.graph = call, torch.cuda.CUDAGraph()  # a graph does not keep its inputs alive
        call()
        with torch.cuda.graph(self.graph):
            self.out = call()
        for out in self.out if isinstance(self.out, list) else [self.out]:
            out.fill_(torch.nan)
        self.graph.replay()

    def seconds(self, repeats=10):
        """A spinning kernel goes first, so that the host stays ahead."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(50_000 * repeats)
        self.graph.replay()
        start.record()
        for _ in range(repeats):
            self.graph.replay()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / repeats / 1e3


def checked(batch, calls):
    """The named graphs of the calls that are right. It is an error if attnloom's is not."""
    graphs = []
    for name, call in calls:
        graph = Graph(call)
        if (error := batch.error(batch.joined(graph.out) if name == APART else graph.out)) < TOLERANCE:
            graphs.append((name, graph))
        elif name not in PEERS:
            raise AssertionError(f"{batch.step.name}: the error is {error:.1e}")
        else:
            print(f"{batch.step.name}: {name} is left out, as its error is {error:.1e}")
    return graphs


def microseconds(graphs, rounds=3):
    """Medians of rounds in which the graphs take turns."""
    times = zip(*([graph.seconds() for _, graph in graphs] for _ in range(rounds)), strict=True)
    best = {}
    for (name, _), seconds in zip(graphs, times, strict=True):
        best[name] = min(best.get(name, float("inf")), statistics.median(seconds) * 1e6)
    return best


def contenders(step):
    """The batch, and attnloom's calls on it."""
    batch = Batch(step)
    calls = [("attnloom", batch.ours()), *[(INVARIANT, batch.ours(invariant=True))] * step.has_invariant]
    return batch, [*calls, (APART, batch.apart())] if isinstance(step.queries, list) else calls


def compile_step(step):
    """Leaves the kernels in Triton's cache on disk."""
    for _, call in contenders(step)[1]:
        call()
    torch.cuda.empty_cache()


def rows_of(step, suite, times):
    ms = {name: time / 1e3 for name, time in times.items()}
    peer = min((name for name in PAGED_PEERS if name in ms), key=ms.get, default="")
    kind = "decoding" if isinstance(step.queries, int) and step.queries <= 16 else "prefill"
    yield Row(suite, step.name, kind, ms["attnloom"], peer, ms.get(peer))
    if "cuDNN" in ms:
        yield Row("contiguous", step.name, kind, ms["attnloom"], "cuDNN", ms["cuDNN"])
    if APART in ms:
        yield Row("mixed", step.name, kind, ms["attnloom"], APART, ms[APART])
    if INVARIANT in ms:
        yield Row("invariant", step.name, kind, ms[INVARIANT], "invariant=False", ms["attnloom"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--drawn", type=int, default=12, help="how many steps to draw from the seed")
    parser.add_argument("--only", default="", help="part of the names of the steps to run")
    parser.add_argument("--workers", type=int, default=min(12, os.cpu_count()), help="processes that compile")
    parser.add_argument("--save", type=Path, help="where to save the times")
    options = parser.parse_args()
    steps = [("serving", step) for step in STEPS]
    steps += [(f"seed {options.seed}", step) for step in drawn_steps(options.seed, options.drawn)]
    steps = [(suite, step) for suite, step in steps if options.only in step.name]
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork")) as pool:
        wait([pool.submit(compile_step, step) for _, step in steps])  # an error there comes again below

    torch.manual_seed(options.seed)
    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"
    names, rows = ["attnloom", *PEERS, INVARIANT, APART], []
    print_head(f"{machine}, in us", ["step"], [*names, "fastest peer / ours"])
    for suite, step in steps:
        batch, ours = contenders(step)
        times = microseconds(checked(batch, [*ours, *batch.peers()]))
        ratios = [times[name] / times["attnloom"] for name in PEERS if name in times]
        cells = (f"{times[name]:.1f}" if name in times else "" for name in names)
        print_row(step.name, *cells, f"{min(ratios):.2f}x" if ratios else "")
        rows += rows_of(step, suite, times)
        if options.save:
            save(options.save, machine, rows)


if __name__ == "__main__":
    main()
