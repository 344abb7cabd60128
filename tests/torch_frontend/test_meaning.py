"""What a function means does not depend on how torch runs the call."""

import pytest
import torch
import torch.nn.functional as F

import attnloom
from tests.properties.test_values import RoundThrough, reverse
from tests.torch_frontend.support import Compiled, assert_same, dense, normal

LAYER = torch.nn.Linear(10, 1)
EDGES = torch.tensor([2, 5, 11])


def score_of(bias, spots):
    def score(s, b, h, i, j):
        with torch.no_grad():
            gate = torch.sigmoid(bias[j] + s)
        own = RoundThrough.apply(bias[i], 0.5)[0] * j / 9 + (j + 256.0).bfloat16().float() / 99
        return reverse(s) * gate + own + LAYER(spots[i] - spots[j]).squeeze(-1) + torch.bucketize(i - j, EDGES)

    return score


def model(q, bias, spots):
    return attnloom.attention(q, q, q, score=score_of(bias, spots), backend="portable")


def arguments():
    return normal(1, 2, 13, 8), normal(13), normal(13, 10)


def wanted(q, bias, spots):
    return dense(q, q, q, score=score_of(bias, spots))


@pytest.mark.parametrize("runner", [lambda f: f, Compiled], ids=["eager", "compiled"])
def test_gradients_follow_the_function(runner):
    args = arguments()
    assert_same(runner(model)(*args), wanted(*args), (*args, LAYER.weight))


def test_under_torch_func():
    q = normal(1, 2, 13, 8).detach()

    def loss(attend, q):
        return attend(q, q, q, score=lambda s, b, h, i, j: reverse(s) + F.softsign(s)).square().sum()

    got, expected = (torch.func.grad(loss, 1)(attend, q) for attend in (attnloom.attention, dense))
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_constructors_and_draws_under_compile():
    q = normal(1, 2, 13, 8)
    mask = lambda b, h, i, j: torch.tensor([1, 2]).sum() * torch.as_tensor(j) <= i.new_tensor(3) * i  # noqa: E731
    assert_same(Compiled(lambda: attnloom.attention(q, q, q, mask=mask))(), dense(q, q, q, mask=mask), [q])
    with pytest.raises(Exception, match="`dropout`"):
        Compiled(lambda: attnloom.attention(q, q, q, mask=lambda b, h, i, j: torch.rand(()) < 0.5))()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.1, 0.1)


def test_a_backward_that_cannot_be_honoured_warns():
    q = normal(1, 2, 13, 8)
    with pytest.warns(UserWarning, match="`Clipped` cannot run in a kernel.*not linear"):
        got = attnloom.attention(q, q, q, score=lambda s, *_: Clipped.apply(s), backend="portable")
    assert_same(got, dense(q, q, q, score=lambda s, *_: s * 2), [q])
    assert "apply" not in vars(torch.autograd.function._SingleLevelFunction)
