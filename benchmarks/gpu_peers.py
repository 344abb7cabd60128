"""attnloom and its peers. Each takes a case and its variant, and gives a function of q, k and v."""

import fcntl
import functools

import numpy as np
import torch
from gpu_cases import CAP, WINDOW
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import attnloom


def ours(case, variant, **options):
    """The public call. No mask is frozen, so every call builds its schedule."""
    mask, score = variant.stock or (variant.mask, variant.score)
    return functools.partial(attnloom.attention, mask=mask, score=score, layout="bshd", **options)


def _heads_first(function):
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def cudnn(case, variant):
    def attend(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=case.kind == "causal", enable_gqa=case.heads != case.kv_heads
            )

    return _heads_first(attend)


def flash4(case, variant):
    """FlashAttention-4's fixed paths. It is given the documents' bounds."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    if case.kind == "docs":
        bounds, longest = torch.from_numpy(case.document_bounds()).int().cuda(), np.diff(case.document_bounds()).max()
        options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "causal": True}
        options |= {"max_seqlen_q": int(longest), "max_seqlen_k": int(longest)}
        return lambda *qkv: flash_attn_varlen_func(*(x.squeeze(0) for x in qkv), **options)[0].unsqueeze(0)
    options = {"causal": case.kind != "dense", "softcap": CAP * (case.kind == "softcap")}
    window = (WINDOW - 1, 0) if case.kind == "window" else (None, None)
    return lambda *qkv: flash_attn_func(*qkv, window_size=window, **options)[0]


def flex(case, variant, **kernel_options):
    """Compiled FlexAttention. Its block mask is built here, outside the timing."""
    torch._dynamo.config.recompile_limit = 100
    with open(__file__) as lock:  # it takes memory for every pair, so processes take turns
        fcntl.flock(lock, fcntl.LOCK_EX)
        blocks = create_block_mask(variant.mask, None, None, case.length, case.length)
        torch.cuda.empty_cache()
    if variant.learned and not kernel_options:  # its default needs more shared memory than there is
        kernel_options = {"bwd_num_stages": 2}
    compiled = torch.compile(flex_attention, dynamic=False)
    options = {"score_mod": variant.score, "block_mask": blocks, "kernel_options": kernel_options}
    return _heads_first(functools.partial(compiled, **options))


IMPLEMENTATIONS = {
    "attnloom": functools.partial(ours, backend="hopper"),
    "deterministic": functools.partial(ours, backend="hopper", deterministic=True),
    "triton": functools.partial(ours, backend="triton"),
    "cudnn": cudnn,
    "fa4": flash4,
    "flex": flex,
    "flex-fa4": functools.partial(flex, BACKEND="FLASH"),
}
