"""Train a one-step generator of waves with MeanFlow (Geng et al., 2025), with attnloom and with dense attention.

Its target holds the model's own derivative along the flow, so every step takes a JVP through attention. Both models
start from the same weights and see the same batches, so their losses should agree.
"""

import argparse
import copy
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import attnloom
from attnloom import masks

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
WIDTH, HEADS, LAYERS, PATCH, REACH = 128, 2, 2, 8, 64


def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attnloom.attention(q, k, v, mask=masks.band(REACH, REACH))


def dense(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    token = torch.arange(q.shape[2], device=q.device)
    scores = (q @ k.mT / math.sqrt(q.shape[3])).masked_fill((token[:, None] - token).abs() > REACH, -math.inf)
    return scores.softmax(-1) @ v


class Model(nn.Module):
    """The mean velocity that takes `z` from time `t` back to time `r`."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.patch, self.times, self.head = nn.Linear(PATCH, WIDTH), nn.Linear(2, WIDTH), nn.Linear(WIDTH, PATCH)
        self.qkvs = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(LAYERS))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Linear(WIDTH, WIDTH)) for _ in range(LAYERS)
        )

    def forward(self, z: Tensor, r: Tensor, t: Tensor) -> Tensor:
        x = self.patch(z) + self.times(torch.cat([t, t - r], -1))
        for qkv, mlp in zip(self.qkvs, self.mlps, strict=True):
            x = x + self.attend(*qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)
            x = x + mlp(x)
        return self.head(x)


def loss_of(model: Model, x: Tensor, noise: Tensor, r: Tensor, t: Tensor) -> Tensor:
    """The gradient flows through the velocity, and not through its derivative."""
    z, v = (1 - t) * x + t * noise, noise - x
    u, du_dt = torch.func.jvp(model, (z, r, t), (v, torch.zeros_like(r), torch.ones_like(t)))
    return (u - (v - (t - r) * du_dt).detach()).square().mean()


def draw_batch(rows: int, length: int, device: str) -> list[Tensor]:
    """Waves cut into patches, noise, and two times with r <= t."""
    waves = torch.sin(torch.arange(length * PATCH) * torch.rand(rows, 1) / 4 + math.tau * torch.rand(rows, 1))
    r, t = torch.rand(2, rows, 1, 1).sort(0).values
    return [x.to(device) for x in (waves.view(rows, length, PATCH), torch.randn(rows, length, PATCH), r, t)]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--length", type=int, default=8192 if device == "cuda" else 1024, help="tokens in a row")
    options = parser.parse_args()
    torch.manual_seed(0)
    models = {"attnloom": Model(fused).to(device)}
    models["dense"] = copy.deepcopy(models["attnloom"])
    models["dense"].attend = dense
    optimizers = {name: torch.optim.AdamW(model.parameters(), 2e-3) for name, model in models.items()}
    fastest = dict.fromkeys(models, math.inf)
    print("step  " + "".join(f"{name + ' loss':>15}" for name in models))
    for step in range(1, options.steps + 1):
        batch, losses = draw_batch(4, options.length, device), []
        for name, model in models.items():
            start = time.perf_counter()
            loss = loss_of(model, *batch)
            optimizers[name].zero_grad()
            loss.backward()
            optimizers[name].step()
            losses.append(loss.item())
            fastest[name] = min(fastest[name], time.perf_counter() - start)
        if step == 1 or step % 5 == 0:
            print(f"{step:4}  " + "".join(f"{loss:15.5f}" for loss in losses), flush=True)
        assert math.isclose(*losses, rel_tol=1e-3), "the two models have drifted apart"
    print(f"\nFastest step on {device}: " + ", ".join(f"{name} {x * 1e3:.1f} ms" for name, x in fastest.items()))


if __name__ == "__main__":
    main()
