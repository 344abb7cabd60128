"""The shapes that the GPU benchmark times: those of public models, some drawn from a seed, and other variants."""

import random
from dataclasses import dataclass

import numpy as np

WINDOW, CAP = 1024, 50.0
GRID, KERNEL = 128, 13  # of the 2-D neighbourhood
BLOCK = 32  # of block diffusion
REACH = 128  # of the relative bias


@dataclass(frozen=True)
class Case:
    kind: str
    batch: int
    length: int
    heads: int = 16
    kv_heads: int = 16
    dim: int = 128
    v_dim: int | None = None
    kv_length: int | None = None
    dtype: str = "bfloat16"
    window: int = WINDOW
    dropout: float = 0.0
    spread: float = 1.0  # the standard deviation of the logits
    is_sustained: bool = False  # timed at the power limit, and not from a rested card

    def __str__(self):
        lengths = f"{self.length} on {self.kv_length}" if self.kv_length else self.length
        heads = f"{self.heads}/{self.kv_heads}" if self.heads != self.kv_heads else self.heads
        notes = [
            f"window {self.window}" if self.kind == "window" else self.kind,
            self.dtype * (self.dtype != "bfloat16"),
            f"dropout {self.dropout}" * bool(self.dropout),
            f"logits of std {self.spread:g}" * (self.spread != 1),
            "sustained" * self.is_sustained,
        ]
        dims = f"{self.dim}/{self.v_dim}" if self.v_dim else self.dim
        return ", ".join(map(str, [f"{self.batch} x {lengths}", heads, dims, *filter(None, notes)]))

    @property
    def code(self):
        """Cases that agree in this share most of their compiled kernels."""
        return self.dim, self.v_dim, self.dtype, self.kind, bool(self.dropout)

    def document_bounds(self):
        """Where packed documents start and end. Their lengths are log-normal, with a median of 1024."""
        lengths = np.random.default_rng(0).lognormal(np.log(min(1024, self.length / 6)), 0.8, 999).astype(int) + 1
        ends = np.cumsum(lengths)
        return np.r_[0, ends[ends < self.length], self.length]

    def arrays(self):
        """q, k, v and the output's cotangent, as `[batch, token, head, dim]`."""
        import torch

        torch.manual_seed(0)
        queries, keys = (self.length, self.heads), (self.kv_length or self.length, self.kv_heads)
        v_dim = self.v_dim or self.dim
        shapes = (*queries, self.dim), (*keys, self.dim), (*keys, v_dim), (*queries, v_dim)
        q, *rest = (
            torch.randn(self.batch, *shape, device="cuda", dtype=getattr(torch, self.dtype)) for shape in shapes
        )
        return [q.mul_(self.spread), *rest]


