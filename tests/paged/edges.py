"""Windows that end inside a tile, a page or a step, with every array between guard pages. The process may crash."""

import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

import attnloom
from attnloom.frontends.torch import FRONTEND
from tests import oracle
from tests.conformance.targets import TorchTarget
from tests.cpu.guard_pages import between_guards
from tests.paged.batches import Batch, check, noise, run, window

CPU = TorchTarget("cpu")
# Around the window's own length, and on either side of steps, tiles and pages.
LENGTHS = (1, 63, 65, 999, 1000, 1001, 1023, 1024, 1025, 1031, 1032, 1033, 1063, 1064, 1087, 1088, 1089, 1100)
WIDTHS, BIAS = torch.tensor([1000, 0, 1, 129, 1000, 33]), noise(6, 40, 1100)
BY_HEAD = {  # one head sees nothing
    "mask": lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx < WIDTHS[h]),
    "score": lambda s, b, h, q_idx, kv_idx: s + BIAS[h, q_idx % 40, kv_idx],
}
VARIANTS = [
    (Batch(LENGTHS, heads=(4, 1), dims=(64, 32), dtype=torch.bfloat16), {"mask": window(1000)}),
    (Batch(LENGTHS, heads=(6, 2), dims=(19, 33), is_head_major=True), BY_HEAD),
    (Batch(LENGTHS, heads=(2, 2), dims=(9, 5), stored=torch.float8_e4m3fn, scales="token"), {"mask": window(1000)}),
]


def each_guarded(call):
    """The result with the arrays against the guard after them, and then split, against the guard before them."""
    for at_end, threads in (True, 1), (False, 5):
        with (
            mock.patch.object(type(FRONTEND), "run", staticmethod(between_guards(at_end))),
            mock.patch.object(torch, "get_num_threads", lambda threads=threads: threads),
        ):
            yield call()


def check_paged():
    q_lengths = tuple(itertools.islice(itertools.cycle((1, 2, 1, 40, 3, 1, 9)), len(LENGTHS)))
    for (batch, options), page_size in itertools.product(VARIANTS, (64, 128, 256)):
        ragged = replace(batch, q_lengths=q_lengths, page_size=page_size, spare_pages=0)
        # A request alone, with full pages, ends exactly at the pool's guard.
        for arrays in ragged.arrays(), replace(ragged, kv_lengths=(1024,), q_lengths=(2,)).arrays():
            first, second = each_guarded(lambda arrays=arrays, options=options: run(CPU, arrays, **options))
            check(first, arrays, **options)
            check(second, arrays, **options)


def check_unpaged():
    for (batch, options), (q_len, kv_len) in itertools.product(VARIANTS[:2], [(1, 1025), (2, 1088), (16, 1100)]):
        q = noise(3, batch.heads[0], q_len, batch.dims[0]).to(batch.dtype)
        # One sequence for the whole batch, with its keys and values interleaved.
        k, v = noise(1, kv_len, batch.heads[1], sum(batch.dims)).to(batch.dtype).transpose(1, 2).split(batch.dims, 3)
        a = SimpleNamespace(qkv=(q, k, v), options=options | {"q_offset": torch.tensor([-1, 999, kv_len - q_len])})
        truth = oracle.attention(*(x.double() for x in a.qkv), **a.options)
        plain = oracle.attention(*a.qkv, **a.options)
        for got in each_guarded(lambda a=a: attnloom.attention(*a.qkv, **a.options, return_lse=True, backend="cpu")):
            for name, *results in zip(("out", "lse"), got, truth, plain, strict=True):
                oracle.assert_as_good_as_plain(name, *results, batch.dtype)


def check_bad_values():
    """The kernel runs before anything is raised, so it must survive these."""
    arrays = replace(VARIANTS[0][0], kv_lengths=(70, 9), q_lengths=(40, 1), spare_pages=0).arrays()
    for name, value in itertools.product(("page_table", "kv_lengths", "q_lengths"), (-1, 2**31 - 1, 200)):
        bad = arrays | {name: torch.full_like(arrays[name], value)}
        try:
            list(each_guarded(lambda bad=bad: run(CPU, bad, mask=window(1000))))
        except (ValueError, IndexError) as error:
            assert name in str(error)
        else:
            raise AssertionError(f"{name} of {value} was accepted")
