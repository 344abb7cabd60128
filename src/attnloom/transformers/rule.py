"""What a model gets in place of a `[batch, 1, query, key]` tensor, and hands to each of its layers."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from attnloom import masks
from attnloom.errors import UnsupportedError
from attnloom.expr.tracing import Function, index
from attnloom.transformers.wrapping import NAME, wrap

# These test `isinstance(mask, Tensor)`, and would pass over a Rule.
_NEED_A_TENSOR = ("deepseek_v4", "weathernext2")


class Tokens(NamedTuple):
    """Where a call's queries and keys lie in their rows, and which of them belong together."""

    q_first: int | Tensor = 0
    kv_first: int | Tensor = 0
    padding: Tensor | None = None  # [batch, position], True where real; it may stop at the last query
    documents: Tensor | None = None  # [batch, position], for packed rows


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A mask, and what `customize` needs to replace it. If a model computes with it, it becomes a tensor."""

    mask: masks.Mask | None
    tokens: Tokens
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    offsets: tuple[Any, Any] | None = None  # for a mask of the user's; the model's own adds them by itself
    pattern: Function | None = None  # the model's own, without the padding
    derived: dict[Any, Any] = dataclasses.field(default_factory=dict)  # what the layers of one pass share

    ndim = 4

    def dim(self) -> int:
        return self.ndim

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def contiguous(self) -> Rule:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Rule:
        """A model that is spread over devices sends each layer's arguments to that layer's."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.tensor().to(*args, **kwargs)  # type: ignore[return-value]
        if (like.dtype, like.device) == (self.dtype, self.device):
            return self
        mask, frozen = self.mask, getattr(self.mask, "_function", None)
        if like.device != self.device and isinstance(frozen, masks.Frozen):
            arrays = tuple(x.to(like.device) for x in frozen.traced.arrays)
            mask = masks.Mask(masks.Frozen(frozen.traced._replace(arrays=arrays), frozen.name))
        tokens = Tokens._make(x.to(like.device) if isinstance(x, Tensor) else x for x in self.tokens)
        pattern = self.pattern if like.device == self.device else None
        return Rule(mask, tokens, self.shape, like.dtype, like.device, self.offsets, pattern)

    def __getitem__(self, key: Any) -> Any:
        """Models trim a mask to its own size, and Gemma 4 keeps only the last queries. Neither needs the tensor."""
        parts = list(key) if isinstance(key, tuple) else [key]
        if parts and parts[0] is ...:
            parts[:1] = [slice(None)] * (self.ndim + 1 - len(parts))
        if len(parts) != self.ndim or not all(map(_runs_to_the_end, parts, self.shape)):
            return self.tensor()[key]
        batch, head, query, kv = (part.start or 0 for part in parts)
        if batch or head or kv or query > 0 or (query and self.pattern is None):
            return self.tensor()[key]
        if not query or -query >= self.shape[2] or self.pattern is None:
            return self
        tokens = self.tokens._replace(q_first=self.tokens.q_first + self.shape[2] + query)
        return _rule(self.pattern, tokens, (self.shape[0], 1, -query, self.shape[3]), self.dtype, self.device)

    def tensor(self) -> Tensor:
        """0 where visible, and the least number elsewhere. The layers share it, as they do under "eager"."""
        if "tensor" not in self.derived:
            b, h, q_idx, kv_idx = (torch.arange(size, device=self.device) for size in self.shape)
            q_first, kv_first = self.offsets or (0, 0)
            positions = q_idx[:, None] + q_first, kv_idx + kv_first
            visible = True if self.mask is None else self.mask(b[:, None, None, None], h[:, None, None], *positions)
            hidden = ~torch.as_tensor(visible, device=self.device)
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self.derived["tensor"] = zeros.masked_fill_(hidden, torch.finfo(self.dtype).min)
        return self.derived["tensor"]  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return Rule, (self.mask, self.tokens, self.shape, self.dtype, self.device, self.offsets)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"The attention mask has no `{name}`.")
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Rule, Rule.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)


def _runs_to_the_end(part: Any, size: int) -> bool:
    return isinstance(part, slice) and part.step is None and (part.stop is None or part.stop >= size)


def _on_the_tensor(name: str) -> Any:
    return lambda rule, *args: getattr(rule.tensor(), name)(*args)


