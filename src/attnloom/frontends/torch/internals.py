"""What we need of torch and it offers under no public name. Each is tested, so a release that moves one is noticed."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import _functorch
from torch._functorch import pyfunctorch
from torch.autograd import forward_ad

from attnloom.errors import UnsupportedError

is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active  # torch.func's grad, vmap or jvp
is_autocasting: Callable[[], bool] = torch._C._is_any_autocast_enabled
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_jit_tracing: Callable[[], bool] = torch._C._is_tracing
has_storage: Callable[[torch.Tensor], bool] = torch._C._has_storage
below_autograd: Callable[[], Any] = torch._C._AutoDispatchBelowAutograd
# Inductor's own code calls these. They skip the dispatcher, which would be a quarter of a small call's time.
empty_on_cpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_on_current_gpu: Callable[..., torch.Tensor] = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms


def unbound_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` outside torch.func. It skips binding the arguments to a signature, which takes 15 us."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc,no-any-return]


def is_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_taking_gradient() -> bool:
    """Whether torch.func's grad or vjp is among the transforms."""
    return any(x.key() == _functorch.TransformType.Grad for x in _functorch.get_interpreter_stack() or ())


def forward_levels() -> int:
    """How many of the transforms are torch.func's jvp."""
    return sum(x.key() == _functorch.TransformType.Jvp for x in _functorch.get_interpreter_stack() or ())


def is_only_jvp() -> bool:
    """Whether torch.func's jvp is the one transform, and nothing records it."""
    stack = _functorch.get_interpreter_stack() or ()
    return len(stack) == 1 and stack[0].key() == _functorch.TransformType.Jvp and not dispatch_modes()


def beneath_transform() -> Any:
    """A context in which the innermost transform is off."""
    return pyfunctorch.retrieve_current_functorch_interpreter().lower()


def split_dual(array: torch.Tensor | None) -> tuple[Any, torch.Tensor | None]:
    """The primal and the tangent that the innermost jvp has wrapped."""
    level = _functorch.current_level()
    if array is None or _functorch.maybe_get_level(array) != level:
        return array, None
    primal, tangent = _functorch._unwrap_for_grad(array, level), forward_ad.unpack_dual(array).tangent
    tangent = None if tangent is None else _functorch._unwrap_for_grad(tangent, level)
    return primal, None if is_symbolic_zero(tangent) else tangent


def joined_dual(primal: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    level = _functorch.current_level()
    return torch._make_dual(_functorch._wrap_for_grad(primal, level), _functorch._wrap_for_grad(tangent, level), 0)


@contextlib.contextmanager
def known_forward_mode() -> Iterator[None]:
    """A captured graph enters forward mode without telling Python, and so `is_forward_mode`."""
    before, forward_ad._current_level = forward_ad._current_level, 0
    try:
        yield
    finally:
        forward_ad._current_level = before


def compiles_duals() -> bool:
    """Whether the frame that Dynamo is tracing was entered in forward mode. Graphs drop their inputs' tangents."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return getattr(InstructionTranslator.current_tx().output, "dual_level", 0) >= 0


def is_batched_cotangent(array: torch.Tensor | None) -> bool:
    """From `autograd.grad(is_grads_batched=True)`, whose own kind of vmap takes no rule from an operator."""
    return array is not None and _functorch.is_legacy_batchedtensor(array)


def unbatch(cotangent: torch.Tensor) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
    """A batched cotangent with its batch as the first axis, and the function that hides such an axis again."""
    for level in range(1, 64):
        if not is_batched_cotangent(stacked := torch._remove_batch_dim(cotangent, level, 1, 0)):
            return stacked, functools.partial(torch._add_batch_dim, batch_dim=0, level=level)
    raise UnsupportedError("is_grads_batched cannot be nested around attention. Use torch.func.vmap.")


def is_symbolic_zero(array: torch.Tensor | None) -> bool:
    """Autograd's zeros that have no memory."""
    return array is not None and array._is_zerotensor()


def example_size(size: int | torch.SymInt) -> int:
    """The value that a size had when it was traced, or 1 if it depends on data. The graph stays valid for others."""
    return size if isinstance(size, int) else size.node.hint or 1


def ragged_axis(nested: Any) -> int:
    return nested._ragged_idx  # type: ignore[no-any-return]


def known_extremes(nested: Any) -> dict[str, Any]:
    """The least and greatest length of a jagged tensor, where it has them. To find them again waits for the device."""
    return {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}


class DynamoHooks(NamedTuple):
    """Functions that Dynamo treats specially."""

    replace: Callable[..., Any]  # (wrap, body): captures `body` as a graph, and later calls `wrap(graph)` in its place
    permit: Callable[..., Any]  # (function, *args): a call that may have side effects inside such a body
    configure: Callable[..., Any]  # (**settings): a context in which it traces with these settings


def dynamo_hooks() -> DynamoHooks | None:
    """None if this release lacks one."""
    try:
        from torch._dynamo import decorators, utils
        from torch._higher_order_ops import wrap

        if "specialize_float" not in decorators._allowed_config_patches:
            decorators._allowed_config_patches += ("specialize_float",)  # type: ignore[assignment]
        permit = utils._disable_side_effect_safety_checks_for_current_subtracer
        return DynamoHooks(wrap.dynamo_bypassing_wrapper, permit, decorators.patch_dynamo_config)
    except (ImportError, AttributeError):
        return None


def let_dynamo_invert(kind: type) -> None:
    """Dynamo follows `&` and `|` into a class's methods, but breaks the graph at `~`. Other classes are unaffected."""

    def call_invert(self: Any, translator: Any, operand: Any) -> Any:
        is_ours = isinstance(getattr(operand, "value", None), kind)
        return operand.call_method(translator, "__invert__", [], {}) if is_ours else None

    builtins = getattr(sys.modules.get("torch._dynamo.variables"), "BuiltinVariable", None)
    if builtins is not None and not hasattr(builtins, "call_invert"):
        builtins.call_invert = call_invert
