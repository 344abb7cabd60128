"""Train a small transformer on Python's help topics, packed into rows, with attnloom and with torch's SDPA.

Both models start from the same weights and see the same batches, so their losses should agree.
"""

import argparse
import copy
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

import attnloom
from attnloom import masks

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
WIDTH, HEADS, LAYERS, LONGEST_DOCUMENT = 128, 2, 2, 512


def with_attnloom(ids: Tensor) -> Attend:
    mask = (masks.documents(ids) & masks.causal()).frozen()  # one schedule serves every layer
    return lambda q, k, v: attnloom.attention(q, k, v, mask=mask)


def with_sdpa(ids: Tensor) -> Attend:
    visible = (ids[:, None, :, None] == ids[:, None, None, :]).tril()
    return lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, attn_mask=visible)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(attend(q, k, v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.byte, self.position = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST_DOCUMENT, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.byte(text) + self.position(positions)
        for layer in self.layers:
            x = layer(x, attend)
        return self.head(x)


def packed_batches(rows: int, length: int) -> Iterator[Tensor]:
    """Bytes, next bytes, positions and document ids, each [row, token]. A document is one paragraph."""
    paragraphs = [part.encode()[: LONGEST_DOCUMENT + 1] for text in topics.values() for part in text.split("\n\n")]
    documents = [
        torch.tensor([list(text[:-1]), list(text[1:]), list(range(len(text) - 1)), [number] * (len(text) - 1)])
        for number, text in enumerate(paragraphs)
        if len(text) > 100
    ]
    while True:
        stream = torch.cat([documents[i] for i in torch.randperm(len(documents))], dim=1)
        yield from (x.unflatten(1, (rows, length)) for x in stream.split(rows * length, dim=1)[:-1])


def step(model: Model, optimizer: torch.optim.Optimizer, batch: Tensor, make: Callable[[Tensor], Attend]) -> float:
    text, following, positions, ids = batch
    with torch.autocast(text.device.type, torch.bfloat16, enabled=text.is_cuda):
        loss = functional.cross_entropy(model(text, positions, make(ids)).flatten(0, 1), following.flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--length", type=int, default=16384 if device == "cuda" else 2048, help="tokens in a row")
    options = parser.parse_args()
    torch.manual_seed(0)
    batches = packed_batches(2, options.length)

    ids = next(batches)[3].to(device)
    mask = masks.documents(ids) & masks.causal()
    q = torch.empty(2, HEADS, options.length, WIDTH // HEADS, device=device).to(torch.bfloat16 if ids.is_cuda else None)
    print(mask.draw(options.length, options.length), attnloom.explain(q, q, q, mask=mask), "", sep="\n\n")

    first = Model().to(device)
    ways = {"attnloom": (first, with_attnloom), "SDPA": (copy.deepcopy(first), with_sdpa)}
    optimizers = {name: torch.optim.AdamW(model.parameters(), 3e-3) for name, (model, _) in ways.items()}
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    tqdm.write("step  " + "".join(f"{name + ' loss':>15}" for name in ways))
    for number in tqdm(range(1, options.steps + 1), desc="training", unit="step", leave=False):
        batch, losses = next(batches).to(device), []
        for name, (model, make) in ways.items():
            start = time.perf_counter()
            losses.append(step(model, optimizers[name], batch, make))
            seconds[name].append(time.perf_counter() - start)
        if number == 1 or number % 5 == 0 or number == options.steps:
            tqdm.write(f"{number:4}  " + "".join(f"{loss:15.4f}" for loss in losses))

    medians = {name: sorted(times)[(len(times) - 1) // 2] for name, times in seconds.items()}
    print(f"\nWhole training steps on {device}, masks included (median):")
    for name, median in medians.items():
        print(f"  {name:9}{median * 1e3:8.1f} ms {2 * options.length / median:12,.0f} tokens/s")
    print(f"  attnloom is {medians['SDPA'] / medians['attnloom']:.2f}x as fast")


if __name__ == "__main__":
    main()
