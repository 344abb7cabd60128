"""The `triton` back end for paged calls."""

from __future__ import annotations

from attnloom.backends.gpu.triton import prepare, refusal

__all__ = ["prepare", "refusal"]
