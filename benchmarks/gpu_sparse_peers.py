"""Sparse attention on an H100 beside the kernel that was written for each pattern. Prints Markdown.

    python benchmarks/gpu_sparse_peers.py --save results.json

The peers are cuDNN's front end, fla-core and vLLM's build of FlashMLA; one that is not installed is left out. Grids
are set against FlexAttention, whose block mask is made beforehand. A peer counts if its results agree with attnloom's.
"""

import argparse
import contextlib
import gc
import math
import multiprocessing
import os
import time
import traceback
from typing import Any, NamedTuple

import torch
from gpu_sparse import STEPS, Case, grid, milliseconds
from saving import Row, save
from timing import print_head, print_row
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from triton.runtime import Autotuner

import attnloom
from attnloom import masks

TOKENS = 32768


class Workload(NamedTuple):
    arrays: list  # q, k and v as [1, token, head, dim]; with no v, the values are the keys' first 512 columns
    mask: Any
    pattern: Any  # what the peers take for the mask


def normal(*sizes):
    return [torch.randn(1, *size, device="cuda", dtype=torch.bfloat16, requires_grad=True) for size in sizes]


def blocks():
    lists = torch.rand(1, 12, 512, 512, device="cuda").topk(64).indices.sort().values.int()
    return Workload(normal(*[(TOKENS, 12, 128)] * 3), masks.selected(lists, 64, 64), lists)


def neighborhood(shape, kernel, heads):
    mask, function = grid(shape, kernel)(Case("", None, math.prod(shape)))
    return Workload(normal(*[(math.prod(shape), heads, 128)] * 3), mask, function)


def blocks_for_each_query():
    """Each query has its own block and 15 earlier ones, or -1 where there are too few."""
    ahead = torch.arange(512, device="cuda") - torch.arange(TOKENS, device="cuda")[:, None, None] // 64
    ratings, lists = (torch.rand(TOKENS, 2, 512, device="cuda") + (ahead == 0) - 2 * (ahead > 0)).topk(16)
    lists = lists.where(ratings >= 0, 512).sort().values
    lists = lists.where(lists < 512, -1).int()[None]
    mask = masks.selected(lists.transpose(1, 2), 64) & masks.causal()
    return Workload(normal((TOKENS, 32, 128), *[(TOKENS, 2, 128)] * 2), mask, lists)


def keys_for_each_query():
    lists = torch.rand(4096, TOKENS, device="cuda").topk(2048).indices.int()
    return Workload(normal((4096, 128, 576), (TOKENS, 1, 576)), masks.selected(lists[None, None]), lists)


def with_autograd(attend, arrays):
    """A contender is its forward pass, and a training step that takes the output's gradient."""
    return torch.no_grad()(attend), lambda d_out: torch.autograd.grad(attend(), arrays, d_out)


def ours(arrays, mask, _):
    def attend():
        q, k, v = arrays if len(arrays) == 3 else (*arrays, arrays[1][..., :512])
        return attnloom.attention(q, k, v, mask=mask, layout="bshd")

    return with_autograd(attend, arrays)


def flex(arrays, _, function):
    tokens, compiled = arrays[0].shape[1], torch.compile(flex_attention)
    mask = torch.compile(create_block_mask)(lambda b, h, i, j: function(h, i, j), None, None, tokens, tokens)
    return with_autograd(
        lambda: compiled(*(x.transpose(1, 2) for x in arrays), block_mask=mask).transpose(1, 2), arrays
    )


def fla(arrays, _, lists):
    os.environ["FLA_CACHE_RESULTS"] = "0"  # so that it can be tuned again
    from fla.ops.nsa.parallel import ParallelNSAFunction

    return with_autograd(lambda: ParallelNSAFunction.apply(*arrays, lists, 16, 64, 128**-0.5, None), arrays)


def flash_mla(arrays, _, lists):
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd

    q, kv = (x.detach()[0] for x in arrays)
    return (lambda: flash_mla_sparse_fwd(q, kv, lists[:, None], 576**-0.5)[0],)


def cudnn_blocks(arrays, _, lists):
    from cudnn.block_sparse_attention import BSA

    qkv, options = [x.detach() for x in arrays], {"sparse_block_size": 64, "layout": "bshd"}

    def forward():
        return BSA.block_sparse_attention_forward(*qkv, lists, **options)

    def training(d_out):
        out, lse = forward()
        return tuple(BSA.block_sparse_attention_backward(d_out, *qkv, out, lse, lists, **options))

    return lambda: forward()["o_tensor"], training


