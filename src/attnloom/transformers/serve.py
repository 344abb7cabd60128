"""`python -m attnloom.transformers.serve` is `transformers serve` with attn_implementation="attnloom".

The server runs models in processes of its own, which import this module again. They would skip one named `__main__`.
"""

from __future__ import annotations

import copy
import sys
from typing import Any

from transformers.cli.serving import model_manager
from transformers.cli.transformers import app

from attnloom.transformers.wrapping import NAME, wrap


def _validate(original: Any, loader: Any) -> None:
    """The server has a list of names of its own."""
    if loader.attn_implementation == NAME:
        loader = copy.copy(loader)
        loader.attn_implementation = None
    original(loader)


wrap(getattr(model_manager, "ModelLoader", model_manager.ModelManager), "_validate_args", _validate)  # 5.17 has none

if __name__ == "__main__":
    app(["serve", "--attn-implementation", NAME, *sys.argv[1:]])
