"""The ways from torch to a kernel. Each wraps `attend(namespace of arrays) -> (out, lse)`, and must change nothing."""

from types import SimpleNamespace

import torch

import attnloom
from attnloom import masks


def _compiled(attend):
    torch.compiler.reset()
    return torch.compile(attend, backend="aot_eager", fullgraph=True)


def _exported(attend):
    class Model(torch.nn.Module):
        def forward(self, arrays):
            return attend(SimpleNamespace(**arrays))

    def run(a):
        examples = {name: x.detach() for name, x in vars(a).items()}  # as for inference, and then trained all the same
        return torch.export.export(Model(), (examples,)).module()(vars(a))

    return run


class _ThroughVjp(torch.autograd.Function):
    """Hands autograd the gradients that torch.func finds."""

    @staticmethod
    def forward(ctx, function, *arrays):
        with torch.enable_grad():
            results, ctx.pull_back = torch.func.vjp(function, *(x.detach() for x in arrays))
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx, *cotangents):
        return None, *ctx.pull_back(cotangents)


def _transformed(attend):
    def run(a):
        floats = {name: x for name, x in vars(a).items() if x.is_floating_point()}

        def function(*values):
            return attend(SimpleNamespace(**vars(a) | dict(zip(floats, values, strict=True))))

        return _ThroughVjp.apply(function, *floats.values())

    return run


WRAPPERS = {"compiled": _compiled, "exported": _exported, "func": _transformed}
ROUTES = ["eager", "frozen", *WRAPPERS]


def by_route(route, options, backend):
    def attend(a):
        given = options(a, torch)
        if route == "frozen" and "mask" in given:
            given["mask"] = masks.Mask(given["mask"]).frozen()
        return attnloom.attention(a.q, a.k, a.v, **given, return_lse=True, backend=backend)

    return WRAPPERS[route](attend) if route in WRAPPERS else attend
