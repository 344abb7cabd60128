"""Autograd in all its modes, torch.func, autocast, checkpointing, and tensors that have no memory of their own."""

import functools
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacrev, jvp, vjp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import attnloom
from attnloom import masks, scores
from attnloom.backends import portable
from attnloom.frontends.torch import operators
from tests import oracle
from tests.torch_frontend.support import Compiled, assert_same, gradients, opcheck, operands


def options(slopes, ids):
    return {
        "mask": lambda b, h, i, j: (ids[i] == ids[j]) & (j < i + b),
        "score": lambda s, b, h, i, j: 3 * torch.tanh(s / 3) + slopes[h] ** 2 * (j - i) / 9,
    }


def ours(q, k, v, slopes, ids):
    out, lse = attnloom.attention(q, k, v, **options(slopes, ids), sinks=slopes, return_lse=True)
    return out * lse[..., None]


def dense(q, k, v, slopes, ids):
    out, lse = oracle.attention(q, k, v, **options(slopes, ids), sinks=slopes)
    return out * lse[..., None]


def agree(transform, tolerance=1e-4):
    assert_close(transform(ours), transform(dense), atol=tolerance, rtol=tolerance)


def plain(length=10, dtype=torch.float32):
    return [x.detach() for x in operands(length, dtype)]


@pytest.mark.parametrize("has_captures", [False, True])
def test_opcheck(has_captures):
    q, k, v, slopes, ids = operands(10)
    sinks = slopes.detach().requires_grad_()
    opcheck(q, k, v, **(options(slopes, ids) | {"sinks": sinks} if has_captures else {}))


def test_grad_vmap_and_per_sample_gradients():
    q, k, v, slopes, ids = plain()
    many_q, many_slopes, many_ids = torch.randn(3, *q.shape), torch.randn(6, 3), torch.randint(3, (3, 10))
    agree(lambda f: grad(lambda *floats: f(*floats, ids).square().sum(), (0, 1, 2, 3))(q, k, v, slopes))
    agree(lambda f: vmap(f, (0, None, None, 1, 0))(many_q, k, v, many_slopes, many_ids))
    agree(lambda f: vmap(grad(lambda s, q, ids: f(q, k, v, s, ids).sum()), (None, 0, 0))(slopes, many_q, many_ids))
    agree(lambda f: grad(lambda s: vmap(f, (0, None, None, None, None))(many_q, k, v, s, ids).sum())(slopes))
    agree(lambda f: jacrev(lambda s: f(q, k, v, s, ids).sum((1, 2, 3)))(slopes))
    assert vmap(ours, (0, None, None, None, None))(many_q[:0], k, v, slopes, ids).shape == (0, *q.shape)


def test_first_derivatives_under_transforms_use_the_kernels():
    q, k, v, *_ = plain()
    got = vmap(grad(lambda q: attnloom.attention(q, k, v, backend="cpu").sum()))(q[None])
    assert_close(got[0], grad(lambda q: oracle.attention(q, k, v)[0].sum())(q))
    mapped = vmap(lambda q: attnloom.attention(q, k, v, backend="cpu"))(q.requires_grad_()[None])
    assert_same(mapped[0], oracle.attention(q, k, v)[0], [q])


def test_batched_cotangents():
    q, k, v, slopes, ids = operands(10)
    seeds = torch.randn(3, *q.shape)
    agree(lambda f: vmap(functools.partial(torch.autograd.grad, f(q, k, v, slopes, ids), (q, slopes)))(seeds))
    agree(lambda f: torch.autograd.grad(f(q, k, v, slopes, ids), (q, slopes), seeds, is_grads_batched=True))


def test_forward_mode():
    *floats, ids = plain()
    tangents = [torch.randn_like(x) for x in floats]
    agree(lambda f: jvp(lambda *floats: f(*floats, ids), tuple(floats), tuple(tangents)))

    def with_duals(f):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(*floats[:3], forward_ad.make_dual(floats[3], tangents[3]), ids))

    agree(with_duals)
    agree(lambda f: jvp(vjp(lambda *floats: f(*floats, ids), *floats)[1], (floats[0],), (tangents[0],)))


