"""Tools around a model: ONNX export and the FLOP counter."""

import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import attnloom
from attnloom import masks, scores
from tests.torch_frontend.support import normal, operands


class Variants(torch.nn.Module):
    def forward(self, q, k, v, slopes, ids):
        mask = masks.documents(ids - 1) & masks.sliding_window(q.shape[2] // 2) | masks.chunked(3) & masks.causal()
        first = attnloom.attention(q, k, v, mask=mask, score=[scores.softcap(3.0), scores.alibi(slopes)], sinks=slopes)
        arrays = q[:, :, 2:].transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        options = {"mask": lambda b, h, i, j: (j < i) & (j >> 1 != h), "q_offset": 0, "return_lse": True}
        return first, *attnloom.attention(*arrays, **options, layout="bshd")


def run_onnx(program, arrays):
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), arrays, strict=True)}
    return tuple(map(torch.from_numpy, session.run(None, feed)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.long
def test_onnx_runtime_runs_an_export_at_a_new_length():
    short, long = (tuple(x.detach() for x in operands(length)) for length in (19, 45))
    length = torch.export.Dim.DYNAMIC
    shapes = [{2: length}] * 3 + [None, {0: length}]
    program = torch.onnx.export(Variants().eval(), short, dynamic_shapes=shapes, optimize=False, verbose=False)
    assert_close(run_onnx(program, long), Variants()(*long))


def test_flops_are_counted_as_for_sdpa():
    q, k, v = normal(2, 9, 6, 8), normal(2, 13, 3, 8), normal(2, 13, 3, 5)
    shapes = (2, 6, 9, 8), (2, 6, 13, 8), (2, 6, 13, 5)
    with FlopCounterMode(display=False) as counter:
        out = attnloom.attention(q, k, v, layout="bshd")
        assert counter.get_total_flops() == sdpa_flop_count(*shapes)
        out.sum().backward()
    assert counter.get_total_flops() == sdpa_flop_count(*shapes) + sdpa_backward_flop_count((2, 6, 9, 5), *shapes)
