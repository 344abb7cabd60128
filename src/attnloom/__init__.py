"""Fused, programmable attention: write a mask or a score change as a plain function, get block-sparse kernels."""

from attnloom import masks, scores
from attnloom.api import attention, merge
from attnloom.errors import TraceError, UnsupportedError
from attnloom.explanation import explain
from attnloom.expr.tracing import index, table
from attnloom.paged.api import paged_attention

__all__ = ["TraceError", "UnsupportedError", "attention", "explain", "index", "masks", "merge", "paged_attention", "scores", "table"]
