"""Train the demo's transformer with each row of packed text split over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py

Every rank holds all the weights and a share of the tokens. Only attention has to know that.
"""

import argparse
import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
from torch.nn import functional
from train import Model, packed_batches

import attnloom
from attnloom import masks


def sharded(mesh: DeviceMesh, mask: masks.Mask, parallel: attnloom.Parallel) -> Callable[..., Tensor]:
    def attend(*shards: Tensor) -> Tensor:
        q, k, v = (DTensor.from_local(x, mesh, [Shard(2)]) for x in shards)
        return attnloom.attention(q, k, v, mask=mask, parallel=parallel).to_local()

    return attend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=4096, help="tokens in a row, on all the ranks together")
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    ranks = int(os.environ["WORLD_SIZE"])
    if options.length % ranks:
        parser.error(f"--length must be a multiple of the {ranks} ranks")
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh, rank = init_device_mesh(device, (ranks,)), dist.get_rank()
    torch.manual_seed(0)  # the same weights and the same batches everywhere
    model, batches = Model().to(device), packed_batches(2, options.length)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)

    for number in range(1, options.steps + 1):
        batch = next(batches).to(device)
        mask = (masks.documents(batch[3]) & masks.causal()).frozen()  # it stays in the original order
        order = attnloom.balance(mask, options.length, ranks, batch=2).order
        text, following, positions, _ = batch[:, :, order].chunk(ranks, 2)[rank]
        logits = model(text, positions, sharded(mesh, mask, attnloom.Parallel(order=order)))
        loss = functional.cross_entropy(logits.flatten(0, 1), following.flatten()) / ranks
        optimizer.zero_grad()
        loss.backward()
        for total in (loss.detach(), *(parameter.grad for parameter in model.parameters())):
            dist.all_reduce(total)
        optimizer.step()
        if rank == 0:
            print(f"step {number:3}  loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
