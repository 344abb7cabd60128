"""Which models can take attn_implementation="attnloom". The others are refused when they are loaded."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

from transformers import PreTrainedModel

from attnloom.errors import UnsupportedError
from attnloom.transformers import selection
from attnloom.transformers.wrapping import NAME, wrap


def install() -> None:
    wrap(PreTrainedModel, "get_correct_attn_implementation", _admit)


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
