"""Fused, programmable attention: write a mask or a score change as a plain function, get block-sparse kernels."""

from attnloom import masks, scores
from attnloom.api import attention, merge
from attnloom.errors import TraceError, UnsupportedError
from attnloom.expr.tracing import index, table

__all__ = ["TraceError", "UnsupportedError", "attention", "index", "masks", "merge", "scores", "table"]
