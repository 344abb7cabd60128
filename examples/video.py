"""Make a video diffusion transformer sparse: each token of diffusers' Wan attends to its neighbours in space and time.

The model's code is unchanged. By default it is a few of Wan 2.1's layers with random weights, so nothing is downloaded
and only the times mean anything.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor

from attnloom import masks
from attnloom.compat import replace_sdpa


def timed(step: Callable[[], Tensor]) -> tuple[Tensor, float]:
    step().sum().item()  # compiles the kernels
    start = time.perf_counter()
    result = step().float().cpu()
    return result, time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    is_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hub or a folder, such as Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    axes = {"type": int, "nargs": 3, "metavar": ("FRAMES", "ROWS", "COLUMNS")}
    parser.add_argument("--grid", **axes, default=(21, 30, 52) if is_gpu else (8, 24, 32), help="in tokens")
    parser.add_argument("--kernel", **axes, default=(7, 12, 16) if is_gpu else (3, 8, 8), help="what a token sees")
    parser.add_argument("--heads", type=int, default=12 if is_gpu else 2, help="without --model")
    options = parser.parse_args()
    placement = {"device": "cuda", "dtype": torch.bfloat16} if is_gpu else {"device": "cpu", "dtype": torch.float32}

    torch.manual_seed(0)
    if options.model:
        model = WanTransformer3DModel.from_pretrained(options.model, subfolder="transformer")
    else:
        model = WanTransformer3DModel(num_attention_heads=options.heads, ffn_dim=746 * options.heads, num_layers=2)
    model.to(**placement).eval()
    sides = (tokens * patch for tokens, patch in zip(options.grid, model.config.patch_size, strict=True))
    latents = torch.randn(1, model.config.in_channels, *sides, **placement)
    text = torch.randn(1, 77, model.config.text_dim, **placement)

    def step() -> Tensor:
        return model(latents, torch.tensor([500], device=latents.device), text).sample

    dense, dense_seconds = timed(step)
    # Wan lays its tokens out frame by frame and row by row. Its attention to the text has other keys, and stays whole.
    tokens, nearby = math.prod(options.grid), masks.neighborhood(options.grid, options.kernel)
    with replace_sdpa(mask=nearby, where=lambda q, k: k.shape[-2] == tokens):
        sparse, sparse_seconds = timed(step)

    print(f"{tokens:,} tokens, each of which sees {math.prod(options.kernel) / tokens:.1%} of them")
    print(f"A step takes {dense_seconds * 1e3:,.0f} ms with torch's SDPA, and {sparse_seconds * 1e3:,.0f} ms sparse")
    print(f"The prediction differs from the dense one by {(sparse - dense).norm() / dense.norm():.2g} of its norm")


if __name__ == "__main__":
    main()
