"""Ragged batches scattered over pages, and what dense attention makes of each request."""

import math
from dataclasses import dataclass
from types import SimpleNamespace

import torch

import attnloom
from tests import oracle

QUANTISED = {torch.float8_e4m3fn: 4.0, torch.int8: 30.0}  # with the spread of the numbers that are stored
SCALE_AXES = {"tensor": 0, "head": 1, "token": 3}


@dataclass(frozen=True)
class Batch:
    kv_lengths: tuple
    q_lengths: tuple | None = None
    page_size: int | None = 16  # None for a contiguous cache
    heads: tuple = (4, 2)
    dims: tuple = (32, 32)
    dtype: torch.dtype = torch.float32
    stored: torch.dtype | None = None
    scales: str | None = None  # "number", or a key of SCALE_AXES
    spare_rows: int = 0
    spare_pages: int = 2
    is_latent: bool = False  # the values are the first features of the keys
    is_head_major: bool = False  # in memory, the pages are [page, kv_head, slot, dim]
    shared: int = 0  # how many leading pages the requests have in common
    index_dtype: torch.dtype = torch.int32

    def arrays(self, seed=0):
        """The call's arrays. Whatever no request uses holds NaN or points far outside the pool."""
        random = torch.Generator().manual_seed(seed)
        (heads, kv_heads), requests = self.heads, len(self.kv_lengths)
        page_size = self.page_size or max(self.kv_lengths) + 3
        counts = [-(-length // page_size) for length in self.kv_lengths]
        pages = sum(counts) + self.spare_pages if self.page_size else requests
        order = iter(torch.randperm(pages, generator=random).tolist())
        common = [next(order) for _ in range(self.shared)]
        table = torch.tensor([[-(2**30), 2**30][column % 2] for column in range(max(counts) + 1)]).repeat(requests, 1)
        is_used = torch.zeros(pages, page_size, dtype=torch.bool)
        for request, (length, count) in enumerate(zip(self.kv_lengths, counts, strict=True)):
            for column in range(count):
                page = (common[column] if column < self.shared else next(order)) if self.page_size else request
                table[request, column] = page
                is_used[page, : length - column * page_size] = True

        def pool(dim):
            values = torch.randn(pages, page_size, kv_heads, dim, generator=random) * QUANTISED.get(self.stored, 1)
            values = (
                values.clamp(-127, 127)
                if self.stored is torch.int8
                else values.where(is_used[..., None, None], math.nan)
            )
            values = values.to(self.stored or self.dtype)
            return values.transpose(1, 2).contiguous().transpose(1, 2) if self.is_head_major else values

        def scale():
            if self.scales in (None, "number"):
                return self.scales and 0.75 / QUANTISED.get(self.stored, 1)
            shape = (pages, page_size, kv_heads)[3 - SCALE_AXES[self.scales] :]
            values = (torch.rand(shape, generator=random) + 0.5) / QUANTISED.get(self.stored, 1)
            return values.where(is_used[..., None], math.nan) if self.scales == "token" else values

        tokens = requests if self.q_lengths is None else sum(self.q_lengths) + self.spare_rows
        k_pages = pool(self.dims[0])
        return {
            "q": torch.randn(tokens, heads, self.dims[0], generator=random).to(self.dtype),
            "k_pages": k_pages,
            "v_pages": k_pages[..., : self.dims[1]] if self.is_latent else pool(self.dims[1]),
            "page_table": table.to(self.index_dtype) if self.page_size else None,
            "kv_lengths": torch.tensor(self.kv_lengths, dtype=self.index_dtype),
            "q_lengths": None if self.q_lengths is None else torch.tensor(self.q_lengths, dtype=self.index_dtype),
            "k_scale": scale(),
            "v_scale": scale(),
        }


def window(size):
    return lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & (q_idx - kv_idx < size)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def moved(value, device):
    """On the device, with the strides that it has here."""
    if isinstance(value, dict):
        return {name: moved(x, device) for name, x in value.items()}
    if not isinstance(value, torch.Tensor) or value.device.type == device:
        return value
    storage = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).to(device).untyped_storage()
    return torch.empty(0, dtype=value.dtype, device=device).set_(
        storage, value.storage_offset(), value.shape, value.stride()
    )


def run(target, arrays, options=lambda captures: {"mask": None}, captures=None, **more):
    """(out, lse) on the CPU. `options(namespace of captures)` gives the call's keyword arguments."""
    given = options(SimpleNamespace(**moved(captures or {}, target.device))) | more
    results = attnloom.paged_attention(**moved(arrays, target.device), **given, return_lse=True, backend=target.backend)
    return tuple(x.cpu() for x in results)


def dense(arrays, dtype, *, mask, score=None, q_offset=None, kv_offset=0, sinks=None, scale=None):
    """Each request by itself, with every step in `dtype`."""
    q, table, kv_lengths, q_lengths = (arrays.get(name) for name in ("q", "page_table", "kv_lengths", "q_lengths"))
    out = torch.zeros(*q.shape[:2], arrays["v_pages"].shape[3], dtype=dtype)
    lse = torch.full(q.shape[:2], -math.inf, dtype=dtype) if sinks is None else sinks.to(dtype).repeat(len(q), 1)
    functions, start = [] if score is None else score if isinstance(score, list) else [score], 0
    for request, length in enumerate(kv_lengths.tolist()):
        count, index = 1 if q_lengths is None else int(q_lengths[request]), torch.arange(length)
        page_size = arrays["k_pages"].shape[1]
        where = (request if table is None else table[request, index // page_size].long(), index % page_size)

        def gathered(name, where=where):
            pool, scale = arrays[f"{name}_pages"], arrays.get(f"{name}_scale")
            scales = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float64).expand(pool.shape[:3])
            return (pool[where].double() * scales[where][..., None]).to(dtype)[None]

        def of_request(offset, request=request):
            return int(torch.as_tensor(offset).expand(len(kv_lengths))[request])

        rows = slice(start, start := start + count)
        if count and length:
            out[rows], lse[rows] = oracle.attention(
                q[None, rows].to(dtype),
                gathered("k"),
                gathered("v"),
                mask=None if mask is None else lambda b, *rest, request=request: mask(b + request, *rest),
                score=[lambda s, b, *rest, f=f, request=request: f(s, b + request, *rest) for f in functions],
                q_offset=of_request(kv_offset) + length - count if q_offset is None else of_request(q_offset),
                kv_offset=of_request(kv_offset),
                sinks=sinks,
                scale=scale,
                layout="bshd",
            )
    return out, lse


def check(got, arrays, **options):
    dtype = arrays["q"].dtype
    assert (got[0].dtype, got[1].dtype) == (dtype, torch.promote_types(dtype, torch.float32))
    truth, plain = (dense(arrays, precision, **options) for precision in (torch.float64, dtype))
    for name, *results in zip(("out", "lse"), got, truth, plain, strict=True):
        oracle.assert_as_good_as_plain(name, *results, dtype)
