"""How the forward pass's warpgroups store an item's output and lse."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from attnloom.backends.gpu.hopper import columns, softmax, strips
from attnloom.backends.gpu.hopper.forward_loads import query_span
from attnloom.backends.gpu.hopper.registers import PART, QUADS, per_row
from attnloom.backends.gpu.hopper.rings import signal, wait_empty


class Results(NamedTuple):
    out: Any
    tokens: Any  # of the queries; see `strips`
    lse: Any
    lse_errors: Any  # what rounding took from lse, laid out like it
    lse_strides: Any
    sinks: Any
    keep_scale: Any
    cut_operands: Any
    partials: Any  # if items are split


@gluon.jit
def heads_of_rows(h, LAYOUT: gl.constexpr, C: gl.constexpr):
    return h + gl.minimum(gl.arange(0, PART, gl.SliceLayout(1, LAYOUT)), C.tiles.group - 1)


@gluon.jit
def finish_rows(channels, results, masking, row_max, row_sum, where, C: gl.constexpr):
    """Store an item's lse, if there is an item. Gives the factor for its accumulator."""
    V: gl.constexpr = C.variant
    item, b, h, first_query = where
    span = query_span(channels, masking, item, b, C)
    heads = h if C.tiles.group == 1 else heads_of_rows(h, QUADS, C)
    normaliser, lse, lse_error = softmax.finish(row_max, row_sum, results.sinks, heads, V, C.has_sinks)
    outer, token, exists = strips.token_at(results.tokens, span, first_query + gl.arange(0, PART, lse.type.layout))
    offsets = outer * results.lse_strides[0] + h * results.lse_strides[1] + token * results.lse_strides[2]
    gl.store(results.lse + offsets, lse, exists & (item >= 0))
    gl.store(results.lse_errors + offsets, lse_error, exists & (item >= 0))
    return normaliser * results.keep_scale


@gluon.jit
def finish(channels, passed, results, masking, acc, normaliser, where, C: gl.constexpr, OWN: gl.constexpr):
    item, b, h, first_query = where
    if C.tiles.halves == 2:
        wait_empty(passed.normalisers, item)
        passed.normalisers.buffers.store(normaliser)
        signal(passed.normalisers, item)
    span = query_span(channels, masking, item, b, C)
    store_out(channels, results, acc * per_row(normaliser, acc), span, h, first_query, 0, OWN)


@gluon.jit
def store_out(channels, results, out, span, h, first_query, first_column, OWN: gl.constexpr):
    WIDTH: gl.constexpr = channels.out.shape[2]
    found = strips.locate(results.tokens, span, first_query, PART, results.out.descriptor.block_shape[-2])
    pieces = columns.cut(out.to(results.out.descriptor.dtype), WIDTH)
    for i in gl.static_range(len(pieces)):
        tma.store_wait(0)
        channels.out.index(OWN).store(pieces[i])
        fence_async_shared()
        strips.store(results.out, h, found, first_column + i * WIDTH, channels.out, OWN)
