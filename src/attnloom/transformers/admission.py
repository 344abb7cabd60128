"""What attn_implementation="attnloom" refuses: some models at load, and functions among a call's keywords."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

from transformers import GenerationMixin, PreTrainedModel

from attnloom.errors import UnsupportedError
from attnloom.transformers import selection
from attnloom.transformers.wrapping import NAME, wrap

STRAY = ("mask", "mask_mod", "score", "score_mod")


def install() -> None:
    wrap(GenerationMixin, "_validate_model_kwargs", _check_generation)
    wrap(PreTrainedModel, "get_correct_attn_implementation", _admit)


def refuse_functions(keywords: dict[str, Any]) -> None:
    for name in STRAY:
        if callable(given := keywords.get(name)) or (isinstance(given, list | tuple) and any(map(callable, given))):
            raise TypeError(
                f"A model's call takes no `{name}`. "
                f"Give it once, with attnloom.transformers.customize(model, {name.removesuffix('_mod')}=...)."
            )


def _check_generation(original: Any, model: Any, model_kwargs: dict[str, Any]) -> Any:
    if model.config._attn_implementation == NAME:
        refuse_functions(model_kwargs)
        if callable(model_kwargs.get("attention_mask")):
            raise TypeError(
                "generate extends its attention_mask at each step, so that must be a [batch, token] tensor. "
                "Give the mask once, with attnloom.transformers.customize(model, mask=...)."
            )
    return original(model, model_kwargs)


def _admit(original: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    if (name := original(model, *args, **kwargs)) != NAME:
        return name
    kind = type(model)
    # transformers judges by the text of the class's file, which says little about a user's subclass.
    if kind.__module__.startswith("transformers") and not kind._can_set_attn_implementation():
        _refuse(kind.__name__)
    source = sys.modules.get(kind.__module__)
    for label, classes in getattr(source, "__dict__", {}).items():
        if label.endswith("_ATTENTION_CLASSES") and isinstance(classes, dict) and "eager" in classes:
            classes.setdefault(NAME, functools.partial(_refuse, classes["eager"].__name__))
    selection.prepare(source)
    return name


def _refuse(name: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise UnsupportedError(
        f"{name} computes attention by itself, not through transformers' attention interface, so it cannot take "
        f'attn_implementation="{NAME}". Load it with "eager", or with "sdpa" under attnloom.compat.replace_sdpa. If it '
        f'is one part of a model, name the others alone: attn_implementation={{"text_config": "{NAME}"}}.'
    )