@pytest.mark.parametrize("api", ["func", "dual"])
def test_forward_mode_under_compile(api):
    q, k, v, *_ = plain()

    def tangent(q):
        if api == "func":
            return jvp(lambda q: attnloom.attention(q, k, v, mask=masks.causal()), (q,), (q.cos(),))[1]
        with forward_ad.dual_level():
            out = attnloom.attention(forward_ad.make_dual(q, q.cos()), k, v, mask=masks.causal())
            return forward_ad.unpack_dual(out).tangent

    assert_close(Compiled(tangent, dynamic=False)(q), tangent(q))


def test_a_compiled_call_keeps_the_tangents_that_it_is_given():
    q, k, v, *_ = plain()
    compiled = Compiled(lambda q: attnloom.attention(q, k, v), fullgraph=False)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(compiled(forward_ad.make_dual(q, q.cos()))).tangent
    assert_close(got, jvp(lambda q: attnloom.attention(q, k, v), (q,), (q.cos(),))[1])


@pytest.mark.parametrize("route", ["backward", "grad", "compiled"])
def test_a_loss_that_stops_the_tangent_needs_only_the_kernels(route):
    q, k, v, slopes, ids = operands(10)

    def loss(f, q, slopes):
        out, tangent = jvp(
            lambda t: f(q * t, k + t, v * t, slopes * t, ids), (torch.tensor(0.7),), (torch.tensor(1.0),)
        )
        return (out - tangent.detach()).square().sum()

    wanted = torch.autograd.grad(loss(dense, q, slopes), (q, slopes))
    with mock.patch.object(portable, "prepare", side_effect=AssertionError):
        if route == "grad":
            got = grad(loss, (1, 2))(ours, q, slopes)
        else:
            got = torch.autograd.grad((Compiled(loss) if route == "compiled" else loss)(ours, q, slopes), (q, slopes))
    assert_close(got, wanted, atol=1e-4, rtol=1e-4)


def test_tangents_have_derivatives_and_batches():
    *floats, ids = operands(10)
    q, k, v, slopes = floats

    def tangent(f, q, slopes):
        return jvp(lambda q, slopes: f(q, k, v, slopes, ids), (q, slopes), (q.cos(), slopes.sin()))[1]

    agree(lambda f: torch.autograd.grad(tangent(f, q, slopes).square().mean(), floats))
    agree(lambda f: jvp(lambda s: tangent(f, q, s), (slopes,), (slopes.cos(),)), tolerance=1e-3)
    agree(lambda f: torch.func.jacfwd(lambda s: f(q, k, v, s, ids))(slopes))
    vectorised = {"strategy": "forward-mode", "vectorize": True}
    agree(lambda f: torch.autograd.functional.jacobian(lambda s: f(q, k, v, s, ids), slopes, **vectorised))
    many = torch.stack([q, -q])
    agree(lambda f: jvp(vmap(lambda q: f(q, k, v, slopes, ids)), (many,), (many.cos(),)))


def test_grad_under_compile():
    q, k, v, slopes, ids = plain()
    function = vmap(grad(lambda q, slopes: ours(q, k, v, slopes, ids).sum(), (0, 1)), (0, None))
    many_q = torch.randn(3, *q.shape)
    assert_close(Compiled(function, dynamic=False)(many_q, slopes), function(many_q, slopes))


def test_second_and_third_derivatives():
    *floats, ids = operands(10)

    def penalised(f, order):
        value = f(*floats, ids).square().mean()
        for _ in range(order - 1):
            value = sum(x.square().sum() for x in torch.autograd.grad(value, floats, create_graph=True))
        return torch.autograd.grad(value, floats)

    agree(lambda f: penalised(f, 2))
    agree(lambda f: penalised(f, 3), tolerance=1e-3)
    q, k, v, slopes = (x.detach() for x in floats)
    agree(lambda f: hessian(lambda s: f(q, k, v, s, ids).square().mean())(slopes))
    agree(lambda f: jacrev(grad(lambda s: f(q, k, v, s, ids).square().mean()))(slopes))


