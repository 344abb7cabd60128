"""Drop-ins with the signature and meaning of their originals. Each imports its framework when it is first used."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnloom.compat.flash import (
        flash_attn_func,
        flash_attn_kvpacked_func,
        flash_attn_qkvpacked_func,
        flash_attn_varlen_func,
        flash_attn_varlen_kvpacked_func,
        flash_attn_varlen_qkvpacked_func,
    )
    from attnloom.compat.flex import create_block_mask, flex_attention
    from attnloom.compat.jax import dot_product_attention, flax_attention
    from attnloom.compat.kvcache import flash_attn_with_kvcache
    from attnloom.compat.replacement import replace_sdpa
    from attnloom.compat.sdpa import scaled_dot_product_attention

_MODULES = {
    "create_block_mask": "flex",
    "dot_product_attention": "jax",
    "flash_attn_func": "flash",
    "flash_attn_kvpacked_func": "flash",
    "flash_attn_qkvpacked_func": "flash",
    "flash_attn_varlen_func": "flash",
    "flash_attn_varlen_kvpacked_func": "flash",
    "flash_attn_varlen_qkvpacked_func": "flash",
    "flash_attn_with_kvcache": "kvcache",
    "flax_attention": "jax",
    "flex_attention": "flex",
    "replace_sdpa": "replacement",
    "scaled_dot_product_attention": "sdpa",
}

__all__ = [
    "create_block_mask",
    "dot_product_attention",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flax_attention",
    "flex_attention",
    "replace_sdpa",
    "scaled_dot_product_attention",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name))


def __dir__() -> list[str]:
    return __all__