def cudnn_keys(arrays, _, lists):
    from cudnn import deepseek_sparse_attention as kernels

    q, kv, sinks = arrays[0].detach()[0], arrays[1].detach()[0, :, 0], torch.full((128,), -math.inf, device="cuda")

    def training(d_out):
        kept = kernels.sparse_attention_forward_wrapper(q, kv, lists)
        found = kernels.sparse_attention_backward_wrapper(q, kv, kept["out"], d_out[0], kept["lse"], sinks, lists)
        return found["dq"], found["dkv"]

    return lambda: kernels.sparse_attention_forward_wrapper(q, kv, lists)["out"], training


ROWS = {
    "Blocks of 64, 1/8 visible": (blocks, {"cuDNN": cudnn_blocks}),
    "Image, 33 x 33 of 256 x 256": (lambda: neighborhood((256, 256), (33, 33), 16), {"Flex": flex}),
    "Video, 19 x 25 x 25 of 30 x 48 x 80": (lambda: neighborhood((30, 48, 80), (19, 25, 25), 4), {"Flex": flex}),
    "16 blocks for each query (NSA)": (blocks_for_each_query, {"fla": fla}),
    "2,048 keys for each query (DeepSeek)": (keys_for_each_query, {"cuDNN": cudnn_keys, "FlashMLA": flash_mla}),
}


def results(contender, d_out):
    return [contender[0](), *(contender[1](d_out) if len(contender) > 1 else ())]


def serve(title, parent):
    """Compile and compare a row's contenders, and time them when the parent says so."""
    torch.manual_seed(0)
    workload, peers = ROWS[title][0](), ROWS[title][1]
    contenders = {"attnloom": ours(*workload)}
    d_out = torch.randn_like(contenders["attnloom"][0]())
    wanted = results(contenders["attnloom"], d_out)
    for name, peer in peers.items():
        try:
            for x, y in zip(results(contender := peer(*workload), d_out), wanted, strict=False):
                assert (x.reshape(y.shape) - y).norm() < 0.02 * y.norm(), f"{name}'s result differs"
            contenders[name] = contender
        except Exception:
            traceback.print_exc()
    del wanted
    torch.cuda.empty_cache()
    parent.send(torch.cuda.get_device_name())
    parent.recv()
    for tuner in gc.get_objects():
        if issubclass(type(tuner), Autotuner):  # they were tuned on a busy card
            tuner.cache.clear()
    given = (), (d_out,)
    parent.send(
        {
            name: [milliseconds(lambda f=f, args=args: f(*args)) for f, args in zip(own, given, strict=False)]
            for name, own in contenders.items()
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile-seconds", type=float, default=600, help="rows not ready by then are left out")
    parser.add_argument("--save", metavar="FILE")
    arguments, context = parser.parse_args(), multiprocessing.get_context("fork")
    workers, ready, rows, deadline = {}, {}, [], time.monotonic() + arguments.compile_seconds
    for title in ROWS:
        pipe, theirs = context.Pipe()
        workers[title] = context.Process(target=serve, args=(title, theirs)), pipe
        workers[title][0].start()
        theirs.close()
    for title, (process, pipe) in workers.items():
        with contextlib.suppress(EOFError):
            if pipe.poll(max(deadline - time.monotonic(), 0)):
                ready[title] = pipe, pipe.recv()
            else:
                process.kill()
    print_head("Milliseconds:", ["Case", "Step", "Fastest peer"], ["attnloom", "The peer"])
    for title, (pipe, card) in ready.items():
        pipe.send(None)
        times = pipe.recv()
        for number, ms in enumerate(times.pop("attnloom")):
            found = [(own[number], name) for name, own in times.items() if number < len(own)]
            peer_ms, peer = min(found, default=(None, "none"))
            rows.append(Row("sparse", title, STEPS[number], ms, peer, peer_ms))
            print_row(title, STEPS[number], peer, f"{ms:.2f}", f"{peer_ms or math.nan:.2f}")
        if arguments.save:
            save(arguments.save, f"{card}, torch {torch.__version__}", rows)


if __name__ == "__main__":
    main()
