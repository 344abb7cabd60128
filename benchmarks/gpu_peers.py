"""attnloom and its peers. Each takes a case and its variant, and gives a function of q, k and v."""

import fcntl
import functools

import numpy as np
import torch
from gpu_cases import CAP
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import attnloom


def ours(case, variant, **options):
    """The public call. No mask is frozen, so every call builds its schedule."""
    mask, score = variant.stock or (variant.mask, variant.score)
    if case.dropout:
        options["dropout"] = case.dropout
    return functools.partial(attnloom.attention, mask=mask, score=score, layout="bshd", **options)


def _heads_first(function):
    return lambda *qkv: function(*(x.transpose(1, 2) for x in qkv)).transpose(1, 2)


def sdpa(backend, case, variant):
    """One of SDPA's kernels. The efficient one has no grouped heads, so it gets copies of K and V."""
    group = case.heads // case.kv_heads
    copies = group > 1 and backend is SDPBackend.EFFICIENT_ATTENTION
    options = {"is_causal": case.kind == "causal", "dropout_p": case.dropout, "enable_gqa": group > 1 and not copies}

    def attend(q, k, v):
        if copies:
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        # cuDNN refuses a bias that wants a gradient, even where none is recorded.
        biases = [(bias if torch.is_grad_enabled() else bias.detach())[None] for bias in variant.learned]
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, *biases, **options)

    return _heads_first(attend)


def _packing(case):
    return torch.from_numpy(case.document_bounds()).int().cuda(), int(np.diff(case.document_bounds()).max())


def flash2(case, variant):
    """The FlashAttention-2 inside torch. SDPA has no way to ask it for windows or documents, but its operator does."""
    operator = torch.ops.aten._flash_attention_forward
    if case.kind == "docs":
        bounds, longest = _packing(case)
        rest = bounds, bounds, longest, longest, 0.0, True, False
        return lambda *qkv: operator(*(x.squeeze(0) for x in qkv), *rest)[0].unsqueeze(0)
    if case.kind == "window":
        rest = None, None, case.length, case.length, 0.0, False, False
        return lambda *qkv: operator(*qkv, *rest, window_size_left=case.window - 1, window_size_right=0)[0]
    return sdpa(SDPBackend.FLASH_ATTENTION, case, variant)


def flash4(case, variant):
    """FlashAttention-4's fixed paths. It is given the documents' bounds."""
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    if case.kind == "docs":
        bounds, longest = _packing(case)
        options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "causal": True}
        options |= {"max_seqlen_q": longest, "max_seqlen_k": longest}
        return lambda *qkv: flash_attn_varlen_func(*(x.squeeze(0) for x in qkv), **options)[0].unsqueeze(0)
    options = {"causal": case.kind != "dense", "softcap": CAP * (case.kind == "softcap")}
    window = (case.window - 1, 0) if case.kind == "window" else (None, None)
    return lambda *qkv: flash_attn_func(*qkv, window_size=window, **options)[0]


def flex(case, variant, **kernel_options):
    """Compiled FlexAttention. Its block mask is built here, outside the timing."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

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
    "attnloom": ours,
    "deterministic": functools.partial(ours, deterministic=True),
    "invariant": functools.partial(ours, invariant=True),
    "triton": functools.partial(ours, backend="triton"),
    "fa4": flash4,
    "cudnn": functools.partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "fa2": flash2,
    "efficient": functools.partial(sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "flex": flex,
    "flex-fa4": functools.partial(flex, BACKEND="FLASH"),
}
