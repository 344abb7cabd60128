"""Importing this package lets Hugging Face models take `attn_implementation="attnloom"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from attnloom.transformers import admission, batching, rule
from attnloom.transformers.custom import customize
from attnloom.transformers.layer import attend
from attnloom.transformers.wrapping import NAME

__all__ = ["customize"]

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, rule.make_rule)
for _part in admission, batching, rule:
    _part.install()