# Heads and dims are each model's own. "tp8" is one of eight tensor-parallel slices.
MODELS = {
    "gpt2": Case("causal", 32, 1024, 12, 12, 64),
    "llama2-7b": Case("causal", 4, 4096, 32, 32, 128, dtype="float16"),
    "llama3.2-1b": Case("causal", 2, 8192, 32, 8, 64),
    "llama3-8b": Case("causal", 2, 8192, 32, 8, 128),
    "llama3-8b-sharp": Case("causal", 2, 8192, 32, 8, 128, spread=6),
    "llama3-8b-sustained": Case("causal", 1, 16384, 32, 8, 128, is_sustained=True),
    "llama3-8b-packed": Case("docs", 1, 16384, 32, 8, 128),
    "llama3-70b": Case("causal", 1, 8192, 64, 8, 128),
    "llama3-70b-tp8": Case("causal", 1, 8192, 8, 1, 128),
    "llama3-405b-tp8": Case("causal", 2, 8192, 16, 1, 128),
    "qwen2-7b": Case("causal", 2, 7168, 28, 4, 128),
    "qwen2.5-0.5b": Case("causal", 8, 2048, 14, 2, 64),
    "qwen3-30b-tp4": Case("causal", 1, 32768, 8, 1, 128),
    "mistral-7b": Case("window", 1, 16384, 32, 8, 128, window=4096),
    "falcon-7b": Case("causal", 4, 2048, 71, 1, 64),
    "phi3-mini": Case("causal", 2, 4096, 32, 32, 96),
    "gpt-oss-20b-local": Case("window", 1, 8192, 64, 8, 64, window=128),
    "deepseek-v3-tp4": Case("causal", 2, 4096, 32, 32, 192, v_dim=128),
    "gemma2-9b": Case("softcap", 1, 8192, 16, 8, 256),
    "gemma3-12b": Case("causal", 2, 8192, 16, 8, 256),
    "gemma3-4b-local": Case("window", 2, 8192, 8, 4, 256),
    "bert-base": Case("dense", 128, 512, 12, 12, 64, dropout=0.1),
    "bert-base-float32": Case("dense", 32, 512, 12, 12, 64, dtype="float32"),
    "gpt2-float32": Case("causal", 8, 1024, 12, 12, 64, dtype="float32"),
    "t5-base": Case("bias", 32, 512, 12, 12, 64),
    "vit-b16": Case("dense", 256, 197, 12, 12, 64),
    "dinov2-l": Case("dense", 16, 1370, 16, 16, 64),
    "vit-h14": Case("dense", 64, 257, 16, 16, 80),
    "siglip-so400m": Case("dense", 32, 729, 16, 16, 72),
    "swin-t": Case("bias", 2048, 49, 6, 6, 32),
    "swinv2-b": Case("bias", 512, 256, 4, 4, 32),
    "whisper-large": Case("dense", 16, 1500, 20, 20, 64),
    "whisper-large-cross": Case("dense", 16, 448, 20, 20, 64, kv_length=1500),
    "sd1.5": Case("dense", 8, 4096, 8, 8, 40),
    "sdxl-cross": Case("dense", 4, 4096, 10, 10, 64, kv_length=77),
    "sd-vae": Case("dense", 1, 16384, 1, 1, 512),
    "dit-xl": Case("dense", 32, 1024, 16, 16, 72),
    "flux": Case("dense", 1, 4608, 24, 24, 128),
    "wan2.1-14b-tp8": Case("dense", 1, 32760, 5, 5, 128),
    "esm2-650m": Case("dense", 16, 1024, 20, 20, 64),
    "alphafold2-triangle": Case("bias", 384, 384, 4, 4, 32),
}
TRAINING = {
    f"{kind}-d{dim}-{length // 1024}k": Case(kind, 16384 // length, length, dim=dim)
    for dim in (128, 64)
    for kind in ("dense", "causal")
    for length in (2048, 8192)
} | {
    "gqa": Case("causal", 2, 8192, heads=32, kv_heads=8),
    "docs": Case("docs", 1, 32768),
    "window": Case("window", 1, 16384),
    "softcap": Case("softcap", 2, 8192),
}
VARIANTS = {
    "prefix-docs": Case("prefix-docs", 1, 32768),
    "neighborhood": Case("neighborhood", 1, GRID * GRID),
    "block-diffusion": Case("block-diffusion", 1, 16384),
    "alibi": Case("alibi", 2, 8192),
    "relative-bias": Case("relative-bias", 4, 4096),
}
HOST = {"tiny": Case("causal", 1, 256, heads=2, kv_heads=2)}


def drawn(seed, count):
    """Shapes whose training step takes a few milliseconds at most. They depend on nothing but the seed."""
    rng = random.Random(seed)
    return {f"seed{seed}-{number}": _draw(rng) for number in range(count)}


def _draw(rng):
    kind = rng.choices(["dense", "causal", "window", "docs"], [4, 5, 1, 1])[0]
    dim = rng.choices([32, 64, 80, 96, 128, 192, 256], [1, 5, 1, 1, 8, 1, 2])[0]
    length = round(2 ** rng.uniform(11 if kind in ("window", "docs") else 8, 14.5))
    if rng.random() < 0.5:
        length = round(length / 128) * 128
    kv_length = round(2 ** rng.uniform(7, 13)) if kind == "dense" and rng.random() < 0.3 else None
    group = rng.choice([1, 1, 1, 2, 3, 4, 4, 6, 8, 16])
    # Between them, batch and heads take up a drawn amount of work, in arrays of at most 128 MiB.
    all_heads = min(2 ** rng.uniform(36, 38.5) / (kv_length or length), 2**26) / (length * dim)
    kv_heads = max(1, min(rng.choice([1, 2, 4, 5, 8, 12, 16, 32]), 64 // group, int(all_heads / group)))
    batch = 1 if kind == "docs" else max(1, int(all_heads / (kv_heads * group)))
    return Case(
        *(kind, batch, length, kv_heads * group, kv_heads, dim, 128 if dim == 192 else None, kv_length),
        dtype=rng.choices(["bfloat16", "float16"], [3, 1])[0],
        window=round(length * 2 ** rng.uniform(-5, -1)) if kind == "window" else WINDOW,
        spread=rng.choice([0.5, 1, 1, 2, 4, 6]),
    )