def test_gradcheck_with_empty_rows_and_dropout():
    q, k, v = (torch.randn(1, 1, 4, 2, dtype=torch.float64, requires_grad=True) for _ in range(3))

    def function(q, k, v):
        return attnloom.attention(q, k, v, mask=masks.band(None, -1), score=scores.softcap(2.0), dropout=0.3, seed=5)

    assert torch.autograd.gradcheck(function, (q, k, v), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (q, k, v), check_fwd_over_rev=True, fast_mode=True)


def test_a_named_back_end_refuses_what_it_lacks():
    q, k, v, *_ = operands(10)
    (d_q,) = torch.autograd.grad(attnloom.attention(q, k, v, backend="cpu").sum(), q, create_graph=True)
    with pytest.raises(attnloom.UnsupportedError, match="only first derivatives"):
        d_q.sum().backward()


@pytest.mark.parametrize("route", ["eager", "compiled", "exported"])
def test_autocast_rounds_q_k_and_v_but_no_capture(route):
    q, k, v, slopes, ids = arrays = operands(10)

    def function(q, k, v, slopes, ids):
        return attnloom.attention(q, k, v, **options(slopes, ids))

    expected = function(q.bfloat16(), k.bfloat16(), v.bfloat16(), slopes, ids)
    if route != "eager":
        function = Compiled(function) if route == "compiled" else make_fx(function)(*plain())
    with torch.autocast("cpu", torch.bfloat16):
        got = function(q, k, v.bfloat16(), slopes, ids)
        assert attnloom.attention(q.double(), k.double(), v.double()).dtype == torch.float64
    assert torch.equal(got, expected)
    assert_close(gradients(got, arrays), gradients(expected, arrays), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "selective", "offloaded"])
def test_activation_checkpointing(kind):
    def step(q, k, v, slopes, ids):
        return attnloom.attention(q * 2, k, v, **options(slopes, ids), dropout=0.2).sin()

    def offloaded(*arrays):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
        ):
            return step(*arrays)

    settings = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        settings["context_fn"] = lambda: create_selective_checkpoint_contexts([operators.attention])
    results = []
    for run in step, offloaded if kind == "offloaded" else lambda *arrays: checkpoint(step, *arrays, **settings):
        torch.manual_seed(0)
        arrays = operands(10)
        run(*arrays).sum().backward()
        results.append([x.grad for x in arrays[:4]])
    assert_close(*results)


def test_backward_uses_the_forward_values_of_captures():
    q, k, v, slopes, ids = operands(10)
    expected = gradients(dense(q, k, v, slopes, ids), (q, k, v))
    outs = ours(q, k, v, slopes, ids), make_fx(ours)(*plain())(q, k, v, slopes, ids)
    ids.zero_()
    for out in outs:
        assert_close(gradients(out, (q, k, v)), expected, atol=1e-4, rtol=1e-4)


def test_a_capture_too_large_to_copy_must_not_change():
    q, bias = torch.randn(1, 1, 1100, 8, requires_grad=True), torch.zeros(1100, 1100)
    out = attnloom.attention(q, q, q, score=scores.bias(bias))
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_memory(kind):
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        arrays = operands(10)
        out = ours(*arrays)
        assert out.shape == arrays[0].shape
        assert [x.shape for x in gradients(out, arrays)] == [x.shape for x in arrays[:4]]
        with pytest.raises(ValueError, match="same length"):
            attnloom.attention(arrays[0], arrays[1], arrays[2][:, :, 1:])


def test_subclasses():
    class Tagged(torch.Tensor):
        pass

    q, k, v, slopes, ids = arrays = operands(10)
    assert_same(ours(q.as_subclass(Tagged), k, v, slopes, ids).as_subclass(torch.Tensor), dense(*arrays), arrays, 1e-4)
    q, k, v, slopes, ids = plain()
    pair = attnloom.attention(q, TwoTensor(k, -k), v, **options(slopes, ids))
    assert_close((pair.a, pair.b), tuple(attnloom.attention(q, x, v, **options(slopes, ids)) for x in (k, -k)))


def test_functionalize():
    arrays = plain()
    assert torch.equal(torch.func.functionalize(ours)(*arrays), ours(*arrays))
