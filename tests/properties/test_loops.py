"""Reductions that run as loops, on every back end."""

import torch

from attnloom.expr.nodes import Op
from attnloom.expr.values import reduced
from tests.conformance.cases import F16, F32
from tests.properties.test_back_ends import compare
from tests.properties.test_values import slow_to_interpret


@slow_to_interpret
def test_loops_whose_extent_is_a_size(torch_target):
    dtype = F16 if torch_target.backend == "hopper" else F32
    torch.manual_seed(0)
    arrays = {name: torch.randn(1, 2, 24, 64).to(dtype) for name in "qkv"} | {"lists": torch.randint(-1, 6, (24, 5))}

    def options(a):
        def mask(b, h, i, j):
            step = i.recorder.along(a.lists, 1)
            return reduced(Op.OR, a.lists[i, step] == j // 4, step)

        def score(s, b, h, i, j):
            step = i.recorder.along(a.lists, 1)
            largest = reduced(Op.MAX, s * (a.lists[j, step] % 3), step)
            return reduced(Op.ADD, torch.tanh(largest + a.lists[i, step] / 9), step)

        return {"mask": mask, "score": score}

    def reference(a):
        def score(s, b, h, i, j):
            largest = (s[..., None] * (a.lists[j] % 3)).amax(-1, keepdim=True)
            return torch.tanh(largest + a.lists[i].to(s.dtype) / 9).sum(-1)

        return {"mask": lambda b, h, i, j: (a.lists[i] == (j // 4)[..., None]).any(-1), "score": score}

    compare(
        torch_target, {name: x.to(torch_target.device) for name, x in arrays.items()}, options, reference, dtype, ""
    )
