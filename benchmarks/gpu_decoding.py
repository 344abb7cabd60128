"""Paged decoding on a GPU against the bandwidth of a copy: python benchmarks/gpu_decoding.py

Each request has one query, 32/8 heads of dim 128, in shuffled pages of 16 tokens. The public call is timed by device
events, with the division of the work included. A spinning kernel goes first, so that the host stays ahead.
"""

import statistics
import time

import torch
from timing import print_head, print_row
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnloom
from attnloom import masks

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
FLOAT8 = torch.float8_e4m3fn
BATCHES = {"32 x 8k": [8192] * 32, "1 x 128k": [131072], "100k + 63 x 1k": [1024] * 31 + [102400] + [1024] * 32}


def device_seconds(run, repeats=30):
    """The median."""
    run()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda._sleep(20_000_000)
    for mark in marks:
        run()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(repeats)) / 1e3


def host_seconds(run, repeats=200):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def copy_bandwidth():
    """Bytes read plus bytes written, per second."""
    source, target = torch.randn(2, 2**28, device="cuda")
    return 2 * source.nbytes / device_seconds(lambda: target.copy_(source), 10)


class Batch:
    def __init__(self, lengths, dtype):
        counts = [length // PAGE for length in lengths]
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device="cuda")
        owned = torch.randperm(sum(counts), dtype=torch.int32, device="cuda").split(counts)
        self.table = torch.nn.utils.rnn.pad_sequence(owned, batch_first=True)
        self.q = torch.randn(len(lengths), HEADS, DIM, dtype=torch.bfloat16, device="cuda")
        self.k, self.v = torch.randn(2, sum(counts), PAGE, KV_HEADS, DIM, dtype=self.q.dtype, device="cuda").to(dtype)
        self.scale = torch.full((KV_HEADS,), 0.5, device="cuda") if dtype == FLOAT8 else None
        self.mask = masks.causal()

    def run(self, **options):
        arrays = self.q, self.k, self.v, self.table, self.lengths
        return attnloom.paged_attention(*arrays, mask=self.mask, k_scale=self.scale, v_scale=self.scale, **options)

    def error(self):
        """Of the longest request, relative to float64."""
        request = int(self.lengths.argmax())
        factor, pages = 1 if self.scale is None else 0.5, self.table[request].long()
        k, v = (pool.to(self.q.dtype)[pages].flatten(0, 1).double() * factor for pool in (self.k, self.v))
        q = self.q[request].double().view(KV_HEADS, -1, DIM)
        weights = torch.einsum("hgd,thd->hgt", q * DIM**-0.5, k).softmax(-1)
        truth = torch.einsum("hgt,thd->hgd", weights, v).flatten(0, 1)
        return float((self.run()[request] - truth).norm() / truth.norm())


def cudnn_seconds(lengths):
    """On a contiguous cache, as it reads no pages through torch."""
    q = torch.randn(len(lengths), HEADS, 1, DIM, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, len(lengths), KV_HEADS, lengths[0], DIM, dtype=q.dtype, device="cuda")
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return device_seconds(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True))


def main():
    torch.manual_seed(0)
    copy = copy_bandwidth()
    figures = ["bfloat16, us", "GB/s", "of copy", "of cuDNN", "deterministic, us", "float8, us", "speed-up", "error"]
    print_head(f"{torch.cuda.get_device_name()}: a copy moves {copy / 1e9:.0f} GB/s", ["batch"], figures)
    for name, lengths in BATCHES.items():
        wide, narrow = Batch(lengths, torch.bfloat16), Batch(lengths, FLOAT8)
        seconds, quick = device_seconds(wide.run), device_seconds(narrow.run)
        fixed = device_seconds(lambda wide=wide: wide.run(deterministic=True))
        rate = (wide.k.nbytes + wide.v.nbytes) / seconds
        peer = f"{cudnn_seconds(lengths) / seconds:.2f}x" if len(set(lengths)) == 1 else "-"
        print_row(
            *(name, f"{seconds * 1e6:.0f}", f"{rate / 1e9:.0f}", f"{rate / copy:.0%}", peer, f"{fixed * 1e6:.0f}"),
            *(f"{quick * 1e6:.0f}", f"{seconds / quick:.2f}x", f"{max(wide.error(), narrow.error()):.1e}"),
        )
    print(f"\nHost time of a warm call: {host_seconds(Batch([PAGE * 4], torch.bfloat16).run) * 1e6:.0f} us")


if __name__ == "__main__":
    main()
