"""The shapes and masks of the CPU benchmark."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from attnloom import masks, scores


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple  # batch, heads, tokens, dim
    is_causal: bool = False
    window: int | None = None
    cap: float | None = None
    lengths: tuple | None = None  # of each batch entry, the rest being padding
    documents: tuple | None = None  # the lengths of those packed into the one batch entry
    options: Callable = field(default=dict)  # builds attnloom's keyword arguments, inside the timing

    @property
    def pieces(self):
        """The (batch entry, start, stop) of the runs of tokens that do not see each other, if there are any."""
        if self.documents:
            stops = np.cumsum(self.documents).tolist()
            return [(0, stop - length, stop) for stop, length in zip(stops, self.documents, strict=True)]
        return self.lengths and [(entry, 0, length) for entry, length in enumerate(self.lengths)]

    def key_ranges(self):
        """Query i of batch entry b sees the keys `start[b, i] .. stop[b, i] - 1`."""
        batch, _, tokens, _ = self.shape
        start, stop = np.zeros((2, batch, tokens), int)
        for entry, first, last in self.pieces or [(slice(None), 0, tokens)]:
            start[entry, first:last], stop[entry, first:last] = first, last
        if self.is_causal:
            stop = np.minimum(stop, np.arange(tokens) + 1)
        if self.window:
            start = np.maximum(start, stop - self.window)
        return torch.from_numpy(start), torch.from_numpy(stop)

    def operations(self, with_backward):
        """Floating-point operations on visible pairs: two matrix products forward, and five backward."""
        start, stop = self.key_ranges()
        return (14 if with_backward else 4) * self.shape[1] * self.shape[3] * int((stop - start).sum())


def causal(name, shape):
    return Case(name, shape, is_causal=True, options=lambda: {"mask": masks.causal()})


def all_cases():
    for dim in (64, 128):
        yield Case(f"dense 2k d{dim}", (1, 8, 2048, dim))
        yield causal(f"causal 2k d{dim}", (1, 8, 2048, dim))
    generator = np.random.default_rng(0)
    lengths = torch.from_numpy(generator.integers(128, 513, 8))
    yield Case(
        "bert padded",
        (8, 12, 512, 64),
        lengths=tuple(lengths.tolist()),
        options=lambda: {"mask": masks.padding(lengths, lengths)},
    )
    stops = np.unique(np.minimum(np.cumsum(generator.lognormal(np.log(400), 0.6, 64).astype(int)), 8192))
    ids = torch.from_numpy(np.searchsorted(stops, np.arange(8192), "right"))
    yield Case(
        "packed 8k",
        (1, 8, 8192, 64),
        is_causal=True,
        documents=tuple(np.diff(stops, prepend=0).tolist()),
        options=lambda: {"mask": masks.documents(ids) & masks.causal()},
    )
    yield Case("window 256 4k", (1, 8, 4096, 64), True, window=256, options=lambda: {"mask": masks.sliding_window(256)})
    yield Case(
        "softcap 2k",
        (1, 8, 2048, 64),
        is_causal=True,
        cap=30.0,
        options=lambda: {"mask": masks.causal(), "score": scores.softcap(30.0)},
    )
    yield Case("short 196", (8, 12, 196, 64))
    yield causal("short causal 77", (8, 12, 77, 64))
    for dim in (40, 72, 80):
        yield Case(f"odd 1k d{dim}", (1, 8, 1024, dim))
