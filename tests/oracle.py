"""Dense attention that calls the user's functions directly. It shares no code with the library."""

import math

import numpy as np
import torch


def grid(batch, heads, q_len, kv_len, q_offset=0, kv_offset=0):
    """b, h, q_idx and kv_idx, broadcasting to [batch, head, query, key]."""
    b, h, q_idx, kv_idx = (torch.from_numpy(x) for x in np.indices((batch, heads, q_len, kv_len), sparse=True))
    q_first, kv_first = (torch.as_tensor(x).reshape(-1, 1, 1, 1) for x in (q_offset, kv_offset))
    return b, h, q_idx + q_first, kv_idx + kv_first


def scramble(x):
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def draw(query, key):
    return (query | 1) * (key | 1)


def kept_by_dropout(rate, seed, b, h, q_idx, kv_idx):
    def low_word(x):
        return np.asarray(x).astype(np.uint32)

    seed = np.array([int(seed) % 2**64], np.uint64)
    stream = scramble(scramble(low_word(seed) ^ np.uint32(0x243F6A88)) ^ low_word(seed >> 32))
    query = scramble(scramble(scramble(stream ^ low_word(b)) ^ low_word(h)) ^ low_word(q_idx))
    key = scramble(scramble(stream ^ np.uint32(0x13198A2E)) ^ low_word(kv_idx))
    uniform = ((draw(query, key) ^ np.uint32(2**31)) >> 8) / 2**24
    return torch.from_numpy(uniform >= round(rate * 2**24) / 2**24)


def attention(
    q,
    k,
    v,
    *,
    mask=None,
    score=None,
    scale=None,
    q_offset=0,
    kv_offset=0,
    sinks=None,
    dropout=0.0,
    seed=None,
    layout="bhsd",
):
    """(out, lse), with every step in the dtype of q: float64 for the truth, or less for what plain torch achieves."""
    if layout == "bshd":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v = (x.repeat_interleave(q.shape[1] // max(x.shape[1], 1), 1) for x in (k, v))
    indices = grid(*q.shape[:3], k.shape[2], q_offset, kv_offset)
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    visible = torch.as_tensor(True if mask is None else mask(*indices)).expand(scores.shape)
    for function in [] if score is None else score if isinstance(score, list) else [score]:
        scores = torch.as_tensor(function(scores, *indices)).to(q.dtype).expand(visible.shape)
    scores = scores.masked_fill(~visible, -math.inf)
    logits = torch.full((q.shape[1],), -math.inf) if sinks is None else sinks
    scores = torch.cat([scores, logits.to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0.0)
    weights = scores.softmax(-1).masked_fill(is_empty, 0.0)[..., :-1]
    lse = scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
    if dropout:
        weights = weights * kept_by_dropout(dropout, seed, *indices) / (1 - dropout)
    out = weights @ v
    return (out.transpose(1, 2), lse.transpose(1, 2)) if layout == "bshd" else (out, lse)


def assert_as_good_as_plain(name, got, truth, plain, dtype, slack=0.0):
    """At most twice the error of plain torch in `dtype`, plus one rounding of the largest value (16 in wide types)."""
    assert got.shape == truth.shape, f"{name}: shape {got.shape}, not {truth.shape}"
    got, plain, is_finite = got.double(), plain.double(), truth.isfinite()
    assert torch.equal(got[~is_finite], truth[~is_finite]), f"{name}: infinities differ"
    if is_finite.any():
        error, plain_error = ((x - truth)[is_finite].abs().max().item() for x in (got, plain))
        roundings = 0.5 if dtype.itemsize == 2 else 16
        floor = roundings * torch.finfo(dtype).eps * max(1.0, truth[is_finite].abs().max().item()) + slack
        assert error <= 2 * plain_error + floor, (
            f"{name}: error {error:.3g}; plain {plain_error:.3g}, floor {floor:.3g}"
        )
