"""The contenders of the CPU benchmark. Each yields the ways in which it can run a case; its best one counts.

Only attnloom builds its mask inside the timing. The others get theirs, and their slices and layouts, beforehand.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnloom


class Way(NamedTuple):
    forward: Callable
    with_backward: Callable | None = None
    check: Callable | None = None  # from the result of `forward` to the first batch entry's first rows of the output


def _differentiable(function, arrays):
    leaves, cotangent = [x.detach().requires_grad_() for x in arrays], torch.randn_like(arrays[0])
    return Way(
        lambda: function(*arrays), lambda: torch.autograd.grad(function(*leaves), leaves, cotangent), lambda out: out[0]
    )


def _in_turn(ways):
    both = ways[0].with_backward and (lambda: [way.with_backward() for way in ways])
    return Way(lambda: [way.forward() for way in ways], both, lambda outs: ways[0].check(outs[0]))


def _additive(start, stop, keys, dtype):
    """SDPA's fastest form of mask."""
    return torch.where((start[..., None] <= keys) & (keys < stop[..., None]), 0.0, -math.inf).to(dtype)


def _sdpa(arrays, **options):
    return _differentiable(lambda *qkv: scaled_dot_product_attention(*qkv, **options), arrays)


def ours(case, *qkv):
    yield _differentiable(lambda *qkv: attnloom.attention(*qkv, **case.options(), backend="cpu"), qkv)


def sdpa(case, *qkv):
    """One call; or for softcap, which SDPA lacks, plain torch operations. Long masks are left to `loop`."""
    (start, stop), (_, _, tokens, dim) = case.key_ranges(), case.shape
    if case.cap:
        hidden = _additive(start, stop, torch.arange(tokens), qkv[0].dtype)
        gain = dim**-0.5 / case.cap
        yield _differentiable(lambda q, k, v: (torch.tanh(q * gain @ k.mT) * case.cap + hidden).softmax(-1) @ v, qkv)
    elif case.lengths:
        yield _sdpa(qkv, attn_mask=_additive(start[:, :1], stop[:, :1], torch.arange(tokens), qkv[0].dtype)[:, None])
    elif not case.window and not case.documents:
        yield _sdpa(qkv, is_causal=case.is_causal)


def _cut(array, entry, start, stop):
    return array[entry : entry + 1, :, start:stop]


def loop(case, q, k, v):
    """The best use of SDPA by hand: a call for each document, or for each 64 queries of a window."""
    if case.pieces:
        yield _in_turn([_sdpa([_cut(x, *piece) for x in (q, k, v)], is_causal=case.is_causal) for piece in case.pieces])
    elif case.window:
        start, stop = (x[0] for x in case.key_ranges())

        def strip(first):
            rows, keys = slice(first, first + 64), (int(start[first]), first + 64)
            mask = _additive(start[rows], stop[rows], torch.arange(*keys), q.dtype)
            return _sdpa([q[:, :, rows], _cut(k, 0, *keys), _cut(v, 0, *keys)], attn_mask=mask)

        yield _in_turn([strip(first) for first in range(0, case.shape[2], 64)])


def flex(case, *qkv):
    """Compiled flex_attention, which has no backward pass on the CPU.

    It takes ten seconds to compile for each row, so it is left out where there is no mask.
    """
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (start, stop), (batch, _, tokens, _), cap = case.key_ranges(), case.shape, case.cap
    if case.pieces or case.window:
        blocks = create_block_mask(
            lambda b, h, i, j: (start[b, i] <= j) & (j < stop[b, i]), batch, None, tokens, tokens, device="cpu"
        )
    elif case.is_causal:
        blocks = create_block_mask(lambda b, h, i, j: j <= i, None, None, tokens, tokens, device="cpu")
    else:
        return
    score = cap and (lambda s, b, h, i, j: cap * torch.tanh(s / cap))
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    yield Way(lambda: compiled(*qkv, score, blocks), None, lambda out: out[0])


def _session(operator, feed, domain="com.microsoft", **attributes):
    """A graph of one operator. `feed` has None for an input that is left out."""
    import onnxruntime
    from onnx import helper

    names = ["" if x is None else f"input{number}" for number, x in enumerate(feed)]
    outputs = ["out", "keys", "values"] if operator == "GroupQueryAttention" else ["out"]
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for name, x in zip(names, feed, strict=True)
        if name
    ]
    node = helper.make_node(operator, names, outputs, domain=domain, **attributes)
    graph = helper.make_graph([node], operator, inputs, [helper.make_empty_tensor_value_info(x) for x in outputs])
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # else its idle threads slow the next peer
    model = helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return lambda feed: session.run(["out"], {name: x for name, x in zip(names, feed, strict=True) if name})[0]


def onnx(case, *qkv):
    """ONNX Runtime's three attention operators, with a call for each document. They have no bfloat16 on the CPU."""
    if qkv[0].dtype != torch.float32:
        return
    heads, dim = case.shape[1], case.shape[3]
    parts = [[_cut(x, *piece) for x in qkv] for piece in case.pieces] if case.pieces else [qkv]
    cap = {"softcap": case.cap} if case.cap else {}

    def way(operator, feeds, **attributes):
        run = _session(operator, feeds[0], **attributes)

        def check(outs):
            first = torch.from_numpy(outs[0][0])
            return first if first.ndim == 3 else first.unflatten(-1, (heads, dim)).transpose(0, 1)

        return Way(lambda: [run(feed) for feed in feeds], None, check)

    by_token = [[x.transpose(1, 2).flatten(2).contiguous().numpy() for x in part] for part in parts]
    if not case.window:
        by_head = [[x.contiguous().numpy() for x in part] for part in parts]
        yield way("Attention", by_head, domain="", is_causal=int(case.is_causal), **cap)
    if not case.window and not case.cap:
        yield way("MultiHeadAttention", by_token, num_heads=heads, unidirectional=int(case.is_causal))
    if case.is_causal:
        feeds = [
            [q, k, v, None, None, np.full(len(q), q.shape[1] - 1, np.int32), np.array(q.shape[1], np.int32)]
            for q, k, v in by_token
        ]
        window = case.window or -1
        yield way("GroupQueryAttention", feeds, num_heads=heads, kv_num_heads=heads, local_window_size=window, **cap)


PEERS = {"sdpa": sdpa, "loop": loop, "flex": flex, "onnx": onnx}
