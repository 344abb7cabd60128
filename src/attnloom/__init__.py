"""Fused, programmable attention: write a mask or a score change as a plain function, get block-sparse kernels."""

from attnloom import compat, masks, scores
from attnloom.api import attention, merge, paged_attention
from attnloom.call.parallel import Parallel
from attnloom.errors import TraceError, UnsupportedError
from attnloom.expr.tracing import index, table
from attnloom.frontends.imports import import_after
from attnloom.inspection import pictures  # noqa: F401  (it teaches masks and scores to draw)
from attnloom.inspection.explain import explain
from attnloom.inspection.statistics import statistics
from attnloom.inspection.weights import weights
from attnloom.paged import PagedCache
from attnloom.sharding.balance import balance

__all__ = [
    "PagedCache",
    "Parallel",
    "TraceError",
    "UnsupportedError",
    "attention",
    "balance",
    "compat",
    "explain",
    "index",
    "masks",
    "merge",
    "paged_attention",
    "scores",
    "statistics",
    "table",
    "weights",
]

# An exported torch model names our operator, so that must exist before anyone calls us.
import_after("torch", "attnloom.frontends.torch")
# And a mask must be a pytree before it is first given to a jitted function.
import_after("jax", "attnloom.frontends.jax")
