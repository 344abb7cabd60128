"""Time paged decoding on the CPU beside its peers and the memory's read bandwidth, in the same run. Prints Markdown.

    python benchmarks/cpu_decoding.py
    python benchmarks/cpu_decoding.py --threads 2 --peers gather,sdpa

Shuffled 16-token pages, 32 query heads over 8, dim 128, bfloat16 queries.
Contenders take turns and the best call counts.
`gather` collects each request's pages and calls SDPA. `sdpa` and `flex` get a contiguous copy of the cache for free.
All peers fold a group's heads into the query axis, which is their fastest form.
"""

import argparse
import warnings
from typing import NamedTuple

import torch
from cpu_bandwidth import readers
from cpu_peak import machine
from saving import Row, save
from timing import clock_for, print_head, print_row, race
from torch.nn.functional import scaled_dot_product_attention

import attnloom
from attnloom import masks

PAGE_SIZE, HEADS, KV_HEADS, DIM = 16, 32, 8, 128
READ_BYTES = 2**29  # like each cache, far more than the processor's caches hold


class Case(NamedTuple):
    name: str
    lengths: list
    stored: torch.dtype = torch.bfloat16
    queries: int = 1
    window: int | None = None
    has_peers: bool = False


CASES = [
    Case("16 x 8k", [8192] * 16, has_peers=True),
    Case("1 x 128k", [131072], has_peers=True),
    Case("100k among 63 x 1k", [102400] + [1024] * 63, has_peers=True),
    Case("16 x 8k, window 4k", [8192] * 16, window=4096),
    Case("16 x 8k, int8", [8192] * 16, torch.int8),
    Case("16 x 8k, float8", [8192] * 16, torch.float8_e4m3fn),
    Case("16 x 8k, 4 new tokens", [8192] * 16, queries=4),
    Case("16 x 8k, 8 new tokens", [8192] * 16, queries=8),
]


class Cache:
    def __init__(self, case):
        self.case, self.counts = case, [length // PAGE_SIZE for length in case.lengths]
        pages = sum(self.counts)
        # Drawing every page afresh would take longer than the benchmark.
        self.k, self.v = (
            torch.randn(257, PAGE_SIZE, KV_HEADS, DIM).to(case.stored)[torch.randint(257, (pages,))] for _ in range(2)
        )
        self.rows = torch.randperm(pages).split(self.counts)
        self.q = torch.randn(len(self.rows) * case.queries, HEADS, DIM).bfloat16()
        self.grouped = self.q.view(len(self.rows), KV_HEADS, -1, DIM)

    def of_request(self, request):
        return [pool[self.rows[request]].flatten(0, 1).transpose(0, 1)[None] for pool in (self.k, self.v)]

    def contiguous(self):
        """q, k and v for each run of requests of one length."""
        runs = {count: [r for r, other in enumerate(self.counts) if other == count] for count in self.counts}
        return [
            (self.grouped[run], *(torch.cat(x).contiguous() for x in zip(*map(self.of_request, run), strict=True)))
            for run in runs.values()
        ]


def ours(cache, **more):
    case, table = cache.case, torch.nn.utils.rnn.pad_sequence(cache.rows, batch_first=True).int()
    lengths = torch.tensor(case.lengths, dtype=torch.int32)
    options = {"q_lengths": None if case.queries == 1 else torch.full_like(lengths, case.queries), "backend": "cpu"}

    def run():
        mask = masks.sliding_window(case.window) if case.window else masks.causal()
        return attnloom.paged_attention(cache.q, cache.k, cache.v, table, lengths, mask=mask, **options, **more)

    return run


def gather(cache, runs):
    return lambda: torch.cat(
        [scaled_dot_product_attention(q[None], *cache.of_request(request)) for request, q in enumerate(cache.grouped)]
    )


def sdpa(cache, runs):
    return lambda: torch.cat([scaled_dot_product_attention(*qkv) for qkv in runs])


def flex(cache, runs):
    from torch.nn.attention.flex_attention import flex_attention

    compiled = torch.compile(flex_attention, dynamic=False)
    return lambda: torch.cat([compiled(*qkv) for qkv in runs])


PEERS = {peer.__name__: peer for peer in (gather, sdpa, flex)}


def measure(case, reading, arguments):
    cache = Cache(case)
    contenders = {"attnloom": ours(cache), "invariant": ours(cache, invariant=True)}
    expected = contenders["attnloom"]()
    torch.testing.assert_close(contenders["invariant"](), expected, atol=0.01, rtol=0.02)
    if case.has_peers and arguments.peers:
        runs = cache.contiguous()
        for name in arguments.peers:
            if name != "flex" or case is CASES[0]:  # it takes many seconds to compile for each shape
                contenders[name] = PEERS[name](cache, runs)
                got = contenders[name]().view_as(expected)
                torch.testing.assert_close(got, expected, atol=0.01, rtol=0.02, msg=f"{name} disagrees")
    times = race(contenders | reading, arguments.seconds, clock_for(arguments.threads))
    took, bandwidth = times.pop("attnloom"), READ_BYTES / min(times.pop(pattern) for pattern in reading)
    invariant = times.pop("invariant")
    keys = sum(min(length, case.window or length) for length in case.lengths)
    rate = keys * 2 * KV_HEADS * DIM * case.stored.itemsize / took
    peers = [f"{times[name] * 1e3:.0f}" if name in times else "" for name in arguments.peers]
    ratio = f"{min(times.values()) / took:.2f}" if times else ""
    rates = f"{rate / 1e9:.1f}", f"{bandwidth / 1e9:.1f}", f"{rate / bandwidth:.0%}"
    print_row(case.name, *peers, f"{took * 1e3:.1f}", ratio, *rates, f"{invariant / took:.2f}")
    yield Row("bandwidth", case.name, "decoding", took * 1e3, "reading the cache", took * rate / bandwidth * 1e3)
    yield Row("invariant", case.name, "decoding", invariant * 1e3, "invariant=False", took * 1e3)
    if times:
        yield Row("peers", case.name, "decoding", took * 1e3, min(times, key=times.get), min(times.values()) * 1e3)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=lambda text: [name for name in text.split(",") if name], default=list(PEERS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.25, help="spent on each entry")
    parser.add_argument("--save", help="a file for the results")
    arguments = parser.parse_args()
    if unknown := set(arguments.peers) - set(PEERS):
        parser.error(f"peers must be among {', '.join(PEERS)}, not {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(arguments.threads)
    reading = readers(READ_BYTES, arguments.threads)
    times = race(reading, arguments.seconds, clock_for(arguments.threads))
    reading = {pattern: reading[pattern] for pattern in sorted(times, key=times.get)[:2]}
    print(machine(arguments.threads))
    figures = [*arguments.peers, "attnloom", "best peer / attnloom", "GB/s", "read bandwidth", "share"]
    print_head("Milliseconds for one step:", ["requests x keys"], [*figures, "cost of invariant"])
    rows = [row for case in CASES for row in measure(case, reading, arguments)]
    if arguments.save:
        save(arguments.save, machine(arguments.threads), rows)


if __name__ == "__main__":
    main()