for _name in "add radd sub rsub mul rmul truediv neg lt le gt ge eq ne".split():  # noqa: SIM905
    setattr(Rule, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def make_rule(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Function,
    q_offset: int | Tensor | Tokens = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | Rule | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any = None,
    **others: Any,
) -> Any:
    """The function of transformers' mask interface."""
    if isinstance(attention_mask, Rule):
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(f"attention_mask must have 2 or 4 axes, but has shape {tuple(attention_mask.shape)}.")
    q_offset, documents = (q_offset.q_first, q_offset.documents) if isinstance(q_offset, Tokens) else (q_offset, None)
    if getattr(config, "model_type", None) in _NEED_A_TENSOR:
        given = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
        return masking_utils.eager_mask(*given, dtype=dtype, device=device, **others)  # type: ignore[arg-type]
    q_first, kv_first = _snapshot(q_offset), _snapshot(kv_offset)
    padding = None if attention_mask is None or _hides_nothing(attention_mask, kv_first, kv_length) else attention_mask
    tokens = Tokens(q_first, kv_first, None if padding is None else padding.bool(), documents)
    return _rule(mask_function, tokens, (batch_size, 1, q_length, kv_length), dtype, torch.device(device))


def _rule(pattern: Function, tokens: Tokens, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Rule:
    q_first, kv_first, padding, _ = tokens
    is_real = None if padding is None else for_each_token(padding, kv_first, shape[3])

    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        by_model = pattern(b, h, index(q_idx) + q_first, index(kv_idx) + kv_first)
        return by_model if is_real is None else by_model & is_real[b if is_real.shape[0] > 1 else 0, index(kv_idx)]

    is_open = is_real is None and _shows_all(pattern, q_first, kv_first, shape[3])
    mask = None if is_open else shared(masks.Mask(visible))
    if type(kv_first) is int and not kv_first:  # compiled steps need a shape that does not grow
        tokens = tokens._replace(padding=is_real)
    return Rule(mask, tokens, torch.Size(shape), dtype, device, pattern=pattern)


def _snapshot(offset: int | Tensor) -> int | Tensor:
    """A static cache advances its offset in place, before the layers read it."""
    return offset.clone() if isinstance(offset, Tensor) else offset


def shared(mask: masks.Mask) -> masks.Mask:
    """Frozen, a mask is traced once and scheduled once for all the layers."""
    return mask if torch.compiler.is_compiling() else mask.frozen()


def for_each_token(array: Tensor, first: int | Tensor, count: int) -> Tensor:
    """`count` columns from `first` on, with zeros past the last."""
    if type(first) is int and not torch.compiler.is_compiling() and first + count <= array.shape[1]:
        return array[:, first : first + count]
    columns = (torch.arange(count, device=array.device) + first).clamp(max=array.shape[1])
    return torch.nn.functional.pad(array, (0, 1))[:, columns]


def _hides_nothing(padding: Tensor, kv_first: int | Tensor, kv_length: int) -> bool:
    """Tokenizers and `generate` pass all ones for rows with no padding. As under "sdpa", the host waits to see that."""
    if isinstance(kv_first, Tensor) or is_tracing(padding) or padding.is_meta:
        return False
    return padding.shape[1] == kv_first + kv_length and bool(padding.all())


def _shows_all(mask_function: Function, q_first: int | Tensor, kv_first: int | Tensor, kv_length: int) -> bool:
    """An encoder or a step of decoding then needs no mask at all."""
    if mask_function is masking_utils.bidirectional_mask_function:
        return True
    if torch.compiler.is_compiling() or type(q_first) is not int or type(kv_first) is not int:
        return False
    return mask_function is masking_utils.causal_mask_function and kv_first + kv_length - 1 <= q_first


def install() -> None:
    masks.Mask.ndim = 4  # type: ignore[attr-defined]  # models reshape an attention_mask that has fewer axes
    wrap(masking_utils, "_preprocess_mask_arguments", _take_masks)


_PREPROCESSING = list(inspect.signature(masking_utils._preprocess_mask_arguments).parameters)


def _take_masks(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Like a tensor with four axes, a Mask or a Rule as `attention_mask` is the whole mask."""
    given = dict(zip(_PREPROCESSING, args, strict=False)) | kwargs
    mask, config, embeddings = given["attention_mask"], given["config"], given["inputs_embeds"]
    if callable(mask):
        if config._attn_implementation != NAME:
            raise TypeError(f'attention_mask is a function or a Mask, which needs attn_implementation="{NAME}".')
        if given.get("encoder_hidden_states") is not None:
            raise UnsupportedError(
                "A Mask as attention_mask would also serve cross-attention. Use attnloom.transformers.customize."
            )
        *_, q_length, kv_length, q_first, kv_first = original(**given | {"attention_mask": None})
        heads = getattr(config, "num_attention_heads", 1)
        shape = torch.Size((embeddings.shape[0], heads, q_length, kv_length))
        firsts = _snapshot(q_first), _snapshot(kv_first)
        mask = Rule(shared(masks.Mask(mask)), Tokens(*firsts), shape, embeddings.dtype, embeddings.device, firsts)
    if isinstance(mask, Rule):  # with a static cache, `generate` makes it early and passes it in
        return True, mask, None, None, None, None, None
    *first, documents, q_length, kv_length, q_first, kv_first = original(*args, **kwargs)
    if documents is not None and config._attn_implementation == NAME:
        q_first = Tokens(q_first, documents=documents)  # `make_rule` is not told of packed rows in any other way
    return *first, documents, q_length, kv_length, q_first, kv_first
