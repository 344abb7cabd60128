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

    def mask(b, h, i, j):
        parts = torch.tensor([j, j, j]) * torch.tensor([1, 2, 4])
        parts[i % 3] = torch.as_tensor(j).data
        return parts.sum() <= i.new_tensor(3) * i

    wanted = dense(q, q, q, mask=lambda b, h, i, j: (8 - 2 ** (i % 3)) * j <= 3 * i)
    assert_same(Compiled(lambda: attnloom.attention(q, q, q, mask=mask))(), wanted, [q])
    with pytest.raises(Exception, match="`dropout`"):
        Compiled(lambda: attnloom.attention(q, q, q, mask=lambda b, h, i, j: torch.rand(()) < 0.5))()


def under_two_names(s, x):
    same = s
    s += 1
    return same * s


def through_views(s, x):
    first, second = x[0], x[1]
    first += s
    x.view(2, -1).t()[1].mul_(2)
    return first * second + x @ x


def in_parts(s, x):
    x[1:3] = s
    x[-1] += 1
    x[[0, 4]] *= s
    x[x > 1] = 0.5
    return x @ x


def on_the_data(s, x):
    steps = s * 3
    steps.data.round_()
    return steps * s


def on_copies(s, x):
    for copy in s.clone(), s.new_tensor(s), s + 0:
        copy += 1
    return s


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("change", [under_two_names, through_views, in_parts, on_the_data, on_copies])
def test_changes_in_place(change):
    """The reference takes one pair at a time, and keeps what autograd saves from those changes."""
    q, spots = normal(1, 1, 3, 8), normal(3, 6)

    def pairwise(s, b, h, i, j):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            return torch.stack([change(x + 0, spots[n % 3] + 0) for n, x in enumerate(s.flatten())]).view_as(s)

    got = attnloom.attention(q, q, q, score=lambda s, b, h, i, j: change(s, spots[j] + 0 * s), backend="portable")
    assert_same(got, dense(q, q, q, score=pairwise), (q, spots), 1e-4)


def test_augmented_assignment_binds_the_name_where_torch_would_refuse_it():
    def mask(b, h, i, j):
        gap = half = i
        gap -= j
        half /= 2
        return (gap >= 0) & (j >= half) & (i < 9)

    q = normal(1, 2, 13, 8)
    wanted = dense(q, q, q, mask=lambda b, h, i, j: (i >= j) & (j >= i / 2) & (i < 9))
    assert_same(attnloom.attention(q, q, q, mask=mask, backend="portable"), wanted, [q])


def test_a_change_under_another_name_raises_if_no_framework_is_known():
    def mask(b, h, i, j):
        first = i
        first -= 2
        return (first <= j) & (j <= i)

    with pytest.raises(attnloom.TraceError, match="under another name"):
        attnloom.masks.Mask(mask).frozen()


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


def test_a_cast_to_uint64_warns_and_runs():
    q = torch.randn(1, 1, 6, 4)
    with pytest.warns(UserWarning, match="no uint64"):
        found = attnloom.weights(q, q, mask=lambda b, h, i, j: j.to(torch.uint64) < 3)
    assert torch.equal(found[0, 0] > 0, (torch.arange(6) < 3).expand(6, 6))


def test_a_shape_counts_its_entries():
    q, spots = torch.randn(1, 1, 6, 4), torch.zeros(6, 2)
    found = attnloom.weights(q, q, mask=lambda b, h, i, j: j < spots[i].shape.numel())
    assert torch.equal(found[0, 0] > 0, (torch.arange(6) < 2).expand(6, 6))
