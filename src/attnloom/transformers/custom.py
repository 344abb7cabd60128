"""`customize`: a mask and score of the user's in a model's self-attention."""

from __future__ import annotations

import dataclasses
import inspect
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from attnloom.compat.sdpa import check_functions, listed
from attnloom.errors import UnsupportedError
from attnloom.expr.tracing import Function
from attnloom.transformers.wrapping import NAME

Model = TypeVar("Model", bound=nn.Module)

_CROSS = re.compile(r"cross|encoder_attn|encoder_decoder|encdec", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, eq=False)
class Custom:
    """What `customize` leaves on an attention module. Being no module, it adds nothing to the state dict."""

    mask: Function | None
    scores: tuple[Function, ...]


def custom_of(module: Any) -> Custom | None:
    return None if module is None else module.__dict__.get("attnloom_custom")


def customize(
    model: Model,
    *,
    mask: Function | None = None,
    score: Function | Sequence[Function] | None = None,
    layers: int | Iterable[int] | None = None,
) -> Model:
    """Give the self-attention of a model's decoder, or of a lone encoder, a mask and score of your own.

    Positions count from a document's first real token. The change lasts through training, checkpointing and
    `generate`, and is not saved with the weights. A model that was loaded with another implementation is switched.

    Args:
        model: A transformers model, which is changed in place and returned.
        mask: Takes the place of the model's own pattern, causality included. Padding and packing still apply. `None`
            restores the model's own.
        score: A function or a list of them, applied after the model's own. `None` leaves only those.
        layers: The numbers of the layers to change, from 0, or negative from the end; all by default.
    """
    check_functions(mask, score)
    scores = listed(score)
    stack = _stack(model)
    modules = _chosen(_self_attention(stack), layers, type(stack).__name__)
    custom = None if mask is None and not scores else Custom(mask, scores)
    if custom is not None and stack.config._attn_implementation != NAME:
        stack.set_attn_implementation(NAME)
    for module in modules:
        if "attnloom_custom" not in vars(module):
            module.register_forward_pre_hook(_warn_if_bypassed)
        module.attnloom_custom = custom  # type: ignore[assignment]
    return model


def _stack(model: Any) -> Any:
    if not hasattr(model, "get_decoder"):
        raise TypeError(
            f"model must be a transformers model, but is a {type(model).__name__}. "
            "For one that calls torch's SDPA, use attnloom.compat.replace_sdpa."
        )
    stack = model.get_decoder()
    return stack if hasattr(stack, "set_attn_implementation") else model  # some call their head a decoder


def _self_attention(stack: nn.Module) -> dict[int, list[nn.Module]]:
    """The modules that call the attention interface, by the number of their layer."""
    found: dict[int, list[nn.Module]] = {}
    stages = set()
    for path, module in stack.named_modules():
        is_cross = _CROSS.search(f"{path} {type(module).__name__}") or getattr(module, "is_cross_attention", False)
        if not is_cross and (number := re.search(r"(?:^|\.)(\d+)\.", f"{path}.")) and _calls_interface(type(module)):
            found.setdefault(int(number[1]), []).append(module)
            stages.add(path[: number.start()])
    if not found:
        raise UnsupportedError(
            f"{type(stack).__name__} has no layers whose self-attention goes through transformers' attention "
            "interface. If it calls torch's SDPA, use attnloom.compat.replace_sdpa."
        )
    if len(stages) > 1:
        raise UnsupportedError(
            f"{type(stack).__name__} has several stacks of layers: {', '.join(sorted(stages))}. Pass the part you mean."
        )
    return found


def _calls_interface(kind: type) -> bool:
    if issubclass(kind, PreTrainedModel):  # it checks an implementation's name there
        return False
    methods = (inspect.unwrap(x) for base in kind.__mro__[:-2] for x in vars(base).values() if inspect.isfunction(x))
    return any("ALL_ATTENTION_FUNCTIONS" in x.__code__.co_names for x in methods if inspect.isfunction(x))


def _chosen(found: dict[int, list[nn.Module]], layers: int | Iterable[int] | None, name: str) -> list[nn.Module]:
    modules = []
    for number in found if layers is None else layers if isinstance(layers, Iterable) else [layers]:
        if (place := number + max(found) + 1 if number < 0 else number) not in found:
            raise IndexError(f"layers has {number}, but the layers of {name} that have attention are {[*found]}.")
        modules += found[place]
    return modules


def _warn_if_bypassed(module: Any, args: Any) -> None:
    config = getattr(module, "config", None)
    if config is not None and config._attn_implementation != NAME and module.attnloom_custom is not None:
        warnings.warn(
            f'attn_implementation="{config._attn_implementation}" leaves out the mask and score that customize gave. '
            f'Call set_attn_implementation("{NAME}").',
            stacklevel=1,
        )
