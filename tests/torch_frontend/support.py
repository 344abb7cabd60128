"""What the tests of the torch front end share."""

import torch
from torch.testing import assert_close

from attnloom.call.parsing import parse
from attnloom.call.stored import Stored
from attnloom.frontends.torch import FRONTEND, operators
from tests import oracle


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def operands(length, dtype=torch.float32):
    """q, k, v, a float per head and a document id per token. Sizes differ, or a graph would tie them together."""
    q, k, v = (normal(2, heads, length, 8, dtype=dtype) for heads in (6, 3, 3))
    return q, k, v, normal(6, dtype=dtype), torch.arange(length) // 7


def dense(q, k, v, **options):
    return oracle.attention(q, k, v, **options)[0]


def gradients(out, leaves):
    leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
    seed = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
    return torch.autograd.grad(out, leaves, seed, materialize_grads=True)


def assert_same(got, expected, leaves, tolerance=2e-5):
    """In value, and in the gradients to those of `leaves` that have one."""
    assert_close(got, expected, atol=tolerance, rtol=tolerance)
    assert_close(gradients(got, leaves), gradients(expected, leaves), atol=5 * tolerance, rtol=5 * tolerance)


def operator_arguments(q, k, v, **options):
    call, inputs = parse(FRONTEND, q, k, v, **options)
    stored = Stored.of(call)
    return q, k, v, inputs.sinks, list(inputs.captures), stored.integers, stored.text


def opcheck(q, k, v, **options):
    args = operator_arguments(q, k, v, **options)
    assert set(torch.library.opcheck(operators.attention, args).values()) == {"SUCCESS"}
    out, lse, error = operators.attention(*args)
    wanted = [x is not None and x.requires_grad for x in (args[3], *args[4])]
    backward_args = out, lse, out, lse, error, wanted, *args
    backward_args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, backward_args)
    torch.library.opcheck(operators.attention_backward, backward_args, test_utils=("test_schema", "test_faketensor"))


class Compiled:
    """A function under torch.compile, with the graphs that Dynamo has made of it."""

    def __init__(self, function, backend="aot_eager", fullgraph=True, dynamic=True):
        torch.compiler.reset()
        self.graphs = []

        def counting(graph, inputs):
            self.graphs.append(graph)
            return torch._dynamo.lookup_backend(backend)(graph, inputs)

        self.function = torch.compile(function, backend=counting, fullgraph=fullgraph, dynamic=dynamic)

    def __call__(self, *args, **kwargs):
        return self.function(*args, **kwargs)
